"""Reading SigMF metadata: recordings, collections and archives, and where their samples lie.

The `sigmf` package's reader is not used. It misplaces `core:header_bytes` when there are several
captures, and pairs one recording's metadata with another's samples in an archive of several.
"""

import json
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sigmf.sigmffile import dtype_info

from hana.errors import InvalidInput

META_SUFFIX = ".sigmf-meta"
DATA_SUFFIX = ".sigmf-data"
COLLECTION_SUFFIX = ".sigmf-collection"
ARCHIVE_SUFFIXES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")
_COMPLEX_DATATYPE = re.compile(r"c(f32|f64|[iu](8|16|32))(_le|_be)?")


@dataclass(frozen=True)
class RecordingMetadata:
    """The metadata of one SigMF recording."""

    name: str  # for error messages
    path: Path  # of the metadata file
    global_info: dict[str, Any]
    captures: list[dict[str, Any]]


@dataclass(frozen=True)
class SampleFile:
    """The location and format of the samples in one file."""

    name: str
    path: Path
    datatype: str
    channel_count: int
    byte_ranges: list[range]


def is_sigmf(path: Path) -> bool:
    """Return whether a path is SigMF metadata, a collection, an archive, or data with metadata.

    Args:
        path: The file to classify by its name.
    """
    if path.suffix == DATA_SUFFIX:
        return path.with_suffix(META_SUFFIX).exists()
    return path.suffix in (META_SUFFIX, COLLECTION_SUFFIX) or _is_archive(path)


@contextmanager
def open_recordings(path: Path) -> Iterator[list[RecordingMetadata]]:
    """Yield the metadata of each recording, in the order of its collection.

    Args:
        path: A recording, a collection, or an archive, which is unpacked temporarily.
    """
    with ExitStack() as stack:
        with convert_read_errors(str(path)):
            if _is_archive(path):
                index_path = _unpack_archive(path, Path(stack.enter_context(TemporaryDirectory())))
                recordings = _list_recordings(index_path, f"{path}/{index_path.name}")
            else:
                path = path.with_suffix(META_SUFFIX) if path.suffix == DATA_SUFFIX else path
                recordings = _list_recordings(path, str(path))
        yield recordings


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


@contextmanager
def convert_read_errors(name: str) -> Iterator[None]:
    """Convert an `OSError` to `InvalidInput`, which names its file or else `name`."""
    try:
        yield
    except OSError as error:
        file_name = str(error.filename or name)
        raise InvalidInput(f"cannot read {file_name!r}: {error.strerror or error}") from error


def _unpack_archive(path: Path, directory: Path) -> Path:
    """Extract into `directory`, and return the collection file or the only metadata file."""
    path.stat()  # reports a missing file as such
    try:
        shutil.unpack_archive(path, directory, "zip" if path.suffix.lower() == ".zip" else "tar")
    except (
        shutil.ReadError,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
    ) as error:
        raise InvalidInput(f"cannot read the archive {str(path)!r}: {error}") from error
    # macOS adds a hidden "._NAME" member for each file's attributes.
    index_paths = [*directory.rglob(f"[!.]*{COLLECTION_SUFFIX}")] or [
        *directory.rglob(f"[!.]*{META_SUFFIX}")
    ]
    if len(index_paths) != 1:
        raise InvalidInput(
            f"the archive {str(path)!r} holds {len(index_paths)} recordings or collections, "
            f"expected one {META_SUFFIX} file, or one {COLLECTION_SUFFIX} file that orders the "
            "antennas"
        )
    return index_paths[0]


def _list_recordings(path: Path, name: str) -> list[RecordingMetadata]:
    if path.suffix != COLLECTION_SUFFIX:
        return [_read_recording(path, name)]
    collection = _read_json_object(path, name).get("collection")
    streams = collection.get("core:streams") if isinstance(collection, dict) else None
    if not (isinstance(streams, list) and streams):
        raise InvalidInput(f"core:streams in {name!r} must list one recording for each antenna")
    recordings = []
    for stream in streams:
        match stream:
            case {"name": str(stream_name)} | [str(stream_name), _] if "\0" not in stream_name:
                stem = stream_name.removesuffix(META_SUFFIX)
            case _:
                raise InvalidInput(f"core:streams in {name!r} has an entry without a valid name")
        meta_path = path.parent / f"{stem}{META_SUFFIX}"
        nested_path = path.parent / stem / meta_path.name  # an archive's directory per recording
        if not meta_path.exists() and nested_path.exists():
            meta_path = nested_path
        recordings.append(
            _read_recording(meta_path, str(Path(name).parent / f"{stem}{META_SUFFIX}"))
        )
    return recordings


def _read_recording(path: Path, name: str) -> RecordingMetadata:
    metadata = _read_json_object(path, name)
    global_info = metadata.get("global")
    captures = metadata.get("captures", [])
    if not isinstance(global_info, dict):
        raise InvalidInput(f"cannot read {name!r}: SigMF metadata needs a 'global' object")
    if not (isinstance(captures, list) and all(isinstance(capture, dict) for capture in captures)):
        raise InvalidInput(f"cannot read {name!r}: 'captures' must be a list of objects")
    return RecordingMetadata(name, path, global_info, captures)


def _read_json_object(path: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"cannot read {name!r}: invalid JSON ({error})") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"cannot read {name!r}: expected a JSON object")
    return content


def locate_dataset(recording: RecordingMetadata, allow_gaps: bool = False) -> SampleFile:
    """Locate a recording's samples.

    The checksum is ignored, since users store captures under a copy of the transmitter's metadata.

    Args:
        recording: An entry of `open_recordings`.
        allow_gaps: Whether samples may be missing between its captures.
    """
    name = recording.name
    global_info = recording.global_info

    def get_count(section: dict[str, Any], key: str, default: int, minimum: int = 0) -> int:
        value = section.get(key, default)
        if type(value) is not int or value < minimum:
            raise InvalidInput(
                f"cannot read {name!r}: {key} is {value!r:.40}, expected an integer >= {minimum}"
            )
        return value

    datatype = global_info.get("core:datatype")
    if not (isinstance(datatype, str) and _COMPLEX_DATATYPE.fullmatch(datatype)):
        raise InvalidInput(
            f"cannot read {name!r}: core:datatype is {datatype!r:.40}, "
            "expected a complex type such as cf32_le, ci16_le or cu8"
        )
    file_name = global_info.get("core:dataset") or recording.path.with_suffix(DATA_SUFFIX).name
    if not isinstance(file_name, str) or "\0" in file_name:
        raise InvalidInput(
            f"cannot read {name!r}: core:dataset is {file_name!r:.40}, expected a file name"
        )
    path = recording.path.parent / file_name
    channel_count = get_count(global_info, "core:num_channels", 1, minimum=1)
    column_bytes = channel_count * dtype_info(datatype)["sample_size"]
    end = path.stat().st_size - get_count(global_info, "core:trailing_bytes", 0)

    starts = [get_count(capture, "core:sample_start", 0) for capture in recording.captures]
    first_index = get_count(global_info, "core:offset", 0)
    if starts and starts[0] >= first_index:  # some writers count from the file's start instead
        starts = [start - first_index for start in starts]
    byte_ranges = []
    position = 0
    header_total = 0
    source_offsets = set()
    for capture, start in zip(recording.captures, starts, strict=True):
        header_start = header_total + start * column_bytes
        header_bytes = get_count(capture, "core:header_bytes", 0)
        if header_bytes:
            byte_ranges.append(range(position, header_start))
            header_total += header_bytes
            position = header_start + header_bytes
        if "core:global_index" in capture:
            source_offsets.add(get_count(capture, "core:global_index", 0) - start)
    byte_ranges.append(range(position, end))
    if starts != sorted(starts) or position > end:
        raise InvalidInput(
            f"cannot read {name!r}: core:sample_start must ascend, and the captures' header and "
            f"trailing bytes must lie within {file_name!r}"
        )
    if len(source_offsets) > 1 and not allow_gaps:
        raise InvalidInput(
            f"core:global_index in {name!r} shows samples missing between captures, "
            "but a frame must be contiguous"
        )
    return SampleFile(name, path, datatype, channel_count, byte_ranges)
