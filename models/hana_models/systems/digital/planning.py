"""The length, pilots, bit loading and code rates of a digital frame, from the CSI alone.

Shapes use K blocks and m streams.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from hana.errors import InvalidInput
from hana.settings import MODULATION_BITS
from hana_channel.mimo import Csi
from hana_models.phy.bit_loading import CODE_GAP, PayloadBitLoading
from hana_models.phy.blocks import FrameBlocks
from hana_models.phy.pilots import list_pilot_counts
from hana_models.scheme import Layout, frame_columns, get_min_columns
from hana_models.systems.digital.channel_uncertainty import MARGINS_BY_REVISION, ChannelUncertainty
from hana_models.systems.digital.frame import DecodingStage, DigitalFrame
from hana_models.systems.digital.outage_capacity import estimate_outage_capacity
from hana_models.systems.digital.transport_block import TransportBlock

PILOT_REQUIRED_SYMBOL_COUNT = 2048
"""Fewest symbols from which a frame always has pilots, so that any gain and phase decode."""
MIN_PILOTS_PER_STREAM = 1.5
"""The fewest pilots for each stream in use, under OFDM on a channel of low rank."""
FIRST_STAGE_LENGTH_FACTOR = 1.5
"""The first stage ends at this multiple of sqrt(m L) columns, where both stages lose equally."""
MIN_STAGE_BITS = 5000
"""Fewest coded bits in a first stage. A shorter one loses more in coding than it gains."""
GAIN_ERROR_TAIL_FACTOR = 5
"""One estimate in 150 has this many times the mean squared error, or more."""
FIXED_MCS_PILOTS_PER_STREAM = 4
MIN_FIXED_MCS_PILOTS = 16
MAX_FIXED_MCS_PILOT_FRACTION = 1 / 8
"""The default pilot count under a fixed modulation and coding scheme (MCS), and its limits."""


def build_digital_layout(
    height: int, width: int, stream_count: int, ratio: float, pilots: int | None
) -> Layout:
    """Build the layout for a bandwidth ratio, with at least the minimum frame length.

    Args:
        height: Image height in pixels.
        width: Image width in pixels.
        stream_count: Spatial streams.
        ratio: Channel uses per source sample.
        pilots: Pilot columns per block, or None to select them from the CSI.

    Raises:
        InvalidInput if `pilots` fills the frame.
    """
    columns = max(frame_columns(ratio, height, width, stream_count), get_min_columns(stream_count))
    validate_pilot_count(columns, pilots, "frame")
    return Layout(height, width, columns, pilots)


def validate_pilot_count(columns: int, pilots: int | None, unit_name: str) -> None:
    """Raise InvalidInput if the pilots leave no column for data.

    Args:
        columns: The length of the frame or block.
        pilots: The requested pilot count, or None for automatic.
        unit_name: "frame" or "block", for the error message.
    """
    if pilots and pilots >= columns:
        raise InvalidInput(
            f"a {unit_name} of {columns} columns takes at most {columns - 1} pilots, not {pilots}"
        )


def plan_frame(csi: Csi, layout: Layout) -> DigitalFrame:
    """Plan the frame with the largest payload, or the one that the layout's fixed MCS gives.

    Args:
        csi: The CSI feedback, as a batch of one.
        layout: The frame's length, pilot count, MCS and revision.
    """
    blocks = FrameBlocks(csi.block_columns(layout.columns), layout.avoids_dc)
    validate_pilot_count(blocks.max_length, layout.pilots, "block")
    uncertainty = ChannelUncertainty.from_csi(
        csi, layout.columns, MARGINS_BY_REVISION[layout.frame_revision]
    )
    if layout.modulation:
        return _plan_fixed_mcs_frame(csi, layout, uncertainty, blocks)
    planner = _DigitalFramePlanner(uncertainty, blocks, not csi.flat)
    pilots = layout.pilots
    if pilots is None:
        min_pilots = int(
            csi.is_open_loop or csi.stream_count * layout.columns >= PILOT_REQUIRED_SYMBOL_COUNT
        )
        if (
            not csi.flat
            and (active_count := uncertainty.stream_statistics.active_streams.sum(1).max())
            <= csi.stream_count / 2
        ):
            # Stale CSI has far more error on the few strong streams than its σe² indicates.
            min_pilots = max(
                min_pilots, min(MIN_PILOTS_PER_STREAM * active_count, blocks.max_length // 8)
            )
        if not csi.flat and len(blocks) == 1:
            min_pilots = max(
                min_pilots, min(uncertainty.margins.min_single_block_pilots, blocks.max_length // 8)
            )
        counts = [
            count
            for count in list_pilot_counts(csi.stream_count, blocks.max_length)
            if count >= min_pilots
        ]
        while 16 * counts[-1] < blocks.max_length:  # few streams at a low SNR need many
            counts.append(2 * counts[-1])
        pilots = max(counts, key=planner.estimate_mean_bits)
    # The weakest streams add to the mean, but also to the chance of a nearly singular channel.
    best_frame = planner.build_frame(pilots, csi.stream_count)
    for stream_count in range(best_frame.bit_loading.max_active_stream_count - 1, 0, -1):
        frame = planner.build_frame(pilots, stream_count)
        if frame.payload_capacity_bytes <= best_frame.payload_capacity_bytes:
            break
        best_frame = frame
    return best_frame


def _plan_fixed_mcs_frame(
    csi: Csi, layout: Layout, uncertainty: ChannelUncertainty, blocks: FrameBlocks
) -> DigitalFrame:
    """Plan one stage on every stream at equal power, so the payload size is the same at any SNR."""
    assert layout.modulation is not None and layout.code_rate is not None
    shape = (len(blocks), csi.stream_count)
    all_streams = np.ones(shape, bool)
    statistics = replace(
        uncertainty.stream_statistics, reliable_streams=all_streams, candidate_streams=all_streams
    )
    pilots = layout.pilots
    if pilots is None:
        pilots = min(
            max(FIXED_MCS_PILOTS_PER_STREAM * csi.stream_count, MIN_FIXED_MCS_PILOTS),
            int(MAX_FIXED_MCS_PILOT_FRACTION * blocks.max_length),
        )
        if csi.is_open_loop:  # the receiver then needs one pilot for each stream
            pilots = max(pilots, min(csi.stream_count, blocks.max_length // 2))
    symbol_bits = MODULATION_BITS[layout.modulation]
    loading = PayloadBitLoading(np.full(shape, symbol_bits // 2), np.ones(shape))
    symbol_count = csi.stream_count * int((blocks.lengths - pilots).clip(0).sum())
    transport_block = TransportBlock.from_code_rate(symbol_bits * symbol_count, layout.code_rate)
    columns = range(pilots, blocks.max_length)
    stages = (DecodingStage(columns, transport_block),) if transport_block else ()
    uncertainty = replace(uncertainty, stream_statistics=statistics)
    return DigitalFrame(uncertainty, blocks, pilots, loading, stages, not csi.flat)


@dataclass(frozen=True)
class _DigitalFramePlanner:
    """A builder of candidate frames for one CSI, by pilot and stream count."""

    uncertainty: ChannelUncertainty
    blocks: FrameBlocks
    is_ofdm: bool

    def build_frame(self, pilots: int, stream_count: int) -> DigitalFrame:
        """Build a frame on at most `stream_count` streams, each stage at its outage capacity."""
        loading = self._compute_bit_loading(pilots, stream_count)
        stages = []
        for columns in self._split_stages(pilots, loading):
            lengths = self._count_block_columns(columns)
            energy = self._compute_known_energy(pilots, columns, loading.powers)
            bits = estimate_outage_capacity(self.uncertainty, loading, pilots, energy, lengths)
            coded_bits = int(2 * loading.bits_per_axis.sum(1) @ lengths)
            transport_block = TransportBlock.from_information(coded_bits, bits / max(coded_bits, 1))
            if transport_block is None:
                break  # later stages need this one as pilots
            stages.append(DecodingStage(columns, transport_block))
        return DigitalFrame(
            self.uncertainty, self.blocks, pilots, loading, tuple(stages), self.is_ofdm
        )

    def estimate_mean_bits(self, pilots: int) -> float:
        """Estimate the payload in bits, by a closed form cheap enough for every pilot count."""
        loading = self._compute_bit_loading(pilots, self.uncertainty.stream_statistics.stream_count)
        total = 0.0
        for columns in self._split_stages(pilots, loading):
            sinr = self._compute_unit_power_sinr(pilots, columns, loading.powers) * loading.powers
            net_information = loading.compute_information(
                sinr
            ) - 2 * CODE_GAP * loading.bits_per_axis.sum(1)
            total += net_information @ self._count_block_columns(columns)
        return total

    def _compute_bit_loading(self, pilots: int, stream_count: int) -> PayloadBitLoading:
        active_streams = self.uncertainty.stream_statistics.select_active_streams(pilots)
        data_columns = range(pilots, self.blocks.max_length)
        active_streams = active_streams & (np.arange(active_streams.shape[1]) < stream_count)
        powers = active_streams / active_streams.mean(1, keepdims=True)
        columns = data_columns
        for _ in range(2):  # streams interfere, so their SINRs depend on the powers
            gains = self._compute_unit_power_sinr(pilots, columns, powers) * active_streams
            loading = PayloadBitLoading.from_gains(gains, self._count_block_columns(data_columns))
            powers = loading.powers
            columns = self._split_stages(pilots, loading)[-1]
        return loading

    def _split_stages(self, pilots: int, loading: PayloadBitLoading) -> list[range]:
        """Split the data columns into two stages if that gains rate and there are pilots."""
        length = self.blocks.max_length
        active_count = loading.max_active_stream_count
        stage_boundary = round(FIRST_STAGE_LENGTH_FACTOR * math.sqrt(active_count * length))
        bits = 2 * loading.bits_per_axis.sum(1) @ self.blocks.lengths / length  # in each column
        stage_boundary = max(stage_boundary, pilots + math.ceil(MIN_STAGE_BITS / bits))
        ends = [stage_boundary, length] if pilots and stage_boundary < 0.6 * length else [length]
        return list(itertools.starmap(range, itertools.pairwise([pilots, *ends])))

    def _count_block_columns(self, columns: range) -> np.ndarray:
        """Count how many of `columns` each block has, [K]."""
        return (self.blocks.lengths - columns.start).clip(0, len(columns))

    def _compute_known_energy(self, pilots: int, columns: range, powers: np.ndarray) -> np.ndarray:
        """Compute the energy of the data before `columns`, less its non-orthogonal part, [K, m]."""
        known_counts = self._count_block_columns(range(pilots, columns.start))[:, None]
        active_count = (powers > 0).sum(1, keepdims=True)
        return powers * known_counts * np.maximum(1 - active_count / max(columns.start, 1), 0)

    def _compute_unit_power_sinr(
        self, pilots: int, columns: range, powers: np.ndarray
    ) -> np.ndarray:
        """Compute the SINR per unit of stream power, [K, m]."""
        statistics = self.uncertainty.stream_statistics
        energy = self._compute_known_energy(pilots, columns, powers)
        gains = statistics.compute_expected_sinr(
            pilots, powers, energy, self.uncertainty.compute_excess_noise(powers)
        )
        gains /= 1 + gains * powers * self.uncertainty.compute_self_interference(
            pilots, powers, is_tracked=bool(energy.any())
        )
        if not pilots:
            return gains
        # The error of each block's gain and phase estimate is significant with few streams.
        active_streams = statistics.select_active_streams(pilots)
        strengths = statistics.gains**2 + statistics.stream_count * statistics.error_variance
        received_energy = strengths * (
            pilots * active_streams / active_streams.mean(1, keepdims=True) + energy
        )
        error = (
            GAIN_ERROR_TAIL_FACTOR
            * statistics.noise_variance
            / received_energy.sum(1, keepdims=True)
        )
        return gains / (1 + error * (1 + gains * powers))
