"""Our LDPC decoder against Sionna's, on about the bits of a Kodak image."""

import functools

import numpy as np
import torch
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder

from common import measure_medians, parse_arguments
from hana_models.phy.fec.ldpc import LdpcCode

CODEWORDS = 16
SNR_DB = (1.1, 2.0)
"""Es/N0 on QPSK: at the foot of the waterfall, where codewords take longest, and clear of it."""


def main() -> None:
    parse_arguments(__doc__)
    code = LdpcCode(3840, 7680, 2)
    random = np.random.default_rng(0)
    decoder = LDPC5GDecoder(LDPC5GEncoder(code.k, code.n, bg="bg2", device="cpu"), device="cpu")
    signs = 1 - 2.0 * code.encode(random.integers(0, 2, (CODEWORDS, code.k), np.uint8))
    for snr_db in SNR_DB:
        snr = 10 ** (snr_db / 10)
        llrs = (2 * snr * random.normal(signs, snr**-0.5)).astype(np.float32)
        our_seconds, sionna_seconds = measure_medians(
            5,
            functools.partial(code.decode, llrs),
            functools.partial(decoder, torch.from_numpy(-llrs)),
        )
        print(
            f"{snr_db} dB: {1000 * our_seconds:.1f} ms, "
            f"{sionna_seconds / our_seconds:.1f} x as fast as Sionna's"
        )


if __name__ == "__main__":
    main()
