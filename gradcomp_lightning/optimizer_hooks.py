"""Running our code inside an optimizer's step: where the gradients are final, and where the weights have changed."""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.torch_compat import step_pre_hooks, to_front

# torch wraps the `step` of every optimizer class in this code, which runs the hooks.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def unwrap(optimizer: Any) -> Optimizer:
    """The torch optimizer inside any wrappers of Lightning, Fabric or Accelerate."""
    inner = optimizer
    while step_pre_hooks(inner) is None:  # The wrappers pass isinstance checks.
        inner = getattr(inner, "optimizer", None)
        if inner is None:
            raise TypeError(f"Expected a torch optimizer or a wrapper of one, not {type(optimizer).__name__}.")
    return inner


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether its step is not one of torch's, and so may clip the gradients or constrain the weights."""
    return not type(optimizer).step.__module__.startswith("torch.optim")


def steps_under_way(optimizer: Optimizer) -> int:
    """How many calls of `optimizer.step` are on the stack. A subclass that calls `super().step()` makes two."""
    frame, count = inspect.currentframe(), 0
    while frame is not None:
        count += frame.f_code is _STEP_WRAPPER and frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return count


def before_update(optimizer: Any, fn: Callable[[], object]) -> RemovableHandle:
    """Call `fn()` once in each `optimizer.step`, after the gradients exist and before the update.

    If `step` is given a closure (Lightning's runs backward and the Trainer's clipping), `fn` follows the closure's
    first evaluation. Functions run in the order of their registration. A `GradScaler` does not call `step` after an
    overflow unless the optimizer is fused; a fused one carries `grad_scale` and `found_inf` while `fn` runs.
    """

    def hook(stepping: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if steps_under_way(stepping) > 1:
            return None
        positional = len(args) > 1 and callable(args[1])  # args[0] is the optimizer
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            fn()
            return None
        pending = True

        def closure_then_fn(*closure_args: Any, **closure_kwargs: Any) -> Any:
            nonlocal pending
            loss = closure(*closure_args, **closure_kwargs)
            if pending:
                pending = False
                fn()
            return loss

        if positional:
            return (args[0], closure_then_fn, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_fn}

    return unwrap(optimizer).register_step_pre_hook(hook)


_WATCHES: "WeakSet[UpdateWatch]" = WeakSet()


@functools.cache
def _watch_all_optimizers() -> None:
    """The hook stays for good: taking it off during a garbage collection could break torch's loop over hooks."""

    @torch.compiler.disable
    def discover(optimizer: Optimizer, *_: object) -> None:
        for watch in list(_WATCHES):
            watch.discover(optimizer)

    register_optimizer_step_pre_hook(discover)


class UpdateWatch:
    """Reports each step of any optimizer of `parameters`, also of one that the user never named or that another wraps.

    Our hooks go on an optimizer at its first step. They are nearer to the update than those of the user and of gradient
    processing, and so see the gradients that it really uses, and the weights as it leaves them.
    """

    def __init__(
        self, parameters: Collection[Tensor], before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]
    ) -> None:
        self._parameters, self._before, self._after = parameters, before, after
        self._handles: WeakKeyDictionary[Optimizer, list[RemovableHandle]] = WeakKeyDictionary()
        self._strangers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        """Optimizers of other parameters, with their numbers of groups."""
        self._wrappers: WeakSet[Optimizer] = WeakSet()
        """Optimizers that leave their whole update to another, and so may still skip or clip it."""
        _watch_all_optimizers()
        _WATCHES.add(self)

    def discover(self, optimizer: Optimizer) -> None:
        groups = len(optimizer.param_groups)
        if optimizer in self._handles or self._strangers.get(optimizer) == groups:
            return
        updated = set(parameters_of(optimizer))
        if updated.isdisjoint(self._parameters):
            self._strangers[optimizer] = groups
            return
        for other in self._handles:
            if updated.issuperset(parameters_of(other)) and steps_under_way(other):
                self._wrappers.add(other)
        # The optimizer may outlive the model, and must not keep it alive.
        watch, stepping = weakref.ref(self), weakref.ref(optimizer)

        @torch.compiler.disable
        def before() -> None:
            if (live := watch()) and (current := stepping()) and current not in live._wrappers:
                live._before(current)

        @torch.compiler.disable
        def after(stepped: Optimizer, *_: object) -> None:
            if live := watch():
                live._after(stepped)

        self._handles[optimizer] = [
            before_update(optimizer, before),
            to_front(optimizer.register_step_post_hook(after)),
        ]

    def remove(self) -> None:
        _WATCHES.discard(self)
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
