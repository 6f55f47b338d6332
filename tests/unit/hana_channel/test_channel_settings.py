"""Channel settings: flags, keyword arguments and serialization."""

import json
import pickle

import numpy as np
import pytest

from channel_helpers import parse_channel_flags
from hana.cli.link_flags import (
    parse_channel_args,
    parse_channel_grid_args,
    parse_ratio,
)
from hana.errors import InvalidInput, TooLarge, UsageError
from hana.grid import build_grid, settings_of
from hana.serialization import deserialize_channel_settings, serialize_channel_settings
from hana.settings import ChannelSettings, CodecSettings, Fading


def test_every_flag_is_serialized_and_reported():
    flags = (
        "--snr 3 --sigma-e 0.05 --fading CDL-C --antennas 8x2 --delay-spread 300 --speed 0 "
        "--carrier 28 --csi-delay 5 --feedback-bits 4 --clip-db 0 --assume-snr 0 "
        "--assume-sigma-e2 0"
    )
    settings = parse_channel_args(parse_channel_flags(flags), seed=0)
    assert deserialize_channel_settings(serialize_channel_settings(settings)) == settings
    assert {key: value for key, value in settings.to_dict().items() if value is not None} == {
        **{"snr_db": 3, "sigma_e": 0.05, "sigma_e2": 0.0025, "fading": "8x2 cdl-c", "antennas": 2},
        **{"correlation": 0, "rician_k": 0, "geometry": "2x2x2 to 1x1x2", "no_csi": False},
        **{"delay_spread_ns": 300, "speed_kmh": 0, "carrier_ghz": 28, "csi_delay_ms": 5},
        "csi_at": "both",
        **{"feedback_bits": 4, "clip_db": 0, "assumed_snr_db": 0, "assumed_sigma_e2": 0},
    }
    assert deserialize_channel_settings(
        serialize_channel_settings(parse_channel_args(parse_channel_flags("--no-csi")))
    ).no_csi
    assert (
        parse_channel_args(parse_channel_flags(""))
        == parse_channel_args(parse_channel_flags("", has_noise_flags=False))
        == ChannelSettings()
    )


def test_grid_is_the_cartesian_product_with_snr_varying_fastest():
    assert len(parse_channel_grid_args(parse_channel_flags("", is_grid=True))) == 15
    args = parse_channel_flags(
        "--snr 0 5 --sigma-e2 0 --speed 3 30 --fading tdl-a cdl-b", is_grid=True
    )
    grid = parse_channel_grid_args(args)
    assert len(set(grid)) == 8
    assert [item.snr_db for item in grid[:3]] == [0, 5, 0]
    assert set(grid) == set(
        build_grid(snr_db=np.array([0, 5]), fading=["tdl-a", "cdl-b"], speed_kmh=(3, 30))
    )
    mixed = build_grid(fading=["awgn", "cdl-a"], csi_delay_ms=[1, 5])
    assert [item.to_dict()["csi_delay_ms"] for item in mixed] == [None, 1, 5]
    listed = parse_channel_grid_args(
        parse_channel_flags("--snr 10 --sigma-e 0 --correlation 0 0.5", is_grid=True)
    )
    assert listed == build_grid(correlation=[0, 0.5]) and listed[1].fading.rx_correlation == 0.5
    with pytest.raises(TooLarge):
        build_grid(snr_db=[0] * 1000, clip_db=[1] * 1000)


def test_unspecified_array_takes_the_default_after_serialization():
    for flags, antennas in (("", 8), ("--correlation 0.5", 8), ("--antennas 16x16", 16)):
        sent = deserialize_channel_settings(
            serialize_channel_settings(parse_channel_args(parse_channel_flags(flags)))
        )
        assert pickle.loads(pickle.dumps(sent)).fading.with_default_array(8, 8).n_tx == antennas


@pytest.mark.parametrize(
    "flags",
    [
        "--speed 30",
        "--csi-delay 1",
        "--fading tdl-f",
        "--fading cdl-a --correlation 0.5",
        "--fading tdl-d --rician-k 2",
        "--fading tdl-d --correlation 0.5",
        "--no-csi --feedback-bits 2",
        "--no-csi --assume-sigma-e2 0",
        "--feedback-bits 0",
        "--clip-db nan",
        "--antennas 0x1",
        "--matrices-axes rx,tx",
        "--keep-path-loss",
    ],
)
def test_invalid_or_ineffective_flags_are_rejected(flags):
    with pytest.raises(UsageError):
        parse_channel_args(parse_channel_flags(flags))


def test_huge_ratio_is_rejected():
    assert parse_ratio("1/48") == 1 / 48
    with pytest.raises(InvalidInput, match="ratio"):
        CodecSettings(ratio=parse_ratio("1e999999999"))


@pytest.mark.parametrize(
    "options",
    [
        *({"snr_db": value} for value in ("5", True, 1j, [5], 10**400)),
        *({"seed": value} for value in (1.5, "1", -1)),
        *({"fading": value} for value in (4, "rice")),
        {"sigma_e": "0.1"},
        {"sigma_e2": ""},
        {"sigma_e": 0.1, "sigma_e2": 0.1},
        {"no_csi": "no"},
        {"n_tx": 4.0},
        {"snr": 5},
    ],
)
def test_settings_of_rejects_invalid_values(options):
    with pytest.raises(InvalidInput):
        settings_of(**options)


def test_settings_constructors_reject_wrong_types():
    for settings_type, options in (
        (CodecSettings, {"model": None}),
        (CodecSettings, {"ratio": "1/48"}),
        (CodecSettings, {"pilots": 16.5}),
        (ChannelSettings, {"snr_db": None}),
        (Fading, {"matrices": [[[1]]]}),
    ):
        with pytest.raises(InvalidInput):
            settings_type(**options)


def test_numpy_scalars_are_converted_to_python_types():
    settings = settings_of(
        snr_db=np.float32(5), sigma_e=np.float16(0.5), seed=np.uint64(3), n_tx=np.int8(4),
        no_csi=np.True_,
    )  # fmt: skip
    expected_settings = ChannelSettings(5, 0.25, 3, Fading(4), no_csi=True)
    assert repr(settings) == repr(expected_settings) and json.dumps(settings.to_dict())
