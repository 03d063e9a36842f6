"""Keeping the machines' learning rates together, though they take different numbers of steps and epochs.

A scheduler that moves in every step is stepped ahead with the run's count. Any other, such as one that follows epochs
or a metric, takes its state from one machine.
"""

import gc
import warnings
from collections import deque
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradcomp_lightning.optimizer_hooks import unwrap
from gradcomp_lightning.torch_compat import schedulers_inside


def find_schedulers(optimizers: Collection[Optimizer]) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, nor do most frameworks, so this looks through all objects."""
    # Not `isinstance`, which would wake up proxies.
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    nested = {inner for scheduler in schedulers for inner in schedulers_inside(scheduler)}
    outermost = [each for each in schedulers if hasattr(each, "last_epoch") and each not in nested]
    outermost.sort(key=lambda scheduler: type(scheduler).__name__)
    return [each for optimizer in optimizers for each in outermost if unwrap(each.optimizer) is optimizer]


class Schedule:
    """One of the user's schedulers.

    Args:
        scheduler: It.
        stride: How often this machine steps it in a training step, if it does so at all.
    """

    def __init__(self, scheduler: LRScheduler, stride: int) -> None:
        self.scheduler = scheduler
        self._stride = stride
        self._counts: deque[int] = deque(maxlen=3)

    def count_step(self) -> None:
        self._counts.append(self.scheduler.last_epoch)

    @property
    def moves_each_step(self) -> bool | None:
        """None until that can be told."""
        return self._counts[0] < self._counts[1] < self._counts[2] if len(self._counts) == 3 else None

    def read(self) -> int:
        return self.scheduler.last_epoch // self._stride

    def add(self, steps: int) -> None:
        with warnings.catch_warnings():  # torch expects an update between any two steps.
            warnings.simplefilter("ignore", UserWarning)
            for _ in range(steps * self._stride):
                self.scheduler.step()

    def _parts(self) -> list[LRScheduler]:
        return [self.scheduler, *schedulers_inside(self.scheduler)]

    def state(self) -> dict[str, Any]:
        """The numbers among its attributes, and the learning rates. The rest is what the script has set up."""
        numbers = [{k: v for k, v in vars(part).items() if type(v) in (int, float)} for part in self._parts()]
        return {"numbers": numbers, "rates": [float(group["lr"]) for group in self.scheduler.optimizer.param_groups]}

    def take_over(self, state: dict[str, Any], anew: bool) -> None:
        """Unless the state has come `anew`, this only takes back a step that this machine has made by itself."""
        if anew or self.scheduler.last_epoch != state["numbers"][0]["last_epoch"]:
            for part, numbers in zip(self._parts(), state["numbers"], strict=False):
                vars(part).update(numbers)
            for group, rate in zip(self.scheduler.optimizer.param_groups, state["rates"], strict=False):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
