"""Digital bounds: image codecs at the channel capacity, with an ideal channel code.

They have no waveform, so they can be evaluated but not served.
"""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.model_reference import parse_plugin_reference
from hana.settings import BLOCK_COLUMNS, Fading
from hana_channel.mimo import Channel, Csi, posterior
from hana_models.codec import DEFAULT_RATIOS, Reception
from hana_models.data.images import select_dataset
from hana_models.evaluation.targets import EvaluationTarget, MeasuredTransmission
from hana_models.model_loader import build_missing_extra_error
from hana_models.phy.pilots import list_pilot_counts
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.registry import load_plugin
from hana_models.result_cache import read_uncached_clock
from hana_models.systems.digital import hevc
from hana_models.systems.digital.compression import (
    AVIF,
    HEVC,
    JPEG,
    ImageCompressor,
    PayloadFormat,
)
from hana_models.systems.digital.custom_format import (
    Compressor,
    CustomFormat,
    CustomImageCompressor,
    is_compressor,
)
from hana_models.systems.digital.planning import build_digital_layout, validate_pilot_count

BOUND_SUFFIX = ".bound"
"""The suffix that selects a compressor's bound instead of its link: `mine.py:NAME.bound`."""


@dataclass(frozen=True, eq=False)
class CapacityBound:
    """An image format whose payload fills the frame's capacity."""

    name: str
    image_format: PayloadFormat | CustomFormat

    @classmethod
    def from_compressor(cls, compressor: Compressor, name: str | None = None) -> CapacityBound:
        """Build the bound of a user's compressor, which `evaluate` accepts as a model.

        Args:
            compressor: As for `Codec.from_compressor`.
            name: The name in result rows. The default is the class name followed by "-bound".
        """
        image_format = CustomFormat(compressor)
        return cls(name or f"{image_format.name}-bound", image_format)

    def build_target(
        self, height: int, width: int, fading: Fading, ratio: float | None, pilots: int | None
    ) -> BoundTarget:
        """Build the evaluation target for one image size.

        Args:
            height: Image height in pixels.
            width: Image width in pixels.
            fading: The channel model and antenna counts.
            ratio: The bandwidth ratio, or None for the default at this image size.
            pilots: Pilot columns per block, or None for the count with the highest capacity.

        Raises:
            InvalidInput if `pilots` fills a frame or a block.
        """
        ratio = ratio or DEFAULT_RATIOS[select_dataset(height, width)]
        layout = build_digital_layout(height, width, fading.stream_count, ratio, pilots)
        if fading.is_ofdm:
            validate_pilot_count(BLOCK_COLUMNS, pilots, "block")
        return BoundTarget(layout.columns, ratio, "ideal channel code", False, self, pilots)


@dataclass(frozen=True)
class BoundTarget(EvaluationTarget):
    """A bound, configured for one frame length and pilot count."""

    bound: CapacityBound
    pilots: int | None  # None selects the count with the highest capacity

    def transmit_batch(self, pixels: Tensor, channel: Channel) -> MeasuredTransmission:
        compressors = [self.bound.image_format.create_compressor(image) for image in pixels.numpy()]
        return _transmit_at_capacity(compressors, channel, self)


CAPACITY_BOUNDS = {
    name: CapacityBound(name, image_format)
    for name, image_format in {"jpeg-bound": JPEG, "avif-bound": AVIF, "hevc-bound": HEVC}.items()
}


def find_capacity_bound(reference: str) -> CapacityBound | None:
    """Return the bound that a model reference names, or None if it names no bound.

    Args:
        reference: A key of CAPACITY_BOUNDS, or `mine.py:NAME.bound`, which runs that file.
    """
    plugin = parse_plugin_reference(reference.removesuffix(BOUND_SUFFIX))
    if plugin and reference.endswith(BOUND_SUFFIX):
        compressor = load_plugin(plugin)
        if not is_compressor(compressor):
            raise InvalidInput(
                f"{reference!r} names a {type(compressor).__name__}, expected a compressor: "
                "an object with the methods compress and decompress"
            )
        return CapacityBound.from_compressor(compressor, f"{plugin.name}-bound")
    bound = CAPACITY_BOUNDS.get(reference)
    if bound and bound.image_format is HEVC and not find_spec(hevc.EXTRA_MODULE):
        raise build_missing_extra_error(reference, hevc.EXTRA)
    return bound


def compute_capacity_bits(csi: Csi, columns: int, pilots: int | None) -> float:
    """Compute one frame's capacity in bits, with the residual channel error counted as noise.

    Args:
        csi: The CSI, as a batch of one.
        columns: Channel uses in the frame.
        pilots: Pilot columns per block, or None for the count with the highest capacity.
    """
    # Bypass MIN_NOISE_VARIANCE, which exists only for trained networks.
    statistics = replace(StreamStatistics.from_csi(csi), noise_variance=csi.noise_variance.item())
    lengths = np.array(csi.block_columns(columns))
    return max(
        compute_water_filling_bits(
            statistics.compute_nominal_sinr(count), np.maximum(lengths - count, 0)[:, None]
        )
        for count in _list_candidate_pilot_counts(csi.stream_count, int(lengths[0]), pilots)
    )


def compute_open_loop_bits(h_true: Tensor, csi: Csi, columns: int, pilots: int | None) -> float:
    """Compute one frame's open-loop capacity in bits, at equal powers on the best antenna count.

    The receiver starts from H_est if `csi_at` is "receiver", and otherwise from no estimate. With a
    pilot for each antenna, it reduces the error of that estimate.

    Args:
        h_true: The true channel of one frame, complex [n_rx, n_tx] or [K, n_rx, n_tx].
        csi: The transmitter's CSI, which holds no matrix, as a batch of one.
        columns: Channel uses in the frame.
        pilots: Pilot columns per block, or None for the count with the highest capacity.
    """
    noise = csi.noise_variance.item()
    lengths = np.array(csi.block_columns(columns))
    if csi.csi_at == "receiver":
        prior_variance = posterior(csi)[1].item()
        combined = h_true.reshape(len(lengths), csi.n_rx, -1)
    else:
        prior_variance = 1.0
        combined = (csi.u.mH @ h_true @ csi.v).reshape(len(lengths), csi.stream_count, -1)
    best_bits = 0.0
    for antenna_count in range(1, csi.stream_count + 1):
        gains = torch.linalg.svdvals(combined[..., :antenna_count]).double().numpy() ** 2
        power = csi.n_tx / antenna_count
        for count in _list_candidate_pilot_counts(csi.stream_count, int(lengths[0]), pilots):
            pilot_snr = count * power / noise if count >= antenna_count else 0
            residual_variance = prior_variance / (1 + prior_variance * pilot_snr)
            sinr = gains * power * (1 - residual_variance) / (noise + csi.n_tx * residual_variance)
            best_bits = max(
                best_bits, float(np.log2(1 + sinr).sum(1) @ np.maximum(lengths - count, 0))
            )
    return best_bits


def compute_water_filling_bits(sinr: np.ndarray, use_counts: np.ndarray | int = 1) -> float:
    """Compute the water-filling capacity of parallel channels at a mean power of 1, in bits.

    Args:
        sinr: Linear SINRs at unit power.
        use_counts: Uses of each channel, broadcast against `sinr`.
    """
    use_counts = np.broadcast_to(use_counts, sinr.shape)
    noise = 1 / sinr[use_counts > 0]
    use_counts = use_counts[use_counts > 0]
    noise, use_counts = np.sort(noise), use_counts[noise.argsort()]
    water_level = ((use_counts.sum() + (use_counts * noise).cumsum()) / use_counts.cumsum()).min()
    return float(use_counts @ np.log2(np.maximum(water_level / noise, 1)))


def _list_candidate_pilot_counts(stream_count: int, length: int, pilots: int | None) -> list[int]:
    return list_pilot_counts(stream_count, length) if pilots is None else [pilots]


def _transmit_at_capacity(
    compressors: list[ImageCompressor | CustomImageCompressor],
    channel: Channel,
    target: BoundTarget,
) -> MeasuredTransmission:
    """Transmit at the capacity for the true noise and error variances, not the assumed ones."""
    csi = channel.honest_csi
    images = []
    outages = []
    seconds = 0.0
    for index, compressor in enumerate(compressors):
        frame_arguments = (csi[index : index + 1], target.columns, target.pilots)
        bits = (
            compute_open_loop_bits(channel.h_true[index], *frame_arguments)
            if csi.is_open_loop or csi.csi_at == "receiver"
            else compute_capacity_bits(*frame_arguments)
        )
        payload = compressor.compress_to_size(int(bits // 8))
        start = read_uncached_clock()
        image, outage = compressor.image_format.decompress(payload, *compressor.pixels.shape[:2])
        seconds += (
            read_uncached_clock() - start + (compressor.encode_seconds[payload] if payload else 0)
        )
        images.append(image)
        outages.append(outage)
    decoded = Reception(torch.from_numpy(np.stack(images)), outage=torch.tensor(outages))
    return MeasuredTransmission(decoded, seconds)
