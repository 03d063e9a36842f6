"""Compression with no process group, and the byte formats of its results."""

from gradcomp_lightning.standalone.compressed import CompressedGradient, CompressionMetadata
from gradcomp_lightning.standalone.compressor import GradientCompressor
from gradcomp_lightning.standalone.quantized import QuantizedGradient

__all__ = ["CompressedGradient", "CompressionMetadata", "GradientCompressor", "QuantizedGradient"]
