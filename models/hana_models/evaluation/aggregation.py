"""Aggregation of per-image scores into result rows and their summary."""

import math
from collections import defaultdict

import numpy as np

from hana_imaging.reporting.keys import GRID_KEYS, count_decimal_places, get_interval_key
from hana_imaging.reporting.results import Row
from hana_imaging.reporting.statistics import estimate_image_mean
from hana_models.evaluation.job import EvaluationJob, Scores

DECIMAL_PLACES = {"psnr_db": 4, "ms_ssim": 5, "ms_ssim_db": 4, "ssimulacra2": 3, "lpips": 5}
"""The decimal places of the quality measures, in the order of their columns."""
USER_METRIC_DIGITS = 6
"""The significant digits of a user's metric, whose scale is unknown."""


def build_rows(job: EvaluationJob, scores: Scores) -> list[Row]:
    """Build one result row for each point of a job.

    Args:
        job: The job that was scored.
        scores: Its scores on all images.
    """
    return [
        point.settings | _compute_statistics(job, scores, [index])
        for index, point in enumerate(job.points)
    ]


def build_summary(job: EvaluationJob, scores: Scores) -> list[Row]:
    """Build one entry for each system and setting, averaged over SNRs and estimation errors.

    Each has its paired difference from the first system under the same requested settings. Where
    default ratios leave several candidates, the one with the same ratio is the reference.

    Args:
        job: The job that was scored.
        scores: Its scores on all images.
    """
    groups = defaultdict(list)
    for index, point in enumerate(job.points):
        group_key = tuple(item for item in point.settings.items() if item[0] not in GRID_KEYS)
        groups[group_key].append(index)
    entries = [
        dict(settings) | _compute_statistics(job, scores, point_indices)
        for settings, point_indices in groups.items()
    ]
    image_means = {
        key: [scores[key][point_indices].mean((0, 2), float) for point_indices in groups.values()]
        for key in ("psnr_db", *job.metrics)
    }
    requests = [
        {request for index in point_indices for request in job.points[index].request_indices}
        for point_indices in groups.values()
    ]
    first_model = entries[0]["model"]
    references = [index for index, entry in enumerate(entries) if entry["model"] == first_model]
    for index, entry in enumerate(entries):
        if entry["model"] == first_model:
            continue
        candidates = [other for other in references if requests[other] & requests[index]]
        same_ratio = [other for other in candidates if entries[other]["ratio"] == entry["ratio"]]
        reference = (same_ratio or candidates)[0]
        entry |= {
            "against": first_model,
            "against_bandwidth_ratio": entries[reference]["bandwidth_ratio"],
        }
        for key, means in image_means.items():
            difference = _summarize_scores(key, means[index] - means[reference])
            entry |= {f"difference_{name}": value for name, value in difference.items()}
    return entries


def _summarize_scores(key: str, image_scores: np.ndarray) -> Row:
    """Return the rounded mean of one score per image, and its interval, by their keys."""
    mean, ci95 = estimate_image_mean(image_scores)
    decimal_places = DECIMAL_PLACES.get(key) or count_decimal_places(
        max(abs(mean), ci95 or 0), USER_METRIC_DIGITS
    )
    return {
        key: _round_optional(mean, decimal_places),
        get_interval_key(key): _round_optional(ci95, decimal_places),
    }


def _compute_statistics(job: EvaluationJob, scores: Scores, point_indices: list[int]) -> Row:
    """Compute the means over the given points, and over their images and draws."""
    selected_scores = {key: values[point_indices].astype(float) for key, values in scores.items()}
    row: Row = {"bandwidth_ratio": _round_optional(selected_scores["bandwidth_ratio"].mean(), 8)}
    for key in dict.fromkeys([*DECIMAL_PLACES, *job.metrics]):
        if key in selected_scores:
            row |= _summarize_scores(key, selected_scores[key].mean((0, 2)))
    no_outage_psnr_db = selected_scores["psnr_db"][selected_scores["outage"] == 0]
    return row | {
        "ms_ssim": row.get("ms_ssim"),
        "outage_rate": _round_optional(selected_scores["outage"].mean(), 8),
        "psnr_no_outage_db": _round_optional(no_outage_psnr_db.mean(), 4)
        if no_outage_psnr_db.size
        else None,
        "power": _round_optional(selected_scores["power"].mean(), 4),
        "papr_db": _round_optional(selected_scores["papr_db"].mean(), 2),
        # The median excludes the first batch's warm-up time.
        "ms_per_picture": _round_optional(np.median(selected_scores["ms"]), 4),
    }


def _round_optional(value: float | np.floating | None, decimal_places: int) -> float | None:
    return None if value is None or math.isnan(value) else round(float(value), decimal_places)
