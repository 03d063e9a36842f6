"""Follows FSDP2's backward pass, and hands each module's sharded gradients to an averager while the pass goes on.

FSDP's all-reduce hook tells us that a module has been reduced inside the replica. It runs on a side stream, before
`.grad` is set. So we take the gradients when the backward pass of the next module starts, on the model's stream.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.ops import primitives
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.sync.fsdp2.internals import ShardedModel
from gradcomp_lightning.torch_compat import backward_id, local_shard


class Driver(Protocol):
    """A pass that counts is `_begin_pass`, `_step` and `_after_pass`. All but the last run in `_timing` blocks."""

    def _gradient_averager(self) -> GradientAverager | None:
        """What averages this pass's gradients. None: they stay in the replica."""

    def _timing(self, first: bool, last: bool, nbytes: int) -> AbstractContextManager[None]: ...

    def _loss_scale(self) -> Tensor | None: ...

    def _begin_pass(self) -> None: ...

    def _step(self) -> None:
        """Every `.grad` is final."""

    def _after_pass(self) -> None: ...


@dataclass
class _Pass:
    """A backward pass that counts. Modules are known by their index in `ShardedModel.names_by_module`."""

    reductions: Counter[int] = field(default_factory=Counter)
    """How often FSDP has reduced each module, in the order in which it last did."""
    streams: set[torch.Stream] = field(default_factory=set)
    """Those on which FSDP writes the gradients."""
    begun: bool = False
    averager: GradientAverager | None = None
    complete: int = 0
    """How many modules, in the agreed order, have their gradients."""
    submitted: int = 0
    group_ends: set[int] = field(default_factory=set)
    """The values of `complete` at which one of the engine's groups can start."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Those that were submitted."""
    norms: list[Tensor] = field(default_factory=list)
    late: list[str] = field(default_factory=list)
    """The parameters of modules that FSDP reduced again after we had submitted them."""


def _zero_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype)


class ShardedGradients:
    """Switches off FSDP's all-reduce between replicas, and tells `driver` of each backward pass.

    Modules are submitted in one order on all ranks, so a replica may leave some unused. The first pass shows that
    order, and how often any replica reduces each module, and so it submits everything at its end.
    """

    def __init__(self, sharded: ShardedModel, driver: Driver) -> None:
        self._sharded, self._driver = sharded, driver
        self._names = sharded.names_by_module
        self._order = [module for module in reversed(range(len(self._names))) if self._names[module]]
        self._nbytes = [sum(local_shard(sharded.parameter(name)).nbytes for name in names) for names in self._names]
        self._most_reductions: Counter[int] | None = None
        self._shards = Link(sharded.shards, sharded.device)
        self._pass = _Pass()
        self.accumulating = False
        sharded.take_over(self._before_module, self._reduced, self._after_backward)

    def remove(self) -> None:
        self._sharded.give_back()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.accumulating = self.accumulating, True
        try:
            yield
        finally:
            self.accumulating = before

    @torch.no_grad()
    def before_forward(self) -> None:
        """If an error has cut a backward pass short, end its transfers, so that the replicas' collectives pair up."""
        if backward_id() >= 0:  # Activations are being recomputed.
            return
        if averager := self._driver._gradient_averager():
            averager.leaf_of = self._sharded.gathered
        broken, self._pass = self._pass, _Pass()
        if broken.averager is not None:
            rest = {name: p for name, p in self._sharded.parameters.items() if name not in broken.gradients}
            names = [name for module in self._order for name in self._names[module] if name in rest]
            broken.averager.submit({name: local_shard(_zero_gradient(rest[name])) for name in names}, {})
            broken.averager.finish()

    @property
    def _counts(self) -> bool:
        return not self.accumulating and self._sharded.reduces_between_replicas

    def _reduced(self, module: int) -> None:
        current = self._pass
        if not self._counts:
            return
        current.reductions[module] = current.reductions.pop(module, 0) + 1
        if self._sharded.device.type != "cpu":
            current.streams.add(torch.accelerator.current_stream(self._sharded.device))
        for name in self._names[module]:
            if name in current.gradients and name not in current.late:
                current.late.append(name)
                self._sharded.parameter(name).grad = None  # FSDP must not add to what the engine is working on.

    @torch.no_grad()
    def _before_module(self) -> None:
        current, most = self._pass, self._most_reductions
        if not current.begun and (averager := self._driver._gradient_averager()):
            averager.before_backward()
        if most is None:
            return
        for module in self._order[current.complete :]:
            if current.reductions[module] < max(most[module], 1):
                return
            with self._driver._timing(not current.begun, False, self._nbytes[module]):
                self._begin(current)
                current.complete += 1
                # Submitting makes the model wait for the latest reduce-scatter, so it must be worth it.
                if current.complete in current.group_ends:
                    self._submit(current)

    @torch.no_grad()
    def _after_backward(self) -> None:
        if not self._counts:
            return
        current, self._pass = self._pass, _Pass()
        nbytes = sum(self._nbytes[module] for module in self._order[current.complete :])
        with self._driver._timing(not current.begun, True, nbytes):
            self._begin(current)
            if current.averager is not None:
                current.complete = len(self._order)
                self._submit(current)
                self._finish(current, current.averager)
            self._learn_from(current)
            self._driver._step()
        self._driver._after_pass()

    def _begin(self, current: _Pass) -> None:
        if current.begun:
            return
        current.begun = True
        self._driver._begin_pass()
        if averager := self._driver._gradient_averager():
            averager.begin(self._driver._loss_scale())
            # Only the status tells us of the parameters that other replicas have used.
            averager.transaction.gathers_status = True
            places = {name: place for place, module in enumerate(self._order, 1) for name in self._names[module]}
            current.group_ends = {max(map(places.__getitem__, group.names)) for group in averager.engine.groups}
            current.averager = averager

    def _submit(self, current: _Pass) -> None:
        assert current.averager is not None
        for stream in current.streams:
            torch.accelerator.current_stream(self._sharded.device).wait_stream(stream)
        names = [name for module in self._order[current.submitted : current.complete] for name in self._names[module]]
        current.submitted = current.complete
        shards, unused = {}, {}
        for name in names:
            parameter = self._sharded.parameter(name)
            if parameter.grad is None:
                unused[name] = False
            current.gradients[name] = _zero_gradient(parameter) if parameter.grad is None else parameter.grad
            shards[name] = local_shard(current.gradients[name])
        if shards and current.averager.transaction.scale is not None:
            current.norms.append(primitives.norms(list(shards.values())))
        current.averager.submit(shards, unused)

    def _finish(self, current: _Pass, averager: GradientAverager) -> None:
        transaction, parameters = averager.transaction, self._sharded.parameters
        if current.norms:  # An overflow in any shard skips the step, so every shard must know of it.
            transaction.watch(self._shards.all_reduce(torch.cat(current.norms).sum()))
        averager.finish()
        late = {name: gradient for name in current.late if (gradient := parameters[name].grad) is not None}
        averager.link.mean_all(map(local_shard, late.values()))  # As FSDP itself would. It happens once.
        for name, gradient in late.items():
            local_shard(current.gradients[name]).add_(local_shard(gradient))
        unused = transaction.unused_everywhere
        flags = torch.stack(list(unused.values())).tolist() if unused else []  # Only then does the host wait.
        dropped = {name for name, flag in zip(unused, flags, strict=True) if flag and name not in late}
        for name in (*unused, *current.late):
            parameters[name].grad = None if name in dropped else current.gradients[name]

    def _learn_from(self, current: _Pass) -> None:
        if self._most_reductions is None:
            seen = [module for module in current.reductions if self._names[module]]
            order = list(dict.fromkeys(seen + self._order))
            counts = [current.reductions[module] for module in range(len(self._names))]
            replicas = Link(self._sharded.replicas, self._sharded.device)
            everyone = replicas.all_gather(torch.tensor(order + counts, device=self._sharded.device))
            self._order = everyone[0, : len(order)].tolist()
            self._most_reductions = Counter(dict(enumerate(everyone[:, len(order) :].amax(0).tolist())))
        self._most_reductions |= current.reductions
