"""The transmitter's search for an image's color rotations, and for each superblock's.

Under a rotation, a superblock costs the log of the product of its three variances, for each of its
significant coefficients. The constants were tuned on validation photographs.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hana_models.nn.dct import build_dct_matrix
from hana_models.nn.layers import apply_linear
from hana_models.phy.device_arrays import copy_to_device
from hana_models.systems.plus.photo.color_transform import (
    ColorTransformSet,
    build_rotation_matrices,
    compute_klt_rotations,
)
from hana_models.systems.plus.photo.rate_distortion import BITS_PER_LOG_VARIANCE
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE, sample_superblocks

LOW_FREQUENCY_COUNT = 16
"""Color covariances use this many frequencies per axis, which hold most of what is transmitted."""
WEAK_ENERGY_RATIO = 2
"""A coefficient with less energy than this many water levels has little weight in a covariance."""
SATURATION_ENERGY_RATIO = 30
"""A coefficient's contribution saturates at an energy of this many water levels."""
CHROMA_VARIANCE_FLOOR = 0.035
"""Chroma below this fraction of a superblock's variance is not transmitted, so it costs no less."""
COLOR_AXIS_WEIGHTS = np.array([0.8, 1.1, 1.1], np.float32)
"""The log variances of luma and chroma have these weights: the tables fit best if luma is
strongest.
"""
ROTATION_CANDIDATE_COUNT = 24
"""The KLTs of this many superblocks are candidates for an image's color transforms."""
MAX_EVALUATED_SUPERBLOCKS = 509
"""The candidates are evaluated on at most this many superblocks."""
ROTATION_BITS = 24
"""A rotation takes this many header bits."""
SWITCH_BITS = 3
"""A change of rotation between adjacent superblocks takes about this many header bits."""
COVARIANCE_CHUNK_SIZE = 2048
"""Covariances are computed for this many superblocks at once, which bounds the memory."""


def select_color_transforms(
    superblocks: Tensor, max_count: int, water_levels: np.ndarray, lagrange_multipliers: np.ndarray
) -> list[ColorTransformSet]:
    """Select each image's color rotations, and assign one to each superblock.

    Args:
        superblocks: The AC residual [B, rows, columns, 32, 32, 3].
        max_count: The maximum number of rotations.
        water_levels: The reverse water-filling levels [B], as variances.
        lagrange_multipliers: The cost of one header bit [B], in bits of analog capacity.
    """
    batch_size, rows, columns = superblocks.shape[:3]
    count = rows * columns
    levels = copy_to_device(water_levels.astype(np.float32).repeat(count), superblocks.device)
    chunks = (x.split(COVARIANCE_CHUNK_SIZE) for x in (superblocks.flatten(0, 2), levels))
    statistics = torch.cat(list(map(_compute_color_statistics, *chunks, strict=True)))
    host_statistics = statistics.cpu().numpy().reshape(batch_size, count, -1)
    covariances = host_statistics[..., :9]
    counts = host_statistics[..., 9]
    sample_indices = sample_superblocks(count, MAX_EVALUATED_SUPERBLOCKS)
    min_gains = lagrange_multipliers * ROTATION_BITS * len(sample_indices) / count
    rotations, is_selected = _select_rotations(
        covariances[:, sample_indices], counts[:, sample_indices], max_count, min_gains
    )
    if rotations.shape[1] == 1:
        indices = np.zeros((rows, columns), np.int64)
        return [ColorTransformSet(image_rotations, indices) for image_rotations in rotations]
    costs = _compute_rotation_costs(rotations, covariances, counts)
    costs[~is_selected] = np.inf
    assignments = _assign_rotations(
        costs.swapaxes(0, 1).reshape(-1, batch_size * rows, columns),
        SWITCH_BITS * lagrange_multipliers.repeat(rows),
    ).reshape(batch_size, rows, columns)
    # Keep only the rotations in use.
    image_indices = np.arange(batch_size)[:, None, None]
    is_used = np.zeros_like(is_selected)
    is_used[image_indices, assignments] = True
    transform_indices = is_used.cumsum(1)[image_indices, assignments] - 1
    return [
        ColorTransformSet(rotations[index, is_used[index]], transform_indices[index])
        for index in range(batch_size)
    ]


def _compute_color_statistics(superblocks: Tensor, water_levels: Tensor) -> Tensor:
    """Return each superblock's flat color covariance and significant coefficient count, [n, 10]."""
    water_levels = water_levels.view(-1, 1, 1)
    device = superblocks.device
    dtype = superblocks.dtype
    vertical_dct = build_dct_matrix(SUPERBLOCK_SIZE, device, dtype)[:LOW_FREQUENCY_COUNT]
    horizontal_dct = build_dct_matrix(SUPERBLOCK_SIZE, device, dtype, with_colors=True)
    rows = torch.bmm(vertical_dct.expand(len(superblocks), -1, -1), superblocks.flatten(2))
    low_frequencies = (
        apply_linear(rows, horizontal_dct[: 3 * LOW_FREQUENCY_COUNT])
        .view(len(superblocks), -1, 3)
        .mT.contiguous()
        .float()
    )  # [n, 3, LOW_FREQUENCY_COUNT²]
    energy = low_frequencies.square().sum(1, keepdim=True)
    significance = energy / energy.add(water_levels, alpha=WEAK_ENERGY_RATIO)
    weights = significance / energy.add(water_levels, alpha=SATURATION_ENERGY_RATIO)
    covariances = torch.bmm(low_frequencies * weights, low_frequencies.mT)
    return torch.cat([covariances.view(-1, 9), significance.square_().sum(2)], 1)


def _compute_rotation_costs(
    rotations: np.ndarray, covariances: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Compute the costs [B, rotations, superblocks] in bits."""
    batch_size, superblock_count = counts.shape
    axes = build_rotation_matrices(rotations)
    # The variance along an axis, with its floor, is linear in the covariance.
    forms = axes[..., None] * axes[..., None, :] + CHROMA_VARIANCE_FLOOR * np.eye(3)
    variances = forms.reshape(batch_size, -1, 9).astype(np.float32) @ covariances.mT + 1e-9
    log_variances = np.log(variances).reshape(batch_size, -1, 3, superblock_count)
    return np.asarray(
        BITS_PER_LOG_VARIANCE * counts[:, None] * (COLOR_AXIS_WEIGHTS @ log_variances)
    )


def _select_rotations(
    covariances: np.ndarray, counts: np.ndarray, max_count: int, min_gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Start from each image's KLT, and greedily add those that save over `min_gains` bits.

    Returns:
        The rotations [B, k, 3], and which of them are no padding, [B, k].
    """
    image_indices = np.arange(len(counts))
    quantiles = (np.arange(ROTATION_CANDIDATE_COUNT) + 0.5) / ROTATION_CANDIDATE_COUNT
    thresholds = quantiles * counts.sum(1, keepdims=True)
    candidate_indices = (counts.cumsum(1)[:, None, :-1] < thresholds[..., None]).sum(2)
    candidates = covariances[image_indices[:, None], candidate_indices]
    rotations = compute_klt_rotations(
        np.concatenate([covariances.sum(1, keepdims=True), candidates], 1)
    )
    costs = _compute_rotation_costs(rotations, covariances, counts)
    selected_costs = [costs[:, 0]]
    savings = np.maximum(costs[:, :1] - costs, 0)  # over the best selected rotation
    while len(selected_costs) < max_count:
        gains = savings.sum(2)
        is_worthwhile = gains.max(1) > min_gains
        if not is_worthwhile.any():
            break
        best = image_indices, gains.argmax(1)
        selected_costs.append(np.where(is_worthwhile[:, None], costs[best], np.inf))
        savings = np.maximum(savings - savings[best][:, None], 0)
    # One k-means iteration: refit each rotation to the superblocks assigned to it.
    costs = np.stack(selected_costs, 1)
    members = costs.argmin(1, keepdims=True) == np.arange(len(selected_costs))[:, None]
    member_covariances = members @ covariances
    rotations = compute_klt_rotations(member_covariances)
    return rotations, costs[..., 0] != np.inf


def _assign_rotations(costs: np.ndarray, switch_costs: np.ndarray) -> np.ndarray:
    """Find the minimum-cost indices [rows, columns] by the Viterbi algorithm along each row."""
    totals = costs.transpose(2, 0, 1).astype(float, order="C")  # [columns, rotations, rows]
    for previous, current in pairwise(totals):
        current += np.minimum(previous, previous.min(0) + switch_costs)
    transform_indices = totals.argmin(1)
    keeps_index = totals <= totals.min(1, keepdims=True) + switch_costs
    rotations, rows = np.ogrid[: totals.shape[1], : totals.shape[2]]
    predecessors = np.where(keeps_index, rotations, transform_indices[:, None])
    for column in reversed(range(len(totals) - 1)):
        transform_indices[column] = predecessors[column, transform_indices[column + 1], rows[0]]
    return np.asarray(transform_indices.T)
