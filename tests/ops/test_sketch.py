import pytest
import torch

from gradcomp_lightning.ops import Layout, Sketch, mix_seed, tiles
from gradcomp_lightning.ops.hashing import random_words
from tests.ops.cases import vector


def sketch(x, rows, columns, seed=0):
    table = x.new_zeros(rows, columns)
    Sketch(torch.tensor(seed, device=x.device), len(x), rows, columns).add(x[None], table[None])
    return table


def estimate(table, size, seed=0):
    out = table.new_empty(size)
    Sketch(torch.tensor(seed, device=table.device), size, *table.shape).estimate(table[None], out[None])
    return out


@pytest.mark.parametrize(("rows", "columns"), [(1, 7), (2, 16), (3, 1), (4, 9), (5, 13), (6, 5), (7, 11), (3, 100)])
def test_sketch_is_a_count_sketch(rows, columns, device, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", 64)
    x = vector(Layout([(60,)], 1, device))
    matrix = torch.stack([sketch(unit, rows, columns) for unit in torch.eye(60, device=device)], 2)
    assert (matrix.count_nonzero(1) == 1).all()
    assert (matrix.abs().sum(1) == 1).all()
    table = sketch(x, rows, columns)
    torch.testing.assert_close(table, matrix @ x)
    torch.testing.assert_close(estimate(table, 60), torch.einsum("rcn,rc->rn", matrix, table).quantile(0.5, 0))


@pytest.mark.parametrize("tile", [16, 64, 400, 4096])
def test_vectors_in_one_batch_are_sketched_as_they_are_alone(tile, device, monkeypatch):
    x = vector(Layout([(7 * 60,)], 1, device)).view(7, 60)
    expected = torch.stack([sketch(row, 3, 9) for row in x])
    estimates = torch.stack([estimate(table, 60) for table in expected])
    monkeypatch.setattr(tiles, "CPU_TILE", tile)
    hashes, tables = Sketch(torch.tensor(0, device=device), 60, 3, 9), torch.zeros_like(expected)
    hashes.add(x, tables)
    hashes.estimate(tables, x)
    torch.testing.assert_close((tables, x), (expected, estimates))


def test_a_row_is_unbiased_with_the_textbook_variance(device):
    x, trials = torch.ones(400, device=device), 200
    errors = torch.stack([estimate(sketch(x, 1, 20, seed), 400, seed) - x for seed in range(trials)])
    assert errors.mean(0).abs().max() < 4.5 * (19 / trials) ** 0.5
    assert errors.square().mean().item() == pytest.approx(19, rel=0.1)


def test_heavy_entries_are_found(device):
    x = vector(Layout([(100_001,)], 1, device))
    heavy = torch.arange(0, 100_001, 5000, device=device)
    x[heavy] = 200
    assert torch.equal(estimate(sketch(x, 5, 6000), len(x)).abs().topk(len(heavy)).indices.sort().values, heavy)


def test_random_words_are_splitmix64(device):
    words = random_words(torch.tensor(0, device=device), 2).tolist()
    assert [word % 2**64 for word in words] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_mixed_seeds_are_distinct(device):
    seeds = {mix_seed(torch.tensor(seed, device=device), salt).item() for seed in range(20) for salt in range(-2, 18)}
    assert len(seeds) == 400
    assert min(seeds) >= 0
