"""What compression adds to a training step of GPT-2 (124M) on one device, with no link to wait for.

    python -m benchmarks.overhead default topk torch-powersgd-96

It is meant for a GPU. There it also counts the calls that make the host wait, which plain DDP should match.
"""

import argparse
import os
import warnings

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import contenders
from benchmarks.codecs import DEVICE, best_ms


def measure(name: str, config: GPT2Config, tokens: int, seconds: float) -> tuple[float, int | None]:
    """Milliseconds per step, and the host's waits in one step."""
    model = GPT2LMHeadModel(config).to(DEVICE)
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
    best_ms(step, 0, warm_up=2)
    ms = best_ms(lambda: [step() for _ in range(rounds)], seconds, warm_up=1) / rounds
    if DEVICE.type != "cuda":
        return ms, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        step()
        torch.cuda.set_sync_debug_mode("default")
    return ms, sum("synchronizing" in str(warning.message) for warning in caught)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["default", "topk", "fast-link", "torch-powersgd-96"])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=1.0, help="per contender")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    print("\n| Contender | Step, ms | Over plain DDP | Host waits |\n|---|---|---|---|")
    plain = None
    for name in ["ddp", *map(contenders.checked, options.contenders)]:
        ms, waits = measure(name, GPT2Config(n_layer=options.layers), options.tokens, options.seconds)
        plain = plain or ms
        print(f"| `{name}` | {ms:,.1f} | {ms / plain - 1:+.1%} | {'' if waits is None else waits} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
