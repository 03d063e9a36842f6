"""Array operations that NumPy does several times faster than torch on the CPU. Other devices take torch's."""

import numpy as np
import torch
from torch import Tensor


def sort(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.detach().numpy())) if values.is_cpu else values.sort().values


def repeat(values: Tensor, counts: Tensor) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.repeat(values.numpy(), counts.numpy()))
    return values.repeat_interleave(counts)


def where_greater(values: Tensor, limits: Tensor) -> Tensor:
    """The positions at which flat `values` exceed `limits`."""
    if values.is_cpu:
        return torch.from_numpy(np.flatnonzero(values.numpy() > limits.numpy()))
    return (values > limits).nonzero().view(-1)


def largest(values: Tensor, count: int) -> Tensor:
    """The `count` largest values of each row, in descending order."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(np.partition(values.numpy(), -count)[:, -count:])).flip(1)
    return values.topk(count).values


def nth_smallest(values: Tensor, bounds: Tensor, places: Tensor) -> Tensor:
    """The value that sorting `values[bounds[i] : bounds[i + 1]]` would put at `places[i]`, for each run i."""
    if values.is_cpu:
        array, edges = values.numpy().copy(), bounds.tolist()
        for start, stop, place in zip(edges, edges[1:], places.tolist(), strict=False):
            array[start:stop].partition(place)
        return torch.from_numpy(array)[bounds[:-1] + places]
    ranked, order = values.sort()
    by_run = torch.bucketize(order, bounds, right=True).argsort(stable=True)
    return ranked[by_run[bounds[:-1] + places]]
