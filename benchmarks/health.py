"""Whether `compression/health` tells runs that lose over 5% from those that lose under 2%. See docs/health.md.

python -m benchmarks.health --journal runs/health.jsonl
python -m benchmarks.health slow-link slow-link:local_steps=48    # judges compression/drift
python -m benchmarks.health --cost
"""

import argparse
import contextlib
import pathlib
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import contenders
from benchmarks.run import Launcher
from benchmarks.suite import DENSE, Suite, gap, mean, table
from examples import gpt
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.tuning.health import WARN_ABOVE, WINDOW, LocalDrift, LostDescent

DILOCO = "none:local_steps=16,outer_lr=0.7,outer_momentum=0.9,outer_flatten=false,sync_delay=1"
SPARSE_ROUNDS = "randomk:k=0.02,local_steps=6,sync_delay=1"
LONG_ROUNDS = "slow-link:local_steps=48,sync_delay=4"
FAST = "fast-link:sync_delay=1"
SLOW = "slow-link:sync_delay=1"
VERY_SLOW = "very-slow-link:sync_delay=1"
CASES = {
    "probe": ["default", "randomk", "signsgd", "sketching", "threshold", FAST, SLOW, VERY_SLOW],
    "multitask": ["default", "topk:k=0.004", FAST, SPARSE_ROUNDS, LONG_ROUNDS, SLOW, VERY_SLOW],
    "conv-lm": [
        "default",
        "powersgd:rank=2,bits=4",
        "randomk:k=0.02",
        "ternary",
        "topk",
        FAST,
        DILOCO,
        SPARSE_ROUNDS,
        LONG_ROUNDS,
        SLOW,
        VERY_SLOW,
    ],
    "moe": ["default", "powersgd:rank=2,bits=4", "randomk", "topk", "topk:k=0.003", FAST, DILOCO, SLOW, VERY_SLOW],
    "gpt-muon": [SLOW, VERY_SLOW],
    "embeddings": ["default", FAST, SLOW, VERY_SLOW],
    "vit": [
        "default",
        "powersgd:rank=1,bits=4",
        "randomk",
        "topk",
        "topk:k=0.005,error_feedback=false",
        SPARSE_ROUNDS,
        VERY_SLOW,
    ],
    "gan": ["default", FAST, SLOW],
    "convnet": ["default", "topk", VERY_SLOW],
}
HARMLESS, HARMFUL = 0.02, 0.05


def verdict(runs: list[tuple[float, float]], limit: float) -> str:
    """From each run's gap and its highest health."""
    harmful = [health > limit for worse, health in runs if worse > HARMFUL]
    harmless = [health > limit for worse, health in runs if worse < HARMLESS]
    return (
        f"it passed {limit:g} in {sum(harmful)} of {len(harmful)} runs that lost over {HARMFUL:.0%}, and in "
        f"{sum(harmless)} of {len(harmless)} that lost under {HARMLESS:.0%}."
    )


def cost(config: str, depth: int) -> tuple[float, float]:
    """The CPU milliseconds of a step that go into the signal, and those of the whole step. One rank trains the GPT."""
    spent = 0.0

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            nonlocal spent
            began = time.thread_time()
            function(*args)
            spent += time.thread_time() - began

        return call

    model = gpt.GPT(depth=depth)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    ddp = contenders.set_up(config, model, optimizer).model
    calls = (LostDescent, "begin"), (LostDescent, "see_own"), (LostDescent, "see_means"), (LocalDrift, "after_step")
    with contextlib.ExitStack() as patches:
        for owner, name in calls:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        for step in range(WINDOW + 2):
            if step == 2:
                spent, began = 0.0, time.thread_time()
            optimizer.zero_grad()
            ddp(torch.randint(256, (2, gpt.CONTEXT + 1))).backward()
            optimizer.step()
    return 1e3 * spent / WINDOW, 1e3 * (time.thread_time() - began) / WINDOW


def cost_table(configs: list[str]) -> str:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = [
        [f"`{config}`", str(depth), *(f"{ms:.2f}" for ms in cost(config, depth))]
        for config in configs
        for depth in (2, 7)
    ]
    return table(["Config", "Layers", "The signal, ms", "The step, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: a list of good and bad ones by recipe")
    parser.add_argument("--recipes", nargs="+", default=list(CASES), help="of benchmarks.suite, with over 96 steps")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--journal", type=pathlib.Path, help="keep results in this file, and reuse those it has")
    parser.add_argument("--cost", action="store_true", help="only time the signal inside a training step")
    options = parser.parse_args()
    if options.cost:
        print(cost_table(options.configs or ["default", "slow-link"]))
        return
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
        for limit in (1, WARN_ABOVE):
            print(f"\n{kind}: {verdict(results, limit)}")


if __name__ == "__main__":
    main()
