"""The 5G NR LDPC code (3GPP TS 38.212, 5.3.2 and 5.4.2.1), with a layered sum-product decoder.

Shapes use C codewords of k message bits and n coded bits, and the lifting size z. Each edge of a
base graph expands to z edges, cyclically shifted. Positive log-likelihood ratios favor 0.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAX_MESSAGE_BITS = {1: 8448, 2: 3840}
MESSAGE_COLUMNS = {1: 22, 2: 10}
CORE_ROW_COUNT = 4
"""These rows share the first four parity columns. Every later row has a column of its own."""
PUNCTURED_COLUMNS = 2
LIFTING_SIZES = sorted(
    (base << power, index)
    for index, base in enumerate((2, 3, 5, 7, 9, 11, 13, 15))
    for power in range(8)
    if base << power <= 384
)
MAX_ITERATIONS = 30
"""Iteration limit. A layered iteration equals two flooding ones; most codewords stop earlier."""
CHUNK_BIT_COUNT = 1 << 18
"""Coded bits decoded per chunk, chosen so that their messages fit in the CPU cache."""
MAX_LLR = 30.0
"""Magnitude to which the decoder clips its input log-likelihood ratios."""
MAX_SOFT_BIT = np.float32(1 - 1e-7)
"""The largest soft bit that converts to a finite message in float32."""


def select_base_graph(k: int, rate: float) -> int:
    """Select base graph 1 or 2 as in section 7.2.2.

    Args:
        k: Message bits before segmentation.
        rate: The code rate.
    """
    return 2 if k <= 292 or (k <= 3824 and rate <= 0.67) or rate <= 0.25 else 1


@dataclass(frozen=True)
class LdpcCode:
    """A code from k to n bits. Below the mother code's rate, 1/3 or 1/5, coded bits repeat."""

    k: int
    n: int
    base_graph: int

    def __post_init__(self) -> None:
        if not 0 < self.k <= min(MAX_MESSAGE_BITS[self.base_graph], self.n):
            raise ValueError(
                f"k is {self.k}, expected 1 to {min(MAX_MESSAGE_BITS[self.base_graph], self.n)} "
                f"for n={self.n} and base_graph={self.base_graph}"
            )

    def encode(self, bits: np.ndarray) -> np.ndarray:
        """Encode messages to codewords, uint8 [C, n].

        Args:
            bits: Messages, uint8 [C, k].
        """
        z = self._lifting_parameters[0]
        parity_start = MESSAGE_COLUMNS[self.base_graph] * self._lifting_parameters[0]
        codeword = np.zeros((self._mother_code_length, len(bits)), np.uint8)
        codeword[: self.k] = bits.T
        core = self._layer_indices[:CORE_ROW_COUNT]
        # In the sum of the core rows, all parity cancels except one shift of its first column.
        indices, counts = np.unique([e[0] for layer in core for e in layer], return_counts=True)
        shifted_index = indices[(indices // z == parity_start // z) & (counts % 2 == 1)][0]
        core_sum = np.bitwise_xor.reduce([_compute_parity(codeword, layer) for layer in core])
        codeword[parity_start : parity_start + z] = np.roll(
            core_sum, shifted_index - parity_start, 0
        )
        # Each row but the core's last then has one unknown column left, its own last.
        for layer in core[:-1] + self._layer_indices[CORE_ROW_COUNT:]:
            codeword[layer[-1]] = _compute_parity(codeword, layer)
        return codeword[self._transmitted_indices].T

    def decode(self, llrs: np.ndarray, iterations: int = MAX_ITERATIONS) -> np.ndarray:
        """Decode to messages, uint8 [C, k], which the caller must verify with a CRC.

        Args:
            llrs: Log-likelihood ratios, [C, n].
            iterations: The maximum number of layered iterations.
        """
        chunk_size = max(1, CHUNK_BIT_COUNT // self._mother_code_length)
        chunks = [llrs[start : start + chunk_size] for start in range(0, len(llrs), chunk_size)]
        return np.concatenate([self._decode_chunk(chunk, iterations) for chunk in chunks])

    def _decode_chunk(self, llrs: np.ndarray, iterations: int) -> np.ndarray:
        # Beliefs and messages are LLR / 2, the argument of tanh in the check node update.
        half_llrs = np.nan_to_num(llrs).clip(-MAX_LLR, MAX_LLR).astype(np.float32) / 2
        beliefs = np.stack(
            [
                np.bincount(self._transmitted_indices, entry, self._mother_code_length)
                for entry in half_llrs
            ],
            1,
        )
        beliefs = beliefs.astype(np.float32)  # [length, C]
        filler_end = MESSAGE_COLUMNS[self.base_graph] * self._lifting_parameters[0]
        beliefs[self.k : filler_end] = 1e4  # filler bits are known zeros
        messages = [
            np.zeros((*layer.shape, len(llrs)), np.float32) for layer in self._layer_indices
        ]
        bits = np.empty((len(llrs), self.k), np.uint8)
        pending_indices = np.arange(len(llrs))
        for _ in range(iterations):
            for row, layer in enumerate(self._layer_indices):
                incoming = beliefs.take(layer, 0) - messages[row]
                messages[row] = compute_check_messages(incoming)
                beliefs[layer] = incoming + messages[row]
            codeword = (beliefs < 0).view(np.uint8)
            bits[pending_indices] = codeword[: self.k].T
            # The core rows cover every message bit, and converge before the degree-1 parity bits.
            failing = np.any(
                [
                    _compute_parity(codeword, entry)
                    for entry in self._layer_indices[:CORE_ROW_COUNT]
                ],
                (0, 1),
            )
            failing |= (beliefs[: self.k] == 0).any(0)
            if not failing.any():
                break
            if not failing.all():
                pending_indices = pending_indices[failing]
                beliefs = beliefs.compress(failing, 1)
                messages = [entry.compress(failing, 2) for entry in messages]
        return bits

    @functools.cached_property
    def _lifting_parameters(self) -> tuple[int, int]:
        """z, and the index of its set of shifts (section 5.2.2)."""
        columns = MESSAGE_COLUMNS[self.base_graph]
        if self.base_graph == 2 and self.k <= 640:
            columns = 9 if self.k > 560 else 8 if self.k > 192 else 6
        return next(entry for entry in LIFTING_SIZES if entry[0] * columns >= self.k)

    @functools.cached_property
    def _transmitted_indices(self) -> np.ndarray:
        """The coded bits' indices in the mother code, [n], skipping punctured and filler bits."""
        z = self._lifting_parameters[0]
        column_count = _load_base_graph(self.base_graph)[:, 1].max() + 1
        parity = np.arange(MESSAGE_COLUMNS[self.base_graph] * z, column_count * z)
        return np.resize(np.r_[np.arange(PUNCTURED_COLUMNS * z, self.k), parity], self.n)

    @functools.cached_property
    def _layer_indices(self) -> list[np.ndarray]:
        """The bit indices [degree, z] of the checks of each row whose parity is transmitted."""
        (z, shifts) = self._lifting_parameters
        edges = _load_base_graph(self.base_graph)
        rows = max(
            CORE_ROW_COUNT,
            self._transmitted_indices.max() // z + 1 - MESSAGE_COLUMNS[self.base_graph],
        )
        indices = edges[:, 1:2] * z + (edges[:, 2 + shifts, None] + np.arange(z)) % z
        return [indices[edges[:, 0] == row] for row in range(rows)]

    @property
    def _mother_code_length(self) -> int:
        return (
            MESSAGE_COLUMNS[self.base_graph] + len(self._layer_indices)
        ) * self._lifting_parameters[0]


def compute_check_messages(incoming: np.ndarray) -> np.ndarray:
    """Compute the sum-product messages from check nodes to variable nodes.

    Args:
        incoming: Variable-to-check messages as LLR / 2, float32 [check degree, ...].

    Returns:
        Extrinsic messages in the same shape and unit.
    """
    soft_bits = np.tanh(incoming)
    soft_bits[soft_bits == 0] = 1e-12  # a punctured bit starts at 0, and is a divisor below
    extrinsic = (soft_bits.prod(0) / soft_bits).clip(-MAX_SOFT_BIT, MAX_SOFT_BIT)
    return np.log((1 + extrinsic) / (1 - extrinsic)) / 2  # np.arctanh is ten times slower on AVX2


def _compute_parity(codeword: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Compute the syndrome [z, C] of one `layer` on the bits `codeword` [length, C]."""
    return np.bitwise_xor.reduce(codeword.take(layer, 0))


@functools.cache
def _load_base_graph(graph: int) -> np.ndarray:
    """Load a base graph's edges in row order, each as its row, column and eight shifts."""
    table = np.loadtxt(Path(__file__).with_name("ldpc_graphs.txt"), int)
    return table[table[:, 0] == graph, 1:]
