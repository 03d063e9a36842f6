"""How well "auto" chooses on the suite of recipes, and the steps that each choice needs.

    python -m benchmarks.choices --journal runs/suite.jsonl

A config's steps to dense's loss come from its gap at equal steps, and from how much dense's loss falls over the last
part of a run. Its step time on each link is predicted by the cost model, from the bytes and times of its own run.
"""

import argparse
import pathlib

from benchmarks.recipes import RECIPES
from benchmarks.run import Launcher, Result, Run
from benchmarks.suite import table
from gradcomp_lightning.cli.trial.verdict import SHORTER, step_ratio
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.local_sgd.inner import normalizes_updates
from gradcomp_lightning.tuning.cost_model import AUTO_CHOICES, Cost, Job, best_preset, codec_seconds, step_seconds

CONFIGS = [name for name in AUTO_CHOICES if name != "none"]


def takes_local_steps(recipe: str) -> bool:
    """Whether "auto" considers them with this recipe's optimizers."""
    workload = RECIPES[recipe].workload()
    return all(map(normalizes_updates, workload.optimizers(workload.model(), workload.lr)))


def compare(dense: Result, results: dict[str, Result], ratios: dict[str, float], megabits: float) -> tuple[str, dict]:
    """The choice of "auto", and each choice's time to dense's loss."""
    compute = dense["step_ms"] / 1e3
    job = Job(compute, 2 / 3 * compute, dense["bytes"] * 8e-6 / megabits, ranks=2)
    measured, expected = {}, {}
    for name, result in results.items():
        codec = max(result["step_ms"] / 1e3 - compute, 0)
        period = resolve_config(name).local_steps
        measured[name] = Cost(dense["bytes"] / result["bytes"], codec, 1 if period > 1 else 2, period)
        # "auto" times the default, and estimates the others.
        expected[name] = measured[name]._replace(codec=codec_seconds(name, measured["default"].codec))
    times = {name: ratios[name] * step_seconds(job, cost) for name, cost in measured.items()}
    return best_preset(job, expected)[0], times | {"none": step_seconds(job, Cost())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="default: all")
    parser.add_argument("--megabits", type=float, nargs="+", default=[1000, 100, 10])
    parser.add_argument("--journal", type=pathlib.Path, help="keep results in this file, and reuse those it has")
    options = parser.parse_args()
    steps, choices = [], []
    with Launcher(options.journal) as launcher:
        for recipe in options.recipes:
            workload = f"recipe:{recipe}"
            dense = launcher.execute(Run("ddp", workload))
            shorter = launcher.execute(Run("ddp", workload, steps=round(SHORTER * dense["steps"])))
            results = {name: launcher.execute(Run(name, workload)) for name in CONFIGS}
            ratios = {name: step_ratio(each["loss"], dense["loss"], shorter["loss"]) for name, each in results.items()}
            steps.append([recipe, *(f"{ratio:.2f}" for ratio in ratios.values())])
            choices.append([recipe])
            if not takes_local_steps(recipe):
                results = {"default": results["default"]}
            for megabits in options.megabits:
                choice, times = compare(shorter, results, ratios, megabits)
                against = times[choice] / times["none"], times[choice] / min(times.values())
                choices[-1].append(f"{choice}: {against[0]:.2f}, {against[1]:.2f}")
    print(f"Steps to dense's loss, over dense's\n\n{table(['Recipe', *CONFIGS], steps)}\n")
    print("The choice, and its time over plain DDP's and over the best choice's\n")
    print(table(["Recipe", *(f"{megabits:g} Mbit/s" for megabits in options.megabits)], choices))


if __name__ == "__main__":
    main()
