"""Installs of a copy of the checkout, used from outside it. Dependencies come from this environment."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.launch import ROOT, free_port, python

SCRIPT = """
import sys, torch, gradcomp_lightning
from accelerate import Accelerator

assert gradcomp_lightning.__file__.startswith(sys.argv[1]), gradcomp_lightning.__file__
accelerator = Accelerator()
compression = gradcomp_lightning.enable_compression(accelerator)
model = torch.nn.Linear(256, 256)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
inputs, losses = torch.randn(4, 256), []
for _ in range(5):
    optimizer.zero_grad()
    losses.append(model(inputs).square().mean())
    accelerator.backward(losses[-1])
    optimizer.step()
assert accelerator.num_processes == 2 and losses[-1] < losses[0] and compression.get_stats().avg_compression_ratio > 10
accelerator.end_training()
"""


def modules_in(folder):
    return {
        f"{os.path.relpath(path, folder)}/{name}"
        for path, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.endswith(".py")
    }


def install(source, site):
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", f"--target={site}", source)
    assert modules_in(site / "gradcomp_lightning") == modules_in(ROOT / "gradcomp_lightning")


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("gradcomp_lightning", "triton_kernels"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_wheel_holds_one_package_and_trains(source, tmp_path):
    python("-m", "build", "--no-isolation", f"--outdir={tmp_path}", source, cwd=tmp_path)  # by way of the sdist
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"gradcomp_lightning"}
    assert "gradcomp_lightning/py.typed" in names

    install(wheel, site := tmp_path / "site")
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--cpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    python(site / "bin/gradcomp", "launch", *flags, "train.py", site, cwd=tmp_path, PYTHONPATH=str(site))


def test_a_git_url_installs_every_module_even_without_symlinks(source, tmp_path):
    link = source / "gradcomp_lightning/triton_kernels"
    link.unlink()
    link.write_text("../triton_kernels")  # What git leaves where it cannot make a symlink.
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    install(f"git+{source.as_uri()}", tmp_path / "site")
