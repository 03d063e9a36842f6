"""All that a trial uses of other libraries beyond their public interfaces. tests/trial/test_internals.py pins each."""

from typing import Any


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the arguments of a Lightning `DDPStrategy` that bear on what it computes."""
    return {**strategy._ddp_kwargs, "precision_plugin": strategy._precision_plugin}


def fabric_ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the same of Fabric's."""
    return {**strategy._ddp_kwargs, "precision": strategy._precision}
