"""Fitting a latent grid to an array and a bandwidth ratio."""

import math
from typing import Any

from hana_models.recipe import UnsupportedRatio
from hana_models.tiling import TiledSystem

GRID_SIZE = 8
"""The DeepJSCC family has this many latent positions along the side of a 32-pixel tile."""


class GridSystem(TiledSystem):
    """A system that sends `channels` real numbers for each position of an 8 x 8 grid."""

    def __init__(self, config: Any, channels: int) -> None:
        super().__init__(config)
        self.antennas = config.antennas
        reals = self.antennas * count_reals_per_stream(channels, GRID_SIZE**2, self.antennas)
        self.ratio = reals / 2 / (3 * self.tile**2)


def compute_channel_step(antennas: int, position_count: int) -> int:
    """Return the smallest number of real latent channels that fills whole channel uses.

    Args:
        antennas: The number of antennas at each end.
        position_count: The number of latent positions in a tile.
    """
    return 2 * antennas // math.gcd(2 * antennas, position_count)


def compute_latent_channels(
    ratio: float, antennas: int, tile_size: int, position_count: int
) -> int:
    """Return the number of real latent channels that gives `ratio` in whole channel uses.

    Args:
        ratio: The bandwidth ratio.
        antennas: The number of antennas at each end.
        tile_size: The side of a tile in pixels.
        position_count: The number of latent positions in a tile.

    Raises:
        UnsupportedRatio: If no channel count is within 1% of `ratio`.
    """
    step = compute_channel_step(antennas, position_count)
    exact_channels = 2 * ratio * 3 * tile_size**2 / position_count
    nearest_channels = step * max(1, round(exact_channels / step))
    if not math.isclose(nearest_channels, exact_channels, rel_tol=0.01):
        error = UnsupportedRatio(
            f"on {antennas}x{antennas} antennas this architecture cannot send at "
            f"1/{1 / ratio:.4g}; "
            f"the nearest ratio is 1/{exact_channels / nearest_channels / ratio:.4g}"
        )
        error.nearest_ratio = ratio * nearest_channels / exact_channels
        raise error
    return nearest_channels


def count_reals_per_stream(channels: int, position_count: int, antennas: int) -> int:
    """Return the number of real symbols of one tile on each stream.

    Args:
        channels: The number of real latent channels.
        position_count: The number of latent positions in a tile.
        antennas: The number of antennas at each end.

    Raises:
        ValueError: If the latent features do not fill whole channel uses.
    """
    if min(channels, antennas) < 1 or channels * position_count % (2 * antennas):
        raise ValueError(
            f"latent ({channels}) times {position_count} positions per tile must fill "
            f"whole columns of {antennas} antennas: expected a positive multiple of {2 * antennas}"
        )
    return channels * position_count // antennas
