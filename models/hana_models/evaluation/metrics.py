"""Image quality metrics other than PSNR. Each imports its package only when it is used.

The SSIMULACRA2 and LPIPS packages do not reproduce their reference values when called directly; the
functions here document the differences.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from hana.errors import HanaError, InvalidInput, TooLarge
from hana.model_reference import parse_plugin_reference
from hana.settings import ChannelSettings
from hana_channel.autocast import disable_autocast
from hana_imaging.provenance import PROVENANCE_KEY
from hana_imaging.reporting import keys
from hana_imaging.reporting.results import PER_IMAGE_KEY, TEXT_KEYS
from hana_models.data.images import convert_to_float
from hana_models.user_functions import ImageFunction, UserFunction, get_function_name, load_function

MetricArgument = str | UserFunction | Mapping[str, str | UserFunction]
"""A built-in metric's name, a function, `file.py:function`, or such functions by name."""
RESERVED_NAMES = frozenset(
    (
        *keys.TITLES,
        *keys.NULL_IF_ABSENT_KEYS,
        *TEXT_KEYS,
        *ChannelSettings().to_dict(),
        *(PER_IMAGE_KEY, PROVENANCE_KEY, keys.OVERLAY_KEY),
        *("ratio", "pilots", "tiled", "pictures", "draws", "seed", "source"),
        *("against", "against_bandwidth_ratio", "step", "epochs"),
        *("ms", "study", "done", "rows_digest", "file", "allow_pickle"),  # of the .npz files
    )
)
"""The keys of rows, summaries and score files, which a user's metric would overwrite."""
MAX_MS_SSIM_DB = 100

# SSIMULACRA2 halves the image up to five times, and blurs with this standard deviation.
SSIMULACRA2_SCALE_COUNT = 6
SSIMULACRA2_MIN_SIZE = 8
SSIMULACRA2_SIGMA = 1.5
# This repository holds torchvision's ImageNet weights as safetensors (553 MB).
VGG16_REPOSITORY = "timm/vgg16.tv_in1k"
VGG16_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"


@dataclass(frozen=True)
class Metric:
    """A quality metric. `function` maps two batches, uint8 [B, H, W, 3], and a device to [B]."""

    function: Callable[[Tensor, Tensor, torch.device], np.ndarray]
    min_side_length: int
    extra: str | None = None  # the package extra, and the module that it installs
    max_pixel_count: float = math.inf

    @disable_autocast()
    def __call__(self, original: Tensor, received: Tensor, device: torch.device) -> np.ndarray:
        """Return the scores, [B], or NaN if the images are smaller than `min_side_length`."""
        if min(original.shape[1:3]) < self.min_side_length:
            return np.full(len(original), np.nan)
        with warnings.catch_warnings():  # some of the packages add filters when they are imported
            return self.function(original, received, device)


class UserMetric(ImageFunction):
    """A user's metric, `f(received, original[, labels])`."""

    @disable_autocast()
    def compute_scores(
        self, original: Tensor, received: Tensor, device: torch.device, labels: Tensor | None
    ) -> np.ndarray:
        """Return the scores, [B]. The function gets copies, which it may modify.

        Args:
            original: The reference images, uint8 [B, H, W, 3].
            received: The distorted images, of the same shape.
            device: The device on which the function gets its arguments.
            labels: int64 [B], or None if the data set has none.
        """
        a, b = (convert_to_float(batch.to(device)).contiguous() for batch in (received, original))
        with torch.no_grad():
            return self(a, b, None if labels is None else labels.clone()).numpy(force=True)


def _compute_ms_ssim(original: Tensor, received: Tensor, device: torch.device) -> np.ndarray:
    from pytorch_msssim import ms_ssim

    a, b = (convert_to_float(batch.to(device)) for batch in (original, received))
    return np.asarray(ms_ssim(a, b, 1, size_average=False).cpu())


def _compute_ms_ssim_db(original: Tensor, received: Tensor, device: torch.device) -> np.ndarray:
    return _convert_ms_ssim_to_db(_compute_ms_ssim(original, received, device))


def _convert_ms_ssim_to_db(ms_ssim: np.ndarray) -> np.ndarray:
    return -10 * np.log10(np.maximum(1 - ms_ssim.astype(float), 10 ** (-MAX_MS_SSIM_DB / 10)))


def compute_ssimulacra2(original: Tensor, received: Tensor, _: torch.device) -> np.ndarray:
    """Compute SSIMULACRA2 scores, [B], on the CPU. Identical images score 100.

    Args:
        original: The reference images, uint8 [B, H, W, 3].
        received: The distorted images, of the same shape.
    """
    pairs = zip(original.numpy(), received.numpy(), strict=True)
    return np.array([_compute_image_ssimulacra2(a, b) for a, b in pairs])


def _compute_image_ssimulacra2(original: np.ndarray, received: np.ndarray) -> float:
    """Combine the package's colour space, error maps and weights with libjxl's blur and scales.

    The package mirrors the edges and stops one scale early, which causes errors of up to 18 points.
    """
    from scipy.ndimage import correlate1d
    from ssimulacra2 import ssimulacra2

    def apply_blur(planes: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            planes = correlate1d(planes, _compute_blur_taps(), axis, mode="constant")
        return planes

    linear = [ssimulacra2.srgb_to_linear(image) for image in (original, received)]
    multiscale_result = ssimulacra2.Msssim()
    while (
        len(multiscale_result.scales) < SSIMULACRA2_SCALE_COUNT
        and min(linear[0].shape[:2]) >= SSIMULACRA2_MIN_SIZE
    ):
        if multiscale_result.scales:
            linear = [ssimulacra2.downsample(image, 2, 2) for image in linear]
        a, b = (
            ssimulacra2.make_positive_xyb(ssimulacra2.linear_rgb_to_xyb(image)) for image in linear
        )
        mean_a = apply_blur(a)
        mean_b = apply_blur(b)
        scale = ssimulacra2.MsssimScale()
        scale.avg_ssim = ssimulacra2.ssim_map(
            mean_a, mean_b, apply_blur(a * a), apply_blur(b * b), apply_blur(a * b)
        )
        scale.avg_edgediff = ssimulacra2.edge_diff_map(a, mean_a, b, mean_b)
        multiscale_result.scales.append(scale)
    return float(multiscale_result.score())


@functools.cache
def _compute_blur_taps() -> np.ndarray:
    """Compute the impulse response of libjxl's recursive Gaussian: three truncated cosines.

    Their amplitudes match the Gaussian's sum and variance, and minimize the remaining error.
    """
    radius = round(3.2795 * SSIMULACRA2_SIGMA + 0.2546)
    offsets = np.arange(-radius, radius + 1)
    frequencies = np.array([1, 3, 5]) * math.pi / radius / 2
    cosines = np.cos(np.outer(frequencies, offsets))  # [3, taps]
    moments = np.stack([cosines.sum(1), cosines @ offsets**2])  # [2, 3]
    null_vector = np.cross(*moments)  # the change of amplitudes that preserves both moments
    gaussian = np.exp(-((SSIMULACRA2_SIGMA * frequencies) ** 2) / 2) / radius  # ideal amplitudes
    return (
        np.linalg.solve([*moments, null_vector], [1, SSIMULACRA2_SIGMA**2, null_vector @ gaussian])
        @ cosines
    )


def compute_lpips(original: Tensor, received: Tensor, device: torch.device) -> np.ndarray:
    """Compute LPIPS distances, [B]. Identical images have distance 0.

    Args:
        original: The reference images, uint8 [B, H, W, 3].
        received: The distorted images, of the same shape.
        device: The device that runs the network.
    """
    network = load_lpips_network(device)
    a, b = (convert_to_float(batch.to(device)) for batch in (original, received))
    with torch.inference_mode():
        return np.asarray(network(a, b, normalize=True).flatten().cpu())


@functools.cache
def load_lpips_network(device: torch.device) -> nn.Module:
    """Load the reference LPIPS 0.1 network on VGG-16. The backbone is downloaded once.

    The linear heads are in torch's legacy format, which `weights_only=True` rejects. Their file is
    part of the pinned lpips package, so it is trusted as much as the code imported from it.

    Args:
        device: The device to load the network on.
    """
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(VGG16_REPOSITORY, "model.safetensors", revision=VGG16_REVISION)
    except OSError as error:
        raise HanaError(f"LPIPS needs {VGG16_REPOSITORY} from Hugging Face: {error}") from error
    with warnings.catch_warnings(action="ignore"):  # it calls torchvision in a deprecated way
        from lpips import LPIPS

        with torch.device("meta"):  # skips the random initialization
            network = LPIPS(pretrained=False, net="vgg", pnet_rand=True, verbose=False)
    with safe_open(path, "pt") as file:  # LPIPS's "slice2.5.weight" is "features.5.weight"
        names = {key: f"features.{key.partition('.')[2]}" for key in network.net.state_dict()}
        backbone = {key: file.get_tensor(name) for key, name in names.items()}
    network.net.load_state_dict(backbone, assign=True)
    with files("lpips").joinpath("weights/v0.1/vgg.pth").open("rb") as stream:
        heads = torch.load(stream, "cpu", weights_only=False)
    network.load_state_dict(heads, strict=False, assign=True)
    return network.requires_grad_(False).to(device)


METRICS = {
    "ms_ssim": Metric(_compute_ms_ssim, 161),  # its window of 11 must fit at the fifth scale
    "ms_ssim_db": Metric(_compute_ms_ssim_db, 161),
    "ssimulacra2": Metric(compute_ssimulacra2, SSIMULACRA2_MIN_SIZE, "ssimulacra2"),
    # Four poolings must leave a pixel. Its features take 2.4 kB a pixel, so 10 GB at the limit.
    "lpips": Metric(compute_lpips, 16, "lpips", max_pixel_count=2048**2),
}


Metrics = dict[str, Metric | UserMetric]
"""Metrics by their keys in result rows."""


def select_metrics(arguments: Iterable[MetricArgument], pixel_count: int = 0) -> Metrics:
    """Look up built-in metrics, and load the user's.

    Args:
        arguments: The metrics. In a built-in name, case is ignored and "-" is equivalent to "_".
            A function that is not in a mapping takes its own name.
        pixel_count: The number of pixels in the largest image.

    Raises:
        InvalidInput: If a metric is unknown or not installed, or its name is not available.
        TooLarge: If `pixel_count` exceeds a metric's limit.
    """
    metrics: Metrics = {}
    for argument in arguments:
        if isinstance(argument, str) and not parse_plugin_reference(argument):
            key = argument.lower().replace("-", "_")
            metrics[key] = _get_builtin_metric(key, pixel_count)
            continue
        for name, function in _load_named_functions(argument):
            validate_metric_name(name)
            if name in metrics and metrics[name].function != function:
                raise InvalidInput(
                    f"metrics has two different functions named {name!r}, expected distinct names"
                )
            metrics[name] = UserMetric(function, f"the metric {name!r}")
    return metrics


def compute_metrics(
    metrics: Metrics,
    original: Tensor,
    received: Tensor,
    device: torch.device,
    labels: Tensor | None,
) -> dict[str, np.ndarray]:
    """Compute each metric's scores, [B].

    Args:
        metrics: The result of `select_metrics`.
        original, received, device, labels: See `UserMetric.compute_scores`.
    """
    scores: dict[str, np.ndarray] = {}
    for key, metric in metrics.items():
        if isinstance(metric, UserMetric):
            scores[key] = metric.compute_scores(original, received, device, labels)
        elif key == "ms_ssim_db" and "ms_ssim" in scores:
            scores[key] = _convert_ms_ssim_to_db(scores["ms_ssim"])
        else:
            scores[key] = metric(original, received, device)
    return scores


def _get_builtin_metric(key: str, pixel_count: int) -> Metric:
    if key not in METRICS:
        raise InvalidInput(
            f"unknown metric {key!r}; choose from {', '.join(METRICS)}, or give file.py:function"
        )
    metric = METRICS[key]
    if metric.extra and not find_spec(metric.extra):
        raise InvalidInput(
            f"{key} needs the '{metric.extra}' extra: pip install '.[{metric.extra}]'"
        )
    if pixel_count > metric.max_pixel_count:
        raise TooLarge(
            f"{key} accepts images of at most {metric.max_pixel_count} pixels, not {pixel_count}"
        )
    return metric


def _load_named_functions(argument: MetricArgument) -> Iterator[tuple[str, UserFunction]]:
    if isinstance(argument, Mapping):
        for name, reference in argument.items():
            yield name, load_function(reference, f"metrics[{name!r}]")
    else:
        function = load_function(argument, "a metric")
        plugin = parse_plugin_reference(argument) if isinstance(argument, str) else None
        yield plugin.attribute if plugin else get_function_name(function), function


def validate_metric_name(name: object, setting_keys: Container[str] = ()) -> None:
    """Reject a name that `-y` could not select, or that a row or a file uses for something else.

    Args:
        name: The name of a user's metric.
        setting_keys: The keys of the settings in the job's rows, once they are known.
    """
    if not (
        isinstance(name, str)
        and re.fullmatch(r"[^\W\d][^,;:|\\]{,79}(?<! )", name)
        and name.isprintable()
    ):
        raise InvalidInput(
            "a metric's name must be printable text of at most 80 characters that starts with a "
            f"letter, and has no trailing space and none of , ; : | \\, not {name!r:.90}"
        )
    if (
        name in RESERVED_NAMES
        or name in setting_keys
        or keys.is_measure(name)
        or keys.is_function_key(name)
        or name.startswith("difference_")
    ):
        raise InvalidInput(
            f"the metric name {name!r} collides with a key of the results; choose another name"
        )
