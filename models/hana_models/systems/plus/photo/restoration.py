"""The photo receiver's network, which corrects the linear estimate across the blocks' edges.

A stage works on 4 x 4 patches, and in its middle on 8 x 8 ones, where its receptive field is larger
and each weight costs a quarter as much. Its residual is then scaled, coefficient by coefficient, so
that it changes only what the channel left uncertain. A later stage gets that scaled residual as
input.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana_models.devices import enable_mixed_precision
from hana_models.nn.chunking import apply_with_min_batch
from hana_models.nn.conversions import from_patches, to_patches
from hana_models.nn.layers import ConvBlock, PointwiseLinear
from hana_models.systems.plus.photo.conditioning import (
    PATCH_SIZE,
    PATCHES_PER_SIDE,
    TABLE_FEATURE_COUNT,
    DecoderConditioning,
)
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.superblocks import (
    SUPERBLOCK_SIZE,
    add_means_,
    compute_superblock_means,
    permute_rows,
)

PATCH_ROW_LENGTH = 3 * PATCH_SIZE
VALUES_PER_PATCH = PATCH_SIZE * PATCH_ROW_LENGTH
"""A row of a patch, and a patch, hold this many values: three per pixel."""
LOG_GAIN_SCALE = 0.3
"""This factor slows the learning of each table's gain, which is an exponent."""
MAX_FALLBACK_CONV_ELEMENTS = 20480
"""PyTorch convolves a single input up to this size with another CPU kernel, whose rounding would
make an image depend on its batch.
"""


class RestorationStage(nn.Module):
    """One stage of the network, which predicts a residual that is initially zero."""

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__()
        width = config.width
        coarse_width = config.coarse_width
        self.embed = PointwiseLinear(VALUES_PER_PATCH, width)
        self.blocks = _build_blocks(width, config.depth)
        self.coarse = _build_blocks(coarse_width, config.coarse_depth)
        if self.coarse:  # the patch merging and expanding layers around the coarse blocks
            self.down = PointwiseLinear(4 * width, coarse_width)
            self.up = PointwiseLinear(coarse_width, 4 * width, zero=True)
        self.project = PointwiseLinear(width, VALUES_PER_PATCH, zero=True)

    def refine_features(self, y: Tensor) -> Tensor:
        """Apply the stage's blocks, with the coarse branch halfway.

        Args:
            y: Features [B, H / 4, W / 4, width].
        """
        for index, block in enumerate(self.blocks):
            if self.coarse and index == len(self.blocks) // 2:
                y = y + from_patches(self.up(self.coarse(self.down(to_patches(y, 2)))), 2)
            y = block(y)
        return y


class RestorationNetwork(RestorationStage):
    """The first stage, its conditioning layers, and the later stages."""

    def __init__(self, config: PhotoConfig, table_count: int, position_count: int) -> None:
        super().__init__(config)
        # The embeddings of each variance table, and of each patch position within a block.
        self.tables = nn.Parameter(torch.zeros(table_count, config.embedding))
        self.places = nn.Parameter(0.02 * torch.randn(position_count, config.width))
        self.condition = nn.Sequential(
            nn.Linear(TABLE_FEATURE_COUNT + config.embedding, 64),
            nn.GELU(),
            nn.Linear(64, config.width + 1),
        )
        # The stages after the first.
        self.later = nn.ModuleList(RestorationStage(config) for _ in range(config.stages - 1))

    def forward(
        self,
        coefficients: Tensor,
        posterior_std_ratios: Tensor,
        means: Tensor,
        conditioning: DecoderConditioning,
    ) -> Tensor:
        """Restore the AC residual, in vertical strips [B, rows, strips, 32, strip width * 3].

        Args:
            coefficients: Transform coefficients in strip order, [B, rows, columns, 3072].
            posterior_std_ratios: Each coefficient's posterior over prior standard deviation.
            means: The DC planes [B, rows, columns, 3].
            conditioning: The conditioning of the batch.
        """
        strips = conditioning.synthesize_pixels(coefficients)
        if not self.blocks:
            return strips
        table_embeddings = F.embedding(conditioning.table_indices, self.tables)
        condition = apply_with_min_batch(
            self.condition, torch.cat([conditioning.features, table_embeddings], 1)
        )
        entry_gains = conditioning.error_stds * (LOG_GAIN_SCALE * condition[:, :1]).exp()
        # Repeat the gains, since broadcasting is slower.
        entry_gains = entry_gains.to(strips).expand(-1, VALUES_PER_PATCH).contiguous()
        strips_shape = strips.shape
        superblock_shape = (-1, SUPERBLOCK_SIZE, SUPERBLOCK_SIZE, 3)  # a mean ignores pixel order

        def analyze_residual(residual: Tensor) -> Tensor:
            """Return the residual's coefficients, before their weighting by uncertainty."""
            scaled = residual * F.embedding(conditioning.entry_indices, entry_gains)
            superblocks = _patches_to_strips(scaled, strips_shape).view(superblock_shape)
            # The DC plane is received accurately, so remove the residual's mean.
            add_means_(superblocks, -compute_superblock_means(superblocks))
            return conditioning.analyze_pixels(superblocks).view_as(coefficients)

        with enable_mixed_precision(strips.device):
            add_means_(strips.view(superblock_shape), means)
            y = self.embed(_strips_to_patches(strips))
            del strips  # lowers the peak memory
            y += F.embedding(conditioning.entry_indices, condition[:, 1:].to(y))
            y += F.embedding(conditioning.position_indices, self.places.to(y))
            y = self.refine_features(y)
            residual = self.project(y)
            for stage in self.later:
                assert isinstance(stage, RestorationStage)
                weighted = conditioning.synthesize_pixels(
                    analyze_residual(residual) * posterior_std_ratios
                )
                gains = F.embedding(conditioning.entry_indices, entry_gains)
                y = stage.refine_features(y + stage.embed(_strips_to_patches(weighted) / gains))
                residual = residual + stage.project(y)
        return conditioning.synthesize_pixels(
            coefficients.addcmul(analyze_residual(residual), posterior_std_ratios)
        )


class _DenseConvBlock(ConvBlock):
    """A dense 3 x 3 convolution and a gated MLP of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 2 * width, dense=True)
        self.expand = PointwiseLinear(width, 2 * width)
        self.gate = PointwiseLinear(width, 2 * width)
        self.contract = PointwiseLinear(2 * width, width, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and len(x) == 1 and x.numel() <= MAX_FALLBACK_CONV_ELEMENTS:
            return super().forward(torch.cat([x, x]))[:1]
        return super().forward(x)


def _build_blocks(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(_DenseConvBlock(width) for _ in range(depth)))


def _strips_to_patches(strips: Tensor) -> Tensor:
    """Rearrange [B, rows, strips, 32, strip width * 3] to [B, H / 4, W / 4, 48]."""
    batch_size, rows, count, _, length = strips.shape
    shape = (count, PATCHES_PER_SIDE, PATCH_SIZE, length // PATCH_ROW_LENGTH, PATCH_ROW_LENGTH)
    patches = permute_rows(strips, shape, (1, 0, 3, 2))
    return patches.view(batch_size, rows * PATCHES_PER_SIDE, -1, VALUES_PER_PATCH)


def _patches_to_strips(patches: Tensor, strips_shape: torch.Size) -> Tensor:
    """Invert `_strips_to_patches`."""
    _, _, count, _, length = strips_shape
    shape = (PATCHES_PER_SIDE, count, length // PATCH_ROW_LENGTH, PATCH_SIZE, PATCH_ROW_LENGTH)
    return permute_rows(patches, shape, (1, 0, 3, 2)).view(strips_shape)
