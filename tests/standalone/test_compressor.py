import pickle
from unittest import mock

import pytest
import torch

from gradcomp_lightning import CompressedGradient, GradientCompressor, NoCompression
from gradcomp_lightning.ops import tiles
from gradcomp_lightning.standalone.tape import Player, Recorder
from tests.models import SHAPES, SPECS, Probe, deliver, gradients_at, wrap
from tests.ranks import DEVICE, assert_identical, on_ranks, through_file


def named(step, dtype=torch.float32):
    return {f"weights.{index}": gradient for index, gradient in enumerate(gradients_at(step, 0, dtype=dtype))}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("spec", SPECS)
def test_awkward_tensors(spec, dtype):
    gradients = named(0, dtype)
    gradients |= {"constant": torch.full((150, 140), 0.25, dtype=dtype, device=DEVICE)}
    gradients |= {"zeros": 0 * gradients["constant"], "strided": gradients["weights.0"].T[::2]}
    copies = {name: gradient.clone() for name, gradient in gradients.items()}
    compressor = GradientCompressor(spec)
    packed = compressor.compress_all(gradients)
    assert_identical(gradients, copies)
    for name, gradient in gradients.items():
        result, metadata = compressor.decompress(packed[name]), packed[name].metadata
        assert (result.shape, result.dtype) == (gradient.shape, dtype)
        assert packed[name].nbytes <= gradient.nbytes
        norm, error = gradient.double().norm().item(), (result.double() - gradient).norm().item()
        assert metadata.original_norm == pytest.approx(norm, rel=1e-4)
        assert error <= norm * 1.01
        if spec != "ef21":
            assert metadata.error_norm == pytest.approx(error, rel=0.02, abs=0.01 * norm)


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec != "layerwise"])
def test_it_is_the_engine_of_the_ddp_hook(spec):
    shapes = SHAPES[:1]

    def run(rank):
        ddp, _, _ = wrap(Probe(shapes), spec)
        compressor = GradientCompressor(spec)
        for step in range(3):
            gradients = gradients_at(step, 0, shapes)
            alone = compressor.decompress(compressor.compress(gradients[0], "weights.0"))
            assert_identical(alone, deliver(ddp, gradients)[0])

    on_ranks(run, 1)


@pytest.mark.parametrize("spec", [*SPECS, "randomk:warmup_steps=1", "ef21:warmup_steps=1"])
def test_a_fresh_compressor_in_another_process_decodes_the_bytes(spec):
    sender = GradientCompressor(spec)
    packed = [one for step in range(3) for one in sender.compress_all(named(step)).values()]
    blobs, expected = [one.to_bytes() for one in packed], [sender.decompress(one).cpu() for one in packed]

    def receive(rank):
        receiver = GradientCompressor()
        return [receiver.decompress(CompressedGradient.from_bytes(blob)) for blob in blobs]

    torch.testing.assert_close(on_ranks(receive, 1)[0], expected)


@pytest.mark.parametrize("spec", SPECS)
def test_state_carries_over(spec):
    first, second = GradientCompressor(spec), GradientCompressor(spec)

    def step(compressor, number):
        return [compressor.decompress(packed) for packed in compressor.compress_all(named(number)).values()]

    start = step(first, 0)
    step(first, 1)
    second.load_state_dict(through_file(first.state_dict()))
    assert_identical(step(second, 2), step(first, 2))
    assert second.step_count() == 3
    first.reset_error_feedback()
    assert_identical(step(first, 0), start)


def test_a_residual_follows_its_name_between_compress_and_compress_all():
    compressor, delivered = GradientCompressor("layerwise"), 0
    for step in range(4):
        gradients = named(step)
        packed = (
            compressor.compress_all(gradients)["weights.0"]
            if step % 2
            else compressor.compress(gradients["weights.0"], "weights.0")
        )
        delivered += compressor.decompress(packed) - gradients["weights.0"]
    torch.testing.assert_close(-delivered.cpu(), compressor.state_dict()["tensors"]["weights.0"]["state"]["residual"])


@pytest.mark.parametrize(
    "spec",
    [
        "topk",
        "quantization",
        "signsgd:warmup_steps=2",
        "topk:block_size=16,bits=2",
        "ef21:warmup_steps=1",
        "randomk",
        "sketching",
        "threshold",
        "natural",
        "bimodal",
        "quantization:rounding=stochastic,bits=2",
        "quantization:bits=16",
        "topk:error_feedback=false,warmup_steps=1",
        "randomk:error_feedback=false",
    ],
)
def test_compress_all_is_compress_for_each_as_tensors_come_go_and_overflow(spec):
    together, alone = GradientCompressor(spec), GradientCompressor(spec)
    for step in range(6):
        gradients = named(step)
        if step in (0, 3):
            del gradients[f"weights.{step}"]
        if step == 2:
            gradients["weights.1"][0, 0] = torch.inf
        for name, packed in together.compress_all(gradients).items():
            expected = alone.compress(gradients[name], name)
            assert_identical(packed.data, expected.data)
            assert (packed.method, packed.step) == (expected.method, expected.step)
            assert packed.metadata.error_norm == pytest.approx(expected.metadata.error_norm, rel=1e-5)
    assert together.get_stats().avg_error_norm == pytest.approx(alone.get_stats().avg_error_norm)
    assert together.get_stats().total_communication_reduction == alone.get_stats().total_communication_reduction


@pytest.mark.parametrize("tile", [2**19, 2**12])
@pytest.mark.parametrize("spec", ["randomk", "sketching", "natural", "bimodal"])
def test_each_tensor_of_a_batch_has_its_own_draws_and_bins(spec, tile, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", tile)
    shapes = [(30, 41)] * 5 + [(200 + 7 * index,) for index in range(6)] + [(170, 260)] * 2
    gradients = {str(i): torch.randn(shape, device=DEVICE) ** (1 + i % 3) for i, shape in enumerate(shapes)}
    packed = GradientCompressor(spec).compress_all(gradients)
    results = GradientCompressor().decompress_all(packed)
    for name, gradient in gradients.items():
        alone = GradientCompressor(spec).compress(gradient, name)
        torch.testing.assert_close(packed[name].data, alone.data)
        torch.testing.assert_close(results[name], GradientCompressor().decompress(alone))


@pytest.mark.parametrize("spec", ["randomk", "natural", "bimodal"])
def test_more_shapes_in_a_batch_take_no_more_arithmetic(spec):
    def additions(count):
        gradients = {str(index): torch.randn(300 + index, device=DEVICE) for index in range(count)}
        compressor = GradientCompressor(spec)
        with mock.patch.object(torch, "add", wraps=torch.add) as add:
            compressor.decompress_all(compressor.compress_all(gradients))
        return add.call_count

    assert 0 < additions(30) == additions(3)


@pytest.mark.parametrize("large", [1, 4], ids=["the batch is a list", "the batch is dense"])
def test_in_a_batch_each_tensor_goes_dense_or_is_listed_as_it_would_be_alone(large):
    gradients = {str(i): torch.randn(300, 70, device=DEVICE) * (100 if i < large else 1) for i in range(5)}
    packed = GradientCompressor("threshold:threshold=2").compress_all(gradients)
    assert ["indices" not in one.data for one in packed.values()] == [index < large for index in range(5)]
    for name, gradient in gradients.items():
        assert_identical(packed[name].data, GradientCompressor("threshold:threshold=2").compress(gradient).data)
    expected = {name: gradient * (gradient.abs() >= 2) for name, gradient in gradients.items()}
    torch.testing.assert_close(GradientCompressor().decompress_all(packed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [float("nan"), -1, "1GB"])
def test_a_limit_that_is_no_size_is_refused(limit):
    compressor = GradientCompressor("topk")
    with pytest.raises(ValueError, match="max_bytes must be a number"):
        compressor.decompress(compressor.compress(torch.randn(500)), max_bytes=limit)


@pytest.mark.parametrize(
    "spec",
    [
        "default",
        "topk",
        "signsgd:error_feedback=false",
        "ef21",
        "randomk",
        "sketching",
        "threshold",
        "natural",
        "bimodal",
    ],
)
def test_many_tensors_are_encoded_and_decoded_at_once(spec):
    gradients = {str(index): torch.randn(140, 150, device=DEVICE) for index in range(20)}
    with mock.patch.object(Recorder, "run", autospec=True, side_effect=Recorder.run) as steps:
        packed = GradientCompressor(spec).compress_all(gradients)
    with mock.patch.object(Player, "carry", autospec=True, side_effect=Player.carry) as replays:
        GradientCompressor().decompress_all(packed)
    assert steps.call_count == replays.call_count == 1


@pytest.mark.parametrize("batch", [2**19, 25_000])
def test_decompress_all_is_decompress_for_each_whatever_the_mix(batch, monkeypatch):
    monkeypatch.setattr("gradcomp_lightning.standalone.receiver._BATCH", batch)
    senders, together, alone = list(map(GradientCompressor, SPECS)), GradientCompressor(), GradientCompressor()
    for step in range(3):
        gradients = named(step) | {"half": named(step + 9, torch.bfloat16)["weights.0"]}
        gradients["weights.1"][5] = 0
        payloads = {
            f"{name} by {spec}": packed
            for spec, sender in zip(SPECS, senders, strict=True)
            for name, packed in sender.compress_all(gradients).items()
        }
        results = together.decompress_all(payloads)
        assert list(results) == list(payloads)
        torch.testing.assert_close(results, {key: alone.decompress(packed) for key, packed in payloads.items()})
        assert all(result.untyped_storage().nbytes() <= result.nbytes + 2**14 for result in results.values())
    assert together.decompress_all({}) == {}


@pytest.mark.parametrize("spec", ["default", "topk", "signsgd", "none"])
def test_a_payload_from_a_batch_pickles_at_its_own_size(spec):
    packed = GradientCompressor(spec).compress_all({str(index): torch.randn(140, 150) for index in range(20)})["3"]
    assert len(pickle.dumps(packed)) < packed.nbytes + 3000


@pytest.mark.parametrize(("size", "dtype"), [(1e17, torch.float32), (1e25, torch.float64)])
def test_huge_gradients_go_dense_and_spare_their_neighbours(size, dtype):
    gradients = {name: torch.randn(80, 150, dtype=dtype) * (1 if name == "b" else size) for name in "abcd"}
    compressor = GradientCompressor("topk")
    packed = compressor.compress_all(gradients)
    assert_identical(compressor.decompress(packed["a"]), gradients["a"])
    assert_identical(packed["b"].data, GradientCompressor("topk").compress(gradients["b"], "b").data)


@pytest.mark.parametrize("spec", ["natural", "default"])
def test_state_carries_over_from_compress_to_compress_all(spec):
    first, second = GradientCompressor(spec), GradientCompressor(spec)
    for name, gradient in named(0).items():
        first.compress(gradient, name)
    second.load_state_dict(first.state_dict())
    assert_identical(*([one.data for one in each.compress_all(named(1)).values()] for each in (first, second)))


def test_a_shape_is_remembered_after_its_batch_has_broken_up():
    compressor = GradientCompressor("topk")
    compressor.compress_all({name: torch.randn(500) for name in "ab"})
    compressor.compress(torch.randn(500), "a")
    with pytest.raises(ValueError, match="'b' had the shape"):
        compressor.compress(torch.randn(600), "b")


def test_random_positions_do_not_depend_on_the_tile(monkeypatch):
    packed = GradientCompressor("randomk:k=0.3").compress(torch.randn(5001))
    expected = GradientCompressor().decompress(packed)
    monkeypatch.setattr(tiles, "CPU_TILE", 256)
    assert_identical(GradientCompressor().decompress(packed), expected)


def test_stats():
    compressor = GradientCompressor("signsgd")
    x = torch.randn(40, 128).index_fill(0, torch.tensor(3), 0)
    packed = [compressor.compress(x, name) for name in "aab"]
    stats = compressor.get_stats()
    assert (stats.total_compressions, compressor.step_count()) == (3, 2)
    assert stats.total_communication_reduction == sum(x.nbytes - one.nbytes for one in packed)
    assert (
        stats.avg_compression_ratio == pytest.approx(x.nbytes / (40 * 18 + 5)) == packed[0].metadata.compression_ratio
    )
    assert stats.avg_error_norm == pytest.approx(sum(one.metadata.error_norm for one in packed) / 3)
    assert stats.compression_time_ms > 0


def test_an_overflow_reaches_the_receiver_and_not_the_state():
    compressor = GradientCompressor("topk")
    compressor.compress(torch.randn(500), "x")
    before = compressor.state_dict()["tensors"]["x"]["state"]
    packed = compressor.compress(torch.randn(500).index_fill(0, torch.tensor(9), torch.inf), "x")
    assert packed.method == NoCompression()
    assert compressor.decompress(CompressedGradient.from_bytes(packed.to_bytes()))[9] == torch.inf
    assert_identical(compressor.state_dict()["tensors"]["x"]["state"], before)


def test_ef21_refuses_a_gap():
    sender, receiver = GradientCompressor("ef21"), GradientCompressor()
    packed = [sender.compress(torch.randn(100), "x") for _ in range(3)]
    assert_identical(receiver.decompress(packed[0]), receiver.decompress(packed[0]))
    with pytest.raises(ValueError, match="expects number 1, and this is number 2"):
        receiver.decompress(packed[2])


def test_a_failed_decompress_all_changes_nothing():
    sender, receiver = GradientCompressor("ef21"), GradientCompressor()
    packed = {str(step): sender.compress(torch.randn(100), "x") for step in range(5)}
    expected = {step: sender.decompress(one) for step, one in packed.items()}
    receiver.decompress(packed.pop("0"))
    with pytest.raises(ValueError, match="expects number 3, and this is number 4"):
        receiver.decompress_all({step: packed[step] for step in "124"})
    assert_identical(receiver.decompress_all(packed), {step: expected[step] for step in packed})


def test_ef21_refuses_a_second_sender():
    torch.manual_seed(0)
    senders, receiver = {name: GradientCompressor("ef21") for name in "ab"}, GradientCompressor()
    first, second = ({name: one.compress(torch.randn(100), "x") for name, one in senders.items()} for _ in range(2))
    receiver.decompress_all(first)
    with pytest.raises(ValueError, match="one compressor for each sender"):
        receiver.decompress_all(second)


def test_what_is_no_payload_is_named():
    compressor = GradientCompressor("topk")
    packed = compressor.compress(torch.randn(100))
    with pytest.raises(TypeError, match="a dict of payloads, not a list"):
        compressor.decompress_all([packed])
    with pytest.raises(TypeError, match=r"payload 'b' must be a CompressedGradient, not bytes\. Read it with"):
        compressor.decompress_all({"a": packed, "b": packed.to_bytes()})
    with pytest.raises(TypeError, match="must be a CompressedGradient, not dict"):
        compressor.decompress({"a": packed})


@pytest.mark.parametrize("spec", SPECS)
def test_inference_mode_comes_and_goes(spec):
    mixed, plain = GradientCompressor(spec), GradientCompressor(spec)
    for step in range(3):
        with torch.inference_mode(step != 1):
            results = mixed.decompress_all(mixed.compress_all(named(step)))
        assert_identical(results, plain.decompress_all(plain.compress_all(named(step))))


def test_bad_input_names_its_cause_and_loses_nothing():
    compressor = GradientCompressor("topk;b*=none")
    compressor.compress(torch.randn(500), "a")
    before = compressor.state_dict()
    with pytest.raises(ValueError, match=r"'a' had the shape \(500,\) and now has \(5,\)"):
        compressor.compress_all({"b": torch.ones(3), "a": torch.ones(5)})
    with pytest.raises(ValueError, match=r"'b\*' matches no"):
        compressor.compress_all({"a": torch.ones(500)})
    with pytest.raises(TypeError, match="int64"):
        compressor.compress(torch.arange(5), "c")
    with pytest.raises(ValueError, match="format version 99"):
        compressor.load_state_dict({**before, "version": 99})
    assert compressor.state_dict()["calls"] == {"a": 1}
    assert_identical(compressor.state_dict()["tensors"]["a"]["state"], before["tensors"]["a"]["state"])
