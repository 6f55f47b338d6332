"""The training recipes of the paper's systems, and their initialization as linear codecs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel.mimo import Channel, Csi, posterior, stream_sinr
from hana_models.data.images import convert_to_float, crop_image
from hana_models.nn.conversions import normalize_pixels, to_patches
from hana_models.phy.power_allocation import compute_optimal_powers
from hana_models.recipe import BASELINE_STAGES, Recipe, Stage, copy_matching_tensors
from hana_models.scheme import Layout
from hana_models.system import System
from hana_models.systems.paper.deepjscc import DeepJsccV
from hana_models.systems.paper.hana import Hana
from hana_models.systems.paper.latent_grid import GRID_SIZE, GridSystem, compute_latent_channels
from hana_models.systems.paper.swinjscc import SwinJscc, estimate_max_singular_value
from hana_models.tiling import ARRAY_GAIN

MIN_WIDTH_FACTOR = 9 / 8
"""Each Swin stage has at least this many features for each one that is transmitted."""

_SWINJSCC_STAGES = tuple(replace(stage, model="swinjscc") for stage in BASELINE_STAGES[:2])
_STAGE_1 = Stage("stage1", 0.3, init_stage="finetune", freeze_semantic=True)
HANA_NO_DISTILL_STAGES = (*_SWINJSCC_STAGES, _STAGE_1)
HANA_STAGES = (
    *_SWINJSCC_STAGES,
    replace(_STAGE_1, budget_fraction=0.04),
    replace(_STAGE_1, name="teacher", budget_fraction=0.02, perfect_csi=True),
    Stage("stage2", 0.24, init_stage="stage1", teacher="teacher", lr_multiplier=0.5),
)

NOMINAL_SNR_DB = 2.0
NOMINAL_ERROR_VARIANCE = 0.055
"""The initial power allocation is optimal for `NOMINAL_SNR_DB` and this CSI error variance."""


class GridRecipe[S: GridSystem](Recipe[S]):
    """The recipe of the DeepJSCC family, whose latent is an 8 x 8 grid."""

    supports_cuda_graphs = True

    def get_link_config(self, system: S, antennas: int, ratio: float | None) -> dict[str, Any]:
        latent = compute_latent_channels(ratio or system.ratio, antennas, system.tile, GRID_SIZE**2)
        return {"antennas": antennas, "latent": latent}


class DeepJsccVRecipe(GridRecipe[DeepJsccV]):
    """A recipe that trains every prefix of the latent channels, so that the rate can vary."""

    def get_link_config(
        self, system: DeepJsccV, antennas: int, ratio: float | None
    ) -> dict[str, Any]:
        default_channels = super().get_link_config(system, antennas, ratio)["latent"]
        max_channels = max(default_channels, system.config.latent)
        return {"antennas": antennas, "usual": default_channels, "latent": max_channels}

    def sample_layout(
        self, system: DeepJsccV, crop_size: int, n_tx: int, n_rx: int, quantile: float
    ) -> Layout:
        """Use the default rate for half of the batches, and a log-uniform rate for the others."""
        config = system.config
        channels = config.usual if quantile < 0.5 else round(config.latent ** (2 * quantile - 1))
        return system.layout(crop_size, crop_size, n_tx, n_rx, channels / 96, None)


class SwinJsccRecipe[S: SwinJscc](Recipe[S]):
    """A recipe that starts from the optimal linear codec, and trains its layers at a lower rate."""

    supports_cuda_graphs = True

    def get_link_config(self, system: S, antennas: int, ratio: float | None) -> dict[str, Any]:
        """Set the latent channels, and widen any Swin stage that is too narrow for them."""
        config = system.config
        latent = compute_latent_channels(
            ratio or system.ratio, antennas, system.tile, system.grid_size**2
        )
        widths = []
        for index, (width, heads) in enumerate(zip(config.widths, config.heads, strict=True)):
            positions = 4 ** (len(config.widths) - 1 - index)  # per position of the last stage
            min_width = heads * math.ceil(MIN_WIDTH_FACTOR * latent / positions / heads)
            widths.append(max(width, min_width) if latent > config.latent else width)
        return {"antennas": antennas, "latent": latent, "widths": widths}

    def initialize_weights(self, system: S, images: Sequence[Tensor]) -> None:
        """Initialize the linear layers as a linear codec. The blocks start as the identity."""
        if not system.config.klt_start or system.features_per_symbol > 1:
            return
        analysis_layers = [*system.encoder.merges, system.compress]
        synthesis_layers = [*system.decoder.splits, system.recover]
        factors = (*system.encoder.factors, 1)
        energies = initialize_klt_layers(
            analysis_layers, synthesis_layers, factors, images, system.tile
        )
        if system.config.reference:
            initialize_power_allocation(system.compress, system.recover, energies, system.antennas)
        else:
            initialize_equalizers(system.recover, energies, system.antennas)

    def get_semantic_modules(self, system: S) -> list[nn.Module]:
        return [system.encoder, system.decoder]

    def get_lr_multipliers(self, system: S) -> dict[nn.Module, float]:
        # These layers have no residual path, so their update noise is reconstruction error.
        layers = [system.encoder.merges, system.decoder.splits, system.compress, system.recover]
        return dict.fromkeys(layers, system.config.linear_pace)


class HanaRecipe(SwinJsccRecipe[Hana]):
    """A recipe that adds the channel matrix adaptors to a trained SwinJSCC."""

    def get_link_config(self, system: Hana, antennas: int, ratio: float | None) -> dict[str, Any]:
        overrides = super().get_link_config(system, antennas, ratio)
        reals_per_stream = system.grid_size**2 * overrides["latent"] // antennas
        multiple = math.lcm(reals_per_stream, system.config.adaptor_heads)
        adaptor_width = multiple * math.ceil(system.config.adaptor_width / multiple)
        return overrides | {"adaptor_width": adaptor_width}

    def calibrate_to_channel(self, system: Hana, sample_csi: Callable[[], Csi]) -> None:
        csi = sample_csi()
        system.send_adaptor.calibrate_statistics(csi)
        system.receive_adaptor.calibrate_statistics(csi)

    @torch.no_grad()
    def transfer_weights(self, system: Hana, source: System) -> None:
        """Copy `source`. Given a SwinJSCC of the same size, Stage I starts as that exact system."""
        if type(source) is not SwinJscc:
            super().transfer_weights(system, source)
            return
        for name, value in vars(source.config).items():
            if value != (expected := getattr(system.config, name)):
                raise InvalidInput(
                    f"the initial SwinJSCC weights have {name}={value!r}, expected {expected!r}"
                )
        copy_matching_tensors(system, source)
        system.compress.weight[:: system.features_per_symbol] = source.compress.weight
        system.compress.bias[:: system.features_per_symbol] = source.compress.bias
        system.recover.weight.zero_()[:, :: system.features_per_symbol] = source.recover.weight

    def get_lr_multipliers(self, system: Hana) -> dict[nn.Module, float]:
        layers = [system.to_symbols, system.from_symbols]
        return super().get_lr_multipliers(system) | dict.fromkeys(layers, system.config.linear_pace)


@torch.no_grad()
def initialize_klt_layers(
    analysis_layers: Sequence[Any],
    synthesis_layers: Sequence[Any],
    factors: Sequence[int],
    images: Sequence[Tensor],
    crop_size: int,
) -> Tensor:
    """Initialize a stack of linear layers as KLTs of merged patches, and as their inverses.

    Args:
        analysis_layers: The encoder's linear layers, from the pixels on.
        synthesis_layers: The matching layers of the decoder.
        factors: The patch size that each layer merges.
        images: Training images, uint8 [H, W, 3] each.
        crop_size: The side of the sampled crops in pixels.

    Returns:
        The energy of each output feature, which is the square root of its coefficient's variance.
    """
    rng = np.random.default_rng(0)
    image_indices = rng.integers(len(images), size=(4 << 20) // crop_size**2)
    crops = [
        crop_image(images[index].numpy(), crop_size, rng.random(4))
        for index in image_indices.tolist()
    ]
    x = normalize_pixels(convert_to_float(torch.from_numpy(np.stack(crops))))
    weights = torch.ones(3)  # the weight of each feature's error in the image's error
    for factor, analysis, synthesis in zip(factors, analysis_layers, synthesis_layers, strict=True):
        x = to_patches(x, factor)
        weights = weights.repeat(factor**2)
        rows = (x * weights).flatten(0, 2)
        eigenvalues, eigenvectors = torch.linalg.eigh(rows.T @ rows / len(rows))
        component_count = min(len(analysis.weight), len(eigenvalues))
        basis = eigenvectors.flip(1)[:, :component_count]
        scale = eigenvalues.flip(0)[:component_count].clamp_min(1e-3) ** 0.25
        analysis.weight[:component_count] = (basis * weights[:, None] / scale).T
        analysis.bias[:] = 0
        synthesis.weight.zero_()[:, :component_count] = basis * scale / weights[:, None]
        synthesis.bias[:] = 0
        x = analysis(x)
        weights = F.pad(scale, (0, len(analysis.weight) - component_count), value=1e-3)
    return x.square().mean((0, 1, 2))


@torch.no_grad()
def initialize_equalizers(recover: nn.Linear, energies: Tensor, antennas: int) -> None:
    """Compensate for the typical singular values and the typical power normalization.

    Args:
        recover: The channel decoder, which is scaled in place.
        energies: The energy of each latent channel, from `initialize_klt_layers`.
        antennas: The number of antennas at each end.
    """
    gains = torch.linspace(estimate_max_singular_value(antennas), 0.2, len(energies))
    recover.weight *= (2 * energies.mean()).sqrt() * ARRAY_GAIN * gains / (gains.square() + 1)


@torch.no_grad()
def initialize_power_allocation(
    compress: nn.Linear, recover: nn.Linear, energies: Tensor, antennas: int
) -> None:
    """Set optimal powers and Wiener filters, for a receiver that knows the frame's scale.

    Args:
        compress: The channel encoder, which is scaled in place.
        recover: The channel decoder, which is scaled in place.
        energies: The energy of each latent channel, from `initialize_klt_layers`.
        antennas: The number of antennas at each end.
    """
    fading = Fading(antennas, antennas)
    csi = Channel.draw(list(range(256)), NOMINAL_SNR_DB, NOMINAL_ERROR_VARIANCE, fading).csi
    # one per latent channel
    stream_indices = torch.arange(len(energies)) * antennas // len(energies)
    gains = posterior(csi)[0].mean(0)[stream_indices]
    sinr = stream_sinr(csi).mean(0)[stream_indices]
    energies = energies.clamp_min(1e-3)
    powers = compute_optimal_powers(energies.square(), sinr)
    amplitude_gains = (powers * energies.mean() / energies).sqrt()
    compress.weight *= amplitude_gains[:, None]
    recover.weight *= ARRAY_GAIN / (gains * amplitude_gains) * sinr * powers / (1 + sinr * powers)
