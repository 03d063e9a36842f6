"""Distributed checkpoints under local steps, where the replicas' optimizers differ.

`torch.distributed.checkpoint` takes replicated tensors to be equal, and so saves each from any replica. One replica's
first moment of Adam over another's second, which is zero for a token that it never saw, gives an update with no bound.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from gradcomp_lightning.torch_compat import local_data


@functools.cache
def save_first_replica() -> None:
    """From now on, torch's planner takes all that is replicated from the first replica, as a DDP job saves rank 0's.

    It is changed on the class, because the frameworks make their own planners.
    """
    from torch.distributed.checkpoint import DefaultSavePlanner  # It is slow to import.

    set_up = DefaultSavePlanner.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(planner: Any, *args: Any, **kwargs: Any) -> None:
        planner.dedup_save_to_lowest_rank = True
        set_up(planner, *args, **kwargs)

    DefaultSavePlanner.set_up_planner = set_up_planner  # type: ignore[method-assign,assignment]


@torch.no_grad()
def bound_moments(optimizers: Iterable[Optimizer]) -> None:
    """Keep Adam's next steps within the learning rate, in case an earlier release or another planner mixed replicas."""
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        if "exp_avg" in state and "exp_avg_sq" in state:
            first, bound = local_data(state["exp_avg"]), local_data(state["exp_avg_sq"]).sqrt()
            if first.shape == bound.shape:
                first.clamp_(-bound, bound)
