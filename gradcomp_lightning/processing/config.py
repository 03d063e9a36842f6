"""Which stages run, and with what settings."""

from dataclasses import dataclass

from gradcomp_lightning.processing.clipping import AdaptiveClipping
from gradcomp_lightning.processing.noise import Noise
from gradcomp_lightning.processing.preconditioning import Preconditioning
from gradcomp_lightning.processing.smoothing import Smoothing
from gradcomp_lightning.settings import Settings, coerce


@dataclass(frozen=True)
class GradientProcessingConfig(Settings):
    """The stages, in the order in which they run. All are off by default.

    A stage with settings also takes them as a mapping, true for its defaults, or false. A number for `clipping` is
    a fixed norm.
    """

    centralization: bool = False
    standardization: bool = False
    smoothing: Smoothing | None = None
    preconditioning: Preconditioning | None = None
    clipping: AdaptiveClipping | float | None = None
    noise: Noise | None = None

    def __post_init__(self) -> None:
        for name in ("smoothing", "preconditioning", "clipping", "noise"):
            value = getattr(self, name)
            if isinstance(value, bool) or (isinstance(value, str) and value.strip().isalpha()):  # "1" is a number
                try:
                    switched_on = coerce(value, bool, name)
                except ValueError:
                    continue  # The field's own check lists all that it takes.
                object.__setattr__(self, name, {} if switched_on else None)
        super().__post_init__()

    def validate(self) -> None:
        self.require(not isinstance(self.clipping, float) or self.clipping > 0, "clipping", "a positive norm or off")
