"""Channel settings from keyword arguments: one channel, or every combination of listed values."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import product
from typing import Any

from hana.errors import InvalidInput, TooLarge
from hana.settings import (
    MOBILITY_FIELDS,
    ChannelSettings,
    Fading,
    require_type,
    resolve_error_variance,
)

MAX_GRID_POINTS = 100_000
"""The maximum number of channels in a grid. At 0.1 s each, one image already takes hours."""
_FADING_KEYS = {field.name for field in fields(Fading)} - {"model", "matrices", "digest"}
_FIELD_NAMES = _FADING_KEYS | {field.name for field in fields(ChannelSettings)}
_FIELDS_BY_COLUMN = {"sigma_e2": "error_variance", "assumed_sigma_e2": "assumed_error_variance"}
_OPTION_NAMES = _FIELD_NAMES | {"sigma_e", "correlation", *_FIELDS_BY_COLUMN}
_INNERMOST_AXES = ("sigma_e", "sigma_e2", "error_variance", "snr_db")


def settings_of(**options: Any) -> ChannelSettings:
    """Build the settings of one channel from keyword arguments.

    Args:
        **options: The fields of ChannelSettings and the numeric fields of Fading. `fading` is a
            Fading or a fading model's name. The result column names `sigma_e`, `sigma_e2`,
            `assumed_sigma_e2` and `correlation` (of both arrays) are also accepted. None selects
            the default.

    Raises:
        InvalidInput: An option is unknown, out of range or in conflict with another.
    """
    if unknown_keys := options.keys() - _OPTION_NAMES:
        choices = ", ".join(sorted(_OPTION_NAMES))
        raise InvalidInput(f"unknown channel setting {min(unknown_keys)!r}; choose from {choices}")
    values = {key: value for key, value in options.items() if value is not None}
    for column, key in _FIELDS_BY_COLUMN.items():
        if column in values:
            if key in values:
                raise InvalidInput(f"give {column} or {key}, not both")
            values[key] = values.pop(column)
    if "correlation" in values:
        values = (
            dict.fromkeys(("tx_correlation", "rx_correlation"), values.pop("correlation")) | values
        )
    variance = resolve_error_variance(
        values.pop("sigma_e", None), values.pop("error_variance", None)
    )
    fading = values.pop("fading", Fading.model)
    require_type("the fading", fading, str | Fading, "a Fading or a model's name")
    if isinstance(fading, str):
        fading = Fading(model=fading)
    if changes := {key: values.pop(key) for key in _FADING_KEYS & values.keys()}:
        fading = replace(fading, **changes)
    return ChannelSettings(error_variance=variance, fading=fading, **values)


def build_grid(**options: Any) -> list[ChannelSettings]:
    """Build the settings of every combination of values. The SNR varies fastest, then σe².

    If flat and 3GPP fading models are listed together, the flat ones ignore the mobility settings
    and the CSI delay. If awgn is listed with another model, it ignores `csi_at`.

    Args:
        **options: The options of `settings_of`, each a single value or a list.

    Raises:
        TooLarge: The grid has more than MAX_GRID_POINTS channels.
    """
    keys = [key for key in options if key not in _INNERMOST_AXES]
    keys += [key for key in _INNERMOST_AXES if key in options]
    axes = [convert_to_list(key, options[key]) for key in keys]
    if (point_count := math.prod(map(len, axes))) > MAX_GRID_POINTS:
        raise TooLarge(f"a grid of {point_count} channels is past the limit of {MAX_GRID_POINTS}")
    grid = [dict(zip(keys, point, strict=True)) for point in product(*axes)]
    ignored_keys = [
        _get_ignored_keys(settings_of(fading=point.get("fading")).fading) for point in grid
    ]
    if len(set(ignored_keys)) == 1:
        return [settings_of(**point) for point in grid]
    rejected_keys = frozenset.intersection(*ignored_keys)  # no listed model uses them
    mixed_grid = (
        point | dict.fromkeys(point_keys - rejected_keys)
        for point, point_keys in zip(grid, ignored_keys, strict=True)
    )
    return list(dict.fromkeys(settings_of(**point) for point in mixed_grid))


def _get_ignored_keys(fading: Fading) -> frozenset[str]:
    """Return the options that do not apply to a fading model."""
    ofdm_keys = frozenset(() if fading.is_ofdm else (*MOBILITY_FIELDS, "csi_delay_ms"))
    return ofdm_keys | {"csi_at"} if fading.model == "awgn" else ofdm_keys


def convert_to_list(key: str, value: Any) -> list[Any]:
    """Convert a scalar or an iterable to a non-empty list.

    Args:
        key: The option's name, for the error message.
        value: A scalar, string, iterable, array or tensor.
    """
    if hasattr(value, "tolist"):  # arrays and tensors, including zero-dimensional ones
        value = value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    if not (values := list(value)):
        raise InvalidInput(f"the list for {key} is empty; expected at least one value")
    return values
