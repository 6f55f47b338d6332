"""The mapping of a frame's channel uses to the OFDM grid, and the multipath response on it.

A block is one resource block for one slot. Its channel use c is subcarrier c % 12 of symbol c //
12. A slot's blocks are spread evenly over the carrier, and a longer frame continues in later slots.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from hana.errors import InvalidInput
from hana.settings import BLOCK_COLUMNS

SUBCARRIERS_PER_BLOCK = 12
SYMBOLS_PER_SLOT = BLOCK_COLUMNS // SUBCARRIERS_PER_BLOCK
SUBCARRIER_SPACING_HZ = 30e3
SLOT_DURATION_S = 0.5e-3
"""The duration of an NR slot at that subcarrier spacing, including cyclic prefixes."""
RESOURCE_BLOCK_COUNT = 51
"""The number of resource blocks in a 20 MHz carrier."""


def count_blocks(columns: int) -> int:
    """Return the number of blocks K in a frame.

    Args:
        columns: The frame length d, in channel uses.
    """
    return -(-columns // BLOCK_COLUMNS)


def count_slots(columns: int) -> int:
    """Return the number of slots that a frame spans.

    Args:
        columns: The frame length d, in channel uses.
    """
    return -(-count_blocks(columns) // RESOURCE_BLOCK_COUNT)


def count_symbols(columns: int) -> int:
    """Return the OFDM symbols used per slot: all, unless the frame is shorter than a block.

    Args:
        columns: The frame length d, in channel uses.
    """
    return min(SYMBOLS_PER_SLOT, -(-columns // SUBCARRIERS_PER_BLOCK))


def get_block_lengths(blocks: int, columns: int) -> list[int]:
    """Return the length of each block in channel uses. Only the last may be short.

    Args:
        blocks: The number of blocks K that the channel has.
        columns: The frame length d, in channel uses.

    Raises:
        InvalidInput: If the frame does not have K blocks.
    """
    if count_blocks(columns) != blocks:
        raise InvalidInput(
            f"a frame of {columns} columns has {count_blocks(columns)} blocks of {BLOCK_COLUMNS}, "
            f"but the channel has {blocks}; draw it with columns={columns}"
        )
    return [min(BLOCK_COLUMNS, columns - start) for start in range(0, columns, BLOCK_COLUMNS)]


def multiply_blockwise(matrices: Tensor, x: Tensor) -> Tensor:
    """Multiply each block of a frame by its matrix. Returns [B, rows, d].

    Args:
        matrices: [B, K, rows, n], or [B, rows, n] for one matrix per frame.
        x: The frames, [B, n, d].
    """
    if matrices.ndim == 3:
        return matrices @ x
    blocks = matrices.shape[1]
    columns = x.shape[2]
    padded = pad(x, (0, BLOCK_COLUMNS - get_block_lengths(blocks, columns)[-1]))
    y = matrices @ rearrange(padded, "b n (k c) -> b k n c", k=blocks)
    return rearrange(y, "b k n c -> b n (k c)")[..., :columns]


def get_symbol_times() -> Tensor:
    """Return each symbol's time relative to its slot's centre, in seconds: float64 [14]."""
    return (
        (torch.arange(SYMBOLS_PER_SLOT).double() - (SYMBOLS_PER_SLOT - 1) / 2)
        * SLOT_DURATION_S
        / SYMBOLS_PER_SLOT
    )


def get_subcarrier_offsets() -> Tensor:
    """Return each subcarrier's frequency relative to its block's centre, in Hz: float64 [12]."""
    return (
        torch.arange(SUBCARRIERS_PER_BLOCK).double() - (SUBCARRIERS_PER_BLOCK - 1) / 2
    ) * SUBCARRIER_SPACING_HZ


def get_block_frequencies(blocks: int) -> list[Tensor]:
    """Return the block centre frequencies relative to the carrier, in Hz.

    Args:
        blocks: The number of blocks K in the frame.

    Returns:
        One float64 tensor per slot, [blocks in the slot].
    """
    counts = [
        min(RESOURCE_BLOCK_COUNT, blocks - start)
        for start in range(0, blocks, RESOURCE_BLOCK_COUNT)
    ]
    slot_indices = [(2 * torch.arange(n) + 1) * RESOURCE_BLOCK_COUNT // (2 * n) for n in counts]
    return [
        (indices - RESOURCE_BLOCK_COUNT // 2).double()
        * SUBCARRIERS_PER_BLOCK
        * SUBCARRIER_SPACING_HZ
        for indices in slot_indices
    ]


def compute_phasors(frequencies: Tensor, delays: Tensor) -> Tensor:
    """Compute exp(-2πj f τ) for each frequency and path: complex64 [..., P].

    Args:
        frequencies: Frequencies in Hz, of any shape.
        delays: The path delays in seconds, [P].
    """
    return (-2j * math.pi * frequencies[..., None] * delays).exp().to(torch.complex64)


def compute_center_responses(gains: Tensor, delays: Tensor, blocks: int) -> Tensor:
    """Compute H at each block's centre: [K, n_rx, n_tx].

    Args:
        gains: The path gains, [slots, P, n_rx, n_tx].
        delays: The path delays in seconds, [P].
        blocks: The number of blocks K in the frame.
    """
    slots = zip(get_block_frequencies(blocks), gains, strict=True)
    return torch.cat(
        [
            torch.tensordot(compute_phasors(frequencies, delays), gain, 1)
            for frequencies, gain in slots
        ]
    )


@dataclass(frozen=True)
class MultipathResponse:
    """The true channel of B frames on the OFDM grid: H(t, f) = Σ_p gain_p(t) exp(-2πj f τ_p).

    This is far smaller than a matrix for each channel use.
    """

    gains: Tensor  # complex64 [B, slots, symbols, P, n_rx, n_tx]
    delays: Tensor  # float64 [P], in seconds, on the CPU
    center_responses: Tensor  # [B, K, n_rx, n_tx]: H at the blocks' centres

    @classmethod
    def cat(cls, parts: Sequence[MultipathResponse]) -> MultipathResponse:
        """Concatenate responses along the batch axis.

        Args:
            parts: The batches, in order. They must have equal `delays`.
        """
        if not all(torch.equal(part.delays, parts[0].delays) for part in parts):
            raise InvalidInput("parts must have one delay profile to be concatenated, not several")
        gains = torch.cat([part.gains for part in parts])
        return cls(gains, parts[0].delays, torch.cat([part.center_responses for part in parts]))

    def __getitem__(self, rows: slice | Tensor) -> MultipathResponse:
        return MultipathResponse(self.gains[rows], self.delays, self.center_responses[rows])

    def to(self, device: torch.device | str) -> MultipathResponse:
        return MultipathResponse(
            self.gains.to(device), self.delays, self.center_responses.to(device)
        )

    def apply_variation(self, x: Tensor) -> Tensor:
        """Compute (H at each channel use - H at its block's centre) x: [B, n_rx, d].

        Args:
            x: The transmit antenna signals, [B, n_tx, d].
        """
        blocks = self.center_responses.shape[1]
        symbols = self.gains.shape[2]
        columns = x.shape[2]
        center_output = multiply_blockwise(self.center_responses, x)
        if count_symbols(columns) > symbols:
            raise InvalidInput(
                f"x spans {count_symbols(columns)} OFDM symbols, but the channel has {symbols}; "
                f"draw it with columns={columns}"
            )
        padded = pad(x, (0, blocks * symbols * SUBCARRIERS_PER_BLOCK - columns))
        grid = rearrange(padded, "b n (k t f) -> b t k f n", k=blocks, f=SUBCARRIERS_PER_BLOCK)
        slots = grid.split(RESOURCE_BLOCK_COUNT, 2)
        received = []
        for slot, centres in enumerate(get_block_frequencies(blocks)):
            phasors = compute_phasors(
                centres[:, None] + get_subcarrier_offsets(), self.delays.cpu()
            )
            delayed = phasors.to(x.device)[..., None] * slots[slot][..., None, :]
            received.append(torch.einsum("btkfpn,btprn->brktf", delayed, self.gains[:, slot]))
        return torch.cat(received, 2).flatten(2)[..., :columns] - center_output
