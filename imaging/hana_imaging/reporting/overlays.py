"""Rows that are shown beside evaluation results: published figures, and a user's own CSV file.

They have `keys.OVERLAY_KEY`, few settings and no per-image scores, so they are never paired.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path

from hana.errors import InvalidInput
from hana_imaging.reporting import keys
from hana_imaging.reporting.results import POSITIONAL_KEYS, Row, read_rows
from hana_imaging.reporting.series import normalize_row, split_into_series

PUBLISHED_PATH = Path(__file__).with_name("published.json")
PUBLISHED_SUFFIX = " (published)"
PUBLISHED_CONDITIONS = (
    "psnr_db on Kodak's 24 images, with --fading awgn --antennas 1x1 --snr 10 --sigma-e2 0, "
    "at ratio 1/48, 1/24 or 1/12"
)
MATCHED_KEYS = ("data", "fading", "antennas", "snr_db", "sigma_e2")
"""The settings in which a result must equal a published figure, besides the bandwidth ratio."""
IMPAIRMENT_KEYS = (
    "propagate",
    "waveform",
    "clip_db",
    "assumed_snr_db",
    "assumed_sigma_e2",
    "feedback_bits",
)
"""The settings that no published figure has, so that a comparable result has them null."""
COLUMN_ALIASES = {
    "snr": "snr_db",
    "psnr": "psnr_db",
    "ratio": "bandwidth_ratio",
    "cbr": "bandwidth_ratio",
    "bpp": "bits_per_pixel",
}


def read_published_rows() -> list[Row]:
    """Return the shipped published figures, each with its `source`."""
    return [
        normalize_row(row) | {"model": row["model"] + PUBLISHED_SUFFIX, keys.OVERLAY_KEY: True}
        for row in read_rows(PUBLISHED_PATH)
    ]


def select_comparable_rows(
    published_rows: list[Row],
    rows: list[Row],
    shown_keys: Collection[str],
    mean_over: Sequence[str] = (),
    series: Sequence[str] = (),
) -> list[Row]:
    """Return the published figures whose settings are those of a table cell or a plotted point.

    A mean that includes other settings, such as other SNRs, is not comparable. If the bandwidth
    ratio is shown, the figures at every ratio are returned.

    Args:
        published_rows: Rows from `read_published_rows`.
        rows: Normalized evaluation rows.
        shown_keys: The settings on the x axes or in the columns.
        mean_over: Settings that are averaged over, in addition to `keys.GRID_KEYS`.
        series: The settings that distinguish series. By default, they are inferred.
    """
    if not rows:
        return []
    cells = split_into_series(rows, shown_keys, (*keys.GRID_KEYS, *mean_over), series)
    if shown_keys:
        splits = (cell.split_by_setting(key) for key in shown_keys for cell in cells)
        cells = [part for parts in splits for part in parts.values()]
    is_ratio_shown = "ratio" in keys.expand_equivalent_keys(shown_keys)
    matched_keys = MATCHED_KEYS if is_ratio_shown else (*MATCHED_KEYS, "ratio")

    def is_comparable(row: Row, published_row: Row) -> bool:
        return all(row.get(key) is None for key in IMPAIRMENT_KEYS) and all(
            key in published_row and row.get(key) == published_row[key] for key in matched_keys
        )

    return [
        published_row
        for published_row in published_rows
        if any(all(is_comparable(row, published_row) for row in cell.rows) for cell in cells)
    ]


def convert_to_overlay(
    rows: list[Row], path: Path, x_keys: Sequence[str], y_keys: Sequence[str]
) -> list[Row]:
    """Convert the rows of a CSV file that names no system to a series named by its path.

    Args:
        rows: The file's rows. A column is named by a key, by its title or by a usual abbreviation,
            in any case. Columns without a header are x and y.
        path: The file.
        x_keys: The settings on the x axes or in the columns.
        y_keys: The measures.
    """
    source = repr(str(path))
    known_keys = {_simplify_name(title): key for key, title in keys.TITLES.items()}
    known_keys |= {_simplify_name(key): key for key in (*keys.TITLES, *x_keys, *y_keys)}
    known_keys |= COLUMN_ALIASES
    if tuple(rows[0]) == POSITIONAL_KEYS:
        if len(x_keys) > 1 or len(y_keys) > 1:
            raise InvalidInput(
                f"{source} does not name its columns, so it is ambiguous with several x or y "
                f"keys; add a header such as '{x_keys[0]},{y_keys[0]}'"
            )
        for name, key in zip(POSITIONAL_KEYS, (*x_keys, *y_keys), strict=True):
            known_keys[name] = COLUMN_ALIASES.get(key, key)
    column_keys = {name: known_keys.get(_simplify_name(name), name) for name in rows[0]}
    if len(set(column_keys.values())) < len(column_keys) or not (
        set(y_keys) & set(column_keys.values())
    ):
        raise InvalidInput(
            f"{source} has the columns {', '.join(map(repr, column_keys))}, expected a header "
            f"such as '{x_keys[0]},{y_keys[0]}'"
        )
    overlay_rows = []
    for row in rows:
        row = {column_keys[name]: value for name, value in row.items()}
        if (ratio := row.get("bandwidth_ratio")) is not None:
            row["bandwidth_ratio"] = _parse_ratio_cell(ratio, source)
            row["ratio"] = keys.format_ratio(row["bandwidth_ratio"])
        for key in y_keys:
            if isinstance(row.get(key), str):
                raise InvalidInput(f"{source}: {key} is {row[key]!r}, expected a number")
        overlay_rows.append({"model": str(path), **row, keys.OVERLAY_KEY: True})
    return overlay_rows


def shorten_overlay_names(rows: list[Row]) -> None:
    """Rename each file's series from its path to its stem, unless another series has that name.

    Args:
        rows: The rows of all files, which are modified.
    """
    stems = {row["model"]: Path(row["model"]).stem for row in rows if keys.OVERLAY_KEY in row}
    name_counts = Counter([*stems.values(), *{row.get("model") for row in rows}])
    for row in rows:
        if keys.OVERLAY_KEY in row and name_counts[stem := stems[row["model"]]] == 1:
            row["model"] = stem


def _simplify_name(name: str) -> str:
    """Return one spelling for "SNR (dB)", "SNR [dB]" and "snr_db"."""
    return re.sub(r"[\W_]", "", name.casefold())


def _parse_ratio_cell(value: object, source: str) -> float:
    try:
        ratio = float(Fraction(str(value)))
    except ValueError, ZeroDivisionError:
        ratio = 0
    if ratio <= 0:
        raise InvalidInput(f"{source}: ratio is {value!r}, expected a positive number or '1/48'")
    return ratio
