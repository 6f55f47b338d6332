"""The base class of systems that send an image one square tile at a time."""

import math

from torch import Tensor

from hana_channel.mimo import Csi, normalise_power
from hana_models.nn.chunking import apply_in_chunks, get_tile_csi
from hana_models.nn.conversions import (
    denormalize_pixels,
    from_patches,
    normalize_pixels,
    pad_to_multiple,
    to_patches,
    to_reals,
    to_symbols,
)
from hana_models.scheme import Decoded, Layout
from hana_models.system import DEFAULT_ANTENNA_COUNT, System

ARRAY_GAIN = 3.0
"""The divisor that brings received signals to about unit variance at a network's input."""


class TiledSystem(System):
    """A system for one square tile, which sends a larger image tile by tile over one channel."""

    antennas: int = DEFAULT_ANTENNA_COUNT

    def encode_tiles(self, x: Tensor, csi: Csi, columns: int) -> Tensor:
        """Encode tiles as real symbols.

        Args:
            x: Tiles [N, tile, tile, 3], channels last, as 4 * (pixel - 0.47): -1.88 to 2.12.
            csi: The CSI feedback for each tile.
            columns: The channel use count per tile.

        Returns:
            2 * antennas * columns real symbols for each tile, ordered by stream, with I and Q
            adjacent. Their scale is free: each tile is normalized to unit power.
        """
        raise NotImplementedError

    def decode_tiles(self, reals: Tensor, csi: Csi) -> tuple[Tensor, Tensor]:
        """Decode real symbols as tiles.

        Args:
            reals: The received real symbols [N, antennas, 2 * columns]. They are not equalized:
                stream i has a gain of about `csi.s[:, i]`.
            csi: The CSI feedback for each tile.

        Returns:
            Tiles [N, tile, tile, 3] at the scale of `encode_tiles`' input, so not from a
            sigmoid, and the features ẑ_S.
        """
        raise NotImplementedError

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        tiles = to_patches(normalize_pixels(pad_to_multiple(pictures, self.tile)), self.tile)
        tile_count = tiles.shape[1] * tiles.shape[2]
        [reals] = apply_in_chunks(
            lambda x, tile_csi: [self.encode_tiles(x, tile_csi, layout.columns // tile_count)],
            tiles.reshape(-1, self.tile, self.tile, 3),
            get_tile_csi(csi, layout.columns, layout.columns // tile_count),
        )
        z_c = normalise_power(to_symbols(reals, self.antennas))
        return z_c.unflatten(0, (-1, tile_count)).transpose(1, 2).flatten(2)

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        row_count = math.ceil(layout.height / self.tile)
        column_count = math.ceil(layout.width / self.tile)
        reals = (
            to_reals(z_hat)
            .unflatten(2, (row_count * column_count, -1))
            .transpose(1, 2)
            .flatten(0, 1)
        )
        tile_csi = get_tile_csi(csi, layout.columns, layout.columns // (row_count * column_count))
        tiles, features = apply_in_chunks(self.decode_tiles, reals, tile_csi)
        x = from_patches(tiles.reshape(len(z_hat), row_count, column_count, -1), self.tile)
        return Decoded(denormalize_pixels(x[:, : layout.height, : layout.width]), features)
