"""Ways to walk a jaxpr, which is how JAX holds a trace."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_Value = TypeVar("_Value")
#: The operations that only call a trace, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Every operation in a trace, those inside its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def constant_bytes(jaxpr: Any) -> int:
    """The size of the arrays that a trace holds, such as those that a function closed over."""
    arrays = list(jaxpr.consts)
    for equation in equations_in(jaxpr):
        arrays += [atom.val for atom in equation.invars if isinstance(atom, Literal)]
        arrays += getattr(equation.params.get("jaxpr"), "consts", ())
    return sum(array.size * array.dtype.itemsize for array in arrays if np.ndim(array))


def interpret(
    closed: Any,
    inputs: Sequence[_Value],
    constant: Callable[[Any, Any], _Value],
    apply: Callable[[Any, list[_Value]], Sequence[_Value]],
) -> list[_Value]:
    """Runs a trace, and those that it calls, on values of any kind.

    Args:
        closed: The trace.
        inputs: A value for each of its arguments.
        constant: Makes a value of a constant, given the constant and its type.
        apply: Gives an operation's results, given the operation and its operands.
    """
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        values[variable] = constant(value, variable.aval)

    def read(atom: Any) -> _Value:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands, called = [*map(read, equation.invars)], _CALLS.get(equation.primitive.name)
        if called:
            results: Sequence[_Value] = interpret(
                equation.params[called], operands, constant, apply
            )
        else:
            # An operation without results, such as a print, is left out.
            results = apply(equation, operands) if equation.outvars else []
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def arguments_reaching(closed: Any, operation: str) -> set[int]:
    """The positions of the arguments that an operation of this name depends on."""
    found: set[int] = set()

    def apply(equation: Any, operands: list[set[int]]) -> list[set[int]]:
        sources = set().union(*operands)
        inside = (x for inner in jaxprs_in_params(equation.params) for x in equations_in(inner))
        if any(x.primitive.name == operation for x in (equation, *inside)):
            found.update(sources)
        return [sources] * len(equation.outvars)

    interpret(closed, [{at} for at in range(len(closed.in_avals))], lambda *_: set(), apply)
    return found
