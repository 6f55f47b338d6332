"""Provenance tags, which distinguish this project's results from a user's files.

A tag is a short string in the field that a format reserves for the name of the writing program. It
is recognized only in that field, so a paper or an archive that embeds a result is not one.
"""

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hana_imaging.files import MAX_FILE_BYTES, open_atomic

PROVENANCE_TAG = "hana-jscc result"
"""The generic tag. `compute_provenance_tag` appends a digest that identifies the input."""
PROVENANCE_KEY = "written_by"
"""The name of the tag's field: a key near the start of a JSON object, or the last CSV column."""


class ResultKind(StrEnum):
    """The content of a tagged file. The values complete "FILE holds ..." in error messages."""

    IMAGE = "a received image"
    PLOT = "a plot"
    TABLE = "a table"
    RESULTS = "evaluation results"
    ROWS = "the rows of an evaluation, a sweep or a training run"
    SCORES = "the per-image scores of an evaluation"
    TRACE = "a trace"
    RECORDING = "a recording"


class Provenance(NamedTuple):
    """The kind and the tag that are read from a result file."""

    kind: ResultKind
    tag: str


_SCAN_BYTES = 1 << 15
"""The bytes read at each end of a file. A PDF's xref table, 20 bytes an object, follows its tag."""
_DIGEST_LENGTH = 24
"""The hex digits in a tag's digest. It is fixed, since a checksum after it may resemble more."""
_TAG_PATTERN = f"({PROVENANCE_TAG}(?: of [0-9a-f]{{{_DIGEST_LENGTH}}})?)".encode()
_KEY_PATTERN = PROVENANCE_KEY.encode()
_INPUT_TAG_PATTERN = f"({PROVENANCE_TAG} of [0-9a-f]{{{_DIGEST_LENGTH}}})".encode()
_CSV_START_PATTERN = rb'[^\n]*,"?' + _KEY_PATTERN + rb'"?\r?\n[^\n]*,"?'
_FORMAT_PATTERNS = [
    (kind, re.compile(pattern, re.DOTALL))
    for kind, pattern in (
        # Matplotlib writes PNG colour type 6 (RGBA), and our images have type 2 (RGB).
        (ResultKind.PLOT, rb"\x89PNG.{21}\x06.{,200}?tEXtSoftware\0" + _TAG_PATTERN),
        (ResultKind.PLOT, rb"%PDF-1\.4\n%\xac\xdc \xab\xba\n.*/Creator \(" + _TAG_PATTERN),
        (ResultKind.PLOT, rb"<\?xml.{,1000}?<dc:creator>\s*<cc:Agent>\s*<dc:title>" + _TAG_PATTERN),
        (ResultKind.IMAGE, rb"\x89PNG.{,200}?tEXtSoftware\0" + _TAG_PATTERN),
        # JPEG and TIFF have the tag in EXIF.
        (ResultKind.IMAGE, rb"(?:\xff\xd8|II\*\0).{,400}?" + _TAG_PATTERN + rb"\0"),
        (ResultKind.IMAGE, rb"RIFF....WEBP.*" + _TAG_PATTERN + rb"\0{1,3}\Z"),
        # A .npz file has the tag as its zip comment.
        (ResultKind.SCORES, rb"PK.*" + _INPUT_TAG_PATTERN + rb"\Z"),
        (ResultKind.TRACE, rb"PK.*" + _TAG_PATTERN + rb"\Z"),
        (ResultKind.RESULTS, rb'\s*\{.{,2000}?"' + _KEY_PATTERN + rb'": ?"' + _TAG_PATTERN),
        (ResultKind.RECORDING, rb'\s*\{.{,2000}?"(?:core|hana):recorder": ?"' + _TAG_PATTERN),
        (ResultKind.ROWS, _CSV_START_PATTERN + _INPUT_TAG_PATTERN),
        (ResultKind.TABLE, _CSV_START_PATTERN + _TAG_PATTERN),
        (ResultKind.TABLE, rb"(?:%|<!--) " + _TAG_PATTERN),  # LaTeX and Markdown
    )
]


def compute_provenance_tag(source: Path | str) -> str:
    """Compute the tag for the result of one input.

    Args:
        source: A file, which is identified by its real path and contents, or an identifying string.
    """
    digest = hashlib.sha256(
        os.fsencode(os.path.realpath(source) if isinstance(source, Path) else source)
    )
    if isinstance(source, Path):
        # Reading would consume a pipe. A file that cannot be read fails later, with its reason.
        with suppress(OSError):
            if source.is_file() and source.stat().st_size <= MAX_FILE_BYTES:
                with source.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
    return f"{PROVENANCE_TAG} of {digest.hexdigest()[:_DIGEST_LENGTH]}"


def read_provenance_tag(path: Path) -> str | None:
    """Return a file's provenance tag, or None if it is not a result.

    Args:
        path: The file, which need not exist.
    """
    provenance = read_provenance(path)
    return provenance.tag if provenance else None


def read_provenance(path: Path) -> Provenance | None:
    """Return a file's kind and provenance tag, or None if it is not a result.

    Args:
        path: The file, which need not exist.
    """
    if not os.path.isfile(path):
        return None
    if path.suffix == ".sigmf-data":  # raw samples, whose tag is in the metadata file
        return read_provenance(path.with_suffix(".sigmf-meta"))
    try:
        with path.open("rb") as file:
            head_and_tail = file.read(_SCAN_BYTES)
            file.seek(max(len(head_and_tail), file.seek(0, os.SEEK_END) - _SCAN_BYTES))
            head_and_tail += file.read()
    except OSError:
        return None
    for kind, pattern in _FORMAT_PATTERNS:
        if match := pattern.match(head_and_tail):
            tag = match[1].decode()
            if kind is ResultKind.RECORDING and not _has_original_samples(path, tag):
                return None
            return Provenance(kind, tag)
    return None


def _has_original_samples(meta_path: Path, tag: str) -> bool:
    """Return whether a SigMF recording still has the samples that it was tagged with.

    Users store captures under a copy of our metadata, so the tag's presence is not sufficient. The
    tag is derived from the samples' SHA-512, since SigMF tools update `core:sha512`.
    """
    if meta_path.suffix == ".sigmf-collection":  # it has no samples, and each recording has a tag
        return True
    try:
        metadata = json.loads(meta_path.read_bytes())["global"]
        if "core:dataset" in metadata:
            return False
        data_path = meta_path.with_suffix(".sigmf-data")
        if not data_path.is_file():
            return True
        with data_path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha512").hexdigest()
        return checksum == metadata["core:sha512"] and tag in (
            PROVENANCE_TAG,
            compute_provenance_tag(checksum),
        )
    except OSError, ValueError, KeyError, TypeError:
        return False


def build_figure_metadata(path: Path, tag: str = PROVENANCE_TAG) -> dict[str, str]:
    """Build the `metadata` argument of Matplotlib's `savefig` that tags a figure.

    Args:
        path: The .png, .svg or .pdf output file.
        tag: The provenance tag.
    """
    return {"Software" if path.suffix.lower() == ".png" else "Creator": tag}


def format_tag_comment(text_format: str, tag: str = PROVENANCE_TAG) -> str:
    """Return the comment line that tags a table file.

    Args:
        text_format: "latex" or "markdown".
        tag: The provenance tag.
    """
    return f"% {tag}\n" if text_format == "latex" else f"<!-- {tag} -->\n"


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], tag: str = PROVENANCE_TAG) -> None:
    """Write a tagged .npz file atomically.

    Args:
        path: The output file.
        arrays: The arrays by name.
        tag: The provenance tag.
    """
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = tag.encode()
    with open_atomic(path) as file:
        file.write(content.getbuffer())
