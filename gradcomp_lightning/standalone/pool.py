"""The engines of a compressor. Tensors come and go by name, and their state follows them from engine to engine."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Engine, TensorInfo
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.engine.group import Scratch, context_for
from gradcomp_lightning.engine.state import STATE_VERSION, load_state, save_state
from gradcomp_lightning.methods import CompressionMethod
from gradcomp_lightning.methods.codec import CodecContext
from gradcomp_lightning.ops import Shape

Batch = dict[str, Tensor]


class EnginePool:
    """Finds or builds the engine for each batch of tensors."""

    def __init__(self, config: CompressionConfig, exchange: Exchange) -> None:
        self._config, self._exchange = config, exchange
        self._scratch: dict[torch.device, Scratch] = {}
        self._engines: dict[str, Engine] = {}
        self._stored: dict[str, Any] = {}
        """Saved state, by name, of the tensors that have no engine at present."""
        self._shapes: dict[str, Shape] = {}
        self._routes: dict[TensorInfo, tuple[CompressionMethod | None, bool]] = {}

    def _route(self, info: TensorInfo) -> tuple[CompressionMethod | None, bool]:
        """The tensor's method, and whether its payload can be told apart from others' in one batch."""
        if info not in self._routes:
            method = self._config.method_for(info.name).for_tensor(info.shape, info.dtype)
            self._routes[info] = method, method is None or method.codec([info.shape], CodecContext()).splits
        return self._routes[info]

    def batches(self, gradients: Batch) -> list[Batch]:
        """Sort tensors into those that can take a step together.

        Rebuilding an engine copies its state, so tensors that have once been apart stay apart, if their method allows.
        """
        batches: dict[object, Batch] = {}
        for name, gradient in gradients.items():
            engine, info = self._engines.get(name), _info(name, gradient)
            if (known := self._shapes.get(name, info.shape)) != info.shape:
                raise ValueError(
                    f"{name!r} had the shape {known} and now has {info.shape}. Give each tensor its own name, or call "
                    "reset_error_feedback()."
                )
            method, separable = self._route(info)
            key: object = name
            if method is not None and method.whole_model:
                key = method, gradient.device
            elif separable:
                key = method, gradient.device, info.dtype, engine or self._stored.get(name, {}).get("steps", 0)
            batches.setdefault(key, {})[name] = gradient
        return list(batches.values())

    def engine_for(self, batch: Batch) -> Engine:
        infos = {name: _info(name, gradient) for name, gradient in batch.items()}
        device = next(iter(batch.values())).device
        engine = self._engines.get(next(iter(infos)))
        if engine is not None and engine.infos == infos and engine.device == device:
            return engine
        for old in {self._engines[name] for name in infos if name in self._engines}:
            self._stored.update(save_state([old])["tensors"])
            for name in old.infos:
                del self._engines[name]
        scratch = self._scratch.setdefault(device, Scratch(device))
        engine = Engine(list(infos.values()), self._config, device, self._exchange, scratch=scratch)
        stored = {name: self._stored.pop(name) for name in infos if name in self._stored}
        if stored and (note := load_state([engine], {"version": STATE_VERSION, "tensors": stored})):
            announce(note)
        for group in engine.compressed:  # What a tensor draws must not depend on its neighbours.
            seeds = tuple(context_for(name, self._config.seed).seed for name in group.names)
            group.context = dataclasses.replace(group.context, tensor_seeds=seeds)
        self._engines.update(dict.fromkeys(infos, engine))
        self._shapes.update({name: info.shape for name, info in infos.items()})
        return engine

    def states(self) -> dict[str, Any]:
        """CPU copies of each tensor's state."""
        return {**copy.deepcopy(self._stored), **save_state(list(dict.fromkeys(self._engines.values())))["tensors"]}

    def load(self, states: Mapping[str, Any], version: int = STATE_VERSION) -> None:
        """An entry is migrated when its tensor next comes, so until then it carries its own format `version`."""
        self._engines.clear()
        self._shapes.clear()
        self._stored = {name: {"version": version, **entry} for name, entry in states.items()}


def _info(name: str, gradient: Tensor) -> TensorInfo:
    return TensorInfo(name, tuple(gradient.shape), gradient.dtype)
