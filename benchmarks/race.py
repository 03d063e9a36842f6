"""Wall time to dense's validation loss, on real ranks over a rate-limited link.

    python -m benchmarks.race default --megabits 100

Every run decays its learning rate to its own end, so a contender's steps are the shortest whole run that reaches the
loss. Training does not depend on the link: that length is searched for on an unlimited one, and multiplied by the step
time over the limited one. --full trains over the limited link from start to end instead. A contender may end in
@STEPS, a first guess of its length.
"""

import argparse
import dataclasses
import math
import pathlib
import statistics
from collections.abc import Callable

from benchmarks import contenders
from benchmarks.quality import add_run_options
from benchmarks.run import Result, Run, execute, recorded

PEERS = [
    "torch-fp16",
    *(f"torch-powersgd-{rank}" for rank in (4, 8, 16)),
    *(f"torch-local-{h}" for h in (4, 16, 64, 256, 512, 1024)),
]
# These compute dense's gradient, so they take its steps.
_EXACT = ("ddp", "torch-fp16", "limit", "none")
_LONGEST = 4


def steps_to_reach(
    target: float, loss_after: Callable[[int], float], guess: int, most: int, losses: dict[int, float]
) -> float:
    """Adds runs to `losses` until two lie on either side of `target`, and interpolates. inf beyond `most` steps."""
    while True:
        enough = min((steps for steps, loss in losses.items() if loss <= target), default=None)
        too_few = max((steps for steps in losses if enough is None or steps < enough), default=None)
        if enough and too_few:
            return too_few * (enough / too_few) ** ((losses[too_few] - target) / (losses[too_few] - losses[enough]))
        if nearest := enough or too_few:
            # Loss falls by about a fifth of itself per e-fold of steps; aim a little past the target.
            stride = min(0.5, 5 * abs(losses[nearest] / target - 1)) + 0.04
            guess = min(max(round(nearest * math.exp(-stride if enough else stride)), 1), most)
            if guess == nearest:
                return enough or math.inf
        losses[guess] = loss_after(guess)


def time_steps(run: Run, dense_seconds: float) -> Result:
    """Enough steps for a steady mean: whole rounds of local steps, and fewer steps if each is slow."""
    untimed, timed = 52, 72  # past the measurements that "auto" and the report make
    if contenders.is_peer(run.contender):
        every_step_dense = run.contender in ("ddp", "torch-fp16")
        untimed, timed = (1, 2) if every_step_dense and dense_seconds > 2 else (3, 16 if dense_seconds > 0.3 else timed)
        if run.contender.startswith("torch-local"):
            period = int(run.contender.rpartition("-")[2])
            timed = period * (1 if dense_seconds > 2 else -(-timed // period))
    return execute(dataclasses.replace(run, steps=untimed + timed, untimed=untimed))


def plot(curves: dict[str, list[tuple[float, float]]], target: float, title: str, path: pathlib.Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4.4), layout="constrained")
    axes.set_prop_cycle(color=pyplot.get_cmap("tab20").colors)
    axes.axhline(target, color="0.6", linestyle=":", label="dense's loss")
    for name, points in curves.items():
        ours = not contenders.is_peer(name)
        axes.plot(*zip(*sorted(points), strict=True), marker="o" if ours else "s", lw=2.5 if ours else 1, label=name)
    axes.set(xscale="log", xlabel="wall time of a whole run, seconds", ylabel="validation loss at its end", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "235" else "")
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=110)


class Race:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.base = Run("ddp", options.workload, options.steps, 0, options.ranks, options.batch)
        self.dense = {seed: self.train("ddp", seed, options.steps) for seed in options.seeds}
        self.losses: dict[tuple[str, int], dict[int, float]] = {}

    def train(self, name: str, seed: int, steps: int | None) -> Result:
        return execute(dataclasses.replace(self.base, contender=name, seed=seed, steps=steps), self.options.journal)

    def steps(self, name: str, guess: int | None, seed: int) -> float:
        dense, losses = self.dense[seed], self.losses.setdefault((name, seed), {})
        if name in _EXACT:
            losses[dense["steps"]] = dense["loss"]
            return dense["steps"]

        base = dataclasses.replace(self.base, contender=name, seed=seed)
        for run, result in recorded(self.options.journal):
            if dataclasses.replace(run, steps=base.steps) == base:
                losses[result["steps"]] = result["loss"]
        guess, most = guess or dense["steps"], _LONGEST * dense["steps"]
        return steps_to_reach(dense["loss"], lambda steps: self.train(name, seed, steps)["loss"], guess, most, losses)

    def over(self, megabits: float, entries: dict[str, int | None]) -> None:
        options, rows, curves = self.options, {}, {}
        first = self.dense[options.seeds[0]]
        for name, guess in entries.items():
            run = dataclasses.replace(self.base, contender=name, seed=options.seeds[0], megabits=megabits or None)
            timing = time_steps(run, first["bytes"] * 8e-6 / megabits if megabits else 0)
            trains_as, label = (
                timing.get("chosen", name),
                name + (f" ({timing['chosen']})" if "chosen" in timing else ""),
            )
            seeds = options.seeds[: options.peer_seeds] if contenders.is_peer(name) else options.seeds
            steps = statistics.median(self.steps(trains_as, guess, seed) for seed in seeds)
            if options.full and math.isfinite(steps):
                timing = execute(dataclasses.replace(run, steps=math.ceil(steps)))
                label += f", ending at {timing['loss']:.4f}" if name != "limit" else ""
            rows[name] = label, timing, steps, steps * timing["step_ms"] / 1e3
            curves[name] = [(n * timing["step_ms"] / 1e3, loss) for n, loss in self.losses[trains_as, seeds[0]].items()]

        title = f"{megabits:g} Mbit/s" if megabits else "unlimited link"
        best_peer = min(row[3] for name, row in rows.items() if contenders.is_peer(name) and name != "limit")
        print(f"\n{title}; dense ends at {first['loss']:.4f}\n")
        print("| Contender | Step, ms | Bytes per step | Steps | Seconds | Sooner than DDP | Than the best peer |")
        print("|---" * 7 + "|")
        for label, timing, steps, seconds in rows.values():
            print(
                f"| {label} | {timing['step_ms']:,.1f} | {timing['bytes']:,.0f} | {steps:,.0f} | {seconds:,.1f} "
                f"| {rows['ddp'][3] / seconds:.2f}x | {best_peer / seconds:.2f}x |",
                flush=True,
            )
        if options.plot:
            plot(curves, first["loss"], title, options.plot.with_stem(f"{options.plot.stem}-{megabits:g}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["default", "auto"], help=contenders.HELP)
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--megabits", type=float, nargs="+", default=[100], help="0 is unlimited")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="steps are the median over these")
    parser.add_argument("--peer-seeds", type=int, help="use only this many of the seeds for the peers")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--plot", type=pathlib.Path, help="write a PNG per link, with its rate added to this name")
    add_run_options(parser)
    options = parser.parse_args()
    typed = (entry.partition("@") for entry in ["limit", "ddp", *options.peers, *options.contenders])
    entries = {contenders.checked(name): int(guess) if guess else None for name, _, guess in typed}
    race = Race(options)
    for megabits in options.megabits:
        race.over(megabits, entries)


if __name__ == "__main__":
    main()
