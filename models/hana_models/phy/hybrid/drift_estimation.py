"""Maximum-likelihood estimation of a hybrid frame's phase drift, as `carrier_offset` defines it.

The estimate is 0 unless the evidence is significant, because correcting a drift that is not there
damages the image as much as the drift would.

Shapes use K blocks, m streams, L columns in the longest block and c known columns.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hana_channel.mimo import Csi, combine
from hana_models.phy.hybrid.analog_allocation import AnalogAllocation, SymbolRuns, VarianceMaps
from hana_models.phy.hybrid.frame import HybridFrames
from hana_models.phy.hybrid.reception import HybridReception, receive_hybrid_frames
from hana_models.phy.waveform.carrier_offset import (
    CostFunction,
    list_qam_drifts,
    minimize_cost,
    remove_drift,
)

MIN_LOG_LIKELIHOOD_RATIO = 14.0
"""Minimum evidence for a drift over none: 5.3 standard deviations under the model."""
MAX_CONTRARY_LOG_LIKELIHOOD_RATIO = 2.0
"""Largest evidence against a drift from the known symbols. True drifts exceed it in under 3%."""
MIN_PHASE_ERROR_MULTIPLE = 10.0
"""A drift under this multiple of the channel estimate's phase error may be just that error."""
MIN_OFDM_DRIFT = 1.0
"""Smallest OFDM drift, in radians. Doppler or CSI error explain less, and pilots absorb it."""
MAX_COHERENT_ERROR_VARIANCE = 0.3
"""CSI with more error, as when it is stale or empty, is no reference for the blocks' phases."""
MIN_RESIDUAL_COLUMNS = 4
"""Known columns beyond those that fit the channel matrix. Fewer cannot measure the noise."""
HEADER_CANDIDATE_COUNT = 48
"""Drifts from each periodogram that are tried on a lost header. Its CRC rejects wrong ones."""
OVERSAMPLING_FACTORS = (32, 8)
"""Oversampling factors of the periodograms.

The fine one suits a header with little margin. The coarse one covers the wide uncertainty that weak
pilots leave.
"""
MIN_LATTICE_DENSITY = 0.05
"""Bounds the cost of one outlying symbol, relative to a uniform density."""


def estimate_hybrid_drift(
    frame: HybridFrames,
    received: Tensor,
    csi: Csi,
    has_dc_null: bool,
    parse_header: Callable[[bytes], VarianceMaps | None],
) -> float:
    """Return the maximum-likelihood drift in radians, or 0 if it is not significant.

    Args:
        frame: The frame as both ends plan it, as a batch of one.
        received: The antenna signals, complex [1, n_rx, d].
        csi: The CSI feedback, as a batch of one.
        has_dc_null: Whether the frame carries nothing at DC.
        parse_header: Returns the coefficient variances in a header, or None if it is invalid.
    """
    column_count = received.shape[2]

    def derotate(drift: float) -> Tensor:
        return combine(remove_drift(received, drift, has_dc_null), csi)

    def split_blocks(drift: float) -> Tensor:
        return frame.blocks.split_frame(derotate(drift))[0]

    coarse_drift = 0.0
    reception = receive_hybrid_frames(frame, derotate(0.0))
    if (header_codec := frame.allocations[0].header_codec) and reception.payloads[0] is None:
        header_end = (
            frame.allocations[0].pilot_count
            + frame.allocations[0].base_layer_length
            + header_codec.max_length
        )
        for coarse_drift in _list_header_drifts(frame, received, csi, reception.y[0], header_end):
            reception = receive_hybrid_frames(frame, derotate(coarse_drift))
            if reception.payloads[0] is not None:
                break
        else:
            return 0.0
    known_symbols = frame.build_known_symbols(reception.payloads)[0]
    known_cost = _make_known_symbol_cost(known_symbols, split_blocks)
    if known_cost is None:
        return coarse_drift

    if not csi.flat:
        # Inside a block, Doppler looks like a drift. Only a carrier offset also advances the phase
        # from block to block, relative to the CSI, which the coherent periodogram measures.
        drift = coarse_drift
        if csi.blocks > 1 and float(csi.error_variance) < MAX_COHERENT_ERROR_VARIANCE:
            size = max(OVERSAMPLING_FACTORS) * column_count
            drift = _rank_drifts(frame, split_blocks(0.0), known_symbols, size)[0]
        is_significant = known_cost(0.0) - known_cost(drift) > MIN_LOG_LIKELIHOOD_RATIO
        return drift if is_significant and abs(drift) > MIN_OFDM_DRIFT else 0.0

    resolution = column_count / known_symbols.shape[2]  # one radian over the known columns
    drift = minimize_cost(known_cost, coarse_drift, 2 * math.pi * resolution)
    total_cost = known_cost
    min_drift = 0.0
    # Without pilots the receiver keeps the CSI's phase error, which would pass for a drift.
    header = reception.headers[0] if frame.allocations[0].pilot_count else None
    if header is not None and (variance_map := parse_header(header)):
        # The known columns are the first few, so they extrapolate poorly. The analog ones refine.
        analog_cost, phase_error = _make_analog_cost(reception, variance_map, split_blocks, drift)
        min_drift = MIN_PHASE_ERROR_MULTIPLE * phase_error

        def total_cost(drift: float) -> float:
            return known_cost(drift) + analog_cost(drift)

        deviation = _estimate_deviation(known_cost, drift, 0.05 * resolution)
        drift = minimize_cost(total_cost, drift, 4 * deviation)
    # Coefficients that violate their prior, as in a chart, favor any added error. That preference
    # is the same for both signs of the drift, and the known symbols contradict it.
    evidence = min(total_cost(0.0), total_cost(-drift)) - total_cost(drift)
    is_contradicted = known_cost(drift) - known_cost(0.0) > MAX_CONTRARY_LOG_LIKELIHOOD_RATIO
    is_significant = evidence > MIN_LOG_LIKELIHOOD_RATIO and not is_contradicted
    return drift if is_significant and abs(drift) > min_drift else 0.0


def _list_header_drifts(
    frame: HybridFrames, received: Tensor, csi: Csi, blocks: Tensor, header_end: int
) -> list[float]:
    """List candidate drifts for a lost header, which ends by column `header_end` of a block."""
    column_count = received.shape[2]
    span = column_count
    drifts = []
    if csi.blocks == 1:  # the header is QAM too, and spans more columns than the pilots
        span = header_end
        drifts += [
            drift * column_count / span for drift in list_qam_drifts(received[..., :span], csi)
        ]
    for factor in OVERSAMPLING_FACTORS:
        drifts += _rank_drifts(frame, blocks, frame.pilot_symbols[0], factor * span)
    return [drift for drift in dict.fromkeys(drifts) if drift]


def _rank_drifts(
    frame: HybridFrames, blocks: Tensor, known_symbols: np.ndarray, size: int
) -> list[float]:
    """Rank drifts by the correlation of `blocks` [K, m, L] with `known_symbols` [K, m, c].

    `size` is the FFT length. Ties, as in open loop, go to the smaller drift.
    """
    column_count = frame.blocks.column_count
    known_count = known_symbols.shape[2]
    expected = torch.from_numpy(
        frame.allocations[0].stream_statistics.gains[..., None] * known_symbols
    )
    products = (blocks[..., :known_count] * expected.conj()).sum(1)
    times = frame.blocks.gather_columns(torch.arange(column_count)[None])[:, 0, :known_count]
    series = products.new_zeros(column_count).index_add(0, times.flatten(), products.flatten())
    drifts = torch.fft.fftfreq(size, dtype=torch.float64) * (2 * math.pi * column_count)
    magnitudes = torch.fft.fft(series, size).abs()
    order = np.lexsort((drifts.abs().numpy(), -magnitudes.numpy()))
    return drifts.numpy()[order[:HEADER_CANDIDATE_COUNT]].tolist()


def _make_known_symbol_cost(
    known_symbols: np.ndarray, split_blocks: Callable[[float], Tensor]
) -> CostFunction | None:
    """Build the negative log-likelihood of a drift, given `known_symbols` [K, m, c].

    Each block's channel matrix and the noise covariance are fitted freely, so wrong CSI and
    amplifier distortion are no evidence for a drift. Returns None if too few columns are known.
    """
    if not known_symbols.any():
        return None
    is_known = torch.from_numpy(known_symbols.any(1, keepdims=True))
    _, singular_values, basis = torch.linalg.svd(
        torch.from_numpy(known_symbols), full_matrices=False
    )
    is_spanned = singular_values > 1e-6 * singular_values.max()
    basis = basis * is_spanned[..., None]
    residual_count = int(is_known.sum() - is_spanned.sum())
    if residual_count < MIN_RESIDUAL_COLUMNS:
        return None
    shrinkage = known_symbols.shape[1] / residual_count

    def compute_cost(drift: float) -> float:
        samples = split_blocks(drift)[..., : known_symbols.shape[2]].to(basis) * is_known
        residuals = samples - samples @ basis.mH @ basis
        covariance = (residuals @ residuals.mH).sum(0)
        floor = 1e-10 * float(samples.abs().square().sum()) + 1e-100
        covariance += (shrinkage * covariance.diagonal() + floor).diag()
        return residual_count * float(torch.linalg.slogdet(covariance).logabsdet)

    return compute_cost


def _make_analog_cost(
    reception: HybridReception,
    variance_map: VarianceMaps,
    split_blocks: Callable[[float], Tensor],
    initial_drift: float,
) -> tuple[CostFunction, float]:
    """Build the negative log-likelihood of a drift from the analog symbols' prior.

    A drift leaks strong coefficients into weak ones, and moves quantized ones off their lattice.
    The noise variances are estimated once, at `initial_drift`.

    Returns:
        The cost function, and the standard deviation of the channel estimate's phase in radians.
    """
    frame = reception.frames
    known_symbols = frame.build_known_symbols(reception.payloads)
    subchannels, allocation = frame.allocate_analog_part(variance_map, reception.headers)
    powers = subchannels.compute_stream_powers(
        allocation.compute_subchannel_energies(subchannels.sinr.shape[1])
    )
    scale = frame.compute_analog_amplitudes(reception.payloads, known_symbols, subchannels).item()

    def equalize(drift: float) -> tuple[Tensor, Tensor]:
        blocks = split_blocks(drift)[None]
        matrices, noise = frame.estimate_channel(blocks, known_symbols).compute_equalizer(powers)
        real_symbols = subchannels.demodulate_symbols(blocks, matrices) / scale
        return real_symbols[0], subchannels.gather_stream_values(noise)[0]

    _, noise = equalize(initial_drift)
    runs = SymbolRuns(*(field[0] for field in allocation.runs))
    run_noise = noise.numpy()[runs.subchannel_indices] / scale**2
    variances = torch.from_numpy((runs.powers + run_noise).repeat(runs.sizes))
    spacings = runs.quantizer_steps * runs.gains
    is_quantized = torch.from_numpy((spacings > 0).repeat(runs.sizes))
    harmonics = torch.arange(1, 5, dtype=torch.float64)[:, None]
    frequencies = (
        2 * math.pi * harmonics / torch.from_numpy(spacings.repeat(runs.sizes))[is_quantized]
    )
    symbol_noise = torch.from_numpy(run_noise.repeat(runs.sizes))[is_quantized]
    amplitudes = (
        _compute_lattice_moments(allocation, harmonics)
        * (-0.5 * frequencies.square() * symbol_noise).exp()
    )

    def compute_cost(drift: float) -> float:
        real_symbols = equalize(drift)[0][: len(variances)].double()
        # Student's t with 8 degrees of freedom, since the header's variances are approximate.
        cost = 4.5 * (real_symbols.square() / (6 * variances)).log1p().sum()
        density = 1 + 2 * (amplitudes * (frequencies * real_symbols[is_quantized]).cos()).sum(0)
        return float(cost - density.clamp_min(MIN_LATTICE_DENSITY).log().sum())

    known_count = int(known_symbols.any(2).sum())
    return compute_cost, math.sqrt(float(noise[0]) / (2 * known_count))


def _compute_lattice_moments(allocation: AnalogAllocation, harmonics: Tensor) -> Tensor:
    """Compute E[cos(2π k offset)] over the lattice offsets, for each k in `harmonics` [n, 1]."""
    quantiles = torch.special.ndtri((torch.arange(64, dtype=torch.float64) + 0.5) / 64)
    [sk_mapping] = allocation.sk_mapper.mappings
    offsets = (sk_mapping.superposed_std * quantiles).clamp(
        -sk_mapping.clip_limit, sk_mapping.clip_limit
    )
    return (2 * math.pi * harmonics * offsets).cos().mean(1, keepdim=True)


def _estimate_deviation(cost: CostFunction, drift: float, step: float) -> float:
    """Estimate the standard deviation from a negative log-likelihood's curvature at `drift`."""
    curvature = (cost(drift - step) - 2 * cost(drift) + cost(drift + step)) / step**2
    return max(curvature, 0.01 / step**2) ** -0.5
