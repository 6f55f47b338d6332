"""The flags that adapt training to a researcher's setting."""

import json
from itertools import combinations

import numpy as np
import pytest
import torch

import hana_models
from hana.settings import ChannelSettings, Fading
from hana_channel.mimo import Channel
from hana_imaging.write import write_image
from hana_models.checkpoint import load_checkpoint
from hana_models.cli import main
from hana_models.data.datasets import load_dataset
from hana_models.data.images import convert_to_float
from hana_models.recipe import Preset
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY
from hana_models.systems.paper.models import MODELS
from hana_models.training.config import ChannelDistribution
from hana_models.training.losses import compute_reconstruction_loss
from hana_models.training.model_source import ModelSource
from hana_models.training.trainer import Trainer
from training_helpers import build_dataset, read_weights, run_training

LAST_STAGE_NAMES = {"hana": "stage2", "hana-no-distill": "stage1", "hana-plus": "train"}
DATA_FIXTURES = {"cifar10": "cifar_directory", "photos": "photo_directory"}
FLAGS = {
    "ratio": ("--ratio", "1/6"),
    "4x4": ("--antennas", "4x4"),
    "8x2": ("--antennas", "8x2"),
    "ms-ssim": ("--loss", "ms-ssim"),
    "correlation": ("--correlation", "0", "0.6"),
    "distil": ("--distil",),
    "no-csi": ("--no-csi",),
    "awgn": ("--fading", "awgn"),
    "side": ("--side", "20"),
    "impairments": ("--clip-db", "6", "--feedback-bits", "3", "--assume-snr", "0"),
}
PAPER_MODELS = ("hana", "deepjscc-v", "swinjscc", "deepjscc-mimo", "deepjscc")
ALL_TARGETS = {"plus-cifar10", "plus-photos", "paper-cifar10", "paper-photos"}
PAPER_TARGETS = {"paper-cifar10", "paper-photos"}
EXPECTED_REJECTIONS = [
    # Flags, targets, exit status and message. The first match applies; all else is accepted.
    ({"awgn", "correlation"}, ALL_TARGETS, 2, "awgn"),
    ({"no-csi", "impairments"}, ALL_TARGETS, 2, "no CSI"),
    ({"distil"}, ALL_TARGETS - {"plus-cifar10"}, 2, "--distil does not apply"),
    ({"no-csi"}, ALL_TARGETS - {"plus-photos"}, 1, "sends no pilots"),
    ({"8x2"}, PAPER_TARGETS, 1, "requires a square array"),
]


def get_final_weights_path(run_directory, model):
    return run_directory / f"{LAST_STAGE_NAMES.get(model, 'final')}.safetensors"


def join_flags(names):
    return [argument for name in names for argument in FLAGS[name]]


def test_channel_parameters_are_sampled_from_the_lists(cifar_directory):
    channels = tuple(
        ChannelSettings(fading=Fading(tx_correlation=r, rx_correlation=r)) for r in (0, 0.9)
    )
    distribution = ChannelDistribution(channels, snr_db=(0, 10), error_variances=(0.25,))
    dataset = build_dataset("deepjscc", cifar_directory, Preset(batch_size=64), distribution)
    csi = dataset[0].example.channel.csi
    assert set(csi.snr_db.round().tolist()) == {0, 10}
    assert set(csi.error_variance.tolist()) == {0.25}
    assert 20 < (csi.s[:, 0] / csi.s[:, 7] > 2.7).sum() < 44  # the correlated half


def test_each_loss_has_its_expected_value():
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    losses = {
        name: float(compute_reconstruction_loss(Preset(loss=name), images + 0.1, images))
        for name in ("l1", "mse", "log-mse", "ms-ssim")
    }
    assert 0 < losses.pop("ms-ssim") < 0.01  # it is nearly invariant to brightness
    assert losses == pytest.approx({"l1": 0.1, "mse": 0.01, "log-mse": np.log(0.01)}, rel=0.01)


@pytest.mark.precision
@pytest.mark.parametrize("model", [name for name in MODELS if name != "hana-no-distill"])
def test_checkpoint_records_its_ratio_and_array(tmp_path, cifar_directory, model):
    assert (
        run_training(model, cifar_directory, tmp_path, *join_flags(["ratio", "4x4"]), steps=3) == 0
    )
    path = get_final_weights_path(tmp_path, model)
    plan = hana_models.load(path).plan(32, 32)
    assert (plan.request.n_tx, plan.request.n_rx, plan.layout.columns) == (4, 4, 128)
    arguments = ["eval", path, "--data", cifar_directory, "--snr", 6, "--limit", 4]
    assert main([*map(str, arguments), "-o", str(tmp_path / "out.json")]) == 0
    row = json.loads((tmp_path / "out.json").read_text())["rows"][0]
    assert (row["antennas"], row["bandwidth_ratio"]) == (4, pytest.approx(1 / 6))


@pytest.mark.precision
@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("hana", {"adaptor_depth": 2, "adaptor_csi": "matrix"}),
        ("hana-no-distill", {"mlp_ratio": 1}),
        ("swinjscc", {"depths": [2]}),
        ("deepjscc-mimo", {"depth": 2}),
        ("deepjscc-v", {"kernel": 5}),
        ("deepjscc", {"widths": [8, 8, 8, 4]}),
        ("hana-plus", {"decoder": "ca"}),
    ],
)
def test_every_system_can_be_reconfigured_and_fine_tuned(
    tmp_path, cifar_directory, model, overrides
):
    flags = ("--config", json.dumps(overrides))
    assert run_training(model, cifar_directory, tmp_path / "initial", *flags, steps=3) == 0
    initial_path = get_final_weights_path(tmp_path / "initial", model)
    flags = ("--init", initial_path, "--learning-rate", 1e-9, "--seed", 1)
    assert run_training(model, cifar_directory, tmp_path / "tuned", *flags, steps=3) == 0
    tuned_path = get_final_weights_path(tmp_path / "tuned", model)
    config = json.loads(json.dumps(vars(load_checkpoint(tuned_path).system.config)))
    assert overrides.items() <= config.items()
    expected = read_weights(initial_path)
    torch.testing.assert_close(read_weights(tuned_path), expected, atol=1e-5, rtol=1e-5)
    flags += ("--ratio", "1/24")
    assert run_training(model, cifar_directory, tmp_path / "reshaped", *flags, steps=3) == 0


@pytest.mark.parametrize(
    ("model", "init", "dataset", "expected_stem"),
    [
        ("hana-plus", "hana-plus", "cifar10", "hana-plus.cifar10"),
        ("hana-plus", "hana-plus", "photos", "hana-plus.photos"),
        ("deepjscc", "deepjscc.pretrained", "photos", "deepjscc.pretrained.cifar10"),
    ],
)
def test_init_accepts_a_model_name(tmp_path, request, model, init, dataset, expected_stem):
    data = request.getfixturevalue(DATA_FIXTURES[dataset])
    flags = ("--init", init, "--learning-rate", 1e-9, "--batch", 1)
    assert run_training(model, data, tmp_path, *flags, steps=1) == 0
    expected = load_checkpoint(SHIPPED_WEIGHTS_DIRECTORY / f"{expected_stem}.safetensors")
    actual = load_checkpoint(get_final_weights_path(tmp_path, model))
    assert actual.training["plan"]["init"] == expected.fingerprint
    torch.testing.assert_close(actual.system.state_dict(), expected.system.state_dict())


@pytest.mark.parametrize(
    ("index", "names"),
    [pytest.param(i, names, id="+".join(names)) for i, names in enumerate(combinations(FLAGS, 2))],
)
def test_flag_pairs_are_accepted_or_rejected_as_expected(
    tmp_path, request, monkeypatch, capsys, index, names
):
    """Each pair is configured, with its dry step, for hana-plus and for a system of the paper."""
    accepted_runs = []
    monkeypatch.setattr(Trainer, "run_stages", lambda self: accepted_runs.append(self))
    monkeypatch.setattr(ModelSource, "load_trained_codec", lambda *_: torch.nn.Module())
    models = {"plus": "hana-plus", "paper": PAPER_MODELS[index % len(PAPER_MODELS)]}
    datasets = ("photos", "cifar10") if index % 2 else ("cifar10", "photos")
    for (family, model), dataset in zip(models.items(), datasets, strict=True):
        rejections = (
            (status, message)
            for flags, targets, status, message in EXPECTED_REJECTIONS
            if flags <= set(names) and f"{family}-{dataset}" in targets
        )
        expected_status, expected_message = next(rejections, (0, ""))
        data = request.getfixturevalue(DATA_FIXTURES[dataset])
        accepted_runs.clear()
        status = run_training(model, data, tmp_path / "run", *join_flags(names))
        message = capsys.readouterr().err
        assert status == expected_status, (model, dataset, message)
        assert expected_message in message
        assert len(accepted_runs) == (expected_status == 0)
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "dataset", "names"),
    [
        ("hana-plus", "cifar10", "ratio 8x2 ms-ssim correlation distil side impairments"),
        ("hana-plus", "cifar10", "4x4 awgn distil"),
        ("hana-plus", "photos", "ratio 8x2 ms-ssim correlation no-csi side"),
        ("hana-plus", "photos", "4x4 awgn impairments"),
        ("hana", "cifar10", "ratio 4x4 ms-ssim correlation side impairments"),
        ("hana", "cifar10", "awgn"),
        ("swinjscc", "photos", "4x4 awgn side impairments"),
        ("deepjscc-v", "cifar10", "ratio 4x4 ms-ssim awgn side impairments"),
        ("deepjscc-mimo", "cifar10", "ratio 4x4 ms-ssim correlation side impairments"),
    ],
)
def test_compatible_flags_train_together(tmp_path, request, model, dataset, names):
    data = request.getfixturevalue(DATA_FIXTURES[dataset])
    flags = (*join_flags(names.split()), "--batch", 2)
    assert run_training(model, data, tmp_path, *flags, steps=2) == 0
    assert get_final_weights_path(tmp_path, model).exists()


def test_small_images_of_mixed_sizes_train(tmp_path, photo):
    for index, (height, width) in enumerate([(28, 28), (20, 50), (64, 40), (32, 32)] * 4):
        corner = photo[20 * index :, 30 * index :]
        write_image(tmp_path / "data" / f"{index:02}.png", corner[:height, :width])
    assert run_training("hana-plus", tmp_path / "data", tmp_path / "run", steps=3) == 0
    assert load_checkpoint(tmp_path / "run" / "train.safetensors").training["validation_db"] > 20


def test_adaptor_loses_psnr_with_the_csi_of_another_image(tmp_path, cifar_directory):
    """The precoder keeps the right CSI. Only the adaptors' input is swapped."""
    flags = ("--correlation", 0, 0.8, "--snr", 12, "--sigma-e2", 0.01, "--batch", 16)
    assert run_training("hana-no-distill", cifar_directory, tmp_path, *flags, steps=400) == 0
    system = load_checkpoint(tmp_path / "stage1.safetensors").system
    images = convert_to_float(load_dataset(cifar_directory, "test").images.pixels).repeat(
        4, 1, 1, 1
    )
    fadings = (Fading(), Fading(tx_correlation=0.8, rx_correlation=0.8))
    channel = Channel.cat([Channel.draw(list(range(40)), 12, 0.01, fading) for fading in fadings])
    layout = system.layout(32, 32, 16, 16, None, None)

    def compute_psnr_db(csi):
        z_hat = channel.carry(system.encode(images, csi, layout))
        mse = (system.decode(z_hat, csi, layout).pictures - images).square().mean((1, 2, 3))
        return float(-10 * mse.log10().mean())

    swapped_csi = channel.csi[torch.arange(80).roll(40)]
    assert compute_psnr_db(channel.csi) > compute_psnr_db(swapped_csi) + 0.3
