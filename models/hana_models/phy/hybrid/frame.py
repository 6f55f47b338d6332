"""The hybrid frames that `planning` allocates, and their modulation. `reception` inverts it.

A frame is complex [m, d] with a mean power of 1, and consists of K blocks, [K, m, L]. A batch of B
frames has one layout, but each has its own pilots and header length. See docs/frame.md.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hana_channel.mimo import Csi
from hana_models.phy.blocks import FrameBlocks
from hana_models.phy.channel_estimation import ChannelEstimate, estimate_channel
from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.analog_allocation import (
    AnalogAllocation,
    VarianceMaps,
    allocate_analog_symbols,
)
from hana_models.phy.hybrid.base_layer import AnalogBaseLayer
from hana_models.phy.hybrid.header_packet import HeaderModem
from hana_models.phy.hybrid.planning import (
    FrameAllocation,
    FrameRequirements,
    allocate_frames,
)
from hana_models.phy.hybrid.subchannels import Subchannels
from hana_models.phy.pilots import generate_pilot_symbols
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.scheme import Layout

SCALE_BYTES = 2
"""Size of the header's first field: the scale factor that normalized the analog power."""
SCALE_STEPS_PER_OCTAVE = 2048
MIN_LOG2_SCALE = -12
"""Range of the scale's quantizer. Rounding down leaves at most 0.07% of the power unused."""
DITHER = 1e-5
"""Added to every analog symbol, so that even a flat image can be brought to full power."""
PLAN_CACHE_SIZE = 4
"""Batches whose plans are kept, so that a receiver in the same process reuses its transmitter's."""


@dataclass(frozen=True)
class HybridFrames:
    """The hybrid frames of B images of `superblock_rows` x `superblock_columns` superblocks."""

    allocations: list[FrameAllocation]
    statistics: StreamStatistics  # as a batch
    blocks: FrameBlocks
    superblock_rows: int
    superblock_columns: int

    @property
    def header_capacities_bytes(self) -> list[int]:
        """The maximum header size of each frame, which is 0 if it has no header codec."""
        codecs = (plan.header_codec for plan in self.allocations)
        return [codec.payload_capacity_bytes - SCALE_BYTES if codec else 0 for codec in codecs]

    def select_frames(self, indices: list[int]) -> HybridFrames:
        """Return a part of the batch.

        Args:
            indices: Ascending frame indices, at least one.
        """
        if len(indices) == len(self.allocations):
            return self
        return replace(
            self,
            allocations=[self.allocations[index] for index in indices],
            statistics=self.statistics.select_frames(np.array(indices)),
        )

    def modulate_frames(
        self,
        headers: Sequence[bytes],
        variance_maps: VarianceMaps,
        coefficients: Tensor,
        means: Tensor,
    ) -> Tensor:
        """Build the frames, complex [B, m, d].

        Args:
            headers: Each image's side information. It is omitted if the frame has no header codec.
            variance_maps: The coefficient variances that `headers` describe.
            coefficients: Each image's coefficients, [B, n]. Only a few percent are sent.
            means: The superblock means for the base layers, [B, rows, columns, 3].
        """
        subchannels, allocation = self.allocate_analog_part(variance_maps, headers)
        real_symbols = allocation.modulate(coefficients, subchannels.max_real_symbol_count)
        analog = subchannels.modulate_symbols(real_symbols, DITHER)
        # One sum per row: a longer sum's order would depend on the batch and the thread count.
        row_energies = torch.view_as_real(analog.detach()).square().sum((3, 4))
        energies = row_energies.cpu().numpy().sum((1, 2), float)
        scales = np.sqrt(subchannels.complex_symbol_counts / energies)
        payloads: list[bytes | None] = [None] * len(headers)
        for index in self.header_indices:
            payloads[index] = _encode_scale(scales[index]) + headers[index]

        known_symbols = self.build_known_symbols(payloads)
        amplitudes = self.compute_analog_amplitudes(payloads, known_symbols, subchannels, scales)
        analog *= copy_to_device(
            amplitudes.astype(np.complex64)[:, None, None, None], analog.device
        )
        blocks = subchannels.pad_spans(analog, self.blocks.max_length)
        blocks[..., : known_symbols.shape[-1]].add_(
            copy_to_device(known_symbols.astype(np.complex64), blocks.device)
        )
        if len(self.header_indices) == len(blocks):
            base_layers = self.base_layer.modulate(means)
            blocks[..., : base_layers.shape[-1]].add_(base_layers)
        elif self.header_indices:
            base_layers = self.base_layer.modulate(means[self.header_indices])
            blocks[self.header_indices, ..., : base_layers.shape[-1]] += base_layers
        return self.blocks.join_blocks(blocks)

    def build_known_symbols(self, payloads: Sequence[bytes | None]) -> np.ndarray:
        """Build the pilot and header symbols, [B, K, m, c], with zeros in the other columns.

        Args:
            payloads: Each header packet's payload, or None for a frame that has no header codec.
        """
        pilots = self.pilot_symbols
        if not self.header_indices:
            return pilots
        headers = self.header_modem.modulate_payloads([x for x in payloads if x is not None])
        column_count = max(pilots.shape[-1], headers.shape[-1])
        known_symbols = np.zeros((*pilots.shape[:-1], column_count), complex)
        known_symbols[self.header_indices, : headers.shape[1], :, : headers.shape[-1]] = headers
        known_symbols[..., : pilots.shape[-1]] += pilots
        return known_symbols

    @functools.cached_property
    def pilot_symbols(self) -> np.ndarray:
        """The pilots, [B, K, m, c], with zeros after each frame's own."""
        active_streams = np.array([plan.active_streams for plan in self.allocations])
        pilots = generate_pilot_symbols(active_streams, self._pilot_counts[:, None, None, None])
        # The last block may be shorter than the pilots.
        pilots[:, -1, :, self.blocks.lengths[-1] :] = 0
        return pilots

    @functools.cached_property
    def base_layer(self) -> AnalogBaseLayer:
        """The base layers of the frames that have a header codec."""
        allocations = [self.allocations[index] for index in self.header_indices]
        return AnalogBaseLayer(allocations, self.superblock_rows, self.superblock_columns)

    def estimate_channel(self, y: Tensor, known_symbols: np.ndarray) -> ChannelEstimate:
        """Estimate the channels. A frame without pilots gets its CSI, and its header is ignored.

        Args:
            y: The received blocks, [B, K, m, at least c].
            known_symbols: `pilot_symbols`, or the result of `build_known_symbols`, [B, K, m, c].
        """
        if not self._pilot_counts.all():
            known_symbols = known_symbols * (self._pilot_counts > 0)[:, None, None, None]
        # Otherwise few known columns would fit the variation within a block as a constant error.
        prior = self.statistics.with_variation_as_noise()
        return estimate_channel(prior, known_symbols, y[..., : known_symbols.shape[-1]])

    def allocate_analog_part(
        self,
        variance_maps: VarianceMaps,
        headers: Sequence[bytes | None],
    ) -> tuple[Subchannels, AnalogAllocation]:
        """Return the analog columns' subchannels and the allocation of coefficients to them.

        Args:
            variance_maps: Each image's coefficient variances.
            headers: Each image's side information, whose size decides where the columns start.
        """
        header_ends = [
            plan.base_layer_length + plan.header_codec.get_packet_length(SCALE_BYTES + len(header))
            if plan.header_codec and header is not None
            else 0
            for plan, header in zip(self.allocations, headers, strict=True)
        ]
        is_full = self.blocks.lengths == self.blocks.max_length
        starts = self._pilot_counts[:, None] + np.array(header_ends)[:, None] * is_full
        subchannels = Subchannels(
            starts,
            np.maximum(self.blocks.lengths - starts, 0),
            np.array([plan.sinr for plan in self.allocations]),
            self.blocks.max_length,
        )
        has_reference = np.array([plan.header_codec is None for plan in self.allocations])
        return subchannels, allocate_analog_symbols(
            variance_maps, subchannels.sinr, subchannels.real_symbol_counts, has_reference
        )

    def compute_analog_amplitudes(
        self,
        payloads: Sequence[bytes | None],
        known_symbols: np.ndarray,
        subchannels: Subchannels,
        default_scales: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """Compute the factor [B] that the transmitter applies to the analog columns.

        It is the scale in the payload, corrected for the header's deviation from unit power.

        Args:
            payloads: Each header packet's payload, or None for a frame that has no header codec.
            known_symbols: The pilot and header symbols, [B, K, m, c].
            subchannels: The analog columns.
            default_scales: The scales of frames that have no payload, [B].
        """
        scales = np.full(len(payloads), default_scales)
        scales[self.header_indices] = [_decode_scale(x) for x in payloads if x is not None]
        base_layer_energies = np.array(
            [
                x.full_block_count * x.base_layer_length * x.base_layer_power
                for x in self.allocations
            ]
        )
        energies = self.statistics.stream_count * (self.blocks.lengths.sum() - base_layer_energies)
        energies -= np.square(known_symbols.view(float)).sum((1, 2, 3))
        return scales * np.sqrt(energies / subchannels.complex_symbol_counts)

    @functools.cached_property
    def _pilot_counts(self) -> np.ndarray:
        return np.array([plan.pilot_count for plan in self.allocations])

    @functools.cached_property
    def header_indices(self) -> list[int]:
        """The indices of the frames that have a header codec, and therefore a base layer."""
        return [index for index, plan in enumerate(self.allocations) if plan.header_codec]

    @functools.cached_property
    def header_modem(self) -> HeaderModem:
        """The modem of the frames that have a header codec."""
        codecs = [plan.header_codec for plan in self.allocations if plan.header_codec]
        starts = self._pilot_counts + [plan.base_layer_length for plan in self.allocations]
        return HeaderModem(codecs, starts[self.header_indices])


def plan_hybrid_frames(
    csi: Csi, layout: Layout, requirements: FrameRequirements, grid_shape: tuple[int, int]
) -> HybridFrames:
    """Plan a batch's frames. The latest plans are cached by the values of the arguments.

    Args:
        csi: The CSI of B frames.
        layout: The frames' layout.
        requirements: The header and base layer sizes for the image size.
        grid_shape: The superblock rows and columns of an image.
    """
    variances = (csi.error_variance, csi.noise_variance, csi.variation_variance)
    rows = zip(*(x.tolist() for x in variances), csi.s.flatten(1).tolist(), strict=True)
    return _plan_from_values(
        tuple((error, noise, variation, *s) for error, noise, variation, s in rows),
        (csi.n_tx, csi.n_rx),
        tuple(csi.block_columns(layout.columns)),
        layout,
        requirements,
        grid_shape,
    )


@functools.lru_cache(PLAN_CACHE_SIZE)
def _plan_from_values(
    csi_values: tuple[tuple[float, ...], ...],
    antenna_counts: tuple[int, int],
    block_lengths: tuple[int, ...],
    layout: Layout,
    requirements: FrameRequirements,
    grid_shape: tuple[int, int],
) -> HybridFrames:
    """Plan the frames from each one's three variances and singular values, in `csi_values`."""
    values = np.array(csi_values)
    s = values[:, 3:].reshape(len(values), -1, min(antenna_counts))
    statistics = StreamStatistics.from_spectrum(s, *antenna_counts, *values.T[:3, :, None, None])
    blocks = _get_frame_blocks(block_lengths, layout.avoids_dc)
    allocations = allocate_frames(statistics, blocks.lengths.tolist(), layout.pilots, requirements)
    return HybridFrames(allocations, statistics, blocks, *grid_shape)


@functools.lru_cache(maxsize=16)
def _get_frame_blocks(lengths: tuple[int, ...], is_dc_free: bool) -> FrameBlocks:
    """Share the blocks' tables among all plans of one layout."""
    return FrameBlocks(lengths, is_dc_free)


def _encode_scale(scale: float) -> bytes:
    steps = math.floor((math.log2(scale) - MIN_LOG2_SCALE) * SCALE_STEPS_PER_OCTAVE)
    return min(max(steps, 0), 256**SCALE_BYTES - 1).to_bytes(SCALE_BYTES, "little")


def _decode_scale(payload: bytes) -> float:
    steps = int.from_bytes(payload[:SCALE_BYTES], "little")
    return float(2 ** (steps / SCALE_STEPS_PER_OCTAVE + MIN_LOG2_SCALE))
