"""The model registry: built-in models, other packages' entry points, and `mine.py:MODEL` plugins.

To add a system, call `Codec.from_modules`, or subclass `TiledSystem`, `System` or `Scheme` and
describe it with a `Model`. Then name it as `mine.py:MODEL`, or register it under
`ENTRY_POINT_GROUP`, or add it to a dictionary in `BUILTIN_MODEL_FAMILIES`.
docs/extending.md has a complete example.
"""

import copy
import functools
import hashlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hana.errors import InvalidInput, UnknownModel
from hana.model_reference import PluginReference, parse_plugin_reference
from hana_models.data.images import CIFAR10, PHOTOS
from hana_models.module_system import ModuleRecipe, ModuleSystem
from hana_models.recipe import Recipe
from hana_models.scheme import Scheme
from hana_models.system import System
from hana_models.systems.digital.custom_format import Compressor, is_compressor
from hana_models.systems.digital.ldpc_link import LdpcLink

ENTRY_POINT_GROUP = "hana_jscc.models"
BUILTIN_MODEL_FAMILIES = (
    "hana_models.systems.plus.models:MODELS",
    "hana_models.systems.paper.models:MODELS",
    "hana_models.systems.digital.models:MODELS",
)
"""The built-in models' dictionaries. They are only named, since they import this module."""
SHIPPED_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
_PLUGIN_MODULE_PREFIX = "hana_own_"
_loaded_plugins: dict[tuple[str, str], Model] = {}
"""The plugins by file name and attribute, so that a checkpoint finds one whose file has moved."""


def build_config(config_class: type, values: Mapping[str, Any]) -> Any:
    """Build a configuration from JSON values.

    Args:
        config_class: The configuration's dataclass.
        values: The values by field name. Lists become tuples.
    """
    return config_class(
        **{key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    )


@dataclass(frozen=True)
class Variant:
    """A system for one kind of image, its configuration for each preset, and its recipe."""

    system: type[System]
    sizes: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe[Any] = field(default_factory=Recipe)
    prototype: System | None = None  # an instance to copy, in place of calling `system`

    def build_from_preset(
        self, preset: str, changes: Mapping[str, Any] | None = None, seed: int | None = None
    ) -> System:
        """Build an untrained system.

        Args:
            preset: A key of `sizes`. Any other selects the system's default configuration.
            changes: Overrides of configuration fields, as JSON values.
            seed: As in `build_from_config`.
        """
        config = self.sizes.get(preset) or self.system.Config()
        try:
            return self.build_from_config(
                build_config(type(config), {**vars(config), **(changes or {})}), seed
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"the configuration cannot be built: {error}") from error

    def build_from_config(self, config: Any, seed: int | None = None) -> System:
        """Build an untrained system, and leave torch's global generator unchanged.

        Args:
            config: An instance of the system's `Config`.
            seed: The seed of the initial weights. None draws them from the global generator's
                state.
        """
        if self.prototype is not None:
            return copy.deepcopy(self.prototype).cpu()
        with torch.random.fork_rng(devices=[]):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
            return self.system(config)


@dataclass(frozen=True)
class Model:
    """A model spec: trainable systems by dataset, or one scheme without weights."""

    variants: Mapping[str, Variant] = field(default_factory=dict)  # by dataset: cifar10, photos
    _: KW_ONLY
    weights: Path | None = None  # a directory of NAME.DATASET.safetensors files
    borrows: Mapping[str, str] = field(default_factory=dict)  # fallback model by dataset
    scheme: Callable[[], Scheme] | None = None  # in place of variants
    extra: str | None = None  # the required package extra
    extra_module: str | None = None  # the module that `extra` installs, if its name differs

    @classmethod
    def from_compressor(cls, compressor: Compressor) -> Model:
        """Return the spec of a user's compressor behind the LDPC link.

        Args:
            compressor: An object with `compress` and `decompress`.
        """
        return cls(scheme=functools.partial(LdpcLink.from_compressor, compressor))

    @classmethod
    def from_module_system(cls, system: ModuleSystem) -> Model:
        """Return a spec that builds copies of `system`, for either dataset."""
        variant = Variant(type(system), recipe=ModuleRecipe.from_system(system), prototype=system)
        return cls({CIFAR10: variant, PHOTOS: variant})

    def get_variant_key(self, dataset: str) -> str:
        """Return the key of the variant that is trained on a dataset.

        Args:
            dataset: "cifar10" or "photos". Without a variant for it, the first variant is used.
        """
        if not self.variants:
            raise InvalidInput("this model has no weights to train")
        return dataset if dataset in self.variants else next(iter(self.variants))

    def get_variant(self, dataset: str) -> Variant:
        """Return the variant that is trained on `dataset`: "cifar10" or "photos"."""
        return self.variants[self.get_variant_key(dataset)]


@functools.cache
def get_registered_models() -> dict[str, Model]:
    """Return every registered model by name, the built-in ones first."""
    builtin_models = {
        name: model
        for family in BUILTIN_MODEL_FAMILIES
        for name, model in pkgutil.resolve_name(family).items()
    }
    with _seed_global_generator():
        return builtin_models | {
            entry.name: _load_entry_point(entry) for entry in entry_points(group=ENTRY_POINT_GROUP)
        }


def find_model(name: str) -> Model:
    """Return the spec of a model.

    Args:
        name: A registered name, or `mine.py:MODEL`. The latter runs that file, so `name` must come
            from the user, never from a request or a file.
    """
    if plugin := parse_plugin_reference(name):
        model = _convert_to_spec(name, load_plugin(plugin))
        _loaded_plugins[plugin.path.name, plugin.attribute] = model
        return replace(model, weights=model.weights or plugin.path.parent)
    models = get_registered_models()
    if name not in models:
        raise UnknownModel(f"unknown model {name[:80]!r}; choose from {', '.join(models)}")
    return models[name]


def find_loaded_model_spec(name: str) -> Model | None:
    """Return the spec of a registered model or a loaded plugin, or None. It runs no code.

    Args:
        name: The model name stored in a checkpoint.
    """
    model = get_registered_models().get(name)
    if model is None and (plugin := parse_plugin_reference(name)):
        model = _loaded_plugins.get((plugin.path.name, plugin.attribute))
    return model


def get_short_name(name: str) -> str:
    """Return a model's name in results and file names: `mine` for `work/mine.py:MODEL`.

    Args:
        name: A registered name, or a plugin reference.
    """
    plugin = parse_plugin_reference(name)
    return plugin.name if plugin else name


def load_plugin(plugin: PluginReference) -> object:
    """Import the file of `plugin`, once per distinct content, and return its attribute."""
    try:
        source = plugin.path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {str(plugin.path)!r}: {error.strerror}") from error
    module_name = (
        _PLUGIN_MODULE_PREFIX
        + hashlib.sha256(bytes(plugin.path.resolve()) + source).hexdigest()[:16]
    )
    module = sys.modules.get(module_name) or _import_plugin_source(
        module_name, plugin.path.resolve(), source
    )
    if not hasattr(module, plugin.attribute):
        raise InvalidInput(f"{str(plugin.path)!r} defines no {plugin.attribute}")
    return getattr(module, plugin.attribute)


def _load_entry_point(entry: EntryPoint) -> Model:
    model = _convert_to_spec(entry.value, entry.load())
    return replace(
        model, weights=model.weights or Path(inspect.getfile(sys.modules[entry.module])).parent
    )


def _convert_to_spec(name: str, value: object) -> Model:
    """Return the spec for a plugin's attribute: a `Model`, a compressor or a module codec."""
    if isinstance(value, Model):
        return value
    if is_compressor(value):
        return Model.from_compressor(value)
    systems = list(getattr(value, "systems", ()))  # `Codec` imports this module
    if len(systems) == 1 and isinstance(systems[0], ModuleSystem):
        return Model.from_module_system(systems[0])
    raise InvalidInput(
        f"{name!r} must be a hana_models.registry.Model or a result of Codec.from_modules "
        f"or a compressor, not {type(value).__name__}"
    )


@contextmanager
def _seed_global_generator() -> Iterator[None]:
    """Give the modules that a plugin creates the same initial weights in every process."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        yield


def get_plugin_modules() -> list[ModuleType]:
    """Return the loaded plugins. Another process cannot import them, so pickle them by value."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(_PLUGIN_MODULE_PREFIX)
    ]


def _import_plugin_source(name: str, path: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import sibling modules, as a script can
    try:
        with _seed_global_generator():
            exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(str(path.parent))]
    return module
