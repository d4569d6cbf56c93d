"""Frozen dataclasses that pass through `jit` and `vmap` as arguments."""

import dataclasses
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax

PyTree: TypeAlias = Any
_Class = TypeVar("_Class", bound=type)


def static(**options: Any) -> Any:
    """Marks a field as part of the program: a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Makes `cls` a frozen dataclass whose fields are leaves unless they are `static()`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
