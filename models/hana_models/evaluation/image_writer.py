"""Saving an evaluation's received images, with one subdirectory for each result row."""

import hashlib
import json
import re
from pathlib import Path

from torch import Tensor

from hana.errors import UsageError
from hana_imaging.files import require_writable
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import compute_provenance_tag, read_provenance_tag
from hana_imaging.reporting import keys
from hana_imaging.reporting.results import Row
from hana_imaging.write import write_image
from hana_models.data.datasets import ImageDataset
from hana_models.evaluation.job import EvaluationJob

MAX_LABEL_BYTES = 200
"""The longest readable part of a subdirectory's name. File systems allow 255 bytes in all."""


class ImageWriter:
    """Writes each received image as DIRECTORY/MODEL_SETTINGS_DIGEST/NAME.png.

    The user names none of these files, so they replace only the result of the same transmission,
    even with `--force`. Any other file is kept, and the new one gets a numeric suffix.

    Args:
        directory: The output directory.
        job: The job, whose points give the subdirectories.
        data: The images, whose relative paths or indices give the file names.
    """

    def __init__(self, directory: Path, job: EvaluationJob, data: ImageDataset) -> None:
        if directory.exists() and not directory.is_dir():
            raise UsageError(f"cannot save images in {str(directory)!r}: it is not a directory")
        require_writable(directory / "image.png")
        rows = [
            {key: value for key, value in point.settings.items() if not keys.is_function_key(key)}
            for point in job.points
        ]
        varying_keys = [
            key
            for key in rows[0]
            if key not in ("model", "sigma_e", *keys.INCIDENTAL_KEYS) and keys.is_varying(rows, key)
        ]
        self._directories = [directory / _format_directory_name(row, varying_keys) for row in rows]
        self._draw_count = job.draw_count
        count = len(data.images)
        self._file_names = data.file_names or [
            f"{index:0{len(str(count - 1))}}" for index in range(count)
        ]
        self._output_policy = OutputPolicy([])

    def write_batch(
        self, point_index: int, draw_index: int, indices: list[int], pixels: Tensor
    ) -> None:
        """Write the images that were received at one point, in one draw.

        Args:
            point_index: The index of the result row.
            draw_index: The index of the channel realization.
            indices: The B indices of the images in the data set.
            pixels: uint8 [B, H, W, 3], on the CPU.
        """
        for index, image in zip(indices, pixels.numpy(), strict=True):
            path, tag = self._get_path_and_tag(point_index, draw_index, index)
            [path] = self._output_policy.reserve_default_paths(
                path.parent, path.stem, [path.suffix], tag
            )
            write_image(path, image, tag)

    def has_files(self, image_index: int) -> bool:
        """Return whether an earlier run wrote an image at every point and in every draw.

        Args:
            image_index: The image's index in the data set.
        """
        files = (
            self._get_path_and_tag(point_index, draw_index, image_index)
            for point_index in range(len(self._directories))
            for draw_index in range(self._draw_count)
        )
        return all(read_provenance_tag(path) == tag for path, tag in files)

    def _get_path_and_tag(
        self, point_index: int, draw_index: int, image_index: int
    ) -> tuple[Path, str]:
        directory = self._directories[point_index]
        suffix = f".draw{draw_index}.png" if self._draw_count > 1 else ".png"
        path = (directory / self._file_names[image_index]).with_suffix(suffix)
        return path, compute_provenance_tag(f"{directory.name} {image_index} {draw_index}")


def _format_directory_name(settings: Row, varying_keys: list[str]) -> str:
    """Return a name such as "hana_snr_db=10_3f9c01ab". The digest covers every setting."""
    parts = [f"{key}={keys.format_value(settings[key])}" for key in varying_keys]
    label = re.sub(r"[^\w.=+-]+", "-", "_".join([settings["model"], *parts])).lstrip(".-")
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    return f"{label.encode()[:MAX_LABEL_BYTES].decode(errors='ignore')}_{digest}"
