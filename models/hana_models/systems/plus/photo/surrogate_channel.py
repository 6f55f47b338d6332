"""Training examples from a surrogate channel: parallel Gaussian channels, an error-free header.

The network must serve every frame that users ask for, so each crop samples a ratio, whether it has
pilots, and how far the noise is from what was planned.

Only the receiver's network learns by gradient, so an example can be made in another process. It
holds the sent coefficients alone, which are a small part of an image's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from hana.settings import BLOCK_COLUMNS
from hana_channel.mimo import Csi
from hana_models.phy.hybrid.analog_allocation import VarianceMaps, allocate_analog_symbols
from hana_models.phy.hybrid.frame import DITHER
from hana_models.phy.hybrid.planning import FrameRequirements, allocate_frames
from hana_models.phy.hybrid.reception import CoefficientEstimate, estimate_coefficients
from hana_models.phy.stream_statistics import StreamStatistics
from hana_models.scheme import Layout
from hana_models.systems.plus.photo.coefficients import BatchEstimate, ImageEstimate
from hana_models.systems.plus.photo.restoration import DecoderConditioning
from hana_models.systems.plus.photo.source_coder import FrameBudget, SourceCoder
from hana_models.systems.plus.photo.superblocks import restore_image_size
from hana_models.systems.plus.photo.variance_maps import PhotoVarianceMaps

NOMINAL_PIXEL_COUNT = 512 * 768
"""A crop is planned as part of an image of this size, so that its pilot overhead is typical."""
RATIO_SPREAD_OCTAVES = 0.5
LOWER_TAIL_OCTAVES = 1.5
UPPER_TAIL_OCTAVES = 2.5
"""Most ratios are within `RATIO_SPREAD_OCTAVES` of the layout's. For 1/48, the tails reach 1/192
and 1/6.
"""
NO_PILOT_PROBABILITY = 0.25
"""This fraction of the crops has no pilots, as in the paper."""
NO_HEADER_PROBABILITY = 0.02
"""This fraction of the crops has no header, like the smallest frames."""
MISMATCH_PROBABILITY = 0.1
"""This fraction of the crops has more noise than the CSI states."""
MAX_MISMATCH_DB = 10
"""At a larger SNR mismatch the header is lost, and the network is not used."""
SEED_STREAM = 1 << 20
"""This key separates the random stream from the channel's, which has the same seed."""


@dataclass(frozen=True)
class SurrogateFrame:
    """The frame of one crop."""

    budget: FrameBudget
    transmit: Callable[[VarianceMaps, Tensor], CoefficientEstimate]  # given all the coefficients


@dataclass(frozen=True)
class TrainingExample:
    """The receiver's input for a batch of crops."""

    height: int
    width: int
    estimate: BatchEstimate
    conditioning: DecoderConditioning


@torch.no_grad()
def build_training_example(
    coder: SourceCoder, images: Tensor, frames: Sequence[SurrogateFrame]
) -> TrainingExample:
    """Transmit each crop over its surrogate frame.

    Args:
        coder: The source coder.
        images: The crops [B, 3, H, W] in [0, 1].
        frames: The frame of each crop.
    """
    encoded = coder.encode_images(images, [frame.budget for frame in frames], luma_only=True)
    variance_maps = [
        PhotoVarianceMaps(coder.shape_codebooks, [item]) for item in encoded.side_information
    ]
    estimates = [
        ImageEstimate(side_information, *frame.transmit(variance_map, coefficients))
        for frame, side_information, variance_map, coefficients in zip(
            frames, encoded.side_information, variance_maps, encoded.coefficients, strict=True
        )
    ]
    partition_symbols = np.stack(
        [estimate.side_information.partition_symbols for estimate in estimates]
    )
    transform_sets = [estimate.side_information.color_transforms for estimate in estimates]
    error_variances = np.stack([estimate.error_variances for estimate in estimates])
    return TrainingExample(
        images.shape[2],
        images.shape[3],
        BatchEstimate.from_images(estimates),
        DecoderConditioning.from_side_information(
            coder.tree,
            coder.shape_codebooks,
            partition_symbols,
            transform_sets,
            error_variances,
            images.device,
        ),
    )


def reconstruct_example(coder: SourceCoder, example: TrainingExample) -> Tensor:
    """Reconstruct the crops [B, 3, H, W] in one forward pass, without synchronizing the GPU.

    Args:
        coder: The source coder.
        example: The received batch.
    """
    estimate = example.estimate
    padded_images = coder.reconstruct_padded_images(
        *estimate.scatter_coefficients(), estimate.dc_planes, example.conditioning
    )
    images = restore_image_size(padded_images, example.height, example.width)
    # Output pixels are clipped, so overshoot is not penalized (straight-through estimator).
    return images + (images.clamp(0, 1) - images).detach()


def sample_surrogate_frame(
    coder: SourceCoder, csi: Csi, layout: Layout, requirements: FrameRequirements, seed: int
) -> SurrogateFrame:
    """Sample the ratio, pilots and SNR mismatch of one crop's frame.

    Args:
        coder: The source coder.
        csi: The CSI of one frame.
        layout: The crop's nominal layout.
        requirements: The crop's requirements if it were transmitted alone.
        seed: The random seed.
    """
    rng = np.random.default_rng((SEED_STREAM, seed))
    uniform_sample = rng.uniform(-1, 1)
    octaves = (
        RATIO_SPREAD_OCTAVES * uniform_sample
        + (UPPER_TAIL_OCTAVES if uniform_sample > 0 else LOWER_TAIL_OCTAVES) * uniform_sample**5
    )
    columns = layout.columns * 2**octaves
    crops_per_image = max(1, NOMINAL_PIXEL_COUNT / (layout.height * layout.width))
    lengths = [math.ceil(crops_per_image * columns)] if csi.flat else [BLOCK_COLUMNS] * csi.blocks
    crop_fraction = columns / sum(lengths)  # this crop's fraction of the planned frame

    pilots = 0 if rng.random() < NO_PILOT_PROBABILITY and not csi.is_open_loop else layout.pilots
    frame_requirements = FrameRequirements(
        *(requirement / crop_fraction for requirement in astuple(requirements))
    )
    [frame_allocation] = allocate_frames(
        StreamStatistics.from_csi(csi).select_frames(None), lengths, pilots, frame_requirements
    )
    sinr = frame_allocation.sinr[frame_allocation.active_streams]
    real_symbol_count = (
        2
        * crop_fraction
        * (
            lengths[0]
            - frame_allocation.pilot_count
            - frame_allocation.base_layer_length
            - frame_allocation.typical_header_length
        )
    )
    sizes = np.full(len(sinr), max(1, round(real_symbol_count)))
    # The power of idle streams is in the SINRs already.
    sinr = -np.sort(-sinr)
    mismatch_db = rng.uniform(0, MAX_MISMATCH_DB) if rng.random() < MISMATCH_PROBABILITY else 0
    noise_ratios = 10 ** (mismatch_db / 10) / sinr

    def transmit(variance_map: VarianceMaps, coefficients: Tensor) -> CoefficientEstimate:
        allocation = allocate_analog_symbols(
            variance_map, sinr[None], sizes[None], np.array([False])
        )
        sent = allocation.modulate(coefficients[None], int(sizes.sum()))
        variances = noise_ratios * (float(sent.square().mean()) + DITHER**2)
        noise_samples = rng.standard_normal(sent.shape) * np.sqrt(variances).repeat(sizes)
        received = sent + torch.from_numpy(noise_samples).to(sent)
        noise = torch.from_numpy(variances[None])
        return estimate_coefficients(allocation, received, noise)[0]

    lagrange_multiplier = (
        None if rng.random() < NO_HEADER_PROBABILITY else frame_allocation.lagrange_multiplier
    )
    budget = FrameBudget(crop_fraction * frame_allocation.analog_capacity_bits, lagrange_multiplier)
    return SurrogateFrame(budget, transmit)
