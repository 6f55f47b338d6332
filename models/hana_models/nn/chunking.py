"""Applying a network in bounded memory: to chunks of tiles, or to overlapping windows."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from hana_channel.mimo import Csi

MIN_CHUNK_SIZE = 4
"""Matrix products of fewer rows use another kernel, whose rounding would make an image depend on
its batch.
"""


def get_tile_csi(csi: Csi, columns: int, columns_per_tile: int) -> Csi:
    """Return flat-fading CSI for `apply_in_chunks`.

    In a frame of several blocks, each tile gets the CSI of its first channel use.

    Args:
        csi: The CSI of B frames.
        columns: The number of channel uses in a frame.
        columns_per_tile: The number of channel uses of one tile.
    """
    return csi.at_columns(range(0, columns, columns_per_tile)) if csi.s.ndim > 2 else csi


def apply_in_chunks[Conditioning: (Csi, Tensor)](
    function: Callable[[Tensor, Conditioning], Sequence[Tensor]],
    tiles: Tensor,
    conditioning: Conditioning,
    min_chunk_size: int = MIN_CHUNK_SIZE,
) -> list[Tensor]:
    """Apply a function to the tiles of all images, in chunks that fit the cache.

    Args:
        function: Maps a chunk of tiles and each tile's conditioning to tensors with one row per
            tile.
        tiles: The tiles [N, ...], image by image.
        conditioning: One row per image, or one per tile.
        min_chunk_size: Smaller chunks are padded to this size. 1 is sufficient if every product
            with one row per tile uses `apply_with_min_batch`.

    Returns:
        The outputs of `function`, each concatenated over the chunks.
    """
    parts = []
    tile_count = len(tiles)
    max_chunk_size = get_chunk_size(tiles.device)
    tiles_per_row = tile_count // len(
        conditioning if isinstance(conditioning, Tensor) else conditioning.s
    )
    if min_chunk_size <= tile_count <= max_chunk_size and tiles_per_row == 1:
        return list(function(tiles, conditioning))
    for start in range(0, tile_count, max_chunk_size):
        size = min(max_chunk_size, tile_count - start)
        index = torch.arange(start, start + max(size, min_chunk_size), device=tiles.device)
        index = index.clamp_max(tile_count - 1)
        chunk = tiles[start : start + size] if size >= min_chunk_size else tiles[index]
        parts.append(
            [output[:size] for output in function(chunk, conditioning[index // tiles_per_row])]
        )
    return (
        parts[0]
        if len(parts) == 1
        else [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
    )


def apply_with_min_batch(layer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a layer with rounding that does not depend on the number of rows.

    Args:
        layer: A function that treats rows independently.
        rows: The input [N, features].
    """
    padding = MIN_CHUNK_SIZE - len(rows)
    return layer(F.pad(rows, (0, 0, 0, padding)))[: len(rows)] if padding > 0 else layer(rows)


def get_chunk_size(device: torch.device) -> int:
    """Return the number of 32 x 32 tiles in one forward pass.

    Args:
        device: The device that runs the network.
    """
    return 128 if device.type == "cpu" else 2048


def apply_in_overlapping_tiles(
    function: Callable[..., Tensor],
    inputs: list[Tensor],
    grid_shape: tuple[int, int],
    window_size: int,
    margin: int,
) -> Tensor:
    """Apply a spatially local function in bounded memory and without seams.

    Args:
        function: Maps a window of each input to the same window of the output.
        inputs: Tensors [B, H, W, C]. They and the output cover one grid, each at its own
            resolution.
        grid_shape: The rows and columns of that grid.
        window_size: The maximum side of one call's output, in grid units.
        margin: The context that a call gets on every side, in grid units.
    """
    if max(grid_shape) <= window_size:
        return function(*inputs)

    def crop_window(x: Tensor, scale: int, top: int, bottom: int, left: int, right: int) -> Tensor:
        return x[:, top * scale : bottom * scale, left * scale : right * scale]

    output = None
    for top, left in product(
        range(0, grid_shape[0], window_size), range(0, grid_shape[1], window_size)
    ):
        top_margin = min(top, margin)
        left_margin = min(left, margin)
        bounds = (
            top - top_margin,
            min(top + window_size + margin, grid_shape[0]),
            left - left_margin,
            left + window_size + margin,
        )
        part = function(*(crop_window(x, x.shape[1] // grid_shape[0], *bounds) for x in inputs))
        scale = part.shape[1] // (bounds[1] - bounds[0])
        if output is None:
            output = part.new_empty(
                len(part), grid_shape[0] * scale, grid_shape[1] * scale, part.shape[3]
            )
        interior = crop_window(
            part,
            scale,
            top_margin,
            top_margin + window_size,
            left_margin,
            left_margin + window_size,
        )
        crop_window(output, scale, top, top + window_size, left, left + window_size).copy_(interior)
    assert output is not None
    return output
