"""One part of the model under local steps: its exchange of weight changes, and the outer step."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gradcomp_lightning.engine import Engine, Transaction
from gradcomp_lightning.engine.state import State, save_state
from gradcomp_lightning.sync.outer_step import OuterStep


class Fragment:
    def __init__(
        self, engine: Engine, parameters: Mapping[str, Tensor], agreed: Mapping[str, Tensor], outer: OuterStep
    ) -> None:
        self.engine, self.outer = engine, outer
        self.names = list(engine.slots)
        self._parameters = [parameters[name] for name in self.names]
        self._agreed = [agreed[name] for name in self.names]
        self.velocity = [torch.zeros_like(weight) for weight in self._agreed] if outer.momentum else []
        self.sent: list[Tensor] = []
        """The change that is on its way: agreed weights minus own. Empty if there is none."""
        self._flight: tuple[Transaction, list[Tensor], list[Tensor]] | None = None

    def _own(self) -> list[Tensor]:
        # Through .data, because a graph that is kept for another backward pass checks the parameters' versions.
        return [parameter.data for parameter in self._parameters]

    def _rounded(self) -> list[Tensor]:
        """The agreed weights as half-precision parameters hold them. The rounding is no change that a rank made."""
        return [a.to(p.dtype).to(a.dtype) for a, p in zip(self._agreed, self._parameters, strict=True)]

    def send(self) -> None:
        self.sent = list(torch._foreach_sub(self._rounded(), self._own()))
        self._launch()

    def _launch(self) -> tuple[Transaction, list[Tensor], list[Tensor]]:
        if self._flight is None:
            before, (means, norms) = self.engine.snapshot(), self.outer.propose(self.sent)
            step = self.engine.begin()
            step.submit(dict(zip(self.names, means, strict=True)))
            step.seal(note=norms)
            self._flight = step, means, before
        return self._flight

    def advance(self) -> None:
        if self.sent:
            self._launch()[0].advance()

    def land(self) -> None:
        """Move the agreed weights, and put what this rank has learnt since `send` on top of them."""
        if not self.sent:
            return
        step, means, _ = self._launch()
        step.finish()
        self.outer.apply(means, step.notes, self.velocity)
        for parameter, agreed, sent, shift in zip(self._parameters, self._agreed, self.sent, means, strict=True):
            if parameter.dtype != agreed.dtype:
                sent.add_(shift).sub_(agreed.to(parameter.dtype)).add_((agreed - shift).to(parameter.dtype))
        torch._foreach_sub_(self._agreed, means)
        torch._foreach_sub_(self.sent, means)
        torch._foreach_add_(self._own(), self.sent)
        self.sent, self._flight = [], None

    def adopt_agreed(self) -> None:
        for own, agreed in zip(self._own(), self._agreed, strict=True):
            own.copy_(agreed)

    def forget(self, names: Iterable[str]) -> None:
        """Drop what is unsent of parameters that have been replaced."""
        for name in self.engine.slots.keys() & names:
            if name in self.engine.residuals:
                self.engine.residuals[name].zero_()
            if self.sent:
                self.sent[self.names.index(name)].zero_()

    def abandon(self) -> None:
        if self._flight is not None:
            self._flight[0].finish()
        self.sent, self._flight = [], None
        for velocity in self.velocity:
            velocity.zero_()

    def engine_state(self) -> State:
        """The state from before the change that is on its way. A resumed run sends that change again."""
        if self._flight is None:
            return save_state([self.engine])
        now = self.engine.snapshot()
        self.engine.restore(self._flight[2])
        try:
            return save_state([self.engine])
        finally:
            self.engine.restore(now)
