"""The library interface to training, exported as `hana_models.train`."""

import hashlib
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from hana.cli.command import escape_unprintable
from hana.errors import InvalidInput, UsageError, convert_to_usage_errors
from hana.grid import build_grid, convert_to_list, settings_of
from hana.model_reference import CHECKPOINT_SUFFIX, parse_plugin_reference
from hana.settings import MAX_SEED, CodecSettings, require_range, require_type
from hana_channel.autocast import disable_autocast
from hana_models.codec import Codec
from hana_models.data.datasets import DataSource, ImageDataset, load_dataset
from hana_models.devices import select_device
from hana_models.evaluation.fingerprint import compute_fingerprint
from hana_models.evaluation.metrics import select_metrics
from hana_models.recipe import PRESETS
from hana_models.scheme import snap_ratio
from hana_models.training.config import ChannelDistribution, TrainingConfig
from hana_models.training.distributed import DistributedContext, init_distributed
from hana_models.training.losses import LOSS_NAMES, compute_lpips_loss
from hana_models.training.model_source import ModelReference, ModelSource
from hana_models.training.trainer import Trainer
from hana_models.training.user_channel import UserPropagation
from hana_models.user_functions import (
    ImageFunction,
    UserFunction,
    get_function_name,
    load_function,
)

DEFAULT_GPU_WORKER_COUNT = 4
"""About the number of workers that saturates one GPU with our networks."""
USER_LOSS_NAME = "user"
"""The value of `Preset.loss` in a run with a user's loss."""
ERROR_KEYWORDS = ("sigma_e", "sigma_e2", "error_variance")


def train(
    model: ModelReference,
    data: DataSource,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    loss: str | UserFunction | None = None,
    propagate: str | UserFunction | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    ratio: float | None = None,
    batch_size: int | None = None,
    crop_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    preset: str = "compact",
    init: ModelReference | None = None,
    config: Mapping[str, Any] | None = None,
    shares: Sequence[float] | None = None,
    distill: bool = False,
    kl_weight: float | None = None,
    reuse: str | os.PathLike[str] | None = None,
    cpu_time: bool = False,
    worker_count: int | None = None,
    compile_blocks: bool = False,
    command: str = "hana_models.train",
    **channel: Any,
) -> Codec:
    """Train a model, or resume its run. `hana-models train` calls this function.

    Args:
        model: A codec or a checkpoint, whose weights are the starting point and stay unchanged; or
            a model's name or `mine.py:MODEL`, which is trained from scratch or from `init`.
        data: A directory or a tensor of images. A part is held out for validation.
        steps: The step budget of all stages. Give this or `minutes`.
        minutes: The time budget of all stages.
        loss: "l1", "mse", "log-mse", "ms-ssim", "lpips", or a function or `file.py:function`:
            `f(received, original[, labels])` returns one value per image, and its mean on the
            validation images selects the best weights. The default is the recipe's.
        propagate: A differentiable function `(channel, x)`, or `file.py:function`, that replaces
            `channel.propagate(x)` in training and validation, on the training device.
        output_directory: Where the run is stored. A call with the same arguments resumes it, and
            any other is rejected. With None, each call is a new run that leaves no files, unless
            it is interrupted.
        ratio: The bandwidth ratio. None selects the model's.
        batch_size: The crop count of a step. None selects the recipe's, as for the next two.
        crop_size: The side of the square crops, in pixels.
        learning_rate: The peak learning rate.
        seed: The seed of the batches, the channels, and a named model's initial weights.
        device: A torch device, or "auto". The default is the codec's device, or the CPU.
        preset: "compact", "paper" or "tiny": the hyperparameters, and a named model's size.
        init: A named model's initial weights: a codec, a checkpoint, or a trained model's name.
        config: Overrides of the architecture, by the fields of the system's `Config`.
        shares: Each stage's share of the budget. 0 skips a stage.
        distill: Whether to run the recipe's optional distillation stages.
        kl_weight: β in eq. 19.
        reuse: Another run's directory, whose identical first stages are copied.
        cpu_time: Whether `minutes` counts CPU time instead of wall-clock time.
        worker_count: The number of processes that prefetch batches. The default is 4 on a GPU.
        compile_blocks: Whether to apply `torch.compile` to the networks' blocks.
        command: The description of this call that checkpoints record.
        **channel: Channel settings such as `snr_db=[0, 10]`, `sigma_e2=0.05` or `n_tx=2`, each a
            value or a list to sample from. The default SNRs and σe² are the recipe's.

    Returns:
        A new codec with the weights that validated best, in evaluation mode on `device`. Its
        `history` holds the rows of history.csv.

    Raises:
        InvalidInput: An argument is invalid, or `output_directory` holds another run.
        DivergenceError: The gradient is not finite, or the validation score has collapsed.
    """
    with convert_to_usage_errors():
        steps, minutes = _validate_budget(steps, minutes)
        overrides = _validate_preset_overrides(batch_size, crop_size, learning_rate, kl_weight)
        _validate_run_options(preset, seed, shares, output_directory)
        distribution = _build_channel_distribution(ratio, channel)
    device = select_device(str(device or (model.device if isinstance(model, Codec) else "cpu")))
    worker_count = _select_worker_count(worker_count, device)
    with init_distributed(device) as context, _isolate_torch_state(context.device):
        loss_name, loss_function = _resolve_loss(loss)
        propagation = None
        if propagate is not None:
            propagation = UserPropagation(load_function(propagate, "propagate"), context.device)
        train_data = load_dataset(data, "train")
        validation_data = load_dataset(data, "validation")
        source = ModelSource.from_arguments(model, init, train_data.dataset)
        recipe_preset = source.variant.recipe.get_preset(preset, source.variant_key)
        fingerprints = source.compute_fingerprints()
        if loss_function and loss_name == USER_LOSS_NAME:
            fingerprints |= _compute_loss_fingerprints(loss_function, train_data, validation_data)
        if propagation:
            fingerprints["propagate"] = compute_fingerprint(propagation.function)
        training_config = TrainingConfig(
            source.name,
            train_data.dataset,
            preset,
            source.select_stages(shares, distill),
            replace(recipe_preset, loss=loss_name or recipe_preset.loss, **overrides),
            distribution,
            minutes=minutes,
            steps=steps,
            cpu_time=cpu_time,
            seed=int(seed),
            config_overrides=dict(config or {}),
            data_digest=f"{train_data.digest} {validation_data.digest}",
            init_fingerprint=source.compute_init_fingerprint(),
            user_fingerprints=fingerprints,
            model_spec=source.spec,
        )
        if context.is_rank_zero:
            validation_count = len(validation_data.images)
            print(f"{train_data.format_description()}; {validation_count} more for validation")
        with _open_output_directory(output_directory, source, context) as (path, is_kept):
            trainer = Trainer(
                training_config,
                path,
                train_data,
                validation_data,
                context,
                command=command,
                init_system=source.init.system if source.init else None,
                reuse_directory=None if reuse is None else Path(reuse),
                worker_count=worker_count,
                compile_blocks=compile_blocks,
                loss_function=loss_function,
                propagation=propagation,
                frozen_names=source.frozen_names,
            )
            trainer.run_stages()
            codec = source.load_trained_codec(trainer.final_weights_path).to(context.device)
        codec.history = trainer.directory.history
        if is_kept and context.is_rank_zero:
            _print_summary(trainer)
    return codec


class DefaultRunDirectory(os.PathLike[str]):
    """The command's default `output_directory`, runs/MODEL.DATASET, which depends on the data."""

    def __fspath__(self) -> str:
        return "runs"


def _validate_budget(steps: int | None, minutes: float | None) -> tuple[int | None, float | None]:
    if (steps is None) == (minutes is None):
        raise InvalidInput(f"steps is {steps} and minutes is {minutes}, expected exactly one")
    if steps is not None:
        return _validate_count("steps", steps), None
    return None, _validate_positive_number("minutes", minutes)


def _validate_count(name: str, value: Any) -> int:
    require_type(name, value, Integral, "an integer")
    if value < 1:
        raise InvalidInput(f"{name} must be at least 1, not {value}")
    return int(value)


def _validate_positive_number(name: str, value: Any) -> float:
    require_type(name, value, Real, "a number")
    if not 0 < value < math.inf:
        raise InvalidInput(f"{name} must be a finite positive number, not {value}")
    return float(value)


def _validate_preset_overrides(
    batch_size: int | None,
    crop_size: int | None,
    learning_rate: float | None,
    kl_weight: float | None,
) -> dict[str, Any]:
    """Return the values that are not None, by the fields of `Preset`."""
    overrides: dict[str, Any] = {
        name: _validate_count(name, count)
        for name, count in (("batch_size", batch_size), ("crop_size", crop_size))
        if count is not None
    }
    if learning_rate is not None:
        overrides["learning_rate"] = _validate_positive_number("learning_rate", learning_rate)
    if kl_weight is not None:
        require_range("kl_weight", kl_weight, 0, sys.float_info.max)
        overrides["kl_weight"] = float(kl_weight)
    return overrides


def _validate_run_options(
    preset: str, seed: int, shares: Sequence[float] | None, output_directory: object
) -> None:
    if preset not in PRESETS:
        raise InvalidInput(f"preset must be one of {', '.join(PRESETS)}, not {preset!r:.40}")
    require_type("seed", seed, Integral, "an integer")
    require_range("seed", seed, 0, MAX_SEED)
    for share in shares or ():
        require_range("each of shares", share, 0, sys.float_info.max)
    require_type("output_directory", output_directory, str | os.PathLike | None, "a path")


def _build_channel_distribution(
    ratio: float | None, keywords: dict[str, Any]
) -> ChannelDistribution:
    """Convert `evaluate`'s channel keywords. `settings_of` validates every value."""
    options = {key: value for key, value in keywords.items() if value is not None}
    snr_values = convert_to_list("snr_db", options.pop("snr_db")) if "snr_db" in options else []
    snr_db = [settings_of(snr_db=value).snr_db for value in snr_values]
    error_options = {key: options.pop(key) for key in ERROR_KEYWORDS if key in options}
    variances = [point.error_variance for point in build_grid(**error_options) if error_options]
    ratio = CodecSettings(ratio=ratio).ratio
    channels = tuple(build_grid(**options))
    return ChannelDistribution(
        channels, tuple(snr_db), tuple(variances), ratio and snap_ratio(ratio)
    )


def _select_worker_count(requested: int | None, device: torch.device) -> int:
    """Workers are forked, which is safe only on Linux."""
    if requested is None:
        return DEFAULT_GPU_WORKER_COUNT if device.type == "cuda" and sys.platform == "linux" else 0
    if requested and sys.platform != "linux":
        raise UsageError(f"{requested} workers require Linux, expected 0 on {sys.platform}")
    return requested and _validate_count("worker_count", requested)


def _resolve_loss(loss: str | UserFunction | None) -> tuple[str | None, ImageFunction | None]:
    """Return the value for `Preset.loss`, and the per-image function if the loss is one."""
    if loss == "lpips":
        select_metrics(["lpips"])  # requires its extra
        return "lpips", ImageFunction(compute_lpips_loss, "the loss 'lpips'")
    if loss is None or (isinstance(loss, str) and loss in LOSS_NAMES):
        return loss, None
    if not (callable(loss) or (isinstance(loss, str) and parse_plugin_reference(loss))):
        raise UsageError(
            f"loss must be one of {', '.join(LOSS_NAMES)}, a function or 'file.py:function', "
            f"not {loss!r:.80}"
        )
    function = load_function(loss, "loss")
    return USER_LOSS_NAME, ImageFunction(function, f"the loss {get_function_name(function)!r}")


def _compute_loss_fingerprints(loss: ImageFunction, *splits: ImageDataset) -> dict[str, str]:
    loss.validate_labels(splits[0].labels)
    fingerprints = {"loss": compute_fingerprint(loss.function)}
    labels = [split.labels for split in splits if split.labels is not None]
    if loss.accepts_labels and labels:
        fingerprints["labels"] = hashlib.sha256(torch.cat(labels).numpy()).hexdigest()[:16]
    return fingerprints


@contextmanager
def _isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators afterwards, and ignore the caller's gradient and cast modes."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        disable_autocast(),
    ):
        yield


@contextmanager
def _open_output_directory(
    directory: str | os.PathLike[str] | None, source: ModelSource, context: DistributedContext
) -> Iterator[tuple[Path, bool]]:
    """Yield the run's directory, and whether it outlives the block.

    A temporary directory is kept if an exception would otherwise lose the weights in it.
    """
    if isinstance(directory, DefaultRunDirectory):
        directory = Path(directory, f"{source.codec_name}.{source.dataset}")
    if directory is not None:
        yield Path(directory), True
        return
    if context.world_size > 1:
        raise InvalidInput("output_directory is None, expected one that all processes share")
    path = Path(tempfile.mkdtemp(prefix="hana-run-"))
    try:
        yield path, False
    except BaseException as error:
        if any(path.glob(f"*{CHECKPOINT_SUFFIX}")):
            error.add_note(f"the run is kept; to resume it, add output_directory={str(path)!r}")
        else:
            shutil.rmtree(path)
        raise
    shutil.rmtree(path)


def _print_summary(trainer: Trainer) -> None:
    directory = trainer.directory
    epochs = sum(progress.epochs for progress in directory.progress.values())
    for line in (
        f"trained {trainer.config.model}: {trainer.final_weights_path}",
        f"{epochs:.3g} epochs in all; the history is in {directory.history_path}",
    ):
        print(escape_unprintable(line))
