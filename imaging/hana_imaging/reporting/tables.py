"""Tables of result rows, as Markdown, LaTeX or CSV."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from hana.cli.command import escape_unprintable
from hana.errors import InvalidInput
from hana_imaging.provenance import PROVENANCE_TAG, format_tag_comment
from hana_imaging.reporting import keys
from hana_imaging.reporting.labels import (
    apply_labels,
    format_bandwidth,
    has_unequal_bandwidths,
    parse_labels,
)
from hana_imaging.reporting.results import Row, format_csv
from hana_imaging.reporting.series import (
    Series,
    normalize_row,
    pair_series,
    select_rows,
    split_into_series,
)
from hana_imaging.reporting.statistics import Estimate

TABLE_FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv"}
DECIMAL_PLACES = {"ms_ssim": 4, "lpips": 4, "outage_rate": 4, "bandwidth_ratio": 5, "power": 3}
"""The decimal places of measures that do not use the default of two. A difference has one more."""
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*-"}  # after \\, [ and * are options; -- is a dash
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"σ": r"$\sigma$", "²": "$^2$"}
)


@dataclass(frozen=True)
class TableColumn:
    """A column with one estimate of a measure for each series."""

    key: str  # its name in CSV
    heading: str
    cells: list[Estimate | None]
    decimal_places: int
    is_signed: bool = False
    is_fraction: bool = False  # print 1/27 for 0.037


@dataclass(frozen=True)
class Table:
    """A table with one row per series: its settings, then its measures."""

    settings: list[dict[str, str]]
    columns: list[TableColumn]

    def render_text(self, table_format: str, is_tagged: bool = False) -> str:
        """Render the table as text.

        Args:
            table_format: "markdown", "latex" or "csv".
            is_tagged: Whether to include the provenance tag, as a file needs.
        """
        if table_format == "csv":
            return format_csv(self._build_records(), PROVENANCE_TAG if is_tagged else None)
        escape = _escape_latex if table_format == "latex" else _escape_markdown
        headers = [
            *map(keys.get_title, self.settings[0]),
            *(column.heading for column in self.columns),
        ]
        body = [
            [escape(escape_unprintable(text)) for text in settings.values()]
            + [_format_cell(column, index, table_format) for column in self.columns]
            for index, settings in enumerate(self.settings)
        ]
        text = tabulate(
            body,
            [escape(escape_unprintable(text)) for text in headers],
            # "latex_booktabs" would escape the cells again, and their math with them.
            "latex_raw" if table_format == "latex" else "pipe",
            colalign=["left"] * len(self.settings[0]) + ["right"] * len(self.columns),
            disable_numparse=True,
        )
        if table_format == "latex":
            for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
                text = text.replace(r"\hline", rule, 1)
        text += "\n"
        return format_tag_comment(table_format) + text if is_tagged else text

    def _build_records(self) -> list[Row]:
        records: list[Row] = [dict(settings) for settings in self.settings]
        for column in self.columns:
            measure, colon, qualifier = column.key.partition(":")
            names = (column.key, keys.get_interval_key(measure) + colon + qualifier)
            for record, cell in zip(records, column.cells, strict=True):
                for name, value in zip(names, cell or (None, None), strict=True):
                    record[name] = value and round(value, column.decimal_places + 2)
                if all(estimate is None or estimate.ci95 is None for estimate in column.cells):
                    del record[names[1]]
        return records


def build_table(
    rows: list[Row],
    measures: Sequence[str],
    columns: str | None = None,
    series: Sequence[str] = (),
    mean_over: Sequence[str] = (),
    against: tuple[str, str] | None = None,
    labels: Sequence[str] = (),
) -> Table:
    """Build a table with one row per series and one column per measure.

    Args:
        rows: Result rows.
        measures: The keys of the measures.
        columns: A setting for each of whose values every measure gets a column.
        series: The settings that distinguish table rows. By default, they are inferred.
        mean_over: Settings to average over, in addition to `keys.GRID_KEYS`.
        against: A key and a value that select a reference series. Each column is then followed by
            the paired difference from it.
        labels: Renamings of series, OLD=NEW each.
    """
    rows = [normalize_row(row) for row in rows]
    shown_keys = [columns] if columns else []
    keys.require_keys(rows, [*measures, *shown_keys, *series, *mean_over])
    averaged_keys = (*keys.GRID_KEYS, *mean_over)
    lines = split_into_series(rows, shown_keys, averaged_keys, series)
    lines = pair_series(lines, *against, shown_keys) if against else lines
    new_names = parse_labels(labels, lines)
    parts_by_value = _split_into_columns(lines, rows, columns) if columns else {"": lines}
    table_columns = []
    for measure in measures:
        if not any(keys.is_number(row.get(measure)) for row in rows):
            raise InvalidInput(f"no row has a number for {measure!r}")
        decimal_places = _select_decimal_places(rows, measure)
        for column_value, parts in parts_by_value.items():
            key_suffix = ""
            heading = keys.get_title(measure)
            if columns:
                setting_label = keys.format_setting_label(columns, column_value)
                key_suffix = f":{columns}={column_value}"
                heading = f"{heading}, {setting_label}" if len(measures) > 1 else setting_label
            means = [part.estimate_mean(measure) for part in parts]
            table_columns.append(TableColumn(measure + key_suffix, heading, means, decimal_places))
            if against and not (columns == against[0] and _is_reference(parts, against)):
                differences = [part.estimate_difference(measure, averaged_keys) for part in parts]
                key = f"difference_{measure}{key_suffix}"
                heading = f"Less {new_names.get(against[1], against[1])}"
                table_columns.append(
                    TableColumn(key, heading, differences, decimal_places + 1, is_signed=True)
                )
    if "bandwidth_ratio" not in measures and has_unequal_bandwidths(
        lines, [*shown_keys, *averaged_keys]
    ):
        table_columns += _build_bandwidth_columns(lines, columns, parts_by_value)
    settings = [line.settings for line in apply_labels(lines, new_names)]
    used_keys = [key for key in settings[0] if any(values[key] for values in settings)]
    return Table([{key: values[key] for key in used_keys} for values in settings], table_columns)


def select_default_measures(rows: list[Row], columns: str | None) -> list[str]:
    """Return PSNR and, without `columns`, the other scores and any nonzero outage rate.

    Args:
        rows: Result rows.
        columns: The setting that the table's columns show, or None.
    """
    if columns:
        return ["psnr_db"]
    metric_keys = (*keys.BUILTIN_METRIC_KEYS, *keys.list_user_metrics(rows))
    other_scores = [key for key in metric_keys if any(keys.is_number(row.get(key)) for row in rows)]
    return ["psnr_db", *other_scores] + ["outage_rate"] * any(
        row.get("outage_rate") for row in rows
    )


def _select_decimal_places(rows: list[Row], measure: str) -> int:
    """Return a built-in measure's decimal places, or those for four digits of a user's metric."""
    if measure in keys.TITLES or not keys.is_measure(measure, rows):
        return DECIMAL_PLACES.get(measure, 2)
    largest = max(abs(row[measure]) for row in rows if keys.is_number(row.get(measure)))
    return keys.count_decimal_places(largest, 4)


def _is_reference(parts: list[Series], against: tuple[str, str]) -> bool:
    """Return whether `parts`, the cells of one column, contain the reference rows."""
    return any(select_rows(part.rows, against[0], [against[1]]) for part in parts)


def _build_bandwidth_columns(
    lines: list[Series], column_key: str | None, parts_by_value: dict[str, list[Series]]
) -> list[TableColumn]:
    """Return one column of measured ratios, or one for each value of `column_key` if they vary."""
    key = "bandwidth_ratio"
    heading = "Actual ratio"
    groups = {(key, heading): lines}
    if column_key and any(
        len({format_bandwidth(part.rows) for part in line.split_by_setting(column_key).values()})
        > 1
        for line in lines
    ):
        groups = {}
        for value, parts in parts_by_value.items():
            label = keys.format_setting_label(column_key, value)
            groups[f"{key}:{column_key}={value}", f"{heading}, {label}"] = parts
    return [
        TableColumn(
            *names,
            [part.estimate_mean(key) for part in parts],
            DECIMAL_PLACES[key],
            is_fraction=True,
        )
        for names, parts in groups.items()
    ]


def _format_cell(column: TableColumn, index: int, table_format: str) -> str:
    if (cell := column.cells[index]) is None:
        return ""
    if column.is_fraction and cell.mean:
        return keys.format_ratio(cell.mean)
    text = f"{cell.mean:{'+' if column.is_signed else ''},.{column.decimal_places}f}"
    if cell.ci95 is not None:
        text += f" ± {cell.ci95:.{column.decimal_places}f}"
    return (
        "$" + text.replace("±", r"\pm").replace(",", "{,}") + "$"
        if table_format == "latex"
        else text
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    escaped = re.sub(r"(?<=\w)\{-\}(?=\w)", "-", text.translate(_LATEX_ESCAPES))
    escaped = re.sub(r"\{-\}(?=\d)", "$-$", escaped)
    return escaped.replace(r"$\sigma$e$^2$", r"$\sigma_e^2$").replace(r"$\sigma$e", r"$\sigma_e$")


def _split_into_columns(lines: list[Series], rows: list[Row], key: str) -> dict[str, list[Series]]:
    """Return each line's part, which may have no rows, for each value of `key` in `rows`."""
    splits = [(line, line.split_by_setting(key)) for line in lines]
    return {
        value: [parts.get(value) or Series(line.settings, []) for line, parts in splits]
        for value in Series({}, rows).split_by_setting(key)
    }
