"""The Python client of the link. It never imports torch.

>>> with Client("127.0.0.1:50051") as client:
...     result = client.send("image.png", snr_db=5, sigma_e=0.05)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hana.errors import HanaError
from hana.settings import ChannelSettings, CodecSettings, Fading

if TYPE_CHECKING:
    from hana.service.client import Tls
    from hana_client.api import Client, Request, Result

__all__ = [
    "ChannelSettings",
    "Client",
    "CodecSettings",
    "Fading",
    "HanaError",
    "Request",
    "Result",
    "Tls",
]


def __getattr__(name: str) -> Any:
    """Load gRPC and NumPy on first use, so that `hana-client --help` needs neither."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("hana_client.api"), name)
