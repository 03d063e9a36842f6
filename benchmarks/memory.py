"""Memory beyond plain training, in fp32 copies of the parameters that a rank holds.

python -m benchmarks.memory [slow-link] [--sizes 1.3B] [--shards 1 8]       counted on meta tensors, as on a GPU
THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.memory --resident default topk  measured on CPU ranks

"Held" stays on the device through a forward pass, when the activations need their room. "Ending" is the peak of the
last round, which ends every run of local steps, and "saving" that of a consolidated checkpoint. In brackets is what
`gradcomp check` predicts for training.

With --resident the model has 100M parameters, and the growth over 1,000 steps is measured too. Each figure comes from
two fresh gloo ranks on Linux, and is the larger of their peak resident sizes. The batch is tiny and the optimizer is
SGD, so that no activations or optimizer temporaries hide our own. The variable only saves page faults.
Set TORCH_FR_BUFFER_SIZE=0 to keep torch's record of recent collectives out of the growth.
"""

import argparse
import ctypes
import dataclasses
import itertools
import math
import pathlib
import re

import torch
from torch import Tensor, nn

from benchmarks import arithmetic, footprint
from gradcomp_lightning.cli.model_outline import Outline
from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.tuning.memory import extra_memory
from tests.models import mlp, train, wrap
from tests.ranks import on_ranks

WIDTH = 768
# Vocabulary and layers. The second is GPT-2's tied embedding, which is then 38% of the model.
MODELS = {"transformer": (1024, 14), "embedding": (50257, 9)}
_M_MMAP_THRESHOLD = -3


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0) for _ in range(layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.blocks(self.embedding(tokens)) @ self.embedding.weight.T / WIDTH
        return nn.functional.cross_entropy(logits, tokens.roll(1))


def resident(field: str) -> int:
    """Bytes, without the code that is mapped from libraries."""
    status = pathlib.Path("/proc/self/status").read_text()
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    return sizes[field] - sizes["RssFile"]


def peak(model: str, spec: str | None, scaled: bool) -> float:
    """In gradients. Two steps, so that DDP has rebuilt its buckets and all lazy state exists."""

    def run(rank: int) -> float:
        # Freed tensors, other than cache-sized tiles, go back to the system at once.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**21 + 2**16)
        torch.manual_seed(rank)
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=scaled)
        ddp, optimizer, _ = wrap(LanguageModel(*MODELS[model]), spec, scaler=scaler)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(ddp(torch.randint(1024, (4,)))).backward()
            scaler.step(optimizer)
            scaler.update()
        return resident("VmHWM") / sum(parameter.nbytes for parameter in ddp.parameters())

    return max(on_ranks(run, timeout=300))


def growth(spec: str) -> int:
    """Resident bytes after step 1,100, less those after step 100."""

    def run(rank: int) -> int:
        ddp, optimizer, _ = wrap(mlp(), spec)
        train(ddp, optimizer, rank, range(100))
        before = resident("VmRSS")
        train(ddp, optimizer, rank, range(100, 1100))
        return resident("VmRSS") - before

    return max(on_ranks(run, timeout=300))


def _save(averager: Averager) -> None:
    averager.consolidate()
    averager.state_dict()


THEN = {"training": lambda _: None, "ending": lambda averager: averager.synchronize(), "saving": _save}


def print_counted(options: argparse.Namespace) -> None:
    cluster = {"machines": options.machines, "ranks_per_machine": options.ranks_per_machine}
    print("| Config | Model | Shards | Device | Held | Host |\n" + "|---" * 6 + "|")
    for spec, size, shards in itertools.product(options.specs, options.sizes, options.shards):
        shapes, dtype = arithmetic.MODELS[size], getattr(torch, options.dtype)
        counted = footprint.count(shapes, spec, dtype, **cluster, shards=shards, then=THEN[options.until])
        rank, copy = Outline.of(shapes, dtype).shard(shards), 4 * sum(map(math.prod, shapes)) / shards
        predicted = extra_memory(resolve_config(spec), rank.infos, options.ranks_per_machine, shards)
        copies = (
            f"{count / copy:.2f} ({formula / copy:.2f})" for count, formula in zip(counted, predicted, strict=True)
        )
        print(f"| `{spec}` | {size} | {shards} | {' | '.join(copies)} |", flush=True)


def print_resident(options: argparse.Namespace) -> None:
    for model in options.models:
        plain = peak(model, None, False)
        print(f"{model}: plain DDP peaks at {plain:.2f} gradients", flush=True)
        for spec in options.specs:
            half = dataclasses.replace(resolve_config(spec), residual_dtype="bfloat16").to_spec()
            for label, case in {"": (spec, False), ", GradScaler": (spec, True), ", bf16": (half, False)}.items():
                print(f"  {spec}{label}: {peak(model, *case) - plain:+.2f}", flush=True)
    for spec in () if options.no_growth else options.specs:
        print(f"{spec}: {growth(spec) / 1024:+.0f} KiB over 1,000 steps of a small model", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("specs", nargs="*", default=["default", "fast-link", "slow-link", "very-slow-link"])
    parser.add_argument("--sizes", nargs="+", choices=arithmetic.MODELS, default=list(arithmetic.MODELS))
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--machines", type=int, default=2)
    parser.add_argument("--ranks-per-machine", type=int, default=1, help="replicas in a machine")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--until", choices=THEN, default="training")
    parser.add_argument("--resident", action="store_true")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="with --resident")
    parser.add_argument("--no-growth", action="store_true", help="with --resident")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (print_resident if options.resident else print_counted)(options)


if __name__ == "__main__":
    main()
