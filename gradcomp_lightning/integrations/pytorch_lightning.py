"""The strategy and callbacks for a Trainer from `pytorch_lightning`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy

from gradcomp_lightning.integrations.processing_callback import ProcessingCallbackMixin
from gradcomp_lightning.integrations.stats_callback import StatsCallbackMixin
from gradcomp_lightning.integrations.strategy import StrategyMixin


class CompressionStatsCallback(StatsCallbackMixin, Callback):
    __doc__ = StatsCallbackMixin.__doc__


class GradientProcessingCallback(ProcessingCallbackMixin, Callback):
    __doc__ = ProcessingCallbackMixin.__doc__


class CompressedDDPStrategy(StrategyMixin, DDPStrategy):
    __doc__ = StrategyMixin.__doc__
    stats_callback = CompressionStatsCallback
