"""Runs the real code of a config in one process, with no model and no cluster, to learn its time and its bytes."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gradcomp_lightning.comm.echo import EchoLink
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.engine.device import Moment
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.torch_compat import local_shard

# In the first steps kernels are compiled, tables are built, and the optimizer is probed.
_FIRST_STEPS, _TIMED_STEPS = 3, 3


class Rehearsal(NamedTuple):
    """A step of one rank."""

    seconds: float
    """Of compression's own work."""
    bytes_sent: float
    hops: int


def start(module: nn.Module, link: Link, config: CompressionConfig) -> tuple[LocalSGD | GradientAverager, Optimizer]:
    """What a driver would set up, with AdamW."""
    parameters, optimizer = dict(module.named_parameters()), torch.optim.AdamW(module.parameters(), fused=True)
    local = config.local_steps > 1
    averager = LocalSGD(module, parameters, link, config) if local else GradientAverager(parameters, link, config)
    averager.note_optimizer(optimizer)
    return averager, optimizer


@torch.no_grad()
def step(averager: LocalSGD | GradientAverager, optimizer: Optimizer, update: Callable[[], object]) -> None:
    """What a driver would do in a step. The parameters must have gradients."""
    averager.before_forward()
    if isinstance(averager, LocalSGD):
        averager.step()
    else:
        averager.begin(None)
        for name, parameter in reversed(list(averager.parameters.items())):
            assert parameter.grad is not None
            averager.submit({name: local_shard(parameter.grad)}, {})
        averager.finish()
    averager.before_update(optimizer)
    update()
    averager.after_update(optimizer)


def rehearse(config: CompressionConfig, infos: Sequence[TensorInfo], parties: int, device: torch.device) -> Rehearsal:
    """The mean over a round, on random parameters and gradients of these shapes, as one of so many `parties`."""
    generator, link = torch.Generator(device).manual_seed(0), EchoLink(parties, device)
    module = nn.ParameterList(torch.empty(info.shape, dtype=info.dtype, device=device) for info in infos)
    for parameter in module:
        parameter.data.normal_(0, 0.02, generator=generator)
        parameter.grad = torch.empty_like(parameter)
    averager, optimizer = start(module, link, config)
    moments: list[Moment] = []

    def update() -> None:
        moments.append(Moment(device))
        optimizer.step()
        moments.append(Moment(device))

    def timed_step() -> float:
        for parameter in module:
            parameter.grad.normal_(generator=generator)
        moments[:] = [Moment(device)]
        step(averager, optimizer, update)
        return Moment(device).seconds_since(moments[0]) - moments[2].seconds_since(moments[1])

    period = config.local_steps
    for _ in range(_FIRST_STEPS + period - 1):
        timed_step()
    steps, before = period * math.ceil(_TIMED_STEPS / period), link.meter.sent_bytes
    seconds = [timed_step() for _ in range(steps)]
    mean = min(seconds) if period == 1 else statistics.fmean(seconds)
    return Rehearsal(mean, (link.meter.sent_bytes - before) / steps, max(engine.hops for engine in averager.engines))
