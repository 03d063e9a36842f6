"""Groups whose codec the ranks of a machine divide among them. Each runs it on its own pieces, all at the same time.

A rank sends its payloads to the rank with the same place in the other machines. Collectives inside a machine are
waited for at once: only the slow link overlaps with other work.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradcomp_lightning.engine.exchange import Exchange, Machine, Task, complete
from gradcomp_lightning.engine.group import CompressedGroup, Recipe, TensorInfo, copy_by_dtype, freed_while_waiting
from gradcomp_lightning.engine.owners import Piece, shard_shapes
from gradcomp_lightning.methods.balance import row_norms
from gradcomp_lightning.methods.codec import CodecStep
from gradcomp_lightning.ops import ERROR, Layout, Source, settle


class _Idle:
    """What a rank waits for while only others of its machine have a transfer under way."""

    def wait(self) -> None:
        pass


class DividedGroup(CompressedGroup):
    """`pieces` has each rank's. A rank with none still has a codec, which only tells the method's traits."""

    def __init__(self, infos: Sequence[TensorInfo], recipe: Recipe, machine: Machine, pieces: list[list[Piece]]):
        self.machine = machine
        self.pieces = pieces
        self.own = {piece.name: piece for piece in pieces[machine.rank]}
        self.hops: int | None = None
        """The most that a rank of the machine took in the first step."""
        self._bytes_of_others: float | None = None
        super().__init__(infos, recipe)

    @property
    def codec_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: piece.shape for name, piece in self.own.items()}

    def _in_lockstep(self, task: Task[None], exchange: Exchange) -> Task[None]:
        """Yield equally often on all ranks of the machine, so that its next collective has one place in their order."""
        meter, sent = exchange.meter, 0.0
        for hop in itertools.count():
            before = meter.sent_bytes
            work = next(task, None)
            if self.hops is None and not self._sum(work is not None) and work is None:
                self.hops = hop
            if hop == self.hops and work is not None:  # A codec may take more rounds than it did at first.
                work.wait()
                complete(task)
            sent += meter.sent_bytes - before
            if hop == self.hops:
                break
            yield work or _Idle()
        # Each rank logs an equal share of the machine's bytes. Payloads that vary in size make the host wait anyway.
        if self._bytes_of_others is None or any(field.length is None for field in self.codec.fields().values()):
            self._bytes_of_others = self._sum(sent) / self.machine.size - sent
        meter.add(sent_bytes=self._bytes_of_others)

    def _sum(self, value: float) -> float:
        return self.machine.all_reduce(torch.tensor([value], dtype=torch.float64, device=self.context.device)).item()


class OwnedGroup(DividedGroup):
    """Every rank has whole tensors, as under DDP. A piece's owner compresses the machine's mean and keeps its state."""

    def __init__(self, infos: Sequence[TensorInfo], recipe: Recipe, machine: Machine, pieces: list[list[Piece]]):
        shapes = [[piece.shape for piece in hand] for hand in pieces]
        empty = Layout([], device=recipe.context.device)
        self._layouts = [recipe.method.codec(each, recipe.context).layout if each else empty for each in shapes]
        self.loaded: dict[str, dict[str, Tensor]] | None = {}
        """State of whole tensors that was saved on another topology, by name and kind. None after `merge_loaded`."""
        super().__init__(infos, recipe, machine, pieces)

    def _residual_layout(self) -> tuple[list[str], Layout]:
        return list(self.own), self._layouts[self.machine.rank]

    def own_rows(self, name: str, tensor: Tensor) -> Tensor:
        return self.own[name].of(tensor)

    def reset(self) -> None:
        super().reset()
        self.loaded = {}

    def reduce(self, tensors: Sequence[Tensor]) -> Tensor:
        """The machine's mean of our pieces, flat and in fp32."""
        by_name, ours = dict(zip(self.names, tensors, strict=True)), torch.empty(0, device=self.context.device)
        for rank, (pieces, layout) in enumerate(zip(self.pieces, self._layouts, strict=True)):
            if pieces:
                flat = ours.new_empty(layout.size)
                torch._foreach_copy_(layout.views(flat), [piece.of(by_name[piece.name]) for piece in pieces])
                layout.clear_padding(flat)
                self.machine.reduce(flat, rank)
                ours = flat.div_(self.machine.size) if rank == self.machine.rank else ours
        return ours

    def spread(self, ours: Tensor, tensors: Sequence[Tensor]) -> None:
        """Fill whole `tensors` with each rank's flat pieces."""
        by_name = dict(zip(self.names, tensors, strict=True))
        for rank, (pieces, layout) in enumerate(zip(self.pieces, self._layouts, strict=True)):
            if pieces:
                flat = ours if rank == self.machine.rank else ours.new_empty(layout.size)
                self.machine.broadcast(flat, rank)
                copy_by_dtype([piece.of(by_name[piece.name]) for piece in pieces], layout.views(flat))

    def whole_residuals(self) -> dict[str, Tensor]:
        if self.residual is None:
            return {}
        self.merge_loaded()
        ours = self.residual.to(self.context.device)
        wholes = [ours.new_empty(info.shape) for info in self.infos]
        self.spread(ours, wholes)
        return dict(zip(self.names, wholes, strict=True))

    def run(self, exchange: Exchange, step: CodecStep, frees: bool) -> Task[None]:
        yield from self._in_lockstep(super().run(exchange, step, frees), exchange)

    def load_whole(self, name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take in one tensor's state as a rank with the whole tensor would hold it, and return the kinds that are left.

        What has the tensor's shape is made of gradients, and each rank may bring its own. It waits for `merge_loaded`.
        """
        assert self.loaded is not None
        shape = self.infos[self.names.index(name)].shape
        sums = {kind: tensor for kind, tensor in state.items() if tensor.shape == shape and kind in self._kinds}
        if sums:
            self.loaded[name] = sums
        return {kind: tensor for kind, tensor in state.items() if kind not in sums}

    @functools.cached_property
    def _kinds(self) -> list[str]:
        """Those of the state, which a rank with no piece must know too."""
        state = self.method_state if self.own else self.new_codec().create_state()
        return [*(["residual"] if self.decay else []), *sorted(state)]

    def as_whole(self, name: str, state: Tensor) -> Tensor:
        """Our piece's state in a tensor of the whole shape, so that the mean over the machine's ranks is the state."""
        whole = state.new_zeros(self.own[name].whole, dtype=torch.float32)
        self.own[name].of(whole).copy_(state).mul_(self.machine.size)
        return whole

    def merge_loaded(self) -> None:
        """Give each owner the machine's mean of what was `loaded`. All its ranks must call it before the first step."""
        loaded, self.loaded = self.loaded, None
        if loaded is None or not self._sum(bool(loaded)):
            return
        state, device = self.state(), self.context.device
        places = list(itertools.product(self.infos, self._kinds))
        flags = torch.tensor([kind in loaded.get(info.name, ()) for info, kind in places], device=device)
        for info, kind in itertools.compress(places, self.machine.all_reduce(flags.int()).tolist()):
            total, ours = torch.zeros(info.shape, device=device), state[info.name].get(kind)
            if kind in loaded.get(info.name, ()):
                total.copy_(loaded[info.name][kind])
            elif ours is not None and ours.shape == self.own[info.name].shape:
                total.copy_(self.as_whole(info.name, ours))
            self.machine.all_reduce(total.div_(self.machine.size))
            if ours is not None and ours.shape == self.own[info.name].shape:
                ours.copy_(self.own_rows(info.name, total))


class GatheredGroup(DividedGroup):
    """Every rank has shards, as under FSDP2, and keeps their residual. A tensor's owner borrows them for the codec."""

    def __init__(self, infos: Sequence[TensorInfo], recipe: Recipe, machine: Machine, pieces: list[list[Piece]]):
        by_name = {info.name: info for info in infos}
        hands = [[by_name[piece.name] for piece in hand] for hand in pieces]
        self._shard_sizes = [sum(math.prod(info.shape) for info in hand) for hand in hands]
        """What we hold of each rank's tensors."""
        self._own_infos = hands[machine.rank]
        shapes = [shard_shapes(info, machine.size) for info in self._own_infos]
        self._received = Layout([each[rank] for rank in range(machine.size) for each in shapes])
        """The shards of our tensors: all of the first rank's, and then the next rank's."""
        self._received_sizes = [sum(math.prod(each[rank]) for each in shapes) for rank in range(machine.size)]
        wholes = [[piece.shape for piece in hand] for hand in pieces if hand]
        self._any_balances = any(recipe.method.codec(each, recipe.context).balances_rows for each in wholes)
        super().__init__(list(itertools.chain(*hands)), recipe, machine, pieces)

    def _residual_layout(self) -> tuple[list[str], Layout]:
        return self.names, Layout([info.shape for info in self.infos], device=self.context.device)

    def _pairs(self, received: Tensor, wholes: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Views of each shard of our tensors: in the order of `_received`, and where it lies in the whole."""
        views = self.codec.layout.views(wholes)
        chunks = [view.chunk(self.machine.size, info.dim) for view, info in zip(views, self._own_infos, strict=False)]
        return self._received.views(received), [chunk for of_rank in zip(*chunks, strict=True) for chunk in of_rank]

    def _gather(self, shards: Tensor) -> Tensor:
        """Our whole tensors, flat and in fp32."""
        received = shards.new_empty(self._received.size)
        self.machine.all_to_all_uneven(received, shards, self._received_sizes, self._shard_sizes)
        wholes = torch.empty(self.codec.layout.size if self.own else 0, device=shards.device)
        if self.own:
            parts, places = self._pairs(received, wholes)
            torch._foreach_copy_(places, parts)
            self.codec.layout.clear_padding(wholes)
        return wholes

    def _scatter(self, wholes: Tensor, shards: Tensor) -> None:
        sent = shards.new_empty(self._received.size)
        if self.own:
            torch._foreach_copy_(*self._pairs(sent, wholes))
        self.machine.all_to_all_uneven(shards, sent, self._shard_sizes, self._received_sizes)

    def row_norms(self, values: Tensor) -> Tensor | None:
        if not self._any_balances:
            return None
        wholes = self._gather(values)
        return row_norms(self.codec.layout, wholes) if self.own and self.codec.balances_rows else None

    def run(self, exchange: Exchange, step: CodecStep, frees: bool) -> Task[None]:
        x = step.load()
        wholes = self._gather(x)
        del x
        source = Source.already_loaded(wholes)
        on_wholes = dataclasses.replace(step, source=source, out=torch.empty_like(wholes), in_place=False)
        task = self._in_lockstep(super().run(exchange, on_wholes, frees=True), exchange)
        yield from freed_while_waiting(step.out, task) if frees else task
        if self.residual is None:
            step.source.sq_norms[ERROR] = source.sq_norms[ERROR]
        else:
            error = step.source.workspace(self.layout.size)
            self._scatter(wholes, error)
            settle(step.source, error)
        if step.wants_result:
            self._scatter(on_wholes.out, step.out)
