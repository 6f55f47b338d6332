"""Adaptive color transforms: a small set of color KLTs per image, and one per superblock.

A DCT of length 3 turns RGB into luma and two chroma on fixed axes. A rotation then makes those a
superblock's own principal axes, which leaves little in the chroma: an edge from red to green costs
no more than one from black to white. A rotation is three bytes, its Gibbs vector in luma and
chroma: its axis times the tangent of half its angle.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hana_models.nn.dct import build_dct_matrix
from hana_models.phy.device_arrays import copy_to_device

GIBBS_VECTOR_STEPS = 127
"""A Gibbs vector's entries have this many steps from 0 to 1, each under one degree."""
PIXELS_PER_ROW = 8
"""This many pixels are rotated per matrix row, since a product with three columns is slow."""
_IDENTITY = np.eye(3)
_TIE_BREAKER = np.diag([3.0, 2, 1])
_AXIS_SIGNS = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
_CROSS_PRODUCT_BASIS = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(0, 2, 1).reshape(3, 9)


@dataclass(frozen=True, eq=False)
class ColorTransformSet:
    """An image's color rotations, as coded in the header."""

    rotations: np.ndarray  # int8 [count, 3]
    transform_indices: np.ndarray  # [rows, columns]: each superblock's index into `rotations`

    @classmethod
    def build_identity(cls, rows: int, columns: int) -> ColorTransformSet:
        """Build the set that rotates no superblock.

        Args:
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        return cls(np.zeros((1, 3), np.int8), np.zeros((rows, columns), np.int64))


@dataclass(frozen=True)
class ColorTransform:
    """The matrices that take superblocks from RGB to their own luma and chroma."""

    matrices: Tensor  # [count, 3 * PIXELS_PER_ROW, 3 * PIXELS_PER_ROW], for rows of RGB
    transform_indices: Tensor  # [B, superblocks]

    @classmethod
    def from_transform_sets(
        cls, transform_sets: list[ColorTransformSet], device: torch.device
    ) -> ColorTransform:
        """Build the transform of a batch of images.

        Args:
            transform_sets: The color transforms of each image, in batch order.
            device: The device of the result.
        """
        rotations = np.concatenate([item.rotations for item in transform_sets])
        axes = build_rotation_matrices(rotations) @ build_dct_matrix(3, torch.device("cpu")).numpy()
        block_diagonal = np.zeros((len(axes), PIXELS_PER_ROW, 3, PIXELS_PER_ROW, 3), np.float32)
        block_diagonal[:, range(PIXELS_PER_ROW), :, range(PIXELS_PER_ROW)] = axes.mT
        offsets = np.cumsum([0, *(len(item.rotations) for item in transform_sets[:-1])])
        indices = np.array([item.transform_indices.ravel() for item in transform_sets])
        arrays = (
            block_diagonal.reshape(len(axes), 3 * PIXELS_PER_ROW, -1),
            indices + offsets[:, None],
        )
        return cls(*(copy_to_device(array, device) for array in arrays))

    def __call__(self, superblocks: Tensor, inverse: bool = False) -> Tensor:
        matrices = (self.matrices.mT if inverse else self.matrices).to(superblocks.dtype)
        selected = matrices.contiguous().index_select(0, self.transform_indices.flatten())
        rows = superblocks.reshape(len(selected), -1, 3 * PIXELS_PER_ROW)
        return torch.bmm(rows, selected).view(superblocks.shape)


def compute_klt_rotations(covariances: np.ndarray) -> np.ndarray:
    """Compute the rotations, int8 [..., 3], that decorrelate luma and chroma.

    Args:
        covariances: Flat covariances of luma and chroma, [..., 9].
    """
    shape = (*covariances.shape[:-1], 3)
    covariances = covariances.reshape(-1, 3, 3)
    # Equal eigenvalues, as in a gray or flat superblock, resolve to the fixed axes.
    tie_breaker = _TIE_BREAKER * (1e-6 * covariances.trace(0, 1, 2)[:, None, None] + 1e-20)
    axes = np.linalg.eigh(covariances + tie_breaker).eigenvectors[:, :, ::-1].mT
    axes = axes * np.sign(np.linalg.det(axes))[:, None, None]
    # The axes' signs are free. The smallest equivalent rotation has Gibbs entries within ±1.
    rotations = axes * _AXIS_SIGNS[(axes.diagonal(0, 1, 2) @ _AXIS_SIGNS.T).argmax(1), :, None]
    gibbs = (
        rotations.reshape(-1, 9) @ _CROSS_PRODUCT_BASIS.T / (1 + rotations.trace(0, 1, 2)[:, None])
    )
    return np.rint(GIBBS_VECTOR_STEPS * gibbs).astype(np.int8).reshape(shape)


def build_rotation_matrices(rotations: np.ndarray) -> np.ndarray:
    """Build the Cayley transforms [n, 3, 3], whose rows are the new axes in luma and chroma.

    Args:
        rotations: Quantized Gibbs vectors, int8 [n, 3].
    """
    gibbs = rotations.reshape(-1, 3) / GIBBS_VECTOR_STEPS
    cross = (gibbs @ _CROSS_PRODUCT_BASIS).reshape(-1, 3, 3)
    scales = 2 / (1 + np.vecdot(gibbs, gibbs))
    return np.asarray(_IDENTITY + scales[:, None, None] * (cross + cross @ cross))
