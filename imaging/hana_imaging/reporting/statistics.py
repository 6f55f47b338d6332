"""Means over result rows, paired differences, and their 95% confidence intervals.

The image is the sampling unit: its scores are first averaged over draws and rows, since these share
the image and are not independent. The interval is Student's t interval over images.
"""

import math
import warnings
from statistics import fmean
from typing import NamedTuple

import numpy as np

from hana.errors import InvalidInput
from hana_imaging.reporting.keys import get_interval_key, is_number
from hana_imaging.reporting.results import PER_IMAGE_KEY, SCORES_SUFFIX, Row


class Estimate(NamedTuple):
    """A mean, and the half-width of its 95% confidence interval if that is known."""

    mean: float
    ci95: float | None = None


def estimate_image_mean(scores: np.ndarray) -> Estimate:
    """Estimate the mean over images. A single image has no confidence interval.

    Args:
        scores: One score per image, [images].
    """
    with warnings.catch_warnings():  # the import is slow, and adds a filter
        from scipy.special import stdtrit

    image_count = len(scores)
    if image_count < 2:
        return Estimate(float(scores.mean()))
    half_width = stdtrit(image_count - 1, 0.975) * scores.std(ddof=1) / math.sqrt(image_count)
    return Estimate(float(scores.mean()), float(half_width))


def estimate_row_mean(rows: list[Row], key: str) -> Estimate | None:
    """Estimate the mean of a measure over rows, or return None if no row has a number for it.

    Without per-image scores, the interval is the mean of the rows' intervals, which is
    conservative.

    Args:
        rows: Result rows.
        key: The measure.
    """
    rows = [row for row in rows if is_number(row.get(key))]
    if not rows:
        return None
    if key == "psnr_no_outage_db":  # weight each row by its fraction of non-outages
        weights = [max(1 - row.get("outage_rate", 0), 1e-9) for row in rows]
        return Estimate(fmean([row[key] for row in rows], weights))
    mean = fmean(row[key] for row in rows)
    half_widths = [row.get(get_interval_key(key)) for row in rows]
    if not all(map(is_number, half_widths)):
        return Estimate(mean)
    if _have_image_scores(rows, key) and _have_same_images(rows):
        return Estimate(mean, estimate_image_mean(_average_image_scores(rows, key)).ci95)
    return Estimate(mean, fmean(row[get_interval_key(key)] for row in rows))


def estimate_paired_difference(
    rows: list[Row], reference_rows: list[Row], key: str
) -> Estimate | None:
    """Estimate a difference of means, paired by image if the measure has confidence intervals.

    Args:
        rows: The rows of the minuend.
        reference_rows: The rows of the subtrahend.
        key: The measure.

    Returns:
        The difference, or None if either side has no number for `key`.

    Raises:
        InvalidInput: If per-image scores are missing, or the images differ.
    """
    estimate = estimate_row_mean(rows, key)
    reference = estimate_row_mean(reference_rows, key)
    if estimate is None or reference is None:
        return None
    names = f"{rows[0].get('model')!r} and {reference_rows[0].get('model')!r}"
    all_rows = rows + reference_rows
    if not all(PER_IMAGE_KEY in row for row in all_rows):
        raise InvalidInput(
            f"pairing {names} needs the {SCORES_SUFFIX} file that 'eval' writes beside each result"
        )
    if not _have_same_images(all_rows):
        raise InvalidInput(f"{names} were scored on different images, so they cannot be paired")
    if not (_have_image_scores(all_rows, key) and all(is_number(row.get(key)) for row in all_rows)):
        return Estimate(estimate.mean - reference.mean)
    return estimate_image_mean(
        _average_image_scores(rows, key) - _average_image_scores(reference_rows, key)
    )


def _have_image_scores(rows: list[Row], key: str) -> bool:
    return all(key in row.get(PER_IMAGE_KEY, ()) and get_interval_key(key) in row for row in rows)


def _have_same_images(rows: list[Row]) -> bool:
    return len({row.get("data") for row in rows}) == 1


def _average_image_scores(rows: list[Row], key: str) -> np.ndarray:
    return np.mean([row[PER_IMAGE_KEY][key] for row in rows], 0)
