"""Validation of the arguments of `Channel` and `Csi`."""

import pytest
import torch

from channel_helpers import sample_normal
from hana.errors import InvalidInput
from hana.settings import ChannelSettings
from hana_channel import Channel, Csi
from hana_channel.mimo import combine


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (lambda: Csi.from_estimate(sample_normal(4, 4), 0), "shape"),
        (lambda: Csi.from_estimate(torch.ones(1, 4, 4), 0), "dtype"),
        (lambda: Csi.from_estimate([[1j]], 0), "tensor"),
        (lambda: Csi.from_estimate(sample_normal(1, 65, 4), 0), "antennas"),
        (lambda: Csi.from_estimate(sample_normal(1, 4, 4) * torch.nan, 0), "NaN"),
        (lambda: Csi.from_estimate(sample_normal(1, 4, 4), "5"), "snr_db"),
        (lambda: Csi.from_estimate(sample_normal(1, 4, 4), float("nan")), "snr_db"),
        (lambda: Csi.from_estimate(sample_normal(1, 4, 4), 0, -1), "error_variance"),
        (lambda: Channel.draw([0], [1, 2]), "snr_db"),
        (lambda: Channel.draw([0], None), "snr_db"),
        (lambda: Channel.draw(0), "seeds"),
        (lambda: Channel.draw([]), "seeds"),
        (lambda: Channel.draw([1.5]), "seed"),
        (lambda: Channel.draw([-1]), "seed"),
        (lambda: Channel.draw([0], clip=3), "clip_db"),
        (lambda: Channel.draw([0], fading="cdl-c"), "columns"),
        (
            lambda: Channel.from_settings(ChannelSettings(), [0]).propagate(sample_normal(1, 4, 8)),
            "shape",
        ),
        (lambda: Channel.draw([0]).propagate(torch.ones(1, 16, 8)), "dtype"),
        (lambda: Channel.draw([0]).propagate(sample_normal(1, 16, 8).to("meta")), "device"),
        (lambda: Channel.draw([0]).carry(sample_normal(1, 4, 8)), "z_c must have shape"),
        (
            lambda: combine(sample_normal(2, 16, 8), Channel.draw([0, 1, 2]).csi),
            "y must have shape",
        ),
    ],
)
def test_invalid_input_error_names_the_parameter(call, expected_text):
    with pytest.raises(InvalidInput, match=expected_text):
        call()
