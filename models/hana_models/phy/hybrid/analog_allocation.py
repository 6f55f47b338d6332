"""The analog part of a frame: which coefficients are sent, on which symbols, at what power.

A subchannel is one stream of one block, and a real symbol is one real channel use of it. Real
symbols are ordered by subchannel, strongest first, and the largest coefficients take the first
ones. Some use a 2:1 Shannon-Kotelnikov (SK) mapping to carry one extra, superposed coefficient.

Planning operates on runs of real symbols that share a variance index and a subchannel. There are a
few hundred runs at any image size, and only the device expands them to symbols. Shapes use B
frames, C subchannels, S real symbols, and at most W sent coefficients in a frame.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hana_models.phy.device_arrays import RunExpander, copy_to_device
from hana_models.phy.hybrid.sk_mapping import SkMapper, select_sk_mappings
from hana_models.phy.hybrid.variance_codebook import VARIANCE_CODEBOOK, VARIANCE_CODEBOOK_SIZE
from hana_models.phy.power_allocation import compute_optimal_powers

DESCENDING_VARIANCES = VARIANCE_CODEBOOK[::-1]
DESCENDING_STDS = np.sqrt(DESCENDING_VARIANCES).astype(np.float32)
TYPICAL_IMAGE_SDR = 60
"""A typical image's signal-to-distortion ratio, linear, which weights an error in the scale."""
MAX_REFERENCE_ENERGY_FRACTION = 0.15
"""Largest fraction of the energy for the amplitude reference, reached on the weakest links."""


class VarianceMaps(Protocol):
    """The quantized variances of B images' coefficients, as coded in their headers."""

    histograms: np.ndarray  # [B, VARIANCE_CODEBOOK_SIZE]: coefficients per variance index

    def select_largest(self, min_variance_indices: np.ndarray, count: int) -> Tensor:
        """List coefficient indices by descending variance index, earliest first on ties.

        Args:
            min_variance_indices: The lowest variance index that is needed of each image, [B].
            count: The number of coefficient indices for each image.

        Returns:
            int64 [B, count], on the coefficients' device. After the coefficients of at least an
            image's `min_variance_indices`, any valid indices may follow.
        """


class SymbolRuns(NamedTuple):
    """Runs of real symbols in order. Every field is [B, runs], and ends in an empty run."""

    sizes: np.ndarray
    subchannel_indices: np.ndarray
    variance_indices: np.ndarray
    powers: np.ndarray  # the expected square of a real symbol; about 1 on average
    gains: np.ndarray  # the amplitude for a coefficient of 1
    quantizer_steps: np.ndarray  # in the coefficient's units; 0 without the SK mapping


class _MappedPairs(NamedTuple):
    """The n coefficient pairs that use the SK mapping."""

    runs: RunExpander
    quantized_indices: Tensor  # [n]: flat indices into [B, W]
    superposed_indices: Tensor
    superposed_stds: Tensor  # [n]: the prior standard deviations


@dataclass(frozen=True)
class AnalogAllocation:
    """The analog allocation of a batch, which both ends derive from the headers and the CSI."""

    # [B, W]: the coefficient of each real symbol, then the superposed ones, then padding
    coefficient_indices: Tensor
    sent_counts: list[int]  # each frame's `coefficient_indices` before the padding
    runs: SymbolRuns
    sk_mapper: SkMapper
    variance_histograms: np.ndarray  # [B, VARIANCE_CODEBOOK_SIZE]: coefficients per index
    superposed_histograms: np.ndarray  # the same, counting only the superposed coefficients
    reference_amplitudes: np.ndarray  # [B]: a first symbol that conveys the scale; 0 with a header

    def modulate(self, coefficients: Tensor, symbol_count: int) -> Tensor:
        """Map coefficients to real symbols [B, S] of mean power near 1, followed by zeros.

        Args:
            coefficients: All of each image's coefficients, [B, n].
            symbol_count: S, at least the real symbols of any frame.
        """
        batch_size, width = self.coefficient_indices.shape
        values = coefficients.gather(1, self.coefficient_indices).view(-1)
        pairs = self._find_pairs()
        steps = pairs.runs.repeat_values(self.runs.quantizer_steps.astype(np.float32))
        mapped = self.sk_mapper.map_pairs(
            values.index_select(0, pairs.quantized_indices) / steps,
            values.index_select(0, pairs.superposed_indices) / pairs.superposed_stds,
        )
        gains = (self.runs.gains * (self.runs.sizes > 0)).astype(np.float32)
        symbols = values.scatter(0, pairs.quantized_indices, mapped * steps)
        symbols.mul_(self._expand_runs().repeat_values(gains))
        symbols = F.pad(symbols.view(batch_size, width), (0, symbol_count - width))
        if self.reference_amplitudes.any():
            references = self._copy_references()
            return torch.cat([references, symbols[:, :-1]], 1).where(references > 0, symbols)
        return symbols

    def demodulate(self, real_symbols: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the LMMSE estimates of the transmitted coefficients.

        Args:
            real_symbols: Unbiased received symbols, [B, S].
            noise: Error variance of each subchannel, on the host, [B, C].

        Returns:
            For each entry of `coefficient_indices`, its estimate and its ratio of posterior to
            prior variance, [B, W] each.
        """
        shape = self.coefficient_indices.shape
        if self.reference_amplitudes.any():
            real_symbols = real_symbols.roll(-1, 1).where(self._copy_references() > 0, real_symbols)
        received = F.pad(real_symbols, (0, shape[1] - real_symbols.shape[1])).flatten()

        # The linear estimate has one weight for each run.
        runs = self.runs
        run_variances = VARIANCE_CODEBOOK[runs.variance_indices].astype(np.float32)
        run_gains = runs.gains.astype(np.float32)
        run_noise = noise.gather(1, torch.from_numpy(runs.subchannel_indices)).float()
        run_powers = run_noise + torch.from_numpy(run_variances * run_gains**2)
        symbols = self._expand_runs()
        weights = symbols.repeat_values(torch.from_numpy(run_variances * run_gains) / run_powers)
        ratios = symbols.repeat_values(run_noise / run_powers)

        pairs = self._find_pairs()
        run_steps = runs.quantizer_steps.astype(np.float32)
        steps = pairs.runs.repeat_values(run_steps)
        spacings = pairs.runs.repeat_values(run_steps * run_gains)
        demapped = self.sk_mapper.demap_pairs(
            received.index_select(0, pairs.quantized_indices) / spacings,
            pairs.runs.repeat_values(run_noise) / spacings.square(),
        )
        errors = demapped.quantized_error_variances * steps.square()
        quantized_ratios = errors / (errors + pairs.runs.repeat_values(run_variances))
        quantized = demapped.quantized_coefficients * steps * (1 - quantized_ratios)
        superposed = demapped.superposed_coefficients * pairs.superposed_stds

        estimates = (received * weights).scatter_(0, pairs.quantized_indices, quantized)
        estimates.scatter_(0, pairs.superposed_indices, superposed)
        ratios.scatter_(0, pairs.quantized_indices, quantized_ratios)
        ratios.scatter_(0, pairs.superposed_indices, demapped.superposed_error_variances)
        return estimates.view(shape), ratios.view(shape)

    def compute_error_variances(self, noise: np.ndarray) -> np.ndarray:
        """Compute the mean error variance for each variance index, [B, VARIANCE_CODEBOOK_SIZE].

        Args:
            noise: Error variance of each subchannel, [B, C].
        """
        runs = self.runs
        is_mapped = runs.quantizer_steps > 0
        squared_steps = np.where(is_mapped, runs.quantizer_steps**2, 1)
        noise = noise[np.arange(len(noise))[:, None], runs.subchannel_indices] / runs.gains**2
        quantized_errors, superposed_errors = self.sk_mapper.compute_error_variances(
            noise / squared_steps
        )
        noise = np.where(is_mapped, quantized_errors * squared_steps, noise)
        variance_ratios = noise / (noise + VARIANCE_CODEBOOK[runs.variance_indices])
        mapped_sizes = runs.sizes * is_mapped
        recovered_fractions = (mapped_sizes * (1 - superposed_errors)).sum(1) / np.maximum(
            mapped_sizes.sum(1), 1
        )
        recovered_counts = self._sum_runs(
            runs.variance_indices, runs.sizes * (1 - variance_ratios), VARIANCE_CODEBOOK_SIZE
        )
        recovered_counts += recovered_fractions[:, None] * self.superposed_histograms
        return VARIANCE_CODEBOOK * np.maximum(
            1 - recovered_counts / np.maximum(self.variance_histograms, 1), 1e-12
        )

    def compute_subchannel_energies(self, subchannel_count: int) -> np.ndarray:
        """Compute the expected energy of each subchannel, [B, C].

        Args:
            subchannel_count: C, which includes the subchannels with no coefficient.
        """
        runs = self.runs
        energies = self._sum_runs(
            runs.subchannel_indices, runs.sizes * runs.powers, subchannel_count
        )
        energies[:, 0] += self.reference_amplitudes**2
        return energies

    def _expand_runs(self) -> RunExpander:
        """Expand the runs to flat [B, W]. A frame's last run, which is empty, fills its row."""
        sizes = self.runs.sizes.copy()
        sizes[:, -1] = self.coefficient_indices.shape[1] - sizes.sum(1)
        return RunExpander(sizes, self.coefficient_indices.device)

    def _find_pairs(self) -> _MappedPairs:
        device = self.coefficient_indices.device
        sizes = self.runs.sizes
        pair_counts = sizes * (self.runs.quantizer_steps > 0)
        ends = sizes.cumsum(1) + self.coefficient_indices.shape[1] * np.arange(len(sizes))[:, None]
        runs = RunExpander(pair_counts, device)
        counts = self.superposed_histograms[:, ::-1]
        return _MappedPairs(
            runs,
            runs.concatenate_ranges(ends - sizes),
            runs.concatenate_ranges(ends[:, -1:] + pair_counts.cumsum(1) - pair_counts),
            copy_to_device(DESCENDING_STDS[counts.nonzero()[1]].repeat(counts[counts > 0]), device),
        )

    def _copy_references(self) -> Tensor:
        amplitudes = self.reference_amplitudes[:, None].astype(np.float32)
        return copy_to_device(amplitudes, self.coefficient_indices.device)

    def _sum_runs(self, bins: np.ndarray, values: np.ndarray, bin_count: int) -> np.ndarray:
        """Sum `values` [B, runs] into each frame's `bins` [B, runs], giving [B, bin_count]."""
        flat_bins = (bins + bin_count * np.arange(len(bins))[:, None]).ravel()
        return np.bincount(flat_bins, values.ravel(), len(bins) * bin_count).reshape(-1, bin_count)


def allocate_analog_symbols(
    variance_maps: VarianceMaps,
    sinr: np.ndarray,
    sizes: np.ndarray,
    has_reference: np.ndarray,
) -> AnalogAllocation:
    """Assign coefficients, powers and SK mappings to the real symbols of the subchannels.

    Args:
        variance_maps: The variances of each frame's coefficients.
        sinr: Linear SINRs at unit power, descending, [B, C].
        sizes: Real symbols in each subchannel, [B, C].
        has_reference: Which frames send an amplitude reference, as one with no header must, [B].
    """
    histograms = variance_maps.histograms
    # The count and the total variance of the coefficients above each variance index.
    counts = np.zeros((len(histograms), 1 + VARIANCE_CODEBOOK_SIZE), np.int64)
    counts[:, 1:] = histograms[:, ::-1]
    ranks = counts.cumsum(1)
    energies = np.zeros(counts.shape)
    energies[:, 1:] = (counts[:, 1:] * DESCENDING_VARIANCES).cumsum(1)
    run_sizes, subchannel, run_variance_indices = _split_into_runs(
        ranks, sizes.cumsum(1) - has_reference[:, None]
    )
    variance = VARIANCE_CODEBOOK[run_variance_indices]
    g = sinr[np.arange(len(sinr))[:, None], subchannel]

    powers = compute_optimal_powers(variance, g, run_sizes)
    mappings, is_mapped, powers = select_sk_mappings(
        variance, g, run_sizes, powers, ranks, energies
    )

    # An SK-mapped symbol's noise sets its lattice spacing, and its power the number of levels.
    parameters = np.array([(x.design_noise_std, x.power_overhead) for x in mappings])
    noise_std, power_overhead = parameters.T[..., None]
    spacing = 1 / (noise_std * np.sqrt(g))
    gains = np.sqrt((powers - is_mapped * power_overhead * spacing**2) / variance)
    steps = is_mapped * spacing / gains

    primary_counts = run_sizes.sum(1, keepdims=True)
    pair_counts = (run_sizes * is_mapped).sum(1, keepdims=True)
    sent_counts = primary_counts + pair_counts
    superposed_ranks = np.minimum(np.maximum(ranks[:, ::-1], primary_counts), sent_counts)
    min_variance_indices = VARIANCE_CODEBOOK_SIZE - (ranks < sent_counts).sum(1)
    return AnalogAllocation(
        variance_maps.select_largest(min_variance_indices, int(sent_counts.max())),
        sent_counts.ravel().tolist(),
        SymbolRuns(run_sizes, subchannel, run_variance_indices, powers, gains, steps),
        SkMapper(mappings, pair_counts[:, 0]),
        histograms,
        superposed_ranks[:, :-1] - superposed_ranks[:, 1:],
        _compute_reference_amplitudes(has_reference, sizes, sinr[:, 0]),
    )


def _compute_reference_amplitudes(
    has_reference: np.ndarray, sizes: np.ndarray, sinr: np.ndarray
) -> np.ndarray:
    """Compute the optimal amplitude reference of each frame, from its strongest `sinr` g.

    A reference of energy E costs E / symbol_count of the power, which affects the distortion with
    exponent 0.2, and leaves a relative error of SDR / (g E).
    """
    if not has_reference.any():
        return np.zeros(len(sizes))
    symbol_counts = has_reference * sizes.sum(1)
    energies = np.sqrt(TYPICAL_IMAGE_SDR * symbol_counts / (0.2 * sinr))
    return np.sqrt(np.minimum(energies, MAX_REFERENCE_ENERGY_FRACTION * symbol_counts))


def _split_into_runs(ranks: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the runs' sizes, subchannel indices and variance indices, [B, runs] each.

    A run ends where the variance index changes, at `ranks` [B, n], or the subchannel, at `ends`
    [B, C]. Padding repeats a frame's first run with a size of 0, at least once.
    """
    frames = np.arange(len(ranks))[:, None]
    edges = np.minimum(np.concatenate([ranks, ends], 1), np.minimum(ranks[:, -1:], ends[:, -1:]))
    edge_order = edges.argsort(kind="stable")
    edges = edges[frames, edge_order]
    sizes = edges[:, 1:] - edges[:, :-1]
    # Move the nonempty intervals between the edges to the front.
    run_count = (sizes > 0).sum(1).max()
    intervals = (sizes == 0).argsort(kind="stable")[:, : run_count + 1]
    sizes = sizes[frames, intervals]
    intervals = np.where(sizes > 0, intervals, intervals[:, :1])
    subchannel_indices = (edge_order >= ranks.shape[1]).cumsum(1)[frames, intervals]
    return sizes, subchannel_indices, VARIANCE_CODEBOOK_SIZE - (intervals + 1 - subchannel_indices)
