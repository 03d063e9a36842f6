"""What a config costs in memory. "auto" offloads by it, and `gradcomp check` prints it.

The tests hold these formulas to a count of the real code's allocations on meta tensors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.engine.group import group_capacity
from gradcomp_lightning.engine.transaction import fewest_stages
from gradcomp_lightning.local_sgd.rounds import fragment_count
from gradcomp_lightning.methods import EF21, NoCompression
from gradcomp_lightning.tuning.cost_model import payload_bytes

USABLE = 0.9
"""The share of a card that tensors can fill. The rest goes to fragmentation, NCCL and the libraries' workspaces."""
# A codec's temporaries, in units of its group.
_WORK = 1.3
# Beside a bf16 residual, the groups in flight hold their sums in fp32.
_IN_FLIGHT_BYTES = 2**29
# Every-step compression keeps a copy of a state of up to this size, to take back a gradient that was not applied.
_COPIED_BYTES = 2**26


class Memory(NamedTuple):
    """The bytes that a rank needs beyond plain training."""

    device: float
    """At the peak of training."""
    held: float
    """The part of that which stays from step to step."""
    host: float = 0.0


def extra_memory(config: CompressionConfig, infos: Sequence[TensorInfo], replicas_per_machine: int = 1) -> Memory:
    """The memory of a rank on a GPU. `infos` are its parameters, or under FSDP2 its shards of them.

    `replicas_per_machine` divide the codec's state among them, if there are several machines.
    """
    sizes = [math.prod(info.shape) for info in infos]
    copy, largest = 4 * sum(sizes), 4 * max(sizes)
    group = min(copy, 4 * group_capacity(sum(sizes), torch.device("cuda"), 2)[0])
    if config.method.whole_model:
        group = copy
    state = sum(size * _state_bytes(config, info) for size, info in zip(sizes, infos, strict=True))
    payload = sum(payload_bytes(config.method_for(info.name), info.shape, torch.float32) for info in infos)
    if config.local_steps > 1:
        fragment = copy if config.method.whole_model else max(1.1 * copy / fragment_count(config.local_steps), largest)
        held = copy + state + 3 * fragment + group
        return Memory(held + 3 * fragment, held)
    scratch = group if all(info.dtype == torch.float32 for info in infos) else max(group, largest)
    held = state * (2 if state <= _COPIED_BYTES else 1) + scratch * bool(state)
    work = _WORK * group if config.residual_type == torch.float32 else max(_WORK * group, min(copy, _IN_FLIGHT_BYTES))
    return Memory(held + work + 2 * payload / fewest_stages(copy, 1) * bool(state), held)


def _state_bytes(config: CompressionConfig, info: TensorInfo) -> int:
    """For each entry of a tensor."""
    method = config.method_for(info.name)
    if isinstance(method, EF21):
        return 12
    has_residual = config.decay_for(method) and not isinstance(method, NoCompression)
    return config.residual_type.itemsize if has_residual else 0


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
