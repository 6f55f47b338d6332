"""`Codec`, as a user's program calls it."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import hana_models
from hana.errors import InvalidInput, Mismatch, UnknownModel
from hana.settings import ChannelSettings, Fading
from hana_channel import Channel, Csi
from hana_models.data.images import convert_to_float
from hana_models.inference import plan_for_channel
from hana_models.model_loader import get_served_codec, load_all_codecs
from hana_models.registry import (
    Model,
    find_model,
    get_registered_models,
)
from hana_models.scheme import Decoded, Layout, Scheme, frame_columns, snap_ratio
from helpers import EXAMPLE, compute_max_difference, transmit_in_process

TRAINED = [
    (name, key)
    for name, codec in load_all_codecs().items()
    for key in codec.weight_sources
    if key != "none"
]
SIDES = {"cifar10": 32, "photos": 128}


@pytest.fixture
def crop_photo(photo):
    def crop(side):
        return convert_to_float(
            torch.from_numpy(photo[None, 100 : 100 + side, 200 : 200 + side].copy())
        )

    return crop


@pytest.fixture(scope="module")
def channel():
    return Channel.draw([0], snr_db=10, error_variance=0.01)


class Repeater(Scheme):
    """A scheme without weights: every symbol is the image's mean, times `gain`."""

    antennas = None
    any_ratio = True

    def __init__(self, gain=1.0):
        self.gain = gain

    def layout(self, height, width, n_tx, n_rx, ratio, pilots):
        return Layout(height, width, frame_columns(ratio, height, width, min(n_tx, n_rx)), 0)

    def encode(self, pictures, csi, layout):
        mean = self.gain * pictures.mean((1, 2, 3))[:, None, None]
        return mean.cfloat().expand(-1, csi.stream_count, layout.columns)

    def decode(self, z_hat, csi, layout):
        mean = (z_hat.real[:, 0].mean(1) / csi.s[:, 0] / self.gain)[:, None, None, None]
        return Decoded(mean.expand(-1, 3, layout.height, layout.width))


@pytest.mark.parametrize("side", SIDES.values())
def test_library_matches_the_inference_path(codecs, photo, crop_photo, channel, side):
    codec = hana_models.load("hana-plus")
    x, info = codec.encode(crop_photo(side), channel.csi)
    received = codec.decode(channel.propagate(x), info)
    assert x.dtype == torch.complex64 and x.shape[:2] == (1, 16)
    assert x.detach().abs().square().mean() == pytest.approx(1, abs=1e-3)
    assert not received.outage.any()
    assert torch.equal(codec(crop_photo(side), channel).pictures, received.pictures)
    expected = transmit_in_process(codecs, photo[100 : 100 + side, 200 : 200 + side], 10, 0.01)[0]
    actual = (255 * received.pictures[0]).round().permute(1, 2, 0).detach().numpy()
    assert compute_max_difference(expected, actual) <= 2


@pytest.mark.parametrize(("name", "dataset"), TRAINED)
def test_gradients_reach_the_images_the_channel_and_the_weights(crop_photo, channel, name, dataset):
    codec = hana_models.load(name)
    images = crop_photo(SIDES[dataset]).requires_grad_()
    with torch.inference_mode():  # what this caches must not break a later backward pass
        codec.decode(*codec.encode(images.detach(), channel.csi))
    h = channel.h_true.clone().requires_grad_()
    x, info = codec.encode(images, channel.csi)
    received = codec.decode(h @ x + channel.noise(x.shape[2]), info)
    F.mse_loss(received.pictures, images.detach()).backward()
    weights = dict(codec.get_loaded_model(dataset).scheme.named_parameters())
    assert [key for key, weight in weights.items() if weight.grad is None] == []
    for gradient in (images.grad, h.grad, torch.cat([w.grad.flatten() for w in weights.values()])):
        assert gradient.isfinite().all() and gradient.abs().max() > 0


def test_fine_tuning_on_a_custom_channel_lowers_the_loss_and_is_saved(tmp_path, photo, channel):
    codec = hana_models.load("hana-plus")
    images = convert_to_float(torch.from_numpy(photo[None, 40:360:10, 130:450:10].copy()))
    shipped = codec.get_loaded_model("cifar10").fingerprint
    optimiser = torch.optim.Adam(codec.parameters(), 3e-5)
    losses = []
    for _ in range(4):
        x, info = codec.encode(images, channel.csi)
        losses.append(F.mse_loss(codec.decode(0.5 * channel.propagate(x), info).pictures, images))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.9 * losses[0]
    codec.save(tmp_path / "tuned.safetensors")
    reloaded = hana_models.load(tmp_path / "tuned.safetensors")
    assert (
        reloaded.get_loaded_model("cifar10").fingerprint
        == codec.get_loaded_model("cifar10").fingerprint
        != shipped
    )
    with pytest.raises(Mismatch, match="different weights"):
        hana_models.load("hana-plus").decode(*codec.encode(images, channel.csi))


def test_pickled_codec_decodes_identically(crop_photo, channel):
    codec = hana_models.load("hana-plus")
    with torch.no_grad():
        x, info = codec.encode(crop_photo(128), channel.csi)
        copy = pickle.loads(pickle.dumps(codec))
        y = channel.propagate(x)
        assert torch.equal(copy.decode(y, info).pictures, codec.decode(y, info).pictures)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x[0], r"shape \[B, 3, H, W\], not \[3, 32, 32\]"),
        (lambda x: x.permute(0, 2, 3, 1), "shape"),
        (lambda x: x[:0], "shape"),
        (lambda x: x.numpy(), "torch.Tensor, not ndarray"),
        (lambda x: (255 * x).byte(), "float dtype.*uint8"),
        (lambda x: 255 * x, r"range \[0, 1\]"),
        (lambda x: 2 * x - 1, r"range \[0, 1\]"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x.to("meta"), "device, cpu, not on meta"),
        (lambda x: x.repeat(2, 1, 1, 1), "csi has batch size 1, expected 2"),
    ],
)
def test_encode_rejects_invalid_images(codecs, crop_photo, channel, corrupt, message):
    with pytest.raises(InvalidInput, match=message):
        codecs["hana-plus"].encode(corrupt(crop_photo(32)), channel.csi)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda y: y[:, :, 1:], r"shape \[1, 16, 16\], not \[1, 16, 15\]"),
        (lambda y: y.real, "complex dtype"),
        (lambda y: y * torch.inf, "NaN or infinity"),
        (lambda y: y.to("meta"), "device"),
    ],
)
def test_decode_rejects_invalid_signals(codecs, crop_photo, channel, corrupt, message):
    x, info = codecs["hana-plus"].encode(crop_photo(32), channel.csi)
    with pytest.raises(InvalidInput, match=message):
        codecs["hana-plus"].decode(corrupt(x), info)


def test_other_invalid_arguments_are_rejected(codecs, crop_photo, channel):
    codec = codecs["hana-plus"]
    images = crop_photo(32)
    for call, message in (
        (lambda: codec.encode(images, channel), "must be a Csi"),
        (lambda: codec.encode(images, replace(channel.csi, s=channel.csi.s * torch.nan)), "NaN"),
        (lambda: codec.encode(images, channel.csi, ratio="1/12"), "ratio"),
        (lambda: codec.encode(images, channel.csi, pilots=1.5), "pilots"),
        (lambda: codec.decode(images, channel.csi), "FrameInfo"),
        (lambda: hana_models.load(None), "a name or a path"),
        (lambda: hana_models.load("hanna"), "choose from hana-plus"),
        (lambda: hana_models.load("hana", "gpu"), "device"),
        (lambda: hana_models.load("missing.py:MODEL"), "cannot read 'missing.py'"),
        (lambda: hana_models.load(f"{EXAMPLE}:NONE"), "defines no NONE"),
        (lambda: hana_models.load(f"{EXAMPLE}:Linear"), "registry.Model"),
    ):
        with pytest.raises(InvalidInput, match=message):
            call()


@pytest.mark.parametrize(
    ("extra_fields", "expected_outage"),
    [
        ((), [False, False]),
        ((torch.ones(2, 4),), [False, False]),
        ((None, None), [False, False]),
        ((None, torch.tensor([False, True])), [False, True]),
    ],
    ids=["images only", "features", "outage is None", "outage"],
)
def test_codec_returns_images_and_outage_as_a_pair(extra_fields, expected_outage):
    class ExtendedRepeater(Repeater):
        def decode(self, z_hat, csi, layout):
            return Decoded(super().decode(z_hat, csi, layout).pictures, *extra_fields)

    codec = hana_models.Codec.from_scheme(ExtendedRepeater())
    images = torch.full((2, 3, 32, 32), 0.5)
    channel = Channel.draw([0, 1], snr_db=30, error_variance=0)
    x, info = codec.encode(images, channel.csi)
    for decoded_images, outage in (
        codec.decode(channel.propagate(x), info),
        codec(images, channel),
    ):
        assert torch.allclose(decoded_images, images, atol=0.05)
        assert outage.dtype == torch.bool and outage.tolist() == expected_outage


def test_double_precision_inputs_are_accepted(codecs, crop_photo, channel):
    x, info = codecs["hana-plus"].encode(crop_photo(32).double(), channel.csi)
    assert codecs["hana-plus"].decode(x.cdouble(), info).pictures.dtype == torch.float32


def test_frame_over_the_power_constraint_is_rejected(channel):
    white = torch.ones(1, 3, 32, 32)
    hana_models.Codec.from_scheme(Repeater(1.0)).encode(white, channel.csi)
    with pytest.raises(InvalidInput, match=r"mean power of 1\.02"):
        hana_models.Codec.from_scheme(Repeater(1.01)).encode(white, channel.csi)


def test_rounded_ratio_gives_every_system_the_same_frame_length(codecs):
    assert frame_columns(0.0208, 512, 768, 16) == frame_columns(1 / 48, 512, 768, 16) == 1536
    assert snap_ratio(0.083) == 1 / 12 and snap_ratio(0.05) == 0.05
    photo_codecs = [codec for codec in codecs.values() if list(codec.weight_sources) != ["cifar10"]]
    assert {codec.plan(512, 768, ratio=0.0208).layout.columns for codec in photo_codecs} == {1536}


def test_frame_length_depends_on_the_stream_count(codecs):
    arrays = ((4, 4), (64, 4), (4, 16))
    assert {codecs["hana-plus"].plan(512, 768, *array).layout.columns for array in arrays} == {6144}


@pytest.mark.parametrize("options", [{"is_open_loop": True}, {"pilots": 4}])
def test_thumbnail_with_pilots_uses_the_photo_weights_at_the_thumbnail_ratio(codecs, options):
    plan = codecs["hana-plus"].plan(32, 32, **options)
    assert (plan.weights.dataset, plan.layout.columns) == ("photos", 16)
    assert codecs["hana-plus"].plan(32, 32).weights.dataset == "cifar10"


@pytest.mark.parametrize(("name", "pilots"), [("hana", None), ("hana-plus", 0)])
def test_frame_without_pilots_rejects_open_loop_csi(codecs, crop_photo, name, pilots):
    with pytest.raises(InvalidInput, match="pilots"):
        codecs[name].encode(crop_photo(128), Csi.open_loop((1, 16, 16), 10), pilots=pilots)


def test_unspecified_array_defaults_to_that_of_the_model():
    scheme = Repeater()
    scheme.antennas = 4
    codec = hana_models.Codec.from_scheme(scheme)
    for fading, n_tx in ((Fading(), 4), (Fading(16, 16), 16)):
        settings, plan = plan_for_channel(codec, 32, 32, ChannelSettings(fading=fading))
        assert settings.fading.n_tx == plan.request.n_tx == n_tx


def test_registry_supports_schemes_fallback_weights_and_missing_extras(monkeypatch, channel):
    variants = find_model("hana-plus").variants
    for name, model in {
        "repeater": Model(scheme=Repeater),
        "with-fallback": Model(variants, borrows={"cifar10": "hana-plus"}),
        "with-extra": Model(scheme=Repeater, extra="no_such_module"),
    }.items():
        monkeypatch.setitem(get_registered_models(), name, model)
    codecs = load_all_codecs()
    x, info = codecs["repeater"].encode(torch.full((1, 3, 32, 32), 0.5), channel.csi)
    received = codecs["repeater"].decode(channel.propagate(x), info).pictures
    assert x.shape[2] == 16 and received.mean() == pytest.approx(0.5, abs=0.05)
    [description] = codecs["with-fallback"].describe_weights()
    fallback = codecs["hana-plus"].get_loaded_model("cifar10")
    assert description["fingerprint"] == fallback.fingerprint
    for call in (
        lambda: hana_models.load("with-extra"),
        lambda: get_served_codec(codecs, "with-extra"),
    ):
        with pytest.raises(UnknownModel, match="'no_such_module' extra"):
            call()
