"""Entries with no gradient on any rank get none from us, as under plain DDP."""

import pytest
import torch
import torch.distributed as dist

from gradcomp_lightning import hybrid_mesh
from gradcomp_lightning.torch_compat import gradient_hooks
from tests.models import SPECS, Probe, deliver, gradients_at, loss_at, mlp, residuals_of, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, collectives_of, on_ranks, through_file
from tests.sync.test_fsdp import sharded

SHAPES = [(160, 144), (1, 40, 36), (300,)]


def random_mask(shape, seed=0):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.5).to(DEVICE)


def prune(weight, hooked=None):
    mask = random_mask(weight.shape)
    weight.data.mul_(mask)
    if hooked is not None:
        hooked.register_hook(lambda gradient: gradient * mask)
    return mask


@pytest.mark.parametrize("spec", SPECS)
def test_entries_stay_zero_until_a_rank_has_a_gradient_and_nothing_is_lost(spec):
    def run(rank):
        ddp, _, sync = wrap(Probe(SHAPES), spec)
        used = [torch.zeros(shape, dtype=torch.bool, device=DEVICE) for shape in SHAPES]
        owed, history = [0] * len(SHAPES), []
        for step in range(5):
            # The ranks use different entries, and rank 2 starts on more of them at step 3.
            masks = [
                [random_mask(s) & random_mask(s, 1 + r) | random_mask(s, 9) & (r == 2 and step > 2) for s in SHAPES]
                for r in range(3)
            ]
            gradients = [mask * g for mask, g in zip(masks[rank], gradients_at(step, rank, SHAPES), strict=True)]
            history.append(deliver(ddp, gradients))
            for index, mean in enumerate(history[-1]):
                used[index] |= masks[0][index] | masks[1][index] | masks[2][index]
                assert not mean[~used[index]].any()
                owed[index] += gradients[index] - mean
        for lost, residual in zip(owed, residuals_of(sync), strict=True):
            dist.all_reduce(lost.sub_(torch.as_tensor(residual).to(DEVICE)))
            assert spec == "ef21" or lost.abs().max() < (0.1 if "bits=16" in spec else 1e-4)
        return history

    first, _, last = on_ranks(run, 3)
    assert_identical(first, last)


@pytest.mark.parametrize("spec", ["default", "topk:k=0.05", "signsgd", "ef21"])
@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("zeroed", [True, False], ids=["pruned", "frozen"])
def test_masked_weights_stay_as_they_are_from_the_first_masked_step(spec, start, zeroed):
    def run(rank):
        ddp, optimizer, _ = wrap(model := mlp(), spec)
        weight, mask = model[2].weight, torch.ones(256, 256, dtype=torch.bool, device=DEVICE)
        if zeroed:  # The hook is there all along, so only the weights tell of the pruning.
            weight.register_hook(lambda gradient: gradient * mask)
        train(ddp, optimizer, rank, range(start))
        mask &= random_mask(mask.shape)
        weight.data.mul_(mask) if zeroed else weight.register_hook(lambda gradient: gradient * mask)
        before = weight.detach().clone()
        train(ddp, optimizer, rank, range(start, start + 5))
        assert torch.equal(weight[~mask], before[~mask])
        assert (weight != before)[mask].float().mean() > 0.1
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


@pytest.mark.parametrize(
    ("spec", "hook"),
    [
        ("default", lambda gradient, mask: gradient * mask),
        ("default", lambda gradient, mask: None if mask.all() else gradient.mul_(mask)),
        ("topk:k=0.05", lambda gradient, mask: gradient * mask),
    ],
)
def test_a_hooks_mask_that_changes_in_place_is_followed_from_its_second_pass_also_through_a_resume(spec, hook):
    def build():
        model, mask = mlp().to(DEVICE), torch.ones(256, 256, dtype=torch.bool, device=DEVICE)
        model[2].weight.register_hook(lambda gradient: hook(gradient, mask))
        return wrap(model, spec), mask

    def trained(rank, resume_at):
        parts, mask = build()
        for step in range(9):
            if step in resume_at:
                states = through_file([part.state_dict() for part in parts])
                parts, new_mask = build()
                mask = new_mask.copy_(mask)
                for part, state in zip(parts, states, strict=True):
                    part.load_state_dict(state)
            if step == 3:
                mask &= random_mask(mask.shape)
            if step == 6:
                mask[7, :20] = False
            before = weights_of(parts[0])[2]
            train(*parts[:2], rank, [step])
            assert step in (3, 6) or torch.equal(weights_of(parts[0])[2][~mask], before[~mask])
        return weights_of(parts[0])

    outcomes = on_ranks(lambda rank: (trained(rank, ()), trained(rank, (3, 4, 6))))
    assert_identical(*outcomes)
    assert_identical(*outcomes[0])


def test_a_hook_that_is_replaced_by_one_with_another_mask_is_followed():
    def run(rank):
        ddp, optimizer, _ = wrap(model := mlp(), "default")
        for seed in range(2):
            mask = random_mask((256, 256), seed)
            with model[2].weight.register_hook(mask.mul):
                train(ddp, optimizer, rank, [2 * seed, 2 * seed + 1])
            assert not model[2].weight.grad[~mask].any()

    on_ranks(run)


def test_a_steady_hook_costs_no_collective_whatever_zeros_come_by_chance():
    def run(rank):
        counts = []
        for hook in (None, lambda _: None, lambda gradient: gradient * random_mask(SHAPES[0], 50 + rank)):
            ddp, _, sync = wrap(Probe(SHAPES), "default")
            weight = ddp.module.weights[0]
            if hook:
                weight.register_hook(hook)
            for step in range(4):
                gradients = gradients_at(step, rank, SHAPES)
                gradients[0] *= random_mask(SHAPES[0], step) | (step == 0)
                collectives = collectives_of(deliver, ddp, gradients)
            counts.append(len(collectives))
            sync.remove()
            assert gradient_hooks(weight) == [hook] * bool(hook)
        assert len(set(counts)) == 1

    on_ranks(run)


def test_gradient_dropout_costs_no_collective_and_the_mask_that_it_ends_on_is_followed():
    def run(rank):
        counts, mask = [], random_mask(SHAPES[0])
        for hook in (lambda _: None, mask.mul):
            ddp, _, _ = wrap(Probe(SHAPES), "default")
            weight = torch.nn.init.ones_(ddp.module.weights[0])
            weight.register_hook(hook)
            for step in range(36):
                mask.copy_(random_mask(SHAPES[0], min(step, 32)))
                if step == 32:  # By now every entry has had a gradient, so nothing is left of the first masks.
                    counts.append(len(collectives_of(deliver, ddp, gradients_at(step, rank, SHAPES))))
                else:
                    deliver(ddp, gradients_at(step, rank, SHAPES))
        assert counts[0] == counts[1]
        assert not weight.grad[~mask].any()

    on_ranks(run)


def test_a_mask_that_moves_at_constant_sparsity_is_followed():
    def run(rank):
        ddp, optimizer, _ = wrap(model := mlp(), "default")
        mask = prune(weight := model[2].weight, weight)
        for step in range(12):
            if step >= 3:
                mask.copy_(mask.roll(1, 1))
                weight.data.mul_(mask)
            train(ddp, optimizer, rank, [step])
            assert not weight[~mask].any()
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_the_chance_zeros_of_a_relu_net_are_soon_let_go():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "default")
        train(ddp, optimizer, rank, range(100))
        return [name for name, entry in sync.state_dict()["tensors"].items() if "mask" in entry]

    assert on_ranks(run) == [[], []]


def test_a_hook_on_one_rank_keeps_the_replicas_equal():
    def run(rank):
        ddp, optimizer, _ = wrap(model := mlp(), "default")
        mask = prune(model[2].weight, model[2].weight)
        train(ddp, optimizer, rank, range(3))
        if rank == 0:
            for weight in model.parameters():
                weight.register_hook(lambda _: None)
        train(ddp, optimizer, rank, range(3, 6))
        assert not model[2].weight[~mask].any()
        return weights_of(ddp)

    assert_identical(*on_ranks(run))


def test_a_mask_survives_overflows_and_a_resume():
    def build():
        scaler = torch.amp.GradScaler(DEVICE.type, 1024.0)
        parts = wrap(model := mlp(), "default", torch.optim.Adam, scaler)
        return [*parts, scaler], prune(model[2].weight, model[2].weight)

    def play(parts, rank, steps):
        ddp, optimizer, _, scaler = parts
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(loss_at(ddp, step, rank) * (torch.inf if rank and step in (0, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights_of(ddp)

    def run(rank):
        (parts, mask), (resumed, _) = build(), build()
        play(parts, rank, range(5))
        for part, state in zip(resumed, through_file([part.state_dict() for part in parts]), strict=True):
            part.load_state_dict(state)
        assert_identical(play(resumed, rank, range(5, 8)), weights := play(parts, rank, range(5, 8)))
        assert not weights[2][~mask].any()

    on_ranks(run)


def test_a_steady_mask_costs_no_collective():
    def run(rank):
        counts = []
        for masked in (False, True):
            ddp, _, _ = wrap(Probe(SHAPES), "default")
            gradients = [g * random_mask(g.shape) if masked else g for g in gradients_at(0, rank, SHAPES)]
            for _ in range(2):
                deliver(ddp, gradients)
            counts.append(len(collectives_of(deliver, ddp, gradients)))
        assert counts[0] == counts[1]

    on_ranks(run)


def test_a_sharded_model_keeps_its_zeros():
    def run(rank):
        mask = prune((model := mlp().to(DEVICE))[2].weight)
        model, optimizer, _ = sharded(model, hybrid_mesh(DEVICE.type, 2), "default", torch.optim.Adam)
        model[2].register_forward_pre_hook(lambda layer, _: layer.weight.register_hook(lambda g: g * mask) and None)
        train(model, optimizer, rank, range(4))
        weight = model[2].weight.full_tensor()
        assert not weight[~mask].any()
        assert (weight != mlp()[2].weight.to(DEVICE))[mask].float().mean() > 0.5

    on_ranks(run, 4)


def test_a_sharded_model_follows_a_mask_that_changes_in_place():
    def run(rank):
        model, optimizer, _ = sharded(mlp(), hybrid_mesh(DEVICE.type, 2), "default")
        mask = torch.ones(256, 256, dtype=torch.bool, device=DEVICE)
        once = model[2].register_forward_pre_hook(
            lambda layer, _: layer.weight.register_hook(lambda g: g * mask) and once.remove()
        )
        train(model, optimizer, rank, range(3))
        mask &= random_mask(mask.shape)
        train(model, optimizer, rank, [3])
        before = model[2].weight.full_tensor()
        train(model, optimizer, rank, [4, 5])
        assert torch.equal(model[2].weight.full_tensor()[~mask], before[~mask])

    on_ranks(run, 4)
