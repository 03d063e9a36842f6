"""The exchange over `torch.distributed`: all-reduce for sums, all-gather for packed payloads."""

import torch
import torch.distributed as dist
from torch import Tensor

from gradcomp_lightning.engine.exchange import Exchange, Waits
from gradcomp_lightning.methods.codec import Summed
from gradcomp_lightning.ops import Payload, round_up

# Renamed in torch 2.13, where the old name warns.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def ring_bytes(nbytes: int, ranks: int) -> float:
    """What a rank sends in a ring all-reduce. A single rank counts the payload itself, so that ratios stay defined."""
    return 2 * (ranks - 1) / ranks * nbytes if ranks > 1 else nbytes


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


class GatherExchange(Exchange):
    """Every rank receives every rank's payload."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.rank, self.world_size = group, group.rank(), group.size()

    def average(self, message: Summed) -> Waits[None]:
        tensor = message.tensor
        if not tensor.numel():  # gloo aborts on an empty collective
            return
        self.bytes_sent += ring_bytes(tensor.nbytes, self.world_size)
        # Dividing first, as DDP does, keeps a half-precision sum from overflowing.
        yield dist.all_reduce(tensor.div_(self.world_size), group=self.group, async_op=True)

    def gather(self, payload: Payload) -> Waits[Payload]:
        own = pack_rows({name: tensor[None] for name, tensor in payload.items()})
        rows = own.new_empty(self.world_size, own.shape[1])
        if own.numel():
            self.bytes_sent += (self.world_size - 1) * own.numel()
            yield _all_gather(rows.view(-1), own.view(-1), group=self.group, async_op=True)
        return unpack_rows(rows, payload)
