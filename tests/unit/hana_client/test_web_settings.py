"""The web UI's settings, displayed command, download names and static files."""

import re
import shlex
import subprocess

import pytest

from hana_client.web.app import STATIC_DIRECTORY
from hana_client.web.settings import (
    ALLOWED_FLAGS,
    build_download_name,
    build_request,
    build_send_command,
)
from helpers import SAMPLE


def test_send_command_keeps_values_from_parsing_as_flags():
    arguments = shlex.split(build_send_command("a.png", {"model": "--force", "snr": "-3"}))
    assert arguments[2:] == ["a.png", "--model=--force", "--snr", "-3"]


@pytest.mark.parametrize(
    "name",
    [
        "Shot 9.41\u202fAM.png",
        "a\u00a0b.png",
        "👩\u200d🔬.png",
        "it's\x1b1\n\\n\u202e.png",
        "=a.png",
    ],
)
def test_send_command_quotes_the_file_name(name, tmp_path):
    (tmp_path / name).write_text("content")
    command = build_send_command(name, {})
    assert not {"\x1b", "\n", "\u202e"} & set(command)
    script = command.replace("hana-client send", "cat")
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path) == b"content"


def test_download_names_are_distinct_and_within_255_bytes():
    flags = dict.fromkeys(sorted(ALLOWED_FLAGS - {"no-csi"}), "1/123456")
    variants = [flags, flags | {"no-csi": "1"}, *(flags | {key: "2"} for key in flags)]
    names = {build_download_name(f"{'图' * 80}.png", variant) for variant in variants}
    assert len(names) == len(variants)
    assert all(len(name.encode()) <= 255 and "/" not in name for name in names)


def test_controls_match_flags_and_placeholders_match_defaults():
    html = (STATIC_DIRECTORY / "index.html").read_text()
    assert set(re.findall(r'<(?:input|select)[^>]* name="([^"]+)"', html)) == ALLOWED_FLAGS - {
        "model"
    }
    placeholders = re.findall(r' name="([^"]+)"[^>]* placeholder="([\d.]+|auto)"', html)
    assert len(placeholders) == 7
    default_request = build_request(b"", {"seed": "1"})
    assert build_request(b"", dict(placeholders, seed="1")) == default_request


def test_static_sample_equals_the_repository_sample():
    assert (STATIC_DIRECTORY / "coffee.png").read_bytes() == SAMPLE.read_bytes()
