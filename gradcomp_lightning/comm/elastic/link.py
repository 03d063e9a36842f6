"""The link between machines. A machine's first rank is on it, and tells the other ranks what it learns.

In a sharded machine every rank is: see `shards.py`.
"""

import functools
import json
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.comm.elastic.member import PATIENCE, Connection, GroupLostError, Member
from gradcomp_lightning.comm.elastic.membership import Plan, RunUnavailableError
from gradcomp_lightning.comm.link import Link, ring_bytes
from gradcomp_lightning.comm.objects import broadcast_object
from gradcomp_lightning.comm.outbox import Outbox
from gradcomp_lightning.engine.exchange import Task
from gradcomp_lightning.engine.stats import Meter

POLL_SECONDS = 0.001
ERRORS = (GroupLostError, RunUnavailableError, ConnectionError, ImportError, ValueError, RuntimeError)
_Launch = Callable[..., Any]
"""It takes a process group and the tensor `staged`, and returns the work."""


@functools.cache
def machine_seed() -> int:
    """Return a random seed that is the same on all ranks of this job. Every rank must make the first call.

    In elastic training each machine is a job of its own, and must see other data than the rest. Pass this to a sampler
    or a generator that does not draw from torch's global one.

    Example:
        >>> from torch.utils.data import DistributedSampler
        >>> from gradcomp_lightning import machine_seed
        >>> sampler = DistributedSampler(range(100), num_replicas=1, rank=0, seed=machine_seed())
    """
    return broadcast_object(secrets.randbits(31), 0)


class Machine:
    """The ranks of this job, which hold the same weights and act as one.

    Args:
        coordinator: HOST:PORT.
        has_ranks: Whether the default process group's ranks make up the machine. Otherwise this process does.
    """

    def __init__(self, coordinator: str, has_ranks: bool) -> None:
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if has_ranks else (0, 1)
        # On the host, and patient enough for all that the first rank may wait for.
        self._group: Any = dist.new_group(None, timedelta(seconds=2 * PATIENCE), "gloo") if self.ranks > 1 else None
        self._member: Member | None = None

        def connect() -> str:
            self._member = Member(coordinator)
            return self._member.name

        self.name: str = self._on_first_rank(connect)

    def ask(self, question: Callable[[Member], Any]) -> Any:
        """Return on all ranks, as JSON would, what `question` gives on the first. All raise its error."""
        return self._on_first_rank(lambda: question(self.member))

    @property
    def member(self) -> Member:
        """Only the first rank has it."""
        assert self._member is not None
        return self._member

    def _on_first_rank(self, call: Callable[[], Any]) -> Any:
        if self._group is None:
            return call()
        text = b""
        if self.rank == 0:
            try:
                text = json.dumps([None, call()]).encode()
            except ERRORS as error:
                text = json.dumps([[isinstance(error, kind) for kind in ERRORS].index(True), str(error)]).encode()
        length = int(self.share(torch.tensor(len(text), device="cpu")))
        row = self.share(torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8))
        kind, answer = json.loads(row.numpy().tobytes())
        if kind is not None:
            raise ERRORS[kind](answer)
        return answer

    def share(self, tensor: Tensor) -> Tensor:
        """Overwrite a CPU tensor with the first rank's."""
        if self._group is not None and tensor.numel():
            dist.broadcast(tensor, 0, self._group)
        return tensor

    @property
    def transmits(self) -> bool:
        """Whether this rank is on the link."""
        return self.rank == 0

    @property
    def connection(self) -> Connection:
        """That of a rank which `transmits`, while the machine is in a group."""
        assert self.member.connection is not None
        return self.member.connection

    def enter(self, plan: Plan) -> None:
        """The first rank has connected to a new group."""

    def leave(self) -> None:
        """The first rank is about to leave its group."""

    def wait_for(self, has_arrived: Callable[[], bool], staged: Tensor) -> Tensor:
        """Return what a transfer has written to `staged` on the rank that made it."""

        def block(member: Member) -> None:
            began = time.monotonic()
            while not has_arrived():
                member.visit(time.monotonic() - began)
                time.sleep(POLL_SECONDS)

        self.ask(block)
        return self.share(staged)

    def together(self) -> AbstractContextManager[None]:
        """A block that waits for transfers. If one fails, it raises on all ranks."""
        return nullcontext()

    def sum_over_shards(self, value: int) -> int:
        """It wraps around at 64 bits. Ranks that hold the same weights count as one shard."""
        return value

    def close(self) -> None:
        if self._member is not None:
            self._member.close()


class Transfer:
    """A collective among the machines. It works on a copy on the host, so one that fails leaves `result` as it was."""

    def __init__(self, machine: Machine, result: Tensor, launch: _Launch) -> None:
        self._machine, self._result = machine, result
        self._staged: Tensor | None = result.to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._launch: Callable[[dist.ProcessGroup], Any] | None = functools.partial(launch, staged=self._staged)
        self._work: Any = None
        if machine.transmits:
            self._start_once_connected()

    def _start_once_connected(self) -> None:
        """Only a group's first transfer can be early, on a shard whose connection is not yet made."""
        group = self._machine.connection.group
        if self._launch is not None and group.done() and group.exception() is None:
            self._work, self._launch = self._launch(group.result()), None

    def has_arrived(self) -> bool:
        """Only a rank that transmits can tell."""
        self._start_once_connected()
        try:
            if self._work is None:
                if (group := self._machine.connection.group).done():
                    group.result()
                return False
            if not self._work.is_completed():
                return False
            self._work.wait()
        except RuntimeError:
            raise GroupLostError from None
        return True

    def wait(self) -> Tensor:
        if self._staged is not None:
            self._result.copy_(self._machine.wait_for(self.has_arrived, self._staged))
            self._staged = self._launch = None
        return self._result


class _ElasticOutbox(Outbox):
    def __init__(self, link: "ElasticLink") -> None:
        super().__init__([])
        self._link = link

    def start(self, received: Tensor, rows: Tensor) -> Transfer:
        return self._link.all_to_all(received, lambda: rows)


class ElasticLink(Link):
    """A link whose parties are the machines of one group. Any wait for it may raise `GroupLostError`.

    Args:
        machine: This one.
        rank: Its place in the group.
        size: The number of machines.
        device: That of the model.
        meter: Hears of the bytes that this machine sends.
    """

    def __init__(self, machine: Machine, rank: int, size: int, device: torch.device, meter: Meter) -> None:
        self.machine, self.rank, self.size, self.device, self.meter = machine, rank, size, device, meter
        self.holders = size
        """How many machines, from the first on, hold the model. The others are fetching it."""
        self.outbox = _ElasticOutbox(self)
        self.inside = self.between = None
        self._under_way: list[Transfer] = []

    def _start(self, result: Tensor, launch: _Launch) -> Transfer:
        self._under_way.append(Transfer(self.machine, result, launch))
        return self._under_way[-1]

    def has_arrived(self) -> bool:
        """Whether no wait for a transfer that has started would block. Only a rank that transmits can tell."""
        return all(transfer.has_arrived() for transfer in self._under_way)

    def begin_tick(self) -> None:
        """All earlier transfers have arrived."""
        self._under_way.clear()

    def all_to_all(
        self, received: Tensor, sent: Callable[[], Tensor], sizes: tuple[Any, Any] = (None, None)
    ) -> Transfer:
        """Start one. A rank that transmits calls `sent`. `sizes` are those to receive and to send, if uneven."""

        def launch(group: dist.ProcessGroup, staged: Tensor) -> Any:
            rows = sent().to("cpu").contiguous()
            return dist.all_to_all_single(staged, rows, *sizes, group=group, async_op=True)

        return self._start(received, launch)

    def _start_reduction(self, tensor: Tensor, op: str) -> Transfer:
        self._count(ring_bytes(tensor.nbytes, self.size))
        kind = getattr(dist.ReduceOp, op)
        return self._start(tensor, lambda group, staged: dist.all_reduce(staged, kind, group, async_op=True))

    def mean_async(self, tensor: Tensor) -> Task[None]:
        yield self._start_reduction(tensor.div_(self.size), "SUM")

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor:
        return self._start_reduction(tensor, op).wait()

    def all_gather(self, tensor: Tensor) -> Tensor:
        self._count((self.size - 1) * tensor.nbytes)
        rows = tensor.expand(self.size, *tensor.shape)
        return self.all_to_all(rows.new_empty(rows.shape), lambda: rows).wait()

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        self._count(ring_bytes(tensor.nbytes, self.size) / 2)
        return self._start(
            tensor, lambda group, staged: dist.broadcast(staged, group=group, group_src=source, async_op=True)
        ).wait()

    def mean_all(self, tensors: Iterable[Tensor]) -> None:
        """The mean over the machines that hold the model."""
        for tensor in tensors:
            share = tensor * (self.size / self.holders if self.rank < self.holders else 0)
            super().mean_all([share])
            tensor.copy_(share)
