"""Expansion of a request into a job. An invalid request is rejected here, before any scoring."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from numbers import Integral

import torch

from hana.errors import InvalidInput, TooLarge
from hana.model_reference import CHECKPOINT_SUFFIX
from hana.settings import ChannelSettings, CodecSettings, Fading, require_range, require_type
from hana_imaging.reporting.keys import FUNCTION_SUFFIX, format_ratio
from hana_imaging.reporting.results import Row
from hana_models.codec import Codec
from hana_models.data.datasets import ImageDataset
from hana_models.evaluation import CSI_CONDITIONS
from hana_models.evaluation.fingerprint import compute_fingerprint
from hana_models.evaluation.job import EvaluationJob, EvaluationPoint
from hana_models.evaluation.metrics import (
    MetricArgument,
    UserMetric,
    select_metrics,
    validate_metric_name,
)
from hana_models.evaluation.targets import CodecTarget, EvaluationTarget, PropagateFunction
from hana_models.evaluation.waveform import (
    DEFAULT_ARRAY,
    OfdmTarget,
    describe_waveform,
    validate_waveform_channel,
)
from hana_models.model_loader import PRETRAINED_SUFFIX, has_pretrained_weights, load
from hana_models.phy.waveform.ofdm.impairments import Impairments
from hana_models.registry import get_plugin_modules, get_registered_models
from hana_models.scheme import Scheme, snap_ratio
from hana_models.systems.digital.bounds import CapacityBound, find_capacity_bound
from hana_models.systems.digital.custom_format import Compressor, is_compressor
from hana_models.transmission_config import build_fixed_mcs_error

MAX_TRANSMISSIONS = 20_000_000
"""The limit on rows x images x draws, at which the scores occupy 640 MB."""

ModelArgument = str | os.PathLike[str] | Codec | Scheme | Compressor | CapacityBound
"""An argument of `load`, a bound or its name, a codec, or a user's scheme or compressor."""
LoadedSystems = dict[str, dict[str, Codec | CapacityBound]]
"""Systems by their name in result rows, then by CSI condition. "finetuned" is always present."""


@dataclass(frozen=True)
class EvaluationRequest:
    """Every combination of a model, a CSI condition, codec settings and a channel."""

    models: Sequence[ModelArgument]
    channels: Sequence[ChannelSettings]
    csi_conditions: Sequence[str]
    ratios: Sequence[float | None]
    pilot_counts: Sequence[int | None]
    seed: int
    draw_count: int
    metrics: Sequence[MetricArgument]
    propagate: PropagateFunction | None = None
    modulations: Sequence[str | None] = (None,)
    code_rates: Sequence[float | None] = (None,)
    waveforms: Sequence[Impairments | None] = (None,)  # from `build_waveform_grid`

    def __post_init__(self) -> None:
        ChannelSettings(seed=self.seed)
        require_type("seed", self.seed, Integral, "an integer")
        require_type("draws", self.draw_count, Integral, "an integer")
        require_range("draws", self.draw_count, 1, MAX_TRANSMISSIONS)
        self.list_codec_settings()
        for csi in self.csi_conditions:
            if csi not in CSI_CONDITIONS:
                raise InvalidInput(f"csi must be one of {', '.join(CSI_CONDITIONS)}, not {csi!r}")
        if any(self.waveforms):
            if self.propagate or set(self.csi_conditions) != {"finetuned"}:
                name = "propagate" if self.propagate else "csi"
                raise InvalidInput(f"{name} cannot be set with the OFDM waveform")
            for channel in self.channels:
                validate_waveform_channel(channel)
        if "perfect" in self.csi_conditions and any(channel.no_csi for channel in self.channels):
            raise InvalidInput(
                "csi 'perfect' conflicts with no_csi: CSI cannot be both perfect and absent"
            )
        select_metrics(self.metrics)

    def list_codec_settings(self) -> list[CodecSettings]:
        """Validate and list the distinct combinations of a ratio, a pilot count and an MCS."""
        combinations = [
            CodecSettings(CodecSettings.model, *values)
            for values in product(self.ratios, self.pilot_counts, self.modulations, self.code_rates)
        ]
        return list(
            dict.fromkeys(
                replace(settings, ratio=settings.ratio and snap_ratio(settings.ratio))
                for settings in combinations
            )
        )


def load_systems(request: EvaluationRequest, device: torch.device) -> LoadedSystems:
    """Load each model once, with the weights for each CSI condition.

    Codecs with the same name, such as one before and after fine-tuning, get "#2" and so on.

    Args:
        request: The models and CSI conditions.
        device: The device on which names and paths are loaded.
    """
    load_by_name = cache(lambda name: load_system(name, device))
    distinct_models = {
        model if isinstance(model, str) else id(model): model for model in request.models
    }
    systems: LoadedSystems = {}
    name_counts = Counter[str]()
    for model in distinct_models.values():
        system = load_by_name(model) if isinstance(model, str) else load_system(model, device)
        if isinstance(system, CapacityBound) and request.propagate:
            raise InvalidInput(f"{system.name} has no waveform, so it does not support `propagate`")
        if isinstance(system, CapacityBound) and any(request.waveforms):
            raise InvalidInput(f"{model} is a bound, so it has no symbols for the OFDM waveform")
        by_csi = dict.fromkeys(("finetuned", *request.csi_conditions), system)
        if isinstance(model, str) and model in get_registered_models():
            for csi in by_csi.keys() - {"finetuned"}:
                if has_pretrained_weights(model):
                    by_csi[csi] = load_by_name(model + PRETRAINED_SUFFIX)
                elif csi == "direct":
                    raise InvalidInput(
                        f"csi 'direct' requires weights trained on perfect CSI, which {model} lacks"
                    )
        name = get_result_name(model, system)
        name_counts[name] += 1
        systems[name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"] = by_csi
    return systems


def load_system(model: ModelArgument, device: torch.device) -> Codec | CapacityBound:
    """Resolve a model argument to a codec or a capacity bound.

    Args:
        model: The argument to resolve.
        device: The device on which a name or a path is loaded. Other arguments are not moved.
    """
    if isinstance(model, str) and (bound := find_capacity_bound(model)):
        return bound
    if isinstance(model, Scheme):
        return Codec.from_scheme(model)
    if isinstance(model, Codec | CapacityBound):
        return model
    return Codec.from_compressor(model) if is_compressor(model) else load(model, device)


def get_result_name(model: ModelArgument, system: Codec | CapacityBound) -> str:
    """Return a system's name in result rows.

    A checkpoint's name includes its directory, since different runs have files of the same name.

    Args:
        model: The argument that the system was loaded from.
        system: The result of `load_system` for `model`.
    """
    if isinstance(model, str | os.PathLike):
        text = os.fspath(model).encode(errors="replace").decode()
        if text.endswith(CHECKPOINT_SUFFIX):
            return text.removesuffix(CHECKPOINT_SUFFIX)
    return system.name


def build_job(
    request: EvaluationRequest, systems: LoadedSystems, data: ImageDataset, device: torch.device
) -> EvaluationJob:
    """Expand `request` into its points.

    A value that is listed twice counts once, so that it has no more weight in a mean.

    Args:
        request: The settings to combine.
        systems: The result of `load_systems` for `request`.
        data: The images. Only their sizes, labels and digest are read.
        device: Where the metrics run.
    """
    sizes = list(dict.fromkeys(data.sizes))
    combinations = list(
        product(
            dict.fromkeys(request.csi_conditions),
            request.list_codec_settings(),
            dict.fromkeys(request.waveforms),
            dict.fromkeys(request.channels),
        )
    )
    seed = int(request.seed)
    draws = int(request.draw_count)
    if (count := len(systems) * len(combinations) * len(data.sizes) * draws) > MAX_TRANSMISSIONS:
        raise TooLarge(
            f"{count} transmissions exceed the limit of {MAX_TRANSMISSIONS}; "
            "split them over several runs, whose results can still be paired"
        )
    metrics = select_metrics(request.metrics, max(height * width for height, width in sizes))
    user_metrics = {key: value for key, value in metrics.items() if isinstance(value, UserMetric)}
    for metric in user_metrics.values():
        metric.validate_labels(data.labels)
    labels = data.labels if any(metric.accepts_labels for metric in user_metrics.values()) else None
    dataset = data.dataset
    shared_settings: Row = {
        "propagate": None if request.propagate is None else compute_fingerprint(request.propagate),
        "data": data.digest,
        "pictures": len(data.sizes),
        "draws": draws,
        "seed": seed,
    }
    for name, metric in user_metrics.items():
        shared_settings[name + FUNCTION_SUFFIX] = compute_fingerprint(metric.function)

    @cache
    def build_targets(
        system: Codec | CapacityBound,
        fading: Fading,
        codec_settings: CodecSettings,
        no_csi: bool,
        waveform: Impairments | None,
    ) -> dict[tuple[int, int], EvaluationTarget]:
        ratio = codec_settings.ratio
        pilots = codec_settings.pilots
        modulation = codec_settings.modulation
        if isinstance(system, CapacityBound):
            if modulation:
                raise build_fixed_mcs_error(system.name, modulation)
            return {size: system.build_target(*size, fading, ratio, pilots) for size in sizes}
        if waveform:
            if modulation:
                raise InvalidInput(
                    f"the modulation is {modulation}, but the OFDM waveform supports no fixed "
                    "modulation and code rate"
                )
            return {
                size: OfdmTarget.from_settings(system, size, fading, ratio, pilots, waveform)
                for size in sizes
            }
        plans = [
            system.plan(
                *size,
                fading.n_tx,
                fading.n_rx,
                ratio,
                pilots,
                no_csi,
                modulation=modulation,
                code_rate=codec_settings.code_rate,
            )
            for size in sizes
        ]
        return {
            size: CodecTarget.from_plan(system, plan, request.propagate)
            for size, plan in zip(sizes, plans, strict=True)
        }

    points: dict[tuple[object, ...], EvaluationPoint] = {}
    for name, by_csi in systems.items():
        default_array = _get_default_array(by_csi["finetuned"], *sizes[0])
        for index, (csi, codec_settings, waveform, channel) in enumerate(combinations):
            array = DEFAULT_ARRAY if waveform else default_array
            channel = replace(channel, fading=channel.fading.with_default_array(*array))
            targets = build_targets(
                by_csi[csi], channel.fading, codec_settings, channel.no_csi, waveform
            )
            for target in targets.values():
                if isinstance(target, CodecTarget):
                    target.plan.validate_csi_location(channel.csi_at)
            settings = {"model": name, "dataset": dataset, "csi": csi}
            settings |= _describe_targets(list(targets.values()), codec_settings)
            settings |= channel.to_dict() | describe_waveform(waveform) | shared_settings
            simulated = channel.with_perfect_csi() if csi == "perfect" else channel
            point = EvaluationPoint(settings, simulated, targets, set())
            # ratio=None and the system's default ratio resolve to one point.
            key = (*settings.values(), channel, *(target.columns for target in targets.values()))
            points.setdefault(key, point).request_indices.add(index)
    setting_keys = {key for point in points.values() for key in point.settings}
    for name in user_metrics:
        validate_metric_name(name, setting_keys)
    # A plugin module's name includes a hash of its source.
    plugin_names = [module.__name__ for module in get_plugin_modules()]
    identity = [[point.settings for point in points.values()], list(metrics), plugin_names]
    if labels is not None:
        identity.append(labels.tolist())
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    return EvaluationJob(tuple(points.values()), seed, draws, metrics, device, digest, labels)


def _get_default_array(system: Codec | CapacityBound, height: int, width: int) -> tuple[int, int]:
    """Return (n_tx, n_rx) for a channel that does not set them."""
    if isinstance(system, CapacityBound):
        return Fading().n_tx, Fading().n_rx
    return system.get_default_array(height, width)


def _describe_targets(targets: list[EvaluationTarget], settings: CodecSettings) -> Row:
    ratios = [settings.ratio] if settings.ratio else [target.ratio for target in targets]
    labels = dict.fromkeys(format_ratio(value) if value else "default" for value in ratios)
    return {
        "ratio": " ".join(labels),
        "pilots": "auto" if settings.pilots is None else settings.pilots,
        "modulation": settings.modulation,
        "code_rate": settings.code_rate,
        "weights": " ".join(dict.fromkeys(target.weights_label for target in targets)),
        "tiled": any(target.is_tiled for target in targets),
    }
