"""How far the run is. Its step count is the fastest machine's, and the others' counters and schedules follow that."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.torch_compat import schedulers_inside

MOST_COUNTERS = 12


class Counter(NamedTuple):
    """A count that grows with the training steps, such as a Trainer's global step."""

    read: Callable[[], int]
    add: Callable[[int], None]


def find_schedulers(optimizers: Collection[Optimizer]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, nor do most frameworks, so this looks through all objects."""
    # Not `isinstance`, which would wake up proxies.
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    nested = {inner for scheduler in schedulers for inner in schedulers_inside(scheduler)}
    found = []
    for optimizer in optimizers:
        # A scheduler that follows a metric gets the same one on every machine, and cannot be stepped without it.
        counting = (s for s in schedulers if hasattr(s, "last_epoch") and not isinstance(s, ReduceLROnPlateau))
        ours = [s for s in counting if s not in nested and unwrap(s.optimizer) is optimizer]
        found += sorted(ours, key=lambda scheduler: type(scheduler).__name__)
    return found


class Progress:
    """One machine's counts.

    Args:
        period: The ticks of a round.
    """

    def __init__(self, period: int) -> None:
        self.steps = 0
        """The run's."""
        self.own_steps = 0
        self.counters: list[Counter] = []
        """The framework's."""
        self.strides: WeakKeyDictionary[LRScheduler, int] = WeakKeyDictionary()
        """For a scheduler that this machine steps several times in each training step, how often."""
        self.schedulers: list[LRScheduler] = []
        self.readings: list[int] = []
        """The run's steps and the counters, as they were in the latest update. That is the same moment everywhere."""
        self._at_ticks = deque([0], maxlen=period + 1)

    def _scheduler_counter(self, scheduler: LRScheduler) -> Counter:
        stride = self.strides.get(scheduler, 1)

        def add(steps: int) -> None:
            with warnings.catch_warnings():  # torch expects an update between any two steps.
                warnings.simplefilter("ignore", UserWarning)
                for _ in range(steps * stride):
                    scheduler.step()

        return Counter(lambda: scheduler.last_epoch // stride, add)

    def _all_counters(self) -> list[Counter]:
        counters = [*self.counters, *map(self._scheduler_counter, self.schedulers)]
        if len(counters) > MOST_COUNTERS:
            raise ValueError(f"Elastic training follows at most {MOST_COUNTERS - len(self.counters)} schedulers.")
        return counters

    def _read(self) -> None:
        values = [self.steps, *(counter.read() for counter in self._all_counters())]
        self.readings = values + [0] * (1 + MOST_COUNTERS - len(values))

    def count_step(self) -> None:
        self.steps += 1
        self.own_steps += 1
        self._read()

    def count_tick(self) -> int:
        """Return this machine's own steps in the last round."""
        self._at_ticks.append(self.own_steps)
        return self.own_steps - self._at_ticks[0]

    @property
    def steps_since_tick(self) -> int:
        return self.own_steps - self._at_ticks[-1]

    def follow(self, readings: Sequence[int]) -> None:
        """Catch up with another machine's `readings`, if it is ahead."""
        if readings[0] > self.steps:
            self.steps = readings[0]
            for counter, value in zip(self._all_counters(), readings[1:], strict=False):
                counter.add(max(value - counter.read(), 0))
            self._read()
