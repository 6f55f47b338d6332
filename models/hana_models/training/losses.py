"""The losses: eqs. 18 and 19, and the others that `--loss` selects."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_msssim import ms_ssim
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_models.evaluation.metrics import load_lpips_network
from hana_models.nn.conversions import to_reals
from hana_models.recipe import Preset, Recipe, TrainingExample
from hana_models.scheme import Decoded
from hana_models.system import System
from hana_models.training.batches import TrainingBatch
from hana_models.training.user_channel import UserPropagation
from hana_models.user_functions import ImageFunction

LOSS_NAMES = ("l1", "mse", "log-mse", "ms-ssim", "lpips")
LPIPS_MIN_SIZE = 16
"""The smallest side of which VGG's four poolings leave a pixel."""
MS_SSIM_WINDOW_SIZE = 11
MS_SSIM_DOWNSAMPLING = 16
"""The factor between the first and the last of MS-SSIM's five scales."""


def compute_reconstruction_loss(preset: Preset, received: Tensor, images: Tensor) -> Tensor:
    """Return the mean loss. "l1" is eq. 18, and "log-mse" is an affine function of the PSNR.

    Args:
        preset: Supplies `loss` and `mse_floor`.
        received: The reconstructions, [B, 3, H, W].
        images: The originals, [B, 3, H, W] in [0, 1].
    """
    if preset.loss == "l1":
        return F.l1_loss(received, images)
    if preset.loss == "ms-ssim":
        return 1 - compute_ms_ssim(received, images).mean()
    mse = (received - images).square().mean((1, 2, 3))
    return mse.mean() if preset.loss == "mse" else (mse + preset.mse_floor).log().mean()


def compute_ms_ssim(received: Tensor, images: Tensor) -> Tensor:
    """Return each image's MS-SSIM, [B]. The window shrinks for images of 160 pixels or less.

    Args:
        received: The reconstructions, [B, 3, H, W].
        images: The originals, [B, 3, H, W] in [0, 1].
    """
    min_size = 2 * MS_SSIM_DOWNSAMPLING + 1  # for a window of 3
    padding = (0, max(0, min_size - images.shape[3]), 0, max(0, min_size - images.shape[2]))
    received = F.pad(received, padding, "replicate")
    images = F.pad(images, padding, "replicate")
    max_radius = (min(images.shape[2:]) - 1) // (2 * MS_SSIM_DOWNSAMPLING)
    window_size = min(MS_SSIM_WINDOW_SIZE, 2 * max_radius + 1)
    scores: Tensor = ms_ssim(received, images, 1, size_average=False, win_size=window_size)
    return scores


def compute_lpips_loss(received: Tensor, images: Tensor) -> Tensor:
    """Return each image's LPIPS distance, [B], with its gradient.

    Args:
        received: The reconstructions, [B, 3, H, W] in [0, 1].
        images: The originals, [B, 3, H, W] in [0, 1].
    """
    height, width = images.shape[2:]
    padding = (0, max(0, LPIPS_MIN_SIZE - width), 0, max(0, LPIPS_MIN_SIZE - height))
    padded = (F.pad(batch, padding, "replicate") for batch in (received, images))
    distances: Tensor = load_lpips_network(images.device)(*padded, normalize=True)
    return distances.flatten()


def compute_kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Return D_KL(student || teacher) of a softmax over each token's features (eq. 19).

    Like the L1 loss it is a mean over entries, so β = 1 weights the two equally at any width.

    Args:
        student: Logits [..., features].
        teacher: Logits of the same shape.
    """
    log_p = student.float().log_softmax(-1)
    log_q = teacher.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).mean()


class TrainingLoss(nn.Module):
    """Maps a batch to its loss. This is the module that DistributedDataParallel wraps.

    Args:
        system: The system in training.
        recipe: Supplies the forward pass.
        preset: Supplies the reconstruction loss and `kl_weight`.
        teacher: The system to distill from, if any. It is frozen.
        loss_function: A per-image loss that replaces the preset's, if any.
        propagation: The user's channel, if any.
    """

    def __init__(
        self,
        system: System,
        recipe: Recipe[Any],
        preset: Preset,
        teacher: System | None = None,
        loss_function: ImageFunction | None = None,
        propagation: UserPropagation | None = None,
    ) -> None:
        super().__init__()
        self.system = system
        self.recipe = recipe
        self.preset = preset
        self.teacher = teacher.requires_grad_(False) if teacher else None
        self.loss_function = loss_function
        self.propagation = propagation
        self.is_first_batch = True

    def forward(self, batch: TrainingBatch) -> Tensor:
        z_c, decoded = self._forward_example(self.system, batch.example, batch.seeds)
        images = batch.pixels.permute(0, 3, 1, 2) / 255
        if self.loss_function:
            loss = self._call_loss_function(decoded.pictures, images, batch.labels)
        else:
            loss = compute_reconstruction_loss(self.preset, decoded.pictures, images)
        if self.teacher is None:
            return loss
        with torch.no_grad():
            teacher_z_c, teacher_decoded = self._forward_example(
                self.teacher, batch.teacher_example, batch.seeds
            )
        assert decoded.features is not None and teacher_decoded.features is not None
        return loss + self.preset.kl_weight * (
            compute_kl_divergence(to_reals(z_c), to_reals(teacher_z_c))
            + compute_kl_divergence(decoded.features, teacher_decoded.features)
        )

    def _forward_example(
        self, system: System, example: Any, seeds: Tensor | None
    ) -> tuple[Tensor, Decoded]:
        """Run the recipe's forward pass. Reject a recipe that bypasses the user's channel."""
        propagation = self.propagation
        if propagation is None:
            return self.recipe.forward_example(system, example)
        if isinstance(example, TrainingExample) and seeds is not None:
            channel = replace(example.channel, seeds=seeds.tolist())
            scrambles = example.layout.avoids_dc and not system.is_dc_free
            example = replace(example, channel=propagation.wrap_channel(channel, scrambles))
        previous_call_count = propagation.call_count
        result = self.recipe.forward_example(system, example)
        if propagation.call_count == previous_call_count:
            raise InvalidInput(
                f"propagate cannot be used in training with {type(self.recipe).__name__}, which "
                "computes its own surrogate channel and has no antenna signals; train without "
                "propagate, and pass it to evaluation"
            )
        return result

    def _call_loss_function(self, decoded: Tensor, images: Tensor, labels: Tensor | None) -> Tensor:
        assert self.loss_function is not None
        # The values are clipped, but not the gradient, so that a saturated pixel can recover.
        received = decoded.detach().clamp(0, 1) + (decoded - decoded.detach())
        values = self.loss_function(
            received.float().contiguous(),
            images.contiguous(),
            labels,
            check_finite=self.is_first_batch,  # afterwards, the gradient norm shows a NaN
        )
        self.is_first_batch = False
        if received.requires_grad and not values.requires_grad:
            raise InvalidInput(
                f"{self.loss_function.description} returned values without a gradient; expected "
                "differentiable torch operations, without detach(), argmax(), no_grad() or NumPy"
            )
        return values.mean()
