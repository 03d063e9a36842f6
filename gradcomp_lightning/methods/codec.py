"""A method at work on one group of tensors, and the messages through which it talks to the other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcomp_lightning.ops import Field, Layout, Payload, Source, Wire, accumulate, mix_seed
from gradcomp_lightning.ops.primitives import put
from gradcomp_lightning.ops.wire import check_finite


class Summed(NamedTuple):
    """This message all-reduces a tensor: the tensor is replaced, in place, with its mean over the ranks.

    Args:
        name: The tensor's name among the codec's `fields`.
        tensor: A flat floating-point tensor, of one size on all ranks.
    """

    name: str
    tensor: Tensor


class Gathered(NamedTuple):
    """This message all-gathers a payload. The `yield` returns the same fields, each shaped (ranks, length).

    Args:
        payload: Flat tensors by name, each of one size on all ranks.
    """

    payload: Payload


class Scattered(NamedTuple):
    """This message is an all-to-all. The `yield` returns the rows that the ranks sent to this one.

    Args:
        payload: Tensors by name, each shaped (ranks, length), with a row for each rank.
    """

    payload: Payload


class Packed(NamedTuple):
    """This message averages a vector over the ranks in a compressed format. The exchange chooses the collectives.

    Args:
        wire: The payload format.
        source: The vector. Afterwards its residual holds this rank's compression error.
        out: Where the mean goes, or None if nobody reads it.
        seed: An int64 scalar for random rounding.
        prefix: What precedes the format's field names among the codec's `fields`.
    """

    wire: Wire
    source: Source
    out: Tensor | None
    seed: Tensor | None = None
    prefix: str = ""


Message = Summed | Gathered | Scattered | Packed | list[Summed | Packed]
Rounds = Generator[Message, Any]


@dataclass(frozen=True)
class CodecContext:
    """A codec is built for this device and this seed.

    Args:
        device: The device of the group's tensors.
        seed: The group's seed, which is the same on every rank.
        tensor_seeds: If tensors are to be treated as if each were alone, the seed that each would then have.
    """

    device: torch.device | str = "cpu"
    seed: int = 0
    tensor_seeds: tuple[int, ...] = ()

    @property
    def apart(self) -> bool:
        """Whether there are several tensors, and each is to be treated as if it were alone."""
        return len(self.tensor_seeds) > 1


@dataclass
class CodecStep:
    """These are the arguments of `Codec.run` for one step.

    Groups share scratch memory: `source.values` must be consumed by the first message or before it, and `out` may be
    written by the last message or after it. Between two messages, `out` may hold temporary values.
    `source.sq_norms[INPUT]`, which reveals an overflow, must be set by the first message too.

    Args:
        source: The group's flat gradient, with its residual.
        out: The flat buffer for the mean. It may be the memory of `source.values`.
        number: The number of compressed steps so far, as a scalar on the device.
        context: What the codec was built with.
        rank: This process's rank.
        wants_result: False if only the payload is of interest.
        in_place: Whether `out` is the memory of `source.values`, and no other group's. The codec may then work in it.
        row_norms: The norms of the rows of this rank's gradient, if the codec should give small rows their share: see
            `with_balanced_rows`.
        ranks: The number of ranks, or of machines, that are averaged.
        sharded: Whether a codec that can should have each rank average one shard, in place of gathering whole payloads.
    """

    source: Source
    out: Tensor
    number: Tensor
    context: CodecContext
    rank: int = 0
    wants_result: bool = True
    in_place: bool = False
    row_norms: Tensor | None = None
    ranks: int = 1
    sharded: bool = False

    def load(self) -> Tensor:
        """Return the source's x in fp32, with no copy if possible. It lasts until `out` is written or `ops.settle`."""
        source = self.source
        if not (self.in_place and source.decay == 1 and source.residual is not None and source.residual.itemsize < 4):
            return accumulate(source)
        # A bf16 residual cannot hold x. With the roles swapped, the sum lands in the gradient's own fp32 memory.
        swapped = Source(source.residual, self.out)
        x = accumulate(swapped)
        source.sq_norms.copy_(swapped.sq_norms)
        return x

    @cached_property
    def shared_seed(self) -> Tensor:
        """This seed changes with each step, and is the same on all ranks."""
        return mix_seed(self.number, self.context.seed)

    @cached_property
    def shared_seeds(self) -> Tensor:
        """For tensors that are `apart`, these are the `shared_seed` of each alone. Otherwise there is just one."""
        if not self.context.apart:
            return self.shared_seed[None]
        return mix_seed(self.number, torch.tensor(self.context.tensor_seeds, device=self.number.device))

    @cached_property
    def rank_seed(self) -> Tensor:
        """This seed changes with each step, and differs between ranks."""
        return mix_seed(self.shared_seed, self.rank + 1)


def average_at(positions: Tensor, values: Tensor, step: CodecStep) -> Rounds:
    """All-reduce `values`, which all ranks took from the same `positions`. The result is zero elsewhere."""
    yield Summed("values", values)
    if step.wants_result:
        put(step.out.zero_(), positions, values)


class Codec(ABC):
    """A codec turns each rank's flat gradient into the mean over the ranks, in one or more rounds of communication.

    It starts no collective itself: `run` yields a `Summed`, `Gathered`, `Scattered` or `Packed` message for each
    round, or a list of the first and last kind that share a round.

    Building a codec must be cheap; `create_state` allocates.

    Attributes:
        layout: Where each tensor lies in the flat buffers. A subclass must set it.
        keeps_zeros: Whether a row that is zero on every rank is zero in the result. If not, the engine sees to it.
        balances_rows: Whether large rows could crowd out small ones, so that it has a use for `CodecStep.row_norms`.
        takes_half: Whether `source.values` and `out` may be bf16 or fp16.
        shared_state: The keys of `create_state` that are equal on all ranks. The drift check keeps them so.
        unsent_state: The key of `create_state` that holds the compression error, if the codec has no residual.
        sends_changes: Whether the result is the sum of what `replay` gives for all steps so far.
        splits: Whether it defines `split`. A `whole_model` method's codec must.
        replays_seeds: Whether `replay` draws what `run` drew, so that it needs each payload's seed and step.

    Example:
        >>> from dataclasses import dataclass
        >>> import torch
        >>> from gradcomp_lightning import CompressionMethod, GradientCompressor, ops
        >>> from gradcomp_lightning.methods import Codec, Summed
        >>> class Bf16Codec(Codec):
        ...     def __init__(self, shapes, context):
        ...         self.layout = ops.Layout(shapes, device=context.device)
        ...
        ...     def fields(self):
        ...         return {"values": ops.Field(torch.bfloat16, self.layout.size)}
        ...
        ...     def run(self, step):
        ...         x = step.load()  # the gradient plus the residual
        ...         values = x.bfloat16()
        ...         ops.settle(step.source, x.sub_(values))  # the new residual
        ...         yield Summed("values", values)
        ...         step.out.copy_(values)
        >>> @dataclass(frozen=True)
        ... class Bf16(CompressionMethod):
        ...     def codec(self, shapes, context):
        ...         return Bf16Codec(shapes, context)
        >>> compressor = GradientCompressor(Bf16())
        >>> compressor.decompress(compressor.compress(torch.tensor([1.001, 2.0]))).tolist()
        [1.0, 2.0]
    """

    layout: Layout
    keeps_zeros: bool = True
    balances_rows: bool = False
    takes_half: bool = False
    shared_state: tuple[str, ...] = ()
    unsent_state: str | None = None
    sends_changes: bool = False
    splits: bool = False
    replays_seeds: bool = False

    @abstractmethod
    def fields(self) -> dict[str, Field]:
        """Return the dtype and length of everything that one rank sends in a step."""

    @abstractmethod
    def run(self, step: CodecStep) -> Rounds:
        """Yield one message per round. Leave the mean in `step.out`, and the compression error in the residual."""

    def replay(self, step: CodecStep) -> Rounds:
        """Decode a stored payload: the source is zero, there is no state, and the replies are the sender's."""
        return self.run(step)

    def create_state(self) -> dict[str, Tensor]:
        """Allocate what lasts from step to step. The engine saves, restores and rolls it back in place."""
        return {}

    def split_state(self, buffer: Tensor) -> list[Tensor]:
        """Return each tensor's part of a state buffer."""
        return self.layout.views(buffer)

    def check(self, payload: Payload) -> None:
        """Raise ValueError unless this codec could have sent `payload`."""
        check_fields(payload, self.fields())
        check_finite(payload)

    def split(self, payload: Payload) -> list[Payload]:
        """Return each tensor's own payload, which a codec for that tensor alone can replay. Concatenation undoes it."""
        raise NotImplementedError


def check_fields(payload: Payload, fields: dict[str, Field]) -> None:
    if set(payload) != set(fields):
        raise ValueError(f"The payload has the fields {sorted(payload)} in place of {sorted(fields)}.")
    for name, (dtype, length) in fields.items():
        tensor = payload[name]
        if tensor.dtype != dtype or tensor.ndim != 1 or length not in (None, len(tensor)):
            raise ValueError(
                f"The payload's field {name!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, but the method and "
                f"shape call for {'some' if length is None else length} entries of {dtype}."
            )


class WireCodec(Codec):
    """This codec takes one round in one packed format. `replay` only decodes, whatever a subclass does in `run`."""

    takes_half = True

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.layout = wire.layout
        self.keeps_zeros = wire.keeps_zeros
        self.splits = wire.splits

    def fields(self) -> dict[str, Field]:
        return self.wire.fields()

    def message(self, step: CodecStep) -> Packed:
        """Return what `run` sends."""
        return Packed(self.wire, step.source, step.out if step.wants_result else None)

    def run(self, step: CodecStep) -> Rounds:
        yield self.message(step)

    def replay(self, step: CodecStep) -> Rounds:
        yield Packed(self.wire, step.source, step.out)

    def check(self, payload: Payload) -> None:
        check_fields(payload, self.fields())
        self.wire.check(payload)

    def split(self, payload: Payload) -> list[Payload]:
        return self.wire.split(payload)
