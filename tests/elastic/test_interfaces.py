import re

import pytest
import torch
from torch import nn

import gradcomp_lightning
from gradcomp_lightning import register_compression
from gradcomp_lightning.cli.main import main
from gradcomp_lightning.config import resolve_config
from tests.launch import ROOT, python
from tests.models import loss_at, mlp, weights_of
from tests.ranks import assert_identical


@pytest.mark.parametrize("address", ["10.0.0.1:29510", "Trainer-1.example:80", "[::1]:29510"])
def test_the_address_is_a_setting_like_any_other(address):
    config = resolve_config(f"Slow-Link: Coordinator = {address} , seed=1")
    assert config == resolve_config({"method": "slow-link", "coordinator": f"{address}\r\n", "seed": 1})
    assert resolve_config(config.to_spec()).coordinator == address


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        *(
            (f"slow-link:coordinator={text}", "HOST:PORT")
            for text in ("host", "29510", "http://a:1", "a:99999", "a b:1")
        ),
        ("coordinator=a:1", "local steps"),
        ("auto:coordinator=a:1", "local steps"),
        ("slow-link:coordinator=a:1,warmup_steps=5", "warmup_steps"),
    ],
)
def test_a_bad_setting_is_named(spec, cause):
    with pytest.raises(ValueError, match=cause):
        resolve_config(spec)


def test_the_coordinator_names_a_bad_address(capsys):
    assert main(["coordinator", "--bind", "29510"]) == 2
    assert "HOST:PORT" in capsys.readouterr().err


def test_the_manuals_loop(cluster):
    def train(_):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        names = {**vars(gradcomp_lightning), "model": model, "optimizer": optimizer, "address": cluster.address}
        names["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        names["batches"] = (torch.randn(4, 32) for _ in range(200))  # The seed is the same until we move it.
        exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/elastic.md").read_text(), re.DOTALL)[1], names)
        return weights_of(model)

    cluster.coordinator(min_machines=2)
    assert_identical(*(machine.result() for machine in [cluster.start(train), cluster.start(train)]))


def test_the_launcher_makes_an_unchanged_script_a_machine(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import accelerate, torch\n"
        "accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 4)\n"
        "model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))\n"
        "for _ in range(20):\n"
        "    accelerator.backward(model(torch.randn(4, device=accelerator.device)).sum())\n"
        "    optimizer.step()\n"
        "accelerator.end_training()\n"
    )
    coordinator = cluster.coordinator()
    output = python("-m", "gradcomp_lightning", "launch", "--cpu", "--coordinator", cluster.address, script)
    assert "trains with no other machine" in output
    assert "The run has ended" in coordinator.log


def test_a_stored_state_of_version_1_resumes_and_a_thawed_parameter_is_refused(cluster):
    def train(process):
        model = nn.Sequential(mlp(), nn.Linear(4, 4).requires_grad_(False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        sync = register_compression(model, cluster.spec, optimizer)
        elastic = {"version": 1, "steps": 700, "run": "0123456789abcdef"}
        sync.load_state_dict({"version": 2, "tensors": {}, "elastic": elastic})
        for step in sync.steps_until(704):
            process.step = step
            assert sync.state_dict()["elastic"].items() >= {"steps": step, "run": elastic["run"]}.items()
            model[1].requires_grad_(step == 703)
            loss_at(model, step, 0).backward()
            optimizer.step()

    cluster.coordinator()
    machine = cluster.start(train)
    assert "'1.weight' was frozen when elastic training was set up" in machine.error()
    assert machine.step == 703
