"""What local steps need in order to show a sharded model's global weights, through FSDP2's public methods."""

from collections.abc import Iterator

from torch import nn


def roots_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that `fully_shard` was applied to."""
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        yield module
    else:
        for child in module.children():
            yield from roots_of(child)


def reshard(module: nn.Module) -> None:
    """Drop the whole parameters that FSDP keeps after a forward pass, so that the next one gathers the shards anew."""
    from torch.distributed.fsdp import FSDPModule

    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()
