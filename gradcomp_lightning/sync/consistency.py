"""Checks that the ranks are consistent: in their settings at the start, and in their weights from time to time.

Weights can drift apart because each rank decodes the same payloads for itself, and unlike GPUs round differently.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.fingerprints import checksum
from gradcomp_lightning.torch_compat import local_shard

# In backward passes. The early check catches a resume that left the ranks unequal.
FIRST_CHECK, CHECK_PERIOD = 10, 1000
# The weights are summed at the first update within this many passes before a check.
_LEAD = 8


class DriftCheck:
    """Compares checksums in one backward pass and reads the result in the next, so the host never waits for a GPU.

    Only a backward pass is sure to run on every rank, so the collectives are made there. But a user may perturb each
    rank's weights for the length of a pass, so the weights are read and written only around an optimizer's update.
    """

    def __init__(self, parameters: Mapping[str, Tensor], link: Link) -> None:
        self._parameters = parameters
        self._link = link
        self._checksum: Tensor | None = None
        self._verdict: HostCopy | None = None
        self._drifted = False
        self._updated: list[Tensor] = []
        """If a pass cannot be trusted to see them: CPU copies of the weights as the latest update left them."""
        self._in_pass: Tensor | None = None
        self._perturbed: bool | None = None
        """After a drift was found: whether the weights of a backward pass were others than those of its update."""
        self._corrections: list[tuple[Tensor, Tensor]] = []
        """Those copies, each with rank 0's. The next update starts by applying them."""
        self.repairs = 0

    def _weights(self) -> list[Tensor]:
        return [local_shard(parameter).data for parameter in self._parameters.values()]

    def _passes_to_check(self) -> int:
        passes = self._link.meter.steps
        return FIRST_CHECK - passes if passes <= FIRST_CHECK else -passes % CHECK_PERIOD

    @torch.no_grad()
    def before_update(self) -> None:
        if self._corrections:
            self._apply_corrections()
        if self._in_pass is not None:
            self._perturbed, self._in_pass = bool(checksum(self._weights(), self._link.device) != self._in_pass), None
        if self._checksum is None and 0 < self._passes_to_check() <= _LEAD and not self._drifted:
            self._checksum = checksum(self._weights(), self._link.device)

    def _apply_corrections(self) -> None:
        for weight, pair in zip(self._weights(), self._corrections, strict=True):
            ours, first = (copy.to(weight.device) for copy in pair)
            # What the user has written since stays, unless it is a smaller change than the drift, such as rounding.
            written = (weight != ours) & (((weight - ours).abs() > (first - ours).abs()) | (weight == 0))
            torch.where(written, weight, first + (weight - ours), out=weight)
        self._corrections = []

    def after_update(self) -> None:
        if self._perturbed:
            self._updated = self._copies()

    def _copies(self) -> list[Tensor]:
        return [weight.to("cpu", copy=True) for weight in self._weights()]

    @torch.no_grad()
    def before_pass(self, averager: Averager, optimizers: Collection[Optimizer], joined: bool) -> None:
        """`joined`: this rank has run out of inputs under `join()`, so its weights are out of date."""
        if self._verdict is not None:
            self._drifted, self._verdict = self._verdict.get(), None
        if not self._drifted:
            return
        if averager.shared_weights() or all(self._link.all_gather_flag(self._perturbed is not None and not joined)):
            self.repair(averager, optimizers)
        else:
            self._in_pass = checksum(self._weights(), self._link.device)

    @torch.no_grad()
    def after_pass(self, averager: Averager, joined: bool) -> None:
        if self._passes_to_check():
            return
        global_weights = averager.shared_weights()
        of_weights = checksum(global_weights.values(), self._link.device) if global_weights else self._checksum
        self._checksum = None
        if self._link.size == 1:
            return
        missing = joined or of_weights is None or averager.may_disagree
        if of_weights is None:
            of_weights = torch.zeros((), dtype=torch.int64, device=self._link.device)
        total = checksum([of_weights, *averager.shared_state()], self._link.device)
        if self._link.inside:  # The ranks of a machine each own a part of this state, and machines must agree on it.
            total += self._link.inside.all_reduce(checksum(_owned_state(averager), self._link.device))
        sums, absent = self._link.all_gather(torch.stack([total, torch.full_like(total, missing)])).T
        self._verdict = HostCopy((sums != sums[0]).any() & ~absent.any())

    def repair(self, averager: Averager, optimizers: Collection[Optimizer]) -> None:
        """Have all ranks go on from rank 0's weights and state."""
        updated, self._updated = self._updated, []
        self._drifted, self._perturbed, self._in_pass = False, None, None
        if global_weights := averager.shared_weights():
            for name, weight in global_weights.items():
                before = weight.clone()
                self._link.broadcast_all([weight])
                averager.move_local(name, weight - before)  # The rank keeps its pseudo-gradient.
        else:
            self._corrections = [(weight, weight.clone()) for weight in updated or self._copies()]
            self._link.broadcast_all(first for _, first in self._corrections)
            self._link.broadcast_all(self._optimizer_state(optimizers))
        self._link.broadcast_all(averager.shared_state())
        self._link.slow_part.broadcast_all(_owned_state(averager))
        self.repairs += 1
        if self.repairs.bit_count() == 1:
            announce(
                f"The replicas had drifted apart, and now all continue from rank 0's (repair {self.repairs}). Unlike "
                "GPUs cause this harmlessly. Otherwise, look for a learning rate or an update that differs by rank.",
                self._link.rank,
            )

    def _optimizer_state(self, optimizers: Collection[Optimizer]) -> list[Tensor]:
        """Empty unless all ranks have the same tensors. An optimizer that shards its own state shows none."""
        states = [optimizer.state.get(p, {}) for optimizer in optimizers for p in self._parameters.values()]
        values = [state[key] for state in states for key in sorted(state, key=str)]
        shards = [local_shard(value) for value in values if isinstance(value, Tensor)]
        tensors = [shard for shard in shards if type(shard) is Tensor and not shard.is_sparse]
        outline = torch.tensor([hash(tuple(tensor.nbytes for tensor in tensors))], device=self._link.device)
        return tensors if (self._link.all_gather(outline) == outline).all() else []


def _owned_state(averager: Averager) -> list[Tensor]:
    return [tensor for engine in averager.engines for tensor in engine.shared_state(owned=True)]


def check_agreement(
    config: CompressionConfig, scaler: GradScaler | None, group: dist.ProcessGroup, device: torch.device
) -> None:
    """Raise on every rank unless all have the same config, and all or none scale the loss."""
    if group.size() == 1:
        return
    settings: dict[str, Any] = config.to_dict() | {"loss scaling": bool(scaler and scaler.is_enabled())}
    settings["overrides"] = list(settings["overrides"].items())  # Their order matters.
    # Not `all_gather_object`, which picks a GPU of its own.
    text = json.dumps(settings, default=lambda value: type(value).__name__).encode()
    link = Link(group, device)
    longest = int(link.all_reduce(torch.tensor([len(text)], device=device), "MAX"))
    rows = link.all_gather(torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device))
    first, *others = (json.loads(bytes(row)) for row in rows.tolist())
    for rank, other in enumerate(others, 1):
        if other != first:
            keys = [key for key in first if key in other and first[key] != other[key]] or first.keys() ^ other.keys()
            differences = (
                f"{key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on rank {rank}" for key in keys
            )
            raise ValueError(
                f"The ranks have different compression settings: {'; '.join(differences)}. Give all the same config, "
                "and check GRADCOMP_CONFIG and the installed release on each machine."
            )
