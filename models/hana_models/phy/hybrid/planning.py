"""Allocation of a hybrid frame. Each block holds pilots, base layer, header and analog columns.

Both ends derive the allocation from the image size and the CSI, never from the content or the
received signal. They therefore agree however wrong the CSI is. See docs/frame.md.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from hana.errors import InvalidInput
from hana_models.phy.hybrid.analog_allocation import TYPICAL_IMAGE_SDR
from hana_models.phy.hybrid.header_packet import OVERHEAD_BITS, HeaderBitLoading, HeaderPacketCodec
from hana_models.phy.pilots import list_pilot_counts
from hana_models.phy.stream_statistics import PerFrame, StreamStatistics

MAX_HEADER_FRACTION = 0.6
"""Header limit, as a fraction of the columns after the pilots. Rate control stays far below it."""
BREAK_EVEN_HEADER_FRACTION = {1.0: 0.15, 12.0: 0.46}
"""The header fraction above which a detailed photograph does as well without one.

It is indexed by the superblock count: among few superblocks there is little bandwidth to
reallocate.
"""
HEADER_CAPACITY_FACTOR = 2.4
"""A frame with a typical header matches a headerless frame that is this many times as long."""
HEADER_MARGIN_DB = {9.0: 0.0, 21.5: 9.4, 30.0: 10.0, 42.0: 16.0}
"""How far the noise may exceed the CSI's before the header is lost, by mean stream SNR in dB.

Margin is expensive on a weak link, where header capacity is scarce, and cheap on a strong one. It
grows more slowly than the SNR, so that a better channel never gives a worse image.
"""
VARIATION_MARGIN = 2.0
"""Factor by which the within-block variation of one realization may exceed its mean."""
DISTORTION_MARGIN = 4.0
"""The same factor for a strong stream's own drift, which distorts both pilots and header."""
OPEN_LOOP_MIN_NOISE = 0.1
"""Caps the planning SNR at 10 dB if the rank is unknown. A higher one fails on a low rank."""
MIN_NOISE_TO_VARIATION = 0.1
"""Once the variation dominates the noise by this ratio, a higher SNR no longer changes the plan."""
BASE_LAYER_FRACTION = {9.0: 0.01, 21.5: 0.025}
"""Fraction of the columns for the base layer, by mean stream SNR in dB.

It costs 0.04 to 0.1 dB, and a weak link could not use more.
"""
BASE_LAYER_POWER = 2.5
"""Relative power of the base layer. Power is cheaper than columns, but more would be clipped."""
BASE_LAYER_STREAM_FRACTION = 0.6
"""Fraction of the streams in the base layer. The rest are too weak when the header is lost."""
SATURATION_SINR = 1000
"""SINR above which a real symbol gains little, as it carries at most two coefficients."""
PILOT_REQUIRED_BLOCK_LENGTH = 48
"""Shortest block that always has a pilot for gain and phase. Shorter ones would lose 0.2 dB."""
MIN_VARYING_PILOTS = 8
"""Fewest pilots that measure the mean of a varying block. A full-rank channel needs half."""
LOW_RANK_CONCENTRATION = 0.4
"""Concentration above which the variation is on few streams, and needs extra pilots."""
NO_PILOT_CAPACITY_FACTOR = 1.1
"""Factor by which pilots must win in short blocks, where capacity undervalues a column."""
EXTRA_PILOT_CAPACITY_FACTOR = 1.03
MIN_EXTRA_PILOTS = 4
"""A preference, worth up to 0.1 dB, for more pilots than streams.

Extra pilots separate the noise from the channel, so the frame survives CSI that understates its own
error.
"""


@dataclass(frozen=True)
class FrameRequirements:
    """The allocation's inputs that depend on the image size."""

    min_header_bits: float  # a header with a smaller payload is not worth sending
    typical_header_bits: float
    superblock_count: float  # the base layer needs at most two real symbols for each


@dataclass(frozen=True)
class FrameAllocation:
    """The allocation of one frame of K blocks. Lengths and counts are columns per block."""

    stream_statistics: StreamStatistics
    block_lengths: list[int]  # [K]
    pilot_count: int
    base_layer_length: int  # 0 without a header, which then cannot be lost
    base_layer_power: float  # below BASE_LAYER_POWER if the length was rounded up
    header_codec: HeaderPacketCodec | None  # None if the frame is too short for a header
    typical_header_length: int
    sinr: np.ndarray  # [K, m]: of the analog columns, at equal powers in a block; 0 where idle
    bits_per_channel_use: float  # capacity of one analog column, summed over the full blocks
    analog_capacity_bits: float  # of all analog columns, given a typical header

    @property
    def full_block_count(self) -> int:
        """The number of full-length blocks. A short last one has no base layer or header."""
        return self.block_lengths.count(self.block_lengths[0])

    @property
    def active_streams(self) -> np.ndarray:
        """bool [K, m]: the streams that carry anything."""
        return self.sinr > 0

    @property
    def lagrange_multiplier(self) -> float | None:
        """The analog capacity that a bit of the header displaces, if there is a header."""
        return (
            self.bits_per_channel_use / float(self.header_codec.bit_loading.bits_per_channel_use)
            if self.header_codec
            else None
        )


def allocate_frames(
    statistics: StreamStatistics,
    lengths: list[int],
    pilots: int | None,
    requirements: FrameRequirements,
) -> list[FrameAllocation]:
    """Allocate the columns of B frames to pilots, base layer, header and analog symbols.

    All C candidate pilot counts of all frames are evaluated together, in arrays [C, B, K, m].
    Values of a whole frame are [C, B, 1, 1].

    Args:
        statistics: The stream statistics from the CSI, as a batch.
        lengths: Columns in each block.
        pilots: Pilot columns per block, or None to maximize the analog capacity.
        requirements: The header and base layer sizes for the image size.

    Raises:
        InvalidInput: If `pilots` fills a block.
    """
    actual_statistics = [statistics.select_frames(i) for i in range(len(statistics.gains))]
    distortion = 0.0
    if statistics.has_variation:
        min_noise = np.maximum(
            OPEN_LOOP_MIN_NOISE * statistics.is_open_loop_multipath,
            MIN_NOISE_TO_VARIATION * statistics.stream_count * statistics.variation_variance,
        )
        distortion = (
            DISTORTION_MARGIN * statistics.variation_variance * statistics.variation_concentration
        )
        statistics = replace(
            statistics, noise_variance=np.maximum(statistics.noise_variance, min_noise)
        )
    candidates = [
        _list_pilot_counts(frame, noise, lengths[0], pilots)
        for frame, noise in zip(actual_statistics, statistics.noise_variance.flat, strict=True)
    ]
    candidate_count = max(map(len, candidates))
    # Shorter lists repeat their last candidate.
    counts = np.array([row + row[-1:] * (candidate_count - len(row)) for row in candidates])
    counts = counts.T[..., None, None]
    full_block_count = lengths.count(lengths[0])

    loading = HeaderBitLoading.from_sinr(
        _compute_header_sinr(statistics, counts, requirements)[..., :full_block_count, :],
        distortion,
    )
    header_bits_per_column = loading.bits_per_channel_use[..., None, None]
    data_columns = lengths[0] - counts
    break_even_length = (
        _interpolate_table(BREAK_EVEN_HEADER_FRACTION, requirements.superblock_count) * data_columns
    ).astype(int)
    has_header = (
        break_even_length * header_bits_per_column >= requirements.min_header_bits + OVERHEAD_BITS
    )
    typical_length = np.ceil(
        (requirements.typical_header_bits + OVERHEAD_BITS)
        / np.maximum(header_bits_per_column, 1e-9)
    )
    header_length = has_header * np.minimum(typical_length, break_even_length).astype(int)
    max_useful_length = requirements.superblock_count / (
        BASE_LAYER_STREAM_FRACTION * statistics.stream_count * full_block_count
    )
    target_length = np.minimum(
        _interpolate_table(BASE_LAYER_FRACTION, statistics.snr_db) * data_columns, max_useful_length
    )
    base_layer_length = has_header * np.maximum(target_length.round(), 1).astype(int)
    base_layer_power = BASE_LAYER_POWER * target_length / np.maximum(base_layer_length, 1)

    sinr = _compute_analog_sinr(statistics, counts, loading, header_length)
    bits = np.log2(1 + sinr / (1 + sinr / SATURATION_SINR)).sum(-1, keepdims=True)  # per column
    bits_per_column = bits[..., :full_block_count, :].sum(-2, keepdims=True)
    after_pilots = np.maximum(np.array(lengths)[:, None] - counts, 0)
    capacity = (bits * after_pilots).sum(-2, keepdims=True) - bits_per_column * (
        base_layer_length + header_length
    )
    scores = capacity * _compute_capacity_factors(statistics, lengths[0], counts, header_length)

    def build_allocation(index: tuple[int, int]) -> FrameAllocation:
        """Build the allocation at `index`, which is (candidate, frame)."""
        max_header_length = int(MAX_HEADER_FRACTION * data_columns[index].item())
        return FrameAllocation(
            actual_statistics[index[1]],
            lengths,
            pilot_count=counts[index].item(),
            base_layer_length=base_layer_length[index].item(),
            base_layer_power=min(max(base_layer_power[index].item(), 1.0), BASE_LAYER_POWER),
            header_codec=(
                HeaderPacketCodec(loading[index], max_header_length)
                if header_length[index].item()
                else None
            ),
            typical_header_length=header_length[index].item(),
            sinr=sinr[index],
            bits_per_channel_use=bits_per_column[index].item(),
            analog_capacity_bits=capacity[index].item(),
        )

    # Rounded, as logarithms vary between machines.
    best_candidates = scores.astype(np.float32).argmax(0).ravel().tolist()
    return [build_allocation((best, frame)) for frame, best in enumerate(best_candidates)]


def _list_pilot_counts(
    statistics: StreamStatistics, noise_variance: float, length: int, pilots: int | None
) -> list[int]:
    """List one frame's candidate pilot counts, for blocks of `length` columns."""
    if pilots is None:
        counts = list_pilot_counts(statistics.max_active_stream_count, length)
        if statistics.variation_variance:
            minimum = MIN_VARYING_PILOTS * max(statistics.variation_concentration, 0.5)
            is_significant = (
                statistics.stream_count**2 * statistics.variation_variance > noise_variance
            )
            if is_significant and statistics.variation_concentration > LOW_RANK_CONCENTRATION:
                minimum = max(minimum, statistics.max_active_stream_count + MIN_EXTRA_PILOTS)
            return [count for count in counts if count >= minimum] or counts[-1:]
        return (
            counts if length < PILOT_REQUIRED_BLOCK_LENGTH and statistics.has_gains else counts[1:]
        )
    if pilots >= length:
        raise InvalidInput(
            f"a block of {length} columns takes at most {length - 1} pilots, not {pilots}"
        )
    return [pilots]


def _compute_capacity_factors(
    statistics: StreamStatistics, length: int, pilots: np.ndarray, header_length: np.ndarray
) -> np.ndarray:
    """Compute each candidate's weight for the effects that capacity does not capture."""
    # A receiver gain error scales the whole image, so it is weighted by the image's SDR. Without a
    # header, the amplitude reference removes all of it but the phase.
    weight = np.where(header_length > 0, TYPICAL_IMAGE_SDR, 1) * (pilots > 0)
    loss = weight * statistics.compute_gain_error_variance(pilots + header_length)
    factor = np.where(header_length > 0, HEADER_CAPACITY_FACTOR, 1) / (1 + loss)
    if length < PILOT_REQUIRED_BLOCK_LENGTH:
        return factor * np.where(pilots > 0, 1, NO_PILOT_CAPACITY_FACTOR)
    has_extra_pilots = pilots >= statistics.max_active_stream_count + np.maximum(
        statistics.max_active_stream_count / 4, MIN_EXTRA_PILOTS
    )
    return factor * np.where(has_extra_pilots, EXTRA_PILOT_CAPACITY_FACTOR, 1)


def _compute_header_sinr(
    statistics: StreamStatistics, pilots: np.ndarray, requirements: FrameRequirements
) -> np.ndarray:
    """Compute the SINR, after margins, for which the header is loaded, [C, B, K, m]."""
    margin_db = _interpolate_table(HEADER_MARGIN_DB, statistics.snr_db)
    # A codeword's own noise varies by 4.3 / sqrt(bits) dB, and short codes are weaker too.
    safety_db = 0.5 + 30 / math.sqrt(requirements.typical_header_bits + OVERHEAD_BITS)
    degraded = replace(
        statistics, noise_variance=statistics.noise_variance * 10 ** (margin_db / 10)
    )
    if statistics.has_variation:
        # The variation lies in the channel's own subspace, so fewer streams each bear more of it,
        # and they are sent at more power.
        concentration = np.where(statistics.has_gains, statistics.reliable_fraction**-2, 1)
        degraded = degraded.with_variation_as_noise(VARIATION_MARGIN * concentration)
    return degraded.compute_sinr_lower_bound(pilots) / 10 ** (safety_db / 10)


def _compute_analog_sinr(
    statistics: StreamStatistics,
    pilots: np.ndarray,
    loading: HeaderBitLoading,
    header_length: np.ndarray,
) -> np.ndarray:
    """Compute the analog SINR at equal powers on each block's active streams, [C, B, K, m].

    A header that passes its CRC serves as additional pilots. Without pilots the receiver uses the
    CSI unchanged, as in the paper.
    """
    active_streams = statistics.select_active_streams(pilots)
    powers = active_streams / (active_streams.sum(-1, keepdims=True) / statistics.stream_count)
    energy = np.zeros(active_streams.shape)
    energy[..., : loading.powers.shape[-2], :] = (pilots > 0) * header_length * loading.powers
    noise_floor = statistics.compute_variation_noise(powers)
    return (
        statistics.with_variation_as_noise().compute_expected_sinr(
            pilots, powers, energy, noise_floor
        )
        * powers
    )


def _interpolate_table(points: dict[float, float], x: PerFrame) -> PerFrame:
    """Interpolate `points` linearly at `x`, with constant extrapolation."""
    return np.interp(x, list(points), list(points.values()))
