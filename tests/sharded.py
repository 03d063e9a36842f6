"""A small model that is awkward to shard, and training it under FSDP2."""

import importlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from gradcomp_lightning import hybrid_mesh, register_compression
from tests.ranks import DEVICE

importlib.import_module("torch.distributed.tensor._ops")  # Once, before the fork.
TOKENS = 37


class Awkward(nn.Module):
    """Its embedding is its output layer, most of its lengths are odd, and one parameter has a single row."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(TOKENS, 24)
        self.block = nn.Sequential(nn.Linear(24, 45), nn.Tanh(), nn.Linear(45, 24))
        self.gate = nn.Linear(24, 1)
        self.head = nn.Linear(24, TOKENS, bias=False)
        self.head.weight = self.embedding.weight
        self.to(DEVICE)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        logits = self.head(self.block(hidden) * self.gate(hidden).sigmoid())
        return nn.functional.cross_entropy(logits.float(), (3 * tokens + 1) % TOKENS)


def tokens_at(step, ranks):
    """The batches of these ranks, as one."""
    generators = (torch.Generator().manual_seed(1000 * step + rank) for rank in ranks)
    return torch.cat([torch.randint(TOKENS, (8,), generator=generator) for generator in generators]).to(DEVICE)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def sharded(spec, shards=2, seed=0, **options):
    """(model, optimizer, sync). A `spec` of None gives plain FSDP2."""
    model, mesh = Awkward(seed), hybrid_mesh(DEVICE.type, shards)
    for module in (model.block, model):
        fully_shard(module, mesh=mesh, **options)
    optimizer = adamw(model)
    return model, optimizer, spec and register_compression(model, spec, optimizer)


def train(model, optimizer, steps, ranks=None):
    for step in steps:
        optimizer.zero_grad()
        model(tokens_at(step, ranks or [dist.get_rank()])).backward()
        optimizer.step()


def whole(state):
    """Copies of a state dict's tensors, gathered from this replica's shards."""
    return {name: getattr(value, "full_tensor", value.detach)().detach().clone() for name, value in state.items()}
