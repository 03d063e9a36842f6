"""The checks and measurements of `gradcomp check`. They use the default process group, and raise on a wrong result."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from gradcomp_lightning.comm.link import Link
from gradcomp_lightning.comm.topology import exchange_over, open_link
from gradcomp_lightning.config import CompressionConfig, resolve_config
from gradcomp_lightning.engine import Engine, TensorInfo
from gradcomp_lightning.engine.exchange import complete
from gradcomp_lightning.engine.transaction import Transaction
from gradcomp_lightning.ops import Shape
from gradcomp_lightning.ops.backend import use_backend
from gradcomp_lightning.tuning.measure import LinkSpeed, probe_link

Checks = dict[str, Callable[[], None]]
# Between them these use every kind of kernel.
_KERNEL_SPECS = ("default", "signsgd", "topk", "topk:k=0.0625,block_size=16,bits=2", "threshold", "bimodal", "natural")
_SMALL: list[Shape] = [(192, 160), (1001,)]
_LARGEST_PROBE = 2**28


def _random(shapes: list[Shape], seed: int, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    drawn = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    return {str(index): tensor.to(device) for index, tensor in enumerate(drawn)}


def _engine(shapes: list[Shape], config: CompressionConfig, device: torch.device, link: Link | None) -> Engine:
    infos = [TensorInfo(str(index), shape, torch.float32) for index, shape in enumerate(shapes)]
    nbytes = 4 * sum(torch.Size(shape).numel() for shape in shapes)
    return Engine(infos, config, device, exchange_over(link, config, nbytes) if link else None)


def _link_for(config: CompressionConfig, device: torch.device) -> Link:
    return open_link(Link.world(device).group, device, config.ranks_per_machine)


def _average(engine: Engine, tensors: dict[str, Tensor]) -> Tensor:
    """The tensors' means, end to end."""
    transaction = Transaction(engine)
    transaction.submit(tensors)
    transaction.finish()
    return _flat(tensors)


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _check_kernels(spec: str, device: torch.device) -> None:
    config, cpu = resolve_config(spec), torch.device("cpu")
    given = _flat(_random(_SMALL, 0, cpu))
    with use_backend("torch"):
        expected = _average(_engine(_SMALL, config, cpu, None), _random(_SMALL, 0, cpu))
    engine = _engine(_SMALL, config, device, None)
    result = _average(engine, _random(_SMALL, 0, device)).cpu()
    # A value at the edge between two levels may round either way.
    if not (gap := float((result - expected).norm() / expected.norm())) < 0.1:
        raise AssertionError(f"the result is {gap:.0%} away from that of the torch kernels on the CPU")
    assert_close(result + _flat(engine.residuals).cpu(), given, atol=1e-3, rtol=0)


def kernel_checks(device: torch.device) -> Checks:
    return {f"kernels of {spec}": partial(_check_kernels, spec, device) for spec in _KERNEL_SPECS}


def collective_checks(device: torch.device) -> Checks:
    link = Link.world(device)
    rank, ranks = link.rank, link.size

    def rows(of: int) -> Tensor:
        return (torch.arange(64 * ranks, device=device).view(ranks, 64) * 7 + 3 * of) % 251

    def everyones(row: int) -> Tensor:
        return torch.stack([rows(other)[row] for other in range(ranks)])

    def all_reduce() -> None:
        for dtype in (torch.float32, torch.bfloat16):
            assert_close(link.all_reduce((rows(0) * (rank == ranks - 1)).to(dtype)), rows(0).to(dtype))

    return {
        "all-reduce": all_reduce,
        "all-gather": lambda: assert_close(link.all_gather(rows(rank)[0].byte()), everyones(0).byte()),
        "all-to-all": lambda: assert_close(complete(link.all_to_all_async(rows(rank).byte())), everyones(rank).byte()),
        "reduce-scatter": lambda: assert_close(
            link.reduce_scatter(rows(rank).float().view(-1)), everyones(rank).sum(0).float()
        ),
        "broadcast": lambda: assert_close(link.broadcast(rows(rank).byte()), rows(0).byte()),
    }


def _check_exchange(config: CompressionConfig, device: torch.device) -> None:
    link = _link_for(config, device)
    engine = _engine(_SMALL, config, device, link)
    tensors = _random(_SMALL, link.rank, device)
    given, result = _flat(tensors), _average(engine, tensors)
    sent = link.all_reduce(given - _flat(engine.whole_residuals()))
    assert_close(result, link.broadcast(result.clone()), atol=1e-4, rtol=0)
    assert_close(result, sent / link.size, atol=1e-3, rtol=0)


def exchange_checks(device: torch.device, ranks_per_machine: int | None) -> Checks:
    """The replicas agree and nothing is lost, through the exchange that training would use."""
    configs = {spec: resolve_config(spec) for spec in ("default", "topk")}
    return {
        f"exchange of {spec}": partial(
            _check_exchange, dataclasses.replace(config, ranks_per_machine=ranks_per_machine), device
        )
        for spec, config in configs.items()
    }


def measure_link(link: Link) -> LinkSpeed:
    return probe_link(link, 2**18, _LARGEST_PROBE, margin=0.3)
