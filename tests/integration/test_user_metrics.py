"""A user's metrics and channel in `eval`, `ms_ssim_db`, and the saved images."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from scipy import stats

import hana_models
from hana.errors import InvalidInput
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.reporting.plots import build_figure
from hana_imaging.reporting.results import read_rows
from hana_imaging.write import write_image
from hana_models.cli import main
from hana_models.evaluation.job import EvaluationJob

POINT = {"snr_db": 6, "sigma_e2": 0.05}
FUNCTIONS_SOURCE = """
def mse(received, original):
    return (received - original).square().view(len(received), -1).mean(1)

def label(received, original, labels):
    return labels

def attenuate(channel, x):
    return channel.propagate(0.1 * x)
"""


def compute_mse(received, original):
    return (received - original).square().mean((1, 2, 3))


@pytest.fixture
def class_directory(tmp_path, photo):
    """Three thumbnails in two classes. Two of them differ only in the file's suffix."""
    for index, name in enumerate(("cat/a.png", "dog/b.bmp", "dog/b.png")):
        write_image(tmp_path / "data" / name, photo[100 * index :, 200:][:32, :32])
    return tmp_path / "data"


@pytest.fixture
def evaluate(codecs, class_directory):
    def run(**options):
        return hana_models.evaluate(codecs["deepjscc"], class_directory, **POINT | options)

    return run


@pytest.fixture
def interrupt_evaluation(monkeypatch, evaluate):
    """Score two of the three images, and return the indices that later calls score."""
    score_batch = EvaluationJob.score_batch
    scored_indices = []

    def run(**options):
        def score_until_interrupt(job, indices, *arguments):
            if indices == [2] and [2] not in scored_indices:
                scored_indices.append(indices)
                raise KeyboardInterrupt
            scored_indices.append(indices)
            return score_batch(job, indices, *arguments)

        monkeypatch.setattr("hana_models.inference.get_batch_size", lambda *_: 1)
        monkeypatch.setattr(EvaluationJob, "score_batch", score_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            evaluate(**options)
        return scored_indices

    return run


def test_command_scores_pairs_and_tabulates_user_metrics(tmp_path, class_directory, capsys):
    functions = tmp_path / "mine.py"
    functions.write_text(FUNCTIONS_SOURCE)
    output = tmp_path / "r.json"
    flags = ["--data", class_directory, "--snr", 0, 12, "--sigma-e2", 0.05, "-o", output]
    flags += ["--metrics", f"{functions}:mse", f"{functions}:label", "--device", "cpu"]
    assert main(["eval", "deepjscc", "deepjscc-v", *map(str, flags)]) == 0
    assert "label 0.6667 +/- 1.4342 (+0.0000 against deepjscc)" in capsys.readouterr().out
    scores = np.load(tmp_path / "r.scores.npz")
    assert -10 * np.log10(scores["mse"]) == pytest.approx(scores["psnr_db"], abs=1e-3)
    assert scores["label"][0, :, 0].tolist() == [0, 1, 1]
    differences = scores["mse"][2:].mean((0, 2)) - scores["mse"][:2].mean((0, 2))
    expected = [differences.mean(), stats.t.ppf(0.975, 2) * stats.sem(differences)]
    summary = json.loads(output.read_text())["summary"][1]
    assert [summary["difference_mse"], summary["difference_mse_ci95"]] == pytest.approx(
        expected, rel=1e-3
    )
    assert main(["table", str(output), "--against", "deepjscc", "--format", "csv"]) == 0
    _, record = csv.DictReader(io.StringIO(capsys.readouterr().out))
    tabulated = [float(record["difference_mse"]), float(record["difference_mse_ci95"])]
    assert tabulated == pytest.approx(expected, rel=1e-3)
    for path in (output, tmp_path / "r.csv"):
        for y in ("psnr_db", "mse"):
            axes = build_figure(read_rows(path), "snr_db", y).axes[0]
            assert [len(line.get_xydata()) for line in axes.lines] == [2, 2]
            assert len(axes.collections) == 2  # the interval bands


def test_command_takes_a_channel_from_a_file(tmp_path, class_directory, evaluate):
    functions = tmp_path / "mine.py"
    functions.write_text(FUNCTIONS_SOURCE)
    flags = ["--data", class_directory, "--snr", 6, "--sigma-e2", 0.05, "-o", tmp_path / "r.json"]
    command = ["eval", "deepjscc", "--device", "cpu", *map(str, flags), "--propagate"]
    assert main([*command, f"{functions}:attenuate"]) == 0
    [row] = read_rows(tmp_path / "r.json")
    [expected] = evaluate(propagate=lambda channel, x: channel.propagate(0.1 * x))
    assert row["psnr_db"] == expected["psnr_db"] < evaluate()[0]["psnr_db"]
    assert row["propagate"].startswith("attenuate:")
    assert main([*command, f"{functions}:label"]) == 2


def test_metric_keeps_its_digits_and_cannot_modify_other_scores(evaluate):
    metrics = {"zero": lambda a, b: b.zero_().sum((1, 2, 3)), "tiny": lambda a, b: [1.25e-9] * 3}
    [row] = evaluate(metrics=[metrics, compute_mse])
    assert row["tiny"] == 1.25e-9
    assert row["compute_mse"] == evaluate(metrics=compute_mse)[0]["compute_mse"]


def test_every_key_of_the_results_is_rejected_as_a_name(tmp_path, evaluate):
    [row] = evaluate(metrics={"mine": compute_mse}, output=tmp_path / "r.json", per_picture=True)
    names = {*row, *np.load(tmp_path / "r.scores.npz"), "lpips", "against", "difference_psnr_db"}
    for name in names - {"mine"}:
        with pytest.raises(InvalidInput, match="collides with a key"):
            evaluate(metrics={name: compute_mse})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"m": lambda a, b: (a - b).mean()}, r"'m' returned shape \[\], expected .* \[3\]"),
        ({"m": lambda a, b: a - b}, r"returned shape \[3, 3, 32, 32\]"),
        ({"m": lambda a, b: torch.tensor([0, np.nan, 0])}, "returned nan for 1 of 3 images"),
        ({"m": lambda a, b: None}, "returned NoneType"),
        ({"m": lambda a: a}, r"must accept \(received, original\)"),
        ({"m": 3}, "must be a function or 'file.py:function', not 3"),
        ({"a,b": compute_mse}, "a metric's name must be"),
        ([lambda a, b: 0, lambda a, b: 1], "two different functions named 'lambda'"),
    ],
)
def test_invalid_metric_is_named(evaluate, metrics, message):
    with pytest.raises(InvalidInput, match=message):
        evaluate(metrics=metrics)


def test_metric_that_requires_labels_rejects_data_without_them(codecs):
    with pytest.raises(InvalidInput, match="'m' takes labels, but the data has none"):
        metrics = {"m": lambda received, original, labels: labels}
        hana_models.evaluate(codecs["deepjscc"], torch.rand(1, 3, 32, 32), metrics=metrics)


@pytest.mark.parametrize("change", ["nothing", "code", "file"])
def test_resumption_never_mixes_functions(tmp_path, evaluate, interrupt_evaluation, change):
    value_file = tmp_path / "value.txt"
    value_file.write_text("1")

    def read_value(received, original):
        return [float(value_file.read_text())]

    options = {"metrics": {"m": read_value}, "output": tmp_path / "r.json"}
    scored_indices = interrupt_evaluation(**options)
    if change == "code":
        options["metrics"] = {"m": lambda received, original: [2]}
    elif change == "file":
        value_file.write_text("2")
    assert evaluate(**options)[0]["m"] == (1 if change == "nothing" else 2)
    assert scored_indices.count([1]) == (1 if change == "nothing" else 2)


def test_ms_ssim_db_is_the_mean_of_each_images_decibels(photo):
    images = np.stack([photo[:168, :168], photo[200:368, 300:468]])
    options = {"per_picture": True, **POINT}
    [row] = hana_models.evaluate("jpeg-bound", images, metrics=["ms_ssim", "ms_ssim_db"], **options)
    expected = -10 * np.log10(1 - row["per_picture"]["ms_ssim"])
    assert row["ms_ssim_db"] == pytest.approx(expected.mean(), abs=1e-3)
    [alone] = hana_models.evaluate("jpeg-bound", images, metrics="ms_ssim_db", **options)
    assert alone["ms_ssim_db"] == row["ms_ssim_db"]


def test_saved_images_are_those_scored(tmp_path, class_directory, evaluate):
    rows = evaluate(snr_db=[0, 12], draws=2, save_images=tmp_path / "out", per_picture=True)
    originals = {
        "cat/a.draw1": "cat/a.png",
        "dog/b.draw1": "dog/b.bmp",
        "dog/b.draw1-2": "dog/b.png",
    }
    for row in rows:
        [directory] = (tmp_path / "out").glob(f"deepjscc_snr_db={row['snr_db']:g}_*")
        psnr_db = [
            compute_psnr_db(
                read_picture(class_directory / source), read_picture(directory / f"{name}.png")
            )
            for name, source in originals.items()
        ]
        assert psnr_db == pytest.approx(row["per_picture"]["psnr_db"][:, 1])
    assert len(list((tmp_path / "out").rglob("*.png"))) == 12


def test_saved_images_replace_only_their_own_results(tmp_path, class_directory, evaluate):
    [row] = evaluate(save_images=class_directory)
    assert evaluate()[0]["data"] == row["data"]  # results are not read as data
    evaluate(save_images=tmp_path / "out")
    [path] = tmp_path.glob("out/*/cat/a.png")
    path.write_bytes(b"a user's file")
    evaluate(save_images=tmp_path / "out", force=True)
    assert path.read_bytes() == b"a user's file"
    names = sorted(path.name for path in (tmp_path / "out").rglob("*.png"))
    assert names == ["a-2.png", "a.png", "b-2.png", "b.png"]
    with pytest.raises(InvalidInput, match="it is not a directory"):
        evaluate(save_images=path)


def test_resumed_run_saves_the_images_that_are_missing(tmp_path, evaluate, interrupt_evaluation):
    interrupt_evaluation(output=tmp_path / "r.json")
    evaluate(output=tmp_path / "r.json", save_images=tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.png"))) == 3
