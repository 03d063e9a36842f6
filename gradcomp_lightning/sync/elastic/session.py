"""One machine's part in the rounds of an elastic run: joining a group, the ticks, and the last round."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.comm.elastic.link import POLL_SECONDS, ElasticLink, Machine
from gradcomp_lightning.comm.elastic.member import GroupLostError, Member
from gradcomp_lightning.comm.elastic.membership import Plan, RunUnavailableError, Version
from gradcomp_lightning.comm.pending import Pending
from gradcomp_lightning.common import announce
from gradcomp_lightning.engine.fingerprints import checksum
from gradcomp_lightning.local_sgd.elastic import ElasticRounds
from gradcomp_lightning.sync.elastic.handover import Handover, load_snapshot, take_snapshot
from gradcomp_lightning.sync.elastic.progress import Progress
from gradcomp_lightning.torch_compat import local_data

# After so many rounds' worth of steps without a tick, a machine waits, so that the replicas do not drift far apart.
_MOST_ROUNDS_ALONE = 16
# The log names a machine with less than this share of the fastest one's speed, measured over so many rounds.
_SLOW, _MEASURED_ROUNDS = 2 / 3, 8
_QUIET_SECONDS = 8.0


class Header(NamedTuple):
    """What each machine sends with a tick."""

    work: int
    """Its steps in the last round, times its ranks."""
    own_steps: int
    ending: int
    """Whether its training loop has ended."""
    snapshot_bytes: int
    schedule_bytes: int
    """The size of its schedules' state, if it sets them for all and they have changed."""
    readings: list[int]


class Session:
    """All ranks of a machine make the same calls, and take the same course.

    Args:
        machine: It has joined, but not yet asked for a group.
        rounds: This machine's.
        progress: This machine's.
        optimizers: A live view of the attached ones.
        buffers: Gives the model's buffers by name.
        run: That of the checkpoint from which the weights were loaded, if any.
    """

    def __init__(
        self,
        machine: Machine,
        rounds: ElasticRounds,
        progress: Progress,
        optimizers: Collection[Optimizer],
        buffers: Callable[[], Mapping[str, Tensor]],
        run: str,
    ) -> None:
        self._machine, self._rounds, self._progress = machine, rounds, progress
        self._optimizers, self._buffers = optimizers, buffers
        self.finished = False
        self.plan: Plan | None = None
        """That of the present group, or else of the last."""
        self._link: ElasticLink | None = None
        self._ending = self._merged = False
        self._headers: Pending
        self._handover: Handover | None = None
        self._snapshot: Tensor | None = None
        self._measured_from: tuple[int, list[Header]] | None = None
        self._named_slow: set[str] = set()
        self._pacer = 0
        """The machine whose epochs and metrics drive all schedulers that do not move in every step."""
        self._schedules = b""
        """Their state, as this machine last offered it."""
        weights = self._checksum([*rounds.model.weights.values(), *rounds.frozen().values()])
        self._tick = 0
        self.versions = [Version(run, 0, False, 0, progress.steps, str(weights))]
        """See `Status.versions`."""
        self._ask_for_group()

    def _checksum(self, tensors: Collection[Tensor]) -> int:
        own = checksum((local_data(tensor).contiguous() for tensor in tensors), self._rounds.link.device)
        return self._machine.sum_over_shards(int(own))

    def _on_any_shard(self, flag: bool) -> bool:
        return bool(self._machine.sum_over_shards(flag))

    def _say(self, message: str) -> None:
        announce(message, self._machine.rank)

    def _ask_for_group(self) -> None:
        self._link = self._handover = self._snapshot = None
        self._machine.leave()
        frozen = self._checksum(self._rounds.frozen().values())
        self._machine.ask(lambda member: member.ask_for_group(self.versions, frozen))

    def _must_wait(self) -> bool:
        alone = self._progress.steps_since_tick >= _MOST_ROUNDS_ALONE * self._rounds.config.local_steps
        return not self.finished and (alone or self._ending or not self.versions or self.plan is None)

    def keep_up(self) -> None:
        """Take a tick if the last one has arrived. Return as soon as this machine has a model to train."""
        while True:
            try:
                if (answer := self._machine.ask(self._next)) and self._link:
                    if self._all_shards_are_ready(self._link) or self._must_wait():
                        self._take_tick()
                elif answer:
                    plan = Plan(*answer)
                    self._enter(plan._replace(version=Version(*plan.version)))
            except GroupLostError:
                self._ask_for_group()
            except RunUnavailableError:
                if not self._merged:  # Otherwise the others have the same model, and have left.
                    if not (self._ending and self.versions):
                        raise
                    self._say("The others ended the run while this machine was away, so it keeps an earlier model.")
                    self._rounds.drop_own_training()
                self.finished, self._link = True, None
            if not self._must_wait():
                return

    def _next(self, member: Member) -> Plan | None:
        """On the first rank: the group's plan, once the next tick can be taken. None if there is better to do."""
        began, said = time.monotonic(), None
        while True:
            waited = time.monotonic() - began
            obstacle = member.visit(waited)
            if obstacle is None and member.connection and (self._link is None or self._link.has_arrived()):
                return member.connection.plan
            if not self._must_wait():
                return None
            if waited > _QUIET_SECONDS and said != (said := obstacle or "the other machines"):
                self._say(f"Waiting for {said}.")
            time.sleep(POLL_SECONDS * (1 if self._link else 10))

    def _all_shards_are_ready(self, link: ElasticLink) -> bool:
        """Call it once the first rank is."""
        with self._machine.together():
            waiting = self._machine.transmits and not link.has_arrived()
        return not self._on_any_shard(waiting)

    def _enter(self, plan: Plan) -> None:
        rounds, rank, before = self._rounds, plan.members.index(self._machine.name), self.plan
        if plan.version in self.versions[1:]:
            rounds.undo()
        self.plan, self._tick, self._measured_from, self._merged = plan, plan.version.tick, None, False
        self._pacer, self._schedules = 0, b""
        self._progress.dictate([])
        self._machine.enter(plan)
        self._link = link = ElasticLink(self._machine, rank, len(plan.members), rounds.link.device, rounds.link.meter)
        link.holders = plan.holders
        rounds.regroup(link, self._tick)
        self._publish([plan.version] if rank < plan.holders else [])
        if not self.versions:
            rounds.drop_own_training()
            self._say(f"Fetching the model from {plan.members[0]}, which is at step {plan.version.steps}.")
        elif before is None or set(before.members) != set(plan.members):
            others = ", ".join(name for name in plan.members if name != self._machine.name) or "no other machine"
            self._say(f"Step {self._progress.steps}: {self._machine.name} trains with {others}.")
        if rank == 0 and link.holders < link.size and self._machine.transmits:
            tensors = {**self._buffers(), **(rounds.frozen() if plan.sends_frozen else {})}
            self._snapshot = take_snapshot(self._optimizers, rounds.copy_kinds, tensors)
        self._send_header(link)

    def _publish(self, versions: list[Version]) -> None:
        self.versions = versions
        if self._machine.rank == 0:
            self._machine.member.status.versions = versions

    def _send_header(self, link: ElasticLink) -> None:
        progress, size = self._progress, 0 if self._snapshot is None else len(self._snapshot)
        work = progress.count_tick() * self._machine.ranks
        values = [work, progress.own_steps, self._ending, size, self._offer_schedules(link)]
        row = torch.tensor([values + progress.readings], device=link.device)
        self._headers = Pending(link.all_gather_async(row.view(torch.uint8)))
        link.flush()

    def _offer_schedules(self, link: ElasticLink) -> int:
        states = self._progress.other_schedules()
        if link.rank != self._pacer or not (any(states) or self._schedules):
            return 0
        # The rates of an optimizer that also has a scheduler for each step change all the time.
        numbers = [state and state["numbers"] for state in states]
        if self._schedules and numbers == [state and state["numbers"] for state in json.loads(self._schedules)]:
            return 0
        self._schedules = json.dumps(states).encode()
        return len(self._schedules)

    def _share_schedules(self, link: ElasticLink, headers: list[Header]) -> None:
        """It happens about once an epoch, so the wait for it does not count."""
        for source, header in enumerate(headers):
            if header.schedule_bytes:
                text = self._schedules if link.rank == source else bytes(header.schedule_bytes)
                with self._machine.together():
                    row = link.broadcast(torch.frombuffer(bytearray(text), dtype=torch.uint8), source)
                self._progress.dictate([] if link.rank == source else json.loads(row.numpy().tobytes()))

    def _take_tick(self) -> None:
        link, plan = self._link, self.plan
        assert link is not None and plan is not None
        link.begin_tick()
        with self._machine.together():
            rows = self._headers.result().clone().view(torch.int64).tolist()
        headers = [
            Header(work, own, end, snapshot, schedule, rest) for work, own, end, snapshot, schedule, *rest in rows
        ]
        self._share_schedules(link, headers)
        ending = any(header.ending for header in headers)
        holders = headers[: link.holders]
        leader = max(holders, key=lambda header: header.readings[0])
        # A machine that has only just come still has a small share.
        work = [header.work + 0.01 for header in holders] + [0.0] * (link.size - link.holders)
        shares = [each / sum(work) for each in work]
        if link.holders < link.size:
            self._receive(link, headers[0].snapshot_bytes)
        if link.rank < link.holders and not self._ending:
            self._progress.follow(leader.readings)
        is_last = ending and len(holders) == link.size
        try:
            with self._machine.together():
                self._rounds.last_round(shares) if is_last else self._rounds.tick(self._tick + 1, shares)
        except GroupLostError:
            self._rounds.undo()
            self._publish(self.versions[:1])
            raise
        self._tick += 1
        if link.rank < link.holders:
            run = plan.version.run or plan.token
            version = Version(run, plan.term, True, self._tick, leader.readings[0], plan.token)
            self._publish([version, *self.versions[:1]])
        if is_last:
            self._finish()
            return
        if self._handover is not None:
            self._handover.send()
        elif len(holders) == link.size:
            self._name_slow_machines(plan, headers)
        self._send_header(link)

    def _receive(self, link: ElasticLink, snapshot_bytes: int) -> None:
        if self._handover is None:
            # The memory of an empty tensor is not taken until it is written.
            blank = torch.empty(snapshot_bytes, dtype=torch.uint8, device="cpu")
            sent = blank if self._snapshot is None else self._snapshot
            self._handover = Handover(link, sent, self._rounds.shared_tensors())
        with self._machine.together():
            self._handover.receive()
        if self._on_any_shard(not self._handover.done):
            return
        if link.rank >= link.holders:
            self._rounds.drop_own_training()
            load_snapshot(self._handover.snapshot, self._optimizers, {**self._buffers(), **self._rounds.frozen()})
            self._say(f"{self._machine.name} has the model, and trains with the others.")
        link.holders, self._handover, self._snapshot = link.size, None, None

    def _name_slow_machines(self, plan: Plan, headers: list[Header]) -> None:
        tick, earlier = self._measured_from = self._measured_from or (self._tick, headers)
        if self._tick - tick < _MEASURED_ROUNDS * self._rounds.config.local_steps:
            return
        self._measured_from = self._tick, headers
        steps = [now.own_steps - then.own_steps for now, then in zip(headers, earlier, strict=True)]
        if steps[self._pacer] < _SLOW * max(steps):
            self._pacer, self._schedules = steps.index(max(steps)), b""
        for name, count in zip(plan.members, steps, strict=True):
            if count < _SLOW * max(steps) and name not in self._named_slow:
                self._named_slow.add(name)
                self._say(
                    f"{name} is slow: it takes {count} steps while the fastest machine takes {max(steps)}. The others "
                    "do not wait for it, and it counts for less in each round."
                )

    def _finish(self) -> None:
        self._merged = True
        with self._machine.together():
            self._rounds.equalize()  # Whoever gets past this knows that all have taken the last round.
        self.finished = True
        self._machine.ask(Member.finish)

    def end(self) -> None:
        """End the run for all machines. If it has ended, take over what the first machine has written since."""
        self._rounds.take_in_writes()
        if not self.finished:
            self._ending = True
            self.keep_up()
        elif self._on_any_shard(self._rounds.may_disagree) and self._link is not None:
            try:
                with self._machine.together():
                    self._rounds.equalize()
            except GroupLostError:
                self._say("The other machines did not write to the final model as this one did, so theirs differs.")
                self._link = None

    @property
    def run(self) -> str:
        """The name of the run whose model this machine holds."""
        return self.versions[0].run if self.versions else ""
