"""Modulation and demodulation of one digital frame.

Each block holds pilots, and then one or two stages of QAM. Once the first stage has passed its CRC,
the receiver re-estimates the channel with its symbols as additional pilots. Shapes use K blocks, m
streams, d columns in total and L in the longest block.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.bit_loading import PayloadBitLoading
from hana_models.phy.blocks import FrameBlocks
from hana_models.phy.channel_estimation import estimate_channel
from hana_models.phy.modulation import demodulate_qam, modulate_qam
from hana_models.phy.pilots import generate_pilot_symbols
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.systems.digital.channel_uncertainty import ChannelUncertainty
from hana_models.systems.digital.gain_tracking import compute_column_coordinates, track_stream_gains
from hana_models.systems.digital.transport_block import TransportBlock

QUADRATIC_FRACTION = 0.6
"""Fraction of the interference that is quadratic in the subcarrier offset.

The rest is due to motion and to the channel estimate, and is uniform.
"""


@dataclass(frozen=True)
class DecodingStage:
    """The same range of columns in every block, under one transport block."""

    columns: range
    transport_block: TransportBlock


@dataclass(frozen=True)
class DigitalFrame:
    """A frame that both ends plan from the CSI. With no stages, it carries no payload."""

    uncertainty: ChannelUncertainty
    blocks: FrameBlocks
    pilot_count: int  # in each block
    bit_loading: PayloadBitLoading
    stages: tuple[DecodingStage, ...]
    is_ofdm: bool

    @property
    def stream_statistics(self) -> StreamStatistics:
        return self.uncertainty.stream_statistics

    @property
    def payload_capacity_bytes(self) -> int:
        """The maximum payload size."""
        return sum(stage.transport_block.payload_capacity_bytes for stage in self.stages)

    def modulate_payload(self, payload: bytes) -> Tensor:
        """Encode and modulate a payload to complex64 [m, d], of mean power near 1.

        Args:
            payload: At most `payload_capacity_bytes` bytes.
        """
        symbols = np.ones(
            (*self.bit_loading.bits_per_axis.shape, self.blocks.max_length), np.complex64
        )
        symbols[..., : self.pilot_count] = self._build_pilot_symbols()
        for stage in self.stages:
            stage_payload = payload[: stage.transport_block.payload_capacity_bytes]
            payload = payload[stage.transport_block.payload_capacity_bytes :]
            symbols[..., stage.columns.start : stage.columns.stop] = self._modulate_stage(
                stage, stage_payload
            )
        return self.blocks.join_blocks(torch.from_numpy(symbols))

    def demodulate_payload(self, z_hat: Tensor) -> bytes | None:
        """Decode `payload_capacity_bytes` bytes, returning None if any stage fails its CRC.

        Args:
            z_hat: The combined signal, complex [m, d].
        """
        y = self.blocks.split_frame(z_hat)
        known_symbols = self._build_pilot_symbols()
        payload = b""
        excess = self.uncertainty.compute_excess_noise(self.bit_loading.powers)
        for stage in self.stages:
            estimate = estimate_channel(
                self.stream_statistics, known_symbols, y[..., : stage.columns.start]
            )
            if self.uncertainty.margins.interference_scale:
                # The estimate absorbs the variation at a few pilots, so its residual is too small.
                min_noise = estimate.power_gain * self.uncertainty.white_interference
                estimate = replace(estimate, noise_variance=max(estimate.noise_variance, min_noise))
            equalized = estimate.equalize_streams(
                y[..., : stage.columns.stop], self.bit_loading.powers, excess
            )
            symbols, noise = (tensor.numpy() for tensor in equalized)
            if self.is_ofdm and payload:
                data = known_symbols * (np.arange(stage.columns.start) >= self.pilot_count)
                symbols, noise = track_stream_gains(self.blocks, symbols, noise, data)
            elif self.is_ofdm:
                noise = noise + self.uncertainty.max_drift_variance * self.bit_loading.powers
            noise = noise[..., None] * self._compute_noise_profile(stage)
            llrs = self._compute_llrs(stage, symbols[..., stage.columns.start :], noise)
            stage_payload = stage.transport_block.decode_payload(llrs)
            if stage_payload is None:
                return None
            payload += stage_payload
            if stage is not self.stages[-1]:
                known_symbols = np.concatenate(
                    [known_symbols, self._modulate_stage(stage, stage_payload)], 2
                )
        return payload or None

    def _compute_noise_profile(self, stage: DecodingStage) -> np.ndarray:
        """Compute each column's error variance relative to its block's mean, [K, m, columns].

        The interference grows with the square of a subcarrier's offset from the block's center.
        """
        if not (self.is_ofdm and self.uncertainty.margins.interference_scale):
            return np.ones(len(stage.columns))
        powers = self.bit_loading.powers
        noise = self.stream_statistics.noise_variance + self.uncertainty.compute_excess_noise(
            powers
        )
        fraction = QUADRATIC_FRACTION * self.uncertainty.compute_interference(powers) / noise
        offsets = compute_column_coordinates(self.blocks)[:, 2:, stage.columns]
        return 1 + fraction[..., None] * (offsets**2 - 1)

    def _build_pilot_symbols(self) -> np.ndarray:
        """Build the pilots, complex [K, m, pilot_count], zero beyond a short last block."""
        symbols = generate_pilot_symbols(
            self.stream_statistics.select_active_streams(self.pilot_count), self.pilot_count
        )
        return symbols * self._build_column_mask(range(self.pilot_count))

    def _modulate_stage(self, stage: DecodingStage, stage_payload: bytes) -> np.ndarray:
        """Build a stage's symbols, complex [K, m, columns], zero beyond a short last block."""
        coded = stage.transport_block.encode_payload(stage_payload)
        symbols = np.zeros(
            (*self.bit_loading.bits_per_axis.shape, len(stage.columns)), np.complex64
        )
        for bits, mask, span in self._iterate_constellations(stage):
            symbols[mask] = modulate_qam(coded[span].reshape(-1, 2, bits))
        return symbols * np.sqrt(self.bit_loading.powers[..., None], dtype=np.float32)

    def _compute_llrs(
        self, stage: DecodingStage, symbols: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """Compute LLRs [coded bits] from unbiased `symbols` and their `noise` [K, m, columns]."""
        llrs = np.empty(stage.transport_block.coded_bit_count, np.float32)
        for bits, mask, span in self._iterate_constellations(stage):
            subchannels = np.nonzero(mask)[:2]
            powers = self.bit_loading.powers[subchannels]
            llrs[span] = demodulate_qam(symbols[mask], noise[mask], powers, bits).ravel()
        return llrs

    def _iterate_constellations(
        self, stage: DecodingStage
    ) -> Iterator[tuple[int, np.ndarray, slice]]:
        """Yield each constellation's bits per axis, symbol mask and slice of the coded bits."""
        start = 0
        for bits in sorted(set(self.bit_loading.bits_per_axis.ravel().tolist()) - {0}):
            mask = (self.bit_loading.bits_per_axis[..., None] == bits) & self._build_column_mask(
                stage.columns
            )
            end = start + 2 * bits * int(mask.sum())
            yield bits, mask, slice(start, end)
            start = end

    def _build_column_mask(self, columns: range) -> np.ndarray:
        """Build the mask of the `columns` that exist in each block, bool [K, 1, columns]."""
        return np.arange(columns.start, columns.stop) < self.blocks.lengths[:, None, None]
