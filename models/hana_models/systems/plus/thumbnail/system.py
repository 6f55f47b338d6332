"""hana-plus for small images: a KLT, optimal powers and LMMSE, between two residual networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_channel.mimo import Csi, normalise_power, posterior, stream_sinr
from hana_models.devices import enable_mixed_precision
from hana_models.nn.adaptor import MatrixAdaptor
from hana_models.nn.chunking import MIN_CHUNK_SIZE, apply_in_chunks, apply_with_min_batch
from hana_models.nn.conversions import (
    denormalize_pixels,
    from_patches,
    normalize_pixels,
    to_patches,
    to_reals,
    to_symbols,
)
from hana_models.nn.layers import ConvBlock, SwinBlock, build_zero_linear
from hana_models.phy.power_allocation import MIN_NOISE_VARIANCE, compute_optimal_powers
from hana_models.scheme import Decoded, FrameRequest, Layout, frame_columns
from hana_models.system import DEFAULT_ANTENNA_COUNT, System
from hana_models.systems.plus.thumbnail.basis import (
    BAND_SIZES,
    TILE_SIZE,
    DenseBasis,
    TileBasis,
    get_tile_grid,
    resize_from_tiles,
    resize_to_tiles,
)

PATCH_SIZE = 4
GRID_SIZE = 8
CONDITION_WIDTH = 32
MIN_SYMBOLS_PER_TILE = 64
"""With fewer symbols per tile, the networks cannot convey the scale of a flat color."""
RESIDUAL_SCALE = 0.3
"""The networks' outputs are scaled by this, so that the shared learning rate suits their last
layers.
"""

SINR_RANGE = (1e-6, 1e5)
"""SINRs are clamped to this range, so that zero-gain and noiseless streams give finite values."""


@dataclass(frozen=True)
class ThumbnailConfig:
    """The configuration of the thumbnail codec.

    `encoder` and `decoder` have one letter per block: c for convolution, a for attention.
    """

    width: int = 96
    heads: int = 3
    encoder: str = "caca"
    decoder: str = "cacacc"
    adaptor_depth: int = 0  # the depth of the paper's adaptor, which requires the paper's link
    dense_basis: bool = False  # one stored KLT of 512 coefficients, as in checkpoint format 1


class ResidualNetwork(nn.Module):
    """x + network(x) on the 8 x 8 grid of patches, conditioned on the channel in every block."""

    def __init__(self, width: int, heads: int, blocks: str) -> None:
        super().__init__()
        if not blocks or set(blocks) - set("ac"):
            raise ValueError(
                f"encoder and decoder must be non-empty strings of 'a' and 'c', got {blocks!r}"
            )
        self.embed = nn.Linear(3 * PATCH_SIZE**2, width)
        self.position = nn.Parameter(0.02 * torch.randn(GRID_SIZE, GRID_SIZE, width))
        # The conditioning bias that is added to each block's input.
        self.shifts = build_zero_linear(CONDITION_WIDTH, len(blocks) * width)
        self.blocks = nn.ModuleList(
            SwinBlock(width, heads, 2 * width, GRID_SIZE, False) if block_type == "a"
            else ConvBlock(width, 2 * width)
            for block_type in blocks
        )  # fmt: skip
        self.project = build_zero_linear(width, 3 * PATCH_SIZE**2)

    def forward(self, tiles: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Refine the tiles.

        Args:
            tiles: Normalized tiles [N, 32, 32, 3].
            condition: The channel embedding [N, 32].

        Returns:
            The refined tiles [N, 32, 32, 3], and the last features [N, 8, 8, width].
        """
        with enable_mixed_precision(tiles.device):
            y = self.embed(to_patches(tiles, PATCH_SIZE))
            y = y + self.position.to(y.dtype)
            shifts = apply_with_min_batch(self.shifts, condition)[:, None, None].split(
                y.shape[-1], -1
            )
            for block, shift in zip(self.blocks, shifts, strict=True):
                y = block(y + shift)
            correction = from_patches(self.project(y), PATCH_SIZE)
        return tiles.add(correction, alpha=RESIDUAL_SCALE), y


class Thumbnail(System):
    """The thumbnail codec, whose frame has no pilots or side information. See docs/hana-plus.md."""

    Config = ThumbnailConfig
    variances: Tensor  # the variance of each KLT coefficient, in descending order
    band_lengths: Tensor  # [bands]: `band_sizes` as a tensor
    band_masks: Tensor  # [bands, coefficients]: 1 where the coefficient is in the band, else 0

    def __init__(self, config: ThumbnailConfig) -> None:
        super().__init__(config)
        self.transform = DenseBasis(self) if config.dense_basis else TileBasis()
        self.band_sizes = self.transform.band_sizes
        self.any_ratio = self.transform.is_complete and not config.adaptor_depth
        self.min_chunk_size = 1 if self.any_ratio else MIN_CHUNK_SIZE
        self.register_buffer("variances", torch.ones(sum(self.band_sizes)))
        band_lengths = torch.tensor(self.band_sizes)
        band_masks = torch.eye(len(band_lengths)).repeat_interleave(band_lengths, 1)
        self.register_buffer("band_lengths", band_lengths.float(), persistent=False)
        self.register_buffer("band_masks", band_masks, persistent=False)
        self.condition = nn.Sequential(
            nn.Linear(len(self.band_sizes), 2 * CONDITION_WIDTH),
            nn.SiLU(),
            nn.Linear(2 * CONDITION_WIDTH, CONDITION_WIDTH),
        )
        # The log gain of each band, at the transmitter and at the receiver.
        self.gains = build_zero_linear(CONDITION_WIDTH, 2 * len(self.band_sizes))
        self.encoder = ResidualNetwork(config.width, config.heads, config.encoder)
        self.decoder = ResidualNetwork(config.width, config.heads, config.decoder)
        self.adaptors = nn.ModuleList(
            MatrixAdaptor(
                DEFAULT_ANTENNA_COUNT, BAND_SIZES[0], 2, 4 * BAND_SIZES[0], config.adaptor_depth
            )
            for _ in range(2 if config.adaptor_depth else 0)
        )

    def suits(self, request: FrameRequest) -> bool:
        """Reject frames too short for their tiles. The photo codec needs only one tile's length."""
        tile_count = math.prod(get_tile_grid(request.height, request.width))
        symbols = (request.ratio or self.ratio) * 3 * request.height * request.width
        return super().suits(request) and (
            tile_count == 1 or symbols >= MIN_SYMBOLS_PER_TILE * tile_count
        )

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        if not self.any_ratio:
            return super().layout(height, width, n_tx, n_rx, ratio, pilots)
        if pilots:
            raise InvalidInput(
                f"these thumbnail weights send no pilots: expected pilots=0, got {pilots}"
            )
        stream_count = min(n_tx, n_rx)
        min_columns = math.ceil(
            MIN_SYMBOLS_PER_TILE * math.prod(get_tile_grid(height, width)) / stream_count
        )
        columns = frame_columns(ratio or self.ratio, height, width, stream_count)
        return Layout(height, width, max(min_columns, columns), 0)

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        tiles = to_patches(normalize_pixels(resize_to_tiles(pictures)), TILE_SIZE).reshape(
            -1, TILE_SIZE, TILE_SIZE, 3
        )
        mapping = SymbolMapping.from_csi(csi, layout.columns, len(tiles) // len(pictures))

        def encode_chunk(chunk: Tensor, image_indices: Tensor) -> list[Tensor]:
            condition, powers, gains = self._allocate_power(mapping.sinr[image_indices])
            coefficient_count = powers.shape[1]
            coefficients = self.transform.analyze_pixels(
                self.encoder(chunk, condition)[0], coefficient_count
            )
            whitened = self._apply_adaptor(
                0, coefficients * self.variances[:coefficient_count].rsqrt(), csi, image_indices
            )
            return [whitened * powers.sqrt() * gains[:, 0]]

        image_indices = torch.arange(len(pictures), device=tiles.device)
        return mapping.map_coefficients(
            *apply_in_chunks(encode_chunk, tiles, image_indices, self.min_chunk_size)
        )

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        grid = get_tile_grid(layout.height, layout.width)
        mapping = SymbolMapping.from_csi(csi, layout.columns, math.prod(grid))

        def decode_chunk(unbiased: Tensor, image_indices: Tensor) -> tuple[Tensor, Tensor]:
            sinr = mapping.sinr[image_indices]
            condition, powers, gains = self._allocate_power(sinr)
            whitened = unbiased * sinr * powers.sqrt() / (1 + sinr * powers) * gains[:, 1]  # LMMSE
            coefficients = (
                self._apply_adaptor(1, whitened, csi, image_indices)
                * self.variances[: sinr.shape[1]].sqrt()
            )
            return self.decoder(self.transform.synthesize_pixels(coefficients), condition)

        image_indices = torch.arange(len(z_hat), device=z_hat.device)
        tiles, features = apply_in_chunks(
            decode_chunk, mapping.demap_coefficients(z_hat), image_indices, self.min_chunk_size
        )
        images = denormalize_pixels(from_patches(tiles.reshape(len(z_hat), *grid, -1), TILE_SIZE))
        return Decoded(resize_from_tiles(images, layout.height, layout.width), features)

    def _allocate_power(self, sinr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Allocate power to coefficients with the given `sinr` [N, count].

        Returns:
            The channel embedding [N, 32], the optimal powers [N, count], and the learned gains of
            the two ends [N, 2, count].
        """
        coefficient_count = sinr.shape[1]
        band_masks = self.band_masks[:, :coefficient_count]

        def predict_from_capacities(capacities: Tensor) -> Tensor:
            mean_capacities = F.linear(capacities, band_masks) / self.band_lengths
            condition = self.condition(mean_capacities / 2 - 1)
            return torch.cat([condition, self.gains(condition)], 1)

        condition, log_gains = apply_with_min_batch(
            predict_from_capacities, sinr.log1p()
        ).tensor_split([CONDITION_WIDTH], 1)
        gains = (RESIDUAL_SCALE * log_gains).exp().unflatten(1, (2, -1)) @ band_masks
        return condition, compute_optimal_powers(self.variances[:coefficient_count], sinr), gains

    def _apply_adaptor(
        self, adaptor_index: int, whitened: Tensor, csi: Csi, image_indices: Tensor
    ) -> Tensor:
        if not self.adaptors:
            return whitened
        first_block_csi = csi.block(0)[image_indices]
        return self.adaptors[adaptor_index](
            whitened.unflatten(1, (DEFAULT_ANTENNA_COUNT, -1)), first_block_csi
        ).flatten(1)

    def fit_basis(self, images: Sequence[Tensor]) -> None:
        """Fit the KLT and its variances.

        Args:
            images: Training images, uint8 [H, W, 3] each.
        """
        self.variances.copy_(self.transform.fit_basis(images))


@dataclass(frozen=True)
class SymbolMapping:
    """The mapping of coefficients to the real symbols of B frames of m streams and d channel uses.

    The real symbol of rank r carries coefficient r // tile_count of tile r % tile_count.
    """

    stream_count: int
    tile_count: int
    amplitude: float  # per symbol; above 1 when fewer streams than antennas share the power
    gains: Tensor  # [B, 2 m d]: the channel gain of each real symbol, in order of rank
    sinr: Tensor  # [B, coefficients of a tile], descending
    # [B, 2 m d]: each rank's index in the frame; None for the identity
    symbol_indices: Tensor | None

    @classmethod
    def from_csi(cls, csi: Csi, columns: int, tile_count: int) -> Self:
        """Derive the mapping, which is the same at both ends.

        Args:
            csi: The CSI of B frames.
            columns: The number of channel uses, d.
            tile_count: The number of tiles per image.
        """
        csi = replace(csi, noise_variance=csi.noise_variance.clamp_min(MIN_NOISE_VARIANCE))
        lengths = csi.block_columns(columns)
        power_gain = csi.n_tx / csi.stream_count

        def expand_to_real_symbols(values: Tensor) -> Tensor:
            blocks = values.reshape(len(values), -1, csi.stream_count, 1).unbind(1)
            parts = [b.expand(-1, -1, 2 * n) for b, n in zip(blocks, lengths, strict=True)]
            return torch.cat(parts, 2).flatten(1)

        gains = expand_to_real_symbols(posterior(csi)[0])
        sinr = expand_to_real_symbols(stream_sinr(csi))
        symbol_indices = None
        if len(lengths) > 1:  # sort by the CSI's singular values, which both ends have exactly
            symbol_indices = expand_to_real_symbols(csi.s).argsort(
                dim=1, descending=True, stable=True
            )
            gains = gains.gather(1, symbol_indices)
            sinr = sinr.gather(1, symbol_indices)
        sinr = (power_gain * sinr[:, ::tile_count][:, : sinr.shape[1] // tile_count]).clamp(
            *SINR_RANGE
        )
        return cls(csi.stream_count, tile_count, power_gain**0.5, gains, sinr, symbol_indices)

    def map_coefficients(self, values: Tensor) -> Tensor:
        """Map coefficients to z_C [B, m, d], with equal power for every tile.

        Args:
            values: Coefficients [B * tile_count, count].
        """
        values = F.normalize(values) if self.tile_count > 1 else values
        ranked = values.unflatten(0, (-1, self.tile_count)).mT.flatten(1)
        reals = F.pad(ranked, (0, self.gains.shape[1] - ranked.shape[1]))
        if self.symbol_indices is not None:
            reals = torch.zeros_like(reals).scatter(1, self.symbol_indices, reals)
        return self.amplitude * normalise_power(to_symbols(reals, self.stream_count))

    def demap_coefficients(self, z_hat: Tensor) -> Tensor:
        """Extract unbiased estimates of the coefficients, [B * tile_count, count].

        Args:
            z_hat: The combined signal [B, m, d].
        """
        reals = to_reals(z_hat).flatten(1)
        if self.symbol_indices is not None:
            reals = reals.gather(1, self.symbol_indices)
        # A real part carries half of a unit-power symbol.
        ranked = reals * (2**0.5 / self.amplitude) / self.gains.clamp_min(SINR_RANGE[0])
        used_count = self.sinr.shape[1] * self.tile_count
        return ranked[:, :used_count].unflatten(1, (-1, self.tile_count)).mT.flatten(0, 1)
