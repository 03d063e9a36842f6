"""Small models, and the table of methods that the invariants are held to."""

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import CompressionMethod, NoCompression, Quantization, register_compression
from gradcomp_lightning.engine.state import without_owners
from tests.ranks import DEVICE, FINAL_CHECKS


@dataclass(frozen=True)
class EveryNth(CompressionMethod, name="everynth"):
    """A user's own method: the mean of each `n` neighbours."""

    n: int = 4

    def encode(self, tensor):
        flat = tensor.flatten()
        return {"means": nn.functional.pad(flat, (0, -len(flat) % self.n)).view(-1, self.n).mean(1)}

    def decode(self, data, shape):
        return data["means"].repeat_interleave(self.n)[: torch.Size(shape).numel()].view(shape)


SPECS = [
    "default",
    "powersgd:rank=2",
    "powersgd:rank=4,bits=8",
    "topk:k=0.05",
    "topk:k=0.1,bits=4",
    "topk:k=0.0625,block_size=16,bits=2",
    "randomk",
    "threshold",
    "threshold:threshold=1.5",
    "quantization",
    "quantization:bits=3,rounding=stochastic",
    "quantization:bits=16",
    "signsgd",
    "signsgd:majority_vote=true",
    "sketching",
    "ternary",
    "bimodal",
    "natural",
    "layerwise",
    "ef21",
    "everynth",
    "none",
]
ONE_PER_FAMILY = ["default", "topk:k=0.05", "randomk", "threshold", "signsgd", "sketching", "layerwise", "ef21"]
SHAPES = [(160, 144), (160, 144), (33, 7), (8, 5, 3, 3), (1001,), (3,), (), (0, 4)]


class Probe(nn.Module):
    """Its loss is linear, so the test dictates the gradients. A gradient of None leaves a parameter unused."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)

    def forward(self, gradients, order=None):
        used = [index for index in order or range(len(gradients)) if gradients[index] is not None]
        return sum((self.weights[index] * gradients[index]).sum() for index in used)


def gradients_at(step, rank, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))


def batch_at(step, rank, size=16):
    """Four classes, split by fixed planes."""
    planes = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(size, 32, generator=torch.Generator().manual_seed(1 + 1000 * step + rank))
    return inputs, (inputs @ planes).argmax(1)


def loss_at(model, step, rank, size=16):
    inputs, labels = batch_at(step, rank, size)
    return nn.functional.cross_entropy(model(inputs.to(next(model.parameters()))), labels.to(DEVICE))


def wrap(model, spec, make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05), scaler=None, **ddp_options):
    """(DDP model, optimizer, sync). A `spec` of None gives plain DDP. Any other must end up saving bytes."""
    ddp = DistributedDataParallel(model.to(DEVICE), **ddp_options)
    optimizer = make_optimizer(ddp.parameters())
    sync = spec and register_compression(ddp, spec, optimizer, scaler)
    halves = all(parameter.itemsize == 2 for parameter in ddp.parameters())
    if sync and not (halves and sync.config.method == Quantization(16)):
        FINAL_CHECKS.append(functools.partial(_assert_fewer_bytes, sync.config, sync.meter))
    return ddp, optimizer, sync


def _assert_fewer_bytes(config, meter):
    compresses = not config.auto and config.method_for("any") != NoCompression()
    if compresses and meter.steps > config.warmup_steps:
        assert meter.sent_bytes < meter.dense_bytes, f"{config.to_spec()} saved nothing"


def train(ddp, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_at(ddp, step, rank).backward()
        optimizer.step()


def deliver(ddp, gradients, **options):
    """The synchronized gradients of a `Probe`. An optimizer applies them, with a learning rate of zero."""
    ddp.zero_grad()
    ddp(gradients, **options).backward()
    torch.optim.SGD(ddp.parameters(), 0.0).step()
    return [None if weight.grad is None else weight.grad.clone() for weight in ddp.module.weights]


def weights_of(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def tensors_of(state):
    """The tensors of a `sync.state_dict()`, by parameter name and kind."""
    return {name: without_owners(entry)["state"] for name, entry in state["tensors"].items()}


def residuals_of(sync):
    state = tensors_of(sync.state_dict())
    return [state[f"weights.{index}"].get("residual", 0) for index in range(len(state))]
