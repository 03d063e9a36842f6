"""Every-step compression: averaging a model's gradients in each backward pass, for DDP and FSDP2 alike."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import exchange_over
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Engine, TensorInfo, Transaction
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.masks import REPORT_BITS, GradientMasks
from gradcomp_lightning.engine.state import State, load_state, save_state
from gradcomp_lightning.needs import Need, needs_of
from gradcomp_lightning.optimizer_hooks import has_own_step, parameters_of
from gradcomp_lightning.sync.applied import AppliedGradients
from gradcomp_lightning.sync.hook_zeros import HookZeros
from gradcomp_lightning.torch_compat import backward_id, is_dtensor, local_shard, version_of
from gradcomp_lightning.tuning.health import EveryStepHealth

# In a tensor's report, above the bits of the masks: whether its hooks have zeroed further entries, and any new need.
_MASK_GREW, _NEED_SHIFT = 1 << REPORT_BITS, REPORT_BITS + 1
_REASONS = {
    Need.WEAK_DIRECTIONS: "Muon needs the weak directions of a gradient too, so its matrices",
    Need.NO_DELAY: "SGD needs its full momentum on vectors and thin matrices, so those",
}


class GradientAverager(Averager):
    """An engine, and what keeps it true to the user's loop: the gradients that were applied, masks, and `Need`s.

    A backward pass is `begin`, `submit` for every gradient, and `finish`.
    """

    transaction: Transaction
    """It exists from `begin` to `finish`."""

    def __init__(self, parameters: Mapping[str, Tensor], link: Link, config: CompressionConfig) -> None:
        super().__init__(parameters, link, config)
        first: Any = next(iter(parameters.values()), None)
        self._shards = Link(first.device_mesh.get_group(1), link.device) if is_dtensor(first) else None
        nbytes = sum(local_shard(parameter).nbytes for parameter in parameters.values())
        self._exchange = exchange_over(link, config, nbytes, self._shards)
        self._needs: dict[str, Need] = {}
        """Those that the engine meets. The ranks agree on them first, as each may see other optimizers."""
        self._seen_needs: dict[str, Need] = {}
        self._named: set[str] = set()
        self._noted: WeakSet[Optimizer] = WeakSet()
        self._reports: HostCopy | None = None
        self._gradients: dict[str, Tensor] = {}
        self._backward = -1
        self._saw_forward = False
        self._versions: dict[str, int] = {}
        """Those of the gradients that an optimizer is applying. They show for free whether it writes to them."""
        self.leaf_of: Callable[[str], Tensor] = parameters.__getitem__
        """The tensor on which a parameter's gradient hooks are. Under FSDP2 that is the gathered parameter."""
        self._hook_zeros = HookZeros(link.device)
        self.engine = self._new_engine()
        self._follow_engine({})
        self.health = EveryStepHealth(self)

    @property
    def engines(self) -> list[Engine]:
        return [self.engine]

    def _new_engine(self) -> Engine:
        infos = []
        for name, parameter in self.parameters.items():
            need = self._needs.get(name, Need.NOTHING)
            info = TensorInfo(name, tuple(local_shard(parameter).shape), parameter.dtype, need)
            if self._exchange.holds_shards:
                info = info._replace(whole=tuple(parameter.shape), dim=cast(Any, parameter).placements[1].dim)
            infos.append(info)
        return Engine(infos, self.config, self.link.device, self._exchange, balance_rows=self.config.balance_rows)

    def _follow_engine(self, saved: Mapping[str, State]) -> None:
        self._applied, self._masks = AppliedGradients(self.engine, self._gradient_of), GradientMasks(self.engine)
        self._applied.named = self._named
        self._applied.load_from(saved)
        self._masks.load_from(saved)
        self._hook_zeros.load_from({name: saved[name] for name in self.engine.compressed_names if name in saved})
        self._reports = None

    def _gradient_of(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return None if gradient is None else local_shard(gradient)

    def _names_of(self, parameters: Collection[Tensor]) -> list[str]:
        chosen = set(parameters)
        return [name for name, parameter in self.parameters.items() if parameter in chosen]

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._noted.add(optimizer)
        self._named.update(self._names_of(parameters_of(optimizer)))
        needs, treatment = needs_of(optimizer), self.config.treatment
        for name, parameter in self.parameters.items():
            if parameter in needs and treatment(name, needs[parameter]) != treatment(name, Need.NOTHING):
                self._seen_needs[name] = needs[parameter]

    def before_forward(self) -> None:
        self._saw_forward = True
        names = self.engine.compressed_names
        hooks = {name: self._hook_zeros.watch(name, self.leaf_of(name), self.before_backward) for name in names}
        self._masks.before_forward({name: local_shard(p).detach() for name, p in self.parameters.items()}, hooks)

    def before_backward(self, *_: object) -> None:
        """Call it in every backward pass, averaged or not, before that adds to a gradient. The first call counts."""
        if self._backward != backward_id():
            self._backward, self._versions = backward_id(), {}
            self._applied.settle()

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._noted:
            self.note_optimizer(optimizer)
        names = self._names_of(parameters_of(optimizer))
        self._versions = self._gradient_versions(names)
        # A fused optimizer is handed the loss scale, and divides by it itself.
        self._applied.before_update(names, getattr(optimizer, "grad_scale", None), has_own_step(optimizer))

    def after_update(self, optimizer: Optimizer) -> None:
        before, self._versions = self._versions, {}
        if written := [name for name, version in self._gradient_versions(before).items() if version != before[name]]:
            self._applied.after_update(written)

    def _gradient_versions(self, names: Collection[str]) -> dict[str, int]:
        return {name: version_of(gradient) for name in names if (gradient := self.parameters[name].grad) is not None}

    def begin(self, scale: Tensor | None, uneven: bool = False) -> None:
        """`scale` is the loss scale. `uneven`: some ranks may have run out of inputs under `join()`."""
        if uneven and not self._saw_forward:  # This rank had joined before "auto" chose, or had no inputs at all.
            self.before_forward()
        self.before_backward()
        if uneven and self.engine.compressed:
            self._applied.follow(self._least)
        self._masks.before_pass()
        self._take_in_reports()
        self.health.begin()
        self.transaction = Transaction(self.engine, scale, stages=self.link.stages)
        if self.engine.compressing:
            self._applied.before_pass(scaled=scale is not None)
        self._gradients.clear()

    def _least(self, values: list[float]) -> list[float]:
        if not values:
            return values
        return self.link.all_reduce(torch.tensor(values, dtype=torch.float64, device=self.link.device), "MIN").tolist()

    def submit(self, gradients: Mapping[str, Tensor], unused: Mapping[str, bool]) -> None:
        """The arguments are those of `Transaction.submit`."""
        self._gradients.update(gradients)
        self.health.see_own(gradients)
        if self.engine.compressing:
            self._masks.observe(gradients)
            self._applied.screen(gradients, self.transaction.scale)
        self.transaction.submit(gradients, unused)

    def finish(self, joined: bool = False) -> None:
        """Leave the means in the gradients. A rank that has joined runs no optimizer, and must say so."""
        transaction = self.transaction
        transaction.start_status_gather({"report": self._report()} if transaction.compressed else {})
        transaction.finish()
        if transaction.extras and transaction.overflow is not None:
            self._masks.apply(self._gradients, transaction.extras["report"], transaction.overflow)
            self._applied.after_pass(self._gradients, transaction, joined)
            reports = transaction.extras["report"].amax(0)
            if self._shards and self._exchange.holds_shards and self.engine.divided:
                self._shards.all_reduce(reports, "MAX")  # Shards that share the work must meet the same needs.
            self._reports = HostCopy(reports)
        self.health.see_means(self._gradients, transaction.scale)
        self._gradients = {}
        del self.transaction

    def _report(self) -> Tensor:
        """A byte for each compressed tensor."""
        flags = self._masks.report()
        if grew := self._hook_zeros.report(self._masks.is_sparse):
            for index, name in enumerate(self.engine.compressed_names):
                if name in grew:
                    flags[index] += _MASK_GREW * grew[name]
        if news := {name: need for name, need in self._seen_needs.items() if name not in self._needs}:
            marks = [news.get(name, 0) << _NEED_SHIFT for name in self.engine.compressed_names]
            flags |= torch.tensor(marks, dtype=torch.uint8, device="cpu").to(self.link.device, non_blocking=True)
        return flags

    def _take_in_reports(self) -> None:
        """Act on what any rank has seen. A new need takes another engine, which keeps the residuals."""
        reports, self._reports = self._reports, None
        if reports is None:
            return
        flags = list(zip(self.engine.compressed_names, reports.get(), strict=True))
        self._masks.examine_again(name for name, flag in flags if flag & _MASK_GREW)
        if news := {name: Need(flag >> _NEED_SHIFT) for name, flag in flags if flag >> _NEED_SHIFT}:
            state, masks = self._state(), self._masks
            for name, need in news.items():
                state["tensors"][name]["need"] = int(need)
            self.load_state_dict(state)
            self._masks.take_over_news(masks)
            for need, name in {need: name for name, need in news.items()}.items():
                self._announce(name, need)

    def _announce(self, name: str, need: Need) -> None:
        method, decay = self.config.treatment(name, need)
        config = CompressionConfig(method, error_feedback_momentum=None if decay == method.residual_decay else decay)
        announce(
            f"{_REASONS[need]}, such as {name!r}, travel as {config.to_spec()!r}. To choose their method yourself, "
            "name them in overrides.",
            self.link.rank,
        )

    def remove(self) -> None:
        self._hook_zeros.remove()

    def state_dict(self) -> State:
        self._applied.settle()
        self._take_in_reports()
        return self._state()

    def _state(self) -> State:
        state = save_state([self.engine])
        self._applied.save_into(state["tensors"])
        self._masks.save_into(state["tensors"])
        self._hook_zeros.save_into(state["tensors"])
        for name, need in self._needs.items():
            state["tensors"][name]["need"] = int(need)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        """Return a sentence on what was kept, unless all was."""
        if "local" in state:
            self.load_state_dict({})
            return "The saved state is of local steps. Kept: the global weights. Dropped: each rank's local progress."
        saved = state.get("tensors", {})
        needs = {name: Need(need) for name in self.parameters if (need := saved.get(name, {}).get("need"))}
        if needs != self._needs:
            del self.engine, self._applied, self._masks  # Free the state first.
            self._needs = needs
            self.engine = self._new_engine()
        note = load_state([self.engine], state)
        self._follow_engine(saved)
        return note
