"""Gray-coded PAM, and unit-power square QAM made of two PAM axes with b bits each."""

import numpy as np

type BitsPerAxis = int | np.ndarray
"""Bits on an axis. An array broadcasts against the amplitudes, and mixes constellations."""


def modulate_pam(bits: np.ndarray, bits_per_axis: BitsPerAxis | None = None) -> np.ndarray:
    """Map bits to PAM amplitudes [...] of mean power 1/2.

    Args:
        bits: The bits, uint8 [..., b], most protected first.
        bits_per_axis: How many leading bits each amplitude uses. None uses all b.
    """
    max_bits = bits.shape[-1]
    bits_per_axis = max_bits if bits_per_axis is None else bits_per_axis
    binary_digit = bits[..., 0]
    index = binary_digit.astype(np.uint8)
    for bit in range(1, max_bits):
        binary_digit = binary_digit ^ bits[..., bit]
        index = index + index + binary_digit
    index = index >> np.asarray(max_bits - bits_per_axis, np.uint8)
    return ((1 << bits_per_axis) - 1 - 2.0 * index) * _compute_half_spacing(bits_per_axis)


def demodulate_pam(
    amplitudes: np.ndarray, noise: np.ndarray | float, bits_per_axis: BitsPerAxis
) -> np.ndarray:
    """Compute max-log likelihood ratios of PAM amplitudes.

    Gray labels are symmetric about each bit's decision boundary, so reflecting the axis there turns
    the next bit into a sign. The cost is linear in b, whereas exhaustive search is exponential.

    Args:
        amplitudes: Unbiased received amplitudes, [...].
        noise: Error variance of the complex symbol, broadcast against `amplitudes`.
        bits_per_axis: Bits in each amplitude.

    Returns:
        float32 [..., b]. Positive values favor 0. Entries beyond an amplitude's own bit count are
        undefined.
    """
    half_spacing = _compute_half_spacing(bits_per_axis)
    x = (amplitudes / half_spacing).astype(np.float32)  # the points are now the odd integers
    weight = np.asarray(4 * half_spacing**2 / noise, np.float32)
    points_per_side = np.asarray(1 << bits_per_axis, np.float32)
    llrs = np.empty((np.max(bits_per_axis), *x.shape), np.float32)
    for bit in range(len(llrs)):
        points_per_side = points_per_side / 2
        magnitude = np.abs(x)
        # The nearest point is at 2 rank - 1.
        rank = np.minimum(np.floor(magnitude / 2) + 1, points_per_side)
        # ((magnitude + 1)² - (magnitude - nearest)²) / 4; the nearest opposite point is at -1.
        llrs[bit] = np.copysign(rank * (magnitude + 1 - rank), x) * weight
        x = magnitude - points_per_side
    return llrs.transpose(*range(1, llrs.ndim), 0)


def modulate_qam(bits: np.ndarray, bits_per_axis: BitsPerAxis | None = None) -> np.ndarray:
    """Map bits to complex QAM symbols [...] of unit power.

    Args:
        bits: The bits of the I and Q axes, [..., 2, b].
        bits_per_axis: As in `modulate_pam`, broadcast against [..., 2].
    """
    amplitudes = modulate_pam(bits, bits_per_axis)
    return amplitudes[..., 0] + 1j * amplitudes[..., 1]


def demodulate_qam(
    symbols: np.ndarray, noise_variances: np.ndarray, powers: np.ndarray, bits_per_axis: BitsPerAxis
) -> np.ndarray:
    """Compute the log-likelihood ratios [..., 2, b] of QAM symbols.

    Args:
        symbols: Unbiased complex symbols, [...].
        noise_variances: Error variances, broadcast against `symbols`.
        powers: Transmit powers, broadcast against `symbols`.
        bits_per_axis: Bits on each axis, broadcast against [..., 2].
    """
    normalized = symbols / np.sqrt(powers)
    amplitudes = np.stack([normalized.real, normalized.imag], -1)
    return demodulate_pam(amplitudes, (noise_variances / powers)[..., None], bits_per_axis)


def _compute_half_spacing(bits_per_axis: BitsPerAxis) -> np.ndarray:
    return np.asarray(np.sqrt(1.5 / ((1 << 2 * bits_per_axis) - 1)))
