"""Ways to walk a jaxpr, which is how JAX holds a trace.

JAX moves and merges these classes from one release to the next, so they are known here by their
attributes and are not imported.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

_Value = TypeVar("_Value")
#: The operations that only call a trace, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}


def is_trace(value: Any) -> bool:
    """Whether `value` is a jaxpr, with or without its constants."""
    return hasattr(value, "eqns")


def is_literal(atom: Any) -> bool:
    """Whether an operand is a constant that is written into the trace."""
    return hasattr(atom, "val")


def traces_in(equation: Any) -> Iterator[Any]:
    """The traces that an operation holds, such as a loop's body or a branch's sides."""
    for value in equation.params.values():
        yield from filter(is_trace, value if isinstance(value, tuple) else [value])


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """Every operation in a trace, those inside its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in traces_in(equation):
            yield from equations_in(inner)


def operations_in(jaxpr: Any) -> set[str]:
    """The names of `equations_in`."""
    return {equation.primitive.name for equation in equations_in(jaxpr)}


def result_types(jaxpr: Any) -> list[Any]:
    """The shapes and types of all that a trace computes, outside its loops and calls."""
    return [result.aval for equation in jaxpr.eqns for result in equation.outvars]


def conversions(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """The dtypes before and after each conversion in a trace, Python constants aside."""
    for equation in equations_in(jaxpr):
        if equation.primitive.name == "convert_element_type":
            source = equation.invars[0].aval
            if not source.weak_type:
                yield source.dtype, equation.params["new_dtype"]


def constant_bytes(jaxpr: Any) -> int:
    """The size of the arrays that a trace holds, such as those that a function closed over."""
    arrays = list(jaxpr.consts)
    for equation in equations_in(jaxpr):
        arrays += [atom.val for atom in equation.invars if is_literal(atom)]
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
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = constant(value, variable.aval)

    def read(atom: Any) -> _Value:
        return constant(atom.val, atom.aval) if is_literal(atom) else values[atom]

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


def depends_on(function: Callable[[Any], Any], argument: Any) -> list[bool]:
    """For each leaf of `function(argument)`, whether it may depend on the argument."""

    def apply(equation: Any, operands: list[bool]) -> list[bool]:
        return [any(operands)] * len(equation.outvars)

    closed = jax.make_jaxpr(function)(argument)
    return interpret(closed, [True] * len(closed.in_avals), lambda *_: False, apply)


def arguments_reaching(closed: Any, operation: str) -> set[int]:
    """The positions of the arguments that an operation of this name depends on."""
    found: set[int] = set()

    def apply(equation: Any, operands: list[set[int]]) -> list[set[int]]:
        sources = set().union(*operands)
        if operation in {equation.primitive.name}.union(*map(operations_in, traces_in(equation))):
            found.update(sources)
        return [sources] * len(equation.outvars)

    interpret(closed, [{at} for at in range(len(closed.in_avals))], lambda *_: set(), apply)
    return found
