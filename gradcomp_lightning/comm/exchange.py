"""The exchange over a link: all-reduce for sums, and for packed payloads all-gather or a compressed reduce-scatter."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.comm.link import Link, ring_bytes
from gradcomp_lightning.comm.reduce_scatter import CompressedReduceScatter, plan_reduce_scatter
from gradcomp_lightning.common import announce
from gradcomp_lightning.engine.exchange import ANY_RANK, Exchange, Task, together
from gradcomp_lightning.engine.zero_rows import bitwise_or
from gradcomp_lightning.methods.codec import Codec, CodecStep, Packed, Summed
from gradcomp_lightning.ops import Payload, Wire, round_up

# Flags that would cost more bytes than this to gather are worth another hop.
_MOST_FLAG_BYTES = 2**14
# About what one more collective costs per peer, in protocol headers and acknowledgements.
_HEADER_BYTES = 512
# A list of a shorter vector's entries is gathered, since its shards would be mostly headers.
_SMALLEST_LISTED = 2**14
# Gathering a sum's terms takes one hop, and sharding them two. That is worth this many more bytes.
_MOST_EXTRA_BYTES = 4096
# A larger sum is an all-reduce of its own, whose bandwidth matters more than its hop or two for each peer.
LARGEST_BATCHED_SUM = 2**20


def pack_rows(payload: Payload) -> Tensor:
    """Fields of shape (rows, length) as one byte matrix, each field starting at a multiple of 16 bytes."""
    parts = []
    for tensor in payload.values():
        part = tensor.contiguous().view(torch.uint8) if tensor.numel() else tensor.to(torch.uint8)
        parts.append(part)
        if gap := -part.shape[1] % 16:
            parts.append(part.new_zeros(len(part), gap))
    return torch.cat(parts, dim=1)


def unpack_rows(rows: Tensor, like: Payload) -> Payload:
    """Views of `rows` as fields with the dtypes and lengths of `like`."""
    payload, start = {}, 0
    for name, tensor in like.items():
        nbytes = tensor.shape[-1] * tensor.element_size()
        payload[name] = rows[:, start : start + nbytes].view(tensor.dtype)
        start += round_up(nbytes, 16)
    return payload


def _mean_of_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Of bytes that hold `dtype`. Dividing first, as DDP does, keeps the sum from overflowing."""
    return (rows.view(dtype).to(torch.promote_types(dtype, torch.float32)) / len(rows)).sum(0).to(dtype)


class LinkExchange(Exchange):
    """Gathers a packed payload whole, or has each rank average one shard of it.

    Args:
        link: To the ranks to average over.
        kind: "gather", "sharded", or "auto" for whichever sends fewer bytes.
        dense_bytes: What a step would send without compression. Gathering clearly more draws a warning.
    """

    def __init__(self, link: Link, kind: str = "auto", dense_bytes: float = math.inf) -> None:
        super().__init__(link.meter)
        self.link = link
        self.kind = kind
        self.rank = link.rank
        self.world_size = link.size
        self._plans: dict[Wire, CompressedReduceScatter | None] = {}
        self._warn_above = 1.05 * dense_bytes
        self._gathered_bytes = 0

    def begin_step(self) -> None:
        self._gathered_bytes = 0

    def flush(self) -> None:
        self.link.flush()

    def average(self, message: Summed) -> Task[None]:
        tensor, ranks = message.tensor, self.world_size
        extra_bytes = (ranks - 1) * tensor.nbytes - ring_bytes(tensor.nbytes, ranks)
        if tensor.nbytes > LARGEST_BATCHED_SUM:
            yield from self.link.mean_async(tensor)
        elif tensor.numel() and extra_bytes <= _MOST_EXTRA_BYTES:
            terms = yield from self.link.all_gather_async(tensor.view(torch.uint8)[None])
            tensor.copy_(_mean_of_rows(terms, tensor.dtype))
        elif tensor.numel():
            shards = pad(tensor, (0, -len(tensor) % ranks)).view(ranks, -1)
            terms = yield from self.link.all_to_all_async(shards.view(torch.uint8))
            means = yield from self.link.all_gather_async(_mean_of_rows(terms, tensor.dtype).view(torch.uint8)[None])
            tensor.copy_(means.view(tensor.dtype).view(-1)[: len(tensor)])

    def gather(self, payload: Payload) -> Task[Payload]:
        row = pack_rows({name: tensor[None] for name, tensor in payload.items()})
        if not row.numel():
            return unpack_rows(row.new_empty(self.world_size, 0), payload)
        self._gathered_bytes += (self.world_size - 1) * row.nbytes
        rows = yield from self.link.all_gather_async(row)
        return unpack_rows(rows, payload)

    def scatter(self, rows: Payload) -> Task[Payload]:
        received = yield from self.link.all_to_all_async(pack_rows(rows))
        return unpack_rows(received, rows)

    @property
    def _may_shard(self) -> bool:
        return self.kind == "sharded" or (self.kind == "auto" and self.world_size > 2)

    def run(self, codec: Codec, step: CodecStep, state: Mapping[str, Tensor]) -> Task[None]:
        if self._may_shard and codec.layout.size >= max(self.world_size, _SMALLEST_LISTED * (self.kind == "auto")):
            step = dataclasses.replace(step, sharded=self.world_size > 1)
        yield from super().run(codec, step, state)
        if self._gathered_bytes > self._warn_above and self.world_size > 2:
            self._warn_above = math.inf
            announce(
                f"Compression is sending more bytes than plain DDP would, because {self.world_size} payloads are "
                "gathered whole. With exchange=auto, the traffic of every built-in method stays flat, except for "
                "signsgd with majority_vote.",
                self.rank,
            )

    def gather_status(self, status: Payload) -> Task[Payload]:
        bits = status.get(ANY_RANK)
        if bits is None or (self.world_size - 2) * len(bits) <= _MOST_FLAG_BYTES:
            return (yield from self.gather_from_each_rank(status))
        others = {name: tensor for name, tensor in status.items() if name != ANY_RANK}
        if not others:
            return {ANY_RANK: (yield from self.all_reduce_or(bits))[None]}
        statuses, union = yield from together([self.gather_from_each_rank(others), self.all_reduce_or(bits)])
        return statuses | {ANY_RANK: union[None]}

    def gather_from_each_rank(self, status: Payload) -> Task[Payload]:
        """A row for each rank, even where the parties of the exchange are machines."""
        return (yield from self.gather(status))

    def all_reduce_or(self, bits: Tensor) -> Task[Tensor]:
        """The bitwise or of all ranks' bytes. NCCL has no such reduction."""
        shards = pad(bits, (0, -len(bits) % self.world_size)).view(self.world_size, -1)
        received = yield from self.link.all_to_all_async(shards)
        union = yield from self.link.all_gather_async(bitwise_or(received)[None])
        return union.view(-1)[: len(bits)]

    def _plan(self, wire: Wire) -> CompressedReduceScatter | None:
        """None if payloads of this format are gathered whole."""
        if not self._may_shard:
            return None
        plan = plan_reduce_scatter(wire, self.rank, self.world_size)
        if plan is None or self.kind == "sharded":
            return plan
        whole = sum(round_up(field.dtype.itemsize * (field.length or 0), 16) for field in wire.fields().values())
        return plan if plan.scattered.row_bytes + plan.gathered.row_bytes + _HEADER_BYTES < whole else None

    def average_packed(self, message: Packed) -> Task[None]:
        if message.wire not in self._plans:
            self._plans[message.wire] = self._plan(message.wire)
        plan = self._plans[message.wire]
        if plan is None:
            yield from super().average_packed(message)
            return
        shards = yield from self.scatter(plan.scatter(message.source, message.seed))
        mean = plan.reduce(shards, message.source.residual, message.seed)
        del shards
        means = yield from self.gather(mean)
        if message.out is not None:
            plan.decode(means, message.out)
