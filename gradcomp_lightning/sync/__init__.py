"""Averaging over `torch.distributed`. Nothing here knows a training framework."""

from gradcomp_lightning.sync.register import CompressionSync, register_compression

__all__ = ["CompressionSync", "register_compression"]
