"""When a trace can be used again, and how to take a new one when it cannot."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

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
# JAX keeps traces apart by this setting's value.
_occasion, _occasions = jax.make_user_context(0), itertools.count(1)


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
        return is_in_library(value) and all(map(_is_constant, held))
    if isinstance(value, tuple | list | dict):
        is_standard = type(value) in (tuple, list, dict) or is_in_library(type(value))
        items = value.values() if isinstance(value, dict) else value
        return is_standard and all(map(is_library_code, items))
    if dataclasses.is_dataclass(value):
        return is_in_library(type(value)) and is_library_code(vars(value))
    return isinstance(value, _PLAIN_DATA)


def types_of(tree: Any) -> tuple[Any, ...]:
    """The shape and type of each leaf: all that a trace knows of its arguments."""
    leaves = map(jax.typeof, jax.tree.leaves(tree))
    return tuple((leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)) for leaf in leaves)


def jax_settings() -> tuple[Any, ...]:
    """The values of `JAX_SETTINGS` in this thread."""
    return tuple(setting.value for setting in JAX_SETTINGS)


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
    return is_in_library(value) if is_function else isinstance(value, str | numbers.Number)


def is_in_library(code: Any) -> bool:
    """Whether a function or a class was written in sgdjax or Optax."""
    # A decorator copies `__module__`, so only a function's globals say whose code it is.
    module = getattr(code, "__globals__", {}).get("__name__", code.__module__)
    return str(module).startswith(("sgdjax.", "optax."))
