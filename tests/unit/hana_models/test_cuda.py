"""Tests that need a CUDA GPU."""

import numpy as np
import pytest
import torch

import hana_models
import training_helpers
from hana_channel.mimo import Channel
from hana_client import Client
from hana_imaging.psnr import compute_psnr_db
from hana_models.checkpoint import read_tensors
from hana_models.data.images import convert_to_float
from hana_models.inference import decode_pixels, encode_pixels
from hana_models.registry import get_registered_models
from hana_models.training import cuda_graphs, trainer
from helpers import LinkUnderTest, transmit_in_process

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
TRAINED_MODELS = [name for name, model in get_registered_models().items() if model.variants]


def train_on_gpu(name, data, output_directory, steps=20):
    assert (
        training_helpers.run_training(
            name, data, output_directory, "--workers", 0, steps=steps, device="cuda"
        )
        == 0
    )


@pytest.mark.parametrize("name", TRAINED_MODELS)
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.parametrize("step", [3, 19])
def test_endpoints_on_different_devices_agree(codecs, photo, name, devices, step):
    pixels = np.array(photo[::step, ::step])
    channel = Channel.draw([0], 15, 0.05)
    tx, rx = (hana_models.load(name, device) for device in devices)
    x, _ = encode_pixels(
        tx, torch.from_numpy(pixels)[None], channel.csi, tx.plan(*pixels.shape[:2])
    )
    received, _ = decode_pixels(rx, channel.propagate(x), channel.csi, rx.plan(*pixels.shape[:2]))
    assert compute_psnr_db(pixels, received[0].numpy()) == pytest.approx(
        transmit_in_process(codecs, pixels, 15, 0.05, model=name)[1], abs=0.15
    )


@pytest.mark.parametrize("name", ["hana", "hana-plus"])
@pytest.mark.parametrize("side", [32, 128])
def test_gradients_flow_on_the_gpu(photo, name, side):
    codec = hana_models.load(name, "cuda")
    channel = Channel.draw([0], 10, 0.01).to("cuda")
    images = convert_to_float(torch.tensor(photo[None, :side, :side])).cuda().requires_grad_()
    x, info = codec.encode(images, channel.csi)
    codec.decode(channel.propagate(x), info).pictures.square().mean().backward()
    assert images.grad.isfinite().all() and images.grad.any()


def test_gpu_transmitter_works_with_a_cpu_receiver(tmp_path, photo):
    with LinkUnderTest(tmp_path) as link, Client(link.get_address()) as client:
        link.start("channel", "receiver")
        link.start("transmitter", device="auto")
        assert client.get_info()["device"] == "cuda"
        assert client.send(photo, snr_db=5, sigma_e=0.05).psnr_db > 28


@pytest.mark.parametrize("name", ["hana", "hana-plus"])
@pytest.mark.parametrize("data", ["cifar_directory", "photo_directory"])
def test_training_runs_on_the_gpu(tmp_path, request, name, data):
    train_on_gpu(name, request.getfixturevalue(data), tmp_path)


@pytest.mark.parametrize("name", ["hana", "hana-plus", "deepjscc-v", "deepjscc-mimo"])
def test_cuda_graph_steps_match_eager_steps(tmp_path, cifar_directory, monkeypatch, name):
    train_on_gpu(name, cifar_directory, tmp_path / "replayed", steps=60)
    monkeypatch.setattr(trainer, "CudaGraphTrainStep", cuda_graphs.TrainStep)
    train_on_gpu(name, cifar_directory, tmp_path / "eager", steps=60)
    replayed, eager = (
        [row["loss"] for row in read_tensors(tmp_path / run_name / "resume.state")[1]["history"]]
        for run_name in ("replayed", "eager")
    )
    assert replayed == pytest.approx(eager, rel=0.03)
