"""How the ranks' mean weight change becomes a step of the agreed model.

The mean of W changes has less noise than one, so it calls for a longer step. But most of a change lies along a few
directions of high curvature, where each rank has already gone as far as is stable; a longer step there diverges, and
the more so the more ranks there are. Flattening each matrix's singular values moves the length from those directions
to the rest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig

# Bounds the work per entry. The few dominant directions show in every block of this many rows.
_BLOCK = 256


def _flatten_rows(matrix: Tensor) -> Tensor:
    """Divide each singular value s by about sqrt(s^2 / mean(s^2) + 0.3), with one Cholesky factorization."""
    gram = matrix @ matrix.mT
    gram.div_(gram.diagonal().mean().clamp_min(1e-30)).diagonal().add_(0.7)
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)
    return torch.addmm(identity, root.mT, root, beta=0.13, alpha=1.2) @ matrix


def flatten_spectrum(change: Tensor) -> None:
    """In place, keeping the norm. Rows and columns of zeros stay zero."""
    matrix = change.flatten(1)
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.mT
    for block in wide.tensor_split(-(-len(wide) // _BLOCK)):
        flat = _flatten_rows(block)
        torch.mul(flat, block.norm() / flat.norm().clamp_min(1e-30), out=block)
    if matrix.data_ptr() != change.data_ptr():
        change.copy_(matrix.view(change.shape))


@dataclass(frozen=True)
class OuterStep:
    lr: float
    momentum: float
    flatten: bool

    @classmethod
    def of(cls, config: CompressionConfig) -> "OuterStep":
        return cls(
            config.outer_lr or (2.0 if config.outer_flatten else 1.0), config.outer_momentum, config.outer_flatten
        )

    def apply(self, means: list[Tensor], velocity: list[Tensor]) -> None:
        """Turn the mean changes into the step, in place. The momentum is Nesterov's."""
        if velocity:
            torch._foreach_mul_(velocity, self.momentum)
            torch._foreach_add_(velocity, means)
            torch._foreach_add_(means, velocity, alpha=self.momentum)
        for mean in means:
            if not self.flatten:
                mean.mul_(self.lr)
            elif mean.ndim > 1 and 1 < len(mean) < mean.numel():  # A vector has no other direction to lengthen.
                with torch.autocast(mean.device.type, enabled=False):
                    flatten_spectrum(mean.mul_(self.lr))
