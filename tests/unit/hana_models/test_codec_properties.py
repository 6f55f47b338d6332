"""Seeded property tests of the photo codec's frames."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hana.settings import Fading
from hana_channel.mimo import Channel, mean_power
from hana_models.codec import Codec
from hana_models.inference import decode_pixels, encode_pixels

seeds = st.integers(0, 2**32)


@given(
    st.sampled_from(["hana-plus", "hana-plus-large"]),
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.tuples(st.integers(1, 64), st.integers(1, 64)),
    st.floats(-40, 100),
    st.sampled_from([0, 1e-9, 0.01, 0.1, 1, 100]),
    st.floats(0.0001, 0.5),
    st.sampled_from([0, 1, 255]),
    seeds,
)
def test_every_frame_has_the_planned_size_and_unit_power_and_decodes(
    codecs, model, size, array, snr_db, variance, ratio, contrast, seed
):
    pixels = torch.from_numpy(
        np.random.default_rng(seed).integers(contrast + 1, size=(1, *size, 3), dtype=np.uint8)
    )
    channel = Channel.draw([seed], snr_db, variance, Fading(*array))
    codec = Codec.from_scheme(codecs[model].get_loaded_model("photos").scheme)
    plan = codec.plan(*size, *array, ratio)
    x, _ = encode_pixels(codec, pixels, channel.csi, plan)
    assert x.shape == (1, array[0], plan.layout.columns)
    assert float(mean_power(x)) == pytest.approx(1, rel=1e-3)
    with torch.inference_mode():
        z_hat = channel.carry(channel.csi.v.mH @ x)
        assert plan.weights.scheme.decode(z_hat, channel.csi, plan.layout).pictures.isfinite().all()
    assert decode_pixels(codec, channel.propagate(x), channel.csi, plan)[0].shape == pixels.shape
