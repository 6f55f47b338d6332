"""HANA-JSCC: SwinJSCC with a channel matrix adaptor inside each channel codec (eqs. 12-17)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hana_channel.mimo import Csi
from hana_models.nn.adaptor import ADAPTORS
from hana_models.nn.layers import build_zero_linear
from hana_models.systems.paper.semantic_codec import SwinConfig
from hana_models.systems.paper.swinjscc import SwinJscc


@dataclass(frozen=True)
class HanaConfig(SwinConfig):
    """The configuration of SwinJSCC, extended by that of the adaptors."""

    adaptor_width: int = 64  # the paper's d': a multiple of a tile's real symbols per antenna
    adaptor_depth: int = 2
    adaptor_heads: int = 2
    adaptor_hidden: int = 128  # the hidden width of the MLP
    adaptor_csi: str = "matrix"  # as in the paper, or "spectrum": see hana_models.nn.adaptor


class Hana(SwinJscc):
    """The HANA-JSCC system.

    The transmitter's channel codec is `compress` (E_C1), `send_adaptor` (E_CMA) and `to_symbols`
    (E_C2). The receiver's is `from_symbols` (D_C1), `receive_adaptor` (D_CMA) and `recover` (D_C2).
    """

    Config = HanaConfig

    def __init__(self, config: HanaConfig) -> None:
        reals_per_stream = config.reals_per_stream
        width = config.adaptor_width
        if width < reals_per_stream or width % reals_per_stream:
            raise ValueError(f"adaptor_width must be a multiple of {reals_per_stream}, got {width}")
        if config.adaptor_csi not in ADAPTORS:
            raise ValueError(
                f"adaptor_csi must be one of {', '.join(ADAPTORS)}, got {config.adaptor_csi!r}"
            )
        self.features_per_symbol = width // reals_per_stream
        super().__init__(config)
        self.send_adaptor, self.receive_adaptor = (
            ADAPTORS[config.adaptor_csi](
                config.antennas,
                width,
                config.adaptor_heads,
                config.adaptor_hidden,
                config.adaptor_depth,
            )
            for _ in range(2)
        )
        self.to_symbols = build_zero_linear(width, reals_per_stream)
        self.from_symbols = nn.Linear(reals_per_stream, width)
        with torch.no_grad():  # one feature of each symbol passes through unchanged
            self.to_symbols.weight[:, :: self.features_per_symbol] = torch.eye(reals_per_stream)
            self.from_symbols.weight[:: self.features_per_symbol] = torch.eye(reals_per_stream)
            self.from_symbols.bias.zero_()

    def apply_transmit_adaptor(self, tokens: Tensor, csi: Csi) -> Tensor:
        """Map antenna tokens to real symbols by eqs. 13 and 14.

        Args:
            tokens: Antenna tokens [N, antennas, reals_per_stream * features_per_symbol].
            csi: The CSI of each of the N tiles.
        """
        return self.send_adaptor.apply_gains(self.to_symbols(self.send_adaptor(tokens, csi)), csi)

    def apply_receive_adaptor(self, reals: Tensor, csi: Csi) -> Tensor:
        """Map real symbols to antenna tokens by eqs. 15 and 16.

        Args:
            reals: Real symbols [N, antennas, reals_per_stream].
            csi: The CSI of each of the N tiles.
        """
        scaled = self.receive_adaptor.apply_gains(reals, csi).contiguous()  # see SwinJscc.decode
        return self.receive_adaptor(self.from_symbols(scaled), csi)
