"""The optimizers that update a model: who they are, and whether they have stepped."""

from collections.abc import Callable, Iterable

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.log import announce
from gradcomp_lightning.sync.mode import Averager
from gradcomp_lightning.sync.momentum import MomentumTakeover


def check_optimizer(optimizer: Optimizer, config: CompressionConfig) -> None:
    sharded = any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__)
    if sharded and config.may_take_local_steps:
        raise ValueError(
            "ZeroRedundancyOptimizer shares the weights after every step, so it cannot be used with local steps, nor "
            "with 'auto'. Use a plain optimizer, or a config with local_steps=1 such as 'default'."
        )


class Optimizers:
    """`mode` gives the mode in force. `on_step` is called after each step of any optimizer."""

    def __init__(self, mode: Callable[[], Averager], on_step: Callable[[Optimizer], None]) -> None:
        self._mode, self._on_step = mode, on_step
        self._handles: dict[Optimizer, list[RemovableHandle]] = {}
        self.attached: list[Optimizer] = []

    def attach(self, optimizer: Optimizer) -> None:
        if optimizer in self._handles:
            return
        self.attached.append(optimizer)
        self._handles[optimizer] = [optimizer.register_step_post_hook(lambda *_: self._on_step(optimizer))]
        mode = self._mode()
        groups = [g for engine in mode.engines for g in engine.compressed if mode.config.takes_momentum(g.method)]
        if not groups:
            return
        parameters, limit = mode.replica.parameters, mode.config.momentum_limit_for
        limits = {parameters[name]: limit(group.method) for group in groups for name in group.names}
        takeover = MomentumTakeover(optimizer, limits, self._takes_momentum_now)
        self._handles[optimizer] += takeover.handles
        if note := takeover.describe():
            announce(note, mode.replica.group.rank())

    def _takes_momentum_now(self) -> bool:
        mode = self._mode()
        return mode.engines[0].compressing and mode.config.momentum_taker() is not None

    def keep_only(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in self._handles.keys() - set(optimizers):
            self.attached.remove(optimizer)
            for handle in self._handles.pop(optimizer):
                handle.remove()

    def remove_hooks(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
