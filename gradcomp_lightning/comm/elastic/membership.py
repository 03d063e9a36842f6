"""What follows from a quorum: who may take part, whose model the run goes on from, and who must fetch it.

torchft's Lighthouse gives every machine the same list of statuses. All rules here are functions of that list, so the
machines agree with no further messages.
"""

import hashlib
import ipaddress
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PROTOCOL = 1
PLAN = "the number of planned steps"
"""The key of a job for that."""
LEASE_TIMEOUTS = 12
"""For how many of the coordinator's timeouts a group that it does not hear from still owns the run."""


class Version(NamedTuple):
    """Names a state of the global weights."""

    run: str
    """Empty before the first tick."""
    term: int
    """The number of the group that made it."""
    live: bool
    """False for weights that a machine has initialized or loaded by itself."""
    tick: int
    steps: int
    origin: str
    """That group's token, or the checksum of such weights."""


@dataclass
class Status:
    """What a machine tells the others."""

    name: str
    host: str
    port: int
    """That of its store, where a group of which it is the first member meets."""
    job: dict[str, Any]
    """What must be equal on all machines."""
    first_batch: int | None
    frozen: int = 0
    """The checksum of the parameters that are not trained."""
    versions: list[Version] = field(default_factory=list)
    """The global weights that it holds, and then those to which it can go back. Empty while it fetches them."""
    shapes: dict[str, str] | None = None
    """Its parameters. They are only sent while some machine has another model."""
    attempt: int = 0
    """How often it has asked for a group."""
    group: str | None = None
    """The token of its group. None: it asks for one, and its `versions` stay as they are until it has one."""
    term: int = 0
    waited: float = 0.0
    """The seconds for which it has been unable to train."""
    away: bool = False
    """Whether its training loop has kept the others waiting for so long that they go on without it."""
    finished: bool = False

    def __post_init__(self) -> None:
        self.versions = [Version(*version) for version in self.versions]

    @property
    def steps(self) -> int:
        return self.versions[0].steps if self.versions else 0


@dataclass
class Witness:
    """What the coordinator tells the machines: its settings, and what it remembers of the run."""

    min_machines: int
    timeout: float
    term: int = 0
    owners: list[str] = field(default_factory=list)
    """The members of the latest group that hold the model."""
    silent: float = 0.0
    """The seconds since it last heard from one of them."""
    steps: int = 0
    finished: bool = False

    @property
    def lease(self) -> float:
        return LEASE_TIMEOUTS * self.timeout


class Plan(NamedTuple):
    """A new group. Its first `holders` members have `version`, and the others fetch it from the first."""

    token: str
    term: int
    members: list[str]
    holders: int
    version: Version
    sends_frozen: bool
    """Whether any of those others lacks the first member's frozen parameters."""


class RunUnavailableError(RuntimeError):
    """The run has ended, or no machine has its model any more."""


def _fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def describe_job(settings: dict[str, Any], shapes: dict[str, str]) -> dict[str, Any]:
    """The `job` of a status, as the other machines will read it."""
    return json.loads(json.dumps(settings | {"model": _fingerprint(shapes)}, default=repr))


def _is_loopback(status: Status) -> bool:
    return ipaddress.ip_address(status.host).is_loopback


def _difference(ours: dict[str, Any], theirs: dict[str, Any], other: str) -> str:
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    parts = [f"{key} is {ours.get(key, 'absent')} here and {theirs.get(key, 'absent')} on {other}" for key in keys[:3]]
    return "; ".join(parts) + (f"; and {len(keys) - 3} more differ" if len(keys) > 3 else "") or "their order differs"


def _objection(status: Status, accepted: list[Status]) -> str | None:
    """Why a machine cannot join those that were accepted. It is empty until the reason can be put into words."""
    if not accepted:
        return None
    first = accepted[0]
    if status.job["model"] != first.job["model"]:
        if status.shapes is None or first.shapes is None:
            return ""
        return f"This machine has another model than the run: {_difference(status.shapes, first.shapes, first.name)}."
    if status.job != first.job:
        advice = " Where epochs differ in length, set max_steps." * (status.job.get(PLAN) != first.job.get(PLAN))
        return (
            f"This machine has other settings than the run: {_difference(status.job, first.job, first.name)}.{advice}"
        )
    if _is_loopback(status) != _is_loopback(first):
        return (
            f"This machine has the address {status.host}, and {first.name} has {first.host}, so one cannot reach the "
            "other. On the coordinator's own machine too, give its network address, not localhost."
        )
    twins = [other.name for other in accepted if other.first_batch == status.first_batch is not None]
    if twins:
        return (
            f"This machine began with the same batch as {twins[0]}, so they would train on the same data. Shuffle the "
            "data with torch's global generator, or seed your own with gradcomp_lightning.machine_seed()."
        )
    return None


class Quorum:
    """The coordinator and the machines that are alive, as all of them see it.

    Attributes:
        members: Those that can train together. Where machines conflict, the one with more training stays.
        objections: For each of the others, by name, why it cannot.
    """

    def __init__(self, witness: Witness, statuses: list[Status]) -> None:
        self.witness = witness
        self.statuses = statuses
        self.members: list[Status] = []
        self.objections: dict[str, str] = {}
        for status in sorted(statuses, key=lambda s: (s.name not in witness.owners, -s.steps, s.name)):
            if (objection := _objection(status, self.members)) is not None:
                self.objections[status.name] = objection
            elif not status.away:
                self.members.append(status)

    @property
    def finished(self) -> bool:
        return self.witness.finished or any(status.finished for status in self.statuses)

    def keeps(self, plan: Plan) -> bool:
        """Whether a group may go on. A newcomer waits while others are fetching the model."""
        inside = [member for member in self.members if member.group == plan.token]
        outside = [member for member in self.members if member.group != plan.token]
        fetching = not all(member.versions for member in inside)
        return len(inside) == len(plan.members) and all(fetching and member.group is None for member in outside)

    def _latest(self) -> list[Version]:
        """The versions of the machine that is furthest ahead, in the run that has the most training."""
        offers = [member.versions for member in self.members if member.versions]
        run = max(offers, key=lambda versions: (versions[0].steps, versions[0].term))[0].run
        offers = [versions for versions in offers if versions[0].run == run]
        live = max((v for v in offers if v[0].live), key=lambda v: (v[0].term, v[0].tick), default=None)
        loaded = [versions for versions in offers if not versions[0].live]
        return max(([live] if live else []) + loaded, key=lambda versions: versions[0].steps)

    def obstacle(self) -> str | None:
        """What a new group is waiting for.

        Raises:
            RunUnavailableError: It would wait in vain.
        """
        witness = self.witness
        if self.finished:
            raise RunUnavailableError("The run has ended without this machine. For a new run, restart the coordinator.")
        holders = [member for member in self.members if member.versions]
        if not holders or (witness.steps > 1 and not any(member.name in witness.owners for member in holders)):
            # The owners may only be cut off. They stop training when their lease runs out.
            if witness.silent < witness.lease + witness.timeout:
                return f"the machines that had the model at step {witness.steps}, for up to {witness.lease:.0f} s"
            if not any(member.versions[0].run for member in holders):
                raise RunUnavailableError(
                    f"The machines that had the model at step {witness.steps} are gone, and a fresh one cannot take "
                    "their place. Resume a machine from its checkpoint, or restart the coordinator to begin anew."
                )
        if len(self.members) < witness.min_machines:
            return f"{witness.min_machines} machines, with {len(self.members)} here"
        if busy := [member.name for member in self.members if member.group is not None]:
            return ", ".join(busy)
        return None

    def plan(self) -> Plan | None:
        """The new group, if all ask for one and nothing stands in its way."""
        try:
            if self.obstacle() is not None:
                return None
        except RunUnavailableError:
            return None
        # When a transfer fails, some machines may have taken one more tick than others. They take it back.
        version = max(self._latest(), key=lambda version: sum(version in member.versions for member in self.members))
        holders = [member for member in self.members if version in member.versions]
        joiners = [member for member in self.members if version not in member.versions]
        term = 1 + max(self.witness.term, version.term, *(member.term for member in self.members))
        token = _fingerprint([term, *((member.name, member.attempt) for member in self.members)])
        names = [member.name for member in holders + joiners]
        return Plan(token, term, names, len(holders), version, any(m.frozen != holders[0].frozen for m in joiners))
