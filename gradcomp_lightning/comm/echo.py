"""A link with no network, on which one process can count and time what it would do as one of many."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.comm.link import Link, ring_bytes
from gradcomp_lightning.engine.exchange import Task

# More process groups than any schedule asks for, so that none makes new ones.
_GROUPS = 8


class _Arrived:
    def wait(self) -> None:
        pass


class EchoLink(Link):
    """Rank 0 of `ranks`. It counts as a real link does, and answers as if every rank had sent what it did.

    Only the methods named `*_async` work. The shards of exact top-k differ in form, so its result must not be decoded.
    """

    def __init__(self, ranks: int, device: torch.device) -> None:
        super().__init__(dist.ProcessGroup(dist.HashStore(), 0, ranks), device)
        self.outbox.groups *= _GROUPS

    def mean_async(self, tensor: Tensor) -> Task[None]:
        self._count(ring_bytes(tensor.nbytes, self.size))
        yield _Arrived()

    def _send(self, rows: Tensor) -> Task[Tensor]:
        self._count((self.size - 1) * rows[0].nbytes)
        yield _Arrived()
        return rows[:1].repeat(self.size, 1)
