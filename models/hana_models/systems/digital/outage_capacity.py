"""Monte Carlo outage capacity: the actual receiver, run on channels consistent with the CSI.

Shapes use D draws, K blocks and m streams. The draws are deterministic, so both ends agree.
"""

import functools
import math
from dataclasses import replace

import numpy as np
import torch

from hana_models.phy.bit_loading import PayloadBitLoading
from hana_models.phy.channel_estimation import estimate_channel
from hana_models.phy.pilots import generate_pilot_symbols
from hana_models.phy.sequences import SequenceId, generate_random_words
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.systems.digital.channel_uncertainty import ChannelUncertainty

TARGET_OUTAGE_PROBABILITY = 0.003
"""Fraction of the channels that may carry less than the estimated capacity."""
MARGIN_STANDARD_DEVIATIONS = 3.2
"""Margin below the mean. The normal quantile is 2.75, but real channels deviate from the model."""
BLOCK_MARGIN = 0.02
"""Fractional rate back-off, since blocks are drawn independently but fade together in practice."""
SAMPLED_ENTRY_COUNT = 16_384
"""Total matrix entries over all draws, which bounds the cost: 64 draws of 16 x 16."""
MIN_DRAW_COUNT = 6
MAX_DRAW_COUNT = 1000
MIN_QUANTILE_DRAW_COUNT = 2 / TARGET_OUTAGE_PROBABILITY
"""Fewest draws for an empirical quantile, which small, non-Gaussian arrays need and reach."""
BREAK_EVEN_BITS_PER_SYMBOL = 0.005
"""Rate at which AVIF is about as bad as an outage, for a frame at a bandwidth ratio of 1/48."""
MIN_IMAGE_BITS = 400
"""The information for the smallest AVIF payload and its CRC, with a short code's gap."""
MAX_SIMULATED_PILOTS_PER_STREAM = 2
"""Limit on simulated pilots. More known columns are equivalent to these at a higher power."""


def estimate_outage_capacity(
    uncertainty: ChannelUncertainty,
    loading: PayloadBitLoading,
    pilots: int,
    known_energy: np.ndarray,
    column_counts: np.ndarray,
) -> float:
    """Estimate the bits that the data columns carry on nearly every channel.

    Args:
        uncertainty: The distribution of the channel, given the CSI.
        loading: The constellations and powers.
        pilots: Pilot columns per block.
        known_energy: Energy of the known symbols other than pilots, [K, m].
        column_counts: Data columns in each block, [K].
    """
    draw_count = min(
        max(SAMPLED_ENTRY_COUNT // uncertainty.entry_variances.size, MIN_DRAW_COUNT), MAX_DRAW_COUNT
    )
    errors = _simulate_symbol_errors(
        uncertainty,
        loading.powers,
        _build_equivalent_pilots(uncertainty.stream_statistics, pilots, known_energy),
        draw_count,
    )
    errors += uncertainty.compute_self_interference(
        pilots, loading.powers, is_tracked=bool(known_energy.any())
    )
    bits = loading.compute_information(1 / errors) * column_counts
    if draw_count >= MIN_QUANTILE_DRAW_COUNT:
        margins = uncertainty.margins
        has_few_streams = uncertainty.stream_statistics.stream_count <= 2
        max_outage = margins.max_outage_few_streams if has_few_streams else margins.max_outage
        capacity = _select_best_rate(
            bits.sum(1), BREAK_EVEN_BITS_PER_SYMBOL * uncertainty.symbol_count, max_outage
        )
    else:
        # Twice the variance below the mean, since the lower tail is the longer.
        variance = 2 * (np.minimum(bits - bits.mean(0), 0) ** 2).sum() / (draw_count - 1)
        capacity = bits.mean(0).sum() - MARGIN_STANDARD_DEVIATIONS * math.sqrt(variance)
    fraction = uncertainty.compute_rate_fraction(loading.powers)
    return max(float(capacity), 0) * fraction * (1 - BLOCK_MARGIN * (len(column_counts) > 1))


def _select_best_rate(bits: np.ndarray, break_even_bits: float, max_outage: float) -> float:
    """Select the rate with the best mean PSNR over draws that carry `bits` [D].

    PSNR grows with the rate's logarithm. Where deep fades are common, a rate that almost never
    fails is near zero, so outages above TARGET_OUTAGE_PROBABILITY are accepted, up to `max_outage`.
    """
    rates = np.sort(bits)[round(TARGET_OUTAGE_PROBABILITY * len(bits)) :]
    scores = np.arange(len(rates), 0, -1) * np.log1p(rates / break_even_bits)
    # A rate that holds no image is a certain outage, so the limit does not apply to it.
    last_index = max(
        round((max_outage - TARGET_OUTAGE_PROBABILITY) * len(bits)),
        int(np.searchsorted(rates, MIN_IMAGE_BITS)),
    )
    return float(rates[scores[: last_index + 1].argmax()])


def _build_equivalent_pilots(
    statistics: StreamStatistics, pilots: int, known_energy: np.ndarray
) -> np.ndarray:
    """Build pilots [K, m, at most 2 m] as informative as the actual pilots and known data."""
    active_streams = statistics.select_active_streams(pilots)
    max_columns = MAX_SIMULATED_PILOTS_PER_STREAM * statistics.stream_count
    if pilots <= max_columns and not known_energy.any():
        return generate_pilot_symbols(active_streams, pilots)
    known_energy = known_energy + pilots * active_streams / active_streams.mean(1, keepdims=True)
    return (
        generate_pilot_symbols(np.ones_like(active_streams), max_columns)
        * np.sqrt(known_energy / max_columns)[..., None]
    )


def _simulate_symbol_errors(
    uncertainty: ChannelUncertainty, powers: np.ndarray, known_symbols: np.ndarray, draw_count: int
) -> np.ndarray:
    """Simulate each equalized symbol's error variance, relative to its power, [D, K, m]."""
    statistics = uncertainty.stream_statistics
    stream_count, known_count = known_symbols.shape[1:]
    # The receiver processes the draws as additional blocks.
    excess = uncertainty.compute_excess_noise(powers)
    known_symbols, entry_variances, gains, conservative_gains, powers, excess = (
        np.concatenate([array] * draw_count)
        for array in (
            known_symbols,
            uncertainty.entry_variances,
            statistics.gains,
            uncertainty.conservative_gains,
            powers,
            excess,
        )
    )
    noise = statistics.noise_variance + excess
    normal = _generate_complex_normal(len(gains), stream_count, stream_count + known_count)
    g = (
        conservative_gains[..., None] * np.eye(stream_count)
        + np.sqrt(entry_variances) * normal[..., :stream_count]
    )
    received = g @ known_symbols + np.sqrt(noise)[..., None] * normal[..., stream_count:]
    estimate = estimate_channel(
        replace(statistics, gains=gains), known_symbols, torch.from_numpy(received)
    )
    matrix = estimate.compute_equalizer(powers, excess)[0].numpy()
    response = matrix @ g
    leakage = (abs(response - np.eye(stream_count)) ** 2 * powers[:, None]).sum(2)
    errors = (leakage + (abs(matrix) ** 2 * noise[:, None]).sum(2)) / np.maximum(powers, 1e-9)
    if not known_count and stream_count <= uncertainty.margins.max_coherent_streams:
        errors /= response.diagonal(0, 1, 2).real.clip(1e-3, 1) ** 2
    return errors.reshape(draw_count, -1, stream_count) + 1e-12


@functools.lru_cache(4)
def _generate_complex_normal(*shape: int) -> np.ndarray:
    """Generate deterministic complex normal samples of unit variance."""
    words = generate_random_words(2 * math.prod(shape), SequenceId.CHANNEL_ERRORS).reshape(
        2, *shape
    )
    radii, cycles = (words + 0.5) / 2.0**64
    return np.sqrt(-np.log(radii)) * np.exp(2j * np.pi * cycles)
