"""A scheme with trainable weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_channel.mimo import Channel, Csi
from hana_models.phy.power_allocation import MIN_NOISE_VARIANCE
from hana_models.phy.receiver_csi import (
    convert_to_open_loop,
    limit_noise_variance,
    scale_to_mean_spectrum,
)
from hana_models.scheme import Decoded, Layout, Scheme

DEFAULT_ANTENNA_COUNT = 16
"""The antenna count at each end of the paper's link."""


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, and then restore the mode of each submodule."""
    # `Module.modules` also builds every name, which is 5% of a thumbnail's transmission.
    modules: list[nn.Module | None] = [module]
    for parent in modules:
        if parent is not None:
            modules += parent._modules.values()
    training_modules = [child for child in modules if child is not None and child.training]
    for submodule in training_modules:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True


class System(Scheme, nn.Module):
    """A joint source-channel codec that can be trained.

    A subclass takes its configuration, a dataclass of JSON values, as its only argument, and
    writes `layout`, `encode` and `decode`. Its `hana_models.recipe.Recipe` defines how it is
    trained.
    """

    Config: ClassVar[type]
    tile: int = 32
    """The side in pixels of the square tile that the default `layout` counts."""
    antennas: int | None = DEFAULT_ANTENNA_COUNT
    """The antenna count at each end of the only array that the default `layout` supports."""
    supports_receiver_csi = True
    stores_float16: ClassVar[bool] = True
    """Whether a checkpoint rounds its matrices to float16."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def default_array(self) -> tuple[int, int]:
        """The (n_tx, n_rx) that is used when the request specifies no array."""
        return self.antennas or DEFAULT_ANTENNA_COUNT, self.antennas or DEFAULT_ANTENNA_COUNT

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        """Compute a layout of whole tiles, on the default array and without pilots."""
        if (n_tx, n_rx) != self.default_array:
            raise InvalidInput(
                f"this model is tied to a {self.antennas}x{self.antennas} array, not {n_tx}x{n_rx}"
            )
        if pilots:
            raise InvalidInput(f"pilots is {pilots}, but this model sends no pilots")
        tile_count = math.ceil(height / self.tile) * math.ceil(width / self.tile)
        return Layout(height, width, tile_count * self.get_columns_per_tile(ratio), 0)

    def get_columns_per_tile(self, ratio: float | None) -> int:
        """Return the channel use count per tile. A variable-rate system overrides this.

        Args:
            ratio: The requested bandwidth ratio, or None for the system's default.
        """
        if ratio is not None and not math.isclose(ratio, self.ratio, rel_tol=0.01):
            raise InvalidInput(
                f"these weights send only at a ratio of 1/{1 / self.ratio:.3g}, "
                f"not 1/{1 / ratio:.3g}"
            )
        return round(self.ratio * 3 * self.tile**2 / self.default_array[0])

    def adapt_csi(self, csi: Csi, layout: Layout) -> Csi:
        """Adapt the CSI of a link without feedback to what this kind of system expects."""
        if csi.csi_at == "both":
            return csi
        if self.sends_pilots and layout.pilots != 0:
            return convert_to_open_loop(csi)
        csi = limit_noise_variance(csi, MIN_NOISE_VARIANCE)
        is_tied_to_array = self.antennas is not None and not self.any_ratio
        return scale_to_mean_spectrum(csi) if is_tied_to_array else csi

    def adapt_channel(self, channel: Channel, layout: Layout) -> Channel:
        """Apply `adapt_csi` at both ends of a channel.

        Args:
            channel: One channel for each image.
            layout: The result of `layout`.
        """
        if channel.receiver_only_csi is None:
            return replace(channel, csi=self.adapt_csi(channel.csi, layout))
        return replace(
            channel,
            csi=self.adapt_csi(channel.csi, layout),
            receiver_only_csi=self.adapt_csi(channel.receiver_only_csi, layout),
        )

    def forward(self, pictures: Tensor, channel: Channel, layout: Layout) -> tuple[Tensor, Decoded]:
        """Run one differentiable transmission.

        Args:
            pictures: float32 [B, 3, H, W] in [0, 1].
            channel: One channel for each image.
            layout: The result of `layout`.

        Returns:
            z_C, complex64 [B, m, d], and the receiver's output.
        """
        channel = self.adapt_channel(channel, layout)
        z_c = self.encode(pictures, channel.csi, layout)
        return z_c, self.decode(channel.carry(z_c), channel.receiver_csi, layout)
