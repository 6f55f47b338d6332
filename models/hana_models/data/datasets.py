"""Datasets in bounded memory: CIFAR-10, a directory of images, or a tensor.

A store is immutable and keeps its pixels in one tensor. A data loader's workers therefore share
them, whether they are forked or are sent a pickle.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hana.errors import InvalidInput
from hana_imaging.listing import ImageListing, list_images
from hana_imaging.read import read_picture, validate_image_size
from hana_models.data.cifar10 import NO_LABEL, find_cifar10, read_cifar10
from hana_models.data.images import convert_to_pixels, select_dataset
from hana_models.validation import validate_images

READER_THREAD_COUNT = 4
"""The number of files decoded concurrently. Each may take a few hundred MB."""
MIN_THREADED_BYTES = 3 * 128 * 128
"""Below it, dispatching to a thread costs more than decoding. Each group predicts the next."""
VALIDATION_STRIDE = 15
MAX_CACHE_BYTES = {"train": 512 << 20, "validation": 64 << 20, "test": 256 << 20}
"""The cache size for each split's decoded images. For training it holds about 450 Kodak images."""

DataSource = str | os.PathLike[str] | Tensor | np.ndarray
"""A directory, or images as float [N, 3, H, W] in [0, 1] or uint8 [N, H, W, 3]."""


class ImageStore(Sequence[Tensor]):
    """A sequence of uint8 [H, W, 3] images, which callers must not modify. A slice is a list."""

    sizes: list[tuple[int, int]]  # height and width
    digest: str  # a hash of the pixels and their order

    def _get_image(self, index: int) -> Tensor:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        selection = range(len(self))[index]
        return (
            self._get_image(selection)
            if isinstance(selection, int)
            else [*map(self._get_image, selection)]
        )


class TensorImageStore(ImageStore):
    """Images of one size that are in memory already: `pixels` is uint8 [N, H, W, 3]."""

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels.contiguous()
        self.sizes = [(pixels.shape[1], pixels.shape[2])] * len(pixels)
        self.digest = _compute_digest(hashlib.sha256(self.pixels.numpy()), self.sizes)

    def _get_image(self, index: int) -> Tensor:
        return self.pixels[index]


class FileImageStore(ImageStore):
    """Image files, of which the first `cache_bytes` stay decoded.

    Every file is decoded once at the start, so that an invalid one is reported early.
    Epochs visit all images equally often, so evicting by recency would gain nothing.
    A cache that holds under half the images saves little time for its memory, and is dropped.
    """

    def __init__(self, paths: Sequence[Path], cache_bytes: int) -> None:
        self.paths = [path.absolute() for path in paths]
        self.sizes = []
        self._cache_offsets: dict[int, int] = {}
        cache = np.empty(cache_bytes, np.uint8)  # pages are allocated only when written
        used_bytes = 0
        hasher = hashlib.sha256()
        for index, pixels in enumerate(_decode_files(paths)):
            self.sizes.append(pixels.shape[:2])
            hasher.update(np.ascontiguousarray(pixels))
            if used_bytes + pixels.size <= cache_bytes:
                cache[used_bytes : used_bytes + pixels.size] = pixels.ravel()
                self._cache_offsets[index] = used_bytes
                used_bytes += pixels.size
        if 2 * len(self._cache_offsets) < len(paths):
            cache = np.empty(0, np.uint8)
            self._cache_offsets = {}
        self._cache = torch.from_numpy(cache[:used_bytes])
        self.digest = _compute_digest(hasher, self.sizes)

    def _get_image(self, index: int) -> Tensor:
        height, width = self.sizes[index]
        if (start := self._cache_offsets.get(index)) is not None:
            return self._cache[start : start + height * width * 3].view(height, width, 3)
        pixels = read_picture(self.paths[index])
        if pixels.shape[:2] != (height, width):
            raise InvalidInput(f"{str(self.paths[index])!r} changed while it was in use")
        return torch.from_numpy(pixels)


@dataclass(frozen=True)
class ImageDataset:
    """One split of a dataset."""

    images: ImageStore  # uint8 [H, W, 3] each, read on demand
    listing: ImageListing | None = None  # the whole directory's listing, if each image is a file
    file_names: tuple[str, ...] = ()  # those files' paths, relative to the directory
    labels: Tensor | None = None  # int64 [N]: CIFAR-10's, or each top-level subdirectory's index

    @property
    def dataset(self) -> str:
        """The dataset whose weights suit these images: CIFAR10 or PHOTOS."""
        return select_dataset(*np.max(self.sizes, 0))

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each image's height and width."""
        return self.images.sizes

    @property
    def digest(self) -> str:
        """A hash of the pixels and their order, independent of where they are stored."""
        return self.images.digest

    def format_description(self) -> str:
        """Return the summary of the dataset that a command prints."""
        count = len(self.images)
        if self.listing is None:
            return f"found {count} image{'s' * (count != 1)}"
        suffix = "" if count == len(self.listing.image_paths) else f"; using {count}"
        return self.listing.format_summary() + suffix


def load_dataset(source: DataSource, split: str = "test", limit: int | None = None) -> ImageDataset:
    """Load one split of a dataset.

    CIFAR-10 validates on its last 1,000 training images. A directory or a tensor validates on every
    15th image and trains on the others; its test split is all of it.

    Args:
        source: A CIFAR-10 directory, a directory of images, or a tensor of images.
        split: "train", "validation" or "test".
        limit: The number of leading images to keep, or None for all.
    """
    if split not in MAX_CACHE_BYTES:
        raise InvalidInput(f"the split must be one of {', '.join(MAX_CACHE_BYTES)}, not {split!r}")
    if isinstance(source, Tensor | np.ndarray):
        pixels = _convert_tensor_to_pixels(source)
        return ImageDataset(
            TensorImageStore(
                pixels[_select_split_indices(len(pixels), split, "the tensor")[:limit]]
            )
        )
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(f"data must be a directory or a tensor, not {type(source).__name__}")
    directory = Path(source)
    if not directory.is_dir():
        cause = "is a file" if directory.exists() else "does not exist"
        raise InvalidInput(f"the data directory {str(directory)!r} {cause}")
    if batches := find_cifar10(directory):
        pixels, labels = (
            torch.from_numpy(array[:limit]) for array in read_cifar10(*batches, split)
        )
        return ImageDataset(TensorImageStore(pixels), labels=None if NO_LABEL in labels else labels)
    listing = list_images(directory, recursive=True)
    if not (image_paths := listing.image_paths):
        raise InvalidInput(
            f"{listing.format_summary()}; it holds neither CIFAR-10's batches nor images"
        )
    indices = _select_split_indices(len(image_paths), split, repr(str(directory)))[:limit]
    paths = [image_paths[index] for index in indices]
    names = tuple(path.relative_to(directory).as_posix() for path in paths)
    all_labels = _compute_directory_labels([path.relative_to(directory) for path in image_paths])
    store = FileImageStore(paths, MAX_CACHE_BYTES[split])
    return ImageDataset(store, listing, names, None if all_labels is None else all_labels[indices])


def _compute_directory_labels(relative_paths: list[Path]) -> Tensor | None:
    """Index each path's top-level subdirectory in sorted order. None if a path is in none."""
    if any(len(path.parts) == 1 for path in relative_paths):
        return None
    class_names = [path.parts[0] for path in relative_paths]
    return torch.from_numpy(np.unique(class_names, return_inverse=True)[1]).long()


def _select_split_indices(count: int, split: str, source_name: str) -> list[int]:
    """Return a split's indices among `count` images. Of fewer than 15, the last validates."""
    indices = range(count)
    if split == "test":
        return list(indices)
    held_out = indices[VALIDATION_STRIDE - 1 :: VALIDATION_STRIDE] or indices[-1:]
    split_indices = [index for index in indices if (index in held_out) == (split == "validation")]
    if not split_indices:
        raise InvalidInput(f"training needs at least two images in {source_name}, found {count}")
    return split_indices


def _convert_tensor_to_pixels(source: Tensor | np.ndarray) -> Tensor:
    """Convert channels-first or channels-last images to uint8 [N, H, W, 3] on the CPU."""
    try:
        tensor = (
            source.detach().cpu() if isinstance(source, Tensor) else torch.tensor(source.copy())
        )
    except TypeError as error:
        raise InvalidInput(f"images must be float or uint8, not {source.dtype}") from error
    if tensor.ndim != 4 or not len(tensor) or 3 not in (tensor.shape[1], tensor.shape[3]):
        raise InvalidInput(
            f"images must have shape [N, 3, H, W] or [N, H, W, 3], not {list(tensor.shape)}"
        )
    if tensor.dtype != torch.uint8 and not tensor.is_floating_point():
        raise InvalidInput(f"images must be float or uint8, not {tensor.dtype}")
    is_channels_last = tensor.shape[3] == 3 and (
        tensor.dtype == torch.uint8 or tensor.shape[1] != 3
    )
    pixels = tensor if is_channels_last else tensor.permute(0, 2, 3, 1)
    validate_image_size(pixels.shape[2], pixels.shape[1])
    if pixels.dtype == torch.uint8:
        return pixels
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, copy=True)
    return convert_to_pixels(validate_images(images, images.device))


def _decode_files(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    progress = tqdm(paths, "reading", unit="image", disable=None, leave=False, delay=1)
    uses_threads = True
    with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
        for group in batched(progress, READER_THREAD_COUNT):  # noqa: B911
            if uses_threads:
                images = list(executor.map(read_picture, group))
            else:
                images = [read_picture(path) for path in group]
            uses_threads = max(pixels.size for pixels in images) >= MIN_THREADED_BYTES
            yield from images


def _compute_digest(hasher: hashlib._Hash, sizes: list[tuple[int, int]]) -> str:
    hasher.update(np.array(sizes, "<i8"))
    return hasher.hexdigest()[:16]
