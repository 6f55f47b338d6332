"""The keys of result rows. Every key that is not a measure is a setting."""

import difflib
import math
from collections.abc import Iterable
from fractions import Fraction

from hana.errors import InvalidInput
from hana_imaging.reporting.results import PER_IMAGE_KEY, Row

MEASURE_TITLES = {
    "psnr_db": "PSNR (dB)",
    "psnr_no_outage_db": "PSNR without outages (dB)",
    "ms_ssim": "MS-SSIM",
    "ms_ssim_db": "MS-SSIM (dB)",
    "ssimulacra2": "SSIMULACRA2",
    "lpips": "LPIPS",
    "outage_rate": "Outage rate",
    "bandwidth_ratio": "Bandwidth ratio",
    "power": "Power per antenna",
    "papr_db": "PAPR (dB)",
    "ms_per_picture": "Time per image (ms)",
    "outage": "Outage",
    "symbols": "Symbols",
    "pilot_columns": "Pilot columns",
    "latency_ms": "Latency (ms)",
    "encode_ms": "Encoding time (ms)",
    "decode_ms": "Decoding time (ms)",
    "loss": "Training loss",
    "validation_db": "Validation PSNR (dB)",
    "validation_loss": "Validation loss",
}
TITLES = MEASURE_TITLES | {
    "model": "System",
    "csi": "CSI",
    "csi_at": "CSI at",
    "snr_db": "SNR (dB)",
    "sigma_e2": "Estimation error variance σe²",
    "sigma_e": "Estimation error deviation σe",
    "assumed_snr_db": "Assumed SNR (dB)",
    "assumed_sigma_e2": "Assumed σe²",
    "antennas": "Antennas at each end",
    "correlation": "Antenna correlation",
    "rician_k": "Rician K factor",
    "delay_spread_ns": "Delay spread (ns)",
    "speed_kmh": "Speed (km/h)",
    "carrier_ghz": "Carrier (GHz)",
    "csi_delay_ms": "CSI delay (ms)",
    "clip_db": "Clipping level (dB)",
    "carrier_offset": "Carrier offset (cycles per sample)",
    "clock_offset_ppm": "Clock offset (ppm)",
    "delay": "Delay (samples)",
    "seconds": "Time (s)",
    "bits_per_pixel": "Bits per pixel",
}
BUILTIN_METRIC_KEYS = ("ms_ssim", "ms_ssim_db", "ssimulacra2", "lpips")
FUNCTION_SUFFIX = "_function"
"""A user's metric NAME has its function's fingerprint under NAME + this suffix."""
OVERLAY_KEY = "is_overlay"
"""The key that marks in-memory rows of published figures, or of a user's own CSV file."""
SHORT_NAMES = {
    "code_rate": "code rate",
    "snr_db": "SNR",
    "sigma_e2": "σe²",
    "sigma_e": "σe",
    "assumed_snr_db": "assumed SNR",
    "assumed_sigma_e2": "assumed σe²",
}
SUBJECT_KEYS = ("model", "run", "stage")
"""The first of these keys in the rows starts every label, even if its value is constant."""
SELF_DESCRIBING_KEYS = (*SUBJECT_KEYS, "csi", "dataset", "fading")
"""Settings whose values appear in a legend without the key."""
GRID_KEYS = ("snr_db", "sigma_e2", "sigma_e")
"""Settings that plots and tables average over, unless they show them."""
INCIDENTAL_KEYS = ("weights", "tiled", "fingerprint", "seed", "draws", "geometry")
"""Settings that distinguish series only if no other setting does."""
FADING_SPECIFIC_KEYS = ("delay_spread_ns", "speed_kmh", "carrier_ghz", "csi_delay_ms", "matrices")
"""Settings that are null under a fading to which they do not apply."""
NULL_IF_ABSENT_KEYS = ("modulation", "code_rate", "waveform", "propagate")
"""Settings that count as null in files written before the key existed."""
EQUIVALENT_KEY_GROUPS = (
    ("sigma_e2", "sigma_e"),
    ("ratio", "bandwidth_ratio"),
    ("step", "epochs", "seconds"),
)
"""Groups of keys that determine one another, so that showing one shows the others."""


def get_title(key: str) -> str:
    """Return the title of an axis or a column.

    Args:
        key: A key of result rows.
    """
    return TITLES.get(key) or (key[:1].upper() + key[1:]).replace("_", " ")


def format_setting_label(key: str, value: str) -> str:
    """Return a setting's label in a legend, such as "hana" or "pilots 0".

    Args:
        key: The setting.
        value: Its formatted value.
    """
    return value if key in SELF_DESCRIBING_KEYS else f"{SHORT_NAMES.get(key, key)} {value}"


def get_interval_key(measure: str) -> str:
    """Return the key of the half-width of a measure's 95% confidence interval.

    Args:
        measure: The measure's key. For example, "psnr_db" gives "psnr_ci95_db".
    """
    name = measure.removesuffix("_db")
    return f"{name}_ci95{measure.removeprefix(name)}"


def is_measure(key: str, rows: Iterable[Row] = ()) -> bool:
    """Return whether a key holds a measurement rather than a setting.

    Args:
        key: A key of result rows.
        rows: Result rows. A key that has a confidence interval in one of them is a user's metric.
    """
    if key in MEASURE_TITLES or key == PER_IMAGE_KEY or "_ci95" in key:
        return True
    interval_key = get_interval_key(key)
    return any(interval_key in row for row in rows)


def is_function_key(key: str) -> bool:
    """Return whether a key holds the fingerprint of a user's metric.

    Args:
        key: A key of result rows.
    """
    return key.endswith(FUNCTION_SUFFIX)


def list_user_metrics(rows: list[Row]) -> list[str]:
    """Return the keys of the user's metrics, in order of first occurrence.

    Args:
        rows: Result rows.
    """
    return [key.removesuffix(FUNCTION_SUFFIX) for key in list_keys(rows) if is_function_key(key)]


def count_decimal_places(value: float, significant_digits: int) -> int:
    """Return the decimal places that show a number of unknown scale.

    Args:
        value: A finite number.
        significant_digits: The number of digits to show, from the first that is not zero.
    """
    exponent = math.floor(math.log10(abs(value))) if value else 0
    return max(significant_digits - 1 - exponent, 0)


def is_number(value: object) -> bool:
    """Return whether a value is a finite number, which can be plotted or averaged.

    Args:
        value: A value in a result row.
    """
    return isinstance(value, int | float) and math.isfinite(value)


def validate_numbers(row: Row, source: str) -> None:
    """Reject text in a numeric column, which would otherwise be omitted from every mean.

    Args:
        row: A result row.
        source: The file name, for the error message.
    """
    for key in (*MEASURE_TITLES, *GRID_KEYS, "bits_per_pixel", *list_user_metrics([row])):
        if isinstance(row.get(key), str):
            raise InvalidInput(f"{source!r}: {key} is {row[key]!r}, expected a number")


def expand_equivalent_keys(keys: Iterable[str]) -> set[str]:
    """Return `keys` together with their equivalents in `EQUIVALENT_KEY_GROUPS`.

    Args:
        keys: Keys of result rows.
    """
    key_set = set(keys)
    return key_set.union(*(group for group in EQUIVALENT_KEY_GROUPS if key_set & set(group)))


def is_varying(rows: list[Row], key: str) -> bool:
    """Return whether rows differ in a setting. A missing key, as in older files, is ignored.

    Args:
        rows: Result rows.
        key: The setting.
    """
    values = [row.get(key) for row in rows if key in row or key in NULL_IF_ABSENT_KEYS]
    return (
        len(
            {
                format_value(value)
                for value in values
                if value is not None or key not in FADING_SPECIFIC_KEYS
            }
        )
        > 1
    )


def list_keys(rows: list[Row]) -> list[str]:
    """Return the keys that result files can hold, in order of first occurrence.

    Args:
        rows: Result rows.
    """
    all_keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in all_keys if key not in (PER_IMAGE_KEY, OVERLAY_KEY)]


def require_keys(rows: list[Row], keys: Iterable[str]) -> None:
    """Raise `InvalidInput` for a key that no row has.

    Args:
        rows: Result rows.
        keys: The required keys.
    """
    available_keys = list_keys(rows)
    for key in keys:
        if key not in available_keys:
            close_matches = difflib.get_close_matches(key, available_keys, 1)
            hint = (
                f"did you mean {close_matches[0]!r}?"
                if close_matches
                else f"choose from {', '.join(available_keys)}"
            )
            raise InvalidInput(f"no row has the key {key!r}; {hint}")


def format_ratio(ratio: float) -> str:
    """Format a bandwidth ratio as a unit fraction, such as "1/48".

    Three significant digits distinguish 0.0208 from 1/48, but hide the rounding of a frame's
    length.

    Args:
        ratio: A positive ratio.
    """
    return f"1/{float(f'{1 / ratio:.3g}'):g}"


def format_code_rate(rate: float) -> str:
    """Format a code rate as a fraction, such as "2/3". 5G's rates are multiples of 1/2048.

    Args:
        rate: A code rate from 0 to 1.
    """
    return str(Fraction(rate).limit_denominator(2048))


def format_value(value: object) -> str:
    """Format a setting's value as it is displayed, and as `--where` matches it.

    Args:
        value: A value in a result row.
    """
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
