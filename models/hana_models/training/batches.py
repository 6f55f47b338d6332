"""Training batches. A batch depends only on the seed and the step index.

A resumed run therefore continues exactly, workers can prefetch batches, and the processes of a
distributed run each take a shard of the same batch.
"""

import functools
import gc
import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hana.settings import ChannelSettings
from hana_channel.mimo import Channel
from hana_models.data.images import convert_to_float, crop_image
from hana_models.recipe import Preset, Recipe
from hana_models.scheme import Layout
from hana_models.system import System
from hana_models.training.config import ChannelDistribution


@dataclass(frozen=True)
class TrainingBatch:
    """Crops, and the result of `Recipe.build_example` for them."""

    pixels: Tensor  # uint8 [B, crop_size, crop_size, 3]
    example: Any
    teacher_example: Any = None  # the same images, H_p and noise, with perfect CSI
    labels: Tensor | None = None  # int64 [B], if the loss takes them
    seeds: Tensor | None = None  # int64 [B]: the channels' seeds, which a user's `propagate` needs


@dataclass(frozen=True)
class ChannelParameters:
    """The channel parameters of each image of a batch. All are arrays [B]."""

    settings_index: np.ndarray  # into `ChannelDistribution.channels`
    seeds: np.ndarray
    snr_db: np.ndarray
    error_variance: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> ChannelParameters:
        return ChannelParameters(*(values[rows] for values in vars(self).values()))

    def sample_channel(self, settings: Sequence[ChannelSettings], columns: int) -> Channel:
        """Sample each image's channel.

        Args:
            settings: What `settings_index` refers to.
            columns: The frame's length in channel uses.

        Returns:
            The channels, stably sorted by `settings_index`.
        """
        groups = {
            index: self[self.settings_index == index] for index in np.unique(self.settings_index)
        }
        return Channel.cat(
            [
                Channel.from_settings(
                    settings[index],
                    group.seeds.tolist(),
                    columns,
                    snr_db=torch.from_numpy(group.snr_db),
                    error_variance=torch.from_numpy(group.error_variance),
                )
                for index, group in groups.items()
            ]
        )


@dataclass(frozen=True)
class TrainingBatchDataset(Dataset[TrainingBatch]):
    """Maps a step index to its batch. Each epoch samples the images without replacement."""

    system: System  # on the CPU
    recipe: Recipe[Any]
    images: Sequence[Tensor]
    preset: Preset
    channel_distribution: ChannelDistribution
    seed: int = 0
    has_teacher: bool = False  # doubles the batch size, and adds `teacher_example`
    rank: int = 0
    world_size: int = 1
    labels: Tensor | None = None  # int64, one for each image, if the loss takes them

    @property
    def global_batch_size(self) -> int:
        """The crop count of one step, over all processes."""
        return self.preset.batch_size * (2 if self.has_teacher else 1)

    def iterate_batches(self, first_step: int, worker_count: int) -> Generator[TrainingBatch]:
        """Yield batches without end.

        Args:
            first_step: The step index of the first batch.
            worker_count: The number of processes that prefetch; 0 uses this one.
        """
        if worker_count:
            gc.collect()  # a forked worker crashes if it frees an earlier stage's CUDA graphs
        step_indices: Any = itertools.count(first_step)
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=step_indices,
            num_workers=worker_count,
            collate_fn=lambda batch: batch,
            multiprocessing_context="fork" if worker_count else None,  # shares the images' memory
        )

    @torch.no_grad()
    def __getitem__(self, step: int) -> TrainingBatch:
        """Return this process's shard of the batch of `step`."""
        if len(groups := self.channel_distribution.split_into_groups()) > 1:
            group = groups[np.random.default_rng((self.seed, 2, step)).integers(len(groups))]
            return replace(self, channel_distribution=group)[step]
        rng = np.random.default_rng((self.seed, 0, step))
        parameters = self.sample_channel_parameters(rng, self.global_batch_size)
        crop_quantiles = rng.random((self.global_batch_size, 4))
        distribution, layout = self._sample_link(rng)
        shard = np.array_split(np.arange(self.global_batch_size), self.world_size)[self.rank]
        shard = shard[parameters.settings_index[shard].argsort(kind="stable")]
        parameters = parameters[shard]
        image_indices = self._get_image_indices(step)[shard].tolist()
        crop_inputs = zip(
            image_indices, crop_quantiles[shard], parameters.seeds.tolist(), strict=True
        )
        pixels = torch.from_numpy(np.stack([self._build_crop(*inputs) for inputs in crop_inputs]))

        def build_example(parameters: ChannelParameters, distribution: ChannelDistribution) -> Any:
            channel = parameters.sample_channel(distribution.channels, layout.columns)
            channel = self.system.adapt_channel(channel, layout)
            return self.recipe.build_example(self.system, convert_to_float(pixels), channel, layout)

        example = build_example(parameters, distribution)
        labels = None if self.labels is None else self.labels[image_indices]
        batch = TrainingBatch(pixels, example, None, labels, torch.from_numpy(parameters.seeds))
        if not self.has_teacher:
            return batch
        error_free = replace(parameters, error_variance=np.zeros_like(parameters.error_variance))
        teacher_example = build_example(error_free, distribution.with_perfect_csi())
        return replace(batch, teacher_example=teacher_example)

    def sample_channel_parameters(self, rng: np.random.Generator, count: int) -> ChannelParameters:
        """Sample the channel parameters of `count` crops from `rng`."""
        distribution = self.channel_distribution
        if distribution.error_variances:
            error_variance = rng.choice(distribution.error_variances, count)
        else:
            error_variance = rng.uniform(*self.preset.error_variance, count).clip(0)
        return ChannelParameters(
            rng.integers(len(distribution.channels), size=count),
            rng.integers(2**62, size=count),
            rng.choice(distribution.snr_db or self.preset.snr_db, count).astype(float),
            error_variance,
        )

    def _build_crop(self, image_index: int, quantiles: np.ndarray, seed: int) -> np.ndarray:
        pixels = crop_image(self.images[image_index].numpy(), self.preset.crop_size, quantiles)
        if self.labels is not None:  # a recipe may replace the crop, which invalidates its label
            return pixels
        return self.recipe.augment_crop(self.system, pixels, seed)

    def _get_image_indices(self, step: int) -> np.ndarray:
        batch_size = self.global_batch_size
        epoch, batch_index = divmod(step, max(1, len(self.images) // batch_size))
        permutation = _get_epoch_permutation(self.seed, epoch, len(self.images))
        return permutation.take(batch_index * batch_size + np.arange(batch_size), mode="wrap")

    def _sample_link(self, rng: np.random.Generator) -> tuple[ChannelDistribution, Layout]:
        """Sample a step's array and layout. An array or a ratio that the user set stays fixed."""
        system = self.system
        size = self.preset.crop_size
        ratio = self.channel_distribution.ratio
        n_tx, n_rx = system.default_array
        if self.preset.links and system.any_ratio:
            n_tx, n_rx, sampled_ratio = self.preset.links[rng.integers(len(self.preset.links))]
            ratio = ratio or sampled_ratio
        distribution = self.channel_distribution.with_default_array(n_tx, n_rx)
        fading = distribution.channels[0].fading
        if ratio and system.any_ratio:
            layout = system.layout(size, size, fading.n_tx, fading.n_rx, ratio, None)
        else:
            layout = self.recipe.sample_layout(system, size, fading.n_tx, fading.n_rx, rng.random())
        is_open_loop = distribution.channels[0].no_csi
        return distribution, replace(layout, pilots=None) if is_open_loop else layout


@functools.lru_cache(maxsize=1)
def _get_epoch_permutation(seed: int, epoch: int, image_count: int) -> np.ndarray:
    return np.random.default_rng((seed, 1, epoch)).permutation(image_count)
