"""Published figures, a user's own CSV file, labels, and the ratio as an axis."""

import csv
import io
from xml.etree import ElementTree

import pytest
from matplotlib import rc_context

from hana_imaging.reporting import plots
from hana_imaging.reporting.overlays import read_published_rows
from hana_imaging.reporting.results import read_rows, write_results
from hana_models.cli import main
from helpers import ROOT

[KODAK_ROW] = read_rows(ROOT / "docs/results/awgn-hana-plus.json")


@pytest.fixture
def write_rows(tmp_path):
    """Write a result on Kodak at the published settings, once with each dict of changes."""

    def write(*changes):
        row = {key: value for key, value in KODAK_ROW.items() if key != "per_picture"}
        row["psnr_db"] = 28.7138  # fixed, so that redoing the stored result changes no test
        write_results(tmp_path / "r.json", [row | change for change in changes], [])
        return str(tmp_path / "r.json")

    return write


@pytest.fixture
def run_table(capsys):
    def run(*arguments):
        assert main(["table", *map(str, arguments), "--format", "csv"]) == 0
        return {row["model"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}

    return run


@pytest.fixture
def run_plot(monkeypatch, tmp_path):
    """Run `plot` without drawing, and return each line's points by its label."""
    figures = []

    def build_figure(path, rows, x, y, series, title, provenance_tag, **options):
        figures.append(plots.build_figure(rows, x, y, series, title, **options))

    def run(*arguments):
        assert main(["plot", *map(str, arguments), "-o", str(tmp_path / "plot.png")]) == 0
        labels = [text.get_text() for text in figures[-1].legends[0].texts]
        lines = [line.get_xydata().round(4).tolist() for line in figures[-1].axes[0].lines]
        return dict(zip(labels, lines, strict=True))

    monkeypatch.setattr(plots, "write_plot", build_figure)
    return run


def test_published_figures_have_sources_and_stand_alone(run_table):
    assert all(row["source"] for row in read_published_rows())
    table = run_table("--published", "--columns", "bits_per_pixel")
    assert table["VTM (published)"]["psnr_db:bits_per_pixel=0.2"] == "30.49"


def test_published_figures_are_shown_at_the_results_ratio(write_rows, run_table):
    path = write_rows({})
    assert list(run_table(path)) == ["hana-plus"]
    table = run_table(path, "--published")
    assert len(table) == 7 and table["NTSCC++ (published)"]["psnr_db"] == "30.3"
    table = run_table(write_rows({"ratio": "1/24", "bandwidth_ratio": 1 / 24}), "--published")
    assert [row["psnr_db"] for row in table.values()] == ["28.7138", "33.0", "32.5", "31.55"]


@pytest.mark.parametrize(
    "changes",
    [
        [{"data": "another"}],
        [{"fading": "1x1 rayleigh"}],
        [{"fading": "1x2 awgn"}],
        [{"fading": "2x2 awgn", "antennas": 2}],
        [{"sigma_e2": 0.05}],
        [{"clip_db": 6}],
        [{"propagate": "mine:0123abcd"}],
        [{"ratio": "1/6"}],
        [{}, {"snr_db": 0.0}],  # the table's mean covers both SNRs
    ],
)
def test_published_figures_are_rejected_under_other_settings(write_rows, capsys, changes):
    assert main(["table", write_rows(*changes), "--published"]) == 1
    assert "no published figure is comparable" in capsys.readouterr().err


def test_published_figures_fill_only_their_own_column(write_rows, run_table):
    table = run_table(write_rows({}, {"snr_db": 0.0}), "--published", "--columns", "snr_db")
    row = table["DeepJSCC (published)"]
    assert (row["psnr_db:snr_db=10"], row["psnr_db:snr_db=0"]) == ("27.4", "")


def test_ratio_axis_shows_results_published_figures_and_own_file(tmp_path, write_rows, run_plot):
    (tmp_path / "mine.csv").write_text("CBR,PSNR (dB)\n1/48,27\n0.05,31\n")
    path = write_rows({}, {"ratio": "1/24", "bandwidth_ratio": 1 / 24, "psnr_db": 32})
    flags = ["--published", "-x", "ratio", "--models", "hana-plus", "mine", "NTSCC+ (published)"]
    assert run_plot(path, tmp_path / "mine.csv", *flags, "--label", "hana-plus=Ours") == {
        "Ours": [[0.0208, 28.7138], [0.0417, 32]],
        "mine": [[0.0208, 27], [0.05, 31]],
        "NTSCC+ (published)": [[0.0208, 29.8], [0.0417, 32.5], [0.0833, 35.7]],
    }


@pytest.mark.parametrize(
    "text",
    ["snr_db,psnr_db\n0,20.5\n10,25\n", "PSNR [dB];SNR\n20,5;0\n25;10\n", "0; 20,5\n10; 25\n"],
)
def test_own_file_is_a_series_under_its_name(tmp_path, write_rows, run_plot, text):
    (tmp_path / "Smith 2025.csv").write_text(text)
    path = write_rows({"pilots": 0}, {"pilots": 8})
    lines = run_plot(path, tmp_path / "Smith 2025.csv", "--where", "sigma_e2=0")
    assert list(lines) == ["hana-plus, pilots 0", "hana-plus, pilots 8", "Smith 2025"]
    assert lines["Smith 2025"] == [[0, 20.5], [10, 25]]


def test_own_files_with_a_name_that_is_taken_keep_their_paths(tmp_path, write_rows, run_table):
    paths = [tmp_path / name for name in ("a.csv", "a.tsv", "hana-plus.csv")]
    for path in paths:
        path.write_text("10,25\n")
    assert list(run_table(write_rows({}), *paths)) == ["hana-plus", *map(str, paths)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snr,ssim\n0,0.9\n", "expected a header such as 'snr_db,psnr_db'"),
        ("ratio,psnr\n1/48,20\n", "has no column for snr_db"),
        ("snr,psnr\n0,20 dB\n", "psnr_db is '20 dB', expected a number"),
    ],
)
def test_own_file_that_cannot_be_shown_is_rejected(tmp_path, write_rows, capsys, text, message):
    (tmp_path / "mine.csv").write_text(text)
    assert main(["table", write_rows({}), str(tmp_path / "mine.csv"), "--columns", "snr_db"]) == 1
    assert message in capsys.readouterr().err


def test_label_renames_a_model_or_one_series(write_rows, run_plot, capsys):
    path = write_rows({"model": "lr=1", "pilots": 0}, {"model": "lr=1", "pilots": 8})
    assert list(run_plot(path, "--label", "lr=1=A=B")) == ["A=B, pilots 0", "A=B, pilots 8"]
    assert list(run_plot(path, "--label", "lr=1, pilots 0=C")) == ["C", "lr=1, pilots 8"]
    assert main(["table", path, "--label", "typo=C"]) == 1
    assert "OLD is one of 'lr=1', " in capsys.readouterr().err
    assert main(["table", path, "--label", "lr=1, pilots 0=C", "lr=1, pilots 8=C"]) == 1
    assert "would both get the label 'C'" in capsys.readouterr().err


def test_label_stays_text_in_every_format(tmp_path, write_rows, run_table, capsys):
    path = write_rows({})
    label = r"_a $\b$ & 5%|"
    for table_format, expected in (
        ("latex", r"\_a \$\textbackslash{}b\$ \& 5\%\textbar{}"),
        ("markdown", r"\_a \$\\b\$ \& 5%\|"),
    ):
        assert main(["table", path, "--label", f"hana-plus={label}", "--format", table_format]) == 0
        assert expected in capsys.readouterr().out
    assert list(run_table(path, "--label", "hana-plus==1+1")) == ["'=1+1"]
    figure_path = tmp_path / "p.svg"
    with rc_context({"svg.fonttype": "none"}):
        assert main(["plot", path, "--label", f"hana-plus={label}", "-o", str(figure_path)]) == 0
    assert label in ElementTree.parse(figure_path).getroot().itertext()
