"""`format_table` and `write_plot` give what the commands give for the same evaluation."""

import pytest
import torch

import hana_models
from hana.errors import InvalidInput, UsageError
from hana_imaging.reporting.plots import build_figure
from hana_models.cli import main


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "results.json"
    images = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    options = {"snr_db": [0, 10], "sigma_e2": 0.01, "draws": 2, "per_picture": True}
    return hana_models.evaluate(["deepjscc", "deepjscc-v"], images, output=path, **options), path


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        (
            "--against deepjscc --label deepjscc=A&B",
            {"against": "deepjscc", "labels": {"deepjscc": "A&B"}},
        ),
        ("--against snr_db=0 --columns snr_db", {"against": ("snr_db", 0), "columns": "snr_db"}),
    ],
)
def test_table_equals_the_commands(evaluation, capsys, flags, options):
    rows, path = evaluation
    capsys.readouterr()
    assert main(["table", str(path), "--format", "latex", *flags.split()]) == 0
    assert hana_models.format_table(rows, "latex", **options) == capsys.readouterr().out
    assert rows[0]["per_picture"]["psnr_db"].shape == (3, 2)


def test_plot_replaces_only_a_plot(evaluation, tmp_path):
    rows, _ = evaluation
    path = tmp_path / "plot.svg"
    path.write_text("user data")
    with pytest.raises(UsageError, match="no hana-jscc provenance tag"):
        hana_models.write_plot(rows, path)
    assert path.read_text() == "user data"
    hana_models.write_plot(rows, path, force=True)
    hana_models.write_plot(rows, path, against="deepjscc", labels={"deepjscc-v": "Renamed"})
    assert "Renamed" in path.read_text()


def test_invalid_arguments_are_named(evaluation):
    rows = [{key: row[key] for key in row if key != "per_picture"} for row in evaluation[0]]
    for arguments, options, message in (
        ([rows], {"against": "deepjscc"}, "per_picture=True"),
        ([rows, "tex"], {}, "table_format is 'tex'"),
        ([rows], {"labels": ["a=b"]}, "labels"),
        (["results.json"], {}, "rows is 'results.json'"),
        ([[]], {}, r"rows is \[\]"),
    ):
        with pytest.raises(InvalidInput, match=message):
            hana_models.format_table(*arguments, **options)


def test_ratio_axis_has_ticks_for_every_system():
    rows = [
        {"model": model, "bandwidth_ratio": 1 / denominator, "psnr_db": 25}
        for model, denominator in (("fixed", 12), ("adaptive", 12.5), ("adaptive", 6))
    ]
    [axes] = build_figure(rows, "ratio", "psnr_db").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1/12", "1/6"]
