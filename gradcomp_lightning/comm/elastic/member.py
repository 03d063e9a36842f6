"""A machine's place in a run. Its first rank keeps in touch with the coordinator, and connects to the others."""

import atexit
import contextlib
import dataclasses
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradcomp_lightning.comm.elastic.coordinator import Caller, connect, read_quorum
from gradcomp_lightning.comm.elastic.membership import Plan, Quorum, Status, Version
from gradcomp_lightning.config import split_address
from gradcomp_lightning.torch_compat import gloo_group

REACH_SECONDS = 30.0
PATIENCE = 1800.0
"""The longest that a machine waits without any progress, as torch's process groups do."""


class GroupLostError(Exception):
    """The group cannot go on: a transfer has failed, or a machine has left or wants to join."""


class Connection:
    """The process group of one plan. It connects in the background.

    Args:
        plan: The machines.
        name: This one's.
        meeting: The host and the port of the first machine's store.
        host: The address on which this rank listens.
        timeout: It tries for twice as many seconds.
        shard: Where the machines are sharded, each shard has a group of its own.
    """

    def __init__(
        self, plan: Plan, name: str, meeting: tuple[str, int], host: str, timeout: float, shard: int = 0
    ) -> None:
        self.plan, self.meeting, self.timeout = plan, meeting, timeout
        self.rank = plan.members.index(name)
        self.lost = False
        self.group: Future[dist.ProcessGroup] = Future()
        self._connecting = threading.Thread(target=self._connect, args=(host, shard), daemon=True)
        self._connecting.start()

    def _connect(self, host: str, shard: int) -> None:
        try:
            limit = timedelta(seconds=2 * self.timeout)
            prefix = f"{self.plan.token}/shard {shard}" if shard else self.plan.token
            store = dist.PrefixStore(prefix, dist.TCPStore(*self.meeting, timeout=limit))
            self.group.set_result(gloo_group(store, self.rank, len(self.plan.members), host, limit))
        except RuntimeError as error:
            self.group.set_exception(error)

    def close(self) -> threading.Thread:
        """Free the group on the thread that this returns. That waits for its transfers, and one may never end."""
        self.lost = True
        closing = threading.Thread(target=self._close, daemon=True)
        closing.start()
        return closing

    def _close(self) -> None:
        """gloo has no call to end transfers, but closes all sockets when a receive times out."""
        self._connecting.join()
        for peer in set(range(len(self.plan.members))) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self.group.result().recv([torch.zeros(1, device="cpu")], peer, 2**30).wait(timedelta(milliseconds=1))
        self.group = Future()


def own_address(coordinator: str) -> tuple[socket.AddressFamily, str]:
    """That of the interface which leads to the coordinator. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(*split_address(coordinator), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return family, probe.getsockname()[0]


class Member:
    """The training loop calls it, and its thread hears the quorums.

    Args:
        coordinator: HOST:PORT.

    Raises:
        ConnectionError: Nothing answers there.
    """

    def __init__(self, coordinator: str) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._coordinator = coordinator
        try:
            family, self._host = own_address(coordinator)
            connect(coordinator, REACH_SECONDS)
        except (OSError, RuntimeError) as error:
            raise self._unreachable(str(error)) from None
        # By itself the store would listen on all interfaces.
        listener = socket.create_server((self._host, 0), family=family)
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._host, self._port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._lock = threading.Lock()
        self._caller = Caller(coordinator, self.name, self._report, self._hear)
        self._quorum: Quorum | None = None
        self._heard = self._visited = time.monotonic()
        self.connection: Connection | None = None
        self._closing: list[threading.Thread] = []
        self._failed_connections = 0
        atexit.register(self.close)

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port of this machine's store."""
        return self._host, self._port

    def _unreachable(self, cause: str) -> ConnectionError:
        return ConnectionError(
            f"No coordinator answers at {self._coordinator} ({cause}). Start one with `gradcomp coordinator --bind "
            f"{self._coordinator}`. Unless it is given that flag, it listens only on its own machine."
        )

    def join(self, job: dict[str, Any], shapes: dict[str, str], first_batch: int | None) -> None:
        """Describe this machine. The others hear of it at the first `ask_for_group`."""
        self._shapes = shapes
        self.status = Status(self.name, self._host, self._port, job, first_batch)

    def ask_for_group(self, versions: list[Version], frozen: int) -> None:
        """Leave the present group, if there is one."""
        with self._lock:
            connection, self.connection, status = self.connection, None, self.status
            status.versions, status.frozen, status.group, status.away = versions, frozen, None, False
            status.attempt += 1
            self._visited = time.monotonic()
        if connection is not None:
            self._closing = [*filter(threading.Thread.is_alive, self._closing), connection.close()]
        elif status.attempt == 1:
            self._heard = time.monotonic()
            self._caller.start()

    def _report(self) -> dict[str, Any]:
        with self._lock:
            return {"status": dataclasses.asdict(self.status)}

    def _hear(self, data: dict[str, Any]) -> None:
        if (quorum := read_quorum(data)) is None:
            return
        with self._lock:
            status, lease, now = self.status, quorum.witness.lease, time.monotonic()
            self._quorum, self._heard, self._caller.timeout = quorum, now, quorum.witness.timeout
            status.shapes = self._shapes if len({each.job["model"] for each in quorum.statuses}) > 1 else None
            status.away |= now - self._visited > lease and any(each.waited > lease for each in quorum.members)
            if self.connection is not None:
                self.connection.lost |= status.away or not quorum.keeps(self.connection.plan)
            elif (plan := quorum.plan()) and self._asked_in(quorum):
                first = next(member for member in quorum.members if member.name == plan.members[0])
                meeting = first.host, first.port
                self.connection = Connection(plan, self.name, meeting, self._host, quorum.witness.timeout)
                status.group, status.term = plan.token, plan.term

    def _asked_in(self, quorum: Quorum) -> bool:
        return any((each.name, each.attempt) == (self.name, self.status.attempt) for each in quorum.members)

    def visit(self, waited: float) -> str | None:
        """The training loop is here, and has waited for so many seconds. Return what stops all ticks, if anything.

        Raises:
            GroupLostError: This machine must ask for a new group.
            ValueError: The run refuses it.
            ConnectionError: It has never heard from the coordinator, or cannot reach the other machines.
            RuntimeError: The run is over, or has made no progress for too long.
        """
        self._visited, self.status.waited = time.monotonic(), waited
        if self._caller.failure:
            raise self._caller.failure
        if self.status.finished and self._quorum and waited > self._quorum.witness.lease:
            raise GroupLostError
        obstacle = self._obstacle()
        if waited > PATIENCE:
            raise RuntimeError(f"This machine has waited {PATIENCE:,.0f} s for {obstacle or 'the other machines'}.")
        return obstacle

    def _obstacle(self) -> str | None:
        with self._lock:
            quorum, connection, silent = self._quorum, self.connection, time.monotonic() - self._heard
        if quorum is None:
            if silent > 2 * REACH_SECONDS:
                raise self._unreachable("another service has that port")
            return "the coordinator"
        if objection := quorum.objections.get(self.name):
            raise ValueError(objection)
        if self.status.finished:
            return None
        if self.status.away or (connection is not None and connection.lost):
            raise GroupLostError
        if silent > (quorum.witness.lease if connection else quorum.witness.timeout * 2):
            return "the coordinator"
        if connection is None:
            return quorum.obstacle() or "the other machines"
        if not connection.group.done():
            return "the other machines"
        self._check(connection)
        return None

    def _check(self, connection: Connection) -> None:
        """A machine that fails while the group connects fails one attempt. A firewall fails them all."""
        if (error := connection.group.exception()) is None:
            self._failed_connections = 0
            return
        self._failed_connections += 1
        if self._failed_connections >= 3 and connection.rank >= connection.plan.holders:
            raise ConnectionError(
                f"This machine, {self._host}, reaches the coordinator but not the other machines ({error}). They "
                "need all TCP ports open to each other."
            )
        raise GroupLostError

    def finish(self) -> None:
        """Tell the coordinator that the run has ended, and stop calling it."""
        self.status.finished, deadline = True, time.monotonic() + 2 * self._caller.timeout
        while not (self._quorum and self._quorum.finished) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._caller.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._caller.close()
        if self.connection is not None:
            self._closing.append(self.connection.close())
            self.connection = None
        deadline = time.monotonic() + 2 * self._caller.timeout
        while self._closing:
            self._closing.pop().join(max(deadline - time.monotonic(), 0))
