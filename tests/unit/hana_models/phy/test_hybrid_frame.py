"""The hybrid frame of the shipped hana-plus, with wrong CSI or a poor channel."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel.mimo import Channel, Csi, mean_power, papr_db, precode
from hana_models.phy.hybrid.reception import receive_hybrid_frames
from hana_models.scheme import Layout


@pytest.fixture(scope="module")
def system(codecs):
    return codecs["hana-plus"].get_loaded_model("photos").scheme


@pytest.fixture(scope="module")
def image(photo):
    """An image of 768 columns at 1/12, so that pilots and base layer take typical fractions."""
    return torch.tensor(photo[8:392:2, 40:552:2]).permute(2, 0, 1)[None] / 255


@pytest.fixture(scope="module")
def transmit(system, image):
    @torch.inference_mode()
    def transmit_image(
        snr_db=10, variance=0.01, fading=Fading(), *, gain=1, pilots=None, seed=0, **channel_options
    ):
        """Return the PSNR in dB, and whether the header was lost."""
        layout = system.layout(*image.shape[2:], fading.n_tx, fading.n_rx, 1 / 12, pilots)
        channel = Channel.draw([seed], snr_db, variance, fading, layout.columns, **channel_options)
        z_c = system.encode(image, channel.csi, layout)
        assert 0.999 < float(mean_power(precode(z_c, channel.csi))) < 1.00001
        decoded = system.decode(gain * channel.carry(z_c), channel.csi, layout)
        return measure_psnr_db(image, decoded.pictures), bool(decoded.outage)

    return transmit_image


def measure_psnr_db(a, b):
    return float(-10 * (a - b.detach().clamp(0, 1)).square().mean().log10())


def build_fading_of_rank(rank, antennas, count=6):
    parts = (
        np.random.default_rng(rank).normal(size=(2, count, antennas, rank, 2)) @ [1, 1j] / 2**0.5
    )
    matrices = parts[0] @ parts[1].swapaxes(1, 2) / max(rank, 1) ** 0.5
    return Fading(antennas, antennas, matrices=matrices.astype(np.complex64))


def test_fixed_allocation_degrades_gracefully_with_true_snr(transmit):
    (planned, _), (lower, _), (lowest, is_outage) = (
        transmit(db, assumed_snr_db=10) for db in (10, 5, 0)
    )
    assert planned > lower > lowest > transmit(0)[0] - 1.5 and not is_outage


def test_lost_header_decodes_base_layer_and_flags_outage(transmit, image):
    psnr_db, is_outage = transmit(-10, assumed_snr_db=10)
    assert is_outage and psnr_db > measure_psnr_db(image, torch.tensor(0.5)) + 4


def test_understated_csi_error_costs_under_1_5_db(transmit):
    psnr_db, is_outage = transmit(12, 0.1, assumed_sigma_e2=0)
    assert psnr_db > transmit(12, 0.1)[0] - 1.5 and not is_outage


@pytest.mark.parametrize("gain", [0.7 * np.exp(1j), -3e4, 1e-9j], ids=str)
@pytest.mark.parametrize("variance", [0, 0.05])
def test_psnr_is_invariant_to_gain_and_phase(transmit, gain, variance):
    assert transmit(10, variance, gain=gain)[0] == pytest.approx(
        transmit(10, variance)[0], abs=0.02
    )


def test_receiver_without_pilots_relies_on_csi(transmit):
    assert not transmit(pilots=0)[1] and transmit(pilots=0, gain=1j)[1]


def test_open_loop_requires_pilots_and_costs_under_4_5_db(transmit):
    psnr_db, is_outage = transmit(no_csi=True)
    assert psnr_db > transmit()[0] - 4.5 and not is_outage
    with pytest.raises(InvalidInput, match="pilots"):
        transmit(no_csi=True, pilots=0)


def test_clipping_costs_under_1_db(transmit):
    assert transmit(clip_db=6)[0] > transmit()[0] - 1


@pytest.mark.parametrize("color", [None, 0.2])
def test_analog_columns_have_low_papr(system, color):
    stripes = (torch.arange(256) // 4 % 2).float().expand(1, 3, 256, 256)
    image = stripes if color is None else torch.full_like(stripes, color)
    csi = Channel.draw([0], 10, 0.01).csi
    layout = Layout(256, 256, 256)
    analog = system.encode(image, csi, layout)[..., 150:]
    assert papr_db(precode(analog, csi)) < 11.5  # noise has about 9


@pytest.mark.parametrize(("rank", "antennas", "min_psnr_db"), [(4, 8, 27), (1, 16, 20), (1, 2, 24)])
def test_header_survives_rank_deficient_channel(transmit, rank, antennas, min_psnr_db):
    scores, is_outage = zip(
        *(transmit(18, 0.055, build_fading_of_rank(rank, antennas), seed=s) for s in range(4)),
        strict=True,
    )
    assert min(scores) > min_psnr_db and not any(is_outage)


@pytest.mark.parametrize("variance", [0, 0.05])
@pytest.mark.parametrize("pilots", [None, 0])
def test_zero_channel_decodes_to_near_gray(transmit, image, variance, pilots):
    gray_psnr_db = measure_psnr_db(image, torch.tensor(0.5))
    assert transmit(10, variance, build_fading_of_rank(0, 16), pilots=pilots)[0] > gray_psnr_db - 2


def test_silence_is_outage_and_weak_channel_beats_gray(transmit, image):
    gray_psnr_db = measure_psnr_db(image, torch.tensor(0.5))
    weak = build_fading_of_rank(16, 16)
    assert transmit(gain=0)[0] > gray_psnr_db - 1 and transmit(gain=0)[1]
    assert transmit(10, 0, replace(weak, matrices=weak.matrices / 100))[0] > gray_psnr_db + 4


def test_forward_depends_on_true_channel(system, image):
    channel = Channel.draw([0], 10, 0.01)
    dead = replace(channel, h_true=torch.zeros_like(channel.h_true))
    with torch.no_grad():
        live_result, dead_result = (
            system(image, c, Layout(192, 256, 768))[1] for c in (channel, dead)
        )
    assert (
        measure_psnr_db(image, live_result.pictures) > 28
        and measure_psnr_db(image, dead_result.pictures) < 13
    )


@pytest.mark.parametrize("antennas", [1, 4, 16, 64])
@pytest.mark.parametrize(("snr_db", "variance"), [(10, 0), (6, 0.055)])
def test_automatic_pilot_count_matches_best_fixed_count(transmit, antennas, snr_db, variance):
    fading = Fading(antennas, antennas)
    counts = (0, antennas // 4 + 1, antennas, 2 * antennas + 8)
    best = max(transmit(snr_db, variance, fading, pilots=count)[0] for count in counts)
    assert transmit(snr_db, variance, fading)[0] > best - 0.2


@pytest.mark.parametrize("columns", [100, 168, 169, 190, 700])
@pytest.mark.parametrize("pilots", [None, 0, 30])
def test_multi_block_frame_matches_flat_frame(system, image, columns, pilots):
    """Each block has a channel of its own, and the last may be shorter than the pilots."""
    count = -(-columns // 168)
    layout = Layout(192, 256, columns, pilots)
    blocks = Channel.draw(range(count), 10, 0.002)
    csi = Csi.from_estimate(blocks.csi.h_est[None], 10, 0.002)
    with torch.inference_mode():
        z_c = system.encode(image, csi, layout)
        parts = [blocks[k : k + 1].carry(part) for k, part in enumerate(z_c.split(168, 2))]
        decoded = system.decode(torch.cat(parts, 2), csi, layout)
        flat = system(image, blocks[:1], replace(layout, pilots=None))[1]
    assert z_c.shape[2] == columns and float(mean_power(z_c)) == pytest.approx(1, abs=1e-3)
    assert measure_psnr_db(image, decoded.pictures) > measure_psnr_db(image, flat.pictures) - 1.5
    assert not decoded.outage


def test_plan_rejects_pilots_that_fill_block(system):
    csi = Csi.from_estimate(torch.eye(16).cfloat().expand(1, 3, 16, 16), 10)
    with pytest.raises(InvalidInput, match="167 columns"):
        system.plan_frames(csi, Layout(256, 256, 500, 168))


def test_plan_is_cached_by_the_values_of_csi_and_layout(system):
    csi = Channel.draw([0], 10, 0.01).csi
    layout = Layout(192, 256, 768)
    frames = system.plan_frames(csi, layout)
    assert system.plan_frames(copy.deepcopy(csi), layout) is frames
    assert system.plan_frames(csi, replace(layout, pilots=5)).allocations[0].pilot_count == 5
    csi.noise_variance.mul_(10)
    [noisier] = system.plan_frames(csi, layout).allocations
    assert noisier.analog_capacity_bits < frames.allocations[0].analog_capacity_bits


class DenseVarianceMaps:
    def __init__(self, variance_indices):
        self.variance_indices = variance_indices
        self.histograms = np.array([np.bincount(row, minlength=256) for row in variance_indices])

    def select_largest(self, min_variance_indices, count):
        return torch.from_numpy(np.argsort(~self.variance_indices, kind="stable")[:, :count].copy())


def run_radio(system, channel, layout, seeds):
    """Send random contents. Return the frames, the coefficient estimates and the base layers."""
    frames = system.plan_frames(channel.csi, layout)
    grid_shape = (frames.superblock_rows, frames.superblock_columns)
    headers, variance_indices, coefficients, means = [], [], [], []
    for seed, capacity in zip(seeds, frames.header_capacities_bytes, strict=True):
        rng = np.random.default_rng(seed)
        headers.append(rng.bytes(rng.integers(capacity // 2 + 1)))
        indices = rng.integers(20, 100, 20000, np.uint8)
        variance_indices.append(indices)
        coefficients.append(rng.normal(size=len(indices)))
        means.append(rng.normal(size=(*grid_shape, 3)))
    tensors = (torch.from_numpy(np.array(x, np.float32)) for x in (coefficients, means))
    variance_indices = np.array(variance_indices)
    z_c = frames.modulate_frames(headers, DenseVarianceMaps(variance_indices), *tensors)
    reception = receive_hybrid_frames(frames, channel.carry(z_c))
    has_codec = [bool(allocation.header_codec) for allocation in frames.allocations]
    lost = [i for i, header in enumerate(reception.headers) if header is None and has_codec[i]]
    decoded = [i for i in range(len(seeds)) if i not in lost]
    results = {}
    if decoded:
        estimates = reception.select_frames(decoded).estimate_coefficients(
            DenseVarianceMaps(variance_indices[decoded])
        )
        results |= zip(decoded, (estimate.values for estimate in estimates), strict=True)
    if lost:
        results |= zip(lost, reception.select_frames(lost).decode_base_layers(), strict=True)
    return z_c, results, lost, has_codec


@pytest.mark.parametrize(
    ("fading", "antennas", "columns"), [("rayleigh", 4, 150), ("tdl-a", 2, 400)]
)
def test_frame_does_not_depend_on_its_batch(system, fading, antennas, columns):
    """The batch mixes pilot counts, header lengths, a frame with no header and a lost header."""
    snr_db = torch.tensor([-15.0, 15, 10, 25, 12])
    channel = Channel.draw(range(5), snr_db, 0.02, fading, columns, n_tx=antennas, n_rx=antennas)
    channel = replace(
        channel, noise_variance=channel.noise_variance * torch.tensor([1, 1, 1e3, 1, 1])
    )
    layout = Layout(96, 128, columns)
    z_c, results, lost, has_codec = run_radio(system, channel, layout, range(5))
    assert lost == [2] and not has_codec[0] and sum(has_codec) >= 3
    for index in range(5):
        z_alone, alone, *_ = run_radio(system, channel[index : index + 1], layout, [index])
        assert torch.allclose(z_alone[0], z_c[index], atol=1e-5)
        assert torch.allclose(alone[0], results[index], atol=1e-4)


def test_operation_count_does_not_grow_with_the_batch(system):
    class OperationCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for batch_size in (1, 1, 8):  # the first run fills the cache of DCT matrices
        channel = Channel.draw(range(batch_size), 10, 0.01)
        with OperationCounter() as counter:
            run_radio(system, channel, Layout(256, 256, 256), range(batch_size))
        counts.append(counter.count)
    assert counts[2] <= 1.1 * counts[1]


@pytest.mark.parametrize(("side", "true_snr_db"), [(128, 10), (40, 10), (128, -15)])
def test_gradients_reach_image_and_channel(system, image, side, true_snr_db):
    """Cover a decoded header, a frame too short for one, and a lost header."""
    sent = image[..., :side, :side].clone().requires_grad_()
    channel = Channel.draw([0], true_snr_db, 0.01, assumed_snr_db=10)
    channel = replace(channel, h_true=channel.h_true.requires_grad_())
    decoded = system(sent, channel, system.layout(side, side, 16, 16, None, None))[1]
    assert bool(decoded.outage) == (true_snr_db < 0)
    ramp = torch.linspace(-1, 1, side).expand_as(sent)
    image_gradient, channel_gradient = torch.autograd.grad(
        (decoded.pictures * ramp).sum(), (sent, channel.h_true)
    )
    assert 0.4 < float((image_gradient * ramp).sum() / ramp.square().sum()) < 1.3
    assert channel_gradient.isfinite().all() and channel_gradient.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("sender", "receiver"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize(("side", "true_snr_db"), [(128, 10), (40, 10), (128, -15)])
def test_encoder_and_decoder_run_on_different_devices(
    system, image, sender, receiver, side, true_snr_db
):
    image = image[..., :side, :side]
    layout = system.layout(side, side, 16, 16, None, None)
    channel = Channel.draw([0], true_snr_db, 0.01, assumed_snr_db=10)
    with torch.no_grad():
        expected = system(image, channel, layout)[1]
        z_c = (
            copy.deepcopy(system)
            .to(sender)
            .encode(image.to(sender), channel.csi.to(sender), layout)
        )
        z_hat = channel.carry(z_c.cpu()).to(receiver)
        decoded = copy.deepcopy(system).to(receiver).decode(z_hat, channel.csi.to(receiver), layout)
    assert bool(decoded.outage) == bool(expected.outage)
    assert (
        measure_psnr_db(image, decoded.pictures.cpu())
        > measure_psnr_db(image, expected.pictures) - 0.5
    )
