"""The header packet and its repeat-accumulate code, at the SINRs they are loaded for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hana_models.phy.fec.repeat_accumulate import decode_codeword, decode_codewords, encode_codeword
from hana_models.phy.hybrid.header_packet import (
    REQUIRED_SINR,
    HeaderBitLoading,
    HeaderModem,
    HeaderPacketCodec,
)
from hana_models.phy.modulation import demodulate_pam, modulate_pam

seeds = st.integers(0, 2**32)


def sample_complex_normal(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


@pytest.mark.parametrize("bits", range(1, 6))
def test_repeat_accumulate_threshold_matches_required_sinr(bits):
    rng = np.random.default_rng(bits)
    data = rng.integers(2, size=3960, dtype=np.uint8)
    indices = rng.permutation(7920)
    sent = modulate_pam(encode_codeword(data)[indices].reshape(-1, bits))

    def is_decoded(noise):
        received = sent + rng.normal(0, (noise / 2) ** 0.5, len(sent))
        llrs = np.empty(7920, "f4")
        llrs[indices] = demodulate_pam(received, noise, bits).ravel()
        return decode_codeword(llrs, lambda decoded: (decoded == data).all()) is not None

    assert is_decoded(0.93 / REQUIRED_SINR[bits - 1]) and not is_decoded(
        1.5 / REQUIRED_SINR[bits - 1]
    )


def test_codewords_of_different_lengths_decode_together():
    """The batch spans several groups. The last two are not codewords of a packet."""
    rng = np.random.default_rng(0)
    packets = [rng.integers(2, size=size, dtype=np.uint8) for size in (64, 5000, 400, 808, 72)]
    llrs = [
        np.float32(4 * rng.normal(1 - 2.0 * codeword, 0.7))
        for codeword in map(encode_codeword, packets)
    ]
    llrs += [np.zeros(200, "f4"), np.full(200, np.inf, "f4")]

    def accept(bits):
        return any(np.array_equal(bits, packet) for packet in packets)

    decoded = decode_codewords(llrs, accept)
    assert all(map(np.array_equal, decoded[:5], packets, strict=True))
    assert decoded[5:] == [None, None]


@given(st.binary(max_size=200), st.integers(1, 3), st.integers(1, 64), st.floats(-8, 45), seeds)
def test_header_packet_decodes_at_loaded_sinr(payload, blocks, streams, top_db, seed):
    sinr = np.tile(10 ** (np.linspace(top_db, top_db - 15, streams) / 10), (blocks, 1))
    loading = HeaderBitLoading.from_sinr(sinr / 2)
    header_codec = HeaderPacketCodec(
        loading, max_length=int(2000 / loading.bits_per_channel_use) + 2
    )
    modem = HeaderModem([header_codec], np.array([0]))
    [sent] = modem.modulate_payloads([payload])
    assert (
        sent.shape[2] == header_codec.get_packet_length(len(payload))
        and len(payload) <= header_codec.payload_capacity_bytes
    )
    assert loading.powers.mean() == pytest.approx(1)
    sent = np.pad(
        sent, ((0, 0), (0, 0), (0, header_codec.max_length - sent.shape[2])), constant_values=1
    )
    noise = (
        sample_complex_normal(np.random.default_rng(seed), *sent.shape) / np.sqrt(sinr)[..., None]
    )
    assert modem.demodulate_payloads((sent + noise)[None], 1 / sinr[None]) == [payload]
    assert modem.demodulate_payloads(1e4 * noise[None], 1 / sinr[None]) == [None]


def test_batch_mixes_loadings_lengths_and_lost_packets():
    rng = np.random.default_rng(0)
    sinr = 10 ** ((np.array([-8, 30, 5, 12])[:, None, None] - np.arange(4)) / 10)
    loadings = [HeaderBitLoading.from_sinr(frame_sinr / 2) for frame_sinr in sinr]
    codecs = [HeaderPacketCodec(x, int(4000 / x.bits_per_channel_use)) for x in loadings]
    payloads = [rng.bytes(size) for size in (20, 400, 100, 0)]
    first_columns = np.array([3, 0, 9, 40])
    modem = HeaderModem(codecs, first_columns)
    sent = modem.modulate_payloads(payloads)
    for codec, payload, start, symbols in zip(codecs, payloads, first_columns, sent, strict=True):
        [alone] = HeaderModem([codec], np.array([0])).modulate_payloads([payload])
        assert np.array_equal(symbols[..., start : start + alone.shape[2]], alone)
    sent = np.pad(sent, ((0, 0), (0, 0), (0, 0), (0, modem.max_end - sent.shape[3])))
    sent[2] = 0
    received = sent + sample_complex_normal(rng, *sent.shape) / np.sqrt(sinr)[..., None]
    assert modem.demodulate_payloads(received, 1 / sinr) == [*payloads[:2], None, payloads[3]]
