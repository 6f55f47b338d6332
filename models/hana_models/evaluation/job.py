"""The unit of work: scoring one batch of images at every point of an evaluation."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hana.settings import ChannelSettings, derive_seed
from hana_channel.mimo import Channel
from hana_imaging.psnr import compute_psnr_db
from hana_imaging.reporting.results import Row
from hana_models.evaluation.metrics import Metrics, compute_metrics
from hana_models.evaluation.targets import EvaluationTarget, MeasuredTransmission
from hana_models.result_cache import share_results

Scores = dict[str, np.ndarray]
"""Scores by measure, each float32 [points, images, draws], with NaN where it does not apply."""
BASE_MEASURES = ("psnr_db", "outage", "bandwidth_ratio", "power", "papr_db", "ms")
ImageCallback = Callable[[int, int, list[int], Tensor], object]
"""Takes a point's index, a draw's index, B image indices and the received uint8 [B, H, W, 3]."""


@dataclass(frozen=True)
class EvaluationPoint:
    """One result row: a system with all its settings, on one channel."""

    settings: Row  # the row's columns that are not measurements
    channel: ChannelSettings
    targets: dict[tuple[int, int], EvaluationTarget]  # by image height and width
    request_indices: set[int]  # the combinations of requested settings that resolve to this point


@dataclass(frozen=True)
class EvaluationJob:
    """The points, channel draws and metrics with which each image is scored."""

    points: tuple[EvaluationPoint, ...]
    seed: int
    draw_count: int
    metrics: Metrics
    device: torch.device
    digest: str  # a hash of everything that the scores depend on
    labels: Tensor | None = None  # int64 [images], if a metric takes them

    def allocate_scores(self, image_count: int) -> Scores:
        """Return NaN-filled scores.

        Args:
            image_count: The length of the image axis.
        """
        shape = (len(self.points), image_count, self.draw_count)
        return {key: np.full(shape, np.nan, np.float32) for key in (*BASE_MEASURES, *self.metrics)}

    def derive_channel_seed(self, image_index: int, draw_index: int) -> int:
        """Derive a channel seed that is independent of the point.

        All systems and channels therefore get the same H_p, and the same estimation error and noise
        up to their scale, in every run with this job's seed.

        Args:
            image_index: The image's index in the data set.
            draw_index: The index of the channel realization for that image.
        """
        return derive_seed(self.seed, (draw_index << 32) + image_index)

    @share_results()
    def score_batch(
        self, indices: list[int], pixels: Tensor, on_received: ImageCallback | None = None
    ) -> Scores:
        """Score a batch of images at every point.

        Args:
            indices: The B indices of the images in the data set.
            pixels: uint8 [B, H, W, 3], on the CPU.
            on_received: Called with the received images of each point and draw.

        Returns:
            Each measure as [points, B, draws].
        """
        scores = self.allocate_scores(len(indices))
        labels = None if self.labels is None else self.labels[indices]
        size = (pixels.shape[1], pixels.shape[2])
        for (settings, columns), transmissions in self._group_points(size).items():
            for draw_index in range(self.draw_count):
                seeds = [self.derive_channel_seed(index, draw_index) for index in indices]
                channel = Channel.from_settings(settings, seeds, columns)
                for (target, snr_db), point_indices in transmissions.items():
                    result = target.transmit_batch(pixels, channel.at_snr(snr_db))
                    symbol_count = channel.csi.stream_count * target.columns
                    measures = self._compute_measures(pixels, labels, result, symbol_count)
                    for key, values in measures.items():
                        scores[key][point_indices, :, draw_index] = values
                    if on_received:
                        for point_index in point_indices:
                            on_received(point_index, draw_index, indices, result.decoded.pictures)
        return scores

    def _group_points(
        self, size: tuple[int, int]
    ) -> dict[tuple[ChannelSettings, int | None], dict[tuple[EvaluationTarget, float], list[int]]]:
        """Group point indices by the channel that they share at all SNRs, then by transmission.

        With perfect CSI, points of different σe² share one transmission.
        """
        groups: dict = defaultdict(lambda: defaultdict(list))
        for index, point in enumerate(self.points):
            target = point.targets[size]
            columns = target.columns if point.channel.fading.is_ofdm else None
            shared_channel = replace(point.channel, snr_db=0)
            groups[shared_channel, columns][target, point.channel.snr_db].append(index)
        return groups

    def _compute_measures(
        self, pixels: Tensor, labels: Tensor | None, result: MeasuredTransmission, symbol_count: int
    ) -> dict[str, np.ndarray | float]:
        received = result.decoded.pictures
        measures: dict[str, np.ndarray | float] = {
            "psnr_db": compute_psnr_db(pixels.numpy(), received.numpy()),
            "outage": result.decoded.outage.numpy(),
            "bandwidth_ratio": symbol_count / pixels[0].numel(),
            "power": np.nan if result.power is None else result.power.numpy().round(4),
            "papr_db": np.nan if result.papr_db is None else result.papr_db.numpy().round(2),
            "ms": 1000 * result.seconds / len(pixels),
        }
        return measures | compute_metrics(self.metrics, pixels, received, self.device, labels)
