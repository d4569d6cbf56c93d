"""Frozen dataclasses that pass through `jit` and `vmap` as arguments."""

import dataclasses
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import numpy as np

PyTree: TypeAlias = Any
_Class = TypeVar("_Class", bound=type)


def static(**options: Any) -> Any:
    """Marks a field as part of the program: a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Makes `cls` a frozen dataclass whose fields are leaves unless they are `static()`."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in leaves], tuple(getattr(node, x) for x in fixed)

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(node)
        return [*zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)], constants

    def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
        return cls(**dict(zip(fixed + leaves, (*constants, *children), strict=True)))

    # The structures of `register_dataclass` compare equal across classes with like fields, so
    # now and then `jit` would run one class's program for another.
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def with_new_views(tree: PyTree) -> PyTree:
    """`tree` with a new view of each NumPy array, to hand to JAX in either float.

    Once a jitted function has closed over an array, JAX answers for that object with its copy in
    the float of that time. A float64 program would then be given float32.
    """
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)
