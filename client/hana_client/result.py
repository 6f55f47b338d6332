"""The request and result types of the client."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hana.serialization import build_wildcard_shape, deserialize_array, serialize_channel_settings
from hana.settings import ChannelSettings, CodecSettings, require_type
from hana.v1 import transmitter_pb2
from hana_imaging.files import read_file, validate_file_size
from hana_imaging.provenance import PROVENANCE_TAG
from hana_imaging.read import Pixels
from hana_imaging.write import encode_image, write_image

ImageSource = str | Path | bytes | np.ndarray
"""A file's path, a file's bytes, or uint8 RGB pixels [height, width, 3]."""


@dataclass(frozen=True)
class Request:
    """One image and the settings with which to send it."""

    picture: ImageSource
    channel: ChannelSettings = ChannelSettings()
    codec: CodecSettings = CodecSettings()
    trace: bool = False

    def to_message(self) -> transmitter_pb2.SendRequest:
        """Read the image and build the message. A missing seed is drawn now, for all retries."""
        expected = "a path, a file's bytes or a uint8 array"
        require_type("picture", self.picture, str | PathLike | bytes | np.ndarray, expected)
        require_type("the channel", self.channel, ChannelSettings, "a ChannelSettings")
        require_type("the codec", self.codec, CodecSettings, "a CodecSettings")
        if isinstance(self.picture, np.ndarray):
            data = encode_image(self.picture)
        else:
            data = (
                self.picture if isinstance(self.picture, bytes) else read_file(Path(self.picture))
            )
        validate_file_size(len(data))
        return transmitter_pb2.SendRequest(
            image=data,
            channel=serialize_channel_settings(self.channel),
            model=self.codec.model.encode(errors="replace").decode(),
            ratio=self.codec.ratio,
            pilots=self.codec.pilots,
            modulation=self.codec.modulation,
            code_rate=self.codec.code_rate,
            trace=bool(self.trace),
        )


@dataclass(frozen=True)
class Result:
    """A received image. The fields between `pixels` and `trace` are those of `send --json`."""

    pixels: Pixels
    width: int
    height: int
    model: str
    weights: str
    tiled: bool
    fingerprint: str
    seed: int
    snr_db: float
    sigma_e: float
    sigma_e2: float
    fading: str
    antennas: int
    correlation: float
    rician_k: float
    matrices: str | None
    geometry: str | None
    delay_spread_ns: float | None
    speed_kmh: float | None
    carrier_ghz: float | None
    assumed_snr_db: float | None
    assumed_sigma_e2: float | None
    no_csi: bool
    csi_at: str
    csi_delay_ms: float | None
    feedback_bits: int | None
    clip_db: float | None
    symbols: int
    pilots: int
    modulation: str | None
    code_rate: float | None
    bandwidth_ratio: float
    power: float
    papr_db: float
    psnr_db: float
    outage: bool
    latency_ms: float
    encode_ms: float
    decode_ms: float
    trace: dict[str, np.ndarray]

    @classmethod
    def from_message(
        cls, response: transmitter_pb2.SendResponse, channel: ChannelSettings, latency_ms: float
    ) -> Result:
        """Build a result from the transmitter's response.

        Args:
            response: The response to one Send request.
            channel: The channel settings of the request.
            latency_ms: The round-trip time that the client measured.
        """
        info = response.info
        fading = channel.fading.with_default_array(response.n_tx, response.n_rx)
        channel = replace(channel, fading=fading)
        return cls(
            pixels=deserialize_array(
                response.pixels, "pixels", np.uint8, (info.height, info.width, 3)
            ),
            width=info.width,
            height=info.height,
            model=info.model,
            weights=info.weights,
            tiled=response.tiled,
            fingerprint=info.fingerprint,
            seed=response.seed,
            **channel.to_dict(),
            symbols=response.symbols,
            pilots=response.pilots,
            modulation=info.modulation or None,
            code_rate=info.code_rate or None,
            bandwidth_ratio=response.symbols / (3 * info.width * info.height),
            power=round(response.power, 4),
            papr_db=round(response.papr_db, 3),
            psnr_db=response.psnr_db,
            outage=response.outage,
            latency_ms=round(latency_ms, 3),
            encode_ms=round(response.encode_ms, 3),
            decode_ms=round(response.decode_ms, 3),
            trace={
                name: deserialize_array(
                    tensor, name, np.complex64, build_wildcard_shape(tensor, 2, 3)
                )
                for name, tensor in response.trace.items()
            },
        )

    def to_dict(self) -> dict[str, Any]:
        """Return every field except the arrays."""
        return {key: value for key, value in vars(self).items() if key not in ("pixels", "trace")}

    def save(self, path: str | Path) -> None:
        """Write the received image.

        Args:
            path: The output file. Its suffix selects the format.
        """
        write_image(Path(path), self.pixels, PROVENANCE_TAG)
