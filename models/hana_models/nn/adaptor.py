"""The channel matrix adaptor (eqs. 13, 16), in the paper's form and in an improved form.

After SVD precoding, only the singular values of H_est are informative to a codec, and a linear
layer on the matrix's entries cannot compute them: H and -H have the same ones. `MatrixAdaptor` is
the paper's form. `SpectrumAdaptor` is given the singular values themselves.
"""

import torch
from torch import Tensor, nn

from hana_channel.mimo import Csi
from hana_models.nn.layers import TransformerBlock, build_zero_linear, compute_snr_feature

MIN_SINGULAR_VALUE = 1e-3
"""Singular values are clamped to this, so that a zero-gain stream has a finite logarithm."""
MAX_Z_SCORE = 5.0
"""Z-scores are clamped to this, so that an outlier channel maps to the training range."""
SLOPE_SCALE = 10.0
"""The linear term of a log gain is scaled up: its slopes must reach about 1 at the shared learning
rate.
"""
MIXING_SCALE = 0.1
"""The MLP term of a log gain is scaled down, because many weights move together."""


class MatrixAdaptor(nn.Module):
    """A Transformer over a CSI token and the antenna tokens. It starts as the identity.

    A learned position embedding identifies the eigenmode that carries each token.
    """

    def __init__(self, antennas: int, width: int, heads: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.csi_token = nn.Linear(self.count_csi_features(antennas), width)
        self.position = nn.Parameter(0.3 * torch.randn(antennas, width))
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, hidden) for _ in range(depth))

    def count_csi_features(self, antennas: int) -> int:
        """Return the number of CSI features.

        Args:
            antennas: The number of antennas at each end.
        """
        return 2 * antennas**2

    def compute_csi_features(self, csi: Csi) -> Tensor:
        """Compute the features [B, feature_count] that the CSI token is projected from.

        Args:
            csi: The CSI of B frames.
        """
        return torch.view_as_real(csi.h_est).flatten(1)

    def calibrate_statistics(self, csi: Csi) -> None:
        """Record the statistics of the training channels. This adaptor needs none.

        Args:
            csi: A sample of the training channels.
        """

    def apply_gains(self, symbols: Tensor, csi: Csi) -> Tensor:
        """Scale each antenna's symbols by its gain. The paper's adaptor has unit gains.

        Args:
            symbols: Real symbols [B, antennas, 2 d].
            csi: The CSI of B frames.
        """
        return symbols

    def forward(self, tokens: Tensor, csi: Csi) -> Tensor:
        """Adapt the antenna tokens to the channel.

        Args:
            tokens: Antenna tokens [B, antennas, d'].
            csi: The CSI of B frames.
        """
        token = self.csi_token(self.compute_csi_features(csi))[:, None]
        position = self.position.to(token.dtype)
        x = torch.cat([token, tokens.to(token.dtype) + position], 1)
        for block in self.blocks:
            x = block(x)
        return x[:, 1:] - position


class SpectrumAdaptor(MatrixAdaptor):
    """An adaptor whose CSI token is projected from the singular values, with a gain per antenna.

    With δ_i = log s_i minus its training mean, the gain is exp(10 a_i δ_i + 0.1 MLP(δ / std(δ),
    SNR)_i), which is initially 1.
    """

    centre: Tensor  # [antennas]: the mean of log s_i in training
    deviation: Tensor  # [antennas]: the standard deviation of log s_i in training

    def __init__(self, antennas: int, width: int, heads: int, hidden: int, depth: int) -> None:
        super().__init__(antennas, width, heads, hidden, depth)
        self.register_buffer("centre", torch.zeros(antennas))
        self.register_buffer("deviation", torch.ones(antennas))
        self.slopes = nn.Parameter(torch.zeros(antennas))
        # The MLP term of the log gains.
        self.mixing = nn.Sequential(
            nn.Linear(self.count_csi_features(antennas), width),
            nn.GELU(),
            build_zero_linear(width, antennas),
        )

    def count_csi_features(self, antennas: int) -> int:
        return antennas + 1

    def compute_csi_features(self, csi: Csi) -> Tensor:
        z_scores = (_compute_log_gains(csi) - self.centre) / self.deviation
        return torch.cat([z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE), compute_snr_feature(csi)], 1)

    def calibrate_statistics(self, csi: Csi) -> None:
        gains = _compute_log_gains(csi).flatten(0, -2)
        self.centre.copy_(gains.mean(0))
        self.deviation.copy_(gains.std(0).clamp_min(0.01))  # it is 0 without fading

    def apply_gains(self, symbols: Tensor, csi: Csi) -> Tensor:
        features = self.compute_csi_features(csi)
        linear_term = self.slopes * features[:, :-1] * self.deviation
        gains = (SLOPE_SCALE * linear_term + MIXING_SCALE * self.mixing(features).float()).exp()
        return symbols * gains[:, :, None]


def _compute_log_gains(csi: Csi) -> Tensor:
    return csi.s.clamp_min(MIN_SINGULAR_VALUE).log()


ADAPTORS = {"matrix": MatrixAdaptor, "spectrum": SpectrumAdaptor}
