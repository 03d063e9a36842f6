"""Triton picks its interpreter when it is imported, so each way of testing the kernels gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")


def run_pytest(*names, interpret):
    paths = [Path(__file__).with_name(name) for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths],
        env={**os.environ, "TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_kernels_match_their_torch_twins():
    run_pytest("parity.py", interpret=not torch.cuda.is_available())


def test_kernels_compile_for_gpus_and_steps_launch_few_of_them():
    run_pytest("compilation.py", "launches.py", interpret=False)
