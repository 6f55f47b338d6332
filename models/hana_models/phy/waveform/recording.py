"""Writing a frame as a SigMF recording, and reading its `FrameInfo` back from the metadata.

A recording holds one frame. Its samples are [d, antennas]: all the antennas' first symbols, then
their second ones, and so on.
"""

import hashlib
import json
import os
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import sigmf
from torch import Tensor

from hana.errors import InvalidInput, Mismatch
from hana.serialization import serialize_array
from hana.settings import require_range, require_type, validate_csi_location
from hana.v1 import common_pb2
from hana_channel.mimo import Csi
from hana_imaging.files import open_atomic, write_transaction
from hana_imaging.provenance import PROVENANCE_TAG, compute_provenance_tag
from hana_models.phy.waveform.sample_reader import MAX_SAMPLE_RATE, RAW_FORMATS
from hana_models.phy.waveform.sigmf_metadata import (
    COLLECTION_SUFFIX,
    DATA_SUFFIX,
    META_SUFFIX,
    open_recordings,
)
from hana_models.scheme import FRAME_REVISION
from hana_models.serialization import deserialize_frame_info
from hana_models.transmission_config import FrameInfo

SAMPLE_DTYPE = np.dtype("<c8")
"""SigMF's cf32_le, which is also what GNU Radio's file sink writes."""
WAVEFORM_DTYPES = {"cf32": "<f4", "ci16": "<i2", "ci8": "i1"}
"""The type of I and Q in each sample format that `write_waveform` writes."""
FRAME_KEY = "hana:frame"
"""Global metadata key of the frame's parameters."""
CSI_KEY = "hana:report"
"""Global metadata key of the CSI feedback."""
SIGMF_EXTENSION = {"name": "hana", "version": "1.0.0", "optional": True}


def write_recording(path: Path, signals: Tensor, info: FrameInfo) -> None:
    """Write one frame as NAME.sigmf-meta and NAME.sigmf-data.

    Args:
        path: The metadata file, NAME.sigmf-meta.
        signals: Antenna signals, complex [antennas, d].
        info: The frame's parameters and CSI, as a batch of one.
    """
    samples = signals.numpy(force=True).T.astype(SAMPLE_DTYPE).tobytes()
    frame = {entry.name: getattr(info, entry.name) for entry in fields(info) if entry.name != "csi"}
    global_info = {
        "core:datatype": "cf32_le",
        "core:num_channels": len(signals),
        "core:description": f"One frame of hana-jscc {version('hana-jscc')}, a sample a symbol",
        "core:extensions": [SIGMF_EXTENSION],
        FRAME_KEY: frame | {"columns": signals.shape[1]},
        CSI_KEY: {name: _serialize_tensor(part[0]) for name, part in info.csi.tensors.items()}
        | {"csi_at": info.csi.csi_at},
    }
    _write_sigmf(path, samples, global_info)


def write_waveform(
    path: str | os.PathLike[str],
    samples: np.ndarray,
    sample_format: str = "cf32",
    sample_rate: float | None = None,
) -> None:
    """Write time samples as SigMF, for a radio. The metadata does not describe the frame.

    Args:
        path: NAME.sigmf-meta, whose data file interleaves the antennas; or NAME.sigmf-collection,
            which gets the recordings of `list_recording_paths`, one for each antenna.
        samples: Complex [antennas, n], with I and Q within ±1 for an integer format.
        sample_format: A key of `WAVEFORM_DTYPES`. 1 maps to an integer type's maximum.
        sample_rate: In Hz, for `core:sample_rate`.

    Raises:
        InvalidInput: An argument is outside those limits.
    """
    require_type("path", path, str | os.PathLike, "a path")
    path = Path(path)
    _validate_waveform(path, samples, sample_format)
    global_info: dict[str, Any] = {
        "core:datatype": RAW_FORMATS[sample_format],
        "core:description": f"OFDM waveform of hana-jscc {version('hana-jscc')}",
    }
    if sample_rate is not None:
        require_range("the sample rate in Hz", sample_rate, 1, MAX_SAMPLE_RATE)
        global_info["core:sample_rate"] = float(sample_rate)
    dtype = np.dtype(WAVEFORM_DTYPES[sample_format])
    meta_paths = list_recording_paths(path, len(samples))
    is_collection = meta_paths != [path]
    if is_collection:
        global_info["core:collection"] = path.stem
    streams = []
    with write_transaction():
        for meta_path, part in zip(meta_paths, np.split(samples, len(meta_paths)), strict=True):
            components = part.T.astype(np.complex64, order="C").view(np.float32)
            if dtype.kind == "i":
                components = np.rint(components * np.iinfo(dtype).max)
            data = components.astype(dtype).tobytes()
            metadata = _write_sigmf(meta_path, data, global_info | {"core:num_channels": len(part)})
            streams.append({"name": meta_path.stem, "hash": hashlib.sha512(metadata).hexdigest()})
        if is_collection:
            collection = {
                "hana:recorder": PROVENANCE_TAG,
                "core:version": sigmf.__specification__,
                "core:extensions": [SIGMF_EXTENSION],
                "core:streams": streams,
            }
            with open_atomic(path) as file:
                file.write(json.dumps({"collection": collection}).encode())


def list_recording_paths(path: Path, antenna_count: int) -> list[Path]:
    """Return the metadata files of `write_waveform`: NAME-0.sigmf-meta and so on in a collection.

    Args:
        path: The recording or the collection.
        antenna_count: The number of antennas.
    """
    if path.suffix.lower() != COLLECTION_SUFFIX:
        return [path]
    return [path.with_name(f"{path.stem}-{index}{META_SUFFIX}") for index in range(antenna_count)]


def _validate_waveform(path: Path, samples: np.ndarray, sample_format: str) -> None:
    if path.suffix not in (META_SUFFIX, COLLECTION_SUFFIX):
        raise InvalidInput(
            f"cannot write {str(path)!r}: expected the suffix {META_SUFFIX} or {COLLECTION_SUFFIX}"
        )
    if sample_format not in WAVEFORM_DTYPES:
        raise InvalidInput(
            f"sample_format is {sample_format!r:.40}, expected one of {', '.join(WAVEFORM_DTYPES)}"
        )
    require_type("samples", samples, np.ndarray, "a NumPy array")
    if samples.ndim != 2 or not samples.size or samples.dtype.kind != "c":
        raise InvalidInput(
            f"samples is {samples.dtype} {list(samples.shape)}, expected complex [antennas, n]"
        )
    peak = np.maximum(np.abs(samples.real), np.abs(samples.imag)).max()
    if sample_format != "cf32" and not peak <= 1:
        raise InvalidInput(f"samples has a peak of {peak:g}, expected at most 1 in {sample_format}")


def _write_sigmf(path: Path, data: bytes, global_info: dict[str, Any]) -> bytes:
    """Write a recording with its checksum and provenance tag, and return its metadata file."""
    checksum = hashlib.sha512(data).hexdigest()
    tags = {"core:recorder": compute_provenance_tag(checksum), "core:sha512": checksum}
    recording = sigmf.SigMFFile(global_info=tags | global_info)
    recording.add_capture(0)
    metadata = recording.dumps(pretty=False).encode()
    with write_transaction():
        with open_atomic(path.with_suffix(DATA_SUFFIX)) as file:
            file.write(data)
        with open_atomic(path) as file:
            file.write(metadata)
    return metadata


def read_frame_info(path: Path) -> FrameInfo:
    """Read and validate the metadata of `write_recording`. The CSI is restored bit for bit.

    Args:
        path: A recording, an archive, or a collection in which some recording has that metadata.

    Raises:
        InvalidInput if the metadata is missing or malformed, and Mismatch if its frame revision is
        newer than this release's.
    """
    with open_recordings(path) as recordings:
        global_infos = [entry.global_info for entry in recordings if FRAME_KEY in entry.global_info]
    if not global_infos:
        raise InvalidInput(
            f"{str(path)!r} does not describe a frame: "
            f"give --frame the {META_SUFFIX} file from encode, or --waveform ofdm for its waveform"
        )
    frame = global_infos[0][FRAME_KEY]
    csi_metadata = global_infos[0].get(CSI_KEY)
    if any(
        (entry[FRAME_KEY], entry.get(CSI_KEY)) != (frame, csi_metadata)
        for entry in global_infos[1:]
    ):
        raise InvalidInput(f"the recordings in {str(path)!r} describe different frames")
    try:
        return _parse_frame_info(frame, csi_metadata)
    except Mismatch as error:
        raise Mismatch(f"cannot decode {str(path)!r}: {error}") from error
    except KeyError as error:
        raise InvalidInput(f"the frame in {str(path)!r} is damaged: it lacks {error}") from error
    except ValueError as error:
        raise InvalidInput(f"the frame in {str(path)!r} is damaged: {error}") from error


def _parse_frame_info(frame: Any, csi_metadata: Any) -> FrameInfo:
    if not isinstance(frame, dict):
        raise InvalidInput(f"{FRAME_KEY} is {frame!r:.40}, expected a JSON object")
    frame = {"frame_revision": 1} | frame  # revision 1 did not store it
    frame = {"modulation": None, "code_rate": None} | frame  # absent in earlier releases
    revision = frame["frame_revision"]
    if type(revision) is not int or revision < 1:
        raise InvalidInput(f"frame_revision is {revision!r:.40}, expected an integer >= 1")
    if revision > FRAME_REVISION:  # checked first, since its other keys may have changed
        raise Mismatch(
            f"frame_revision is {revision}, but this release decodes up to {FRAME_REVISION}; "
            "upgrade hana-jscc"
        )
    if not isinstance(csi_metadata, dict):
        raise InvalidInput(f"{CSI_KEY} is {csi_metadata!r:.40}, expected a JSON object")
    csi_metadata = {"variation_variance": 0.0} | csi_metadata  # likewise absent in revision 1

    frame_message = common_pb2.FrameInfo()
    for key in common_pb2.FrameInfo.DESCRIPTOR.fields_by_name:
        try:
            frame_message.MergeFrom(common_pb2.FrameInfo(**{key: frame[key]}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInput(f"{key} cannot be {frame[key]!r:.40}") from error
    csi_at = csi_metadata.get("csi_at", "both")  # absent in older recordings
    validate_csi_location(csi_at)
    tensors = {}
    for key in (entry.name for entry in fields(Csi) if entry.name != "csi_at"):
        try:
            tensors[key] = serialize_array(_deserialize_array(csi_metadata[key]))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInput(f"{key} in {CSI_KEY} must be a numeric array") from error
    info = deserialize_frame_info(frame_message, common_pb2.Csi(**tensors, csi_at=csi_at))
    match frame["pilot_columns"]:
        case int(count) | [int(count)] if count >= 0:  # MATLAB's jsonencode writes [16] as 16
            return replace(info, pilot_columns=(count,))
        case value:
            raise InvalidInput(f"pilot_columns is {value!r:.40}, expected one count, such as [16]")


def _serialize_tensor(tensor: Tensor) -> Any:
    """Convert to nested lists, which preserve float32 and which MATLAB reads as matrices."""
    if tensor.is_complex():
        return {"real": tensor.real.tolist(), "imag": tensor.imag.tolist()}
    return tensor.tolist()


def _deserialize_array(value: Any) -> np.ndarray:
    """Invert `_serialize_tensor`, returning a batch of one."""
    if isinstance(value, dict):
        return _deserialize_array(value["real"]) + np.complex64(1j) * _deserialize_array(
            value["imag"]
        )
    with np.errstate(over="ignore"):  # infinity is rejected with the other checks of the CSI
        return np.array([value], np.float32)
