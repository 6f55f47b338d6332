"""Seeded property tests of tensor serialization."""

import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hana.errors import InvalidInput
from hana.serialization import deserialize_array, serialize_array
from hana.v1 import common_pb2

seeds = st.integers(0, 2**32)


@given(st.sampled_from([np.float32, np.complex64, np.uint8]), arrays.array_shapes(), seeds)
def test_tensors_round_trip(dtype, shape, seed):
    array = (200 * np.random.default_rng(seed).random(shape)).astype(dtype).T
    message = common_pb2.Tensor.FromString(serialize_array(array).SerializeToString())
    assert np.array_equal(deserialize_array(message, "t", dtype, array.shape), array)


@given(
    st.integers(0, 4),
    st.lists(st.sampled_from([0, 1, 2, 3, 2**32 - 1]), max_size=4),
    st.binary(max_size=32),
)
def test_tensor_message_is_rejected_or_decoded_exactly(dtype, shape, data):
    try:
        array = deserialize_array(
            common_pb2.Tensor(dtype=dtype, shape=shape, data=data), "t", np.float32, [None] * 2
        )
    except InvalidInput as error:
        assert re.search(r"tensor '?t\b", str(error))
    else:
        assert array.tobytes() == data and np.isfinite(array).all()
