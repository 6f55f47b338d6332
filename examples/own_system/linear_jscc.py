"""A tiled system of your own: one linear layer at each end."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from hana_channel.mimo import Csi
from hana_models.registry import Model, Variant
from hana_models.tiling import TiledSystem


@dataclass(frozen=True)
class LinearConfig:
    bias: bool = True


class Linear(TiledSystem):
    Config = LinearConfig

    def __init__(self, config: LinearConfig) -> None:
        super().__init__(config)
        self.encoder = nn.Linear(32 * 32 * 3, 512, config.bias)
        self.decoder = nn.Linear(512, 32 * 32 * 3, config.bias)

    def encode_tiles(self, x: Tensor, csi: Csi, columns: int) -> Tensor:
        return self.encoder(x.flatten(1))

    def decode_tiles(self, reals: Tensor, csi: Csi) -> tuple[Tensor, Tensor]:
        return self.decoder(reals.flatten(1) / 4).view(-1, 32, 32, 3), reals


MODEL = Model({"cifar10": Variant(Linear)}, weights=Path(__file__).parent)
