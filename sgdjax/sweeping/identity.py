"""Names and fingerprints that tell one sweep's settings from another's."""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import numbers
import os
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from sgdjax.engine.step import plain
from sgdjax.problems import Problem
from sgdjax.problems.losses import Loss
from sgdjax.problems.starts import is_function

# Their code is known by name, so that a new release does not change a fingerprint.
_LIBRARIES = {
    *("sgdjax", "optax", "chex", "jax", "jaxlib", "ml_dtypes", "flax", "equinox", "haiku"),
    *("numpy", "scipy", "pandas", "xarray", "sklearn", "rich", "tqdm", *sys.stdlib_module_names),
}
_SHOWN_IN_FULL = str, bytes, numbers.Number, type(None), np.dtype, enum.Enum, range, slice
_fingerprints: weakref.WeakKeyDictionary[Problem, dict[str, str]] = weakref.WeakKeyDictionary()


def name_of(part: Any) -> str:
    """A short name for a factory or a built part."""
    if isinstance(part, functools.partial):
        return name_of(part.func)
    if isinstance(part, optax.GradientTransformation):
        return "custom"
    name = getattr(part, "__name__", type(part).__name__.lower())
    return "custom" if name == "<lambda>" else name


def problem_fingerprint(problem: Problem) -> str:
    """`fingerprint`, worked out once for each problem, since it reads all the data."""
    known, edition = _fingerprints.setdefault(problem, {}), edition_of(problem)
    if edition not in known:
        known[edition] = fingerprint(problem)
    return known[edition]


def edition_of(*parts: Any) -> str:
    """A fingerprint of the functions among `parts` and in their problems, but not of any data.

    `jit` knows a function by its identity, so it misses a change in a variable that one reads.
    """
    fields = [x for part in parts if isinstance(part, Problem) for x in vars(part).values()]
    return fingerprint(
        [
            part.func if isinstance(part, jax.tree_util.Partial) else part
            for part in (*parts, *fields)
            if is_function(part) or isinstance(part, Loss | optax.GradientTransformation)
        ]
    )


def fingerprint(value: Any) -> str:
    """A hash of a value's contents that is the same in every process.

    A function's contents are its code and the values that it closes over or reads. An object's
    are its attributes and its class's methods.
    """
    digest = hashlib.sha256()
    for part in _contents(value, (), {}):
        digest.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()[:16]


def _contents(value: Any, within: tuple[int, ...], met: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, (*_SHOWN_IN_FULL, os.PathLike)):
        yield str(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.ascontiguousarray(plain(value))
        yield f"{array.dtype}{array.shape}"
        yield str(array.tolist()) if array.dtype.hasobject else array.reshape(-1).view(np.uint8)
    elif id(value) in met:
        # Reading it again for each path that leads to it could take exponential time.
        yield f"as {met[id(value)][0]}"
    elif id(value) not in within:
        if isinstance(value, types.FunctionType | type) or _is_users(type(value).__module__):
            met[id(value)] = len(met), value
        for member in _members(value):
            yield from _contents(member, (*within, id(value)), met)
        yield "end"


def _members(value: Any) -> list[Any]:
    if isinstance(value, Loss) and value.value.__module__.startswith("sgdjax."):
        return [value.name, value.multiclass]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function_members(value)
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [
            value.__name__,
            *(_definitions(x) for x in value.__mro__ if _is_users(x.__module__)),
        ]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__, *(getattr(value, x, None) for x in ("fwd", "bwd", "jvp"))]
    return [type(value), _state(value)]


def _state(value: Any) -> Any:
    """What sets an object apart from others of its class."""
    if dataclasses.is_dataclass(value):
        # A field that a later release adds, and that is left at its default, changes nothing.
        fields = [(getattr(value, f.name, None), f) for f in dataclasses.fields(value)]
        return {field.name: held for held, field in fields if held is not field.default}
    if _is_users(type(value).__module__):
        # Its attributes, those in slots too.
        return object.__getstate__(value)
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if not jax.tree_util.all_leaves([value]):
        return jax.tree.leaves(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    # Other objects of a library, such as loggers, hold what has no bearing on a result.
    holders = types.SimpleNamespace, argparse.Namespace, optax.MultiSteps
    return getattr(value, "__dict__", None) if callable(value) or type(value) in holders else None


def _definitions(cls: type) -> dict[str, Any]:
    special = ("__call__",) if dataclasses.is_dataclass(cls) else ("__call__", "__init__")
    return {name: x for name, x in vars(cls).items() if name in special or name[:2] != "__"}


def _function_members(function: types.FunctionType) -> list[Any]:
    code, read = function.__code__, []
    written = _written_by(code)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never assigned.
            read += [] if name in written else [cell.cell_contents]
    # A decorator copies `__module__`, so only the globals say whose code this is.
    if _is_library(function.__globals__.get("__name__", "")):
        return [code.co_names if function.__name__ == "<lambda>" else function.__name__, *read]
    names = [name for name in _names_in(code, ("LOAD_GLOBAL",)) if name not in written]
    read += [function.__globals__.get(name) for name in names]
    modules = [x for x in read if isinstance(x, types.ModuleType) and _is_users(x.__name__)]
    attributes = _names_in(code, ("LOAD_ATTR", "LOAD_METHOD"))
    read += [vars(module).get(name) for module in modules for name in attributes]
    return [code, function.__defaults__, function.__kwdefaults__, *read]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType, operations: tuple[str, ...]) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names_in(constant, operations)
    return list(dict.fromkeys(names))


@functools.lru_cache(maxsize=1024)
def _written_by(code: types.CodeType) -> set[str]:
    """Counters and logs, which change at each call: `x += 1`, `x[key] += 1` and `x.append`."""
    steps, names = list(dis.get_instructions(code)), set()
    for at, step in enumerate(steps):
        following = steps[at + 1 : at + 4]
        is_updated = [later.opname for later in following[1:]] == ["COPY", "COPY"]
        is_appended_to = [later.argval for later in following[:1]] == ["append"]
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and (is_updated or is_appended_to)
        ):
            names.add(step.argval)
    return names


def _is_users(module: str) -> bool:
    """Whether to look into a module and its objects. Installed ones hold caches and the like."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return module == "__main__" or not (is_installed or _is_library(module))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
