"""Reception of hybrid frames: first their headers, then their coefficients or base layers.

Shapes use B frames of K blocks, m streams, d columns, and L columns in the longest block.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.phy.hybrid.analog_allocation import AnalogAllocation, VarianceMaps
from hana_models.phy.hybrid.frame import SCALE_BYTES, HybridFrames
from hana_models.phy.hybrid.planning import VARIATION_MARGIN

MIN_REFERENCE_SCALE = 0.05
"""Lower bound on the estimated scale. Saturated noise has about 0.2; less is channel noise."""


class CoefficientEstimate(NamedTuple):
    """The receiver's linear estimate of the coefficients that were sent of one image."""

    coefficient_indices: Tensor  # the indices of the transmitted coefficients
    values: Tensor
    posterior_variance_ratios: Tensor  # each one's posterior over prior variance
    error_variances: np.ndarray  # the mean error variance for each variance index


@dataclass(frozen=True)
class HybridReception:
    """Received frames, with the result of decoding their headers."""

    frames: HybridFrames
    y: Tensor  # [B, K, m, L]
    payloads: list[bytes | None]  # None if the header was lost or the frame has none

    @functools.cached_property
    def headers(self) -> list[bytes | None]:
        return [None if payload is None else payload[SCALE_BYTES:] for payload in self.payloads]

    def select_frames(self, indices: list[int]) -> HybridReception:
        """Return a part of the batch.

        Args:
            indices: Ascending frame indices, at least one.
        """
        if len(indices) == len(self.payloads):
            return self
        payloads = [self.payloads[index] for index in indices]
        return HybridReception(self.frames.select_frames(indices), self.y[indices], payloads)

    def estimate_coefficients(self, variance_maps: VarianceMaps) -> list[CoefficientEstimate]:
        """Re-estimate the channels from the pilots and headers, and equalize the analog columns.

        No frame may have lost its header.

        Args:
            variance_maps: The coefficient variances that the transmitter used for each image.
        """
        frames = self.frames
        known_symbols = frames.build_known_symbols(self.payloads)
        subchannels, allocation = frames.allocate_analog_part(variance_maps, self.headers)
        powers = subchannels.compute_stream_powers(
            allocation.compute_subchannel_energies(subchannels.sinr.shape[1])
        )
        noise_floor = frames.statistics.compute_variation_noise(powers)
        equalizer, noise = frames.estimate_channel(self.y, known_symbols).compute_equalizer(
            powers, noise_floor
        )
        real_symbols = subchannels.demodulate_symbols(self.y, equalizer)
        noise = subchannels.gather_stream_values(noise)
        amplitudes = frames.compute_analog_amplitudes(self.payloads, known_symbols, subchannels)
        scales = torch.from_numpy(amplitudes[:, None].astype(np.float32))
        references = allocation.reference_amplitudes[:, None]
        if references.any():
            divisors = torch.from_numpy(np.where(references > 0, references, 1)).float()
            measured = (real_symbols[:, :1].cpu() / divisors).clamp_min(MIN_REFERENCE_SCALE)
            scales = measured.where(torch.from_numpy(references > 0), scales)
        return estimate_coefficients(
            allocation,
            real_symbols / copy_to_device(scales, self.y.device),
            noise / scales.square(),
        )

    def decode_base_layers(self) -> Tensor:
        """Estimate the superblock means [B, rows, columns, 3]. Each frame needs a header codec."""
        estimate = self.frames.estimate_channel(self.y, self.frames.pilot_symbols)
        return self.frames.base_layer.demodulate(self.y, estimate)


def receive_hybrid_frames(frames: HybridFrames, z_hat: Tensor) -> HybridReception:
    """Split received frames into blocks and decode their headers.

    Args:
        frames: The frames as both ends plan them.
        z_hat: The combined signals [B, m, d], each at any scale if its frame has pilots.
    """
    y = frames.blocks.split_frame(z_hat)
    payloads: list[bytes | None] = [None] * len(frames.allocations)
    if frames.header_indices:
        for index, payload in zip(frames.header_indices, _decode_payloads(frames, y), strict=True):
            payloads[index] = payload
    return HybridReception(frames, y, payloads)


def estimate_coefficients(
    allocation: AnalogAllocation, real_symbols: Tensor, noise: Tensor
) -> list[CoefficientEstimate]:
    """Compute the LMMSE estimate of each frame's transmitted coefficients.

    Args:
        allocation: The frames' analog allocation.
        real_symbols: Unbiased received symbols at the allocation's scale, [B, real symbols].
        noise: Error variance of each subchannel, on the host, [B, subchannels].
    """
    width = allocation.coefficient_indices.shape[1]
    sizes = [size for count in allocation.sent_counts for size in (count, width - count)]
    tensors = (allocation.coefficient_indices, *allocation.demodulate(real_symbols, noise))
    indices, values, ratios = (tensor.view(-1).split_with_sizes(sizes)[::2] for tensor in tensors)
    errors = allocation.compute_error_variances(noise.detach().numpy())
    return list(map(CoefficientEstimate, indices, values, ratios, errors, strict=True))


def _decode_payloads(frames: HybridFrames, y: Tensor) -> list[bytes | None]:
    """Decode the packets in `y` [B, K, m, L] of the frames that have a header codec."""
    modem = frames.header_modem
    host_columns = y.detach()[..., : modem.max_end].cpu().numpy(force=True)
    columns = torch.from_numpy(host_columns[frames.header_indices])
    frames = frames.select_frames(frames.header_indices)
    full_blocks = slice(frames.allocations[0].full_block_count)
    estimate = frames.estimate_channel(columns, frames.pilot_symbols).select_blocks(full_blocks)
    noise_floor = frames.statistics.compute_variation_noise(modem.powers) * VARIATION_MARGIN
    symbols, noise = estimate.equalize_streams(columns[:, full_blocks], modem.powers, noise_floor)
    return modem.demodulate_payloads(symbols.numpy(), noise.numpy())
