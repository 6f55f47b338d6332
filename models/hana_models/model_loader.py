"""Resolution of a model reference (a name, a checkpoint or a plugin) to a `Codec`."""

import os
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from hana.errors import InvalidInput, UnknownModel
from hana.model_reference import CHECKPOINT_SUFFIX, parse_plugin_reference, split_model_reference
from hana_models.checkpoint import NO_WEIGHTS, OWN_WEIGHTS, LoadedModel, load_checkpoint
from hana_models.codec import Codec, WeightsSource
from hana_models.data.images import CIFAR10, PHOTOS
from hana_models.devices import select_device
from hana_models.registry import Model, find_model, get_registered_models, get_short_name

PRETRAINED_SUFFIX = ".pretrained"
"""The suffix that selects a baseline's weights as trained on perfect CSI only."""
WeightsSources = dict[str, WeightsSource]


def load(model: str | os.PathLike[str], device: torch.device | str = "cpu") -> Codec:
    """Load a codec. As in any torch module, its weights take gradients and `to` moves it.

    Args:
        model: A model's name, a checkpoint, `mine.py:MODEL` or `mine.py:MODEL@CHECKPOINT`.
        device: A torch device, or "auto".

    Raises:
        InvalidInput: The model or the device is not available.
    """
    if not isinstance(model, str | os.PathLike):
        raise InvalidInput(f"the model must be a name or a path, not {type(model).__name__}")
    name, sources = _resolve_model_reference(os.fspath(model))
    return _create_codec(name, sources, device).preload_weights().eval().requires_grad_()


def load_registered_codec(name: str, device: torch.device | str = "cpu") -> Codec:
    """Call `load` with an untrusted name, which is never opened or run as a file.

    Args:
        name: The name of a registered model.
        device: A torch device, or "auto".
    """
    if name.removesuffix(PRETRAINED_SUFFIX) not in get_registered_models():
        raise UnknownModel(f"the model {name[:80]!r} is not registered")
    return load(name, device)


def list_referenced_files(model: str) -> list[Path]:
    """Return the files in a model reference, which a command must not overwrite.

    Args:
        model: A model reference, as `load` accepts.
    """
    model_name, checkpoint = split_model_reference(model)
    plugin = parse_plugin_reference(model_name or "")
    return [*([plugin.path] if plugin else []), *([Path(checkpoint)] if checkpoint else [])]


def has_pretrained_weights(name: str) -> bool:
    """Return whether `load` accepts NAME.pretrained.

    Args:
        name: The model's name, without the suffix.
    """
    return name in get_registered_models() and bool(
        _find_weight_files(name + PRETRAINED_SUFFIX, get_registered_models()[name])
    )


def load_all_codecs(
    device: torch.device | str = "cpu", extra_models: Iterable[str | os.PathLike[str]] = ()
) -> dict[str, Codec]:
    """Return every available model's codec by name. Weights are loaded on first use.

    Args:
        device: A torch device, or "auto".
        extra_models: Further model references, or directories of checkpoints. A checkpoint takes
            its file's name without '.safetensors' and the dataset. If that is a registered model's
            name, it replaces that model's weights for its dataset.
    """
    sources_by_name = {
        name: _collect_weight_sources(name, model)
        for name, model in get_registered_models().items()
        if _is_extra_installed(model)
    }
    for reference in [os.fspath(entry) for entry in extra_models]:
        files = (
            sorted(Path(reference).glob(f"*{CHECKPOINT_SUFFIX}"))
            if Path(reference).is_dir()
            else None
        )
        if files == []:
            raise InvalidInput(f"the directory {reference!r} holds no {CHECKPOINT_SUFFIX} file")
        for entry in map(str, files) if files else [reference]:
            name, sources = (
                _resolve_model_reference(entry)
                if split_model_reference(entry)[0]
                else _load_checkpoint_source(Path(entry))
            )
            sources_by_name[name] = sources_by_name.get(name, {}) | sources
    return {
        name: _create_codec(name, sources, device)
        for name, sources in sources_by_name.items()
        if sources
    }


def get_served_codec(codecs: dict[str, Codec], name: str) -> Codec:
    """Return the codec that a request names.

    Args:
        codecs: The result of `load_all_codecs`.
        name: An untrusted name, which is only looked up, and never opened or run as a file.
    """
    if name in codecs:
        return codecs[name]
    if name in get_registered_models():
        raise _build_unavailable_error(name, get_registered_models()[name])
    raise UnknownModel(f"unknown model {name[:80]!r}; choose from {', '.join(codecs)}")


def build_missing_extra_error(name: str, extra: str) -> UnknownModel:
    """Build the error for a model whose package extra is not installed.

    Args:
        name: The model's name.
        extra: The extra's name.
    """
    return UnknownModel(f"{name} needs the '{extra}' extra: pip install '.[{extra}]'")


def _resolve_model_reference(reference: str) -> tuple[str, WeightsSources]:
    model_name, checkpoint = split_model_reference(reference)
    if model_name and checkpoint:
        return get_short_name(model_name), _load_checkpoint_source(
            Path(checkpoint), find_model(model_name)
        )[1]
    if reference.endswith(CHECKPOINT_SUFFIX):
        return _load_checkpoint_source(Path(reference))
    base_name = reference.removesuffix(PRETRAINED_SUFFIX)
    model = find_model(base_name)
    name = get_short_name(base_name) + reference.removeprefix(base_name)
    sources = (
        _collect_weight_sources(name, model)
        if base_name == reference
        else _find_weight_files(name, model)
    )
    if not (sources and _is_extra_installed(model)):
        raise _build_unavailable_error(reference, model)
    return name, sources


def _collect_weight_sources(name: str, model: Model) -> WeightsSources:
    if model.scheme:
        return {NO_WEIGHTS: partial(_build_scheme, model)}
    fallback_sources: WeightsSources = {
        dataset: source
        for dataset, fallback_name in model.borrows.items()
        if (source := _find_weight_files(fallback_name, find_model(fallback_name)).get(dataset))
    }
    sources = fallback_sources | _find_weight_files(name, model)
    if not sources and any(variant.prototype is not None for variant in model.variants.values()):
        return {OWN_WEIGHTS: partial(_copy_prototype, model)}
    return sources


def _find_weight_files(name: str, model: Model) -> WeightsSources:
    directory = model.weights
    datasets = dict.fromkeys([*model.variants, CIFAR10, PHOTOS])
    return {
        dataset: partial(_load_dataset_weights, path, model, dataset)
        for dataset in datasets
        if directory and (path := Path(directory, f"{name}.{dataset}{CHECKPOINT_SUFFIX}")).exists()
    }


def _load_checkpoint_source(path: Path, model: Model | None = None) -> tuple[str, WeightsSources]:
    weights = load_checkpoint(path, model=model)
    name = path.name.removesuffix(CHECKPOINT_SUFFIX).removesuffix(f".{weights.dataset}")
    return name.encode(errors="replace").decode(), {weights.dataset: weights}


def _load_dataset_weights(path: Path, model: Model, dataset: str) -> LoadedModel:
    """Load a checkpoint for `dataset`, which its file name gives in a weights directory."""
    weights = load_checkpoint(path, model=model)
    weights.dataset = dataset
    return weights


def _copy_prototype(model: Model) -> LoadedModel:
    """Return the modules with the weights that their file gave them."""
    variant = model.get_variant(CIFAR10)
    system = variant.build_from_config(variant.system.Config())
    return LoadedModel(system.eval().requires_grad_(False), OWN_WEIGHTS, variant=CIFAR10)


def _build_scheme(model: Model) -> LoadedModel:
    assert model.scheme is not None
    with torch.random.fork_rng(devices=[]):
        return LoadedModel(model.scheme())


def _create_codec(name: str, sources: WeightsSources, device: torch.device | str) -> Codec:
    if device in ("auto", "cuda"):
        device = select_device(str(device))
    try:
        return Codec(name, sources).to(device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InvalidInput(f"the device {device!r} cannot be used: {error}") from error


def _is_extra_installed(model: Model) -> bool:
    return not model.extra or find_spec(model.extra_module or model.extra) is not None


def _build_unavailable_error(name: str, model: Model) -> UnknownModel:
    if model.extra and not _is_extra_installed(model):
        return build_missing_extra_error(name, model.extra)
    hint = f"; train it, and then give {name}@CHECKPOINT" if parse_plugin_reference(name) else ""
    return UnknownModel(f"no weights for the model {name!r}{hint}")
