"""Line plots of result rows, sized for a two-column paper and legible in grayscale."""

import math
import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hana.cli.command import escape_unprintable
from hana.errors import InvalidInput, TooLarge
from hana_imaging.files import open_atomic
from hana_imaging.provenance import PROVENANCE_TAG, build_figure_metadata
from hana_imaging.reporting import keys
from hana_imaging.reporting.labels import (
    apply_labels,
    format_bandwidth,
    has_unequal_bandwidths,
    parse_labels,
)
from hana_imaging.reporting.results import Row
from hana_imaging.reporting.series import (
    Series,
    normalize_row,
    pair_series,
    split_into_series,
)

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PANEL_INCHES = (3.5, 2.6)
"""A panel is as wide as a column of an IEEE paper, so that its text is printed unscaled."""
STYLE: dict[Any, Any] = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # like Times; both come with Matplotlib
    "font.size": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "figure.titlesize": 9,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "text.parse_math": False,  # a "$" in a user's name is literal text
}
COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
"""A colour-blind-safe palette after Okabe and Ito. All lines of a system have one colour."""
LINE_STYLES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
MARKERS = "os^vDP<X>*h"
"""Eleven markers and five line styles make 55 lines distinguishable without colour."""
FILL_STYLES = ("none", "full", "left", "bottom", "right")
"""One marker fill for each line style, since a single point has no line."""
MAX_MARKERS = 15
MAX_LINES = 200
MAX_OVERLAY_TICKS = 6
MIN_TICK_SPACING = 0.2
"""The relative distance at which a later system's ratio or array gets a tick of its own."""
MAX_LEGEND_COLUMNS = 6
LOG_SCALE_KEYS = ("bandwidth_ratio", "antennas", "ms_per_picture", "loss")


def write_plot(
    path: Path,
    rows: list[Row],
    x: str,
    y: str,
    series: Sequence[str] = (),
    title: str = "",
    provenance_tag: str = PROVENANCE_TAG,
    **options: Any,
) -> None:
    """Write the figure of `build_figure` atomically.

    Args:
        path: The output file, with one of `PLOT_SUFFIXES`.
        rows, x, y, series, title: See `build_figure`.
        provenance_tag: The tag to store in the file.
        **options: The other arguments of `build_figure`.
    """
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InvalidInput(
            f"cannot write {str(path)!r}: expected one of the suffixes {', '.join(PLOT_SUFFIXES)}"
        )
    # A glyph that the fonts lack is drawn as a box.
    with rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure = build_figure(rows, x, y, series, title, **options)
        with open_atomic(path) as file:
            metadata = build_figure_metadata(path, provenance_tag)
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=200, metadata=metadata)


def build_figure(
    rows: list[Row],
    x: str,
    y: str,
    series: Sequence[str] = (),
    title: str = "",
    mean_over: Sequence[str] = (),
    against: tuple[str, str] | None = None,
    bands: bool = True,
    labels: Sequence[str] = (),
) -> Figure:
    """Build a figure with one panel for each pair of x and y keys, and one line for each series.

    Args:
        rows: Result rows.
        x: The comma-separated keys of the x axes.
        y: The comma-separated keys of the y axes.
        series: The settings that distinguish lines. By default, they are inferred.
        title: The figure's title.
        mean_over: Settings to average over, in addition to `keys.GRID_KEYS`.
        against: A key and a value that select a reference series. The lines are then paired
            differences from it.
        bands: Whether to draw 95% confidence intervals.
        labels: Renamings of series, OLD=NEW each.
    """
    rows = [normalize_row(row) for row in rows]
    # A row's "ratio" is text, so an axis shows the measured ratio.
    x = ",".join("bandwidth_ratio" if key == "ratio" else key for key in x.split(","))
    panels = list(product(y.split(","), x.split(",")))
    keys.require_keys(rows, [*x.split(","), *y.split(","), *series, *mean_over])
    column_count = len(x.split(",")) if "," in x else len(panels)
    size = (PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * len(panels) / column_count)
    figure = Figure(size, layout="constrained")
    averaged_keys = (*keys.GRID_KEYS, *mean_over)
    panel_data = []
    show_bandwidth = False
    for y_key, x_key in panels:
        numeric_rows = [
            row for row in rows if all(keys.is_number(row.get(k)) for k in (x_key, y_key))
        ]
        if not numeric_rows:
            raise InvalidInput(f"no row has numbers for both {x_key!r} and {y_key!r}")
        lines = split_into_series(numeric_rows, (x_key, y_key), averaged_keys, series)
        if len(lines) > MAX_LINES:
            raise TooLarge(
                f"{len(lines)} lines, by {', '.join(lines[0].settings)}, exceed the limit of "
                f"{MAX_LINES}; choose fewer with --where, --mean-over or --series"
            )
        if against or "bandwidth_ratio" not in (x_key, y_key):
            show_bandwidth |= has_unequal_bandwidths(lines, (x_key, *averaged_keys))
        if against:
            shown_key = "ratio" if x_key == "bandwidth_ratio" else x_key
            lines = pair_series(lines, *against, [shown_key])
        panel_data.append((y_key, x_key, numeric_rows, lines))
    new_names = parse_labels(labels, [line for *_, lines in panel_data for line in lines])
    for *_, lines in panel_data:
        lines[:] = [
            line for line in apply_labels(lines, new_names) if line.reference or not against
        ]
    reference_name = new_names.get(against[1], against[1]) if against else None
    line_styles = _assign_line_styles([line for *_, lines in panel_data for line in lines])
    handles = {}
    grid = figure.subplots(len(panels) // column_count, column_count, squeeze=False)
    for axes, (y_key, x_key, numeric_rows, lines) in zip(grid.flat, panel_data, strict=True):
        if against:
            axes.axhline(0, color="black", linewidth=0.6)
        band_alpha = bands * min(0.15, 0.5 / max(len(lines), 1))  # lighter if many overlap
        for line in lines:
            if points := _compute_points(line, x_key, y_key, averaged_keys):
                label = _format_label(line) if show_bandwidth else line.label
                handles[escape_unprintable(label)] = _draw_line(
                    axes, points, line_styles[line.label], band_alpha
                )
        _label_axes(axes, numeric_rows, x_key, y_key, reference_name)
    if not handles:
        raise InvalidInput("there is no other series to pair with")
    if title:
        figure.suptitle(escape_unprintable(title), wrap=True)
    _add_legend(figure, handles)
    return figure


def _format_label(line: Series) -> str:
    """Return the label with the measured bandwidth ratio, and that of the line's reference."""
    ratios = [
        format_bandwidth(series.rows) or "unknown" for series in (line, line.reference) if series
    ]
    return f"{line.label} (actual ratio {' against '.join(ratios)})".lstrip()


def _compute_points(
    line: Series, x: str, y: str, averaged_keys: Sequence[str]
) -> list[tuple[float, ...]]:
    """Return (x, y, interval half-width) tuples: a single one if `x` is a measure such as time."""
    setting = "ratio" if x == "bandwidth_ratio" and "ratio" in line.rows[0] else x
    is_single_point = keys.is_measure(setting, line.rows) and setting != "bandwidth_ratio"
    points = []
    for part in [line] if is_single_point else line.split_by_setting(setting).values():
        x_estimate = part.estimate_mean(x)
        y_estimate = (
            part.estimate_difference(y, averaged_keys) if line.reference else part.estimate_mean(y)
        )
        if x_estimate and y_estimate:
            points.append((x_estimate.mean, y_estimate.mean, y_estimate.ci95 or np.nan))
    return sorted(points)


def _draw_line(
    axes: Axes, points: list[tuple[float, ...]], line_style: dict[str, Any], band_alpha: float
) -> Line2D:
    x, y, half_width = np.array(points).T
    [line] = axes.plot(
        x, y, markevery=-(-len(x) // MAX_MARKERS), markerfacecoloralt="white", **line_style
    )
    if len(x) == 1:
        line.set_linestyle("none")
    if band_alpha and len(x) == 1:
        axes.vlines(x, y - half_width, y + half_width, line_style["color"], linewidth=0.6, zorder=1)
    elif band_alpha:
        axes.fill_between(
            x,
            y - half_width,
            y + half_width,
            color=line_style["color"],
            alpha=band_alpha,
            linewidth=0,
        )
    return line


def _assign_line_styles(lines: list[Series]) -> dict[str, dict[str, Any]]:
    """Return each label's style. If enough exist, markers encode systems and dashes settings."""
    setting_values = {line.label: [*line.settings.values()] or [""] for line in lines}
    systems = list(dict.fromkeys(system for system, *_ in setting_values.values()))
    variants = list(dict.fromkeys(tuple(rest) for _, *rest in setting_values.values()))
    is_factorized = 1 < len(systems) <= len(MARKERS) and 1 < len(variants) <= len(LINE_STYLES)
    line_styles = {}
    for index, (label, (system, *rest)) in enumerate(setting_values.items()):
        system_index = systems.index(system)
        variant_index = variants.index(tuple(rest))
        line_styles[label] = {
            "color": COLORS[(system_index if len(systems) > 1 else index) % len(COLORS)],
            "marker": MARKERS[system_index if is_factorized else index % len(MARKERS)],
            "linestyle": LINE_STYLES[variant_index if is_factorized else index % len(LINE_STYLES)],
            "fillstyle": FILL_STYLES[
                variant_index if is_factorized else index // len(MARKERS) % len(FILL_STYLES)
            ],
        }
    return line_styles


def _label_axes(axes: Axes, rows: list[Row], x: str, y: str, reference_name: str | None) -> None:
    for axis, key, set_scale in (
        (axes.xaxis, x, axes.set_xscale),
        (axes.yaxis, y, axes.set_yscale),
    ):
        if (
            key in LOG_SCALE_KEYS
            and min(row[key] for row in rows) > 0
            and not (reference_name and key == y)
        ):
            set_scale("log")
            low, high = axis.get_data_interval()
            if high > 4 * low:
                axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                axis.set_minor_formatter(NullFormatter())
            else:
                set_scale("linear")
    if x in ("bandwidth_ratio", "antennas"):
        format_tick = keys.format_ratio if x == "bandwidth_ratio" else keys.format_value
        ticks = {
            format_tick(row[x]): row[x] for row in rows if row.get("model") == rows[0].get("model")
        }
        for row in rows:
            if keys.OVERLAY_KEY not in row and not any(
                math.isclose(row[x], tick, rel_tol=MIN_TICK_SPACING) for tick in ticks.values()
            ):
                ticks[format_tick(row[x])] = row[x]
        overlay_ticks = {format_tick(row[x]): row[x] for row in rows if keys.OVERLAY_KEY in row}
        if len(overlay_ticks) <= MAX_OVERLAY_TICKS:
            ticks = overlay_ticks | ticks
        axes.minorticks_off()
        axes.set_xticks(list(ticks.values()), list(ticks))
    label_suffix = f", less {reference_name}" if reference_name else ""
    axes.set(
        xlabel=escape_unprintable(keys.get_title(x)),
        ylabel=escape_unprintable(keys.get_title(y) + label_suffix),
    )
    axes.grid(alpha=0.3, linewidth=0.5)


def _add_legend(figure: Figure, handles: dict[str, Line2D]) -> None:
    """Add a legend below the panels, in as many columns as fit, and enlarge the figure for it."""
    if not any(handles):
        return
    for column_count in range(min(len(handles), MAX_LEGEND_COLUMNS), 0, -1):
        legend = figure.legend(
            handles.values(),
            handles,
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
            handlelength=3,
            columnspacing=1.2,
        )
        width, height = (side / figure.dpi for side in legend.get_window_extent().size)
        if width < figure.get_figwidth() or column_count == 1:
            break
        legend.remove()
    figure.set_size_inches(max(figure.get_figwidth(), width + 0.1), figure.get_figheight() + height)
