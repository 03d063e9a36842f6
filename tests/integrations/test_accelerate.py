import gc
import os
import weakref

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import DDPCommunicationHookType, DistributedType, ProjectConfiguration, compare_versions
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradcomp_lightning import enable_compression
from gradcomp_lightning.integrations import meetings
from tests.integrations.loops import (
    PROCESSING,
    accelerate_steps,
    adamw,
    assert_matches_plain_ddp,
    on_launched_ranks,
    plain_ddp,
    prepared,
)
from tests.models import loss_at, mlp, tensors_of, weights_of
from tests.ranks import DEVICE, assert_identical, link_of, on_ranks


def outcome(accelerator, compression, model):
    accelerator.end_training()
    return weights_of(model), compression.get_stats().avg_compression_ratio


@pytest.mark.parametrize("spec", ["default", "topk:k=0.05", "signsgd:warmup_steps=2", "everynth", "fast-link"])
def test_it_trains_as_plain_ddp_does(spec):
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), spec)
        model, optimizer = prepared(accelerator)
        accelerate_steps(accelerator, model, optimizer, range(9))
        return outcome(accelerator, compression, model)

    assert_matches_plain_ddp(on_launched_ranks(run), spec, 9)


def test_the_environment_configures_it_and_the_optimizer_may_come_first():
    def run(rank):
        os.environ["GRADCOMP_CONFIG"] = str(
            {"gradient_compression": {"method": "TopK", "k": "5e-2"}, "gradient_processing": PROCESSING}
        )
        compression = enable_compression(accelerator := Accelerator())
        optimizer = accelerator.prepare_optimizer(adamw((model := mlp().to(DEVICE)).parameters()))
        model = accelerator.prepare(accelerator.prepare_model(model))
        accelerate_steps(accelerator, model, optimizer, range(9))
        return outcome(accelerator, compression, model)

    assert_matches_plain_ddp(on_launched_ranks(run), "topk:k=0.05", 9, True)


def test_the_loss_scale_does_not_matter():
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), "topk:k=0.05", PROCESSING)
        accelerator.scaler = torch.amp.GradScaler(DEVICE.type, 1024, growth_interval=2)
        model, optimizer = prepared(accelerator)
        accelerate_steps(accelerator, model, optimizer, range(4))
        accelerator.backward(loss_at(model, 0, rank) * (torch.inf if rank else 1))
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped
        accelerate_steps(accelerator, model, optimizer, range(4, 9))
        return outcome(accelerator, compression, model)

    assert_matches_plain_ddp(on_launched_ranks(run), "topk:k=0.05", 9, True)


def test_accumulation_bf16_and_the_users_ddp_arguments():
    def run(rank):
        handler = DistributedDataParallelKwargs(find_unused_parameters=True, bucket_cap_mb=3)
        accelerator = Accelerator(kwargs_handlers=[handler], gradient_accumulation_steps=2, mixed_precision="bf16")
        compression = enable_compression(accelerator)
        model, optimizer = prepared(accelerator)
        assert (model.find_unused_parameters, model.bucket_bytes_cap) == (True, 3 * 2**20)
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(loss_at(model, step, rank))
                optimizer.step()
                optimizer.zero_grad()
        assert compression.sync.meter.steps == 3
        return outcome(accelerator, compression, model)

    first, second = on_launched_ranks(run)
    assert_identical(first[0], second[0])
    assert first[1] > 10


def resumable(spec, folder, steps, save_at=None, load=False, main_only=False):
    def run(rank):
        project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=not main_only)
        compression = enable_compression(accelerator := Accelerator(project_config=project), spec, PROCESSING)
        model, optimizer = prepared(accelerator, seed=int(load))
        if load:
            accelerator.load_state(str(folder) if main_only else None)
        for step in steps:
            accelerate_steps(accelerator, model, optimizer, [step])
            if step + 1 == save_at and not (main_only and rank):
                accelerator.save_state(str(folder))
        return outcome(accelerator, compression, model)

    return run


@pytest.mark.parametrize("spec", ["topk:k=0.05,warmup_steps=2", "randomk", "default", "ef21", "slow-link"])
def test_resume_is_exact(spec, tmp_path):
    assert_matches_plain_ddp(on_launched_ranks(resumable(spec, tmp_path, range(20), save_at=11)), spec, 20, True)
    assert_matches_plain_ddp(on_launched_ranks(resumable(spec, tmp_path, range(11, 20), load=True)), spec, 20, True)


def test_resume_on_more_ranks_keeps_the_mean_residual(tmp_path):
    def residual(rank, load):
        compression = enable_compression(accelerator := Accelerator(), "topk:k=0.05")
        model, optimizer = prepared(accelerator)
        if load:
            accelerator.load_state(tmp_path)
        else:
            accelerate_steps(accelerator, model, optimizer, range(3))
            accelerator.save_state(tmp_path)
        return tensors_of(compression.sync.state_dict())["2.weight"]["residual"]

    saved = on_launched_ranks(lambda rank: residual(rank, False))
    loaded = on_launched_ranks(lambda rank: residual(rank, True), ranks=3)
    assert saved[0].any()
    torch.testing.assert_close(sum(loaded) / 3, sum(saved) / 2)


def test_a_save_on_the_main_process_alone_resumes_with_a_notice(tmp_path, caplog):
    def resume(rank):
        return resumable("default", tmp_path, range(3, 6), load=True, main_only=True)(rank)[0], caplog.text

    on_launched_ranks(resumable("default", tmp_path, range(3), save_at=3, main_only=True))
    (first, log), (second, _) = on_launched_ranks(resume)
    assert_identical(first, second)
    assert "call save_state() on every process" in log


@pytest.mark.parametrize(("script_logs", "steps"), [(True, [100, 200]), (False, [4])])
def test_stats_reach_the_trackers(script_logs, steps, tmp_path):
    def run(rank):
        accelerator = Accelerator(log_with="tensorboard", project_dir=tmp_path)
        enable_compression(accelerator, processing={"clipping": 0.25})
        accelerator.init_trackers("board")
        model, optimizer = prepared(accelerator)
        for step in (100, 200):
            accelerate_steps(accelerator, model, optimizer, range(2))
            if script_logs:
                accelerator.log({"loss": 1.0}, step=step)
        accelerator.end_training()

    on_launched_ranks(run)
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(event.step, event.value > 10) for event in board.Scalars("compression/ratio")] == [
        (step, True) for step in steps
    ]
    assert board.Scalars("gradients/clip_norm")[0].value == 0.25
    assert ("loss" in board.Tags()["scalars"]) == script_logs


def test_auto_chooses_and_ends_on_one_model():
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), "auto")
        model, optimizer = prepared(accelerator)
        with link_of(1e-4):
            accelerate_steps(accelerator, model, optimizer, range(14))
        assert compression.sync.config.local_steps > 1
        return outcome(accelerator, compression, model)

    first, second = on_launched_ranks(run)
    assert_identical(first[0], second[0])
    assert first[1] > 1.5


def test_a_second_model_after_free_memory_starts_afresh():
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), "topk:k=0.05", PROCESSING)
        for _ in range(2):
            accelerator.free_memory()
            model, optimizer = prepared(accelerator)
            accelerate_steps(accelerator, model, optimizer, range(9))
        assert len(compression.syncs) == len(compression.optimizers) == 1
        return outcome(accelerator, compression, model)

    assert_matches_plain_ddp(on_launched_ranks(run), "topk:k=0.05", 9, True)


def test_free_memory_frees():
    def run(rank):
        enable_compression(accelerator := Accelerator(), None, PROCESSING)
        model, optimizer = prepared(accelerator)
        accelerate_steps(accelerator, model, optimizer, range(2))
        references = [weakref.ref(model.module), weakref.ref(optimizer.optimizer)]
        model, optimizer = accelerator.free_memory(model, optimizer)
        gc.collect()
        return [reference() is None for reference in references]

    assert on_launched_ranks(run) == [[True, True]] * 2


def test_what_only_the_main_process_does_makes_no_collective(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(meetings, "_SHORT_PATIENCE", 0.1)

    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), "fast-link")
        model, optimizer = prepared(accelerator)
        accelerate_steps(accelerator, model, optimizer, range(9))
        with compression.global_weights():
            global_weights = weights_of(model)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
            accelerator.load_state(tmp_path)
            accelerator.end_training()
            assert "The other ranks did not come to save_state()" in caplog.text
            assert_identical(weights_of(model), global_weights)
        return global_weights

    def resume(rank):
        enable_compression(accelerator := Accelerator(), "fast-link")
        model, _ = prepared(accelerator, seed=1)
        accelerator.load_state(tmp_path)
        return weights_of(model)

    global_weights = on_launched_ranks(run)[1]
    assert_identical(on_launched_ranks(resume, 3), [global_weights] * 3)


def test_two_models_are_compressed_apart():
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), "topk:k=0.05")
        pairs = [prepared(accelerator), prepared(accelerator)]
        for pair in pairs:
            accelerate_steps(accelerator, *pair, range(9))
        return [weights_of(model) for model, _ in pairs], compression.metrics()["compression/model_1/ratio"]

    for weights, ratio in on_launched_ranks(run):
        assert_identical(weights, [plain_ddp("topk:k=0.05", 9)] * 2)
        assert ratio > 10


def test_one_process_says_that_nothing_is_compressed(caplog):
    def run(rank):
        compression = enable_compression(accelerator := Accelerator(), processing={"clipping": 0.25})
        accelerate_steps(accelerator, *prepared(accelerator), range(2))
        return caplog.text, compression.metrics()

    [(log, metrics)] = on_ranks(run, ranks=1)
    assert log.count("Nothing is compressed, because there is only one process") == 1
    assert metrics["gradients/clip_norm"] == 0.25


def test_set_ups_that_cannot_work_are_refused():
    def run(rank):
        with pytest.raises(TypeError, match="takes an Accelerator or a transformers Trainer"):
            enable_compression(mlp())
        prepared(late := Accelerator())
        with pytest.raises(RuntimeError, match=r"before accelerator\.prepare"):
            enable_compression(late)

        enable_compression(accelerator := Accelerator(), "topk")
        with pytest.raises(RuntimeError, match=r"Pass the optimizer to accelerator\.prepare"):
            accelerator.backward(loss_at(accelerator.prepare(mlp()), 0, rank))
        with pytest.raises(RuntimeError, match="already running"):
            enable_compression(accelerator, "signsgd")

        handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
        enable_compression(accelerator := Accelerator(kwargs_handlers=[handler]))
        with pytest.raises(ValueError, match="already has a communication hook"):
            prepared(accelerator)

        accelerator = Accelerator()
        accelerator.state.distributed_type = DistributedType.DEEPSPEED
        with pytest.raises(ValueError, match="DeepSpeed exchanges gradients by itself"):
            enable_compression(accelerator)

    on_launched_ranks(run)


@pytest.mark.skipif(compare_versions("accelerate", "<", "1.13"), reason="Accelerate before 1.13 connects them.")
def test_processes_that_accelerate_did_not_connect_are_refused():
    def run(rank):
        os.environ["WORLD_SIZE"] = "2"
        with pytest.raises(ValueError, match="ACCELERATE_USE_CPU=true"):
            enable_compression(Accelerator())

    on_ranks(run, ranks=1)
