"""Size-limited reading of image files, and atomic writing of one or several files."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hana.errors import HanaError, InvalidInput, TooLarge

MAX_FILE_BYTES = 128 << 20
IMAGE_SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp"),
    *(".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
)


def validate_file_size(size: int) -> None:
    """Raise `TooLarge` if an image file exceeds `MAX_FILE_BYTES`.

    Args:
        size: The file size in bytes.
    """
    if size > MAX_FILE_BYTES:
        raise TooLarge(f"the file size exceeds the limit of {MAX_FILE_BYTES >> 20} MiB")


def read_file(path: Path) -> bytes:
    """Read the bytes of an image file.

    An oversized regular file is rejected unread. A pipe is read only up to the limit.

    Args:
        path: A regular file or a pipe.

    Raises:
        InvalidInput: If the file cannot be read.
        TooLarge: If it exceeds `MAX_FILE_BYTES`.
    """
    try:
        status = path.stat()
        validate_file_size(status.st_size)
        with path.open("rb") as file:
            data = file.read() if stat.S_ISREG(status.st_mode) else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(str(error.strerror).lower()) from error
    validate_file_size(len(data))
    return data


def require_readable(path: Path) -> None:
    """Reject a missing or oversized input file, with its path in the error message.

    Args:
        path: The input file.
    """
    try:
        validate_file_size(path.stat().st_size)
    except OSError as error:
        raise InvalidInput(f"{path}: {str(error.strerror).lower()}") from error
    except TooLarge as error:
        raise TooLarge(f"{path}: {error}") from error


def require_writable(path: Path) -> None:
    """Raise `HanaError` if `path` cannot be written, so that a long computation fails early.

    Args:
        path: The output file. Its parent directories are created.
    """
    probe = _make_temporary_path(Path(os.path.realpath(path)), "probe")
    with _convert_write_errors(path):
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch(exist_ok=False)
        probe.unlink()


def get_file_identity(path: Path) -> object:
    """Return a key that is equal for all links to a file and all spellings of its path.

    Args:
        path: A path that need not exist, such as 'new/../a.png'.
    """
    real_path = os.path.realpath(path)
    try:
        status = os.stat(real_path)
    except OSError:
        return real_path
    return status.st_dev, status.st_ino


class _StagedFile(NamedTuple):
    """A complete temporary file that has not yet been renamed to its target."""

    temporary: Path
    target: Path  # with symbolic links resolved
    display_path: Path  # as the user spelled it


_staged_files = ContextVar[list[_StagedFile] | None]("staged_files", default=None)


@contextmanager
def write_transaction() -> Iterator[None]:
    """Commit all files that `open_atomic` writes in this block together, or none on an error.

    The targets keep their old contents until the block ends. A nested block joins the outer one.
    """
    if _staged_files.get() is not None:
        yield
        return
    staged: list[_StagedFile] = []
    try:
        with _staged_files.set(staged):
            yield
        _commit_files(staged)
    finally:
        for file in staged:
            file.temporary.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the `write_transaction` commits.

    Outside a transaction, the commit is at the end of this block.

    Args:
        path: The output file. Its parent directories are created.

    Raises:
        HanaError: If the file cannot be written.
    """
    target = Path(os.path.realpath(path))
    temporary = _make_temporary_path(target, "partial")
    with write_transaction(), _convert_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        file = temporary.open("xb")
        try:
            with file:
                yield file
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        staged = _staged_files.get()
        assert staged is not None
        staged.append(_StagedFile(temporary, target, path))


def _commit_files(staged: list[_StagedFile]) -> None:
    """Rename the files in order. If one rename fails, restore the targets of the earlier ones."""
    backups: dict[Path, Path] = {}
    try:
        for file in staged:
            with _convert_write_errors(file.display_path):
                if len(staged) > 1 and file.target not in backups and file.target.is_file():
                    backups[file.target] = _make_temporary_path(file.target, "backup")
                    _back_up_file(file.target, backups[file.target])
                os.replace(file.temporary, file.target)
    except BaseException:
        renamed = {file.target for file in staged if not file.temporary.exists()}
        for target in renamed if len(staged) > 1 else ():
            if target in backups:
                os.replace(backups[target], target)
            else:
                target.unlink(missing_ok=True)
        _remove_files(backups.values())  # not reached if the rollback fails, so they survive
        raise
    _remove_files(backups.values())


def _back_up_file(source: Path, backup: Path) -> None:
    """Link or copy `source`, so that it still exists if the process is killed."""
    try:
        os.link(source, backup)
    except OSError:  # FAT and some network file systems have no hard links
        shutil.copy2(source, backup)


def _remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _make_temporary_path(target: Path, suffix: str) -> Path:
    return target.with_name(f".hana-{secrets.token_hex(8)}.{suffix}")


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HanaError(f"cannot write {str(path)!r}: {error.strerror or error}") from error
