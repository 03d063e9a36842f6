"""The outer optimizer: how the ranks' pseudo-gradients become a step of the global weights."""

import functools
from typing import ClassVar, Literal

import torch
from torch import Tensor

from gradcomp_lightning.config import CompressionConfig
from gradcomp_lightning.engine.fingerprints import sample
from gradcomp_lightning.ops import primitives
from gradcomp_lightning.ops.tiles import tile_size
from gradcomp_lightning.ops.whitening import is_matrix, whiten_spectra
from gradcomp_lightning.settings import choose

OuterState = dict[str, list[Tensor]]
_OUTER_OPTIMIZERS: dict[str, type["OuterOptimizer"]] = {}
_SAMPLED = 4096
# Where the trust is 0 and where it is 1: in the cosine between two rounds, and in the pace over its first value.
_COSINES, _PACES = (0.1, 0.5), (2.0, 1.5)
# Between these cosines the strong directions go from being whitened to being kept: they are steady progress.
_STEADY = (0.6, 0.75)
# The share of the residual that is dropped at full trust, where it would be stale by the time that it was sent.
_DROPPED = 0.5


class OuterOptimizer:
    """The base class of outer optimizers for local SGD. On its own, it is plain model averaging.

    Subclass it with a name, and select that with the setting `outer_optimizer`. Its methods get the tensors of one
    fragment of the model at a time. Its state is checkpointed, and checked to be equal on all ranks.

    See DiLoCo, Douillard et al. 2023, https://arxiv.org/abs/2311.08105.

    Args:
        config: Has the settings `outer_lr` and `outer_momentum`, which a subclass may use as it sees fit.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import CompressionConfig, OuterOptimizer
        >>> class HeavyBall(OuterOptimizer, name="heavy-ball"):
        ...     def init_state(self, weights):
        ...         return {"velocity": [torch.zeros_like(weight) for weight in weights]}
        ...     def step(self, means, extras, state):
        ...         for mean, velocity in zip(means, state["velocity"]):
        ...             mean.copy_(velocity.mul_(self.config.outer_momentum).add_(mean))
        >>> config = CompressionConfig("signsgd", local_steps=8, outer_optimizer="heavy-ball", outer_momentum=0.5)
        >>> type(OuterOptimizer.from_config(config)).__name__
        'HeavyBall'
    """

    name: ClassVar[str]
    max_decay = 0.95
    """The most of the residual that is carried into the next round. It goes stale as the model moves on."""
    leaves_out_decay = False
    """Whether the inner optimizer's weight decay is taken out of the pseudo-gradients, and applied as it is."""
    keeps_residual_local = False
    """Whether the local weights go on including the residual, so that the inner optimizer does not learn it again."""
    damps_momentum = False
    """Whether Adam and Muon give the newest gradient more weight in each local step. Their state stays as it is."""
    fills_zeros = True
    """Whether an entry that is zero in all pseudo-gradients may be nonzero in what `before_compression` returns."""
    rank_state: tuple[str, ...] = ()
    """The kinds of state that differ by rank."""
    output_layer: Tensor | None = None
    """In `init_state`: the global weights of the model's last matrix, if they are among its arguments."""
    ranks = 1
    """How many ranks take part in a round."""
    shares: Tensor | None = None
    """In `step`: each rank's weight in the means, as in elastic training. None: all weigh the same."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls.name = name or cls.__name__.lower()
        holder = _OUTER_OPTIMIZERS.get(cls.name)
        if holder is not None and holder.__module__ == __name__:
            raise ValueError(f"The outer optimizer's name {cls.name!r} is taken; pass another as name=.")
        _OUTER_OPTIMIZERS[cls.name] = cls

    def __init__(self, config: CompressionConfig) -> None:
        self.config = config

    @property
    def residual_dtype(self) -> Literal["auto", "float32", "bfloat16"]:
        """The config's. Where the local weights hold the residual in full, "auto" keeps our copy of it in bf16."""
        halves = self.config.residual_dtype == "auto" and self.keeps_residual_local
        return "bfloat16" if halves else self.config.residual_dtype

    @staticmethod
    def from_config(config: CompressionConfig) -> "OuterOptimizer":
        """Build the outer optimizer that a config names.

        Raises:
            ValueError: No subclass has that name.
        """
        name = choose(config.outer_optimizer, ["auto", *_OUTER_OPTIMIZERS], "outer optimizer")
        if name == "auto":
            has_settings = config.outer_lr is not None or config.outer_momentum or not config.outer_flatten
            name = "sgd" if has_settings else "adaptive"
        return _OUTER_OPTIMIZERS[name](config)

    def init_state(self, weights: list[Tensor]) -> OuterState:
        """Allocate what lasts from round to round.

        Args:
            weights: The global weights.

        Returns:
            For each kind of state, a tensor per weight. Checkpoints have taken the kinds "own", "agreed", "sent",
            "history", "exported", "due", "correction", "checksum" and "sample".
        """
        return {}

    def note_orthogonalized(self, index: int, state: OuterState) -> None:
        """Learn that the inner optimizer orthogonalizes this weight's updates. Only `rank_state` may change."""

    def extend(self, pseudo_grads: list[Tensor], rates: list[float], state: OuterState) -> dict[int, Tensor]:
        """At the end of a round, let this rank go further than its inner optimizer went.

        Args:
            pseudo_grads: What the inner optimizer has subtracted from the weights. They must stay unchanged.
            rates: For each, the sum of the inner learning rates in this round. It is 0 for a weight under a constraint.
            state: What `init_state` returned. Only the kinds in `rank_state` may change.

        Returns:
            By index, what to add to some of the pseudo-gradients. The local weights move by as much.
        """
        return {}

    def before_compression(self, pseudo_grads: list[Tensor], state: OuterState) -> tuple[list[Tensor], Tensor | None]:
        """Make what this rank sends. After a resume, it is called again with the same arguments.

        Args:
            pseudo_grads: The global weights minus this rank's local ones. They must stay unchanged.
            state: What `init_state` returned. It must stay unchanged.

        Returns:
            New tensors of the same shapes, to be compressed and averaged. Beside them a small flat tensor, or None,
            which reaches all ranks exactly.
        """
        return [pseudo_grad.clone() for pseudo_grad in pseudo_grads], None

    def step(self, means: list[Tensor], extras: Tensor | None, state: OuterState) -> None:
        """Turn the means, in place, into what is subtracted from the global weights. All ranks must get the same.

        Args:
            means: The means over the ranks of what `before_compression` returned, as compression delivered them.
            extras: The ranks' small flat tensors, a row each.
            state: What `init_state` returned, to be updated in place.
        """

    def mean(self, rows: Tensor) -> Tensor:
        """Return the mean of a row for each rank, with the same weights as the means that `step` gets."""
        return rows.mean(0) if self.shares is None else (rows * self.shares[:, None]).sum(0)

    def _unrelated(self, extras: Tensor) -> Tensor | float:
        """The factor by which unrelated pseudo-gradients shrink in their mean."""
        return len(extras) ** 0.5 if self.shares is None else 1 / self.shares.norm()

    def residual_shares(self, state: OuterState) -> dict[int, Tensor]:
        """Return, by index, the share of some residuals that is kept after `step`."""
        return {}


class OuterSGD(OuterOptimizer, name="sgd"):
    """SGD with Nesterov momentum as in DiLoCo, by default on spectrally whitened pseudo-gradients.

    Most of a pseudo-gradient lies along a few directions of high curvature, where the rank has already gone as far as
    is stable. Those directions would set the scale of any coarse code, drown the rest in its rounding error, and make
    a longer step diverge. So each rank whitens its matrices before they are compressed. What remains differs from rank
    to rank, and shrinks in the mean; scaling the mean back gives a step of one length for any number of ranks.
    """

    def __init__(self, config: CompressionConfig) -> None:
        super().__init__(config)
        self.whiten = config.outer_flatten
        self.momentum = config.outer_momentum
        self.lr = config.outer_lr or 1.0
        self.fills_zeros = self.whiten
        self.leaves_out_decay = config.outer_lr is None and not self.momentum
        if self.whiten:  # The model moves further in a round.
            self.max_decay = 0.7

    def init_state(self, weights: list[Tensor]) -> OuterState:
        return {"velocity": [torch.zeros_like(weight) for weight in weights]} if self.momentum else {}

    def before_compression(self, pseudo_grads: list[Tensor], state: OuterState) -> tuple[list[Tensor], Tensor | None]:
        """The small tensor has the norms of the whitened matrices."""
        if not self.whiten or not any(map(is_matrix, pseudo_grads)):
            return super().before_compression(pseudo_grads, state)
        outs = [each.new_empty(each.shape) if is_matrix(each) else each.clone() for each in pseudo_grads]
        whitened = list(filter(is_matrix, outs))
        whiten_spectra(zip(filter(is_matrix, pseudo_grads), whitened, strict=True))
        return outs, primitives.norms(whitened)

    def step(self, means: list[Tensor], extras: Tensor | None, state: OuterState) -> None:
        matrices = list(filter(is_matrix, means))
        if extras is not None:
            shrinkage = self.mean(extras.square()).sqrt() / primitives.norms(matrices).clamp_min(1e-30)
            # Unrelated pseudo-gradients shrink by the root of their number. More than that is the codec's doing.
            torch._foreach_mul_(matrices, shrinkage.clamp_max(self._unrelated(extras)).unbind())
        if self.momentum:
            velocity = state["velocity"]
            torch._foreach_mul_(velocity, self.momentum)
            torch._foreach_add_(velocity, means)
            torch._foreach_add_(means, velocity, alpha=self.momentum)
        lengthened = (
            matrices if self.whiten else means
        )  # Whitening leaves a vector as it is, so its step is not longer.
        if lengthened:
            torch._foreach_mul_(lengthened, self.lr)


class AdaptiveOuter(OuterOptimizer, name="adaptive"):
    """The default: model averaging, with a longer step for each matrix as far as the rank measures that to be safe.

    A matrix's trust runs from 0 to 1. At 0 the ranks average their weights, and nothing is lost. At 1 its
    pseudo-gradient is whitened and lengthened, and the mean is scaled back to one rank's norm. A step that is too long
    shows in one of two ways, and either takes the trust away: the pseudo-gradient turns back from the last round's, or
    the inner optimizer moves faster per unit of learning rate than it did at first, as SGD does where the loss curves.
    Where it hardly turns at all, its strong directions are steady progress, and whitening does not shrink them.
    Muon's updates are white already, and are sent as they are.
    Vectors and the output layer, where a longer step does harm, are always averaged.
    """

    max_decay = 1.0
    leaves_out_decay = keeps_residual_local = damps_momentum = True
    fills_zeros = False
    rank_state = ("last_round", "first_pace", "trust", "orthogonalized")

    def init_state(self, weights: list[Tensor]) -> OuterState:
        """A weight that is always averaged has an empty sample of the last round."""
        hidden = [is_matrix(weight) and weight is not self.output_layer for weight in weights]
        sizes = [len(sample(weight, _SAMPLED)) * is_hidden for weight, is_hidden in zip(weights, hidden, strict=True)]
        state = {kind: [weight.new_zeros(()) for weight in weights] for kind in ("first_pace", "trust")}
        state["orthogonalized"] = [torch.tensor(False, device="cpu") for _ in weights]
        return state | {"last_round": [weight.new_zeros(size) for weight, size in zip(weights, sizes, strict=True)]}

    @staticmethod
    def _hidden(state: OuterState) -> list[int]:
        return [index for index, last_round in enumerate(state["last_round"]) if len(last_round)]

    def note_orthogonalized(self, index: int, state: OuterState) -> None:
        state["orthogonalized"][index].fill_(True)

    def extend(self, pseudo_grads: list[Tensor], rates: list[float], state: OuterState) -> dict[int, Tensor]:
        cosines, longer = {}, {}
        for index in self._hidden(state):
            this_round, last_round = sample(pseudo_grads[index], _SAMPLED), state["last_round"][index]
            cosines[index] = (this_round * last_round).sum() / (this_round.norm() * last_round.norm())
            last_round.copy_(this_round)
            if not state["orthogonalized"][index]:
                longer[index] = pseudo_grads[index].new_empty(pseudo_grads[index].shape)
        kept = [_ramp(cosines[index], *_STEADY) for index in longer]
        whiten_spectra([(pseudo_grads[index], out) for index, out in longer.items()], kept)
        for index, cosine in cosines.items():
            pseudo_grad, first_pace, trust = pseudo_grads[index], state["first_pace"][index], state["trust"][index]
            # The size of the entries that move, per unit of learning rate. The whitened norm allows for a low rank.
            magnitude = functools.reduce(torch.add, (tile.abs().sum() for tile in _tiles(pseudo_grad)))
            pace = pseudo_grad.norm() * longer.get(index, pseudo_grad).norm() / magnitude / rates[index]
            first_pace.copy_(torch.where(first_pace > 0, first_pace, pace.nan_to_num(0, 0)))
            trust.copy_(torch.minimum(_ramp(cosine, *_COSINES), _ramp(pace / first_pace, *_PACES)))
            if index in longer:
                for extension, tile in zip(_tiles(longer[index]), _tiles(pseudo_grad), strict=True):
                    extension.sub_(tile).mul_(tile.sign().abs_().mul_(trust))
        return longer

    def before_compression(self, pseudo_grads: list[Tensor], state: OuterState) -> tuple[list[Tensor], Tensor | None]:
        """The small tensor has the norms of the hidden matrices, and then their trusts."""
        copies, _ = super().before_compression(pseudo_grads, state)
        hidden = self._hidden(state)
        if not hidden:
            return copies, None
        trusts = torch.stack([state["trust"][index] for index in hidden])
        return copies, torch.cat([primitives.norms([copies[index] for index in hidden]), trusts]).bfloat16()

    def step(self, means: list[Tensor], extras: Tensor | None, state: OuterState) -> None:
        if extras is None:
            return
        matrices = [means[index] for index in self._hidden(state)]
        norms, trusts = extras.float().chunk(2, dim=1)
        unrelated = self._unrelated(extras)
        shrinkage = self.mean(norms.square()).sqrt() / primitives.norms(matrices).clamp_min(1e-30)
        shrinkage.clamp_max_(2 * unrelated)
        # Unrelated pseudo-gradients shrink by the root of their number. More than that is the code's doing, and a code
        # that keeps a share of a vector's norm keeps the square of that share along the vector.
        shrinkage *= (shrinkage / unrelated).clamp_min_(1)
        torch._foreach_mul_(matrices, (1 + self.mean(trusts) * (shrinkage - 1)).unbind())

    def residual_shares(self, state: OuterState) -> dict[int, Tensor]:
        """Of Muon's residual, more ranks keep less, since the code's errors cancel in their mean."""
        dropped = [max(_DROPPED, 1 - 1 / self.ranks) if flag else _DROPPED for flag in state["orthogonalized"]]
        return {index: 1 - dropped[index] * state["trust"][index] for index in self._hidden(state)}


def _tiles(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views whose temporaries are small."""
    return tensor.view(-1).split(tile_size(tensor.device))


def _ramp(value: Tensor, zero: float, one: float) -> Tensor:
    return ((value - zero) / (one - zero)).nan_to_num_(0).clamp_(0, 1)
