"""The training loop: `Trainer` runs a recipe's stages in order, each with a `StageTrainer`."""

import copy
import math
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from hana.errors import HanaError, InvalidInput
from hana.settings import derive_seed
from hana_channel.mimo import Csi
from hana_imaging.files import write_transaction
from hana_models.checkpoint import load_checkpoint, read_tensors
from hana_models.data.datasets import ImageDataset
from hana_models.data.images import CIFAR10, crop_image
from hana_models.recipe import Stage
from hana_models.scheme import Layout
from hana_models.system import System
from hana_models.training.batches import TrainingBatchDataset
from hana_models.training.config import ChannelDistribution, TrainingConfig, resolve_system_configs
from hana_models.training.cuda_graphs import CudaGraphTrainStep, TrainStep, move_to_device
from hana_models.training.distributed import DistributedContext
from hana_models.training.losses import TrainingLoss
from hana_models.training.optimizer import StageOptimizer
from hana_models.training.run_directory import STATE_FILENAME, RunDirectory
from hana_models.training.user_channel import UserPropagation
from hana_models.training.validation import ValidationResult, run_validation
from hana_models.user_functions import ImageFunction

MAX_VALIDATION_THUMBNAILS = 1000
MAX_VALIDATION_PHOTOS = 32
CENTER_CROP_QUANTILES = np.array([0.5, 0.5, 0, 0.5])
"""The argument of `crop_image` that selects the center, without rotation or mirroring."""
DRY_STEP_BATCH_SIZE = 2
"""The fewest images on which batch normalization can train."""
CALIBRATION_CHANNEL_COUNT = 256
"""Estimates the mean of a log singular value to 1/16 of its standard deviation."""
MIN_CHECKPOINT_INTERVAL_S = 20
MAX_CHECKPOINT_INTERVAL_S = 300
"""The interval doubles from the minimum to the maximum."""
DIVERGENCE_DROP_DB = 8
"""A validation score this far below the stage's best counts as divergence."""
HISTORY_ROWS_PER_STAGE = 50
"""Rows of mean loss, in addition to the rows that validation adds."""
GPU_LOSS_READ_INTERVAL_STEPS = 16
"""Reading a loss synchronizes with the GPU, so the losses are read in groups."""


class DivergenceError(HanaError):
    """The gradient is not finite, or the validation score has collapsed."""


@dataclass
class Trainer:
    """One training run. Constructing it validates the configuration, and writes nothing.

    Attributes:
        config: The run's configuration.
        output_directory: Where the run is stored, and resumed from.
        train_data: The training split.
        validation_data: The validation split.
        context: This process's device and rank.
        command: The command line, which checkpoints record.
        init_system: The weights of the stages that have no `init_stage`.
        reuse_directory: Another run, whose identical first stages are copied.
        worker_count: The number of processes that prefetch batches.
        compile_blocks: Whether to apply `torch.compile` to the networks' blocks.
        loss_function: A per-image loss that replaces the preset's, and selects the checkpoints.
        propagation: The user's channel, in training and validation.
        frozen_names: The names of the parameters that keep their initial values.
    """

    config: TrainingConfig
    output_directory: Path
    train_data: ImageDataset
    validation_data: ImageDataset
    context: DistributedContext
    command: str = ""
    init_system: System | None = None
    reuse_directory: Path | None = None
    worker_count: int = 0
    compile_blocks: bool = False
    loss_function: ImageFunction | None = None
    propagation: UserPropagation | None = None
    frozen_names: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        system_configs = resolve_system_configs(self.config, self.init_system)
        batch_size = self.config.preset.batch_size
        if batch_size % self.context.world_size:
            raise InvalidInput(
                f"the batch size is {batch_size}, "
                f"expected a multiple of the process count {self.context.world_size}"
            )
        for stage in {stage.model: stage for stage in self.config.stages}.values():
            for group in self.config.channel_distribution.split_into_groups():
                self._run_dry_step(stage, system_configs[stage.name], group)
        if self.reuse_directory:
            read_tensors(self.reuse_directory / STATE_FILENAME)
        self.directory = RunDirectory(self.output_directory, self.config, system_configs)

    @property
    def final_weights_path(self) -> Path:
        """The path of the last stage's best weights, which are the trained model."""
        return self.directory.get_weights_path(self.config.stages[-1].name)

    def run_stages(self) -> None:
        """Run, resume or copy each stage that is not complete."""
        directory = self.directory
        context = self.context
        with directory.acquire_lock() if context.is_rank_zero else nullcontext():
            directory.load_state()
            context.synchronize_ranks()  # every rank has read before rank 0 writes
            if context.is_rank_zero and not directory.state_path.exists():
                directory.save_state({})
            if context.is_rank_zero and all(entry.done for entry in directory.progress.values()):
                tqdm.write(f"the run in {str(directory.path)!r} is already complete")
            for stage in self.config.stages:
                if directory.progress[stage.name].done:
                    continue
                source = self.reuse_directory
                if source and directory.copy_stage(source, stage, context.is_rank_zero):
                    context.synchronize_ranks()
                else:
                    StageTrainer(self, stage).run_steps()

    def select_labels(self, data: ImageDataset) -> Tensor | None:
        """Return the labels of `data` if the loss takes them."""
        return data.labels if self.loss_function and self.loss_function.accepts_labels else None

    def _run_dry_step(
        self, stage: Stage, system_config: dict[str, Any], distribution: ChannelDistribution
    ) -> None:
        """Compute an untrained system's loss, so that a bad configuration or function fails now."""
        config = self.config
        variant = config.get_variant(stage)
        system = variant.build_from_preset(config.preset_name, system_config, config.seed)
        preset = replace(config.preset, batch_size=DRY_STEP_BATCH_SIZE)
        fading = distribution.with_default_array(*system.default_array).channels[0].fading
        size = preset.crop_size
        system.layout(size, size, fading.n_tx, fading.n_rx, distribution.ratio, None)
        images = self.train_data.images
        labels = self.select_labels(self.train_data)
        recipe = variant.recipe
        dataset = TrainingBatchDataset(system, recipe, images, preset, distribution, labels=labels)
        loss_module = TrainingLoss(
            system, recipe, preset, None, self.loss_function, self.propagation
        )
        overrides = config.config_overrides
        try:
            batch = dataset[0]
            if self.loss_function or self.propagation:  # they may hold tensors on the device
                batch = move_to_device(batch, self.context.device)
                loss_module.to(self.context.device)
            loss = loss_module(batch)
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError) as error:
            if not overrides:
                raise
            raise InvalidInput(f"--config {overrides} cannot be trained: {error}") from error
        if not loss.requires_grad:
            raise InvalidInput(f"the configuration {system_config} has no trainable parameters")


class StageTrainer:
    """Builds one stage's system, and trains it from its stored progress to the end of its budget.

    Args:
        trainer: The run, whose directory is locked and loaded.
        stage: The stage to train. The stages before it are complete.
    """

    def __init__(self, trainer: Trainer, stage: Stage) -> None:
        self.trainer = trainer
        self.stage = stage
        self.config = config = trainer.config
        self.context = trainer.context
        self.directory = trainer.directory
        self.progress = self.directory.progress[stage.name]
        variant = config.get_variant(stage)
        self.recipe = variant.recipe
        self._seed_generators(config.seed)
        host_system = variant.build_from_preset(
            config.preset_name, self.progress.config, config.seed
        )
        self.dataset = TrainingBatchDataset(
            host_system,
            self.recipe,
            trainer.train_data.images,
            config.preset,
            config.get_channel_distribution(stage),
            derive_seed(config.seed, config.stages.index(stage)),
            has_teacher=bool(stage.teacher),
            rank=self.context.rank,
            world_size=self.context.world_size,
            labels=trainer.select_labels(trainer.train_data),
        )
        stored = self.directory.resume_tensors
        if self.progress.steps:
            host_system.load_state_dict({key: stored[key] for key in host_system.state_dict()})
        else:
            self._initialize_weights(host_system)
        self.system = self._move_to_device(copy.deepcopy(host_system)).train()
        if stage.freeze_semantic:
            for module in self.recipe.get_semantic_modules(self.system):
                module.requires_grad_(False)
        for name, parameter in self.system.named_parameters():
            if name in trainer.frozen_names:
                parameter.requires_grad_(False)
        self.optimizer = StageOptimizer(self.system, self.recipe, config.preset)
        if self.progress.steps:
            self.optimizer.load_state(stored, self.progress.steps)
        self.pending_outputs: list[Tensor] = []  # each step's [loss, gradient norm], on the device
        self.losses: list[float] = []  # since the last row of the history

    def run_steps(self) -> None:
        """Train until the stage's budget is spent."""
        progress = self.progress
        train_step = self._build_train_step()
        read_clock = time.process_time if self.config.cpu_time else time.monotonic
        read_interval = GPU_LOSS_READ_INTERVAL_STEPS if self.context.device.type == "cuda" else 1
        last_checkpoint_s = progress.seconds
        batches = self.dataset.iterate_batches(progress.steps, self.trainer.worker_count)
        with self._create_progress_bar() as bar, closing(batches):
            while (spent_before := self._get_spent_fraction()) < 1:
                start_time = read_clock()
                self.optimizer.prepare_step(progress.steps, spent_before, self.stage.lr_multiplier)
                batch = next(batches)
                step_index = progress.steps * self.context.world_size + self.context.rank
                self._seed_generators(derive_seed(self.dataset.seed, step_index + 1))
                self.pending_outputs.append(train_step(batch))
                progress.steps += 1
                progress.epochs += self.dataset.global_batch_size / len(self.dataset.images)
                if len(self.pending_outputs) >= read_interval:
                    self._read_losses()
                    bar.set_postfix_str(f"step {progress.steps}, loss {self.losses[-1]:.4f}", False)
                progress.seconds += self.context.broadcast_value(read_clock() - start_time)
                spent = self._get_spent_fraction()
                bar.update(min(1, spent) - bar.n)
                if spent >= 1:
                    break
                if progress.seconds - last_checkpoint_s > _get_interval_s(last_checkpoint_s):
                    last_checkpoint_s = progress.seconds
                    self._validate_and_checkpoint()
                elif _get_history_index(spent) > _get_history_index(spent_before):
                    self._append_history(None)
        progress.done = True
        self._validate_and_checkpoint()

    def _seed_generators(self, seed: int) -> None:
        """Seed the global generators, which dropout and a user's functions draw from."""
        torch.default_generator.manual_seed(seed)
        if self.context.device.type == "cuda":
            with torch.cuda.device(self.context.device):
                torch.cuda.manual_seed(seed)

    @torch.no_grad()
    def _initialize_weights(self, system: System) -> None:
        init_stage = self.stage.init_stage
        source = self._load_stage_system(init_stage) if init_stage else self.trainer.init_system
        if source is None or not vars(source.config).items() <= vars(system.config).items():
            self.recipe.initialize_weights(system, self.dataset.images)
        self.recipe.calibrate_to_channel(system, self._sample_calibration_csi)
        if source:
            self.recipe.transfer_weights(system, source)

    def _sample_calibration_csi(self) -> Csi:
        group = self.dataset.channel_distribution.split_into_groups()[0]
        dataset = replace(self.dataset, channel_distribution=group)
        distribution = group.with_default_array(*dataset.system.default_array)
        rng = np.random.default_rng(dataset.seed)
        parameters = dataset.sample_channel_parameters(rng, CALIBRATION_CHANNEL_COUNT)
        csi = parameters.sample_channel(distribution.channels, 1).csi
        crop_size = dataset.preset.crop_size
        return dataset.system.adapt_csi(csi, Layout(crop_size, crop_size, 1))

    def _load_stage_system(self, name: str) -> System:
        model = self.config.get_model_spec(self.config.get_stage(name))
        return load_checkpoint(self.directory.get_weights_path(name), model=model).system

    def _move_to_device(self, system: System) -> System:
        for module in system.modules():
            if self.trainer.compile_blocks and getattr(module, "fusable", False):
                module.compile(dynamic=False)
        return system.to(self.context.device)

    def _build_train_step(self) -> TrainStep:
        preset = self.config.preset
        teacher = None
        if self.stage.teacher:
            teacher = self._move_to_device(self._load_stage_system(self.stage.teacher))
        loss_function = self.trainer.loss_function
        propagation = self.trainer.propagation
        loss_module: nn.Module = TrainingLoss(
            self.system, self.recipe, preset, teacher, loss_function, propagation
        )
        channels = self.config.channel_distribution.channels
        if self.context.world_size > 1:
            loss_module = DistributedDataParallel(loss_module, find_unused_parameters=True)
        use_cuda_graphs = (
            self.recipe.supports_cuda_graphs
            and self.context.device.type == "cuda"
            and self.context.world_size == 1
            # MS-SSIM and OFDM copy small tensors from the host in every step.
            and preset.loss != "ms-ssim"
            and not any(channel.fading.is_ofdm for channel in channels)
            and not (loss_function or propagation)  # a user's function may synchronize
        )
        step_class = CudaGraphTrainStep if use_cuda_graphs else TrainStep
        return step_class(loss_module, self.optimizer, self.context.device)

    def _create_progress_bar(self) -> tqdm:
        return tqdm(
            desc=self.stage.name,
            total=1.0,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            disable=None if self.context.is_rank_zero else True,
        )

    def _get_spent_fraction(self) -> float:
        spent = self.progress.steps if self.config.steps else self.progress.seconds
        return spent / self.config.get_budget(self.stage)

    def _read_losses(self) -> None:
        outputs = torch.stack(self.pending_outputs).tolist() if self.pending_outputs else []
        self.pending_outputs.clear()
        for step, (loss, gradient_norm) in enumerate(outputs, self.progress.steps - len(outputs)):
            if not math.isfinite(gradient_norm):
                cause = f"the gradient norm is {gradient_norm}"
                if function := self.trainer.loss_function:
                    cause += f", and {function.description} is {loss:.4g}"
                if self.trainer.propagation:
                    cause += ", with gradients through propagate"
                raise self._build_divergence_error(step, cause)
            self.losses.append(loss)

    def _append_history(self, validation: ValidationResult | None) -> None:
        self._read_losses()
        row: dict[str, Any] = {
            "stage": self.stage.name,
            "step": self.progress.steps,
            "epochs": round(self.progress.epochs, 3),
            "seconds": round(self.progress.seconds, 2),
            "loss": round(fmean(self.losses), 6),
            "validation_db": validation and round(validation.score_db, 4),
        }
        if self.trainer.loss_function:
            row["validation_loss"] = validation and validation.loss
        self.directory.history.append(row)
        self.losses.clear()

    def _run_validation(self) -> ValidationResult:
        trainer = self.trainer
        preset = self.config.preset
        data = trainer.validation_data
        is_thumbnails = self.config.dataset == CIFAR10
        max_count = MAX_VALIDATION_THUMBNAILS if is_thumbnails else MAX_VALIDATION_PHOTOS
        labels = trainer.select_labels(data)
        if trainer.loss_function:
            # It gets the image size that it was trained on, from all classes of a sorted directory.
            rows = slice(None, None, math.ceil(len(data.images) / max_count))
            crops = (
                crop_image(data.images[index].numpy(), preset.crop_size, CENTER_CROP_QUANTILES)
                for index in range(len(data.images))[rows]
            )
            images = [torch.from_numpy(crop.copy()) for crop in crops]
            labels = None if labels is None else labels[rows]
        else:
            images = data.images[:max_count]
        self._seed_generators(0)  # every validation draws the same noise
        return run_validation(
            self.system,
            images,
            self.dataset.channel_distribution,
            preset.loss,
            trainer.loss_function,
            labels,
            trainer.propagation,
        )

    def _validate_and_checkpoint(self) -> None:
        """Validate, save the weights if they are the stage's best, and save the run's state."""
        self._read_losses()
        progress = self.progress
        validation = self.context.broadcast_value(self._run_validation())
        score_db, loss = validation
        if loss is None:
            best_db = -math.inf if progress.best_db is None else progress.best_db
            if not score_db > best_db - DIVERGENCE_DROP_DB:
                cause = f"the validation score fell to {score_db:.1f} dB"
                raise self._build_divergence_error(progress.steps, cause)
            is_best = score_db > best_db
        else:  # the PSNR may fall while another loss improves
            is_best = progress.best_loss is None or loss < progress.best_loss
        if is_best:
            progress.best_db = score_db
            progress.best_loss = loss
        self._append_history(validation)
        if self.context.is_rank_zero:
            tqdm.write(
                f"{self.stage.name}: step {progress.steps}, {progress.epochs:.3g} epochs, "
                f"{progress.seconds:.0f} s, validation {score_db:.2f} dB"
                + ("" if loss is None else f", loss {loss:.4g}")
            )
            with write_transaction():
                if is_best:
                    command = self.trainer.command
                    self.directory.save_weights(self.stage, self.system, command, score_db)
                self.directory.save_state(self.system.state_dict() | self.optimizer.get_state())
        self.context.synchronize_ranks()  # the other ranks may read these files next

    def _build_divergence_error(self, step: int, cause: str) -> DivergenceError:
        paths = self.directory.list_saved_weights()
        hint = (
            f"the last good weights are in {str(paths[-1])!r}" if paths else "no weights were saved"
        )
        return DivergenceError(
            f"training diverged at step {step} of {self.stage.name}: {cause}; {hint}"
        )


def _get_interval_s(last_checkpoint_s: float) -> float:
    """Return the training time from the last checkpoint to the next."""
    return min(max(last_checkpoint_s, MIN_CHECKPOINT_INTERVAL_S), MAX_CHECKPOINT_INTERVAL_S)


def _get_history_index(spent_fraction: float) -> int:
    return int(HISTORY_ROWS_PER_STAGE * spent_fraction)
