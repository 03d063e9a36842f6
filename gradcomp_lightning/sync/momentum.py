"""Lets the residual take the place of Adam's momentum.

Error feedback delays an entry until it is sent, and momentum delays it again. Together they make training oscillate:
top-k at 1% then ends far from dense's loss. So the first moment is switched off, for the length of each update only;
schedulers, loggers and checkpoints see the user's own settings.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.optimizer_hooks import before_update, unwrap


class MomentumTakeover:
    """Runs the updates of groups that hold one of `parameters` with beta1 = 0, while `active()`."""

    def __init__(self, optimizer: Optimizer, parameters: Iterable[Tensor], active: Callable[[], bool]) -> None:
        outer = unwrap(optimizer)
        self._optimizer = getattr(outer, "optim", outer)  # ZeroRedundancyOptimizer steps an inner one.
        self._parameters = set(parameters)
        self._active = active
        self._swapped: list[tuple[dict[str, Any], Any]] = []
        self.handles: list[RemovableHandle] = [
            before_update(self._optimizer, self._swap),
            self._optimizer.register_step_post_hook(self._restore),
            self._optimizer.register_state_dict_pre_hook(self._restore),  # after an update that raised
        ]

    def groups(self) -> list[dict[str, Any]]:
        # A schedule-free optimizer (train_mode) uses beta1 to mix weights, not as momentum.
        adam_like = (group for group in self._optimizer.param_groups if "betas" in group and "train_mode" not in group)
        return [group for group in adam_like if not self._parameters.isdisjoint(group["params"])]

    def _swap(self) -> None:
        self._restore()
        if self._active():
            for group in self.groups():
                betas = group["betas"]
                self._swapped.append((group, betas))
                group["betas"] = (betas[0] * 0.0, *betas[1:])

    def _restore(self, *_: object) -> None:
        while self._swapped:
            group, betas = self._swapped.pop()
            group["betas"] = betas
