"""What a config costs in memory. "auto" offloads by it, and `gradcomp check` prints it.

The tests hold these formulas to a count of the real code's allocations on meta tensors.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.engine.group import plan_groups
from gradcomp_lightning.engine.transaction import fewest_stages
from gradcomp_lightning.local_sgd.offload import BUFFERS, SMALLEST_OFFLOADED, offload_tile
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.local_sgd.rounds import delay_of, fragment_count, piece_entries, split_into_fragments
from gradcomp_lightning.methods import EF21, CompressionMethod, NoCompression, PowerSGD
from gradcomp_lightning.ops import Shape
from gradcomp_lightning.tuning.cost_model import encoded_bytes

USABLE = 0.9
"""The share of a card that tensors can fill. The rest goes to fragmentation, NCCL and the libraries' workspaces."""
# A codec's temporaries, in units of its group, and of a large tensor that is a group of its own.
_WORK, _WORK_ALONE = 1.3, 0.6
# Where a machine's ranks divide a group, each holds its own part, another's, and the temporaries.
_OWNER_COPIES = 3
# Beside a bf16 residual, the groups in flight hold their sums in fp32.
_IN_FLIGHT_BYTES = 2**29
# Every-step compression keeps a copy of a state of up to this size, to take back a gradient that was not applied.
_COPIED_BYTES = 2**26
# Under FSDP2, the whole matrices of the groups in flight.
_GATHERED_BYTES = 5 * 2**25
# The temporaries of an outer step and its codec: so many of its piece, and the filters that whiten it.
_PIECE_COPIES, _SMALL_BYTES = 2.5, 2**26
# Where a machine's ranks divide the codec: the whole residual of the piece.
_SHARING_COPIES = 0.5
# A payload on the link is held as it was encoded, as it is sent, and as it arrives. Two ranks' gather holds the most.
_PAYLOAD_COPIES = 6


class Memory(NamedTuple):
    """The bytes that a rank needs beyond plain training."""

    device: float
    """At the peak of training."""
    held: float
    """The part of that which stays from step to step."""
    host: float = 0.0
    """Pinned. torch rounds each such allocation up to a power of two."""


def extra_memory(
    config: CompressionConfig, infos: Sequence[TensorInfo], replicas_per_machine: int = 1, shards: int = 1
) -> Memory:
    """The memory of a rank on a GPU. `infos` are its parameters, or under FSDP2 its part of them, as one of `shards`.

    `replicas_per_machine` divide the codec's state among them, if there are several machines.
    """
    local = config.local_steps > 1
    if local:
        config = dataclasses.replace(config, residual_dtype=OuterOptimizer.from_config(config).residual_dtype)
    state = sum(_state_bytes(config, info) for info in infos)
    owners = 1 if config.method.whole_model else replicas_per_machine
    payload = sum(encoded_bytes(config.method_for(info.name), info.shape, torch.float32) for info in infos)
    return (_of_local_steps if local else _of_every_step)(config, infos, state, payload, owners, shards)


def _of_every_step(
    config: CompressionConfig, infos: Sequence[TensorInfo], state: float, payload: float, owners: int, shards: int
) -> Memory:
    """The codec's `state`, a buffer for one group, and the temporaries of the groups in flight."""
    wholes = [info._replace(shape=(shards, *info.shape)) for info in infos]
    plans = plan_groups(wholes, {info.name: config.method for info in infos}, torch.device("cuda"), 2, shards)
    groups = [(4 * sum(math.prod(info.shape) for info in plan) / shards, plan) for _, plan in plans]
    copy, largest = sum(nbytes for nbytes, _ in groups), max(nbytes for nbytes, _ in groups)
    # A group of one fp32 tensor is encoded where it lies.
    staged = max((nbytes for nbytes, plan in groups if len(plan) > 1 or plan[0].dtype != torch.float32), default=0)
    held = state / owners * (2 if state / owners <= _COPIED_BYTES else 1) + staged * (owners == 1)
    work = max(_WORK * staged, _WORK_ALONE * largest) if owners == 1 else _OWNER_COPIES * largest / owners
    if state and config.residual_type != torch.float32:
        work = max(work, min(copy, _IN_FLIGHT_BYTES))
    gathered = min(copy, _GATHERED_BYTES) * (shards > 1)
    return Memory(held + work + gathered + 2 * payload / fewest_stages(int(copy), 1), held)


def _of_local_steps(
    config: CompressionConfig, infos: Sequence[TensorInfo], state: float, payload: float, owners: int, shards: int
) -> Memory:
    """The global weights and the codec's `state`, and for each fragment on the link a second copy of both."""
    sizes, period, delay = [math.prod(info.shape) for info in infos], config.local_steps, max(delay_of(config), 1)
    runs = split_into_fragments(list(infos), 1 if config.method.whole_model else fragment_count(period))
    fragments = sorted((4 * sum(math.prod(info.shape) for info in run) for run in runs), reverse=True)
    copy, fragment = sum(fragments), fragments[0]

    def started_within(steps: int) -> int:
        return sum(fragments[: math.ceil(steps * len(fragments) / period)])

    piece = min(max(4 * piece_entries(sum(sizes) * shards) / shards, 4 * max(sizes)), fragment)
    piece, on_link = copy if config.method.whole_model else piece, started_within(delay) / copy
    stored = (copy + state / owners) * (1 + on_link)
    payloads = _PAYLOAD_COPIES * payload / owners * on_link
    held: float = copy if config.outer_momentum else 0
    work = (_PIECE_COPIES + _SHARING_COPIES * (owners > 1)) * piece + _SMALL_BYTES
    if not config.offload:
        held += payloads + stored + started_within(delay - 1)  # A mean may arrive before it is due.
        # The corrections of the fragment that has finished, and of the one that starts, wait for the update.
        return Memory(held + fragment + max(fragment + piece / 2, work), held)
    small = 4 * sum(size for size in sizes if size < SMALLEST_OFFLOADED)
    held += 4 * BUFFERS * offload_tile(sum(sizes)) + small * stored / copy
    pinned = 4 * sum(2 ** (size - 1).bit_length() for size in sizes if size >= SMALLEST_OFFLOADED)
    # The work peaks while the pieces are encoded, before their payloads are copied for the link.
    peak = held + max(work + payloads / 3, payloads + piece)
    return Memory(peak, held + payloads, (stored + 2 * fragment) * pinned / copy)


def _state_bytes(config: CompressionConfig, info: TensorInfo) -> int:
    method, entries = config.method_for(info.name), math.prod(info.shape)
    if isinstance(method, EF21):
        return 12 * entries
    has_residual = config.decay_for(method) and not isinstance(method, NoCompression)
    return config.residual_type.itemsize * entries * bool(has_residual) + _warm_start_bytes(method, info.shape)


@functools.cache
def _warm_start_bytes(method: CompressionMethod, shape: Shape) -> int:
    """Low rank keeps the shorter factor in fp32, and for each row and column a bf16 scale and its place."""
    chosen = method.for_tensor(shape, torch.float32) if isinstance(method, PowerSGD) else None
    if not isinstance(chosen, PowerSGD):
        return 0
    return sum(4 * chosen.rank_for(*matrix) * min(matrix) + 10 * sum(matrix) for matrix in chosen.matrices_of(shape))


def lacks_room(config: CompressionConfig, running: CompressionConfig, infos: Sequence[TensorInfo], link: Link) -> bool:
    """Whether this rank's GPU is too small to go on with `config` in place of `running`. It is false for a CPU.

    Call it after some steps, so that the peak so far includes the activations and the optimizer's state.
    """
    if link.device.type != "cuda":
        return False
    replicas = link.inside.size if link.inside else 1
    plain = torch.cuda.max_memory_allocated(link.device) - extra_memory(running, infos, replicas).held
    ours = torch.cuda.mem_get_info(link.device)[0] + torch.cuda.memory_reserved(link.device)
    return plain + extra_memory(config, infos, replicas).device > USABLE * ours
