"""Where the state of local steps lives: on the device, or with `offload` in pinned host memory.

Work on that state is elementwise, so it goes tile by tile, and its temporaries stay small. An offloaded tile passes
through one of a few fixed buffers on the device. Uploads and downloads have a stream each, and run ahead of and behind
the computation as far as those buffers allow. The host waits for neither.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradcomp_lightning.engine.engine import Engine, Snapshot
from gradcomp_lightning.ops import Shape
from gradcomp_lightning.ops.tiles import tile_size

# A smaller tensor stays on the device: starting its copies would cost more than its memory is worth.
SMALLEST_OFFLOADED = 2**16
# Enough for the operands of the tile that is being computed, and of the next.
BUFFERS = 6
_TILES_PER_MODEL, _SMALLEST_TILE, _LARGEST_TILE = 512, 2**20, 2**23

Event = torch.cuda.Event | None


def offload_tile(entries: int) -> int:
    """The entries of a buffer on the device, for a model with so many."""
    return min(max(entries // _TILES_PER_MODEL // 4096 * 4096, _SMALLEST_TILE), _LARGEST_TILE)


def _is_worth_offloading(shape: Shape, dtype: torch.dtype) -> bool:
    return torch.Size(shape).numel() >= SMALLEST_OFFLOADED and dtype.itemsize <= 4


@dataclass
class _Buffer:
    memory: Tensor
    free: Event = None
    """Its latest use ends here."""


class Store:
    """Allocates state on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tile = tile_size(device)

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def is_offloaded(self, tensor: Tensor | None) -> bool:
        return False

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return tensor.to(self.device, dtype or tensor.dtype, copy=True)

    def keep(self, tensor: Tensor) -> Tensor:
        """Take over a tensor on the device, and return it or its offloaded copy."""
        return tensor

    def fetch(self, tensor: Tensor) -> Tensor:
        """The tensor on the device, to be read."""
        if not self.is_offloaded(tensor):
            return tensor
        return self.copy(torch.empty_like(tensor, device=self.device), tensor)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        for source_tile, target_tile in self.tiles(read=[source], write=[target]):
            target_tile.copy_(source_tile)
        return target

    def wait(self) -> None:
        """Call it before touching offloaded tensors other than through this store."""

    def tiles(
        self, read: Sequence[Tensor | None] = (), update: Sequence[Tensor | None] = (), write: Sequence[Tensor] = ()
    ) -> Iterator[list[Any]]:
        """Yield matching parts of tensors of one shape, on the device and in the order of the arguments.

        None stays None. The parts of `write` hold nothing at first. The loop must run to its end.
        """
        tensors = [*read, *update, *write]
        size = next(tensor.numel() for tensor in tensors if tensor is not None)
        if size <= self._tile and not any(map(self.is_offloaded, tensors)):
            yield tensors
            return
        flats = [None if tensor is None else tensor.reshape(-1) for tensor in tensors]
        yield from self._flat_tiles(flats, size, loaded=len(read) + len(update), unchanged=len(read))
        for tensor, flat in zip(tensors[len(read) :], flats[len(read) :], strict=True):
            if tensor is not None and flat is not None and not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))

    def _flat_tiles(self, flats: list[Tensor | None], size: int, loaded: int, unchanged: int) -> Iterator[list[Any]]:
        """The first `loaded` tensors are read, and all but the first `unchanged` are written."""
        for start in range(0, size, self._tile):
            yield [None if flat is None else flat[start : start + self._tile] for flat in flats]


class HostStore(Store):
    """Allocates state on the host. `entries` is the size of this rank's model."""

    def __init__(self, device: torch.device, entries: int) -> None:
        super().__init__(device)
        self._tile = offload_tile(entries)
        self._written: WeakKeyDictionary[torch.UntypedStorage, Event] = WeakKeyDictionary()
        """All offloaded memory, with the end of the latest download into it."""
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []
        self._uploads = self._streams[0] if self._streams else None
        self._downloads = self._streams[1] if self._streams else None
        memory = torch.empty(BUFFERS, self._tile, dtype=torch.float32, device=device)
        for stream in self._streams:
            memory.record_stream(stream)
        self._buffers = itertools.cycle([_Buffer(row, self._mark()) for row in memory])

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        if not _is_worth_offloading(shape, dtype):
            return super().empty(shape, dtype)
        tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=bool(self._streams))
        self._written[tensor.untyped_storage()] = None
        return tensor

    def is_offloaded(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.untyped_storage() in self._written

    def keep(self, tensor: Tensor) -> Tensor:
        stays = self.is_offloaded(tensor) or not _is_worth_offloading(tensor.shape, tensor.dtype)
        return tensor if stays else self.copy_of(tensor)

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.copy(self.empty(tensor.shape, dtype or tensor.dtype), tensor)

    def wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def _mark(self) -> Event:
        """The point that the current stream has been given work up to."""
        return torch.cuda.current_stream(self.device).record_event() if self._streams else None

    def _after(self, *events: Event) -> None:
        for event in events:
            if event is not None:
                torch.cuda.current_stream(self.device).wait_event(event)

    def _transfer(self, stream: torch.cuda.Stream | None, target: Tensor, source: Tensor, *after: Event) -> Event:
        with stream or nullcontext():
            self._after(*after)
            target.copy_(source, non_blocking=True)
            return self._mark()

    def _flat_tiles(self, flats: list[Tensor | None], size: int, loaded: int, unchanged: int) -> Iterator[list[Any]]:
        storages = {i: t.untyped_storage() for i, t in enumerate(flats) if t is not None and self.is_offloaded(t)}
        written = {index: self._written[storage] for index, storage in storages.items()}
        for parts in super()._flat_tiles(flats, size, loaded, unchanged):
            buffers, tiles = dict(zip(storages, self._buffers, strict=False)), list(parts)
            for index, buffer in buffers.items():
                tiles[index] = buffer.memory.view(parts[index].dtype)[: len(parts[index])]
                if index < loaded:
                    buffer.free = self._transfer(self._uploads, tiles[index], parts[index], buffer.free, written[index])
                self._after(buffer.free)
            yield tiles
            computed = self._mark()
            for index, buffer in buffers.items():
                buffer.free = computed
                if index >= unchanged:
                    buffer.free = self._transfer(self._downloads, parts[index], tiles[index], computed)
                    self._written[storages[index]] = buffer.free


class StoredResiduals:
    """Keeps an engine's residuals in a store, except while the engine computes.

    A transaction holds on to the tensors on the device, so they stay the same objects and only lose their memory.
    """

    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._on_device = {group: group.residual for group in engine.compressed if group.residual is not None}
        self._earlier: dict[str, Tensor] = {}
        """Inside `on_device`: the offloaded residuals, which stay as they were."""
        self._offload()

    def _offload(self) -> None:
        kept = {group: self._store.keep(flat) for group, flat in self._on_device.items()}
        self._on_device = {group: flat for group, flat in self._on_device.items() if kept[group] is not flat}
        self._engine.swap_residuals({group: kept[group] for group in self._on_device})
        for flat in self._on_device.values():
            _resize(flat, 0)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for group in self._engine.owned:
            if group.loaded is not None:
                self._store.wait()
                group.merge_loaded()
        self._earlier = {name: view for group in self._on_device for name, view in group.residuals.items()}
        for owner, flat in self._on_device.items():
            assert owner.residual is not None
            _resize(flat, flat.nbytes)
            self._store.copy(flat, owner.residual)
        self._engine.swap_residuals(self._on_device)
        try:
            yield
        finally:
            self._earlier = {}
            self._offload()

    def backup(self) -> Snapshot:
        """Inside `on_device`, before the engine computes: its state. An offloaded residual needs no copy."""
        state = self._engine.state()
        for name, kinds in state.items():
            for kind, tensor in kinds.items():
                kinds[kind] = self._earlier[name] if kind == "residual" and name in self._earlier else tensor.clone()
        return Snapshot(self._engine.steps.clone(), state)


def _resize(tensor: Tensor, nbytes: int) -> None:
    if tensor.untyped_storage().resizable():  # On a CPU it is not, once NumPy has seen it.
        tensor.untyped_storage().resize_(nbytes)
