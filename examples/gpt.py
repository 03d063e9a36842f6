"""A small byte-level GPT, and text for it that needs no download: the source of Python's standard library."""

import pathlib
import sysconfig

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64


def stdlib_text() -> tuple[Tensor, Tensor]:
    """Training and validation bytes. Every tenth file is held out."""
    paths = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    splits = bytearray(), bytearray()
    for index, path in enumerate(paths):
        splits[index % 10 == 0].extend(path.read_bytes())
    train, validation = (torch.frombuffer(split, dtype=torch.uint8) for split in splits)
    return train, validation


def sample_windows(tokens: Tensor, count: int, generator: torch.Generator, length: int = CONTEXT + 1) -> Tensor:
    starts = torch.randint(len(tokens) - length, (count, 1), generator=generator)
    return tokens[starts + torch.arange(length)].long()


def learning_rate_factor(step: int, steps: int) -> float:
    """Warm up for 40 steps, hold, and decay over the last 40% of the run."""
    return min((step + 1) / 40, 1.0, 0.05 + (steps - step) / (0.4 * steps))


def next_byte_loss(logits: Tensor, windows: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


class Layer(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Written out, because on a CPU the fused attention is several times slower in bf16.
        future = torch.full((x.shape[1], x.shape[1]), -torch.inf, device=x.device).triu(1)
        weights = torch.add(future, query @ key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """1.7M parameters at the default width. `trigrams` adds an embedding table of that many hashed byte triples."""

    def __init__(self, width: int = 256, depth: int = 2, trigrams: int = 0) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.trigrams = nn.Embedding(trigrams, width) if trigrams else None
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each window's bytes from those before."""
        inputs = windows[:, :-1]
        x = self.bytes(inputs) + self.positions.weight
        if self.trigrams is not None:
            triples = inputs + 257 * functional.pad(inputs, (1, -1)) + 65599 * functional.pad(inputs, (2, -2))
            x = x + self.trigrams(triples % self.trigrams.num_embeddings)
        return next_byte_loss(self.head(self.norm(self.layers(x))), windows)
