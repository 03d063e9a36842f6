"""A machine whose ranks each hold a shard of the model, and each talk to the same shard of the other machines.

Only the first rank is in touch with the coordinator. The shards' transfers differ in size and number, so a rank waits
for its own alone. If any fails, all give up, and they learn of it at the end of a `together` block.
"""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.comm.elastic.link import ERRORS, POLL_SECONDS, Machine
from gradcomp_lightning.comm.elastic.member import Connection, GroupLostError, Member, own_address
from gradcomp_lightning.comm.elastic.membership import LEASE_TIMEOUTS, Plan


class ShardedMachine(Machine):
    """The ranks of this job, which hold one model between them. The job has at least two."""

    def __init__(self, coordinator: str) -> None:
        super().__init__(coordinator, has_ranks=True)
        _, self._host = own_address(coordinator)
        self._store = dist.TCPStore(*self.ask(lambda member: member.address))
        self._connection: Connection | None = None
        """That of a rank other than the first, which has its member's."""
        self._closing: list[threading.Thread] = []
        self._lost_key, self._timeout = "", 0.0
        atexit.register(self.close)

    @property
    def transmits(self) -> bool:
        return True

    @property
    def connection(self) -> Connection:
        return self._connection or super().connection

    def enter(self, plan: Plan) -> None:
        meeting, self._timeout = self.ask(lambda _: (self.connection.meeting, self.connection.timeout))
        self._lost_key = f"{plan.token} is lost"
        if self.rank:  # The other machines come when their step ends, which may take as long as their lease.
            patience = LEASE_TIMEOUTS * self._timeout
            self._connection = Connection(plan, self.name, meeting, self._host, patience, shard=self.rank)

    def leave(self) -> None:
        if self._connection is not None:
            self._closing = [*filter(threading.Thread.is_alive, self._closing), self._connection.close()]
            self._connection = None

    def wait_for(self, has_arrived: Callable[[], bool], staged: Tensor) -> Tensor:
        began = time.monotonic()
        while not has_arrived():
            if self._store.check([self._lost_key]):
                raise GroupLostError
            if self.rank == 0:
                self.member.visit(time.monotonic() - began)
            time.sleep(POLL_SECONDS)
        return staged

    @contextmanager
    def together(self) -> Iterator[None]:
        error: Exception | None = None
        shared = ERRORS if self.rank == 0 else (GroupLostError,)
        try:
            yield
        except shared as caught:
            error = self._give_up(caught)
        failures, began = torch.tensor(int(error is not None), device="cpu"), time.monotonic()
        work = dist.all_reduce(failures, group=self._group, async_op=True)
        assert work is not None
        while self.rank == 0 and error is None and not work.is_completed():
            try:  # Another rank may be waiting for a machine that has stopped, which only the coordinator can tell.
                self.member.visit(time.monotonic() - began)
            except ERRORS as caught:
                error = self._give_up(caught)
            time.sleep(POLL_SECONDS / 10)
        work.wait()

        def fail(_: Member) -> None:
            raise error or GroupLostError

        if failures:
            self.ask(fail)

    def _give_up(self, error: Exception) -> Exception:
        self._store.set(self._lost_key, "")
        return error

    def sum_over_shards(self, value: int) -> int:
        total = torch.tensor(value, dtype=torch.int64, device="cpu")
        dist.all_reduce(total, group=self._group)
        return int(total)

    def close(self) -> None:
        atexit.unregister(self.close)
        self.leave()
        super().close()
        deadline = time.monotonic() + 2 * self._timeout
        while self._closing:
            self._closing.pop().join(max(deadline - time.monotonic(), 0))
