"""Compression between the replicas of an FSDP2 model with hybrid sharding (HSDP)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import open_link, ranks_by_machine
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.state import State, check_version
from gradcomp_lightning.sync.base import Sync, before_forward
from gradcomp_lightning.sync.consistency import check_agreement
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.sync.fsdp2.gradients import ShardedGradients
from gradcomp_lightning.sync.fsdp2.internals import ShardedModel


def hybrid_mesh(device_type: str | None = None, ranks_per_machine: int | None = None) -> Any:
    """Make a mesh for HSDP, on which `fully_shard` shards inside each machine and replicates between them.

    Every rank must call it.

    Args:
        device_type: Such as "cuda". None: the accelerator, if there is one.
        ranks_per_machine: The consecutive ranks that share a replica. None: as launched.

    Returns:
        A `DeviceMesh` with the dimensions "replicate" and "shard".

    Raises:
        ValueError: There is only one machine, or the machines have unequal numbers of ranks.

    Example:
        >>> from gradcomp_lightning import hybrid_mesh
        >>> hybrid_mesh("cpu", ranks_per_machine=1).mesh_dim_names
        ('replicate', 'shard')
    """
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    device = torch.device(device_type or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    # A mesh selects this rank's GPU if the script has not. That must come before our collective.
    init_device_mesh(device.type, (dist.get_world_size(),))
    machines = ranks_by_machine(Link.world(device), ranks_per_machine)
    if len(machines) == 1 or len(set(map(len, machines))) > 1:
        raise ValueError(
            f"Hybrid sharding needs several machines with equal numbers of ranks, not {list(map(len, machines))}. "
            "Set ranks_per_machine to the number of ranks that share one replica."
        )
    return DeviceMesh(device.type, machines, mesh_dim_names=("replicate", "shard"))


class HybridSync(Sync):
    """This rank's compression of an FSDP2 model that is sharded inside each machine and replicated between them (HSDP).

    After each backward pass, the ranks that hold the same shard average its gradient. `register_compression` returns
    one for such a model.

    Args:
        model: Sharded by `fully_shard` on a `hybrid_mesh()`, or on another 2-D mesh of replicas and shards.
        config: The same on every rank.
        scaler: The `GradScaler`, if the loss is scaled.

    Raises:
        ValueError: The model is sharded in another way, the ranks' settings differ, or the config has local steps.

    Example:
        >>> import torch
        >>> from torch.distributed.fsdp import fully_shard
        >>> from gradcomp_lightning import CompressionConfig, HybridSync, hybrid_mesh
        >>> model = fully_shard(torch.nn.Linear(256, 256), mesh=hybrid_mesh("cpu", ranks_per_machine=1))
        >>> sync = HybridSync(model, CompressionConfig("quantization:bits=4"))
        >>> model(torch.randn(4, 256)).square().mean().backward()
        >>> sync.get_stats().avg_compression_ratio > 7
        True
    """

    averager: GradientAverager

    def __init__(self, model: nn.Module, config: CompressionConfig, scaler: GradScaler | None = None) -> None:
        self._sharded = sharded = ShardedModel(model)
        for group in (sharded.shards, sharded.replicas):
            check_agreement(config, scaler, group, sharded.device)
        config.check_overrides(sharded.parameters)
        if config.may_take_local_steps:
            raise ValueError(
                "Local steps, and so 'auto' and the presets for links, do not serve sharded models. Use a config with "
                "local_steps=1, such as 'default'."
            )
        self._shards = Link(sharded.shards, sharded.device)
        self._tag = f" (shard {self._shards.rank} of {self._shards.size})"
        replicas_per_machine = config.ranks_per_machine and max(config.ranks_per_machine // self._shards.size, 1)
        link = open_link(sharded.replicas, sharded.device, replicas_per_machine)
        super().__init__(model, sharded.parameters, link, config, scaler)
        self._forward_hook = before_forward(sharded.first_module, self._before_forward)
        self._gradients = ShardedGradients(sharded, self)

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._parameters.update(self._sharded.parameters)  # Loading a state may have replaced them.
            self._gradients.before_forward()
            self._before_training_forward(counts_as_step=not self._gradients.accumulating)

    def no_sync(self) -> AbstractContextManager[None]:
        """Return a context in which backward passes add to the sharded gradients, and nothing crosses the link."""
        return self._gradients.no_sync()

    def _gradient_averager(self) -> GradientAverager | None:
        return self.averager

    def _timing(self, first: bool, last: bool, nbytes: int) -> AbstractContextManager[None]:
        return nullcontext()

    def _step(self) -> None:
        pass

    def _after_pass(self) -> None:
        self._end_pass()

    def _unhook_model(self) -> None:
        self._forward_hook.remove()
        self._gradients.remove()

    def state_dict(self) -> State:
        """Return CPU copies of this rank's state. Its names carry the shard, so a mean of states never mixes two."""
        state = super().state_dict()
        return state | {"tensors": {name + self._tag: entry for name, entry in state["tensors"].items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state)
        saved = state.get("tensors", {})
        ours = {name.removesuffix(self._tag): entry for name, entry in saved.items() if name.endswith(self._tag)}
        super().load_state_dict({**state, "tensors": ours} if state else {})
        if saved and not ours:
            self.averager.engine.set_steps(max(entry["steps"] for entry in saved.values()))
            announce(
                f"The saved compression state is sharded in another way than this model{self._tag}. Kept: the step "
                "count. Dropped: the residuals and the method's state.",
                self.link.rank,
            )
