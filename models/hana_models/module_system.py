"""`ModuleSystem`: an ordinary encoder and decoder as a system. See `Codec.from_modules`."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_channel.mimo import Csi, posterior
from hana_channel.ofdm import multiply_blockwise
from hana_imaging.reporting.keys import format_ratio
from hana_models.data.images import generate_test_image
from hana_models.recipe import Preset, Recipe, Stage
from hana_models.scheme import RATIO_TOLERANCE, Decoded, Layout
from hana_models.system import System, use_eval_mode
from hana_models.validation import RANGE_TOLERANCE, validate_tensor

PROBE_SIZES = (32, 64, 128, 256, 224, 96, 28, 512)
"""The image sides that are tried in turn, until the decoder returns the encoder's input shape."""
PROBE_SNR_DB = 10
SCALE_MOMENTUM = 0.1
"""The weight of one batch in the running mean of the latent's RMS. It equals BatchNorm's."""
MAX_CACHED_SHAPES = 256


@dataclass(frozen=True)
class ModuleConfig:
    """Empty: the modules define the architecture."""


class LatentFormat(NamedTuple):
    """The encoder's output for one image or tile."""

    shape: tuple[int, ...]
    is_complex: bool

    @classmethod
    def from_batch(cls, latent: Tensor) -> LatentFormat:
        """Return the format of `latent`, [B, ...]."""
        return cls(tuple(latent.shape[1:]), latent.is_complex())

    @property
    def real_count(self) -> int:
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    @property
    def symbol_count(self) -> int:
        return math.ceil(self.real_count / 2)

    def __str__(self) -> str:
        sizes = ", ".join(map(str, ("B", *self.shape)))
        return f"{'complex' if self.is_complex else 'real'} [{sizes}]"


class ModuleSystem(System):
    """Sends an encoder's output as analog symbols on any array, and equalizes it for a decoder.

    Each latent is normalized to the power limit. That factor depends on the image, so it is never
    sent: the receiver multiplies by `latent_rms`, a constant that is stored with the weights.

    The arguments are those of `Codec.from_modules`.
    """

    Config = ModuleConfig
    antennas = None
    stores_float16 = False
    latent_rms: Tensor  # the running mean over the training images of the RMS per real value
    array: Tensor  # int64 [2]: the (n_tx, n_rx) of the last training step

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, image_size: int | None, n_tx: int, n_rx: int
    ) -> None:
        super().__init__(ModuleConfig())
        self._keywords: dict[str, list[str]] = {}
        for role, module in (("encoder", encoder), ("decoder", decoder)):
            if not isinstance(module, nn.Module):
                raise InvalidInput(f"{role} must be a torch.nn.Module instance, not {module!r:.80}")
            names = list(inspect.signature(_unwrap_compiled(module).forward).parameters)[1:]
            self._keywords[role] = [name for name in names if name in ("snr_db", "csi")]
        self.encoder = encoder
        self.decoder = decoder
        self.training = encoder.training or decoder.training
        device = next((tensor.device for tensor in self.state_dict().values()), None)
        self.register_buffer("latent_rms", torch.ones((), device=device))
        self.register_buffer("array", torch.tensor([n_tx, n_rx], device=device))
        self._latent_formats: dict[tuple[int, int, int, int], LatentFormat] = {}
        self._has_valid_output = False

        self.tile, latent = self._find_image_size((image_size,) if image_size else PROBE_SIZES)
        self.ratio = LatentFormat.from_batch(latent).symbol_count / (3 * self.tile**2)
        rms = _flatten_to_reals(latent).square().mean().sqrt()
        if 0 < rms < math.inf:
            self.latent_rms.copy_(rms)
        stride = None if image_size else self._find_stride()
        self.is_fixed_size = stride is None
        self.stride = stride or self.tile
        sides = range(self.stride, self.tile, self.stride)
        self.min_size = next((side for side in sides if self._accepts_size(side, side)), self.tile)

    @property
    def device(self) -> torch.device:
        return self.latent_rms.device

    @property
    def default_array(self) -> tuple[int, int]:
        n_tx, n_rx = self.array.tolist()
        return n_tx, n_rx

    def layout(
        self, height: int, width: int, n_tx: int, n_rx: int, ratio: float | None, pilots: int | None
    ) -> Layout:
        """Count the channel uses that the encoder's output fills."""
        if pilots:
            raise InvalidInput(f"pilots is {pilots}, but this model sends no pilots")
        if ratio is not None and not math.isclose(ratio, self.ratio, rel_tol=RATIO_TOLERANCE):
            value_count = 3 * self.tile**2
            raise InvalidInput(
                f"ratio is {format_ratio(ratio)}, but the encoder's output gives "
                f"{format_ratio(self.ratio)}; omit the ratio, or make the encoder return "
                f"{2 * ratio * value_count:.0f} real values for a {self.tile} x {self.tile} image "
                f"instead of {2 * self.ratio * value_count:.0f}"
            )
        latent_format = self._get_latent_format(height, width, n_tx, n_rx)
        symbol_count = math.prod(self._get_tile_grid(height, width)) * latent_format.symbol_count
        return Layout(height, width, math.ceil(symbol_count / min(n_tx, n_rx)), 0)

    def adapt_csi(self, csi: Csi, layout: Layout) -> Csi:
        """Return `csi` unchanged: this receiver equalizes exactly at any SNR."""
        return csi

    def encode(self, pictures: Tensor, csi: Csi, layout: Layout) -> Tensor:
        expected = self._get_latent_format(layout.height, layout.width, csi.n_tx, csi.n_rx)
        tiles = self._split_into_tiles(pictures)
        latent = self._run_encoder(tiles, _repeat_csi(csi, len(tiles)))
        if (actual := LatentFormat.from_batch(latent)) != expected:
            raise InvalidInput(
                f"the encoder's output is {actual}, expected {expected} as for other images of "
                "this size: the receiver cannot know a shape that depends on the image or the SNR"
            )
        reals = _flatten_to_reals(latent)
        if self._needs_validation() and not reals.isfinite().all():
            raise InvalidInput("the encoder's output holds NaN or infinity")
        rms = reals.square().mean(1, keepdim=True).clamp_min(1e-30).sqrt()
        if self.training and torch.is_grad_enabled():
            self.latent_rms.lerp_(rms.detach().mean(), SCALE_MOMENTUM)
            self.array[0] = csi.n_tx
            self.array[1] = csi.n_rx
        amplitude = self._compute_amplitude(expected, csi, layout)
        reals = F.pad(reals * (amplitude / rms), (0, expected.real_count % 2))
        # The tile index varies fastest, so that a latent position has one stream in every tile.
        reals = rearrange(reals, "(b t) (k iq) -> b (k t iq)", b=len(pictures), iq=2)
        reals = F.pad(reals, (0, 2 * csi.stream_count * layout.columns - reals.shape[1]))
        return torch.view_as_complex(reals.reshape(len(pictures), csi.stream_count, -1, 2))

    def decode(self, z_hat: Tensor, csi: Csi, layout: Layout) -> Decoded:
        latent_format = self._get_latent_format(layout.height, layout.width, csi.n_tx, csi.n_rx)
        row_count, column_count = self._get_tile_grid(layout.height, layout.width)
        tile_count = row_count * column_count
        amplitude = self._compute_amplitude(latent_format, csi, layout)
        symbols = _equalize_streams(z_hat, csi, 2 * amplitude**2).flatten(1)
        reals = torch.view_as_real(symbols[:, : tile_count * latent_format.symbol_count])
        reals = rearrange(reals, "b (k t) iq -> (b t) (k iq)", t=tile_count)
        latent = (reals[:, : latent_format.real_count] * (self.latent_rms / amplitude)).contiguous()
        if latent_format.is_complex:
            latent = torch.view_as_complex(latent.unflatten(1, (-1, 2)))
        tiles = self._run_decoder(
            latent.reshape(len(latent), *latent_format.shape),
            _repeat_csi(csi, len(latent)),
            self._get_input_size(layout.height, layout.width),
        )
        if self._needs_validation():
            _validate_pixel_range(tiles)
            self._has_valid_output = self.training
        images = rearrange(tiles, "(b y x) c h w -> b c (y h) (x w)", y=row_count, x=column_count)
        return Decoded(images[..., : layout.height, : layout.width].float())

    def _needs_validation(self) -> bool:
        """Reading values synchronizes with a GPU, so training validates only its first batch."""
        return not (self.training and self._has_valid_output)

    def _compute_amplitude(self, latent_format: LatentFormat, csi: Csi, layout: Layout) -> float:
        """Return the RMS per real value that gives a total power of n_tx per channel use."""
        tile_count = math.prod(self._get_tile_grid(layout.height, layout.width))
        return math.sqrt(csi.n_tx * layout.columns / (tile_count * latent_format.real_count))

    # Calling the modules.

    def _run_encoder(self, images: Tensor, csi: Csi) -> Tensor:
        # A contiguous copy, since a module may call `view` on its input or modify it in place.
        images = images.clone(memory_format=torch.contiguous_format)
        latent = self._call_module("encoder", images, csi)
        if not isinstance(latent, Tensor):
            raise InvalidInput(f"the encoder must return one tensor, not a {type(latent).__name__}")
        if not (latent.is_floating_point() or latent.is_complex()):
            raise InvalidInput(f"the encoder must return floats or complex, not {latent.dtype}")
        if latent.shape[:1] != images.shape[:1] or not latent.numel():
            raise InvalidInput(
                f"the encoder's output must have shape [{len(images)}, ...] and at least one "
                f"value, not {list(latent.shape)}"
            )
        return latent.to(torch.complex64 if latent.is_complex() else torch.float32)

    def _run_decoder(self, latent: Tensor, csi: Csi, size: tuple[int, int]) -> Tensor:
        images = self._call_module("decoder", latent, csi)
        images = validate_tensor("the decoder's output", images, (len(latent), 3, *size))
        if not images.is_floating_point():
            raise InvalidInput(f"the decoder must return floats in [0, 1], not {images.dtype}")
        return images

    def _call_module(self, role: str, inputs: Tensor, csi: Csi) -> object:
        keywords = {name: csi if name == "csi" else csi.snr_db for name in self._keywords[role]}
        module = self.get_submodule(role)
        # Outside training the image size varies, and each size would be compiled again.
        return (module if self.training else _unwrap_compiled(module))(inputs, **keywords)

    # Image sizes.

    def _get_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of the modules' input: one tile, or the padded image."""
        if self.is_fixed_size:
            return self.tile, self.tile
        return (
            max(self.min_size, height + -height % self.stride),
            max(self.min_size, width + -width % self.stride),
        )

    def _get_tile_grid(self, height: int, width: int) -> tuple[int, int]:
        input_height, input_width = self._get_input_size(height, width)
        return math.ceil(height / input_height), math.ceil(width / input_width)

    def _split_into_tiles(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        input_height, input_width = self._get_input_size(height, width)
        if (height, width) == (input_height, input_width):
            return images
        padded = F.pad(images, (0, -width % input_width, 0, -height % input_height), "replicate")
        return rearrange(padded, "b c (y h) (x w) -> (b y x) c h w", h=input_height, w=input_width)

    # Probing the modules with a synthetic image, so that both endpoints derive the same shapes.

    def _get_latent_format(self, height: int, width: int, n_tx: int, n_rx: int) -> LatentFormat:
        array = (n_tx, n_rx) if "csi" in self._keywords["encoder"] else (1, 1)
        size = self._get_input_size(height, width)
        latent_format = self._latent_formats.get((*size, *array))
        if latent_format is None:
            with self._probe_modules(size, array) as csi:
                images = torch.full((1, 3, *size), 0.5, device=self.device)
                latent_format = LatentFormat.from_batch(self._run_encoder(images, csi[:1]))
            if len(self._latent_formats) >= MAX_CACHED_SHAPES:
                self._latent_formats.clear()
            self._latent_formats[(*size, *array)] = latent_format
        return latent_format

    def _find_image_size(self, sides: tuple[int, ...]) -> tuple[int, Tensor]:
        """Return the first side that the modules accept, and a test image's latent at that size."""
        errors = []
        for side in sides:
            try:
                return side, self._run_round_trip(side, side)
            except InvalidInput as error:
                errors.append(error)
        hint = "; for modules of another fixed size, give image_size" if len(sides) > 1 else ""
        if any("csi" in names for names in self._keywords.values()):
            hint += "; for modules that need one array, give n_tx and n_rx"
        raise InvalidInput(f"{errors[0]}{hint}") from errors[0].__cause__

    def _find_stride(self) -> int | None:
        """Return the step between the sizes that the modules accept, or None for a fixed size."""
        divisors = (step for step in range(1, self.tile + 1) if self.tile % step == 0)
        return next(
            (
                step
                for step in divisors
                if self._accepts_size(self.tile + step, self.tile)
                and self._accepts_size(self.tile, self.tile + 3 * step)
            ),
            None,
        )

    def _accepts_size(self, height: int, width: int) -> bool:
        try:
            self._run_round_trip(height, width)
        except InvalidInput:
            return False
        return True

    def _run_round_trip(self, height: int, width: int) -> Tensor:
        """Run both modules on a batch of two test images, and return the latent."""
        pixels = generate_test_image(width, height).to(self.device)
        images = pixels.permute(2, 0, 1).expand(2, -1, -1, -1) / 255
        with self._probe_modules((height, width), self.default_array) as csi:
            latent = self._run_encoder(images, csi)
            self._run_decoder(latent.clone(), csi, (height, width))
        return latent

    @contextmanager
    def _probe_modules(self, size: tuple[int, int], array: tuple[int, int]) -> Iterator[Csi]:
        """Yield CSI for two images. The block leaves buffers and random generators unchanged."""
        n_tx, n_rx = array
        h_est = torch.eye(n_rx, n_tx, dtype=torch.complex64).repeat(2, 1, 1)
        csi = Csi.from_estimate(h_est, PROBE_SNR_DB).to(self.device)
        devices = [self.device] if self.device.type == "cuda" else []
        try:
            with torch.no_grad(), use_eval_mode(self), torch.random.fork_rng(devices):
                yield csi
        except Exception as error:  # a module may reject its input with any type
            cause = error if isinstance(error, InvalidInput) else f"the modules raised {error!r}"
            raise InvalidInput(f"on a {size[1]} x {size[0]} image, {cause}") from error


@dataclass(frozen=True)
class ModuleRecipe(Recipe[ModuleSystem]):
    """One stage of Adam on the mean squared error.

    Attributes:
        min_crop_size: The smallest image side that the modules accept without padding.
        is_fixed_size: Whether they accept no other.
    """

    stages: tuple[Stage, ...] = (Stage("final", 1.0),)
    min_crop_size: int = 1
    is_fixed_size: bool = False

    @classmethod
    def from_system(cls, system: ModuleSystem) -> ModuleRecipe:
        """Return the recipe whose crops fit the modules of `system`."""
        return cls(min_crop_size=system.min_size, is_fixed_size=system.is_fixed_size)

    def get_preset(self, name: str, dataset: str) -> Preset:
        preset = super().get_preset(name, dataset)
        crop_size = max(self.min_crop_size, 0 if self.is_fixed_size else preset.crop_size)
        return replace(
            preset, crop_size=crop_size, optimizer="adam", learning_rate=1e-3, loss="mse"
        )


def _unwrap_compiled(module: nn.Module) -> nn.Module:
    """Return the argument of `torch.compile`, or `module` if it is not compiled."""
    return getattr(module, "_orig_mod", module)


def _flatten_to_reals(latent: Tensor) -> Tensor:
    reals = torch.view_as_real(latent.resolve_conj()) if latent.is_complex() else latent
    return reals.reshape(len(latent), -1)


def _repeat_csi(csi: Csi, tile_count: int) -> Csi:
    """Return flat CSI for each of a batch's tiles. Under OFDM it is that of the first block."""
    if csi.flat and tile_count == len(csi.s):
        return csi
    return csi.at_columns([0] * (tile_count // len(csi.s)))


def _equalize_streams(z_hat: Tensor, csi: Csi, symbol_power: float) -> Tensor:
    """Return the LMMSE estimate of z_C, [B, m, d], counting estimation error as noise."""
    gains, error_variance = posterior(csi)
    noise_variance = csi.noise_variance.view_as(error_variance) + csi.n_tx * error_variance
    weights = gains / (gains.square() + noise_variance / symbol_power)
    if csi.flat:
        return weights[..., None] * z_hat
    return multiply_blockwise(weights.diag_embed().to(z_hat.dtype), z_hat)


def _validate_pixel_range(images: Tensor) -> None:
    low, high = (float(extreme) for extreme in torch.aminmax(images.detach()))
    if not math.isfinite(low + high):
        raise InvalidInput("the decoder's output holds NaN or infinity")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise InvalidInput(
            f"the decoder's output must be in the range [0, 1], not [{low:.4g}, {high:.4g}]; "
            "end the decoder with nn.Sigmoid() or clamp(0, 1)"
        )
