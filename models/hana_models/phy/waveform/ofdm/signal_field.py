"""The signal field: 64 bytes under a CRC-32, a rate-1/2 code and about five repeats, on QPSK."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np

from hana_models.phy.fec.crc import Crc
from hana_models.phy.fec.repeat_accumulate import decode_codeword, encode_codeword
from hana_models.phy.modulation import demodulate_pam
from hana_models.phy.sequences import SequenceId
from hana_models.phy.waveform.ofdm.numerology import (
    DATA_PER_GROUP,
    WAVEFORM_REVISION,
    generate_qpsk,
    modulate_qpsk,
)

METADATA_BYTES = 54
_BODY = struct.Struct(f"<BBI{METADATA_BYTES}s")
_CRC = Crc(4, "little")
_SYMBOL_COUNT = 8 * (_BODY.size + _CRC.byte_count)  # one QPSK symbol for each bit, at rate 1/2
_MAX_SYMBOL_SNR = 10.0  # beyond it the decoder's tanh saturates, and could not overrule an error


@dataclass(frozen=True)
class SignalField:
    """What a frame says of itself.

    Attributes:
        n_tx: The number of transmit antennas.
        column_count: d, the number of payload symbols on each antenna.
        metadata: Up to METADATA_BYTES for the layer above. It arrives padded with zeros.
        revision: The WAVEFORM_REVISION of the transmitter.
    """

    n_tx: int
    column_count: int
    metadata: bytes
    revision: int = WAVEFORM_REVISION

    def modulate(self) -> np.ndarray:
        """Return the data cells of the field's group, complex64 [DATA_PER_GROUP]."""
        body = _BODY.pack(self.revision, self.n_tx, self.column_count, self.metadata)
        message = np.frombuffer(_CRC.append_checksum(body), np.uint8)
        symbols = modulate_qpsk(encode_codeword(np.unpackbits(message)))
        return np.resize(symbols, DATA_PER_GROUP) * _get_scrambler()

    @classmethod
    def decode(cls, symbols: np.ndarray, symbol_snr: np.ndarray) -> Self | None:
        """Decode the output of `combine_repeats`.

        Args:
            symbols: Unbiased QPSK symbols, complex [512].
            symbol_snr: The linear SNR of each.

        Returns:
            The field, or None if its CRC fails.
        """
        noise_variance = 1 / np.minimum(symbol_snr, _MAX_SYMBOL_SNR)
        reals = np.stack([symbols.real, symbols.imag], -1)
        bits = decode_codeword(
            demodulate_pam(reals, noise_variance[:, None], 1).ravel(), _check_crc
        )
        if bits is None:
            return None
        revision, n_tx, column_count, metadata = _BODY.unpack_from(np.packbits(bits).tobytes())
        return cls(n_tx, column_count, metadata, revision)


def combine_repeats(matched: np.ndarray, cell_snr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Combine the copies of each symbol at maximum ratio.

    Args:
        matched: h^H y / σ² of each data cell, complex [DATA_PER_GROUP].
        cell_snr: |h|² / σ² of each.

    Returns:
        The unbiased symbols, complex [512], and the linear SNR of each.
    """
    symbol_snr = _sum_repeats(cell_snr) + 1e-12
    return _sum_repeats(matched * _get_scrambler().conj()) / symbol_snr, symbol_snr


def _sum_repeats(values: np.ndarray) -> np.ndarray:
    padding = np.zeros(-len(values) % _SYMBOL_COUNT, values.dtype)
    return np.concatenate([values, padding]).reshape(-1, _SYMBOL_COUNT).sum(0)


def _get_scrambler() -> np.ndarray:
    return generate_qpsk(DATA_PER_GROUP, SequenceId.OFDM_SCRAMBLER)


def _check_crc(bits: np.ndarray) -> bool:
    return _CRC.extract_body(np.packbits(bits).tobytes()) is not None
