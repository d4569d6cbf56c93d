"""Finds which results of a trace are linear in its vectors, and treat every coordinate alike.

Such a result is known once it is known on one coordinate, whatever the vectors' shapes. So the
trace, which was taken at the real shapes, is replayed on single numbers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._traces.jaxprs import interpret

_SUMS = "add", "add_any", "sub", "neg", "copy"


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A value in a trace: a coefficient, a sum of vectors times coefficients, or neither.

    Attributes:
        value: A coefficient's own value, or a sum's value on one coordinate.
        vectors: The names of the vectors in a sum. A coefficient depends on none.
        obstacle: If it is neither, the first operation on the way to it that is not linear.
    """

    value: Any
    vectors: frozenset[Any] = frozenset()
    obstacle: str = ""

    @property
    def is_coefficient(self) -> bool:
        return not (self.vectors or self.obstacle)


def linear_terms(closed: Any, inputs: Sequence[Term]) -> list[Term]:
    """The trace's results. Those that come from the same values in the same way share a `value`.

    So `a.value is b.value` proves that two results have equal coefficients, even under `jit`.
    """
    known: dict[Any, Any] = {}
    # Rounding a vector to fewer digits than it came with is quantisation, which is not linear.
    given = zip(closed.in_avals, inputs, strict=True)
    widths = {name: aval.dtype.itemsize for aval, term in given for name in term.vectors}

    def constant(value: Any, aval: Any) -> Term:
        is_number = not (aval.shape or isinstance(value, jax.Array))
        key = (np.asarray(value).item(), aval.dtype) if is_number else id(value)
        return Term(known.setdefault(key, value))

    def apply(equation: Any, operands: list[Term]) -> list[Term]:
        vectors = frozenset().union(*(term.vectors for term in operands))
        obstacle = next((term.obstacle for term in operands if term.obstacle), "")
        if vectors and not _is_linear(equation, operands, max(map(widths.__getitem__, vectors))):
            obstacle = obstacle or equation.primitive.name
        if obstacle:
            return [Term(None, obstacle=obstacle)] * len(equation.outvars)
        primitive, values = equation.primitive, [term.value for term in operands]
        key = primitive, *equation.params.items(), *map(id, values)
        if key not in known:
            results = primitive.bind(*values, **equation.params)
            known[key] = results if primitive.multiple_results else [results]
        return [Term(value, vectors) for value in known[key]]

    return interpret(closed, inputs, constant, apply)


def _is_linear(equation: Any, operands: list[Term], width: int) -> bool:
    """Whether an operation on at least one sum gives a sum, in floats of `width` bytes or more."""
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    is_sum = [bool(term.vectors) for term in operands]
    if any(x.aval.ndim and not found for x, found in zip(equation.invars, is_sum, strict=True)):
        return False  # An array of coefficients would treat the coordinates differently.
    if name == "convert_element_type":
        return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= width
    if name == "mul":
        return sum(is_sum) == 1
    if name == "div":
        return is_sum == [True, False]
    return name in _SUMS and all(is_sum)
