"""DC deblocking: closing the faint steps between superblocks that noise in the DC plane leaves."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hana_models.phy.device_arrays import copy_to_device
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE, add_means_, get_grid_shape

DEBLOCKING_ITERATIONS = 6
DEBLOCKING_STEP_SIZE = 0.8
"""Each iteration is damped by this factor. At 1, a checkerboard pattern would only oscillate."""
MIN_STEP_VARIANCE_RATIO = 0.02
"""A step between perfectly flat blocks has this variance, relative to the DC error variance."""
EDGE_THRESHOLD = 8.0
"""A squared step of this many error variances is probably a real edge of the image."""


def deblock_dc_(padded_images: Tensor, dc_error_variances: np.ndarray) -> Tensor:
    """Correct each superblock's mean from the steps at its boundaries, in place.

    Args:
        padded_images: Padded images [B, H, W, 3].
        dc_error_variances: The error variance of a superblock's mean in each image [B], which
            limits the corrections.
    """
    batch_size, height, width, _ = padded_images.shape
    grid_shape = get_grid_shape(height, width)
    device = padded_images.device
    boundary_indices, neighbor_indices = _index_neighbors(*grid_shape, device)
    error_variances = copy_to_device(dc_error_variances[:, None].astype(np.float32), device)
    boundaries = _measure_boundaries(padded_images, error_variances)
    # [directions, superblocks, B, ...]: towards the neighbors above, below, left and right
    steps, edge_weights = boundaries[boundary_indices].split_with_sizes([3, 1], -1)
    weights = edge_weights * (DEBLOCKING_STEP_SIZE / (1 + edge_weights.sum(0)))
    above, below, left, right = weights * steps
    shifts = step_term = (below - above) + (right - left)
    # A superblock is its own fifth neighbor.
    weights = F.pad(weights, (0, 0, 0, 0, 0, 0, 0, 1), value=1 - DEBLOCKING_STEP_SIZE)
    weights = weights.expand(-1, -1, -1, 3).contiguous()
    for _ in range(DEBLOCKING_ITERATIONS):
        neighbor_shifts = shifts.index_select(0, neighbor_indices).view(weights.shape)
        shifts = (weights * neighbor_shifts).sum(0).add_(step_term)
    return add_means_(padded_images, shifts.transpose(0, 1).reshape(batch_size, *grid_shape, 3))


def _measure_boundaries(padded_images: Tensor, error_variances: Tensor) -> Tensor:
    """Return each boundary's step in RGB and its weight, [boundaries + 1, B, 4].

    The horizontal boundaries come first, then the vertical ones, then zeros for the image's border.
    """
    pixels = torch.cat(
        [_select_boundary_pixels(x) for x in (padded_images, padded_images.transpose(1, 2))], 1
    )
    slope_before, difference, slope_after = pixels.diff(dim=0)
    jumps = difference.sub(slope_before + slope_after, alpha=0.5)
    step = jumps.mean(3)
    step_energy = step.square().mean(2, keepdim=True)
    energy = (slope_before - slope_after).square_().addcmul_(jumps, jumps)
    roughness = (energy.mean((2, 3))[..., None] - step_energy).clamp_min(0)
    step_variance_ratio = MIN_STEP_VARIANCE_RATIO + roughness / error_variances
    edge_weights = (step_energy / (-EDGE_THRESHOLD * error_variances)).exp() / step_variance_ratio
    return F.pad(torch.cat([step, edge_weights], 2), (0, 0, 0, 0, 0, 1))


def _select_boundary_pixels(padded_images: Tensor) -> Tensor:
    """Select two pixel rows on each side of the horizontal boundaries: [4, count, B, 3, 32]."""
    batch_size, height, width, _ = padded_images.shape
    rows, columns = get_grid_shape(height, width)
    strips = padded_images[:, SUPERBLOCK_SIZE - 2 : -2].view(
        batch_size, rows - 1, SUPERBLOCK_SIZE, columns, SUPERBLOCK_SIZE, 3
    )
    return strips[:, :, :4].permute(2, 1, 3, 0, 5, 4).flatten(1, 2)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _index_neighbors(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Index each superblock's boundaries [4, superblocks], and its neighbors [5 * superblocks]."""
    horizontal_count = (rows - 1) * columns
    count = horizontal_count + rows * (columns - 1)
    horizontal = np.full((rows + 1, columns), count)
    horizontal[1:-1] = np.arange(horizontal_count).reshape(rows - 1, columns)
    vertical = np.full((rows, columns + 1), count)
    vertical[:, 1:-1] = np.arange(horizontal_count, count).reshape(columns - 1, rows).T
    boundaries = np.array([horizontal[:-1], horizontal[1:], vertical[:, :-1], vertical[:, 1:]])
    # Beyond the border, the weight is 0, so any superblock will do.
    neighbors = (np.arange(rows * columns) + np.c_[[-columns, columns, -1, 1, 0]]) % (
        rows * columns
    )
    return copy_to_device(boundaries.reshape(4, -1), device), copy_to_device(
        neighbors.ravel(), device
    )
