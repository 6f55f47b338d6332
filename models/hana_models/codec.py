"""`Codec`: the transmitter and the receiver of one model.

Every transmission is `plan`, `encode_frames`, a channel, and `decode_frames`. `encode`, `decode`
and `forward` add the validation of a user's arguments. `hana_models.inference` adds the
conversion from and to 8-bit pixels.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hana.errors import InvalidInput, Mismatch, UnknownModel
from hana.grid import settings_of
from hana.runtime import warm_up_allocator
from hana.settings import CodecSettings, Fading, require_range, require_type
from hana_channel.autocast import disable_autocast
from hana_channel.mimo import Channel, Csi, combine, precode
from hana_imaging.read import validate_image_size
from hana_models.checkpoint import NO_WEIGHTS, OWN_WEIGHTS, LoadedModel, load_checkpoint
from hana_models.data.images import CIFAR10, PHOTOS, select_dataset
from hana_models.module_system import ModuleSystem
from hana_models.registry import Compressor, Model
from hana_models.scheme import FrameRequest, Scheme, snap_ratio
from hana_models.system import System
from hana_models.train_hint import build_train_hint
from hana_models.transmission_config import FrameInfo, TransmissionConfig
from hana_models.validation import (
    select_receiver_csi,
    validate_csi,
    validate_images,
    validate_power,
    validate_received_signals,
    validate_tensor,
    validate_weights_dtype,
)

DEFAULT_RATIOS = {CIFAR10: 1 / 12, PHOTOS: 1 / 48}
"""The bandwidth ratios of a scheme without weights. They equal those of the trained models."""
_LOAD_LOCK = threading.Lock()

WeightsSource = LoadedModel | Callable[[], LoadedModel]
"""Loaded weights, or a function that loads them on first use."""


class Reception(NamedTuple):
    """The output of a codec's receiver: images and their outage flags."""

    pictures: Tensor  # float32 [B, 3, H, W]; uint8 [B, H, W, 3] from `hana_models.inference`
    outage: Tensor  # bool [B]: the frame's digital part was lost


class Codec(nn.Module):
    """The transmitter and receiver of one model. `hana_models.load` creates one.

    It selects the weights for each request, and validates the inputs and outputs of both endpoints.

    Args:
        name: The model's name.
        sources: The model's weights by dataset. Each is loaded on first use.
    """

    _device_marker: Tensor

    def __init__(self, name: str, sources: Mapping[str, WeightsSource]) -> None:
        super().__init__()
        warm_up_allocator()
        self.name = name
        self.weight_sources = dict(sources)
        self.systems = nn.ModuleList()  # the loaded schemes that have parameters
        self.history: list[dict[str, Any]] = []  # the rows of history.csv, if `train` returned it
        self._loaded_models: dict[str, LoadedModel] = {}
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)  # follows `to`

    @classmethod
    def from_scheme(
        cls, scheme: Scheme, name: str | None = None, dataset: str | None = None
    ) -> Codec:
        """Wrap a scheme instance, such as a system in training.

        Args:
            scheme: The scheme. The codec shares its parameters and its device.
            name: The model's name. The default is the name of the scheme's class.
            dataset: The dataset key under which results report its weights.
        """
        is_trainable = isinstance(scheme, System)
        weights = LoadedModel(scheme, dataset or (OWN_WEIGHTS if is_trainable else NO_WEIGHTS))
        codec = cls(name or type(scheme).__name__, {weights.dataset: weights})
        if isinstance(scheme, System):
            tensors = chain(scheme.parameters(), scheme.buffers(), [codec._device_marker])
            codec._device_marker = codec._device_marker.to(next(tensors).device)
        return codec.preload_weights()

    @classmethod
    def from_modules(
        cls,
        encoder: nn.Module,
        decoder: nn.Module,
        name: str = "modules",
        *,
        weights: str | Path | None = None,
        image_size: int | None = None,
        n_tx: int | None = None,
        n_rx: int | None = None,
    ) -> Codec:
        """Wrap two ordinary modules. The codec shares their parameters, device and mode.

        Either module also gets `snr_db`, float32 [B], or `csi` if its `forward` names it.

        Args:
            encoder: Maps images [B, 3, H, W] in [0, 1] to a real or complex tensor [B, ...].
            decoder: Maps the equalized tensor, at the encoder's scale, to images in [0, 1].
            name: The model's name in results.
            weights: A checkpoint of these modules, which is loaded into them.
            image_size: The side of the only square image that the modules accept. Other images
                are sent in tiles. The default is found by running the modules.
            n_tx: The default transmit antenna count, until the codec is trained on another.
            n_rx: The default receive antenna count, likewise.

        Raises:
            InvalidInput: The modules fail on an image, or return a wrong type or shape.
        """
        require_type("name", name, str, "a string")
        if image_size is not None:
            require_type("image_size", image_size, int, "an integer")
            require_range("image_size", image_size, 2, 4096)
        sizes = {key: count for key, count in (("n_tx", n_tx), ("n_rx", n_rx)) if count is not None}
        fading = settings_of(**sizes).fading
        system = ModuleSystem(encoder, decoder, image_size, int(fading.n_tx), int(fading.n_rx))
        codec = cls.from_scheme(system, name)
        if weights is not None:
            stored = load_checkpoint(Path(weights), model=Model.from_module_system(system))
            system.load_state_dict(stored.system.state_dict())
            codec = cls(name, {stored.dataset: replace(stored, scheme=system)}).to(system.device)
        codec.training = system.training
        return codec.preload_weights()

    @classmethod
    def from_compressor(cls, compressor: Compressor, name: str | None = None) -> Codec:
        """Send a compressor's bytes over the digital link of `avif-ldpc`. See docs/digital.md.

        Args:
            compressor: An object with `compress(image, max_bytes)` and
                `decompress(data, height, width)`.
            name: The model's name. The default is the name of the compressor's class.
        """
        build_link = Model.from_compressor(compressor).scheme
        assert build_link is not None
        return cls.from_scheme(build_link(), name or type(compressor).__name__)

    @property
    def device(self) -> torch.device:
        return self._device_marker.device

    def get_default_array(self, height: int, width: int) -> tuple[int, int]:
        """Return (n_tx, n_rx) of the default array for images of one size.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.
        """
        return _get_default_array(self.get_loaded_model(self._rank_datasets(height, width)[0]))

    def get_loaded_model(self, dataset: str) -> LoadedModel:
        """Return one set of weights, and load it if necessary.

        Args:
            dataset: The training dataset, a key of `weight_sources`.
        """
        if dataset not in self._loaded_models:
            if dataset not in self.weight_sources:
                raise UnknownModel(f"the model {self.name!r} has no weights for {dataset[:80]!r}")
            with _LOAD_LOCK, torch.inference_mode(False):
                if dataset not in self._loaded_models:
                    source = self.weight_sources[dataset]
                    weights = source if isinstance(source, LoadedModel) else source()
                    if isinstance(weights.scheme, System):
                        self.systems.append(weights.scheme.to(self.device))
                    self._loaded_models[dataset] = weights
        return self._loaded_models[dataset]

    def preload_weights(self) -> Codec:
        """Load every set of weights, and return the codec."""
        for dataset in self.weight_sources:
            self.get_loaded_model(dataset)
        return self

    def describe_weights(self) -> list[dict[str, Any]]:
        """Return the name, dataset, parameter count and fingerprint of each set of weights."""
        return [
            {
                "name": self.name,
                "dataset": weights.dataset,
                "parameters": weights.parameter_count,
                "fingerprint": weights.cached_fingerprint,
            }
            for weights in map(self.get_loaded_model, self.weight_sources)
        ]

    def plan(
        self,
        height: int,
        width: int,
        n_tx: int | None = None,
        n_rx: int | None = None,
        ratio: float | None = None,
        pilots: int | None = None,
        is_open_loop: bool = False,
        *,
        modulation: str | None = None,
        code_rate: float | None = None,
    ) -> TransmissionConfig:
        """Select the weights and compute the frame layout for a request.

        The weights trained for this image size are preferred, unless only others suit the request.

        Args:
            height: The image height in pixels.
            width: The image width in pixels.
            n_tx: The transmit antenna count, or None for the model's default.
            n_rx: The receive antenna count, or None for the model's default.
            ratio: The bandwidth ratio, or None for the model's default.
            pilots: The pilot column count, or None to let the model choose.
            is_open_loop: Whether the CSI feedback holds no channel matrix.
            modulation: A digital link's fixed modulation, such as "16qam". None adapts it.
            code_rate: The fixed LDPC code rate, which `modulation` requires.

        Raises:
            InvalidInput: The model does not support the request.
        """
        settings = CodecSettings(self.name, ratio, pilots, modulation, code_rate)
        preferred_dataset, *other_datasets = self._rank_datasets(height, width)
        weights = self.get_loaded_model(preferred_dataset)
        default_n_tx, default_n_rx = _get_default_array(weights)
        n_tx = n_tx or default_n_tx
        n_rx = n_rx or default_n_rx
        ratio = settings.ratio and snap_ratio(settings.ratio)
        if ratio is None and preferred_dataset == NO_WEIGHTS:
            ratio = DEFAULT_RATIOS[select_dataset(height, width)]
        request = FrameRequest(height, width, n_tx, n_rx, ratio, settings.pilots, is_open_loop)
        request = replace(request, modulation=modulation, code_rate=settings.code_rate)
        if not weights.scheme.suits(request):
            fallback_request = replace(request, ratio=ratio or weights.scheme.ratio)
            for other in map(self.get_loaded_model, other_datasets):
                if other.scheme.suits(fallback_request):
                    return TransmissionConfig.from_request(self.name, other, fallback_request)
        try:
            return TransmissionConfig.from_request(self.name, weights, request)
        except InvalidInput as error:
            clauses = [str(error)]
            for other in map(self.get_loaded_model, other_datasets):
                scheme = other.scheme
                if not scheme.any_ratio and scheme.suits(replace(request, ratio=None)):
                    clauses.append(f"its {other.dataset} weights send at 1/{1 / scheme.ratio:.3g}")
            if hint := build_train_hint(weights, request):
                clauses.append(hint)
            raise type(error)("; ".join(clauses)) from error

    def plan_from_info(self, info: FrameInfo, *, rehash: bool = False) -> TransmissionConfig:
        """Rebuild the transmitter's plan at the receiver.

        Args:
            info: The transmitter's description of the frames.
            rehash: Whether to hash the weights, instead of comparing their cached fingerprint.

        Raises:
            Mismatch: This codec does not hold the transmitter's weights.
        """
        if not isinstance(info, FrameInfo):
            raise InvalidInput(f"info must be the FrameInfo from encode, not {type(info).__name__}")
        if info.weights not in self.weight_sources:
            raise Mismatch(
                "the receiver lacks the transmitter's weights: "
                f"the model {self.name!r} has none for {info.weights[:80]!r}"
            )
        weights = self.get_loaded_model(info.weights)
        fingerprint = weights.fingerprint if rehash else weights.cached_fingerprint
        if fingerprint != info.fingerprint:
            raise Mismatch(
                f"the transmitter and the receiver hold different weights for {self.name!r} "
                f"({info.fingerprint[:16]} and {fingerprint})"
            )
        return TransmissionConfig.from_request(self.name, weights, info.request)

    @disable_autocast()
    def encode_frames(
        self, images: Tensor, csi: Csi, plan: TransmissionConfig
    ) -> tuple[Tensor, FrameInfo]:
        """Run the transmitter. It validates only the scheme's output.

        Args:
            images: float32 [B, 3, H, W] in [0, 1].
            csi: The CSI feedback for each image.
            plan: The result of `plan`.

        Returns:
            The antenna signals, complex64 [B, n_tx, d] on the codec's device, and their
            description, which holds the cached fingerprint.
        """
        layout = plan.layout
        csi.block_columns(layout.columns)  # rejects CSI for a frame of another length
        device = self._get_compute_device(plan.weights)
        plan.validate_csi_location(csi.csi_at)
        csi = csi.for_transmitter()
        local_csi = plan.weights.scheme.adapt_csi(csi, layout).to(device)
        z_c, pilots = plan.weights.scheme.encode_with_pilots(images.to(device), local_csi, layout)
        plan.validate_pilots(all(pilots))
        shape = (len(images), csi.stream_count, layout.columns)
        validate_tensor(f"the frame that {self.name} encodes", z_c, shape)
        x = precode(plan.scramble_frames(z_c), local_csi)
        validate_power(self.name, x)
        return x.to(self.device), plan.build_frame_info(csi, pilots)

    @disable_autocast()
    def decode_frames(self, y: Tensor, csi: Csi, plan: TransmissionConfig) -> Reception:
        """Run the receiver. It validates only the scheme's output.

        Args:
            y: The received antenna signals, complex64 [B, n_rx, d].
            csi: The receiver's CSI for each frame.
            plan: The result of `plan` or `plan_from_info`.

        Returns:
            Unclipped float32 images and an outage flag for each, on the codec's device.
        """
        layout = plan.layout
        csi.block_columns(layout.columns)
        device = self._get_compute_device(plan.weights)
        plan.validate_csi_location(csi.csi_at)
        local_csi = plan.weights.scheme.adapt_csi(csi, layout).to(device)
        z_hat = plan.scramble_frames(combine(y.to(device), local_csi))
        decoded = plan.weights.scheme.decode(z_hat, local_csi, layout)
        shape = (len(y), 3, layout.height, layout.width)
        validate_tensor(f"the images that {self.name} decodes", decoded.pictures, shape)
        outage = torch.zeros(len(y), dtype=torch.bool) if decoded.outage is None else decoded.outage
        return Reception(decoded.pictures.float().to(self.device), outage.to(self.device))

    def encode(
        self,
        pictures: Tensor,
        csi: Csi,
        ratio: float | None = None,
        pilots: int | None = None,
        *,
        modulation: str | None = None,
        code_rate: float | None = None,
    ) -> tuple[Tensor, FrameInfo]:
        """Encode images as antenna signals.

        Args:
            pictures: float [B, 3, H, W] in [0, 1], on the codec's device.
            csi: The CSI feedback for each image.
            ratio: The bandwidth ratio in symbols per colour value, or None for the model's default.
            pilots: The pilot column count, or None to let the model choose.
            modulation: A digital link's fixed modulation, such as "16qam". None adapts it.
            code_rate: The fixed LDPC code rate, which `modulation` requires.

        Returns:
            The antenna signals, complex64 [B, n_tx, d], and the `FrameInfo` that `decode` takes.
        """
        pictures, plan = self._validate_and_plan(
            pictures, csi, ratio, pilots, modulation, code_rate
        )
        x, info = self.encode_frames(pictures, csi, plan)
        # Hashed last, since an encoder in training mode updates its running statistics.
        return x, replace(info, fingerprint=plan.weights.fingerprint)

    def decode(self, y: Tensor, info: FrameInfo, csi: Csi | None = None) -> Reception:
        """Decode received antenna signals as images.

        Args:
            y: complex [B, n_rx, d], on the codec's device.
            info: The `FrameInfo` from `encode`.
            csi: The receiver's CSI, `channel.receiver_csi`. The default is the transmitter's,
                which suffices unless `csi_at` is "receiver".

        Returns:
            The images, float32 [B, 3, H, W] in [0, 1], and their outage flags, bool [B].

        Raises:
            Mismatch: This codec does not hold the transmitter's weights.
        """
        plan = self.plan_from_info(info, rehash=True)
        return self._validate_and_decode(y, select_receiver_csi(csi, info.csi), plan)

    def forward(
        self,
        pictures: Tensor,
        channel: Channel,
        ratio: float | None = None,
        pilots: int | None = None,
        *,
        modulation: str | None = None,
        code_rate: float | None = None,
    ) -> Reception:
        """Encode images, propagate them over a simulated channel, and decode them.

        Args:
            pictures: float [B, 3, H, W] in [0, 1], on the codec's device.
            channel: One channel for each image.
            ratio: The bandwidth ratio in symbols per colour value, or None for the model's default.
            pilots: The pilot column count, or None to let the model choose.
            modulation: A digital link's fixed modulation, such as "16qam". None adapts it.
            code_rate: The fixed LDPC code rate, which `modulation` requires.
        """
        pictures, plan = self._validate_and_plan(
            pictures, channel.csi, ratio, pilots, modulation, code_rate
        )
        # Both ends hold the same weights, so the fingerprint is not compared.
        x, _ = self.encode_frames(pictures, channel.csi, plan)
        y = channel.to(self.device).propagate(x)
        return self._validate_and_decode(y, channel.receiver_csi, plan)

    def _validate_and_plan(
        self,
        images: Tensor,
        csi: Csi,
        ratio: float | None,
        pilots: int | None,
        modulation: str | None,
        code_rate: float | None,
    ) -> tuple[Tensor, TransmissionConfig]:
        """Validate the arguments of `encode`, and return the float32 images and their plan."""
        images = validate_images(images, self.device)
        validate_csi(csi, len(images))
        height, width = images.shape[2:]
        validate_image_size(width, height)
        return images, self.plan(
            height,
            width,
            csi.n_tx,
            csi.n_rx,
            ratio,
            pilots,
            csi.is_open_loop,
            modulation=modulation,
            code_rate=code_rate,
        )

    def _validate_and_decode(self, y: Tensor, csi: Csi, plan: TransmissionConfig) -> Reception:
        """Validate `y`, decode it, and clip the images to [0, 1]."""
        shape = (len(csi.s), csi.n_rx, plan.layout.columns)
        y = validate_received_signals("the received signals", y, shape, self.device)
        images, outage = self.decode_frames(y, csi, plan)
        if isinstance(scheme := plan.weights.scheme, System) and outage.all():
            # No network has run. Empty sums put its parameters in the graph, with zero gradients.
            images = images + sum(
                parameter.flatten()[:0].sum() for parameter in scheme.parameters()
            )
        return Reception(images.clamp(0, 1), outage)

    def save(self, path: str | Path, dataset: str | None = None) -> None:
        """Write one set of weights as a checkpoint that `load` and every command accept.

        Args:
            path: The output file, which must end in .safetensors.
            dataset: The set of weights to save. Of several, the default is the fine-tuned one.
        """
        modified_datasets = [
            key for key, weights in self._loaded_models.items() if weights.is_modified
        ]
        datasets = [dataset] if dataset else modified_datasets or list(self.weight_sources)
        if len(datasets) > 1:
            raise InvalidInput(f"dataset is None, expected {' or '.join(datasets)}")
        self.get_loaded_model(datasets[0]).save(Path(path), self.name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Reject dtype conversions. Every `to`, `half` or `double` calls this, even a parent's."""
        validate_weights_dtype(self.name, fn(self._device_marker.float()).dtype)
        return super()._apply(fn, recurse)

    def __repr__(self) -> str:
        return f"Codec({self.name!r}, weights={list(self.weight_sources)}, device='{self.device}')"

    def _rank_datasets(self, height: int, width: int) -> list[str]:
        preferred = select_dataset(height, width)
        return sorted(self.weight_sources, key=lambda dataset: dataset != preferred)

    def _get_compute_device(self, weights: LoadedModel) -> torch.device:
        return self.device if isinstance(weights.scheme, System) else torch.device("cpu")


def _get_default_array(weights: LoadedModel) -> tuple[int, int]:
    if isinstance(weights.scheme, System):
        return weights.scheme.default_array
    antenna_count = weights.scheme.antennas or int(Fading.n_tx)
    return antenna_count, antenna_count
