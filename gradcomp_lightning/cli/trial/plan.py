"""What the ranks of one run are told, and what they hand back."""

from dataclasses import dataclass, field

from gradcomp_lightning.engine import LayerStats, TensorInfo

_COOLDOWN_SHARE = 0.3
_STEPS_PER_SCORED_BATCH = 5


@dataclass(frozen=True)
class Script:
    """How to run the user's program."""

    argv: list[str]
    ranks: int
    is_module: bool = False
    imports: list[str] = field(default_factory=list)
    """Modules that define compression methods."""
    writable: list[str] = field(default_factory=list)
    """Folders in which its writes are real."""


@dataclass(frozen=True)
class Plan:
    """The course of a run. A step is a backward pass after which plain DDP would average the gradients.

    The run trains for `steps`, over the last of which the learning rate falls to zero. Then the ranks merge their
    weights, and go on through the script's batches without learning. The last `scored` losses are the run's result.
    """

    steps: int
    length: int
    scored: int

    @staticmethod
    def training_for(steps: int) -> "Plan":
        scored = steps // _STEPS_PER_SCORED_BATCH
        return Plan(steps, steps + scored, scored)

    @staticmethod
    def within(length: int) -> "Plan":
        """The longest plan for a script that ends after so many steps."""
        return Plan.training_for(length * _STEPS_PER_SCORED_BATCH // (_STEPS_PER_SCORED_BATCH + 1))

    @property
    def cooldown_start(self) -> int:
        return round((1 - _COOLDOWN_SHARE) * self.steps)


@dataclass
class Record:
    """What a rank has seen of a run."""

    losses: list[float]
    """For each step, that of the rank's own batches at its own weights."""
    checksums: list[float]
    """Of the first weights, and then of each step's inputs."""
    rates: list[float]
    """The script's own highest learning rate at each step."""
    alternates: bool
    """Whether its optimizers take turns, as a GAN's do. No single loss then tells how good the model is."""
    backward_passes: int
    busy: float
    """The seconds of a step on a device of its own, without any wait for other ranks."""
    sent_bytes: float
    """In a step."""
    dense_bytes: float
    hops: int
    device: str
    ranks_per_gpu: int
    parameters: list[TensorInfo]
    layers: dict[str, LayerStats]
    own_spec: str | None
    """The config that the script asks for, if it mentions us."""
    broadcasts_buffers: bool = False
