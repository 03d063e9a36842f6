"""One step of the engine: error feedback around each group's codec, the transfers, and commit or abort."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.engine.device import may_be_set
from gradcomp_lightning.engine.divided import OwnedGroup
from gradcomp_lightning.engine.engine import Engine, Snapshot
from gradcomp_lightning.engine.exchange import ANY_RANK, Task, Work
from gradcomp_lightning.engine.group import CompressedGroup, Group, copy_by_dtype
from gradcomp_lightning.engine.zero_rows import pack_flags, unpack_flags
from gradcomp_lightning.methods.codec import CodecStep, Summed
from gradcomp_lightning.ops import Payload, Source, primitives
from gradcomp_lightning.ops.wire import ERROR, INPUT

# The compressed groups in flight may have a quarter of an engine's fp32 bytes, or this many if that is more.
_COMPRESSED_BYTES = 2**29
# A dense group in flight holds a whole copy.
_DENSE_BYTES = 2**28


class _Pending(NamedTuple):
    """A task that waits for a transfer."""

    task: Task[None]
    work: Work
    hops: int
    """The transfers that it has queued so far."""


def fewest_stages(fp32_bytes: int, hops: int) -> int:
    """The stages of a backward pass that keep the memory of the groups in flight within bounds."""
    return math.ceil(fp32_bytes * max(hops, 1) / max(fp32_bytes / 4, _COMPRESSED_BYTES)) or 1


class Transaction:
    """One step: `submit` every tensor once, then `finish`, or `abort` if a transfer has failed.

    Transfers start and are waited for only inside these calls, in an order that depends on nothing but the order of
    submission. So all ranks pair the same collectives, however their timing differs.

    Args:
        engine: Its state is changed in place.
        scale: The loss scale that the tensors carry.
        wants_means: Whether the means replace the tensors. If not, only the payloads are of interest.
        in_place: If not, the means are new tensors in `means`, and no compressed group is held dense during a transfer.
        backup: Whether to copy the state first, for `abort` and for checkpoints until this step ends. Or that copy.
        stages: The tensors come in a backward pass, which is cut into at most so many stages of equal bytes. Each
            stage ends by waiting for the transfers of the one before, and sending their next rounds with its own first.
            There are more stages if the groups in flight would be too large. None: `submit` sends nothing and never
            waits, and the caller flushes the exchange.
    """

    def __init__(
        self,
        engine: Engine,
        scale: Tensor | None = None,
        *,
        wants_means: bool = True,
        in_place: bool = True,
        backup: bool | Snapshot = False,
        stages: int | None = None,
    ) -> None:
        for group in engine.owned:
            group.merge_loaded()
        engine.backup = engine.snapshot() if backup is True else backup or None
        engine.count_step()
        engine.live_rows.begin_step()
        engine.exchange.begin_step()
        self.engine = engine
        self.scale = scale
        self.compressed = engine.compressed if engine.compressing else []
        """The groups that this step compresses: none during the warm-up."""
        self.gathers_status = bool(engine.compressed)
        """Whether the ranks tell each other of overflows and unused tensors, even with no `extras`."""
        self.overflow: Tensor | None = None
        """After `finish`: whether any rank had a non-finite value. None if no status was gathered."""
        self.unused_everywhere: dict[str, Tensor] = {}
        """After `finish`: for each tensor that this rank did not use, whether no rank did."""
        self.extras: Payload = {}
        """After `finish`: the ranks' `extras`, with a row for each rank."""
        self.means: dict[str, Tensor] = {}
        """After `finish`: the means. With `in_place`, they are the tensors that were submitted."""

        self._wants_means, self._in_place = wants_means, in_place
        self._number = engine.steps - engine.config.warmup_steps
        self._unused: dict[str, bool] = {}
        self._missing = {group: len(group.names) for group in engine.groups}
        self._queued: list[_Pending] = []
        self._in_flight: list[_Pending] = []
        """Those that an earlier stage has sent."""
        self._dense: deque[tuple[_Pending, int]] = deque()
        """With `stages`: the dense groups and their bytes. As under plain DDP, no stage waits for them."""
        self._hops = 0
        self._entries = sum(group.entries for group in engine.groups)
        # Shards may differ in their other hops, and those that divide groups must have the same stages.
        hops = max(group.hops or 0 for group in engine.divided) if engine.divided else engine.hops
        self._stages = stages and max(stages, fewest_stages(4 * self._entries, hops))
        self._stage = self._submitted = 0
        self._overflow_probes: list[Tensor] = []
        self._status_started = False
        self._undo: dict[str, list[tuple[Tensor, Tensor | None]]] = {}
        """For each unused tensor: itself and its state, each with what it was before this step (None: zero)."""

    def submit(self, tensors: Mapping[str, Tensor], unused: Mapping[str, bool] = {}) -> None:
        """Hand over tensors, and start the groups that they complete. The means are in place after `finish`.

        `unused` names the tensors that this rank did not use, and tells whether each still holds an earlier gradient.
        One that no rank used ends as it began, and so does its state.

        Without `in_place`, it empties the dict that it gets, so that each tensor is freed once it is encoded.
        """
        self._unused.update(unused)
        for name in list(tensors):
            self.means[name] = tensors.pop(name) if isinstance(tensors, dict) and not self._in_place else tensors[name]
            group = self.engine.group_of[name]
            self._missing[group] -= 1
            if not self._missing[group]:
                self._start(group)

    def _start(self, group: Group) -> None:
        started = self._resume(self._average(group))
        if self._stages and group not in self.compressed:
            self._dense.extend((pending, 4 * group.dense_layout.size) for pending in started)
            while len(self._dense) > 1 and sum(nbytes for _, nbytes in self._dense) > _DENSE_BYTES:
                self._queued += self._wait_for(self._dense.popleft()[0])
        else:
            self._queued += started
        self._submitted += group.entries
        if self._stages and self._submitted < self._entries:
            stage = self._submitted * self._stages // self._entries
            if stage > self._stage:
                self._stage = stage
                self._take_in(self._in_flight)
                self.engine.exchange.flush()
                self._in_flight, self._queued = self._queued, []

    def watch(self, tensor: Tensor) -> None:
        """Count a non-finite value in a tensor that travels dense as an overflow of this step."""
        if self.scale is not None:
            total = tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))
            self._overflow_probes.append(total.abs().float())

    def start_status_gather(self, extras: Mapping[str, Tensor] = {}) -> None:
        """With all tensors submitted: all-gather the flags for overflows and unused tensors, and flat `extras`."""
        if self._status_started:
            return
        if absent := [
            name for group, n in self._missing.items() if n for name in group.names if name not in self.means
        ]:
            raise RuntimeError(f"This step got no tensor for {len(absent)} parameters, such as {absent[0]!r}.")
        self._status_started = True
        if self.gathers_status or extras:
            self._queued += self._resume(self._gather_status(extras))

    def advance(self) -> None:
        """With all tensors submitted: wait for the transfers under way, and queue their next rounds."""
        self.start_status_gather()
        waiting, self._queued = self._queued, []
        self._take_in(waiting)

    def finish(self) -> None:
        """Complete all transfers, and commit."""
        self.start_status_gather()
        self._take_in(self._in_flight)
        self._queued += (pending for pending, _ in self._dense)
        self._dense.clear()
        while self._queued:
            self.advance()
        self.engine.hops = self._hops
        with self._computing():
            self._commit()
        self.engine.meter.add(tensors=len(self.means))

    def abort(self) -> None:
        """Give up the step, without waiting for any transfer. What the submitted tensors hold is then undefined.

        The engine's state is as it was before the step. With no `backup`, only the step count is, and the rest starts
        afresh. Views of the state must be taken anew.
        """
        for pending in (*self._in_flight, *self._queued, *(pending for pending, _ in self._dense)):
            pending.task.close()
        self._in_flight, self._queued, self._dense = [], [], deque()
        self.engine.restore(self.engine.backup or Snapshot(self.engine.steps, {}))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        device = self.engine.device
        with self.engine.meter.stopwatch.running(device), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield

    def _resume(self, task: Task[None], hops: int = 0) -> list[_Pending]:
        """Run a task up to its next transfer. The list is empty if it has ended."""
        with self._computing():
            work = next(task, None)
        self._hops = max(self._hops, hops)
        return [] if work is None else [_Pending(task, work, hops + 1)]

    def _wait_for(self, pending: _Pending) -> list[_Pending]:
        with self.engine.meter.waiting.running(self.engine.device):
            pending.work.wait()
        return self._resume(pending.task, pending.hops)

    def _take_in(self, waiting: list[_Pending]) -> None:
        """Empty the list. Each task's next round is queued, and none leaves before all are."""
        while waiting:
            self._queued += self._wait_for(waiting.pop(0))

    def _average(self, group: Group) -> Task[None]:
        engine = self.engine
        for name in group.names:
            engine.live_rows.observe(name, self.means[name], engine.residuals.get(name), engine.own_rows)
        if isinstance(group, CompressedGroup) and self.compressed:
            yield from self._average_compressed(group)
        else:
            yield from self._average_dense(group, [self.means[name] for name in group.names])

    def _average_dense(self, group: Group, tensors: list[Tensor]) -> Task[None]:
        if self.scale is not None and self.engine.compressed:
            self.watch(primitives.norms(tensors))
        if self._wants_means and len(tensors) == 1 and tensors[0].is_contiguous():
            yield from self.engine.exchange.average(Summed("values", tensors[0].view(-1)))
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        yield from self.engine.exchange.average(Summed("values", flat))
        if self._wants_means:
            copy_by_dtype(tensors, group.dense_layout.views(flat))

    def _flat_input(self, group: CompressedGroup) -> tuple[Tensor, bool]:
        """The codec's input, and whether that is the caller's own memory."""
        tensors = [self.means[name] for name in group.names]
        if isinstance(group, OwnedGroup):
            return group.reduce(tensors), False
        # Unscaling writes to the input, in fp32.
        may_write = self.scale is None or (self._wants_means and tensors[0].dtype == torch.float32)
        if self._in_place and may_write and group.fits_codec(tensors):
            return tensors[0].view(-1), True
        if self._in_place:
            values, views = self.engine.scratch.lend(group.layout)
        else:
            values = torch.empty(group.layout.size, device=self.engine.device)
            views = group.layout.views(values)
        torch._foreach_copy_(views, tensors)
        group.layout.clear_padding(values)
        return values, False

    def _average_compressed(self, group: CompressedGroup) -> Task[None]:
        """Error feedback: the codec compresses the tensors plus the residual, and leaves its error in the residual."""
        engine, scale = self.engine, self.scale
        values, is_callers = self._flat_input(group)
        held_back = self._hold_back_unused(group, values)
        if not self._in_place:
            for name in group.names:
                del self.means[name]
        out = engine.scratch.lend(group.layout)[0] if is_callers and not self._wants_means else values
        if scale is not None:
            values.div_(scale)

        source = Source(values, group.residual, group.decay)
        group.sq_norms = source.sq_norms
        step = CodecStep(source, out, self._number, group.context, engine.exchange.rank, self._wants_means)
        step.in_place, step.ranks = self._wants_means and is_callers, engine.exchange.world_size
        if engine.balance_rows:
            step.row_norms = group.row_norms(values)
        yield from group.run(engine.exchange, step, frees=isinstance(group, OwnedGroup) or not self._in_place)

        for name, residual in held_back.items():
            group.residuals[name].add_(residual)
        if group.residual is not None:
            group.layout.clear_padding(group.residual)
        if self._wants_means and scale is not None:
            out.mul_(scale)
        if self._wants_means and not is_callers:
            self._deliver(group, out)

    def _deliver(self, group: CompressedGroup, flat: Tensor) -> None:
        if isinstance(group, OwnedGroup):
            if not self._in_place:
                self.means.update({info.name: flat.new_empty(info.shape) for info in group.infos})
            group.spread(flat, [self.means[name] for name in group.names])
        elif self._in_place:
            copy_by_dtype([self.means[name] for name in group.names], group.layout.views(flat))
        else:
            self.means.update(zip(group.names, group.layout.views(flat), strict=True))

    def _hold_back_unused(self, group: CompressedGroup, values: Tensor) -> dict[str, Tensor]:
        """DDP drops the result for a parameter that no rank used, so a rank that did not use it sends no residual."""
        held_back: dict[str, Tensor] = {}
        if self._unused.keys().isdisjoint(group.names):
            return held_back
        inputs = dict(zip(group.residuals, group.layout.views(values), strict=False))
        for name, kinds in group.state().items():
            if name not in self._unused:
                continue
            tensor = self.means[name]
            copies = {kind: view.clone() for kind, view in kinds.items()}
            self._undo[name] = [(tensor, tensor.clone() if self._unused[name] else None)]
            self._undo[name] += zip(kinds.values(), copies.values(), strict=True)
            if "residual" in kinds:
                held_back[name] = copies["residual"]
                if isinstance(group, OwnedGroup):  # Another rank of the machine may have used it.
                    held_back[name] = held_back[name] * ~inputs[name].any()
                kinds["residual"].sub_(held_back[name])
        return held_back

    def _gather_status(self, extras: Mapping[str, Tensor]) -> Task[None]:
        """The flags are a byte for the overflow, and a bit for each tensor."""
        names, live_rows = list(self.engine.infos), self.engine.live_rows
        flags = torch.zeros(1 + -(-len(names) // 8), dtype=torch.uint8, device=self.engine.device)
        if probes := [*self._overflow_probes, *(group.sq_norms[INPUT] for group in self.compressed)]:
            flags[0] = ~torch.stack(probes).isfinite().all()
        if self._unused:
            unused = torch.tensor([name in self._unused for name in names], device="cpu")
            flags[1:].copy_(pack_flags(unused), non_blocking=True)
        status = {"flags": flags, **extras}
        if live_rows.watched:
            status[ANY_RANK] = live_rows.observations()

        statuses = yield from self.engine.exchange.gather_status(status)

        self.overflow = statuses["flags"][:, 0].bool().any()
        self.extras = {name: statuses[name] for name in extras}
        if self._unused:
            everywhere = unpack_flags(statuses["flags"][:, 1:], len(names)).all(0)
            self.unused_everywhere = {name: everywhere[i] for i, name in enumerate(names) if name in self._unused}
        if live_rows.watched:
            live_rows.merge(statuses[ANY_RANK], self._counts())

    def _counts(self) -> Tensor | bool:
        """Whether this step counts. A loss scaler skips one that overflows."""
        return True if self.scale is None or self.overflow is None else ~self.overflow

    def _commit(self) -> None:
        engine = self.engine
        engine.backup = None
        engine.steps += self._counts()
        if self.compressed:
            self._undo_unused()
            engine.live_rows.clear_others(engine.residuals, engine.own_rows)
            if self._wants_means:
                engine.live_rows.clear_others(self.means)
            self._record_norms()
            if self._wants_means and self.overflow is not None and may_be_set(self.overflow):
                self._mark_overflow(self.overflow)
        engine.live_rows.end_step()

    def _undo_unused(self) -> None:
        """A quantizer with no zero level gives a result for an all-zero gradient. Undo that if no rank used it."""
        while self._undo:
            name, pairs = self._undo.popitem()
            for tensor, before in pairs:
                if before is None:
                    tensor.masked_fill_(self.unused_everywhere[name], 0)
                else:
                    torch.where(self.unused_everywhere[name], before, tensor, out=tensor)

    def _record_norms(self) -> None:
        totals = torch.stack([group.sq_norms for group in self.compressed]).sum(0)
        kept = [group.sq_norms[ERROR] for group in self.compressed if group.residual is not None]
        residual = torch.stack(kept).sum(0, keepdim=True) if kept else totals.new_zeros(1)
        sq_norms = torch.cat([totals, residual])
        if divided := self.engine.divided:
            divided[0].machine.all_reduce(sq_norms)
        self.engine.meter.record_sq_norms(self.engine, sq_norms)

    def _mark_overflow(self, overflow: Tensor) -> None:
        """Payloads are always finite, so an overflow reaches the ranks as a NaN in the first entry of each mean."""
        means = [self.means[name] for name in self.engine.compressed_names]
        factor = torch.where(overflow, torch.nan, 1.0)
        for dtype in {mean.dtype for mean in means}:
            first_entries = [mean.as_strided((1,), (1,)) for mean in means if mean.dtype == dtype]
            torch._foreach_mul_(first_entries, factor.to(dtype))
