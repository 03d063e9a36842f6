"""The time inside the DDP hook: the default beside torch's PowerSGD at the same rank, on two ranks in one run.

    python -m benchmarks.hooks --inputs 1MiB 25MiB

The link is unlimited, and the figure is a rank's processor time, so it is encoding and decoding alone.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import contenders
from benchmarks.codecs import INPUTS
from benchmarks.run import leave
from examples.gpt import GPT
from gradcomp_lightning import PowerSGD
from gradcomp_lightning.ops import Shape


class Given(nn.Module):
    """A model whose gradients are given, so that a backward pass is nearly all hook."""

    def __init__(self, shapes: list[Shape]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, _: object) -> list[Tensor]:
        return [weight.view_as(weight) for weight in self.weights]


def _timed_backward(contender: contenders.Contender, gradients: list[Tensor]) -> float:
    contender.model.zero_grad()
    outputs = contender.model(None)
    began = time.process_time()
    torch.autograd.backward(outputs, gradients)
    return 1e3 * (time.process_time() - began)


def _rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for label in options.inputs:
        shapes = [tuple(p.shape) for p in GPT().parameters()] if label == "gpt" else INPUTS[label].shapes
        factors = max(PowerSGD().rank_for(*shape) for shape in shapes if len(shape) == 2)
        entries = []
        for name in ("torch-local-1000000", "default", f"torch-powersgd-{factors}"):
            model = Given(shapes)
            entries.append(contenders.set_up(name, model, torch.optim.SGD(model.parameters())))
        gradients = [torch.randn(shape) for shape in shapes]
        times = [[_timed_backward(entry, gradients) for entry in entries] for _ in range(3 + options.steps)][3:]
        idle, ours, theirs = map(statistics.median, zip(*times, strict=True))
        if rank == 0:
            ours, theirs = ours - idle, theirs - idle
            print(f"| {label} | {factors} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} |", flush=True)
    leave()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--inputs", nargs="+", choices=["gpt", *INPUTS], default=["1MiB", "gpt", "25MiB"])
    parser.add_argument("--steps", type=int, default=14)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("| Input | Rank | The default, ms | torch's hook, ms | Ratio |\n" + "|---" * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (options, folder), 2, start_method="fork")


if __name__ == "__main__":
    main()
