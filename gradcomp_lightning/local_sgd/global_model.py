"""The global weights, and what becomes of them when the user writes to the local ones.

A write replaces the global weights at once, on the rank that made it. The next sync tells the others, and if the ranks
then hold different values they average them exactly. A write that recurs and is small, such as a clamp after each step,
is a constraint. It travels as part of the pseudo-gradient, which is then not lengthened, and only the last average is
exact.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.common import announce
from gradcomp_lightning.engine.fingerprints import checksums
from gradcomp_lightning.engine.zero_rows import pack_flags, unpack_flags
from gradcomp_lightning.local_sgd.inner import Copies
from gradcomp_lightning.local_sgd.offload import Store
from gradcomp_lightning.local_sgd.writes import Change, Fingerprint, Write, WriteDetector
from gradcomp_lightning.ops.whitening import is_matrix
from gradcomp_lightning.torch_compat import is_norm_layer, local_data, version_of

# A constraint that has changed nothing for this many rounds is taken to have ended.
_CONSTRAINT_ROUNDS = 4
SavedWeights = Mapping[str, Mapping[str, Tensor]]


@dataclass
class History:
    """What has happened to one parameter on this rank. Checkpoints hold the fields in this order."""

    decay: float = 1.0
    """What weight decay has multiplied it by since its last sync started."""
    sent_decay: float = 1.0
    """The same for the pseudo-gradient in flight."""
    rates: float = 0.0
    """The sum of its learning rates since its last sync started. Steps under a constraint count for nothing, so that
    the outer step does not trust them, and apply the constraint several times over."""
    recent_for: int = 0
    """For how many more steps another write would count as a constraint."""
    constrained: bool = False
    replaced: bool = False
    """Whether its global weights were replaced here, and not yet compared with the other ranks'."""
    cancelled: bool = False
    """Whether that happened after its sync had started, whose result is then dropped."""
    write: int = 0
    """The size of a write that no step has dealt with yet, or 0."""

    def to_tensor(self) -> Tensor:
        return torch.tensor(dataclasses.astuple(self), dtype=torch.float64, device="cpu")

    def load(self, tensor: Tensor) -> None:
        for field, value in zip(dataclasses.fields(self), tensor.tolist(), strict=True):
            setattr(self, field.name, type(getattr(History, field.name))(value))


def as_rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Global weights as a half-precision parameter holds them. The rounding is no change that a rank made."""
    return weight.to(dtype).to(weight.dtype)


class GlobalModel:
    """The weights that all ranks share, in at least fp32.

    Of a sharded parameter it has only this rank's shard, which it treats as a tensor of its own.

    Args:
        module: The model.
        parameters: Its local weights, by name.
        link: To the other replicas.
        period: The steps of a round.
        store: Holds the global weights, and all else that is as large.
        counts_decay: Whether weight decay travels apart from the pseudo-gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Mapping[str, Tensor],
        link: Link,
        period: int,
        store: Store,
        counts_decay: bool,
    ) -> None:
        self.link = link
        self.store = store
        self.parameters = parameters
        self.names = {parameter: name for name, parameter in parameters.items()}
        self._weights = {
            name: store.copy_of(local_data(p), torch.promote_types(p.dtype, torch.float32))
            for name, p in parameters.items()
        }
        self.output_layer = next((name for name in reversed(self._weights) if is_matrix(parameters[name])), "")
        """The name of the last matrix."""
        self.histories = {name: History() for name in parameters}
        self.detector = WriteDetector(parameters, link.device)
        self.corrections: dict[str, Tensor] = {}
        """What outer steps have yet to add to the local weights."""
        self.replicas_diverged = False
        """Whether the local weights may differ from the global ones."""
        self._period = period
        self._counts_decay = counts_decay
        self._norm_layers = list(filter(is_norm_layer, module.modules()))
        self.has_statistics = any(layer.track_running_stats for layer in self._norm_layers)
        self._statistics: dict[Tensor, Tensor] = {}
        """The normalization layers' buffers, with the latest values that all ranks have."""
        self._trained_statistics: dict[Tensor, int] = {}
        self._latest: dict[Tensor, tuple[Tensor, int]] = {}
        """Values that hold all training so far, each with the checksum that its local tensor had then."""
        self._exact_averages = 0

    @property
    def weights(self) -> dict[str, Tensor]:
        """The global weights. With offload, the large ones are on the host, which waits here for their copies."""
        self.store.wait()
        return self._weights

    def copy_local_to_global(self, names: Iterable[str]) -> None:
        for name in names:
            self.store.copy(self._weights[name], local_data(self.parameters[name]))

    def correct(self, name: str, correction: Tensor) -> None:
        """Have `correction`, which we may then change, added to the local weights at their next update."""
        if name in self.corrections:
            for earlier, total in self.store.tiles([self.corrections[name]], [correction]):
                total.add_(earlier)
        self.corrections[name] = self.store.keep(correction)

    def apply_corrections(self, names: Iterable[str], copies: Callable[[], Copies]) -> None:
        """Move these local weights, and the optimizers' `copies` of them."""
        due = {name: self.corrections.pop(name) for name in list(names) if name in self.corrections}
        if not due:
            return
        found, offloaded = copies(), [name for name in due if self.store.is_offloaded(due[name])]
        for name, correction in due.items():
            for copy in found.get(name, ()):
                copy.add_(self.store.fetch(correction).to(copy.device))
        for name in offloaded:
            for correction, local in self.store.tiles([due.pop(name)], [local_data(self.parameters[name])]):
                local.add_(correction.to(local.device))
        if due:
            torch._foreach_add_([local_data(self.parameters[name]) for name in due], list(due.values()))

    def set_local(self, name: str, value: Tensor, copies: Copies) -> None:
        local = local_data(self.parameters[name])
        for copy in copies.get(name, ()):
            copy.add_(value.to(local).to(copy) - local.to(copy))
        local.copy_(value)

    def note(self, writes: Mapping[str, Change]) -> None:
        """Keep writes for the next step to deal with. One that recurs and only shrinks a tensor is weight decay."""
        for name, change in writes.items():
            history = self.histories[name]
            if change.decay < 1 and history.recent_for and self._counts_decay:
                history.recent_for = max(history.recent_for, self._period)
                self.note_decay(name, change.decay)
            else:
                history.write = max(history.write, change.size)

    def note_decay(self, name: str, factor: float) -> None:
        """An outer step must not lengthen it, whether the optimizer applies it or the loop."""
        if self._counts_decay:
            self.histories[name].decay *= factor

    def take_in(self, writes: Mapping[str, Change]) -> list[str]:
        """Act on writes, also on those that wait in the histories. Return the parameters that they have replaced."""
        self.note(writes)
        replaced = []
        for name, history in self.histories.items():
            size, history.write = history.write, 0
            if size <= Write.ROUNDING:
                continue
            if size == Write.SMALL and history.recent_for:
                history.constrained = True
            else:
                replaced.append(name)
            history.recent_for = self._period * (_CONSTRAINT_ROUNDS if history.constrained else 1)
        self.detector.accept(writes)
        return replaced

    def replace(self, names: Collection[str]) -> None:
        """The local weights become the global ones."""
        self.copy_local_to_global(names)
        for name in names:
            history = self.histories[name]
            history.replaced = history.cancelled = True
            history.decay, history.rates = 1.0, 0.0
            self.corrections.pop(name, None)

    def count_step(self) -> None:
        self._latest = {}
        self._trained_statistics = {buffer: version_of(buffer) for buffer in self._statistics}
        for history in self.histories.values():
            history.recent_for = max(history.recent_for - 1, 0)
            history.constrained &= history.recent_for > 0

    def agree_on(self, names: Collection[str], copies: Copies) -> None:
        """Make these global weights the same on all ranks. Each keeps what it has learnt since it replaced them."""
        names = list(names)
        constrained = [self.histories[name].constrained for name in names]
        constrained = self.link.all_reduce(torch.tensor(constrained, device=self.link.device).byte(), "MAX").tolist()
        differing = self.differing([self.weights[name] for name in names])
        for name, is_constrained, differs in zip(names, constrained, differing, strict=True):
            if not differs:
                continue
            weight = self.weights[name]
            dtype = self.parameters[name].dtype
            pseudo_grad = as_rounded(weight, dtype) - local_data(self.parameters[name]).to(weight.device)
            # Ranks that prune by their local weights choose other entries. A mean would be less sparse than any.
            zeros = pack_flags((weight == 0).flatten())
            self.link.mean_all([weight])
            if not is_constrained:
                self.link.broadcast_all([zeros])
                weight.masked_fill_(unpack_flags(zeros, weight.numel()).view(weight.shape), 0)
            self.set_local(name, as_rounded(weight, dtype) - pseudo_grad, copies)
            self.detector.accept([name])
        for name in names:
            self.histories[name].replaced = False
        self._announce({name: self.weights[name] for name, differs in zip(names, differing, strict=True) if differs})

    def average_exactly(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace those that differ between the ranks with their means."""
        flags = self.differing(list(tensors.values()))
        differing = {name: tensor for (name, tensor), differs in zip(tensors.items(), flags, strict=True) if differs}
        self.link.mean_all(differing.values())
        self._announce(differing)

    def checksum_of(self, tensor: Tensor) -> int:
        """The same whatever the memory format."""
        return int(checksums([tensor.contiguous()], self.link.device))

    def differing(self, tensors: list[Tensor]) -> list[bool]:
        if not tensors:
            return []
        sums = self.link.all_gather(checksums(tensors, self.link.device))
        return (sums != sums[0]).any(0).tolist()

    def _announce(self, averaged: Mapping[str, Tensor]) -> None:
        self._exact_averages += bool(averaged)
        if averaged and self._exact_averages.bit_count() == 1:
            megabytes = self.link.all_reduce_bytes(sum(4 * tensor.numel() for tensor in averaged.values())) / 1e6
            announce(
                f"{next(iter(averaged))!r} and {len(averaged) - 1} more tensors held values that differ by rank and "
                f"that compression must not change, so they were averaged exactly, for {megabytes:,.3g} MB per rank "
                f"(exact average {self._exact_averages}).",
                self.link.rank,
            )

    def statistics(self) -> list[Tensor]:
        """The normalization layers' buffers."""
        return [buffer for layer in self._norm_layers for buffer in layer.buffers(recurse=False)]

    def keep_statistics(self, shared: Mapping[Tensor, Tensor] = {}) -> None:
        """Call it with values of the running statistics that all ranks have, unless they hold the same themselves."""
        self._statistics = {buffer: shared.get(buffer, buffer).clone() for buffer in self.statistics()}
        self._trained_statistics = {buffer: version_of(buffer) for buffer in self._statistics}

    def show_latest(self, values: Mapping[Tensor, Tensor]) -> None:
        """Until the next step or write, evaluation and `state_dict()` see these values."""
        sums = checksums(map(local_data, values), self.link.device).tolist()
        self._latest.update(zip(values, zip(values.values(), sums, strict=True), strict=True))

    def forget_latest(self, tensors: Iterable[Tensor] | None = None) -> None:
        for tensor in list(self._latest) if tensors is None else tensors:
            self._latest.pop(tensor, None)

    def shared_values(self, tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
        """What the user should see in place of these parameters and buffers. One that they wrote stays as it is."""
        if not self.replicas_diverged:
            return {}
        self.store.wait()
        latest = [tensor for tensor in tensors if tensor in self._latest]
        sums = checksums(map(local_data, latest), self.link.device).tolist()
        values = {t: self._latest[t][0] for t, now in zip(latest, sums, strict=True) if now == self._latest[t][1]}
        others = [tensor for tensor in tensors if tensor not in self._latest]
        names = list(dict.fromkeys(self.names[tensor] for tensor in others if tensor in self.names))
        writes = self.detector.scan(names)
        for name in names:
            history = self.histories[name]
            size = max(writes[name].size if name in writes else 0, history.write)
            if size <= Write.ROUNDING and not history.constrained:
                values[self.parameters[name]] = self.weights[name]
        for buffer in filter(self._statistics.__contains__, others):
            if self._trained_statistics[buffer] == version_of(buffer):
                values[buffer] = self._statistics[buffer]
        return values

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Views of each parameter's state.

        "own" is the local weights. "agreed" is the global ones, if the model's own state lacks them. "exported" is the
        checksum of what that state holds, if it is the same on all ranks.
        """
        shared, writes = self.shared_values(self.names), self.detector.scan(self.parameters)
        state = {}
        for name, parameter in self.parameters.items():
            history, weight = self.histories[name], self.weights[name]
            state[name] = kinds = {"history": history.to_tensor()}
            if not self.replicas_diverged:
                continue
            kinds["own"] = local = local_data(parameter)
            if name in writes:  # The user may still undo it.
                kinds["checksum"], kinds["sample"] = self.detector.fingerprints[name]
            if name in self.corrections:
                kinds["correction"] = self.corrections[name]
            if shared.get(parameter) is not weight or parameter.dtype != weight.dtype or history.replaced:
                kinds["agreed"] = weight
            if parameter in shared and (parameter in self._latest or not history.replaced):
                kinds["exported"] = torch.tensor([self.checksum_of(shared[parameter].to(local))], device="cpu")
        return state

    def resume(self, saved: SavedWeights, names: Collection[str]) -> None:
        """The parameters hold what the model has loaded. If that was saved with `saved`, go on from that state."""
        latest, fingerprints = {}, {}
        for name in names:
            kinds, parameter, history = saved.get(name, {}), self.parameters[name], self.histories[name]
            history.load(kinds.get("history", History().to_tensor()))
            self.copy_local_to_global([name])
            self.corrections.pop(name, None)
            if "own" not in kinds:
                continue
            self.replicas_diverged, local = True, local_data(parameter)
            is_other = "exported" in kinds and int(kinds["exported"]) != self.checksum_of(local)
            if is_other or kinds["own"].shape != local.shape:
                history.write = Write.LARGE
                continue
            if "agreed" in kinds:
                latest[parameter] = self.store.copy_of(local)
                self.weights[name].copy_(kinds["agreed"])
            local.copy_(kinds["own"])
            if "correction" in kinds:
                self.corrections[name] = self.store.copy_of(kinds["correction"])
            if "checksum" in kinds:
                fingerprints[name] = Fingerprint(*(kinds[kind].to(self.link.device) for kind in ("checksum", "sample")))
        self.show_latest(latest)
        self.detector.accept(names)
        self.detector.fingerprints.update(fingerprints)
