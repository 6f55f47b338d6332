"""The header's side information: color transforms, DC band variances and the block partition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from constriction import stream

from hana_models.nn.conversions import PIXEL_MEAN
from hana_models.phy.hybrid.variance_codebook import quantize_variances
from hana_models.systems.plus.photo.block_partition import (
    ABSENT,
    PartitionTree,
)
from hana_models.systems.plus.photo.color_transform import GIBBS_VECTOR_STEPS, ColorTransformSet
from hana_models.systems.plus.photo.partition_coding import get_partition_coder
from hana_models.systems.plus.photo.superblocks import SUPERBLOCK_SIZE, get_dc_band_indices
from hana_models.systems.plus.photo.variance_tables import SpectrumCodebook

DEFAULT_TABLE_INDEX = 0
"""This 32 x 32 table is the mean spectrum, used when a frame has no capacity for table indices."""
TYPICAL_COLOR_VARIANCES = np.array([1.2, 0.15, 0.04])
"""A photograph's mean luma and chroma have these variances, which fall eightfold per octave."""
PROBABILITY_STEPS = 16
"""The probabilities of selecting and of changing a rotation are quantized to this many steps."""


@dataclass(frozen=True, eq=False)
class SideInformation:
    """The information that both ends need to sort an image's coefficients by variance."""

    tree: PartitionTree
    mean_color: np.ndarray  # uint8 [3]: the mean, subtracted first so that flat images are exact
    color_transforms: ColorTransformSet  # applied to the AC residual
    band_variance_indices: np.ndarray  # uint8: the variance index of each band of the DC plane
    partition_symbols: np.ndarray  # int16 [rows, columns, nodes], as in block_partition.py

    @classmethod
    def build_default(cls, tree: PartitionTree, rows: int, columns: int) -> SideInformation:
        """Build the side information that both ends assume when no header is transmitted.

        Args:
            tree: The partition tree.
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        octave, color = np.divmod(np.arange(count_dc_bands(rows, columns)), 3)
        variances = (
            SUPERBLOCK_SIZE**2 * rows * columns * TYPICAL_COLOR_VARIANCES[color] / 8.0**octave
        )
        gray = np.full(3, round(255 * PIXEL_MEAN), np.uint8)
        return cls(
            tree,
            gray,
            ColorTransformSet.build_identity(rows, columns),
            quantize_variances(variances),
            _build_default_partition(tree, rows, columns),
        )

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The number of rows and columns of superblocks."""
        return self.partition_symbols.shape[0], self.partition_symbols.shape[1]


def get_dc_variance_indices(side_information: Sequence[SideInformation]) -> np.ndarray:
    """Return the variance index of each coefficient of the DC planes, uint8 [B, coefficients].

    Args:
        side_information: The side information of each image.
    """
    band_variance_indices = np.array([item.band_variance_indices for item in side_information])
    return band_variance_indices[:, get_dc_band_indices(*side_information[0].grid_shape)]


def count_dc_bands(rows: int, columns: int) -> int:
    """Return the number of bands in the DC plane.

    Args:
        rows: The number of superblock rows.
        columns: The number of superblock columns.
    """
    return 3 * ((rows + columns - 2).bit_length() + 1)


def get_min_header_bytes(rows: int, columns: int) -> int:
    """Return the length of the shortest header: the mean color and the band variances.

    Args:
        rows: The number of superblock rows.
        columns: The number of superblock columns.
    """
    return 3 + count_dc_bands(rows, columns)


class HeaderCoder:
    """The header format: mean color, band variances, then range-coded transforms and partition."""

    def __init__(
        self, tree: PartitionTree, codebooks: list[SpectrumCodebook], max_color_transforms: int
    ) -> None:
        self.tree = tree
        self.codebooks = codebooks
        self.max_color_transforms = max_color_transforms

    def encode_header(self, side_information: SideInformation) -> bytes:
        """Serialize a header. The range-coded part is omitted if it equals the default.

        Args:
            side_information: The image's side information.
        """
        fixed_part = (
            side_information.mean_color.tobytes() + side_information.band_variance_indices.tobytes()
        )
        is_default = (side_information.partition_symbols[:, :, 0] == DEFAULT_TABLE_INDEX).all()
        if is_default and not side_information.color_transforms.rotations.any():
            return fixed_part
        coder = stream.queue.RangeEncoder()
        if self.max_color_transforms:
            _encode_color_transforms(
                coder, side_information.color_transforms, self.max_color_transforms
            )
        get_partition_coder(self.codebooks, self.tree).encode_partition(
            coder, side_information.partition_symbols
        )
        return fixed_part + bytes(coder.get_compressed().astype("<u4").tobytes())

    def decode_header(self, data: bytes, rows: int, columns: int) -> SideInformation | None:
        """Invert `encode_header`, or return None for bytes that it cannot have produced.

        Args:
            data: The header's bytes.
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        fixed_length = get_min_header_bytes(rows, columns)
        if len(data) < fixed_length or (len(data) - fixed_length) % 4:
            return None
        values = np.frombuffer(data, np.uint8, fixed_length)
        partition_symbols = _build_default_partition(self.tree, rows, columns)
        transform_set = None
        if len(data) > fixed_length:
            words = np.frombuffer(data[fixed_length:], "<u4").astype(np.uint32)
            coder = stream.queue.RangeDecoder(words)
            try:
                if self.max_color_transforms:
                    transform_set = _decode_color_transforms(
                        coder, rows, columns, self.max_color_transforms
                    )
                get_partition_coder(self.codebooks, self.tree).decode_partition_(
                    coder, partition_symbols
                )
            except IndexError, AssertionError:
                return None
        transform_set = transform_set or ColorTransformSet.build_identity(rows, columns)
        return SideInformation(self.tree, values[:3], transform_set, values[3:], partition_symbols)


def _build_default_partition(tree: PartitionTree, rows: int, columns: int) -> np.ndarray:
    partition_symbols = np.full((rows, columns, tree.node_count), ABSENT, np.int16)
    partition_symbols[:, :, 0] = DEFAULT_TABLE_INDEX
    return partition_symbols


def _encode_color_transforms(
    coder: stream.queue.RangeEncoder, transform_set: ColorTransformSet, max_count: int
) -> None:
    """Encode the count, the rotations, their probabilities, and the indices in row order."""
    count = len(transform_set.rotations)
    transform_indices = transform_set.transform_indices.ravel().astype(np.int32)
    coder.encode(count, stream.model.Uniform(max_count + 1))
    entries = transform_set.rotations.ravel().astype(np.int32) + GIBBS_VECTOR_STEPS
    coder.encode(entries, stream.model.Uniform(2 * GIBBS_VECTOR_STEPS + 1))
    if count > 1:
        changes = np.ones(len(transform_indices), bool)
        changes[1:] = transform_indices[1:] != transform_indices[:-1]
        new_indices = transform_indices[changes]
        use_counts = np.bincount(new_indices, minlength=count)
        probabilities = np.array([len(new_indices) / len(changes), *use_counts / use_counts.max()])
        probability_indices = (probabilities * (PROBABILITY_STEPS - 0.01)).astype(np.int32)
        change_model, index_model = _build_index_models(probability_indices)
        coder.encode(probability_indices, stream.model.Uniform(PROBABILITY_STEPS))
        coder.encode(changes[1:].astype(np.int32), change_model)
        coder.encode(new_indices, index_model)


def _decode_color_transforms(
    coder: stream.queue.RangeDecoder, rows: int, columns: int, max_count: int
) -> ColorTransformSet:
    count = max(1, coder.decode(stream.model.Uniform(max_count + 1)))
    entries = (
        coder.decode(stream.model.Uniform(2 * GIBBS_VECTOR_STEPS + 1), 3 * count)
        - GIBBS_VECTOR_STEPS
    )
    transform_indices = np.zeros(rows * columns, np.int64)
    if count > 1:
        change_model, index_model = _build_index_models(
            coder.decode(stream.model.Uniform(PROBABILITY_STEPS), count + 1)
        )
        run_indices = np.zeros(rows * columns, np.int64)
        run_indices[1:] = coder.decode(change_model, len(run_indices) - 1).cumsum()
        transform_indices[:] = coder.decode(index_model, int(run_indices[-1]) + 1)[run_indices]
    return ColorTransformSet(
        entries.astype(np.int8).reshape(-1, 3), transform_indices.reshape(rows, columns)
    )


def _build_index_models(probability_indices: np.ndarray) -> list[stream.model.Categorical]:
    """Build the entropy models of whether the transform index changes, and of its new value."""
    probabilities = (probability_indices + 0.5) / PROBABILITY_STEPS
    weights = np.array([1 - probabilities[0], probabilities[0]]), probabilities[1:]
    return [stream.model.Categorical(distribution, perfect=False) for distribution in weights]
