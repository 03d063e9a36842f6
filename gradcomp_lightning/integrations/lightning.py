"""The strategies and callbacks for the `lightning` package."""

from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from gradcomp_lightning.integrations.fabric_strategy import FabricStrategyMixin
from gradcomp_lightning.integrations.hybrid_strategy import HybridStrategyMixin
from gradcomp_lightning.integrations.lightning_packages import describe_strategy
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
    processing_callback = GradientProcessingCallback
    __repr__ = describe_strategy


class CompressedModelParallelStrategy(HybridStrategyMixin, ModelParallelStrategy):
    __doc__ = HybridStrategyMixin.__doc__
    stats_callback = CompressionStatsCallback
    processing_callback = GradientProcessingCallback


class CompressedFabricStrategy(FabricStrategyMixin, FabricDDPStrategy):
    __doc__ = FabricStrategyMixin.__doc__
    __repr__ = describe_strategy
