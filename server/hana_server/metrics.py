"""The transmitter's per-image Prometheus metrics, whose labels have a small, fixed cardinality."""

from bisect import bisect_right
from itertools import product

from prometheus_client import Counter, Gauge, Histogram

from hana.service.observability import STATUS_NAMES
from hana.settings import ChannelSettings

SNR_BAND_EDGES_DB = (-3, 3, 9, 15)
SNR_BAND_LABELS = ("below -3", "-3 to 3", "3 to 9", "9 to 15", "15 and above")
ERROR_BAND_EDGES = (1e-12, 0.03, 0.08)
ERROR_BAND_LABELS = ("0", "0 to 0.03", "0.03 to 0.08", "0.08 and above")

PSNR_HISTOGRAM = Histogram(
    "hana_psnr_db",
    "The PSNR of each image sent, by bands of SNR in dB and of estimation error variance.",
    ["model", "snr_band", "error_band"],
    buckets=(10, 15, *range(18, 42, 2), 45, 50, 60, 100),
)
LAST_PSNR_GAUGE = Gauge("hana_last_psnr_db", "The PSNR of the latest image.", ["model"])
OUTAGE_COUNTER = Counter("hana_outages", "Images whose header failed its CRC.")
IMAGE_COUNTER = Counter("hana_pictures", "Images submitted, by status.", ["code"])


def initialize_metric_series(model: str) -> None:
    """Export each series at zero, or Prometheus's rate() would miss its first image.

    Args:
        model: The name of a served model.
    """
    for status in STATUS_NAMES:
        IMAGE_COUNTER.labels(status)
    for bands in product(SNR_BAND_LABELS, ERROR_BAND_LABELS):
        PSNR_HISTOGRAM.labels(model, *bands)


def record_image_quality(
    model: str, settings: ChannelSettings, psnr_db: float, outage: bool
) -> None:
    """Record the quality of a received image.

    Args:
        model: The name of a served model. Client input would make the label set unbounded.
        settings: The channel settings, which select the SNR and error bands.
        psnr_db: The image's PSNR.
        outage: Whether the header failed its CRC.
    """
    snr_band = SNR_BAND_LABELS[bisect_right(SNR_BAND_EDGES_DB, settings.snr_db)]
    error_band = ERROR_BAND_LABELS[bisect_right(ERROR_BAND_EDGES, settings.error_variance)]
    PSNR_HISTOGRAM.labels(model, snr_band, error_band).observe(psnr_db)
    LAST_PSNR_GAUGE.labels(model).set(psnr_db)
    OUTAGE_COUNTER.inc(outage)


def record_image_status(status: str) -> None:
    """Count a submitted image.

    Args:
        status: The name of the gRPC status that it ended with.
    """
    IMAGE_COUNTER.labels(status).inc()
