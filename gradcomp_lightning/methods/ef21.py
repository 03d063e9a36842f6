"""EF21 with momentum (Richtarik et al. 2021; Fatkhullin et al. 2023)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradcomp_lightning.methods.balance import BalancedCodec
from gradcomp_lightning.methods.base import CompressionMethod
from gradcomp_lightning.methods.codec import Codec, CodecContext, CodecStep, Rounds, WireCodec
from gradcomp_lightning.methods.topk import TopK
from gradcomp_lightning.ops import ERROR, INPUT, Shape, Source, accumulate


@dataclass(frozen=True)
class EF21(CompressionMethod, name="ef21"):
    """EF21 with momentum sends the largest differences between the gradient's moving average and a running estimate.

    For a gradient g, each rank sets u = momentum u + (1 - momentum) g, sends c = top-k(u - h), and adds c to its
    estimate h. The result is the mean of h over the ranks. The method keeps three gradients of state and no residual.

    Args:
        compression_ratio: The fraction of entries that are sent: above 0 and at most 1.
        momentum: The decay of the moving average u: at least 0 and below 1.

    Raises:
        ValueError: A setting has the wrong type or is out of range.
        TypeError: A keyword names no setting.

    Example:
        >>> import torch
        >>> from gradcomp_lightning import EF21, GradientCompressor
        >>> compressor = GradientCompressor(EF21(compression_ratio=0.25, momentum=0.0))
        >>> for _ in range(2):
        ...     print(compressor.decompress(compressor.compress(torch.tensor([1.0, 2, 3, 4]))).tolist())
        [0.0, 0.0, 0.0, 4.0]
        [0.0, 0.0, 3.0, 4.0]

    References:
        Richtarik et al., "EF21: A New, Simpler, Theoretically Better, and Practically Faster Error Feedback", 2021.
        https://arxiv.org/abs/2106.05203
        Fatkhullin et al., "Momentum Provably Improves Error Feedback!", 2023.
        https://arxiv.org/abs/2305.15155
    """

    compression_ratio: float = 0.1
    momentum: float = 0.5

    alias_of_k = "compression_ratio"
    uses_residual = False

    def validate(self) -> None:
        self.require(0 < self.compression_ratio <= 1, "compression_ratio", "a fraction above 0 and at most 1")
        self.require(0 <= self.momentum < 1, "momentum", "at least 0 and below 1")

    @property
    def momentum_limit(self) -> float:
        return 0.0

    def codec(self, shapes: Sequence[Shape], context: CodecContext) -> Codec:
        return EF21Codec(TopK(self.compression_ratio).codec(shapes, context), self.momentum)


class EF21Codec(BalancedCodec):
    """This codec stores u - h in place of h, because that is the residual of top-k on the changes of u."""

    takes_half = False
    sends_changes = True
    shared_state = ("estimate",)
    unsent_state = "unsent"

    def __init__(self, top: WireCodec, momentum: float) -> None:
        super().__init__(top.wire)
        self.momentum = momentum

    def create_state(self) -> dict[str, Tensor]:
        self.state = {kind: self.layout.zeros() for kind in ("momentum", "unsent", "estimate")}
        return self.state

    def run(self, step: CodecStep) -> Rounds:
        gradient = Source.in_place(step.out.copy_(step.source.values))
        change = accumulate(gradient).sub_(self.state["momentum"]).mul_(1 - self.momentum)
        self.state["momentum"].add_(change)
        step.source.sq_norms[INPUT] = gradient.sq_norms[INPUT]
        source = Source(change, self.state["unsent"])
        yield from super().run(dataclasses.replace(step, source=source))
        step.source.sq_norms[ERROR] = source.sq_norms[ERROR]
        if step.wants_result:  # If not, it is the receiver that keeps the sum.
            step.out.copy_(self.state["estimate"].add_(step.out))
