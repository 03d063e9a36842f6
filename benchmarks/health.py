"""Whether `compression/health` tells runs that lose over 5% from those that lose under 2%. See docs/health.md.

python -m benchmarks.health --journal runs/health.jsonl
python -m benchmarks.health slow-link slow-link:local_steps=48    # judges compression/drift
"""

import argparse
import pathlib

from benchmarks.run import Launcher
from benchmarks.suite import DENSE, Suite, gap, mean, table
from gradcomp_lightning.config import resolve_config

# None of these pairs, and no run with the default seed, had a part in choosing the signal or its limit.
CASES = {
    "probe": ["signsgd", "threshold", "randomk:k=0.02", "bimodal", "sketching", "default:error_feedback=false"],
    "conv-lm": ["ternary", "powersgd:rank=2,bits=4", "layerwise", "randomk:k=0.02", "topk:error_feedback=false"],
    "moe": ["topk", "powersgd:rank=2,bits=4", "natural", "topk:k=0.003", "sketching", "layerwise:base_ratio=0.004"],
    "multitask": ["ternary", "topk:k=0.004", "quantization:bits=3", "powersgd:rank=1,bits=4", "bimodal"],
    "vit": ["default", "powersgd:rank=1,bits=4", "topk", "topk:k=0.005,error_feedback=false", "randomk"],
}
HARMLESS, HARMFUL = 0.02, 0.05


def verdict(runs: list[tuple[float, float]]) -> str:
    """From each run's gap and its highest health."""
    harmful = [health > 1 for worse, health in runs if worse > HARMFUL]
    harmless = [health > 1 for worse, health in runs if worse < HARMLESS]
    return (
        f"health passed 1 in {sum(harmful)} of {len(harmful)} runs that lost over {HARMFUL:.0%}, and in "
        f"{sum(harmless)} of {len(harmless)} that lost under {HARMLESS:.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: a list of good and bad ones by recipe")
    parser.add_argument("--recipes", nargs="+", default=list(CASES), help="of benchmarks.suite, with over 96 steps")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--journal", type=pathlib.Path, help="keep results in this file, and reuse those it has")
    options = parser.parse_args()
    if not options.configs and (unlisted := set(options.recipes) - set(CASES)):
        parser.error(f"Name the configs to try on {', '.join(sorted(unlisted))}.")
    rows, runs = [], {}
    with Launcher(options.journal) as launcher:
        suite = Suite(launcher, options.recipes, options.ranks, [options.seed])
        for recipe in options.recipes:
            for config in options.configs or CASES[recipe]:
                kind = "Local steps" if resolve_config(config).local_steps > 1 else "Every-step compression"
                ours = suite.results(config, recipe)
                worse, health = gap(ours, suite.results(DENSE, recipe)), mean(ours, "health")
                runs.setdefault(kind, []).append((worse, health))
                rows.append((worse, [recipe, f"`{config}`", f"{worse:+.1%}", f"{health:.2f}"]))
    print(table(["Recipe", "Config", "Gap", "Highest health"], [row for _, row in sorted(rows)]))
    for kind, results in runs.items():
        print(f"\n{kind}: {verdict(results)}")


if __name__ == "__main__":
    main()
