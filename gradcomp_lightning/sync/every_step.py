"""Averages the gradients of every backward pass, bucket by bucket, while that pass goes on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Slot, Transaction
from gradcomp_lightning.engine.state import State, load_state, save_state
from gradcomp_lightning.sync.buckets import add_hook, gradient_views, is_special, pending_future
from gradcomp_lightning.sync.discards import Discards
from gradcomp_lightning.sync.mode import Mode, Replica


class EveryStep(Mode):
    """Launches every collective from the hook's body, never from a future's callback: see `Transaction`."""

    def __init__(self, replica: Replica, config: CompressionConfig) -> None:
        super().__init__(replica, config)
        parameters = replica.parameters
        self.engine = self.add_engine([Slot(name, tuple(p.shape), p.dtype) for name, p in parameters.items()], config)
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._used: set[Tensor] = set()
        self.handles += [add_hook(p, p.register_post_accumulate_grad_hook, self._used.add) for p in parameters.values()]
        self._waiting: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._step: Transaction
        self._results: dict[Tensor, Tensor] = {}
        self.discards: Discards | None = None

    def watch_for_discards(self, optimized: Callable[[], Iterable[Tensor]]) -> None:
        """Every rank must start at the same pass. `optimized` gives the parameters whose updates we hear of."""
        self.discards = self.discards or Discards(self.replica, self.engine, optimized)

    def _stop_watching(self) -> None:
        if self.discards:
            self.discards.remove()
        self.discards = None

    def remove(self) -> None:
        self._stop_watching()
        super().remove()

    def begin(self, scale: Tensor | None, continued: bool) -> None:
        if self.discards:
            self.discards.begin()
        self._step = self.engine.begin(scale, continued)
        self._waiting.clear()

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if is_special(bucket):
            self._step.watch(buffer._values() if buffer.is_sparse else buffer)
            future = self.reduce_plainly(buffer)
        else:
            if not all(parameter in self._names for parameter in parameters):
                raise RuntimeError("A parameter was frozen after DDP wrapped the model. Freeze it before.")
            names = [self._names[parameter] for parameter in parameters]
            idle = [name for name, parameter in zip(names, parameters, strict=True) if parameter not in self._used]
            views = gradient_views(bucket)
            if self.discards:
                self.discards.note_idle(self.replica.parameters[name] for name in idle)
                self._results.update(zip(parameters, views, strict=True))
            self._step.submit(dict(zip(names, views, strict=True)), idle=idle)
            future = pending_future(buffer.device)
            self._waiting.append((future, buffer))
        if bucket.is_last():
            self._step.finish()
            self.replica.meter.count(0, self.dense_bytes, 0)
            if self.discards:
                self.discards.end(self._results, self._used)
            self._results.clear()
            self._used.clear()
            while self._waiting:
                done, result = self._waiting.pop()
                done.set_result(result)
            del self._step
        return future

    def state_dict(self) -> State:
        state = save_state(self.engines)
        if self.discards:
            self.discards.leave_out(state)
            state["discards"] = True
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        self._stop_watching()
        if "local" not in state:
            return load_state(self.engines, state)
        load_state(self.engines, {})
        return "The saved state is of local steps. Kept: the last agreed model. Dropped: each rank's unsent changes."
