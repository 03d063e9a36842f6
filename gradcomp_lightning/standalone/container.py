"""The byte format of stored gradients: a safetensors file with a JSON header, a version and a checksum."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gradcomp_lightning.common import require_version
from gradcomp_lightning.ops import Shape
from gradcomp_lightning.spec import load_document

FORMAT_VERSION = 2
MAX_ENTRIES = 2**31
MAX_DIMENSIONS = 32
_HEADER, _CHECKSUM = "__header__", "__checksum__"


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def check_shape(shape: object) -> Shape:
    if not isinstance(shape, list | tuple) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r} is not a shape.")
    if len(shape) > MAX_DIMENSIONS or math.prod(max(size, 1) for size in shape) > MAX_ENTRIES:
        raise ValueError(
            f"A stored gradient may have 2**31 entries in {MAX_DIMENSIONS} dimensions, not {shape!r:.200}."
        )
    return tuple(shape)


def dump(kind: str, shape: Shape, dtype: torch.dtype, header: dict[str, Any], data: Mapping[str, Tensor]) -> bytes:
    described = {"format": kind, "version": FORMAT_VERSION, "shape": check_shape(shape), "dtype": str(dtype), **header}
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in data.items()}
    tensors[_HEADER] = torch.frombuffer(bytearray(json.dumps(described).encode()), dtype=torch.uint8)
    return safetensors.torch.save({**tensors, _CHECKSUM: torch.tensor([_checksum(tensors)], device="cpu")})


def load(kind: str, blob: bytes) -> tuple[Shape, torch.dtype, dict[str, Any], dict[str, Tensor]]:
    """Return the shape, dtype, header and data that `dump` was given. Raise ValueError if the bytes are damaged."""
    try:
        tensors = safetensors.torch.load(bytes(memoryview(blob)))
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError(f"These bytes are truncated, or are not a stored {kind}: {error}") from None
    if _HEADER not in tensors or _CHECKSUM not in tensors:
        raise ValueError(f"These bytes are a safetensors file, but not a stored {kind}.")
    if tensors.pop(_CHECKSUM).tolist() != [_checksum(tensors)]:
        raise ValueError(f"This stored {kind} is damaged: its checksum does not match.")
    header = load_document(tensors.pop(_HEADER).view(torch.uint8).numpy().tobytes(), is_json=True)
    if not isinstance(header, dict) or header.get("format") != kind:
        raise ValueError(f"These bytes are not a stored {kind}.")
    require_version(f"This {kind}", header.get("version"), FORMAT_VERSION)
    dtype = vars(torch).get(str(header.get("dtype")).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"This stored {kind} has the dtype {header.get('dtype')!r}, which is no floating-point type.")
    return check_shape(header.get("shape")), dtype, header, tensors


def field(header: Mapping[str, Any], name: str, kind: type) -> Any:
    value = header.get(name)
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise ValueError(f"The stored header's {name!r} is {value!r:.100}, not a valid {kind.__name__}.")
    return value


def check_gradient(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"A gradient must be a tensor, not {type(tensor).__name__}.")
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        raise TypeError(f"A gradient must be dense and real floating-point, not {tensor.layout} {tensor.dtype}.")
    return tensor.detach()
