"""What compression has saved and cost."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradcomp_lightning.engine.device import Stopwatch
from gradcomp_lightning.ops.wire import ERROR


@dataclass(frozen=True)
class CompressionStats:
    """What compression has saved and cost since the sync or the compressor was made. `get_stats()` returns it.

    Args:
        total_compressions: The tensors handled, each counted once per step.
        avg_compression_ratio: All dense bytes over all bytes sent.
        total_communication_reduction: The bytes saved.
        avg_error_norm: The norm of a step's compression error, averaged over steps; in `GradientCompressor`, over
            tensors.
        compression_time_ms: The time spent encoding and decoding. Waiting for the network is not included.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor
        >>> compressor = GradientCompressor("quantization:bits=16")
        >>> _ = compressor.compress(torch.ones(1000))
        >>> stats = compressor.get_stats()
        >>> stats.avg_compression_ratio, stats.total_communication_reduction
        (2.0, 2000)
    """

    total_compressions: int = 0
    avg_compression_ratio: float = 1.0
    total_communication_reduction: int = 0
    avg_error_norm: float = 0.0
    compression_time_ms: float = 0.0


@dataclass(frozen=True)
class LayerStats:
    """What compression does to one parameter. `sync.layer_stats()` returns one for each.

    Args:
        method: The spec of the method that it travels by, which is "none" if it goes uncompressed.
        dense_bytes: The size of its gradient, or under FSDP2 of this rank's shard of it.
        bytes: The size of its payload, per step. Under local steps, a payload is spread over the steps of a round.
        ratio: `dense_bytes` over `bytes`.
        health: Its own `compression/health`, where above 1 is a bad sign. None if it was not measured, as for
            vectors and in about the first 50 steps.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import register_compression
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
        >>> sync = register_compression(model, "quantization:bits=16;bias=none")
        >>> {name: (layer.bytes, layer.ratio) for name, layer in sync.layer_stats().items()}
        {'weight': (131072.0, 2.0), 'bias': (1024.0, 1.0)}
    """

    method: str
    dense_bytes: int
    bytes: float
    ratio: float
    health: float | None = None


class Meter:
    """Counts on the host and sums norms on the device; only reading it waits for a GPU."""

    def __init__(self) -> None:
        self.stopwatch = Stopwatch()
        self.waiting = Stopwatch()
        """Runs while a transaction waits for the link."""
        self.steps = self.tensors = 0
        self.dense_bytes = self.sent_bytes = 0.0
        self.seconds_saved_per_step: float | None = None
        """Against plain DDP, once the step and the link have been measured. It is negative if time is lost."""
        self._sq_norms: WeakKeyDictionary[object, Tensor] = WeakKeyDictionary()
        self._error_sum: Tensor | float = 0.0
        self._reported = (0, 0.0, 0.0, 0.0)

    @property
    def ratio(self) -> float:
        return self.dense_bytes / self.sent_bytes if self.sent_bytes else 1.0

    def add(self, *, tensors: int = 0, dense_bytes: float = 0.0, sent_bytes: float = 0.0) -> None:
        self.tensors += tensors
        self.dense_bytes += dense_bytes
        self.sent_bytes += sent_bytes

    def record_sq_norms(self, engine: object, sq_norms: Tensor) -> None:
        """Keep the squared norms of an engine's input, error and residual, in that order."""
        self._sq_norms[engine] = sq_norms.nan_to_num(0.0, 0.0)
        self._error_sum = self._error_sum + self._sq_norms[engine][ERROR].sqrt()

    def stats(self) -> CompressionStats:
        return CompressionStats(
            total_compressions=self.tensors,
            avg_compression_ratio=self.ratio,
            total_communication_reduction=round(self.dense_bytes - self.sent_bytes),
            avg_error_norm=float(self._error_sum) / max(self.steps, 1),
            compression_time_ms=self.stopwatch.total_ms(),
        )

    def metrics(self) -> dict[str, float]:
        """The logged keys: bytes and time per step since the last call, and the latest norms.

        Empty if nothing was sent since then.
        """
        now = (self.steps, self.dense_bytes, self.sent_bytes, self.stopwatch.total_ms())
        steps, dense, sent, ms = (new - old for new, old in zip(now, self._reported, strict=True))
        if not steps or not sent:
            return {}
        self._reported = now
        sq_norms = sum((each.cpu() for each in self._sq_norms.values()), torch.zeros(3, device="cpu"))
        norm, error, residual = sq_norms.sqrt().tolist()
        return {
            "compression/ratio": dense / sent,
            "compression/bytes_sent": sent / steps,
            "compression/relative_error": error / norm if norm else 0.0,
            "compression/residual_norm": residual,
            "compression/time_ms": ms / steps,
        }
