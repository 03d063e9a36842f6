"""What frameworks save for rank 0 only, but local steps let differ by rank: optimizers, loss scale and buffers."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradcomp_lightning.engine.state import State
from gradcomp_lightning.optimizer_hooks import parameters_of
from gradcomp_lightning.torch_compat import (
    is_dtensor,
    local_data,
    persistent_buffers,
    plain_name,
    sharded_like,
    tree_map_only,
)


def _copy(state: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: local_data(tensor).to("cpu", copy=True), state)


def _signature(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__} of {[parameter.numel() for parameter in parameters_of(optimizer)]}"


def _sharded_as_now(saved: Mapping[int, Any], optimizer: Optimizer) -> dict[int, Any]:
    """Each saved shard as a part of the tensor that it replaces, or else of one like its parameter."""
    state = dict(saved)
    for index, parameter in enumerate(parameters_of(optimizer)):
        if index in saved and is_dtensor(parameter):
            state[index], now = dict(saved[index]), optimizer.state.get(parameter, {})
            for kind, value in saved[index].items():
                whole = now.get(kind, parameter)
                if isinstance(value, Tensor) and is_dtensor(whole) and value.shape == local_data(whole).shape:
                    state[index][kind] = sharded_like(value.to(whole.device), whole)
    return state


class RankState:
    """This rank's part of a checkpoint. `optimizers` is a live view of the attached ones.

    A loaded state waits for the next training forward pass, so it wins whenever the framework loads its own.
    """

    def __init__(self, module: nn.Module, optimizers: Collection[Optimizer]) -> None:
        self._module = module
        self._optimizers = optimizers
        self._waiting: State = {}

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        names: dict[Tensor, str] = {p: plain_name(name) for name, p in self._module.named_parameters()}
        return [names.get(parameter, f"#{index}") for index, parameter in enumerate(parameters_of(optimizer))]

    def state_dict(self, scaler: GradScaler | None) -> State:
        optimizers = {
            str(index): {
                "signature": _signature(optimizer),
                "names": self._names_in(optimizer),
                "state": optimizer.state_dict()["state"],
            }
            for index, optimizer in enumerate(self._optimizers)
        }
        now = {"scaler": scaler.state_dict() if scaler else {}, "buffers": persistent_buffers(self._module)}
        return _copy(now | self._waiting | {"optimizers": optimizers | self._waiting.get("optimizers", {})})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = _copy(dict(state))
        for optimizer in self._optimizers:
            self.load_into(optimizer)

    def load_into(self, optimizer: Optimizer) -> None:
        """Give an optimizer its waiting state. Call it after it has loaded rank 0's, which the user may act on next."""
        key = str(list(self._optimizers).index(optimizer))
        waiting = self._waiting.get("optimizers", {})
        saved = waiting.pop(key, None)  # Out of the way, since loading calls this again.
        if saved:
            if saved["signature"] == _signature(optimizer):
                optimizer.load_state_dict(
                    optimizer.state_dict() | {"state": _sharded_as_now(saved["state"], optimizer)}
                )
            waiting[key] = saved

    @torch.no_grad()
    def apply(self, scaler: GradScaler | None) -> None:
        """Put the waiting state in place. An optimizer of another kind keeps what it has."""
        if not self._waiting:
            return
        scaler_state = self._waiting.pop("scaler", None)
        if scaler_state and scaler is not None:
            scaler.load_state_dict(scaler_state)
        buffers = self._waiting.pop("buffers", {})
        for name, buffer in persistent_buffers(self._module).items():
            if name in buffers and buffers[name].shape == local_data(buffer).shape:
                local_data(buffer).copy_(buffers[name])
        optimizers = self._waiting.get("optimizers", {})
        for index, optimizer in enumerate(self._optimizers):
            self.load_into(optimizer)
            optimizers.pop(str(index), None)
        if not optimizers:
            self._waiting = {}
