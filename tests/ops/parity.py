"""Each Triton op against its torch twin. `test_triton.py` runs this file, in the interpreter if there is no GPU."""

import pytest
import torch

from gradcomp_lightning.ops import (
    ERROR,
    INPUT,
    Layout,
    Source,
    ThresholdWire,
    TopKWire,
    accumulate,
    accumulated,
    settle,
)
from gradcomp_lightning.ops.chunks import CHUNK
from gradcomp_lightning.triton_kernels import probe
from tests.ops.cases import INPUTS, SHAPES, WIRES, assert_near, decode, encode, vector

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def both(monkeypatch):
    def run(function):
        results = []
        for backend in ("triton", "torch"):
            monkeypatch.setenv("GRADCOMP_BACKEND", backend)
            results.append(function())
        return results

    return run


def tolerances(name, device):
    """Return the share of a field's entries that may differ, and the relative error of the residual's squared norm."""
    if device.type != "cpu":  # A GPU fuses operations, so a value on the edge between two levels may go either way.
        return 0.1 if name.startswith("binned") else 0.02, 1e-2
    if name == "binned256":  # The torch version finds bins in a table of cells, which moves 1.3% of the entries.
        return 0.02, 1e-2
    if name == "binned5-apart":  # The table moves a single entry here.
        return 0.001, 1e-4
    return 0.001, 1e-5


@pytest.mark.parametrize("name", WIRES)
def test_twins_agree(name, device, both):
    wire = WIRES[name]([*SHAPES, (4096,)], device)
    values = vector(wire.layout)

    def run():
        residual = vector(wire.layout, seed=1)
        payload, source = encode(wire, values, residual, decay=0.5, seed=-7)
        return payload, residual, source.sq_norms

    (payload, residual, norms), (expected, _, expected_norms) = both(run)
    assert list(payload) == list(expected)
    share, rtol = tolerances(name, device)
    for field in payload:
        allowed = 0 if field in ("indices", "counts") else share
        assert (payload[field] != expected[field]).float().mean() <= allowed, field
    torch.testing.assert_close(norms[INPUT], expected_norms[INPUT], rtol=1e-5, atol=0)
    torch.testing.assert_close(norms[ERROR], expected_norms[ERROR], rtol=rtol, atol=0)
    assert_near(decode(wire, payload) + residual, values + 0.5 * vector(wire.layout, seed=1))
    other, _ = encode(wire, vector(wire.layout, "heavy", seed=2))
    assert_near(*both(lambda: decode(wire, payload, other, expected)))


@pytest.mark.parametrize("name", ["binned2", "binned5", "binned256", "binned5-apart"])
@pytest.mark.parametrize("kind", ["normal", "heavy", "few-values", "zero"])
def test_twins_fit_the_same_centres(name, kind, device, both):
    wire = WIRES[name]([(3000,), (77,)], device)
    centres, expected = both(lambda: encode(wire, vector(wire.layout, kind))[0]["centres"])
    tolerance = 1e-6 if device.type == "cpu" else 1e-3
    torch.testing.assert_close(centres, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["natural4", "binned5-apart"])
def test_each_tensor_has_its_own_seed_or_centres(name, device, both):
    wire, seeds = WIRES[name](SHAPES, device), [5, -7, 11, 2**62]
    x = vector(wire.layout)

    def together_and_alone():
        places = zip(SHAPES, x.tensor_split(wire.layout.offsets[1:]), seeds, strict=True)
        alone = [encode(WIRES[name]([shape], device), part, seed=seed)[0] for shape, part, seed in places]
        return wire.split(encode(wire, x, seed=seeds)[0]), alone

    for together, alone in both(together_and_alone):
        torch.testing.assert_close(together, alone)


@pytest.mark.parametrize("name", WIRES)
def test_awkward_inputs(name, device, monkeypatch):
    wire = WIRES[name]([(200,)] * len(INPUTS), device)
    x, residual = wire.layout.zeros(), wire.layout.zeros()
    for view, kind in zip(wire.layout.views(x), INPUTS, strict=True):
        view.copy_(vector(Layout([(200,)]), kind))
    monkeypatch.setenv("GRADCOMP_BACKEND", "triton")
    payload, _ = encode(wire, x, residual)
    monkeypatch.setenv("GRADCOMP_BACKEND", "torch")
    wire.check(payload)
    decoded = decode(wire, payload)
    assert not (wire.keeps_zeros and decoded[x == 0].any())
    # Quantized top-k shares scales between tensors, so only the whole vector is bounded.
    parts = [[t] if getattr(wire, "quantizer", None) else wire.layout.views(t) for t in (x, decoded, residual)]
    for given, sent, rest in zip(*parts, strict=True):
        assert_near(sent + rest, given)
        if not (hasattr(wire, "grid") and wire.grid.random):
            assert rest.double().norm() <= given.double().norm()


@pytest.mark.parametrize("name", ["gaussian4", "natural9", "binned5", "topk16", "threshold", "block16-1-2"])
@pytest.mark.parametrize(("dtype", "residual_dtype"), [(torch.bfloat16, torch.bfloat16), (torch.float16, None)])
def test_half_precision_and_non_finite_inputs(name, dtype, residual_dtype, device, monkeypatch):
    wire = WIRES[name]([(4096,), (300,)], device)
    values = vector(wire.layout, dtype=dtype)
    values[7] = torch.inf if residual_dtype else torch.nan
    residual = residual_dtype and wire.layout.zeros(residual_dtype)
    monkeypatch.setenv("GRADCOMP_BACKEND", "triton")
    payload, source = encode(wire, values, residual)
    assert source.sq_norms.isfinite().tolist() == [False, True]
    half = decode(wire, payload, dtype=dtype)
    monkeypatch.setenv("GRADCOMP_BACKEND", "torch")
    wire.check(payload)
    decoded = decode(wire, payload)
    assert_near(half, decoded, 1e-2)
    assert decoded[4096:].any()
    if residual is not None:
        assert residual.isfinite().all()
        assert_near(residual[4096:], (values - decoded)[4096:], 1e-2)


@pytest.mark.parametrize("kind", ["normal", "few-values", "mostly-zero", "zero"])
def test_selection_across_chunks(kind, device, both):
    layout = Layout([(2 * CHUNK + 50,), (9,), (40,), (4100,)], 1, device)
    wire, x = TopKWire(layout, [CHUNK + 900, 0, 0, 0]), vector(layout, kind)
    counts = torch.tensor([CHUNK + 800, 0, 40, 60], device=device)
    payload, expected = both(lambda: wire.encode(Source(x), counts=counts))
    torch.testing.assert_close(payload, expected, rtol=0, atol=0)
    assert_near(*both(lambda: decode(wire, payload)))

    sparse, thresholds = ThresholdWire(layout), torch.tensor([2.0, 0.0, torch.inf, 1.0], device=device)
    payload, expected = both(lambda: sparse.encode_above(Source(x), thresholds))
    torch.testing.assert_close(payload, expected, rtol=0, atol=0)
    assert_near(*both(lambda: decode(sparse, payload)))


@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16, None])
@pytest.mark.parametrize("name", ["topk", "threshold"])
def test_selection_from_an_accumulated_source(name, residual_dtype, device, both):
    wire = WIRES[name]([(5001,), (77,)], device)

    def run():
        residual = residual_dtype and vector(wire.layout, seed=1, dtype=residual_dtype)
        source = Source(vector(wire.layout), residual, 0.5)
        with accumulated(source) as inner:
            payload = wire.encode(inner)
        return payload, source.sq_norms, residual

    torch.testing.assert_close(*both(run))


def test_selection_from_loaded_values_whose_squares_overflow(device, both):
    wire = WIRES["topk"]([(5001,)], device)

    def run():
        x = vector(wire.layout) * 1e19
        return wire.encode(Source.already_loaded(x)), x

    torch.testing.assert_close(*both(run), rtol=0, atol=0)


@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16, None])
def test_accumulate_and_settle(residual_dtype, device, both):
    layout = Layout([(5001,)], 1, device)

    def run():
        source = Source(vector(layout), residual_dtype and vector(layout, seed=1, dtype=residual_dtype), 0.5)
        x = accumulate(source)
        settle(source, x.mul_(0.25))
        return x, source.sq_norms, source.residual

    torch.testing.assert_close(*both(run))


def test_the_probe_tells_a_right_result_from_a_wrong_one(device, monkeypatch):
    probe.check_launch(device)
    monkeypatch.setattr(probe, "accumulate", lambda source: source.residual)
    with pytest.raises(RuntimeError, match="wrong result"):
        probe.check_launch(device)
