"""Gradient compression for PyTorch Lightning and Hugging Face Accelerate."""

import importlib
from typing import TYPE_CHECKING, Any

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import CompressionStats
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
from gradcomp_lightning.sync import CompressionSync, register_compression

if TYPE_CHECKING:
    from gradcomp_lightning.integrations.lightning import CompressedDDPStrategy, GradientProcessingCallback

# Names that need a framework, and the module under integrations/ that imports it.
_ON_DEMAND = {"CompressedDDPStrategy": "lightning", "GradientProcessingCallback": "lightning"}

__all__ = [
    "EF21",
    "AdaptiveClipping",
    "BimodalQuant",
    "CompressedDDPStrategy",
    "CompressedGradient",
    "CompressionConfig",
    "CompressionMetadata",
    "CompressionMethod",
    "CompressionStats",
    "CompressionSync",
    "GradientCompressor",
    "GradientProcessingCallback",
    "GradientProcessingConfig",
    "GradientProcessor",
    "LayerwiseAdaptive",
    "NaturalCompression",
    "NoCompression",
    "Noise",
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
    "register_compression",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.integrations.{_ON_DEMAND[name]}"), name)
