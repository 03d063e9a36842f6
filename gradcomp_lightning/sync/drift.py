"""Finds replicas that have drifted apart, and brings them together again.

Each rank decodes the same payloads for itself, and unlike GPUs round a matrix product differently.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.engine.device import Later
from gradcomp_lightning.log import announce
from gradcomp_lightning.sync.collectives import gather_equal
from gradcomp_lightning.sync.local_steps import LocalSteps
from gradcomp_lightning.sync.mode import Averager, Holding, broadcast

# In backward passes. The early check catches a resume that left the ranks unequal.
FIRST_CHECK, CHECK_PERIOD = 10, 1000
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensors: Iterable[Tensor]) -> Tensor:
    """A wrapping sum of the tensors' bits. It is the same in any order of addition, and copies nothing."""
    sums = []
    for tensor in tensors:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        words = real.view(_WORDS[real.element_size()])
        sums.append(words.sum(dtype=words.dtype).long())
    stacked = torch.stack(sums)
    return (stacked * (2 * torch.arange(len(sums), device=stacked.device) + 1) ** 2).sum()


class DriftCheck:
    """Compares checksums in one backward pass, and repairs in the next, so that the host never waits for a GPU."""

    def __init__(self, replica: Holding, parameters: Mapping[str, Tensor]) -> None:
        self._replica, self._parameters = replica, parameters
        self._drifted: Later | None = None
        self.repairs = 0

    @torch.no_grad()
    def before_pass(self, mode: Averager, optimizers: list[Optimizer], joined: bool = False) -> None:
        """`joined`: this rank has run out of inputs under `join()`, so its weights are out of date."""
        if isinstance(mode, LocalSteps) and mode.about_to_part and mode.replica.ddp._join_config.enable:
            # The weights are about to become the agreed ones, on the ranks that have joined too.
            absent = gather_equal(torch.tensor([int(joined)], device=self._replica.device), self._replica.group)
            if absent.any():
                self._broadcast((parameter.data for parameter in self._parameters.values()), int(absent.argmin()))
        drifted, self._drifted = self._drifted, None
        if drifted is not None and drifted.get():
            self._repair(mode, optimizers)

    @torch.no_grad()
    def after_pass(self, mode: Averager, joined: bool) -> None:
        group, meter = self._replica.group, self._replica.meter
        if group.size() > 1 and (meter.steps == FIRST_CHECK or meter.steps % CHECK_PERIOD == 0):
            weights = _agreed(mode) or {name: parameter.data for name, parameter in self._parameters.items()}
            own = checksum([*weights.values(), *_shared_state(mode)])
            sums, absent = gather_equal(torch.stack([own, torch.full_like(own, joined)]), group).T
            meter.count(0, 0, 16 * (group.size() - 1))
            self._drifted = Later((sums != sums[0]).any() & ~absent.any())

    def _repair(self, mode: Averager, optimizers: list[Optimizer]) -> None:
        if agreed := _agreed(mode):
            for name, weight in agreed.items():
                before = weight.clone()
                self._broadcast([weight])
                mode.replica.parameters[name].data.sub_(before.sub_(weight))  # The rank keeps its own change.
        else:
            self._broadcast(parameter.data for parameter in self._parameters.values())
            self._broadcast(self._optimizer_state(optimizers))
        self._broadcast(_shared_state(mode))
        self.repairs += 1
        if self.repairs.bit_count() == 1:
            announce(
                f"The replicas had drifted apart, and now all continue from rank 0's (repair {self.repairs}). Unlike "
                "GPUs cause this harmlessly. Otherwise, look for a learning rate or an update that differs by rank.",
                self._replica.group.rank(),
            )

    def _optimizer_state(self, optimizers: list[Optimizer]) -> list[Tensor]:
        """Empty unless all ranks have the same tensors. A sharded optimizer shows none."""
        states = [optimizer.state.get(p, {}) for optimizer in optimizers for p in self._parameters.values()]
        values = [state[key] for state in states for key in sorted(state, key=str)]
        tensors = [value for value in values if type(value) is Tensor and not value.is_sparse]
        outline = torch.tensor([hash(tuple(tensor.nbytes for tensor in tensors))], device=self._replica.device)
        return tensors if (gather_equal(outline, self._replica.group) == outline).all() else []

    def _broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        broadcast(tensors, self._replica, source)


def _agreed(mode: Averager) -> Mapping[str, Tensor]:
    """The agreed weights, if the parameters themselves are meant to differ."""
    return mode.agreed.weights if isinstance(mode, LocalSteps) and mode.agreed.apart else {}


def _shared_state(mode: Averager) -> list[Tensor]:
    groups = [group for engine in mode.engines for group in engine.compressed]
    velocities = [v for fragment in mode.fragments for v in fragment.velocity] if isinstance(mode, LocalSteps) else []
    return [*(group.method_state[kind] for group in groups for kind in group.codec.shared_state), *velocities]
