"""How messages reach the other ranks."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from gradcomp_lightning.engine.stats import Meter
from gradcomp_lightning.engine.zero_rows import bitwise_or
from gradcomp_lightning.methods.codec import Codec, CodecStep, Gathered, Message, Packed, Rounds, Scattered, Summed
from gradcomp_lightning.ops import Payload

ANY_RANK = "any_rank"
"""The field of a status of which only the bitwise or over the ranks matters."""


class Work(Protocol):
    """A transfer under way, as `torch.distributed` returns it."""

    def wait(self) -> Any: ...


class Machine(Protocol):
    """The blocking collectives among the ranks of one machine."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor, op: str = "SUM") -> Tensor: ...

    def reduce(self, tensor: Tensor, target: int) -> None: ...

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor: ...

    def all_to_all_uneven(self, out: Tensor, sent: Tensor, out_sizes: list[int], sent_sizes: list[int]) -> None: ...


type Task[T] = Generator[Work, None, T]
"""A computation that queues a transfer, yields it, and is resumed once the transfer is complete."""


def complete[T](task: Task[T]) -> T:
    """Run `task` to its end, waiting for each transfer."""
    try:
        while True:
            next(task).wait()
    except StopIteration as done:
        return done.value


class _AllOf(list[Work]):
    def wait(self) -> None:
        for work in self:
            work.wait()


def together(tasks: Sequence[Task[Any]]) -> Task[list[Any]]:
    """Run tasks side by side, so that their transfers leave together. Return their results."""
    results: dict[int, Any] = {}
    while True:
        works = _AllOf()
        for index, task in enumerate(tasks):
            try:
                works += [] if index in results else [next(task)]
            except StopIteration as done:
                results[index] = done.value
        if not works:
            return [results[index] for index in range(len(tasks))]
        yield works


class Exchange:
    """Carries a codec's messages. This one is for a single process; those in `comm` reach other ranks over a link.

    A single process counts its payloads as sent, so that ratios stay defined.
    """

    rank = 0
    world_size = 1
    machine: Machine | None = None
    """The ranks with which this one divides the codec's work."""
    holds_shards = False
    """Whether those hold other shards of the same tensors, and not whole tensors to be averaged with ours."""

    def __init__(self, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()

    def begin_step(self) -> None:
        """A transaction starts."""

    def flush(self) -> None:
        """Start the transfers that tasks have queued. Waiting for one of them does so too."""

    def average(self, message: Summed) -> Task[None]:
        self.meter.add(sent_bytes=message.tensor.nbytes)
        yield from ()

    def gather(self, payload: Payload) -> Task[Payload]:
        self.meter.add(sent_bytes=sum(tensor.nbytes for tensor in payload.values()))
        yield from ()
        return {name: tensor[None] for name, tensor in payload.items()}

    def scatter(self, rows: Payload) -> Task[Payload]:
        """Send row i of each field to rank i, and return the rows that were sent to us."""
        yield from ()
        return rows

    def gather_status(self, status: Payload) -> Task[Payload]:
        """All-gather what the engine itself has to say of a step. Alone, that costs nothing.

        The field `ANY_RANK` may come back as a single row: the bitwise or of all ranks'.
        """
        yield from ()
        return {name: tensor[None] for name, tensor in status.items()}

    def any_rank(self, bits: Tensor) -> Tensor:
        """The bitwise or of all ranks' bytes. It waits for the transfer."""
        return bitwise_or(complete(self.gather_status({ANY_RANK: bits}))[ANY_RANK])

    def average_packed(self, message: Packed) -> Task[None]:
        payloads = yield from self.gather(message.wire.encode(message.source, message.seed))
        if message.out is not None:
            message.wire.decode(payloads, message.out)

    def run(self, codec: Codec, step: CodecStep, state: Mapping[str, Tensor]) -> Task[None]:
        """Take one step of a codec that keeps `state`."""
        yield from self.carry(codec.run(step), None if step.in_place else step.out)

    def _average_part(self, message: Summed | Packed, borrowed: Tensor | None) -> Task[None]:
        if isinstance(message, Packed):
            yield from self.average_packed(message)
        elif borrowed is not None and message.tensor.untyped_storage() is borrowed.untyped_storage():
            copy = message.tensor.clone()
            yield from self.average(Summed(message.name, copy))
            message.tensor.copy_(copy)
        else:
            yield from self.average(message)

    def carry(self, rounds: Rounds, borrowed: Tensor | None = None) -> Task[None]:
        """Run a codec's rounds to their end. The memory of `borrowed` is not the codec's during a transfer."""
        reply: dict[str, Tensor] | None = None
        while True:
            try:
                message: Message = rounds.send(reply)
            except StopIteration:
                return
            reply = None
            if isinstance(message, Gathered):
                reply = yield from self.gather(message.payload)
            elif isinstance(message, Scattered):
                reply = yield from self.scatter(message.payload)
            else:
                parts = message if isinstance(message, list) else [message]
                yield from together([self._average_part(part, borrowed) for part in parts])
