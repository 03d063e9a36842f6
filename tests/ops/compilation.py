"""Compile the kernels that real calls would launch, for GPUs that need not be present. Run by `test_triton.py`."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from gradcomp_lightning.ops import Source, accumulate, accumulated, backend, settle
from tests.ops.cases import WIRES, decode, encode

TARGETS = [GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)]
OLD_AND_NEW = [GPUTarget("cuda", 75, 32), GPUTarget("cuda", 120, 32)]
# The first group launches every kernel; the second takes the other branches that are chosen at compile time.
EVERYWHERE = ["feedback", "gaussian4", "binned5", "topk", "threshold", "block16-1-2"]
ON_ONE_TARGET = ["sign1", "ternary2", "stochastic4", "natural9", "gaussian2-wide", "block4096-41-None", "block128-2-4"]
ON_ONE_TARGET += ["binned5-apart", "natural4-apart"]
CASES = [(name, target) for target in TARGETS for name in EVERYWHERE] + [(name, TARGETS[1]) for name in ON_ONE_TARGET]
# The default method's kernels, and those with atomics.
CASES += [(name, target) for target in OLD_AND_NEW for name in ("feedback", "gaussian4", "topk")]


@pytest.fixture
def launches(monkeypatch):
    """A function that returns the compiled kernels for one encode and decode, in place of running them."""
    compiled = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(backend, "uses_triton", lambda device: True)

    def record(name, target, shapes=((5000,), (77,)), ranks=2, dtype=torch.float32):
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: [*TARGETS, *OLD_AND_NEW].index(target),
                get_current_stream=lambda device: 0,
            )
        )
        compiled.clear()
        if name == "feedback":
            source = Source(*torch.zeros(2, 16 * shapes[0][0], dtype=dtype))
            settle(source, accumulate(source))
        else:
            wire = WIRES[name if name in WIRES else name.removesuffix("-apart")](shapes, "cpu")
            seed = [0] * len(shapes) if name.endswith("-apart") else 0
            payload, _ = encode(wire, wire.layout.zeros(dtype), wire.layout.zeros(dtype), seed=seed)
            decode(wire, *[payload] * ranks, dtype=dtype)
            if name in ("topk", "threshold"):
                with accumulated(Source(wire.layout.zeros(dtype))) as source:
                    wire.encode(source)
        return list(compiled)

    return record


def assert_well_compiled(kernel, tmp_path):
    if "cubin" in kernel.asm:
        (path := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        if set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) != {"0"}:
            # LLVM sometimes leaves a stack frame that nothing uses; a spill also has local loads and stores.
            machine_code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
            assert not re.search(r"\b(LDL|STL)\b", machine_code), kernel.name
        code, load, store = kernel.asm["ptx"], r"ld\.global\S*\.v4\.b32", r"st\.global\S*\.v4\.b32"
    else:
        code, load, store = kernel.asm["amdgcn"], "_load_dwordx4", "_store_dwordx4"
        assert set(re.findall(r"\.[sv]gpr_spill_count:\s+(\d+)", code)) == {"0"}, kernel.name
    assert kernel.metadata.shared <= 48 * 1024, kernel.name
    if kernel.name not in ("_tally", "_refine_centres"):  # These never touch the vector.
        writes_vector = kernel.name in ("_dequantize", "_look_up_bins", "_spread_blocks", "_scatter_mean")
        assert re.search(store if writes_vector else load, code), kernel.name


@pytest.mark.parametrize(("name", "target"), CASES, ids=lambda value: str(getattr(value, "arch", value)))
def test_no_spills_and_vector_access(name, target, launches, tmp_path):
    kernels = launches(name, target)
    assert kernels
    for kernel in kernels:
        assert_well_compiled(kernel, tmp_path)


@pytest.mark.parametrize("name", ["feedback", "gaussian4", "topk", "block64-3-16"])
def test_bf16(name, launches, tmp_path):
    for kernel in launches(name, TARGETS[1], dtype=torch.bfloat16):
        assert_well_compiled(kernel, tmp_path)


@pytest.mark.parametrize("name", EVERYWHERE)
def test_other_sizes_launch_the_same_kernels(name, launches):
    expected = [kernel.hash for kernel in launches(name, TARGETS[1])]
    for shapes, ranks in [([(1,)], 1), ([(2047,)] * 32, 16)]:
        assert [kernel.hash for kernel in launches(name, TARGETS[1], shapes, ranks)] == expected
