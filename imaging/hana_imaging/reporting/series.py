"""Grouping result rows into series: the lines of a plot, or the rows of a table.

Rows are averaged only over the SNR, the estimation error and the settings that the user names. Any
other setting in which they differ separates series, even one unknown to this release.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hana.errors import InvalidInput
from hana_imaging.reporting import keys
from hana_imaging.reporting.keys import format_value
from hana_imaging.reporting.results import Row
from hana_imaging.reporting.statistics import (
    Estimate,
    estimate_paired_difference,
    estimate_row_mean,
)


@dataclass(frozen=True)
class Series:
    """A group of rows, and the settings that distinguish it from the other series."""

    settings: dict[str, str]
    rows: list[Row]
    reference: Series | None = None  # the series that its scores are paired with
    reference_key: str | None = None  # set if `reference` is this series at one value of this key

    @property
    def label(self) -> str:
        """The legend label, such as "hana, pilots 0"."""
        return ", ".join(
            keys.format_setting_label(key, value) for key, value in self.settings.items() if value
        )

    @property
    def is_overlay(self) -> bool:
        """Whether the rows are published figures or a user's own, which cannot be paired."""
        return any(keys.OVERLAY_KEY in row for row in self.rows)

    def split_by_setting(self, key: str) -> dict[str, Series]:
        """Return one series for each formatted value of a setting, in order of first occurrence.

        Args:
            key: The setting.
        """
        reference_groups = _group_rows(self.reference.rows, [key]) if self.reference else {}
        parts = {}
        for (value,), rows in _group_rows(self.rows, [key]).items():
            part = replace(self, rows=rows)
            if key == self.reference_key:
                reference = None if (value,) in reference_groups else self.reference
                part = replace(part, settings=self.settings | {key: value}, reference=reference)
            elif self.reference:
                part = replace(
                    part, reference=replace(self.reference, rows=reference_groups.get((value,), []))
                )
            parts[value] = part
        return parts

    def estimate_mean(self, measure: str) -> Estimate | None:
        """Estimate the mean of a measure over all rows.

        Args:
            measure: The measure's key.
        """
        return estimate_row_mean(self.rows, measure)

    def estimate_difference(self, measure: str, averaged_keys: Collection[str]) -> Estimate | None:
        """Estimate the paired difference from `reference`, or return None if there is none.

        Args:
            measure: The measure's key.
            averaged_keys: The settings that are averaged over.

        Raises:
            InvalidInput: If the two series have different values of those settings.
        """
        if not (self.rows and self.reference and self.reference.rows):
            return None
        grid_keys = sorted(
            set(averaged_keys) - keys.expand_equivalent_keys([self.reference_key or ""])
        )
        points, reference_points = (
            sorted(_format_values(row, grid_keys) for row in series.rows)
            for series in (self, self.reference)
        )
        if points != reference_points:
            raise InvalidInput(
                f"{self.label!r} and {self.reference.label!r} were scored on different grids; "
                "choose the points that they share with --where"
            )
        return estimate_paired_difference(self.rows, self.reference.rows, measure)


def normalize_row(row: Row) -> Row:
    """Return a copy of a row with one spelling for each setting.

    Args:
        row: A result row from any release or command.
    """
    row = dict(row)
    if row.get("ratio") == "default" and row.get("bandwidth_ratio"):
        row["ratio"] = keys.format_ratio(row["bandwidth_ratio"])
    if keys.is_number(row.get("code_rate")):
        row["code_rate"] = keys.format_code_rate(row["code_rate"])
    if keys.is_number(row.get("sigma_e")):
        row["sigma_e"] = round(row["sigma_e"], 6)
    if "symbols" in row and "pilots" in row:  # `sweep` records the pilots sent, not those requested
        row["pilot_columns"] = row.pop("pilots")
    if isinstance(row.get("fading"), str) and "antennas" in row:
        # Remove what other keys record: a square array, equal correlations and the K factor.
        fading = re.sub(r"^(\d+)x\1 | correlation=(\S+),\2(?!\S)", "", row["fading"])
        row["fading"] = re.sub(r"rician K=\S+", "rayleigh", fading)
    return row


def select_rows(rows: list[Row], key: str, values: Iterable[str]) -> list[Row]:
    """Return the rows in which a key has one of the given values.

    Args:
        rows: Result rows.
        key: The key to filter by.
        values: The accepted values as text. Numbers are compared by value.
    """
    texts = set(values)
    numbers = set()
    for text in texts:
        with suppress(ValueError):
            numbers.add(format_value(float(text)))
    return [
        row
        for row in rows
        if format_value(row.get(key))
        in (texts | numbers if keys.is_number(row.get(key)) else texts)
    ]


def split_into_series(
    rows: list[Row],
    shown_keys: Collection[str],
    averaged_keys: Collection[str],
    group_keys: Sequence[str] = (),
) -> list[Series]:
    """Group rows into series.

    Args:
        rows: Normalized result rows.
        shown_keys: The settings on the axes or in the columns.
        averaged_keys: The settings that are averaged over.
        group_keys: The settings that distinguish series. By default, they are inferred.
    """
    covered_keys = keys.expand_equivalent_keys([*shown_keys, *averaged_keys])
    result_rows = [row for row in rows if keys.OVERLAY_KEY not in row]
    series_keys = list(group_keys) or _find_distinguishing_keys(result_rows, covered_keys)
    series = [
        Series(dict(zip(series_keys, values, strict=True)), members)
        for values, members in _group_rows(result_rows, series_keys).items()
    ]
    if overlay_rows := [row for row in rows if keys.OVERLAY_KEY in row]:
        series = _add_overlay_series(series, overlay_rows, covered_keys)
    # Means over different grids are not comparable, so each label lists its grid values.
    for key in averaged_keys:
        grid_labels = [
            ",".join(dict.fromkeys(_list_sorted_values(member.rows, key))) for member in series
        ]
        if len(set(grid_labels) - {""}) > 1 and key not in keys.expand_equivalent_keys(
            [*shown_keys, *series[0].settings]
        ):
            for member, values in zip(series, grid_labels, strict=True):
                member.settings[key] = values
    return series


def pair_series(
    series: list[Series], key: str, value: str, shown_keys: Collection[str] = ()
) -> list[Series]:
    """Return the series, each with the reference whose other settings match its own.

    Args:
        series: All series, including the references.
        key: The setting that identifies the references.
        value: Its value in the references.
        shown_keys: The settings on the axis or in the columns. If `key` is one of them, each series
            is paired with its own rows at `value`.
    """
    if overlays := [member for member in series if member.is_overlay]:
        results = [member for member in series if not member.is_overlay]
        return pair_series(results, key, value, shown_keys) + overlays
    rows = [row for member in series for row in member.rows]
    if not select_rows(rows, key, [value]):
        available_values = dict.fromkeys(format_value(row.get(key)) for row in rows)
        raise InvalidInput(
            f"no series has {key} {value!r}; expected one of {', '.join(available_values)}"
        )
    if key in shown_keys:
        return [
            replace(
                member,
                reference=Series(
                    member.settings | {key: value}, select_rows(member.rows, key, [value])
                ),
                reference_key=key,
            )
            for member in series
        ]
    references = [
        member
        for member in series
        if len(select_rows(member.rows, key, [value])) == len(member.rows)
    ]
    if not references:
        raise InvalidInput(
            f"cannot pair against {key} {value!r}, since every series averages over {key}; "
            f"name {key} in --series"
        )
    varying_keys = [
        name
        for name in series[0].settings
        if len({member.settings[name] for member in references}) > 1
    ]
    references_by_values = {
        _format_values(member.settings, varying_keys): member for member in references
    }
    return [
        member
        if any(member is reference for reference in references)
        else replace(
            member,
            reference=references_by_values.get(_format_values(member.settings, varying_keys)),
        )
        for member in series
    ]


def _add_overlay_series(
    series: list[Series], overlay_rows: list[Row], covered_keys: set[str]
) -> list[Series]:
    """Append the overlays' series. All get the same settings, with "" where a row has none."""
    series_keys = ["model", *(series[0].settings if series else ())]
    for rows in _group_rows(overlay_rows, ["model"]).values():
        series_keys += _find_distinguishing_keys(rows, covered_keys)
    series_keys = list(dict.fromkeys(series_keys))

    def get_common_value(rows: list[Row], key: str) -> str:
        values = {format_value(row[key]) if key in row else "" for row in rows}
        return values.pop() if len(values) == 1 else ""

    overlays = [Series({}, rows) for rows in _group_rows(overlay_rows, series_keys).values()]
    return [
        Series(
            {key: get_common_value(member.rows, key) for key in series_keys} | member.settings,
            member.rows,
        )
        for member in series + overlays
    ]


def _find_distinguishing_keys(rows: list[Row], covered_keys: set[str]) -> list[str]:
    settings = [key for key in keys.list_keys(rows) if not keys.is_measure(key, rows)]
    series_keys = [key for key in keys.SUBJECT_KEYS if key in settings and key not in covered_keys][
        :1
    ]
    for key in settings:
        excluded_keys = {
            *covered_keys,
            *keys.INCIDENTAL_KEYS,
            *keys.expand_equivalent_keys(series_keys),
        }
        if {"dataset", "pictures"} & set(series_keys):
            excluded_keys.add("data")  # a digest, which is less informative
        if key not in excluded_keys and keys.is_varying(rows, key):
            series_keys.append(key)
    points = _group_rows(rows, [*series_keys, *(covered_keys & set(settings))]).values()
    duplicates = [group for group in points if len(group) > 1]
    for key in settings:  # add any other setting that separates two rows at the same point
        if keys.is_function_key(key):  # it is absent from a run without that metric
            continue
        parts = [part for group in duplicates for part in _group_rows(group, [key]).values()]
        if len(parts) > len(duplicates):
            series_keys.append(key)
            duplicates = parts
    return series_keys


def _group_rows(rows: list[Row], group_keys: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[_format_values(row, group_keys)].append(row)
    return groups


def _format_values(row: Row, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(format_value(row.get(name)) for name in names)


def _list_sorted_values(rows: list[Row], key: str) -> list[str]:
    values = [row.get(key) for row in rows if key in row or keys.OVERLAY_KEY not in row]
    numbers = sorted(row[key] for row in rows if keys.is_number(row.get(key)))
    return [
        *map(format_value, numbers),
        *sorted(format_value(value) for value in values if not keys.is_number(value)),
    ]
