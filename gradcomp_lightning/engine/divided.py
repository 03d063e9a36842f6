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
from gradcomp_lightning.engine.owners import Box, Piece, overlap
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


class _Blocks:
    """Blocks of a flat buffer's tensors, end to end in another buffer: all for one rank, and then those for the next.

    Each is given as a tensor's index, and the slices of it.
    """

    def __init__(self, layout: Layout, by_rank: list[list[tuple[int, Box]]]) -> None:
        self._layout, self._blocks = layout, list(itertools.chain(*by_rank))
        shapes = [[tuple(each.stop - each.start for each in box) for _, box in blocks] for blocks in by_rank]
        self._packed = Layout(list(itertools.chain(*shapes)))
        self.sizes = [sum(map(math.prod, each)) for each in shapes]

    def _views(self, flat: Tensor) -> list[Tensor]:
        tensors = self._layout.views(flat)
        return [tensors[index][box] for index, box in self._blocks]

    def send(self, flat: Tensor, machine: Machine, theirs: "_Blocks", out: Tensor) -> None:
        """Each rank sends these blocks of its `flat`, and receives `theirs` of its `out`."""
        sent, received = flat.new_empty(sum(self.sizes)), flat.new_empty(sum(theirs.sizes))
        copy_by_dtype(self._packed.views(sent), self._views(flat))
        machine.all_to_all_uneven(received, sent, theirs.sizes, self.sizes)
        del sent
        copy_by_dtype(theirs._views(out), theirs._packed.views(received))
        theirs._layout.clear_padding(out)


class GatheredGroup(DividedGroup):
    """Every rank has shards, as under FSDP2, and keeps their residual. A piece's owner borrows them for the codec."""

    def __init__(self, infos: Sequence[TensorInfo], recipe: Recipe, machine: Machine, pieces: list[list[Piece]]):
        super().__init__(infos, recipe, machine, pieces)
        shapes = [[piece.shape for piece in hand] for hand in pieces if hand]
        self._any_balances = any(self.method.codec(each, self.context).balances_rows for each in shapes)
        self._own_layout = self.codec.layout if self.own else Layout([])

        def common(piece: Piece, rank: int) -> tuple[Box, Box] | None:
            return overlap(piece, self.infos[self.names.index(piece.name)], rank, machine.size)

        of_shards = [
            [(self.names.index(piece.name), boxes[0]) for piece in hand if (boxes := common(piece, machine.rank))]
            for hand in pieces
        ]
        of_pieces = [
            [(index, boxes[1]) for index, piece in enumerate(self.own.values()) if (boxes := common(piece, rank))]
            for rank in range(machine.size)
        ]
        self._shards, self._pieces = _Blocks(self.layout, of_shards), _Blocks(self._own_layout, of_pieces)

    def _residual_layout(self) -> tuple[list[str], Layout]:
        return self.names, Layout([info.shape for info in self.infos], device=self.context.device)

    def _gather(self, shards: Tensor) -> Tensor:
        """Our pieces, flat and in fp32."""
        pieces = shards.new_empty(self._own_layout.size, dtype=torch.float32)
        self._shards.send(shards, self.machine, self._pieces, pieces)
        return pieces

    def _scatter(self, pieces: Tensor, shards: Tensor) -> None:
        self._pieces.send(pieces, self.machine, self._shards, shards)

    def row_norms(self, values: Tensor) -> Tensor | None:
        if not self._any_balances:
            return None
        pieces = self._gather(values)
        return row_norms(self._own_layout, pieces) if self.codec.balances_rows else None

    def run(self, exchange: Exchange, step: CodecStep, frees: bool) -> Task[None]:
        source = Source.already_loaded(self._gather(step.load()))
        on_pieces = dataclasses.replace(step, source=source, out=torch.empty_like(source.values), in_place=False)
        task = self._in_lockstep(super().run(exchange, on_pieces, frees=True), exchange)
        yield from freed_while_waiting(step.out, task) if frees else task
        if self.residual is None:
            step.source.sq_norms[ERROR] = source.sq_norms[ERROR]
        else:
            error = step.source.workspace(self.layout.size)
            self._scatter(source.values, error)
            settle(step.source, error)
        if step.wants_result:
            self._scatter(on_pieces.out, step.out)
