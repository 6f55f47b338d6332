"""The digital link, which sends a compressed image with the 5G LDPC code and QAM."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from hana_channel.mimo import Csi, normalise_power
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.result_cache import get_or_compute
from hana_models.scheme import Decoded, Layout, Scheme
from hana_models.systems.digital.compression import PayloadFormat
from hana_models.systems.digital.custom_format import Compressor, CustomFormat
from hana_models.systems.digital.frame import DigitalFrame
from hana_models.systems.digital.planning import build_digital_layout, plan_frame


class LdpcLink(Scheme):
    """The best payload that fits the planned rate. A CRC failure gives a gray image.

    Args:
        image_format: The image codec.
    """

    ratio = 1 / 48
    antennas = None
    any_ratio = True
    sends_pilots = True
    is_dc_free = True
    supports_fixed_mcs = True

    def __init__(self, image_format: PayloadFormat | CustomFormat) -> None:
        self.image_format = image_format

    @classmethod
    def from_compressor(cls, compressor: Compressor) -> LdpcLink:
        """Build the link of a user's `compressor`, and adopt its `revision` if it has one."""
        link = cls(CustomFormat(compressor))
        link.revision = str(getattr(compressor, "revision", link.revision))
        return link

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        return build_digital_layout(height, width, min(n_tx, n_rx), ratio or self.ratio, pilots)

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        return self.encode_with_pilots(pictures, csi, layout)[0]

    def encode_with_pilots(
        self, pictures: Tensor, csi: Csi, layout: Layout
    ) -> tuple[Tensor, list[int]]:
        frames = _plan_frames(csi, layout)
        pixels = convert_to_pixels(pictures.detach().clone()).numpy()
        symbols = [
            frame.modulate_payload(
                self.image_format.create_compressor(image).compress_to_size(
                    frame.payload_capacity_bytes
                )
                or b""
            )
            for frame, image in zip(frames, pixels, strict=True)
        ]
        z_c = normalise_power(torch.stack(symbols)) * math.sqrt(csi.n_tx / csi.stream_count)
        return z_c, [frame.pilot_count for frame in frames]

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        frames = _plan_frames(csi, layout, is_receiver=True)
        received = [
            self.image_format.decompress(
                frame.demodulate_payload(samples), layout.height, layout.width
            )
            for frame, samples in zip(frames, z_hat.detach(), strict=True)
        ]
        pixels, outages = zip(*received, strict=True)
        return Decoded(
            convert_to_float(torch.from_numpy(np.stack(pixels))), outage=torch.tensor(outages)
        )


def _plan_frames(csi: Csi, layout: Layout, is_receiver: bool = False) -> list[DigitalFrame]:
    """Plan once for each distinct CSI. Under AWGN or without feedback, a batch has only one."""
    arrays = [tensor.numpy(force=True) for tensor in csi.tensors.values()]
    keys = [b"".join(row.tobytes() for row in rows) for rows in zip(*arrays, strict=True)]
    indices_by_key = {key: index for index, key in enumerate(keys)}
    frames = {
        key: get_or_compute(
            (layout, csi.h_est.shape, key),
            functools.partial(plan_frame, csi[index : index + 1], layout),
            is_last_use=is_receiver,
        )
        for key, index in indices_by_key.items()
    }
    return [frames[key] for key in keys]
