"""The thumbnail codec's linear transforms: the tile basis, and resizing to whole tiles."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_models.data.images import MAX_THUMBNAIL_SIZE, convert_to_float, crop_image
from hana_models.nn.chunking import apply_with_min_batch
from hana_models.nn.conversions import from_patches, normalize_pixels, pad_to_multiple, to_patches
from hana_models.nn.dct import build_dct_matrix
from hana_models.system import DEFAULT_ANTENNA_COUNT

TILE_SIZE = 32
BAND_SIZES = (*[32] * DEFAULT_ANTENNA_COUNT, 128, 128, 256, 512, 512, 1024)
"""The sizes of the coefficient bands. The networks get one SINR and learn one gain per band. On the
paper's link, the first 16 bands are the streams.
"""
MAX_FITTING_CROPS = 8192
"""This many crops estimate a variance to within 2%."""
JOINT_KLT_SIZE = 1024
"""The joint KLT covers this many leading coefficients, which the separable KLTs leave correlated.
"""
MIN_VARIANCE = 1e-4
"""The variance floor is about the 8-bit quantization noise, in normalized pixel units."""


class TileBasis(nn.Module):
    """Separable KLTs of a tile's columns, rows and colors, then a joint KLT of the largest outputs.

    It is complete and orthonormal however few images it is fitted to, so it serves any ratio.
    """

    band_sizes: tuple[int, ...] = BAND_SIZES
    is_complete = True
    down: Tensor  # [32, 32]: the vertical KLT
    across: Tensor  # [32, 32]: the horizontal KLT
    colours: Tensor  # [3, 3]: the color KLT
    order: Tensor  # [3072]: the separable coefficients' indices, by descending variance
    mixing: Tensor  # [1024, 1024]: the joint KLT of the leading separable coefficients

    def __init__(self) -> None:
        super().__init__()
        for name, length in (
            ("down", TILE_SIZE),
            ("across", TILE_SIZE),
            ("colours", 3),
            ("mixing", JOINT_KLT_SIZE),
        ):
            self.register_buffer(name, torch.eye(length))
        self.register_buffer("order", torch.arange(3 * TILE_SIZE**2))

    def analyze_pixels(self, tiles: Tensor, count: int) -> Tensor:
        """Transform tiles to their leading coefficients [N, count].

        Args:
            tiles: Normalized tiles [N, 32, 32, 3].
            count: The number of coefficients to keep.
        """
        products = self._apply_separable_klt(tiles).index_select(
            1, self.order[: max(count, JOINT_KLT_SIZE)]
        )
        mixed = _multiply_rows(products[:, :JOINT_KLT_SIZE], self.mixing[:count].T)
        return torch.cat([mixed, products[:, JOINT_KLT_SIZE:]], 1)

    def synthesize_pixels(self, coefficients: Tensor) -> Tensor:
        """Invert `analyze_pixels`, with zeros for the missing coefficients.

        Args:
            coefficients: The leading coefficients [N, count].
        """
        mixed = _multiply_rows(
            coefficients[:, :JOINT_KLT_SIZE], self.mixing[: coefficients.shape[1]]
        )
        products = torch.cat([mixed, coefficients[:, JOINT_KLT_SIZE:]], 1)
        all_products = products.new_zeros(len(products), len(self.order))
        all_products = all_products.index_copy(1, self.order[: products.shape[1]], products)
        rows = all_products.unflatten(1, (TILE_SIZE, -1)) @ self._build_row_matrix()
        return (self.down.T @ rows).unflatten(2, (TILE_SIZE, 3))

    def _apply_separable_klt(self, tiles: Tensor) -> Tensor:
        return (self.down @ tiles.flatten(2) @ self._build_row_matrix().T).flatten(1)

    def _build_row_matrix(self) -> Tensor:
        return torch.kron(self.across, self.colours)

    def fit_basis(self, images: Sequence[Tensor]) -> Tensor:
        """Fit the basis to random crops.

        Args:
            images: Training images, uint8 [H, W, 3] each.

        Returns:
            The coefficients' variances, in descending order.
        """
        rng = np.random.default_rng(0)
        image_indices = np.sort(
            rng.integers(len(images), size=min(MAX_FITTING_CROPS, 8 * len(images)))
        )
        crops = [
            crop_image(images[index].numpy(), TILE_SIZE, rng.random(4))
            for index in image_indices.tolist()
        ]
        tiles = normalize_pixels(convert_to_float(torch.from_numpy(np.stack(crops))))
        for axis, matrix in enumerate((self.down, self.across, self.colours), 1):
            vectors = tiles.movedim(axis, -1).flatten(0, 2)
            matrix.copy_(_compute_klt(vectors.T @ vectors))
        energies, order = self._apply_separable_klt(tiles).square().mean(0).sort(0, True)
        self.order.copy_(order)
        leading = self._apply_separable_klt(tiles)[:, order[:JOINT_KLT_SIZE]]
        # Shrink the covariance towards its diagonal, since few images give spurious correlations.
        sample_weight = len(images) / (len(images) + JOINT_KLT_SIZE)
        covariance = (
            energies[:JOINT_KLT_SIZE].diag().lerp(leading.T @ leading / len(tiles), sample_weight)
        )
        self.mixing.copy_(_compute_klt(covariance))
        variances = torch.cat(
            [(self.mixing @ covariance * self.mixing).sum(1), energies[JOINT_KLT_SIZE:]]
        )
        return variances.cummin(0).values.clamp_min(MIN_VARIANCE)


class DenseBasis:
    """The KLT of checkpoint format 1: one matrix from a tile to 512 coefficients.

    Checkpoints store the matrix as the system's own `basis` tensor, so `owner` holds the buffer.
    """

    band_sizes = BAND_SIZES[:DEFAULT_ANTENNA_COUNT]
    is_complete = False
    patch_size = 4
    """The matrix's rows list a tile's pixels in square patches of this side."""

    def __init__(self, owner: nn.Module) -> None:
        owner.register_buffer("basis", torch.eye(3 * TILE_SIZE**2, sum(self.band_sizes)))
        self._owner = owner

    def analyze_pixels(self, tiles: Tensor, count: int) -> Tensor:
        """Transform tiles to their leading coefficients [N, count].

        Args:
            tiles: Normalized tiles [N, 32, 32, 3].
            count: The number of coefficients to keep.
        """
        return to_patches(tiles, self.patch_size).flatten(1) @ self._get_matrix(count)

    def synthesize_pixels(self, coefficients: Tensor) -> Tensor:
        """Transform coefficients to tiles [N, 32, 32, 3].

        Args:
            coefficients: The leading coefficients [N, count].
        """
        patches = coefficients @ self._get_matrix(coefficients.shape[1]).T
        grid_size = TILE_SIZE // self.patch_size
        return from_patches(patches.unflatten(1, (grid_size, grid_size, -1)), self.patch_size)

    def fit_basis(self, images: Sequence[Tensor]) -> Tensor:
        """Reject fitting, which the dense basis does not support.

        Args:
            images: Ignored.

        Raises:
            InvalidInput: Always.
        """
        raise InvalidInput("weights with dense_basis=True can be fine-tuned, but not reshaped")

    def _get_matrix(self, count: int) -> Tensor:
        return self._owner.get_buffer("basis")[:, :count]


def _compute_klt(covariance: Tensor) -> Tensor:
    """Return the eigenvectors as rows by descending eigenvalue, in a checkpoint's precision."""
    return torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).T.half()


def get_tile_grid(height: int, width: int) -> tuple[int, int]:
    """Return the number of rows and columns of tiles in an image.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
    """
    return math.ceil(height / TILE_SIZE), math.ceil(width / TILE_SIZE)


def resize_to_tiles(images: Tensor) -> Tensor:
    """Enlarge images to multiples of the tile size.

    A small image is stretched, since padding would spend most of its frame on the padding.

    Args:
        images: Images [B, 3, H, W] in [0, 1].
    """
    height, width = images.shape[2:]
    if _is_stretched(height):
        images = _build_interpolation_matrix(height, images.device) @ images
    if _is_stretched(width):
        images = images @ _build_interpolation_matrix(width, images.device).T
    return pad_to_multiple(images, TILE_SIZE)


def resize_from_tiles(images: Tensor, height: int, width: int) -> Tensor:
    """Invert `resize_to_tiles`, giving images [B, 3, height, width].

    Args:
        images: Enlarged images [B, 3, H, W].
        height: The image height in pixels.
        width: The image width in pixels.
    """
    if _is_stretched(height):
        images = (
            _build_interpolation_matrix(height, images.device).T
            @ images
            * (height / images.shape[2])
        )
    if _is_stretched(width):
        images = (
            images @ _build_interpolation_matrix(width, images.device) * (width / images.shape[3])
        )
    return images[:, :, :height, :width]


def _is_stretched(size: int) -> bool:
    return size < MAX_THUMBNAIL_SIZE and size != TILE_SIZE


def _build_interpolation_matrix(size: int, device: torch.device) -> Tensor:
    """Build the DCT interpolation matrix [stretched_size, size], which is exactly invertible."""
    stretched_size = TILE_SIZE * math.ceil(size / TILE_SIZE)
    return (
        build_dct_matrix(stretched_size, device)[:size].T
        @ build_dct_matrix(size, device)
        * math.sqrt(stretched_size / size)
    )


def _multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    return apply_with_min_batch(lambda padded_rows: padded_rows @ matrix, rows)
