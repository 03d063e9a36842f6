"""No compression."""

from dataclasses import dataclass

import torch

from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.ops import Shape


@dataclass(frozen=True)
class NoCompression(CompressionMethod, name="none"):
    """Sends everything: the same result as plain DDP."""

    uses_residual = False

    def for_tensor(self, shape: Shape, dtype: torch.dtype) -> None:
        return None
