"""Resuming when each rank is a machine with a disk of its own, and disks are swapped, lost or out of date."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from gradcomp_lightning import enable_compression, latest_checkpoint
from gradcomp_lightning.comm import objects
from gradcomp_lightning.sync.checkpoint import save_rank_state
from gradcomp_lightning.sync.resume import collect_state
from tests.integrations.loops import accelerate_steps, on_launched_ranks, plain_ddp, prepared
from tests.integrations.resumable import SaveAt, fit
from tests.integrations.test_transformers import trainer_for
from tests.launch import ROOT
from tests.models import gradients_at, weights_of
from tests.ranks import assert_identical, on_ranks

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def on_machines(function, ranks=2):
    def run(rank):
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        return function(rank)

    return on_launched_ranks(run, ranks)


def accelerate_run(spec, folder, steps, load=False):
    accelerator = Accelerator(project_config=ProjectConfiguration(save_on_each_node=True))
    compression = enable_compression(accelerator, spec)
    model, optimizer = prepared(accelerator, seed=int(load))
    if load:
        accelerator.load_state(str(folder))
    accelerate_steps(accelerator, model, optimizer, steps)
    if not load:
        accelerator.save_state(str(folder))
    compression.synchronize()
    return weights_of(model)


@pytest.mark.parametrize("spec", ["default", "slow-link"])
def test_machines_that_have_swapped_ranks_resume_exactly(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_STAGED_BYTES", 100_000)
    on_machines(lambda rank: accelerate_run(spec, tmp_path / str(rank), range(11)))
    ends = on_machines(lambda rank: accelerate_run(spec, tmp_path / str(1 - rank), range(11, 20), load=True))
    assert_identical(ends, [plain_ddp(spec, 20)] * 2)


@pytest.mark.parametrize("spec", ["default", "slow-link"])
@pytest.mark.parametrize("disk", ["a copy", "empty", "damaged"])
def test_a_new_machine_resumes_with_one_notice(spec, disk, tmp_path, caplog):
    def run(rank, resume):
        options = {"save_strategy": "steps", "save_steps": 11, "save_on_each_node": True}
        trainer = trainer_for(tmp_path / str(rank), 20 if resume else 11, seed=int(resume), **options)
        compression = enable_compression(trainer, spec)
        trainer.train(latest_checkpoint(tmp_path / f"{rank}/checkpoint-*", "trainer_state.json"))
        return weights_of(trainer.model), compression.sync.meter.steps, caplog.text.count("is not exact")

    on_machines(lambda rank: run(rank, False))
    shutil.rmtree(tmp_path / "1")
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    copy = tmp_path / "1/checkpoint-11/gradcomp-rank-0-of-2.pt"
    if disk == "empty":
        shutil.rmtree(tmp_path / "1")
    elif disk == "damaged":
        copy.with_name("gradcomp-rank-1-of-2.pt").write_bytes(copy.read_bytes()[:1000])
    (first, steps, notices), (second, _, others) = on_machines(lambda rank: run(rank, True))
    assert_identical(first, second)
    assert (steps, notices, others) == (9, 1, 0)


def test_lightning_needs_no_shared_disk_and_leaves_no_old_folder_on_any(tmp_path):
    def run(rank, disk, resume=None):
        (tmp_path / str(disk)).mkdir(exist_ok=True)
        os.chdir(tmp_path / str(disk))
        saves = [] if resume else [SaveAt(3, "a.ckpt"), SaveAt(8, "a.ckpt")]
        return fit("slow-link", 14, resume, per_rank_files=True, callbacks=saves)

    expected = on_machines(lambda rank: run(rank, rank))
    assert [len(list(tmp_path.glob(f"{disk}/**/*.pt"))) for disk in range(2)] == [1, 1]
    shutil.copy(tmp_path / "0/a.ckpt", tmp_path / "1")
    assert_identical(on_machines(lambda rank: run(rank, 1 - rank, "a.ckpt")), expected)


def state_at(steps, rank):
    return {"tensors": {"w": {"steps": steps, "state": {"residual": gradients_at(steps, rank, [(5,)])[0].cpu()}}}}


def test_a_stale_file_gives_way_to_a_newer_one_on_another_disk(tmp_path):
    for steps, rank, disk in [(3, 1, 1), (9, 0, 0), (9, 1, 0)]:
        save_rank_state(state_at(steps, rank), tmp_path / str(disk), rank, 2)
    assert_identical(on_ranks(lambda rank: collect_state([tmp_path / str(rank)])), [state_at(9, 0), state_at(9, 1)])


@pytest.mark.parametrize("lost", [False, True])
def test_fewer_ranks_take_the_mean_from_all_disks_or_only_the_step_count(lost, tmp_path):
    save_rank_state(state_at(3, 1), tmp_path / "1", 1, 2)  # From before there were three ranks.
    for rank, disk in [(0, 0), (1, 1), (2, 1)][lost:]:
        save_rank_state(state_at(9, rank), tmp_path / str(disk), rank, 3)
    first, second = on_ranks(lambda rank: collect_state([tmp_path / str(rank)])["tensors"]["w"])
    assert_identical(first, second)
    residuals = [state_at(9, rank)["tensors"]["w"]["state"]["residual"].double() for rank in range(3)]
    assert_identical(first, {"steps": 9, "state": {} if lost else {"residual": (sum(residuals) / 3).float()}})


def test_the_latest_whole_checkpoint_is_put_together_on_every_machine(tmp_path):
    files = {
        "0/checkpoint-90": {"model": "old", "done": ""},
        "0/checkpoint-100": {"model": "cut sh"},
        "0/checkpoint-110": {"model": "unfinished"},
        "1/checkpoint-100": {"model": "whole model", "rng/1": "one", "done": "", "gradcomp-rank-1-of-3.pt": ""},
        "2/checkpoint-100": {"model": "whole model", "rng/2": "two", "done": ""},
    }
    for folder, texts in files.items():
        for name, text in texts.items():
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def run(rank):
        assert latest_checkpoint(tmp_path / f"{rank}/other-*") is None
        folder = pathlib.Path(latest_checkpoint(tmp_path / f"{rank}/checkpoint-*", last_file="done"))
        return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}

    whole = {"model": "whole model", "rng/1": "one", "rng/2": "two", "done": ""}
    assert on_machines(run, 4) == [whole, whole | {"gradcomp-rank-1-of-3.pt": ""}, whole, whole]


def test_a_machine_that_cannot_store_its_copy_stops_all_with_the_cause(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0/step=1.ckpt").write_text("model")
    (tmp_path / "1").write_text("not a directory")

    def run(rank):
        with pytest.raises(OSError, match="Rank 1 cannot take part in copying"):
            latest_checkpoint(tmp_path / f"{rank}/step=*.ckpt")

    on_machines(run)


@pytest.mark.slow
def test_torchrun_goes_on_when_the_machine_of_rank_0_is_replaced_by_an_empty_one(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    store, agents = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), {}

    def start(name):
        (tmp_path / name / "saved").mkdir(parents=True)
        command = [*OWN_MOUNTS, "sh", "-c", 'mount --bind "$0" saved && exec "$@"', f"{name}/saved"]
        command += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=5"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--local-addr=127.0.0.1"]
        command += ["--rdzv-conf=is_host=0,last_call_timeout=1,keep_alive_interval=2", ROOT / "examples/restarts.py"]
        command += ["--checkpoints=saved", "--steps=30", "--save-steps=10"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        with (tmp_path / f"{name}.log").open("w") as log:
            agents[name] = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)

    def kill(name):
        agent = agents.pop(name)
        if agent.poll() is None:
            for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
                process.kill()
        agent.wait()

    def log_of(name):
        return (tmp_path / f"{name}.log").read_text()

    (tmp_path / "saved").mkdir()  # Each machine has its own disk at this path.
    try:
        start("a")
        start("b")
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob("*/saved/step=10.ckpt"))) < 2:
            assert agents["a"].poll() is None, log_of("a")
            assert time.monotonic() < deadline, log_of("a")
            time.sleep(0.02)
        kill("a" if "Rank 0 of 2" in log_of("a") else "b")
        start("new")
        for name, agent in agents.items():
            assert agent.wait(300) == 0, log_of(name)
        logs = list(map(log_of, agents))
    finally:
        for name in list(agents):
            kill(name)
    assert all(re.search(r"starts from saved/step=[12]0.ckpt", log) for log in logs)
    (loss,) = {re.search(r"Validation loss after 30 steps: (\S+)", log)[1] for log in logs}
    assert float(loss) < 4
    assert "".join(logs).count("so this resume is not exact") == 1
