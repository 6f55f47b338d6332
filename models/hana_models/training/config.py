"""Everything that determines a training run, and so distinguishes it from another."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from hana.errors import InvalidInput
from hana.settings import ChannelSettings
from hana_models.recipe import Preset, Stage
from hana_models.registry import Model, Variant, find_model
from hana_models.system import System

DISTILLATION_STEP_COST = 8 / 3
"""In ordinary steps: twice the batch size, and a third more for the teacher's forward pass."""
STORED_KEYS = {
    "preset_name": "size",
    "channel_distribution": "conditions",
    "config_overrides": "config",
    "data_digest": "data",
    "init_fingerprint": "init",
    "budget_fraction": "share",
    "init_stage": "start",
    "lr_multiplier": "pace",
    "batch_size": "batch",
    "crop_size": "side",
    "optimizer": "optimiser",
    "kl_weight": "beta",
}
"""The fields of `TrainingConfig`, `Stage` and `Preset` that stored files spell differently."""


@dataclass(frozen=True)
class ChannelDistribution:
    """The training channels. Each image samples one value from each tuple."""

    channels: tuple[ChannelSettings, ...] = (ChannelSettings(),)  # see `split_into_groups`
    snr_db: tuple[float, ...] = ()  # empty selects the preset's
    error_variances: tuple[float, ...] = ()  # empty selects the preset's
    ratio: float | None = None  # None lets the system choose

    def with_perfect_csi(self) -> ChannelDistribution:
        """Return the same fading and noise, with CSI that both ends know to be error-free."""
        channels = tuple(
            replace(channel.with_perfect_csi(), assumed_error_variance=None)
            for channel in self.channels
        )
        return replace(self, channels=channels, error_variances=(0.0,))

    def with_default_array(self, n_tx: int, n_rx: int) -> ChannelDistribution:
        """Return the distribution on an `n_tx` x `n_rx` array, unless the user set the array."""
        channels = tuple(
            replace(channel, fading=channel.fading.with_default_array(n_tx, n_rx))
            for channel in self.channels
        )
        return replace(self, channels=channels)

    def split_into_groups(self) -> list[ChannelDistribution]:
        """Group the channels that can share a batch: those that differ only in correlation."""
        if len(self.channels) == 1:
            return [self]
        groups: dict[ChannelSettings, list[ChannelSettings]] = {}
        for channel in self.channels:
            fading = replace(channel.fading, tx_correlation=0, rx_correlation=0)
            groups.setdefault(replace(channel, fading=fading), []).append(channel)
        return [replace(self, channels=tuple(channels)) for channels in groups.values()]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        sampled_keys = ("snr_db", "sigma_e", "sigma_e2")
        channels = [
            {
                key: value
                for key, value in channel.to_dict().items()
                # The default csi_at is omitted, as in runs that were stored without that key.
                if value is not None
                and key not in sampled_keys
                and (key, value) != ("csi_at", "both")
            }
            | {"array_given": channel.fading.has_explicit_array}
            for channel in self.channels
        ]
        return vars(self) | {"channels": channels}


@dataclass(frozen=True)
class TrainingConfig:
    """A run directory resumes only with the configuration that it was started with."""

    model: str
    dataset: str  # the kind of the training images
    preset_name: str
    stages: tuple[Stage, ...]
    preset: Preset
    channel_distribution: ChannelDistribution
    minutes: float | None = None
    steps: int | None = None  # in ordinary steps: see DISTILLATION_STEP_COST
    cpu_time: bool = False  # whether `minutes` counts CPU time instead of wall-clock time
    seed: int = 0
    config_overrides: dict[str, Any] = field(default_factory=dict)  # from --config
    data_digest: str = ""  # of the training and validation images
    init_fingerprint: str | None = None  # of the weights of --init
    # The fingerprints of what the user supplied: "loss", "labels", "propagate", "architecture" and
    # "frozen". Each is a key of the stored form, which lacks them in a run that has none.
    user_fingerprints: dict[str, str] = field(default_factory=dict)
    model_spec: Model | None = None  # in place of `find_model(model)`; it is not stored

    def get_stage(self, name: str) -> Stage:
        """Return the stage called `name`."""
        return next(stage for stage in self.stages if stage.name == name)

    def get_model_name(self, stage: Stage) -> str:
        """Return the name of the model that `stage` trains."""
        return stage.model or self.model

    def get_model_spec(self, stage: Stage) -> Model:
        """Return the spec of the model that `stage` trains."""
        return find_model(stage.model) if stage.model else self.model_spec or find_model(self.model)

    def get_variant(self, stage: Stage) -> Variant:
        """Return the architecture and the recipe that `stage` trains with."""
        return self.get_model_spec(stage).get_variant(self.dataset)

    def get_channel_distribution(self, stage: Stage) -> ChannelDistribution:
        """Return the channels that `stage` trains and validates on."""
        distribution = self.channel_distribution
        return distribution.with_perfect_csi() if stage.perfect_csi else distribution

    def get_budget(self, stage: Stage) -> float:
        """Return the step count of `stage` or, under `minutes`, its seconds."""
        if self.steps:
            step_cost = DISTILLATION_STEP_COST if stage.teacher else 1
            return max(1, round(stage.budget_fraction * self.steps / step_cost))
        return stage.budget_fraction * 60 * (self.minutes or 0)

    def isolate_stage(self, stage: Stage, system_config: dict[str, Any]) -> TrainingConfig:
        """Keep only what affects one stage, so that it can be compared between runs.

        Args:
            stage: One of `stages`.
            system_config: The configuration of its system.
        """
        return replace(
            self,
            model=self.get_model_name(stage),
            stages=(replace(stage, model=None),),
            preset=self.preset if stage.teacher else replace(self.preset, kl_weight=0),
            channel_distribution=self.get_channel_distribution(stage),
            config_overrides=system_config,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, as JSON values."""
        nested = {
            "stages": [_apply_stored_keys(vars(stage)) for stage in self.stages],
            "preset": _apply_stored_keys(vars(self.preset)),
            "channel_distribution": self.channel_distribution.to_dict(),
        }
        values = vars(self) | nested | self.user_fingerprints
        del values["user_fingerprints"], values["model_spec"]
        return _normalize_json(_apply_stored_keys(values))


def apply_budget_shares(stages: Sequence[Stage], shares: Sequence[float]) -> tuple[Stage, ...]:
    """Divide the budget among the stages.

    Args:
        stages: A recipe's stages.
        shares: One relative weight for each stage. 0 skips the stage.

    Returns:
        The remaining stages, whose budget fractions sum to 1.
    """
    if len(shares) != len(stages):
        names = ", ".join(stage.name for stage in stages)
        raise InvalidInput(
            f"--shares has {len(shares)} values, expected one for each stage: {names}"
        )
    required_names = {stages[-1].name, *(stage.teacher for stage in stages)}
    remaining: list[Stage] = []
    substitutes: dict[str | None, str | None] = {}  # whose weights replace a skipped stage's
    for stage, share in zip(stages, shares, strict=True):
        init_stage = substitutes.get(stage.init_stage, stage.init_stage)
        if share:
            fraction = round(share / sum(shares), 9)
            remaining.append(replace(stage, budget_fraction=fraction, init_stage=init_stage))
        elif stage.name in required_names:
            raise InvalidInput(f"stage {stage.name!r} has a share of 0, expected more than 0")
        else:
            substitutes[stage.name] = init_stage
    return tuple(remaining)


def resolve_system_configs(
    config: TrainingConfig, init_system: System | None
) -> dict[str, dict[str, Any]]:
    """Resolve the configuration of each stage's system.

    The preset's is overridden in turn by `init_system`, by the array and ratio, and by --config.
    A stage that trains another model takes the keys that its `Config` has.

    Args:
        config: The run's configuration.
        init_system: The system of --init, if any.

    Returns:
        JSON values, by stage name.
    """
    variant = config.get_variant(config.stages[-1])
    inherited = asdict(init_system.config) if init_system else {}
    system = variant.build_from_preset(config.preset_name, inherited | config.config_overrides)
    link_overrides = _get_link_overrides(config, variant, system)
    values = _normalize_json(asdict(system.config) | link_overrides | config.config_overrides)
    return {
        stage.name: {
            entry.name: values[entry.name]
            for entry in fields(config.get_variant(stage).system.Config)
        }
        for stage in config.stages
    }


def _get_link_overrides(config: TrainingConfig, variant: Variant, system: System) -> dict[str, Any]:
    settings = config.channel_distribution.channels[0]
    ratio = config.channel_distribution.ratio
    fading = settings.fading.with_default_array(*system.default_array)
    is_open_loop = any(channel.no_csi for channel in config.channel_distribution.channels)
    if is_open_loop and not system.sends_pilots:
        raise InvalidInput(
            f"--no-csi requires pilots, but {config.model!r} sends no pilots on {config.dataset}"
        )
    if system.any_ratio or not (ratio or settings.fading.has_explicit_array):
        return {}
    if fading.n_tx != fading.n_rx and system.antennas is not None:
        raise InvalidInput(
            f"--antennas is {fading.n_tx}x{fading.n_rx}, but {config.model!r} requires a square "
            f"array; the nearest is {fading.stream_count}x{fading.stream_count}"
        )
    return variant.recipe.get_link_config(system, fading.n_tx, ratio)


def _apply_stored_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {STORED_KEYS.get(key, key): value for key, value in values.items()}


def _normalize_json(values: dict[str, Any]) -> dict[str, Any]:
    """Convert tuples to lists, so that `values` equals what is read back from a file."""
    return dict(json.loads(json.dumps(values)))
