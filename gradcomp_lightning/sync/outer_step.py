"""How the ranks' weight changes become a step of the agreed model.

Most of a rank's change lies along a few directions of high curvature, where it has already gone as far as is stable.
Those directions would set the scale of any coarse code, drown the rest in its rounding error, and make a longer step
diverge. So each rank flattens its change before it is compressed. What remains differs from rank to rank, and shrinks
in the mean; stretching the mean back gives a step of one length for any number of ranks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.ops import primitives
from gradcomp_lightning.sync.spectrum import flatten_spectra, is_matrix

_FLATTENED_LR = 2.5


@dataclass(frozen=True)
class OuterStep:
    lr: float
    momentum: float
    flatten: bool

    @classmethod
    def of(cls, config: CompressionConfig) -> "OuterStep":
        lr = config.outer_lr or (_FLATTENED_LR if config.outer_flatten else 1.0)
        return cls(lr, config.outer_momentum, config.outer_flatten)

    def _flattens(self, change: Tensor) -> bool:
        return self.flatten and is_matrix(change)

    def propose(self, changes: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Fresh tensors for this rank to send, and the norms of those that are flattened."""
        proposals = [c.new_empty(c.shape) if self._flattens(c) else c.clone() for c in changes]
        pairs = [pair for pair in zip(changes, proposals, strict=True) if self._flattens(pair[0])]
        if not pairs:
            return proposals, None
        with torch.autocast(changes[0].device.type, enabled=False):
            flatten_spectra(pairs)
        return proposals, primitives.norms([proposal for _, proposal in pairs])

    def apply(self, means: list[Tensor], norms: Tensor | None, velocity: list[Tensor]) -> None:
        """Turn the mean proposals into the step, in place. `norms` has a row per rank. The momentum is Nesterov's."""
        if norms is not None:
            matrices = list(filter(self._flattens, means))
            shrinkage = norms.square().mean(0).sqrt() / primitives.norms(matrices).clamp_min(1e-30)
            # Unrelated changes shrink by the root of their number. More than that is the codec's doing.
            torch._foreach_mul_(matrices, shrinkage.clamp_max(len(norms) ** 0.5).unbind())
        if velocity:
            torch._foreach_mul_(velocity, self.momentum)
            torch._foreach_add_(velocity, means)
            torch._foreach_add_(means, velocity, alpha=self.momentum)
        # A vector has no other direction to lengthen.
        if lengthened := list(filter(is_matrix, means)) if self.flatten else means:
            torch._foreach_mul_(lengthened, self.lr)
