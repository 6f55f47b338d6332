"""Variance tables: for each block shape, a codebook of typical spectra.

A table gives every coefficient of a block an index into `VARIANCE_CODEBOOK`. The header holds one
table index per block, so both ends know which coefficients to transmit.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Concatenate
from weakref import WeakKeyDictionary

import constriction
import numpy as np
import torch
from torch import Tensor, nn

from hana_models.phy.hybrid.variance_codebook import (
    VARIANCE_CODEBOOK_SIZE,
)
from hana_models.systems.plus.photo.block_partition import BlockShape

CONTEXT_COUNT = 16
"""A table index is entropy-coded given one of this many activity classes of the adjacent blocks."""
INACTIVE_VARIANCE_INDEX = 48
"""A coefficient below this variance index is seldom transmitted, so it adds no activity."""
SEARCH_SUBSAMPLING_FACTOR = 4
"""The search compares one coefficient in this many individually, and the weaker ones as one band.
"""


@dataclass(frozen=True, eq=False)  # `cache_by_codebooks` hashes it by identity
class HostTables:
    """The data that both ends derive from a codebook, in host memory."""

    # float32 [tables, 2, VARIANCE_CODEBOOK_SIZE]: variance index counts in luma and in chroma
    luma_chroma_histograms: np.ndarray
    activity_classes: list[int]  # each table's class
    entropy_models: list[constriction.stream.model.Categorical]  # one per context


class SpectrumCodebook(nn.Module):
    """The variance tables of one shape. Its symbols are the table indices, then the split types."""

    levels: Tensor  # uint8 [tables, height * width * 3]: each coefficient's variance index
    frequencies: Tensor  # int32 [CONTEXT_COUNT, symbols]: the entropy model's symbol counts
    # the indices of the coefficients of highest mean energy, which the search compares
    compared: Tensor

    def __init__(self, shape: BlockShape, table_count: int) -> None:
        super().__init__()
        self.shape = shape
        self.table_count = table_count
        size = 3 * shape.height * shape.width
        symbol_count = table_count + max(1, len(shape.split_children))
        self.register_buffer(
            "levels", torch.full((table_count, size), INACTIVE_VARIANCE_INDEX, dtype=torch.uint8)
        )
        self.register_buffer(
            "frequencies", torch.ones(CONTEXT_COUNT, symbol_count, dtype=torch.int32)
        )
        self.register_buffer("compared", torch.arange(size // SEARCH_SUBSAMPLING_FACTOR))
        self.register_load_state_dict_post_hook(SpectrumCodebook.clear_caches)

    def clear_caches(self, *_: object) -> None:
        """Discard the data derived from the buffers, after they have changed."""
        vars(self).pop("host_tables", None)

    def __getstate__(self) -> dict[str, object]:
        """Omit the range coder's models, which cannot be pickled. A copy derives its own."""
        return {key: value for key, value in vars(self).items() if key != "host_tables"}

    def get_spectra(self) -> np.ndarray:
        """Return the variance indices on the host, uint8 [tables, height, width, 3]."""
        return self.levels.cpu().numpy().reshape(self.table_count, self.shape.height, -1, 3)

    def compute_code_lengths(self) -> np.ndarray:
        """Compute each symbol's code length in bits, averaged over the contexts."""
        use_counts = self.frequencies.cpu().numpy().sum(0)
        return np.asarray(np.log2(use_counts.sum() / use_counts))

    @functools.cached_property
    def host_tables(self) -> HostTables:
        variance_indices = self.levels.cpu().numpy()
        table_count, size = variance_indices.shape
        groups = 2 * np.arange(table_count)[:, None] + (np.arange(size) % 3 > 0)
        flat = np.bincount(
            (groups * VARIANCE_CODEBOOK_SIZE + variance_indices).ravel(),
            minlength=table_count * 2 * VARIANCE_CODEBOOK_SIZE,
        )
        histograms: np.ndarray = flat.reshape(table_count, 2, VARIANCE_CODEBOOK_SIZE)
        counts = histograms.sum(1)
        # Use integers, so that both ends get the same contexts. The root spaces classes evenly.
        excess = (
            counts
            @ (np.arange(VARIANCE_CODEBOOK_SIZE) - INACTIVE_VARIANCE_INDEX).clip(0)
            * 16
            // size
        )
        activity = np.sqrt(excess / 2).astype(int).clip(0, CONTEXT_COUNT - 1)
        models = [
            constriction.stream.model.Categorical(row.astype(np.float64), perfect=False)
            for row in self.frequencies.cpu().numpy()
        ]
        return HostTables(histograms.astype(np.float32), activity.tolist(), models)


def cache_by_codebooks[**P, T](
    build: Callable[Concatenate[Sequence[SpectrumCodebook], P], T],
) -> Callable[Concatenate[Sequence[SpectrumCodebook], P], T]:
    """Cache data that is derived from codebooks, until they change or are deleted.

    Args:
        build: A function of the codebook of each block shape, and of hashable arguments.
            Its result must not refer to the codebooks.
    """
    caches: WeakKeyDictionary[HostTables, dict[Hashable, T]] = WeakKeyDictionary()

    def get_result(
        codebooks: Sequence[SpectrumCodebook], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        first_tables, *other_tables = (codebook.host_tables for codebook in codebooks)
        cache = caches.setdefault(first_tables, {})
        key = (codebooks[0].levels.device, *other_tables, *args, *kwargs.items())
        if key not in cache:
            with torch.inference_mode(False):
                cache[key] = build(codebooks, *args, **kwargs)
        return cache[key]

    return get_result
