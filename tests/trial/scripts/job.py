"""The job that every script here trains: a small MLP learns a fixed random rule."""

import torch
from torch import nn

BATCH = 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs) - labels).square().mean()}


def samples(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 64, generator=generator)
    labels = inputs @ torch.randn(64, 64, generator=generator) / 8
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def optimizer(model):
    return torch.optim.Adam(model.parameters(), 3e-3)
