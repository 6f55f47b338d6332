"""The library in ordinary PyTorch code: optimisers, autocast, dtypes and devices."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

import hana_models
from hana.errors import InvalidInput, Mismatch
from hana_channel import Channel
from hana_models.checkpoint import load_checkpoint, read_tensors, write_tensors
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.devices import select_device
from hana_models.inference import decode_pixels, encode_pixels
from hana_models.model_loader import load_all_codecs
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY
from simulated_device import simulate_device

SYSTEMS = [
    (name, dataset) for name, codec in load_all_codecs().items() for dataset in codec.weight_sources
]
TRAINED = [(name, dataset) for name, dataset in SYSTEMS if dataset != "none"]


@pytest.fixture
def images(photo):
    """A batch of one image for each set of weights."""
    sides = {"cifar10": 32, "photos": 128, "none": 128}
    return {
        dataset: convert_to_float(
            torch.from_numpy(photo[None, 100 : 100 + side, 200 : 200 + side].copy())
        )
        for dataset, side in sides.items()
    }


@pytest.fixture(scope="module")
def channel():
    return Channel.draw([0], snr_db=10, error_variance=0.01)


def step_fused_adam(codec, image, channel):
    F.mse_loss(codec(image, channel).pictures, image).backward()
    torch.optim.Adam(codec.parameters(), 1e-3, fused=True).step()


def edit_data(codec, image, channel):
    next(codec.get_loaded_model("cifar10").scheme.parameters()).data.mul_(1.01)


@pytest.mark.parametrize("change_weights", [step_fused_adam, edit_data])
@pytest.mark.parametrize("first_call", ["encode", "decode", "evaluate", "save"])
def test_untracked_changes_get_a_new_fingerprint(
    tmp_path, images, channel, change_weights, first_call
):
    codec = hana_models.load("hana-plus")
    image = images["cifar10"]
    x, shipped = codec.encode(image, channel.csi)
    change_weights(codec, image, channel)
    match first_call:
        case "encode":
            assert codec.encode(image, channel.csi)[1].fingerprint != shipped.fingerprint
        case "decode":
            with pytest.raises(Mismatch, match="different weights"):
                codec.decode(x, shipped)
        case "evaluate":
            [row] = hana_models.evaluate(codec, image, snr_db=10, sigma_e2=0, metrics=())
            assert row["weights"].startswith("cifar10:")
            assert shipped.fingerprint not in row["weights"]
        case "save":
            codec.save(tmp_path / "tuned.safetensors")
            saved = load_checkpoint(tmp_path / "tuned.safetensors")
            assert saved.dataset == "cifar10"
            assert saved.training == {"fine_tuned_from": shipped.fingerprint}


def test_unchanged_weights_keep_the_fingerprint_of_their_file(tmp_path):
    path = tmp_path / "older.safetensors"
    tensors, metadata = read_tensors(SHIPPED_WEIGHTS_DIRECTORY / "hana-plus.photos.safetensors")
    del metadata["config"]["fitting_rounds"]  # as if the field had been added since
    write_tensors(path, tensors, metadata)
    weights = hana_models.load(path).get_loaded_model("photos")
    with torch.no_grad():
        next(weights.scheme.parameters()).mul_(1)
    assert weights.fingerprint == load_checkpoint(path).fingerprint
    assert not weights.is_modified


def test_per_image_paths_do_not_hash_the_weights(monkeypatch, images, channel):
    codec = hana_models.load("hana-plus")
    image = images["cifar10"]
    monkeypatch.setattr(
        "hana_models.checkpoint.hash_weights", lambda *_: pytest.fail("hashed the weights")
    )
    x, info = encode_pixels(
        codec, convert_to_pixels(image.clone()), channel.csi, codec.plan(32, 32)
    )
    pixels, _ = decode_pixels(codec, channel.propagate(x), info.csi, codec.plan_from_info(info))
    assert torch.allclose(convert_to_float(pixels), codec(image, channel).pictures, atol=0.01)


@pytest.mark.parametrize(("name", "dataset"), SYSTEMS)
def test_autocast_does_not_change_the_result(codecs, images, channel, name, dataset):
    with torch.no_grad():
        expected = codecs[name](images[dataset], channel).pictures
        with torch.autocast("cpu"):
            assert torch.equal(codecs[name](images[dataset], channel).pictures, expected)


@pytest.mark.parametrize("dataset", ["cifar10", "photos"])
def test_gradients_flow_under_autocast(images, channel, dataset):
    codec = hana_models.load("hana-plus")
    image = images[dataset].requires_grad_()

    def compute_gradient():
        loss = F.mse_loss(codec(image, channel).pictures, image.detach())
        return torch.autograd.grad(loss, image)[0]

    expected = compute_gradient()
    with torch.autocast("cpu"):
        assert (compute_gradient() - expected).norm() < 0.1 * expected.norm()


@pytest.mark.skipif(not find_spec("sionna"), reason="needs the sionna extra")
def test_autocast_does_not_change_a_drawn_channel():
    options = {"fading": "cdl-c", "columns": 1, "n_tx": 2, "n_rx": 2, "speed_kmh": 7}
    with torch.autocast("cpu"):
        drawn = Channel.draw([0], **options)
    assert torch.equal(drawn.h_true, Channel.draw([0], **options).h_true)


@pytest.mark.parametrize("method", ["double", "half", "bfloat16"])
def test_dtype_conversions_are_rejected(images, channel, method):
    codec = hana_models.load("hana-plus")
    for module in (codec, torch.nn.Sequential(codec)):
        with pytest.raises(InvalidInput, match=rf"hana-plus cannot be converted.*\.{method}\(\)"):
            getattr(module, method)()
    assert {parameter.dtype for parameter in codec.parameters()} == {torch.float32}
    assert codec.float()(images["cifar10"], channel).pictures.isfinite().all()


def test_batch_of_outages_has_a_zero_gradient(images):
    codec = hana_models.load("hana-plus")
    image = images["photos"]
    received = codec(image, Channel.draw([0], snr_db=-30, assumed_snr_db=20))
    assert received.outage.all()
    F.mse_loss(received.pictures, image).backward()
    assert not any(
        parameter.grad.any() for parameter in codec.get_loaded_model("photos").scheme.parameters()
    )


@pytest.mark.parametrize(("name", "dataset"), TRAINED)
@pytest.mark.usefixtures("float32_precision")
def test_float64_stays_on_the_host(images, name, dataset):
    codec = hana_models.load(name)
    channel = Channel.draw([0], snr_db=10, error_variance=0.01, clip_db=6)

    def compute_loss(device):
        image = images[dataset].to(device).requires_grad_()
        loss = F.mse_loss(codec.to(device)(image, channel).pictures, image)
        loss.backward()
        return loss.item()

    expected = compute_loss("cpu")
    with simulate_device() as device:
        assert compute_loss(device) == pytest.approx(expected, rel=0.01)


@pytest.mark.usefixtures("float32_precision")
@torch.no_grad()
def test_mixed_batch_gives_the_same_images_on_another_device(photo):
    """The frames have no header, a lost header and a decoded one."""
    images = convert_to_float(torch.tensor(photo[None, :70, :100])).repeat(3, 1, 1, 1)
    channel = Channel.draw(range(3), [-20, 20, 20], 0.01)
    channel = replace(channel, noise_variance=torch.tensor([100, 3, 0.01]))
    expected = hana_models.load("hana-plus")(images, channel)
    assert expected.outage.tolist() == [False, True, False]
    with simulate_device() as device:
        pictures, outage = hana_models.load("hana-plus").to(device)(images.to(device), channel)
        assert outage.tolist() == expected.outage.tolist()
        errors = (pictures.cpu() - images).square().mean((1, 2, 3))
    assert errors == pytest.approx((expected.pictures - images).square().mean((1, 2, 3)), rel=0.01)


def test_select_device_resolves_other_device_names():
    assert select_device("meta") == torch.device("meta")
    with pytest.raises(InvalidInput, match="'gpu' cannot be used"):
        select_device("gpu")
