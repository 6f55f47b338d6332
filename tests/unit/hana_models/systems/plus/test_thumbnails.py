"""hana-plus on small images."""

from itertools import product

import numpy as np
import pytest
import torch

from hana.settings import Fading
from hana_channel.mimo import Channel, mean_power
from hana_imaging.psnr import compute_psnr_db
from hana_models.data.images import convert_to_float
from hana_models.inference import transmit_pixels
from hana_models.registry import find_model
from hana_models.systems.plus.thumbnail.basis import resize_from_tiles, resize_to_tiles

COLORS = torch.tensor([*product((0, 255), repeat=3), (128, 128, 128), (250, 120, 10)]).byte()


@pytest.fixture(scope="module")
def linear_system(photo):
    """An untrained codec, whose networks are the identity."""
    system = find_model("hana-plus").variants["cifar10"].build_from_preset("tiny")
    system.fit_basis([torch.tensor(photo[::2, ::2]), torch.tensor(photo[::3, ::3])])
    return system


@pytest.mark.parametrize(
    "size", [(1, 1), (16, 16), (20, 32), (28, 28), (32, 32), (40, 40), (52, 52), (32, 64), (64, 64)]
)
def test_flat_colors_reach_30_db(codecs, size):
    pixels = COLORS[:, None, None].expand(-1, *size, -1).contiguous()
    received = transmit_pixels(codecs["hana-plus"], pixels, Channel.draw(range(len(pixels))))
    assert compute_psnr_db(pixels.numpy(), received.pictures.numpy()).min() > 30


@pytest.mark.parametrize("size", [(16, 16), (28, 28), (40, 40), (33, 64), (64, 64)])
def test_frame_length_follows_ratio(codecs, linear_system, size):
    exact_columns = 3 * size[0] * size[1] / 12 / 16
    assert exact_columns - 1 < codecs["hana-plus"].plan(*size).layout.columns <= exact_columns
    assert (
        exact_columns - 1 < linear_system.layout(*size, 16, 16, None, None).columns <= exact_columns
    )


@pytest.mark.parametrize("snr_db", [-6, 18])
@pytest.mark.parametrize(("size", "array"), [(32, (16, 16)), (32, (4, 4)), (64, (16, 16))])
def test_psnr_is_monotonic_in_bandwidth_ratio(codecs, photo, size, array, snr_db):
    downscaled = torch.tensor(photo[:384:3, :576:3]).view(128 // size, size, -1, size, 3)
    pixels = downscaled.transpose(1, 2).flatten(0, 1)
    channel = Channel.draw(range(len(pixels)), snr_db, 0.055, Fading(*array))
    scores = [
        compute_psnr_db(
            pixels.numpy(),
            transmit_pixels(codecs["hana-plus"], pixels, channel, 1 / divisor)[0].numpy(),
        )
        for divisor in (192, 64, 48, 24, 12, 11, 8, 4, 2)
    ]
    assert (np.diff(np.mean(scores, 1)) >= 0).all()


@pytest.mark.parametrize("size", [(1, 1), (5, 32), (31, 33), (63, 70)])
def test_resize_from_tiles_inverts_resize_to_tiles(size):
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    resized = resize_to_tiles(images)
    assert resized.shape[2] % 32 == resized.shape[3] % 32 == 0
    assert torch.allclose(resize_from_tiles(resized, *size), images, atol=1e-5)


@pytest.mark.parametrize("array", [(16, 16), (1, 1), (8, 2), (2, 8)])
def test_linear_codec_error_decreases_with_ratio_on_any_array(linear_system, photo, array):
    tiles = torch.tensor(photo[:384:2, :576:2]).view(6, 32, 9, 32, 3).transpose(1, 2).flatten(0, 1)
    channel = Channel.draw(range(54), 18, 0, Fading(*array))
    errors = []
    for ratio in (1 / 48, 1 / 12, 1 / 8, 1 / 2):
        z_c, decoded = linear_system(
            convert_to_float(tiles), channel, linear_system.layout(32, 32, *array, ratio, None)
        )
        assert mean_power(z_c).tolist() == pytest.approx([array[0] / min(array)] * 54, rel=1e-3)
        errors.append(
            (decoded.pictures - convert_to_float(tiles)).square().mean((1, 2, 3)).log().mean()
        )
    assert errors == sorted(errors, reverse=True)


@pytest.mark.precision
def test_power_allocation_does_not_depend_on_batch_size(codecs, generator):
    system = codecs["hana-plus"].get_loaded_model("cifar10").system
    sinr = torch.from_numpy(generator.exponential(4, (70, 512))).float().sort(1, True).values
    expected = system._allocate_power(sinr)
    for batch_size in (1, 3, 5, 17):
        for actual, reference in zip(
            system._allocate_power(sinr[-batch_size:]), expected, strict=True
        ):
            assert torch.allclose(actual, reference[-batch_size:], rtol=0, atol=0)
