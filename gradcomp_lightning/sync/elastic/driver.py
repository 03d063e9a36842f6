"""Elastic training of one machine's model, clocked by its optimizers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradcomp_lightning.comm.elastic.link import ElasticLink, Machine, machine_seed
from gradcomp_lightning.comm.elastic.membership import PLAN, describe_job
from gradcomp_lightning.comm.elastic.shards import ShardedMachine
from gradcomp_lightning.common import announce, require_version
from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.fingerprints import checksum
from gradcomp_lightning.engine.state import STATE_VERSION, State, check_version
from gradcomp_lightning.engine.stats import Meter
from gradcomp_lightning.local_sgd.elastic import ElasticRounds
from gradcomp_lightning.optimizer_hooks import parameters_of
from gradcomp_lightning.sync.base import Sync
from gradcomp_lightning.sync.ddp.internals import under_join
from gradcomp_lightning.sync.elastic.progress import Progress
from gradcomp_lightning.sync.elastic.session import Session
from gradcomp_lightning.sync.fsdp2.internals import is_sharded, reshard, roots_of
from gradcomp_lightning.torch_compat import (
    is_dtensor,
    local_shard,
    persistent_buffers,
    plain_name,
    transient,
    tree_leaves,
    uncompiled,
)

_STATE_VERSION = 1
# The name for training that was done without a coordinator.
_OTHER_RUN = "resumed"


def vary_random_numbers() -> None:
    """Move torch's global generators by the machine's seed. Ranks that shared a seed still do."""
    torch.manual_seed((torch.initial_seed() + machine_seed()) % 2**63)


def _check_parallelism(module: nn.Module, ddp: DistributedDataParallel | None, has_roots: bool) -> None:
    sharded: list[Any] = list(filter(is_dtensor, module.parameters()))
    if not has_roots and (sharded or is_sharded(module)):
        raise ValueError("Inside an elastic machine, use DDP or FSDP2 (fully_shard), not FSDP1 or tensor parallelism.")
    if any(p.device.type != p.device_mesh.device_type for p in sharded):
        raise ValueError("Elastic training does not serve FSDP2's CPU offloading.")
    spans = [ddp.process_group.size()] if ddp else [p.device_mesh.size() for p in sharded]
    if any(span != dist.get_world_size() for span in spans):
        kind = "DDP" if ddp else "the mesh"
        raise ValueError(f"In elastic training a machine is a whole job, so {kind} must span all of its ranks.")


class ElasticSync(Sync):
    """This machine's part in an elastic run, in which separate jobs share rounds of local steps.

    With the setting `coordinator`, `register_compression` returns one, and the frameworks have one as `strategy.sync`
    or `compression.sync`. The machine joins the run at its first optimizer step.

    Args:
        model: A module. If the machine has several ranks: a DDP model, or one that `fully_shard` has sharded over them.
        config: One with `coordinator`. Apart from that, it must be the same on all machines.
        scaler: The `GradScaler`, if the loss is scaled.

    Raises:
        ConnectionError: No coordinator answers within 30 seconds.
        ValueError: DDP or FSDP2 spans only some of the job's ranks.

    Example:
        With `gradcomp coordinator` running:

        >>> import torch
        >>> from gradcomp_lightning import register_compression
        >>> def train(model, optimizer, batches):
        ...     sync = register_compression(model, "slow-link:coordinator=127.0.0.1:29510", optimizer)
        ...     for _ in sync.steps_until(1000):
        ...         optimizer.zero_grad()
        ...         model(next(batches)).backward()
        ...         optimizer.step()
        ...     sync.synchronize()
    """

    averager: ElasticRounds

    def __init__(self, model: nn.Module, config: CompressionConfig, scaler: GradScaler | None = None) -> None:
        assert config.coordinator is not None
        ddp = uncompiled(model) if isinstance(uncompiled(model), DistributedDataParallel) else None
        module = uncompiled(ddp.module if ddp else model)
        self._ddp = ddp
        self._roots = roots_of(module)
        self._reshard(module)
        _check_parallelism(module, ddp, bool(self._roots))
        trained = {plain_name(name): p for name, p in module.named_parameters() if p.requires_grad}
        if len({p.device for p in trained.values()}) != 1 or not all(map(Tensor.is_floating_point, trained.values())):
            raise ValueError("Elastic training needs trainable parameters that are real numbers on one device.")
        config.check_overrides(trained)
        self._shards = dist.get_world_size() if self._roots else 1
        if self._shards > 1:
            self._machine: Machine = ShardedMachine(config.coordinator)
        else:
            self._machine = Machine(config.coordinator, has_ranks=ddp is not None)
        vary_random_numbers()
        self.progress = Progress(config.local_steps)
        self._session: Session | None = None
        self.paused = False
        """While it is set before the first step, updates are this machine's own trials, and no part of the run."""
        self._run = ""
        self._updated: set[int] = set()
        """The ids of the optimizers that have updated the model in this step."""
        self._scheduled: list[int] = []
        self._first_inputs: list[Any] = []
        self._announced_end = False
        self._nbytes = sum(local_shard(parameter).nbytes for parameter in trained.values())
        called = self._roots[0] if self._roots else model
        self._input_hook = transient(called.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
        link = ElasticLink(self._machine, 0, 1, next(iter(trained.values())).device, Meter())
        super().__init__(module, trained, link, config, scaler)

    @property
    def group(self) -> dist.ProcessGroup:
        """There is none that lasts. Reading it raises AttributeError."""
        raise AttributeError("An elastic run has no lasting process group. `machines` names those that take part.")

    @property
    def steps(self) -> int:
        """The run's step count, which goes with whichever machine is ahead."""
        return self.progress.steps

    @property
    def finished(self) -> bool:
        """Whether the run has ended. The model is then the same on all machines, and further steps do not change it."""
        return self._session is not None and self._session.finished

    @property
    def machines(self) -> list[str]:
        """The names of the machines in the run, as the log has them. The first holds the model."""
        return self._session.plan.members if self._session and self._session.plan else []

    @property
    def is_main_machine(self) -> bool:
        """True on one machine, for what should be done once, such as an upload. If it fails, another takes over."""
        return self.machines[:1] == [self._machine.name]

    def steps_until(self, total: int) -> Iterator[int]:
        """Stand in for `range(total)` in a training loop.

        Args:
            total: The steps of the whole run.

        Yields:
            The run's step count, until it reaches `total` or the run ends. It skips the steps that this machine misses.
        """
        self.progress.loop_follows = True
        while self.steps < total and not self.finished:
            yield self.steps

    def _start_averager(self, config: CompressionConfig) -> None:
        self.averager = ElasticRounds(self._module, self._parameters, self.link, config)
        self.averager.frozen = self._frozen
        self.averager.buffers = lambda: list(self._buffers().values())
        if self._roots:
            self.averager.show_through_shards(self._roots, reshard)

    def _reshard(self, module: nn.Module) -> None:
        if self._roots:
            reshard(module)

    def _frozen(self) -> dict[str, Tensor]:
        named = ((plain_name(name), parameter) for name, parameter in self._module.named_parameters())
        return {name: parameter for name, parameter in named if parameter not in self.averager.model.names}

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in persistent_buffers(self._module).items() if not buffer.is_sparse}

    def _note_inputs(self, module: nn.Module, *inputs: Any) -> None:
        if torch.is_grad_enabled() and not self._first_inputs:
            self._first_inputs.append(inputs)

    def _join(self) -> Session:
        self._input_hook.remove()
        inputs = [x.detach() for x in tree_leaves(self._first_inputs) if type(x) is Tensor and not x.is_sparse]
        first_batch = int(checksum(inputs, self.link.device)) if inputs else None
        self._first_inputs.clear()
        shapes = {
            plain_name(name): f"{str(p.dtype).removeprefix('torch.')} {tuple(p.shape)}"
            + ("" if p in self.averager.model.names else ", frozen")
            + "".join(f", {placement!r}" for placement in getattr(p, "placements", ()))
            + ("" if p.is_contiguous() else f", strides {p.stride()}")
            for name, p in self._module.named_parameters()
        }
        settings = self.config.to_dict() | {
            "coordinator": None,
            "optimizers": [type(optimizer).__name__ for optimizer in self._optimizers],
            "schedulers": [type(schedule.scheduler).__name__ for schedule in self.progress.schedules],
            PLAN: self.progress.planned,
            "step counters": len(self.progress.counters),
        }
        if self._shards > 1:
            settings["the number of shards"] = self._shards
        self._machine.ask(lambda member: member.join(describe_job(settings, shapes), shapes, first_batch))
        return Session(self._machine, self.averager, self.progress, self._optimizers, self._buffers, self._run)

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._ddp is not None and under_join(self._ddp) and self._ddp.process_group.size() > 1:
            raise ValueError(
                "Elastic training does not serve join(), since all ranks of a machine take part in each round. Give "
                "them equal numbers of batches, or loop with sync.steps_until()."
            )
        thawed = (p for p in parameters_of(optimizer) if p not in self.averager.model.names and p.grad is not None)
        if (others := set(thawed)) and (names := [name for name, p in self._frozen().items() if p in others]):
            raise ValueError(
                f"{names[0]!r} was frozen when elastic training was set up, so the machines would not share its "
                "updates. Leave it trainable from the start, with a learning rate of zero until it is due."
            )
        if optimizer not in self._optimizers:
            attached = {parameter for each in self._optimizers for parameter in parameters_of(each)}
            if attached.isdisjoint(parameters_of(optimizer)):  # Otherwise it works for one that is attached.
                self.attach(optimizer)
        self.progress.keep_to_schedules()
        self.averager.before_update(optimizer)

    def _only_makes_state(self, optimizer: Optimizer) -> bool:
        """Before it loads into an optimizer, torch's distributed checkpointing steps it at a learning rate of zero."""
        return not self._first_inputs and all(group.get("lr") == 0 for group in optimizer.param_groups)

    def _after_update(self, optimizer: Optimizer) -> None:
        self.averager.after_update(optimizer)
        if self._session is None and (self.paused or self._only_makes_state(optimizer)):
            self.averager.model.replicas_diverged = False
            return
        if self.finished:
            self.averager.drop_own_training()
            if not self._announced_end:
                self._announced_end = True
                note = "The run has ended, so further steps change nothing. End your loop when sync.finished is true."
                announce(note, self._machine.rank)
            return
        if self._updated and id(optimizer) not in self._updated:  # A step lasts until an optimizer comes again.
            self._updated.add(id(optimizer))
            return
        self._updated = {id(optimizer)}
        if self._scheduled != (attached := list(map(id, self._optimizers))):
            self._scheduled = attached
            self.progress.find_schedules(self._optimizers)
        if not self.steps and self.progress.counters and (resumed_at := self.progress.counters[0].read()):
            self.progress.steps, self._run = resumed_at, _OTHER_RUN
        self.progress.count_step()
        self.meter.steps += 1
        self._session = self._session or self._join()
        self._session.keep_up()
        self.link = self.averager.link
        self.meter.add(dense_bytes=self.link.all_reduce_bytes(self._nbytes))

    def synchronize(self) -> None:
        """End the run on all machines, with one model that holds all their training. Every rank here must call it."""
        if self._session is not None and not self.removed:
            self._reshard(self._module)
            self._session.end()

    def state_dict(self) -> State:
        """Return where the run is. The model's own state holds the global weights, which trail by up to a round."""
        run = self._session.run if self._session else self._run
        elastic = {"version": _STATE_VERSION, "steps": self.steps, "run": run}
        return {"version": STATE_VERSION, "tensors": {}, "elastic": elastic}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the first step, take over the step count. If the run has got further elsewhere, it goes on from there.

        Args:
            state: What `state_dict` returned on any machine, or in a job without a coordinator.

        Raises:
            ValueError: It was written by a newer release.
        """
        check_version(state)
        steps = [entry.get("steps", 0) for entry in (state.get("local", {}), *state.get("tensors", {}).values())]
        saved = state.get("elastic", {"version": 1, "steps": max(steps), "run": _OTHER_RUN * any(steps)})
        require_version("This state of elastic training", saved.get("version"), _STATE_VERSION)
        if self._session is None:
            self.progress.steps, self._run = saved["steps"], saved["run"]
            vary_random_numbers()  # Machines may have restored their generators from one checkpoint.

    def _unhook_model(self) -> None:
        self._input_hook.remove()
        self._machine.close()
