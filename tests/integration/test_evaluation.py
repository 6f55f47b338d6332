import csv
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

import hana_models
from hana.errors import InvalidInput, TooLarge
from hana_imaging.provenance import PROVENANCE_TAG
from hana_imaging.read import read_picture
from hana_imaging.reporting.results import read_rows
from hana_imaging.reporting.tables import build_table
from hana_imaging.write import write_image
from hana_models.cli import main
from hana_models.data.datasets import load_dataset
from hana_models.data.images import convert_to_float
from hana_models.evaluation import runner
from hana_models.evaluation.job import EvaluationJob
from helpers import ROOT, run_command, transmit_in_process

SINGLE_POINT_FLAGS = ("--snr", 6, "--sigma-e2", 0.05)
SINGLE_POINT = {"snr_db": 6, "sigma_e2": 0.05}
PLUGIN_SOURCE = '''
import torch
from hana_channel.mimo import normalise_power
from hana_models.registry import Model
from hana_models.scheme import Decoded, Layout, Scheme

class ConstantGray(Scheme):
    """Ignores the image, and reports every second frame as an outage."""
    gain = 0.5
    def layout(self, height, width, n_tx, n_rx, ratio, pilots):
        return Layout(height, width, 4, 0)
    def encode(self, pictures, csi, layout):
        return self.gain * normalise_power(torch.ones(*csi.s.shape, 4).cfloat())
    def decode(self, z_hat, csi, layout):
        pictures = torch.full((len(z_hat), 3, layout.height, layout.width), 0.5)
        return Decoded(pictures, None, torch.arange(len(z_hat)) % 2 == 1)

class Overpowered(ConstantGray):
    gain = 2

def brightness(received, original):
    return received.amax((1, 2, 3))

MODEL = Model(scheme=ConstantGray)
OVERPOWERED = Model(scheme=Overpowered)
'''


def run_eval_command(*arguments):
    return main(["eval", *map(str, arguments), "--device", "cpu"])


def read_results(path):
    return json.loads(path.read_text())["rows"]


def remove_timings(rows):
    return [row | {"ms_per_picture": None} for row in rows]


@pytest.fixture
def evaluate(tmp_path):
    def evaluate_to_rows(*arguments):
        assert run_eval_command(*arguments, "-o", tmp_path / "r.json") == 0
        return read_results(tmp_path / "r.json")

    return evaluate_to_rows


@pytest.fixture
def plugin_file(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "mine.py"


def test_eval_defaults_to_reference_grid(evaluate, cifar_directory, tmp_path):
    rows = evaluate("--data", cifar_directory)
    assert {(row["snr_db"], row["sigma_e2"]) for row in rows} == {
        (snr_db, variance) for snr_db in range(-6, 19, 6) for variance in (0.01, 0.055, 0.1)
    }
    for row in rows:
        assert row["pictures"] == 20 and 0 < row["psnr_ci95_db"] < 4 and row["ms_ssim"] is None
        assert row["ratio"] == "1/12" and row["power"] == pytest.approx(1, abs=0.005)
        assert row["papr_db"] > 3 and row["ms_per_picture"] > 0
    [summary] = json.loads((tmp_path / "r.json").read_text())["summary"]
    assert summary["psnr_db"] == pytest.approx(np.mean([row["psnr_db"] for row in rows]), abs=1e-3)
    with (tmp_path / "r.csv").open() as file:
        assert [float(row["psnr_db"]) for row in csv.DictReader(file)] == [
            row["psnr_db"] for row in rows
        ]


def test_score_matches_single_transmission(evaluate, codecs, photo_directory):
    [row] = evaluate("--data", photo_directory, "--limit", 1, "--seed", 5, *SINGLE_POINT_FLAGS)
    expected = transmit_in_process(codecs, read_picture(photo_directory / "a.png"), 6, 0.05, 5)[1]
    assert row["psnr_db"] == pytest.approx(expected, abs=1e-3) and 0.8 < row["ms_ssim"] < 1


def test_csi_conditions_select_weights_and_order_psnr(evaluate, cifar_directory):
    flags = ("--csi", "perfect", "finetuned", "direct", "--snr", 18, "--sigma-e2", 0.1)
    rows = evaluate("swinjscc", "--data", cifar_directory, *flags)
    perfect, finetuned, direct = (row["psnr_db"] for row in rows)
    assert perfect > finetuned > direct
    assert rows[0]["weights"] == rows[2]["weights"] != rows[1]["weights"]


def test_channel_setting_lists_expand_to_rows(evaluate, cifar_directory):
    flags = ("--data", cifar_directory, "--limit", 4, "--snr", 18, 18, "--sigma-e2", 0.1)
    rows = evaluate(*flags, "--assume-sigma-e2", 0.1, 5, "--correlation", 0, 0.8)
    psnr_db = {(row["correlation"], row["assumed_sigma_e2"]): row["psnr_db"] for row in rows}
    assert len(rows) == 4 and psnr_db[0, 0.1] > max(psnr_db[0, 5], psnr_db[0.8, 0.1]) + 0.3
    [matched_row] = evaluate(*flags)
    assert matched_row["psnr_db"] == psnr_db[0, 0.1] and matched_row["assumed_sigma_e2"] is None


def test_multiple_draws_give_paired_confidence_intervals(
    evaluate, cifar_directory, tmp_path, capsys
):
    flags = ("--data", cifar_directory, "--limit", 8, *SINGLE_POINT_FLAGS)
    [single] = evaluate("deepjscc", *flags)
    rows = evaluate("deepjscc", "hana-plus", *flags, "--draws", 3)
    scores = np.load(tmp_path / "r.scores.npz")["psnr_db"].astype(float)
    assert scores.shape == (2, 8, 3) and (scores.std(2) > 0).all()
    assert scores[0, :, 0].mean() == pytest.approx(single["psnr_db"], abs=1e-4)
    assert [row["psnr_db"] for row in rows] == pytest.approx(scores.mean((1, 2)), abs=1e-4)
    low, high = stats.ttest_rel(scores[1].mean(1), scores[0].mean(1)).confidence_interval()
    second = json.loads((tmp_path / "r.json").read_text())["summary"][1]
    assert second["difference_psnr_db"] == pytest.approx((low + high) / 2, abs=1e-4)
    assert second["difference_psnr_ci95_db"] == pytest.approx((high - low) / 2, abs=1e-4)
    assert "dB against deepjscc" in capsys.readouterr().out


def test_channel_seeds_are_unique():
    job = EvaluationJob((), 7, 3, {}, torch.device("cpu"), "")
    assert (
        len(
            {
                job.derive_channel_seed(image_index, draw)
                for image_index in range(5)
                for draw in range(3)
            }
        )
        == 15
    )


def test_plugin_power_and_outage_rate_are_measured(
    evaluate, plugin_file, cifar_directory, tmp_path, capsys
):
    [row] = evaluate(f"{plugin_file}:MODEL", "--data", cifar_directory, *SINGLE_POINT_FLAGS)
    scores = np.load(tmp_path / "r.scores.npz")["psnr_db"].ravel()
    assert (row["model"], row["power"], row["outage_rate"]) == ("mine", 0.25, 0.5)
    assert row["psnr_db"] == pytest.approx(scores.mean(), abs=1e-3)
    assert row["psnr_no_outage_db"] == pytest.approx(scores[::2].mean(), abs=1e-3)
    assert (
        run_eval_command(
            f"{plugin_file}:OVERPOWERED", "--data", cifar_directory, "-o", tmp_path / "l.json"
        )
        == 1
    )
    assert "mean power of 4" in capsys.readouterr().err and not (tmp_path / "l.json").exists()


def test_capacity_bound_is_scored_like_codec(evaluate, photo_directory):
    [row] = evaluate("jpeg-bound", "--data", photo_directory, "--limit", 1, *SINGLE_POINT_FLAGS)
    assert row["psnr_db"] > 20 and row["power"] is None and row["ratio"] == "1/48"


def test_interrupted_run_resumes_from_partial_scores(
    evaluate, photo_directory, tmp_path, monkeypatch, capsys
):
    flags = ("jpeg-bound", "--data", photo_directory, "--no-ms-ssim", *SINGLE_POINT_FLAGS)
    expected_rows = evaluate(*flags)
    score_batch = EvaluationJob.score_batch
    scored_batches = []

    def interrupt_second_batch(job, indices, *arguments):
        scored_batches.append(indices)
        if len(scored_batches) == 2:
            assert list(tmp_path.glob("*.partial.npz"))  # as a killed process would leave it
            raise KeyboardInterrupt
        return score_batch(job, indices, *arguments)

    monkeypatch.setattr(EvaluationJob, "score_batch", interrupt_second_batch)
    monkeypatch.setattr(runner, "SAVE_INTERVAL_S", 0)
    assert run_eval_command(*flags, "-o", tmp_path / "r.json") == 130
    assert read_results(tmp_path / "r.json") == expected_rows
    [partial_file] = tmp_path.glob("r.*.partial.npz")
    evaluate(*flags, "--seed", 1)  # another job neither reads nor deletes the partial scores
    assert scored_batches.count(scored_batches[0]) == 2 and partial_file.exists()
    assert (
        remove_timings(evaluate(*flags)) == remove_timings(expected_rows)
        and scored_batches.count(scored_batches[0]) == 2
    )
    assert "resuming after" in capsys.readouterr().err and not list(tmp_path.glob("*partial*"))


def test_eval_does_not_overwrite_user_files(plugin_file, cifar_directory, tmp_path, capsys):
    arguments = (
        f"{plugin_file}:MODEL",
        "--data",
        cifar_directory,
        *SINGLE_POINT_FLAGS,
        "-o",
        tmp_path / "labels.json",
    )
    for name in ("labels.json", "labels.csv", "labels.scores.npz"):
        (tmp_path / name).write_text("mine")
    assert run_eval_command(*arguments) == 2 and "--force" in capsys.readouterr().err
    assert (tmp_path / "labels.json").read_text() == "mine"
    assert run_eval_command(*arguments, "--force") == run_eval_command(*arguments) == 0
    for name in ("labels.csv", "labels.scores.npz"):
        assert (tmp_path / name).read_text() == "mine"
    assert [path.name for path in sorted(tmp_path.glob("*-*"))] == [
        "labels-2.csv",
        "labels-2.scores.npz",
    ]


def test_eval_skips_hidden_and_generated_images(evaluate, plugin_file, photo, tmp_path, capsys):
    for name in ("a.png", "a.received.png", ".ipynb_checkpoints/a.png", "../elsewhere/b.png"):
        tag = PROVENANCE_TAG if "received" in name else None
        write_image(tmp_path / "data" / name, photo[:32, :32], tag)
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "elsewhere")
    evaluate(f"{plugin_file}:MODEL", "--data", tmp_path / "data", *SINGLE_POINT_FLAGS)
    assert np.load(tmp_path / "r.scores.npz")["pictures"].tolist() == ["a.png", "linked/b.png"]
    assert "found 2 images, skipped 2 files" in capsys.readouterr().err


def test_checkpoint_name_is_escaped_in_outputs(evaluate, cifar_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = r"=1+$\frac{$"
    shutil.copy(
        ROOT / "models/hana_models/weights/deepjscc.cifar10.safetensors", f"{name}.safetensors"
    )
    checkpoint_row, shipped_row = evaluate(
        f"{name}.safetensors", "deepjscc", "--data", cifar_directory, *SINGLE_POINT_FLAGS
    )
    assert checkpoint_row["model"] == name and checkpoint_row["psnr_db"] == shipped_row["psnr_db"]
    assert (tmp_path / "r.csv").read_text().splitlines()[1].startswith(f'"\'{name}"')
    for source in ("r.json", "r.csv"):
        assert main(["plot", source, "-o", "p.svg", "-x", "snr_db,sigma_e2"]) == 0
        assert f"<!-- {name} -->" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nope"], 1, "unknown model 'nope'"),
        (["gone.safetensors"], 1, "gone.safetensors"),
        (["hana", "--antennas", "8x8"], 1, "16x16"),
        (["hana", "--no-csi"], 1, "no pilots"),
        (["hana-plus", "--csi", "direct"], 1, "perfect CSI"),
        (["--csi", "perfect", "--no-csi"], 2, "perfect and absent"),
        (["--snr", "nan"], 2, "SNR"),
        (["--sigma-e2", "-1"], 2, "variance"),
        (["--metrics", "vmaf"], 2, "unknown metric"),
        (["--draws", "1000000"], 1, "exceed the limit"),
    ],
)
def test_eval_rejects_invalid_flags(cifar_directory, tmp_path, capsys, arguments, status, message):
    assert (
        run_eval_command(*arguments, "--data", cifar_directory, "-o", tmp_path / "r.json") == status
    )
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_evaluate_matches_eval_command(evaluate, cifar_directory, capsys):
    expected = remove_timings(
        evaluate("deepjscc", "--data", cifar_directory, "--limit", 4, *SINGLE_POINT_FLAGS)
    )
    capsys.readouterr()
    codec = hana_models.load("deepjscc").train()
    state = torch.get_rng_state()
    tensor = convert_to_float(load_dataset(cifar_directory, limit=4).images.pixels)
    assert remove_timings(hana_models.evaluate(codec, tensor, **SINGLE_POINT)) == expected
    assert (
        remove_timings(hana_models.evaluate(["deepjscc"], cifar_directory, limit=4, **SINGLE_POINT))
        == expected
    )
    assert codec.training and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")


def test_custom_propagate_replaces_channel(cifar_directory):
    def evaluate_psnr_db(**options):
        rows = hana_models.evaluate(
            "deepjscc", cifar_directory, limit=4, snr_db=-6, sigma_e2=0, **options
        )
        return rows[0]["psnr_db"]

    assert evaluate_psnr_db() == evaluate_psnr_db(propagate=lambda channel, x: channel.propagate(x))
    assert (
        evaluate_psnr_db(propagate=lambda channel, x: channel.h_true @ x) > evaluate_psnr_db() + 0.2
    )
    assert evaluate_psnr_db(propagate=lambda _, x: x.mul_(0)) < 15


def attenuate(channel, x, gain):
    return channel.propagate(gain * x)


def test_table_separates_rows_by_propagate(cifar_directory, tmp_path):
    rows = []
    for index, gain in enumerate((None, 0.5, 0.25)):
        output = tmp_path / f"{index}.json"
        propagate = gain and partial(attenuate, gain=gain)
        hana_models.evaluate(
            "deepjscc", cifar_directory, limit=2, propagate=propagate, output=output, **SINGLE_POINT
        )
        rows += read_rows(output)
    cells = build_table(rows, ["psnr_db"]).columns[0].cells
    assert [cell.mean for cell in cells] == [row["psnr_db"] for row in rows]
    assert rows[0].pop("propagate") is None  # older files lack the key
    settings = build_table([rows[0], rows[1] | {"model": "other"}], ["psnr_db"]).settings
    assert [row_settings["propagate"].partition(":")[0] for row_settings in settings] == [
        "none",
        "attenuate",
    ]


def test_resuming_requires_the_same_propagate(cifar_directory, tmp_path, monkeypatch):
    gain_file = tmp_path / "gain.txt"
    score_batch = EvaluationJob.score_batch
    scored_indices = []

    def propagate(channel, x):
        return attenuate(channel, x, float(gain_file.read_text()))

    def get_psnr(**options):
        scored_indices.clear()
        [row] = hana_models.evaluate(
            "deepjscc", cifar_directory, limit=3, propagate=propagate, **SINGLE_POINT, **options
        )
        return row["psnr_db"]

    def score_until_interrupt(job, indices, *arguments):
        scored_indices.extend(indices)
        if should_interrupt and indices == [2]:
            raise KeyboardInterrupt
        return score_batch(job, indices, *arguments)

    monkeypatch.setattr("hana_models.inference.get_batch_size", lambda *_: 1)
    monkeypatch.setattr(EvaluationJob, "score_batch", score_until_interrupt)
    for gain, expected_indices in (("1", [0, 2]), ("0.25", [0, 0, 1, 2])):
        gain_file.write_text("1")
        should_interrupt = True
        with pytest.raises(KeyboardInterrupt):
            get_psnr(output=tmp_path / "r.json")
        should_interrupt = False
        gain_file.write_text(gain)
        expected = get_psnr()
        assert get_psnr(output=tmp_path / "r.json") == expected
        assert scored_indices == expected_indices


@pytest.mark.parametrize("models", [("deepjscc-v", "hana-plus"), ("hana-plus", "deepjscc-v")])
def test_summary_pairs_by_settings(models, photo, tmp_path):
    images = np.stack([photo[:96, :96], photo[96:192, :96]])
    output = tmp_path / "r.json"
    rows = hana_models.evaluate(models, images, ratio=[None, 1 / 48], output=output, **SINGLE_POINT)
    summary = json.loads(output.read_text())["summary"]
    first, second = (entry for entry in summary if entry["ratio"] == "1/48")
    expected = second["psnr_db"] - first["psnr_db"]
    assert second["difference_psnr_db"] == pytest.approx(expected, abs=1e-3)
    assert second["against_bandwidth_ratio"] == first["bandwidth_ratio"]
    assert len(rows) == len(summary) == 3  # 1/48 is hana-plus's default


def test_evaluate_accepts_the_pixel_range_of_encode():
    images = torch.full((1, 3, 32, 32), 1.0005)
    [row] = hana_models.evaluate("deepjscc", images, **SINGLE_POINT)
    assert row["data"] == load_dataset(torch.ones_like(images)).digest and images.min() > 1
    with pytest.raises(InvalidInput, match=r"\[0, 1\], not \[1\.002, 1\.002\]"):
        hana_models.evaluate("deepjscc", torch.full_like(images, 1.002), **SINGLE_POINT)


def test_duplicate_codec_names_are_numbered(cifar_directory):
    models = [hana_models.load("deepjscc"), "deepjscc"]
    rows = hana_models.evaluate(models, cifar_directory, limit=2, per_picture=True, **SINGLE_POINT)
    assert [row["model"] for row in rows] == ["deepjscc", "deepjscc #2"]
    assert rows[1]["per_picture"]["psnr_db"].shape == (2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "models is empty"),
        ({"models": None}, "NoneType"),
        ({"snr_db": "5"}, "SNR"),
        ({"snr": 5}, "unknown channel setting"),
        ({"seed": 1.5}, "seed"),
        ({"draws": 0}, "draws"),
        ({"limit": 0}, "limit"),
        ({"ratio": "1/12"}, "ratio"),
        ({"csi": "good"}, "csi"),
        ({"propagate": lambda _, x: x[:, :3]}, "shape"),
        ({"propagate": lambda _, x: x * torch.nan}, "NaN"),
        ({"models": "jpeg-bound", "propagate": lambda _, x: x}, "no waveform"),
    ],
)
def test_evaluate_rejects_invalid_arguments(cifar_directory, options, message):
    with pytest.raises((InvalidInput, TooLarge), match=message):
        hana_models.evaluate(**{"models": "deepjscc", "data": cifar_directory, **options})


def test_ray_matches_local_execution(evaluate, plugin_file, photo_directory, tmp_path):
    pytest.importorskip("ray")
    flags = (
        "hana-plus",
        "hana",
        f"{plugin_file}:MODEL",
        "--data",
        photo_directory,
        *SINGLE_POINT_FLAGS,
        *("--metrics", f"{plugin_file}:brightness"),
    )
    output_flags = ("-o", tmp_path / "ray.json", "--save-images", tmp_path / "ray")
    process = run_command("hana-models", "eval", *flags, *output_flags, "--device", "cpu", "--ray")
    assert process.returncode == 0, process.stderr
    local_rows = evaluate(*flags, "--save-images", tmp_path / "local")
    assert remove_timings(read_results(tmp_path / "ray.json")) == remove_timings(local_rows)
    ray_images, local_images = (
        [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.png"))]
        for name in ("ray", "local")
    )
    assert len(ray_images) == 9 and ray_images == local_images


def test_committed_results_match_shipped_weights(codecs):
    rows = [
        row for path in (ROOT / "docs" / "results").glob("*.json") for row in read_results(path)
    ]
    recorded_weights = {
        (row["model"], label)
        for row in rows
        if row["model"] in codecs and row["csi"] == "finetuned"
        for label in row["weights"].split()
    }
    shipped_weights = {
        (name, codec.get_loaded_model(dataset).label)
        for name, codec in codecs.items()
        for dataset in codec.weight_sources
    }
    assert recorded_weights <= shipped_weights
    trained_labels = {label for _, label in shipped_weights if not label.startswith("none:")}
    assert trained_labels <= {label for _, label in recorded_weights}
