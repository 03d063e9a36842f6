# mypy: allow-untyped-defs
"""The mean of sparse payloads. One program owns a chunk and adds the ranks in order, so no atomics are needed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradcomp_lightning.ops.chunks import Chunks, starts_of
from gradcomp_lightning.triton_kernels import tiles
from gradcomp_lightning.triton_kernels.selection import chunk_bounds
from gradcomp_lightning.triton_kernels.tiles import OPTIONS, SPAN, load_span, store_span

_BATCH = tl.constexpr(256)


@triton.jit(
    do_not_specialize=["indices_stride", "values_stride", "ranks"],
    do_not_specialize_on_alignment=["indices_ptr", "values_ptr"],
)
def _scatter_mean(
    indices_ptr, indices_stride: tl.int64, values_ptr, values_stride: tl.int64, slots_ptr, starts_ptr,
    total_ptr, out_ptr,
    ranks,
):  # fmt: skip
    chunk, first, stop = chunk_bounds(starts_ptr)
    for start in range(first, stop, SPAN):
        store_span(total_ptr, start, stop, tl.zeros((SPAN,), tl.float32))
    for _ in range(ranks):
        tl.debug_barrier()
        end = tl.load(slots_ptr + chunk + 1)
        for slot in range(tl.load(slots_ptr + chunk), end, _BATCH):
            slots = slot + tl.arange(0, _BATCH)
            addresses = total_ptr + first + tl.load(indices_ptr + slots, slots < end, other=0)
            values = tl.load(values_ptr + slots, slots < end, other=0.0).to(tl.float32)
            tl.store(addresses, tl.load(addresses, slots < end, other=0.0) + values * (1 / ranks), slots < end)
        indices_ptr += indices_stride
        values_ptr += values_stride
        slots_ptr += tl.num_programs(0) + 1
    if out_ptr is not None:
        tl.debug_barrier()
        for start in range(first, stop, SPAN):
            store_span(out_ptr, start, stop, load_span(total_ptr, start, stop))


def scatter_mean(out: Tensor, chunks: Chunks, indices: Tensor, counts: Tensor, values: Tensor) -> None:
    total = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    _scatter_mean[(chunks.count,)](
        *tiles.strided(indices), *tiles.strided(values), starts_of(counts), chunks.table.starts,
        total, None if total is out else out,
        len(counts), **OPTIONS,
    )  # fmt: skip
