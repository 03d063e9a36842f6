"""What local SGD must know of the user's optimizers, the inner ones: their copies of the weights, and weight decay."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcomp_lightning.engine.fingerprints import sample
from gradcomp_lightning.needs import Need, needs_of
from gradcomp_lightning.optimizer_hooks import has_own_step, parameters_of
from gradcomp_lightning.torch_compat import local_data, local_shard, tree_leaves

Copies = Mapping[str, list[Tensor]]
_SAMPLED = 64
# How far a copy may be from the weights, in units of their norm. A kind of state is judged over all parameters, and
# may be another iterate. A tensor that belongs to no parameter must be the weights up to rounding.
_STATE_DISTANCE, _LOOSE_DISTANCE = 0.7, 0.02


def decay_factor(group: Mapping[str, Any]) -> float:
    """What weight decay multiplies a group's weights by in one step. 1 if it passes through an adaptive update."""
    if not group.get("weight_decay") or not group.get("lr") or not group.get("decoupled_weight_decay", True):
        return 1.0
    rate = float(group["lr"]) * float(group["weight_decay"])
    if "dampening" in group and group["momentum"] < 1:  # SGD's momentum repeats it.
        rate *= (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else 1
    return float(np.float32(1 - rate))


def normalizes_updates(optimizer: Optimizer) -> bool:
    """Whether its settings show that the size of an update follows the learning rate, and not the gradient.

    That holds for Adam, Muon, Lion and their kin. SGD can diverge on one rank's batches though it converges on the
    larger ones of all ranks. An optimizer that holds others is judged by those.
    """
    inside = [each for each in _attributes(optimizer) if isinstance(each, Optimizer)]
    groups = [group for each in inside or [optimizer] for group in each.param_groups]
    return all("dampening" not in group and group.keys() & {"eps", "betas", "ns_steps", "use_muon"} for group in groups)


def _is_plain(value: object) -> bool:
    """Whether it is a dense tensor of real numbers, or is sharded into such."""
    if not isinstance(value, Tensor):
        return False
    return type(local_shard(value)) in (Tensor, nn.Parameter) and value.is_floating_point() and not value.is_sparse


def _same_shape(first: Tensor, second: Tensor) -> bool:
    return local_shard(first).shape == local_shard(second).shape


def _address(tensor: Tensor) -> int:
    return local_shard(tensor).data_ptr()


def _sample(tensor: Tensor) -> Tensor:
    return sample(local_data(tensor), _SAMPLED).to("cpu", torch.float32)


def _attributes(optimizer: Optimizer) -> Iterator[Any]:
    """All that an optimizer holds beside its state and parameters, and the same of the optimizers inside it."""
    held = [value for key, value in vars(optimizer).items() if key not in ("state", "defaults", "param_groups")]
    held += [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    for leaf in tree_leaves([value for value in held if not isinstance(value, int | float | None)]):
        yield leaf
        if isinstance(leaf, Optimizer) and leaf is not optimizer:
            yield from parameters_of(leaf)


class InnerOptimizers:
    """Finds the tensors in which optimizers keep the weights for themselves, so that an outer step can move them too.

    Examples are fp32 master weights, the iterate `z` of schedule-free optimizers, and Lookahead's slow weights. They
    are told by their values, and by no name.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._known: WeakKeyDictionary[Optimizer, set[object]] = WeakKeyDictionary()
        """For each optimizer, the kinds of its state that are no copies."""
        self.copy_kinds: set[str] = set()
        """The kinds of state that are. A copy stays one, however far it later moves from the weights."""

    def updated(self) -> set[str]:
        """The names of the parameters that have an optimizer."""
        return {name for optimizer in list(self._known) for name in self.names_of(optimizer)}

    def with_own_step(self) -> set[str]:
        """The names of the parameters whose optimizer's step is not one of torch's."""
        return {name for optimizer in filter(has_own_step, list(self._known)) for name in self.names_of(optimizer)}

    def add(self, optimizer: Optimizer) -> None:
        self._known.setdefault(optimizer, set())

    def names_of(self, optimizer: Optimizer) -> list[str]:
        return [self._names[parameter] for parameter in parameters_of(optimizer) if parameter in self._names]

    def orthogonalized(self, optimizer: Optimizer) -> list[str]:
        needs = needs_of(optimizer).items()
        return [self._names[p] for p, need in needs if need == Need.WEAK_DIRECTIONS and p in self._names]

    def learning_rates(self, optimizer: Optimizer) -> dict[str, float]:
        """Of the coming step. It is 1 for an optimizer that has none."""
        rates = {}
        for group in optimizer.param_groups:
            rate = 1.0 if group.get("lr") is None else float(group["lr"])
            rates.update({self._names[p]: rate for p in group["params"] if p in self._names and p.grad is not None})
        return rates

    def decay_factors(self, optimizer: Optimizer) -> dict[str, float]:
        """Of the coming step. Half-precision parameters are left out, since rounding may swallow their decay."""
        factors = {}
        for group in optimizer.param_groups:
            if (factor := decay_factor(group)) != 1:
                decayed = (p for p in group["params"] if p in self._names and p.grad is not None and p.itemsize >= 4)
                factors.update({self._names[parameter]: factor for parameter in decayed})
        return factors

    def copies(self) -> Copies:
        """By parameter name. The host waits only for an optimizer that is new, or holds tensors beside its state."""
        found = defaultdict(list)
        for optimizer in list(self._known):
            for parameter, copy in (*self._copies_in_state(optimizer), *self._loose_copies(optimizer)):
                found[self._names[parameter]].append(local_data(copy))
        return {name: list({copy.data_ptr(): copy for copy in copies}.values()) for name, copies in found.items()}

    def _copies_in_state(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
        others, kinds = self._known[optimizer], defaultdict(list)
        for parameter, state in getattr(optimizer, "state", {}).items():
            if parameter in self._names and isinstance(state, Mapping):
                for kind, value in state.items():
                    if kind not in others and _is_plain(value) and _same_shape(value, parameter):
                        kinds[kind].append((parameter, value))
        for kind, pairs in kinds.items():
            if str(kind) not in self.copy_kinds:
                weights = torch.cat([_sample(parameter) for parameter, _ in pairs])
                values = torch.cat([_sample(value) for _, value in pairs])
                # A scalar parameter has the shape of the step count.
                if (values - weights).norm() < _STATE_DISTANCE * weights.norm() and any(p.ndim for p, _ in pairs):
                    self.copy_kinds.add(str(kind))
                elif weights.any():
                    others.add(kind)
            if str(kind) in self.copy_kinds:
                yield from (pair for pair in pairs if _address(pair[0]) != _address(pair[1]))

    def _loose_copies(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor]]:
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter in self._names]
        others = [each for each in _attributes(optimizer) if _is_plain(each) and each.ndim and each not in self._names]
        if not others:
            return
        taken = set(map(_address, (*self._names, *parameters_of(optimizer))))
        by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for tensor in others:
            if _address(tensor) not in taken:
                by_shape[local_shard(tensor).shape][tensor] = _sample(tensor)
        for parameter in parameters:
            if candidates := by_shape.get(local_shard(parameter).shape):
                weights = _sample(parameter)
                rounded = torch.stack(list(candidates.values())).to(parameter.dtype).float()
                distances = (rounded - weights).norm(dim=1)
                if distances.min() <= _LOOSE_DISTANCE * weights.norm():
                    nearest = list(candidates)[int(distances.argmin())]
                    del candidates[nearest]
                    yield parameter, nearest
