"""Error feedback, overflow handling, state and stats around a method."""

from gradcomp_lightning.engine.engine import Engine
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.engine.group import TensorInfo
from gradcomp_lightning.engine.stats import CompressionStats, LayerStats, Meter
from gradcomp_lightning.engine.transaction import Transaction

__all__ = ["CompressionStats", "Engine", "Exchange", "LayerStats", "Meter", "TensorInfo", "Transaction"]
