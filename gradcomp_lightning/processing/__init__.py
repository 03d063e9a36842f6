"""Stages that reshape, clip and perturb the synchronized gradient once per optimizer step."""

from gradcomp_lightning.processing.clipping import AdaptiveClipping
from gradcomp_lightning.processing.config import GradientProcessingConfig
from gradcomp_lightning.processing.noise import Noise
from gradcomp_lightning.processing.preconditioning import Preconditioning
from gradcomp_lightning.processing.processor import GradientProcessor
from gradcomp_lightning.processing.smoothing import Smoothing

__all__ = ["AdaptiveClipping", "GradientProcessingConfig", "GradientProcessor", "Noise", "Preconditioning", "Smoothing"]
