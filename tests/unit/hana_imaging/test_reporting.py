import csv
import io
import shutil

import numpy as np
import pytest
from scipy import stats

import hana_models
from hana.errors import TooLarge
from hana_imaging.reporting.keys import format_setting_label
from hana_imaging.reporting.plots import build_figure
from hana_imaging.reporting.results import format_csv, read_rows, write_results
from hana_imaging.reporting.tables import build_table
from hana_models.cli import main
from helpers import ROOT

STORED_RESULT = ROOT / "tests/stored/v1/result.json"
HISTORY_CSV = """stage,step,epochs,seconds,loss,validation_db
pretrain,10,0.1,1.0,0.5,
pretrain,20,0.2,2.0,0.3,20.5
final,30,0.3,3.0,0.2,
final,40,0.4,4.0,0.1,22.5
"""


def make_grid_rows(model="a", offset=0, **settings):
    return [
        {"model": model, "snr_db": snr_db, "sigma_e2": variance, **settings}
        | {"psnr_db": 20 + offset + snr_db - 10 * variance, "psnr_ci95_db": 0.5}
        for variance in (0.0, 0.2)
        for snr_db in (0.0, 6.0)
    ]


def plot_lines(rows, x="snr_db", y="psnr_db", **options):
    figure = build_figure(rows, x, y, **options)
    plotted_points = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    names = [text.get_text() for text in figure.legends[0].texts]
    return dict(zip(names, plotted_points[-len(names) :], strict=True))


def run_table_command(capsys, *arguments):
    capsys.readouterr()
    assert main(["table", *map(str, arguments), "--format", "csv"]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.fixture(scope="module")
def result_paths(tmp_path_factory, cifar_directory):
    """The result files of two systems from separate runs, each over two correlations."""
    directory = tmp_path_factory.mktemp("results")
    for model in ("deepjscc", "swinjscc"):
        flags = ["--limit", "6", "--snr", "0", "12", "--sigma-e2", "0.05"]
        flags += ["--correlation", "0", "0.8"]
        arguments = ["eval", model, "--data", str(cifar_directory), *flags, "--device", "cpu"]
        assert main([*arguments, "-o", str(directory / f"{model}.json")]) == 0
    return [directory / "deepjscc.json", directory / "swinjscc.json"]


@pytest.mark.parametrize("key", ["assumed_sigma_e2", "from_a_later_release", "weights", "seed"])
def test_rows_that_differ_in_any_setting_are_not_averaged(key):
    assert plot_lines(make_grid_rows(**{key: 1}) + make_grid_rows(offset=4, **{key: 2})) == {
        f"a, {format_setting_label(key, '1')}": [[0, 19], [6, 25]],
        f"a, {format_setting_label(key, '2')}": [[0, 23], [6, 29]],
    }


def test_setting_is_averaged_only_with_mean_over():
    rows = make_grid_rows(correlation=0, antennas=4, fading="4x4 rayleigh")
    rows += make_grid_rows(
        offset=2, correlation=0.5, antennas=4, fading="4x4 rayleigh correlation=0.5,0.5"
    )
    assert plot_lines(rows, "correlation") == {"a": [[0, 22], [0.5, 24]]}
    assert list(plot_lines(rows)) == ["a, correlation 0", "a, correlation 0.5"]
    assert plot_lines(rows, mean_over=["correlation"]) == {"a": [[0, 20], [6, 26]]}


def test_inapplicable_or_missing_settings_do_not_label_series():
    rows = make_grid_rows(fading="rayleigh", speed_kmh=None, sigma_e=0.234521)
    rows += make_grid_rows(fading="cdl-c", speed_kmh=3, sigma_e=0.23452078799117, no_csi=False)
    assert list(plot_lines(rows)) == ["a, rayleigh", "a, cdl-c"]


def test_labels_list_differing_grids():
    assert list(plot_lines(make_grid_rows() + make_grid_rows("b")[:2])) == [
        "a, σe² 0,0.2",
        "b, σe² 0",
    ]


def test_default_ratio_is_labelled_by_value():
    rows = make_grid_rows(ratio="default", bandwidth_ratio=0.02083333) + make_grid_rows(
        "b", ratio="1/48"
    )
    assert list(plot_lines(rows)) == ["a", "b"]
    assert "a, ratio 1/48" in plot_lines(rows + make_grid_rows("b", ratio="1/24"))


def test_time_axis_gives_one_point_per_system():
    rows = make_grid_rows(ms_per_picture=10) + make_grid_rows("_b", 1, ms_per_picture=300)
    rows[0]["ms_per_picture"] = 14
    assert plot_lines(rows, "ms_per_picture") == {"a": [[11, 22]], "_b": [[300, 23]]}


def test_single_points_have_distinct_markers():
    rows = [
        row
        for model in "ab"
        for n in (0, 8)
        for row in make_grid_rows(model, pilots=n, ms_per_picture=n + 1)
    ]
    [axes] = build_figure(rows, "ms_per_picture", "psnr_db").axes
    assert len({(line.get_marker(), line.get_fillstyle()) for line in axes.lines}) == 4


def test_lines_have_confidence_bands_and_distinct_styles():
    [axes] = build_figure(
        [row for n in range(20) for row in make_grid_rows(str(n))], "snr_db", "psnr_db"
    ).axes
    assert len({(line.get_marker(), line.get_linestyle()) for line in axes.lines}) == 20
    band = axes.collections[0].get_paths()[0].vertices
    assert (band[:, 1].min(), band[:, 1].max()) == (18.5, 25.5)


def test_build_figure_rejects_too_many_lines():
    with pytest.raises(TooLarge, match="201 lines, by model, note"):
        build_figure(
            [row for n in range(201) for row in make_grid_rows(note=n)], "snr_db", "psnr_db"
        )


def test_training_history_is_plotted(tmp_path):
    (tmp_path / "history.csv").write_text(HISTORY_CSV)
    rows = read_rows(tmp_path / "history.csv")
    assert plot_lines(rows, "step", "loss")["final"] == [[30, 0.2], [40, 0.1]]
    assert plot_lines(rows, "epochs", "validation_db") == {
        "pretrain": [[0.2, 20.5]],
        "final": [[0.4, 22.5]],
    }
    assert main(["plot", str(tmp_path / "history.csv"), "-o", str(tmp_path / "h.svg")]) == 0
    assert "Validation PSNR" in (tmp_path / "h.svg").read_text()


def test_paired_intervals_between_separate_files(result_paths, capsys):
    a, b = (
        np.load(path.with_suffix(".scores.npz"))["psnr_db"].mean((0, 2)) for path in result_paths
    )
    first, second = run_table_command(
        capsys, *result_paths, "--against", "deepjscc", "--mean-over", "correlation"
    )
    low, high = stats.ttest_rel(b, a).confidence_interval()
    assert float(second["difference_psnr_db"]) == pytest.approx((low + high) / 2, abs=1e-4)
    assert float(second["difference_psnr_ci95_db"]) == pytest.approx((high - low) / 2, abs=1e-4)
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert float(first["psnr_ci95_db"]) == pytest.approx((high - low) / 2, abs=1e-3)
    assert first["difference_psnr_db"] == ""


def test_series_is_paired_with_matching_reference(result_paths, capsys):
    table = run_table_command(capsys, *result_paths, "--against", "deepjscc", "--columns", "snr_db")
    assert [row["correlation"] for row in table] == ["0", "0.8"] * 2
    for reference_row, row in zip(table[:2], table[2:], strict=True):
        difference = float(row["psnr_db:snr_db=12"]) - float(reference_row["psnr_db:snr_db=12"])
        assert float(row["difference_psnr_db:snr_db=12"]) == pytest.approx(difference, abs=1e-3)
    rows = [row for path in result_paths for row in read_rows(path)]
    plotted_points = plot_lines(rows, against=("model", "deepjscc"))["swinjscc, correlation 0.8"]
    assert plotted_points[1] == pytest.approx([12, difference], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 5}, "different images"),
        ({"snr_db": 0}, "different grids"),
        ({}, "scores.npz"),
    ],
)
def test_table_rejects_unpairable_results(
    result_paths, cifar_directory, tmp_path, capsys, options, message
):
    default_options = {
        "limit": 6,
        "snr_db": [0, 12],
        "sigma_e2": 0.05,
        "output": tmp_path / "o.json",
    }
    hana_models.evaluate("jpeg-bound", cifar_directory, **default_options | options)
    if not options:  # the scores file of another run must be ignored
        shutil.copy(result_paths[0].with_suffix(".scores.npz"), tmp_path / "o.scores.npz")
    arguments = [str(result_paths[0]), str(tmp_path / "o.json"), "--where", "correlation=0"]
    assert main(["table", *arguments, "--against", "deepjscc"]) == 1
    assert message in capsys.readouterr().err


def test_columns_and_against_may_name_the_same_key(result_paths, capsys):
    expected = run_table_command(capsys, *result_paths, "--against", "swinjscc")[:2]
    table = run_table_command(capsys, *result_paths, "--columns", "model", "--against", "swinjscc")
    for key in ("difference_psnr_db", "difference_psnr_ci95_db"):
        assert [row[f"{key}:model=deepjscc"] for row in table] == [row[key] for row in expected]
        assert f"{key}:model=swinjscc" not in table[0]
    row, _ = run_table_command(
        capsys, result_paths[0], "--columns", "snr_db", "--against", "snr_db=0"
    )
    difference = float(row["psnr_db:snr_db=12"]) - float(row["psnr_db:snr_db=0"])
    assert float(row["difference_psnr_db:snr_db=12"]) == pytest.approx(difference, abs=1e-3)
    assert main(["table", str(result_paths[0]), "--against", "snr_db=0"]) == 1
    assert "every series averages over snr_db" in capsys.readouterr().err


def make_bandwidth_rows(model, bandwidth_ratio, ratio="1/48"):
    rows = make_grid_rows(model, ratio=ratio, bandwidth_ratio=bandwidth_ratio)
    return [row | {"per_picture": {"psnr_db": np.full(2, row["psnr_db"])}} for row in rows]


def test_unequal_bandwidths_are_shown():
    rows = make_bandwidth_rows("a", 1 / 48) + make_bandwidth_rows("b", 1 / 27)
    against = ("model", "a")
    for columns in (None, "snr_db", "model"):
        text = build_table(rows, ["psnr_db"], columns, against=against).render_text("markdown")
        assert text.count("1/48") == text.count("1/27") == 1
    assert list(plot_lines(rows)) == ["a (actual ratio 1/48)", "b (actual ratio 1/27)"]
    assert list(plot_lines(rows, against=against)) == ["b (actual ratio 1/27 against 1/48)"]


def test_bandwidths_are_omitted_where_the_nominal_ratios_show_them():
    rows = make_bandwidth_rows("a", 1 / 48) + make_bandwidth_rows("b", 1 / 48.1)
    assert list(plot_lines(rows)) == ["a", "b"]
    rows += make_bandwidth_rows("c", 1 / 12, "1/12")
    assert [column.key for column in build_table(rows, ["psnr_db"]).columns] == ["psnr_db"]
    assert "c (actual ratio 1/12)" in plot_lines(rows, series=["model"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("decimal", [".", ","])
def test_read_rows_accepts_spreadsheet_csv(tmp_path, delimiter, decimal):
    cells = [
        ["model", "fading", "snr_db", "psnr_db", "pictures", "tiled", "lpips"],
        ["a", "correlation=0.5,0.5", "-6", f"25{decimal}125", "10000", "FALSE", f"1{decimal}5E-05"],
        [""] * 7,
    ]
    with (tmp_path / "r.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows(cells)
    expected = ["a", "correlation=0.5,0.5", -6, 25.125, 10_000, False, 1.5e-5]
    assert read_rows(tmp_path / "r.csv") == [dict(zip(cells[0], expected, strict=True))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model;psnr_db\na;25,125\n", "line 2, psnr_db: '25,125' is ambiguous"),
        ("model,psnr_db\na,25,5\n", "line 2: 3 cells"),
        ("model psnr_db\na 25.5\n", "commas, semicolons or tabs"),
        ("model,psnr_db\na,25.5\na,26 dB\n", "psnr_db is '26 dB', expected a number"),
    ],
)
def test_unreadable_csv_names_the_cause(tmp_path, capsys, text, message):
    (tmp_path / "r.csv").write_text(text)
    assert main(["table", str(tmp_path / "r.csv")]) == 1 and message in capsys.readouterr().err


def test_names_that_look_like_numbers_stay_text(tmp_path, capsys):
    names = ["007", "7", "1e3", "1.50", "nan", "True"]
    rows = [row for name in names for row in make_grid_rows(name, data="12345678e9012345")]
    (tmp_path / "r.csv").write_text(format_csv(rows))
    assert read_rows(tmp_path / "r.csv") == rows
    [row] = run_table_command(capsys, tmp_path / "r.csv", "--models", "007")
    assert row["model"] == "007"
    table = build_table(rows[:16], ["psnr_db"]).render_text("markdown").splitlines()
    assert [line.split()[1] for line in table[2:]] == names[:4]


def test_latex_table_uses_booktabs():
    text = build_table(make_grid_rows(r"\hline"), ["psnr_db"]).render_text("latex")
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"System & PSNR (dB) \\",
        r"\midrule",
        r"\textbackslash{}hline & $22.00 \pm 0.50$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_names_are_escaped_in_every_format():
    table = build_table(make_grid_rows(r"=a_b|<i>\input{x}%"), ["psnr_db"])
    assert r"| =a\_b\|\<i\>\\input{x}% | 22.00 ± 0.50 |" in table.render_text("markdown")
    assert (
        r"=a\_b\textbar{}\textless{}i\textgreater{}\textbackslash{}input\{x\}\% & $22.00 \pm 0.50$"
        in table.render_text("latex")
    )
    assert table.render_text("csv").splitlines()[1] == r""""'=a_b|<i>\input{x}%",22.0,0.5"""


def test_psnr_without_outages_is_weighted_by_success_rate():
    rows = [
        {"model": "a", "snr_db": snr_db, "outage_rate": outage_rate, "psnr_no_outage_db": psnr_db}
        for snr_db, outage_rate, psnr_db in ((-9, 1, None), (0, 0.75, 20), (9, 0, 30))
    ]
    assert build_table(rows, ["psnr_no_outage_db"]).columns[0].cells[0].mean == pytest.approx(28)


def test_version_1_file_is_tabulated(capsys):
    [row] = run_table_command(capsys, STORED_RESULT)
    assert row["model"] == "run/pretrain" and float(row["psnr_db"]) == 22.721
    assert 1.8466 <= float(row["psnr_ci95_db"]) < 1.9


@pytest.mark.parametrize(
    "name", ["plot p.png", "plot p.pdf", "plot p.svg", "table t.md", "table t.tex", "table t.csv"]
)
def test_only_tagged_outputs_are_replaced(tmp_path, name):
    command = name.split()[0]
    path = tmp_path / name.split()[1]
    arguments = [command, str(STORED_RESULT), "-o", str(path)]
    path.write_text("mine")
    assert main(arguments) == 2 and path.read_text() == "mine"
    assert main([*arguments, "--force"]) == main(arguments) == 0
    assert b"/Type3" not in path.read_bytes()


@pytest.mark.parametrize("command", ["plot", "table"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--series", "modle"], "did you mean 'model'"),
        (["-y", "psnr"], "did you mean 'psnr_db'"),
        (["-y", "ms_ssim"], "no row has"),
        (["--models", "a", "c"], "no row has model 'c'"),
        (["--where", "snr_db=1"], "expected one of 0, 6"),
        (["--against", "c"], "no series has model 'c'"),
    ],
)
def test_unknown_keys_and_values_are_rejected(
    tmp_path, monkeypatch, capsys, command, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path / "r.json", make_grid_rows(ms_ssim=None), [])
    assert main([command, "r.json", *arguments]) and message in capsys.readouterr().err
    assert not (tmp_path / "plot.png").exists()
