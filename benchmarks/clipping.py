"""Time adaptive clipping against `clip_grad_norm_`: python benchmarks/clipping.py [--device cuda]"""

import argparse
import time
from collections.abc import Callable

import torch

from gradcomp_lightning.processing import AdaptiveClipping, GradientProcessingConfig, GradientProcessor

MODELS = [(10, 1_024), (10, 65_536), (10, 1_048_576), (1_000, 256), (1_000, 16_384)]  # tensors, entries in each
ROUNDS = 15
ROUND_SECONDS = 0.02


def seconds_per_call(function: Callable[[], object], calls: int, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cpu":
            return time.process_time()  # Other processes on the machine do not count.
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        function()
    return (now() - start) / calls


def compare(tensors: int, entries: int, device: torch.device) -> tuple[float, float]:
    """The best of several alternating rounds, for torch and for the processor."""
    parameters = [torch.nn.Parameter(torch.empty(entries, device=device)) for _ in range(tensors)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    processor = GradientProcessor(GradientProcessingConfig(clipping=AdaptiveClipping()))
    for _ in range(AdaptiveClipping().history_window):
        processor.process_gradients([torch.rand(4, device=device)])
    contenders = [
        lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0),
        lambda: processor.process_gradients([parameter.grad for parameter in parameters]),
    ]
    calls = max(1, round(ROUND_SECONDS / max(seconds_per_call(contenders[0], 3, device), 1e-6)))
    rounds = [[seconds_per_call(contender, calls, device) for contender in contenders] for _ in range(ROUNDS)]
    fixed, adaptive = map(min, zip(*rounds, strict=True))
    return fixed, adaptive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {device}, one thread\n")
    print("| Tensors | Entries in each | `clip_grad_norm_` (µs) | Adaptive (µs) | Ratio |\n|--:|--:|--:|--:|--:|")
    for tensors, entries in MODELS:
        fixed, adaptive = compare(tensors, entries, device)
        print(f"| {tensors:,} | {entries:,} | {fixed * 1e6:,.0f} | {adaptive * 1e6:,.0f} | {adaptive / fixed:.2f} |")


if __name__ == "__main__":
    main()
