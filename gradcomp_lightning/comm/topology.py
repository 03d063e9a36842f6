"""Which ranks share a machine, and the link and the exchange that suit that."""

import os
import socket
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist

from gradcomp_lightning.comm.exchange import LinkExchange
from gradcomp_lightning.comm.hierarchical import HierarchicalExchange
from gradcomp_lightning.comm.link import Link, ring_bytes
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.torch_compat import process_group_count, timeout_of

# The node's number as set by torchrun and Accelerate, by Lightning's launcher, and by SLURM.
_NODE_VARIABLES = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")


_Split = tuple[dist.ProcessGroup, dist.ProcessGroup] | None
"""This rank's groups inside its machine and between the machines. None if one level serves."""
# Process groups are costly and never freed, so each copy and each split is made once.
_COPIES: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[dist.ProcessGroup]]" = weakref.WeakKeyDictionary()
_SPLITS: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int | None, _Split]]" = weakref.WeakKeyDictionary()


def ranks_by_machine(link: Link, per_machine: int | None = None) -> list[list[int]]:
    """Each machine's ranks, as numbered in `link`. Without `per_machine` this is a collective."""
    size = link.size
    if per_machine is not None:
        if size > per_machine and size % per_machine:
            raise ValueError(f"ranks_per_machine={per_machine} must divide the number of ranks, {size}.")
        return [list(range(first, min(first + per_machine, size))) for first in range(0, size, per_machine)]
    node = next((os.environ[name] for name in _NODE_VARIABLES if name in os.environ), "")
    ours = torch.tensor([zlib.crc32(part.encode()) for part in (socket.gethostname(), node)], device=link.device)
    machines: dict[tuple[int, ...], list[int]] = {}
    for rank, key in enumerate(link.all_gather(ours).tolist()):
        machines.setdefault(tuple(key), []).append(rank)
    return list(machines.values())


@contextmanager
def _without_the_other_ranks(link: Link) -> Iterator[None]:
    """Lets the members of `link` make process groups while the rest of the world does something else."""
    # With a bound device, torch splits the world's NCCL communicator, for which it needs every rank.
    world = Link.world(link.device).group
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        # Members meet under a name that depends on how many groups each is in, so those in fewer must catch up.
        count = process_group_count()
        most = int(link.all_reduce(torch.tensor([count], device=link.device), "MAX"))
        for _ in range(most - count):
            dist.new_group([dist.get_rank()], backend=dist.get_backend(link.group), use_local_synchronization=True)
        yield
    finally:
        world.bound_device_id = bound


def _our_part(link: Link, parts: list[list[int]]) -> dist.ProcessGroup:
    """Make each of `parts` a process group with the backend and timeout of `link`, and return ours."""
    timeout, backend = timeout_of(link.group, link.device), dist.get_backend(link.group)
    members = [[dist.get_global_rank(link.group, rank) for rank in part] for part in parts]
    ours = next(index for index, part in enumerate(parts) if link.rank in part)
    if link.size == dist.get_world_size():
        group = [dist.new_group(ranks, timeout, backend) for ranks in members][ours]
    else:
        with _without_the_other_ranks(link):
            group = dist.new_group(members[ours], timeout, backend, use_local_synchronization=True)
    return cast(dist.ProcessGroup, group)


def _split(link: Link, per_machine: int | None) -> _Split:
    machines = ranks_by_machine(link, per_machine)
    sizes = sorted({len(ranks) for ranks in machines})
    if len(machines) == 1 or sizes == [1]:
        return None
    if len(sizes) > 1:
        announce(
            f"The machines have unequal numbers of ranks ({sizes}), so compression runs between all ranks, not only "
            "between machines. Set ranks_per_machine to a number that divides them all.",
            link.rank,
        )
        return None
    announce(
        f"{len(machines)} machines of {sizes[0]} ranks: averaging exactly inside each, and compressing between them. "
        "To compress between all ranks, set ranks_per_machine=1.",
        link.rank,
    )
    places = [list(ranks) for ranks in zip(*machines, strict=True)]
    return _our_part(link, machines), _our_part(link, places)


def widen(link: Link, batches: int) -> None:
    """Send over process groups of our own, so many that `batches` can be under way. Every rank must call it.

    A communicator runs its collectives in order, so on the user's group any collective would wait for our transfers.
    A link over part of the world keeps its group: a new one could change the names under which the user's next groups
    meet, on some ranks only.
    """
    if 1 < link.size == dist.get_world_size():
        link.slow_part.outbox.groups = _own_groups(link, batches)
    elif link.reserved_groups:
        link.slow_part.outbox.groups = list(link.reserved_groups[:batches])


def reserve_groups(link: Link, batches: int) -> None:
    """Make the process groups for a later `widen` of a link over part of the world. The whole world must call it."""
    link.reserved_groups = _own_groups(link, batches)


def _own_groups(link: Link, count: int) -> list[dist.ProcessGroup]:
    """So many over the ranks of the slow part. Its group is one of them only if we have made it."""
    slow = link.slow_part
    copies = _COPIES.setdefault(slow.group, [slow.group] if link.between else [])
    while len(copies) < count:
        copies.append(_our_part(Link(slow.group, link.device), [list(range(slow.size))]))
    return copies[:count]


def open_link(group: dist.ProcessGroup, device: torch.device, ranks_per_machine: int | None = None) -> Link:
    """A link over `group` that knows its machines, with nothing counted yet. Every rank of `group` must call it."""
    link = Link(group, device)
    if link.size > 2:
        splits = _SPLITS.setdefault(group, {})
        if ranks_per_machine not in splits:
            splits[ranks_per_machine] = _split(Link(group, device), ranks_per_machine)
        if split := splits[ranks_per_machine]:
            inside, between = split
            link.inside = Link(inside, device)  # Only the bytes between machines count.
            link.between = Link(between, device, link.meter)
    return link


def exchange_over(link: Link, config: CompressionConfig, nbytes: int, shards: Link | None = None) -> Exchange:
    """A new exchange for an engine whose tensors have `nbytes` in all. `shards` leads to the other shards of those."""
    dense_bytes = ring_bytes(nbytes, link.size) * config.local_steps
    if link.inside and link.between:
        return HierarchicalExchange(link.inside, link.between, config.exchange, dense_bytes)
    exchange = LinkExchange(link, config.exchange, dense_bytes) if link.size > 1 else Exchange(link.meter)
    if shards and shards.size > 1:
        exchange.machine, exchange.holds_shards = shards, True
    return exchange
