"""Names and fingerprints that tell one sweep's settings from another's."""

import contextlib
import dataclasses
import functools
import hashlib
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

# Their functions are known by name, so that a new release does not change a fingerprint.
_LIBRARIES = {"sgdjax", "optax", "jax", "flax", "equinox", "numpy"}
_fingerprints: weakref.WeakKeyDictionary[Problem, str] = weakref.WeakKeyDictionary()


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
    if problem not in _fingerprints:
        _fingerprints[problem] = fingerprint(problem)
    return _fingerprints[problem]


def fingerprint(value: Any) -> str:
    """A hash of a value's contents that is the same in every process.

    A function's contents are its code and the values that it closes over or reads.
    """
    digest = hashlib.sha256()
    for part in _contents(value, ()):
        digest.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()[:16]


def _contents(value: Any, within: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | complex | np.dtype | None):
        yield str(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.ascontiguousarray(plain(value))
        yield f"{array.dtype}{array.shape}"
        yield str(array.tolist()) if array.dtype.hasobject else array.reshape(-1).view(np.uint8)
    elif id(value) not in within:
        for member in _members(value):
            yield from _contents(member, (*within, id(value)))
        yield "end"


def _members(value: Any) -> list[Any]:
    if isinstance(value, Loss) and value.value.__module__.startswith("sgdjax."):
        return [value.name, value.multiclass]
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function_members(value)
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A field that a later release adds, and that is left at its default, changes nothing.
        fields = [(getattr(value, f.name, None), f) for f in dataclasses.fields(value)]
        given = {field.name: held for held, field in fields if held is not field.default}
        return [type(value).__name__, given]
    return [getattr(value, "__name__", type(value).__name__)]


def _function_members(function: types.FunctionType) -> list[Any]:
    captured = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable was never assigned.
            captured.append(cell.cell_contents)
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        is_lambda = function.__name__ == "<lambda>"
        return [function.__code__.co_names if is_lambda else function.__name__, *captured]
    read = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *captured, *read]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
