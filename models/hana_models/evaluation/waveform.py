"""Evaluation through the OFDM modem: its settings, and the target that runs it."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hana.errors import InvalidInput
from hana.grid import convert_to_list
from hana.settings import SNR_RANGE_DB, ChannelSettings, Fading
from hana_channel.mimo import Channel, mean_power
from hana_imaging.reporting.results import Row
from hana_models.codec import Codec, Reception
from hana_models.data.images import convert_to_float, convert_to_pixels
from hana_models.evaluation.targets import CodecTarget, MeasuredTransmission
from hana_models.phy.waveform.ofdm.impairments import Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.transmitter import Transmission, validate_antenna_count
from hana_models.radio import receive_simulated_frames, transmit_batch, uses_open_loop
from hana_models.result_cache import read_uncached_clock

IMPAIRMENT_KEYS = ("carrier_offset", "clock_offset_ppm", "delay")
"""The fields of `Impairments` that an evaluation varies. They are also keys of its rows."""
DEFAULT_ARRAY = (1, 1)
_SUPPORTED_CHANNEL_KEYS = ("snr_db", "assumed_snr_db", "clip_db", "no_csi", "csi_at")


def build_waveform_grid(waveform: str | None, **options: Any) -> list[Impairments | None]:
    """Build every combination of the impairments, or [None] without a waveform.

    Args:
        waveform: "ofdm" or None.
        **options: A value, a list or None for each of `IMPAIRMENT_KEYS`.
    """
    axes = {key: convert_to_list(key, value) for key, value in options.items() if value is not None}
    if waveform is None:
        if axes:
            raise InvalidInput(f"{next(iter(axes))} needs the waveform 'ofdm'")
        return [None]
    if waveform != "ofdm":
        raise InvalidInput(f"waveform is {waveform!r:.40}, expected 'ofdm' or None")
    return [
        Impairments(phase_deg=None, **dict(zip(axes, values, strict=True)))
        for values in product(*axes.values())
    ]


def describe_waveform(impairments: Impairments | None) -> Row:
    """Return the waveform's result columns. Rows without a waveform have none.

    Args:
        impairments: An entry of `build_waveform_grid`.
    """
    if impairments is None:
        return {}
    return {"waveform": "ofdm"} | {key: float(getattr(impairments, key)) for key in IMPAIRMENT_KEYS}


def validate_waveform_channel(settings: ChannelSettings) -> None:
    """Reject a channel that the modem's simulation would ignore in part.

    Args:
        settings: The channel. An array that the user did not set counts as `DEFAULT_ARRAY`.
    """
    fading = settings.fading.with_default_array(*DEFAULT_ARRAY)
    if fading.is_ofdm:
        raise InvalidInput(f"fading is {fading.model}, expected flat fading with the OFDM waveform")
    validate_antenna_count("the transmit antenna count", fading.n_tx)
    if fading.n_rx < fading.n_tx:
        raise InvalidInput(
            f"the array is {fading.n_tx}x{fading.n_rx}, expected at least as many receive as "
            "transmit antennas with the OFDM waveform"
        )
    defaults = ChannelSettings(fading=settings.fading).to_dict()
    for key, value in settings.to_dict().items():
        if key not in _SUPPORTED_CHANNEL_KEYS and value != defaults.get(key):
            raise InvalidInput(
                f"{key} is {value}, but the OFDM waveform has no CSI feedback: "
                "its receiver estimates the channel"
            )


def compute_planned_snr_db(channel: Channel, is_open_loop_identity: bool) -> float:
    """Return the SNR that the codec plans for, which refers to the mean antenna pair.

    Args:
        channel: One realization.
        is_open_loop_identity: Whether the codec plans for entries of power 1, but H_p is I.
    """
    entry_power = float(mean_power(channel.h_true)) if is_open_loop_identity else 1.0
    snr_db = float(channel.csi.snr_db) + 10 * math.log10(entry_power)
    return float(np.clip(snr_db, *SNR_RANGE_DB))


def propagate_samples(
    transmission: Transmission, channel: Channel, impairments: Impairments
) -> np.ndarray:
    """Simulate the capture of one frame, complex64 [n_rx, n].

    Args:
        transmission: The frame.
        channel: One realization, which gives H_p, the SNR, the clipping level and the seed.
        impairments: The offsets and the delay.
    """
    snr_db = round(-10 * math.log10(float(channel.noise_variance)), 4)  # removes float32's error
    impairments = replace(impairments, snr_db=snr_db, clip_db=channel.clip_db)
    generator = np.random.default_rng(channel.seeds[0])
    return simulate_capture(transmission, impairments, generator, channel.h_true[0].numpy())


@dataclass(frozen=True)
class OfdmTarget(CodecTarget):
    """A codec and the modem, with simulated radios between them."""

    impairments: Impairments
    is_open_loop_identity: bool

    @classmethod
    def from_settings(
        cls,
        codec: Codec,
        size: tuple[int, int],
        fading: Fading,
        ratio: float | None,
        pilots: int | None,
        impairments: Impairments,
    ) -> OfdmTarget:
        """Plan the codec's frame as `transmit_image` does.

        Args:
            codec: The codec to evaluate.
            size: The image height and width in pixels.
            fading: The array and the fading model.
            ratio: The bandwidth ratio, or None for the model's default.
            pilots: The pilot column count, or None to let the model choose.
            impairments: An entry of `build_waveform_grid`.
        """
        is_open_loop = uses_open_loop(codec, fading.n_tx, pilots)
        plan = codec.plan(*size, fading.n_tx, fading.n_tx, ratio, pilots, is_open_loop)
        return cls(
            **vars(CodecTarget.from_plan(codec, plan, None)),
            impairments=impairments,
            is_open_loop_identity=is_open_loop and fading.model == "awgn",
        )

    @torch.inference_mode()
    def transmit_batch(self, pixels: Tensor, channel: Channel) -> MeasuredTransmission:
        request = self.plan.request
        snr_db = compute_planned_snr_db(channel[:1], self.is_open_loop_identity)
        start_time = read_uncached_clock()
        images = convert_to_float(pixels.to(self.codec.device))
        transmissions = transmit_batch(
            self.codec, images, snr_db, request.n_tx, request.ratio, request.pilots
        )
        seconds = read_uncached_clock() - start_time
        captures = [
            propagate_samples(transmission, channel[index : index + 1], self.impairments)
            for index, transmission in enumerate(transmissions)
        ]
        start_time = read_uncached_clock()
        images, outage = receive_simulated_frames(captures, self.codec, *pixels.shape[1:3])
        decoded = Reception(convert_to_pixels(images).cpu(), outage.cpu())
        seconds += read_uncached_clock() - start_time
        papr_db = torch.tensor([frame.papr_db for frame in transmissions], device="cpu")
        return MeasuredTransmission(decoded, seconds, None, papr_db)
