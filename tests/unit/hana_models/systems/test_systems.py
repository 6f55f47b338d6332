"""Properties that every trainable system has, tested through the common interface."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hana.errors import InvalidInput
from hana.settings import CodecSettings, Fading
from hana_channel.mimo import Channel, Csi, mean_power
from hana_models.data.images import convert_to_float
from hana_models.inference import encode_pixels, transmit_pixels
from hana_models.registry import find_model, get_registered_models
from hana_models.systems.paper.models import MODELS
from helpers import transmit_in_process

TRAINABLE_MODELS = [name for name, model in get_registered_models().items() if model.variants]
PAPER_MODELS = list(MODELS)
VARIANTS = [
    (name, dataset) for name, model in get_registered_models().items() for dataset in model.variants
]


def build_system(name, dataset, preset):
    torch.manual_seed(0)
    return find_model(name).variants[dataset].build_from_preset(preset)


@pytest.mark.precision
@pytest.mark.parametrize("name", TRAINABLE_MODELS)
@pytest.mark.parametrize("size", [(1, 1), (32, 32), (33, 64), (3, 500), (130, 97)])
def test_shipped_weights_transmit_any_size_at_unit_power(codecs, photo, name, size):
    pixels = photo[150 : 150 + size[0], 50 : 50 + size[1]]
    plan = codecs[name].plan(*size)
    batch = torch.tensor(np.stack([pixels, 255 - pixels // 4]))
    x, _ = encode_pixels(codecs[name], batch, Channel.draw([0, 1], 10, 0.01).csi, plan)
    assert x.shape == (2, 16, plan.layout.columns)
    assert mean_power(x).tolist() == pytest.approx([1, 1], rel=1e-3)
    received, psnr_db, _ = transmit_in_process(codecs, pixels, 10, 0.01, model=name)
    assert received.shape == pixels.shape and psnr_db > 17


@pytest.mark.parametrize(
    ("name", "dataset"),
    [(name, dataset) for name, dataset in VARIANTS if name in PAPER_MODELS or dataset == "cifar10"],
)
def test_forward_pass_stays_on_device(name, dataset):
    """On the meta device, any transfer to the host or mix of devices raises an error."""
    system = build_system(name, dataset, "tiny").to("meta")
    channel = Channel.draw([0, 1], 5, 0.1).to("meta")
    layout = system.layout(70, 130, 16, 16, None, None)
    images = system(torch.empty(2, 3, 70, 130, device="meta"), channel, layout)[1].pictures
    assert (images.device.type, images.shape) == ("meta", (2, 3, 70, 130))


@pytest.mark.precision
def test_photo_codec_ignores_default_device(codecs, photo):
    """The header needs real values, so the default device is set to meta instead."""
    system = codecs["hana-plus"].get_loaded_model("photos").scheme
    channel = Channel.draw([0], 5, 0.1)
    x = convert_to_float(torch.tensor(photo[None]))
    layout = system.layout(400, 600, 16, 16, None, None)
    z_hat = channel.carry(system.encode(x, channel.csi, layout))
    expected = system.decode(z_hat, channel.csi, layout).pictures
    with torch.device("meta"):
        assert system.encode(x, channel.csi, layout).device.type == "cpu"
        assert torch.equal(system.decode(z_hat, channel.csi, layout).pictures, expected)


@pytest.mark.precision
@pytest.mark.parametrize("name", ["hana", "swinjscc", "hana-plus"])
@pytest.mark.parametrize("size", [32, 64, 128])
def test_image_is_independent_of_its_batch(codecs, photo, name, size):
    pixels = torch.tensor(np.stack([photo[y : y + size, 200 : 200 + size] for y in (0, 90, 200)]))
    channel = Channel.draw([0, 1, 2], 10, 0.01)
    batched = transmit_pixels(codecs[name], pixels, channel).pictures
    individual = transmit_pixels(codecs[name], pixels[1:2], channel[1:2]).pictures
    difference = (batched[1].int() - individual[0]).abs()
    assert difference.max() <= 1 and difference.float().mean() < 1e-3


@pytest.mark.precision
@pytest.mark.parametrize("name", ["hana", "deepjscc-mimo", "hana-plus"])
def test_each_tile_uses_csi_of_its_block(codecs, photo, name):
    """Two independent fading blocks match one block only if each tile uses its block's CSI."""
    pixels = torch.tensor(photo[None, :96, :224])
    codec = codecs[name]
    system = codec.get_loaded_model("cifar10").scheme
    layout = system.layout(96, 224, 16, 16, None, None)
    flat = Channel.draw([0, 1], 10, 0)
    blocks = replace(
        flat[:1], h_true=flat.h_true[None], csi=Csi.from_estimate(flat.h_true[None], 10)
    )
    one_block_mse, two_block_mse = (
        (system(convert_to_float(pixels), channel, layout)[1].pictures - convert_to_float(pixels))
        .square()
        .mean()
        for channel in (flat[:1], blocks)
    )
    assert layout.columns == 2 * 168 and two_block_mse < 1.25 * one_block_mse


@pytest.mark.parametrize(
    ("codec", "fading", "message"),
    [
        (CodecSettings("hana"), Fading(8, 8), "tied to a 16x16"),
        (CodecSettings("hana", 1 / 192), Fading(), "(?=.*1/48)(?=.*1/12)"),
        (CodecSettings("hana", pilots=16), Fading(), "no pilots"),
        (CodecSettings("deepjscc", 1 / 6), Fading(), "only at a ratio of 1/12"),
        (CodecSettings(pilots=4000), Fading(), "pilots"),
    ],
)
def test_plan_rejects_unsupported_request(codecs, codec, fading, message):
    with pytest.raises(InvalidInput, match=message):
        codecs[codec.model].plan(400, 600, fading.n_tx, fading.n_rx, codec.ratio, codec.pilots)
