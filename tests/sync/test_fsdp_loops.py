"""What a training loop may do besides AdamW, under FSDP2 on two replicas of two shards."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import GradientProcessor, register_compression
from gradcomp_lightning.torch_compat import local_shard
from tests.ranks import DEVICE, on_ranks
from tests.sharded import Awkward, adamw, sharded, tokens_at, train, whole
from tests.sync.test_exchanges import assert_agreed

EXACT = {"every step": "none:warmup_steps=2", "local steps": "none:local_steps=3,outer_flatten=false"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def clipped(model):
    GradientProcessor({"clipping": 0.1}).attach(optimizer := sgd(model))
    return optimizer


def both(spec, rank, make_optimizer, scalers=(None, None)):
    """(model, optimizer, sync, the ranks whose batches it takes) under FSDP2, and under DDP between whole replicas."""
    model = sharded(None)[0]
    ours = model, (optimizer := make_optimizer(model)), register_compression(model, spec, optimizer, scalers[0])
    ddp = DistributedDataParallel(Awkward(), process_group=ours[2].group, find_unused_parameters=True)
    theirs = ddp, (optimizer := make_optimizer(ddp)), register_compression(ddp, spec, optimizer, scalers[1])
    return (*ours, [rank]), (*theirs, [rank - rank % 2, rank - rank % 2 + 1])


def assert_same_model(runs):
    (model, _, sync, _), (ddp, _, ddp_sync, _) = runs
    sync.synchronize()
    ddp_sync.synchronize()
    torch.testing.assert_close(whole(model.state_dict()), ddp.module.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("mode", EXACT)
def test_sgd_clipping_and_an_overflow_in_one_replica_give_what_they_give_under_ddp(mode):
    def run(rank):
        scalers = [torch.amp.GradScaler(DEVICE.type, init_scale=1024) for _ in range(2)]
        runs = both(EXACT[mode], rank, clipped, scalers)
        for (model, optimizer, _, ranks), scaler in zip(runs, scalers, strict=True):
            for step in range(7):
                optimizer.zero_grad()
                factor = torch.inf if step == 4 and 0 in ranks else 1.0
                scaler.scale(factor * model(tokens_at(step, ranks))).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale() == (1024 if rank > 1 and "local" in mode else 512)
        assert_same_model(runs)

    on_ranks(run, 4)


def test_under_local_steps_a_layer_that_one_replica_leaves_out_gives_what_it_gives_under_ddp():
    def run(rank):
        runs = both(EXACT["local steps"], rank, sgd)
        for model, optimizer, _, ranks in runs:
            if rank > 1:
                getattr(model, "module", model).gate.register_forward_hook(lambda *call: call[2].detach())
            train(model, optimizer, range(3), ranks)
        assert_same_model(runs)

    on_ranks(run, 4)


def test_under_local_steps_pruned_weights_stay_zero():
    def run(rank):
        model, optimizer, sync = sharded("slow-link")
        weight = local_shard(model.block[0].weight).data
        for step in range(14):
            train(model, optimizer, [step])
            weight[:, ::2] = 0
        sync.synchronize()
        final = model.block[0].weight.full_tensor()
        assert not final[:, ::2].any() and final[:, 1::2].all()
        assert_agreed([final])

    on_ranks(run, 4)


def muon(model):
    return torch.optim.Muon([model.block[0].weight, model.block[2].weight], 0.02)


@pytest.mark.parametrize(("spec", "make_optimizer"), [("default", muon), ("fast-link", adamw)])
def test_a_compiled_model_learns_as_under_plain_fsdp(spec, make_optimizer):
    def run(rank):
        gains = []
        for each in (None, spec):
            model = sharded(None)[0]
            if each:
                model.compile(backend="eager")
            optimizer, tokens = make_optimizer(model), tokens_at(99, range(4))
            sync = each and register_compression(model, each, optimizer)
            with torch.no_grad():
                before = model(tokens)
            train(model, optimizer, range(6))
            if sync:
                sync.synchronize()
            with torch.no_grad():
                gains.append((before - model(tokens)).item())
        assert_agreed(list(whole(model.state_dict()).values()))
        assert gains[1] > 0.7 * gains[0] > 0

    on_ranks(run, 4)
