"""What compression adds to a training step of a GPT on one device, with no link to wait for.

    python -m benchmarks.overhead default topk torch-powersgd-96            # GPT-2, 124M
    python -m benchmarks.overhead --layers 24 --width 2048 slow-link slow-link:offload=true   # 1.3B

It is meant for a GPU. There it also gives the peak of allocated memory over plain DDP's, in fp32 copies of the model,
and counts the calls in a round that make the host wait, which plain DDP should match.
"""

import argparse
import gc
import os
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import contenders
from benchmarks.codecs import DEVICE, best_ms


class Result(NamedTuple):
    ms: float
    copies: float | None = None
    """The peak of allocated memory."""
    waits: float | None = None
    """Per step."""


def measure(name: str, config: GPT2Config, tokens: int, seconds: float) -> Result:
    with DEVICE:
        model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    contender = contenders.set_up(name, model, optimizer)
    length = min(tokens, config.n_positions)
    batch = torch.randint(config.vocab_size, (tokens // length, length), device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = contender.model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        contender.after_step()
        optimizer.zero_grad()

    rounds = contender.sync.config.local_steps if contender.sync else 1
    best_ms(step, 0, warm_up=2 + rounds)
    ms = best_ms(lambda: [step() for _ in range(rounds)], seconds, warm_up=1) / rounds
    if DEVICE.type != "cuda":
        return Result(ms)
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        for _ in range(rounds):
            step()
        torch.cuda.set_sync_debug_mode("default")
    copies = torch.cuda.max_memory_allocated() / (4 * model.num_parameters())
    return Result(ms, copies, sum("synchronizing" in str(warning.message) for warning in caught) / rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["default", "topk", "slow-link", "torch-powersgd-96"])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--seconds", type=float, default=1.0, help="per contender")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("\n| Contender | Step, ms | Over plain DDP | More memory | Host waits |\n|---|---|---|---|---|")
    config, plain = GPT2Config(n_layer=options.layers, n_embd=options.width, n_head=options.width // 64), None
    for name in ["ddp", *map(contenders.checked, options.contenders)]:
        gc.collect()  # The last contender's model.
        result = measure(name, config, options.tokens, options.seconds)
        plain = plain or result
        on_gpu = " | " if result.copies is None else f"{result.copies - plain.copies:.2f} | {result.waits:.2g}"
        print(f"| `{name}` | {result.ms:,.1f} | {result.ms / plain.ms - 1:+.1%} | {on_gpu} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
