"""Layers that the systems share, on channels-last tensors: [B, tokens, C] or [B, H, W, C]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hana_channel.mimo import Csi
from hana_models.nn.conversions import from_patches, to_patches

MIN_SNR_DB = -7
MAX_SNR_DB = 19
"""The networks are trained on SNRs from `MIN_SNR_DB` to `MAX_SNR_DB`."""

MIN_CONV_ELEMENTS = {"AVX512": 1 << 16, "AVX2": 1 << 18}.get(
    torch.backends.cpu.get_cpu_capability(), math.inf
)
"""For inputs with fewer elements, a convolution's overhead outweighs its higher throughput."""


def build_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Build a zero-initialized linear layer, so that its residual block starts as the identity.

    Args:
        in_features: The input width.
        out_features: The output width.
    """
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def apply_layer_norm(x: Tensor) -> Tensor:
    """Apply layer normalization without the affine part, which the next linear layer subsumes.

    Args:
        x: Features [..., C].
    """
    return F.layer_norm(x, x.shape[-1:])


def _apply_rms_norm(x: Tensor) -> Tensor:
    """Compute `F.rms_norm` without its float32 copies."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    scale = (norm.square() / x.shape[-1] + 1e-5).rsqrt().to(x.dtype)
    return scale.expand_as(x).contiguous().mul_(x)  # broadcasting is slower


def compute_snr_feature(csi: Csi) -> Tensor:
    """Return the SNR r of eq. 1 as [B, 1], clamped to the training range and of about unit size.

    Args:
        csi: The CSI of B frames.
    """
    return (csi.snr_db.clamp(MIN_SNR_DB, MAX_SNR_DB)[:, None] - 6) / 8


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and an MLP, plain or gated, over [B, tokens, C].

    It starts as the identity.
    """

    fusable = True
    """`train --compile` compiles each module that sets this attribute."""

    def __init__(self, width: int, heads: int, hidden_width: int, gated: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = build_zero_linear(width, width)  # the attention's output projection
        # The MLP's up projection, down projection and, if it is gated, linear branch.
        self.expand = nn.Linear(width, hidden_width)
        self.contract = build_zero_linear(hidden_width, width)
        self.value = nn.Linear(width, hidden_width) if gated else None

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply attention and the MLP.

        Args:
            x: Tokens [B, tokens, C].
            bias: An attention bias [windows, heads, tokens, tokens], repeated over the batch.
        """
        q, k, v = (
            self.qkv(apply_layer_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        scores = (q * q.shape[-1] ** -0.5) @ k.contiguous().mT
        if bias is not None:
            scores = scores.unflatten(0, (-1, len(bias))).add_(bias.to(scores.dtype)).flatten(0, 1)
        x = x + self.merge((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        y = apply_layer_norm(x)
        hidden = F.gelu(self.expand(y))
        return x + self.contract(hidden * self.value(y) if self.value else hidden)


class SwinBlock(nn.Module):
    """A Transformer block inside square windows of [B, H, W, C], with a relative position bias."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden_width: int,
        window: int,
        shifted: bool,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.window = window
        self.shift = window // 2 if shifted else 0
        self.block = TransformerBlock(width, heads, hidden_width, gated)
        offsets = torch.arange(1 - window, window).float()
        distance = (offsets[:, None].square() + offsets.square()).sqrt().flatten()
        # Attention is initially local, with a range per head. With 4 heads, each attends to one
        # neighbor.
        bias = -distance * 2.0 ** -torch.arange(heads)[:, None]
        if heads == 4:
            steps = torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])[:, None]
            bias = -3 * (torch.cartesian_prod(offsets, offsets) - steps).norm(dim=2)
        self.position_bias = nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        """Apply windowed attention and the MLP.

        Args:
            x: Features [B, H, W, C].
        """
        height, width, channels = x.shape[1:]
        bias = self._expand_position_bias()
        if height == width == self.window:
            return self.block(x.flatten(1, 2), bias).view(x.shape)
        shift = self.shift if max(height, width) > self.window else 0
        bottom = -height % self.window
        right = -width % self.window
        if bottom or right:
            x = F.pad(x, (0, 0, 0, right, 0, bottom))
        if shift or bottom or right:
            bias = bias + self._build_attention_mask(x, height, width, shift)
        windows = to_patches(x.roll((-shift, -shift), (1, 2)) if shift else x, self.window)
        y = self.block(windows.reshape(-1, self.window**2, channels), bias)
        x = from_patches(y.reshape(windows.shape), self.window)
        return (x.roll((shift, shift), (1, 2)) if shift else x)[:, :height, :width]

    def _expand_position_bias(self) -> Tensor:
        """Return the bias of each pair of tokens: [1, heads, window², window²].

        It depends only on the pair's offset, so each token's row is a reversed crop of the table.
        """
        table = self.position_bias.unflatten(1, (2 * self.window - 1, -1))
        crops = table.unfold(1, self.window, 1).unfold(2, self.window, 1).flip(3, 4)
        return crops.reshape(1, -1, self.window**2, self.window**2)

    def _build_attention_mask(self, x: Tensor, height: int, width: int, shift: int) -> Tensor:
        """Mask attention between positions that only the shift or padding put in one window."""

        def label_regions(padded_size: int, unpadded_size: int) -> Tensor:
            index = torch.arange(padded_size, device=x.device)
            return ((index >= shift).int() + (index >= unpadded_size).int()).roll(-shift)

        region = 3 * label_regions(x.shape[1], height)[:, None] + label_regions(x.shape[2], width)
        region = to_patches(region[None, :, :, None], self.window).flatten(0, 2)
        return (region[:, None, :, None] != region[:, None, None, :]) * -100.0


class ConvBlock(nn.Module):
    """A 3 x 3 convolution, depthwise or dense, and a gated MLP over [B, H, W, C].

    It starts as the identity.
    """

    fusable = True

    def __init__(self, width: int, hidden_width: int, dense: bool = False) -> None:
        super().__init__()
        # The spatial convolution, then the MLP's up, gate and down projections.
        self.spread = nn.Conv2d(width, width, 3, padding=1, groups=1 if dense else width)
        self.expand = nn.Linear(width, hidden_width)
        self.gate = nn.Linear(width, hidden_width)
        self.contract = build_zero_linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolution and the MLP.

        Args:
            x: Features [B, H, W, C].
        """
        y = self.spread(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        # A dense convolution can center its own output, and RMS normalization is much faster.
        y = _apply_rms_norm(y) if self.spread.groups == 1 else apply_layer_norm(y)
        # In this order, only two wide tensors exist at once.
        return self.contract(F.gelu(self.gate(y)).mul_(self.expand(y))).add_(x)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, faster for large float32 inputs on x86 CPUs.

    A convolution adds the bias in the same pass, and on AMD CPUs it uses AVX-512 where PyTorch's
    BLAS does not, which doubles the speed. The dilation has no effect on a 1 x 1 kernel, but it
    stops PyTorch from dispatching to the BLAS.

    Args:
        x: The input [..., rows, in_features].
        weight: The weights [out_features, in_features].
        bias: The bias [out_features], if any.
    """
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel() >= MIN_CONV_ELEMENTS):
        return F.linear(x, weight, bias)
    rows = x.reshape(1, -1, x.shape[-2], x.shape[-1]).permute(0, 3, 1, 2)
    output = F.conv2d(rows, weight[:, :, None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class PointwiseLinear(nn.Linear):
    """A linear layer that uses `apply_linear`. With `zero`, it is zero-initialized."""

    def __init__(self, in_features: int, out_features: int, zero: bool = False) -> None:
        super().__init__(in_features, out_features)
        if zero:
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        # The size of one image selects the kernel, so its rounding does not depend on the batch.
        is_small = math.prod(input.shape[1:]) < MIN_CONV_ELEMENTS
        return (F.linear if is_small else apply_linear)(input, self.weight, self.bias)
