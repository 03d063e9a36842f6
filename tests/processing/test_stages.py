"""Each stage against an independent reference."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gradcomp_lightning.processing import AdaptiveClipping, GradientProcessor, Noise
from tests.processing.helpers import gradients_at, processed
from tests.ranks import assert_identical


def torch_clipped(gradients, max_norm):
    parameters = [torch.zeros_like(gradient) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    return [parameter.grad for parameter in parameters]


def test_with_every_stage_off_only_norms_are_recorded():
    processor = GradientProcessor.with_defaults()
    assert processor.get_gradient_norm_stats() is None
    assert processor.metrics() == {}
    assert_identical(processed(processor, gradients_at(0)), gradients_at(0))
    for norm in range(1, 151):
        processor.process_gradients([torch.tensor([0.6, 0.8]) * norm])
    recent = np.arange(51, 151)
    assert processor.get_gradient_norm_stats() == pytest.approx((recent.mean(), recent.std(), 150))
    assert processor.get_current_clip_norm() is None
    assert processor.get_current_noise_scale() is None


@pytest.mark.parametrize("max_norm", [0.3, 1e3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fixed_clipping_equals_torch(max_norm, dtype, device):
    gradients = [gradient.to(dtype) for gradient in gradients_at(0, device=device)]
    assert_identical(processed({"clipping": max_norm}, gradients), torch_clipped(gradients, max_norm))


def test_clipping_mixed_dtypes_whose_norm_overflows_float16():
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.complex64]
    gradients = [torch.full((100,), 30_000.0, dtype=dtype) for dtype in dtypes]
    for clipped in processed({"clipping": 1}, gradients):
        assert_close(clipped.to(torch.complex64).real, torch.full((100,), 0.05), rtol=0.01, atol=0)


@pytest.mark.parametrize(("percentile", "window"), [(0.9, 100), (0.5, 7), (1.0, 20), (0.07, 100), (0.001, 1)])
def test_adaptive_threshold_follows_its_rule(percentile, window):
    settings = AdaptiveClipping(1, 0.8, 3, adaptation_rate=0.2, target_percentile=percentile, history_window=window)
    processor = GradientProcessor({"clipping": settings})
    norms, threshold = np.random.default_rng(0).lognormal(0.5, 0.7, 130), 1.0
    for count, norm in enumerate(norms, 1):
        if count >= 10:
            target = np.quantile(norms[:count][-window:], percentile - 1e-12, method="inverted_cdf")
            threshold = np.clip(0.8 * threshold + 0.2 * target, 0.8, 3)
        (clipped,) = processed(processor, [torch.tensor([norm], dtype=torch.float32)])
        assert processor.get_current_clip_norm() == pytest.approx(threshold, rel=1e-5)
        assert clipped.item() == pytest.approx(min(norm, threshold), rel=1e-5)


def test_default_threshold_converges_to_the_90th_percentile():
    processor = GradientProcessor({"clipping": True})
    norms = np.random.default_rng(0).uniform(2, 7, 1500)
    clipped = [processed(processor, [torch.tensor(norm)])[0].item() < norm - 1e-4 for norm in norms]
    assert processor.get_current_clip_norm() == pytest.approx(6.5, rel=0.03)
    assert np.mean(clipped[700:]) == pytest.approx(0.1, abs=0.03)


def test_clipping_measures_what_the_earlier_stages_made():
    processor = GradientProcessor({"standardization": True, "clipping": 1.5})
    (result,) = processed(processor, [torch.tensor([1e-3, -1e-3] * 8)])
    assert result.norm().item() == pytest.approx(1.5)
    assert processor.metrics() == pytest.approx({"gradients/norm": 4, "gradients/clip_norm": 1.5})


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        ("gaussian", lambda x: torch.special.ndtr(x)),
        ("uniform", lambda x: (x / math.sqrt(12) + 0.5).clamp(0, 1)),
        ("laplace", torch.distributions.Laplace(0.0, 1 / math.sqrt(2)).cdf),
    ],
)
def test_noise_has_its_deviation_and_shape(distribution, reference, device):
    size = 100_000
    (noisy,) = processed({"noise": Noise(0.2, distribution=distribution)}, [torch.ones(size, device=device)])
    noise = (noisy.cpu() - 1).sort().values
    assert noise.std().item() == pytest.approx(0.2, rel=0.02)
    kolmogorov_distance = (reference(noise / 0.2) - torch.arange(size) / size).abs().max()
    assert kolmogorov_distance < 0.007  # The three distributions are at least 0.05 apart.


def test_noise_anneals_to_its_floor_and_is_not_clipped():
    processor = GradientProcessor({"clipping": 1e-3, "noise": Noise(scale=1, decay=0.5, min_scale=0.1)})
    for scale in [1, 0.5, 0.25, 0.125, 0.1, 0.1]:
        assert processor.get_current_noise_scale() == pytest.approx(scale)
        (noise,) = processed(processor, [torch.zeros(20_000)])
        assert noise.std().item() == pytest.approx(scale, rel=0.02)
        assert processor.metrics()["gradients/noise_scale"] == pytest.approx(scale)
    assert_identical(processed({"noise": Noise(scale=0)}, gradients_at(0)), gradients_at(0))


def test_noise_is_independent_between_tensors_steps_and_seeds(monkeypatch):
    monkeypatch.setattr("gradcomp_lightning.processing.gradients.BATCH_ENTRIES", 8000)
    zeros = [torch.zeros(4000)] * 3 + [torch.zeros(4000, dtype=torch.bfloat16)]
    processor = GradientProcessor({"noise": True})
    draws = processed(processor, zeros) + processed(processor, zeros) + processed({"noise": {"seed": 1}}, zeros)
    assert_close(torch.stack(draws).corrcoef(), torch.eye(12), atol=0.07, rtol=0)


def test_centralization():
    gradients = gradients_at(0, [(5, 4), (3, 2, 2, 2), (7,), (), (4, 1, 1)])
    matrix, kernel, *rest = processed({"centralization": True}, gradients)
    assert_close(matrix, gradients[0] - gradients[0].mean(1, keepdim=True))
    assert_close(kernel, gradients[1] - gradients[1].mean((1, 2, 3), keepdim=True))
    assert_identical(rest, gradients[2:])


def test_standardization():
    varied = [gradients_at(0)[0] * 1e-7, gradients_at(0)[1] + 100]
    constant = [torch.tensor(3.0), torch.zeros(4), torch.full((1000, 7), 0.1), torch.zeros(0)]
    results = processed({"standardization": True}, varied + constant)
    assert_close(results[:2], [gradient / gradient.double().numpy().std() for gradient in varied], rtol=1e-4, atol=0)
    assert_identical(results[2:], constant)


@pytest.mark.parametrize(("decay", "debias"), [(0.9, True), (0.9, False), (0, True)])
def test_smoothing_counts_each_parameters_own_steps(decay, debias):
    processor = GradientProcessor({"smoothing": {"decay": decay, "debias": debias}})
    averages, counts = [0, 0], [0, 0]
    for step in range(12):
        gradients = gradients_at(step, [(4,), (4,)])
        if step % 3 != 2:
            gradients[0] = None
        for index, result in enumerate(processed(processor, gradients)):
            if result is not None:
                averages[index] = decay * averages[index] + (1 - decay) * gradients[index]
                counts[index] += 1
                assert_close(result, averages[index] / (1 - debias * decay ** counts[index]))


@pytest.mark.parametrize("estimator", ["variance", "fisher"])
@pytest.mark.parametrize("limit", [1e6, 10])
def test_preconditioning(estimator, limit):
    settings = {"estimator": estimator, "update_frequency": 4, "max_condition_number": limit, "decay": 0.9}
    processor = GradientProcessor({"preconditioning": settings})
    mean = square = 0
    for step in range(1, 15):
        gradient = gradients_at(step, [(6,)])[0] * torch.tensor([0, 1e-3, 0.1, 1, 2, 5])
        sample = gradient.double().numpy()
        mean, square = 0.9 * mean + 0.1 * sample, 0.9 * square + 0.1 * sample**2
        if step in (1, 2, 3, 4, 8, 12):
            curvature = square / (1 - 0.9**step) - (estimator == "variance") * mean**2 + 1e-4
            divisor = np.sqrt(np.maximum(curvature, curvature.max() / limit))
        assert_close(processed(processor, [gradient])[0].double().numpy(), sample / divisor, rtol=1e-4, atol=0)
