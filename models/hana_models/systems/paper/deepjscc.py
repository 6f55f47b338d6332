"""DeepJSCC and DeepJSCC-V, the convolutional baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_channel.mimo import Csi
from hana_models.devices import enable_mixed_precision
from hana_models.nn.conversions import PIXEL_MEAN, PIXEL_SCALE
from hana_models.nn.layers import compute_snr_feature
from hana_models.scheme import frame_columns
from hana_models.system import DEFAULT_ANTENNA_COUNT
from hana_models.systems.paper.latent_grid import GRID_SIZE, GridSystem, compute_channel_step
from hana_models.tiling import ARRAY_GAIN

STRIDES = (2, 2, 1, 1, 1)
"""The strides of the five layers, which reduce a 32 x 32 tile to an 8 x 8 grid."""


def _build_downsampling_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)


def _build_upsampling_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    if stride == 1:
        return _build_downsampling_conv(in_channels, out_channels, kernel_size, 1)
    return nn.ConvTranspose2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, stride - 1
    )


def _convert_logits_to_pixels(logits: Tensor) -> Tensor:
    return (logits.float().sigmoid().permute(0, 2, 3, 1) - PIXEL_MEAN) * PIXEL_SCALE


@dataclass(frozen=True)
class DeepJsccConfig:
    """The configuration of DeepJSCC. `widths` are those of the four hidden layers."""

    widths: tuple[int, ...] = (16, 32, 32, 32)
    latent: int = 8  # the number of transmitted real latent channels
    antennas: int = DEFAULT_ANTENNA_COUNT


class DeepJscc(GridSystem):
    """Five 5 x 5 convolutions with PReLU, and their mirror image."""

    Config = DeepJsccConfig

    def __init__(self, config: DeepJsccConfig) -> None:
        super().__init__(config, config.latent)
        layers = list(zip(pairwise((3, *config.widths, config.latent)), STRIDES, strict=True))
        self.encoder = nn.Sequential()
        self.decoder = nn.Sequential()
        for (in_channels, out_channels), stride in layers:
            self.encoder.extend(
                [_build_downsampling_conv(in_channels, out_channels, 5, stride), nn.PReLU()]
            )
        for (out_channels, in_channels), stride in reversed(layers):
            self.decoder.extend(
                [_build_upsampling_conv(in_channels, out_channels, 5, stride), nn.PReLU()]
            )
        del self.decoder[-1]

    def encode_tiles(self, x: Tensor, csi: Csi, columns: int) -> Tensor:
        with enable_mixed_precision(x.device):
            return self.encoder(x.permute(0, 3, 1, 2))

    def decode_tiles(self, reals: Tensor, csi: Csi) -> tuple[Tensor, Tensor]:
        latent = reals.reshape(len(reals), -1, GRID_SIZE, GRID_SIZE) / ARRAY_GAIN
        with enable_mixed_precision(reals.device):
            logits = self.decoder(latent.contiguous(memory_format=torch.channels_last))
        return _convert_logits_to_pixels(logits), latent.permute(0, 2, 3, 1)


class Gdn(nn.Module):
    """Generalized divisive normalization over [B, C, H, W], or its inverse."""

    def __init__(self, width: int, inverse: bool) -> None:
        super().__init__()
        self.inverse = inverse
        self.beta_root = nn.Parameter(torch.ones(width))
        self.gamma_root = nn.Parameter(0.3 * torch.eye(width) + 0.01)

    def forward(self, x: Tensor) -> Tensor:
        """Normalize the features, or invert the normalization.

        Args:
            x: Features [B, C, H, W].
        """
        gamma = self.gamma_root.square()[:, :, None, None]
        beta = self.beta_root.square() + 1e-3
        energy = F.conv2d(x * x, gamma, beta)
        return x * (energy.sqrt() if self.inverse else energy.rsqrt())


class GatedResidualBlock(nn.Module):
    """Convolution, GDN, PReLU, 1 x 1 convolution and GDN, then a gate from the features and SNR."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int, upsample: bool
    ) -> None:
        super().__init__()
        build_conv: Callable[..., nn.Module] = (
            _build_upsampling_conv if upsample else _build_downsampling_conv
        )
        self.body = nn.Sequential(
            build_conv(in_channels, out_channels, kernel_size, stride),
            Gdn(out_channels, upsample),
            nn.PReLU(),
            nn.Conv2d(out_channels, out_channels, 1),
            Gdn(out_channels, False),
        )
        self.has_few_channels = min(in_channels, out_channels) < 8
        preserves_shape = in_channels == out_channels and stride == 1
        self.skip = (
            nn.Identity() if preserves_shape else build_conv(in_channels, out_channels, 1, stride)
        )
        hidden_width = max(out_channels, 16)
        self.gate = nn.Sequential(
            nn.Linear(out_channels + 1, hidden_width),
            nn.ReLU(),
            nn.Linear(hidden_width, out_channels),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor, snr: Tensor) -> Tensor:
        # With a channels-last input of under 8 channels, oneDNN's AVX2 kernel for a strided 1 x 1
        # convolution's gradient writes out of bounds (oneDNN issue 6035).
        """Apply the block.

        Args:
            x: Features [B, C, H, W].
            snr: The SNR feature [B, 1].
        """
        x = self.body(x) + self.skip(x.contiguous() if self.has_few_channels else x)
        return x * (2 * self.gate(torch.cat([x.mean((2, 3)), snr], 1)))[:, :, None, None]


@dataclass(frozen=True)
class DeepJsccVConfig:
    """The configuration of DeepJSCC-V. Each transmitted channel adds 1/96 to the ratio."""

    width: int = 48
    kernel: int = 5
    latent: int = 48  # the maximum number of transmitted channels
    usual: int = 8  # the default number of transmitted channels, used when no ratio is given
    antennas: int = DEFAULT_ANTENNA_COUNT


class DeepJsccV(GridSystem):
    """Gated residual blocks. A prefix of the latent channels is sent, so the rate varies."""

    Config = DeepJsccVConfig

    def __init__(self, config: DeepJsccVConfig) -> None:
        super().__init__(config, config.usual)
        if config.usual > config.latent:
            raise ValueError(f"usual ({config.usual}) must not exceed latent ({config.latent})")
        layers = list(zip(pairwise((3, *[config.width] * 4, config.latent)), STRIDES, strict=True))
        self.encoder = nn.ModuleList(
            GatedResidualBlock(in_channels, out_channels, config.kernel, stride, False)
            for (in_channels, out_channels), stride in layers
        )
        self.decoder = nn.ModuleList(
            GatedResidualBlock(in_channels, out_channels, config.kernel, stride, True)
            for (out_channels, in_channels), stride in reversed(layers)
        )

    def get_columns_per_tile(self, ratio: float | None) -> int:
        columns = frame_columns(ratio or self.ratio, self.tile, self.tile, self.antennas)
        channels = 2 * self.antennas * columns // GRID_SIZE**2
        if channels > self.config.latent:
            raise InvalidInput(
                f"this model supports ratios up to {self.config.latent}/96, "
                f"got ratio {ratio or self.ratio:.4g}"
            )
        step = compute_channel_step(self.antennas, GRID_SIZE**2)
        return max(step, channels - channels % step) * GRID_SIZE**2 // (2 * self.antennas)

    def encode_tiles(self, x: Tensor, csi: Csi, columns: int) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        snr = compute_snr_feature(csi)
        with enable_mixed_precision(x.device):
            for block in self.encoder:
                x = block(x, snr)
        return x[:, : 2 * self.antennas * columns // GRID_SIZE**2]

    def decode_tiles(self, reals: Tensor, csi: Csi) -> tuple[Tensor, Tensor]:
        prefix = reals.reshape(len(reals), -1, GRID_SIZE, GRID_SIZE) / ARRAY_GAIN
        latent = F.pad(prefix, (0, 0, 0, 0, 0, self.config.latent - prefix.shape[1]))
        x = latent.contiguous(memory_format=torch.channels_last)
        snr = compute_snr_feature(csi)
        with enable_mixed_precision(x.device):
            for block in self.decoder:
                x = block(x, snr)
        return _convert_logits_to_pixels(x), latent.permute(0, 2, 3, 1)
