"""The codecs, their training and their evaluation. See docs/library.md.

Exports are imported on first use, so that `hana-models --help` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hana_models.codec import Codec
    from hana_models.data.images import read_pictures
    from hana_models.evaluation.api import evaluate
    from hana_models.evaluation.reporting import format_table, write_plot
    from hana_models.model_loader import load
    from hana_models.systems.digital.bounds import CapacityBound
    from hana_models.training.api import train
    from hana_models.transmission_config import FrameInfo

__all__ = [
    "CapacityBound",
    "Codec",
    "FrameInfo",
    "evaluate",
    "format_table",
    "load",
    "read_pictures",
    "train",
    "write_plot",
]
_EXPORT_MODULES = {
    "CapacityBound": "hana_models.systems.digital.bounds",
    "Codec": "hana_models.codec",
    "FrameInfo": "hana_models.transmission_config",
    "evaluate": "hana_models.evaluation.api",
    "format_table": "hana_models.evaluation.reporting",
    "load": "hana_models.model_loader",
    "read_pictures": "hana_models.data.images",
    "train": "hana_models.training.api",
    "write_plot": "hana_models.evaluation.reporting",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORT_MODULES})
