"""Hashes that tell one computation from another, and are the same in every process.

A function is known by its trace: the operations that JAX records when it calls the function, with
the values that it read. That is exactly what would run, however the function came by them.
"""

import functools
import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from sgdjax._traces.freshness import (
    afresh,
    is_in_library,
    is_library_code,
    jax_settings,
    remembered,
    types_of,
)
from sgdjax._traces.jaxprs import is_literal, is_trace

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
#: Parameters of an operation that only label it, or hold derivative rules that it does not run.
_LABELS = {"name", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
#: Parameters that hold a function whose trace is in another parameter, or that changes no value.
_HARMLESS_FUNCTIONS = {"computation", "policy"}
#: Stands for Python code that runs after the trace was taken, and that the trace does not show.
_UNSEEN = object()


def fingerprint(tree: Any) -> str:
    """A hash of a pytree of arrays and plain values. It does not look into functions."""
    leaves = jax.tree.leaves_with_path(tree)
    return _hashed(part for path, leaf in leaves for part in (str(path), *_parts(leaf)))


def trace_fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """A hash of what `function` now computes on arguments of these shapes.

    It can differ between versions of JAX, and of the libraries that the function calls.
    """
    return traced(function, *arguments)[0]


def traced(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    """`trace_fingerprint`, and the shapes of the function's results."""
    leaves, structure = jax.tree.flatten(arguments)

    def trace() -> tuple[str, Any]:
        # A new function, since JAX answers for one that it has seen with its old trace. And only
        # leaves, since JAX's caches would keep a pytree's functions alive, with all that they hold.
        def on_leaves(*leaves: Any) -> Any:
            return function(*jax.tree.unflatten(structure, leaves))

        with afresh((function, arguments)):
            jaxpr, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*leaves)
        return _hashed(_parts(jaxpr)), shapes

    if not is_library_code((function, arguments)):
        return trace()
    return remembered((function, structure, types_of(leaves), jax_settings()), trace)


def is_repeatable(fingerprint: str) -> bool:
    """False if the trace holds Python code, such as a callback. Its hash then equals no other."""
    return "@" not in fingerprint


def _hashed(parts: Iterable[Any]) -> str:
    digest, unique = hashlib.sha256(), ""
    for part in parts:
        if part is _UNSEEN:
            unique = unique or f"@{uuid.uuid4().hex}"
        else:
            digest.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()[:16] + unique


def _parts(value: Any) -> Iterator[Any]:
    """Text and bytes that together describe `value`."""
    if is_trace(value):
        yield from _parts(tuple(getattr(value, "consts", ())))
        yield from _operations(getattr(value, "jaxpr", value))
    elif hasattr(value, "__array__") and not isinstance(value, type | jax.core.Tracer):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        yield f"{array.dtype}{array.shape}"
        yield str(array.tolist()) if array.dtype.hasobject else array.ravel().view(np.uint8)
    elif isinstance(value, tuple | list | Mapping):
        yield f"{len(value)} items"
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield _ADDRESS.sub("", repr(value))


@functools.lru_cache(maxsize=1024)  # A trace names few types, thousands of times.
def _type_name(aval: Any) -> str:
    return aval.str_short()


def _operations(jaxpr: Any) -> Iterator[Any]:
    places: dict[Any, int] = {}

    def variables(atoms: Iterable[Any]) -> Iterator[Any]:
        for atom in atoms:
            if is_literal(atom):
                yield from _parts(np.asarray(atom.val))
            else:
                yield f"{places.setdefault(atom, len(places))} {_type_name(atom.aval)}"

    yield from variables((*jaxpr.constvars, *jaxpr.invars))
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from variables((*equation.invars, *equation.outvars))
        for name, value in sorted(equation.params.items()):
            if name not in _LABELS:
                yield from [_UNSEEN] if _is_unseen(name, value) else _parts(value)
    yield from variables(jaxpr.outvars)


def _is_unseen(name: str, value: Any) -> bool:
    """Whether an operation's parameter is a Python object that only its address identifies."""
    is_structure = is_trace(value) or isinstance(value, tuple | list | jax.tree_util.PyTreeDef)
    if is_structure or name in _HARMLESS_FUNCTIONS:
        return False
    if name == "rule":  # That of a `custom_vmap`.
        return not is_in_library(getattr(value, "rule", value))
    return name == "callback" or bool(_ADDRESS.search(repr(value)))
