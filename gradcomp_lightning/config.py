"""What to compress with, and how."""

import contextlib
import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import torch

from gradcomp_lightning.methods import CompressionMethod, NoCompression, Quantization, SignSGD
from gradcomp_lightning.needs import Need
from gradcomp_lightning.settings import Settings
from gradcomp_lightning.spec import COMPRESSION, format_spec, read_environment, read_method, read_settings


def split_address(address: str) -> tuple[str, int]:
    """The parts of HOST:PORT. An IPv6 host stands in brackets."""
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{address.strip()}")
        if url.hostname and url.port is not None and url.netloc == address.strip() and not set(url.netloc) & set("@ "):
            return url.hostname, url.port
    raise ValueError(f"The coordinator's address must be HOST:PORT, such as 10.0.0.1:29510, not {address!r}.")


@dataclass(frozen=True)
class CompressionConfig(Settings):
    """A compression method and the settings around it.

    Wherever a config is taken, a spec string such as "topk:k=0.01,warmup_steps=100", a dict or a method will do too.

    Args:
        method: A `CompressionMethod`, or its spec string.
        error_feedback: Whether the compression error is kept as a residual and added to the next step.
        error_feedback_momentum: The share of the residual that is carried into the next step. None: the method's own.
        warmup_steps: The steps at the start that are averaged uncompressed.
        local_steps: The optimizer steps that each rank takes alone in a round of local SGD. 1: average every gradient.
        seed: For the methods that draw random numbers. They never use torch's global generator.
        overrides: Other methods for the parameters whose names match a glob pattern. The first match wins.
        residual_dtype: "float32", or "bfloat16" to halve the residual's memory. "auto": "float32", except under local
            steps whose weights hold the residual in full anyway.
        take_over_momentum: Whether the optimizer's momentum is capped, because the residual delays gradients too.
            None: for the methods that need it. False also leaves the momentum of local steps undamped.
        outer_lr: A fixed learning rate for the outer optimizer. None: each step's length is measured.
        outer_momentum: The outer optimizer's Nesterov momentum.
        outer_flatten: Whether each rank whitens the spectrum of its pseudo-gradient before it is compressed.
        auto: Measure the first steps, then switch to the preset that suits them.
        exchange: How packed payloads travel: "gather" (all-gather), "sharded" (a compressed reduce-scatter and
            all-gather), or "auto" for whichever sends fewer bytes.
        ranks_per_machine: Consecutive ranks that average exactly among themselves, in a hierarchical exchange.
            None: as launched. 1: compress between all ranks.
        balance_rows: Whether a gradient's small rows are scaled up first, where large ones would crowd them out.
        outer_optimizer: The name of an `OuterOptimizer`. "auto": "sgd" if another `outer_` setting is given, and
            else "adaptive".
        sync_delay: The steps for which a fragment's pseudo-gradients are on the link, from 0 to `local_steps`.
            None: a quarter of a round, at most 4, and more once the link has been measured to need it.
        coordinator: HOST:PORT of a `gradcomp coordinator`. This job is then one machine of an elastic run.
        offload: Whether local steps keep the global weights and the residual in pinned host memory.

    Raises:
        ValueError: A value is out of range, or does not go with another.

    Example:
        >>> from gradcomp_lightning import CompressionConfig, TopK
        >>> config = CompressionConfig(TopK(k=0.01), warmup_steps=100, overrides={"*.bias": "none"})
        >>> config.to_spec()
        'topk:k=0.01,warmup_steps=100;*.bias=none'
    """

    method: CompressionMethod = read_method("default")  # noqa: RUF009
    error_feedback: bool = True
    error_feedback_momentum: float | None = None
    warmup_steps: int = 0
    local_steps: int = 1
    seed: int = 0
    overrides: Mapping[str, CompressionMethod] | tuple[tuple[str, CompressionMethod], ...] = ()
    residual_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    take_over_momentum: bool | None = None
    outer_lr: float | None = None
    outer_momentum: float = 0.0
    outer_flatten: bool = True
    auto: bool = False
    exchange: Literal["auto", "gather", "sharded"] = "auto"
    ranks_per_machine: int | None = None
    balance_rows: bool = True
    outer_optimizer: str = "auto"
    sync_delay: int | None = None
    coordinator: str | None = None
    offload: bool = False

    written: ClassVar[str] = ""
    """The spec string that it was read from, if any. It is no setting, and `replace` drops it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", read_method(self.method))
        try:
            pairs = dict(self.overrides or ()).items()
        except (TypeError, ValueError):
            raise ValueError(f"overrides must map name patterns to methods, not be {self.overrides!r}.") from None
        overrides = tuple((str(pattern).strip(), read_method(method or NoCompression())) for pattern, method in pairs)
        object.__setattr__(self, "overrides", overrides)
        dtype = str(self.residual_dtype).strip().lower().removeprefix("torch.")
        object.__setattr__(self, "residual_dtype", {"fp32": "float32", "bf16": "bfloat16"}.get(dtype, dtype))
        object.__setattr__(self, "outer_optimizer", str(self.outer_optimizer).strip().lower())
        if isinstance(self.coordinator, str):
            object.__setattr__(self, "coordinator", self.coordinator.strip())
        super().__post_init__()

    def validate(self) -> None:
        decay = self.error_feedback_momentum
        self.require(decay is None or 0 <= decay <= 1, "error_feedback_momentum", "from 0 to 1")
        self.require(self.warmup_steps >= 0, "warmup_steps", "at least 0")
        self.require(self.local_steps >= 1, "local_steps", "at least 1")
        per_machine = self.ranks_per_machine
        self.require(per_machine is None or per_machine >= 1, "ranks_per_machine", "at least 1, or none")
        local = self.local_steps > 1
        self.require(self.outer_lr is None or self.outer_lr > 0, "outer_lr", "above 0")
        self.require(0 <= self.outer_momentum < 1, "outer_momentum", "from 0 to below 1")
        for name in self.outer_settings():
            unset = getattr(self, name) == getattr(CompressionConfig, name)
            self.require(local or self.auto or unset, name, "left out unless local_steps is above 1")
        if self.sync_delay is not None:
            self.require(local, "sync_delay", "left out unless local_steps is above 1")
            self.require(0 <= self.sync_delay <= self.local_steps, "sync_delay", "from 0 to local_steps")
        self.require(not (local and self.auto), "local_steps", "1 with auto, which chooses it")
        if self.coordinator is not None:
            split_address(self.coordinator)
            self.require(local, "coordinator", "given with local steps, as in 'slow-link:coordinator=HOST:PORT'")
            self.require(not self.warmup_steps, "warmup_steps", "0 with a coordinator")

    @classmethod
    def outer_settings(cls) -> list[str]:
        """The names of the fields that only local steps use."""
        return [name for name in cls.field_names() if name.startswith("outer_") or name == "offload"]

    @property
    def may_take_local_steps(self) -> bool:
        """Whether it asks for local steps, or lets "auto" choose them."""
        return self.local_steps > 1 or self.auto

    @property
    def residual_type(self) -> torch.dtype:
        """The dtype in which an engine keeps residuals."""
        return torch.bfloat16 if self.residual_dtype == "bfloat16" else torch.float32

    def method_for(self, name: str, need: Need = Need.NOTHING) -> CompressionMethod:
        """The method for the parameter `name`, whose optimizer has `need`."""
        for pattern, method in dict(self.overrides).items():
            if fnmatch.fnmatchcase(name, pattern):
                return method
        sparse = self.momentum_limit_for(self.method) == 0
        if need == Need.WEAK_DIRECTIONS:
            # They never get through a sparse method, with any momentum. One bit per entry carries them.
            return SignSGD() if sparse else self.method.for_orthogonalized()
        return Quantization() if need == Need.NO_DELAY and sparse else self.method

    def check_overrides(self, names: Iterable[str]) -> None:
        """Raise ValueError unless each pattern of `overrides` matches one of `names`."""
        names = list(names)
        for pattern in dict(self.overrides):
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                raise ValueError(
                    f"The override pattern {pattern!r} matches no trainable parameter. A pattern must match a whole "
                    f"name, with * as the wildcard. The names begin: {', '.join(names[:8])}."
                )

    def decay_for(self, method: CompressionMethod, need: Need = Need.NOTHING, most: float = 1.0) -> float:
        """The share of `method`'s residual that is carried over; 0 if it keeps none. `most` caps the method's own."""
        if not self.error_feedback or not method.uses_residual:
            return 0.0
        if self.error_feedback_momentum is not None:
            return self.error_feedback_momentum
        if need == Need.WEAK_DIRECTIONS and self.caps_momentum(method):  # Muon keeps its momentum.
            most = min(most, 0.5)
        return min(method.residual_decay, most)

    def treatment(self, name: str, need: Need) -> tuple[CompressionMethod, float]:
        """A parameter's method, and the decay of its residual."""
        method = self.method_for(name, need)
        return method, self.decay_for(method, need)

    def momentum_limit_for(self, method: CompressionMethod) -> float:
        """The highest momentum that the optimizer may use beside `method`; 1 leaves it alone."""
        if self.take_over_momentum is not None:
            return min(method.momentum_limit, 0.5) if self.take_over_momentum else 1.0
        feedback = self.decay_for(method) > 0 or not method.uses_residual
        return method.momentum_limit if feedback and self.local_steps == 1 else 1.0

    def caps_momentum(self, method: CompressionMethod) -> bool:
        """Whether the optimizer's momentum is lowered beside `method`."""
        return self.momentum_limit_for(method) < 1

    def method_capping_momentum(self) -> CompressionMethod | None:
        """The first of this config's methods that caps the optimizer's momentum."""
        return next(filter(self.caps_momentum, [self.method, *dict(self.overrides).values()]), None)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: the method's name and fields beside the config's own."""
        settings = {name: getattr(self, name) for name in self.field_names() if name != "method"}
        overrides = {pattern: method.to_dict() for pattern, method in dict(self.overrides).items()}
        return {**self.method.to_dict(), **settings, "overrides": overrides}

    def to_spec(self) -> str:
        """The shortest spec string that gives this config."""
        return format_spec(self.method, self, dict(self.overrides))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "CompressionConfig":
        """The inverse of `to_dict`. Keys and values may be typed loosely, as in a config file."""
        return cls(**read_settings(data, cls.field_names()))


ConfigLike = CompressionConfig | CompressionMethod | Mapping[str, Any] | str | None


def resolve_config(config: ConfigLike = None) -> CompressionConfig:
    """A config from any of its forms. None means the one in `GRADCOMP_CONFIG`, or else the default."""
    if config is None:
        config = read_environment().get(COMPRESSION, "default")
    if isinstance(config, CompressionConfig):
        return config
    resolved = CompressionConfig.from_dict(config if isinstance(config, Mapping) else {"method": config})
    if isinstance(config, str):
        object.__setattr__(resolved, "written", config.strip())
    return resolved
