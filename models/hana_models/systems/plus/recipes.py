"""The training recipes of hana-plus, for photographs and for thumbnails."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hana_channel.mimo import Channel
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.recipe import Preset, Recipe, Stage
from hana_models.scheme import Decoded, Layout
from hana_models.systems.plus.photo import synthetic_images
from hana_models.systems.plus.photo.superblocks import get_grid_shape
from hana_models.systems.plus.photo.surrogate_channel import (
    TrainingExample,
    build_training_example,
    reconstruct_example,
    sample_surrogate_frame,
)
from hana_models.systems.plus.photo.system import Photo
from hana_models.systems.plus.thumbnail.basis import TILE_SIZE, resize_to_tiles
from hana_models.systems.plus.thumbnail.system import Thumbnail

STAGES = (Stage("train", 1.0),)
DISTILLATION_STAGES = (
    Stage("train", 0.6),
    Stage("teacher", 0.1, init_stage="train", perfect_csi=True, lr_multiplier=0.5),
    Stage("stage2", 0.3, init_stage="train", teacher="teacher", lr_multiplier=0.5),
)
THUMBNAIL_LINKS = (
    *[(16, 16, 1 / 12)] * 56,
    *((16, 16, 1 / divisor) for divisor in 2 * (48, 32, 24, 16, 10, 8, 6, 4, 3, 2)),
    *((n, n, 1 / divisor) for n, divisor in ((1, 12), (1, 6), (2, 24), (4, 12), (4, 4), (8, 8))),
    (64, 16, 1 / 12),
    (4, 16, 1 / 24),
)
"""The (n_tx, n_rx, ratio) that training samples from. Two steps in three use the paper's link."""
FLAT_QUANTILE, RECOLORED_QUANTILE, STRETCHED_QUANTILE = np.cumsum([0.03, 0.04, 0.03])
"""Cumulative fractions of the crops that are replaced by kinds of image that CIFAR-10 lacks."""


class PhotoRecipe(Recipe[Photo]):
    """A recipe that fits the codebooks, then trains the network on a surrogate channel."""

    def get_preset(self, name: str, dataset: str) -> Preset:
        preset = _adapt_preset(super().get_preset(name, dataset))
        if name != "compact":
            return preset
        return replace(preset, batch_size=4, crop_size=192, learning_rate=2.5e-3, mse_floor=4e-4)

    def initialize_weights(self, system: Photo, images: Sequence[Tensor]) -> None:
        system.coder.fit_codebooks(images)

    def augment_crop(self, system: Photo, crop: np.ndarray, seed: int) -> np.ndarray:
        return synthetic_images.sample_synthetic_crop(crop, system.config.drawings, seed)

    def build_example(
        self, system: Photo, images: Tensor, channel: Channel, layout: Layout
    ) -> TrainingExample:
        """Send the crops over equivalent parallel channels, with an error-free header."""
        requirements = system.get_frame_requirements(*get_grid_shape(layout.height, layout.width))
        frames = [
            sample_surrogate_frame(
                system.coder, channel.csi[index : index + 1], layout, requirements, seed
            )
            for index, seed in enumerate(channel.seeds)
        ]
        return build_training_example(system.coder, images, frames)

    def forward_example(self, system: Photo, example: TrainingExample) -> tuple[Tensor, Decoded]:
        return example.estimate.values, Decoded(reconstruct_example(system.coder, example))


class ThumbnailRecipe(Recipe[Thumbnail]):
    """A recipe that fits the KLT, then trains both networks over many arrays and ratios."""

    supports_cuda_graphs = True

    def get_preset(self, name: str, dataset: str) -> Preset:
        preset = replace(_adapt_preset(super().get_preset(name, dataset)), links=THUMBNAIL_LINKS)
        return replace(preset, batch_size=48, learning_rate=3e-3) if name == "compact" else preset

    def initialize_weights(self, system: Thumbnail, images: Sequence[Tensor]) -> None:
        system.fit_basis(images)

    def augment_crop(self, system: Thumbnail, crop: np.ndarray, seed: int) -> np.ndarray:
        """Add flat colors, saturated colors, and images that are stretched to fill their tile."""
        rng = np.random.default_rng(seed)
        quantile = rng.random()
        if quantile < FLAT_QUANTILE:  # two values in three are 0 or 255, which is the hard case
            return np.full_like(crop, rng.integers(-256, 512, 3).clip(0, 255))
        if quantile < RECOLORED_QUANTILE:
            centered = (crop[:, :, rng.permutation(3)] - 128.0) * rng.uniform(0.1, 1.6)
            return (centered + rng.uniform(0, 255, 3)).clip(0, 255).astype(np.uint8)
        if quantile < STRETCHED_QUANTILE and len(crop) == TILE_SIZE:
            height, width = rng.integers(TILE_SIZE // 3, TILE_SIZE, 2)
            corner = convert_to_float(torch.from_numpy(crop[None, :height, :width].copy()))
            return convert_to_pixels(resize_to_tiles(corner))[0].numpy()
        return crop


def _adapt_preset(preset: Preset) -> Preset:
    """Optimize the PSNR directly, and add extreme SNRs and perfect CSI to the training range."""
    snr_db = 4 * Preset.snr_db + (-19, -15, -12, -9, 22, 26, 30)
    return replace(preset, loss="log-mse", snr_db=snr_db, error_variance=(-0.005, 0.105))
