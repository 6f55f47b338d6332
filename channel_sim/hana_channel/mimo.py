"""The MIMO link of the paper's eqs. 3-6 and 9-11: batched, differentiable, on any device.

Shapes use B images, m = min(n_tx, n_rx) streams and d channel uses (the columns of a frame).
Signals are complex64. Under OFDM a frame has K blocks, and every matrix and `s` has a block axis
after B.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.grid import settings_of
from hana.settings import (
    ChannelSettings,
    Fading,
    derive_seed,
    draw_seed,
    require_type,
)
from hana_channel.csi import (
    Csi,
    add_estimation_error,
    compute_noise_variance,
    compute_svd,
    quantize_estimate,
    validate_error_variance,
)
from hana_channel.fading import draw_fading, sample_unit_noise
from hana_channel.multipath import draw_multipath, get_variation_variance
from hana_channel.ofdm import MultipathResponse, multiply_blockwise
from hana_channel.validation import (
    PerImage,
    validate_seeds,
    validate_signals,
)


@dataclass(frozen=True)
class Channel:
    """A batch of channel realizations.

    The transmitter may read only `csi`, and the receiver only `receiver_csi`. The two are equal
    unless `csi_at` is "receiver". The other fields are the true parameters.
    """

    h_true: Tensor  # [B, n_rx, n_tx]; under OFDM, at each block's centre
    csi: Csi
    seeds: Sequence[int]
    noise_variance: Tensor  # [B]
    error_variance: Tensor  # [B]: the expected power of H_est - H_p, from every source
    clip_db: float | None = None
    paths: MultipathResponse | None = None  # under OFDM, how H_p varies about `h_true`
    is_snr_assumed: bool = False
    receiver_only_csi: Csi | None = None  # None if the receiver holds `csi`

    @classmethod
    def draw(
        cls,
        seeds: Sequence[int],
        snr_db: PerImage = ChannelSettings.snr_db,
        error_variance: PerImage = 0.0,
        fading: Fading | str = Fading(),
        columns: int | None = None,
        **options: Any,
    ) -> Channel:
        """Sample one channel per seed.

        Args:
            seeds: One seed per image.
            snr_db: The true SNR in dB, a scalar or [B].
            error_variance: The estimation error variance σe², a scalar or [B].
            fading: The fading model, or its name.
            columns: The frame length d, in channel uses. Required for TDL and CDL.
            **options: Other fields of `ChannelSettings` and `Fading`, such as `clip_db=6`.
        """
        if conflicts := options.keys() & {"seed", "sigma_e", "sigma_e2"}:
            raise InvalidInput(f"Channel.draw takes seeds and error_variance, not {min(conflicts)}")
        if snr_db is None:
            raise InvalidInput("snr_db must be a number, not None")
        settings = settings_of(fading=fading, **options)
        return cls.from_settings(
            settings, seeds, columns, snr_db=snr_db, error_variance=error_variance
        )

    @classmethod
    def from_settings(
        cls,
        settings: ChannelSettings,
        seeds: Sequence[int] | None = None,
        columns: int | None = None,
        *,
        snr_db: PerImage | None = None,
        error_variance: PerImage | None = None,
    ) -> Channel:
        """Sample H_p and build its CSI feedback.

        Args:
            settings: The channel settings.
            seeds: One seed per image. Defaults to `settings.seed`, or else one random seed.
            columns: The frame length d, in channel uses. Required for TDL and CDL.
            snr_db: Overrides the SNR of `settings`, in dB: a scalar or [B].
            error_variance: Overrides σe² of `settings`: a scalar or [B].
        """
        require_type("the settings", settings, ChannelSettings, "a ChannelSettings")
        if seeds is None:
            seeds = [draw_seed() if settings.seed is None else settings.seed]
        seeds = validate_seeds(seeds)
        snr_db = settings.snr_db if snr_db is None else snr_db
        if error_variance is None:
            error_variance = settings.error_variance
        noise_variance = compute_noise_variance(snr_db, len(seeds))
        estimation_variance = validate_error_variance(error_variance, len(seeds))
        if settings.fading.is_ofdm:
            paths, h_measured, mismatch_variance = draw_multipath(
                settings.fading, seeds, columns, settings.csi_delay_ms
            )
            h_true = paths.center_responses
        else:
            h_true = h_measured = draw_fading(settings.fading, seeds)
            paths = None
            mismatch_variance = 0.0
        is_snr_assumed = settings.assumed_snr_db is not None
        assumed_snr_db = snr_db if settings.assumed_snr_db is None else settings.assumed_snr_db
        if settings.no_csi:
            is_identity = settings.fading.model == "awgn"
            entry_power = float(mean_power(h_true)[0]) if is_identity else 1.0
            csi = Csi.open_loop(h_true.shape, assumed_snr_db, entry_power)
        else:
            csi = _build_csi_feedback(
                h_measured,
                seeds,
                compute_noise_variance(assumed_snr_db, len(seeds))
                if is_snr_assumed
                else noise_variance.clone(),
                estimation_variance,
                mismatch_variance,
                settings.feedback_bits,
            )
        total_variance = csi.error_variance
        if settings.fading.is_ofdm:
            variation = get_variation_variance(settings.fading)
            csi = replace(csi, variation_variance=torch.full_like(total_variance, variation))
        if settings.assumed_error_variance is not None:
            csi = replace(
                csi, error_variance=torch.full_like(total_variance, settings.assumed_error_variance)
            )
        channel = cls(
            h_true,
            csi,
            seeds,
            noise_variance,
            total_variance,
            settings.clip_db,
            paths,
            is_snr_assumed,
        )
        return (
            channel.with_csi(csi.without_feedback()) if settings.csi_at == "receiver" else channel
        )

    @classmethod
    def cat(cls, parts: Sequence[Channel]) -> Channel:
        """Concatenate channels along the batch axis.

        Args:
            parts: The batches, in order. They must agree in matrix shape, `clip_db` and
                `is_snr_assumed`.
        """
        configs = {(part.h_true.shape[1:], part.clip_db, part.is_snr_assumed) for part in parts}
        if len(configs) != 1:
            raise InvalidInput(
                "parts must have one (matrix shape, clip_db, is_snr_assumed) to be concatenated, "
                f"not {[(list(shape), *rest) for shape, *rest in configs]}"
            )
        paths = [part.paths for part in parts if part.paths]
        return replace(
            parts[0].with_csi(Csi.cat([part.receiver_csi for part in parts])),
            h_true=torch.cat([part.h_true for part in parts]),
            seeds=[seed for part in parts for seed in part.seeds],
            noise_variance=torch.cat([part.noise_variance for part in parts]),
            error_variance=torch.cat([part.error_variance for part in parts]),
            paths=MultipathResponse.cat(paths) if paths else None,
        )

    def __getitem__(self, rows: slice | Tensor) -> Channel:
        seeds = torch.tensor(self.seeds)[rows if isinstance(rows, slice) else rows.cpu()].tolist()
        return self._map_tensors(lambda part: part[rows], seeds)

    def to(self, device: torch.device | str) -> Channel:
        return self._map_tensors(lambda part: part.to(device), self.seeds)

    def _map_tensors(self, transform: Any, seeds: Sequence[int]) -> Channel:
        keys = ("h_true", "csi", "receiver_only_csi", "noise_variance", "error_variance", "paths")
        parts = {key: getattr(self, key) for key in keys}
        transformed = {key: transform(part) for key, part in parts.items() if part is not None}
        return replace(self, seeds=seeds, **transformed)

    @property
    def receiver_csi(self) -> Csi:
        """The receiver's CSI. It holds H_est even if the transmitter's `csi` does not."""
        return self.csi if self.receiver_only_csi is None else self.receiver_only_csi

    def with_csi(self, receiver_csi: Csi) -> Channel:
        """Return the same channel with other CSI.

        Args:
            receiver_csi: The receiver's CSI. The transmitter gets the part that `csi_at` allows.
        """
        receiver_only_csi = None if receiver_csi.csi_at == "both" else receiver_csi
        return replace(
            self, csi=receiver_csi.for_transmitter(), receiver_only_csi=receiver_only_csi
        )

    @property
    def honest_csi(self) -> Csi:
        """The CSI with the true variances. It is for bounds, not for transmitters or receivers."""
        return replace(
            self.csi, noise_variance=self.noise_variance, error_variance=self.error_variance
        )

    def at_snr(self, snr_db: PerImage) -> Channel:
        """Return the same fading and estimate at another true SNR. An assumed SNR is kept.

        Args:
            snr_db: The true SNR in dB, a scalar or [B].
        """
        variance = compute_noise_variance(snr_db, len(self.seeds)).to(self.h_true.device)
        channel = replace(self, noise_variance=variance)
        if self.is_snr_assumed:
            return channel
        csi = replace(self.receiver_csi, noise_variance=variance)
        return channel.with_csi(csi if csi.csi_at == "both" else csi.without_feedback())

    def redraw_noise(self, seed: int) -> Channel:
        """Return the same fading and CSI with independent noise, as a retransmission meets it.

        Args:
            seed: One integer for the batch, such as the attempt's number. The result's `seeds`
                are derived from it and from each image's seed, and determine only the noise.
        """
        [seed] = validate_seeds([seed])
        # An index of 0 or more would give the seed of another image in the same sequence.
        return replace(self, seeds=[derive_seed(old_seed, -1 - seed) for old_seed in self.seeds])

    def noise(self, columns: int) -> Tensor:
        """Return the noise N, with CN(0, σn²) entries: [B, n_rx, d].

        Args:
            columns: The frame length d, in channel uses.
        """
        unit = sample_unit_noise(tuple(self.seeds), self.h_true.shape[-2], columns)
        return unit.to(self.h_true.device) * self.noise_variance.sqrt()[:, None, None]

    def fade(self, x: Tensor) -> Tensor:
        """Apply the amplifier and then H_p, without noise. Returns [B, n_rx, d].

        Args:
            x: The transmit antenna signals, [B, n_tx, d].
        """
        x = validate_signals("x", x, self.h_true, self.h_true.shape[-1])
        if self.clip_db is not None:
            x = clip_amplitude(x, mean_power(x), self.clip_db)
        y = multiply_blockwise(self.h_true, x)
        return y + self.paths.apply_variation(x) if self.paths else y

    def propagate(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """Compute H_p x + N (eqs. 5, 10): [B, n_rx, d].

        Every call adds the same N. `redraw_noise` gives a channel with another.

        Args:
            x: The transmit antenna signals, [B, n_tx, d].
            noise: N, [B, n_rx, d]. Defaults to `self.noise(d)`.
        """
        return self.fade(x) + (self.noise(x.shape[2]) if noise is None else noise)

    def carry(self, z_c: Tensor, noise: Tensor | None = None) -> Tensor:
        """Precode, propagate and combine (eq. 11). Returns [B, m, d].

        Args:
            z_c: The stream symbols, [B, m, d].
            noise: N, [B, n_rx, d]. Defaults to `self.noise(d)`.
        """
        return combine(self.propagate(precode(z_c, self.csi), noise), self.receiver_csi)


def _build_csi_feedback(
    h: Tensor,
    seeds: list[int],
    noise_variance: Tensor,
    estimation_variance: Tensor,
    mismatch_variance: float,
    bits: int | None,
) -> Csi:
    """Build the CSI for the measured `h`. Its σe² is the sum over all error sources."""
    h_est = add_estimation_error(h, seeds, estimation_variance)
    total_variance = estimation_variance + mismatch_variance
    if bits:
        h_est, quantization_variance = quantize_estimate(h_est, bits)
        total_variance = total_variance + quantization_variance
    return Csi(h_est, *compute_svd(h_est), noise_variance, total_variance, torch.zeros(len(h)))


def mean_power(z: Tensor) -> Tensor:
    """Compute the mean of |z|² per image: [B].

    Args:
        z: Complex values, [B, ...].
    """
    # Summed in float64, since the order of a sum depends on the size of the batch.
    squares = torch.view_as_real(z.resolve_conj()).square()
    if not (squares.is_cpu or squares.is_cuda or squares.is_meta):  # MPS has no float64
        squares = squares.cpu()
    mean = squares.mean(tuple(range(1, squares.ndim)), dtype=torch.float64)
    return 2 * mean.float().to(z.device)


def papr_db(x: Tensor) -> Tensor:
    """Compute the peak-to-average power ratio of each frame, in dB: [B].

    Args:
        x: The transmit antenna signals, [B, n_tx, d].
    """
    peak = (x.real.square() + x.imag.square()).amax((1, 2))
    return 10 * (peak.clamp_min(1e-20) / mean_power(x).clamp_min(1e-20)).log10()


def normalise_power(z: Tensor) -> Tensor:
    """Scale each frame to a mean power of 1 per complex entry.

    Args:
        z: The frames, [B, rows, d].
    """
    return z * mean_power(z).clamp_min(1e-20).rsqrt()[:, None, None]


def precode(z_c: Tensor, csi: Csi) -> Tensor:
    """Compute the transmit antenna signals V_est z_C (eq. 4): [B, n_tx, d].

    Args:
        z_c: The stream symbols, [B, m, d].
        csi: The CSI that supplies V_est.
    """
    return multiply_blockwise(csi.v, validate_signals("z_c", z_c, csi.v, csi.stream_count))


def combine(y: Tensor, csi: Csi) -> Tensor:
    """Compute the received streams U_est^H y (eqs. 6, 11): [B, m, d].

    Args:
        y: The receive antenna signals, [B, n_rx, d].
        csi: The receiver's CSI, which supplies U_est or, without feedback, the LMMSE equalizer.
    """
    return multiply_blockwise(csi.u.mH, validate_signals("y", y, csi.u, csi.n_rx))


def posterior(csi: Csi) -> tuple[Tensor, Tensor]:
    """Compute the posterior of the combined channel given H_est, under Rayleigh fading.

    Args:
        csi: The estimate and its error variance.

    Returns:
        The gains [B, m] and the variance v [B, 1]. The combined channel is diag(gains) plus CN(0,
            v) entries.
    """
    error_variance = _expand_like(csi.error_variance, csi.s)
    shrinkage = 1 / (1 + error_variance)
    return csi.s * shrinkage, error_variance * shrinkage


def stream_sinr(csi: Csi) -> Tensor:
    """Compute each stream's SINR at unit power, counting estimation error as noise: [B, m].

    Args:
        csi: The estimate and its variances.
    """
    gain, v = posterior(csi)
    return gain.square() / (_expand_like(csi.noise_variance, gain) + csi.n_tx * v)


def _expand_like(values: Tensor, other: Tensor) -> Tensor:
    """Reshape `values`, [B], to as many axes as `other`."""
    return values.reshape(-1, *[1] * (other.ndim - 1))


def clip_amplitude(x: Tensor, power: Tensor, clip_db: float) -> Tensor:
    """Apply a soft limiter, which caps magnitudes and keeps phases. The clipped power is lost.

    Args:
        x: The transmit antenna signals, [B, n_tx, d].
        power: The mean power of each frame, [B].
        clip_db: The clipping level, in dB above `power`.
    """
    max_power = (power.clamp_min(1e-20) * 10 ** (clip_db / 10))[:, None, None]
    return x * (max_power / (x.real.square() + x.imag.square()).maximum(max_power)).sqrt()
