"""Fingerprints of user-supplied callables, which identify them in result rows."""

import copyreg
import hashlib
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

import torch
from torch import Tensor

from hana_models.user_functions import get_function_name

DIGEST_BYTES = 4
PROJECT_PACKAGES = ("hana", "hana_channel", "hana_imaging", "hana_models")


def compute_fingerprint(function: Callable[..., object]) -> str:
    """Return "name:digest", where the digest covers the code and the state of a callable.

    The state is its closure, defaults, bound arguments and attributes, and the globals that user
    code reads, recursively. State that cannot be serialized, such as a lock or an open file, gives
    a random digest, so that the callable is never mistaken for another.

    Args:
        function: Any callable, including a partial, a bound method or a module.
    """
    try:
        digest = _hash_value(function, {})[:DIGEST_BYTES]
    except Exception:  # a user's __reduce__ may raise any type
        digest = secrets.token_bytes(DIGEST_BYTES)
    return f"{get_function_name(function)}:{digest.hex()}"


def _hash_value(value: object, visited: dict[int, tuple[object, bytes]]) -> bytes:
    """Hash `value` by content. `visited` keeps objects alive, so that no id is reused."""
    if type(value) in (type(None), bool, int, float, complex, str, bytes, type(...)):
        return hashlib.sha256(pickle.dumps(value)).digest()
    if id(value) not in visited:
        visited[id(value)] = (value, b"cycle")
        digests = [_hash_value(component, visited) for component in _list_components(value)]
        if type(value) in (set, frozenset):
            digests.sort()
        digest = hashlib.sha256(type(value).__qualname__.encode() + b"".join(digests)).digest()
        visited[id(value)] = (value, digest)
    return visited[id(value)][1]


def _list_components(value: object) -> list[object]:
    """Return the objects that determine the behaviour of `value`."""
    match value:
        case list() | tuple() | set() | frozenset() if type(value).__module__ == "builtins":
            return list(value)
        case dict() if type(value) is dict:
            return list(value.items())
        case Tensor():  # its pickle contains the storage's address
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
            return [str(value.dtype), *value.shape, flat.view(torch.uint8).numpy().tobytes()]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
        case FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            state = [closure, value.__defaults__, value.__kwdefaults__, vars(value)]
            if not _is_user_module(value.__module__):
                return [value.__module__, value.__code__, *state]
            names = sorted(set(_iterate_names(value.__code__)))
            referenced = _find_referenced_values(value.__globals__, closure, names)
            return [value.__code__, *state, *referenced]
        case MethodType():
            return [value.__func__, value.__self__]
        case ModuleType():
            return [value.__name__]
        case type() if _is_user_module(value.__module__):
            members = {
                name: member
                for name, member in vars(value).items()
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            }
            members.pop("__annotate_func__", None)  # its closure is the class's whole namespace
            return [value.__qualname__, value.__bases__, members]
        case type():
            return [value.__module__, value.__qualname__]
        case property():
            return [value.fget]
        case staticmethod() | classmethod():
            return [value.__func__]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # pickled by name, as functools.cache's wrappers are
        return [reduced, getattr(value, "__wrapped__", None)]
    return [
        list(component) if isinstance(component, Iterator) else component for component in reduced
    ]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _find_referenced_values(
    global_scope: dict[str, object], closure: list[object], names: list[str]
) -> list[object]:
    """Return the values of `names` in the globals and in user modules, such as `config.GAIN`."""
    values = [*closure, *(global_scope[name] for name in names if name in global_scope)]
    searched = set()
    for value in values:  # grows while it is iterated
        if isinstance(value, ModuleType) and value not in searched:
            searched.add(value)
            if _is_user_module(value.__name__):
                values += [vars(value)[name] for name in names if name in vars(value)]
    return values


def _is_user_module(name: str | None) -> bool:
    """Return whether a module is outside this project, the standard library and site-packages."""
    package = (name or "").partition(".")[0]
    if package in PROJECT_PACKAGES or package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(PurePath(path).parts)
