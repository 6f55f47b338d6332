"""PNG files that `write_image` encodes, as Pillow and `read_picture` decode them."""

import io

import numpy as np
import pytest
from PIL import Image

from hana_imaging.read import read_picture
from hana_imaging.write import encode_image, write_image


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:1, :1], np.s_[:3, :4], np.s_[::-2, ::3, ::-1]])
def test_png_is_lossless_and_has_valid_software_chunk(tmp_path, photo, index):
    path = tmp_path / "a.png"
    write_image(path, photo[index], "a tag")
    with Image.open(path) as image:  # validates the checksums of the chunks before IDAT
        assert image.info["Software"] == "a tag" and np.array_equal(image, photo[index])
    decoded = read_picture(path)
    assert np.array_equal(decoded, photo[index]) and decoded.flags.writeable


def test_png_size_is_close_to_pillow_default(photo):
    reference = io.BytesIO()
    Image.fromarray(photo).save(reference, "PNG")
    assert len(encode_image(photo)) < 1.15 * reference.tell()
    assert len(encode_image(np.zeros_like(photo))) < photo.size / 100
