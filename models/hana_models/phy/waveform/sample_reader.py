"""Reading received samples: raw files, and SigMF recordings, collections and archives."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sigmf.sigmffile import dtype_info
from torch import Tensor

from hana.errors import InvalidInput
from hana.settings import MAX_ANTENNAS, require_range, require_type
from hana_models.phy.waveform.sigmf_metadata import (
    SampleFile,
    convert_read_errors,
    is_sigmf,
    locate_dataset,
    open_recordings,
)

RAW_DATATYPE = "cf32_le"
"""The datatype of raw sample files, as GNU Radio's file sink writes them."""
RAW_FORMATS = {"cf32": RAW_DATATYPE, "ci16": "ci16_le", "ci8": "ci8", "cu8": "cu8"}
"""The SigMF datatype of each sample format of a raw capture."""
RAW_SUFFIX_FORMATS = {f".{name}": name for name in RAW_FORMATS} | {
    ".cs16": "ci16",
    ".sc16": "ci16",
    ".cs8": "ci8",
    ".sc8": "ci8",
}
"""The sample format that a file name implies. Any other suffix implies cf32."""
MAX_SAMPLE_RATE = 1e12
"""SigMF's limit on `core:sample_rate`, in Hz."""
CHUNK_LENGTH = 1 << 16
"""The samples per antenna that `open_capture` reads at a time."""


class ReceivedSamples(NamedTuple):
    """One received frame."""

    signals: Tensor  # complex64 [antennas, d]
    is_unsigned: bool  # the zero level was assumed, since SigMF does not record it


@dataclass(frozen=True)
class CaptureStream:
    """A capture on disk. Iterating it, once, reads consecutive chunks: complex [n_rx, n]."""

    chunks: Iterator[np.ndarray]
    sample_rate: float | None  # in Hz, if the metadata has it

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.chunks


def read_samples(path: Path, antenna_count: int, column_count: int) -> ReceivedSamples:
    """Read one frame of samples, checking the file lengths first.

    Args:
        path: A raw cf32 file, or a SigMF recording, collection or archive.
        antenna_count: The expected number of receive antennas.
        column_count: The expected number of samples per antenna.

    Raises:
        InvalidInput if the file is unreadable, has another size, or holds NaN or infinity.
    """
    if not is_sigmf(path):
        with convert_read_errors(str(path)):
            dataset = SampleFile(str(path), path, RAW_DATATYPE, 1, [range(path.stat().st_size)])
            return _read_datasets(path, [dataset], antenna_count, column_count)
    with open_recordings(path) as recordings, convert_read_errors(str(path)):
        datasets = list(map(locate_dataset, recordings))
        return _read_datasets(path, datasets, antenna_count, column_count)


@contextmanager
def open_capture(
    path: str | os.PathLike[str], sample_format: str | None = None, antenna_count: int | None = None
) -> Iterator[CaptureStream]:
    """Open a capture of any length, to be read in bounded memory.

    An incomplete last sample is ignored. A collection's shorter recordings are padded with zeros.

    Args:
        path: A raw file or pipe, or a SigMF recording, collection or archive.
        sample_format: A key of `RAW_FORMATS`, for a raw file. The default follows its suffix.
        antenna_count: The number of antennas that a raw file interleaves. The default is 1.

    Raises:
        InvalidInput: The capture is unreadable, or an argument contradicts its metadata.
    """
    require_type("path", path, str | os.PathLike, "a path")
    path = Path(path)
    if sample_format not in (None, *RAW_FORMATS):
        raise InvalidInput(
            f"sample_format is {sample_format!r:.40}, expected one of {', '.join(RAW_FORMATS)}"
        )
    if antenna_count is not None:
        require_type("the antenna count", antenna_count, Integral, "an integer")
        require_range("the antenna count", antenna_count, 1, MAX_ANTENNAS)
    if not is_sigmf(path):
        sample_format = sample_format or RAW_SUFFIX_FORMATS.get(path.suffix.lower(), "cf32")
        datatype = RAW_FORMATS[sample_format]
        dataset = SampleFile(str(path), path, datatype, antenna_count or 1, [range(sys.maxsize)])
        yield CaptureStream(_read_chunks(dataset), None)
        return
    with open_recordings(path) as recordings:
        with convert_read_errors(str(path)):
            datasets = [locate_dataset(recording, allow_gaps=True) for recording in recordings]
        channel_count = sum(dataset.channel_count for dataset in datasets)
        require_range(f"the channel count of {str(path)!r}", channel_count, 1, MAX_ANTENNAS)
        if antenna_count not in (None, channel_count):
            raise InvalidInput(
                f"the antenna count is {antenna_count}, but {str(path)!r} has {channel_count}"
            )
        for dataset in datasets:
            if sample_format and dataset.datatype != RAW_FORMATS[sample_format]:
                raise InvalidInput(
                    f"the sample format is {sample_format}, "
                    f"but core:datatype in {dataset.name!r} is {dataset.datatype}"
                )
        sample_rate = recordings[0].global_info.get("core:sample_rate")
        if not (isinstance(sample_rate, int | float) and 0 < sample_rate <= MAX_SAMPLE_RATE):
            sample_rate = None  # it only labels the results
        yield CaptureStream(_merge_chunks(datasets), sample_rate)


def _read_datasets(
    path: Path, datasets: list[SampleFile], antenna_count: int, column_count: int
) -> ReceivedSamples:
    channel_counts = [dataset.channel_count for dataset in datasets]
    if channel_counts == [1]:  # one channel may hold all the antennas, interleaved
        channel_counts = [antenna_count]
    if sum(channel_counts) != antenna_count:
        raise InvalidInput(
            f"{str(path)!r} has {sum(channel_counts)} channels, "
            f"but the receiver has {antenna_count} antennas"
        )
    parts = [
        _read_dataset(dataset, channel_count, column_count)
        for dataset, channel_count in zip(datasets, channel_counts, strict=True)
    ]
    with np.errstate(over="ignore"):
        signals = np.concatenate(parts, 1).T.astype(np.complex64, order="C")
    if not np.isfinite(signals).all():
        raise InvalidInput(f"the samples in {str(path)!r} hold NaN or infinity")
    is_unsigned = any(dtype_info(dataset.datatype)["is_unsigned"] for dataset in datasets)
    return ReceivedSamples(torch.from_numpy(signals), is_unsigned)


def _read_dataset(dataset: SampleFile, channel_count: int, column_count: int) -> np.ndarray:
    """Read complex128 [column_count, channel_count], scaling integer types to [-1, 1)."""
    info = dtype_info(dataset.datatype)
    sample_count = sum(map(len, dataset.byte_ranges)) / info["sample_size"]
    if sample_count != channel_count * column_count:
        raise InvalidInput(
            f"{dataset.name!r} holds {sample_count:.12g} samples "
            f"({sample_count / channel_count:.10g} an antenna), but the frame has "
            f"{channel_count * column_count} ({column_count} on each of {channel_count} antennas)"
        )
    content = bytearray()
    with dataset.path.open("rb") as file:
        for byte_range in dataset.byte_ranges:
            file.seek(byte_range.start)
            content += file.read(len(byte_range))
    return _convert_samples(content, dataset.datatype, channel_count, np.float64)


def _merge_chunks(datasets: list[SampleFile]) -> Iterator[np.ndarray]:
    """Read the files in step, and stack their channels."""
    offsets = np.cumsum([0, *(dataset.channel_count for dataset in datasets)])
    for parts in zip_longest(*map(_read_chunks, datasets), fillvalue=np.empty((0, 0))):
        chunk = np.zeros((offsets[-1], max(part.shape[1] for part in parts)), np.complex64)
        for offset, part in zip(offsets[:-1], parts, strict=True):
            chunk[offset : offset + len(part), : part.shape[1]] = part
        yield chunk


def _read_chunks(dataset: SampleFile) -> Iterator[np.ndarray]:
    """Yield complex64 [channels, CHUNK_LENGTH], and then the remaining samples."""
    column_bytes = dataset.channel_count * dtype_info(dataset.datatype)["sample_size"]
    chunk_bytes = CHUNK_LENGTH * column_bytes
    content = b""

    def convert_content(data: bytes) -> np.ndarray:
        return _convert_samples(data, dataset.datatype, dataset.channel_count, np.float32).T

    with convert_read_errors(dataset.name), dataset.path.open("rb") as file:
        for byte_range in dataset.byte_ranges:
            if byte_range.start:  # a pipe cannot seek
                file.seek(byte_range.start)
            remaining_bytes = len(byte_range)
            while data := file.read(min(remaining_bytes, chunk_bytes - len(content))):
                remaining_bytes -= len(data)
                content += data
                if len(content) == chunk_bytes:
                    yield convert_content(content)
                    content = b""
    yield convert_content(content[: len(content) - len(content) % column_bytes])


def _convert_samples(
    content: bytes | bytearray, datatype: str, channel_count: int, real_type: type[np.floating]
) -> np.ndarray:
    """Parse complex [n, channel_count], scaling integer types to [-1, 1)."""
    info = dtype_info(datatype)
    with np.errstate(over="ignore", invalid="ignore"):  # callers reject NaN and infinity
        components = np.frombuffer(content, info["component_dtype"]).astype(real_type)
    if info["is_fixedpoint"]:
        full_scale = 2 ** (8 * info["component_size"] - 1)
        zero_level = full_scale - 0.5 if info["is_unsigned"] else 0  # the middle of the range
        components = (components - zero_level) / full_scale
    return components.view(np.result_type(real_type, np.complex64)).reshape(-1, channel_count)
