"""Refuses, at the forward pass, the uses of DDP that would crash obscurely or train wrongly."""

from torch.nn.parallel import DistributedDataParallel


def check_forward(ddp: DistributedDataParallel) -> None:
    if ddp.static_graph and not ddp.require_backward_grad_sync and not ddp._static_graph_delay_allreduce_enqueued:
        raise ValueError(
            "With static_graph=True, DDP itself fails if its first backward pass accumulates (no_sync). Turn off "
            "static_graph or gradient accumulation."
        )
    if ddp._join_config.enable and not getattr(ddp, "_divide_by_initial_world_size", True):
        raise ValueError(
            "DDP ignores join(divide_by_initial_world_size=False) under a communication hook, so compression "
            "cannot honour it. Use the default, True."
        )
