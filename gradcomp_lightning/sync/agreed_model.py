"""With local steps the replicas differ. Evaluation and `state_dict()` see the weights that they last agreed on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class ModuleHook:
    """A module hook that does not follow its module into a copy or a pickle."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function and torch.compiler.disable(function)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleHook, ()


class AgreedModel:
    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor], on_load: Callable[[], None]) -> None:
        module = getattr(module, "_orig_mod", module)
        self._parameters = parameters
        self.weights = {
            name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
            for name, p in parameters.items()
        }
        self.apart = False
        """Whether the parameters may differ from `weights`."""
        self._own: list[Tensor] = []
        self._depth = 0
        self.handles: list[RemovableHandle] = [
            module.register_forward_pre_hook(ModuleHook(self._show), prepend=True),
            module.register_forward_hook(ModuleHook(self._hide), always_call=True),
            module.register_load_state_dict_post_hook(ModuleHook(lambda *_: on_load())),
        ]
        # On every owner of a parameter, because people also export parts of a model.
        self._agreed = {parameter: self.weights[name] for name, parameter in parameters.items()}
        for owner in module.modules():
            if any(parameter in self._agreed for parameter in owner.parameters(recurse=False)):
                self.handles.append(owner.register_state_dict_post_hook(ModuleHook(self._export)))

    def adopt_parameters(self) -> None:
        for name, parameter in self._parameters.items():
            self.weights[name].copy_(parameter.detach())

    def _show(self, module: nn.Module, args: object) -> None:
        self._depth += 1
        if self.apart and not self._own and not module.training and not torch.is_grad_enabled():
            self._shown_at = self._depth
            with torch.inference_mode(False):
                for parameter, agreed in self._agreed.items():
                    self._own.append(parameter.data)
                    parameter.data = agreed.to(parameter.dtype)

    def _hide(self, *_: object) -> None:
        if self._own and self._depth == self._shown_at:
            with torch.inference_mode(False):
                for parameter, own in zip(self._agreed, self._own, strict=True):
                    parameter.data = own
            self._own = []
        self._depth -= 1

    def _export(self, owner: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            kept_as_variable = state.get(prefix + name, parameter) is parameter
            if self.apart and parameter in self._agreed and not kept_as_variable:
                state[prefix + name] = self._agreed[parameter].to(parameter.dtype)
