"""Images to OFDM samples and back: the modem's public interface. See docs/radio.md."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hana.errors import HanaError, InvalidInput, UnknownModel
from hana.settings import SNR_RANGE_DB, CodecSettings, require_range, require_type
from hana_channel.csi import Csi
from hana_imaging.read import validate_image_size
from hana_models.codec import Codec, Reception
from hana_models.data.images import select_dataset
from hana_models.model_loader import load_registered_codec
from hana_models.phy.waveform.ofdm.descriptor import (
    ImageDescriptor,
    round_snr,
    shorten_fingerprint,
    shorten_model_name,
)
from hana_models.phy.waveform.ofdm.impairments import Echo, Impairments, simulate_capture
from hana_models.phy.waveform.ofdm.receiver import (
    Failure,
    FailureReason,
    ReceivedFrame,
    receive_frames,
)
from hana_models.phy.waveform.ofdm.sample_buffer import Capture
from hana_models.phy.waveform.ofdm.transmitter import (
    Transmission,
    modulate_frame,
    validate_antenna_count,
)
from hana_models.phy.waveform.recording import write_waveform
from hana_models.phy.waveform.sample_reader import open_capture
from hana_models.registry import get_registered_models
from hana_models.transmission_config import FrameInfo

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "Echo",
    "Failure",
    "FailureReason",
    "Impairments",
    "ReceivedImage",
    "Transmission",
    "open_capture",
    "receive_images",
    "simulate_capture",
    "simulate_link",
    "transmit_image",
    "write_waveform",
]

MAX_SNR_SHORTFALL_DB = 3.0  # under the planned SNR, beyond which an image gets a warning
AMPLE_SNR_DB = 25.0  # an SNR above it gets no warning, whatever was planned
OUTAGE_GRAY = 0.5


@dataclass(frozen=True)
class ReceivedImage:
    """One frame's image.

    Attributes:
        image: Float32 [1, 3, H, W] in [0, 1].
        outage: Whether the codec lost its digital part.
        warning: One sentence if the image may be wrong, which must be shown to the user.
        descriptor: What the signal field says of the image.
        frame: The demodulated frame, with its `report`.
    """

    image: Tensor
    outage: bool
    warning: str | None
    descriptor: ImageDescriptor
    frame: ReceivedFrame

    def build_figure(self, sample_rate: float | None = None) -> Figure:
        """Draw the frame's spectrum, channel and constellations.

        Args:
            sample_rate: In Hz. Without it, frequencies are in cycles per sample.
        """
        from hana_models.phy.waveform.ofdm.plot import build_frame_figure  # imports Matplotlib

        return build_frame_figure(self.frame, sample_rate)


def transmit_image(
    codec: Codec,
    image: Tensor,
    snr_db: float,
    *,
    n_tx: int = 1,
    ratio: float | None = None,
    pilots: int | None = None,
) -> Transmission:
    """Encode an image as one OFDM frame.

    Args:
        codec: Any model that runs on an `n_tx` x `n_tx` array.
        image: Float [1, 3, H, W] in [0, 1].
        snr_db: The SNR that the codec plans for.
        n_tx: 1, 2 or 4 antennas, without feedback.
        ratio: The codec's symbols for each color value. None lets the model choose.
        pilots: The codec's own pilot columns. None lets the model choose.

    Returns:
        The samples, with their overhead and PAPR.

    Raises:
        InvalidInput: If an argument is out of range, or the model does not run on that array.
    """
    require_type("image", image, Tensor, "a tensor")
    if image.ndim != 4 or len(image) != 1:
        raise InvalidInput(f"image has shape {list(image.shape)}, expected [1, 3, H, W]")
    return transmit_batch(codec, image, snr_db, n_tx, ratio, pilots)[0]


def transmit_batch(
    codec: Codec, images: Tensor, snr_db: float, n_tx: int, ratio: float | None, pilots: int | None
) -> list[Transmission]:
    """Encode `images` [B, 3, H, W] as one frame each. The rest is as for `transmit_image`."""
    require_type("codec", codec, Codec, "a Codec, such as the result of hana_models.load")
    require_type("n_tx", n_tx, Integral, "an integer")
    validate_antenna_count("n_tx", n_tx)
    require_range("snr_db", snr_db, *SNR_RANGE_DB)
    snr_db = round_snr(float(snr_db))
    is_open_loop = uses_open_loop(codec, n_tx, pilots)
    csi = _build_csi(len(images), n_tx, snr_db, is_open_loop)
    with torch.no_grad():
        symbols, info = codec.encode(images, csi, ratio, pilots)
    if is_open_loop:
        # The codec gives its streams unequal powers. This evens them over the antennas, which
        # lowers the PAPR, and to the receiver it is part of the channel.
        symbols = torch.fft.fft(symbols.cpu(), dim=1, norm="ortho")
    descriptor = ImageDescriptor(
        model=info.model,
        fingerprint=shorten_fingerprint(info.model, info.fingerprint),
        height=info.height,
        width=info.width,
        ratio=info.ratio,
        pilots=info.pilots,
        planned_snr_db=snr_db,
        frame_revision=info.frame_revision,
        is_open_loop=is_open_loop,
    )
    return [modulate_frame(frame, descriptor.to_bytes()) for frame in symbols.numpy(force=True)]


def receive_images(
    capture: Capture, codec: Codec | None = None, device: torch.device | str = "cpu"
) -> Iterator[ReceivedImage | Failure]:
    """Decode every frame in a capture.

    Args:
        capture: As for `receive_frames`.
        codec: Used for the frames that were made with its weights. Other frames load the
            registered model that they name; a frame can never name a file.
        device: For the models that are loaded.

    Yields:
        One result for each frame, in order. A capture without any gives one Failure.

    Raises:
        InvalidInput: As `receive_frames` does.
    """
    load_model = functools.cache(functools.partial(load_registered_codec, device=device))
    find_weights = functools.cache(functools.partial(_find_weights, codec, load_model))
    for frame in receive_frames(capture):
        yield frame if isinstance(frame, Failure) else _decode_frame(frame, find_weights)


def simulate_link(
    codec: Codec,
    image: Tensor,
    planned_snr_db: float,
    impairments: Impairments,
    generator: np.random.Generator,
    *,
    matrix: np.ndarray | None = None,
    ratio: float | None = None,
    pilots: int | None = None,
) -> Reception:
    """Send one image through the modem and simulated radios, for evaluation.

    Args:
        codec: As for `transmit_image`.
        image: Float [1, 3, H, W] in [0, 1].
        planned_snr_db: The SNR that the codec plans for. `impairments` has the true one.
        impairments: The radios and the paths.
        generator: For the noise and the phases that are drawn.
        matrix: The channel, complex [n_rx, n_tx]. The default is one antenna with a gain of 1.
        ratio: As for `transmit_image`.
        pilots: As for `transmit_image`.

    Returns:
        The received image. A frame that the modem loses is a gray outage.
    """
    n_tx = 1 if matrix is None else matrix.shape[-1]
    transmission = transmit_image(
        codec, image, planned_snr_db, n_tx=n_tx, ratio=ratio, pilots=pilots
    )
    capture = simulate_capture(transmission, impairments, generator, matrix)
    return receive_simulated_frames([capture], codec, *image.shape[2:])


def receive_simulated_frames(
    captures: list[np.ndarray], codec: Codec, height: int, width: int
) -> Reception:
    """Decode the frames of one `transmit_batch`. A frame that the modem loses is a gray outage.

    Args:
        captures: The result of `simulate_capture` for each frame.
        codec: The transmitter's codec.
        height: The height of the gray image, in pixels.
        width: Its width.

    Raises:
        HanaError: The codec failed, which is not an outage.
    """
    frames: dict[int, ReceivedFrame] = {}
    for index, capture in enumerate(captures):
        for result in receive_frames(capture):
            if isinstance(result, ReceivedFrame):
                frames.setdefault(index, result)
    shape = (len(captures), 3, height, width)
    images = torch.full(shape, OUTAGE_GRAY, dtype=torch.float32, device=codec.device)
    outage = torch.ones(len(captures), dtype=torch.bool, device=codec.device)
    if indices := list(frames):
        descriptor = ImageDescriptor.from_bytes(frames[indices[0]].metadata)
        dataset = _find_dataset(codec, descriptor)
        if dataset is None:
            raise HanaError(f"the weights of {codec.name!r} changed during the transmission")
        images[indices], outage[indices] = _run_codec(
            [*frames.values()], descriptor, codec, dataset
        )
    return Reception(images, outage)


def uses_open_loop(codec: Codec, n_tx: int, pilots: int | None) -> bool:
    """Return whether the codec plans without a channel matrix. Otherwise it plans for H = I.

    Args:
        codec: The transmitter's codec.
        n_tx: The transmit antenna count.
        pilots: The requested pilot column count, or None.
    """
    schemes = (codec.get_loaded_model(dataset).scheme for dataset in codec.weight_sources)
    return n_tx > 1 and pilots != 0 and any(scheme.sends_pilots for scheme in schemes)


def _build_csi(frame_count: int, n_tx: int, snr_db: float, is_open_loop: bool) -> Csi:
    if is_open_loop:
        return Csi.open_loop((frame_count, n_tx, n_tx), snr_db)
    identity = torch.eye(n_tx, dtype=torch.complex64)
    return Csi.from_estimate(identity.repeat(frame_count, 1, 1), snr_db)


def _decode_frame(
    frame: ReceivedFrame, find_weights: Callable[[ImageDescriptor], tuple[Codec, str] | None]
) -> ReceivedImage | Failure:
    start = frame.report.start
    descriptor = ImageDescriptor.from_bytes(frame.metadata)
    try:
        validate_image_size(descriptor.width, descriptor.height)
        CodecSettings(ratio=descriptor.ratio, pilots=descriptor.pilots)  # validates them
        match = find_weights(descriptor)
        if match is None:
            message = (
                f"the frame at sample {start:,} needs the weights {descriptor.fingerprint} of "
                f"the model {descriptor.model!r}, which are not installed; give the model that "
                "the transmitter used"
            )
            return Failure(FailureReason.MISSING_WEIGHTS, start, message)
        reception = _run_codec([frame], descriptor, *match)
    except HanaError as error:
        message = f"the frame at sample {start:,} cannot be decoded: {error}"
        return Failure(FailureReason.UNSUPPORTED, start, message)
    outage = bool(reception.outage[0])
    warning = _build_warning(frame, descriptor, outage)
    return ReceivedImage(reception.pictures, outage, warning, descriptor, frame)


def _find_weights(
    codec: Codec | None, load_model: Callable[[str], Codec], descriptor: ImageDescriptor
) -> tuple[Codec, str] | None:
    """Return the codec that has the descriptor's fingerprint, and its key for those weights."""
    for candidate in _list_codecs(descriptor.model, codec, load_model):
        if dataset := _find_dataset(candidate, descriptor):
            return candidate, dataset
    return None


def _find_dataset(codec: Codec, descriptor: ImageDescriptor) -> str | None:
    """Each set of weights that is tried is hashed, so the one for the image's size comes first."""
    preferred_dataset = select_dataset(descriptor.height, descriptor.width)
    for dataset in sorted(codec.weight_sources, key=lambda key: key != preferred_dataset):
        fingerprint = codec.get_loaded_model(dataset).fingerprint
        if shorten_fingerprint(codec.name, fingerprint) == descriptor.fingerprint:
            return dataset
    return None


def _list_codecs(
    model: str, codec: Codec | None, load_model: Callable[[str], Codec]
) -> Iterator[Codec]:
    if codec is not None:
        yield codec
    for name in [name for name in get_registered_models() if shorten_model_name(name) == model] or [
        model
    ]:
        try:
            yield load_model(name)
        except UnknownModel:
            continue


def _run_codec(
    frames: list[ReceivedFrame], descriptor: ImageDescriptor, codec: Codec, dataset: str
) -> Reception:
    """Decode frames that have the same `descriptor` as one batch."""
    snr_db = descriptor.planned_snr_db
    is_open_loop = descriptor.is_open_loop
    symbols = np.stack([_whiten_symbols(x, snr_db) if is_open_loop else x.symbols for x in frames])
    info = FrameInfo(
        model=codec.name,
        weights=dataset,
        fingerprint=codec.get_loaded_model(dataset).cached_fingerprint,
        height=descriptor.height,
        width=descriptor.width,
        ratio=descriptor.ratio,
        pilots=descriptor.pilots,
        csi=_build_csi(len(frames), symbols.shape[1], snr_db, is_open_loop),
        frame_revision=descriptor.frame_revision,
    )
    with torch.no_grad():
        return codec.decode(torch.from_numpy(symbols).to(codec.device), info)


def _whiten_symbols(frame: ReceivedFrame, planned_snr_db: float) -> np.ndarray:
    """Return y = G z + n, [n_tx, d], with the planned noise variance on each antenna.

    That is the flat MIMO channel that the codec learns from its own pilots, and knows its idle
    streams for.
    """
    variances, directions = np.linalg.eigh(frame.noise_covariance)
    gains = 10 ** (-planned_snr_db / 20) / np.sqrt(variances)
    return np.asarray((directions * gains) @ directions.conj().T @ frame.symbols)


def _build_warning(frame: ReceivedFrame, descriptor: ImageDescriptor, outage: bool) -> str | None:
    """Build the warning from the modem's pilots, so that it also covers a codec without a CRC."""
    report = frame.report
    snr_db = report.effective_snr_db
    if not descriptor.is_open_loop:  # the codec then counts on every stream
        snr_db = -10 * math.log10(frame.noise_covariance.diagonal().real.mean())
    planned_db = descriptor.planned_snr_db
    comparison = f"an effective SNR of {snr_db:.1f} dB where {planned_db:g} dB was planned"
    subject = f"the frame at sample {report.start:,}"
    if report.lost_fraction:
        lost = f"about {100 * report.lost_fraction:.3g}%"
        return f"{subject} is cut or faded: {lost} of it has no signal, so its image may be wrong"
    if outage:
        return f"{subject} lost its digital part at {comparison}, so its image is blurred or gray"
    if snr_db < min(planned_db - MAX_SNR_SHORTFALL_DB, AMPLE_SNR_DB):
        return f"{subject} arrived at {comparison}, so its image may be wrong"
    return None
