"""Messages that leave at the same time share one all-to-all, and so pay the link's latency once.

A communicator runs its collectives one after another, and a ring takes a hop for each peer. An all-to-all takes one hop
on any number of ranks, and can carry a gather too, as the same row for everyone.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.engine.exchange import Work


class Batch:
    """The messages of one all-to-all. Each is a matrix of bytes with a row for each rank."""

    def __init__(self, send: Callable[[], None]) -> None:
        self.messages: list[Tensor] = []
        self.length = 0
        self._send = send
        self._work: Work | None = None

    def launch(self, start: Callable[[Tensor, Tensor], Work]) -> None:
        rows = self.messages[0].contiguous() if len(self.messages) == 1 else torch.cat(self.messages, dim=1)
        self.messages.clear()
        self.received = torch.empty_like(rows)
        self._work = start(self.received, rows)

    def wait(self) -> None:
        if self._work is None:
            self._send()
        assert self._work is not None
        self._work.wait()


class Outbox:
    """Collects messages until `flush`, or until one of them is waited for.

    Args:
        groups: Process groups with the same members. Batches take turns on them, so that as many can be under way.
    """

    def __init__(self, groups: list[dist.ProcessGroup]) -> None:
        self.groups = groups
        self._batch: Batch | None = None
        self._launched = 0

    def add(self, rows: Tensor) -> tuple[Batch, slice]:
        """Return the batch, and its columns that will hold what the ranks sent us. `rows` is read at the launch."""
        batch = self._batch = self._batch or Batch(self.flush)
        batch.messages.append(rows)
        batch.length += rows.shape[1]
        return batch, slice(batch.length - rows.shape[1], batch.length)

    def start(self, received: Tensor, rows: Tensor) -> Work:
        group = self.groups[self._launched % len(self.groups)]
        return cast(Work, dist.all_to_all_single(received, rows, group=group, async_op=True))

    def flush(self) -> None:
        if self._batch is not None:
            self._batch.launch(self.start)
            self._batch = None
            self._launched += 1
