"""The MIMO channel simulator (fading, CSI feedback, amplifier, noise) and its gRPC service."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hana_channel.mimo import Channel, Csi

__all__ = ["Channel", "Csi"]


def __getattr__(name: str) -> object:
    """Import torch on first use, so that the command can parse its flags without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hana_channel import mimo

    return getattr(mimo, name)
