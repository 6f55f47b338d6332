"""A `Codec` as the services and the commands run it: on 8-bit pixels, without gradients.

Inputs and outputs are on the CPU. Callers validate the inputs, and no call hashes unchanged
weights.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hana.settings import ChannelSettings, CodecSettings
from hana_channel.mimo import Channel, Csi
from hana_models.codec import Codec, Reception
from hana_models.data.datasets import ImageStore
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.nn.chunking import get_chunk_size
from hana_models.scheme import Scheme
from hana_models.system import System, use_eval_mode
from hana_models.transmission_config import FrameInfo, TransmissionConfig

MIN_BATCH_TILES = 512
"""A batch of photographs may hold this many tiles, over which their fixed costs are spread."""


def get_batch_size(height: int, width: int, device: torch.device) -> int:
    """Return the number of images that a codec processes together.

    Args:
        height: The image height in pixels.
        width: The image width in pixels.
        device: The codec's device.
    """
    tile_count = math.ceil(height / System.tile) * math.ceil(width / System.tile)
    chunk_size = get_chunk_size(device)
    return min(max(1, max(chunk_size, MIN_BATCH_TILES) // tile_count), chunk_size)


def iterate_batches(
    images: Sequence[Tensor], device: torch.device, is_done: np.ndarray | None = None
) -> Iterator[tuple[list[int], Tensor]]:
    """Group images of equal size into batches, and read each batch on demand.

    Args:
        images: uint8 [H, W, 3] each.
        device: The codec's device, which determines the batch size.
        is_done: bool [len(images)]. A batch whose images are all done is skipped.

    Yields:
        Indices into `images`, and those images as uint8 [B, H, W, 3].
    """
    indices_by_size = defaultdict(list)
    sizes = (
        images.sizes if isinstance(images, ImageStore) else [image.shape[:2] for image in images]
    )
    for index, size in enumerate(sizes):
        indices_by_size[size].append(index)
    for (height, width), indices in indices_by_size.items():
        batch_size = get_batch_size(height, width, device)
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            if is_done is None or not is_done[batch].all():
                yield batch, torch.stack([images[index] for index in batch])


def plan_for_channel(
    codec: Codec,
    height: int,
    width: int,
    settings: ChannelSettings,
    codec_settings: CodecSettings = CodecSettings(),
) -> tuple[ChannelSettings, TransmissionConfig]:
    """Call `Codec.plan` with the array and the CSI mode of `settings`.

    Args:
        codec: The codec.
        height: The image height in pixels.
        width: The image width in pixels.
        settings: The channel settings.
        codec_settings: The ratio, the pilot count and the MCS. Its `model` is ignored.

    Returns:
        `settings`, with the model's default array if they specify none, and the plan.
    """
    fading = settings.fading
    if not fading.has_explicit_array:
        fading = fading.with_default_array(*codec.get_default_array(height, width))
        settings = replace(settings, fading=fading)
    plan = codec.plan(
        height,
        width,
        fading.n_tx,
        fading.n_rx,
        codec_settings.ratio,
        codec_settings.pilots,
        settings.no_csi,
        modulation=codec_settings.modulation,
        code_rate=codec_settings.code_rate,
    )
    plan.validate_csi_location(settings.csi_at)
    return settings, plan


@torch.inference_mode()
def encode_pixels(
    codec: Codec, pixels: Tensor, csi: Csi, plan: TransmissionConfig
) -> tuple[Tensor, FrameInfo]:
    """Call `Codec.encode_frames` on 8-bit images.

    Args:
        codec: The codec.
        pixels: uint8 [B, H, W, 3].
        csi: The CSI feedback for each image.
        plan: The result of `Codec.plan`.
    """
    with _use_scheme_eval_mode(plan):
        x, info = codec.encode_frames(convert_to_float(pixels.to(codec.device)), csi, plan)
    return x.cpu(), info


@torch.inference_mode()
def decode_pixels(codec: Codec, y: Tensor, csi: Csi, plan: TransmissionConfig) -> Reception:
    """Call `Codec.decode_frames`, and quantize its images to uint8 [B, H, W, 3].

    Args:
        codec: The codec.
        y: The received antenna signals, complex64 [B, n_rx, d].
        csi: The receiver's CSI for each frame.
        plan: The result of `Codec.plan` or `Codec.plan_from_info`.
    """
    with _use_scheme_eval_mode(plan):
        images, outage = codec.decode_frames(y, csi, plan)
    return Reception(convert_to_pixels(images).cpu(), outage.cpu())


def _use_scheme_eval_mode(plan: TransmissionConfig) -> AbstractContextManager[None]:
    scheme = plan.weights.scheme
    return use_eval_mode(scheme) if isinstance(scheme, System) else nullcontext()


def transmit_pixels(
    codec: Codec | Scheme,
    pixels: Tensor,
    channel: Channel,
    ratio: float | None = None,
    pilots: int | None = None,
) -> Reception:
    """Plan, encode, propagate and decode 8-bit images in one process.

    Args:
        codec: The codec, or a scheme to wrap in one.
        pixels: uint8 [B, H, W, 3].
        channel: One channel for each image.
        ratio: The bandwidth ratio, or None for the model's default.
        pilots: The pilot column count, or None to let the model choose.
    """
    if not isinstance(codec, Codec):
        codec = Codec.from_scheme(codec)
    csi = channel.csi
    height, width = pixels.shape[1:3]
    plan = codec.plan(height, width, csi.n_tx, csi.n_rx, ratio, pilots, csi.is_open_loop)
    x, _ = encode_pixels(codec, pixels, csi, plan)
    return decode_pixels(codec, channel.propagate(x), channel.receiver_csi, plan)
