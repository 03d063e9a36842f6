"""Machines with disks of their own that hold different saves under one name, or only parts of a sharded one."""

import os
import pathlib
import shutil

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, compare_versions
from lightning import Fabric

from gradcomp_lightning import (
    CompressedFabricStrategy,
    CompressedModelParallelStrategy,
    enable_compression,
    latest_checkpoint,
    restore_rank_state,
)
from gradcomp_lightning.integrations import meetings
from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
from tests.integrations.lightning_model import Launched, trainer_on_ranks
from tests.integrations.loops import accelerate_steps, adamw, plain_ddp, prepared, set_launch_variables
from tests.integrations.resumable import Resumable, SaveAt, make_trainer
from tests.integrations.test_hybrid import SPEC, ShardedClassifier, by_hand, fsdp2_accelerator, whole_weights
from tests.integrations.test_lost_machines import accelerate_run, on_machines, state_at
from tests.models import loss_at, mlp, weights_of
from tests.ranks import DEVICE, assert_identical, on_ranks, outcomes_on_ranks


def use_disk(path):
    path.mkdir(exist_ok=True)
    os.chdir(path)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def set_aside_on(disk):
    (folder,) = disk.glob(".gradcomp-replaced.0/*")
    return contents(folder)


def test_of_two_files_under_one_name_all_get_the_later_and_the_other_is_kept(tmp_path):
    for disk, text in enumerate(["old", "new"]):
        (path := tmp_path / f"{disk}/step=3.ckpt").parent.mkdir()
        path.write_text(text)
        os.utime(path, (disk, disk))
    texts = on_machines(lambda rank: pathlib.Path(latest_checkpoint(tmp_path / f"{rank}/step=*")).read_text())
    assert texts == ["new", "new"]
    assert set_aside_on(tmp_path / "0") == {"step=3.ckpt": b"old"}


def test_rank_files_of_two_runs_at_one_step_are_not_mixed(tmp_path, caplog):
    def save(rank, run):
        restore_rank_state(tmp_path / "nothing")
        save_rank_state(state_at(9, rank), tmp_path / f"{run}{rank}", rank, 2)
        assert_identical(load_rank_state(tmp_path / f"{run}{rank}", rank, 2), state_at(9, rank))

    def restore(rank):
        return restore_rank_state(tmp_path / ["old0", "new1"][rank]), caplog.text.count("for ranks [0]")

    for run in ("old", "new"):
        on_ranks(lambda rank, run=run: save(rank, run))
    assert_identical(on_ranks(restore), [({"tensors": {"w": {"steps": 9, "state": {}}}}, 1), (state_at(9, 1), 0)])


def lightning_run(disk, seed, resume=None):
    use_disk(disk)
    model = Resumable()
    model.net = mlp(seed)
    trainer = make_trainer("slow-link", 14, callbacks=[] if resume else [SaveAt(11, "last.ckpt")])
    trainer.strategy.save_on_each_node = True
    trainer.fit(model, ckpt_path=resume and resume("last.ckpt"))
    return weights_of(model)


def accelerate_from_seed(disk, seed, resume=None):
    use_disk(disk)
    accelerator = Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))
    compression = enable_compression(accelerator, "slow-link")
    model, optimizer = prepared(accelerator, seed)
    if resume:
        accelerator.load_state(resume("last"))
    else:
        accelerate_steps(accelerator, model, optimizer, range(11))
        accelerator.save_state("last")
    accelerate_steps(accelerator, model, optimizer, range(11, 14))
    compression.synchronize()
    return weights_of(model)


@pytest.mark.parametrize("run", [lightning_run, accelerate_from_seed])
def test_a_machine_that_returns_with_an_earlier_save_of_the_same_step(run, tmp_path):
    on_machines(lambda rank: run(tmp_path / f"old{rank}", 1))
    expected = on_machines(lambda rank: run(tmp_path / f"new{rank}", 2))
    # Under local steps each machine writes its own optimizer state, which is no reason to copy anything.
    before = contents(tmp_path / "new1")
    assert_identical(on_machines(lambda rank: run(tmp_path / f"new{rank}", 3, latest_checkpoint)), expected)
    assert before.items() <= contents(tmp_path / "new1").items()

    disks, old = [tmp_path / "old0", tmp_path / "new1"], contents(tmp_path / "old0")
    shutil.copytree(tmp_path / "new1", tmp_path / "alone1")

    def refused(rank):
        with pytest.raises(RuntimeError, match=r"different saves .* ranks \[0\] and \[1\] .* latest_checkpoint"):
            run(disks[rank], 3, str)

    on_machines(refused)
    with_returned = on_machines(lambda rank: run(disks[rank], 3, latest_checkpoint))
    with_empty = on_machines(lambda rank: run(tmp_path / f"alone{rank}", 3, latest_checkpoint))
    assert_identical(with_returned, [with_empty[0]] * 2)
    assert set_aside_on(disks[0]) == old


def test_a_copy_from_an_earlier_resume_gives_way_though_the_rank_file_beside_it_is_new(tmp_path):
    def run(rank):
        use_disk(tmp_path / str(rank))
        for steps in (3, 9):
            restore_rank_state("nothing")
            save_rank_state(state_at(steps, rank), f"last.ckpt.gradcomp/{steps}", rank, 2)
            if rank == 0:
                pathlib.Path("last.ckpt").write_text(str(steps))
            assert pathlib.Path(latest_checkpoint("last.ckpt")).read_text() == str(steps)
            os.utime("last.ckpt", (0, 0))
        assert_identical(restore_rank_state("last.ckpt.gradcomp/9"), state_at(9, rank))

    on_machines(run)


def test_fabric_refuses_different_saves(tmp_path):
    def run(rank):
        strategy = CompressedFabricStrategy()
        fabric = Fabric(accelerator=DEVICE.type, strategy=strategy, devices=1, num_nodes=2, plugins=Launched())
        fabric.launch()
        model = mlp()
        model, optimizer = fabric.setup(model, adamw(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        for name in ("0.ckpt", "1.ckpt"):
            fabric.save(tmp_path / name, state)
        with pytest.raises(RuntimeError, match="different saves"):
            fabric.load(tmp_path / f"{rank}.ckpt", state)

    on_machines(run)


def sharded_under_lightning(rank, steps, resume):
    trainer = trainer_on_ranks(CompressedModelParallelStrategy(SPEC), max_steps=steps, accumulate_grad_batches=2)
    trainer.fit(ShardedClassifier(), ckpt_path=resume)
    if not resume:
        trainer.save_checkpoint("step=2.ckpt")
    return whole_weights(trainer.model)


def sharded_under_accelerate(rank, steps, resume):
    accelerator = fsdp2_accelerator(rank, dp_replicate_size=2, dp_shard_size=2)
    accelerator.state.fsdp_plugin.set_state_dict_type("SHARDED_STATE_DICT")
    enable_compression(accelerator, SPEC)
    model = mlp()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    if resume:
        accelerator.load_state(resume)
    for batch in range(4 if resume else 0, 2 * steps):
        with accelerator.accumulate(model):
            accelerator.backward(loss_at(model, batch, rank))
            optimizer.step()
            optimizer.zero_grad()
    if not resume:
        accelerator.save_state("step=2.ckpt")
    return whole_weights(model)


@pytest.mark.parametrize(
    ("train", "last_file"),
    [
        (sharded_under_lightning, "meta.pt"),
        pytest.param(
            sharded_under_accelerate,
            "optimizer_0/.metadata",
            marks=pytest.mark.skipif(compare_versions("accelerate", "<", "1.13"), reason="it loses the optimizer"),
        ),
    ],
)
def test_shards_are_collected_from_all_machines_or_all_ranks_say_which_are_lost(train, last_file, tmp_path):
    def latest_on(disks, rank):
        os.environ.update(LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="2", GROUP_RANK=str(rank // 2))
        use_disk(tmp_path / disks[rank // 2])
        return latest_checkpoint("step=*.ckpt", last_file)

    def save(rank):
        for run in ("old", "new"):
            train(rank, 2, latest_on([f"{run}0", f"{run}1"], rank))

    def resume(rank):
        for disks, lost in [
            (["new0", "empty"], "__2_0.distcp"),
            (["new0", "old1"], "__2_0.distcp"),
            (["old0", "new1"], "__2_0.distcp"),
            (["new0", "cut"], "__3_0.distcp"),
            (["empty", "new1"], last_file),
        ]:
            with pytest.raises(FileNotFoundError, match=f"no machine has .*{lost}"):
                latest_on(disks, rank)
        torch.testing.assert_close(train(rank, 4, latest_on(["new1", "new0"], rank)), by_hand(rank, 4))

    on_ranks(save, 4)
    shutil.copytree(tmp_path / "new1", tmp_path / "cut")
    for shard in (tmp_path / "cut").rglob("__3_0.distcp"):
        shard.write_bytes(shard.read_bytes()[:-1])
    on_ranks(resume, 4)


def load_in_turn(rank, folder):
    accelerator = Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))
    enable_compression(accelerator, "default")
    model, optimizer = prepared(accelerator, seed=1)
    for turn in range(2):
        if rank == turn:
            accelerator.load_state(str(folder))
        dist.barrier()
    accelerate_steps(accelerator, model, optimizer, range(11, 20))
    return weights_of(model)


def test_ranks_that_load_far_apart_train_on_only_from_one_save(tmp_path, monkeypatch):
    def mixed(rank):
        set_launch_variables(rank, 2)
        load_in_turn(rank, tmp_path / ["new0", "old1"][rank])

    for run in ("old", "new"):
        on_machines(lambda rank, run=run: accelerate_run("default", tmp_path / f"{run}{rank}", range(11)))
    monkeypatch.setattr(meetings, "_LONG_PATIENCE", 0.1)
    ends = on_machines(lambda rank: load_in_turn(rank, tmp_path / f"new{rank}"))
    assert_identical(ends, [plain_ddp("default", 20)] * 2)
    errors = outcomes_on_ranks(mixed)
    assert all(errors)
    assert any("has restored another state" in error for error in errors)
