"""The one engine under every interface: the state for averaging named tensors over ranks, with error feedback."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.divided import DividedGroup, GatheredGroup, OwnedGroup
from gradcomp_lightning.engine.exchange import Exchange
from gradcomp_lightning.engine.group import CompressedGroup, Group, Scratch, TensorInfo, payload_bytes
from gradcomp_lightning.engine.plan import make_groups
from gradcomp_lightning.engine.stats import Meter
from gradcomp_lightning.engine.zero_rows import LiveRows
from gradcomp_lightning.ops.backend import uses_triton


class Snapshot(NamedTuple):
    """An engine's state on its device."""

    steps: Tensor
    tensors: dict[str, dict[str, Tensor]]
    """By tensor name, and then by kind."""


class Engine:
    """Holds the state of a fixed list of tensors. Each step is a `Transaction` on it.

    Args:
        infos: The tensors, in the order of the forward pass.
        config: Gives each tensor's method and error feedback.
        device: Where the tensors and the state live.
        exchange: How messages reach the other ranks. None: there are no others.
        scratch: A buffer to share with other engines on the same device.
        balance_rows: Whether codecs that select lift a tensor's small rows first.
        max_decay: The most of a residual that is carried over, unless the config sets that share.
    """

    def __init__(
        self,
        infos: Sequence[TensorInfo],
        config: CompressionConfig,
        device: torch.device,
        exchange: Exchange | None = None,
        *,
        scratch: Scratch | None = None,
        balance_rows: bool = False,
        max_decay: float = 1.0,
    ) -> None:
        self.infos = {info.name: info for info in infos}
        self.config = config
        self.device = device
        self.exchange = exchange or Exchange()
        self.scratch = scratch or Scratch(device)
        self.balance_rows = balance_rows
        self._max_decay = max_decay
        self._allocate()
        self.set_steps(0)
        if self.compressed and device.type == "cuda":
            uses_triton(device)  # Any warning or error about Triton comes now, not in a backward pass.

    def _allocate(self) -> None:
        """Sort the tensors into groups, each with new state."""
        device = self.device
        self.groups: list[Group] = make_groups(
            list(self.infos.values()), self.config, device, self.exchange, self._max_decay
        )
        self.group_of = {name: group for group in self.groups for name in group.names}
        self.compressed = [group for group in self.groups if isinstance(group, CompressedGroup)]
        self.compressed_names = [name for group in self.compressed for name in group.names]
        self.residuals = {name: view for group in self.compressed for name, view in group.residuals.items()}
        """Where a machine's ranks own pieces, it has only this rank's. See `own_rows` and `whole_residuals`."""
        self.owned = [group for group in self.compressed if isinstance(group, OwnedGroup)]
        self.divided = [group for group in self.compressed if isinstance(group, DividedGroup)]
        without_zero_level = [info for group in self.compressed if not group.codec.keeps_zeros for info in group.infos]
        self.live_rows = LiveRows({i.name: i.shape[0] for i in without_zero_level if len(i.shape) > 1}, device)
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        """Steps taken. It lives on the device, where one that overflows is left out without the host knowing."""
        self.hops = 0
        """The transfers that had to follow one another in the latest transaction. 0 before the first."""
        self.backup: Snapshot | None = None
        """The state from before the transaction that is under way, if that asked for one."""

    @property
    def meter(self) -> Meter:
        return self.exchange.meter

    @property
    def compressing(self) -> bool:
        """Whether the latest step was past the warm-up."""
        return self._past_warmup

    def own_rows(self, name: str, tensor: Tensor) -> Tensor:
        """The part of a tensor of `name`'s shape that its entry in `residuals` belongs to."""
        group = self.group_of[name]
        return group.own_rows(name, tensor) if isinstance(group, OwnedGroup) else tensor

    def whole_residuals(self) -> dict[str, Tensor]:
        """Each tensor's residual in the tensor's shape, to read. All ranks of a machine must call it."""
        return {name: residual for group in self.compressed for name, residual in group.whole_residuals().items()}

    def swap_residuals(self, flats: Mapping[CompressedGroup, Tensor]) -> None:
        """Keep these groups' residuals in other flat tensors, which may be on the host while no codec runs."""
        for group, flat in flats.items():
            group.set_residual(flat)
            self.residuals.update(group.residuals)

    def payload_bytes(self, name: str) -> float | None:
        """The size of a tensor's payload, or of a shard's share of it. None if that depends on the values."""
        group, info = self.group_of[name], self.infos[name]
        if group.method is None:
            return torch.Size(info.shape).numel() * info.dtype.itemsize
        if not isinstance(group, DividedGroup):
            return payload_bytes(group.method, info.shape)
        sizes = [payload_bytes(group.method, p.shape) for pieces in group.pieces for p in pieces if p.name == name]
        shards = group.machine.size if isinstance(group, GatheredGroup) else 1
        return None if None in sizes else sum(filter(None, sizes)) / shards

    def set_steps(self, steps: int) -> None:
        self.steps.fill_(steps)
        self._steps_at_most = steps
        self._past_warmup = False
        self.live_rows.watch_all()

    def count_step(self) -> None:
        """A transaction starts. The device's count is read only when the warm-up may have ended."""
        warmup = self.config.warmup_steps
        if not self._past_warmup and self._steps_at_most >= warmup:
            self._past_warmup = warmup == 0 or int(self.steps) >= warmup
        self._steps_at_most += 1

    def reset(self) -> None:
        """Start afresh, in the same memory."""
        for group in self.compressed:
            group.reset()
        self.live_rows.buffer.zero_()
        self.set_steps(0)

    def state(self, copy: bool = False) -> dict[str, dict[str, Tensor]]:
        """Views or copies of the state of each compressed tensor, by name and then by kind."""
        state = {name: kinds for group in self.compressed for name, kinds in group.state(copy).items()}
        for name, flags in self.live_rows.split(copy).items():
            state[name]["live_rows"] = flags
        return state

    def shared_state(self, owned: bool = False) -> list[Tensor]:
        """The part of the state that must be equal on all ranks, or if `owned` on those with our place in a machine."""
        groups = [group for group in self.compressed if group.codec_shapes and isinstance(group, OwnedGroup) == owned]
        return [group.method_state[kind] for group in groups for kind in group.codec.shared_state]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.steps.clone(), self.state(copy=True))

    def restore(self, snapshot: Snapshot) -> None:
        """Go on from `snapshot`, in new memory: a transfer that was given up may still write to the old."""
        self.scratch.release()
        self._allocate()
        self.set_steps(int(snapshot.steps))
        state = self.state()
        for name, kinds in snapshot.tensors.items():
            for kind, tensor in kinds.items():
                state[name][kind].copy_(tensor)

    def rebind(self, exchange: Exchange) -> None:
        """Between transactions: keep the state, and go on over another link, which may have other members.

        The tensors are grouped as a new engine on that link would group them, so a rank that has just come fits in.
        """
        state = self.state()
        if not (self.exchange.machine or exchange.machine):
            self.exchange = exchange
            self.restore(Snapshot(self.steps, state))
            return
        # The pieces have other owners now, so only the residuals' mean is kept.
        residuals = self.residuals | {
            name: group.as_whole(name, residual) for group in self.owned for name, residual in group.residuals.items()
        }
        self.exchange = exchange
        self.restore(Snapshot(self.steps, {}))
        for name, residual in residuals.items():
            if isinstance(group := self.group_of[name], OwnedGroup):
                group.load_whole(name, {"residual": residual})
            else:
                self.residuals[name].copy_(residual)
