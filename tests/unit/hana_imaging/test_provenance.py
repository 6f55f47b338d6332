"""Provenance tags are written to and read from every output format."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from hana_imaging.provenance import (
    PROVENANCE_KEY,
    PROVENANCE_TAG,
    ResultKind,
    build_figure_metadata,
    compute_provenance_tag,
    format_tag_comment,
    read_provenance,
    read_provenance_tag,
    write_arrays,
)
from hana_imaging.read import read_picture
from hana_imaging.write import write_image

PIXELS = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
INPUT_TAG = compute_provenance_tag("an input")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_image(name, tag=None):
    write_image(Path(name), PIXELS[:4, :4], tag)
    return Path(name)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".bmp"])
def test_image_formats_except_bmp_store_tag(suffix):
    path = Path(f"a{suffix}")
    write_image(path, PIXELS)
    untagged_pixels = read_picture(path)
    assert read_provenance_tag(path) is None
    write_image(path, PIXELS, INPUT_TAG)
    assert read_provenance_tag(path) == (None if suffix == ".bmp" else INPUT_TAG)
    assert np.array_equal(read_picture(path), untagged_pixels)


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_plot_formats_store_tag(suffix):
    path = Path(f"a{suffix}")
    figure = Figure((1, 1))
    figure.savefig(path)
    assert read_provenance_tag(path) is None
    figure.savefig(path, metadata=build_figure_metadata(path, INPUT_TAG))
    assert read_provenance(path) == (ResultKind.PLOT, INPUT_TAG)


def test_tag_is_parsed_regardless_of_following_bytes():
    tags = [compute_provenance_tag(str(index)) for index in range(100)]
    assert [read_provenance_tag(create_image("a.png", tag)) for tag in tags] == tags


def test_npz_stores_tag_without_extra_key():
    write_arrays(Path("a.npz"), {"x": PIXELS}, INPUT_TAG)
    with np.load("a.npz") as stored:
        assert list(stored) == ["x"] and np.array_equal(stored["x"], PIXELS)
    assert read_provenance_tag(Path("a.npz")) == INPUT_TAG


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        (json.dumps({"format_version": 2, PROVENANCE_KEY: INPUT_TAG}), INPUT_TAG),
        (json.dumps({"global": {"core:recorder": PROVENANCE_TAG}}, indent=4), PROVENANCE_TAG),
        (f'"a","{PROVENANCE_KEY}"\n1,"{INPUT_TAG}"\n', INPUT_TAG),
        (format_tag_comment("latex") + "table", PROVENANCE_TAG),
        (format_tag_comment("markdown") + "table", PROVENANCE_TAG),
        ('{"format_version": 1, "command": "hana-models eval hana"}', None),
        ('"model","dataset","csi","ratio","pilots","fading","antennas"\n', None),
        ("\\documentclass{article}\n" + format_tag_comment("latex"), None),
        (f"a,{PROVENANCE_KEY},my notes\n1,{PROVENANCE_TAG},good\n", None),
        ('{"format_version": 1, "labels": []}', None),
        ("", None),
    ],
)
def test_text_formats_recognize_tag_only_in_its_field(text, tag):
    Path("a").write_text(text)
    assert read_provenance_tag(Path("a")) == tag


def test_archive_containing_result_has_no_tag():
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write(create_image("a.png", PROVENANCE_TAG))
    assert read_provenance_tag(Path("a.npz")) is None


def test_tag_depends_on_input_path_and_contents():
    first = compute_provenance_tag(create_image("a.png"))
    assert (
        first
        == compute_provenance_tag(Path("a.png").absolute())
        != compute_provenance_tag(create_image("b.png"))
    )
    write_image(Path("a.png"), PIXELS)
    assert compute_provenance_tag(Path("a.png")) != first
