"""An Accelerate loop counts its own batches. In an elastic run, its epochs are shortened by the steps that it skips."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.sync import ElasticSync


class EpochPacer:
    """This ends a training dataloader early, so that the loop ends with the run and not after its schedule.

    Args:
        sync: Gives the run's sync, once there is one.
    """

    def __init__(self, sync: Callable[[], object]) -> None:
        self._sync = sync
        self._dropped_steps = 0.0
        internals.filter_dataloaders(self._pace)

    def _pace(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        left, in_this_step = math.inf, 0
        with contextlib.suppress(TypeError):
            left = len(loader)
        for batch in batches:
            sync = self._sync()
            if not isinstance(sync, ElasticSync) or sync.progress.loop_follows or sync.progress.counters:
                yield batch
                continue
            updates = sync.averager.local_step
            yield batch
            left, in_this_step = left - 1, in_this_step + 1
            if sync.averager.local_step > updates:
                owed = (sync.progress.skipped - self._dropped_steps) * in_this_step
                if left > 0 and (sync.finished or left <= owed):
                    self._dropped_steps += left / in_this_step
                    internals.end_epoch(loader)
                    return
                in_this_step = 0
