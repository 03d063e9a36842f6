"""One file per compression method: its settings and its mathematics."""

from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.bimodal import BimodalQuant
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Gathered, Packed, Scattered, Summed
from gradcomp_lightning.methods.ef21 import EF21
from gradcomp_lightning.methods.layerwise import LayerwiseAdaptive
from gradcomp_lightning.methods.natural import NaturalCompression
from gradcomp_lightning.methods.none import NoCompression
from gradcomp_lightning.methods.powersgd import PowerSGD
from gradcomp_lightning.methods.quantization import Quantization
from gradcomp_lightning.methods.randomk import RandomK
from gradcomp_lightning.methods.signsgd import SignSGD
from gradcomp_lightning.methods.sketching import Sketching
from gradcomp_lightning.methods.ternary import TernaryQuant
from gradcomp_lightning.methods.threshold import Threshold
from gradcomp_lightning.methods.topk import TopK

__all__ = [
    "EF21",
    "BimodalQuant",
    "Codec",
    "CodecContext",
    "CodecStep",
    "CompressionMethod",
    "Gathered",
    "LayerwiseAdaptive",
    "NaturalCompression",
    "NoCompression",
    "Packed",
    "PowerSGD",
    "Quantization",
    "RandomK",
    "Scattered",
    "SignSGD",
    "Sketching",
    "Summed",
    "TernaryQuant",
    "Threshold",
    "TopK",
]
