"""Local steps and "auto" under FSDP2, on two replicas of two shards."""

import time
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from gradcomp_lightning import hybrid_mesh, register_compression
from gradcomp_lightning.torch_compat import local_shard
from tests.ranks import DEVICE, assert_identical, link_of, on_ranks
from tests.sharded import TOKENS, Awkward, adamw, sharded, tokens_at, train, whole
from tests.sync.test_exchanges import Lines, assert_agreed


def test_averaging_shards_gives_what_averaging_whole_replicas_gives():
    """The reference is DDP between two ranks that each take the batches of a whole replica."""
    spec = "none:local_steps=3,outer_flatten=false,warmup_steps=2"

    def run(rank):
        model, optimizer, sync = sharded(spec)
        ddp = DistributedDataParallel(Awkward(), process_group=sync.group)
        reference = adamw(ddp)
        ddp_sync, replica = register_compression(ddp, spec, reference), [rank - rank % 2, rank - rank % 2 + 1]
        for step in range(0, 22, 2):
            for each, stepper, no_sync, ranks in (
                (model, optimizer, sync.no_sync, [rank]),
                (ddp, reference, ddp.no_sync, replica),
            ):
                stepper.zero_grad()
                with no_sync():
                    each(tokens_at(step, ranks)).backward()
                each(tokens_at(step + 1, ranks)).backward()
                torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                stepper.step()
        close = {"atol": 2e-5, "rtol": 0}
        torch.testing.assert_close(whole(dict(model.named_parameters())), dict(ddp.module.named_parameters()), **close)
        torch.testing.assert_close(whole(model.state_dict()), ddp.module.state_dict(), **close)
        assert (whole(model.state_dict())["head.weight"] - model.head.weight.full_tensor()).abs().max() > 1e-3
        sync.synchronize()
        ddp_sync.synchronize()
        torch.testing.assert_close(whole(model.state_dict()), ddp.module.state_dict(), **close)
        assert_agreed([parameter.full_tensor() for parameter in model.parameters()])

    on_ranks(run, 4)


@pytest.mark.parametrize(
    "options", [{}, {"reshard_after_forward": False, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}]
)
def test_evaluation_shows_the_global_model_and_leaves_no_trace(options):
    def evaluate(model):
        with torch.inference_mode():
            loss = model.eval()(tokens_at(99, [0]))
        model.train()
        return loss.clone()

    def run(rank):
        (model, optimizer, sync), (quiet, *others) = (sharded("slow-link", **options) for _ in range(2))
        plain, _, _ = sharded(None, **options)
        with torch.no_grad():  # FSDP cannot train after a first pass in inference mode.
            model.eval()(tokens_at(99, [0]))
        model.train()
        for steps in (range(8), range(8, 10)):
            train(model, optimizer, steps)
            if steps.start:
                sync.consolidate()
            plain.load_state_dict(model.state_dict())
            with torch.no_grad():
                expected = plain(tokens_at(99, [0]))
            assert_identical(evaluate(model), expected)
            assert_agreed([expected])
        consolidated = whole(model.state_dict())
        train(quiet, others[0], range(10))
        assert_identical(whole(dict(model.named_parameters())), whole(dict(quiet.named_parameters())))
        others[1].synchronize()
        assert_identical(whole(quiet.state_dict()), consolidated)

    on_ranks(run, 4)


def test_a_registered_method_such_as_generate_shows_the_global_model_too():
    def run(rank):
        model, optimizer, _ = sharded("slow-link")
        model.generate = types.MethodType(lambda self, tokens: self(tokens), model)
        register_fsdp_forward_method(model, "generate")
        train(model, optimizer, range(8))
        (plain := Awkward()).load_state_dict(whole(model.state_dict()))
        with torch.no_grad():
            assert_identical(model.eval().generate(tokens_at(99, [0])), plain(tokens_at(99, [0])))

    on_ranks(run, 4)


def test_an_optimizer_that_divides_its_work_between_the_replicas_is_refused():
    def run(rank):
        model, _, _ = sharded("slow-link")
        with pytest.raises(ValueError, match="Muon communicates between the replicas"):
            train(model, torch.optim.Muon([model.block[0].weight]), [0])

    on_ranks(run, 4)


def test_writes_stay_written_though_only_one_shard_sees_them():
    def run(rank):
        model, optimizer, sync = sharded("slow-link")
        train(model, optimizer, range(7))
        with sync.global_weights(), torch.no_grad():
            model.block[0].bias.fill_(1.0)
        model.state_dict()["block.2.bias"].fill_(2.0)
        if rank % 2:  # The replicas write different values, so these two ranks take an exact average.
            local_shard(model.block[2].weight).data.fill_(rank)
        optimizer.param_groups[0]["lr"] = 0.0
        train(model, optimizer, range(7, 16))
        shown = whole(model.state_dict())
        assert shown["block.0.bias"].eq(1).all() and shown["block.2.bias"].eq(2).all()
        assert shown["block.2.weight"][12:].eq(2).all() and shown["block.2.weight"][:12].abs().max() < 1
        sync.synchronize()
        assert_agreed(list(whole(model.state_dict()).values()))

    on_ranks(run, 4)


def test_weights_that_are_loaded_by_assignment_are_followed():
    def run(rank):
        model, _, sync = sharded("slow-link")
        model.block.load_state_dict(sharded(None, seed=1)[0].block.state_dict(), assign=True)
        optimizer = adamw(model)
        train(model, optimizer, range(8))
        sync.synchronize()
        assert_agreed(list(whole(model.state_dict()).values()))

    on_ranks(run, 4)


@pytest.mark.parametrize("overwrites", [False, True])
def test_all_shards_make_one_choice(overwrites):
    """One shard is slower than the other. With `overwrites`, only that one's optimizer undoes outer steps."""

    class Overwriting(torch.optim.Adam):
        def step(self):
            for parameter in self.param_groups[0]["params"] if dist.get_rank() % 2 else ():
                local_shard(parameter).data.fill_(0.01)

    def run(rank):
        lines, (model, optimizer, sync) = Lines(), sharded("auto")
        if overwrites:
            optimizer = Overwriting(model.parameters(), 0.1)
        with link_of(0.05):
            for step in range(15):
                train(model, optimizer, [step])
                time.sleep(0.01 * (rank % 2))
        sync.synchronize()
        assert_agreed(list(whole(model.state_dict()).values()))
        return sync.config, lines.text

    (config, log), *others = on_ranks(run, 4)
    assert all(other == config and "auto chose" not in text for other, text in others)
    assert (config.local_steps == 1) == overwrites == ("Local steps are ruled out" in log)


def test_a_distributed_checkpoint_resumes_without_us_from_one_replicas_optimizer(tmp_path):
    """Each replica has seen tokens that the other has not, so one's momentum over the other's variance has no bound."""

    def parts(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def build(spec):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Embedding(TOKENS, 24).to(DEVICE), mesh=hybrid_mesh(DEVICE.type, 2))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, spec and register_compression(model, spec, optimizer)

    def step(model, optimizer, rank):
        optimizer.zero_grad()
        model(torch.arange(rank // 2, TOKENS, 2, device=DEVICE)).square().mean().backward()
        optimizer.step()

    def run(rank):
        model, optimizer, sync = build("slow-link")
        for _ in range(3):
            step(model, optimizer, rank)
        sync.consolidate()
        dcp.save(parts(model, optimizer), checkpoint_id=tmp_path)
        own = whole(optimizer.state[model.weight])

        model, optimizer, _ = build(None)
        dcp.load(state := parts(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        loaded, before = whole(optimizer.state[model.weight]), model.weight.full_tensor().detach()
        step(model, optimizer, 0)
        return own, loaded, (model.weight.full_tensor() - before).abs().max().item()

    results = on_ranks(run, 4)
    assert max(moved for *_, moved in results) < 0.02
    assert_identical([loaded for _, loaded, _ in results], [results[0][0]] * 4)
