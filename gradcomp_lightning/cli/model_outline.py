"""The shapes of a model's parameters, from its size, its transformers config, or its weights file."""

import itertools
import math
import pathlib
from typing import NamedTuple

import safetensors
import torch

from gradcomp_lightning.engine import TensorInfo
from gradcomp_lightning.ops import Shape

_VOCABULARY = 50257
# A typical transformer's width over its number of layers.
_ASPECT = 80


class Outline(NamedTuple):
    """A model without its values."""

    infos: list[TensorInfo]
    has_buffers: bool = False

    @classmethod
    def of(cls, shapes: list[Shape], dtype: torch.dtype, has_buffers: bool = False) -> "Outline":
        if not any(map(math.prod, shapes)):
            raise ValueError("The model has no parameters.")
        infos = [TensorInfo(str(index), shape, dtype) for index, shape in enumerate(filter(math.prod, shapes))]
        return cls(infos, has_buffers)

    @property
    def entries(self) -> int:
        return sum(math.prod(info.shape) for info in self.infos)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(info.shape) * info.dtype.itemsize for info in self.infos)

    def shard(self, shards: int) -> "Outline":
        """What the first rank holds under FSDP2."""
        rows = [tuple(-(-length // shards) for length in info.shape[:1]) for info in self.infos]
        infos = [info._replace(shape=first + info.shape[1:]) for info, first in zip(self.infos, rows, strict=True)]
        return self._replace(infos=infos)

    def sample(self, entries: int) -> "Outline":
        """The whole model if it has no more `entries`, and else about so many from its middle."""
        if self.entries <= entries:
            return self
        chosen, room = [], entries
        for info in self.infos[len(self.infos) // 2 :]:
            size = math.prod(info.shape)
            if size > entries // 4:  # Several tensors, so that local steps have fragments.
                side = math.isqrt(entries // 4)
                info = info._replace(shape=(side, side))
            chosen.append(info)
            room -= math.prod(info.shape)
            if room <= 0:
                break
        return self._replace(infos=chosen)


def transformer(parameters: float, dtype: torch.dtype) -> Outline:
    """A GPT of about that size, with the usual proportions."""
    width = max(64 * round((_ASPECT * parameters / 12) ** (1 / 3) / 64), 64)
    shapes: list[Shape] = [(min(_VOCABULARY, math.ceil(0.3 * parameters / width)), width)]
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    room = round(parameters) - math.prod(shapes[0])
    for rows, columns in itertools.cycle(matrices):
        rows = min(rows, round(room / (columns + 1)))
        if rows <= 0:
            break
        shapes += [(rows, columns), (rows,)]
        room -= rows * (columns + 1)
    return Outline.of(shapes, dtype)


def read(source: str, dtype: torch.dtype) -> Outline:
    """`source` is a .safetensors file, or anything that transformers' `AutoConfig` takes. No weights are loaded."""
    if source.endswith(".safetensors"):
        if not pathlib.Path(source).is_file():
            raise ValueError("There is no such file.")
        try:
            with safetensors.safe_open(source, "pt") as file:
                return Outline.of([tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()], dtype)
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from None
    try:
        import transformers
    except ImportError:
        raise ValueError("Reading a config needs transformers. Install it, or give a .safetensors file.") from None
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except OSError as error:
        raise ValueError(str(error)) from None
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    with torch.device("meta"):
        model = kind(config) if kind else transformers.AutoModel.from_config(config, trust_remote_code=False)
    return Outline.of([tuple(p.shape) for p in model.parameters()], dtype, any(True for _ in model.buffers()))
