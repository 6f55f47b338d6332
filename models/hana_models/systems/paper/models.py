"""The paper's systems, and their sizes for each preset."""

from dataclasses import replace
from typing import Any

from hana_models.data.images import CIFAR10, PHOTOS
from hana_models.recipe import Stage
from hana_models.registry import SHIPPED_WEIGHTS_DIRECTORY, Model, Variant
from hana_models.systems.paper.deepjscc import DeepJscc, DeepJsccConfig, DeepJsccV, DeepJsccVConfig
from hana_models.systems.paper.deepjscc_mimo import DeepJsccMimo, DeepJsccMimoConfig
from hana_models.systems.paper.hana import Hana, HanaConfig
from hana_models.systems.paper.recipes import (
    HANA_NO_DISTILL_STAGES,
    HANA_STAGES,
    DeepJsccVRecipe,
    GridRecipe,
    HanaRecipe,
    SwinJsccRecipe,
)
from hana_models.systems.paper.semantic_codec import SwinConfig
from hana_models.systems.paper.swinjscc import SwinJscc

_COMPACT_THUMBNAIL = SwinConfig(
    widths=(96, 64, 136),
    depths=(5, 0, 0),
    heads=(4, 1, 1),
    mlp_ratio=2,
    latent=128,
    gates=1,
    klt_start=True,
    gated_mlp=True,
)
_COMPACT_PHOTO = replace(
    _COMPACT_THUMBNAIL,
    patch=8,
    widths=(96, 112, 144),
    depths=(4, 1, 0),
    heads=(4, 4, 1),
    window=4,
    tile=64,
    reference=True,
    steady_gain=True,
    linear_pace=0.15,
)
_PAPER_THUMBNAIL = SwinConfig(
    patch=2, widths=(128, 256), depths=(2, 4), heads=(4, 8), window=2, mlp_ratio=4, gates=7
)
_PAPER_PHOTO = replace(
    _PAPER_THUMBNAIL,
    widths=(128, 192, 256, 320),
    depths=(2, 2, 6, 2),
    heads=(4, 6, 8, 10),
    window=8,
    latent=32,
    tile=64,
)
_SWIN_CONFIGS = {
    CIFAR10: {
        "paper": _PAPER_THUMBNAIL,
        "compact": _COMPACT_THUMBNAIL,
        "tiny": SwinConfig(widths=(16,), depths=(1,), gates=1),
    },
    PHOTOS: {
        "paper": _PAPER_PHOTO,
        "compact": _COMPACT_PHOTO,
        "tiny": replace(_COMPACT_PHOTO, widths=(8, 12, 16), depths=(2, 1, 0)),
    },
}
_ADAPTOR_OVERRIDES: dict[str, dict[str, Any]] = {
    "paper": {"adaptor_width": 256, "adaptor_depth": 6, "adaptor_heads": 4, "adaptor_hidden": 1024},
    "compact": {"adaptor_csi": "spectrum"},
    "tiny": {"adaptor_csi": "spectrum", "adaptor_depth": 1, "adaptor_hidden": 16},
}


def _build_swinjscc_model(**overrides: Any) -> Model:
    variants = {}
    for dataset, configs in _SWIN_CONFIGS.items():
        sizes = {preset: replace(config, **overrides) for preset, config in configs.items()}
        variants[dataset] = Variant(SwinJscc, sizes, SwinJsccRecipe())
    return Model(variants, weights=SHIPPED_WEIGHTS_DIRECTORY)


def _build_hana_model(stages: tuple[Stage, ...]) -> Model:
    variants = {}
    for dataset, configs in _SWIN_CONFIGS.items():
        sizes = {
            preset: HanaConfig(**vars(config), **_ADAPTOR_OVERRIDES[preset])
            for preset, config in configs.items()
        }
        variants[dataset] = Variant(Hana, sizes, HanaRecipe(stages))
    return Model(variants, weights=SHIPPED_WEIGHTS_DIRECTORY)


_DEEPJSCC = Variant(DeepJscc, {"tiny": DeepJsccConfig(widths=(8, 8, 8, 8))}, GridRecipe())
_DEEPJSCC_V = Variant(
    DeepJsccV,
    {
        "paper": DeepJsccVConfig(width=256),
        "compact": DeepJsccVConfig(width=56),
        "tiny": DeepJsccVConfig(width=8, kernel=3),
    },
    DeepJsccVRecipe(),
)
_DEEPJSCC_MIMO = Variant(
    DeepJsccMimo,
    {
        "paper": DeepJsccMimoConfig(width=256, depth=8, heads=8, hidden=1024),
        "compact": DeepJsccMimoConfig(width=96, depth=5, heads=4, hidden=192, gated_mlp=True),
        "tiny": DeepJsccMimoConfig(width=16, depth=1, heads=1, hidden=16),
    },
    GridRecipe(),
)

MODELS = {
    "hana": _build_hana_model(HANA_STAGES),
    "hana-no-distill": _build_hana_model(HANA_NO_DISTILL_STAGES),
    "swinjscc": _build_swinjscc_model(),
    "swinjscc-no-sa": _build_swinjscc_model(gates=0),
    "deepjscc-mimo": Model({CIFAR10: _DEEPJSCC_MIMO}, weights=SHIPPED_WEIGHTS_DIRECTORY),
    "deepjscc-v": Model({CIFAR10: _DEEPJSCC_V}, weights=SHIPPED_WEIGHTS_DIRECTORY),
    "deepjscc": Model({CIFAR10: _DEEPJSCC}, weights=SHIPPED_WEIGHTS_DIRECTORY),
}
