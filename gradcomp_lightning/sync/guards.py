"""Refuses, at the forward pass, the uses of DDP that would crash obscurely or train wrongly."""

from torch.nn.parallel import DistributedDataParallel


class ForwardGuard:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        parameters = ddp.module.named_parameters() if ddp.process_group.size() > 1 else ()
        self._frozen = {
            name: p for name, p in parameters if not p.requires_grad and name not in ddp.parameters_to_ignore
        }

    def check(self) -> None:
        ddp = self._ddp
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
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise ValueError(
                    f"{name!r} was frozen when DDP wrapped the model, so DDP never averages its gradient, and the "
                    "replicas would diverge. Wrap the model unfrozen with find_unused_parameters=True, then freeze."
                )
