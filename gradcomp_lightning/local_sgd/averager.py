"""Local SGD between its steps: showing one model, ending a round, and checkpoints."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.common import announce, require_version
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.state import State, check_version, load_state, save_state, without_owners
from gradcomp_lightning.local_sgd.buffers import BufferSync
from gradcomp_lightning.local_sgd.global_model import SavedWeights
from gradcomp_lightning.local_sgd.inner import Copies
from gradcomp_lightning.local_sgd.rounds import Rounds, consecutive_runs, piece_entries
from gradcomp_lightning.local_sgd.view import ModelView
from gradcomp_lightning.local_sgd.writes import Change, Write, rests_on_a_bound
from gradcomp_lightning.torch_compat import local_data, tree_map_only

_STATE_VERSION = 2
# The last round sends this many pieces of the model at a time, which bounds its memory.
_LAST_PIECES = 4
_EARLY_EXPORT = (
    "The model's last state dict was taken in mid-round, so it lacks the last round of local steps. To export all "
    "training, call sync.synchronize() on every rank first."
)


@dataclass
class _Displaced:
    """What a `load_state_dict` has overwritten, in case the user only swaps other weights in for a while."""

    local: Tensor
    write: int
    exported: int
    """The checksum of what `state_dict()` showed, which is what the user would load back."""
    replaced: bool = False
    """Whether other weights than those have been loaded."""


class LocalSGD(Rounds):
    """`Rounds` on a model whose evaluation and `state_dict()` show the global weights."""

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, Tensor], link: Link, config: CompressionConfig
    ) -> None:
        super().__init__(module, parameters, link, config)
        self._view = ModelView(module, self._shared_values, self._before_load, self._note_written)
        self._view.before_export = self._note_export
        self._export_notice: weakref.finalize | None = None
        """Tells of the latest state dict if training ends without another step or a last round."""
        self._displaced: dict[str, _Displaced] = {}
        """The parameters that were loaded since the last step."""
        self.frozen: Callable[[], Mapping[str, Tensor]] = dict
        """Gives the model's other parameters. One that follows the trained ones, like a moving average, differs too."""
        self.buffers: Callable[[], list[Tensor]] = list
        """Gives the buffers of which rank 0's are the shared ones."""
        self.buffer_sync = BufferSync(self.model, config.local_steps)
        self._consolidated_at = self._saved_at = -1
        self._resumed: SavedWeights | None = None
        """The weights of a state that was loaded before this step. The model's own state may still follow it."""
        self._resumed_at = -1

    @property
    def is_consolidated(self) -> bool:
        return not self.model.replicas_diverged or self._consolidated_at == self._steps

    @property
    def was_saved(self) -> bool:
        """Whether our state was taken at this step. An exact resume needs the weights that were shown then."""
        return self._saved_at == self._steps

    def before_exports(self, hook: Callable[[], None]) -> None:
        """Call `hook`, which may consolidate, before a state dict gets the weights of any part of the model."""
        self._view.before_export = hook

    def _note_export(self) -> None:
        if not self.is_consolidated and self._steps != self._resumed_at and self._export_notice is None:
            self._export_notice = weakref.finalize(self, announce, _EARLY_EXPORT, self.link.rank)

    def _forget_export(self) -> None:
        if self._export_notice is not None:
            self._export_notice.detach()
            self._export_notice = None

    def _before_training(self) -> None:
        if self._view.showing:
            raise RuntimeError("The model cannot be trained inside `with sync.global_weights()`.")
        self._view.collect_edits()
        self._displaced.clear()

    def before_forward(self) -> None:
        self._before_training()
        super().before_forward()

    def step(self) -> None:
        self._view.collect_edits()
        self._forget_export()
        super().step()

    def _shared_values(self, tensors: Collection[Tensor]) -> Mapping[Tensor, Tensor]:
        self._catch_up()
        return self.model.shared_values(tensors)

    def _names_of(self, tensors: list[Tensor]) -> list[str]:
        return list(dict.fromkeys(self.model.names[tensor] for tensor in tensors if tensor in self.model.names))

    def _before_load(self, tensors: list[Tensor]) -> None:
        shared = self._shared_values(tensors)
        for name in self._names_of(tensors):
            parameter, local = self.parameters[name], local_data(self.parameters[name])
            if name not in self._displaced and parameter in shared and local.isfinite().all():
                exported = self.model.checksum_of(shared[parameter].to(local))
                write = self.model.histories[name].write
                self._displaced[name] = _Displaced(local.to("cpu", copy=True), write, exported)

    def _note_written(self, tensors: list[Tensor]) -> None:
        names = self._names_of(tensors)
        self.model.forget_latest(tensors)
        self.model.detector.cancel_scan()
        if self._resumed is not None and self._resumed_at == self._steps:
            self.model.resume(self._resumed, names)
        elif self.local_step > 0:
            self.buffer_sync.note_written(tensors)
            self.model.note(dict.fromkeys(names, Change(Write.LARGE)))
            for name in self._displaced.keys() & names:
                self._undo_if_swapped_back(name, self._displaced[name])
            self.model.detector.accept(names)

    def _undo_if_swapped_back(self, name: str, displaced: _Displaced) -> None:
        """The user's backup holds the global weights. Taken at its word, it would drop the unfinished round."""
        parameter, local = self.parameters[name], local_data(self.parameters[name])
        if self.model.checksum_of(local) != displaced.exported:
            displaced.replaced = True
        elif displaced.replaced:
            loaded = self.model.store.copy_of(local)
            local.copy_(self._displaced.pop(name).local)
            self.model.histories[name].write = displaced.write
            self.model.show_latest({parameter: loaded})

    def show_through_shards(self, roots: Iterable[nn.Module], reshard: Callable[[nn.Module], None]) -> None:
        """For a model that gathers its parameters from shards. See `ModelView.show_through_shards`."""
        self._view.show_through_shards(roots, reshard)

    def export_to_host(self) -> None:
        """Leave offloaded weights on the host in a state dict. Only a user who asked for offload expects that."""
        self._view.exports_to_host = True

    @property
    def shared_kinds(self) -> set[str]:
        """The kinds of tensors in the saved state that are the same in all replicas, as a rule."""
        outer = {kind for fragment in self.fragments for kind in fragment.outer_state}
        return {"agreed", *outer.difference(self._outer.rank_state)}

    def editing(self) -> AbstractContextManager[None]:
        return self._view.editing()

    @torch.no_grad()
    def synchronize(self) -> None:
        """End the round now, so that all ranks hold one model."""
        if self.local_step > 0:
            self._catch_up()
            self._view.collect_edits()
            self._displaced.clear()
            self._merge(self._inner.copies)
            self.model.average_exactly(self._agreed_copies())
            self.model.average_exactly(self._others())
            self.buffer_sync.cancel()
            if buffers := self.buffers():
                self.link.broadcast_all(buffers)
                self.model.keep_statistics()
            self.model.forget_latest()
            self._resumed = None

    def _others(self) -> dict[str, Tensor]:
        frozen = self.frozen().items()
        return {name: local_data(p) for name, p in frozen if p not in self.model.names and p.is_floating_point()}

    def _agreed_copies(self) -> dict[str, Tensor]:
        """The optimizers' copies of the weights that all ranks have found."""
        copies = self._inner.copies()
        counts = torch.tensor([len(copies.get(name, ())) for name in self.parameters], device=self.link.device)
        least = self.link.all_reduce(counts.byte(), "MIN").tolist()
        return {
            f"{name} (copy {index} in the optimizer)": copies[name][index]
            for name, count in zip(self.parameters, least, strict=True)
            for index in range(count)
        }

    def _merge(self, copies: Callable[[], Copies], shares: Sequence[float] | None = None) -> None:
        """Leave all ranks' training in the global and local weights. What a user has written is averaged exactly."""
        model = self.model
        self._forget_export()
        model.detector.cancel_scan()
        writes = model.detector.scan(self.parameters)
        self._take_in(writes)
        for name in self._inner.with_own_step():  # Such an optimizer may apply a constraint inside its step.
            model.histories[name].constrained |= rests_on_a_bound(local_data(self.parameters[name]))
        off_device = any(parameter.device != self.link.device for parameter in self.parameters.values())
        flags = [off_device or name in writes or h.replaced or h.constrained for name, h in model.histories.items()]
        flags = self.link.all_reduce(torch.tensor(flags, device=self.link.device).byte(), "MAX").tolist()
        exact = list(itertools.compress(self.parameters, flags))
        self._replace(exact)
        self._agree_on(exact, copies)
        if model.replicas_diverged:
            for fragment in self.fragments:
                fragment.finish_sync()
            model.apply_corrections(self.parameters, copies)
            rest = [fragment for fragment in self.fragments if not set(fragment.names) <= set(exact)]
            sizes = [sum(self.parameters[name].numel() for name in fragment.names) for fragment in rest]
            for batch in consecutive_runs(rest, sizes, _LAST_PIECES * piece_entries(sum(sizes))):
                last = [fragment.for_last_round() for fragment in batch]
                for fragment in last:
                    fragment.start_sync(shares)
                for fragment in last:
                    fragment.finish_sync()
                model.corrections.clear()
            found = copies()
            for name, weight in model.weights.items():
                model.set_local(name, weight, found)
        for fragment in self.fragments:
            fragment.take_replaced()
        model.replicas_diverged = False
        model.detector.accept(self.parameters)

    @torch.no_grad()
    @torch.inference_mode(False)
    def consolidate(self) -> None:
        """Work out what `synchronize` would give, show that until the next step, and go back to where we were."""
        if self.is_consolidated:
            return
        model, state = self.model, self.state_dict()
        for name, kinds in state["local"]["weights"].items():
            kinds["agreed"] = model.weights[name].to("cpu", copy=True)
            kinds.pop("exported", None)
        self._merge(copies=dict)  # The optimizers' copies stay as they are.
        self._load(state)  # It goes on showing what the parameters held.

        others = self._others()
        differing = dict(itertools.compress(others.items(), model.differing(list(others.values()))))
        means = {name: tensor.clone() for name, tensor in differing.items()}
        model.average_exactly(means)
        buffers = {buffer: buffer.clone() for buffer in self.buffers()}
        self.link.broadcast_all(buffers.values())
        model.show_latest({self.frozen()[name]: mean for name, mean in means.items()} | buffers)
        self._consolidated_at = self._steps

    def rebind(self, link: Link) -> None:
        super().rebind(link)
        self.buffer_sync.abandon_link()

    def remove(self) -> None:
        """Leave the shared model in place."""
        self._probe.fault = None
        self._view.remove()
        self.model.detector.release()

    def state_dict(self) -> State:
        self._catch_up()
        self._view.collect_edits()
        self.model.store.wait()
        self._saved_at = self._steps
        state, weights = save_state(self.engines), self.model.state()
        for fragment in self.fragments:
            fragment.save_into(state["tensors"], weights)
        tested = min(self._probe.updates.values(), default=self._probe.credit)
        checks = {"tested_updates": tested, "watching": bool(self.model.detector.fingerprints)}
        checks["residual_is_local"] = self._outer.keeps_residual_local
        checks["sync_delay"] = self.config.sync_delay or 0
        checks |= {f"copy {kind}": True for kind in self._inner.copy_kinds}
        local = {
            "version": _STATE_VERSION,
            "steps": self._steps,
            "period": self.config.local_steps,
            "warmup": self.config.warmup_steps,
            "residual_in_bf16": self.engines[0].config.residual_type == torch.bfloat16,
            "checks": {key: torch.tensor(value, device="cpu") for key, value in checks.items()},
            "weights": tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), weights),
            "buffers": self.buffer_sync.state_dict(),
        }
        return state | {"local": local}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> str | None:
        check_version(state)
        require_version("This state of local steps", state.get("local", {}).get("version", 1), _STATE_VERSION)
        self._view.collect_edits()
        for tensor, value in self._shared_values(self.model.names).items():
            local_data(tensor).copy_(value)
        self._displaced.clear()
        self._consolidated_at = -1
        self._probe.updates.clear()
        self._probe.credit = int(state.get("local", {}).get("checks", {}).get("tested_updates", 0))
        if self.config.sync_delay is None and state.get("local", {}).get("period") == self.config.local_steps:
            self.set_delay(int(state["local"].get("checks", {}).get("sync_delay", 0)) or None)
        state = self._with_residuals_in_place(state)
        note = self._load(state)
        self.buffer_sync.load_state_dict(state.get("local", {}).get("buffers", {}))
        self._resumed = state["local"]["weights"] if "local" in state and not self.warming_up else None
        self._resumed_at = self._steps
        return note

    def _with_residuals_in_place(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """If another outer optimizer saved the state, move the residuals into or out of the local weights."""
        local = state.get("local", {})
        if not local or bool(local.get("checks", {}).get("residual_is_local")) == self._outer.keeps_residual_local:
            return state
        sign, weights = -1 if self._outer.keeps_residual_local else 1, dict(local["weights"])
        for name, kinds in local["weights"].items():
            residual = without_owners(state["tensors"].get(name, {})).get("state", {}).get("residual")
            if residual is not None and "own" in kinds:
                weights[name] = {**kinds, "correction": kinds.get("correction", 0) + sign * residual.float()}
        return {**state, "local": {**local, "weights": weights}}

    def _load(self, state: Mapping[str, Any]) -> str | None:
        """The parameters must hold the shared model."""
        local, tensors = state.get("local", {}), state.get("tensors", {})
        self._steps = local.get("steps", max((entry["steps"] for entry in tensors.values()), default=0))
        schedule = {"period": self.config.local_steps, "warmup": self.config.warmup_steps}
        same_schedule = schedule.items() <= local.items()
        weights = local.get("weights", {}) if same_schedule or not self.warming_up else {}
        checks = local.get("checks", {})
        in_fp32 = self.config.residual_dtype == "auto" and local and not local.get("residual_in_bf16")
        for fragment in self.fragments:
            fragment.cancel_sync()
            fragment.keep_residuals_in("float32" if in_fp32 else self._outer.residual_dtype)  # A load rounds nothing.
        self.model.store.wait()
        note = load_state(self.engines, state if local else {})
        for fragment in self.fragments:
            fragment.load_from(tensors if local else {}, weights, same_schedule)
        self.model.replicas_diverged = False
        self.model.forget_latest()
        self.model.detector.cancel_scan()
        self._inner.copy_kinds |= {key.removeprefix("copy ") for key in checks if key.startswith("copy ")}
        if checks.get("watching"):
            self.model.detector.watch()
        self.model.resume(weights, self.parameters)
        if not local and any(entry["state"] for entry in tensors.values()):
            return "The saved state is of gradients, not of local steps. Kept: the step count. Dropped: the rest."
        return note
