"""Gradient compression for PyTorch Lightning and Hugging Face Accelerate.

Start with `CompressedDDPStrategy` for a Lightning Trainer, `CompressedFabricStrategy` for Fabric, `enable_compression`
for Accelerate and transformers, or `register_compression` for plain DDP and FSDP2.

Importing this package imports none of those frameworks. It installs an import hook that tells Lightning the name
`strategy="compressed_ddp"` whenever Lightning is imported.
"""

import inspect
from typing import TYPE_CHECKING, Any

from gradcomp_lightning.comm.elastic.link import machine_seed
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import CompressionStats, LayerStats
from gradcomp_lightning.integrations._lightning import registry
from gradcomp_lightning.integrations.huggingface.enable import enable_compression
from gradcomp_lightning.integrations.run import CompressedRun
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.methods import (
    EF21,
    BimodalQuant,
    CompressionMethod,
    LayerwiseAdaptive,
    NaturalCompression,
    NoCompression,
    PowerSGD,
    Quantization,
    RandomK,
    SignSGD,
    Sketching,
    TernaryQuant,
    Threshold,
    TopK,
)
from gradcomp_lightning.processing import (
    AdaptiveClipping,
    GradientProcessingConfig,
    GradientProcessor,
    Noise,
    Preconditioning,
    Smoothing,
)
from gradcomp_lightning.standalone import CompressedGradient, CompressionMetadata, GradientCompressor, QuantizedGradient
from gradcomp_lightning.sync import CompressionSync, ElasticSync, HybridSync, hybrid_mesh, register_compression
from gradcomp_lightning.sync.latest import latest_checkpoint
from gradcomp_lightning.sync.resume import restore_rank_state

if TYPE_CHECKING:
    from gradcomp_lightning.integrations.lightning import (
        CompressedDDPStrategy,
        CompressedFabricStrategy,
        CompressedModelParallelStrategy,
        GradientProcessingCallback,
    )

__version__ = "0.3.0"

# These import Lightning, so they load on first use.
_LIGHTNING_CLASSES = (
    "CompressedDDPStrategy",
    "CompressedFabricStrategy",
    "CompressedModelParallelStrategy",
    "GradientProcessingCallback",
)

registry.register_strategy_names()

__all__ = [
    "EF21",
    "AdaptiveClipping",
    "BimodalQuant",
    "CompressedDDPStrategy",
    "CompressedFabricStrategy",
    "CompressedGradient",
    "CompressedModelParallelStrategy",
    "CompressedRun",
    "CompressionConfig",
    "CompressionMetadata",
    "CompressionMethod",
    "CompressionStats",
    "CompressionSync",
    "ElasticSync",
    "GradientCompressor",
    "GradientProcessingCallback",
    "GradientProcessingConfig",
    "GradientProcessor",
    "HybridSync",
    "LayerStats",
    "LayerwiseAdaptive",
    "NaturalCompression",
    "NoCompression",
    "Noise",
    "OuterOptimizer",
    "PowerSGD",
    "Preconditioning",
    "Quantization",
    "QuantizedGradient",
    "RandomK",
    "SignSGD",
    "Sketching",
    "Smoothing",
    "TernaryQuant",
    "Threshold",
    "TopK",
    "enable_compression",
    "hybrid_mesh",
    "latest_checkpoint",
    "machine_seed",
    "register_compression",
    "restore_rank_state",
]


def __getattr__(name: str) -> Any:
    if name not in _LIGHTNING_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return registry.class_for(name, inspect.currentframe())


def __dir__() -> list[str]:
    # `help()` fetches every name that is listed, which would fail for these where Lightning is not installed.
    available = _LIGHTNING_CLASSES if registry.installed_packages() else ()
    return sorted([*globals(), *available])
