"""Giving the model to machines that join, while the others keep training.

The first machine sends a piece with each tick: first a snapshot of its optimizers and buffers, and then the global
weights as they are at that tick. A joiner takes part in the rounds meanwhile, with a share of zero. So every piece that
it has received stays up to date, and after the last one it holds the same weights as the others, bit for bit.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.comm.elastic.link import ElasticLink, Transfer
from gradcomp_lightning.engine.fingerprints import words
from gradcomp_lightning.optimizer_hooks import parameters_of
from gradcomp_lightning.torch_compat import local_data, sharded_like

# More pieces would keep a joiner waiting longer, and fewer would make the others' rounds longer.
_PIECES, _SMALLEST_PIECE = 48, 2**18


def _to_bytes(state: Any) -> bytes:
    """Plain data and tensors as safetensors. The structure is JSON, in one more tensor."""
    tensors: dict[str, Tensor] = {}

    def store(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return {"unsent": True}
        tensors[str(len(tensors))] = local_data(value).to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"tensor": str(len(tensors) - 1)}

    structure = json.dumps(state, default=store, skipkeys=True).encode()
    return safetensors.torch.save(tensors | {"structure": torch.frombuffer(bytearray(structure), dtype=torch.uint8)})


def _from_bytes(data: bytes) -> Any:
    """What was neither plain data nor a tensor is left out of its mapping."""
    tensors, unsent = safetensors.torch.load(data), object()

    def restore(entry: dict[str, Any]) -> Any:
        if entry.keys() == {"tensor"}:
            return tensors[entry["tensor"]]
        return unsent if entry.keys() == {"unsent"} else {k: v for k, v in entry.items() if v is not unsent}

    return json.loads(tensors["structure"].numpy().tobytes(), object_hook=restore)


def _shortened(value: Any, parameter: Tensor) -> Any:
    """A moment of the gradient is some steps old on arrival, so half of its bits are enough."""
    is_moment = isinstance(value, Tensor) and value.dtype == torch.float32 and value.shape == parameter.shape != ()
    return value.bfloat16() if is_moment else value


def take_snapshot(optimizers: Collection[Optimizer], skipped: Collection[str], tensors: Mapping[str, Tensor]) -> Tensor:
    """The bytes of the optimizers without the `skipped` kinds of state, and of other `tensors`."""
    states = [
        {
            "groups": [
                {k: v for k, v in group.items() if k not in ("params", "lr")} for group in optimizer.param_groups
            ],
            "state": [
                {
                    kind: _shortened(value, p)
                    for kind, value in optimizer.state.get(p, {}).items()
                    if kind not in skipped
                }
                for p in parameters_of(optimizer)
            ],
        }
        for optimizer in optimizers
    ]
    data = _to_bytes({"optimizers": states, "tensors": dict(tensors)})
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _take_over(ours: dict[str, Any], theirs: Mapping[str, Any]) -> None:
    """Numbers and tensors. Flags such as `fused` stay this machine's own."""
    for key, value in theirs.items():
        if isinstance(value, Tensor) and isinstance(old := ours.get(key), Tensor) and old.shape == value.shape:
            old.copy_(value)
        elif isinstance(value, Tensor) or type(value) in (int, float):
            ours[key] = value


def _placed(value: Any, parameter: Tensor, group: Mapping[str, Any]) -> Any:
    """A value of an optimizer's state where torch would keep it."""
    if not isinstance(value, Tensor) or not (value.ndim or group.get("fused") or group.get("capturable")):
        return value
    local = local_data(parameter)
    value = value.to(local if value.dtype == torch.bfloat16 else local.device)
    return sharded_like(value, parameter) if value.shape == local.shape else value


@torch.no_grad()
def load_snapshot(snapshot: Tensor, optimizers: Collection[Optimizer], tensors: Mapping[str, Tensor]) -> None:
    """The learning rates are left to the schedulers."""
    content = _from_bytes(snapshot.numpy().tobytes())
    for optimizer, saved in zip(optimizers, content["optimizers"], strict=False):
        if len(saved["state"]) != len(parameters_of(optimizer)):
            continue
        states = iter(saved["state"])
        for group, settings in zip(optimizer.param_groups, saved["groups"], strict=False):
            _take_over(group, settings)
            for parameter, state in zip(group["params"], states, strict=False):
                if placed := {kind: _placed(value, parameter, group) for kind, value in state.items()}:
                    optimizer.state[parameter] = placed | optimizer.state.get(parameter, {})
                    _take_over(optimizer.state[parameter], placed)
    for name, value in content["tensors"].items():
        if name in tensors and local_data(tensors[name]).shape == value.shape:
            local_data(tensors[name]).copy_(value)


class Handover:
    """The pieces on their way. In each tick every machine calls `receive` before the outer steps, and then `send`.

    Args:
        link: Its machines from `link.holders` on are the joiners.
        snapshot: The first machine's, or on the others as many bytes to overwrite.
        shared: The tensors that the rounds keep equal on all machines.
    """

    def __init__(self, link: ElasticLink, snapshot: Tensor, shared: list[Tensor]) -> None:
        self.snapshot = snapshot
        self._link = link
        self._receives = link.rank >= link.holders
        tensors = [snapshot, *(words(tensor).view(torch.uint8) for tensor in shared if tensor.numel())]
        size = max(sum(map(len, tensors)) // _PIECES // 8 * 8, _SMALLEST_PIECE)
        self._pieces: list[list[Tensor]] = [[]]
        for part in (part for tensor in tensors for part in tensor.split(size)):
            if sum(map(len, self._pieces[-1])) >= size:
                self._pieces.append([])
            self._pieces[-1].append(part)
        self._transfer: Transfer | None = None

    @property
    def done(self) -> bool:
        return not self._pieces

    def send(self) -> None:
        if self.done:  # The machine's other shards have more pieces.
            return
        link, parts = self._link, self._pieces[0]
        size, joiners = sum(map(len, parts)), link.size - link.holders
        received = torch.empty(size * self._receives, dtype=torch.uint8, device="cpu")
        receiving = [len(received)] + [0] * (link.size - 1)
        sending = [0] * link.holders + [size * (link.rank == 0)] * joiners
        link.meter.add(sent_bytes=sum(sending))

        def piece() -> Tensor:
            return torch.cat([part.cpu() for part in parts] * joiners) if link.rank == 0 else received.new_empty(0)

        self._transfer = link.all_to_all(received, piece, (receiving, sending))

    def receive(self) -> None:
        if self._transfer is not None:
            parts, received = self._pieces.pop(0), self._transfer.wait()
            self._transfer = None
            if self._receives:
                for part, values in zip(parts, received.split(list(map(len, parts))), strict=True):
                    part.copy_(values)
