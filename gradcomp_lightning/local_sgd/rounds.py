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
from gradcomp_lightning.engine import Engine, Exchange, TensorInfo
from gradcomp_lightning.local_sgd.damping import MomentumDamper
from gradcomp_lightning.local_sgd.fragment import Fragment
from gradcomp_lightning.local_sgd.global_model import GlobalModel
from gradcomp_lightning.local_sgd.inner import Copies, InnerOptimizers
from gradcomp_lightning.local_sgd.offload import HostStore, Store
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.local_sgd.probe import UpdateProbe
from gradcomp_lightning.local_sgd.writes import Change
from gradcomp_lightning.torch_compat import local_data

_MOST_FRAGMENTS = 6
_LONGEST_DELAY = 4
# Each batch that is under way takes a communicator, and NCCL's hold device memory.
MOST_BATCHES = 3
# The local steps after which the probe tests a loop in which we know of no optimizer.
_LOOP_PROBES = (1, 2)
# A fragment is worked on in pieces of this share of the model, or of this many entries if that is more.
_PIECES, _SMALLEST_PIECE = 48, 2**23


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


def piece_entries(model_entries: int) -> int:
    """The most entries that are worked on together, unless one tensor has more."""
    return max(model_entries // _PIECES, _SMALLEST_PIECE)


def consecutive_runs[T](items: Sequence[T], sizes: Sequence[int], most: float) -> list[list[T]]:
    """Runs whose sizes add up to at most `most`, or that are one larger item."""
    runs: list[list[T]] = []
    filled = 0
    for item, size in zip(items, sizes, strict=True):
        if not runs or filled + size > most:
            runs.append([])
            filled = 0
        runs[-1].append(item)
        filled += size
    return runs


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
        entries = sum(local_data(parameter).numel() for parameter in parameters.values())
        store = HostStore(link.device, entries) if config.offload else Store(link.device)
        self.model = GlobalModel(module, parameters, link, period, store, outer.leaves_out_decay)
        self._inner = InnerOptimizers(parameters)
        self._damper = MomentumDamper(parameters.values())
        self._probe = UpdateProbe(self._inner, seed=link.rank, sees_first_update=True)
        self._ran_forward = False
        """False in a pass that a rank only stands in for, having run out of inputs."""
        # By whole shapes, so that the fragments are the same however the model is sharded.
        weights = self.model.weights
        infos = [TensorInfo(name, tuple(parameters[name].shape), weight.dtype) for name, weight in weights.items()]
        whole_model = any(config.method_for(name).whole_model for name in parameters)
        runs = split_into_fragments(infos, 1 if whole_model else fragment_count(period))
        most = math.inf if whole_model else piece_entries(sum(math.prod(info.shape) for info in infos))
        of_engines = dataclasses.replace(config, warmup_steps=0, residual_dtype=outer.residual_dtype)
        outer.ranks = link.size
        self.fragments: list[Fragment] = []
        """A large fragment is several of these, which start together."""
        self._phases: list[int] = []
        """The step of a round at which each starts its sync."""
        for index, run in enumerate(runs):
            for piece in consecutive_runs(run, [math.prod(info.shape) for info in run], most):
                own = [info._replace(shape=tuple(weights[info.name].shape)) for info in piece]
                exchange = self._exchange_for(info.name for info in piece)
                engine = Engine(own, of_engines, link.device, exchange, max_decay=outer.max_decay)
                self.fragments.append(Fragment(engine, self.model, outer))
                self._phases.append((index + 1) * period // len(runs) % period)
        self._fragment_of = {name: fragment for fragment in self.fragments for name in fragment.names}
        self._steps = 0
        self.awaits_update = False
        """Whether no optimizer has stepped since the last backward pass."""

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
        self.model.correct(name, self.model.store.copy_of(change))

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
        self._catch_up()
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
        self.awaits_update = True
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
            starts = len(set(self._phases))
            batches = min(math.ceil(self.delay // hops * starts / self.config.local_steps), MOST_BATCHES)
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
        self.model.detector.start_sample_scan(names)
        self.model.apply_corrections(names, self._inner.copies)
        for name, rate in self._inner.learning_rates(optimizer).items():
            if not (history := self.model.histories[name]).constrained:
                history.rates += rate
        for name, factor in self._inner.decay_factors(optimizer).items():
            self.model.note_decay(name, factor)
        for name in self._inner.orthogonalized(optimizer):
            self._fragment_of[name].note_orthogonalized(name)
        if self.link.size > 1:
            self._probe.before_update(optimizer)
            if self._outer.damps_momentum and self.config.take_over_momentum is not False:
                self._damper.before_update(optimizer, self.local_step)

    def after_update(self, optimizer: Optimizer) -> None:
        self.awaits_update = False
        self._damper.after_update(optimizer)
        if self.local_step > 0:
            self._probe.after_update(optimizer)
            self._check_probe()
            self.model.forget_latest()
            self.model.detector.watch()
            self.model.detector.accept(self._inner.names_of(optimizer))

    def _catch_up(self) -> None:
        """Call it before anything reads or writes the weights."""
        self._end_probe()
        self.model.note(self.model.detector.finish_sample_scans())

    def _end_probe(self) -> None:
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

    def _take_in(self, writes: Mapping[str, Change]) -> None:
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
