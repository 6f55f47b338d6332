"""`hana_models.train` on a wrapped CNN, against a bare PyTorch loop over the same channel.

Both train a copy of one network on CIFAR-10 with Adam, over a 2x2 Rayleigh channel at 10 dB with
SVD precoding and LMMSE equalization. The bare loop uses nothing of this project in its steps, and
neither validates nor saves. The times are CPU time, and include reading the data.
"""

import copy
import math
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

import hana_models
from common import parse_arguments
from hana_models.data.cifar10 import find_cifar10, read_cifar10

STEP_COUNT = 500
WARMUP_STEP_COUNT = 5
BATCH_SIZE = 32
ANTENNA_COUNT = 2
SNR_DB = 10
ERROR_VARIANCE = 0.05
WIDTH = 32
"""The hidden channel count. The overhead is constant, so a small network shows it most."""


def build_modules(width: int) -> tuple[nn.Module, nn.Module]:
    """Return an encoder and a decoder of three convolutions each, for a ratio of 1/12."""

    def activate(layer: nn.Module) -> list[nn.Module]:
        return [layer, nn.BatchNorm2d(width), nn.PReLU()]

    encoder = nn.Sequential(
        *activate(nn.Conv2d(3, width, 4, 2, 1)),
        *activate(nn.Conv2d(width, width, 4, 2, 1)),
        nn.Conv2d(width, 8, 3, 1, 1),
    )
    decoder = nn.Sequential(
        *activate(nn.Conv2d(8, width, 3, 1, 1)),
        *activate(nn.ConvTranspose2d(width, width, 4, 2, 1)),
        nn.ConvTranspose2d(width, 3, 4, 2, 1),
        nn.Sigmoid(),
    )
    return encoder, decoder


def transmit_latent(latent: Tensor) -> Tensor:
    """Normalize, precode, fade, add noise and equalize."""
    z = torch.view_as_complex(latent.reshape(len(latent), ANTENNA_COUNT, -1, 2))
    z = z * z.abs().square().mean((1, 2), keepdim=True).rsqrt()
    h = torch.randn(len(z), ANTENNA_COUNT, ANTENNA_COUNT, dtype=z.dtype)
    u, s, vh = torch.linalg.svd(h + math.sqrt(ERROR_VARIANCE) * torch.randn_like(h))
    noise_variance = 10 ** (-SNR_DB / 10)
    y = h @ (vh.mH @ z) + math.sqrt(noise_variance) * torch.randn_like(z)
    weights = s / (s.square() + noise_variance + ANTENNA_COUNT * ERROR_VARIANCE)
    return torch.view_as_real(weights[..., None] * (u.mH @ y)).view_as(latent)


def train_bare(encoder: nn.Module, decoder: nn.Module, data: Path, step_count: int) -> None:
    batches = find_cifar10(data)
    assert batches is not None, f"{data} holds no CIFAR-10"
    pixels = torch.from_numpy(read_cifar10(*batches, "train")[0]).permute(0, 3, 1, 2)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3)
    for _ in range(step_count):
        images = (pixels[torch.randint(len(pixels), (BATCH_SIZE,))] / 255).contiguous()
        loss = (decoder(transmit_latent(encoder(images))) - images).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def train_wrapped(encoder: nn.Module, decoder: nn.Module, data: Path, step_count: int) -> None:
    with redirect_stdout(None):
        hana_models.train(
            hana_models.Codec.from_modules(encoder, decoder),
            data,
            steps=step_count,
            batch_size=BATCH_SIZE,
            cpu_time=True,  # so that it validates as often as on an idle machine
            snr_db=SNR_DB,
            sigma_e2=ERROR_VARIANCE,
            n_tx=ANTENNA_COUNT,
            n_rx=ANTENNA_COUNT,
        )


def measure_cpu_seconds(train: Callable[..., None], data: Path) -> float:
    """Return the CPU time of STEP_COUNT steps, after a warm-up that pays for the imports."""
    torch.manual_seed(0)
    modules = build_modules(WIDTH)
    train(*copy.deepcopy(modules), data, WARMUP_STEP_COUNT)
    start_time = time.process_time()
    train(*modules, data, STEP_COUNT)
    return time.process_time() - start_time


def main() -> None:
    args = parse_arguments(__doc__, "cifar10")
    bare_seconds = measure_cpu_seconds(train_bare, args.cifar10)
    wrapped_seconds = measure_cpu_seconds(train_wrapped, args.cifar10)
    print(
        f"{STEP_COUNT} steps: bare loop {bare_seconds:.1f} s, "
        f"hana_models.train {wrapped_seconds:.1f} s, ratio {wrapped_seconds / bare_seconds:.2f}"
    )


if __name__ == "__main__":
    main()
