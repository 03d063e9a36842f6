"""How well `gradcomp try` recommends, against whole runs of the recipes.

    python -m benchmarks.trial --recipes moe probe --journal runs/suite.jsonl --trials runs/trials

A trial gets half of a recipe's steps, and at most 200. The reference is each candidate's held-out loss after the whole
run, turned into steps as in `benchmarks.choices`. Both sides take the cost model's step times, so this checks the
trial's judgement of the loss. One trial serves all links, so the presets keep their usual delay.
"""

import argparse
import math
import multiprocessing.forkserver
import pathlib
import pickle

from benchmarks.recipes.script import BY_NAME
from benchmarks.run import Launcher, Run
from benchmarks.suite import table
from gradcomp_lightning.cli.trial.plan import Script
from gradcomp_lightning.cli.trial.schedule import PRESETS, run_trial
from gradcomp_lightning.cli.trial.verdict import SHORTER, Network, Runs, judge, step_ratio
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.local_sgd.rounds import shortest_delay


def pinned(preset: str) -> str:
    period = resolve_config(preset).local_steps
    return preset if period == 1 else f"{preset}:sync_delay={shortest_delay(period)}"


def trial_of(workload: str, ranks: int, folder: pathlib.Path | None) -> Runs:
    file = folder and folder / f"{workload.replace(':', '-')}-{ranks}.pickle"
    if file and file.exists():
        return pickle.loads(file.read_bytes())
    script = Script(["benchmarks.recipes.script", workload], ranks, is_module=True)
    steps = min(BY_NAME[workload].workload().steps // 2, 200)
    runs = run_trial(script, list(map(pinned, PRESETS)), steps, Network(ranks, 100, 1))
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(pickle.dumps(runs))
    return runs


def whole_runs(launcher: Launcher, workload: str, ranks: int) -> list[float]:
    """Each preset's steps to dense's held-out loss, over dense's."""
    dense = launcher.execute(Run("ddp", workload, ranks=ranks))
    shorter = launcher.execute(Run("ddp", workload, round(SHORTER * dense["steps"]), ranks=ranks))
    losses = [launcher.execute(Run(pinned(preset), workload, ranks=ranks))["loss"] for preset in PRESETS]
    return [step_ratio(loss, dense["loss"], shorter["loss"]) for loss in losses]


def outcome(runs: Runs, ratios: list[float], network: Network) -> tuple[str, float, float]:
    """The recommendation, and its true time over the best choice's and over plain DDP's."""
    verdict = judge(runs, network)
    times = {row.spec: ratio * row.step_seconds for row, ratio in zip(verdict.rows, ratios, strict=True)}
    times = {spec: math.inf if math.isnan(time) else time for spec, time in times.items()}  # A whole run may diverge.
    times["none"] = verdict.dense.step_seconds
    choice = verdict.best.spec if verdict.best else "none"
    return choice.partition(":")[0], times[choice] / min(times.values()), times[choice] / times["none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = {name.removeprefix("recipe:"): name for name in BY_NAME}
    parser.add_argument("--recipes", nargs="+", choices=names, default=[name for name in names if ":" not in name])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabits", type=float, nargs="+", default=[10000, 1000, 100, 10])
    parser.add_argument("--latency-ms", type=float, default=1)
    parser.add_argument("--journal", type=pathlib.Path, help="keep the whole runs in this file, and reuse those it has")
    parser.add_argument("--trials", type=pathlib.Path, help="keep the trials in this folder, and reuse those it has")
    options = parser.parse_args()
    slow_imports = ["sklearn.datasets", "torch._dynamo", "transformers.models.bert.modeling_bert", "peft"]
    multiprocessing.set_forkserver_preload(["benchmarks.recipes.script", *slow_imports])
    multiprocessing.forkserver.ensure_running()

    steps, choices = [], []
    networks = [Network(options.ranks, megabits, options.latency_ms) for megabits in options.megabits]
    with Launcher(options.journal) as launcher:
        for recipe in options.recipes:
            runs = trial_of(names[recipe], options.ranks, options.trials)
            ratios = whole_runs(launcher, names[recipe], options.ranks)
            pairs = zip(judge(runs, networks[0]).rows, ratios, strict=True)
            steps.append([recipe, *(f"{row.steps:.2f}{'*' * row.is_assumed} / {ratio:.2f}" for row, ratio in pairs)])
            choices.append([recipe, *("{}: {:.2f}, {:.2f}".format(*outcome(runs, ratios, each)) for each in networks)])
    print(f"Steps to dense's loss: the trial's / the whole run's\n\n{table(['Recipe', *PRESETS], steps)}\n")
    print("The recommendation, and its time over the best choice's and over plain DDP's\n")
    print(table(["Recipe", *(f"{megabits:,g} Mbit/s" for megabits in options.megabits)], choices))


if __name__ == "__main__":
    main()
