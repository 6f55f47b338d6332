"""The one listing of a folder's pictures, for sending, training and evaluation."""

import os
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from hana.errors import InvalidInput
from hana_imaging.files import IMAGE_SUFFIXES, get_file_identity
from hana_imaging.provenance import read_provenance_tag


@dataclass(frozen=True)
class ImageListing:
    """A folder's pictures in order of path, and what was left out."""

    directory: Path
    image_paths: list[Path]
    skipped_file_counts: Counter[str]  # files, by the reason
    skipped_directory_count: int  # not entered: too deep, unreadable, or met before through a link

    def format_summary(self) -> str:
        """Such as "'kodak': took 24 pictures, skipped 3 files (2 hidden, 1 of our results)"."""
        text = f"{str(self.directory)!r}: took {_format_count(len(self.image_paths), 'picture')}, "
        text += f"skipped {_format_count(self.skipped_file_counts.total(), 'file')}"
        if self.skipped_file_counts:
            text += f" ({', '.join(f'{n} {why}' for why, n in sorted(self.skipped_file_counts.items()))})"
        if self.skipped_directory_count:
            text += f" and {_format_count(self.skipped_directory_count, 'folder')}"
        return text


def list_images(folder: Path, recursive: bool = False) -> ImageListing:
    """A folder's picture files, less hidden ones, those in hidden folders and our own results.

    Linked folders are followed. Each folder is entered once, by its real name if that is inside.
    """
    pictures, skipped, skipped_folders = list[Path](), Counter[str](), 0
    # A link to a folder above this one would bring in everything beside it.
    seen = {get_file_identity(above) for above in folder.resolve().parents}
    waiting = deque([folder])
    while waiting:
        current = waiting.popleft()
        try:
            entries = [] if get_file_identity(current) in seen else sorted(current.iterdir())
        except OSError as error:
            if current == folder:
                raise InvalidInput(f"{folder}: {str(error.strerror).lower()}") from error
            entries = []
            skipped_folders += 1
        skipped_folders += get_file_identity(current) in seen
        seen.add(get_file_identity(current))
        for path in entries:
            if not os.path.isdir(path):
                if why := _get_skip_reason(path):
                    skipped[why] += 1
                else:
                    pictures.append(path)
            elif not recursive:
                skipped_folders += 1
            elif path.name.startswith("."):
                skipped["hidden"] += sum(len(files) for _, _, files in path.walk())
            elif path.is_symlink():
                waiting.append(path)
            else:
                waiting.appendleft(path)
    return ImageListing(folder, sorted(pictures), +skipped, skipped_folders)


def _get_skip_reason(path: Path) -> str | None:
    """A broken link is taken, so that reading it says what is missing."""
    if path.name.startswith("."):
        return "hidden"
    special = os.path.exists(path) and not os.path.isfile(path)
    if path.suffix.lower() not in IMAGE_SUFFIXES or special:
        return "of other kinds"
    return "of our results" if read_provenance_tag(path) else None


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
