"""Consolidating local steps at calls that a script may make on all ranks or on some alone.

Ranks that reach any such call at the same step meet through the store, and consolidate if one of them asks for it. A
rank that waits in vain goes on with what it has, so no collective is ever entered alone.
"""

import functools
import inspect
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradcomp_lightning.comm.objects import MeetingPoint, begin_run, world_rank
from gradcomp_lightning.common import announce
from gradcomp_lightning.torch_compat import local_data

# Seconds that a rank waits for others that may well not come, that usually do at the end of training, and that should.
_SHORT_PATIENCE, _END_PATIENCE, _LONG_PATIENCE = 2.0, 20.0, 60.0
# At a line of the script where a rank has waited in vain, it spends at most this share of its time on trying again.
_RETRY_SHARE = 0.01
# A line that takes a state dict again within so many rounds is no export, but keeps a moving average or the like.
_EXPORT_ROUNDS = 8
_BARRIER, _END, _EXIT, _STATE_DICT = "barrier", "end", "exit", "state_dict"


@dataclass
class _Line:
    """What has happened at one line of the script, when reached through the same callers."""

    visited_at: int | None = None
    missed_at: int | None = None
    """The step at which this rank last waited here, if that was in vain."""
    missed_time: float = 0.0
    shared: bool = False
    """Whether all ranks have been seen to come here."""
    announced: bool = False


class Meetings:
    """This is one rank's side of the meetings about some models.

    Args:
        syncs: Gives the models' syncs, in the same order on every rank.
    """

    def __init__(self, syncs: Callable[[], list[Any]]) -> None:
        self._all_syncs = syncs
        self._point: MeetingPoint | None = None
        self._loading_point: MeetingPoint | None = None
        self._lines: dict[int, _Line] = {}
        self._busy = False
        """Whether this rank is saving or loading, and has met the others for that if it could."""

    def renew(self) -> None:
        """Every rank calls this when it has set up a model, whose steps count from zero."""
        begin_run()
        self._point = MeetingPoint("consolidate")
        self._loading_point = MeetingPoint("load")

    @property
    def _syncs(self) -> list[Any]:
        """Those whose ranks take local steps. The ranks of an elastic machine do not differ from each other."""
        local = (sync for sync in self._all_syncs() if sync.config.local_steps > 1 and not sync.removed)
        return [sync for sync in local if sync.config.coordinator is None]

    @property
    def _step(self) -> int:
        return sum(sync.meter.steps for sync in self._syncs)

    @property
    def _all_steps(self) -> int:
        return sum(sync.meter.steps for sync in self._all_syncs())

    @property
    def _consolidated(self) -> bool:
        return all(sync.is_consolidated for sync in self._syncs)

    @property
    def _is_main(self) -> bool:
        return world_rank() == 0

    @property
    def _overwritten(self) -> bool:
        return any(map(_is_overwritten, self._syncs))

    @property
    def _was_saved(self) -> bool:
        return any(sync.averager.was_saved for sync in self._syncs)

    def _meet(self, place: str, patience: float, asks: bool = True, grace: float = 0.0) -> list[str]:
        """Return every rank's place, or nothing if not all came. If all are at the end, that is a synchronization."""
        assert self._point is not None
        syncs = self._syncs
        progress = [[sync.averager.local_step, sync.is_consolidated] for sync in syncs]
        note = [asks, progress, self._overwritten, self._was_saved]
        arrivals = self._point.meet(self._step, place, patience, grace, note=note)
        if not arrivals:
            return []
        places = [arrival.place for arrival in arrivals]
        asking, progresses, overwritten, saved = zip(*(arrival.note for arrival in arrivals), strict=True)
        if any(each != progress for each in progresses):  # Some ranks alone have loaded a state.
            return []
        # That state dict may be for the checkpoint of which a rank has its part.
        if _STATE_DICT in places and any(saved):
            return places
        if set(places) == {_END}:
            for sync in syncs:
                sync.synchronize()
        # Weights that some ranks alone have put in, to export them, must not be averaged with the others' own.
        elif any(asking) and len(set(overwritten)) == 1:
            for sync in syncs:
                sync.consolidate()
        return places

    def _line(self) -> _Line:
        frames = traceback.walk_stack(inspect.currentframe())  # Given None, it would skip the nearest callers.
        recursion = nn.Module.state_dict.__code__  # One call is one line, however deep its submodules lie.
        callers = tuple((frame.f_code.co_filename, number) for frame, number in frames if frame.f_code is not recursion)
        return self._lines.setdefault(hash(callers), _Line())

    def _try(self, line: _Line, place: str, expected: bool, asks: bool = True, grace: float = 0.0) -> bool:
        """Meet with as much patience as this line has earned. Return whether all came here, or have consolidated."""
        assert self._point is not None
        if line.missed_at is not None and self._point.all_gave_up(line.missed_at, place):  # They came, but late.
            line.missed_at, line.shared = None, True
        # Scripts often take a state dict on a condition of the rank's own, such as its best loss so far.
        patience = _LONG_PATIENCE if expected or (line.shared and place != _STATE_DICT) else _SHORT_PATIENCE
        if line.missed_at is not None:
            patience = min(patience, _RETRY_SHARE * (time.monotonic() - line.missed_time))
        places = self._meet(place, patience, asks, grace)
        if not places:
            line.missed_at, line.missed_time = self._step, time.monotonic()
        elif set(places) == {place}:
            line.missed_at, line.shared = None, True
        return set(places) == {place} or self._consolidated

    def consolidate(self, place: str, expected: bool = True) -> None:
        """Consolidate at a place that all ranks should reach now, or only may if that is not `expected`."""
        if not self._consolidated:
            self._try(self._line(), place, expected)

    def all_come_to(self, place: str, is_main: bool) -> bool:
        """Return whether every rank makes this call. Once it has trained, the main process may well be alone."""
        if self._loading_point is None:
            return not dist.is_initialized() or dist.get_world_size() == 1
        steps = self._all_steps
        return bool(self._loading_point.meet(steps, place, _SHORT_PATIENCE if is_main and steps else _LONG_PATIENCE))

    def restored_otherwise(self, restored: str) -> list[int]:
        """Tell what this rank has restored alone, and return the ranks that have told something else at this step.

        It waits for nobody. Of any two ranks that differ, the later one learns of it.
        """
        step = self._all_steps
        posts = self._loading_point.post([step, restored]) if self._loading_point else []
        return [rank for rank, post in enumerate(posts) if post and post[0] == step and post[1] != restored]

    @contextmanager
    def saving(self, place: str, remedy: str, expected: bool = False, rank_files: bool = False) -> Iterator[None]:
        """Consolidate before a block that reads the weights, and not again inside it.

        Args:
            place: The name of the call.
            remedy: A sentence that tells the user how to bring the ranks together under this framework.
            expected: Whether all ranks should come. Otherwise the main process may well be alone.
            rank_files: Whether each rank saves a state, which only fits the others' if all or none have consolidated.
        """
        if not self._busy and not self._consolidated:
            grace = 0.0 if rank_files else _SHORT_PATIENCE
            self._export(self._line(), place, remedy, expected or not self._is_main, grace)
        with self.busy():
            yield

    @contextmanager
    def busy(self) -> Iterator[None]:
        """In this block, reading the weights meets nobody."""
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def _export(self, line: _Line, place: str, remedy: str, expected: bool, grace: float) -> None:
        settled = self._try(line, place, expected, grace=grace)
        if not settled and not line.announced and not self._overwritten:
            line.announced = True
            fact = f"The other ranks did not come to {place}(), so its weights lack the last round of local steps."
            announce(f"{fact} {remedy}", world_rank())

    def watch_exports(self, remedy: str) -> None:
        """Meet in the models' own `state_dict()` too. Call it in each step, since "auto" starts local steps late."""
        for sync in self._syncs:
            sync.averager.before_exports(functools.partial(self._before_state_dict, remedy, _this_thread()))

    def _before_state_dict(self, remedy: str, trainer: tuple[int, int]) -> None:
        """Only the thread that trains may start collectives, and an update would outdate what they give."""
        if _this_thread() != trainer or self._busy or self._consolidated or self._was_saved:
            return
        if any(sync.averager.awaits_update for sync in self._syncs):
            return
        line, step = self._line(), self._step
        gap = _EXPORT_ROUNDS * sum(sync.config.local_steps for sync in self._syncs)
        recurs = line.visited_at is not None and step - line.visited_at < gap
        line.visited_at = step
        if not recurs:
            self._export(line, _STATE_DICT, remedy, expected=False, grace=_SHORT_PATIENCE)

    def barrier(self, barrier: Callable[[], None]) -> None:
        """Pass the framework's `barrier`, and consolidate unless the script does so in every step."""
        if not self._syncs:
            barrier()
            return
        line, step = self._line(), self._step
        asks = line.visited_at is None or step - line.visited_at > len(self._syncs)
        line.visited_at = step
        # First through the store, since a rank that is inside the barrier cannot serve one that exports alone.
        settled = self._consolidated or self._try(line, _BARRIER, expected=True, asks=asks)
        barrier()
        if not settled:
            self._try(self._line(), f"after the {_BARRIER}", expected=False, asks=asks)

    def end(self) -> None:
        """Leave as much of the training in the parameters as the ranks that come allow."""
        if not self._syncs:
            return
        while places := self._meet(_END, self._patience_at_end(), grace=math.inf):
            if set(places) == {_END}:
                return
        self._leave()
        if not self._consolidated:
            announce(
                "Not every process came to end_training(), so this one keeps its own weights, without what the others "
                "learnt in the last round of local steps. Call it on every process, or wait_for_everyone() before it.",
                world_rank(),
            )
        for sync in self._syncs:
            _remove_with_all_training(sync)

    def _patience_at_end(self) -> float:
        if not self._is_main:  # The main process often has work of its own to finish first.
            return math.inf
        return _SHORT_PATIENCE if self._consolidated and not self._overwritten else _END_PATIENCE

    def exit(self) -> None:
        """Before the interpreter exits, serve a rank that has yet to export or to end its training."""
        # The main process may host the store and be gone, so the others use it only if they may be waited for.
        if not self._syncs or (self._consolidated and not self._is_main and not self._overwritten):
            return
        failed = hasattr(sys, "last_value")
        while not failed and not self._consolidated:
            places = self._meet(_EXIT, _LONG_PATIENCE, asks=False, grace=math.inf)
            if set(places) <= {_EXIT} or _END in places:
                break
        self._leave()

    def _leave(self) -> None:
        assert self._point is not None
        self._point.leave()


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _is_overwritten(sync: Any) -> bool:
    """Return whether this rank has just put other weights into the model, such as a moving average or the best ones."""
    model = sync.averager.model
    if not model.replicas_diverged:
        return False
    shared = model.shared_values(model.names)
    written = [name for p, name in model.names.items() if p not in shared and not model.histories[name].constrained]
    return 2 * len(written) > len(model.names)


@torch.no_grad()
def _remove_with_all_training(sync: Any) -> None:
    """`remove` leaves the global weights, which lack this rank's last steps unless they are consolidated."""
    tensors = [] if sync.is_consolidated else [*sync.averager.parameters.values(), *sync.averager.buffers()]
    tensors = list(map(local_data, tensors))
    own = [tensor.to("cpu", copy=True) for tensor in tensors]
    sync.remove()
    for tensor, value in zip(tensors, own, strict=True):
        tensor.copy_(value)
