"""The file size limit and atomic writes."""

import pytest

from hana.errors import HanaError, TooLarge
from hana_imaging.files import MAX_FILE_BYTES, open_atomic
from hana_imaging.read import read_picture


def test_oversized_file_is_rejected(tmp_path):
    with (tmp_path / "big.png").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(TooLarge, match="128 MiB"):
        read_picture(tmp_path / "big.png")


def test_failed_write_keeps_old_file_and_removes_temporary(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(HanaError, match="No space"), open_atomic(tmp_path / "a") as file:
        file.write(b"partial")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
