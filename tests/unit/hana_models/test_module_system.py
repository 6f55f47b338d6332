"""`Codec.from_modules`."""

import copy

import pytest
import torch
from torch import nn

import hana_models
from hana.errors import InvalidInput, Mismatch
from hana_channel.mimo import Channel, mean_power
from hana_models import Codec
from hana_models.inference import transmit_pixels
from simulated_device import DEVICE, simulate_device

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recorder(nn.Module):
    """A decoder that keeps its input."""

    def forward(self, latent):
        self.latent = latent
        return torch.full((len(latent), 3, 32, 32), 0.5, device=latent.device)


def wrap_functions(encode, decode, **options):
    return Codec.from_modules(Function(encode), Function(decode), **options).eval()


def build_cnn(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        encoder = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Dropout(0.5))
        return encoder, nn.Sequential(nn.ConvTranspose2d(8, 3, 4, 4), nn.Sigmoid())


def draw_channel(snr_db=10, n_tx=2, n_rx=2, **options):
    return Channel.draw([0, 1], snr_db, n_tx=n_tx, n_rx=n_rx, **options)


def select_latent(images, dtype):
    """Return 105 values with an RMS of 7, so that the scale does not depend on the image."""
    centered = images.view(len(images), -1) - 0.5
    values = centered[:, :105] + (1j * centered[:, -105:] if dtype.is_complex else 0)
    rms = values.abs().square().mean(1, keepdim=True).sqrt()
    return (7 * values / rms).view(-1, 3, 5, 7).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("csi_at", ["both", "receiver"])
@pytest.mark.parametrize("array", [(1, 1), (2, 2), (5, 3), (3, 8), (64, 64)])
def test_decoder_gets_the_latent_at_its_own_scale(dtype, csi_at, array):
    encoder = Function(lambda images: select_latent(images, dtype))
    decoder = Recorder()
    codec = Codec.from_modules(encoder, decoder).eval()
    channel = draw_channel(60, *array, csi_at=csi_at)
    x, info = codec.encode(IMAGES, channel.csi)
    codec.decode(channel.propagate(x), info, channel.receiver_csi)
    assert x.shape[2] == -(-(105 if dtype.is_complex else 53) // min(array))
    assert mean_power(x).tolist() == pytest.approx([1, 1], abs=1e-4)
    assert (decoder.latent - encoder(IMAGES)).abs().square().mean().sqrt() < 0.1


def test_each_ofdm_block_is_equalized():
    pytest.importorskip("sionna")
    codec = wrap_functions(lambda x: (x - 0.5).sign(), lambda z: (z / 2 + 0.5).clamp(0, 1))
    columns = codec.plan(32, 32, 2, 4).layout.columns
    channel = draw_channel(50, 2, 4, fading="tdl-a", columns=columns)
    assert channel.csi.blocks > 1
    assert (codec(IMAGES, channel).pictures - IMAGES.round()).abs().mean() < 0.05


def test_receiver_does_not_learn_the_scale_of_an_image():
    decoder = Recorder()
    codec = Codec.from_modules(nn.Flatten(), decoder).eval()
    codec(IMAGES, draw_channel())
    expected = decoder.latent
    codec(IMAGES / 2, draw_channel())
    assert torch.allclose(decoder.latent, expected, atol=1e-5)


def test_training_tracks_the_scale_and_the_array():
    codec = Codec.from_modules(nn.Flatten(), Recorder()).train()
    channel = draw_channel(10, 3, 2)
    for _ in range(60):
        codec(torch.full_like(IMAGES, 0.2), channel)
    assert float(codec.systems[0].latent_rms) == pytest.approx(0.2, abs=1e-3)
    assert codec.get_default_array(32, 32) == (3, 2)


@pytest.mark.parametrize("size", [(1, 1), (28, 28), (33, 70)])
@pytest.mark.parametrize("is_fixed_size", [False, True])
def test_any_image_size_is_sent(size, is_fixed_size):
    def decode(latent):
        blocks = latent.view(-1, 48, 8, 8) if is_fixed_size else latent
        return (nn.functional.pixel_shuffle(blocks, 4) / 2 + 0.5).clamp(0, 1)

    codec = wrap_functions(lambda x: nn.functional.pixel_unshuffle((x - 0.5).sign(), 4), decode)
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(1)).round()
    assert (codec(images, draw_channel(60, 3, 4)).pictures - images).abs().max() < 0.02
    plan = codec.plan(*size, 1, 1)
    stride = 32 if is_fixed_size else 4
    assert plan.layout.columns == 3 * (-size[0] // stride) * (-size[1] // stride) * stride**2 // 2
    assert plan.is_tiled == (is_fixed_size and size == (33, 70))


def test_image_size_names_a_size_that_is_not_found():
    modules = (
        nn.Sequential(nn.Flatten(), nn.Linear(1200, 6)),
        Function(lambda z: z.new_ones(len(z), 3, 20, 20)),
    )
    with pytest.raises(InvalidInput, match="give image_size"):
        Codec.from_modules(*modules)
    assert Codec.from_modules(*modules, image_size=20).plan(20, 40, 1, 1).layout.columns == 6


def test_modules_get_the_keywords_that_they_name():
    class Encoder(nn.Module):
        def forward(self, images, csi):
            self.h_est = csi.h_est.view(-1, 4)
            return images.flatten(1)[:, :8]

    class Decoder(Recorder):
        def forward(self, latent, *, snr_db):
            self.snr_db = snr_db
            return super().forward(latent)

    encoder = Encoder()
    decoder = Decoder()
    codec = Codec.from_modules(encoder, decoder, n_tx=2, n_rx=2)
    channel = draw_channel([3, 9])
    codec(torch.rand(2, 3, 32, 64), channel)
    assert decoder.snr_db.tolist() == pytest.approx([3, 3, 9, 9], abs=1e-4)
    assert torch.equal(encoder.h_est[::2], channel.csi.h_est.flatten(1))
    codec(IMAGES, draw_channel(csi_at="receiver"))
    assert not encoder.h_est.any()


def test_ratio_follows_from_the_output():
    codec = Codec.from_modules(*build_cnn())
    row = hana_models.evaluate([codec], IMAGES, snr_db=10, n_tx=2, n_rx=2)[0]
    assert (row["ratio"], row["bandwidth_ratio"]) == ("1/12", pytest.approx(1 / 12))
    with pytest.raises(InvalidInput, match=r"ratio is 1/6, .* gives 1/12.* 1024 real .* of 512"):
        codec.plan(32, 32, ratio=1 / 6)


@pytest.mark.parametrize(
    ("encode", "decode", "message"),
    [
        (lambda x: (x, x), torch.sigmoid, "one tensor, not a tuple"),
        (lambda x: x.long(), torch.sigmoid, "not torch.int64"),
        (lambda x: x.flatten(), torch.sigmoid, r"encoder's output must have shape \[2, ...\]"),
        (lambda x: x * torch.nan, torch.sigmoid, "encoder's output holds NaN"),
        (torch.clone, lambda z: z[:, :1], r"decoder's output must have shape \[2, 3, 32, 32\]"),
        (torch.clone, lambda z: z * torch.nan, "decoder's output holds NaN"),
        (torch.clone, lambda z: 255 * z.sigmoid(), r"range \[0, 1\], not \[\d+"),
    ],
)
@pytest.mark.parametrize("is_training", [False, True])
def test_invalid_output_is_named_at_the_first_batch(encode, decode, message, is_training):
    with pytest.raises(InvalidInput, match=message):
        wrap_functions(encode, decode).train(is_training)(IMAGES, draw_channel())


def test_wrapping_and_evaluation_leave_modes_buffers_and_generator_unchanged():
    encoder, decoder = build_cnn()
    state = copy.deepcopy(encoder.state_dict())
    generator_state = torch.get_rng_state()
    codec = Codec.from_modules(encoder, decoder)
    pixels = (255 * IMAGES).byte().permute(0, 2, 3, 1)
    first, second = (transmit_pixels(codec, pixels, draw_channel()).pictures for _ in range(2))
    assert torch.equal(first, second) and torch.equal(generator_state, torch.get_rng_state())
    assert all(module.training for module in (codec, *encoder.modules()))
    assert all(torch.equal(state[key], tensor) for key, tensor in encoder.state_dict().items())


def test_checkpoint_holds_exact_weights_and_buffers(tmp_path):
    def build_masked_cnn(seed):
        encoder, decoder = build_cnn(seed)
        decoder.register_buffer("mask", torch.full((2, 2), -torch.inf))
        return encoder, decoder

    codec = Codec.from_modules(*build_masked_cnn(0))
    channel = draw_channel()
    x, stale_info = codec.encode(IMAGES, channel.csi)
    codec.decode(channel.propagate(x), stale_info)
    codec(IMAGES / 2, channel)  # changes only buffers
    with pytest.raises(Mismatch):
        codec.decode(channel.propagate(x), stale_info)
    codec.eval().save(path := tmp_path / "mine.safetensors")
    loaded = Codec.from_modules(*build_masked_cnn(1), weights=path).eval()
    x, info = codec.encode(IMAGES, channel.csi)
    received = loaded.decode(channel.propagate(x), info)
    assert torch.equal(received.pictures, codec(IMAGES, channel).pictures)
    with pytest.raises(InvalidInput, match=r"FILE\.py:MODEL@"):
        hana_models.load(path)


def test_codec_follows_its_device():
    codec = Codec.from_modules(*build_cnn()).eval()
    expected = codec(IMAGES[..., :30], draw_channel()).pictures
    with simulate_device():
        received = codec.to(DEVICE)(IMAGES[..., :30].to(DEVICE), draw_channel()).pictures
        assert received.device == DEVICE and torch.allclose(received.cpu(), expected, atol=1e-5)
