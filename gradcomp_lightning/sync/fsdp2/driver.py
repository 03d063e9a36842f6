"""Compression between the replicas of an FSDP2 model with hybrid sharding (HSDP)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import open_link, ranks_by_machine, reserve_groups, widen
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine.state import State, check_version
from gradcomp_lightning.local_sgd.averager import LocalSGD
from gradcomp_lightning.local_sgd.outer import OuterOptimizer
from gradcomp_lightning.local_sgd.rounds import MOST_BATCHES
from gradcomp_lightning.sync.base import Sync, before_forward
from gradcomp_lightning.sync.consistency import check_agreement
from gradcomp_lightning.sync.every_step import GradientAverager
from gradcomp_lightning.sync.fsdp2.checkpoints import bound_moments, save_first_replica
from gradcomp_lightning.sync.fsdp2.gradients import ShardedGradients
from gradcomp_lightning.sync.fsdp2.internals import ShardedModel, reshard, roots_of
from gradcomp_lightning.sync.sharding import Sharding
from gradcomp_lightning.torch_compat import collectives_in, to_front
from gradcomp_lightning.tuning.auto import AutoTuner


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

    The ranks that hold the same shard average its gradient, or under local steps its pseudo-gradient.
    `register_compression` returns one for such a model.

    Args:
        model: Sharded by `fully_shard` on a `hybrid_mesh()`, or on another 2-D mesh of replicas and shards.
        config: The same on every rank.
        scaler: The `GradScaler`, if the loss is scaled.

    Raises:
        ValueError: The model is sharded in another way, or the ranks' settings differ.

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

    def __init__(self, model: nn.Module, config: CompressionConfig, scaler: GradScaler | None = None) -> None:
        self._sharded = sharded = ShardedModel(model)
        for group in (sharded.shards, sharded.replicas):
            check_agreement(config, scaler, group, sharded.device)
        config.check_overrides(sharded.parameters)
        OuterOptimizer.from_config(config)  # A wrong name shows now, and not only once "auto" has chosen.
        if config.may_take_local_steps and (special := [n for n, p in sharded.parameters.items() if p.is_complex()]):
            raise ValueError(
                f"{min(special)!r} has a complex gradient, which local steps, and so 'auto', do not support."
            )
        self.shards = Link(sharded.shards, sharded.device)
        """The link to the other ranks of this replica."""
        replicas_per_machine = config.ranks_per_machine and max(config.ranks_per_machine // self.shards.size, 1)
        link = open_link(sharded.replicas, sharded.device, replicas_per_machine)
        if config.may_take_local_steps:
            if self.shards.size > 1 and self.shards.size * link.size == dist.get_world_size():
                reserve_groups(link, MOST_BATCHES)  # Now, since the shards may come to need them at different steps.
            widen(link, 1)
        self._moments_may_be_mixed = False
        self._before_updates: dict[Optimizer, int] = {}
        """For each optimizer that is stepping, the count of collectives between the replicas before its update."""
        super().__init__(model, sharded.parameters, link, config, scaler)
        self._start_tuner()
        self._forward_hook = to_front(before_forward(sharded.first_module, self._before_forward))
        self._gradients = ShardedGradients(sharded, self)

    @property
    def predicted_step_seconds(self) -> float | None:
        """What the cost model expects of a step. None until the job and the link have been measured."""
        return self._tuner.predicted_step_seconds

    def no_sync(self) -> AbstractContextManager[None]:
        """Return a context in which backward passes add to the sharded gradients, and nothing crosses the link."""
        return self._gradients.no_sync()

    def synchronize(self) -> None:
        """With local steps, end the round now, so that all replicas hold one model. Every rank must call it."""
        if self.config.local_steps > 1:
            reshard(self._module)
        super().synchronize()

    def _start_tuner(self) -> None:
        self._tuner = AutoTuner(self._parameters, self.link, self._requested, self.shards)

    def _start_averager(self, config: CompressionConfig) -> None:
        parameters = self._sharded.parameters
        if config.local_steps > 1:  # In the model's order, which tells the output layer, as under DDP.
            reshard(self._module)
            places = {parameter: place for place, parameter in enumerate(self._module.parameters())}
            parameters = dict(sorted(parameters.items(), key=lambda item: places[item[1]]))
        self._parameters.clear()  # Others hold this dict too.
        self._parameters.update(parameters)
        super()._start_averager(config)
        self._warm_up: GradientAverager | None = None
        if isinstance(self.averager, LocalSGD):
            save_first_replica()
            self.averager.frozen = self._frozen
            self.averager.show_through_shards(roots_of(self._module), reshard)
            if config.warmup_steps:
                self._warm_up = GradientAverager(self._parameters, self.link, resolve_config("none"))

    def _frozen(self) -> dict[str, Tensor]:
        reshard(self._module)
        return {name: p for name, p in self._module.named_parameters() if not p.requires_grad}

    def _before_forward(self) -> None:
        """It runs before FSDP gathers any parameter."""
        if not torch.is_grad_enabled():
            return
        self._follow_replaced_parameters()
        self._gradients.before_forward()
        self._before_training_forward(counts_as_step=not self._gradients.accumulating)
        self._tuner.before_forward()
        if self._moments_may_be_mixed:
            self._moments_may_be_mixed = False
            bound_moments(self._optimizers)

    def _follow_replaced_parameters(self) -> None:
        """Loading a state may have put other tensors in their places."""
        parameters = self._sharded.parameters
        if all(parameter is self._parameters[name] for name, parameter in parameters.items()):
            return
        if isinstance(self.averager, LocalSGD):
            state = self.averager.state_dict()
            self._restart_averager(self.config)
            self.averager.load_state_dict(state)
        else:
            self._parameters.update(parameters)
        self._start_tuner()

    def _gradient_averager(self) -> GradientAverager | None:
        if isinstance(self.averager, LocalSGD):
            return self._warm_up if self.averager.warming_up else None
        return self.averager

    def _timing(self, first: bool, last: bool, nbytes: int) -> AbstractContextManager[None]:
        return self._tuner.timing(first, last, nbytes)

    def _step(self) -> None:
        if isinstance(self.averager, LocalSGD):
            self.averager.step()

    def _after_pass(self) -> None:
        self._end_pass()
        self._switch(self._tuner.after_pass(self.averager))

    def _before_update(self, optimizer: Optimizer) -> None:
        super()._before_update(optimizer)
        self._tuner.before_update(optimizer)
        self._before_updates[optimizer] = collectives_in(self.group)

    def _after_update(self, optimizer: Optimizer) -> None:
        before = self._before_updates.pop(optimizer, None)
        if self.config.local_steps > 1 and before not in (None, collectives_in(self.group)):
            raise ValueError(
                f"Local steps cannot train this model: {type(optimizer).__name__} communicates between the replicas in "
                "its step, and so would mix their weights. A DTensor does that in a matrix product, as Muon's. Use an "
                "optimizer that works entry by entry, a config with local_steps=1 such as 'default', or 'auto'."
            )
        self._tuner.after_update(optimizer)
        super()._after_update(optimizer)

    def _unhook_model(self) -> None:
        self._forward_hook.remove()
        self._gradients.remove()

    def state_dict(self) -> State:
        """Return CPU copies of this rank's state. Its names carry the shard, so a mean of states never mixes two."""
        return Sharding(self._parameters).label(super().state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state)
        reshard(self._module)
        self._follow_replaced_parameters()
        state, note = Sharding(self._parameters).take(state)
        if note:
            announce(note, self.link.rank + self.shards.rank)
        delay = self.config.sync_delay
        super().load_state_dict(state)
        if self._requested.auto or self.config.sync_delay != delay:
            self._start_tuner()
        has_own = self.config.local_steps > 1 and state.get("own", {}).get("optimizers")
        self._moments_may_be_mixed = "local" in state and not has_own
