"""The one door to `torch.distributed` during training. It counts the bytes of every collective."""

import atexit
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.comm.outbox import Outbox
from gradcomp_lightning.engine.device import wait_for
from gradcomp_lightning.engine.exchange import Task
from gradcomp_lightning.engine.stats import Meter
from gradcomp_lightning.torch_compat import stored_values

# Renamed in torch 2.13, where the old names warn.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_PIECE_BYTES = 2**24


@atexit.register  # On import, so that it runs after any handler that makes a collective.
def _pause_at_exit() -> None:
    """Let gloo's threads free the last collective's tensors. If Python is shutting down by then, the process aborts."""
    if Link.ever_opened:
        time.sleep(0.05)


def ring_bytes(nbytes: int, ranks: int) -> float:
    """What a rank sends in a ring all-reduce. A single rank counts the payload itself, so that ratios stay defined."""
    return 2 * (ranks - 1) / ranks * nbytes if ranks > 1 else nbytes


def all_reduce_hops(ranks: int, is_ring: bool) -> int:
    """The hops of a small all-reduce: around a ring twice, or with NCCL up a tree and down."""
    return 2 * (ranks - 1 if is_ring else (ranks - 1).bit_length())


def _paced_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover contiguous `tensor`, for a dense collective each. The host waits between them.

    NCCL's timeout runs from the moment that a collective is queued, and on a slow link a whole model outlasts it.
    """
    for piece in tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize):
        yield piece
        wait_for(tensor.device)


class Link:
    """The collectives among the ranks of a process group. All ranks must make the same calls in the same order.

    The methods named `*_async` are tasks, which a `Transaction` drives. They use the process groups of `outbox`, where
    gathers and all-to-alls stay until `flush`, or until one is waited for. The other methods use `group`, and return
    with the result queued on the current stream.

    Args:
        group: The ranks.
        device: Where the tensors of a collective must be.
        meter: Hears of the bytes that this rank sends. None: they are no part of any stats.
    """

    ever_opened = False
    reserved_groups: Sequence[dist.ProcessGroup] = ()
    """Those that `reserve_groups` has made for the slow part's outbox."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, meter: Meter | None = None) -> None:
        Link.ever_opened = True
        self.group = group
        self.device = device
        self.meter = meter or Meter()
        self.rank = group.rank()
        self.size = group.size()
        self.outbox = Outbox([group])
        self.stages = 2**10
        """How often a backward pass may stop for its earlier transfers. Each stop can cost the link's latency."""
        self.inside: Link | None = None
        """With several machines of several ranks each: the link to the other ranks of this machine."""
        self.between: Link | None = None
        """In that case, the link to the ranks that have our place in the other machines."""

    @staticmethod
    def world(device: torch.device) -> "Link":
        """A link over the default process group."""
        if dist.group.WORLD is None:
            raise ValueError("There is no process group yet. Call torch.distributed.init_process_group first.")
        return Link(dist.group.WORLD, device)

    @property
    def slow_part(self) -> "Link":
        """The link that compressed payloads cross."""
        return self.between or self

    @property
    def all_reduce_hops(self) -> int:
        is_ring = self.device.type == "cpu" or dist.get_backend(self.group) == "gloo"
        return all_reduce_hops(self.size, is_ring)

    def flush(self) -> None:
        """Start the transfers that the tasks have queued."""
        self.outbox.flush()
        if self.between:
            self.between.flush()

    def _share(self, nbytes: float) -> float:
        """With several ranks to a machine, only this rank's share of what leaves the machine counts."""
        return nbytes / self.inside.size if self.inside else nbytes

    def _count(self, nbytes: float) -> None:
        self.meter.add(sent_bytes=self._share(nbytes))

    def all_reduce_bytes(self, nbytes: int) -> float:
        """What an all-reduce of that size counts as. For the gradients, it is what plain DDP would send."""
        return self._share(ring_bytes(nbytes, self.size))

    def mean_async(self, tensor: Tensor) -> Task[None]:
        """Replace `tensor` with its mean over the ranks."""
        yield self._start_mean(tensor, self.outbox.groups[0])

    def mean_future(self, tensor: Tensor) -> torch.futures.Future[Tensor]:
        """The mean of a dense or sparse tensor, as DDP takes it from a communication hook."""
        return self._start_mean(tensor, self.group).get_future().then(lambda done: done.value()[0])

    def _start_mean(self, tensor: Tensor, group: dist.ProcessGroup) -> dist.Work:
        self._count(ring_bytes(stored_values(tensor).nbytes, self.size))
        # Dividing first, as DDP does, keeps a half-precision sum from overflowing.
        return dist.all_reduce(tensor.div_(self.size), group=group, async_op=True)

    def all_gather_async(self, row: Tensor) -> Task[Tensor]:
        """Every rank's row of bytes. `row` has the shape (1, length)."""
        return (yield from self._send(row.expand(self.size, -1)))

    def all_to_all_async(self, rows: Tensor) -> Task[Tensor]:
        """Send row i of these bytes to rank i, and return the rows that were sent to us."""
        return (yield from self._send(rows))

    def mean_in_two_hops(self, tensor: Tensor) -> Task[Tensor]:
        """The mean of a small tensor. Unlike a ring's, its hops share the outbox's batches, and hold none up."""
        shards = pad(tensor.flatten(), (0, -tensor.numel() % self.size)).view(self.size, -1)
        received = yield from self.all_to_all_async(shards.view(torch.uint8))
        mean = received.flatten().clone().view(tensor.dtype).view(self.size, -1).mean(0, keepdim=True)
        means = yield from self.all_gather_async(mean.view(torch.uint8))
        return means.flatten().clone().view(tensor.dtype)[: tensor.numel()].view(tensor.shape)

    def _send(self, rows: Tensor) -> Task[Tensor]:
        self._count((self.size - 1) * rows[0].nbytes)
        batch, columns = self.outbox.add(rows)
        del rows
        yield batch
        return batch.received[:, columns].contiguous()

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        """Reduce `tensor` in place, and return it. `op` is the name of a `ReduceOp`."""
        self._count(ring_bytes(tensor.nbytes, self.size))
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group=self.group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's contiguous tensor, stacked."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self._count((self.size - 1) * tensor.nbytes)
        _all_gather(stacked.view(-1), tensor.view(-1), group=self.group)
        return stacked

    def all_gather_flag(self, flag: bool) -> list[bool]:
        """Every rank's flag. The host waits for them."""
        return self.all_gather(torch.tensor(flag, dtype=torch.uint8, device=self.device)).bool().tolist()

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """This rank's part of the sum of a flat tensor, whose length the number of ranks must divide."""
        part = tensor.new_empty(len(tensor) // self.size)
        self._count((self.size - 1) * part.nbytes)
        _reduce_scatter(part, tensor, group=self.group)
        return part

    def reduce(self, tensor: Tensor, target: int) -> None:
        """Leave the sum in the `tensor` of rank `target`. What the others' then hold is undefined."""
        self._count(ring_bytes(tensor.nbytes, self.size) / 2)
        dist.reduce(tensor, group=self.group, group_dst=target)

    def all_to_all_uneven(self, out: Tensor, sent: Tensor, out_sizes: list[int], sent_sizes: list[int]) -> None:
        """Send each rank its run of flat `sent`, and fill `out` with what the ranks sent us."""
        self._count((len(sent) - sent_sizes[self.rank]) * sent.itemsize)
        dist.all_to_all_single(out, sent, out_sizes, sent_sizes, group=self.group)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrite `tensor` with that of rank `source`, and return it."""
        self._count(ring_bytes(tensor.nbytes, self.size) / 2)
        dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def broadcast_all(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """`broadcast` for as much as a whole model, on any device and with any strides. The host waits."""
        for tensor in filter(Tensor.numel, tensors):
            staged = tensor.to(self.device).contiguous()
            for piece in _paced_pieces(staged):
                self.broadcast(piece, source)
            tensor.copy_(staged)

    def mean_all(self, tensors: Iterable[Tensor]) -> None:
        """Replace as much as a whole model with its mean over the ranks, summed in at least fp32. The host waits."""
        for tensor in filter(Tensor.numel, tensors):
            share = tensor.to(self.device, torch.promote_types(tensor.dtype, torch.float32)) / self.size
            staged = share.contiguous()
            for piece in _paced_pieces(staged):
                self.all_reduce(piece)
            tensor.copy_(staged)
