"""What a run starts from: a model's spec, and the initial weights if there are any."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hana.errors import InvalidInput, UnknownModel, UsageError, convert_to_usage_errors
from hana.model_reference import split_model_reference
from hana_models.checkpoint import LoadedModel, load_checkpoint
from hana_models.codec import Codec
from hana_models.evaluation.fingerprint import compute_fingerprint
from hana_models.model_loader import load
from hana_models.module_system import ModuleSystem
from hana_models.recipe import Stage
from hana_models.registry import (
    Model,
    Variant,
    find_loaded_model_spec,
    find_model,
    get_registered_models,
    get_short_name,
)
from hana_models.system import System
from hana_models.training.config import apply_budget_shares

ModelReference = Codec | str | os.PathLike[str]


@dataclass(frozen=True)
class ModelSource:
    """The `model` and `init` arguments of `hana_models.train`, resolved for one dataset.

    Attributes:
        name: The model's name in checkpoints.
        codec_name: The name of the trained codec.
        spec: Builds the system, and holds its recipe.
        dataset: The kind of the training images: "cifar10" or "photos".
        init: The initial weights, or None for those that `spec` builds.
        init_description: The argument that gave them, for error messages.
        frozen_names: The parameters that the caller froze with `requires_grad_(False)`.
    """

    name: str
    codec_name: str
    spec: Model
    dataset: str
    init: LoadedModel | None
    init_description: str
    frozen_names: frozenset[str]

    @classmethod
    def from_arguments(
        cls, model: ModelReference, init: ModelReference | None, dataset: str
    ) -> ModelSource:
        """Resolve the arguments.

        Args:
            model: A model's name or `mine.py:MODEL`; or a codec or a checkpoint to continue from.
            init: The initial weights of a named model, or None.
            dataset: "cifar10" or "photos".
        """
        if isinstance(model, str) and not split_model_reference(model)[1]:
            spec = find_model(model)
            prototype = spec.get_variant(dataset).prototype
            frozen_names = frozenset() if prototype is None else _list_frozen_names(prototype)
            subject = f"init {init.name if isinstance(init, Codec) else str(init)!r}"
            initial = None if init is None else _load_init(init, subject, spec, dataset)
            return cls(model, get_short_name(model), spec, dataset, initial, subject, frozen_names)
        if not isinstance(model, Codec | str | os.PathLike):
            raise InvalidInput(
                f"model must be a Codec or a model's name, not {type(model).__name__}; "
                "wrap modules with Codec.from_modules, and a System with Codec.from_scheme"
            )
        if init is not None:
            raise InvalidInput("init must be None, since model already holds the initial weights")
        codec = model if isinstance(model, Codec) else load(model)
        subject = f"model {codec.name!r}"
        weights = _select_weights(codec, dataset, subject)
        name, spec = _find_spec(weights, codec.name)
        frozen_names = _list_frozen_names(weights.system)
        return cls(name, codec.name, spec, dataset, weights, subject, frozen_names)

    @property
    def variant_key(self) -> str:
        return self.spec.get_variant_key(self.dataset)

    @property
    def variant(self) -> Variant:
        return self.spec.get_variant(self.dataset)

    def select_stages(self, shares: Sequence[float] | None, distill: bool) -> tuple[Stage, ...]:
        """Return the recipe's stages, less those before the first that `init` fits.

        Args:
            shares: Each stage's share of the budget, or None for the recipe's.
            distill: Whether to select the recipe's distillation stages.
        """
        recipe = self.variant.recipe
        stages = recipe.distillation_stages if distill else recipe.stages
        if not stages:
            raise UsageError(
                f"--distil does not apply to {self.name!r} on {self.variant_key}: "
                "its recipe has no optional distillation stages"
            )
        shares = shares or [stage.budget_fraction for stage in stages]
        if init := self.init:
            specs = [find_model(stage.model) if stage.model else self.spec for stage in stages]
            system_classes = [spec.get_variant(self.variant_key).system for spec in specs]
            has_prototype = self.variant.prototype is not None
            suits_dataset = has_prototype or init.variant in ("", self.variant_key)
            if type(init.system) not in system_classes or not suits_dataset:
                raise InvalidInput(
                    f"{self.init_description} holds weights of "
                    f"{init.model or type(init.system).__name__!r} on "
                    f"{init.variant or init.dataset}, expected {self.name!r} on {self.variant_key}"
                )
            first_index = system_classes.index(type(init.system))
            shares = [share if index >= first_index else 0 for index, share in enumerate(shares)]
        with convert_to_usage_errors():
            return apply_budget_shares(stages, shares)

    def compute_fingerprints(self) -> dict[str, str]:
        """Identify what the model's name and the fingerprint of `init` leave undetermined."""
        fingerprints = {}
        if self.frozen_names:
            fingerprints["frozen"] = compute_fingerprint(sorted(self.frozen_names).copy)
        if (prototype := self.variant.prototype) is not None:
            layers = [
                (type(module), {k: v for k, v in vars(module).items() if _is_hyperparameter(k)})
                for module in prototype.modules()
            ]
            fingerprints["architecture"] = compute_fingerprint(layers.copy)
        return fingerprints

    def compute_init_fingerprint(self) -> str | None:
        """Return the fingerprint of the initial weights, or None if the seed determines them."""
        prototype = self.variant.prototype
        weights = self.init or (None if prototype is None else LoadedModel(prototype))
        return weights.fingerprint if weights else None

    def load_trained_codec(self, path: Path) -> Codec:
        """Load the checkpoint at `path` as `hana_models.load` would, on the CPU."""
        weights = load_checkpoint(path, model=self.spec)
        for name, parameter in weights.system.named_parameters():
            parameter.requires_grad_(name not in self.frozen_names)
        return Codec(self.codec_name, {weights.dataset: weights}).preload_weights().eval()


def _is_hyperparameter(attribute: str) -> bool:
    return attribute != "training" and not attribute.startswith("_")


def _list_frozen_names(system: System) -> frozenset[str]:
    parameters = system.named_parameters()
    return frozenset(name for name, parameter in parameters if not parameter.requires_grad)


def _find_spec(weights: LoadedModel, codec_name: str) -> tuple[str, Model]:
    """Return the name and the spec of the model whose recipe trains `weights`."""
    system = weights.system
    own_name = weights.model or codec_name
    if isinstance(system, ModuleSystem):
        return own_name, Model.from_module_system(system)
    for name in (weights.model, *get_registered_models()):
        spec = find_loaded_model_spec(name)
        if spec and any(variant.system is type(system) for variant in spec.variants.values()):
            return name, spec
    return own_name, Model({weights.dataset: Variant(type(system), prototype=system)})


def _select_weights(codec: Codec, dataset: str, subject: str) -> LoadedModel:
    """Return the weights of `codec` for `dataset`, or else its first ones."""
    sources = codec.weight_sources
    weights = codec.get_loaded_model(dataset if dataset in sources else next(iter(sources)))
    if not isinstance(weights.scheme, System):
        raise InvalidInput(f"{subject} has no weights, expected a trainable model")
    return weights


def _load_init(init: ModelReference, subject: str, spec: Model, dataset: str) -> LoadedModel:
    if isinstance(init, Codec):
        return _select_weights(init, dataset, subject)
    if Path(init).is_file():
        # A checkpoint of modules may name a codec that no registry knows.
        has_prototype = spec.get_variant(dataset).prototype is not None
        return load_checkpoint(Path(init), model=spec if has_prototype else None)
    try:
        return _select_weights(load(init), dataset, subject)
    except UnknownModel as error:
        raise InvalidInput(f"{subject} is not a file or a trained model: {error}") from error
