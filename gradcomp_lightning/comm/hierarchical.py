"""The hierarchical exchange: it averages exactly inside each machine, and compresses only between machines.

Each rank of a machine runs the codec on its own pieces of the machine's mean (see `engine/divided.py`), and sends their
payloads to the other machines. Of all else, such as dense tensors and the status, each carries an equal share.
"""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.nn.functional import pad

from gradcomp_lightning.comm.exchange import LARGEST_BATCHED_SUM, LinkExchange, pack_rows, unpack_rows
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.engine.exchange import Task
from gradcomp_lightning.engine.zero_rows import bitwise_or
from gradcomp_lightning.methods.codec import Codec, CodecStep, Summed
from gradcomp_lightning.ops import Payload


class MachineLink(Link):
    """A link whose parties are machines. Each rank of a machine carries an equal share of every transfer."""

    def __init__(self, inside: Link, between: Link) -> None:
        super().__init__(between.group, between.device, between.meter)
        self.outbox = between.outbox
        self._machine = inside

    def mean_async(self, tensor: Tensor) -> Task[None]:
        """The mean over all ranks, whether or not those of a machine hold the same."""
        ranks = self._machine.size
        share = self._machine.reduce_scatter(pad(tensor, (0, -len(tensor) % ranks)).div_(ranks))
        yield from super().mean_async(share)
        tensor.copy_(self._machine.all_gather(share).view(-1)[: len(tensor)])

    def _in_shares(self, transfer: Callable[[Tensor], Task[Tensor]], rows: Tensor) -> Task[Tensor]:
        ranks, length = self._machine.size, rows.shape[1]
        share = pad(rows, (0, -length % ranks)).view(len(rows), ranks, -1)[:, self._machine.rank].contiguous()
        received = yield from transfer(share)
        return self._machine.all_gather(received).transpose(0, 1).flatten(1)[:, :length].contiguous()

    def all_gather_async(self, row: Tensor) -> Task[Tensor]:
        """Here and in `all_to_all_async`, all ranks of a machine must pass the same."""
        return (yield from self._in_shares(super().all_gather_async, row))

    def all_to_all_async(self, rows: Tensor) -> Task[Tensor]:
        return (yield from self._in_shares(super().all_to_all_async, rows))


class HierarchicalExchange(LinkExchange):
    """Its `rank` and `world_size` count machines. `dense_bytes` is what would leave a whole machine."""

    def __init__(self, inside: Link, between: Link, kind: str, dense_bytes: float) -> None:
        super().__init__(MachineLink(inside, between), kind, dense_bytes)
        self.machine = self._machine = inside
        self._between = LinkExchange(between, kind, dense_bytes)

    def begin_step(self) -> None:
        self._between.begin_step()

    def average(self, message: Summed) -> Task[None]:
        """Dense gradients, which differ inside a machine."""
        if message.tensor.nbytes <= LARGEST_BATCHED_SUM and message.tensor.numel():
            self._machine.all_reduce(message.tensor.div_(self._machine.size))
        yield from super().average(message)

    def run(self, codec: Codec, step: CodecStep, state: Mapping[str, Tensor]) -> Task[None]:
        yield from self._between.run(codec, step, state)

    def gather_from_each_rank(self, status: Payload) -> Task[Payload]:
        row = pack_rows({name: tensor[None] for name, tensor in status.items()})
        rows = yield from self.link.all_gather_async(self._machine.all_gather(row).view(1, -1))
        return unpack_rows(rows.view(self.world_size * self._machine.size, row.shape[1]), status)

    def all_reduce_or(self, bits: Tensor) -> Task[Tensor]:
        return (yield from super().all_reduce_or(bitwise_or(self._machine.all_gather(bits))))
