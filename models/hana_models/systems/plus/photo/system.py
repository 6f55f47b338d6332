"""hana-plus for photographs: any size, any ratio and any array. See docs/hana-plus.md.

This module connects the parts. `SourceCoder` turns an image into a header and coefficients,
`plan_hybrid_frames` allocates the frames, `HybridFrames` modulates them, and `HybridReception`
demodulates them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana_channel.mimo import Csi
from hana_models.phy.hybrid.drift_estimation import estimate_hybrid_drift
from hana_models.phy.hybrid.frame import (
    SCALE_BYTES,
    HybridFrames,
    plan_hybrid_frames,
)
from hana_models.phy.hybrid.planning import FrameRequirements
from hana_models.phy.hybrid.reception import HybridReception, receive_hybrid_frames
from hana_models.scheme import Decoded, Layout, frame_columns, get_min_columns
from hana_models.system import System
from hana_models.systems.plus.photo.coefficients import ImageEstimate
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.header import SideInformation
from hana_models.systems.plus.photo.source_coder import FrameBudget, SourceCoder
from hana_models.systems.plus.photo.superblocks import get_grid_shape
from hana_models.systems.plus.photo.variance_maps import PhotoVarianceMaps

MIN_HEADER_BITS_PER_SUPERBLOCK = 5
"""A header with less capacity holds too few table indices to be worth its cost."""


class Photo(System):
    """The photo codec: adaptive bandwidth, pilot-aided estimation and neural restoration."""

    Config = PhotoConfig
    ratio = 1 / 48
    antennas = None
    any_ratio = sends_pilots = is_dc_free = True

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__(config)
        self.coder = SourceCoder(config)
        self.codebooks = self.coder.codebooks
        self.restorer = self.coder.restorer

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        stream_count = min(n_tx, n_rx)
        min_columns = get_min_columns(stream_count)
        columns = max(min_columns, frame_columns(ratio or self.ratio, height, width, stream_count))
        if pilots and pilots > (max_pilots := columns - min_columns // 2):
            raise InvalidInput(
                f"pilots must be 0 to {max_pilots} in a frame of {columns} columns on "
                f"{stream_count} streams, got {pilots}"
            )
        return Layout(height, width, columns, pilots)

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        return self.encode_with_pilots(pictures, csi, layout)[0]

    def encode_with_pilots(
        self, pictures: Tensor, csi: Csi, layout: Layout
    ) -> tuple[Tensor, list[int]]:
        frames = self.plan_frames(csi, layout)
        encoded = self.coder.encode_images(pictures, _get_budgets(frames))
        variance_maps = PhotoVarianceMaps(self.coder.shape_codebooks, encoded.side_information)
        z_c = frames.modulate_frames(
            encoded.headers, variance_maps, encoded.coefficients, encoded.dc_planes
        )
        pilot_counts = [allocation.pilot_count for allocation in frames.allocations]
        return z_c * math.sqrt(csi.n_tx / csi.stream_count), pilot_counts

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        reception = receive_hybrid_frames(self.plan_frames(csi, layout), z_hat)
        headers = [self._read_side_information(reception, index) for index in range(len(z_hat))]
        decoded = {index: header for index, header in enumerate(headers) if header is not None}
        lost = [index for index in range(len(headers)) if index not in decoded]
        parts = []
        if decoded:
            variance_maps = PhotoVarianceMaps(self.coder.shape_codebooks, list(decoded.values()))
            received = reception.select_frames(list(decoded)).estimate_coefficients(variance_maps)
            estimates = [
                ImageEstimate(header, *fields)
                for header, fields in zip(decoded.values(), received, strict=True)
            ]
            parts.append(self.coder.reconstruct_images(estimates, layout.height, layout.width))
        if lost:
            dc_planes = reception.select_frames(lost).decode_base_layers()
            parts.append(self.coder.upsample_dc_planes(dc_planes, layout.height, layout.width))
        batch_order = np.argsort([*decoded, *lost]).tolist()
        images = parts[0] if len(parts) == 1 else torch.cat(parts)[batch_order]
        outages = [header is None for header in headers]
        return Decoded(images, outage=torch.tensor(outages, device="cpu"))

    def estimate_phase_drift(self, received: Tensor, csi: Csi, layout: Layout) -> float:
        frame = self.plan_frames(csi, layout)

        def parse_header(header: bytes) -> PhotoVarianceMaps | None:
            side_information = self.coder.decode_header(
                header, frame.superblock_rows, frame.superblock_columns
            )
            if side_information is None:
                return None
            return PhotoVarianceMaps(self.coder.shape_codebooks, [side_information])

        return estimate_hybrid_drift(frame, received, csi, layout.avoids_dc, parse_header)

    def plan_frames(self, csi: Csi, layout: Layout) -> HybridFrames:
        """Plan each image's frame, identically at both ends.

        Args:
            csi: The CSI of B frames.
            layout: The frames' layout.

        Raises:
            InvalidInput: If there are neither pilots nor CSI feedback.
        """
        if layout.pilots == 0 and csi.is_open_loop:
            raise InvalidInput("pilots is 0, but a frame without CSI feedback needs pilots")
        grid_shape = get_grid_shape(layout.height, layout.width)
        return plan_hybrid_frames(csi, layout, self.get_frame_requirements(*grid_shape), grid_shape)

    def get_frame_requirements(self, rows: int, columns: int) -> FrameRequirements:
        """Return the header and base layer sizes that an image needs.

        Args:
            rows: The number of superblock rows.
            columns: The number of superblock columns.
        """
        fixed_bits = 8 * (SCALE_BYTES + self.coder.get_min_header_bytes(rows, columns))
        superblock_count = rows * columns
        typical_bits = self.coder.typical_bits_per_superblock * superblock_count
        return FrameRequirements(
            fixed_bits + MIN_HEADER_BITS_PER_SUPERBLOCK * superblock_count,
            fixed_bits + typical_bits,
            superblock_count,
        )

    def _read_side_information(
        self, reception: HybridReception, index: int
    ) -> SideInformation | None:
        """Return the side information of frame `index`, or None if its header was lost."""
        frames = reception.frames
        grid_shape = (frames.superblock_rows, frames.superblock_columns)
        if frames.allocations[index].header_codec is None:
            return self.coder.get_default_side_information(*grid_shape)
        if (header := reception.headers[index]) is None:
            return None
        return self.coder.decode_header(header, *grid_shape)


def _get_budgets(frames: HybridFrames) -> list[FrameBudget]:
    return [
        FrameBudget(allocation.analog_capacity_bits, allocation.lagrange_multiplier, capacity)
        for allocation, capacity in zip(
            frames.allocations, frames.header_capacities_bytes, strict=True
        )
    ]
