"""The CSI that the ends hold: its estimation error, quantization, SVD and equalizer.

Shapes are as in `mimo.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.settings import (
    BLOCK_COLUMNS,
    ERROR_VARIANCE_RANGE,
    SNR_RANGE_DB,
)
from hana_channel.fading import RandomStream, sample_complex_normal
from hana_channel.ofdm import get_block_lengths
from hana_channel.validation import (
    PerImage,
    broadcast_per_image,
    validate_estimate,
)

SVD_GAP_REGULARIZATION = 1e-4
"""The smallest singular value gap that the SVD gradient divides by, relative to the largest value.

It keeps the gradient finite where singular values repeat.
"""


@dataclass(frozen=True)
class Csi:
    """The CSI feedback that the transmitter and the receiver share.

    It holds H_est = u diag(s) v^H (eq. 3) and the assumed σn² and σe². It may be inaccurate,
    outdated, quantized or empty. If `csi_at` is "receiver", `u`, `s` and `v` are not an SVD: see
    `without_feedback`.
    """

    h_est: Tensor  # [B, n_rx, n_tx]
    u: Tensor  # [B, n_rx, m]
    s: Tensor  # [B, m], descending
    v: Tensor  # [B, n_tx, m]
    noise_variance: Tensor  # [B]
    error_variance: Tensor  # [B]
    variation_variance: Tensor  # [B]: of H_p within a block; included in `error_variance`
    csi_at: str = "both"  # the ends that hold H_est

    @classmethod
    def from_estimate(
        cls,
        h_est: Tensor,
        snr_db: PerImage,
        error_variance: PerImage = 0.0,
        variation_variance: PerImage = 0.0,
    ) -> Csi:
        """Build the CSI for a channel estimate. The result is differentiable in `h_est`.

        Args:
            h_est: The complex estimate, [B, n_rx, n_tx] or [B, K, n_rx, n_tx].
            snr_db: The assumed SNR in dB, a scalar or [B].
            error_variance: The assumed σe², a scalar or [B].
            variation_variance: The part of σe² due to variation within a block, a scalar or [B].
        """
        h_est = validate_estimate(h_est)
        variances = (
            compute_noise_variance(snr_db, len(h_est)),
            validate_error_variance(error_variance, len(h_est)),
            broadcast_per_image(
                "variation_variance", variation_variance, len(h_est), ERROR_VARIANCE_RANGE
            ),
        )
        noise, error, variation = (variance.to(h_est.device) for variance in variances)
        return cls(h_est, *compute_svd(h_est), noise, error, variation)

    @classmethod
    def open_loop(cls, shape: Sequence[int], snr_db: PerImage, entry_power: float = 1.0) -> Csi:
        """Build the CSI of a link without feedback: H_est = 0, so the error is all of H_p.

        Args:
            shape: The shape of H_p, [B, n_rx, n_tx] or [B, K, n_rx, n_tx].
            snr_db: The assumed SNR in dB, a scalar or [B].
            entry_power: The mean power of an entry of H_p.
        """
        *batch_shape, n_rx, n_tx = shape
        m = min(n_rx, n_tx)
        batch_size = shape[0]
        u, v = (
            torch.eye(n, m).to(torch.complex64).repeat(*batch_shape, 1, 1) for n in (n_rx, n_tx)
        )
        h_est = torch.zeros(*shape).to(torch.complex64)
        s = torch.zeros(*batch_shape, m)
        error_variance = torch.full((batch_size,), entry_power)
        noise_variance = compute_noise_variance(snr_db, batch_size)
        return cls(h_est, u, s, v, noise_variance, error_variance, torch.zeros(batch_size))

    @classmethod
    def cat(cls, parts: Sequence[Csi]) -> Csi:
        """Concatenate CSI along the batch axis.

        Args:
            parts: The batches, in order.
        """
        if len(locations := {part.csi_at for part in parts}) != 1:
            raise InvalidInput(f"parts must have one csi_at, not {sorted(locations)}")
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].tensors
        }
        return cls(**tensors, csi_at=parts[0].csi_at)

    def without_feedback(self) -> Csi:
        """Return the receiver's CSI on a link that does not feed this estimate back.

        `v` puts stream i on antenna i. `s` is a nominal gain that depends only on the array and
        the variances, so the transmitter may know it. `u`^H is the LMMSE equalizer, scaled so that
        the streams have that gain on average. `precode`, `combine`, `posterior` and `stream_sinr`
        therefore apply as they do after an SVD.
        """
        per_matrix = (-1, *[1] * (self.s.ndim - 1))
        error_variance = self.error_variance.cpu().double().view(per_matrix)
        noise_variance = self.noise_variance.cpu().double().view(per_matrix)
        shrinkage = 1 / (1 + error_variance)  # E[H_p | H_est] = shrinkage * H_est
        disturbance = noise_variance + self.n_tx * error_variance * shrinkage
        regularization = disturbance * self.stream_count / self.n_tx  # relative to a stream's power
        sinr = _compute_nominal_sinr(regularization / shrinkage, self.stream_count, self.n_rx)
        gain = (sinr * regularization).sqrt()

        u, s, v = compute_svd(self.h_est[..., : self.stream_count])
        mean_gains = s.cpu() * shrinkage
        weights = gain * (1 + 1 / sinr) * mean_gains / (mean_gains.square() + regularization)
        selection = torch.eye(self.n_tx, self.stream_count).to(self.v)
        return replace(
            self,
            u=(u * weights.to(s)[..., None, :]) @ v.mH,
            s=(gain / shrinkage).to(s).expand_as(s).contiguous(),
            v=selection.expand_as(self.v).contiguous(),
            csi_at="receiver",
        )

    def for_transmitter(self) -> Csi:
        """Return the part that the transmitter holds: without feedback, nothing of H_est."""
        if self.csi_at == "both":
            return self
        return replace(self, h_est=torch.zeros_like(self.h_est), u=torch.zeros_like(self.u))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensor fields, by name."""
        return {name: value for name, value in vars(self).items() if name != "csi_at"}

    @property
    def n_tx(self) -> int:
        return self.h_est.shape[-1]

    @property
    def n_rx(self) -> int:
        return self.h_est.shape[-2]

    @property
    def stream_count(self) -> int:
        return self.s.shape[-1]

    @property
    def flat(self) -> bool:
        """Whether the fading is flat: one matrix per frame, and no block axis."""
        return self.h_est.ndim == 3

    @property
    def blocks(self) -> int:
        """The number of blocks K, which is 1 for flat fading."""
        return 1 if self.flat else self.h_est.shape[1]

    @property
    def is_open_loop(self) -> bool:
        """Whether there is no CSI feedback. False for a channel that is known to be zero."""
        return not self.s.any() and bool((self.error_variance > 0).all())

    @property
    def snr_db(self) -> Tensor:
        return -10 * self.noise_variance.log10()

    def block(self, index: int) -> Csi:
        """Return the flat CSI of one block.

        Args:
            index: The block index. A negative one counts from the end.
        """
        return self.at_columns([BLOCK_COLUMNS * range(self.blocks)[index]])

    def block_columns(self, columns: int) -> list[int]:
        """Return the length of each block of a frame, in channel uses.

        Args:
            columns: The frame length d, in channel uses.
        """
        return [columns] if self.flat else get_block_lengths(self.blocks, columns)

    def at_columns(self, offsets: Sequence[int] | Tensor) -> Csi:
        """Return the flat CSI at given channel uses, as an image-major batch of B x N.

        Args:
            offsets: N channel use indices within the frame.
        """
        rows = torch.arange(len(self.s) * len(offsets), device=self.s.device) // len(offsets)
        if self.flat:
            return self[rows]
        blocks = torch.as_tensor(offsets, device=self.s.device) // BLOCK_COLUMNS
        index = rows, blocks.repeat(len(self.s))
        h_est, u, s, v = (part[index] for part in (self.h_est, self.u, self.s, self.v))
        return Csi(
            h_est,
            u,
            s,
            v,
            self.noise_variance[rows],
            self.error_variance[rows],
            self.variation_variance[rows],
            self.csi_at,
        )

    def __getitem__(self, rows: slice | Tensor) -> Csi:
        return self._map_tensors(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str) -> Csi:
        return self._map_tensors(lambda tensor: tensor.to(device))

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Csi:
        tensors: dict[str, Any] = {name: transform(part) for name, part in self.tensors.items()}
        return Csi(**tensors, csi_at=self.csi_at)


def _compute_nominal_sinr(noise_variance: Tensor, stream_count: int, n_rx: int) -> Tensor:
    """Compute the LMMSE equalizer's SINR γ on a large array with unit-power Rayleigh entries.

    It solves γ = n_rx / (noise_variance + stream_count / (1 + γ)) (Tse and Hanly, 1999).
    """
    linear_term = noise_variance + stream_count - n_rx
    return 2 * n_rx / (linear_term + (linear_term.square() + 4 * n_rx * noise_variance).sqrt())


def compute_noise_variance(snr_db: PerImage, batch_size: int) -> Tensor:
    """Compute σn² per receive antenna for unit power per transmit antenna: [batch_size].

    Args:
        snr_db: The SNR in dB, a scalar or one per image.
        batch_size: The number of images.
    """
    values_db = broadcast_per_image("snr_db", snr_db, batch_size, SNR_RANGE_DB)
    return (10 ** (values_db.double() / -10)).float()


def validate_error_variance(value: PerImage, batch_size: int) -> Tensor:
    """Validate σe² and broadcast it to [batch_size].

    Args:
        value: A scalar, or one variance per image.
        batch_size: The number of images.
    """
    return broadcast_per_image("error_variance", value, batch_size, ERROR_VARIANCE_RANGE)


def add_estimation_error(h: Tensor, seeds: Sequence[int], error_variance: Tensor) -> Tensor:
    """Return H_est = H + H_e (eq. 9), with CN(0, σe²) entries in H_e.

    Args:
        h: The channel matrices, [B, ..., n_rx, n_tx].
        seeds: One seed per image.
        error_variance: σe², [B].
    """
    unit = sample_complex_normal(seeds, RandomStream.ERROR, h[0, ..., 0].numel(), h.shape[-1])
    return h + (error_variance.sqrt()[:, None, None] * unit).view_as(h)


def quantize_estimate(h_est: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Quantize real and imaginary parts uniformly, with a step scaled to each image's RMS.

    Args:
        h_est: The channel estimate, [B, ..., n_rx, n_tx].
        bits: Bits per real number.

    Returns:
        The quantized H_est, and the mean power of its quantization error, [B].
    """
    parts = torch.view_as_real(h_est).flatten(1).double()
    step = _find_optimal_step(bits) * parts.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
    half_level_count = 2 ** (bits - 1)
    quantized = step * ((parts / step).floor().clamp(-half_level_count, half_level_count - 1) + 0.5)
    error = 2 * (quantized - parts).square().mean(1)
    return torch.view_as_complex(quantized.float().view(*h_est.shape, 2)), error.float()


@cache
def _find_optimal_step(bits: int) -> float:
    """Find the step that minimizes granular plus overload distortion on N(0, 1)."""
    # Below 5 bits, the granular error is too far from uniform for the model that follows.
    tabulated_steps = {1: 1.596, 2: 0.9957, 3: 0.5860, 4: 0.3352}
    if bits in tabulated_steps:
        return tabulated_steps[bits]

    def compute_distortion(step: float) -> float:
        max_level = (2 ** (bits - 1) - 0.5) * step
        tail = math.erfc(max_level / math.sqrt(2))
        density = math.exp(-(max_level**2) / 2)
        overload = (1 + max_level**2) * tail - max_level * density * math.sqrt(2 / math.pi)
        return step**2 / 12 * (1 - tail) + overload

    return float(min(np.linspace(2, 7, 501) / 2 ** (bits - 1), key=compute_distortion))


def compute_svd(h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute h = u diag(s) v^H on the CPU, since devices disagree on the vectors' signs.

    Args:
        h: Complex matrices, [..., n_rx, n_tx].

    Returns:
        u [..., n_rx, m], s [..., m] and v [..., n_tx, m], on the device of `h`.
    """
    u, s, v_h = torch.linalg.svd(h.detach().cpu(), full_matrices=False)
    u, s, v = (part.contiguous().to(h.device) for part in (u, s, v_h.mH.resolve_conj()))
    return _perturb_svd(u, s, v, h - h.detach()) if h.requires_grad else (u, s, v)


def _perturb_svd(u: Tensor, s: Tensor, v: Tensor, dh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the SVD of h + dh to first order. `dh` is zero, so only the gradients change.

    PyTorch's SVD gradient rejects a loss that depends on the vectors' phases, as that of a noisy
    link does, and is infinite where singular values repeat, as in H = I.
    """
    p = u.mH @ dh @ v
    row = s[..., :, None]
    column = s[..., None, :]
    floor = (SVD_GAP_REGULARIZATION * s[..., :1, None]).square().clamp_min(1e-20)

    def invert_gap(gap: Tensor) -> Tensor:
        return gap / (gap.square() + floor)

    common = (p + p.mH) / 2 * invert_gap(column - row)  # rotates u and v equally
    differential = (p - p.mH) / 2 * invert_gap(column + row)  # rotates them oppositely
    du = u @ (common + differential) + (dh @ v - u @ p) * invert_gap(column)
    dv = v @ (common - differential) + (dh.mH @ u - v @ p.mH) * invert_gap(column)
    return u + du, s + p.diagonal(dim1=-2, dim2=-1).real, v + dv
