"""Bit loading: the constellation and power of each subchannel under one LDPC code.

A subchannel is one stream of one block. `bits` counts coded bits on each axis of a QAM symbol.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from hana_models.phy.modulation import demodulate_pam, modulate_pam

MAX_BITS_PER_AXIS = 6
"""4096-QAM, as in Wi-Fi 7: the strongest streams of a large array pass 35 dB."""
CODE_GAP = 0.05
"""Approximate information lost by the code per coded bit, which penalizes larger QAM orders."""
SINR_GRID = 10 ** (np.arange(-20, 43) / 10)
"""Linear SINRs at which information is tabulated. It is linear below and constant above them."""
_TABLE_SPACING = 16
"""The shift in log SINR from one constellation's table to the next. It exceeds the grid's span."""


@dataclass(frozen=True)
class PayloadBitLoading:
    """The bit loading of [K blocks, m streams]. An idle subchannel has zero bits and power."""

    bits_per_axis: np.ndarray
    powers: np.ndarray  # a mean of 1 over the data columns

    @classmethod
    def from_gains(cls, gains: np.ndarray, column_counts: np.ndarray) -> PayloadBitLoading:
        """Maximize the net information by water-filling over discrete constellations.

        Each subchannel operates at the SINR where its marginal information per unit power equals a
        common Lagrange multiplier, which is found by bisection.

        Args:
            gains: Linear SINRs at unit power, [K, m].
            column_counts: Data columns in each block, [K].
        """
        sinrs, slopes = _compute_concave_hull()
        gains = np.where(column_counts[:, None] > 0, gains, 0).clip(1e-30)
        weights = column_counts / column_counts.sum() / gains.shape[1]

        ascending_slopes = -slopes
        sinr_weights = weights[:, None] / gains

        def select_sinrs(multiplier: float) -> np.ndarray:
            return sinrs.take(ascending_slopes.searchsorted(-multiplier / gains))

        # Streams 60 dB below the strongest stay idle at any multiplier.
        upper = float(gains.max() * slopes[0])
        lower = upper * 1e-6
        for _ in range(24):
            multiplier = math.sqrt(lower * upper)
            mean_power = np.vdot(sinr_weights, select_sinrs(multiplier))
            lower, upper = (multiplier, upper) if mean_power > 1 else (lower, multiplier)
        powers = select_sinrs(lower) / gains
        powers /= weights @ powers.sum(1)
        return cls(
            np.where(powers > 0, _compute_net_information(gains * powers).argmax(0) + 1, 0), powers
        )

    @property
    def max_active_stream_count(self) -> int:
        """The largest number of active streams in any block."""
        return int((self.bits_per_axis > 0).sum(1).max())

    def compute_information(self, sinr: np.ndarray) -> np.ndarray:
        """Compute the information per column of each block, in bits, [..., K].

        Args:
            sinr: Linear SINRs, [..., K, m].
        """
        return np.asarray(compute_bicm_capacity(self.bits_per_axis, sinr).sum(-1))


def compute_bicm_capacity(bits: int | np.ndarray, sinr: np.ndarray) -> np.ndarray:
    """Compute the BICM capacity of Gray-coded QAM, in bits per symbol.

    Args:
        bits: Coded bits per axis, from 0 to MAX_BITS_PER_AXIS, broadcast against `sinr`.
        sinr: Linear SINRs, of any shape.
    """
    # The tables are concatenated, so that one interpolation serves every constellation.
    log_sinrs, table = _concatenate_information_tables()
    log_sinr = np.log(np.minimum(np.maximum(sinr, SINR_GRID[0]), SINR_GRID[-1]))
    information = np.interp(log_sinr + _TABLE_SPACING * bits, log_sinrs, table)
    return information * np.minimum(sinr / SINR_GRID[0], 1)


def compute_qpsk_sinr(information_per_bit: float) -> float:
    """Compute the linear SINR at which QPSK reaches a given BICM capacity.

    Args:
        information_per_bit: Mutual information per coded bit, from 0 to 1.
    """
    return float(
        np.interp(
            2 * information_per_bit, np.r_[0, _build_information_table(1)], np.r_[0, SINR_GRID]
        )
    )


def _compute_net_information(sinr: np.ndarray) -> np.ndarray:
    """Compute each constellation's capacity minus the code gap, [MAX_BITS_PER_AXIS, ...]."""
    bits = np.arange(1, MAX_BITS_PER_AXIS + 1).reshape(-1, *[1] * sinr.ndim)
    return compute_bicm_capacity(bits, sinr) - 2 * bits * CODE_GAP


@functools.cache
def _compute_concave_hull() -> tuple[np.ndarray, np.ndarray]:
    """Compute the vertex SINRs and slopes of the maximum net information's concave hull."""
    sinrs = np.r_[0, SINR_GRID]
    net = np.r_[0, _compute_net_information(SINR_GRID).max(0)]
    vertices = [0]
    slopes = []
    while (index := vertices[-1]) < net.argmax():
        secant_slopes = (net[index + 1 :] - net[index]) / (sinrs[index + 1 :] - sinrs[index])
        vertices.append(index + 1 + int(secant_slopes.argmax()))
        slopes.append(secant_slopes.max())
    return sinrs[vertices], np.array(slopes)


@functools.cache
def _concatenate_information_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the shifted log SINRs and the information of every constellation, from 0 bits up."""
    orders = np.arange(MAX_BITS_PER_AXIS + 1)
    tables = [np.zeros_like(SINR_GRID), *map(_build_information_table, orders[1:].tolist())]
    return (np.log(SINR_GRID) + _TABLE_SPACING * orders[:, None]).ravel(), np.concatenate(tables)


@functools.cache
def _build_information_table(bits: int) -> np.ndarray:
    """Tabulate the demapper's information at SINR_GRID by Gauss-Hermite quadrature."""
    labels = (np.arange(1 << bits)[:, None] >> np.arange(bits) & 1).astype(np.uint8)
    nodes, weights = np.polynomial.hermite.hermgauss(24)
    noise = 1 / SINR_GRID[:, None, None]
    received = modulate_pam(labels)[:, None] + np.sqrt(noise) * nodes  # [SINRs, labels, nodes]
    signed_llrs = demodulate_pam(received, noise, bits) * (1 - 2.0 * labels[:, None])
    conditional_entropy = (
        np.logaddexp(0, -signed_llrs).sum(-1).mean(1) @ weights / weights.sum() / np.log(2)
    )
    return 2 * (bits - conditional_entropy)
