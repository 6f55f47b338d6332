"""The base class of the transmitter and receiver services."""

import torch

from hana.service.server import Service, ServiceSettings
from hana.settings import DEFAULT_MODEL, Fading
from hana_channel.mimo import Channel
from hana_models.devices import select_device
from hana_models.inference import transmit_pixels
from hana_models.model_loader import load_all_codecs

WARM_UP_IMAGE_SIZES = (32, 160)
"""The side lengths of a thumbnail, and of an image whose frame is long enough for a header."""
DEFAULT_THREAD_COUNT = min(max(1, torch.get_num_threads() // 2), 16)
"""Half the cores. It is read on import, before a service in this process changes the count."""


class CodecService(Service):
    """A service that serves every model. All but the default model are loaded on first use."""

    def __init__(self, settings: ServiceSettings) -> None:
        super().__init__(settings)
        self.thread_count = settings.threads or DEFAULT_THREAD_COUNT
        self.device = select_device(settings.device)
        self.codecs = load_all_codecs(self.device, settings.weights)

    def prepare_worker(self) -> None:
        torch.set_num_threads(self.thread_count)  # MKL's thread count is thread-local

    def warm_up(self) -> None:
        codec = self.codecs[DEFAULT_MODEL]
        for side in WARM_UP_IMAGE_SIZES:
            channel = Channel.draw([0], 10, 0.01, Fading(*codec.get_default_array(side, side)))
            transmit_pixels(
                codec, torch.randint(256, (1, side, side, 3), dtype=torch.uint8), channel
            )
