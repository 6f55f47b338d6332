"""`csi_at="receiver"`: the equalizer, every interface, and that no H_est reaches an encoder."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import hana_models
from hana.errors import InvalidInput
from hana.grid import build_grid, settings_of
from hana_channel import Channel
from hana_channel.mimo import mean_power, posterior, stream_sinr
from hana_channel.remote import open_channel
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.read import read_picture
from hana_imaging.reporting.results import read_rows
from hana_imaging.write import write_image
from hana_models.cli import main
from hana_models.data.images import convert_to_float
from hana_models.inference import transmit_pixels
from hana_models.phy.receiver_csi import measure_stream_gains
from hana_models.registry import find_model
from hana_models.systems.digital.bounds import compute_open_loop_bits
from helpers import compute_max_difference
from training_helpers import run_training

TRAINABLE_MODELS = ("hana", "swinjscc", "deepjscc", "deepjscc-v", "deepjscc-mimo", "hana-plus")


def draw_channel(seeds, snr_db=10, error_variance=0.01, **options):
    return Channel.draw(seeds, snr_db, error_variance, csi_at="receiver", **options)


def assert_equal_csi(actual, expected):
    assert actual.csi_at == expected.csi_at
    assert all(torch.equal(tensor, expected.tensors[key]) for key, tensor in actual.tensors.items())


def test_transmitter_csi_is_independent_of_the_realization():
    channel = draw_channel([1, 2], n_tx=3, n_rx=2)
    assert_equal_csi(channel.csi[:1], channel.csi[1:])
    assert not channel.csi.h_est.any()
    with_feedback = Channel.draw([1, 2], 10, 0.01, n_tx=3, n_rx=2)
    assert torch.equal(channel.receiver_csi.h_est, with_feedback.csi.h_est)


def test_derived_channels_keep_both_ends_csi():
    channel = draw_channel([1, 2], n_tx=2, n_rx=2)
    actual = Channel.cat([channel[:1], channel[1:].to("cpu")]).at_snr(3)
    expected = draw_channel([1, 2], 3, n_tx=2, n_rx=2)
    assert_equal_csi(actual.csi, expected.csi)
    assert_equal_csi(actual.receiver_csi, expected.receiver_csi)


@pytest.mark.parametrize(("n_tx", "n_rx"), [(16, 16), (4, 16), (32, 16), (1, 1), (2, 2)])
def test_equalized_streams_have_the_predicted_sinr(n_tx, n_rx):
    channel = draw_channel(range(4000 // n_rx), error_variance=0.1, n_tx=n_tx, n_rx=n_rx)
    stream_count = channel.csi.stream_count
    shape = (len(channel.seeds), stream_count, 32)
    z_c = torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    z_c = z_c * (n_tx / stream_count) ** 0.5
    measured = channel.with_csi(measure_stream_gains(channel.receiver_csi))
    for candidate in (measured, channel) if n_rx == 16 else (measured,):  # nominal: large arrays
        csi = candidate.receiver_csi
        error = candidate.carry(z_c) / posterior(csi)[0][..., None] - z_c
        normalized_error = mean_power(error * stream_sinr(csi)[..., None].sqrt()).mean()
        assert normalized_error == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"csi_at": "transmitter"}, "both or receiver, not 'transmitter'"),
        ({"no_csi": True}, "no_csi"),
        ({"feedback_bits": 4}, "feedback_bits is 4"),
        ({"fading": "awgn"}, "awgn"),
    ],
)
def test_conflicting_settings_are_rejected(options, message):
    with pytest.raises(InvalidInput, match=message):
        settings_of(**{"csi_at": "receiver"} | options)


def test_awgn_ignores_csi_at_in_a_grid_with_fading():
    grid = build_grid(fading=["awgn", "rayleigh"], csi_at="receiver")
    assert [settings.csi_at for settings in grid] == ["both", "receiver"]


@pytest.mark.parametrize(
    ("model", "size"), [*((model, 32) for model in TRAINABLE_MODELS), ("hana-plus", 160)]
)
def test_shipped_weights_run_without_feedback(codecs, photo, model, size):
    codec = codecs[model]
    pixels = np.stack([photo[:size, :size]] * 2)
    images = convert_to_float(torch.from_numpy(pixels))
    channel = draw_channel([1, 2])
    with torch.no_grad():
        x, info = codec.encode(images, channel.csi)
        # Not even the receiver's CSI for other realizations changes the frames.
        assert torch.equal(codec.encode(images, draw_channel([3, 4]).receiver_csi)[0], x)
        y = channel.propagate(x)
        received = codec.decode(y, info, channel.receiver_csi).pictures
    assert -10 * (received - images).square().mean().log10() > 20
    with pytest.raises(InvalidInput, match="receiver_csi"):
        codec.decode(y, info)


@pytest.mark.parametrize("model", ["deepjscc-mimo", "hana-plus"])
def test_psnr_does_not_fall_at_the_highest_snr(codecs, photo, model):
    pixels = torch.from_numpy(np.stack([photo[:32, :32]] * 2))
    received = transmit_pixels(codecs[model], pixels, draw_channel([1, 1], [20, 100], 0)).pictures
    moderate_db, highest_db = compute_psnr_db(pixels.numpy(), received.numpy())
    assert highest_db > moderate_db - 0.2


@pytest.mark.parametrize("model", ["hana", "deepjscc-mimo", "hana-plus"])
def test_training_gives_only_the_decoder_h_est(model, cifar_directory, tmp_path, monkeypatch):
    system_type = find_model(model).variants["cifar10"].system
    has_estimate = {"encode": set(), "decode": set()}

    def record_calls(name):
        method = getattr(system_type, name)

        def call_method(self, signals, csi, layout):
            if csi.csi_at == "receiver" or self.training:
                has_estimate[name].add(bool(csi.h_est.any()))
            return method(self, signals, csi, layout)

        monkeypatch.setattr(system_type, name, call_method)

    record_calls("encode")
    record_calls("decode")
    assert not run_training(
        model, cifar_directory, tmp_path / "run", "--csi-at", "receiver", steps=3
    )
    assert has_estimate == {"encode": {False}, "decode": {True}}


def test_channel_service_sends_h_est_only_after_the_frame(link):
    settings = settings_of(sigma_e2=0.1, seed=9, n_tx=2, n_rx=3, csi_at="receiver")
    expected = Channel.from_settings(settings)
    with open_channel(link.get_address("channel"), settings) as remote:
        assert_equal_csi(remote.csi, expected.csi)
        assert not remote.receiver_csi.h_est.any()
        remote.propagate(torch.ones(1, 2, 4, dtype=torch.complex64))
        assert_equal_csi(remote.receiver_csi, expected.receiver_csi)


def test_services_and_recordings_match_the_library(client, codecs, photo, tmp_path):
    pixels = photo[:32, :32].copy()
    channel = draw_channel([5])
    expected = transmit_pixels(codecs["hana-plus"], torch.from_numpy(pixels)[None], channel)
    result = client.send(pixels, sigma_e2=0.01, seed=5, csi_at="receiver", trace=True)
    assert result.csi_at == "receiver"
    assert np.array_equal(result.trace["h_est"], channel.receiver_csi.h_est[0])
    assert compute_max_difference(result.pixels, expected.pictures[0].numpy()) <= 1

    names = ("in.png", "tx.sigmf-meta", "rx.sigmf-meta", "out.png")
    image, sent, received, output = (tmp_path / name for name in names)
    write_image(image, pixels)
    flags = ["--csi-at", "receiver", "--sigma-e2", "0.01", "--seed", "5"]
    assert not main(["encode", str(image), "-o", str(sent), "--received", str(received), *flags])
    assert not main(["decode", str(received), "-o", str(output)])
    assert compute_psnr_db(read_picture(output)[None], expected.pictures.numpy()) > 50


def test_evaluation_labels_rows_and_rejects_digital_systems(cifar_directory):
    options = {"snr_db": 10, "sigma_e2": 0.01, "csi_at": ["both", "receiver"], "metrics": []}
    with_feedback, without = hana_models.evaluate(["deepjscc"], cifar_directory, **options)
    assert (with_feedback["csi_at"], without["csi_at"]) == ("both", "receiver")
    assert 0 < with_feedback["psnr_db"] - without["psnr_db"] < 6
    with pytest.raises(InvalidInput, match="avif-ldpc does not support csi_at 'receiver'"):
        hana_models.evaluate(["avif-ldpc"], cifar_directory, **options)


def test_bound_with_exact_h_est_is_the_open_loop_capacity():
    channel = draw_channel([1], error_variance=0, n_tx=2, n_rx=8)
    h = channel.h_true[0]
    expected_bits = 100 * torch.linalg.det(torch.eye(2) + 10 * h.mH @ h).real.log2().item()
    assert compute_open_loop_bits(h, channel.csi, 100, None) == pytest.approx(expected_bits, 1e-5)
    noisy_csi = replace(channel.csi, error_variance=torch.tensor([0.1]))
    assert compute_open_loop_bits(h, noisy_csi, 100, None) < expected_bits


def test_rows_of_older_files_mean_both(tmp_path):
    row = {"model": "hana", "weights": "cifar10:0", "sigma_e2": 0.1, "psnr_db": 30}
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"format_version": 1, "rows": [row]}))
    assert read_rows(path) == [row | {"csi_at": "both"}]
