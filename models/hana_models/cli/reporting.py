"""`hana-models plot` and `hana-models table`. Nothing here imports torch."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from hana.cli.command import escape_unprintable
from hana.errors import InvalidInput, UsageError, convert_to_usage_errors
from hana_imaging.files import open_atomic
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import ResultKind, compute_provenance_tag
from hana_imaging.reporting import keys, overlays, tables
from hana_imaging.reporting.results import Row, read_rows
from hana_imaging.reporting.series import normalize_row, select_rows


def run_plot(args: argparse.Namespace) -> None:
    """Plot the result files or training histories that `args` names."""
    from hana_imaging.reporting.plots import PLOT_SUFFIXES, write_plot

    output_policy = OutputPolicy(args.results, args.force)
    provenance_tag = compute_provenance_tag(" ".join(map(compute_provenance_tag, args.results)))
    if args.output:
        output_policy.reserve_path(args.output, ResultKind.PLOT, PLOT_SUFFIXES)
    else:
        [args.output] = output_policy.reserve_default_paths(
            Path(), "plot", [".png"], provenance_tag
        )
    default_x = "snr_db" if args.results else "ratio"
    x_keys = (args.x or default_x).split(",")
    rows = _load_selected_rows(args, x_keys, (args.y or "psnr_db").split(","))
    x = default_x
    y = "psnr_db"
    if all(map(_is_history, rows)):
        history_keys = ("loss", "validation_loss", "validation_db")
        logged_keys = [key for key in history_keys if _has_numeric_value(rows, key)]
        x = "step"
        y = ",".join(logged_keys or ["loss"])
    options = {"mean_over": args.mean_over, "against": args.against, "bands": args.bands}
    write_plot(
        args.output,
        rows,
        args.x or x,
        args.y or y,
        args.series,
        args.title,
        provenance_tag,
        labels=args.label,
        **options,
    )
    print(escape_unprintable(f"wrote {args.output}"))


def run_table(args: argparse.Namespace) -> None:
    """Print or write a table of the result files that `args` names."""
    table_format = reserve_table_output(args, args.results)
    measures = [key for argument in args.y for key in argument.split(",")]
    rows = _load_selected_rows(
        args, [args.columns] if args.columns else [], measures or ["psnr_db"]
    )
    measures = measures or tables.select_default_measures(rows, args.columns)
    table = tables.build_table(
        rows, measures, args.columns, args.series, args.mean_over, args.against, args.label
    )
    output_table(table, table_format, args.output)


def reserve_table_output(args: argparse.Namespace, inputs: list[Path]) -> str:
    """Validate a table's output path before any work, and return the table's format.

    Args:
        args: The parsed -o, --format and --force flags.
        inputs: The files that must not be overwritten.
    """
    if args.output:
        suffixes = () if args.format else tables.TABLE_FORMATS
        OutputPolicy(inputs, args.force).reserve_path(args.output, ResultKind.TABLE, suffixes)
    return args.format or (
        tables.TABLE_FORMATS[args.output.suffix.lower()] if args.output else "markdown"
    )


def output_table(table: tables.Table, table_format: str, output: Path | None) -> None:
    """Write a table to a file, or print it.

    Args:
        table: The table.
        table_format: "markdown", "latex" or "csv".
        output: The output file, or None for standard output.
    """
    if output:
        with open_atomic(output) as file:
            file.write(table.render_text(table_format, is_tagged=True).encode())
    print(
        escape_unprintable(f"wrote {output}")
        if output
        else table.render_text(table_format).rstrip("\n")
    )


def _load_selected_rows(
    args: argparse.Namespace, shown_keys: Sequence[str], measures: Sequence[str]
) -> list[Row]:
    """Return the selected rows of the files, and with --published the comparable figures."""
    if not (args.results or args.published):
        raise UsageError("expected at least one FILE, or --published")
    rows = [
        row
        for path in dict.fromkeys(args.results)
        for row in _load_file_rows(path, len(args.results) > 1, shown_keys, measures)
    ]
    if args.results and not rows:
        raise InvalidInput("the files hold no rows")
    overlays.shorten_overlay_names(rows)
    has_results = any(keys.OVERLAY_KEY not in row for row in rows)
    published = [
        row
        for row in overlays.read_published_rows()
        if "psnr_db" in measures and _has_any_key(row, shown_keys)
    ]
    rows = _filter_rows(args, rows + published if args.published else rows)
    if args.published:
        published = [row for row in published if row in rows]
        rows = [row for row in rows if row not in published]
    if has_results:
        result_rows = [row for row in rows if keys.OVERLAY_KEY not in row]
        published = overlays.select_comparable_rows(
            published, result_rows, shown_keys, args.mean_over, args.series
        )
    if not args.published:
        if has_results and published:
            print("--published would add published figures for these settings", file=sys.stderr)
        return rows
    if not published:
        raise InvalidInput(
            f"no published figure is comparable: they are {overlays.PUBLISHED_CONDITIONS}, and "
            "not means over other settings; choose such rows with --where"
        )
    for model, source in dict.fromkeys((row["model"], row["source"]) for row in published):
        print(f"{model}: {source}", file=sys.stderr)
    return rows + published


def _load_file_rows(
    path: Path, is_one_of_several: bool, shown_keys: Sequence[str], measures: Sequence[str]
) -> list[Row]:
    rows = read_rows(path)
    if rows and not _has_any_key(rows[0], keys.SUBJECT_KEYS):
        rows = overlays.convert_to_overlay(rows, path, shown_keys or ["snr_db"], measures)
        if not _has_any_key(rows[0], shown_keys):
            raise InvalidInput(f"{str(path)!r} has no column for {' or '.join(shown_keys)}")
    for row in rows:
        keys.validate_numbers(row, str(path))
    if rows and _is_history(rows[0]) and is_one_of_several:
        run = str(path.with_suffix("")).removesuffix("/history")
        rows = [{"run": run, **row} for row in rows]
    return [normalize_row(row) for row in rows]


def _has_any_key(row: Row, names: Sequence[str]) -> bool:
    """Return whether a row has one of the keys, or True if there are none."""
    return not names or any(name in row for name in names)


def _filter_rows(args: argparse.Namespace, rows: list[Row]) -> list[Row]:
    """Apply --models and --where. An overlay passes a filter on a setting that it lacks."""
    filters = [("model", args.models)] if args.models else []
    with convert_to_usage_errors():
        for key, text in args.where:
            keys.require_keys(rows, [key])
            filters.append((key, text.split(",")))
        for key, values in filters:
            for value in values:
                if not select_rows(rows, key, [value]):
                    available = ", ".join(
                        dict.fromkeys(keys.format_value(row.get(key)) for row in rows)
                    )
                    raise InvalidInput(f"no row has {key} {value!r}; expected one of {available}")
            rows = [
                row
                for row in rows
                if select_rows([row], key, values) or (keys.OVERLAY_KEY in row and key not in row)
            ]
    return rows


def _is_history(row: Row) -> bool:
    return "stage" in row and "step" in row


def _has_numeric_value(rows: list[Row], key: str) -> bool:
    return any(keys.is_number(row.get(key)) for row in rows)
