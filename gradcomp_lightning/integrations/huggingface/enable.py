"""`enable_compression`, which puts the right adapter on an `Accelerator` or a transformers `Trainer`."""

import sys
from typing import Any

from gradcomp_lightning.common import announce
from gradcomp_lightning.config import ConfigLike, resolve_config
from gradcomp_lightning.integrations.huggingface import internals
from gradcomp_lightning.integrations.huggingface.accelerate import adapter_of, check_replicas, has_adapter
from gradcomp_lightning.integrations.run import CompressedRun, ProcessingLike
from gradcomp_lightning.spec import describe


def enable_compression(target: Any, config: ConfigLike = None, processing: ProcessingLike = None) -> CompressedRun:
    """Compress the gradients of every model that `target` prepares from now on. Call it on every rank.

    The stats join the target's logs, and each rank's state joins its checkpoints. Calling it again with no settings
    returns the same object, which is how a script under `gradcomp launch` gets at it.

    Args:
        target: An `Accelerator` before `prepare()`, or a transformers `Trainer` before `train()`.
        config: A method, a `CompressionConfig`, a dict or a spec string. None: `GRADCOMP_CONFIG`, or the default.
        processing: A `GradientProcessingConfig` or a mapping of its fields. None: `GRADCOMP_CONFIG`, or no processing.

    Returns:
        This rank's `CompressedRun`, which has `metrics()`, `get_stats()`, `consolidate()` and `synchronize()`.

    Raises:
        TypeError: `target` is neither an `Accelerator` nor a transformers `Trainer`.
        ValueError: A setting is invalid, or the target uses neither DDP nor HSDP, but for example DeepSpeed or FSDP1.
        RuntimeError: The target has already prepared a model or an optimizer.

    Example:
        >>> import torch
        >>> from accelerate import Accelerator
        >>> from gradcomp_lightning import enable_compression
        >>> accelerator = Accelerator()
        >>> compression = enable_compression(accelerator, "topk:k=0.01", processing={"clipping": True})
        >>> model = torch.nn.Linear(256, 256)
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> accelerator.backward(model(torch.randn(8, 256, device=accelerator.device)).square().mean())
        >>> optimizer.step()
        >>> compression.get_stats().avg_compression_ratio > 10
        True
    """
    is_trainer = _is_instance(target, internals.TRAINER_MODULE, "Trainer")
    if not is_trainer and not _is_instance(target, internals.ACCELERATOR_MODULE, "Accelerator"):
        raise TypeError(
            f"enable_compression takes an Accelerator or a transformers Trainer, not {target!r}. Lightning takes "
            "strategy='compressed_ddp', and a DDP model register_compression()."
        )
    resolved = resolve_config(config)
    accelerator = target.accelerator if is_trainer else target
    enabled_before = has_adapter(accelerator)
    if config is not None or not enabled_before:
        check_replicas(accelerator, resolved)
    adapter = adapter_of(accelerator)

    if config is not None or processing is not None:
        old, new = adapter.run, CompressedRun(resolved, processing)
        if old.syncs or old.optimizers:
            raise RuntimeError("Compression is already running. Give its settings before prepare() or train().")
        if enabled_before and resolved != old.config:
            note = f"The script's {describe(resolved)!r} replaces the earlier setting {describe(old.config)!r}."
            announce(note, accelerator.process_index)
        adapter.run = new

    if is_trainer and not has_adapter(target):
        # Only here, because this file imports transformers.
        from gradcomp_lightning.integrations.huggingface.transformers import TrainerAdapter

        target.gradcomp_adapter = TrainerAdapter(target)
    return adapter.run


def _is_instance(target: object, module: str, class_name: str) -> bool:
    """Test without importing `module`: if it is not loaded, no instance of its class exists."""
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], class_name))
