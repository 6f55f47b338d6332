"""Loading and saving checkpoints: safetensors files with a configuration and a training history."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hana.errors import InvalidInput
from hana.model_reference import CHECKPOINT_SUFFIX, parse_plugin_reference
from hana_imaging.files import open_atomic
from hana_models.registry import Model, build_config, find_loaded_model_spec
from hana_models.scheme import Scheme
from hana_models.system import System

FORMAT_VERSION = 2
NO_WEIGHTS = "none"
"""The dataset key of a scheme that has no weights."""
OWN_WEIGHTS = "own"
"""The dataset key of weights that came from a program, and not from a training run."""
VERSION_1_CONFIG: dict[str, dict[str, Any]] = {"Thumbnail": {"dense_basis": True}}
"""The values that format version 1 implied for omitted configuration keys, by class name."""


@dataclass(eq=False)
class LoadedModel:
    """A scheme that is ready for inference, with its checkpoint's metadata if it has one."""

    scheme: Scheme
    dataset: str = NO_WEIGHTS  # the training dataset
    model: str = ""  # the model name stored in the checkpoint
    variant: str = ""  # the key in that model's `variants`
    training: dict[str, Any] = field(default_factory=dict)  # the checkpoint's training history
    _loaded_fingerprint: str = ""  # the checkpoint's fingerprint

    def __post_init__(self) -> None:
        scheme = self.scheme
        self._parameter_tensors: list[Tensor] = (
            [*scheme.parameters()] if isinstance(scheme, System) else []
        )
        self._edit_count = self._count_edits()
        self._fingerprint = self._loaded_fingerprint
        self._digest_by_checksum: dict[str, str] = {}
        # It differs from the checkpoint's fingerprint if the configuration has gained a field.
        self._loaded_digest = self._hash_contents() if self._loaded_fingerprint else ""

    @property
    def system(self) -> System:
        """`scheme`, which must be trainable."""
        assert isinstance(self.scheme, System)
        return self.scheme

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the current weights, which changes when they are fine-tuned.

        Every access hashes the tensors, which takes about a millisecond.
        """
        if not isinstance(self.scheme, System):
            return f"revision-{self.scheme.revision}"
        digest = self._hash_contents()
        self._fingerprint = self._loaded_fingerprint if digest == self._loaded_digest else digest
        self._edit_count = self._count_edits()
        return self._fingerprint

    @property
    def cached_fingerprint(self) -> str:
        """The last `fingerprint`, for the per-image path of the services and of evaluation.

        It is stale after a change that `_count_edits` misses, until `fingerprint` is read.
        """
        is_current = self._fingerprint and self._edit_count == self._count_edits()
        return self._fingerprint if is_current else self.fingerprint

    @property
    def is_modified(self) -> bool:
        """Whether the weights differ from the checkpoint that they were loaded from."""
        return self.fingerprint != self._loaded_fingerprint

    @property
    def label(self) -> str:
        """The identifier of these weights in results: DATASET:FINGERPRINT."""
        return f"{self.dataset}:{self.fingerprint}"

    @property
    def parameter_count(self) -> int:
        return sum(tensor.numel() for tensor in self._parameter_tensors)

    def save(self, path: Path, name: str) -> None:
        """Write the weights as a checkpoint.

        Args:
            path: The output file, which must end in .safetensors.
            name: The model name to store, if the weights did not come from a checkpoint.
        """
        if not isinstance(self.scheme, System):
            raise InvalidInput(f"{name} has no weights to save")
        if path.suffix != CHECKPOINT_SUFFIX:
            raise InvalidInput(f"the checkpoint path {str(path)!r} must end in {CHECKPOINT_SUFFIX}")
        history = (
            {"fine_tuned_from": self._loaded_fingerprint} if self.is_modified else self.training
        )
        save_checkpoint(path, self.scheme, self.model or name, self.dataset, history)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fingerprint": self.fingerprint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state, and recount the edits: a copied tensor has a new version counter."""
        vars(self).update(state)
        self._edit_count = self._count_edits()

    def _hash_contents(self) -> str:
        """Compute `hash_weights`, unless a much faster checksum shows that nothing changed."""
        config = asdict(self.system.config)
        checksum = hash_weights(config, self.system.state_dict(), xxhash.xxh3_64)
        if (digest := self._digest_by_checksum.get(checksum)) is None:
            digest = hash_weights(config, get_stored_tensors(self.system))
            self._digest_by_checksum = {checksum: digest}
        return digest

    def _count_edits(self) -> int:
        """Count in-place parameter updates, except those by fused optimisers or via `.data`."""
        return sum(tensor._version for tensor in self._parameter_tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The output file.
        tensors: The tensors by name, on any device.
        metadata: JSON values, which are stored in the header with the format version.
    """
    header = {"hana": json.dumps({"format_version": FORMAT_VERSION, **metadata})}
    stored = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(stored, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata that `write_tensors` wrote.

    Args:
        path: The safetensors file.

    Raises:
        InvalidInput: The file is unreadable, is no checkpoint, or has a newer format version.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})["hana"])
            version = metadata["format_version"]
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InvalidInput(f"cannot read the checkpoint {str(path)!r}: {error}") from error
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InvalidInput(f"{str(path)!r} is not a hana-jscc checkpoint") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InvalidInput(
            f"{str(path)!r} has format version {version}, "
            f"expected 1 to {FORMAT_VERSION}; upgrade hana-jscc"
        )
    return tensors, metadata


def get_stored_tensors(system: System) -> dict[str, Tensor]:
    """Return the state dict in the dtypes of a checkpoint.

    Matrices are stored as float16, which is finer than the bfloat16 that networks compute in.

    Args:
        system: The system to store.
    """
    if not system.stores_float16:
        return dict(system.state_dict())
    return {
        key: tensor.half() if tensor.dtype == torch.float32 and tensor.ndim > 1 else tensor
        for key, tensor in system.state_dict().items()
    }


def hash_weights(
    config: dict[str, Any], tensors: dict[str, Tensor], algorithm: Any = hashlib.sha256
) -> str:
    """Return the fingerprint of a set of weights, as 16 hexadecimal digits.

    Args:
        config: The system's configuration, as JSON values.
        tensors: The result of `get_stored_tensors`.
        algorithm: The hash's constructor. Stored fingerprints use the default.
    """
    digest = algorithm(json.dumps(config, sort_keys=True).encode())
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(tensors[key].cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def save_checkpoint(
    path: Path, system: System, name: str, dataset: str, training: dict[str, Any]
) -> None:
    """Write a system as a checkpoint.

    Args:
        path: The output file.
        system: The system whose configuration and weights are stored.
        name: The model's name, or `mine.py:MODEL`.
        dataset: The training dataset: "cifar10" or "photos".
        training: The training history, as JSON values.
    """
    metadata = {"model": name, "dataset": dataset, "config": asdict(system.config)}
    write_tensors(path, get_stored_tensors(system), metadata | {"training": training})


def load_checkpoint(
    path: Path, device: torch.device | str = "cpu", model: Model | None = None
) -> LoadedModel:
    """Rebuild the system in a checkpoint, ready for inference.

    It never runs code that the file names.

    Args:
        path: The checkpoint file.
        device: The device to move the system to.
        model: The model spec to use in place of the one that the file names.

    Raises:
        InvalidInput: The file is invalid, or its model is not available.
    """
    tensors, metadata = read_tensors(path)
    if "model" not in metadata:
        raise InvalidInput(f"{str(path)!r} is not a hana-jscc checkpoint")
    name = str(metadata["model"])
    model = model or _resolve_model_spec(path, name)
    try:
        dataset = str(metadata["dataset"])
        key = model.get_variant_key(dataset)
        variant = model.variants[key]
        config = build_config(variant.system.Config, _migrate_config(metadata, variant.system))
        system = variant.build_from_config(config)
        system.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InvalidInput(
            f"the weights in {str(path)!r} do not match its model, {name!r}"
        ) from error
    buffer_names = dict(system.named_buffers(remove_duplicate=False))
    if not all(  # a buffer may be an attention mask, which holds -inf
        (~tensor.isnan() if key in buffer_names else tensor.isfinite()).all()
        for key, tensor in tensors.items()
    ):
        raise InvalidInput(f"the weights in {str(path)!r} are not finite")
    system.to(device).eval().requires_grad_(False)
    digest = hash_weights(metadata["config"], tensors)
    return LoadedModel(system, dataset, name, key, metadata.get("training", {}), digest)


def _migrate_config(metadata: dict[str, Any], system_class: type) -> dict[str, Any]:
    """Return a checkpoint's configuration, with the values that its format version implies."""
    if metadata["format_version"] > 1:
        return dict(metadata["config"])
    implied: dict[str, Any] = {}
    for base_class in reversed(system_class.__mro__):
        if base_class.__module__.startswith("hana_models."):
            implied |= VERSION_1_CONFIG.get(base_class.__name__, {})
    return implied | metadata["config"]


def _resolve_model_spec(path: Path, name: str) -> Model:
    if model := find_loaded_model_spec(name):
        return model
    if parse_plugin_reference(name):
        raise InvalidInput(
            f"{str(path)!r} was trained from {name!r}, and a checkpoint never runs code; "
            f"if you trust that file, name both, as {name}@{path}"
        )
    raise InvalidInput(
        f"{str(path)!r} is for the model {name!r}, which is not installed; "
        f"name the file that defines it, as FILE.py:MODEL@{path}"
    )
