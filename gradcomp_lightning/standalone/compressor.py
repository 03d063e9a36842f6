"""The engine with no process group: tensors in, payloads out."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.config import ConfigLike, resolve_config
from gradcomp_lightning.engine import CompressionStats, Engine
from gradcomp_lightning.engine.group import CompressedGroup
from gradcomp_lightning.engine.state import STATE_VERSION, State, check_version
from gradcomp_lightning.engine.transaction import Transaction
from gradcomp_lightning.engine.zero_rows import pack_flags
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.ops import Payload, primitives
from gradcomp_lightning.ops.wire import ERROR
from gradcomp_lightning.standalone.compressed import LIVE_ROWS, CompressedGradient, CompressionMetadata
from gradcomp_lightning.standalone.container import check_gradient
from gradcomp_lightning.standalone.pool import Batch, EnginePool
from gradcomp_lightning.standalone.receiver import Receiver, Total
from gradcomp_lightning.standalone.tape import Recorder

# A batch's sum of squares must fit fp32, with room for the residuals.
_LARGEST_NORM = 1e15
# The default limit on what is decoded: so many bytes, or so many times those of the payloads.
_ALWAYS_DECODED, _LARGEST_RATIO = 2**30, 10_000


class GradientCompressor:
    """Compresses named tensors with error feedback, and decompresses what any compressor made.

    Args:
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.

    Raises:
        ValueError: The config is invalid, or asks for local steps or "auto", which need a model and several ranks.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import GradientCompressor
        >>> compressor = GradientCompressor("topk:k=0.01")
        >>> packed = compressor.compress(torch.arange(300.0), name="weight")
        >>> compressor.decompress(packed).nonzero().flatten().tolist()
        [297, 298, 299]
    """

    def __init__(self, config: ConfigLike = None) -> None:
        self.config = resolve_config(config)
        if self.config.may_take_local_steps:
            raise ValueError(
                "Local steps and 'auto' need a model and several ranks, and GradientCompressor has neither."
            )
        self._recorder, self._receiver = Recorder(), Receiver()
        self._meter = self._recorder.meter
        self._pool = EnginePool(self.config, self._recorder)
        self._calls: Counter[str] = Counter()
        self._error_sum = 0.0

    def compress(self, gradient: Tensor, name: str = "gradient") -> CompressedGradient:
        """Compress one tensor, which is left unchanged.

        Args:
            gradient: A dense floating-point tensor.
            name: The name under which its residual is kept.

        Returns:
            The payload, with all that `decompress` needs.

        Raises:
            ValueError: The tensor of this name had another shape before.
        """
        return self._compress({name: check_gradient(gradient)})[name]

    def compress_all(
        self, named_gradients: Mapping[str, Tensor | None] | Iterable[tuple[str, Tensor | None]]
    ) -> dict[str, CompressedGradient]:
        """Take one step for a whole model. Small tensors are encoded together, which is faster.

        Args:
            named_gradients: A dict, or pairs of a name and a tensor. Gradients that are None are left out.

        Returns:
            The payloads by name.

        Raises:
            ValueError: A shape has changed, or a pattern of the config's `overrides` matches no name.
        """
        given = dict(named_gradients)
        self.config.check_overrides(given)
        return self._compress({name: check_gradient(tensor) for name, tensor in given.items() if tensor is not None})

    def decompress(self, packed: CompressedGradient, max_bytes: int | None = None) -> Tensor:
        """Decode one payload.

        Args:
            packed: What any compressor's `compress` returned.
            max_bytes: The largest result to accept, since a tiny payload can claim a huge shape. None: 1 GiB, or
                10,000 times the payload's bytes if that is more.

        Returns:
            The tensor that it stands for, in its original shape and dtype, on the device of its data.

        Raises:
            TypeError: It is not a `CompressedGradient`.
            ValueError: It is damaged, would decode to more than `max_bytes`, or is an EF21 payload out of order.
        """
        return self._decode([_check_payload(packed, "The payload")], max_bytes)[0]

    def decompress_all(
        self, payloads: Mapping[str, CompressedGradient], max_bytes: int | None = None
    ) -> dict[str, Tensor]:
        """Do what `decompress` does for several payloads. Small tensors are decoded together, which is faster.

        Args:
            payloads: What `compress_all` returned.
            max_bytes: As in `decompress`, for all the results together.

        Returns:
            The tensors, under the same keys.
        """
        if not isinstance(payloads, Mapping):
            raise TypeError(f"decompress_all takes a dict of payloads, not a {type(payloads).__name__}.")
        checked = [_check_payload(packed, f"The payload {key!r}") for key, packed in payloads.items()]
        return dict(zip(payloads, self._decode(checked, max_bytes), strict=True))

    def _decode(self, payloads: list[CompressedGradient], max_bytes: int | None) -> list[Tensor]:
        decoded = sum(math.prod(packed.original_shape) * packed.dtype.itemsize for packed in payloads)
        received = sum(packed.nbytes for packed in payloads)
        if max_bytes is not None and not (isinstance(max_bytes, int | float) and max_bytes >= 0):
            raise ValueError(f"max_bytes must be a number of bytes, or math.inf for no limit, not {max_bytes!r}.")
        limit = max(_ALWAYS_DECODED, _LARGEST_RATIO * received) if max_bytes is None else max_bytes
        if decoded > limit:
            raise ValueError(
                f"{received:,} bytes of payload would decode to {decoded:,} bytes, and the limit is {limit:,}. If you "
                "expect that much, raise max_bytes."
            )
        return self._receiver.decode(payloads)

    @torch.inference_mode(False)  # State made in inference mode could not be updated outside it.
    def _compress(self, gradients: Batch) -> dict[str, CompressedGradient]:
        packed = {}
        for batch in self._pool.batches(gradients):
            norms = dict(zip(batch, primitives.norms(list(batch.values())).tolist(), strict=True))
            self._meter.add(dense_bytes=sum(gradient.nbytes for gradient in batch.values()))
            for name in [name for name, norm in norms.items() if not norm < _LARGEST_NORM]:
                # Dense, so that the receiver sees the overflow and the state does not.
                gradient = batch.pop(name)
                packed[name] = _dense(name, gradient, gradient.reshape(-1).clone(), norms[name])
                self._meter.add(tensors=1, sent_bytes=gradient.nbytes)
            if batch:
                packed.update({one.name: one for one in self._step(batch, norms)})
        self._calls.update(gradients.keys())
        self._error_sum += sum(one.metadata.error_norm for one in packed.values())
        return {name: packed[name] for name in gradients}

    def _step(self, batch: Batch, norms: dict[str, float]) -> Iterator[CompressedGradient]:
        engine = self._pool.engine_for(batch)
        number = int(engine.steps) - self.config.warmup_steps
        # Without a residual, only decoding tells one tensor's error from the others'.
        decodes = number >= 0 and any(len(group.names) > 1 and _unsent(group) is None for group in engine.compressed)
        transaction, tapes = Transaction(engine, wants_means=decodes, in_place=not decodes), []
        transaction.gathers_status = bool(engine.live_rows.watched)  # No overflow gets this far.
        for group in engine.groups:
            transaction.submit({name: batch[name] for name in group.names})
            tapes.append(self._recorder.take())
        transaction.finish()

        for group, tape in zip(engine.groups, tapes, strict=True):
            if not isinstance(group, CompressedGroup) or not transaction.compressed:
                parts = tape["values"].split([batch[name].numel() for name in group.names])
                for name, data in zip(group.names, _separate([{"values": part} for part in parts]), strict=True):
                    yield _dense(name, batch[name], data["values"], norms[name])
                continue
            payloads = [tape] if len(group.names) == 1 else _separate(group.codec.split(tape))
            self._meter.add(sent_bytes=sum(map(_nbytes, payloads)) - _nbytes(tape))
            errors, seeds = _errors(group, batch, transaction.means), group.context.tensor_seeds
            for name, data, error, seed in zip(group.names, payloads, errors, seeds, strict=True):
                gradient, data = batch[name], data | self._live_rows(engine, name)
                metadata, shape = _metadata(gradient, data, error, norms[name]), tuple(gradient.shape)
                yield CompressedGradient(group.method, data, shape, metadata, gradient.dtype, name, seed, number)

    def _live_rows(self, engine: Engine, name: str) -> Payload:
        if name not in engine.live_rows.watched or (live := engine.live_rows.flags[name]).all():
            return {}
        flags = pack_flags(live)
        self._meter.add(sent_bytes=flags.nbytes)
        return {LIVE_ROWS: flags}

    def get_stats(self) -> CompressionStats:
        """Return the totals so far. Their `avg_error_norm` is the mean over the tensors compressed."""
        stats = self._meter.stats()
        return dataclasses.replace(stats, avg_error_norm=self._error_sum / max(stats.total_compressions, 1))

    def step_count(self) -> int:
        """Return the most times that any one name was compressed."""
        return max(self._calls.values(), default=0)

    def reset_error_feedback(self) -> None:
        """Forget every residual and all other state of the methods. Counts, stats and the warm-up go on."""
        states, warmup = self._pool.states().items(), self.config.warmup_steps
        self._pool.load({name: {**entry, "steps": min(entry["steps"], warmup), "state": {}} for name, entry in states})

    def state_dict(self) -> State:
        """Return CPU copies of the state. They load with `weights_only=True`."""
        totals = self._receiver.totals.items()
        received = {name: {"step": at.step, "total": at.value.to("cpu", copy=True)} for name, at in totals}
        tensors = self._pool.states()
        return {"version": STATE_VERSION, "tensors": tensors, "calls": dict(self._calls), "received": received}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state.

        Args:
            state: What `state_dict` returned. An empty one starts afresh.

        Raises:
            ValueError: It was written by a newer release.
        """
        check_version(state)
        self._pool.load(state.get("tensors", {}), state.get("version", STATE_VERSION))
        self._calls = Counter(state.get("calls", {}))
        self._receiver.totals = {name: Total(at["step"], at["total"]) for name, at in state.get("received", {}).items()}


def _check_payload(packed: object, subject: str) -> CompressedGradient:
    if not isinstance(packed, CompressedGradient):
        remedy = " Read it with CompressedGradient.from_bytes first." if isinstance(packed, bytes) else ""
        raise TypeError(f"{subject} must be a CompressedGradient, not {type(packed).__name__}.{remedy}")
    return packed


def _separate(parts: list[Payload]) -> list[Payload]:
    """Give the parts of one payload their own memory: pickle would write the whole of it for each."""
    return parts if len(parts) == 1 else [{name: field.clone() for name, field in part.items()} for part in parts]


def _unsent(group: CompressedGroup) -> Tensor | None:
    return group.method_state[kind] if (kind := group.codec.unsent_state) else group.residual


def _errors(group: CompressedGroup, gradients: Batch, decoded: Batch) -> list[float]:
    """The norm of each tensor's compression error. If the group keeps no such error, it overwrites `decoded`."""
    if len(group.names) == 1:
        return [float(group.sq_norms[ERROR]) ** 0.5]
    if (unsent := _unsent(group)) is not None:
        return primitives.norms(group.layout.views(unsent)).tolist()
    return primitives.norms([decoded[name].sub_(gradients[name]) for name in group.names]).tolist()


def _nbytes(data: Payload) -> int:
    return sum(tensor.nbytes for tensor in data.values())


def _metadata(gradient: Tensor, data: Payload, error: float, norm: float) -> CompressionMetadata:
    nbytes = _nbytes(data)
    return CompressionMetadata(gradient.nbytes / nbytes if nbytes else 1.0, error, norm, time.time())


def _dense(name: str, gradient: Tensor, values: Tensor, norm: float) -> CompressedGradient:
    data = {"values": values.to(gradient.dtype)}
    metadata = _metadata(gradient, data, 0.0, norm)
    return CompressedGradient(NoCompression(), data, tuple(gradient.shape), metadata, gradient.dtype, name)
