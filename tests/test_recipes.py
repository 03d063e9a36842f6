"""A small, seeded slice of `benchmarks.suite`, and the parts that its verdicts rest on."""

import dataclasses
import functools
import json
import math
import subprocess

import pytest
import torch

from benchmarks import fingerprints, link, run, suite
from benchmarks.recipes import RECIPES, adversarial, language
from benchmarks.recipes.muon import Muon
from benchmarks.run import Launcher, Run, recorded, train
from examples import gpt
from tests.ranks import DEVICE, on_ranks

MAX_GAP = 0.03
SHORTENED = {
    "multitask": {"steps": 150},
    "moe": {"steps": 80, "batch": 8},
    "gpt-muon": {"steps": 80, "batch": 8, "model": functools.partial(gpt.GPT, 160, depth=1)},
}
on_gloo = pytest.mark.skipif(DEVICE.type != "cpu", reason="the recipes train on the CPU")


def loss_after(contender, workload, ranks=2):
    return on_ranks(lambda rank: train(rank, Run(contender, ranks=ranks), workload), ranks)[0]["loss"]


@on_gloo
@pytest.mark.parametrize("name", SHORTENED)
@pytest.mark.slow
def test_the_default_stays_close_to_plain_ddp(name):
    workload = dataclasses.replace(RECIPES[name].workload(), **SHORTENED[name])
    bound = (1 + MAX_GAP) * loss_after("ddp", workload)
    torch.manual_seed(0)
    with torch.no_grad():
        assert workload.evaluate(workload.model().eval())["loss"] > bound
    assert loss_after("default", workload) < bound


@on_gloo
@pytest.mark.parametrize("name", [name for name in RECIPES if name not in (*SHORTENED, "finetune", "lora")])
def test_a_recipe_takes_two_steps(name):
    assert math.isfinite(loss_after("default", dataclasses.replace(RECIPES[name].workload(), steps=2)))


def test_a_global_batch_is_the_same_for_any_number_of_ranks():
    workload = RECIPES["moe"].workload()
    two, eight = (torch.cat([next(workload.batches(16, 0, rank, ranks)) for rank in range(ranks)]) for ranks in (2, 8))
    assert two.equal(eight) and len(two) == 16
    assert not two[:8].equal(next(workload.batches(16, 1, 0, 2)))
    with pytest.raises(ValueError, match="split evenly"):
        next(workload.batches(16, 0, 0, 3))


def test_our_muon_follows_torchs():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(48, 16), torch.zeros(48, 16)
    optimizers = Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, 0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(48, 16)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_frechet_distance_of_a_shifted_copy_is_the_shift():
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    assert adversarial.frechet_distance(x + 1.5, x) == pytest.approx(3)


def test_a_fingerprint_follows_what_a_recipe_uses_and_nothing_else(monkeypatch, tmp_path):
    gan, moe = fingerprints.of_code(adversarial.gan), fingerprints.of_code(language.moe)
    monkeypatch.setattr(adversarial, "LATENT", 3)
    assert fingerprints.of_code(adversarial.gan) != gan
    assert fingerprints.of_code(language.moe) == moe
    empty = fingerprints.of_package(tmp_path)
    (tmp_path / "method.py").write_text("RANK = 4")
    assert fingerprints.of_package(tmp_path) != empty


def test_the_journal_forgets_only_what_a_change_has_made_stale(monkeypatch, tmp_path):
    monkeypatch.setattr(Launcher, "_train", lambda *_: {"steps": 1})
    with Launcher(journal := tmp_path / "journal.jsonl") as launcher:
        for contender in ("ddp", "default", "ddp"):
            launcher.execute(Run(contender, "recipe:moe"))
    assert json.loads(journal.read_text().splitlines()[0])["run"]["lr"] == RECIPES["moe"].lr
    assert [each.contender for each, _ in recorded(journal)] == ["ddp", "default"]
    monkeypatch.setattr(run, "PRODUCT", "changed")
    assert [each.contender for each, _ in recorded(journal)] == ["ddp"]
    monkeypatch.setitem(run._FINGERPRINTS, "recipe:moe", "changed")
    assert recorded(journal) == []


def test_a_launcher_outlives_a_failed_run():
    if subprocess.call(link.isolated(["true"])):
        pytest.skip("network namespaces are not allowed here")
    with Launcher() as launcher:
        with pytest.raises(RuntimeError, match="split evenly"):
            launcher.execute(Run("ddp", "recipe:multitask", steps=2, batch=3))
        assert launcher.execute(Run("ddp", "recipe:multitask", steps=2))["fewer_bytes"] == pytest.approx(1, rel=0.05)


def test_the_table_puts_the_worst_first_and_the_sweep_leaves_its_edge(monkeypatch):
    def fake(_, run):
        harm = {"recipe:moe": 1.01, "recipe:vit": 1.2, "recipe:gan": math.nan}[run.workload]
        loss = 1 + run.seed + abs(math.log2(run.lr / RECIPES["moe"].lr) - 2)
        return {"loss": loss, "bytes": 10} if run.contender == "ddp" else {"loss": harm * loss, "bytes": 1}

    monkeypatch.setattr(Launcher, "execute", fake)
    with Launcher() as launcher:
        rows = suite.Suite(launcher, ["moe", "vit", "gan"], 2, [0, 1]).compare("default").splitlines()[2:]
        swept = suite.Suite(launcher, ["moe"], 2, [0]).sweep()
    assert [row.split(" | ")[5] for row in rows] == ["diverged", "+20.0%", "+1.0%"]
    assert rows[2].startswith("| moe | no | 10.0x | 3.5000 | 3.5350 | +1.0% | 20.2% (2 seeds) |")
    assert f"**{4 * RECIPES['moe'].lr:g}: 1.0000**" in swept and "not measured" in swept
