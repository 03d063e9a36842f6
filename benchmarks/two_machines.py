"""Two torchrun agents of two ranks each, in private network namespaces that a limited link joins.

Trains the small GPT with DDP and with FSDP2, plain and compressed. Counts the bytes on the link, and resumes each
compressed run from files. Needs Linux, iproute2 and util-linux.

    python -m benchmarks.two_machines [SPEC] [--megabits 100]

With --train it runs the GPT's whole recipe instead, on the same data in each layout, and prints the loss and the bytes.

    python -m benchmarks.two_machines slow-link --train FSDP2 DDP DDP-2

With --run the agents start a script of your own, and the bytes of the whole job are printed. The namespaces reach no
other network, so download a model first.

    HF_HUB_OFFLINE=1 ACCELERATE_USE_CPU=true GRADCOMP_CONFIG=slow-link \\
        python -m benchmarks.two_machines --run examples/finetune_fsdp2.py --steps 18
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks import link
from benchmarks.workloads import WORKLOADS
from examples import gpt
from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state

# These exist only inside the two namespaces.
INTERFACE, ADDRESSES = "wire", ("10.77.0.1", "10.77.0.2")
SAVED_AT, STEPS = 3, 9
PARTS = ("model", "optimizer")
LAYOUTS = {"FSDP2": "two shards a machine", "DDP": "two ranks a machine", "DDP-2": "one rank a machine"}


def _shard(model: Any, mesh: Any) -> None:
    for module in [*(layer for layer in model.modules() if isinstance(layer, gpt.Layer)), model]:
        fully_shard(module, mesh=mesh)


def _build(mesh: Any, spec: str | None, seed: int) -> tuple[Any, torch.optim.Optimizer, Any]:
    torch.manual_seed(seed)
    model: Any = gpt.GPT()
    if mesh is None:
        model = DistributedDataParallel(model)
    else:
        _shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return model, optimizer, spec and register_compression(model, spec, optimizer)


def _train(model: Any, optimizer: torch.optim.Optimizer, text: torch.Tensor, steps: range) -> None:
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        model(gpt.sample_windows(text, 1, generator)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _run(mesh: Any, spec: str | None, text: torch.Tensor, folder: str) -> dict[str, Any]:
    model, optimizer, sync = _build(mesh, spec, seed=0)
    _train(model, optimizer, text, range(SAVED_AT))
    if sync:
        dcp.save(dict(zip(PARTS, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        save_rank_state(sync.state_dict(), folder, dist.get_rank(), dist.get_world_size())
        sync.metrics()
    dist.barrier()
    counted, began = link.bytes_sent(INTERFACE), time.perf_counter()
    _train(model, optimizer, text, range(SAVED_AT, STEPS))
    dist.barrier()
    steps = STEPS - SAVED_AT
    result = {"bytes": (link.bytes_sent(INTERFACE) - counted) / steps, "seconds": (time.perf_counter() - began) / steps}
    if not sync:
        return result
    result["logged"] = sync.metrics()["compression/ratio"]

    resumed, optimizer, sync = _build(mesh, spec, seed=1)
    state = dict(zip(PARTS, get_state_dict(resumed, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    sync.load_state_dict(load_rank_state(folder, dist.get_rank(), dist.get_world_size()))
    _train(resumed, optimizer, text, range(SAVED_AT, STEPS))
    pairs = zip(model.parameters(), resumed.parameters(), strict=True)
    same = torch.tensor(all(torch.equal(*(getattr(p, "_local_tensor", p) for p in pair)) for pair in pairs)).int()
    dist.all_reduce(same, dist.ReduceOp.MIN)
    return result | {"exact": bool(same)}


def _whole_recipe(layout: str, spec: str, options: argparse.Namespace) -> None:
    """Counts all that leaves the first machine, from the first step to the end of the last round."""
    workload = dataclasses.replace(WORKLOADS[options.workload](), global_batch=True, bf16=False)
    steps, mesh, rank = options.steps or workload.steps, hybrid_mesh("cpu"), dist.get_rank()
    group = mesh.get_group("replicate") if layout == "DDP-2" else None
    if group and rank % 2:
        return
    torch.manual_seed(options.seed)
    model: Any = workload.model()
    dense = sum(parameter.nbytes for parameter in model.parameters())
    if layout == "FSDP2":
        _shard(model, mesh)
    else:
        model = DistributedDataParallel(model, process_group=group)
    (optimizer,) = workload.optimizers(model, workload.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: workload.schedule(step, steps))
    sync = register_compression(model, spec, optimizer)
    batches = workload.batches(2 * workload.batch, options.seed, dist.get_rank(group), dist.get_world_size(group))
    counted = link.bytes_sent(INTERFACE)
    for _ in range(steps):
        workload.step(model, next(batches), [optimizer])
        optimizer.zero_grad()
        scheduler.step()
    sync.synchronize()
    dist.barrier(group)
    sent = (link.bytes_sent(INTERFACE) - counted) / steps
    if rank == 0 or (rank == 1 and layout == "FSDP2"):
        with torch.no_grad():
            loss = workload.evaluate(model.eval() if layout == "FSDP2" else model.module.eval())["loss"]
    if rank == 0:
        print(
            f"{layout} ({LAYOUTS[layout]}): loss {loss:.4f}. {sent / 1e3:,.1f} kB leave a machine per step, "
            f"{dense / sent:.1f}x fewer than its gradient has; logged {sync.get_stats().avg_compression_ratio:.1f}x.",
            flush=True,
        )


def _rank(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    for layout in options.train:
        _whole_recipe(layout, options.spec, options)
        dist.barrier()
    exact = bool(options.train) or _few_steps(options.spec, options.folder)
    dist.destroy_process_group()
    sys.exit(not exact)


def _few_steps(spec: str, folder: str) -> bool:
    """Return whether the resumed runs are exact."""
    text, exact = gpt.stdlib_text()[0], True
    for name, mesh in (("DDP", None), ("FSDP2", hybrid_mesh("cpu"))):
        plain, ours = (_run(mesh, each, text, f"{folder}/{name}") for each in (None, spec))
        exact &= ours["exact"]
        if dist.get_rank() == 0:
            print(
                f"{name}: {plain['bytes'] / 1e3:,.0f} kB leave a machine per step plain ({plain['seconds']:.2f} s), "
                f"and {ours['bytes'] / 1e3:,.1f} kB compressed ({ours['seconds']:.2f} s): "
                f"{plain['bytes'] / ours['bytes']:.1f}x fewer, logged {ours['logged']:.1f}x. "
                f"The resumed run is {'exact' if ours['exact'] else 'NOT exact'}.",
                flush=True,
            )
    return exact


def _agents(megabits: float, script: list[str]) -> int:
    """Runs in the first machine's namespace, and makes the second."""
    link.bring_up(None, 1)
    holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with (
        subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second,
        tempfile.TemporaryDirectory() as folder,
    ):
        assert second.stdout and second.stdout.readline(), "The second namespace could not be made."
        pair = f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second.pid}"
        subprocess.run(pair.split(), check=True)
        agents = []
        for node, enter in enumerate(([], ["nsenter", f"--net=/proc/{second.pid}/ns/net"])):
            for command in (
                "ip link set lo up",
                f"ip address add {ADDRESSES[node]}/30 dev {INTERFACE}",
                f"ip link set {INTERFACE} up mtu 9000",
                f"tc qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst 32kb latency 2s",
            ):
                subprocess.run([*enter, *command.split()], check=True)
            launch = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank {node}"
            launch += f" --master-addr {ADDRESSES[0]} --master-port 29500"
            program = script or ["-m", "benchmarks.two_machines", *sys.argv[1:], "--folder", folder]
            agents.append([*enter, sys.executable, *launch.split(), *program])
        environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
        started = [subprocess.Popen(agent, env=environment | {"TORCH_CPP_LOG_LEVEL": "ERROR"}) for agent in agents]
        code = max([abs(agent.wait()) for agent in started])
        if script:
            print(f"{link.bytes_sent(INTERFACE) / 1e6:,.1f} MB have left the first machine.")
        return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec", nargs="?", default="default")
    parser.add_argument("--megabits", type=float, default=100, help="in each direction")
    parser.add_argument("--train", nargs="+", choices=LAYOUTS, default=[])
    parser.add_argument("--workload", choices=[name for name in WORKLOADS if name.startswith("gpt")], default="gpt")
    parser.add_argument("--steps", type=int, help="of --train; by default the workload's own")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", nargs=argparse.REMAINDER, default=[], help="a script and its arguments")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        _rank(options)
    if options.isolated:
        sys.exit(_agents(options.megabits, options.run))
    command = [sys.executable, "-m", "benchmarks.two_machines", "--isolated", *sys.argv[1:]]
    sys.exit(subprocess.call(link.isolated(command)))


if __name__ == "__main__":
    main()
