import gc
import time

import pytest
import torch
from torch import nn

from tests.models import batch_at, loss_at, mlp, tensors_of, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks


class Cast(nn.Module):
    def forward(self, inputs):
        return inputs.bfloat16()


@pytest.mark.parametrize(
    "spec", ["default", "powersgd:rank=1", "powersgd:rank=4", "topk:k=0.05", "signsgd", "fast-link"]
)
def test_half_precision_models_learn(spec):
    def run(rank):
        layers = mlp()
        models = [mlp().bfloat16(), mlp().half(), nn.Sequential(layers[:3], Cast(), layers[3:].bfloat16()), mlp()]
        for model in models:
            ddp, optimizer, sync = wrap(model, spec)
            before = loss_at(model, 99, 0, 64)
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=model is models[-1], cache_enabled=False):
                train(ddp, optimizer, rank, range(10))
            sync.synchronize()
            assert all(p.grad.dtype == p.dtype and p.grad.isfinite().all() for p in model.parameters())
            assert loss_at(model, 99, 0, 64) < before
        return [weights_of(model) for model in models]

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize("spec", ["default", "topk:k=0.05", "threshold", "ef21"])
def test_a_fused_optimizer_under_a_scaler_that_grows_and_skips(spec):
    def fused(parameters):
        return torch.optim.AdamW(parameters, fused=True)

    def run(rank):
        plain, optimizer, _ = wrap(mlp(), spec, fused)
        train(plain, optimizer, rank, [1, 2, 5, 6])
        scaler = torch.amp.GradScaler(DEVICE.type, 1024.0, growth_interval=2)
        ddp, optimizer, _ = wrap(mlp(), spec, fused, scaler)
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale(loss_at(ddp, step, rank) * (torch.inf if rank and step in (0, 3, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        assert_identical(weights_of(ddp), weights_of(plain))

    on_ranks(run)


def test_the_default_is_as_accurate_as_plain_ddp():
    def run(rank):
        inputs, labels = (tensor.to(DEVICE) for tensor in batch_at(999, 0, 2000))
        warm, accuracies = [], []
        for spec in (None, "default:warmup_steps=30"):
            ddp, optimizer, sync = wrap(mlp(), spec)
            train(ddp, optimizer, rank, range(30))
            warm.append(weights_of(ddp))
            train(ddp, optimizer, rank, range(30, 300))
            accuracies.append((ddp.module(inputs).argmax(1) == labels).float().mean())
        assert_identical(*warm)
        assert accuracies[1] > accuracies[0] - 0.02 > 0.85
        assert 0 < sync.metrics()["compression/relative_error"] < 1

    on_ranks(run)


def test_live_tensors_do_not_grow():
    def live_bytes():
        gc.collect()
        storages = (value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def run(rank):
        gc.freeze()
        ddp, optimizer, sync = wrap(mlp(), "topk")
        train(ddp, optimizer, rank, range(3))
        early = live_bytes()
        train(ddp, optimizer, rank, range(3, 100))
        # gloo's thread lets go of a transfer's buffers a moment after `wait` returns. A leak stays.
        deadline = time.monotonic() + 10
        while (late := live_bytes()) > early and time.monotonic() < deadline:
            time.sleep(0.01)
        assert late <= early
        state = tensors_of(sync.state_dict())
        assert all(state[name]["residual"].shape == weight.shape for name, weight in ddp.module.named_parameters())
        assert not any(tensors_of(wrap(mlp(), "topk:error_feedback=false")[2].state_dict()).values())

    on_ranks(run)
