"""Radios remove or offset DC, so a photo frame must carry no information there."""

import pytest
import torch

from hana_channel import Channel
from hana_models.phy.blocks import FrameBlocks


def measure_psnr_loss_db(codec, pixels, corrupt, snr_db=25, **settings):
    image = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    array = {key: settings[key] for key in ("n_tx", "n_rx") if key in settings}
    columns = codec.plan(*pixels.shape[:2], **array).layout.columns
    channel = Channel.draw([0], snr_db, 0.001, columns=columns, **settings)
    with torch.inference_mode():
        x, info = codec.encode(image, channel.csi)
        y = channel.propagate(x)
        clean, corrupted = (codec.decode(signals, info) for signals in (y, corrupt(y)))
    assert not clean.outage.any() and not corrupted.outage.any()
    errors = [(output.pictures - image).square().mean() for output in (clean, corrupted)]
    return float(10 * (errors[1] / errors[0]).log10())


def remove_mean(y):
    return y - y.mean(2, keepdim=True)


def test_mean_removal_costs_every_system_under_0_2_db(codecs, photo):
    crop = photo[:256, 100:356]
    losses = {name: measure_psnr_loss_db(codecs[name], crop, remove_mean) for name in codecs}
    assert len(losses) >= 10
    assert max(losses.values()) < 0.2, losses


@pytest.mark.parametrize("model", ["hana-plus", "avif-ldpc"])
@pytest.mark.parametrize(
    ("side", "settings"), [(80, {}), (128, {"n_tx": 1, "n_rx": 1}), (256, {"fading": "cdl-c"})]
)
def test_dc_free_frame_ignores_dc_offset(codecs, photo, model, side, settings):
    def corrupt(y):
        return remove_mean(y) + 0.3 - 0.2j

    crop = photo[:side, 100 : 100 + side]
    assert abs(measure_psnr_loss_db(codecs[model], crop, corrupt, **settings)) < 0.02


@pytest.mark.parametrize("lengths", [[8], [1536], [168, 168, 24], [168, 3]], ids=str)
def test_dc_free_blocks_preserve_symbols_and_power(lengths):
    blocks = FrameBlocks(lengths, is_dc_free=True)
    is_inside = torch.arange(blocks.max_length) < torch.tensor(blocks.lengths)[:, None, None]
    phases = torch.rand(len(lengths), 2, blocks.max_length, generator=torch.Generator())
    symbols = torch.polar(is_inside.float().expand_as(phases), 6 * phases)
    frame = blocks.join_blocks(symbols)
    assert frame.shape == (2, sum(lengths))
    assert float(frame.abs().square().mean()) == pytest.approx(1, abs=1e-5)
    assert frame[:, : lengths[0]].mean(1).abs().max() < 1e-6
    torch.testing.assert_close(blocks.split_frame(frame), symbols)
