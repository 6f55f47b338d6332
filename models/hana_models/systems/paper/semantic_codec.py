"""The semantic codec of SwinJSCC and HANA-JSCC (eqs. 1, 8): Swin stages and the Channel ModNet."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hana_models.nn.conversions import from_patches, to_patches
from hana_models.nn.layers import SwinBlock, apply_layer_norm, build_zero_linear
from hana_models.system import DEFAULT_ANTENNA_COUNT
from hana_models.systems.paper.latent_grid import count_reals_per_stream


@dataclass(frozen=True)
class SwinConfig:
    """The configuration of SwinJSCC.

    `widths`, `depths` and `heads` have one entry per stage. Each later stage halves the grid.
    """

    patch: int = 4  # the patch size in pixels
    widths: tuple[int, ...] = (64,)
    depths: tuple[int, ...] = (4,)
    heads: tuple[int, ...] = (2,)
    window: int = 8
    mlp_ratio: int = 3
    latent: int = 8  # the number of transmitted real latent channels
    tile: int = 32  # the side in pixels of a tile, the channel codec's unit
    gates: int = 2  # the number of SNR gates in the ModNet; 0 disables it
    klt_start: bool = False  # initialize the linear layers as KLTs of the training images
    reference: bool = False  # transmit an amplitude reference, which gives the frame's scale
    steady_gain: bool = False  # the reference also equalizes the strongest stream's fading
    gated_mlp: bool = False
    linear_pace: float = 1.0  # the learning rate multiplier of the layers outside the blocks
    antennas: int = DEFAULT_ANTENNA_COUNT  # at each end

    @property
    def stride(self) -> int:
        """The number of pixels along the side of one position of z_S."""
        return int(self.patch * 2 ** (len(self.widths) - 1))

    @property
    def grid_size(self) -> int:
        """The number of positions of z_S along a tile's side."""
        if self.tile % self.stride:
            raise ValueError(f"tile must be a multiple of {self.stride}, got {self.tile}")
        return self.tile // self.stride

    @property
    def reals_per_stream(self) -> int:
        """The number of real symbols of one tile on one stream."""
        return count_reals_per_stream(self.latent, self.grid_size**2, self.antennas)


def _build_stages(config: SwinConfig) -> nn.ModuleList:
    def build_block(width: int, heads: int, shifted: bool) -> SwinBlock:
        hidden_width = config.mlp_ratio * width
        return SwinBlock(width, heads, hidden_width, config.window, shifted, config.gated_mlp)

    return nn.ModuleList(
        nn.Sequential(*(build_block(width, heads, index % 2 == 1) for index in range(depth)))
        for width, depth, heads in zip(config.widths, config.depths, config.heads, strict=True)
    )


class ModNet(nn.Module):
    """Linear layers with SNR gates between them, which give a sigmoid mask on the features."""

    def __init__(self, width: int, gates: int) -> None:
        super().__init__()
        hidden_width = width * 3 // 2
        self.layers = nn.ModuleList(
            nn.Linear(hidden_width if i else width, hidden_width) for i in range(gates)
        )
        self.gates = nn.ModuleList(
            nn.Sequential(
                *(
                    nn.Linear(1, hidden_width),
                    nn.ReLU(),
                    nn.Linear(hidden_width, hidden_width),
                    nn.ReLU(),
                ),
                *(nn.Linear(hidden_width, hidden_width), nn.Sigmoid()),
            )
            for _ in range(gates)
        )
        self.mask = build_zero_linear(hidden_width, width)

    def forward(self, x: Tensor, snr: Tensor) -> Tensor:
        """Mask the features according to the SNR.

        Args:
            x: Features [B, H, W, C].
            snr: The SNR feature [B, 1].
        """
        y = apply_layer_norm(x)
        for layer, gate in zip(self.layers, self.gates, strict=True):
            y = layer(y) * (2 * gate(snr))[:, None, None]
        return x * (2 * torch.sigmoid(self.mask(y)))


class SemanticEncoder(nn.Module):
    """E_S (eq. 1): normalized images [B, H, W, 3] to z_S [B, H / stride, W / stride, C]."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.factors = (config.patch, *[2] * (len(config.widths) - 1))
        # The patch embedding, then the patch merging layers.
        self.merges = nn.ModuleList(
            nn.Linear(factor**2 * in_features, width)
            for factor, in_features, width in zip(
                self.factors, (3, *config.widths), config.widths, strict=False
            )
        )
        self.stages = _build_stages(config)
        self.modnet = ModNet(config.widths[-1], config.gates) if config.gates else None

    def forward(self, x: Tensor, snr: Tensor) -> Tensor:
        """Encode images to z_S.

        Args:
            x: Normalized images [B, H, W, 3].
            snr: The SNR feature [B, 1].
        """
        for factor, merge, stage in zip(self.factors, self.merges, self.stages, strict=True):
            x = stage(merge(to_patches(x, factor)))
        return self.modnet(x, snr) if self.modnet else x


class SemanticDecoder(nn.Module):
    """D_S (eq. 8), the mirror image of the encoder."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.factors = (config.patch, *[2] * (len(config.widths) - 1))
        self.modnet = ModNet(config.widths[-1], config.gates) if config.gates else None
        self.stages = _build_stages(config)
        # The patch expanding layers.
        self.splits = nn.ModuleList(
            nn.Linear(width, factor**2 * out_features)
            for factor, out_features, width in zip(
                self.factors, (3, *config.widths), config.widths, strict=False
            )
        )

    def forward(self, x: Tensor, snr: Tensor) -> Tensor:
        """Decode z_S to normalized images [B, H, W, 3].

        Args:
            x: The features z_S [B, H / stride, W / stride, C].
            snr: The SNR feature [B, 1].
        """
        x = self.modnet(x, snr) if self.modnet else x
        stages = list(zip(self.factors, self.splits, self.stages, strict=True))
        for factor, split, stage in reversed(stages):
            x = from_patches(split(stage(x)), factor)
        return x
