"""Plain DDP with compressed gradients. Run this on both machines, with --node-rank=1 on the second:

torchrun --nnodes=2 --nproc-per-node=1 --node-rank=0 --master-addr=FIRST_HOST examples/ddp_two_machines.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from gpt import GPT, learning_rate_factor, sample_windows, stdlib_text
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import register_compression


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compression", help="a spec string, such as topk:k=0.01 or slow-link")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_factor(step, options.steps))
    sync = register_compression(model, options.compression, optimizer)

    train, validation = stdlib_text()
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(options.steps):
        model(sample_windows(train, 8, generator).to(device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    sync.synchronize()

    with torch.no_grad():
        loss = model.module(sample_windows(validation, 64, torch.Generator().manual_seed(0)).to(device))
    ratio = sync.get_stats().avg_compression_ratio
    print(f"Rank {dist.get_rank()} of {dist.get_world_size()}: validation loss {loss:.6f}, {ratio:.1f}x fewer bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
