"""Array operations that NumPy does several times faster than torch on the CPU. Other devices take torch's."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def sq_norm(values: Tensor) -> Tensor | float:
    """Return the sum of the squares of flat fp32 `values`: a number on the CPU, where reading it costs nothing."""
    if not values.is_cpu:
        return torch.dot(values, values)
    array = values.detach().numpy()
    return float(np.vdot(array, array))  # Unlike np.dot, it does not warn of an overflow.


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's norm, in fp32. The tensors share a device."""
    if all(t.is_cpu and t.dtype == torch.float32 and t.is_contiguous() for t in tensors):
        return torch.from_numpy(np.sqrt(np.array([sq_norm(tensor) for tensor in tensors], np.float32)))
    wide = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch.stack(torch._foreach_norm(list(tensors), dtype=wide)).float()


def nonzero_counts(tensors: Sequence[Tensor]) -> Tensor:
    """Return how many entries of each tensor are not zero. The tensors share a device. A GPU counts in fp32."""
    if all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors):
        return torch.tensor([np.count_nonzero(tensor.detach().numpy() != 0) for tensor in tensors], device="cpu")
    wide = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch.stack(torch._foreach_norm([tensor.detach() for tensor in tensors], 0, dtype=wide))


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return a column with the dot product of each pair of rows."""
    if left.is_cpu:
        return torch.from_numpy(np.matmul(left.numpy()[:, None], right.numpy()[:, :, None])[:, 0])
    return (left * right).sum(1, keepdim=True)


def not_negative(values: Tensor) -> Tensor:
    """Return 1 where a value is at least zero and 0 elsewhere, as uint8."""
    flags = torch.from_numpy(values.numpy() >= 0) if values.is_cpu else values >= 0
    return flags.view(torch.uint8)


def floor_divide(values: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.from_numpy(values.numpy() // np.asarray(divisor)) if values.is_cpu else values // divisor


def remainder(values: Tensor, divisor: Tensor | int) -> Tensor:
    if values.is_cpu and isinstance(divisor, int):
        return floor_divide(values, divisor).mul_(-divisor).add_(values)
    return values % divisor


def sort(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.detach().numpy())) if values.is_cpu else values.sort().values


def repeat(values: Tensor, counts: Tensor, total: int | None = None) -> Tensor:
    """Repeat the entries along the last axis. Given the `total` of `counts`, the host need not wait for a GPU."""
    if values.is_cpu:
        return torch.from_numpy(np.repeat(values.numpy(), counts.numpy(), -1))
    return values.repeat_interleave(counts, -1, output_size=total)


def put(target: Tensor, positions: Tensor, values: Tensor) -> None:
    """Write `values`, or one value, to distinct `positions` of flat fp32 `target`."""
    if target.is_cpu:
        target.numpy()[positions.numpy()] = values.numpy()
    else:
        target.index_put_((positions,), values)


def without(places: Tensor, *arrays: Tensor) -> list[Tensor]:
    """Return flat arrays of one length, with the entries at `places` left out."""
    kept = arrays[0].new_ones(arrays[0].shape, dtype=torch.bool)
    if not kept.is_cpu:
        kept.index_fill_(0, places, False)
        return [array[kept] for array in arrays]
    kept.numpy()[places.numpy()] = False
    return [torch.from_numpy(array.numpy()[kept.numpy()]) for array in arrays]


def where_greater(values: Tensor, bounds: Sequence[int], limits: Sequence[int]) -> Tensor:
    """Return the positions at which `values[bounds[i] : bounds[i + 1]]` exceed `limits[i]`.

    The runs cover all values.
    """
    if not values.is_cpu:
        lengths = torch.tensor(bounds, device=values.device).diff()
        return (values > repeat(values.new_tensor(limits), lengths)).nonzero()[:, 0]
    array = values.numpy()
    size = bounds[-1]
    flags = np.empty(size + size // 8, bool)
    for (start, stop), limit in zip(itertools.pairwise(bounds), limits, strict=True):
        np.greater(array[start:stop], limit, flags[start:stop])
    count = np.count_nonzero(flags[:size])
    # Up to a tenth of flags set, NumPy skips from one to the next, which is slower than its scan from a 28th on.
    extra = size // 8 if size // 28 < count <= size // 10 else 0
    flags[size : size + extra] = True
    return torch.from_numpy(flags[: size + extra].nonzero()[0][:count])


def largest(values: Tensor, count: int) -> Tensor:
    """Return the `count` largest values of each row, in descending order."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(np.partition(values.numpy(), -count)[:, -count:])).flip(1)
    return values.topk(count).values


def nth_smallest(values: Tensor, bounds: Tensor, places: Tensor) -> Tensor:
    """Return the value that sorting `values[bounds[i] : bounds[i + 1]]` would put at `places[i]`, for each run i."""
    if values.is_cpu:
        array = values.numpy().copy()
        edges = bounds.tolist()
        for start, stop, place in zip(edges, edges[1:], places.tolist(), strict=False):
            array[start:stop].partition(place)
        return torch.from_numpy(array)[bounds[:-1] + places]
    ranked, order = values.sort()
    by_run = torch.bucketize(order, bounds, right=True).argsort(stable=True)
    return ranked[by_run[bounds[:-1] + places]]
