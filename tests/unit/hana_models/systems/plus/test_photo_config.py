"""The configuration of the photo codec."""

import pytest

from hana.errors import InvalidInput
from hana_models.registry import find_model
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.source_coder import SourceCoder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shapes": "16x16"}, "include 32x32, got '16x16'"),
        ({"shapes": "32x32 12x32"}, "sides of 4, 8, 16 or 32"),
        ({"shapes": "32x32 8x8"}, "no larger shape splits into 8x8"),
        ({"tables": 1}, "tables must be an integer of at least 2, got 1"),
        ({"tables": 10**6}, "tables must be at most 4096, got 1000000"),
        ({"colour_axes": 26}, "colour_axes must be at most 25, got 26"),
        ({"width": 2.5}, "width must be an integer of at least 1, got 2.5"),
        ({"drawings": 2}, "drawings must be a fraction from 0 to 1, got 2"),
    ],
)
def test_invalid_config_is_rejected(overrides, message):
    with pytest.raises(InvalidInput, match=message):
        find_model("hana-plus").variants["photos"].build_from_preset("tiny", overrides)


def test_default_config_matches_stored_tensor_shapes():
    coder = SourceCoder(PhotoConfig())
    shapes = {name: tuple(x.shape) for name, x in coder.restorer.state_dict().items()}
    assert {name.split(".")[0] for name in shapes} == {
        *("tables", "places", "condition", "embed", "blocks", "project")
    }
    assert (shapes["tables"], shapes["places"]) == ((768, 8), (84, 48))
    assert [codebook.levels.shape[1] for codebook in coder.shape_codebooks] == [3072, 768, 192]
    assert {tuple(codebook.frequencies.shape) for codebook in coder.shape_codebooks} == {(16, 257)}
