"""Averages the gradients of every backward pass, bucket by bucket, while that pass goes on."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Slot, Transaction
from gradcomp_lightning.engine.state import State, load_state, save_state
from gradcomp_lightning.sync.buckets import gradient_views, is_special, pending_future
from gradcomp_lightning.sync.mode import Mode, Replica


class EveryStep(Mode):
    """Launches every collective from the hook's body, never from a future's callback: see `Transaction`."""

    def __init__(self, replica: Replica, config: CompressionConfig) -> None:
        super().__init__(replica, config)
        parameters = replica.parameters
        self.engine = self.add_engine([Slot(name, tuple(p.shape), p.dtype) for name, p in parameters.items()], config)
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._used: set[Tensor] = set()
        self.handles += [p.register_post_accumulate_grad_hook(self._used.add) for p in parameters.values()]
        self._waiting: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._step: Transaction

    def begin(self, scale: Tensor | None, continued: bool) -> None:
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
            self._step.submit(dict(zip(names, gradient_views(bucket), strict=True)), idle=idle)
            future = pending_future(buffer.device)
            self._waiting.append((future, buffer))
        if bucket.is_last():
            self._step.finish()
            self.replica.meter.count(0, self.dense_bytes, 0)
            self._used.clear()
            while self._waiting:
                done, result = self._waiting.pop()
                done.set_result(result)
            del self._step
        return future

    def state_dict(self) -> State:
        return save_state(self.engines)

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        if "local" not in state:
            return load_state(self.engines, state)
        load_state(self.engines, {})
        return "The saved state is of local steps. Kept: the last agreed model. Dropped: each rank's unsent changes."
