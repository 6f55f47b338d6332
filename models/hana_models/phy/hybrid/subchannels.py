"""The blocks and streams of each frame as one vector of real symbols, strongest subchannel first.

Shapes use B frames of K blocks, m streams, C = K m subchannels and S real symbols. S and the FFT
size depend only on the layout, so a frame's rounding does not depend on the rest of its batch.
"""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.sequences import SequenceId, generate_prbs

COLUMN_ALIGNMENT = 16
"""Rows are padded to whole SIMD vectors, as a scalar tail rounds complex products differently."""
MAX_DENSE_DFT_WIDTH = 96
"""Longest padded row for which a product with the DFT matrix is faster than two FFTs."""


class Subchannels:
    """The mapping between real symbols [B, S] and a span of columns in each block [B, K, m, L].

    A subchannel's real symbols get pseudorandom signs and a DFT, which leaves white noise
    unchanged. The frame is then noise-like for any image, with few peaks for an amplifier to clip.
    """

    def __init__(
        self, starts: np.ndarray, lengths: np.ndarray, sinr: np.ndarray, max_length: int
    ) -> None:
        """Sort the subchannels by SINR. Idle ones come last, and have no real symbols.

        Args:
            starts: The first column of each block's span, [B, K].
            lengths: The columns in each block's span, which may be 0, [B, K].
            sinr: Linear SINRs at equal powers within a block, [B, K, m]. 0 marks an idle stream.
            max_length: An upper bound on `lengths` that is the same for any batch.
        """
        frame_count, _, stream_count = sinr.shape
        self._starts = starts[..., None, None]
        self._lengths = lengths[..., None, None]
        # The last column is always padding.
        self._width = COLUMN_ALIGNMENT * (max_length // COLUMN_ALIGNMENT + 1)
        self._shape = sinr.shape
        # Rounded, so that subchannels which are equal in theory sort alike on every machine.
        strength = (sinr * (lengths > 0)[..., None]).reshape(frame_count, -1).astype(np.float32)
        order = (-strength).argsort(kind="stable")
        # [B, C]: flat indices into [B, K, m]
        self._stream_indices = order + order.shape[1] * np.arange(frame_count)[:, None]
        self.sinr = strength.take(self._stream_indices).astype(float)  # [B, C], descending
        self.real_symbol_counts = (  # [B, C]
            2 * lengths.take(self._stream_indices // stream_count) * (self.sinr > 0)
        )
        self.complex_symbol_counts = stream_count * lengths.sum(1)  # [B]: includes idle streams
        self.max_real_symbol_count = 2 * order.shape[1] * max_length  # S

        # [B, K, m, 1]: each stream's first real symbol. A row of 2 x width symbols starts there,
        # of which the DFT discards those beyond the span. Idle streams get zeros after the S.
        counts = self.real_symbol_counts
        self._first_symbols = np.empty((*sinr.shape, 1), np.int64)
        self._first_symbols.put(
            self._stream_indices,
            np.where(counts > 0, counts.cumsum(1) - counts, self.max_real_symbol_count),
        )

    def modulate_symbols(self, real_symbols: Tensor, offset: float = 0.0) -> Tensor:
        """Map real symbols to symbols of the same power. `pad_spans` moves them into the blocks.

        Args:
            real_symbols: The symbols of all subchannels, [B, at most S]. Padding is ignored.
            offset: Added to every complex symbol of the spans.

        Returns:
            Complex [B, K, m, padded length], with each span at the start and zeros after it.
        """
        device = real_symbols.device
        symbol_count = real_symbols.shape[1]
        signs = _generate_signs(self.max_real_symbol_count, math.sqrt(0.5))[:symbol_count]
        padding = self.max_real_symbol_count - symbol_count + 2 * self._width
        padded = F.pad(real_symbols * copy_to_device(signs, device), (0, padding))
        reals = padded.gather(1, self._index_rows(device))
        spectra = torch.view_as_complex(reals.view(*self._shape, -1, 2))
        symbols = _apply_dft(spectra, self._lengths, inverse=True)
        if not offset:
            return symbols
        offsets = np.complex64(offset) * (np.arange(self._width) < self._lengths)
        return symbols.add_(copy_to_device(offsets, device))

    def pad_spans(self, symbols: Tensor, column_count: int) -> Tensor:
        """Move each span to its columns of otherwise empty blocks, [B, K, m, column_count].

        Args:
            symbols: The result of `modulate_symbols`.
            column_count: The columns of a block to return, at least to the end of every span.
        """
        columns = np.arange(column_count) - self._starts
        last = self._width - 1
        return _gather_columns(symbols, np.where((columns < 0) | (columns > last), last, columns))

    def demodulate_symbols(self, y: Tensor, equalizer: Tensor) -> Tensor:
        """Equalize the spans and return their real symbols [B, S], with zeros as padding.

        Args:
            y: The whole received frames, [B, K, m, L].
            equalizer: The equalizer matrices, [B, K, m, m].
        """
        columns = np.minimum(self._starts + np.arange(self._width), y.shape[-1] - 1)
        symbols = copy_to_device(equalizer.to(y.dtype), y.device) @ _gather_columns(y, columns)
        # Idle streams add their noise after the S symbols, and the rest of any other row is 0.
        reals = torch.view_as_real(_apply_dft(symbols, self._lengths)).flatten(1)
        symbol_count = self.max_real_symbol_count
        padded = reals.new_zeros(reals.shape[0], symbol_count + 2 * self._width)
        padded.scatter_add_(1, self._index_rows(y.device), reals)
        signs = _generate_signs(symbol_count, math.sqrt(2))
        return padded[:, :symbol_count] * copy_to_device(signs, y.device)

    def compute_stream_powers(self, energies: np.ndarray) -> np.ndarray:
        """Compute each stream's power, [B, K, m], normalized to use the spans' whole energy.

        Args:
            energies: The relative energy of each subchannel, [B, C].
        """
        scales = 2 * self.complex_symbol_counts / energies.sum(1)
        powers = np.empty(energies.size)
        powers[self._stream_indices] = (
            energies * scales[:, None] / np.maximum(self.real_symbol_counts, 1)
        )
        return powers.reshape(self._shape)

    def gather_stream_values(self, values: Tensor) -> Tensor:
        """Reorder per-stream values to per-subchannel values, [B, C].

        Args:
            values: One value for each stream on the host, [B, K, m].
        """
        return values.take(torch.from_numpy(self._stream_indices))

    def _index_rows(self, device: torch.device) -> Tensor:
        """Index the real symbols of each stream's padded row, [B, K m 2 width]."""
        first_symbols = copy_to_device(self._first_symbols, device)
        return (first_symbols + torch.arange(2 * self._width, device=device)).flatten(1)


@functools.lru_cache(maxsize=8)
def _generate_signs(count: int, amplitude: float) -> np.ndarray:
    """Generate the real symbols' pseudorandom signs, times `amplitude`, float32 [count]."""
    return np.float32(amplitude) * (1 - 2 * generate_prbs(count, SequenceId.SIGNS).view(np.int8))


def _gather_columns(blocks: Tensor, columns: np.ndarray) -> Tensor:
    """Gather the `columns` [B, K, 1, n] of `blocks` [B, K, m, L]."""
    indices = copy_to_device(columns, blocks.device)
    return blocks.gather(-1, indices.expand(*blocks.shape[:-1], -1))


def _apply_dft(rows: Tensor, lengths: np.ndarray, inverse: bool = False) -> Tensor:
    """Apply an orthonormal DFT to the first `lengths` [B, K, 1, 1] values of `rows`; zero the rest.

    For long rows, Bluestein's algorithm turns a DFT of any length into a convolution with a chirp,
    so one FFT size serves all the lengths.
    """
    width = rows.shape[-1]
    if width <= MAX_DENSE_DFT_WIDTH:
        matrices = np.array([_build_dft_matrix(n, width, inverse) for n in lengths.flat])
        products = rows.flatten(0, 1).bmm(copy_to_device(matrices, rows.device))
        return products.view(rows.shape)
    distinct_lengths = sorted(set(lengths.ravel().tolist()))
    table = _compute_chirps(tuple(distinct_lengths), width)
    selected = table[np.searchsorted(distinct_lengths, lengths[..., 0])]
    factors = copy_to_device(selected.conj() if inverse else selected, rows.device)
    chirps, kernels = factors.split_with_sizes([width, table.shape[1] - width], -1)
    spectra = torch.fft.fft(rows * chirps, kernels.shape[-1])
    return torch.fft.ifft(spectra.mul_(kernels))[..., :width] * chirps


@functools.lru_cache(maxsize=128)
def _build_dft_matrix(length: int, width: int, inverse: bool) -> np.ndarray:
    """Build the orthonormal DFT or inverse DFT of `length`, zero-padded to [width, width]."""
    matrix = np.zeros((width, width), np.complex64)
    if length:
        matrix[:length, :length] = np.fft.fft(np.eye(length), norm="ortho")
    return matrix.conj() if inverse else matrix


@functools.lru_cache(maxsize=4)
def _compute_chirps(lengths: tuple[int, ...], width: int) -> np.ndarray:
    """Compute, for each DFT length, its chirp [width] followed by its kernel's spectrum."""
    size = min(factor * 2 ** math.ceil(math.log2(2 * width / factor)) for factor in (2, 3))
    indices = np.arange(width)
    periods = np.maximum(lengths, 1)[:, None]
    phases = (np.pi / periods * (indices**2 % (2 * periods))).astype(np.float32)
    conjugates = (np.cos(phases) + 1j * np.sin(phases)) * (indices < np.array(lengths)[:, None])
    kernels = np.zeros((len(lengths), size), np.complex64)
    kernels[:, :width] = conjugates / np.sqrt(periods)
    kernels[:, -1:-width:-1] = kernels[:, 1:width]
    return np.concatenate(
        [conjugates.conj(), np.fft.fft(kernels.astype(complex))], 1, dtype=np.complex64
    )
