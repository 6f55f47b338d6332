"""The number of photographs that `send_many` puts in one call."""

from dataclasses import fields
from unittest import mock

import pytest

from hana.settings import CodecSettings
from hana_client import Client, Request, Result

PHOTO_BYTES = bytes(600_000)


def get_call_sizes(models, latency_ms):
    """Send one photograph per model name to a mock link that takes `latency_ms` for each."""
    call_sizes = []

    def send_batch(batch, _timeout_s):
        call_sizes.append(len(batch))
        values = {field.name: None for field in fields(Result)}
        return [Result(**values | {"latency_ms": latency_ms * len(batch)})] * len(batch)

    with Client() as client, mock.patch.object(client, "_send_batch", send_batch):
        requests = [Request(PHOTO_BYTES, codec=CodecSettings(model)) for model in models]
        assert len(list(client.send_many(requests))) == len(models)
    return call_sizes


@pytest.mark.parametrize(("latency_ms", "expected_size"), [(5, 13), (90, 5), (3000, 1)])
def test_call_size_follows_link_throughput(latency_ms, expected_size):
    assert max(get_call_sizes(["a"] * 40, latency_ms)) == expected_size


def test_throughput_of_one_model_does_not_apply_to_others():
    call_sizes = get_call_sizes(["a"] * 8 + list("bcdefghijk"), 5)
    assert call_sizes.count(1) >= 10
