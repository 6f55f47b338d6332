"""The 5G LDPC code, against Sionna's implementation and the code's known thresholds."""

import numpy as np
import pytest
import torch

from hana_models.phy.fec.ldpc import LdpcCode, select_base_graph


@pytest.fixture(scope="module")
def sionna():
    with torch.random.fork_rng([]):
        return pytest.importorskip("sionna.phy.fec.ldpc")


def simulate_qpsk(code, count, snr_db):
    """Return random messages and their codewords' LLRs at an Es/N0 of `snr_db`."""
    rng = np.random.default_rng(0)
    snr = 10 ** (snr_db / 10)
    bits = rng.integers(0, 2, (count, code.k), np.uint8)
    received = 1 - 2.0 * code.encode(bits) + rng.normal(0, snr**-0.5, (count, code.n))
    return bits, (2 * snr * received).astype(np.float32)


def count_block_errors(decoded, bits):
    return int((decoded != bits).any(1).sum())


# Every set of shifts on both graphs, and graph 2's short messages.
@pytest.mark.parametrize(
    ("k", "n", "graph"),
    [(22 * z - 5, 50 * z, 1) for z in (16, 24, 20, 28, 18, 22, 26, 104, 30)]
    + [(10 * z - 3, 45 * z, 2) for z in (128, 96, 80, 112, 72, 88, 104, 120)]
    + [(12, 50, 2), (200, 300, 2), (600, 1000, 2), (8448, 9600, 1)],
)
def test_codewords_match_sionna(sionna, k, n, graph):
    code = LdpcCode(k, n, graph)
    encoder = sionna.LDPC5GEncoder(k, n, bg=f"bg{graph}", device="cpu")
    bits, llrs = simulate_qpsk(code, 2, 12)
    assert np.array_equal(code.encode(bits), encoder(torch.from_numpy(bits).float()))
    assert count_block_errors(code.decode(llrs), bits) == 0


def test_block_errors_do_not_exceed_sionna(sionna):
    code = LdpcCode(3840, 7680, 2)
    bits, llrs = simulate_qpsk(code, 16, 1.1)  # about what a Kodak image takes
    encoder = sionna.LDPC5GEncoder(code.k, code.n, bg="bg2", device="cpu")
    decoder = sionna.LDPC5GDecoder(encoder, device="cpu")
    reference = decoder(torch.from_numpy(-llrs)).numpy()
    decoded = code.decode(llrs)
    assert count_block_errors(decoded, bits) <= count_block_errors(reference, bits) < len(bits)
    is_correct = (reference == bits).all(1)
    assert np.array_equal(decoded[is_correct], reference[is_correct])


@pytest.mark.parametrize(("rate", "snr_db"), [(1 / 2, 0.92), (1 / 5, -4.17), (1 / 10, -7.15)])
def test_waterfall_is_within_1_db_of_capacity(rate, snr_db):
    code = LdpcCode(3840, round(3840 / rate), 2)  # at 1/10, every bit is sent twice
    bits, llrs = simulate_qpsk(code, 12, snr_db)
    assert count_block_errors(code.decode(llrs), bits) <= 1
    bits, llrs = simulate_qpsk(code, 4, snr_db - 1)
    assert count_block_errors(code.decode(llrs), bits) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 1e-42, np.nan, np.inf, -np.inf])
def test_decode_accepts_degenerate_llrs(value):
    decoded = LdpcCode(100, 300, 2).decode(np.full((2, 300), value, np.float32))
    assert decoded.shape == (2, 100) and decoded.max() <= 1


def test_base_graph_selection_and_size_limit():
    choices = [
        select_base_graph(*arguments) for arguments in [(292, 0.9), (3824, 0.67), (9000, 0.25)]
    ]
    assert choices == [2, 2, 2] and select_base_graph(3825, 0.5) == select_base_graph(300, 0.7) == 1
    with pytest.raises(ValueError, match="k is 3841, expected 1 to 3840"):
        LdpcCode(3841, 9000, 2)
