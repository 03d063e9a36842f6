"""Compression's time and memory for each parameter, as a transformer grows from 10M to 100M parameters.

    python -m benchmarks.per_parameter default slow-link

One process runs the real code as one of two ranks, on a link with no network. "Resident" is its peak size on a CPU, or
the allocator's on a GPU, less that of plain training. "Counted" is the peak on meta tensors, with a GPU's kernels.
"""

import argparse

import torch

from benchmarks import footprint
from benchmarks.memory import resident
from gradcomp_lightning.cli import model_outline, rehearsal
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import TensorInfo
from tests.ranks import DEVICE, on_ranks

# The weights, the gradients and Adam's two moments.
_PLAIN_BYTES = 16


def measure(spec: str, infos: list[TensorInfo]) -> tuple[float, int]:
    """The seconds of a step and the peak bytes, in a fresh process."""

    def run(_: int) -> tuple[float, int]:
        before = resident("VmRSS")
        seconds = rehearsal.rehearse(resolve_config(spec), infos, 2, DEVICE).seconds
        return seconds, torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident("VmHWM") - before

    return on_ranks(run, 1, timeout=600)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specs", nargs="*", default=["default", "slow-link"])
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 30, 100])
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Config | Parameters | ns per step | Resident bytes | Counted bytes |\n" + "|---" * 5 + "|")
    for spec in options.specs:
        for millions in options.millions:
            model = model_outline.transformer(1e6 * millions, torch.float32)
            seconds, peak = measure(spec, model.infos)
            counted = footprint.count([info.shape for info in model.infos], spec).device
            figures = 1e9 * seconds / model.entries, peak / model.entries - _PLAIN_BYTES, counted / model.entries
            print(f"| `{spec}` | {millions:g}M | {' | '.join(f'{each:.3g}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
