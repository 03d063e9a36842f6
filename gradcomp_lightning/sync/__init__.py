"""Compression of a model under DDP or FSDP2. Nothing here imports a training framework."""

from gradcomp_lightning.sync.ddp.driver import CompressionSync
from gradcomp_lightning.sync.elastic.driver import ElasticSync
from gradcomp_lightning.sync.fsdp2.driver import HybridSync, hybrid_mesh
from gradcomp_lightning.sync.register import register_compression

__all__ = ["CompressionSync", "ElasticSync", "HybridSync", "hybrid_mesh", "register_compression"]
