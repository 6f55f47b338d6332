"""The perceptual image metrics, compared with reference values."""

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput, TooLarge
from hana_models.data.images import convert_to_pixels
from hana_models.evaluation import metrics
from hana_models.evaluation.metrics import METRICS, select_metrics

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        (8, [94.286, 75.807, 78.821]),
        (32, [66.347, 49.872, 45.351]),
        (76, [79.995, 52.840, 62.778]),
        (256, [63.614, 24.605, 38.621]),
    ],
)
def test_ssimulacra2_matches_libjxl(photo, side, expected):
    """The values are those of the `ssimulacra2` program of libjxl 0.11.2."""
    pytest.importorskip("ssimulacra2")
    original = photo[100 : 100 + side, 100 : 100 + side]
    distorted = np.stack(
        [
            original // 16 * 16 + 8,
            np.roll(original, 1, 1),
            original[::2, ::2].repeat(2, 0).repeat(2, 1),
        ]
    )
    scores = METRICS["ssimulacra2"](
        torch.tensor(np.stack([original] * 3)), torch.tensor(distorted), CPU
    )
    assert scores == pytest.approx(expected, abs=0.05)


def test_lpips_matches_torchmetrics_example():
    """The example in torchmetrics' LPIPS docstring, which samples images after layer weights."""
    pytest.importorskip("lpips")
    from huggingface_hub import try_to_load_from_cache
    from torchvision.models import vgg16

    if not try_to_load_from_cache(
        metrics.VGG16_REPOSITORY, "model.safetensors", revision=metrics.VGG16_REVISION
    ):
        pytest.skip("VGG-16 is 553 MB, which `eval --metrics lpips` fetches")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(123)
        vgg16(init_weights=False)
        for width in (64, 128, 256, 512, 512):
            torch.nn.Conv2d(width, 1, 1, bias=False)
        original, distorted = (convert_to_pixels(torch.rand(10, 3, 100, 100)) for _ in range(2))
    assert METRICS["lpips"](original, distorted, CPU).mean() == pytest.approx(0.3493, abs=1e-4)


def test_extra_metric_adds_column_with_confidence_interval(cifar_directory):
    pytest.importorskip("ssimulacra2")
    grid = {"snr_db": [-6, 18], "sigma_e2": 0, "limit": 3}
    low, high = hana_models.evaluate("deepjscc", cifar_directory, metrics="ssimulacra2", **grid)
    assert low["ssimulacra2"] < high["ssimulacra2"] < 100 and high["ssimulacra2_ci95"] > 0


def test_select_metrics_rejects_missing_extra_and_oversized_image(monkeypatch):
    monkeypatch.setattr(metrics, "find_spec", lambda name: name == "lpips")
    with pytest.raises(InvalidInput, match=r"\[ssimulacra2\]"):
        select_metrics(["ssimulacra2"])
    with pytest.raises(TooLarge, match="lpips"):
        select_metrics(["LPIPS"], 12_000_000)
