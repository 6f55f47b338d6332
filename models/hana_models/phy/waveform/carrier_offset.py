"""Estimation and removal of a carrier frequency offset: a phase that drifts linearly over a frame.

A drift is the total phase rotation over the frame's d samples, in radians, common to all antennas.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hana_channel.mimo import Csi, combine
from hana_models.phy.blocks import MIN_DC_NULL_COLUMNS

QAM_CANDIDATE_COUNT = 4
"""Spectral peaks tried on a digital frame. There are few, as each attempt is a full decode."""
QAM_RETRY_STEP = math.radians(6)
"""Retry step: about the error of a fourth-power estimate on a short, high-order QAM frame."""
FRAME_MEAN_WEIGHT = 0.01
"""Weight of the raw mean against the derotated mean in the DC estimate: about 1 / SNR."""
DC_ERROR_MARGIN = 2.0
"""A DC estimate under this multiple of its error variance is not subtracted."""

type CostFunction = Callable[[float], float]


def remove_drift(received: Tensor, drift: float, has_dc_null: bool) -> Tensor:
    """Derotate antenna signals about their first sample.

    A DC offset does not drift, so derotation would move it onto the data. Frames with a DC null
    therefore have it estimated and subtracted first.

    Args:
        received: Antenna signals, complex [1, n_rx, d].
        drift: Total phase rotation over the frame, in radians.
        has_dc_null: Whether the frame carries nothing at DC.
    """
    column_count = received.shape[2]
    rotation = _compute_rotation(drift, column_count).to(received)
    if has_dc_null and column_count >= MIN_DC_NULL_COLUMNS:
        leakage = rotation.mean()
        weight_sum = FRAME_MEAN_WEIGHT + leakage.abs().square()
        weights = (FRAME_MEAN_WEIGHT + leakage.conj() * rotation) / weight_sum
        offsets = (received * weights).mean(2, keepdim=True)
        power = 2 * torch.view_as_real(received).square().mean()
        # A Wiener gain, since the drifting signal's own mean corrupts the estimate.
        error = power / column_count * FRAME_MEAN_WEIGHT / weight_sum
        gain = 1 - DC_ERROR_MARGIN * error / offsets.abs().square().mean().clamp_min(1e-30)
        received = received - gain.clamp_min(0) * offsets
    return received * rotation


def list_qam_drifts(received: Tensor, csi: Csi) -> list[float]:
    """List candidate drifts of a QAM frame in radians, best first, for its CRC to confirm.

    The fourth power of QAM symbols has a spectral line at four times the frequency offset.

    Args:
        received: Antenna signals, complex [1, n_rx, d].
        csi: The CSI feedback, as a batch of one.
    """
    streams = combine(received - received.mean(2, keepdim=True), csi)[0].to(torch.complex128)
    powers = streams.abs().square().mean(1, keepdim=True).clamp_min(1e-100)
    fourth_powers = streams.square().square() / powers.square()
    column_count = streams.shape[1]
    size = 4 * column_count
    spectrum = torch.zeros(size, dtype=torch.float64)
    for stream in fourth_powers:
        spectrum += torch.fft.fft(stream, size).abs().square()
    is_peak = (spectrum >= spectrum.roll(1)) & (spectrum > spectrum.roll(-1))
    bins = (spectrum * is_peak).topk(min(QAM_CANDIDATE_COUNT, size)).indices

    def compute_cost(drift: float) -> float:
        rotation = _compute_rotation(4 * drift, column_count)
        return -float((fourth_powers @ rotation).abs().square().sum())

    drifts = torch.fft.fftfreq(size, dtype=torch.float64)[bins] * (math.pi / 2 * column_count)
    peaks = [minimize_cost(compute_cost, drift, math.pi / 8) for drift in drifts.tolist()]
    best = peaks[0]
    steps = (1, -1, 2, -2) if abs(best) > 3 * QAM_RETRY_STEP else ()
    return [best, *(best + step * QAM_RETRY_STEP for step in steps), *peaks[1:]]


def minimize_cost(cost: CostFunction, center: float, radius: float) -> float:
    """Find the minimizing argument by a grid search, refined to a thousandth of `radius`.

    Args:
        cost: The function to minimize.
        center: The center of the initial grid.
        radius: The half-width of the initial grid.
    """
    span = 512  # `radius` in steps of the finest grid
    unit = radius / span

    @functools.cache  # each grid shares three points with the previous one
    def compute_cost(index: int) -> float:
        return cost(center + index * unit)

    best_index = 0
    for step in (64, 16, 4, 1):
        best_index = min(range(best_index - span, best_index + span + 1, step), key=compute_cost)
        span = step
    return center + best_index * unit


def _compute_rotation(drift: float, column_count: int) -> Tensor:
    """Compute exp(-j `drift` t / d) for each column t, complex128 [d].

    It is the outer product of two sequences of about sqrt(d) exponentials.
    """
    width = math.isqrt(column_count) + 1
    exponents = np.arange(width) * (-1j * drift / column_count)
    rotation = np.outer(np.exp(width * exponents), np.exp(exponents))
    return torch.from_numpy(rotation.ravel()[:column_count])
