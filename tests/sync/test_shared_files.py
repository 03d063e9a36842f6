"""What is the same in all replicas is stored once on each disk."""

import io
import shutil

import pytest
import torch

from gradcomp_lightning import restore_rank_state
from gradcomp_lightning.sync.checkpoint import load_rank_state, save_rank_state
from gradcomp_lightning.sync.shared_state import nbytes_of, sharing_memory
from tests.models import Probe, gradients_at, wrap
from tests.ranks import on_ranks

SHAPES = [(512, 520), (7,)]
MODEL_BYTES = 4 * 512 * 520


def states_of(spec):
    def run(rank):
        ddp, optimizer, sync = wrap(Probe(SHAPES), spec)
        for step in range(4):
            ddp(gradients_at(step, rank, SHAPES)).backward()
            optimizer.step()
        sync.consolidate()
        return sync.state_dict()

    return on_ranks(run)


@pytest.fixture(scope="module")
def states():
    """Their global weights and outer velocity are shared."""
    return states_of("fast-link:outer_momentum=0.5")


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    else:
        assert torch.equal(actual, expected) if isinstance(expected, torch.Tensor) else actual == expected


def save_all(states, folder):
    for rank, state in enumerate(states):
        save_rank_state(state, folder, rank, len(states))


def copies_saved(states, nbytes):
    return round((sum(map(nbytes_of, states)) - nbytes) / MODEL_BYTES, 1)


def test_rank_files_and_a_single_checkpoint_hold_it_once_and_give_it_back(states, tmp_path):
    for name, (saved, copies) in {"local": (states, 2), "ef21": (states_of("ef21"), 1)}.items():
        save_all(saved, tmp_path / name)
        assert copies_saved(saved, sum(path.stat().st_size for path in (tmp_path / name).iterdir())) == copies
        torch.save(sharing_memory(saved), file := io.BytesIO())
        assert copies_saved(saved, file.tell()) == copies
        for rank, state in enumerate(saved):
            assert_same(load_rank_state(tmp_path / name, rank, 2), state)
            assert_same(sharing_memory(saved)[rank], state)


def test_tensors_that_differ_after_all_are_both_kept_and_a_later_save_replaces_them(states, tmp_path):
    first, second = states[0], torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, states[1])
    second["local"]["weights"]["weights.0"]["agreed"][3, 3] += 1
    save_all([first, second], tmp_path)
    assert_same(load_rank_state(tmp_path, 0, 2), first)
    assert_same(load_rank_state(tmp_path, 1, 2), second)
    save_all([state | {"steps": 99} for state in states], tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_save_that_only_one_rank_has_made_leaves_the_others_state_readable(states, tmp_path):
    save_all(states, tmp_path)
    save_rank_state(states[0] | {"steps": 99}, tmp_path, 0, 2)
    assert_same(load_rank_state(tmp_path, 1, 2), states[1])


def test_it_is_fetched_from_another_machine_and_its_loss_is_named(states, tmp_path):
    save_all(states, tmp_path / "0")
    for restored, state in zip(on_ranks(lambda rank: restore_rank_state(tmp_path / str(rank))), states, strict=True):
        assert_same(restored, state)
    shutil.copytree(tmp_path / "0", tmp_path / "damaged", ignore=shutil.ignore_patterns("*shared*"))
    with pytest.raises(FileNotFoundError, match="gradcomp-rank-shared"):
        load_rank_state(tmp_path / "damaged", 0, 2)
