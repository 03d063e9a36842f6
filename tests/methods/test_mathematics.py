"""Each method against its own formula."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradcomp_lightning import (
    EF21,
    BimodalQuant,
    CompressionConfig,
    GradientCompressor,
    LayerwiseAdaptive,
    NaturalCompression,
    NoCompression,
    PowerSGD,
    Quantization,
    RandomK,
    SignSGD,
    Sketching,
    TernaryQuant,
    Threshold,
    TopK,
)
from gradcomp_lightning.methods.layerwise import share_out


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def once(method, x):
    compressor = GradientCompressor(method)
    packed = compressor.compress(x, "x")
    return compressor.decompress(packed), packed


def error(method, x):
    return ((once(method, x)[0] - x).norm() / x.norm()).item()


def largest(x, count):
    kept = x.flatten().abs().topk(count).indices
    return torch.zeros(x.numel()).index_copy(0, kept, x.flatten()[kept]).view_as(x)


@pytest.mark.parametrize(("size", "k", "count"), [(100, 0.07, 7), (1001, 0.01, 11), (70000, 0.001, 70), (50, 1e-9, 1)])
def test_top_k_sends_exactly_the_largest(size, k, count):
    assert torch.equal(once(TopK(k), normal(size))[0], largest(normal(size), count))


def test_top_k_per_block():
    x = normal(64, 128)
    assert torch.equal(once(TopK(0.03, block_size=128), x)[0], torch.stack([largest(row, 4) for row in x]))


@pytest.mark.parametrize(
    "method",
    [RandomK(0.25), Quantization(1, "stochastic"), Quantization(3, "stochastic"), NaturalCompression(8)],
    ids=str,
)
def test_random_methods_are_unbiased_without_error_feedback(method):
    x, draws = normal(301), 400
    compressor = GradientCompressor(CompressionConfig(method, error_feedback=False))
    errors = torch.stack([compressor.decompress(compressor.compress(x, "x")) - x for _ in range(draws)])
    # The error of an unbiased mean shrinks with the root of the number of draws, and no faster.
    assert 0.85 < errors.mean(0).norm() * math.sqrt(draws) / errors.norm(dim=1).square().mean().sqrt() < 1.15


def test_random_k_depends_on_seed_step_and_name_and_sends_no_indices():
    x = normal(1000)

    def support(seed, name, step):
        compressor = GradientCompressor(CompressionConfig(RandomK(0.1), seed=seed))
        packed = [compressor.compress(x, name) for _ in range(step + 1)][-1]
        assert packed.nbytes == 400
        return tuple(compressor.decompress(packed).nonzero().flatten().tolist())

    supports = [support(0, "a", 0), support(0, "a", 0), support(1, "a", 0), support(0, "b", 0), support(0, "a", 1)]
    assert supports[0] == supports[1]
    assert len(set(supports)) == 4
    assert {len(each) for each in supports} == {100}


@pytest.mark.parametrize("threshold", [0.05, 1.0, 100.0, None])
def test_threshold(threshold):
    x = normal(5000).index_fill(0, torch.tensor(3), 1.0)
    limit = 2 * x.square().mean().sqrt() if threshold is None else threshold
    result, packed = once(Threshold(threshold), x)
    assert torch.equal(result, x * (x.abs() >= limit))
    assert packed.nbytes == 8 + min(2 + 6 * int(result.count_nonzero()), x.nbytes)


@pytest.mark.parametrize("bits", range(3, 9))
def test_quantization_errs_by_a_twelfth_of_a_squared_step(bits):
    x = normal(200, 128)
    step = x.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    result, packed = once(Quantization(bits), x)
    assert ((result - x) / step).square().mean() == pytest.approx(1 / 12, rel=0.03)
    assert packed.nbytes == x.numel() * bits // 8 + 2 * 200


def test_sixteen_bits_do_not_overflow():
    x = normal(100) * 1e9
    torch.testing.assert_close(once(Quantization(16), x)[0], x, rtol=2**-8, atol=0)


def test_sign():
    x = normal(30, 128)
    result, packed = once(SignSGD(), x)
    torch.testing.assert_close(result, x.sign() * x.abs().mean(1, keepdim=True), rtol=2**-8, atol=0)
    assert packed.nbytes == 30 * (16 + 2)


def test_ternary():
    x = normal(30, 128)
    kept = x.abs() > 0.8 * x.square().mean(1, keepdim=True).sqrt()
    magnitude = (x.abs() * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True)
    torch.testing.assert_close(once(TernaryQuant(0.8), x)[0], x.sign() * kept * magnitude, rtol=2**-8, atol=0)


def test_fitted_bins_beat_even_ones_on_two_peaks():
    x = normal(20000, seed=1).sign() + 0.1 * normal(20000)
    assert 0.04 < error(BimodalQuant(4), x) < 0.07 < error(Quantization(2), x) / 2


@pytest.mark.parametrize(("factor", "bits"), [(1, 9), (4, 8), (6, 5), (16, 2)])
def test_natural_sends_powers_of_two(factor, bits):
    x = normal(10, 128)
    result, packed = once(NaturalCompression(factor), x)
    assert set(result.frexp().mantissa.abs().unique().tolist()) <= {0.0, 0.5}
    assert packed.data["codes"].nbytes == x.numel() * bits // 8
    if bits > 4:
        assert 0.07 < error(NaturalCompression(factor), x) ** 2 < 0.095  # The paper's bound is 1 / 8.


def test_the_sketch_is_linear():
    a, b = normal(9000), normal(9000, seed=1)
    sketches = [once(Sketching(900), x)[1].data["sketch"] for x in (a, b, 2 * a - b)]
    assert len(sketches[0]) == 900
    torch.testing.assert_close(sketches[2], 2 * sketches[0] - sketches[1])


def test_the_sketch_recovers_planted_heavy_entries():
    x, planted = normal(100000), torch.arange(20) * 4999
    x[planted] = 300 * normal(20).sign()
    result, packed = once(Sketching(3000), x)
    assert torch.equal(result[planted], x[planted])
    assert packed.metadata.compression_ratio > 20


@pytest.mark.parametrize(("bits", "low", "high"), [(None, 0, 1e-5), (8, 0.004, 0.009), (4, 0.1, 0.17)])
def test_low_rank_recovers_a_low_rank_matrix(bits, low, high):
    x = normal(300, 4) @ normal(4, 200, seed=1)
    compressor = GradientCompressor(CompressionConfig(PowerSGD(4, bits), error_feedback=False))
    result = [compressor.decompress(compressor.compress(x, "x")) for _ in range(3)][-1]
    assert low <= (result - x).norm() / x.norm() < high


def test_the_warm_start_converges_to_the_best_approximation_even_after_zeros():
    x = normal(60, 40) * 0.8 ** torch.arange(40)
    compressor = GradientCompressor(CompressionConfig(PowerSGD(3, textbook=True), error_feedback=False))
    assert not compressor.decompress(compressor.compress(0 * x, "x")).any()
    errors = [(compressor.decompress(compressor.compress(x, "x")) - x).norm().item() for _ in range(40)]
    best = torch.linalg.svdvals(x)[3:].norm().item()
    assert errors[0] > 1.05 * best
    assert errors[-1] == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-8, 1e12])
def test_low_rank_with_more_rank_than_the_matrix_has_at_any_scale(scale):
    x = normal(300, 2) @ normal(2, 200, seed=1)
    assert (once(PowerSGD(32), x * scale)[0] / scale - x).norm() < 1e-5 * x.norm()


@pytest.mark.parametrize("sizes", ["rows", "columns", "blocks"])
def test_low_rank_serves_small_rows_and_columns_as_well_as_large_ones(sizes):
    small = torch.arange(256) % 3 == 0
    factor = torch.where(small, 1e-5, 1.0)
    weights = {"rows": factor[:, None], "columns": factor, "blocks": factor * (small[:, None] == small)}[sizes]
    x = weights * normal(256, 256)
    compressor = GradientCompressor("default")
    results = torch.stack([compressor.decompress(compressor.compress(x, "x")) for _ in range(60)])
    assert results.flatten(1).norm(dim=1).max() < 3.5 * x.norm()
    # Between the blocks there is no gradient to serve, and the rounding of the large one spills over.
    for part in [weights == 1] if sizes == "blocks" else [weights == 1, weights != 1]:
        assert (results.mean(0) - x)[part.expand_as(x)].norm() < 0.11 * x[part.expand_as(x)].norm()


def test_each_expert_of_a_stack_gets_its_own_factors():
    x = torch.stack([normal(200, 3, seed=seed) @ normal(3, 160, seed=10 + seed) for seed in range(6)])
    assert error(PowerSGD(3), x) < 1e-3 < 0.5 < error(PowerSGD(3, textbook=True), x)


def test_a_wide_layer_is_cut_into_tiles_that_cover_it():
    x = normal(1537, 2) @ normal(2, 1100, seed=1)
    result, packed = once(PowerSGD(2), x)
    assert (result - x).norm() < 1e-3 * x.norm()
    assert packed.data["p"].numel() == 4 * 2 * 1100


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12])
def test_the_default_at_any_scale_and_after_zeros(scale):
    x = normal(300, 2) @ normal(2, 200, seed=1)
    compressor = GradientCompressor("default:error_feedback=false")
    for _ in range(4):
        assert not compressor.decompress(compressor.compress(0 * x, "x")).any()
    assert (compressor.decompress(compressor.compress(x * scale, "x")) / scale - x).norm() < 0.16 * x.norm()


@pytest.mark.parametrize(
    ("shape", "method", "least"),
    [
        ((1024, 1024), PowerSGD(bits=4), 30),
        ((5000, 256), PowerSGD(bits=4), 55),
        ((256, 128, 3, 3), PowerSGD(bits=4), 50),
        ((4, 512, 256), PowerSGD(bits=4), 38),
        ((2049, 2048), PowerSGD(bits=4), 50),
        ((8, 768), Quantization(4), 7),
        ((768,), Quantization(4), 7),
        ((10,), NoCompression(), 1),
    ],
)
def test_what_the_default_does_with_each_shape(shape, method, least):
    packed = once("default", normal(*shape))[1]
    assert packed.method == method
    assert least <= packed.metadata.compression_ratio < 1.2 * least


@pytest.mark.parametrize("sensitivity", [0, 0.5, 1])
def test_layerwise_shares_one_budget_by_need(sensitivity):
    # Each layer gets one entry, and the other 397 go by its remaining size times its RMS to the power of sensitivity.
    needs = [999, 999 * 9**sensitivity, 1999 * 4**sensitivity]
    counts = [1 + 397 * need / sum(needs) for need in needs]
    unit = {
        name: normal(size) / normal(size).square().mean().sqrt()
        for name, size in zip("abc", (1000, 1000, 2000), strict=True)
    }
    gradients = {"a": unit["a"], "b": 9 * unit["b"], "c": 4 * unit["c"]}
    compressor, sent = GradientCompressor(LayerwiseAdaptive(0.1, sensitivity)), []
    for (name, packed), count in zip(compressor.compress_all(gradients).items(), counts, strict=True):
        sent.append(len(packed.data["values"]))
        assert abs(sent[-1] - count) < 1
        assert torch.equal(compressor.decompress(packed), largest(gradients[name], sent[-1]))
    assert sum(sent) == 400


@given(
    st.lists(st.tuples(st.integers(1, 10**7), st.floats(0, 1e6, width=32)), min_size=1, max_size=30), st.floats(0, 1)
)
def test_shares_fit_their_layers_and_add_up(layers, fraction):
    sizes, weights = (torch.tensor(column) for column in zip(*layers, strict=True))
    budget = max(int(fraction * int(sizes.sum())), len(layers))
    counts = share_out(budget, sizes, weights)
    assert counts.sum() == budget
    assert ((counts >= 1) & (counts <= sizes)).all()


def test_ef21_follows_the_paper():
    sender, receiver = GradientCompressor(EF21(0.1, 0.7)), GradientCompressor()
    u = h = torch.zeros(500)
    for step in range(10):
        g = normal(500, seed=step)
        u = 0.7 * u + 0.3 * g
        h = h + largest(u - h, 50)
        torch.testing.assert_close(receiver.decompress(sender.compress(g, "x")), h)


def test_the_residual_decays_by_its_momentum():
    compressor, residual = GradientCompressor("topk:k=0.1,error_feedback_momentum=0.5"), 0
    for step in range(5):
        x = normal(200, seed=step) + 0.5 * residual
        residual = x - largest(x, 20)
        torch.testing.assert_close(
            compressor.decompress(compressor.compress(normal(200, seed=step), "x")), x - residual
        )


@pytest.mark.parametrize(
    ("method", "tolerance"), [(Threshold(), 0.03), (LayerwiseAdaptive(0.2), 0), (BimodalQuant(5), 0), (RandomK(), 0)]
)
def test_a_method_knows_the_size_to_expect(method, tolerance):
    assert method.expected_bytes((400, 500)) == pytest.approx(once(method, normal(400, 500))[1].nbytes, rel=tolerance)
