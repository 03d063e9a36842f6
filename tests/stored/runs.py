"""The runs that a release stores and that today's code resumes. Both import this, so it uses public names only.

The stored results depend on the models, data and settings here. To cover something else, add a run.
"""

import importlib
import os
import pathlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import (
    CompressedFabricStrategy,
    CompressionConfig,
    GradientProcessingConfig,
    PowerSGD,
    TopK,
    enable_compression,
    hybrid_mesh,
    register_compression,
)
from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
from tests.ranks import on_ranks

importlib.import_module("torch.distributed.tensor._ops")  # Once, before the fork.

FIXTURES = pathlib.Path(__file__).parent / "fixtures"

OUTER = "local_steps=6,outer_lr=2.5,outer_flatten=true,error_feedback_momentum=0.7"
SIGNS = f"signsgd:block_size=128,{OUTER},outer_momentum=0"
SIGNS_WITH_MOMENTUM = f"signsgd:block_size=128,{OUTER},outer_momentum=0.5"
# What the default of 0.2.0 computes on matrices as small as these.
TEXTBOOK = "powersgd:bits=4,rank=32,textbook=true"
EVERY_STAGE = {
    "centralization": True,
    "standardization": True,
    "smoothing": {"decay": 0.8, "debias": True},
    "preconditioning": {"estimator": "variance", "decay": 0.9, "damping": 1e-2, "update_frequency": 5},
    "clipping": {"initial_clip_norm": 2.0, "max_clip_norm": 100.0, "adaptation_rate": 0.2, "history_window": 8},
    "noise": {"scale": 0.05, "decay": 0.9, "distribution": "uniform", "seed": 3},
}


def normal(shape, *seed):
    """`RandomState` promises the same numbers in every release of numpy and on every CPU. torch does not."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def network(seed=0):
    """Of torch's own classes, so that a pickle of it names nothing in the tests."""
    model = nn.Sequential(nn.Linear(12, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 12))
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(0.3 * normal(parameter.shape, seed, index))
    return model


class WithLargeMatrix(nn.Module):
    """Adds the smallest matrix that the default of 0.2.0 sends as factors."""

    def __init__(self, seed):
        super().__init__()
        self.network, self.large = network(seed), nn.Parameter(0.01 * normal((128, 128), seed))

    def forward(self, inputs):
        entries = inputs.flatten()
        features = torch.sin(3 * entries[:128].outer(entries[-128:]))
        return self.network(inputs) + (features * self.large).sum() / 128


def batch(step, rank):
    return normal((32, 12), 1, step, rank), normal((32, 12), 2, step, rank)


def excerpt(tensors):
    """Copies with at most 16 rows and columns of a matrix, which keeps the stored results small."""
    return {name: (tensor[:16, :16] if tensor.dim() == 2 else tensor).clone() for name, tensor in tensors.items()}


class PlainLoop:
    ranks = 2

    def __init__(self, run, spec, seed):
        self.module = run.model(seed).to(run.dtype)
        self.model, self.optimizer = DistributedDataParallel(self.module), run.optimizer(self.module.parameters())
        self.sync = self.compression = register_compression(self.model, spec, self.optimizer)

    def backward(self, loss):
        loss.backward()

    def train(self, steps):
        for step in steps:
            inputs, targets = batch(step, dist.get_rank())
            self.optimizer.zero_grad()
            outputs = self.model(inputs.to(next(self.model.parameters()).dtype))
            self.backward((outputs.float() - targets).square().mean())
            self.optimizer.step()

    def weights(self):
        return self.module.state_dict()

    def save(self, folder):
        save_rank_state(self.sync.state_dict(), folder, dist.get_rank(), self.ranks)
        state = {"model": self.weights(), "optimizer": self.optimizer.state_dict()}
        if dist.get_rank() == 0:
            torch.save(state, folder / "checkpoint.pt")

    def load(self, folder):
        state = torch.load(folder / "checkpoint.pt", weights_only=True)
        self.load_weights(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.sync.load_state_dict(load_rank_state(folder, dist.get_rank(), self.ranks))

    def load_weights(self, weights):
        self.module.load_state_dict(weights)


class ShardedLoop(PlainLoop):
    """FSDP2 on two replicas of two shards."""

    ranks = 4

    def __init__(self, run, spec, seed):
        self.model = self.module = run.model(seed)
        self.mesh = hybrid_mesh("cpu", 2)
        fully_shard(self.model[3], mesh=self.mesh)
        fully_shard(self.model, mesh=self.mesh)
        self.optimizer = run.optimizer(self.model.parameters())
        self.sync = self.compression = register_compression(self.model, spec, self.optimizer)

    def weights(self):
        return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in super().weights().items()}

    def load_weights(self, weights):
        shards = {n: distribute_tensor(weights[n], self.mesh, p.placements) for n, p in self.model.named_parameters()}
        super().load_weights(weights | shards)


class AccelerateLoop(PlainLoop):
    def __init__(self, run, spec, seed):
        self.accelerator, self.module = Accelerator(cpu=True), run.model(seed)
        self.compression = enable_compression(self.accelerator, spec, run.processing)
        self.model, self.optimizer = self.accelerator.prepare(self.module, run.optimizer(self.module.parameters()))
        self.sync, self.backward = self.compression.sync, self.accelerator.backward

    def save(self, folder):
        self.accelerator.save_state(str(folder))

    def load(self, folder):
        self.accelerator.load_state(str(folder))


class FabricLoop(PlainLoop):
    def __init__(self, run, spec, seed):
        strategy, self.module = CompressedFabricStrategy(spec, run.processing), run.model(seed)
        self.fabric = Fabric(accelerator="cpu", devices=self.ranks, strategy=strategy)
        self.fabric.launch()
        self.model, self.optimizer = self.fabric.setup(self.module, run.optimizer(self.module.parameters()))
        self.compression, self.sync, self.backward = (
            strategy.compression,
            strategy.compression.sync,
            self.fabric.backward,
        )

    def save(self, folder):
        self.fabric.save(folder / "last.ckpt", {"model": self.model, "optimizer": self.optimizer})

    def load(self, folder):
        self.fabric.load(folder / "last.ckpt", {"model": self.model, "optimizer": self.optimizer})


@dataclass(frozen=True)
class Run:
    loop: type
    spec: str
    same_mathematics: str | None = None
    """The spec that computes today what `spec` did when it was stored, if that is another."""
    adam: bool = False
    model: Callable = network
    dtype: torch.dtype = torch.float32
    processing: dict | None = None
    saved_at: int = 11
    """In rounds of six steps, the last matrix's second change is then in flight."""
    tolerance: float = 1e-3
    """Of the final weights, as a share of the way that they went after the checkpoint."""

    @property
    def later_steps(self):
        return range(self.saved_at, self.saved_at + (8 if self.adam else 2))

    def optimizer(self, parameters):
        if self.adam:
            return torch.optim.Adam(parameters, 0.02, weight_decay=0)
        return torch.optim.SGD(parameters, 0.1, weight_decay=0)

    def launch(self, function, spec=None, seed=0):
        """What `function(loop, rank)` returns on each rank, with the variables that torchrun sets."""

        def main(rank):
            ranks = self.loop.ranks
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            variables |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": 1}
            if self.loop in (AccelerateLoop, FabricLoop):
                os.environ.update({name: str(value) for name, value in variables.items()})
            return function(self.loop(self, spec or self.spec, seed), rank)

        return on_ranks(main, self.loop.ranks)


RUNS = {
    "accelerate-default": Run(AccelerateLoop, "default", TEXTBOOK, model=WithLargeMatrix, tolerance=0.02),
    "accelerate-local": Run(AccelerateLoop, SIGNS, adam=True, processing={"smoothing": {"decay": 0.5}}),
    "fabric-default": Run(FabricLoop, "default", TEXTBOOK, processing={"smoothing": {"decay": 0.5}}),
    "fabric-local": Run(FabricLoop, SIGNS, adam=True),
    "fsdp2-default": Run(ShardedLoop, "default", TEXTBOOK),
    "fsdp2-topk": Run(ShardedLoop, "topk:k=0.1"),
    "plain-local": Run(PlainLoop, SIGNS_WITH_MOMENTUM, adam=True),
    "plain-local-bf16": Run(PlainLoop, SIGNS_WITH_MOMENTUM, adam=True, dtype=torch.bfloat16, tolerance=0.1),
    "plain-auto": Run(PlainLoop, "auto", adam=True, saved_at=23),
}

# A spec, the one that computes the same today if that is another, and the shapes.
COMPRESSORS = {
    "topk": ("topk:k=0.1", None, {"weight": (24, 20), "bias": (200,)}),
    "ef21": ("ef21:compression_ratio=0.1,momentum=0.5", None, {"weight": (24, 20), "bias": (200,)}),
    "default": ("default", TEXTBOOK, {"weight": (128, 128), "bias": (200,)}),
}
COMPRESSOR_SAVED_AT, PROCESSOR_SAVED_AT = 3, 12


def gradients(step, shapes):
    return {name: normal(shape, 3, step, index) for index, (name, shape) in enumerate(shapes.items())}


def round_trips(compressor, shapes, steps):
    """What arrives in each step."""
    return [excerpt(compressor.decompress_all(compressor.compress_all(gradients(step, shapes)))) for step in steps]


def processed(processor, steps):
    """Each step's gradients after the stages."""
    results = [gradients(step, {"weight": (6, 5), "bias": (6,)}) for step in steps]
    for result in results:
        processor.process_gradients(result.values())
    return results


def readings(processor):
    return {
        "clip_norm": processor.get_current_clip_norm(),
        "noise_scale": processor.get_current_noise_scale(),
        "norms": processor.get_gradient_norm_stats(),
    }


def configs():
    overrides = {"bias": "none", "head.*": PowerSGD(rank=2, bits=4), "norm.*": "quantization:bits=8"}
    return {
        "every_step": CompressionConfig(
            TopK(k=0.1), warmup_steps=1, seed=5, overrides=overrides, residual_dtype="bf16"
        ),
        "local_steps": CompressionConfig(
            "signsgd",
            local_steps=6,
            outer_lr=2.5,
            outer_momentum=0.5,
            outer_flatten=True,
            overrides={"*.bias": "none"},
            residual_dtype="float32",
        ),
        "processing": GradientProcessingConfig.from_dict(EVERY_STAGE),
    }
