"""The hana-plus models, and their sizes."""

from dataclasses import replace

from hana_models.data.images import CIFAR10, PHOTOS
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY, Model, Variant
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.system import Photo
from hana_models.systems.plus.recipes import (
    DISTILLATION_STAGES,
    STAGES,
    PhotoRecipe,
    ThumbnailRecipe,
)
from hana_models.systems.plus.thumbnail.system import Thumbnail, ThumbnailConfig

_FAST_PHOTO_CONFIG = PhotoConfig(
    shapes="32x32 16x32 32x16 16x16 8x32 32x8 8x16 16x8 8x8",
    tables=128,
    colour_axes=8,
    chroma_cuts=False,
    width=48,
    depth=2,
    embedding=16,
    drawings=0.1,
)
_LARGE_PHOTO_CONFIG = replace(
    _FAST_PHOTO_CONFIG,
    shapes=_FAST_PHOTO_CONFIG.shapes + " 4x32 32x4 4x16 16x4",
    tables=256,
    fitting_rounds=100,
    colour_axes=12,
    chroma_cuts=True,
    width=96,
    depth=6,
)
_TINY_PHOTO_CONFIG = PhotoConfig(
    shapes="32x32 16x32 16x16 8x8",
    tables=8,
    fitting_rounds=2,
    colour_axes=2,
    width=8,
    depth=1,
    coarse_width=8,
    coarse_depth=1,
)
_TINY_THUMBNAIL_CONFIG = ThumbnailConfig(12, 1, "a", "c")
_LARGE_THUMBNAIL_CONFIG = ThumbnailConfig(width=144, heads=4, encoder="cacaca", decoder="cacacaca")

_THUMBNAIL_VARIANT = Variant(
    Thumbnail, {"tiny": _TINY_THUMBNAIL_CONFIG}, ThumbnailRecipe(STAGES, DISTILLATION_STAGES)
)
_PHOTO_VARIANT = Variant(
    Photo,
    {"compact": _FAST_PHOTO_CONFIG, "paper": _FAST_PHOTO_CONFIG, "tiny": _TINY_PHOTO_CONFIG},
    PhotoRecipe(STAGES),
)
_LARGE_VARIANTS = {
    CIFAR10: replace(
        _THUMBNAIL_VARIANT,
        sizes={"compact": _LARGE_THUMBNAIL_CONFIG, "tiny": _TINY_THUMBNAIL_CONFIG},
    ),
    PHOTOS: replace(
        _PHOTO_VARIANT,
        sizes={
            "compact": _LARGE_PHOTO_CONFIG,
            "paper": _LARGE_PHOTO_CONFIG,
            "tiny": replace(_TINY_PHOTO_CONFIG, stages=2),
        },
    ),
}

MODELS = {
    "hana-plus": Model(
        {CIFAR10: _THUMBNAIL_VARIANT, PHOTOS: _PHOTO_VARIANT}, weights=SHIPPED_WEIGHTS_DIRECTORY
    ),
    "hana-plus-large": Model(
        _LARGE_VARIANTS, weights=SHIPPED_WEIGHTS_DIRECTORY, borrows={CIFAR10: "hana-plus"}
    ),
}
