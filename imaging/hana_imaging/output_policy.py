"""The overwrite policy for every file that a command writes.

- No output is an input or another output, with `--force` or without.
- A file that the user names is replaced only if it is a result of the same kind, or with
  `--force`. Otherwise the command fails, so reserve every output before starting the work.
- A default name gets a numeric suffix, unless the existing file is the result for the same input
  or `--force` is given.
"""

import os
from collections.abc import Callable, Collection, Iterable
from itertools import count
from pathlib import Path

from hana.errors import UsageError
from hana_imaging.files import get_file_identity, require_writable
from hana_imaging.provenance import (
    ResultKind,
    compute_provenance_tag,
    read_provenance,
    read_provenance_tag,
)

MAX_STEM_BYTES = 230
"""The longest stem for which a file name with a number and a suffix stays within 255 bytes."""


class OutputPolicy:
    """The paths that one command may write.

    Args:
        inputs: The files that the command reads. None entries are ignored.
        force: Whether `--force` was given.
    """

    def __init__(self, inputs: Iterable[Path | str | None], force: bool = False) -> None:
        self._input_identities = {get_file_identity(Path(path)) for path in inputs if path}
        self._reserved_paths: set[str] = set()
        self._is_forced = force

    def reserve_path(self, path: Path, kind: ResultKind, suffixes: Collection[str] = ()) -> Path:
        """Reserve an output path that the user named, and return it.

        Args:
            path: The output file.
            kind: The kind of result that will be written.
            suffixes: The allowed suffixes. If empty, any suffix is allowed.

        Raises:
            UsageError: If the policy forbids writing `path`.
        """
        name = repr(str(path))
        real_path = Path(os.path.realpath(path))
        if not self._is_unused(real_path):
            raise UsageError(f"the output {name} is also an input or another output")
        if suffixes and path.suffix.lower() not in suffixes:
            expected = ", ".join(suffixes)
            raise UsageError(f"cannot write {name}: its name must end in one of {expected}")
        if os.path.exists(real_path) and not os.path.isfile(real_path):
            raise UsageError(f"cannot write {name}: it exists, and is not a regular file")
        if os.path.exists(real_path) and not self._is_forced:
            existing = read_provenance(real_path)
            if existing is None or existing.kind is not kind:
                reason = (
                    f"holds {existing.kind}, not {kind}"
                    if existing
                    else "exists and has no hana-jscc provenance tag"
                )
                raise UsageError(
                    f"{name} {reason}; choose another path, or use --force to replace it"
                )
        require_writable(path)
        self._reserved_paths.add(_fold_case(real_path))
        return path

    def reserve_default_paths(
        self,
        directory: Path,
        stem: str,
        suffixes: Iterable[str],
        provenance_tag: str,
        sidecar_suffixes: Iterable[str] = (),
    ) -> list[Path]:
        """Reserve STEM + each suffix, or else STEM-2 + each suffix, and so on.

        Files with the same tag are the result for the same input, and are reused. With `force` any
        file is reused, since these suffixes are specific to the project's outputs.

        Args:
            directory: The output directory.
            stem: The file name without number and suffix.
            suffixes: One suffix for each file. The first is the main file's.
            provenance_tag: The tag that the caller must write into the files.
            sidecar_suffixes: The suffixes that will be passed to `reserve_sidecar`. A stem whose
                sidecars remain after its main file was renamed is skipped.

        Returns:
            One path for each of `suffixes`.
        """

        def is_replaceable(existing_tag: str | None) -> bool:
            return self._is_forced or existing_tag == provenance_tag

        sidecars = () if self._is_forced else tuple(sidecar_suffixes)
        return self._reserve_first_free_paths(
            directory, stem, tuple(suffixes), is_replaceable, sidecars
        )

    def reserve_sidecar(self, path: Path, suffix: str) -> tuple[Path, str]:
        """Reserve a sidecar of a reserved file, such as X.csv for X.json.

        The user did not name the sidecar, so it never replaces an unrelated file, even with
        `force`.

        Args:
            path: The main file.
            suffix: The sidecar's suffix.

        Returns:
            The sidecar's path, and the provenance tag to write into it.
        """
        provenance_tag = compute_provenance_tag(path.name)
        [sidecar_path] = self._reserve_first_free_paths(
            path.parent, path.stem, (suffix,), lambda existing_tag: existing_tag == provenance_tag
        )
        return sidecar_path, provenance_tag

    def _reserve_first_free_paths(
        self,
        directory: Path,
        stem: str,
        suffixes: tuple[str, ...],
        is_replaceable: Callable[[str | None], bool],
        sidecar_suffixes: tuple[str, ...] = (),
    ) -> list[Path]:
        real_directory = Path(os.path.realpath(directory))

        def is_free(path: Path) -> bool:
            real_path = real_directory / path.name
            if not os.path.lexists(real_path):
                return self._is_unused(real_path)
            is_regular_file = os.path.isfile(real_path) and not os.path.islink(real_path)
            return (
                is_regular_file
                and self._is_unused(real_path)
                and is_replaceable(read_provenance_tag(real_path))
            )

        def has_orphan_sidecars(candidate: str) -> bool:
            return not os.path.lexists(directory / f"{candidate}{suffixes[0]}") and any(
                os.path.lexists(directory / f"{candidate}{suffix}") for suffix in sidecar_suffixes
            )

        while len(os.fsencode(stem)) > MAX_STEM_BYTES:
            stem = stem[:-1]
        stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        groups = (
            [directory / f"{candidate}{suffix}" for suffix in suffixes]
            for candidate in stems
            if not has_orphan_sidecars(candidate)
        )
        paths = next(group for group in groups if all(map(is_free, group)))
        self._reserved_paths.update(_fold_case(real_directory / path.name) for path in paths)
        return paths

    def _is_unused(self, real_path: Path) -> bool:
        """Return whether a path without symbolic links is neither reserved nor an input."""
        is_input = self._input_identities and get_file_identity(real_path) in self._input_identities
        return not is_input and _fold_case(real_path) not in self._reserved_paths


def _fold_case(real_path: Path) -> str:
    """Return the key of a reserved path. Some file systems are case-insensitive."""
    return str(real_path).casefold()
