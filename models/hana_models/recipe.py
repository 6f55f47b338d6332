"""How a system is trained: its stages, its hyperparameters, and the hooks that training calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from hana.errors import InvalidInput
from hana_channel.mimo import Channel, Csi
from hana_models.data.images import CIFAR10, PHOTOS
from hana_models.scheme import Decoded, Layout
from hana_models.system import System


class UnsupportedRatio(InvalidInput):
    """A ratio that `Recipe.get_link_config` cannot meet. Set `nearest_ratio` before raising it."""

    nearest_ratio: float


@dataclass(frozen=True)
class Stage:
    """One optimizer run with its own learning rate schedule.

    Attributes:
        name: The stage's best weights are saved as NAME.safetensors.
        budget_fraction: Its share of the run's steps or minutes, relative to the other stages'.
        init_stage: The earlier stage whose weights it starts from.
        model: The registered model that it trains, if that is not the run's own.
        perfect_csi: Whether it trains without channel estimation error.
        freeze_semantic: Whether it freezes `Recipe.get_semantic_modules`.
        teacher: The earlier stage that it distills from, at twice the batch size (eq. 19).
        lr_multiplier: The factor on the preset's learning rate.
    """

    name: str
    budget_fraction: float
    init_stage: str | None = None
    model: str | None = None
    perfect_csi: bool = False
    freeze_semantic: bool = False
    teacher: str | None = None
    lr_multiplier: float = 1.0


BASELINE_STAGES = (
    Stage("pretrain", 0.1, perfect_csi=True),
    Stage("finetune", 0.6, init_stage="pretrain"),
    Stage("final", 0.3, init_stage="finetune", lr_multiplier=0.5),
)
"""`final` spends on more fine-tuning the budget that the paper spends on Stages I and II."""


@dataclass(frozen=True)
class Preset:
    """Hyperparameters. The defaults are those of the `compact` preset on CIFAR-10."""

    batch_size: int = 32
    crop_size: int = 32  # in pixels; crops are square
    optimizer: str = "soap"  # or "adam"
    learning_rate: float = 4e-3
    schedule: str = "trapezoid"  # or "cosine"
    loss: str = "l1"  # or "mse", "log-mse", "ms-ssim"
    mse_floor: float = 4e-5  # added inside the logarithm, so that flat images do not dominate
    snr_db: tuple[float, ...] = tuple(range(-7, 20))  # sampled per image
    error_variance: tuple[float, float] = (0.01, 0.1)  # sampled uniformly per image, clipped at 0
    kl_weight: float = 1.0  # β in eq. 19
    links: tuple[tuple[int, int, float], ...] = ()  # (n_tx, n_rx, ratio), sampled per step


_PAPER_PRESET = Preset(
    batch_size=256, optimizer="adam", learning_rate=1e-3, schedule="cosine", snr_db=(1, 3, 5, 7, 9)
)
PRESETS = {
    "paper": {CIFAR10: _PAPER_PRESET, PHOTOS: replace(_PAPER_PRESET, batch_size=16, crop_size=256)},
    "compact": {
        CIFAR10: Preset(),
        PHOTOS: Preset(batch_size=10, crop_size=128, learning_rate=2e-3),
    },
    "tiny": {CIFAR10: Preset(batch_size=4), PHOTOS: Preset(batch_size=4, crop_size=64)},
}


@dataclass(frozen=True)
class TrainingExample:
    """Images, and a channel whose noise is already sampled."""

    images: Tensor  # float32 [B, 3, H, W]
    channel: Channel
    noise: Tensor  # complex64 [B, n_rx, d]
    layout: Layout


@dataclass(frozen=True)
class Recipe[S: System]:
    """Trains any `System` as it is. A subclass overrides the hooks that its system needs.

    Attributes:
        stages: The stages in order. The last one's weights are the model.
        distillation_stages: The stages that `--distil` runs instead; empty if it does not apply.
    """

    stages: tuple[Stage, ...] = BASELINE_STAGES
    distillation_stages: tuple[Stage, ...] = ()
    supports_cuda_graphs: ClassVar[bool] = False
    """Whether `forward_example` never synchronizes with the host."""

    def __post_init__(self) -> None:
        if not self.stages:
            raise InvalidInput("stages is empty, expected at least one Stage")
        _validate_stages(self.stages)
        _validate_stages(self.distillation_stages)

    # Setting up a run.

    def get_preset(self, name: str, dataset: str) -> Preset:
        """Return the hyperparameters, before the flags override any.

        Args:
            name: The value of `--preset`.
            dataset: The variant's key: "cifar10" or "photos".
        """
        return PRESETS[name][dataset]

    def get_link_config(self, system: S, antennas: int, ratio: float | None) -> dict[str, Any]:
        """Return the configuration overrides that fit a fixed-rate system to another link.

        Args:
            system: The system before the overrides.
            antennas: The antenna count at each end.
            ratio: The bandwidth ratio, or None to keep the system's.
        """
        return {}

    def initialize_weights(self, system: S, images: Sequence[Tensor]) -> None:
        """Fit the weights that have a closed form to the training images.

        Args:
            system: An untrained system, which is modified in place.
            images: uint8 [H, W, 3] each.
        """

    def calibrate_to_channel(self, system: S, sample_csi: Callable[[], Csi]) -> None:
        """Fit the statistics that depend on the channel distribution.

        Args:
            system: An untrained system, which is modified in place.
            sample_csi: Samples a batch of the training channels' CSI feedback.
        """

    def transfer_weights(self, system: S, source: System) -> None:
        """Initialize a system from the weights of `--init` or of an earlier stage.

        Args:
            system: The system to modify in place.
            source: The trained system. Tensors of another name or shape are skipped.
        """
        if type(source) is not type(system):
            raise InvalidInput(
                f"the initial weights are of a {type(source).__name__}, "
                f"expected a {type(system).__name__}"
            )
        copy_matching_tensors(system, source)

    def get_semantic_modules(self, system: S) -> list[nn.Module]:
        """Return the modules of `system` that a stage with `freeze_semantic` freezes."""
        return []

    def get_lr_multipliers(self, system: S) -> dict[nn.Module, float]:
        """Return the modules of `system` whose matrices SOAP trains at a scaled learning rate."""
        return {}

    # One training step.

    def augment_crop(self, system: S, crop: np.ndarray, seed: int) -> np.ndarray:
        """Return the crop, or a replacement of the same shape and type.

        Args:
            system: The system in training, on the CPU.
            crop: uint8 [crop_size, crop_size, 3], which must not be modified.
            seed: The seed of any random choice.
        """
        return crop

    def sample_layout(
        self, system: S, crop_size: int, n_tx: int, n_rx: int, quantile: float
    ) -> Layout:
        """Return the frame layout of one batch.

        Args:
            system: The system in training, on the CPU.
            crop_size: The crops' height and width.
            n_tx: The transmit antenna count.
            n_rx: The receive antenna count.
            quantile: Uniform in [0, 1), for a system that trains at several rates.
        """
        return system.layout(crop_size, crop_size, n_tx, n_rx, None, None)

    def build_example(self, system: S, images: Tensor, channel: Channel, layout: Layout) -> Any:
        """Run the part of a step that needs no trained weights. It runs ahead, on the CPU.

        Args:
            system: The system with the stage's initial weights.
            images: float32 [B, 3, H, W] in [0, 1].
            channel: One channel for each image.
            layout: The result of `sample_layout`.

        Returns:
            Tensors and plain values, in any nesting of dataclasses, tuples, lists and dicts.
        """
        noise = channel.noise(layout.columns)
        return TrainingExample(images, replace(channel, seeds=()), noise, layout)

    def forward_example(self, system: S, example: Any) -> tuple[Tensor, Decoded]:
        """Run the differentiable part of a step.

        Args:
            system: The system in training, or its teacher.
            example: The result of `build_example`, on the system's device.

        Returns:
            z_C and the receiver's output.
        """
        channel = example.channel
        z_c = system.encode(example.images, channel.csi, example.layout)
        z_hat = channel.carry(z_c, example.noise)
        return z_c, system.decode(z_hat, channel.receiver_csi, example.layout)


def copy_matching_tensors(system: System, source: System) -> None:
    """Copy into `system` each tensor that `source` has under the same name and shape."""
    state = system.state_dict()
    matching = {
        name: tensor
        for name, tensor in source.state_dict().items()
        if name in state and state[name].shape == tensor.shape
    }
    system.load_state_dict(state | matching)


def _validate_stages(stages: Sequence[Stage]) -> None:
    earlier_names: list[str] = []
    for stage in stages:
        if stage.name in earlier_names:
            raise InvalidInput(f"two stages are named {stage.name!r}, expected distinct names")
        for parameter, name in (("init_stage", stage.init_stage), ("teacher", stage.teacher)):
            if name is not None and name not in earlier_names:
                raise InvalidInput(
                    f"stage {stage.name!r} has {parameter}={name!r}, "
                    f"expected one of the earlier stages {earlier_names}"
                )
        earlier_names.append(stage.name)
