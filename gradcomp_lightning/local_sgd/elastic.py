"""Local SGD among machines that come and go, and that differ in speed.

The schedule of the fragments counts ticks, not steps. A machine takes the next tick after any of its updates at which
the last tick's transfers have arrived, and until then it goes on training. So the slowest machine or the link sets the
length of a round, and no machine waits for it.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.local_sgd.fragment import Fragment
from gradcomp_lightning.local_sgd.global_model import History
from gradcomp_lightning.local_sgd.rounds import delay_of


class ElasticRounds(LocalSGD):
    """Its driver calls `tick` or `last_round` right after an update, and `regroup` when the machines change."""

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, Tensor], link: Link, config: CompressionConfig
    ) -> None:
        super().__init__(module, parameters, link, config)
        self._undo: list[tuple[str, Tensor, Tensor]] = []
        """The shared tensors that the latest tick has changed: their parameter's name, each, and its earlier value."""

    @property
    def delay(self) -> int:
        """Each hop has a tick of its own, so that no tick waits for the other machines."""
        hops = max(1 + (self.link.size > 2), *(engine.hops for engine in self.engines))
        return min(max(delay_of(self.config), hops), self.config.local_steps)

    @property
    def is_consolidated(self) -> bool:
        """The other machines evaluate and save at other times, so there is nothing that they could do together."""
        return True

    @property
    def copy_kinds(self) -> set[str]:
        """The kinds of the optimizers' state that are copies of the weights."""
        self._inner.copies()
        return self._inner.copy_kinds

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        self._before_training()
        self.take_in_writes()
        if not self.model.replicas_diverged:
            self.model.copy_local_to_global(self.parameters)
            self.model.replicas_diverged = True
        self.model.count_step()
        self._steps += 1
        super().before_update(optimizer)

    def take_in_writes(self) -> None:
        self._view.collect_edits()
        self._catch_up()
        self._take_in(self.model.detector.scan(self.parameters))

    def _shared_tensors(self, fragment: Fragment) -> list[tuple[str, Tensor]]:
        kinds = [tensors for kind, tensors in fragment.outer_state.items() if kind not in self._outer.rank_state]
        kinds.append([self.model.weights[name] for name in fragment.names])
        return [pair for tensors in kinds for pair in zip(fragment.names, tensors, strict=True)]

    def shared_tensors(self) -> list[Tensor]:
        """All that a machine must fetch in order to take part: the outer optimizer's state, and the global weights."""
        return [tensor for fragment in self.fragments for _, tensor in self._shared_tensors(fragment)]

    def _remember(self, fragments: Sequence[Fragment]) -> None:
        self._undo = [(name, t, t.clone()) for fragment in fragments for name, t in self._shared_tensors(fragment)]

    @torch.no_grad()
    def undo(self) -> None:
        """Take back what the latest tick did to the global weights. The local ones keep it, so nothing is lost."""
        self.model.store.wait()
        for name, tensor, before in self._undo:
            if not self.model.histories[name].cancelled:
                tensor.copy_(before)
        self._undo = []

    @torch.no_grad()
    def tick(self, number: int, shares: Sequence[float]) -> None:
        """Take a step of the schedule, in which each machine has its share of the mean. If it fails, `undo` it."""
        delay = self.delay
        self._remember([fragment for fragment, age in self._ages(number) if fragment.is_due(age, delay)])
        self._run_schedule(number, shares)
        if corrected := list(self.model.corrections):
            self.model.apply_corrections(corrected, self._inner.copies)
            self.model.detector.accept(corrected)
        self.model.store.wait()  # A handover reads the global weights next.

    @torch.no_grad()
    def last_round(self, shares: Sequence[float]) -> None:
        """Leave all machines' training in the global and the local weights. If it fails, `undo` it."""
        self._remember(self.fragments)
        self._merge(self._inner.copies, shares)
        self.model.replicas_diverged = True

    @torch.no_grad()
    def equalize(self) -> None:
        """Take the first machine's parameters, its optimizers' copies of them and its buffers, where any has others."""
        self._take_from_first([*self.model.weights.values(), *self._others().values(), *self.buffers()])
        self.drop_own_training()
        self._take_from_first(list(self._agreed_copies().values()))

    def _take_from_first(self, tensors: list[Tensor]) -> None:
        self.link.broadcast_all(itertools.compress(tensors, self.model.differing(tensors)))

    @torch.no_grad()
    def drop_own_training(self) -> None:
        """The local weights become the global ones."""
        copies = self._inner.copies()
        for name, weight in self.model.weights.items():
            self.model.set_local(name, weight, copies)
            self.model.histories[name].load(History().to_tensor())
        for fragment in self.fragments:
            fragment.clear_residuals(fragment.names)
        self.model.corrections.clear()
        self.model.detector.accept(self.parameters)

    @torch.no_grad()
    def regroup(self, link: Link, tick: int) -> None:
        """Go on from `tick` with other machines. What was in flight is still in the local weights."""
        self._undo = []
        self.rebind(link)
        for fragment in self.fragments:
            fragment.start_over(rounds=tick // self.config.local_steps)
