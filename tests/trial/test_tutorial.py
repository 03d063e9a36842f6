"""The tutorial's script goes through a trial, takes the page's change, and resumes exactly."""

import functools
import os
import re
import runpy

import torch

from gradcomp_lightning.cli.trial.plan import Plan, Script
from gradcomp_lightning.cli.trial.runs import run
from tests.integrations.loops import on_launched_ranks
from tests.launch import ROOT
from tests.ranks import assert_identical
from tests.trial.test_scripts import contents

PAGE = (ROOT / "docs/tutorial.md").read_text()
[SCRIPT], [CHANGE] = (re.findall(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL) for kind in ("python", "diff"))
SHORT = SCRIPT.replace("limit_train_batches=150", "limit_train_batches=8").replace('"*.py"', '"t*.py"')


def changed(source):
    for context, removed, added in re.findall(r"(?:^ (.*\n))?(?:^-(.*\n))?((?:^\+.*\n)+)", CHANGE, re.MULTILINE):
        assert source.count(context + removed) == 1
        source = source.replace(context + removed, context + re.sub(r"(?m)^\+", "", added))
    return source


def test_the_script_runs_in_a_trial(hub, tmp_path, tmp_path_factory):
    (tmp_path / "train.py").write_text(SHORT)
    scratch = str(tmp_path_factory.mktemp("scratch"))
    record = run(Script(["train.py"], ranks=2), "default", Plan.training_for(20), scratch, lambda step: None)
    assert record.losses[-1] < record.losses[0] - 1 and os.listdir(tmp_path) == ["train.py"]


def test_the_changed_script_resumes_exactly_and_a_trial_starts_from_its_checkpoint(hub, tmp_path, tmp_path_factory):
    def train(folder, rank):
        os.chdir(folder)
        runpy.run_path("train.py", run_name="__main__")

    def last_checkpoint(name, *epochs):
        (folder := tmp_path / name).mkdir()
        for count in epochs:
            (folder / "train.py").write_text(changed(SHORT).replace("max_epochs=4", f"max_epochs={count}"))
            on_launched_ranks(functools.partial(train, folder))
        return torch.load(folder / "checkpoints/last.ckpt")

    whole, resumed = last_checkpoint("whole", 2), last_checkpoint("resumed", 1, 2)
    assert "gradcomp" in resumed and resumed["global_step"] == 16
    assert_identical([whole["state_dict"]], [resumed["state_dict"]])

    os.chdir(folder := tmp_path / "resumed")
    (folder / "train.py").write_text(changed(SHORT))
    before, scratch = contents(folder), str(tmp_path_factory.mktemp("scratch"))
    for spec in ("none", "default"):
        record = run(Script(["train.py"], ranks=2), spec, Plan.training_for(20), scratch, lambda step: None)
        assert len(record.losses) == 16 and record.losses[0] < 4.5  # An untrained model has 5.5.
    assert contents(folder) == before
