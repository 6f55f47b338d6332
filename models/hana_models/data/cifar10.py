"""CIFAR-10 in both official forms: the binary one, and the pickled one that torchvision fetches."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from hana.errors import InvalidInput

IMAGE_BYTES = 3 * 32 * 32
VALIDATION_IMAGE_COUNT = 1000
"""The number of final training images that are held out, up to a tenth of the training set."""
TRAINING_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
TEST_BATCH = "test_batch"
NO_LABEL = -1
"""The label of each image of a pickled batch that has no labels."""


def find_cifar10(directory: Path) -> tuple[Path, str] | None:
    """Return the directory of CIFAR-10's batch files and their suffix, or None.

    Args:
        directory: The directory of the batch files, or its parent.
    """
    for subdirectory, suffix in (("cifar-10-batches-bin", ".bin"), ("cifar-10-batches-py", "")):
        for root in (directory, directory / subdirectory):
            if any((root / (name + suffix)).is_file() for name in (*TRAINING_BATCHES, TEST_BATCH)):
                return root, suffix
    return None


def read_cifar10(root: Path, suffix: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Read one split: its images as uint8 [N, 32, 32, 3], and their labels as int64 [N].

    Args:
        root: The directory of the batch files.
        suffix: ".bin" for the binary form, or "" for the pickled one.
        split: "train", "validation" or "test".
    """
    names = [TEST_BATCH] if split == "test" else TRAINING_BATCHES
    batches = [_read_batch(root / (name + suffix)) for name in names]
    planes, labels = map(np.concatenate, zip(*batches, strict=True))
    rows = slice(None)
    if split != "test":
        split_index = len(planes) - min(VALIDATION_IMAGE_COUNT, max(1, len(planes) // 10))
        rows = slice(split_index) if split == "train" else slice(split_index, None)
    return planes[rows].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), labels[rows]


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a batch file: the red, green and blue planes as uint8 [N, 3072], and the labels."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {str(path)!r}: {error.strerror}") from error
    try:
        if path.suffix == ".bin":  # each record starts with its label
            records = np.frombuffer(data, np.uint8).reshape(-1, 1 + IMAGE_BYTES)
            planes = records[:, 1:]
            labels = records[:, 0].astype(np.int64)
        else:
            batch = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
            planes = batch.get(b"data", batch.get("data")).to_array()
            stored_labels = batch.get(b"labels", batch.get("labels", [NO_LABEL] * len(planes)))
            labels = np.array(stored_labels, np.int64)
        if not planes.size or planes.shape != (len(labels), IMAGE_BYTES):
            raise ValueError(planes.shape)
    except Exception as error:  # a corrupt pickle raises many exception types
        raise InvalidInput(f"{str(path)!r} is truncated, or is not a CIFAR-10 batch") from error
    return planes, labels


class _NumpyPlaceholder:
    """A substitute for NumPy's array and dtype constructors that only stores their arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        """Return the uint8 array that the pickle describes."""
        if self.state is None:  # protocol 5, from a copy that Python 3 saved again
            data, _, shape, order = self.arguments
        else:
            _, shape, _, is_fortran_order, data = self.state
            order = "F" if is_fortran_order else "C"
        return np.frombuffer(data, np.uint8).reshape(shape, order=order)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that never imports or calls the functions that a pickle names."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] != "numpy":
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return _NumpyPlaceholder
