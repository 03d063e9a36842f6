"""Averages the gradients of every backward pass, bucket by bucket, while that pass goes on."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Engine, Meter, Slot, Transaction
from gradcomp_lightning.engine.state import State, load_state, save_state
from gradcomp_lightning.sync.buckets import gradient_views, pending_future
from gradcomp_lightning.sync.collectives import GatherExchange


class EveryStep:
    """The DDP hook proper. It launches every collective from the hook's body: see `Transaction`."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        config: CompressionConfig,
        group: dist.ProcessGroup,
        meter: Meter,
        device: torch.device,
    ) -> None:
        slots = [Slot(name, tuple(p.shape), p.dtype) for name, p in parameters.items()]
        self.engine = Engine(slots, config, device, GatherExchange(group), meter)
        self._group = group
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._used: set[Tensor] = set()
        self.handles = [p.register_post_accumulate_grad_hook(self._used.add) for p in parameters.values()]
        self._waiting: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._step: Transaction

    def begin(self, scale: Tensor | None, continued: bool) -> None:
        self._step = self.engine.begin(scale, continued)
        self._waiting.clear()

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if not buffer.is_sparse and not parameters[0].is_complex():
            if not all(parameter in self._names for parameter in parameters):
                raise RuntimeError("A parameter was frozen after DDP wrapped the model. Freeze it before.")
            names = [self._names[parameter] for parameter in parameters]
            idle = [name for name, parameter in zip(names, parameters, strict=True) if parameter not in self._used]
            self._step.submit(dict(zip(names, gradient_views(bucket), strict=True)), idle=idle)
            future = pending_future(buffer.device)
            self._waiting.append((future, buffer))
        else:
            future = self._reduce_plainly(buffer)
        if bucket.is_last():
            self._step.finish()
            self.engine.meter.steps += 1
            self._used.clear()
            while self._waiting:
                done, result = self._waiting.pop()
                done.set_result(result)
            del self._step
        return future

    def _reduce_plainly(self, buffer: Tensor) -> torch.futures.Future[Tensor]:
        values = buffer._values() if buffer.is_sparse else buffer
        self._step.watch(values)
        nbytes = self.engine.exchange.dense_bytes(values.nbytes)
        self.engine.meter.count(1, nbytes, nbytes)
        work = dist.all_reduce(buffer.div_(self._group.size()), group=self._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def state_dict(self) -> State:
        return save_state([self.engine])

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        return load_state([self.engine], state)
