import os
from unittest import mock

import pytest
import torch

from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
from tests.models import loss_at, mlp, train, weights_of, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file


def save_all(directory, ranks):
    for rank in range(ranks):
        save_rank_state({"steps": 7, "parts": [torch.full((2,), float(rank))]}, directory, rank, ranks)


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_own_state_mean_state_and_stale_files(scheme, tmp_path):
    directory = f"{scheme}{tmp_path}/states"
    assert load_rank_state(directory, 0, 2) == {}
    save_all(directory, 4)
    assert_identical(load_rank_state(directory, 3, 4), {"steps": 7, "parts": [torch.full((2,), 3.0)]})
    assert_identical(load_rank_state(directory, 1, 2), {"steps": 7, "parts": [torch.full((2,), 1.5)]})
    save_all(directory, 2)
    assert_identical(load_rank_state(directory, 3, 4)["parts"], [torch.full((2,), 0.5)])


def test_a_file_reaches_the_disk_before_it_replaces_the_old_one_in_one_step(tmp_path):
    def fsync(descriptor):
        written.append(os.fstat(descriptor))
        assert load_rank_state(tmp_path, 0, 1)["steps"] == 7

    written = []
    save_all(tmp_path, 1)
    with mock.patch("os.fsync", fsync):
        save_rank_state({"steps": 8}, tmp_path, 0, 1)
    [file] = tmp_path.iterdir()
    assert [(stat.st_ino, stat.st_size) for stat in written] == [(file.stat().st_ino, file.stat().st_size)]
    assert load_rank_state(tmp_path, 0, 1) == {"steps": 8}


@pytest.mark.parametrize("name", ["~", "a::b", "run[1]*"])
def test_a_local_path_is_meant_literally(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_all(name, 2)
    save_all(name, 1)
    assert os.listdir(name) == ["gradcomp-rank-0-of-1.pt"]
    assert load_rank_state(name, 0, 1)["steps"] == 7


def test_missing_and_damaged_files_are_named(tmp_path):
    save_all(tmp_path, 3)
    (tmp_path / "gradcomp-rank-1-of-3.pt").unlink()
    (tmp_path / "gradcomp-rank-2-of-3.pt").write_bytes(b"PK")
    assert load_rank_state(tmp_path, 0, 3)["steps"] == 7
    for rank, ranks in ((1, 3), (0, 2)):
        with pytest.raises(FileNotFoundError, match=r"ranks \[1\] of 3"):
            load_rank_state(tmp_path, rank, ranks)
    with pytest.raises(ValueError, match=r"rank-2-of-3\.pt is damaged"):
        load_rank_state(tmp_path, 2, 3)


def test_under_local_steps_a_rank_keeps_its_optimizer_scaler_and_buffers_though_rank_0s_are_loaded():
    def build():
        scaler = torch.amp.GradScaler(DEVICE.type, 1024.0)
        model = mlp()
        torch.nn.utils.parametrizations.spectral_norm(model[2])
        return *wrap(model, "slow-link", torch.optim.Adam, scaler), scaler

    def advance(parts, steps, rank):
        ddp, optimizer, _, scaler = parts
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(loss_at(ddp, step, rank) * (torch.inf if (step, rank) == (2, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights_of(ddp), scaler.get_scale()

    def first_half(rank):
        advance(parts := build(), range(5), rank)
        return through_file([part.state_dict() for part in parts]), advance(parts, range(5, 11), rank)

    def second_half(rank):
        states = [first[rank if index == 2 else 0][0][index] for index in range(4)]
        for part, state in list(zip(parts := build(), states, strict=True))[:: 1 if rank == 0 else -1]:
            part.load_state_dict(state)
        assert_identical(parts[2].state_dict()["own"]["scaler"], states[2]["own"]["scaler"])
        return advance(parts, range(5, 11), rank)

    first = on_ranks(first_half)
    assert_identical(on_ranks(second_half), [end for _, end in first])


def test_local_steps_refuse_states_of_different_steps():
    def run(rank):
        ddp, optimizer, sync = wrap(mlp(), "slow-link")
        states = []
        for step in range(3):
            train(ddp, optimizer, rank, [step])
            states.append(sync.state_dict())
        sync.load_state_dict(states[1 + rank])
        with pytest.raises((ValueError, RuntimeError), match=r"different steps: \[2, 3\].*restore_rank_state"):
            train(ddp, optimizer, rank, [3])

    on_ranks(run)


def test_auto_takes_offload_from_the_user_though_the_checkpoint_had_none():
    def run(rank):
        _, _, sync = wrap(mlp(), "auto:offload=true")
        sync.load_state_dict(sync.state_dict() | {"chosen": "slow-link"})
        return sync.config.local_steps, sync.config.offload

    assert on_ranks(run) == [(6, True)] * 2
