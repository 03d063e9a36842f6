"""Times every method's codec on the device present, beside its textbook version, an `add_` and a copy.

    python -m benchmarks.codecs                    # 25 MiB of normal fp32
    python -m benchmarks.codecs --inputs all       # sizes, dtypes, distributions, and many tensors

Times are the best of several steps of the engine, with error feedback and stats, on one CPU thread or on the GPU. Two
more columns are meant for a GPU: `busy` is the time that it spends on encoding, without the gaps between launches, and
`compiled` is the textbook version under `torch.compile`. `bytes` is `to_bytes` and `from_bytes` for each payload, and
`saved` is `torch.save` and `torch.load` for the same tensors.
"""

import argparse
import functools
import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.textbook import TEXTBOOK
from gradcomp_lightning import CompressedGradient, GradientCompressor
from gradcomp_lightning.config import resolve_config
from gradcomp_lightning.engine import Engine, TensorInfo
from gradcomp_lightning.engine.transaction import Transaction
from gradcomp_lightning.ops import Shape

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _matrix(mebibytes: float) -> list[Shape]:
    entries = int(mebibytes * 2**18)
    columns = min(1024, math.isqrt(entries))
    return [(entries // columns, columns)]


@dataclass(frozen=True)
class Input:
    shapes: list[Shape]
    dtype: torch.dtype = torch.float32
    fill: Callable[[Tensor], Tensor] = Tensor.normal_


_GPT2_LAYER: list[Shape] = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
_RESNET_STAGES: list[Shape] = [
    shape
    for width, blocks in ((64, 3), (128, 4), (256, 6))
    for shape in [(width, 4 * width, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1), (width,), (4 * width,)]
    * blocks
]
INPUTS = {
    "25MiB": Input(_matrix(25)),
    "16KiB": Input(_matrix(1 / 64)),
    "1MiB": Input(_matrix(1)),
    "256MiB": Input(_matrix(256)),
    "bf16": Input(_matrix(25), torch.bfloat16),
    "heavy-tailed": Input(_matrix(25), fill=lambda x: x.normal_().mul_(torch.empty_like(x).log_normal_(0, 2))),
    "mostly-zero": Input(_matrix(25), fill=lambda x: x.normal_().mul_(torch.rand_like(x) < 0.001)),
    "all-equal": Input(_matrix(25), fill=lambda x: x.fill_(0.25)),
    "500-tensors": Input([(102, 128)] * 500),
    "500-shapes": Input([(32 + index % 149, 40 + index % 167) for index in range(500)]),
    "convolutions": Input(_RESNET_STAGES),
    "vector": Input([(6_500_003,)]),
    "thin": Input([(1_300_000, 5)]),
    "transposed": Input([(1024, 6400)], fill=lambda x: x.normal_().T),
    "gpt2": Input([(50257, 768), (1024, 768), *_GPT2_LAYER * 12]),
}


def best_ms(
    work: Callable[[], object], seconds: float, warm_up: int = 0, reset: Callable[[], object] = lambda: None
) -> float:
    """The best of as many calls as fit in `seconds`, and at least one. `reset` precedes each, and is not timed."""
    for _ in range(warm_up):
        reset()
        work()
    best, deadline = math.inf, time.perf_counter() + seconds
    while best == math.inf or time.perf_counter() < deadline:
        reset()
        torch.get_device_module(DEVICE).synchronize()
        began = time.perf_counter()
        work()
        torch.get_device_module(DEVICE).synchronize()
        best = min(best, time.perf_counter() - began)
    return 1e3 * best


def busy_ms(work: Callable[[], object]) -> float:
    with torch.profiler.profile() as profile:
        best_ms(work, 0)
    on_device = [event for event in profile.events() if event.device_type.name.lower() == DEVICE.type]
    return sum(e.self_cpu_time_total if DEVICE.type == "cpu" else e.self_device_time_total for e in on_device) / 1e3


def _through_torch_save(data: dict[str, Tensor]) -> object:
    torch.save(data, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def measure(spec: str, gradients: dict[str, Tensor], columns: list[str], seconds: float) -> dict[str, float]:
    infos = [TensorInfo(name, tuple(gradient.shape), gradient.dtype) for name, gradient in gradients.items()]
    engine, compressor = Engine(infos, resolve_config(spec), DEVICE), GradientCompressor(spec)
    outs = {name: torch.empty_like(gradient) for name, gradient in gradients.items()}
    residuals = [torch.zeros_like(gradient, dtype=torch.float32) for gradient in gradients.values()]

    def step(wants_means: bool) -> None:
        transaction = Transaction(engine, wants_means=wants_means)
        transaction.submit(outs if wants_means else gradients)
        transaction.finish()

    def refill() -> None:
        for name, gradient in gradients.items():
            outs[name].copy_(gradient)

    def with_feedback(gradient: Tensor, residual: Tensor) -> Tensor:
        x = gradient + residual
        return torch.sub(x, TEXTBOOK[spec](x), out=residual).norm()

    def textbook(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], object]:
        return lambda: list(map(function, gradients.values(), residuals))

    payloads = GradientCompressor(spec).compress_all(gradients).values() if {"bytes", "saved"} & {*columns} else ()
    work = {
        "bytes": (lambda: [CompressedGradient.from_bytes(packed.to_bytes()) for packed in payloads], 1),
        "saved": (lambda: [_through_torch_save(packed.data) for packed in payloads], 1),
        "encode": (lambda: step(wants_means=False), 2),
        "both": (lambda: step(wants_means=True), 1),
        "compressor": (lambda: compressor.decompress_all(compressor.compress_all(gradients)), 2),
        "textbook": (textbook(with_feedback), int(DEVICE.type != "cpu")),
    }
    if "compiled" in columns:
        torch.compiler.reset()
        work["compiled"] = textbook(torch.compile(with_feedback)), 1
    times = {}
    for column in columns:
        function, warm_up = work["encode" if column == "busy" else column]
        times[column] = best_ms(function, seconds, warm_up, refill if column == "both" else lambda: None)
        if column == "busy":
            times[column] = busy_ms(function)
    return times


def main() -> None:
    titles = {"encode": "Encode", "both": "With decode", "compressor": "`GradientCompressor`", "textbook": "Textbook"}
    usual, titles = list(titles), titles | {"busy": "Encode, busy", "compiled": "Textbook, compiled"}
    titles |= {"bytes": "To bytes and back", "saved": "`torch.save` and back"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=TEXTBOOK, default=list(TEXTBOOK))
    parser.add_argument("--inputs", nargs="+", choices=[*INPUTS, "all"], default=["25MiB"])
    parser.add_argument("--columns", nargs="+", choices=titles, default=usual)
    parser.add_argument("--seconds", type=float, default=0.2, help="per cell")
    parser.add_argument("--passes", type=int, default=1, help="keep each cell's best of these, on a noisy machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU, one thread'}, torch {torch.__version__}")
    for label in INPUTS if "all" in options.inputs else options.inputs:
        case = INPUTS[label]
        gradients = {str(i): case.fill(torch.empty(s, device=DEVICE)).to(case.dtype) for i, s in enumerate(case.shapes)}
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
        other = flat.clone()
        best: dict[tuple[str, str], float] = {}
        for _ in range(options.passes):
            for spec in options.methods:
                times = {
                    (spec, name): ms for name, ms in measure(spec, gradients, options.columns, options.seconds).items()
                }
                for op in ("add_", "copy_"):
                    times["", op] = best_ms(functools.partial(getattr(other, op), flat), options.seconds / 10, 1)
                best |= {key: min(ms, best.get(key, math.inf)) for key, ms in times.items()}
        add, copy = best["", "add_"], best["", "copy_"]
        print(f"\n{label}: `add_` takes {add:.3g} ms and a copy {copy:.3g} ms. In ms, and in multiples of `add_`:\n")
        print("| Method | " + " | ".join(titles[column] for column in options.columns) + " |")
        print("|---" * (1 + len(options.columns)) + "|")
        for spec in options.methods:
            cells = [best[spec, column] for column in options.columns]
            print(f"| `{spec}` | " + " | ".join(f"{ms:,.2f} ({ms / add:,.1f}x)" for ms in cells) + " |", flush=True)


if __name__ == "__main__":
    main()
