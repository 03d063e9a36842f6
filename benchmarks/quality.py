"""Validation loss against bytes on the wire, at equal steps.

python -m benchmarks.quality default topk:k=0.01 torch-powersgd-4
"""

import argparse
import pathlib

from benchmarks import contenders
from benchmarks.run import Result, Run, execute
from benchmarks.workloads import WORKLOADS
from gradcomp_lightning.methods.base import METHODS

EVERYTHING = [
    "default",
    *(name for name in METHODS if name != "none"),
    "topk:take_over_momentum=false",
    "fast-link",
    "slow-link",
    "very-slow-link",
    "torch-fp16",
    "torch-powersgd-4",
    "torch-powersgd-16",
]


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt")
    parser.add_argument("--steps", type=int, help="dense's steps (default: the workload's own)")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, help="samples per rank (default: the workload's own)")
    parser.add_argument("--journal", type=pathlib.Path, help="keep results in this file, and reuse those it has")


def plot(results: dict[str, Result], path: pathlib.Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9.5, 5.4), layout="constrained")
    dense = results["ddp"]["loss"]
    axes.axhspan(dense, 1.06 * dense, color="0.94", label="within 6% of dense")
    for index, (name, result) in enumerate(sorted(results.items(), key=lambda item: item[1]["bytes"])):
        style = {"marker": "X" if contenders.is_peer(name) else "os^"[index // 10 % 3], "color": f"C{index % 10}"}
        axes.scatter(result["bytes"], result["loss"], s=45, edgecolors="white", label=name, zorder=2, **style)
    axes.set(xscale="log", xlabel="bytes on the wire per rank and step", ylabel="validation loss")
    axes.margins(x=0.1)
    figure.legend(loc="outside right upper", fontsize=8, title="fewest bytes first")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=f"{contenders.HELP} (default: every method, and torch's hooks)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=pathlib.Path, help="write a PNG")
    add_run_options(parser)
    options = parser.parse_args()
    names = [contenders.checked(name) for name in ["ddp", *(options.contenders or EVERYTHING)]]

    print("| Contender | Fewer bytes | Loss | Against dense | Accuracy |\n|---|---|---|---|---|")
    results = {}
    for name in dict.fromkeys(names):
        run = Run(name, options.workload, options.steps, options.seed, options.ranks, options.batch)
        result = results[name] = execute(run, options.journal)
        saving, gap = results["ddp"]["bytes"] / result["bytes"], result["loss"] / results["ddp"]["loss"] - 1
        accuracy = f"{result['accuracy']:.1f}%" if "accuracy" in result else ""
        print(f"| `{name}` | {saving:.1f}x | {result['loss']:.4f} | {gap:+.1%} | {accuracy} |", flush=True)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
