"""SwinJSCC: the semantic codec, with one linear layer as the channel codec at each end."""

import math
from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from hana_channel.mimo import Csi, normalise_power
from hana_models.devices import enable_mixed_precision
from hana_models.nn.chunking import apply_in_chunks, apply_in_overlapping_tiles, get_tile_csi
from hana_models.nn.conversions import (
    denormalize_pixels,
    from_patches,
    normalize_pixels,
    pad_to_multiple,
    to_patches,
    to_reals,
    to_symbols,
)
from hana_models.nn.layers import compute_snr_feature
from hana_models.scheme import Decoded, Layout
from hana_models.system import System
from hana_models.systems.paper.semantic_codec import SemanticDecoder, SemanticEncoder, SwinConfig
from hana_models.tiling import ARRAY_GAIN

REFERENCE_AMPLITUDE = 2.5
"""The value of the amplitude reference, from which the receiver estimates the frame's scale."""
REFERENCE_SYMBOL_COUNT = 4
"""The amplitude reference is spread over this many real symbols of each tile."""
MIN_REFERENCE_SCALE = 0.05
"""The estimated scale is clamped to this: it is a divisor, and noise can bring it near zero."""
THUMBNAIL_TILE_SIZE = 32
"""Weights with tiles up to this size process each tile independently."""
WINDOW_PIXELS = 768
"""Photo weights process a large image in windows of this side, which bounds the memory."""
MARGIN_PIXELS = 128
"""Each window includes this much context on every side, which prevents seams."""


class SwinJscc(System):
    """The SwinJSCC system. Its channel codec works tile by tile, so it supports any image size.

    A tile's latent channels are mapped to the streams in order, so the networks can learn to put
    the most important ones on the strongest streams.
    """

    Config: ClassVar[type] = SwinConfig
    antennas: int
    features_per_symbol = 1
    """The number of features per real symbol between the two layers of a channel codec."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__(config)
        self.tile = config.tile
        self.grid_size = config.grid_size
        self.antennas = config.antennas
        self.reals_per_stream = config.reals_per_stream
        self.ratio = self.antennas * self.reals_per_stream / 2 / (3 * config.tile**2)
        self.encoder = SemanticEncoder(config)
        self.decoder = SemanticDecoder(config)
        # The channel encoder (eq. 2) and the channel decoder (eq. 7).
        self.compress = nn.Linear(config.widths[-1], config.latent * self.features_per_symbol)
        self.recover = nn.Linear(config.latent * self.features_per_symbol, config.widths[-1])

    def apply_transmit_adaptor(self, tokens: Tensor, csi: Csi) -> Tensor:
        """Map antenna tokens to real symbols [N, antennas, reals_per_stream].

        Args:
            tokens: Antenna tokens [N, antennas, reals_per_stream * features_per_symbol].
            csi: The CSI of each of the N tiles.
        """
        return tokens

    def apply_receive_adaptor(self, reals: Tensor, csi: Csi) -> Tensor:
        """Map real symbols to antenna tokens [N, antennas, reals_per_stream * features_per_symbol].

        Args:
            reals: Real symbols [N, antennas, reals_per_stream].
            csi: The CSI of each of the N tiles.
        """
        return reals

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        x = normalize_pixels(pad_to_multiple(pictures, self.tile))
        tile_csi = get_tile_csi(csi, layout.columns, self.reals_per_stream // 2)
        with enable_mixed_precision(x.device):
            z_s = self._apply_semantic_network(
                self.encoder, x, tile_csi, self.config.stride, 1
            )  # eq. 1
            features = rearrange(
                self.compress(z_s),  # eq. 2, or eq. 12
                "b (row y) (column x) (channel depth) -> (b row column) (channel y x depth)",
                y=self.grid_size,
                x=self.grid_size,
                depth=self.features_per_symbol,
            )
            tokens = features.unflatten(1, (self.antennas, -1))
            [reals] = apply_in_chunks(
                lambda *chunk: [self.apply_transmit_adaptor(*chunk)], tokens, tile_csi
            )
        streams = rearrange(reals, "(b tile) stream real -> b stream tile real", b=len(x))
        if self.config.reference:
            streams, _ = _set_reference(streams.float(), REFERENCE_AMPLITUDE)
        return normalise_power(to_symbols(streams, self.antennas))

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        streams = to_reals(z_hat).unflatten(2, (-1, self.reals_per_stream))
        tile_csi = get_tile_csi(csi, layout.columns, self.reals_per_stream // 2)
        if self.config.reference:
            streams = self._undo_power_normalization(streams, csi)
        reals = rearrange(streams, "b stream tile real -> (b tile) stream real") / ARRAY_GAIN
        with enable_mixed_precision(z_hat.device):
            [tokens] = apply_in_chunks(
                lambda *chunk: [self.apply_receive_adaptor(*chunk)], reals, tile_csi
            )
            features = rearrange(
                tokens.flatten(1),
                "(b row column) (channel y x depth) -> b (row y) (column x) (channel depth)",
                b=len(z_hat),
                row=math.ceil(layout.height / self.tile),
                y=self.grid_size,
                x=self.grid_size,
                depth=self.features_per_symbol,
            )
            # A strided input takes another kernel, whose rounding would depend on the batch.
            z_s = self.recover(features.contiguous())  # eq. 7, or eq. 17
            x = self._apply_semantic_network(
                self.decoder, z_s, tile_csi, 1, self.config.stride
            )  # eq. 8
        return Decoded(denormalize_pixels(x[:, : layout.height, : layout.width]), z_s)

    def _undo_power_normalization(self, streams: Tensor, csi: Csi) -> Tensor:
        """Rescale `streams` [B, streams, tiles, reals] by the received amplitude reference."""
        streams, reference_amplitude = _set_reference(streams, 0)
        estimated_gain = csi.s[..., 0].reshape(len(reference_amplitude), -1).mean(1)
        gain = (
            estimate_max_singular_value(self.antennas)
            if self.config.steady_gain
            else estimated_gain
        )
        scale = (reference_amplitude / (REFERENCE_AMPLITUDE * gain)).clamp_min(MIN_REFERENCE_SCALE)
        return streams / scale[:, None, None, None]

    def _apply_semantic_network(
        self, network: nn.Module, x: Tensor, tile_csi: Csi, input_scale: int, output_scale: int
    ) -> Tensor:
        """Apply `network` to each tile for thumbnail weights, or to the image for photo weights.

        One position of z_S spans `input_scale` positions of `x` per side, and `output_scale`
        positions of the result.
        """
        if self.tile > THUMBNAIL_TILE_SIZE:
            snr = compute_snr_feature(tile_csi)[:: len(tile_csi.s) // len(x)]
            grid_shape = (x.shape[1] // input_scale, x.shape[2] // input_scale)
            window_size = WINDOW_PIXELS // self.config.stride
            margin = MARGIN_PIXELS // self.config.stride
            return apply_in_overlapping_tiles(
                lambda window: network(window, snr), [x], grid_shape, window_size, margin
            )
        tiles = to_patches(x, self.grid_size * input_scale)
        batch = tiles.reshape(
            -1, self.grid_size * input_scale, self.grid_size * input_scale, x.shape[3]
        )
        [outputs] = apply_in_chunks(
            lambda chunk, chunk_csi: [network(chunk, compute_snr_feature(chunk_csi))],
            batch,
            tile_csi,
        )
        return from_patches(outputs.reshape(*tiles.shape[:3], -1), self.grid_size * output_scale)


def estimate_max_singular_value(antennas: int) -> float:
    """Approximate the mean largest singular value under Rayleigh fading: 7.5 at 16x16.

    Args:
        antennas: The number of antennas at each end.
    """
    return 1.875 * math.sqrt(antennas)


def _set_reference(streams: Tensor, reference_amplitude: float) -> tuple[Tensor, Tensor]:
    """Set the alternating component of the strongest stream's last real symbols in each tile.

    `streams` is [B, streams, tiles, reals]. The reference takes one degree of freedom of the frame.

    Returns:
        The modified streams, and the component's previous amplitude [B].
    """
    real_count = streams.shape[3]
    symbol_indices = torch.arange(real_count, device=streams.device)
    signs = (1 - 2 * (symbol_indices % 2)) * (symbol_indices >= real_count - REFERENCE_SYMBOL_COUNT)
    previous_amplitude = (streams[:, 0] * signs).sum(2).mean(1) / min(
        real_count, REFERENCE_SYMBOL_COUNT
    )
    strongest_stream = (
        streams[:, :1] + (reference_amplitude - previous_amplitude)[:, None, None, None] * signs
    )
    return torch.cat([strongest_stream, streams[:, 1:]], 1), previous_amplitude
