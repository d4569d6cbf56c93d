"""Hashes that tell one computation from another, and are the same in every process.

A function is known by its trace: the operations that JAX records when it calls the function, with
the values that it read. That is exactly what would run, however the function came by them.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import numbers
import re
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from sgdjax._traces.jaxprs import equations_in as equations_in
from sgdjax._traces.jaxprs import is_literal, is_trace

#: What a `with` block can set for one thread, and can change a trace or a compiled program.
JAX_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
    jax.debug_infs,
    jax.log_compiles,
)
_PLAIN_DATA = (
    *(type(None), str, numbers.Number),
    *(np.ndarray, np.generic, jax.Array, jax.ShapeDtypeStruct),
)
_Result = TypeVar("_Result")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
#: Parameters of an operation that only label it, or hold derivative rules that it does not run.
_LABELS = {"name", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
#: Parameters that hold a function whose trace is in another parameter, or that changes no value.
_HARMLESS_FUNCTIONS = {"computation", "policy"}
#: Stands for Python code that runs after the trace was taken, and that the trace does not show.
_UNSEEN = object()
# JAX keeps traces apart by this setting's value.
_occasion, _occasions = jax.make_user_context(0), itertools.count(1)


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


def afresh(code: Any) -> contextlib.AbstractContextManager[Any]:
    """A block for tracing `code`, in which JAX reuses no trace from outside the block.

    `jit`, `scan`, `cond` and `checkpoint` know a function by its identity, and would keep the old
    value of a variable that it reads. Run nothing in the block, since it would compile anew.
    """
    is_needless = _occasion.value or is_library_code(code)
    return contextlib.nullcontext() if is_needless else _occasion(next(_occasions))


def is_library_code(value: Any) -> bool:
    """Whether all the code in `value` is sgdjax's or Optax's, which reads no variable of a user's.

    The trace of such code cannot change, so it need not be taken again.
    """
    if isinstance(value, types.FunctionType):
        held = (cell.cell_contents for cell in value.__closure__ or ())
        return _is_in_library(value) and all(map(_is_constant, held))
    if isinstance(value, tuple | list | dict):
        is_standard = type(value) in (tuple, list, dict) or _is_in_library(type(value))
        items = value.values() if isinstance(value, dict) else value
        return is_standard and all(map(is_library_code, items))
    if dataclasses.is_dataclass(value):
        return _is_in_library(type(value)) and is_library_code(vars(value))
    return isinstance(value, _PLAIN_DATA)


def types_of(tree: Any) -> tuple[Any, ...]:
    """The shape and type of each leaf: all that a trace knows of its arguments."""
    leaves = map(jax.typeof, jax.tree.leaves(tree))
    return tuple((leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)) for leaf in leaves)


def jax_settings() -> tuple[Any, ...]:
    """The values of `JAX_SETTINGS` in this thread."""
    return tuple(setting.value for setting in JAX_SETTINGS)


def is_repeatable(fingerprint: str) -> bool:
    """False if the trace holds Python code, such as a callback. Its hash then equals no other."""
    return "@" not in fingerprint


def remembered(key: Any, compute: Callable[[], _Result]) -> _Result:
    """`compute()`, or what it gave for a recent, equal key. Meant for small results."""
    slot = _slot(key)
    if not slot:
        slot.append(compute())
    return slot[0]


@functools.lru_cache(maxsize=1024)
def _slot(key: Any) -> list[Any]:
    return []


def _is_constant(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType) and value.__closure__ is None
    return _is_in_library(value) if is_function else isinstance(value, str | numbers.Number)


def _is_in_library(code: Any) -> bool:
    # A decorator copies `__module__`, so only a function's globals say whose code it is.
    module = getattr(code, "__globals__", {}).get("__name__", code.__module__)
    return str(module).startswith(("sgdjax.", "optax."))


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
    if name in _HARMLESS_FUNCTIONS or is_trace(value) or isinstance(value, tuple | list):
        return False
    if name == "rule":  # That of a `custom_vmap`.
        return not _is_in_library(getattr(value, "rule", value))
    return name == "callback" or bool(_ADDRESS.search(repr(value)))
