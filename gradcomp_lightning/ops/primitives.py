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
    """The `count` largest values along the last dimension, in descending order."""
    if values.is_cpu:
        return torch.from_numpy(np.sort(values.numpy())[..., -count:]).flip(-1)
    return values.topk(count).values
