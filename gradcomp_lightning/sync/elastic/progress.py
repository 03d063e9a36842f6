"""How far the run is. Its step count goes with whichever machine is ahead, and the others' counters follow that."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradcomp_lightning.sync.elastic.schedules import Schedule, find_schedulers

_MOST_COUNTERS = 12


class Counter(NamedTuple):
    """A count that grows with the training steps, such as a Trainer's global step."""

    read: Callable[[], int]
    add: Callable[[int], None]


class Progress:
    """One machine's counts and schedules.

    Args:
        period: The ticks of a round.
    """

    def __init__(self, period: int) -> None:
        self.steps = 0
        """The run's."""
        self.own_steps = 0
        self.skipped = 0
        """The run's steps that this machine has jumped over."""
        self.planned: float | None = None
        """The steps of the whole run, if the framework knows them."""
        self.counters: list[Counter] = []
        """The framework's. The first counts steps as we do."""
        self.loop_follows = False
        """Whether the user's own loop goes by the run's steps."""
        self.strides: WeakKeyDictionary[LRScheduler, int] = WeakKeyDictionary()
        """For a scheduler that this machine steps several times in each training step, how often."""
        self.schedules: list[Schedule] = []
        self.readings: list[int] = []
        """The run's steps and the counters, as they were in the latest update. That is the same moment everywhere."""
        self._dictated: list[dict[str, Any] | None] = []
        self._at_ticks = deque([0], maxlen=period + 1)

    def find_schedules(self, optimizers: Collection[Optimizer]) -> None:
        self.schedules = [Schedule(each, self.strides.get(each, 1)) for each in find_schedulers(optimizers)]
        self._dictated = []
        if len(self.counters) + len(self.schedules) > _MOST_COUNTERS:
            raise ValueError(f"Elastic training follows at most {_MOST_COUNTERS - len(self.counters)} schedulers.")

    def _read(self) -> None:
        values = [self.steps, *(counter.read() for counter in self.counters)]
        values += [schedule.read() if schedule.moves_each_step else 0 for schedule in self.schedules]
        self.readings = values + [0] * (1 + _MOST_COUNTERS - len(values))

    def count_step(self) -> None:
        self.steps += 1
        self.own_steps += 1
        for schedule in self.schedules:
            schedule.count_step()
        self._read()

    def count_tick(self) -> int:
        """Return this machine's own steps in the last round."""
        self._at_ticks.append(self.own_steps)
        return self.own_steps - self._at_ticks[0]

    @property
    def steps_since_tick(self) -> int:
        return self.own_steps - self._at_ticks[-1]

    def follow(self, readings: Sequence[int]) -> None:
        """Catch up with another machine's `readings`, which may be some steps old."""
        self.skipped += max(readings[0] - self.steps, 0)
        self.steps = max(readings[0], self.steps)
        followers: list[Counter | Schedule] = [*self.counters, *self.schedules]
        for follower, value in zip(followers, readings[1:], strict=False):
            if value and (behind := value + self.steps - readings[0] - follower.read()) > 0:
                follower.add(behind)
        self._read()

    def other_schedules(self) -> list[dict[str, Any] | None]:
        """The state of each schedule that does not move in every step."""
        return [schedule.state() if schedule.moves_each_step is False else None for schedule in self.schedules]

    def dictate(self, states: list[dict[str, Any] | None]) -> None:
        """Keep to another machine's `other_schedules` from now on."""
        self._dictated = states
        self.keep_to_schedules(anew=True)

    def keep_to_schedules(self, anew: bool = False) -> None:
        for schedule, state in zip(self.schedules, self._dictated, strict=False):
            if state:
                schedule.take_over(state, anew)
