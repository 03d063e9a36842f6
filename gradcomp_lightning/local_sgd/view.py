"""Under local steps the replicas differ. These hooks show evaluation and `state_dict()` the shared model instead."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradcomp_lightning.engine.device import wait_for
from gradcomp_lightning.torch_compat import is_dtensor, local_data, sharded_like, transient, uncompiled, version_of


def _in_evaluation(action: Callable[[nn.Module], object]) -> Callable[..., None]:
    """A forward hook whose condition can be traced, so that it does not break a compiled training graph."""
    untraced = torch.compiler.disable(action)

    def hook(module: nn.Module, *_: object) -> None:
        if not module.training and not torch.is_grad_enabled():
            untraced(module)

    return hook


def _tensors_of(module: nn.Module, recurse: bool = False) -> dict[str, Tensor]:
    parameters = module.named_parameters(recurse=recurse, remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(recurse=recurse, remove_duplicate=False)))


def _finish_writing_shards(tensors: Iterable[Tensor]) -> None:
    """FSDP2 gathers on a stream that does not always wait for ours."""
    for device in {tensor.device for tensor in tensors if is_dtensor(tensor)}:
        wait_for(device)


class ModelView:
    """The hooks on one model.

    Args:
        module: The model.
        shared: For some of its parameters and buffers, returns what to show in place of those that differ.
        before_load: Hears of the parameters and buffers that `load_state_dict` is about to write.
        on_write: Hears of those that it has written, or an `editing` block, or the user through a state dict.
    """

    def __init__(
        self,
        module: nn.Module,
        shared: Callable[[Collection[Tensor]], Mapping[Tensor, Tensor]],
        before_load: Callable[[list[Tensor]], None],
        on_write: Callable[[list[Tensor]], None],
    ) -> None:
        self._module = module
        self._shared = shared
        self._on_load = before_load
        self._on_write = on_write
        self.exports_to_host = False
        """Whether a state dict may hold host tensors, so that it takes no memory on the device."""
        self.before_export: Callable[[], None] = lambda: None
        """It is called before a state dict gets a module's shared tensors."""
        self._exported: dict[Tensor, tuple[Tensor, int]] = {}
        """What the latest state dicts hold in place of each tensor, with its version."""
        self._hidden: dict[Tensor, Tensor] = {}
        """While the shared model is in place: the local memory of each tensor, or a copy of its local shard."""
        self._reshard: Callable[[nn.Module], None] = lambda _: None
        self._depth = 0
        self._incoming: dict[nn.Module, list[Tensor]] = {}
        handles = self._hook_evaluation(module)
        # On every owner of a tensor, because people also export and load parts of a model.
        for owner in filter(_tensors_of, uncompiled(module).modules()):
            handles += [
                owner.register_state_dict_post_hook(torch.compiler.disable(self._export)),
                owner.register_load_state_dict_pre_hook(self._before_load),
                owner.register_load_state_dict_post_hook(self._after_load),
            ]
        self._handles = list(map(transient, handles))

    def _hook_evaluation(self, module: nn.Module) -> list[RemovableHandle]:
        return [
            module.register_forward_pre_hook(_in_evaluation(self._show), prepend=True),
            module.register_forward_hook(_in_evaluation(self._hide), always_call=True),
        ]

    def show_through_shards(self, roots: Iterable[nn.Module], reshard: Callable[[nn.Module], None]) -> None:
        """Serve a model that gathers its parameters from shards.

        Args:
            roots: The outermost modules that gather. Calling one of them counts as calling the model.
            reshard: Makes a module drop what it has gathered. It is called whatever the shards hold, so that the
                ranks of a replica go on gathering together.
        """
        self._reshard = reshard
        for root in roots:
            if root is not self._module:
                self._handles += map(transient, self._hook_evaluation(root))

    @property
    def showing(self) -> bool:
        return self._depth > 0

    def _shared_in(self, module: nn.Module) -> Mapping[Tensor, Tensor]:
        self._reshard(module)
        self.collect_edits()
        return {} if self.showing else self._shared([*module.parameters(), *module.buffers()])

    def _show(self, module: nn.Module, copy: bool = False) -> Mapping[Tensor, Tensor]:
        shared = self._shared_in(module)
        self._depth += 1
        with torch.inference_mode(False):
            for tensor, value in shared.items():
                if is_dtensor(tensor):  # Its module gathers from this very memory.
                    self._hidden[tensor] = local_data(tensor).clone()
                    local_data(tensor).copy_(value)
                else:
                    self._hidden[tensor] = tensor.data
                    tensor.data = value.to(tensor, copy=copy)
        _finish_writing_shards(shared)
        return shared

    def _hide(self, module: nn.Module) -> None:
        self._reshard(module)
        self._depth = max(self._depth - 1, 0)
        if self.showing:
            return
        hidden, self._hidden = self._hidden, {}
        with torch.inference_mode(False):
            for tensor, local in hidden.items():
                if is_dtensor(tensor):
                    local_data(tensor).copy_(local)
                else:
                    tensor.data = local
        _finish_writing_shards(hidden)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """The parameters and buffers are the shared ones in this block, and those that it changes stay changed."""
        shared = self._show(self._module, copy=True)
        try:
            yield
        finally:
            written = [t for t, value in shared.items() if not torch.equal(local_data(t), value.to(local_data(t)))]
            for tensor in written:
                self._hidden[tensor].copy_(local_data(tensor))
            self._hide(self._module)
            self._on_write(written)

    def _export(self, owner: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        if self.showing:
            return
        # With `keep_vars`, the caller wants the parameters themselves.
        tensors = {prefix + key: t for key, t in _tensors_of(owner).items() if prefix + key in state}
        tensors = {key: t for key, t in tensors.items() if state[key] is not t}
        if tensors:
            self.before_export()
        self.collect_edits(tensors.values())
        shared = self._shared(tensors.values())
        for key, tensor in tensors.items():
            if tensor in shared:
                value = shared[tensor]
                device = value.device if self.exports_to_host and not is_dtensor(tensor) else tensor.device
                state[key] = sharded_like(value.to(device, tensor.dtype), tensor)
                self._exported[tensor] = state[key], version_of(state[key])

    def collect_edits(self, tensors: Collection[Tensor] | None = None) -> None:
        """A state dict shares memory with its model, and people write through it. Pass that on to these (None: all)."""
        edited = []
        for tensor in list(self._exported) if tensors is None else tensors:
            value, version = self._exported.pop(tensor, (tensor, version_of(tensor)))
            if version_of(value) != version:
                local_data(tensor).copy_(local_data(value))
                edited.append(tensor)
        if edited:
            self._on_write(edited)

    def _before_load(self, owner: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        self._incoming[owner] = [tensor for key, tensor in _tensors_of(owner).items() if prefix + key in state]
        if not self.showing:
            for tensor in self._incoming[owner]:
                self._exported.pop(tensor, None)
            self._on_load(self._incoming[owner])

    def _after_load(self, owner: nn.Module, *_: object) -> None:
        loaded = self._incoming.pop(owner, None)
        if loaded and not self.showing:
            self._on_write(loaded)

    def remove(self) -> None:
        """Take the hooks off, and leave the shared model in place."""
        for tensor, value in self._shared_in(self._module).items():
            local_data(tensor).copy_(value)
        for handle in self._handles:
            handle.remove()
