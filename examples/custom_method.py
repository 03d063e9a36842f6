"""A method of your own. It gets error feedback, stats, checkpoints and spec strings, in every framework."""

from dataclasses import dataclass

import torch

from gradcomp_lightning import CompressedGradient, CompressionMethod, GradientCompressor


@dataclass(frozen=True)
class TopRows(CompressionMethod, name="toprows"):
    """Sends the rows of largest norm, in bf16."""

    fraction: float = 0.1

    def validate(self):
        self.require(0 < self.fraction <= 1, "fraction", "above 0 and at most 1")

    def encode(self, tensor):
        matrix = torch.atleast_2d(tensor).flatten(1)
        chosen = matrix.norm(dim=1).topk(max(1, round(self.fraction * len(matrix)))).indices
        return {"rows": chosen.int(), "values": matrix[chosen].bfloat16()}

    def decode(self, data, shape):
        result = torch.zeros(shape, device=data["values"].device)
        torch.atleast_2d(result).flatten(1)[data["rows"]] = data["values"].float()
        return result


if __name__ == "__main__":
    # For training: Trainer(strategy=CompressedDDPStrategy(TopRows(0.2)))
    packed = GradientCompressor("toprows:fraction=0.2").compress(torch.randn(500, 300), "layer.weight")
    received = GradientCompressor().decompress(CompressedGradient.from_bytes(packed.to_bytes()))
    print(f"{packed.metadata.compression_ratio:.1f}x smaller; {received.any(1).sum()} of 500 rows arrived")
