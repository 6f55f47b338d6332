"""Parsing of `mine.py:MODEL@FILE.safetensors`, which the client and the models share."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKPOINT_SUFFIX = ".safetensors"
_PLUGIN_PATTERN = r"(?P<plugin>(?P<path>.+?\.py):(?P<attribute>\w+))"


class PluginReference(NamedTuple):
    """The parts of `mine.py:MODEL`."""

    path: Path
    attribute: str

    @property
    def name(self) -> str:
        """The model name: `mine` for mine.py:MODEL, and `mine-small` for mine.py:SMALL."""
        stem = self.path.stem
        return stem if self.attribute == "MODEL" else f"{stem}-{self.attribute.lower()}"


def parse_plugin_reference(text: str) -> PluginReference | None:
    """Parse a plugin reference, or return None if `text` has another form.

    Args:
        text: A model reference, such as 'mine.py:MODEL'.
    """
    match = re.fullmatch(_PLUGIN_PATTERN, text)
    return PluginReference(Path(match["path"]), match["attribute"]) if match else None


def split_model_reference(text: str) -> tuple[str | None, str | None]:
    """Split a model reference into its plugin and its checkpoint path.

    Args:
        text: A registered name, 'FILE.safetensors', 'mine.py:MODEL' or
            'mine.py:MODEL@FILE.safetensors'.

    Returns:
        The plugin and the checkpoint, each None if absent. A registered name has neither.
    """
    if match := re.fullmatch(_PLUGIN_PATTERN + r"(?:@(?P<checkpoint>.+))?", text):
        return match["plugin"], match["checkpoint"]
    return None, text if text.endswith(CHECKPOINT_SUFFIX) else None
