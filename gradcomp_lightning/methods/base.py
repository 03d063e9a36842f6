"""The base class of compression methods, and their registry."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradcomp_lightning.methods.codec import Codec, CodecContext
from gradcomp_lightning.methods.tensorwise import TensorwiseCodec
from gradcomp_lightning.ops import Payload, Shape
from gradcomp_lightning.settings import Settings, choose, fold

METHODS: dict[str, type["CompressionMethod"]] = {}


@dataclass(frozen=True)
class CompressionMethod(Settings):
    """This is the base class of compression methods. An instance holds a method's settings, and no state.

    Subclass it as a frozen dataclass, and define `encode` and `decode` for one tensor. The method then gets error
    feedback, stats and checkpoints, and spec strings know it by its `name`. To work on many tensors at once, or in
    several rounds, define `codec` instead: see `gradcomp_lightning.methods.Codec`.

    Attributes:
        name: The method's name in a spec string. It is the class keyword `name=`, or the class's name in lower case.
        whole_model: Whether the codec must see all tensors together.
        alias_of_k: The setting that `k` stands for in a spec, if the share of entries that is sent has another name.
        uses_residual: False if the method loses nothing, or has its own form of error feedback.

    Raises:
        ValueError: A subclass takes the name of a built-in method.

    Example:
        >>> from dataclasses import dataclass
        >>> import torch
        >>> from gradcomp_lightning import CompressionMethod, GradientCompressor
        >>> @dataclass(frozen=True)
        ... class Half(CompressionMethod, name="half"):
        ...     def encode(self, tensor):
        ...         return {"values": tensor.half()}
        ...
        ...     def decode(self, data, shape):
        ...         return data["values"].float()
        >>> GradientCompressor("half").compress(torch.ones(100)).nbytes
        200
    """

    name: ClassVar[str]
    whole_model: ClassVar[bool] = False
    alias_of_k: ClassVar[str | None] = None
    uses_residual: ClassVar[bool] = True

    def __init_subclass__(cls, name: str | None = None, abstract: bool = False) -> None:
        if abstract:
            return
        cls.name = name or cls.__name__.lower()
        holder = METHODS.get(cls.name)
        if holder is not None and holder.__module__.startswith(__package__):
            raise ValueError(f"The method name {cls.name!r} belongs to {holder.__name__}; pass another as name=.")
        METHODS[cls.name] = cls

    @property
    def residual_decay(self) -> float:
        """The residual is multiplied by this in each step, unless the config sets `error_feedback_momentum`."""
        return 1.0

    @property
    def momentum_limit(self) -> float:
        """This is the highest optimizer momentum that trains well on top of the method's delay. 1 means any."""
        return 1.0

    def encode(self, tensor: Tensor) -> Payload:
        """Compress one tensor.

        Args:
            tensor: The gradient plus its residual, in fp32. It may be overwritten.

        Returns:
            The tensors to send, by name. Their shapes may depend on the input's shape, but not on its values.

        Raises:
            NotImplementedError: The subclass does not define it. The built-in methods define `codec` instead.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode() and decode(), or codec().")

    def decode(self, data: Payload, shape: Shape) -> Tensor:
        """Decompress one tensor. The result must be the same on every rank.

        Args:
            data: What `encode` returned, on this rank or another.
            shape: The shape of the tensor that was encoded.

        Returns:
            The tensor that `data` stands for.

        Raises:
            NotImplementedError: The subclass does not define it. The built-in methods define `codec` instead.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode() and decode(), or codec().")

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        """Build the codec for a group of tensors. It is called often, so it must be cheap.

        Args:
            shapes: The shapes of the group's tensors, none of which is empty.
            context: The device, and the seed that all ranks share.

        Returns:
            A `Codec`. By default, it all-gathers what `encode` makes of each tensor.
        """
        return TensorwiseCodec(self.encode, self.decode, shapes, context)

    def for_tensor(self, shape: Shape, dtype: torch.dtype) -> "CompressionMethod | None":
        """Choose the method for one tensor.

        Args:
            shape: The tensor's shape.
            dtype: The tensor's dtype.

        Returns:
            This method or one that stands in for it, or None if the tensor goes dense because it would not shrink.

        Example:
            >>> import torch
            >>> from gradcomp_lightning import PowerSGD
            >>> PowerSGD(bits=4).for_tensor((768,), torch.float32).name
            'quantization'
        """
        size = math.prod(shape)
        if size == 0 or not dtype.is_floating_point:
            return None
        return self if self._fixed_bytes(shape) < size * dtype.itemsize else None

    def _fixed_bytes(self, shape: Shape) -> int:
        fields = self.codec([shape], CodecContext()).fields().values()
        return sum(field.dtype.itemsize * (field.length or 0) for field in fields)

    def expected_bytes(self, shape: Shape) -> int:
        """Return the size of a tensor's payload. A method whose size depends on the data gives a typical one."""
        return self._fixed_bytes(shape)

    def for_orthogonalized(self) -> "CompressionMethod":
        """Return the method for a matrix whose optimizer gives all its directions equal weight, as Muon does."""
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as plain data, with the method's name under "method"."""
        return {"method": self.name, **super().to_dict()}

    @classmethod
    def without_aliases(cls, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return settings as they were typed, with the method's own name in place of `k`.

        Raises:
            ValueError: Both are given.
        """
        renamed = {(cls.alias_of_k or key) if fold(key) == "k" else key: value for key, value in data.items()}
        if len(renamed) < len(data):
            raise ValueError(f"The {cls.name} setting {cls.alias_of_k!r} is given twice, once as 'k'.")
        return renamed

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "CompressionMethod":
        """Build a method from plain data, such as `to_dict` returns.

        Args:
            data: The settings, and the method's name under "method". A subclass needs no name.

        Returns:
            An instance of the named method.

        Raises:
            ValueError: The method or a setting is unknown, or a value is invalid.

        Example:
            >>> from gradcomp_lightning import CompressionMethod
            >>> CompressionMethod.from_dict({"method": "topk", "k": "0.01"})
            TopK(k=0.01, block_size=None, bits=None)
        """
        settings = dict(data)
        kind = METHODS[method_name(settings.pop("method", getattr(cls, "name", None)))]
        return super(CompressionMethod, kind).from_dict(kind.without_aliases(settings))


def method_name(typed: object, other_names: Iterable[str] = ()) -> str:
    """Return the spec name that `typed` spells. A method's class name will do."""
    by_class = {kind.__name__.lower(): name for name, kind in METHODS.items()}
    found = by_class.get(fold(typed))
    return found or choose(typed, [*METHODS, *other_names], "compression method")


def sparse_momentum_limit(fraction: float) -> float:
    """An entry waits about 1 / `fraction` steps to be sent; from ten on, that is all the delay training bears."""
    if fraction <= 0.1:
        return 0.0
    return 0.5 if fraction < 1 else 1.0


def kept_count(fraction: float, size: int) -> int:
    """Return ceil(fraction * size), unmoved by binary rounding (0.07 * 100 is a little over 7)."""
    return max(1, math.ceil(fraction * size * (1 - 1e-12)))


def share_out(budget: int, sizes: Tensor, weights: Tensor) -> Tensor:
    """Return whole counts from 1 to `sizes` that add up to `budget`, at densities as near `weights` as possible."""
    room = (sizes - 1).double()
    spare = budget - len(sizes)
    weights = weights.double() / weights.max().clamp_min(1e-30) + 1e-9
    ranked, order = weights.sort(descending=True, stable=True)
    # If the j neediest layers are full, the rest get this level; the true level is the highest over all j.
    full = room[order].cumsum(0) - room[order]
    level = ((spare - full) / (ranked * room[order]).flip(0).cumsum(0).flip(0).clamp_min(1e-30)).max()
    # Rounding the running total, in fixed point, keeps the sum exact.
    shares = ((level * weights).clamp_max(1) * room * 2**20).long()
    totals = (shares.cumsum(0) + 2**19) >> 20
    return totals.diff(prepend=totals.new_zeros(1)) + 1
