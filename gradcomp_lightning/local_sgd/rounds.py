"""Local SGD: each rank takes several optimizer steps alone, and then the ranks average their pseudo-gradients.

A pseudo-gradient is the global weights minus the local ones. The model is cut into fragments that take turns, as in
Streaming DiLoCo (Douillard et al. 2025, https://arxiv.org/abs/2501.18512): each is on the link while the ranks compute,
and its outer step follows a few steps later.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcomp_lightning.comm.averager import Averager
from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import exchange_over, widen
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo, Transaction
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.group import Scratch
from gradcomp_lightning.engine.masks import GradientMasks
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.engine.zero_rows import pack_flags, unpack_flags
from gradcomp_lightning.local_sgd.damping import MomentumDamper
from gradcomp_lightning.local_sgd.global_model import GlobalModel, History, SavedWeights
from gradcomp_lightning.local_sgd.inner import Copies, InnerOptimizers
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.local_sgd.probe import UpdateProbe
from gradcomp_lightning.local_sgd.writes import Write
from gradcomp_lightning.methods import CompressionMethod, NoCompression, Quantization
from gradcomp_lightning.ops import primitives
from gradcomp_lightning.ops.whitening import is_matrix
from gradcomp_lightning.torch_compat import local_shard

_MOST_FRAGMENTS = 6
_LONGEST_DELAY = 4
# Each batch that is under way takes a communicator, and NCCL's hold device memory.
MOST_BATCHES = 3
# The local steps after which the probe tests a loop in which we know of no optimizer.
_LOOP_PROBES = (1, 2)
# A pseudo-gradient that weight decay explains up to this share of the weight is rounding.
_DECAY_ROUNDING = 2**-19
# The code of the last round. It has a level for zero.
_FINE = Quantization(bits=4)


class Fragment:
    """A part of the model whose pseudo-gradients travel together."""

    def __init__(self, engine: Engine, model: GlobalModel, outer: OuterOptimizer) -> None:
        self.engine = engine
        self.names = list(engine.infos)
        self._model = model
        self._outer = outer
        self._global = [model.weights[name] for name in self.names]
        self._histories = [model.histories[name] for name in self.names]
        self._masks = GradientMasks(engine, examine_all=self._outer.fills_zeros)
        self.outer_state = outer.init_state(self._global)
        self.pseudo_grads: list[Tensor] = []
        """The global weights minus the local ones, from `start_sync` until `finish_sync`. Otherwise it is empty."""
        self._transaction: Transaction | None = None
        self._means: list[Tensor] = []
        self._shares: Sequence[float] | None = None
        self._replaced: HostCopy | None = None
        """From the last sync: for each parameter, whether any rank has replaced its global weights."""

    def start_sync(self, shares: Sequence[float] | None = None) -> None:
        """`shares` are the ranks' weights in the mean, if those are not equal. A rank with none sends zeros."""
        self._shares, rounded = shares, list(map(self._model.rounded, self.names))
        local = list(map(self._model.local, self.names)) if self._scale else rounded
        self.pseudo_grads = list(torch._foreach_sub(rounded, local))
        rates = [history.rates for history in self._histories]
        for history in self._histories:
            history.sent_decay, history.decay, history.rates, history.cancelled = history.decay, 1.0, 0.0, False
        learnt = self._learnt()
        for index, extension in self._outer.extend(learnt, rates, self.outer_state).items():
            self.pseudo_grads[index].add_(extension)
            self._model.correct(self.names[index], extension.neg_())
        del learnt
        self._send()

    @property
    def _scale(self) -> float:
        return 1.0 if self._shares is None else self._shares[self.engine.exchange.rank] * len(self._shares)

    def _learnt(self) -> list[Tensor]:
        """The pseudo-gradients without weight decay, and without a residual that the engine adds by itself."""
        residuals = self.engine.whole_residuals() if self._outer.keeps_residual_local else {}
        pairs = zip(self.names, self.pseudo_grads, strict=True)
        changes = [pseudo_grad - residuals[name] if name in residuals else pseudo_grad for name, pseudo_grad in pairs]
        return list(map(_without_decay, changes, self._global, self._histories))

    def _send(self) -> Transaction:
        """Put the pseudo-gradients on the link, unless they are. After a resume or an abort they go again."""
        if self._transaction is None:
            learnt = self._learnt()
            replaced = [history.replaced and not history.cancelled for history in self._histories]
            shards = {name: local_shard(self._model.parameters[name]) for name in self.names}
            self._masks.examine(shards, itertools.compress(self.names, replaced))
            self._masks.observe(dict(zip(self.names, learnt, strict=True)))
            self._means, extra = self._outer.before_compression(learnt, self.outer_state)
            if self._scale != 1:
                torch._foreach_mul_(self._means, self._scale)
            parts = {"report": self._report(replaced), "outer": extra, "masks": self._masks.report_small()}
            self._transaction = Transaction(self.engine, backup=True)
            self._transaction.submit(dict(zip(self.names, self._means, strict=True)))
            self._transaction.start_status_gather({key: part for key, part in parts.items() if part is not None})
        return self._transaction

    def _report(self, replaced: list[bool]) -> Tensor:
        """Bytes for each parameter: its weight decay, whether it has moved and was replaced, and its mask's news."""
        device = self.engine.device
        decays = torch.tensor([1 - history.sent_decay for history in self._histories], device="cpu")
        flags = [
            primitives.norms(self.pseudo_grads) != 0,
            torch.tensor(replaced, device="cpu").to(device, non_blocking=True),
        ]
        decay_bytes = decays.bfloat16().view(torch.uint8).to(device, non_blocking=True)
        return torch.cat([decay_bytes, pack_flags(torch.cat(flags)), self._masks.report()])

    def is_due(self, age: int, delay: int) -> bool:
        """Whether it has a sync under way that must finish now."""
        return bool(self.pseudo_grads) and not 0 < age < delay

    def advance_sync(self, age: int, delay: int) -> None:
        """The hops of a transfer get equal shares of the delay. Until they have been counted, each gets a step."""
        if self.pseudo_grads:
            transaction, hops = self._send(), self.engine.hops or delay
            if age * hops // delay > (age - 1) * hops // delay:
                transaction.advance()

    def finish_sync(self) -> None:
        """Take the outer step, and work out the corrections that put the local weights on top of the global ones.

        What this rank has learnt since `start_sync` stays.
        """
        if not self.pseudo_grads:
            return
        transaction = self._send()
        transaction.finish()
        assert transaction.overflow is not None
        count, updates = len(self.names), self._means
        decays, flags, mask_reports = transaction.extras["report"].tensor_split(
            [2 * count, 2 * count + (count + 3) // 4], 1
        )
        moved, replaced = unpack_flags(flags.contiguous(), 2 * count).any(0).view(2, count)
        self._replaced = HostCopy(replaced)

        means = dict(zip(self.names, updates, strict=True))
        self._masks.apply(means, mask_reports, transaction.overflow, transaction.extras.get("masks"))
        self._outer.shares = None if self._shares is None else torch.tensor(self._shares, device=self.engine.device)
        self._outer.step(updates, transaction.extras.get("outer"), self.outer_state)
        for index, share in self._outer.residual_shares(self.outer_state).items():
            if self.names[index] in self.engine.residuals:
                self.engine.residuals[self.names[index]].mul_(share)
        torch._foreach_mul_(updates, moved.to(updates[0].dtype).unbind())
        if self._outer.leaves_out_decay:
            mean_decays = self._outer.mean(decays.flatten().clone().view(torch.bfloat16).view(-1, count).float())
            for update, weight, decay in zip(updates, self._global, mean_decays, strict=True):
                update.addcmul_(weight, decay)
        self._apply(updates)
        self.pseudo_grads, self._transaction, self._means = [], None, []

    def _apply(self, updates: list[Tensor]) -> None:
        residuals = self.engine.whole_residuals() if self._outer.keeps_residual_local else {}
        for name, weight, update, correction in zip(self.names, self._global, updates, self.pseudo_grads, strict=True):
            if self._model.histories[name].cancelled:
                self.forget(name)
                continue
            dtype = self._model.parameters[name].dtype
            if dtype != weight.dtype:  # The local weights follow the global ones as they are rounded.
                correction.add_(update).sub_(weight.to(dtype)).add_((weight - update).to(dtype))
            weight.sub_(update)
            correction.sub_(update)
            if name in residuals:
                correction.sub_(residuals[name])
            self._model.correct(name, correction)

    def for_last_round(self) -> "Fragment":
        """The fragment that ends a round for good. If the local weights hold the residual, it sends that finely."""
        if not self._outer.keeps_residual_local:
            return self
        for residual in self.engine.residuals.values():
            residual.zero_()
        config = self.engine.config
        overrides = {pattern: _at_least_fine(method) for pattern, method in dict(config.overrides).items()}
        fine = dataclasses.replace(
            config, method=_at_least_fine(config.method), overrides=overrides, error_feedback=False
        )
        infos = list(self.engine.infos.values())
        engine = Engine(infos, fine, self.engine.device, self.engine.exchange, scratch=self.engine.scratch)
        averaging = OuterOptimizer(fine)
        averaging.leaves_out_decay, averaging.fills_zeros = self._outer.leaves_out_decay, False
        return Fragment(engine, self._model, averaging)

    def take_replaced(self) -> list[str]:
        """The parameters that some rank has replaced. It is read a step after the sync, so the host need not wait."""
        flags, self._replaced = self._replaced, None
        return list(itertools.compress(self.names, flags.get())) if flags else []

    def note_orthogonalized(self, name: str) -> None:
        self._outer.note_orthogonalized(self.names.index(name), self.outer_state)

    def forget(self, name: str) -> None:
        """Drop the residual and the outer optimizer's state of a parameter that has been replaced."""
        index = self.names.index(name)
        if name in self.engine.residuals:
            self.engine.residuals[name].zero_()
        for kind, (fresh,) in self._outer.init_state([self._global[index]]).items():
            self.outer_state[kind][index].copy_(fresh)

    def cancel_sync(self) -> None:
        """Drop the pseudo-gradients. The transfer still ends, so that the ranks' collectives pair up."""
        if self._transaction is not None:
            self._transaction.finish()
        self.pseudo_grads, self._transaction, self._means, self._replaced = [], None, [], None

    def rebind(self, exchange: Exchange) -> None:
        if self._transaction is not None:
            self._transaction.abort()
        self._transaction, self._means = None, []
        self.engine.rebind(exchange)

    def start_over(self, rounds: int) -> None:
        """After `rebind`: drop the pseudo-gradients, and all state that a rank which has just come could not have."""
        if self.pseudo_grads:
            for history in self._histories:
                history.decay *= history.sent_decay
        self.cancel_sync()
        residuals = {name: residual.clone() for name, residual in self.engine.residuals.items()}
        self.engine.reset()
        self.engine.set_steps(rounds)
        for name, residual in residuals.items():
            self.engine.residuals[name].copy_(residual)
        self._masks = GradientMasks(self.engine, examine_all=self._outer.fills_zeros)

    def save_into(self, tensors: State, weights: State) -> None:
        """Add to the engine's saved `tensors` and the model's saved `weights`. The pseudo-gradient is "sent".

        "due" tells whether the ranks compare the global weights in the next step.
        """
        self._masks.save_into(tensors)
        replaced = self._replaced.tensor().unbind() if self._replaced else ()
        for kind, values in {"sent": self.pseudo_grads, "due": replaced, **self.outer_state}.items():
            for name, value in zip(self.names, values, strict=False):
                weights[name][kind] = value

    def load_from(self, tensors: State, weights: SavedWeights, same_schedule: bool) -> None:
        self._masks = GradientMasks(self.engine, examine_all=self._outer.fills_zeros)
        self._masks.load_from(tensors)
        saved = [weights.get(name, {}) for name in self.names]
        self.outer_state = self._outer.init_state(self._global)
        for kind, values in self.outer_state.items():
            for value, kinds in zip(values, saved, strict=True):
                if kind in kinds and kinds[kind].shape == value.shape:
                    value.copy_(kinds[kind])
        self._replaced = HostCopy(torch.tensor([bool(kinds.get("due")) for kinds in saved], device="cpu"))
        # On another schedule nothing is lost either: the change is still part of the local weights.
        shapes = [kinds["sent"].shape for kinds in saved if "sent" in kinds]
        if same_schedule and shapes == [weight.shape for weight in self._global]:
            self.pseudo_grads = [kinds["sent"].to(self.engine.device, copy=True) for kinds in saved]


def _at_least_fine(method: CompressionMethod) -> CompressionMethod:
    is_finer = isinstance(method, NoCompression) or (isinstance(method, Quantization) and method.bits > _FINE.bits)
    return method if is_finer else _FINE


def _without_decay(pseudo_grad: Tensor, weight: Tensor, history: History) -> Tensor:
    """Weight decay travels as one number, so that it is neither compressed nor lengthened by the outer step."""
    if history.sent_decay == 1:
        return pseudo_grad
    learnt = pseudo_grad.sub(weight, alpha=1 - history.sent_decay)
    return learnt.mul_(learnt.abs().gt_(weight.abs().mul_(_DECAY_ROUNDING)))  # A mask of bools is slower on a CPU.


def shortest_delay(period: int) -> int:
    """The steps from the start of a fragment's sync to its finish, unless the link needs more."""
    return min(max(period // 4, 1), _LONGEST_DELAY)


def delay_of(config: CompressionConfig) -> int:
    return shortest_delay(config.local_steps) if config.sync_delay is None else config.sync_delay


def fragment_count(period: int) -> int:
    return min(period, _MOST_FRAGMENTS)


def split_into_fragments(infos: list[TensorInfo], parts: int) -> list[list[TensorInfo]]:
    """At most `parts` consecutive runs of similar size."""
    sizes = [max(torch.Size(info.shape).numel(), 1) for info in infos]
    total = sum(sizes)
    runs: list[list[TensorInfo]] = [[] for _ in range(parts)]
    for info, size, end in zip(infos, sizes, itertools.accumulate(sizes), strict=True):
        twice_the_middle = 2 * end - size
        runs[twice_the_middle * parts // (2 * total)].append(info)
    return [run for run in runs if run]


class Rounds(Averager):
    """The schedule of the fragments. Its driver calls `step` at the end of each backward pass.

    That is the clock, because every rank gets there, even one whose loss scaler then skips the optimizer. While
    `warming_up`, the driver averages the gradients uncompressed.

    Args:
        module: The model.
        parameters: The local weights, by name. Of a sharded one, this rank takes care of its own shard.
        link: To the ranks that hold the same weights, or the same shards, in the other replicas.
        config: One with `local_steps` above 1.
    """

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, Tensor], link: Link, config: CompressionConfig
    ) -> None:
        super().__init__(parameters, link, config)
        period = config.local_steps
        self._outer = outer = OuterOptimizer.from_config(config)
        self.model = GlobalModel(module, parameters, link, period)
        self._inner = InnerOptimizers(parameters)
        self._damper = MomentumDamper(parameters.values())
        self._probe = UpdateProbe(self._inner, seed=link.rank)
        self._ran_forward = False
        """False in a pass that a rank only stands in for, having run out of inputs."""
        # By whole shapes, so that the fragments and the output layer are the same however the model is sharded.
        weights = self.model.weights
        infos = [TensorInfo(name, tuple(parameters[name].shape), weight.dtype) for name, weight in weights.items()]
        whole_model = any(config.method_for(name).whole_model for name in parameters)
        runs = split_into_fragments(infos, 1 if whole_model else fragment_count(period))
        without_warmup, scratch = dataclasses.replace(config, warmup_steps=0), Scratch(link.device)
        outer.output_layer = next((weights[name] for name in reversed(weights) if is_matrix(parameters[name])), None)
        outer.ranks = link.size
        self.fragments = []
        for run in runs:
            exchange = self._exchange_for(info.name for info in run)
            own = [info._replace(shape=tuple(weights[info.name].shape)) for info in run]
            engine = Engine(own, without_warmup, link.device, exchange, scratch=scratch, max_decay=outer.max_decay)
            self.fragments.append(Fragment(engine, self.model, outer))
        self._fragment_of = {name: fragment for fragment in self.fragments for name in fragment.names}
        self._phases = [(index + 1) * period // len(runs) % period for index in range(len(runs))]
        """The step of a round at which each fragment starts its sync."""
        self._steps = 0

    def _exchange_for(self, names: Iterable[str]) -> Exchange:
        return exchange_over(self.link, self.config, sum(self.model.weights[name].nbytes for name in names))

    @property
    def engines(self) -> list[Engine]:
        return [fragment.engine for fragment in self.fragments]

    @property
    def local_step(self) -> int:
        """The steps since the warm-up ended. It is negative during it."""
        return self._steps - self.config.warmup_steps

    @property
    def delay(self) -> int:
        """The steps from the start of a fragment's sync to its finish."""
        return delay_of(self.config)

    def set_delay(self, delay: int | None) -> None:
        """It also applies to the fragments that are on the link."""
        self.config = dataclasses.replace(self.config, sync_delay=delay)

    @property
    def warming_up(self) -> bool:
        return self.local_step < 0

    @property
    def about_to_diverge(self) -> bool:
        """Whether the next step takes the local weights, which are still equal on all ranks, as the global ones."""
        return not self.warming_up and not self.model.replicas_diverged

    @property
    def may_disagree(self) -> bool:
        return any(history.replaced for history in self.model.histories.values())

    def shared_weights(self) -> Mapping[str, Tensor]:
        return self.model.weights if self.model.replicas_diverged else {}

    def move_local(self, name: str, change: Tensor) -> None:
        self.model.correct(name, change)

    def shared_state(self) -> list[Tensor]:
        kinds = [pair for fragment in self.fragments for pair in fragment.outer_state.items()]
        outer = [tensor for kind, tensors in kinds if kind not in self._outer.rank_state for tensor in tensors]
        return super().shared_state() + outer

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._inner.add(optimizer)

    def before_forward(self) -> None:
        self._probe.before_forward()
        self._end_probe()
        self.model.detector.start_scan()
        self._ran_forward = True

    @torch.no_grad()
    def step(self) -> None:
        self._end_probe()
        if not self.warming_up:
            self._take_in(self.model.detector.finish_scan(self.parameters))
            if self.model.replicas_diverged:
                self._run_schedule(self.local_step)
            else:
                self.model.copy_local_to_global(self.parameters)
                self.model.replicas_diverged = True
            self.model.count_step()
            self._serve_loop_without_optimizer()
        self._send_batch()
        self._steps += 1
        if self._steps % self.config.local_steps == 0 and self._probe.updates:
            self._probe.credit = 0

    def _ages(self, step: int) -> list[tuple[Fragment, int]]:
        """Each fragment, with the steps since the schedule last started its sync."""
        ages = [(step - phase) % self.config.local_steps for phase in self._phases]
        return list(zip(self.fragments, ages, strict=True))

    def _run_schedule(self, step: int, shares: Sequence[float] | None = None) -> None:
        self._agree_on([name for fragment in self.fragments for name in fragment.take_replaced()], self._inner.copies)
        ages, delay = self._ages(step), self.delay
        for fragment, age in ages:
            if fragment.is_due(age, delay):
                fragment.finish_sync()
            else:
                fragment.advance_sync(age, delay)
        for fragment, age in ages:
            if age == 0:
                fragment.start_sync(shares)
                if not delay:
                    fragment.finish_sync()

    def _send_batch(self) -> None:
        """All that this step has queued leaves in one collective. If a hop takes several steps, batches overlap."""
        if hops := max(engine.hops for engine in self.engines):
            batches = min(math.ceil(self.delay // hops * len(self.fragments) / self.config.local_steps), MOST_BATCHES)
            if batches > len(self.link.slow_part.outbox.groups):
                widen(self.link, batches)
        self.link.flush()

    def _serve_loop_without_optimizer(self) -> None:
        """Do now what no optimizer's step will do."""
        if self.model.corrections and (names := self.model.corrections.keys() - self._inner.updated()):
            self.model.apply_corrections(names, dict)
            self.model.detector.accept(names)
        if self.local_step in _LOOP_PROBES and self.link.size > 1 and self._ran_forward and not self._inner.updated():
            self._probe.mark(self.parameters, attempt=self.local_step)
        self._ran_forward = False

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        """Corrections wait until now, so a loop that perturbs and restores the weights around a pass keeps them."""
        if not self._probe.updates:
            self._end_probe()
        self._inner.add(optimizer)
        if not self.model.replicas_diverged:
            return
        names = self._inner.names_of(optimizer)
        if self.model.detector.touched(names):
            self._take_in(self.model.detector.finish_scan(names))
        self.model.apply_corrections(names, self._inner.copies)
        for name, rate in self._inner.learning_rates(optimizer).items():
            self.model.histories[name].rates += rate
        if self._outer.leaves_out_decay:
            for name, factor in self._inner.decay_factors(optimizer).items():
                self.model.histories[name].decay *= factor
        for name in self._inner.orthogonalized(optimizer):
            self._fragment_of[name].note_orthogonalized(name)
        if self.link.size > 1:
            self._probe.before_update(optimizer)
            if self._outer.damps_momentum and self.config.take_over_momentum is not False:
                self._damper.before_update(optimizer, self.local_step)

    def after_update(self, optimizer: Optimizer) -> None:
        self._damper.after_update(optimizer)
        if self.local_step > 0:
            self._probe.after_update(optimizer)
            self._check_probe()
            self.model.forget_latest()
            self.model.detector.watch()
            self.model.detector.accept(self._inner.names_of(optimizer))

    def _end_probe(self) -> None:
        """Call it before anything reads or writes the weights."""
        if marked := self._probe.marked:
            self._probe.finish(marked)
            self.model.detector.accept(marked)
        self._check_probe()

    def _check_probe(self) -> None:
        if self._probe.fault is not None:
            raise ValueError(
                f"Local steps cannot train this model: {self._probe.fault}. Use a config with local_steps=1, such as "
                "'default', or 'auto', which checks this."
            )

    def _take_in(self, writes: Mapping[str, Write]) -> None:
        self._replace(self.model.take_in(writes))

    def _replace(self, names: list[str]) -> None:
        self.model.replace(names)
        for name in names:
            self._fragment_of[name].forget(name)

    def _agree_on(self, names: list[str], copies: Callable[[], Copies]) -> None:
        if names:
            self.model.agree_on(names, copies())
            for name in names:
                if self._fragment_of[name].outer_state.keys() - self._outer.rank_state:  # Only some may have reset it.
                    self._fragment_of[name].forget(name)

    def rebind(self, link: Link) -> None:
        """Go on over another link, say without a rank that has failed. What was in flight is sent again."""
        self.link = self.model.link = link
        self._outer.ranks = link.size
        for fragment in self.fragments:
            fragment.rebind(self._exchange_for(fragment.names))
