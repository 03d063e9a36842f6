"""A stand-in for NCCL in one process. As on a communicator, waiting for a collective waits for all earlier ones.

Every other rank is taken to hold this rank's data.
"""

import types
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.integrations.loops import set_launch_variables
from tests.ranks import on_ranks


@dataclass
class Trace:
    """Time is counted in forward passes."""

    now: int = 0
    collectives: list = field(default_factory=list)

    def clock(self, module):
        def tick(*_):
            self.now += 1

        module.register_forward_hook(tick)
        return module


class Collective(dist.Work):
    def __init__(self, group, name, tensors):
        super().__init__()
        self.group, self.name, self.tensors = group, name, tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.started, self.awaited = group.trace.now, None
        group.trace.collectives.append(self)
        group.queue.append(self)

    def wait(self, timeout=None):
        while self.awaited is None:
            self.group.queue.pop(0).awaited = self.group.trace.now
        return True

    def get_future(self):
        self.wait()
        (future := torch.futures.Future()).set_result(self.tensors)
        return future

    @property
    def blocks(self):
        """Whether it was waited for with no forward pass since its start."""
        return self.awaited == self.started


class OrderedGroup(dist.ProcessGroup):
    def __init__(self, trace, store, rank, size):
        super().__init__(rank, size)
        self.trace, self.store, self.queue = trace, store, []

    def getBackendName(self):
        return "ordered"

    def setGroupName(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def get_group_store(self):
        return self.store

    def _get_backend(self, device):
        return types.SimpleNamespace(options=types.SimpleNamespace(_timeout=timedelta(minutes=1)))

    def _get_sequence_number_for_group(self):
        return sum(collective.group is self for collective in self.trace.collectives)

    def allreduce(self, tensors, options=None):
        if options is None or options.reduceOp == dist.ReduceOp.SUM:
            tensors[0].mul_(self.size())
        return Collective(self, "all-reduce", tensors)

    def broadcast(self, tensors, options=None):
        return Collective(self, "broadcast", tensors)

    def barrier(self, opts=None):
        return Collective(self, "barrier", [])

    def allgather(self, outputs, inputs, options=None):
        for output in outputs[0]:
            output.copy_(inputs[0])
        return Collective(self, "all-gather", inputs)

    gather = allgather

    def all_gather_single(self, output, tensor, options=None):
        return self.allgather([output.view(self.size(), *tensor.shape)], [tensor])

    def all_to_all_single(self, output, tensor, *_):
        output.view(self.size(), -1).copy_(tensor.view(self.size(), -1)[self.rank()])
        return Collective(self, "all-to-all", [tensor])

    def reduce_scatter_single(self, output, tensor, options=None):
        output.copy_(tensor.view(self.size(), *output.shape)[self.rank()])
        if options is None or options.reduceOp == dist.ReduceOp.SUM:
            output.mul_(self.size())
        return Collective(self, "reduce-scatter", [tensor])

    _reduce_scatter_base = reduce_scatter_single
    _allgather_base, alltoall_base = all_gather_single, all_to_all_single  # before torch 2.13


def on_ordered_ranks(function, ranks):
    """What `function(trace)` returns, as rank 0 of that many."""

    def run(_):
        dist.destroy_process_group()
        trace = Trace()
        dist.Backend.register_backend(
            "ordered", lambda store, rank, size, _: OrderedGroup(trace, store, rank, size), devices=["cpu"]
        )
        dist.init_process_group("ordered", store=dist.HashStore(), rank=0, world_size=ranks)
        set_launch_variables(0, ranks, "cpu")
        return function(trace)

    return on_ranks(run, 1)[0]
