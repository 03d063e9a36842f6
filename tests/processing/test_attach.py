"""Processing inside `optimizer.step`, in plain loops."""

import pytest
import torch
from torch.testing import assert_close

from gradcomp_lightning.optimizer_hooks import before_update, unwrap
from gradcomp_lightning.processing import GradientProcessor
from tests.processing.helpers import STAGES, gradients_at, processed
from tests.ranks import assert_identical


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class TakesScaler(torch.optim.SGD):
    """Unscales for itself, by the scaler's deprecated protocol."""

    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        grad_scaler.unscale_(self)
        if all(parameter.grad.isfinite().all() for parameter in self.param_groups[0]["params"]):
            super().step()


def weights(size=4):
    return torch.zeros(size, requires_grad=True)


@pytest.mark.parametrize("kind", [torch.optim.SGD, Subclassed, torch.optim.LBFGS])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_before_update_runs_once_between_closure_and_update(kind, by_keyword):
    torch.optim.SGD([weights()])  # From now on, torch runs the hooks in SGD.step as well as in a subclass's.
    weight, seen = weights(1), []
    optimizer = kind([weight], lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = (weight - 1).square().sum()
        loss.backward()
        return loss

    handle = before_update(optimizer, lambda: seen.append((weight.item(), weight.grad.item())))
    before_update(optimizer, lambda: seen.append("second"))
    assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == 1
    assert seen == [(0, -2), "second"]
    handle.remove()
    optimizer.step(closure)
    assert seen[2:] == ["second"]


def test_unwrap():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from lightning.fabric.wrappers import _FabricOptimizer
    from lightning.pytorch.core.optimizer import LightningOptimizer

    optimizer = torch.optim.SGD([weights()])
    try:
        wrappers = [LightningOptimizer(optimizer), _FabricOptimizer(optimizer, None)]
        wrappers += [Accelerator(cpu=True).prepare(optimizer), LightningOptimizer(wrappers[1])]
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert all(unwrap(wrapper) is optimizer for wrapper in wrappers)
    with pytest.raises(TypeError, match="not Linear"):
        unwrap(torch.nn.Linear(1, 1))


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("kind", ["plain", "fused", "fused_unscaled_by_user", "takes_scaler"])
def test_loss_scale_and_overflow_do_not_matter(kind):
    weight, expected = weights(), torch.zeros(4)
    optimizer = (
        TakesScaler([weight], lr=1) if kind == "takes_scaler" else torch.optim.SGD([weight], 1, fused="fused" in kind)
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    processor, reference = GradientProcessor(STAGES), GradientProcessor(STAGES)
    processor.attach(optimizer, scaler)
    for step in range(14):
        (gradient,) = gradients_at(step, [(4,)])
        if step in (0, 12):
            gradient[1] = float("inf")
        else:
            expected -= processed(reference, [gradient])[0]
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        if kind == "fused_unscaled_by_user":
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_([weight], 100)  # Hides the overflow from all but the scaler.
        scaler.step(optimizer)
        scaler.update()
        assert_identical(processor.state_dict(), reference.state_dict())
    assert_close(weight.detach(), expected)


def test_each_optimizer_has_its_own_state_and_noise():
    first, second = weights(2000), weights(2000)
    optimizers = [torch.optim.SGD([weight], lr=1) for weight in (first, second)]
    processor = GradientProcessor({"noise": True})
    handles = [processor.attach(optimizer) for optimizer in (*optimizers, optimizers[0])]
    first.grad, second.grad = torch.zeros(2000), torch.zeros(2000)
    second.grad[0] = 3
    for optimizer in optimizers:
        optimizer.step()
    assert first.std().item() == pytest.approx(0.1, rel=0.05)  # Attached twice, processed once.
    assert torch.stack([first, second]).corrcoef()[0, 1].abs() < 0.1
    assert (processor.metrics()["gradients/norm"], processor.metrics()["gradients/optimizer_1/norm"]) == (0, 3)
    handles[1].remove()
    before = second.grad.clone()
    optimizers[1].step()
    assert_identical(second.grad, before)


def test_unserved_set_ups_are_refused():
    with pytest.raises(ValueError, match="LBFGS"):
        GradientProcessor().attach(torch.optim.LBFGS([weights()]))
    with pytest.raises(TypeError, match="GradScaler"):
        GradientProcessor().attach(torch.optim.SGD([weights()]), 1024)
