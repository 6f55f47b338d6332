"""DeepJSCC-MIMO: a vision Transformer conditioned on each symbol's noise variance."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hana_channel.mimo import Csi
from hana_models.devices import enable_mixed_precision
from hana_models.nn.conversions import from_patches, to_patches
from hana_models.nn.layers import MAX_SNR_DB, SwinBlock, apply_layer_norm
from hana_models.phy.receiver_csi import limit_noise_variance, measure_stream_gains
from hana_models.scheme import Decoded, Layout
from hana_models.system import DEFAULT_ANTENNA_COUNT
from hana_models.systems.paper.latent_grid import GRID_SIZE, GridSystem

PATCH_SIZE = 4
MAX_NOISE_VARIANCE = 4.0
"""An equalized stream is scaled down to this noise variance, so that it does not dominate."""


@dataclass(frozen=True)
class DeepJsccMimoConfig:
    """The configuration of DeepJSCC-MIMO. The encoder and the decoder have the same size."""

    width: int = 64
    depth: int = 4
    heads: int = 2
    hidden: int = 192  # the hidden width of the MLP
    gated_mlp: bool = False
    latent: int = 8  # the number of transmitted real latent channels
    antennas: int = DEFAULT_ANTENNA_COUNT


class VisionTransformer(nn.Module):
    """Global attention over the 8 x 8 grid, with a noise heatmap appended to each input token."""

    def __init__(self, in_features: int, out_features: int, config: DeepJsccMimoConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(in_features + config.latent, config.width)
        self.position = nn.Parameter(0.02 * torch.randn(GRID_SIZE, GRID_SIZE, config.width))
        self.blocks = nn.Sequential(
            *(
                SwinBlock(
                    config.width, config.heads, config.hidden, GRID_SIZE, False, config.gated_mlp
                )
                for _ in range(config.depth)
            )
        )
        self.project = nn.Linear(config.width, out_features)

    def forward(self, x: Tensor, heatmap: Tensor) -> Tensor:
        """Transform the tokens.

        Args:
            x: Tokens [N, 8, 8, in_features].
            heatmap: Log noise variances [N, 8, 8, latent].
        """
        with enable_mixed_precision(x.device):
            x = self.embed(torch.cat([x, heatmap], -1))
            return self.project(apply_layer_norm(self.blocks(x + self.position.to(x.dtype))))


class DeepJsccMimo(GridSystem):
    """A system whose ends are conditioned on σn² / s_i², and whose receiver divides by s_i."""

    Config = DeepJsccMimoConfig

    def __init__(self, config: DeepJsccMimoConfig) -> None:
        super().__init__(config, config.latent)
        self.encoder = VisionTransformer(3 * PATCH_SIZE**2, config.latent, config)
        self.decoder = VisionTransformer(config.latent, 3 * PATCH_SIZE**2, config)

    def adapt_csi(self, csi: Csi, layout: Layout) -> Csi:
        """In open loop, condition the decoder on each stream's noise after the equalizer."""
        if csi.csi_at == "both":
            return csi
        return measure_stream_gains(limit_noise_variance(csi, 10 ** (-MAX_SNR_DB / 10)))

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        return super().encode(pictures, _limit_snr(csi, layout), layout)

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        return super().decode(z_hat, _limit_snr(csi, layout), layout)

    def encode_tiles(self, x: Tensor, csi: Csi, columns: int) -> Tensor:
        return self.encoder(to_patches(x, PATCH_SIZE), self._compute_heatmap(csi)).permute(
            0, 3, 1, 2
        )

    def decode_tiles(self, reals: Tensor, csi: Csi) -> tuple[Tensor, Tensor]:
        noise = (csi.noise_variance + csi.n_tx * csi.error_variance)[:, None]
        latent = _reshape_to_tokens(
            reals / csi.s.maximum((noise / MAX_NOISE_VARIANCE).sqrt())[:, :, None]
        )
        return from_patches(self.decoder(latent, self._compute_heatmap(csi)), PATCH_SIZE), latent

    def _compute_heatmap(self, csi: Csi) -> Tensor:
        """Compute each real symbol's log noise variance [N, 8, 8, latent], of about unit size."""
        variance = (csi.noise_variance[:, None] / csi.s.square().clamp_min(1e-12)).clamp(1e-4, 1e3)
        reals_per_stream = 2 * self.get_columns_per_tile(None)
        return _reshape_to_tokens((variance.log() / 4)[:, :, None].expand(-1, -1, reals_per_stream))


def _limit_snr(csi: Csi, layout: Layout) -> Csi:
    """Clamp the SNR to the training range, above which the heatmap degrades the image."""
    if layout.frame_revision == 1:
        return csi
    return replace(csi, noise_variance=csi.noise_variance.clamp_min(10 ** (-MAX_SNR_DB / 10)))


def _reshape_to_tokens(reals: Tensor) -> Tensor:
    """Reshape [N, streams, reals] to [N, 8, 8, latent]."""
    return reals.reshape(len(reals), -1, GRID_SIZE, GRID_SIZE).permute(0, 2, 3, 1)
