"""The library interface to tables and plots: `hana_models.format_table` and `write_plot`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hana.errors import InvalidInput
from hana.settings import require_type
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import ResultKind
from hana_imaging.reporting import keys, plots, tables
from hana_imaging.reporting.results import PER_IMAGE_KEY, Row

type Keys = str | Iterable[str]
type Reference = str | tuple[str, Any]


def format_table(
    rows: Iterable[Row],
    table_format: str = "markdown",
    *,
    y: Keys = (),
    columns: str | None = None,
    against: Reference | None = None,
    labels: Mapping[str, str] | None = None,
    series: Keys = (),
    mean_over: Keys = (),
) -> str:
    """Return the table that `hana-models table` would print.

    Args:
        rows: The rows of one or more calls of `evaluate`.
        table_format: "markdown", "latex" or "csv".
        y: The measures. The default is PSNR and, without `columns`, every other score.
        columns: A setting for each of whose values every measure gets a column.
        against: A model's name, or a key and a value, for paired differences from that series. It
            requires rows from `evaluate(..., per_picture=True)`.
        labels: New names, by a model's name or a series' whole label.
        series: The settings that distinguish table rows. By default, they are inferred.
        mean_over: Settings to average over, in addition to the SNR and the estimation error.
    """
    if table_format not in (formats := list(tables.TABLE_FORMATS.values())):
        raise InvalidInput(f"table_format is {table_format!r}, expected one of {formats}")
    row_list = _convert_rows(rows, against)
    return tables.build_table(
        row_list,
        _split_keys(y) or tables.select_default_measures(row_list, columns),
        columns,
        _split_keys(series),
        _split_keys(mean_over),
        _convert_reference(against),
        _format_labels(labels),
    ).render_text(table_format)


def write_plot(
    rows: Iterable[Row],
    output: str | os.PathLike[str],
    *,
    x: Keys = "snr_db",
    y: Keys = "psnr_db",
    against: Reference | None = None,
    labels: Mapping[str, str] | None = None,
    series: Keys = (),
    mean_over: Keys = (),
    title: str = "",
    bands: bool = True,
    force: bool = False,
) -> None:
    """Write the figure that `hana-models plot` would write.

    Args:
        rows: The rows of one or more calls of `evaluate`.
        output: A .png, .svg or .pdf path.
        x: The keys of the x axes, a panel each.
        y: The measures, a panel each.
        against, labels, series, mean_over: See `format_table`.
        title: The figure's title.
        bands: Whether to draw the 95% confidence intervals.
        force: Whether `output` may replace a file that is not one of our plots.
    """
    require_type("output", output, str | os.PathLike, "a path")
    row_list = _convert_rows(rows, against)
    plots.write_plot(
        OutputPolicy([], force).reserve_path(Path(output), ResultKind.PLOT, plots.PLOT_SUFFIXES),
        row_list,
        ",".join(_split_keys(x)),
        ",".join(_split_keys(y)),
        _split_keys(series),
        title,
        mean_over=_split_keys(mean_over),
        against=_convert_reference(against),
        bands=bands,
        labels=_format_labels(labels),
    )


def _convert_rows(rows: Iterable[Row], against: Reference | None) -> list[Row]:
    """Return copies whose per-image scores are averaged over the draws, as `read_rows` does."""
    row_list = list(rows) if isinstance(rows, Iterable) else []
    if not (row_list and all(isinstance(row, Mapping) for row in row_list)):
        raise InvalidInput(f"rows is {rows!r:.60}, expected a non-empty list from evaluate")
    if against is not None and not all(PER_IMAGE_KEY in row for row in row_list):
        raise InvalidInput(f"against={against!r} requires evaluate(..., per_picture=True)")
    converted = [dict(row) for row in row_list]
    for row in converted:
        if PER_IMAGE_KEY in row:
            row[PER_IMAGE_KEY] = {
                key: np.mean(scores, 1, float) for key, scores in row[PER_IMAGE_KEY].items()
            }
    return converted


def _split_keys(names: Keys) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names)


def _convert_reference(against: Reference | None) -> tuple[str, str] | None:
    if against is None:
        return None
    key, value = ("model", against) if isinstance(against, str) else against
    return key, keys.format_value(value)


def _format_labels(labels: Mapping[str, str] | None) -> list[str]:
    require_type("labels", labels, Mapping | None, "a dict of new names by old name")
    return [f"{old_name}={new_name}" for old_name, new_name in (labels or {}).items()]
