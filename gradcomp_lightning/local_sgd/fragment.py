"""One part of the model in a round: its pseudo-gradients, their way over the link, and its outer step."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from gradcomp_lightning.engine import Engine, Exchange, Transaction
from gradcomp_lightning.engine.device import HostCopy
from gradcomp_lightning.engine.engine import Snapshot
from gradcomp_lightning.engine.masks import GradientMasks
from gradcomp_lightning.engine.state import State
from gradcomp_lightning.engine.zero_rows import pack_flags, unpack_flags
from gradcomp_lightning.local_sgd.global_model import GlobalModel, History, SavedWeights, as_rounded
from gradcomp_lightning.local_sgd.offload import StoredResiduals
from gradcomp_lightning.local_sgd.outer import OuterOptimizer, OuterState
from gradcomp_lightning.methods import CompressionMethod, NoCompression, Quantization
from gradcomp_lightning.ops import primitives
from gradcomp_lightning.torch_compat import local_data, local_shard

# A pseudo-gradient that weight decay explains up to this share of the weight is rounding.
_DECAY_ROUNDING = 2**-19
# The code of the last round. It has a level for zero.
_FINE = Quantization(bits=4)


class Fragment:
    """Parameters whose pseudo-gradients are worked on together.

    While they are on the link, it holds them and the earlier residual, both in the model's store. All else that is as
    large lasts only for one call.
    """

    def __init__(self, engine: Engine, model: GlobalModel, outer: OuterOptimizer) -> None:
        self.engine = engine
        self.names = list(engine.infos)
        self._model = model
        self._store = model.store
        self._outer = outer
        self._global = [model.weights[name] for name in self.names]
        self._histories = [model.histories[name] for name in self.names]
        self._masks = GradientMasks(engine, examine_all=self._outer.fills_zeros)
        self._residuals = StoredResiduals(engine, model.store)
        self.outer_state = self._new_outer_state(self.names)
        self.pseudo_grads: list[Tensor] = []
        """The global weights minus the local ones, from `start_sync` until `finish_sync`. Otherwise it is empty."""
        self._transaction: Transaction | None = None
        self._shares: Sequence[float] | None = None
        self._replaced: HostCopy | None = None
        """From the last sync: for each parameter, whether any rank has replaced its global weights."""

    def _new_outer_state(self, names: Sequence[str]) -> OuterState:
        weights = {name: self._store.fetch(self._model.weights[name]) for name in names}
        self._outer.output_layer = weights.get(self._model.output_layer)
        state = self._outer.init_state(list(weights.values()))
        self._outer.output_layer = None
        return state

    def start_sync(self, shares: Sequence[float] | None = None) -> None:
        """`shares` are the ranks' weights in the mean, if those are not equal. A rank with none sends zeros."""
        self._shares, rates = shares, [history.rates for history in self._histories]
        for history in self._histories:
            history.sent_decay, history.decay, history.rates, history.cancelled = history.decay, 1.0, 0.0, False
        with self._residuals.on_device():
            residuals, learnt = self._local_residuals(), self._new_tensors()
            for index, name in enumerate(self.names):
                self._take_difference(index, learnt[index], learnt[index], residuals.get(name))
            extensions = self._outer.extend(learnt, rates, self.outer_state)
            self.pseudo_grads, sizes = [self._store.empty(w.shape, w.dtype) for w in self._global], []
            for index, name in enumerate(self.names):
                outs = self.pseudo_grads[index], learnt[index]
                sizes.append(self._take_difference(index, *outs, residuals.get(name), extensions.get(index)))
                if index in extensions:
                    self._model.correct(name, extensions.pop(index).neg_())
            del residuals, outs
            self._send(learnt, sizes)

    @property
    def _scale(self) -> float:
        return 1.0 if self._shares is None else self._shares[self.engine.exchange.rank] * len(self._shares)

    def _new_tensors(self) -> list[Tensor]:
        return [torch.empty(weight.shape, dtype=weight.dtype, device=self.engine.device) for weight in self._global]

    def _local_residuals(self) -> Mapping[str, Tensor]:
        """Those that the local weights include."""
        return self.engine.whole_residuals() if self._outer.keeps_residual_local else {}

    def _take_difference(
        self, index: int, pseudo_grad: Tensor, learnt: Tensor, residual: Tensor | None, extension: Tensor | None = None
    ) -> Tensor:
        """Fill `pseudo_grad`, and then `learnt`, which may be the same. Return a tensor with the former's norm."""
        name, norms = self.names[index], []
        parameter = local_data(self._model.parameters[name])
        inputs = [self._global[index], parameter, self._model.corrections.get(name), residual, extension]
        for weight, local, correction, left, longer, difference, out in self._store.tiles(
            inputs, write=[pseudo_grad, learnt]
        ):
            if self._scale:
                local = local if correction is None else local + correction
                torch.sub(as_rounded(weight, parameter.dtype), local.to(weight.device), out=difference)
            else:
                difference.zero_()
            if longer is not None:
                difference.add_(longer)
            if self._store.is_offloaded(pseudo_grad):
                norms.append(difference.norm())
            _fill_learnt(out, difference, left, weight, self._histories[index])
        return torch.stack(norms) if norms else pseudo_grad

    def _under_way(self) -> Transaction:
        """After a resume or an abort, the pseudo-gradients go on the link again."""
        if self._transaction is None:
            residuals, learnt, sizes = self._local_residuals(), self._new_tensors(), []
            for index, name in enumerate(self.names):
                pseudo_grad = self._store.fetch(self.pseudo_grads[index])
                inputs = [pseudo_grad, residuals.get(name), self._global[index]]
                for difference, left, weight, out in self._store.tiles(inputs, write=[learnt[index]]):
                    _fill_learnt(out, difference, left, weight, self._histories[index])
                sizes.append(pseudo_grad.norm())
            del residuals, pseudo_grad
            self._send(learnt, sizes)
        assert self._transaction is not None
        return self._transaction

    def _send(self, learnt: list[Tensor], sizes: list[Tensor]) -> None:
        """It empties `learnt`, to free it. Each of `sizes` is zero only if that pseudo-gradient is."""
        replaced = [history.replaced and not history.cancelled for history in self._histories]
        shards = {name: local_shard(self._model.parameters[name]) for name in self.names}
        self._masks.examine(shards, itertools.compress(self.names, replaced))
        self._masks.observe(dict(zip(self.names, learnt, strict=True)))
        outgoing, extra = self._outer.before_compression(learnt, self.outer_state)
        learnt.clear()
        if self._scale != 1:
            torch._foreach_mul_(outgoing, self._scale)
        by_name = dict(zip(self.names, outgoing, strict=True))
        del outgoing
        parts = {"report": self._report(sizes, replaced), "outer": extra, "masks": self._masks.report_small()}
        self._transaction = Transaction(self.engine, in_place=False, backup=self._residuals.backup())
        self._transaction.submit(by_name)
        self._transaction.start_status_gather({key: part for key, part in parts.items() if part is not None})

    def _report(self, sizes: list[Tensor], replaced: list[bool]) -> Tensor:
        """Bytes for each parameter: its weight decay, whether it has moved and was replaced, and its mask's news."""
        device = self.engine.device
        decays = torch.tensor([1 - history.sent_decay for history in self._histories], device="cpu")
        flags = [primitives.norms(sizes) != 0, torch.tensor(replaced, device="cpu").to(device, non_blocking=True)]
        decay_bytes = decays.bfloat16().view(torch.uint8).to(device, non_blocking=True)
        return torch.cat([decay_bytes, pack_flags(torch.cat(flags)), self._masks.report()])

    def is_due(self, age: int, delay: int) -> bool:
        """Whether it has a sync under way that must finish now."""
        return bool(self.pseudo_grads) and not 0 < age < delay

    def advance_sync(self, age: int, delay: int) -> None:
        """The hops of a transfer get equal shares of the delay.

        Until they have been counted, each gets a step. With offload they all wait for the finish, since a mean that
        came early would stay on the device.
        """
        hops = self.engine.hops or (1 if self.engine.config.offload else delay)
        advances = age * hops // delay > (age - 1) * hops // delay if self.pseudo_grads else False
        if advances or (self.pseudo_grads and self._transaction is None):
            with self._residuals.on_device():
                transaction = self._under_way()
                if advances:
                    transaction.advance()

    def finish_sync(self) -> None:
        """Take the outer step, and work out the corrections that put the local weights on top of the global ones.

        What this rank has learnt since `start_sync` stays.
        """
        if self.pseudo_grads:
            with self._residuals.on_device():
                self._finish(self._under_way())
            self.pseudo_grads, self._transaction = [], None

    def _finish(self, transaction: Transaction) -> None:
        transaction.finish()
        assert transaction.overflow is not None
        means = {name: transaction.means[name].to(w.dtype) for name, w in zip(self.names, self._global, strict=True)}
        count, updates = len(self.names), list(means.values())
        decays, flags, mask_reports = transaction.extras["report"].tensor_split(
            [2 * count, 2 * count + (count + 3) // 4], 1
        )
        moved, replaced = unpack_flags(flags.contiguous(), 2 * count).any(0).view(2, count)
        self._replaced = HostCopy(replaced)

        self._masks.apply(means, mask_reports, transaction.overflow, transaction.extras.get("masks"))
        self._outer.shares = None if self._shares is None else torch.tensor(self._shares, device=self.engine.device)
        self._outer.step(updates, transaction.extras.get("outer"), self.outer_state)
        for index, share in self._outer.residual_shares(self.outer_state).items():
            if self.names[index] in self.engine.residuals:
                self.engine.residuals[self.names[index]].mul_(share)
        torch._foreach_mul_(updates, moved.to(updates[0].dtype).unbind())
        mean_decays: Sequence[Tensor | None] = [None] * count
        if self._outer.leaves_out_decay:
            mean_decays = self._outer.mean(
                decays.flatten().clone().view(torch.bfloat16).view(-1, count).float()
            ).unbind()
        residuals = self._local_residuals()
        for index, name in enumerate(self.names):
            if self._histories[index].cancelled:
                self.forget(name)
            else:
                self._apply(index, updates[index], mean_decays[index], residuals.get(name))

    def _apply(self, index: int, update: Tensor, decay: Tensor | None, residual: Tensor | None) -> None:
        """Move the global weights. The pseudo-gradient's memory becomes the correction."""
        name, pseudo_grad = self.names[index], self.pseudo_grads[index]
        dtype = self._model.parameters[name].dtype
        for left, step, weight, correction in self._store.tiles([residual], [update, self._global[index], pseudo_grad]):
            if decay is not None:
                step.addcmul_(weight, decay)
            if dtype != weight.dtype:  # The local weights follow the global ones as they are rounded.
                correction.add_(step).sub_(weight.to(dtype)).add_((weight - step).to(dtype))
            weight.sub_(step)
            correction.sub_(step)
            if left is not None:
                correction.sub_(left)
        self._model.correct(name, pseudo_grad)

    def clear_residuals(self, names: Sequence[str]) -> None:
        self._store.wait()
        for name in self.engine.residuals.keys() & names:
            self.engine.residuals[name].zero_()

    def for_last_round(self) -> "Fragment":
        """The fragment that ends a round for good. If the local weights hold the residual, it sends that finely."""
        if not self._outer.keeps_residual_local:
            return self
        self.clear_residuals(self.names)
        config = self.engine.config
        overrides = {pattern: _at_least_fine(method) for pattern, method in dict(config.overrides).items()}
        fine = dataclasses.replace(
            config, method=_at_least_fine(config.method), overrides=overrides, error_feedback=False
        )
        engine = Engine(list(self.engine.infos.values()), fine, self.engine.device, self.engine.exchange)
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
        self.clear_residuals([name])
        for kind, (fresh,) in self._new_outer_state([name]).items():
            self.outer_state[kind][self.names.index(name)].copy_(fresh)

    def cancel_sync(self) -> None:
        """Drop the pseudo-gradients. The transfer still ends, so that the ranks' collectives pair up."""
        if self._transaction is not None:
            with self._residuals.on_device():
                self._transaction.finish()
        self.pseudo_grads, self._transaction, self._replaced = [], None, None

    def rebind(self, exchange: Exchange) -> None:
        self._store.wait()
        if self._transaction is not None:
            self._transaction.abort()
        self._transaction = None
        self.engine.rebind(exchange)
        self._residuals = StoredResiduals(self.engine, self._store)

    def keep_residuals_in(self, dtype: Literal["auto", "float32", "bfloat16"]) -> None:
        """Between syncs. If the dtype is another, the engine starts afresh."""
        config = dataclasses.replace(self.engine.config, residual_dtype=dtype)
        if config.residual_type != self.engine.config.residual_type:
            self.engine.config = config
            self.engine.restore(Snapshot(self.engine.steps, {}))
            self._residuals = StoredResiduals(self.engine, self._store)

    def start_over(self, rounds: int) -> None:
        """After `rebind`: drop the pseudo-gradients, and all state that a rank which has just come could not have."""
        if self.pseudo_grads:
            for history in self._histories:
                history.decay *= history.sent_decay
        self.cancel_sync()
        self._store.wait()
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
        self.outer_state = self._new_outer_state(self.names)
        for kind, values in self.outer_state.items():
            for value, kinds in zip(values, saved, strict=True):
                if kind in kinds and kinds[kind].shape == value.shape:
                    value.copy_(kinds[kind])
        self._replaced = HostCopy(torch.tensor([bool(kinds.get("due")) for kinds in saved], device="cpu"))
        # On another schedule nothing is lost either: the change is still part of the local weights.
        shapes = [kinds["sent"].shape for kinds in saved if "sent" in kinds]
        if same_schedule and shapes == [weight.shape for weight in self._global]:
            self.pseudo_grads = [self._store.copy_of(kinds["sent"]) for kinds in saved]


def _at_least_fine(method: CompressionMethod) -> CompressionMethod:
    is_finer = isinstance(method, NoCompression) or (isinstance(method, Quantization) and method.bits > _FINE.bits)
    return method if is_finer else _FINE


def _fill_learnt(out: Tensor, pseudo_grad: Tensor, residual: Tensor | None, weight: Tensor, history: History) -> None:
    """The pseudo-gradient without a residual that the engine adds by itself, and without weight decay.

    Weight decay travels as one number, so that it is neither compressed nor lengthened by the outer step.
    """
    if residual is None:
        out.copy_(pseudo_grad)
    else:
        torch.sub(pseudo_grad, residual, out=out)
    if history.sent_decay != 1:
        out.sub_(weight, alpha=1 - history.sent_decay)
        out.mul_(out.abs().gt_(weight.abs().mul_(_DECAY_ROUNDING)))  # A mask of bools is slower on a CPU.
