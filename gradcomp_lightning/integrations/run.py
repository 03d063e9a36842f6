"""Compression and processing for a loop that the user owns: under Accelerate, transformers or Fabric."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradcomp_lightning.comm.objects import world_rank
from gradcomp_lightning.common import announce
from gradcomp_lightning.config import CompressionConfig, ConfigLike, resolve_config
from gradcomp_lightning.engine import CompressionStats
from gradcomp_lightning.integrations.meetings import Meetings
from gradcomp_lightning.optimizer_hooks import parameters_of, unwrap
from gradcomp_lightning.processing import GradientProcessingConfig, GradientProcessor
from gradcomp_lightning.spec import PROCESSING, read_environment
from gradcomp_lightning.sync import ElasticSync
from gradcomp_lightning.sync.register import AnySync, sync_for

ProcessingLike = GradientProcessingConfig | Mapping[str, Any] | None


class CompressedRun:
    """This is one rank's compression and gradient processing, for all the models and optimizers of a training run.

    `enable_compression` returns one, and `CompressedFabricStrategy` has one as `compression`. The framework hands it
    models and optimizers, in any order, and saves its state. You need it for stats, and to end a round of local steps.

    Args:
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
        processing: A `GradientProcessingConfig` or a mapping of its fields. None: `GRADCOMP_CONFIG`, or no processing.

    Attributes:
        processor: The `GradientProcessor`, or None if there is no processing.

    Raises:
        ValueError: `processing` has an unknown key or a bad value. `config` is checked when it is first used.

    Example:
        On each rank of a job, such as one that `torchrun` has started:

        >>> import torch
        >>> from accelerate import Accelerator
        >>> from gradcomp_lightning import enable_compression
        >>> accelerator = Accelerator()
        >>> compression = enable_compression(accelerator, "fast-link")  # a CompressedRun
        >>> model = torch.nn.Linear(256, 256)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> for _ in range(6):
        ...     optimizer.zero_grad()
        ...     accelerator.backward(model(torch.randn(8, 256, device=accelerator.device)).square().mean())
        ...     optimizer.step()
        >>> compression.synchronize()
        >>> compression.metrics()["compression/ratio"] > 10
        True
    """

    def __init__(self, config: ConfigLike = None, processing: ProcessingLike = None) -> None:
        self._config = config
        if processing is None:
            processing = read_environment().get(PROCESSING)
        self.processor = None if processing is None else GradientProcessor(processing)
        # The lists are weak, so that `release` frees memory. Until then, the two `_held` keep their entries alive.
        self._syncs: list[tuple[weakref.ref[nn.Module], weakref.ref[Any]]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._held_syncs: dict[nn.Module, AnySync] = {}
        self._held_optimizers: set[Optimizer] = set()
        self.meetings = Meetings(self._list_syncs)

    def _list_syncs(self) -> list[AnySync]:
        return list(self.syncs.values())

    @functools.cached_property
    def config(self) -> CompressionConfig:
        """The config. It is read on first use, since a launched script may define its method after its Accelerator."""
        return resolve_config(self._config)

    @property
    def syncs(self) -> dict[nn.Module, AnySync]:
        """The sync of each wrapped model, in the order in which they were set up."""
        pairs = ((model(), sync()) for model, sync in self._syncs)
        return {model: sync for model, sync in pairs if model is not None and sync is not None}

    @property
    def sync(self) -> AnySync | None:
        """The first model's sync, or None if no model is compressed."""
        return next(iter(self.syncs.values()), None)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, without the framework's wrappers, in the order in which they were set up."""
        optimizers = (reference() for reference in self._optimizers)
        return [optimizer for optimizer in optimizers if optimizer is not None]

    # For the user

    def metrics(self) -> dict[str, float]:
        """Read the values for a logger. On a GPU this waits for it.

        Returns:
            `compression/*` over the steps since the last call, and `gradients/*` if there is processing. The second
            model's keys begin with `compression/model_1/`, and so on.
        """
        values = self.processor.metrics() if self.processor else {}
        for index, sync in enumerate(self.syncs.values()):
            prefix = f"compression/model_{index}/" if index else "compression/"
            values |= {key.replace("compression/", prefix): value for key, value in sync.metrics().items()}
        return values

    def get_stats(self) -> CompressionStats:
        """Read what compression has saved and cost so far.

        Returns:
            The first model's totals, or those of no steps if no model is compressed.
        """
        return self.sync.get_stats() if self.sync else CompressionStats()

    def synchronize(self) -> None:
        """End the current round of local steps, so that every rank holds the global weights. All must call it."""
        for sync in self.syncs.values():
            sync.synchronize()

    def consolidate(self) -> None:
        """With local steps, have evaluation and `state_dict()` show all ranks' training. All must call it.

        That lasts until the next step, and training goes on as if it had not been called. It costs a few rounds' bytes.
        """
        for sync in self.syncs.values():
            sync.consolidate()

    @contextlib.contextmanager
    def global_weights(self) -> Iterator[None]:
        """Make every model's parameters the shared ones inside a `with` block, to read or to write.

        It needs no other rank, but make the same change on each. Call `consolidate` first to include the unfinished
        round of local steps.
        """
        with contextlib.ExitStack() as stack:
            for sync in self.syncs.values():
                stack.enter_context(sync.global_weights())
            yield

    def state_dict(self) -> dict[str, Any]:
        """Copy this rank's state, which differs from that of the other ranks.

        Returns:
            Plain data and CPU tensors: each sync's state under "models", and the processor's under "processing".
        """
        state = {"models": {str(index): sync.state_dict() for index, sync in enumerate(self.syncs.values())}}
        if self.processor:
            state["processing"] = self.processor.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore this rank's state, after the weights, the optimizers and the scaler have been loaded.

        Args:
            state: What `state_dict()` returned on this rank. Whatever it lacks starts afresh.

        Raises:
            ValueError: The state has an unknown format version.
        """
        models = state.get("models", {})
        for index, sync in enumerate(self.syncs.values()):
            if str(index) not in models:
                announce("The checkpoint has no compression state, so that starts afresh.", world_rank())
            sync.load_state_dict(models.get(str(index), {}))
        if self.processor and "processing" in state:
            self.processor.load_state_dict(state["processing"])
        elif self.processor:
            self.processor.reset()

    # For the frameworks' adapters

    def add_model(self, model: nn.Module, scaler: Any) -> AnySync:
        """Compress a model. It replaces released models, and any earlier wrapper of the same parameters.

        Args:
            model: A DDP or HSDP model. Adding one again keeps its sync.
            scaler: The `GradScaler`, or None.

        Returns:
            The model's sync.

        Raises:
            ValueError: The config is invalid, or cannot serve this model.
        """
        syncs = self.syncs
        if model not in syncs:
            parameters = set(model.parameters())
            for old in list(syncs):
                if old not in self._held_syncs or parameters == set(old.parameters()):
                    self._held_syncs.pop(old, None)
                    if isinstance(replaced := syncs.pop(old), ElasticSync):
                        replaced.remove()
            if syncs and self.config.coordinator is not None:
                raise ValueError("Elastic training takes one model. Put the models into one module, and set that up.")
            syncs[model] = sync_for(model, self.config, scaler)
            self._syncs = [(weakref.ref(each), weakref.ref(sync)) for each, sync in syncs.items()]
            if dist.is_initialized():
                self.meetings.renew()
        self._held_syncs[model] = syncs[model]
        self._attach_optimizers_to_syncs()
        return syncs[model]

    def add_optimizer(self, optimizer: Any, scaler: Any) -> None:
        """Attach an optimizer to the processor and to its models' syncs. A new one replaces released optimizers.

        Args:
            optimizer: A torch optimizer, or a framework's wrapper of one.
            scaler: The `GradScaler`, or None.

        Raises:
            TypeError: `optimizer` is neither.
        """
        optimizer = unwrap(optimizer)
        self._held_optimizers.add(optimizer)
        previous = [reference() for reference in self._optimizers]  # None stands for one that has been freed.
        if optimizer not in previous:
            current = [each for each in previous if each is not None and each in self._held_optimizers]
            current.append(optimizer)
            self._optimizers = [weakref.ref(each) for each in current]
            if self.processor:
                follow_optimizers(self.processor, previous, current, scaler)
        self._attach_optimizers_to_syncs()

    def _attach_optimizers_to_syncs(self) -> None:
        for model, sync in self.syncs.items():
            parameters = set(model.parameters())
            sync.set_optimizers(each for each in self.optimizers if not parameters.isdisjoint(parameters_of(each)))

    def release(self) -> None:
        """Stop keeping the models and optimizers alive. They work on while they live, until others take their place."""
        self._held_syncs.clear()
        self._held_optimizers.clear()

    def require_optimizer(self, remedy: str) -> None:
        """Refuse a backward pass without an optimizer that we would need.

        Args:
            remedy: A sentence that tells the user how to hand the optimizer to this framework.

        Raises:
            RuntimeError: No optimizer was added, though there is processing or a method that caps the momentum.
        """
        if self.optimizers:
            return
        if self.processor:
            raise RuntimeError(f"Gradient processing runs inside the optimizer's step. {remedy}")
        if self.syncs and (method := self.config.method_capping_momentum()):
            raise RuntimeError(f"{method.name} trains badly unless it caps the optimizer's momentum. {remedy}")


def follow_optimizers(
    processor: GradientProcessor, previous: Sequence[Optimizer | None], current: Sequence[Optimizer], scaler: Any
) -> None:
    """Move a processor from the `previous` optimizers to the `current` ones.

    Its state is numbered by optimizer. So it is kept if optimizers were only appended, and reset if any was replaced.
    """
    if list(current) == list(previous):
        return
    only_appended = list(current[: len(previous)]) == list(previous)
    if not only_appended:
        processor.detach()
        processor.reset()
    for optimizer in current:
        processor.attach(optimizer, scaler)
