"""What a series' label shows beyond its settings: the user's names, and unequal bandwidths."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from hana.errors import InvalidInput
from hana_imaging.reporting import keys
from hana_imaging.reporting.results import Row
from hana_imaging.reporting.series import Series

BANDWIDTH_TOLERANCE = 0.01
"""Bandwidth ratios within this relative difference count as equal: frame lengths are rounded."""


def parse_labels(texts: Iterable[str], series: list[Series]) -> dict[str, str]:
    """Parse renamings, and return the new names by the old ones.

    Args:
        texts: OLD=NEW each, where both sides may contain "=". OLD is a series' whole label, or a
            value that a label shows without its key, such as a model's name.
        series: The series to be renamed.
    """
    names = [
        value
        for member in series
        for key, value in member.settings.items()
        if value and key in keys.SELF_DESCRIBING_KEYS
    ]
    names += [member.label for member in series]
    labels = {}
    for text in texts:
        old_name = max((name for name in names if text.startswith(f"{name}=")), key=len, default="")
        if not (old_name and text[len(old_name) + 1 :].strip()):
            raise InvalidInput(
                f"label must be OLD=NEW, where OLD is one of "
                f"{', '.join(map(repr, dict.fromkeys(names)))}, not {text!r}"
            )
        labels[old_name] = text[len(old_name) + 1 :]
    return labels


def apply_labels(series: list[Series], labels: Mapping[str, str]) -> list[Series]:
    """Return the series under their new names.

    Args:
        series: The series, after any pairing.
        labels: The result of `parse_labels`.

    Raises:
        InvalidInput: If two series would get the same label.
    """
    renamed = []
    old_labels: dict[str, str] = {}
    for member in series:
        if member.label in labels:
            settings = dict.fromkeys(member.settings, "")
            settings |= {next(iter(settings)): labels[member.label]}
        else:
            settings = {
                key: labels.get(value, value) if key in keys.SELF_DESCRIBING_KEYS else value
                for key, value in member.settings.items()
            }
        renamed.append(replace(member, settings=settings))
        new_label = renamed[-1].label
        if old_labels.setdefault(new_label, member.label) != member.label:
            raise InvalidInput(
                f"{old_labels[new_label]!r} and {member.label!r} would both get the label "
                f"{new_label!r}, expected distinct labels"
            )
    return renamed


def has_unequal_bandwidths(series: list[Series], shown_keys: Collection[str]) -> bool:
    """Return whether measured bandwidth ratios differ in a way that the nominal ones do not show.

    Padding makes them differ: a system of whole tiles uses 1/27 for 1/48 on a 96 x 96 image.

    Args:
        series: The series to compare.
        shown_keys: The settings on the axis, in the columns, or averaged over.
    """
    rows = [row for member in series for row in member.rows if row.get("bandwidth_ratio")]
    ratios = [row["bandwidth_ratio"] for row in rows]
    if {"ratio", "bandwidth_ratio"} & {*shown_keys, *series[0].settings}:
        matches = [re.fullmatch(r"1/(\d+\.?\d*)", str(row.get("ratio"))) for row in rows]
        denominators = [float(match[1]) for match in matches if match]
        if len(denominators) == len(rows):
            ratios = list(map(operator.mul, ratios, denominators, strict=True))
    return bool(ratios) and max(ratios) > (1 + BANDWIDTH_TOLERANCE) * min(ratios)


def format_bandwidth(rows: list[Row]) -> str:
    """Format the range of measured bandwidth ratios, such as "1/27" or "1/48 to 1/27".

    Args:
        rows: Result rows.
    """
    ratios = sorted(row["bandwidth_ratio"] for row in rows if row.get("bandwidth_ratio"))
    return " to ".join(dict.fromkeys(map(keys.format_ratio, ratios[:1] + ratios[-1:])))
