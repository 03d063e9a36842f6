"""Each method as its paper writes it, in plain torch: what our codecs are timed against. No bit packing."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradcomp_lightning import PowerSGD


def _blocks(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x.flatten(), (0, -x.numel() % 128)).view(-1, 128)


def _like(blocks: Tensor, x: Tensor) -> Tensor:
    return blocks.flatten()[: x.numel()].view_as(x)


def _keep(x: Tensor, positions: Tensor) -> Tensor:
    return torch.zeros_like(x).flatten().index_copy_(0, positions, x.flatten()[positions]).view_as(x)


def _top(fraction: float) -> Callable[[Tensor], Tensor]:
    return lambda x: _keep(x, x.abs().flatten().topk(max(1, int(fraction * x.numel())), sorted=False).indices)


def _block_top(x: Tensor) -> Tensor:
    rows = _blocks(x)
    best = rows.abs().argmax(1, keepdim=True)
    return _like(torch.zeros_like(rows).scatter_(1, best, rows.gather(1, best)), x)


def _quantize(x: Tensor) -> Tensor:
    rows = _blocks(x)
    step = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 7
    return _like((rows / step).round().to(torch.int8) * step, x)


def _sign(x: Tensor) -> Tensor:
    rows = _blocks(x)
    return _like(rows.sign() * rows.abs().mean(1, keepdim=True), x)


def _ternary(x: Tensor) -> Tensor:
    rows = _blocks(x)
    kept = rows.abs() > 0.6 * rows.square().mean(1, keepdim=True).sqrt()
    size = (rows.abs() * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True).clamp_min(1)
    return _like(rows.sign() * kept * size, x)


def _lloyd_max(x: Tensor) -> Tensor:
    sample = x.flatten()[:: max(1, x.numel() // 32768)].contiguous()
    centres = sample.quantile(torch.linspace(0.03, 0.97, 16, device=x.device))
    for _ in range(12):
        centres = centres.scatter_reduce(0, torch.bucketize(sample, centres.unfold(0, 2, 1).mean(1)), sample, "mean")
    return centres[torch.bucketize(x.contiguous(), centres.unfold(0, 2, 1).mean(1))]


def _natural(x: Tensor) -> Tensor:
    low = x.abs().log2().floor().exp2()
    return x.sign() * low * (1 + (torch.rand_like(x) * low < x.abs() - low))


def _sketch(x: Tensor) -> Tensor:
    flat, columns = x.flatten(), max(1, x.numel() // 24)
    buckets = torch.randint(columns, (3, len(flat)), device=x.device)
    signs = torch.randint(2, (3, len(flat)), device=x.device) * 2.0 - 1
    table = flat.new_zeros(3, columns).scatter_add_(1, buckets, flat * signs)
    estimates = (table.gather(1, buckets) * signs).median(0).values
    return _keep(x, estimates.abs().topk(max(1, len(flat) // 16), sorted=False).indices)


def _low_rank(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def compress(x: Tensor) -> Tensor:
        if x.ndim < 2:
            return rounding(x)
        matrix = x.flatten(1)
        start = torch.linalg.qr(torch.randn(matrix.shape[1], PowerSGD().rank_for(*matrix.shape), device=x.device)).Q
        basis = torch.linalg.qr(rounding(matrix @ start)).Q
        return (basis @ rounding(basis.T @ matrix)).view_as(x)

    return compress


# By spec string: what the receiver makes of x.
TEXTBOOK: dict[str, Callable[[Tensor], Tensor]] = {
    "default": _low_rank(_quantize),
    "powersgd": _low_rank(lambda x: x),
    "quantization": _quantize,
    "signsgd": _sign,
    "ternary": _ternary,
    "topk:k=0.0078125,block_size=128": _block_top,
    "topk:k=0.01": _top(0.01),
    "threshold": lambda x: _keep(x, (x.abs() >= 2 * x.square().mean().sqrt()).flatten().nonzero().flatten()),
    "randomk": lambda x: _keep(x, torch.randperm(x.numel(), device=x.device)[: x.numel() // 10]),
    "ef21": _top(0.1),
    "layerwise": _top(0.05),
    "bimodal": _lloyd_max,
    "natural": _natural,
    "sketching": _sketch,
    "none": torch.clone,
}
