"""`hana_models.train`: codecs, run directories, and a user's loss and channel."""

import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import hana_models
from hana.errors import InvalidInput
from hana_imaging.write import write_image
from hana_models.data.datasets import load_dataset
from hana_models.training.trainer import DivergenceError, StageTrainer
from hana_models.training.validation import ValidationResult
from training_helpers import are_tensors_equal, interrupt_training, read_weights, run_training

LINK = {"n_tx": 2, "n_rx": 2, "snr_db": 10}
FUNCTIONS_SOURCE = """
def loss(received, original, labels):
    return (received - original).abs().mean((1, 2, 3)) + labels

def attenuate(channel, x):
    return channel.propagate(GAIN * x)

GAIN = {gain}
"""


def build_codec(activation=nn.PReLU):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), activation(), nn.Dropout(0.01)
        )
        decoder = nn.Sequential(nn.ConvTranspose2d(8, 3, 4, 4), nn.Sigmoid())
    return hana_models.Codec.from_modules(encoder, decoder, name="mine")


def get_weights(codec):
    return codec.systems[0].state_dict()


def compute_mse(received, original):
    return (received - original).square().mean((1, 2, 3))


def add_noise(channel, x):
    return channel.propagate(x + 0.1 * torch.randn_like(x))


@pytest.fixture
def train(cifar_directory):
    def train_briefly(model=None, data=cifar_directory, **options):
        options = {"steps": 4, "batch_size": 4, **LINK} | options
        return hana_models.train(build_codec() if model is None else model, data, **options)

    return train_briefly


@pytest.fixture(autouse=True)
def temporary_root(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    return root


@pytest.mark.parametrize(("n_tx", "n_rx"), [(2, 2), (4, 2)])
def test_trained_codec_evaluates_and_saves(train, cifar_directory, tmp_path, n_tx, n_rx):
    link = LINK | {"n_tx": n_tx, "n_rx": n_rx}
    codec = build_codec()
    trained = train(codec, steps=100, learning_rate=0.03, **link)
    before, after = hana_models.evaluate([codec, trained], cifar_directory, sigma_e2=0.05, **link)
    assert after["psnr_db"] > max(17, before["psnr_db"] + 4)
    assert trained.history[-1]["step"] == 100 and trained.history[-1]["validation_db"] > 17
    trained.save(tmp_path / "mine.safetensors")
    assert are_tensors_equal(read_weights(tmp_path / "mine.safetensors"), get_weights(trained))


def test_call_changes_nothing_else(train, temporary_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codec = build_codec()
    critic = nn.Conv2d(3, 1, 1)
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        trained = train(codec, loss=lambda x, y: compute_mse(critic(x), critic(y)))
    assert torch.equal(torch.get_rng_state(), rng_state) and critic.weight.grad is None
    assert are_tensors_equal(get_weights(codec), get_weights(build_codec()))
    assert not are_tensors_equal(get_weights(trained), get_weights(codec))
    assert not [*tmp_path.iterdir(), *temporary_root.glob("hana-run-*")]


def test_interrupted_run_without_a_directory_is_kept_and_resumes_exactly(
    train, temporary_root, monkeypatch
):
    options = {"loss": compute_mse, "propagate": add_noise}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as error:
        interrupt_training(patch, 2)
        train(**options)
    [directory] = temporary_root.glob("hana-run-*")
    assert str(directory) in error.value.__notes__[0]
    train(output_directory=directory, **options)
    train(output_directory=temporary_root / "whole", **options)
    expected = read_weights(temporary_root / "whole" / "resume.state")
    assert are_tensors_equal(read_weights(directory / "resume.state"), expected)


def test_directory_returns_only_the_identical_run(train, tmp_path, capsys):
    options = {"output_directory": tmp_path, "loss": compute_mse, "propagate": add_noise}
    trained = train(**options)
    assert are_tensors_equal(get_weights(train(**options)), get_weights(trained))
    assert capsys.readouterr().out.count("already complete") == 1
    for changes, key in (
        ({"loss": lambda x, y: 2 * compute_mse(x, y)}, "loss"),
        ({"propagate": None}, "propagate"),
        ({"model": trained}, "init"),
    ):
        with pytest.raises(InvalidInput, match=f"differs in {key};"):
            train(**options | changes)
    train(build_codec(nn.ReLU), output_directory=tmp_path / "relu")
    with pytest.raises(InvalidInput, match="architecture;"):
        train(build_codec(nn.Tanh), output_directory=tmp_path / "relu")


def test_validation_loss_selects_the_weights(train, tmp_path, monkeypatch):
    results = iter([(30, 0.5), (10, 0.2), (31, 0.4)])
    monkeypatch.setattr("hana_models.training.trainer.MAX_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(StageTrainer, "_run_validation", lambda _: ValidationResult(*next(results)))
    trained = train(steps=3, loss=compute_mse)
    assert [row["validation_loss"] for row in trained.history] == [0.5, 0.2, 0.4]
    assert trained.get_loaded_model("cifar10").training["validation_db"] == 10


def test_labels_match_their_images_in_training_and_validation(train, tmp_path):
    for index in range(32):
        pixels = torch.full((32, 32, 3), 100 * (index % 3), dtype=torch.uint8)
        write_image(tmp_path / f"class{index % 3}" / f"{index}.png", pixels.numpy())
    modes = set()

    def check_labels(received, original, labels):
        assert torch.allclose(original.mean((1, 2, 3)) * 2.55, labels.float(), atol=1e-3)
        assert received.min() >= 0 and received.max() <= 1
        modes.add(received.requires_grad)
        return compute_mse(received, original)

    options = {"preset": "tiny", "steps": 2, "batch_size": 16, "correlation": [0, 0.5]}
    train("hana-plus", tmp_path, loss=check_labels, **options)
    assert modes == {True, False}


def test_propagate_gets_the_sampled_channels_in_training_and_validation(train):
    seen = set()

    def record(channel, x):
        seen.update(
            (x.requires_grad, x.shape[1], round(snr)) for snr in channel.csi.snr_db.tolist()
        )
        return channel.propagate(x)

    options = {"steps": 10, "snr_db": [0, 10], "n_tx": [1, 4]}
    actual = train(propagate=record, **options)
    assert seen == {(mode, n, snr) for mode in (True, False) for n in (1, 4) for snr in (0, 10)}
    assert are_tensors_equal(get_weights(actual), get_weights(train(**options)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.MSELoss()}, r"'MSELoss' returned shape \[\]"),
        ({"loss": lambda x, y: (compute_mse(x, y) - 9).log()}, "'lambda' returned nan"),
        ({"loss": lambda x, y: compute_mse(x, y).detach()}, "without a gradient"),
        ({"loss": lambda x, y, labels: x, "data": torch.rand(4, 3, 32, 32)}, "takes labels"),
        ({"loss": "l3"}, "loss must be one of l1"),
        ({"propagate": lambda channel, x: x[:, :1]}, r"propagate 'lambda'.* shape \[2, 2, "),
        ({"propagate": lambda channel, x: x / 0}, "propagate 'lambda'.* NaN"),
        ({"propagate": lambda channel, x: x.detach()}, "has no gradient"),
        ({"minutes": 1}, "expected exactly one"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"snr": 3}, "unknown channel setting 'snr'"),
        ({"sigma_e2": [0.1, -1]}, "not -1"),
        ({"ratio": 1 / 3}, "the encoder's output gives 1/12"),
        ({"model": nn.Identity()}, "Codec.from_modules"),
    ],
)
def test_invalid_arguments_are_named_before_any_file_is_written(train, tmp_path, options, message):
    with pytest.raises(InvalidInput, match=message):
        train(output_directory=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_loss_with_a_nan_gradient_is_named(train):
    with pytest.raises(DivergenceError, match=r"step 0 .* the loss 'lambda' is 0"):
        train(loss=lambda x, _: (0 * x).mean((1, 2, 3)).sqrt())


def test_photo_recipe_rejects_propagate(train, photo_directory):
    with pytest.raises(InvalidInput, match=r"PhotoRecipe.*surrogate channel"):
        train("hana-plus", photo_directory, preset="tiny", propagate=add_noise)


def test_loaded_codec_is_fine_tuned_on_a_tensor_and_keeps_frozen_parameters(cifar_directory):
    codec = hana_models.load("deepjscc")
    name, parameter = next(codec.systems[0].named_parameters())
    parameter.requires_grad_(False)
    images = load_dataset(cifar_directory).images.pixels
    trained = hana_models.train(codec, images, steps=1, batch_size=2, shares=[0, 0, 1])
    assert are_tensors_equal(get_weights(trained), get_weights(codec), name)
    assert not are_tensors_equal(get_weights(trained), get_weights(codec))


def test_lpips_loss_trains_and_validates_on_the_networks_distance(train, monkeypatch):
    def compute_distance(received, original, normalize):
        assert normalize and received.shape[2:] == (16, 16)
        return 7 + compute_mse(received, original)[:, None, None, None]

    monkeypatch.setattr("hana_models.training.api.select_metrics", lambda _: None)
    monkeypatch.setattr(
        "hana_models.training.losses.load_lpips_network", lambda _: compute_distance
    )
    row = train(loss="lpips", crop_size=8).history[-1]
    assert 7 < row["loss"] < 7.5 and 7 < row["validation_loss"] < 7.5


def test_command_loads_functions_from_a_file(cifar_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ("--loss", "own.py:loss", "--propagate", "own.py:attenuate", "--shares", 0, 0, 1)
    for gain, expected_status in ((0.5, 0), (0.5, 0), (0.25, 1)):
        Path("own.py").write_text(FUNCTIONS_SOURCE.format(gain=gain))
        assert run_training("deepjscc", cifar_directory, "run", *flags, steps=2) == expected_status
    output = capsys.readouterr()
    assert "loss 7." in output.out and "differs in propagate;" in output.err
