"""torchft's Lighthouse, and the calls to it. The coordinator takes part in each quorum itself, to remember the run."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from gradcomp_lightning.comm.elastic.membership import PROTOCOL, Quorum, Status, Witness

_COORDINATOR = "coordinator"
_PAUSE = 0.2
DEFAULT_TIMEOUT = 5.0


def _torchft() -> Any:
    os.environ.setdefault("RUST_LOG", "error")  # Otherwise it logs every quorum.
    try:
        import torchft.coordination
    except ImportError as error:
        raise ImportError(
            f"Elastic training needs torchft ({error}): pip install 'gradcomp-lightning[elastic]'. It has wheels for "
            "Linux on x86-64, with Python up to 3.13."
        ) from error
    return torchft.coordination


def connect(address: str, seconds: float) -> Any:
    """A client of the Lighthouse. It keeps trying for `seconds`, and then raises RuntimeError."""
    return _torchft().LighthouseClient(f"http://{address}", timedelta(seconds=seconds))


class Caller:
    """Asks for one quorum after another, and sends heartbeats, on threads of its own until it is closed.

    Args:
        address: The coordinator's.
        name: Unique among those that call it.
        report: Gives the data for the next quorum.
        hear: Gets each quorum's data, by name.
    """

    def __init__(
        self, address: str, name: str, report: Callable[[], dict[str, Any]], hear: Callable[[dict[str, Any]], None]
    ) -> None:
        self.timeout = DEFAULT_TIMEOUT
        """The seconds without a heartbeat after which the coordinator gives a caller up."""
        self.failure: Exception | None = None
        """What `report` or `hear` has raised. The calls have then ended."""
        self._address, self._name, self._report, self._hear = address, name, report, hear
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(call,), daemon=True) for call in (self._beat, self._ask)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def _beat(self, client: Any) -> None:
        client.heartbeat(self._name, timedelta(seconds=self.timeout))

    def _ask(self, client: Any) -> None:
        with self._fatal():
            data = self._report() | {"protocol": PROTOCOL}
        quorum = client.quorum(self._name, timedelta(seconds=3 * self.timeout), data=data)
        with self._fatal():
            self._hear({member.replica_id: member.data or {} for member in quorum.participants})

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            self._closed.set()
            raise RuntimeError from error

    def _repeat(self, call: Callable[[Any], None]) -> None:
        client = None
        while not self._closed.is_set():
            try:
                client = client or connect(self._address, 1)
                call(client)
            except (RuntimeError, TimeoutError):  # The coordinator is down, or out of reach.
                client = None
            self._closed.wait(_PAUSE)

    def close(self) -> None:
        """A thread that is inside torchft when Python exits would abort the process, so this waits for them."""
        self._closed.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


def _statuses(data: dict[str, Any]) -> list[Status]:
    ours = (each for name, each in data.items() if name != _COORDINATOR and each.get("protocol") == PROTOCOL)
    return [Status(**each["status"]) for each in ours]


def read_quorum(data: dict[str, Any]) -> Quorum | None:
    """None if the coordinator does not vouch for it: just after its start, machines that are alive may be missing."""
    coordinator = data.get(_COORDINATOR, {"protocol": PROTOCOL})
    if coordinator.get("protocol") != PROTOCOL:
        raise ValueError("The coordinator runs a release of gradcomp-lightning that this machine's cannot talk to.")
    return Quorum(Witness(**coordinator["witness"]), _statuses(data)) if coordinator.get("settled") else None


class Coordinator:
    """The server of one run. It holds no weights, and learns again from the machines what a restart makes it forget.

    Args:
        bind: HOST:PORT to listen on. Port 0 takes a free one.
        min_machines: With fewer, the machines wait.
        timeout: The seconds of silence after which a machine counts as gone.
        log: Hears of each change in the run.

    Raises:
        RuntimeError: The address cannot be bound.
    """

    def __init__(self, bind: str, min_machines: int, timeout: float, log: Callable[[str], object] = print) -> None:
        milliseconds = round(1e3 * timeout)
        self._server = _torchft().LighthouseServer(
            bind, 1, join_timeout_ms=2 * milliseconds, heartbeat_timeout_ms=milliseconds
        )
        self.address = f"{bind.rpartition(':')[0]}:{self._server.address().rpartition(':')[2]}"
        self._witness = Witness(min_machines, timeout)
        self._log = log
        self._started = self._owners_heard = time.monotonic()
        self._caller = Caller(self.address, _COORDINATOR, self._report, self._hear)
        self._caller.timeout = timeout
        self._caller.start()

    def _report(self) -> dict[str, Any]:
        now, witness = time.monotonic(), self._witness
        witness.silent = now - self._owners_heard
        return {"witness": dataclasses.asdict(witness), "settled": now - self._started > witness.timeout}

    def _hear(self, data: dict[str, Any]) -> None:
        witness, statuses = self._witness, _statuses(data)
        # It learns of a group from the same quorum as the members, so that none can be cut off before it knows.
        if (quorum := read_quorum(data)) and (plan := quorum.plan()):
            witness.term, witness.owners = plan.term, plan.members[: plan.holders]
            self._log(f"Step {plan.version.steps}: training on {', '.join(plan.members)}.")
        for status in sorted(statuses, key=lambda status: status.versions[0].term if status.versions else 0):
            if status.versions and status.versions[0].live:  # It has taken a tick in the group of that term.
                if status.versions[0].term > witness.term:
                    witness.term, witness.owners = status.versions[0].term, []
                if status.versions[0].term == witness.term and status.name not in witness.owners:
                    witness.owners.append(status.name)
        if holders := [status for status in statuses if status.name in witness.owners and status.versions]:
            self._owners_heard, witness.steps = time.monotonic(), max(status.steps for status in holders)
        if not witness.finished and any(status.finished for status in statuses):
            witness.finished = True
            self._log(f"The run has ended at step {witness.steps}.")

    def check(self) -> None:
        """Raise what has stopped its thread, if anything has."""
        if self._caller.failure:
            raise self._caller.failure

    def close(self) -> None:
        self._caller.close()
        self._server.shutdown()
