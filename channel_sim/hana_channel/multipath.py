"""The TDL and CDL models of 3GPP TR 38.901, drawn by Sionna and sampled on the OFDM grid."""

import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput, TooLarge
from hana.settings import (
    Fading,
    get_panel_shape,
)
from hana_channel import ofdm
from hana_channel.autocast import disable_autocast
from hana_channel.fading import RandomStream, apply_correlation
from hana_channel.validation import validate_column_count

MAX_PATHS = 24
"""The largest cluster count of any model, that of TDL-C and CDL-C."""
MAX_GAINS = 1 << 26
"""The limit on path gains in one batch, which take 512 MiB as complex64."""
MAX_ENTRIES_PER_CALL = 1 << 13
"""The limit on antenna pairs x time samples in one Sionna call: 30 MB, at 20 rays per path."""
POWER_SAMPLE_COUNT = 1024
"""The sample count that estimates a CDL's mean power to about 1%."""
ERROR_SAMPLE_COUNT = 192
"""The sample count that estimates the CSI error variance to about 5%, enough for allocation."""
_SIONNA_LOCK = threading.RLock()
"""The lock on the random generator that all of Sionna's models share."""


class MultipathRealization(NamedTuple):
    """A batch of multipath channel realizations."""

    paths: ofdm.MultipathResponse
    h_measured: Tensor  # [B, K, n_rx, n_tx]: H at the blocks' centres, when the CSI was measured
    error_variance: float  # E |h_measured - true H|², averaged over a block


def count_gains(fading: Fading, frames: int, columns: int) -> int:
    """Return an upper bound on the number of path gains in a batch.

    Args:
        fading: The fading model and antenna array.
        frames: The batch size.
        columns: The frame length d, in channel uses.

    Raises:
        TooLarge: If the bound exceeds `MAX_GAINS`.
    """
    instants = ofdm.count_slots(columns) * ofdm.count_symbols(columns)
    gains = frames * instants * MAX_PATHS * fading.n_rx * fading.n_tx
    if gains > MAX_GAINS:
        raise TooLarge(
            f"{frames} x {columns} columns of {fading.format_label()} are past the limit of "
            f"{MAX_GAINS} path gains; choose a smaller batch, frame or array"
        )
    return gains


def draw_multipath(
    fading: Fading, seeds: Sequence[int], columns: int | None, csi_delay_ms: float
) -> MultipathRealization:
    """Sample each seed's paths over a frame, and the delayed channel that the CSI measures.

    Args:
        fading: A TDL or CDL model and its antenna array.
        seeds: One seed per image.
        columns: The frame length d, in channel uses. None is rejected.
        csi_delay_ms: The time from the CSI measurement to each block's centre.
    """
    columns = validate_column_count(fading, columns)
    count_gains(fading, len(seeds), columns)
    slot_count = ofdm.count_slots(columns)
    block_count = ofdm.count_blocks(columns)
    offsets = _get_sample_times(csi_delay_ms)[: 2 + ofdm.count_symbols(columns)]
    times = (ofdm.SLOT_DURATION_S * torch.arange(slot_count).double()[:, None] + offsets).flatten()
    scale, delays = _compute_delay_profile(fading)
    model = _build_sionna_model(fading, fading.n_tx, fading.n_rx)
    gains = []
    centres = []
    measured = []
    for seed in seeds:
        chunks = times.split(max(1, MAX_ENTRIES_PER_CALL // (fading.n_rx * fading.n_tx)))
        path_gains = torch.cat(
            [_sample_path_gains(model, seed, 1, chunk)[0][0] for chunk in chunks]
        )
        path_gains = apply_correlation(scale * path_gains, fading).unflatten(0, (slot_count, -1))
        centres.append(ofdm.compute_center_responses(path_gains[:, 0], delays, block_count))
        measured.append(ofdm.compute_center_responses(path_gains[:, 1], delays, block_count))
        gains.append(path_gains[:, 2:])
    paths = ofdm.MultipathResponse(torch.stack(gains), delays, torch.stack(centres))
    return MultipathRealization(
        paths, torch.stack(measured), _compute_expected_error(fading, csi_delay_ms)
    )


def get_variation_variance(fading: Fading) -> float:
    """Return E |H at a channel use - H at its block's centre|², due to delay and Doppler spread.

    Args:
        fading: A TDL or CDL model.
    """
    return _compute_expected_error(fading, 0.0)


def _get_sample_times(csi_delay_ms: float) -> Tensor:
    """Return the times of a slot's centre, CSI measurement and 14 symbols, in s: float64 [16]."""
    return torch.cat(
        [torch.tensor([0, -csi_delay_ms / 1000], dtype=torch.float64), ofdm.get_symbol_times()]
    )


def _sample_path_statistics(
    fading: Fading, sample_count: int, times: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample each path's gain, complex128 [T, P, samples], and return it with the delays [P].

    An element's statistics do not depend on its position, so one position represents each panel.
    """
    model = _build_sionna_model(
        fading, get_panel_shape(fading.n_tx)[2], get_panel_shape(fading.n_rx)[2]
    )
    gains, delays = _sample_path_gains(model, 0, sample_count, times)
    return gains.movedim((1, 2), (0, 1)).flatten(2).to(torch.complex128), delays


@lru_cache(maxsize=256)
@torch.inference_mode(False)  # a tensor made in inference mode could not be used in training
def _compute_delay_profile(fading: Fading) -> tuple[float, Tensor]:
    """Compute the scale factor to unit mean power, and the path delays [P].

    Delays are relative to their power-weighted mean, to which a receiver synchronizes.
    """
    if fading.model.startswith("tdl"):
        model = _build_sionna_model(fading, 1, 1)
        powers = model.mean_powers.double()
        delays = model.delays.double()
    else:  # the antenna patterns weight the clusters
        gains, delays = _sample_path_statistics(fading, POWER_SAMPLE_COUNT, torch.zeros(1))
        powers = gains[0].abs().square().mean(1)
    return powers.sum().item() ** -0.5, delays - (powers * delays).sum() / powers.sum()


@lru_cache(maxsize=256)
def _compute_expected_error(fading: Fading, csi_delay_ms: float) -> float:
    """Compute the mean over a block of E |H - H at the block's centre, `csi_delay_ms` before|²."""
    gains, _ = _sample_path_statistics(
        fading, ERROR_SAMPLE_COUNT, _get_sample_times(csi_delay_ms)[1:]
    )
    _, delays = _compute_delay_profile(fading)
    frequency_correlation = (
        ofdm.compute_phasors(ofdm.get_subcarrier_offsets(), delays).real.double().mean(0)
    )
    # Paths are uncorrelated, so the error's power is the sum of each path's.
    measured = gains[0]
    actual = gains[1:]
    power_sum = actual.abs().square().mean((0, 2)) + measured.abs().square().mean(1)
    time_correlation = (actual * measured.conj()).real.mean((0, 2))
    return max(
        0.0,
        2
        * (
            (power_sum - 2 * frequency_correlation * time_correlation).sum() / power_sum.sum()
        ).item(),
    )


@disable_autocast()
def _sample_path_gains(
    model: Any, seed: int, sample_count: int, times: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample gains, complex64 [sample_count, T, P, n_rx, n_tx], and delays, float64 [P].

    Sionna samples at n / rate for n = 0, 1, ..., so a rate for each n gives arbitrary `times`.
    Its random numbers do not depend on `times`, so a seed is one channel over all time.
    """
    steps = torch.arange(len(times) + 1)
    rates = torch.cat([torch.ones(1), (steps[1:] / times).float()])
    # Only the low 32 bits of a generator's seed are used, so the seed is hashed to 32 bits.
    generator_seed = int(np.random.SeedSequence((RandomStream.PATHS, seed)).generate_state(1)[0])
    with _SIONNA_LOCK, torch.no_grad():
        generator = model.torch_rng
        saved_state = generator.get_state()
        try:
            generator.manual_seed(generator_seed)
            gains, delays = model(sample_count, len(steps), rates)
        finally:
            generator.set_state(saved_state)  # the caller may also be using Sionna
    return gains[:, 0, :, 0, :, :, 1:].permute(0, 4, 3, 1, 2), delays[0, 0, 0].double()


@lru_cache(maxsize=32)
@torch.inference_mode(False)
@disable_autocast()
def _build_sionna_model(fading: Fading, n_tx: int, n_rx: int) -> Any:
    """Build Sionna's model of a downlink between arrays of `n_tx` and `n_rx` antennas."""
    with _SIONNA_LOCK:
        tr38901 = _import_sionna()
    tensor_options = {"precision": "single", "device": "cpu"}
    family, letter = fading.model.upper().split("-")
    carrier_hz = 1e9 * fading.carrier_ghz
    speed_m_s = fading.speed_kmh / 3.6
    model_args = (letter, 1e-9 * fading.delay_spread_ns, carrier_hz)
    model_options = {"min_speed": speed_m_s, "max_speed": speed_m_s, **tensor_options}
    if family == "TDL":
        return tr38901.TDL(*model_args, num_rx_ant=n_rx, num_tx_ant=n_tx, **model_options)

    def build_array(antennas: int, pattern: str) -> Any:
        rows, columns, polarisations = get_panel_shape(antennas)
        polarization_args = ("dual", "cross") if polarisations == 2 else ("single", "V")
        return tr38901.PanelArray(
            rows, columns, *polarization_args, pattern, carrier_hz, **tensor_options
        )

    class HorizontalCDL(tr38901.CDL):  # type: ignore[name-defined]
        """A CDL whose receiver travels at a zenith angle of 90°, and a uniform azimuth.

        Sionna draws the zenith angle too, and its `ut_velocity` is one vector for all seeds.
        """

        def _get_velocity(self, batch_size: int) -> Tensor:
            x, y, _ = super()._get_velocity(batch_size).unbind(1)
            azimuth = torch.atan2(y, x)
            return speed_m_s * torch.stack([azimuth.cos(), azimuth.sin(), torch.zeros_like(x)], 1)

    return HorizontalCDL(
        *model_args,
        build_array(n_rx, "omni"),
        build_array(n_tx, "38.901"),
        "downlink",
        **model_options,
    )


@cache
def _import_sionna() -> Any:
    """Import Sionna on first use, which takes seconds, and undo the import's side effects.

    The import reseeds torch's generators, and adds warning filters and environment variables.
    """
    variables = set(os.environ)
    try:
        gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        with torch.random.fork_rng(gpu_indices), warnings.catch_warnings():
            from sionna.phy.channel import tr38901
    except ImportError as error:
        raise InvalidInput(
            "the tdl and cdl fadings need the `sionna` extra: pip install 'hana-jscc[sionna]'"
        ) from error
    for added in set(os.environ) - variables:
        del os.environ[added]
    return tr38901
