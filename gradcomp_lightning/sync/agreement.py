"""Checks that all ranks were given the same settings. Otherwise their collectives would not pair up."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch.amp import GradScaler

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.sync.collectives import gather_equal


def check_agreement(
    config: CompressionConfig, scaler: GradScaler | None, group: dist.ProcessGroup, device: torch.device
) -> None:
    """Raise on every rank unless all have the same config, and all or none scale the loss."""
    if group.size() == 1:
        return
    settings: dict[str, Any] = config.to_dict() | {"loss scaling": bool(scaler and scaler.is_enabled())}
    settings["overrides"] = list(settings["overrides"].items())  # Their order matters.
    # Not `all_gather_object`, which picks a GPU of its own.
    text = json.dumps(settings, default=lambda value: type(value).__name__).encode()
    longest = int(gather_equal(torch.tensor([len(text)], device=device), group).max())
    rows = gather_equal(torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=device), group)
    first, *others = (json.loads(bytes(row)) for row in rows.tolist())
    for rank, other in enumerate(others, 1):
        if other != first:
            keys = [key for key in first if key in other and first[key] != other[key]] or first.keys() ^ other.keys()
            differences = (
                f"{key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on rank {rank}" for key in keys
            )
            raise ValueError(
                f"The ranks have different compression settings: {'; '.join(differences)}. Give all the same config, "
                "and check GRADCOMP_CONFIG and the installed release on each machine."
            )
