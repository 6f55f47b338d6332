"""A command-line image codec as a compressor, with a search for the best quality that fits.

    hana-models eval examples/command_line_codec.py:WEBP examples/command_line_codec.py:WEBP.bound \
        --data kodak -o webp.json

WEBP needs `cwebp` and `dwebp` (`apt install webp`). For a reference encoder such as VTM, give its
two commands and its QPs from 63 down to 0, and override `write_image` and `read_image` with the
planar YUV format that it is configured for.
"""

import subprocess
import tempfile
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image


@dataclass
class CommandLineCodec:
    """An encoder and a decoder program that convert between image files and bitstream files.

    Args:
        encode_command: The encoder's arguments, in which {input}, {output}, {width}, {height} and
            {quality} are substituted.
        decode_command: The decoder's arguments, with the same fields except {quality}.
        qualities: The values of {quality}, in order of increasing file size.
    """

    encode_command: Sequence[str]
    decode_command: Sequence[str]
    qualities: Sequence[int]

    def compress(self, image: np.ndarray, max_bytes: int) -> bytes | None:
        """Return the bitstream of the highest quality within `max_bytes`, found by bisection."""
        encode = cache(partial(self._encode_image, image))
        count = bisect_right(self.qualities, max_bytes, key=lambda quality: len(encode(quality)))
        return encode(self.qualities[count - 1]) if count else None

    def decompress(self, data: bytes, height: int, width: int) -> np.ndarray | None:
        """Return the decoded image, or None if the decoder rejects `data`."""
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "bitstream.bin")
            target = Path(directory, "image.ppm")
            source.write_bytes(data)
            fields = {"input": source, "output": target, "width": width, "height": height}
            if subprocess.run(_format_command(self.decode_command, fields), check=False).returncode:
                return None
            return self.read_image(target, height, width)

    def write_image(self, path: Path, image: np.ndarray) -> None:
        """Write the encoder's input file from uint8 RGB [height, width, 3]."""
        Image.fromarray(image).save(path)

    def read_image(self, path: Path, height: int, width: int) -> np.ndarray:
        """Read the decoder's output file as uint8 RGB [height, width, 3]."""
        with Image.open(path) as image:
            return np.array(image.convert("RGB"))

    def _encode_image(self, image: np.ndarray, quality: int) -> bytes:
        # Each call has its own directory, since a service can compress several images at once.
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "image.ppm")
            target = Path(directory, "bitstream.bin")
            self.write_image(source, image)
            height, width, _ = image.shape
            fields = {"input": source, "output": target, "width": width, "height": height}
            command = _format_command(self.encode_command, fields | {"quality": quality})
            subprocess.run(command, check=True)
            return target.read_bytes()


def _format_command(command: Sequence[str], fields: Mapping[str, object]) -> list[str]:
    return [argument.format_map(fields) for argument in command]


WEBP = CommandLineCodec(
    ["cwebp", "-quiet", "-m", "6", "-sns", "0", "-q", "{quality}", "{input}", "-o", "{output}"],
    ["dwebp", "-quiet", "{input}", "-ppm", "-o", "{output}"],
    qualities=range(101),
)
