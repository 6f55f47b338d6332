"""Result files: JSON with one row per channel, the same rows as CSV, and per-image scores.

CSV files are read both as this project writes them and as spreadsheets save them.
"""

import csv
import hashlib
import io
import json
import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hana.cli.command import escape_unprintable
from hana.errors import InvalidInput
from hana_imaging.files import open_atomic
from hana_imaging.provenance import PROVENANCE_KEY, PROVENANCE_TAG, write_arrays

FORMAT_VERSION = 1
SCORES_SUFFIX = ".scores.npz"
PER_IMAGE_KEY = "per_picture"
"""The key of an in-memory row that maps each measure to its means over the draws, [images]."""

DELIMITERS = ",;\t|"
POSITIONAL_KEYS = ("x", "y")
"""The keys of a file of two numeric columns without a header."""
TEXT_KEYS = frozenset(
    ("model", "run", "stage", "dataset", "data", "weights", "fingerprint", "matrices", "geometry")
)
"""Columns of names and digests, which stay text even if they look like numbers."""
LITERALS = {"true": True, "false": False} | dict.fromkeys(("", "na", "n/a", "#n/a", "null"))
GROUP_SEPARATORS = {".": ",", ",": "."}
"""The thousands separator that goes with each decimal separator."""
NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{group} '’\xa0\u202f]\d{{3}})+)"
        rf"(?:[{decimal}]\d*)?(?<=\d)(?:[eE][+-]?\d+)?"
    )
    for decimal, group in GROUP_SEPARATORS.items()
}

Row = dict[str, Any]


def write_results(
    path: Path,
    rows: list[Row],
    summary: list[Row],
    provenance_tag: str = PROVENANCE_TAG,
    **metadata: object,
) -> None:
    """Write a JSON result file atomically, with one row per line.

    Args:
        path: The output file.
        rows: Result rows.
        summary: The entries that aggregate the rows.
        provenance_tag: The tag to store in the file.
        **metadata: Further top-level fields, such as the command.
    """

    def format_entries(entries: list[Row]) -> str:
        return "[\n" + ",\n".join(json.dumps(entry, allow_nan=False) for entry in entries) + "\n]"

    header = json.dumps(
        {"format_version": FORMAT_VERSION, PROVENANCE_KEY: provenance_tag, **metadata}
    )[:-1]
    with open_atomic(path) as file:
        file.write(
            f'{header},\n"summary": {format_entries(summary)},\n'
            f'"rows": {format_entries(rows)}}}\n'.encode()
        )


def write_scores(
    path: Path, rows: list[Row], arrays: Mapping[str, np.ndarray], provenance_tag: str
) -> None:
    """Write per-image scores as a .npz file, with a digest that associates them with `rows`.

    Args:
        path: The output file.
        rows: The rows that were computed from the scores.
        arrays: Each measure as [rows, images, draws].
        provenance_tag: The tag to store in the file.
    """
    write_arrays(path, {**arrays, "rows_digest": np.array(_hash_rows(rows))}, provenance_tag)


def read_rows(path: Path) -> list[Row]:
    """Read the rows of a result file.

    Args:
        path: A JSON, CSV or TSV file.

    Returns:
        The rows. They have `PER_IMAGE_KEY` if a JSON file's scores file is in the same directory.
    """
    if path.suffix.lower() in (".csv", ".tsv"):
        return _add_csi_location(_read_csv(path))
    content = _read_json(path)
    rows = content["rows"]
    digest = _hash_rows(content["rows"])
    # The second name applies if both files were renamed.
    for name in (Path(str(content.get("scores"))).name, path.stem + SCORES_SUFFIX):
        stored = read_arrays(path.parent / name)
        if str(stored.get("rows_digest")) == digest:
            means = {
                key: values.mean(2, float) for key, values in stored.items() if values.ndim == 3
            }
            for index, row in enumerate(rows):
                row[PER_IMAGE_KEY] = {key: values[index] for key, values in means.items()}
            break
    return _add_csi_location(rows)


def _add_csi_location(rows: list[Row]) -> list[Row]:
    """Set `csi_at` to "both" in the rows of `eval` and `sweep` that predate that key."""
    for row in rows:
        if "sigma_e2" in row and "weights" in row:
            row.setdefault("csi_at", "both")
    return rows


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of a .npz file, or return an empty dict if it is missing or corrupt.

    Args:
        path: The file.
    """
    try:
        with np.load(path) as stored:
            return dict(stored)
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return {}


def format_csv(rows: list[Row], provenance_tag: str | None = PROVENANCE_TAG) -> str:
    """Format rows as CSV.

    Args:
        rows: Result rows.
        provenance_tag: The value of the last column, or None to omit that column.
    """
    tagged_rows = (
        [row | {PROVENANCE_KEY: provenance_tag} for row in rows] if provenance_tag else rows
    )
    keys = list(dict.fromkeys(key for row in rows for key in row)) + [PROVENANCE_KEY] * bool(
        provenance_tag
    )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_cell, keys))
    writer.writerows([_escape_cell(row.get(key)) for key in keys] for row in tagged_rows)
    return text.getvalue()


def write_csv(path: Path, rows: list[Row], provenance_tag: str = PROVENANCE_TAG) -> None:
    """Write rows as a tagged CSV file, atomically.

    Args:
        path: The output file.
        rows: Result rows.
        provenance_tag: The value of the last column.
    """
    with open_atomic(path) as file:
        file.write(format_csv(rows, provenance_tag).encode())


def _escape_cell(value: object) -> object:
    """Prefix text with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(value, str):
        return value
    value = escape_unprintable(value)
    return f"'{value}" if _is_formula(value) else value


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {str(path)!r}: {error.strerror}") from error


def _read_json(path: Path) -> dict[str, Any]:
    data = _read_bytes(path)
    try:
        content = json.loads(data)
        version = content["format_version"]
        content["rows"] = [*map(dict, content["rows"])]
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{str(path)!r} is not a JSON file from 'hana-models eval'") from error
    if version != FORMAT_VERSION:
        raise InvalidInput(
            f"{str(path)!r} has format version {version}, but this release reads {FORMAT_VERSION}"
        )
    return content


def _read_csv(path: Path) -> list[Row]:
    data = _read_bytes(path)
    try:
        rows = _parse_csv(data.decode("utf-8-sig"), str(path))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidInput(f"{str(path)!r} is not a CSV file in UTF-8") from error
    return [{key: value for key, value in row.items() if key != PROVENANCE_KEY} for row in rows]


def _hash_rows(rows: list[Row]) -> str:
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _is_formula(text: str) -> bool:
    """Return whether a spreadsheet would evaluate `text`."""
    return text.lstrip().startswith(("=", "+", "-", "@"))


def _parse_csv(text: str, source: str) -> list[dict[str, Any]]:
    """Return one dict for each row of `text`. `source` names the file in error messages.

    The header determines the delimiter, and the numeric cells the decimal separator.
    """
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's delimiter declaration
    first_line = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
    delimiter = max(DELIMITERS, key=first_line.count)
    if match := re.fullmatch(r"[^;\t]*\d\"? *([;\t]) *\"?[-+−]?\d[^;\t]*", first_line):
        delimiter = match[1]  # two numbers, whose commas are decimal separators
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    if not lines:
        return []
    if len(lines[0][1]) == 2 and _parse_number(lines[0][1][1].strip()):
        lines.insert(0, (0, list(POSITIONAL_KEYS)))
    header_line_number = lines[0][0]
    header = [key.strip() for key in lines[0][1]]
    names = [key for key in header if key]
    if len(names) < 2 or len(set(names)) < len(names):
        raise InvalidInput(
            f"{source!r}, line {header_line_number}: expected a header of distinct keys separated "
            f"by commas, semicolons or tabs, not {delimiter.join(header)[:80]!r}"
        )
    records = {}
    for line_number, cells in lines[1:]:
        if any(map(str.strip, cells[len(header) :])):
            raise InvalidInput(
                f"{source!r}, line {line_number}: {len(cells)} cells separated by {delimiter!r}, "
                f"expected at most the header's {len(header)}"
            )
        cells += [""] * (len(header) - len(cells))
        records[line_number] = {key: cell for key, cell in zip(header, cells, strict=False) if key}
    decimals = _infer_decimal_separators(
        {cell.strip() for row in records.values() for k, cell in row.items() if k not in TEXT_KEYS}
    )
    return [
        {
            key: _parse_text(cell)
            if key in TEXT_KEYS
            else _parse_value(cell.strip(), decimals, f"{source!r}, line {line_number}, {key}")
            for key, cell in record.items()
        }
        for line_number, record in records.items()
    ]


def _infer_decimal_separators(cells: set[str]) -> set[str]:
    """Return the decimal separators that the file may use: both, if no cell decides."""
    readings = [_parse_number(cell) for cell in cells]
    if unambiguous := {decimal for reading in readings if len(reading) == 1 for decimal in reading}:
        return unambiguous
    has_comma = any(reading and "," in cell for reading, cell in zip(readings, cells, strict=True))
    return {".", ","} if has_comma else {"."}


def _parse_number(cell: str) -> dict[str, int | float]:
    """Return the value of `cell` under each decimal separator for which it is a number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    readings: dict[str, int | float] = {}
    for decimal, pattern in NUMBER_PATTERNS.items():
        if pattern.fullmatch(cell):
            digits = re.sub(rf"[^\deE+{decimal}-]", "", cell).replace(",", ".")
            readings[decimal] = int(digits) if digits.isdigit() else float(digits)
    return readings


def _parse_text(cell: str) -> str | None:
    """Remove the apostrophe that the writer puts before a formula."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell or None


def _parse_value(cell: str, decimals: set[str], location: str) -> object:
    """Return a number, a boolean or None if `cell` spells one, and otherwise its text."""
    if cell.lower() in LITERALS:
        return LITERALS[cell.lower()]
    if cell.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return None
    values = [value for decimal, value in _parse_number(cell).items() if decimal in decimals]
    if not values:
        return _parse_text(cell)
    if values[0] != values[-1]:
        raise InvalidInput(
            f"{location}: {cell!r} is ambiguous between {values[0]} and {values[-1]}; "
            "save the file with decimal points and no thousands separators"
        )
    return values[0] if math.isfinite(values[0]) else None
