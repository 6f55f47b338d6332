"""The validation score, which selects a stage's checkpoint."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana.settings import REFERENCE_ERROR_VARIANCES, REFERENCE_SNR_DB
from hana_imaging.psnr import compute_psnr_db
from hana_models.data.images import convert_to_float
from hana_models.inference import iterate_batches, transmit_pixels
from hana_models.system import System
from hana_models.training.batches import ChannelParameters
from hana_models.training.config import ChannelDistribution
from hana_models.training.losses import compute_ms_ssim
from hana_models.training.user_channel import UserPropagation
from hana_models.user_functions import ImageFunction

MIN_TRANSMISSIONS = 30
"""A small validation set is repeated, so that it covers every point of the reference grid."""


class ValidationResult(NamedTuple):
    """Means over the validation transmissions."""

    score_db: float  # the PSNR or, under the "ms-ssim" loss, MS-SSIM in dB
    loss: float | None  # of the loss function, if the run has one


@torch.compiler.set_stance("force_eager")  # avoids a recompilation for each image size
@torch.no_grad()
def run_validation(
    system: System,
    images: Sequence[Tensor],
    distribution: ChannelDistribution,
    loss: str,
    loss_function: ImageFunction | None = None,
    labels: Tensor | None = None,
    propagation: UserPropagation | None = None,
) -> ValidationResult:
    """Transmit each image at one point of a channel grid, assigned round-robin.

    Args:
        system: The system in training.
        images: uint8 [H, W, 3] each.
        distribution: The grid. The reference grid supplies the values that it leaves empty.
        loss: The training loss's name.
        loss_function: The per-image loss, if the run has one.
        labels: int64, one for each image, if `loss_function` takes them.
        propagation: The user's channel, if any.
    """
    scores = []
    losses = []
    system.eval()
    for group in distribution.split_into_groups():
        for indices, sent, received in _transmit_images(system, images, group, propagation):
            scores.append(_compute_scores_db(sent, received, loss))
            if loss_function:
                received_images, originals = (
                    convert_to_float(x.to(system.device)).contiguous() for x in (received, sent)
                )
                batch_labels = None if labels is None else labels[indices]
                losses.append(loss_function(received_images, originals, batch_labels))
    system.train()
    mean_loss = float(torch.cat(losses).mean()) if losses else None
    return ValidationResult(float(np.concatenate(scores).mean()), mean_loss)


def _transmit_images(
    system: System,
    images: Sequence[Tensor],
    distribution: ChannelDistribution,
    propagation: UserPropagation | None,
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yield each batch's indices into `images`, and its sent and received pixels."""
    image_count = len(images)
    points = product(
        range(len(distribution.channels)),
        distribution.snr_db or REFERENCE_SNR_DB,
        distribution.error_variances or REFERENCE_ERROR_VARIANCES,
    )
    grid = np.random.default_rng(0).permutation(np.array(list(points)))
    images = list(images) * math.ceil(MIN_TRANSMISSIONS / len(images))
    settings_index, snr_db, error_variance = np.resize(grid, (len(images), 3)).T
    seeds = np.arange(len(images))
    parameters = ChannelParameters(settings_index.astype(int), seeds, snr_db, error_variance)
    settings = distribution.with_default_array(*system.default_array).channels
    fading = settings[0].fading
    for indices, pixels in iterate_batches(images, system.device):
        order = parameters.settings_index[indices].argsort(kind="stable")
        pixels = pixels[order]
        height, width = pixels.shape[1:3]
        layout = system.layout(height, width, fading.n_tx, fading.n_rx, distribution.ratio, None)
        channel = parameters[np.array(indices)[order]].sample_channel(settings, layout.columns)
        if propagation:
            channel = propagation.wrap_channel(channel)
        received = transmit_pixels(system, pixels, channel, distribution.ratio).pictures
        yield (np.array(indices)[order] % image_count).tolist(), pixels, received


def _compute_scores_db(sent: Tensor, received: Tensor, loss: str) -> np.ndarray:
    if loss != "ms-ssim":
        return compute_psnr_db(sent.numpy(), received.numpy())
    distortion = 1 - compute_ms_ssim(convert_to_float(received), convert_to_float(sent)).numpy()
    return np.asarray(-10 * np.log10(distortion.clip(1e-6)))
