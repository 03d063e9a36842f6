"""The engine with no process group: tensors in, payloads out."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.config import ConfigLike, resolve_config
from gradcomp_lightning.engine import CompressionStats, Engine, Meter, Slot
from gradcomp_lightning.engine.group import CompressedGroup, Scratch
from gradcomp_lightning.engine.live_rows import pack_flags
from gradcomp_lightning.engine.state import STATE_VERSION, State, check_version, load_state, save_state
from gradcomp_lightning.log import announce
from gradcomp_lightning.methods import NoCompression
from gradcomp_lightning.ops import Payload
from gradcomp_lightning.standalone.compressed import LIVE_ROWS, CompressedGradient, CompressionMetadata
from gradcomp_lightning.standalone.container import check_gradient
from gradcomp_lightning.standalone.receiver import Receiver
from gradcomp_lightning.standalone.tape import Recorder


class GradientCompressor:
    """Compresses named tensors with error feedback, and decompresses what any compressor made.

    Args:
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
    """

    def __init__(self, config: ConfigLike = None) -> None:
        self.config = resolve_config(config)
        if self.config.local_steps != 1 or self.config.auto:
            raise ValueError(
                "Local steps and 'auto' need a model and several ranks, and GradientCompressor has neither."
            )
        self._meter, self._recorder, self._receiver = Meter(), Recorder(), Receiver()
        self._scratch: dict[torch.device, Scratch] = {}
        self._engines: dict[str, Engine] = {}
        self._stored: dict[str, Any] = {}
        """Saved state, by name, of the tensors that have no engine at present."""
        self._calls: Counter[str] = Counter()

    def compress(self, gradient: Tensor, name: str = "gradient") -> CompressedGradient:
        """Compress one tensor, which is left unchanged. Its residual is kept under `name`."""
        return self._compress({name: check_gradient(gradient)})[name]

    def compress_all(
        self, named_gradients: Mapping[str, Tensor | None] | Iterable[tuple[str, Tensor | None]]
    ) -> dict[str, CompressedGradient]:
        """One step for a whole model. Gradients that are None are left out."""
        given = dict(named_gradients)
        self.config.check_overrides(given)
        gradients = {name: check_gradient(gradient) for name, gradient in given.items() if gradient is not None}
        batches: dict[object, dict[str, Tensor]] = {}
        for name, gradient in gradients.items():
            self._check_shape(name, gradient)
            method = self.config.method_for(name)
            together = method.whole_model and method.for_tensor(tuple(gradient.shape), gradient.dtype) is not None
            batches.setdefault((method, gradient.device) if together else name, {})[name] = gradient
        packed = {name: one for batch in batches.values() for name, one in self._compress(batch).items()}
        return {name: packed[name] for name in gradients}

    def decompress(self, packed: CompressedGradient) -> Tensor:
        """The tensor that `packed` stands for, in its original shape and dtype, on the device of its data."""
        return self._receiver.decode(packed)

    def _check_shape(self, name: str, gradient: Tensor) -> None:
        engine = self._engines.get(name)
        if engine is not None and (known := engine.slots[name].shape) != gradient.shape:
            raise ValueError(
                f"{name!r} had the shape {known} and now has {tuple(gradient.shape)}. Give each tensor its own name, "
                "or call reset_error_feedback()."
            )

    def _engine_for(self, gradients: dict[str, Tensor]) -> Engine:
        slots = {name: Slot(name, tuple(gradient.shape), gradient.dtype) for name, gradient in gradients.items()}
        device = next(iter(gradients.values())).device
        engine = self._engines.get(next(iter(slots)))
        if engine is not None and engine.slots == slots and engine.device == device:
            return engine
        for name, gradient in gradients.items():
            self._check_shape(name, gradient)
        for old in {self._engines[name] for name in slots if name in self._engines}:
            self._stored.update(save_state([old])["tensors"])
            for name in old.slots:
                del self._engines[name]
        scratch = self._scratch.setdefault(device, Scratch(device))
        engine = Engine(list(slots.values()), self.config, device, self._recorder, self._meter, scratch)
        if stored := {name: self._stored.pop(name) for name in slots if name in self._stored}:  # noqa: SIM102
            if note := load_state([engine], {"version": STATE_VERSION, "tensors": stored}):
                announce(note)
        self._engines.update(dict.fromkeys(slots, engine))
        return engine

    def _compress(self, gradients: dict[str, Tensor]) -> dict[str, CompressedGradient]:
        engine = self._engine_for(gradients)
        self._calls.update(gradients.keys())
        norms = {name: _norm(gradient) for name, gradient in gradients.items()}
        nbytes = sum(gradient.nbytes for gradient in gradients.values())
        self._meter.count(0, nbytes, 0)
        if not all(map(math.isfinite, norms.values())):
            # Dense, so that the receiver sees the overflow and the state does not.
            self._meter.count(len(gradients), 0, nbytes)
            return {name: _dense(name, g, g.reshape(-1).clone(), norms[name]) for name, g in gradients.items()}

        number = int(engine.steps) - self.config.warmup_steps
        step = engine.begin()
        step.submit(gradients, outs={})
        step.finish()
        self._meter.steps += 1
        tape, self._recorder.tape = self._recorder.tape, {}
        (group,) = engine.groups
        if not isinstance(group, CompressedGroup) or not step.compressed:
            parts = tape["values"].split([gradients[name].numel() for name in group.names])
            return {n: _dense(n, gradients[n], part, norms[n]) for n, part in zip(group.names, parts, strict=True)}

        alone = len(gradients) == 1
        packed = {}
        for name, data in zip(group.names, [tape] if alone else group.codec.split(tape), strict=True):
            gradient = gradients[name]
            if name in engine.live_rows.watched and not (live := engine.live_rows.flags[name]).all():
                data[LIVE_ROWS] = pack_flags(live)
                self._meter.count(0, 0, data[LIVE_ROWS].nbytes)
            if alone:
                error = float(group.norms[1]) ** 0.5
            elif name in engine.residuals:
                error = _norm(engine.residuals[name])
            else:
                error = max(norms[name] ** 2 - _norm(data["values"]) ** 2, 0.0) ** 0.5
            metadata = _metadata(gradient, data, error, norms[name])
            shape, seed = tuple(gradient.shape), group.site.seed
            packed[name] = CompressedGradient(group.method, data, shape, metadata, gradient.dtype, name, seed, number)
        return packed

    def get_stats(self) -> CompressionStats:
        return self._meter.stats()

    def step_count(self) -> int:
        """The most times that any one name was compressed."""
        return max(self._calls.values(), default=0)

    def reset_error_feedback(self) -> None:
        """Forget every residual and all other state of the methods. Counts, stats and the warm-up go on."""
        for name, entry in self._tensor_states().items():
            self._stored[name] = {**entry, "steps": min(entry["steps"], self.config.warmup_steps), "state": {}}
        self._engines.clear()

    def _tensor_states(self) -> dict[str, Any]:
        return {**self._stored, **save_state(list(dict.fromkeys(self._engines.values())))["tensors"]}

    def state_dict(self) -> State:
        """CPU copies of the state. They load with `weights_only=True`."""
        totals = self._receiver.totals.items()
        received = {name: {"step": step, "total": total.to("cpu", copy=True)} for name, (step, total) in totals}
        tensors = self._tensor_states()
        return {"version": STATE_VERSION, "tensors": tensors, "calls": dict(self._calls), "received": received}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state)
        self._engines.clear()
        self._stored = dict(state.get("tensors", {}))
        self._calls = Counter(state.get("calls", {}))
        self._receiver.totals = {name: (at["step"], at["total"]) for name, at in state.get("received", {}).items()}


def _norm(tensor: Tensor) -> float:
    if tensor.dtype == torch.float32 and tensor.is_contiguous():
        return float(torch.dot(tensor.view(-1), tensor.view(-1))) ** 0.5  # several times faster on the CPU
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _metadata(gradient: Tensor, data: Payload, error: float, norm: float) -> CompressionMetadata:
    nbytes = sum(tensor.nbytes for tensor in data.values())
    return CompressionMetadata(gradient.nbytes / nbytes if nbytes else 1.0, error, norm, time.time())


def _dense(name: str, gradient: Tensor, values: Tensor, norm: float) -> CompressedGradient:
    data = {"values": values.to(gradient.dtype)}
    metadata = _metadata(gradient, data, 0.0, norm)
    return CompressedGradient(NoCompression(), data, tuple(gradient.shape), metadata, gradient.dtype, name)
