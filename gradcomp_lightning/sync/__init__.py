"""Averaging over `torch.distributed`. Nothing here imports a training framework."""

from gradcomp_lightning.sync.fsdp import HybridSync
from gradcomp_lightning.sync.hybrid_model import hybrid_mesh
from gradcomp_lightning.sync.register import CompressionSync, register_compression

__all__ = ["CompressionSync", "HybridSync", "hybrid_mesh", "register_compression"]
