"""Under local steps, the ways in which scripts for Accelerate and transformers export and end lose no training."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from gradcomp_lightning import enable_compression
from gradcomp_lightning.comm.objects import MeetingPoint
from gradcomp_lightning.integrations import meetings
from tests.integrations.endings import SPEC, accelerated, copy_of, held_by, layers, stopped_after
from tests.integrations.loops import accelerate_steps, adamw, on_launched_ranks
from tests.integrations.test_transformers import samples, trainer_for
from tests.launch import torchrun
from tests.ranks import DEVICE, assert_identical


@pytest.fixture
def patient(monkeypatch):
    """No rank gives up, however busy the machine is."""
    monkeypatch.setattr(meetings, "_SHORT_PATIENCE", 50)
    monkeypatch.setattr(meetings, "_END_PATIENCE", 50)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(meetings, "_SHORT_PATIENCE", 0.3)
    monkeypatch.setattr(meetings, "_END_PATIENCE", 0.4)


@contextlib.contextmanager
def patiences():
    """Collects how long this rank was ready to wait at each meeting."""
    with mock.patch.object(MeetingPoint, "meet", autospec=True, side_effect=MeetingPoint.meet) as meet:
        yield (found := [])
        found += [call.args[3] for call in meet.call_args_list]


def exported(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def sync_of(accelerator):
    return enable_compression(accelerator).sync


def test_the_stock_ending_exports_all_training():
    def run(rank):
        accelerator, model, _ = accelerated(9)
        accelerator.wait_for_everyone()
        export = copy_of(accelerator.unwrap_model(model).state_dict())
        accelerator.end_training()
        return export, held_by(model.module)

    assert_identical(on_launched_ranks(run), [(stopped_after(9),) * 2] * 2)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("others", ["the same", "wait_for_everyone", "end_training"])
@pytest.mark.parametrize("export", ["get_state_dict", "save_model", "save_state", "state_dict"])
def test_an_export_is_served_wherever_the_others_wait(export, others, tmp_path):
    def run(rank):
        accelerator, model, _ = accelerated(9)
        if rank == 0 or others == "the same":
            arguments = {"get_state_dict": [model], "save_model": [model, tmp_path], "save_state": [tmp_path]}
            owner = accelerator.unwrap_model(model) if export == "state_dict" else accelerator
            result = getattr(owner, export)(*arguments.get(export, []))
            if rank == 0:
                assert_identical(copy_of(result) if export.endswith("state_dict") else exported(tmp_path), expected)
        if others == "wait_for_everyone":
            accelerator.wait_for_everyone()
        accelerator.end_training()
        assert not sync_of(accelerator).removed
        return held_by(model.module)

    expected = stopped_after(9)
    assert_identical(on_launched_ranks(run), [expected] * 2)


@pytest.mark.usefixtures("patient")
def test_a_state_dict_in_every_step_meets_once_and_changes_no_training():
    def run(rank):
        accelerator, model, optimizer = accelerated()
        with patiences() as waited:
            for step in range(9):
                accelerate_steps(accelerator, model, optimizer, [step])
                model.state_dict()
        return len(waited), copy_of(model.module[3].state_dict())["weight"]

    assert_identical(on_launched_ranks(run), [(1, stopped_after(9)["3.weight"])] * 2)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("taken", ["in a thread", "before the update"])
def test_a_state_dict_meets_nobody_where_that_is_unsafe(taken):
    def run(rank):
        accelerator, model, optimizer = accelerated(8)
        if taken == "before the update":
            optimizer.optimizer.register_step_pre_hook(lambda *_: model.state_dict() and None)
        with patiences() as waited:
            accelerate_steps(accelerator, model, optimizer, [8])
            if taken == "in a thread":
                ThreadPoolExecutor().submit(model.state_dict).result()
        accelerator.wait_for_everyone()
        return len(waited), copy_of(model.module.state_dict())

    assert_identical(on_launched_ranks(run), [(0, stopped_after(9))] * 2)


def test_a_state_dict_that_all_ranks_took_once_is_not_waited_for_at_length(monkeypatch):
    monkeypatch.setattr(meetings, "_EXPORT_ROUNDS", 0)
    monkeypatch.setattr(meetings, "_SHORT_PATIENCE", 50)

    def run(rank):
        accelerator, model, optimizer = accelerated(8)
        with patiences() as waited:
            for step in (8, 9):
                accelerate_steps(accelerator, model, optimizer, [step])
                model.state_dict()
        return waited

    assert on_launched_ranks(run) == [[50, 50]] * 2


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("weights_first", [False, True])
def test_a_checkpoint_that_a_script_puts_together_itself_resumes_exactly(weights_first, tmp_path):
    def run(rank):
        accelerator, model, _ = accelerated(9)
        parts = {"sync": sync_of(accelerator)} | ({} if rank else {"model": model})
        for name in sorted(parts, reverse=not weights_first):
            torch.save(parts[name].state_dict(), tmp_path / f"{name}-{rank}")
        accelerator.wait_for_everyone()
        accelerator, model, optimizer = accelerated(seed=1)
        model.load_state_dict(torch.load(tmp_path / "model-0"))
        sync_of(accelerator).load_state_dict(torch.load(tmp_path / f"sync-{rank}"))
        accelerate_steps(accelerator, model, optimizer, range(9, 15))
        sync_of(accelerator).synchronize()
        return held_by(model.module)

    assert_identical(on_launched_ranks(run), [stopped_after(15)] * 2)


def test_ranks_that_are_exiting_serve_a_main_process_that_ends_alone(tmp_path):
    output = torchrun("-m", "tests.integrations.endings", tmp_path, ACCELERATE_USE_CPU=str(DEVICE.type == "cpu"))
    assert_identical(torch.load(tmp_path / "final.pt"), stopped_after(9))
    assert "Not every process" not in output
    assert "Traceback" not in output


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("consolidated", [False, True])
def test_a_main_process_that_ends_alone_keeps_all_that_it_can_have(consolidated, caplog):
    def run(rank):
        accelerator, model, _ = accelerated(9)
        if consolidated:
            accelerator.wait_for_everyone()
        with patiences() as waited:
            if rank == 0:
                accelerator.end_training()
        return held_by(model.module), waited, "keeps its own weights" in caplog.text

    weights, waited, noticed = on_launched_ranks(run)[0]
    assert_identical(weights, stopped_after(9, synchronized=consolidated))
    assert (waited, noticed) == (([0.3], False) if consolidated else ([0.4], True))


@pytest.mark.parametrize("leaves_early", [False, True])
def test_the_end_of_a_training_dataloader_consolidates_after_the_loops_own_writes(leaves_early):
    def train(rank, batches, accelerator, model, optimizer):
        for step, _ in enumerate(batches):
            accelerate_steps(accelerator, model, optimizer, [step])
            model.module[0].weight.data.clamp_(-0.17, 0.17)
            if leaves_early and step == 8:
                break

    def run(rank):
        accelerator, model, optimizer = accelerated()
        training, validation = accelerator.prepare(DataLoader(range(18)), DataLoader(range(2)))
        train(rank, training, accelerator, model, optimizer)
        if leaves_early:
            next(iter(validation))
        return copy_of(model.module.state_dict())

    def reference(rank):
        train(rank, range(9), *(prepared := accelerated()))
        sync_of(prepared[0]).synchronize()
        return held_by(prepared[1].module)

    assert_identical(on_launched_ranks(run), on_launched_ranks(reference))


@pytest.mark.usefixtures("patient")
def test_saving_changes_no_training_and_resumes_exactly(tmp_path):
    def run(rank, start):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator, model, optimizer = accelerated(seed=start, project_config=project)
        if start:
            accelerator.load_state()
            accelerator.wait_for_everyone()
        for step in range(start, 15):
            accelerate_steps(accelerator, model, optimizer, [step])
            if step == 8:
                accelerator.save_state()
            elif step % 4 == 1:
                accelerator.wait_for_everyone()
        accelerator.end_training()
        return held_by(model.module)

    for start in (0, 9):
        assert_identical(on_launched_ranks(lambda rank, start=start: run(rank, start)), [stopped_after(15)] * 2)
    assert_identical(exported(tmp_path / "checkpoints/checkpoint_0"), stopped_after(9))


@pytest.mark.usefixtures("impatient")
def test_a_rank_that_saves_late_saves_what_fits_the_others_state(tmp_path):
    def run(rank):
        accelerator, _, _ = accelerated(9)
        if rank == 1:
            while not (tmp_path / "random_states_0.pkl").exists():
                time.sleep(0.05)
            time.sleep(0.2)  # The main process now waits in the barrier.
        accelerator.save_state(tmp_path)
        assert not sync_of(accelerator).is_consolidated
        accelerator.wait_for_everyone()

    def resume(rank):
        accelerator, model, optimizer = accelerated(seed=1)
        accelerator.load_state(tmp_path)
        accelerator.wait_for_everyone()
        assert_identical(model.module.state_dict()["3.weight"].cpu(), expected["3.weight"])
        accelerate_steps(accelerator, model, optimizer, range(9, 15))
        sync_of(accelerator).synchronize()
        return held_by(model.module)

    on_launched_ranks(run)
    expected = stopped_after(9)
    assert_identical(on_launched_ranks(resume), [stopped_after(15)] * 2)


@pytest.mark.usefixtures("impatient")
def test_exports_that_nobody_serves_are_waited_for_once(caplog):
    def run(rank):
        accelerator, model, optimizer = accelerated()
        start = time.monotonic()
        with patiences() as waited:
            for step in range(15):
                accelerate_steps(accelerator, model, optimizer, [step])
                if rank == 0:
                    accelerator.get_state_dict(model)
        if rank == 0:
            assert waited[0] == 0.3
            assert sum(waited[1:]) <= 0.01 * (time.monotonic() - start)
            assert caplog.text.count("The other ranks did not come to get_state_dict()") == 1
        sync_of(accelerator).synchronize()
        return held_by(model.module)

    assert_identical(on_launched_ranks(run), [stopped_after(15)] * 2)


@pytest.mark.usefixtures("impatient")
def test_a_rank_that_has_once_come_late_is_waited_for():
    def run(rank):
        accelerator, model, optimizer = accelerated()
        for steps in (range(5), range(5, 9)):
            accelerate_steps(accelerator, model, optimizer, steps)
            dist.barrier()
            time.sleep(rank)
            export = copy_of(accelerator.get_state_dict(model))
        return export

    assert_identical(on_launched_ranks(run), [stopped_after(9)] * 2)


@pytest.mark.usefixtures("patient")
def test_a_barrier_in_every_step_sends_nothing_but_serves_an_export():
    def run(rank):
        accelerator, model, optimizer = accelerated()
        consolidated = []
        for step in range(12):
            accelerate_steps(accelerator, model, optimizer, [step])
            if rank == 0 and step == 8:
                assert_identical(copy_of(accelerator.get_state_dict(model)), expected)
            accelerator.wait_for_everyone()
            consolidated += [step] * sync_of(accelerator).is_consolidated
        accelerator.wait_for_everyone()
        return consolidated, sync_of(accelerator).is_consolidated

    expected = stopped_after(9)
    assert on_launched_ranks(run) == [([0, 8], True)] * 2


@pytest.mark.parametrize("main_rank", ["is slow", "uses torch's barrier"])
def test_a_barrier_outlasts_the_meeting(main_rank, monkeypatch):
    monkeypatch.setattr(meetings, "_LONG_PATIENCE", 0.2)

    def run(rank):
        accelerator, _, _ = accelerated(9)
        time.sleep(1 - rank)
        dist.barrier() if rank == 0 and main_rank != "is slow" else accelerator.wait_for_everyone()
        return sync_of(accelerator).is_consolidated

    assert on_launched_ranks(run) == [main_rank == "is slow"] * 2


@pytest.mark.usefixtures("patient")
def test_weights_that_the_main_process_alone_puts_in_are_exported_as_they_are():
    def run(rank):
        accelerator, model, _ = accelerated(9)
        if rank == 0:
            model.module.load_state_dict(best := nn.Sequential(*layers(seed=5)).state_dict())
            assert_identical(copy_of(accelerator.get_state_dict(model)), copy_of(best))
        accelerator.wait_for_everyone()

    on_launched_ranks(run)


class Classifier(nn.Sequential):
    def __init__(self, seed):
        super().__init__(*layers(seed))
        self.validated = []

    def forward(self, inputs, labels):
        if not self.training:
            self.validated.append(held_by(self))
        return {"loss": nn.functional.cross_entropy(super().forward(inputs), labels)}


def trainer_on(folder, steps, seed=0, **options):
    arguments = trainer_for(folder, steps, per_device_eval_batch_size=16, **options).args
    model, data = Classifier(seed).to(DEVICE), {"train_dataset": samples(steps), "eval_dataset": samples(1)}
    enable_compression(trainer := Trainer(model, arguments, optimizers=(adamw(model.parameters()), None), **data), SPEC)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def test_the_trainer_evaluates_and_saves_all_training_and_the_last_model_can_be_the_best(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}

    def run(rank):
        (trainer := trainer_on(tmp_path, 15, load_best_model_at_end=True, **options)).train()
        assert trainer.state.best_global_step == 15
        return held_by(trainer.model), trainer.model.validated

    expected = [stopped_after(step) for step in (5, 10, 15)]
    assert_identical(on_launched_ranks(run), [(expected[-1], expected)] * 2)
    assert_identical([exported(tmp_path / f"checkpoint-{step}") for step in (5, 10, 15)], expected)


@pytest.mark.usefixtures("patient")
def test_the_trainer_saves_all_training_with_no_evaluation_and_resumes_exactly(tmp_path):
    def run(rank, resume):
        class Export(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 5:
                    trainer.save_model(tmp_path / "export")

        trainer = trainer_on(tmp_path / str(resume), 15, seed=int(resume), save_strategy="steps", save_steps=9)
        trainer.add_callback(Export())
        trainer.train(resume and str(tmp_path / "False/checkpoint-9"))
        return held_by(trainer.model)

    for resume in (False, True):
        assert_identical(on_launched_ranks(lambda rank, resume=resume: run(rank, resume)), [stopped_after(15)] * 2)
    for folder, step in {"export": 5, "False/checkpoint-9": 9, "False/checkpoint-15": 15}.items():
        assert_identical(exported(tmp_path / folder), stopped_after(step))
