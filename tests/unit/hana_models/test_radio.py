from dataclasses import replace

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel.mimo import Channel
from hana_models import radio
from hana_models.codec import Codec
from hana_models.phy.waveform.ofdm.descriptor import ImageDescriptor
from hana_models.phy.waveform.ofdm.impairments import Echo, Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.receiver import FailureReason, receive_frames
from hana_models.phy.waveform.ofdm.signal_field import METADATA_BYTES
from hana_models.phy.waveform.ofdm.transmitter import modulate_frame
from hana_models.radio import receive_images, simulate_link, transmit_image
from hana_models.scheme import Decoded, Layout, Scheme
from helpers import SAMPLE

ALL_IMPAIRMENTS = Impairments(
    snr_db=10,
    delay=700.3,
    gain_db=-30,
    phase_deg=None,
    carrier_offset=0.005,
    clock_offset_ppm=40,
    echoes=(Echo(17.4, -10),),
    dc_db=-20,
    sample_bits=8,
)


class Uncoded(Scheme):
    """Sends each color value as a phase, with no header, pilots or CRC."""

    antennas = None
    any_ratio = True

    def layout(self, height, width, n_tx, n_rx, ratio, pilots):
        return Layout(height, width, 3 * height * width // n_tx, pilots=0)

    def encode(self, pictures, csi, layout):
        return torch.exp(2j * pictures).reshape(1, csi.n_tx, -1)

    def decode(self, z_hat, csi, layout):
        return Decoded(z_hat.angle().reshape(1, 3, layout.height, layout.width) / 2)


def compute_psnr(image, original):
    return float(-10 * (image - original).square().mean().log10())


@pytest.fixture(scope="module")
def codec():
    return hana_models.load("hana-plus").requires_grad_(False)


@pytest.fixture(scope="module")
def image():
    return hana_models.read_pictures(SAMPLE)[..., :256, :384]


@pytest.mark.parametrize("snr_db", [10, 20])
def test_hana_plus_is_near_its_psnr_on_awgn(codec, image, generator, snr_db):
    seeds = range(4)  # one draw's PSNR has a standard deviation of 0.1 dB on this crop
    awgn = Channel.draw(list(seeds), snr_db, fading=Fading(n_tx=1, n_rx=1, model="awgn"))
    expected_psnr = compute_psnr(codec(image.expand(len(seeds), -1, -1, -1), awgn).pictures, image)
    aligned = Impairments(snr_db, delay=33.5, gain_db=17, phase_deg=None)

    for impairments, max_loss_db in [
        (aligned, 0.2),
        (replace(ALL_IMPAIRMENTS, snr_db=snr_db), 0.6),
    ]:
        images = [
            simulate_link(codec, image, snr_db, impairments, generator).pictures for _ in seeds
        ]
        assert compute_psnr(torch.cat(images), image) > expected_psnr - max_loss_db


@pytest.mark.parametrize("n_tx", [2, 4])
def test_open_loop_mimo_is_near_the_simulated_link(codec, image, generator, n_tx):
    channel = Channel.draw([1], 10, fading=Fading(n_tx=n_tx, n_rx=n_tx), no_csi=True)
    impairments = replace(ALL_IMPAIRMENTS, echoes=())

    reception = simulate_link(
        codec, image, 10, impairments, generator, matrix=channel.h_true[0].numpy()
    )

    expected_psnr = compute_psnr(codec(image, channel).pictures, image)
    assert not reception.outage
    assert compute_psnr(reception.pictures, image) > expected_psnr - 1


def test_one_capture_gives_images_of_several_models_and_sizes(codec, image, generator):
    digital = hana_models.load("avif-ldpc")
    originals = [image[..., :1, :1], image[..., :65, :97], image[..., :96, :64]]
    transmissions = [
        transmit_image(codec, originals[0], 10),
        transmit_image(codec, originals[1], 9.876, ratio=0.13, pilots=20),
        transmit_image(digital, originals[2], 7, ratio=1 / 12),
    ]
    chunks = [simulate_capture(each, ALL_IMPAIRMENTS, generator) for each in transmissions]

    results = list(receive_images(chunks))

    assert [each.descriptor.model for each in results] == ["hana-plus", "hana-plus", "avif-ldpc"]
    assert results[1].descriptor.planned_snr_db == 9.88
    for result, original in zip(results, originals, strict=True):
        assert result.warning is None
        assert compute_psnr(result.image, original) > 28


@pytest.mark.parametrize("n_tx", [1, 2])
def test_a_scheme_without_pilots_gets_symbols_at_their_true_scale(image, generator, n_tx):
    uncoded = Codec.from_scheme(Uncoded(), "a model name that is longer than the field: é")
    original = image[..., :32, :32]
    transmission = transmit_image(uncoded, original, 30, n_tx=n_tx)
    matrix = np.array([[1, 0.4j], [0.3, -1]])[:n_tx, :n_tx]
    impairments = replace(ALL_IMPAIRMENTS, snr_db=30)

    (result,) = receive_images(
        simulate_capture(transmission, impairments, generator, matrix), uncoded
    )

    assert result.warning is None
    assert compute_psnr(result.image, original) > 33


@pytest.mark.parametrize("damage", ["burst", "overflow", "cut", "tone"])
def test_a_damaged_payload_gets_a_warning_without_any_crc(image, generator, draw_symbols, damage):
    uncoded = Codec.from_scheme(Uncoded())
    transmission = transmit_image(uncoded, image[..., :64, :64], 20)
    capture = simulate_capture(transmission, Impairments(snr_db=20), generator)[0]
    amplitude = capture.std()
    if damage == "burst":
        capture[15_000:15_100] += 5 * amplitude * draw_symbols(1, 100)[0]
    elif damage == "overflow":
        capture[15_000:] = np.roll(capture[15_000:], -288)
    elif damage == "cut":
        capture[-1000:] = 0
    else:
        capture[6000:] += 0.3 * amplitude * np.exp(1.3j * np.arange(len(capture) - 6000))

    (result,) = receive_images(capture, uncoded)

    assert not result.outage
    assert "its image may be wrong" in result.warning


def test_an_outage_gets_a_warning(codec, image, generator):
    transmission = transmit_image(codec, image, 25)

    (result,) = receive_images(simulate_capture(transmission, Impairments(0), generator), codec)

    assert result.outage
    assert "lost its digital part" in result.warning


def test_a_lost_frame_is_a_gray_outage(codec, image, generator):
    reception = simulate_link(codec, image[..., :8, :8], 10, Impairments(-20), generator)

    assert reception.outage.tolist() == [True]
    assert reception.pictures.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("changes", "reason", "message"),
    [
        ({"fingerprint": "0" * 16}, FailureReason.MISSING_WEIGHTS, "weights 0000000000000000"),
        (
            {"model": "mine.py:MODEL", "fingerprint": "0" * 16},
            FailureReason.MISSING_WEIGHTS,
            "'mine.py:MODEL'",
        ),
        ({"frame_revision": 200}, FailureReason.UNSUPPORTED, "frame_revision is 200"),
        ({"height": 0}, FailureReason.UNSUPPORTED, "cannot be decoded"),
        ({"height": 900}, FailureReason.UNSUPPORTED, "cannot be decoded"),
        ({"ratio": float("nan")}, FailureReason.UNSUPPORTED, "cannot be decoded"),
        ({"planned_snr_db": 300}, FailureReason.UNSUPPORTED, "cannot be decoded"),
    ],
)
def test_a_frame_that_cannot_be_decoded_is_reported(codec, image, changes, reason, message):
    (frame,) = receive_frames(transmit_image(codec, image[..., :80, :80], 10).samples)
    descriptor = replace(ImageDescriptor.from_bytes(frame.metadata), **changes)
    assert len(descriptor.to_bytes()) == METADATA_BYTES

    (failure,) = receive_images(modulate_frame(frame.symbols, descriptor.to_bytes()).samples, codec)

    assert failure.reason == reason
    assert message in failure.message


@pytest.mark.parametrize(
    ("batch_size", "arguments", "message"),
    [
        (1, {"snr_db": 10, "n_tx": 16}, "n_tx is 16, expected 1, 2 or 4"),
        (1, {"snr_db": float("inf")}, "snr_db"),
        (2, {"snr_db": 10}, r"\[2, 3, 8, 8\], expected \[1, 3, H, W\]"),
    ],
)
def test_invalid_arguments_are_rejected(codec, batch_size, arguments, message):
    with pytest.raises(InvalidInput, match=message):
        transmit_image(codec, torch.zeros(batch_size, 3, 8, 8), **arguments)


def test_a_batch_gives_the_images_of_single_frames_around_a_lost_one(codec, image, generator):
    images = torch.cat([image[..., :32, offset : offset + 32] for offset in (0, 32, 64)])
    transmissions = radio.transmit_batch(codec, images, 15, 2, None, None)
    captures = [simulate_capture(x, Impairments(snr_db=15), generator) for x in transmissions]
    captures[1][:] = 0

    received = radio.receive_simulated_frames(captures, codec, 32, 32)

    assert received.outage.tolist() == [False, True, False]
    assert (received.pictures[1] == radio.OUTAGE_GRAY).all()
    for index in (0, 2):
        [expected] = radio.receive_images(captures[index], codec)
        assert compute_psnr(received.pictures[index : index + 1], expected.image) > 45
        assert compute_psnr(expected.image, images[index : index + 1]) > 20
