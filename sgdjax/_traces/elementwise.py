"""Finds out whether a function treats each coordinate on its own, and replays it if so.

Such a function can run on arrays of any shape. That lets a backend pad and regroup the parameters,
and lets the GPU kernel run the very loss and update rule that the other backends call.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._traces.fingerprints import trace_fingerprint
from sgdjax._traces.jaxprs import interpret, is_literal


class MixesCoordinatesError(Exception):
    """The function needs an operation that is not known to work coordinate by coordinate."""


def _same(value: jax.Array) -> jax.Array:
    return value


def _repeated_product(base: jax.Array, exponent: int) -> jax.Array:
    product = math.prod([base] * abs(exponent), start=jnp.ones_like(base))
    return product if exponent >= 0 else 1 / product


def _integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    if exponent.dtype != jnp.int32:
        raise MixesCoordinatesError("pow")
    size = jnp.exp(exponent.astype(base.dtype) * jnp.log(jnp.abs(base)))
    signed = jnp.where((base < 0) & (exponent & 1 == 1), -size, size)
    return jnp.where(exponent == 0, jnp.ones_like(size), signed)


# What Mosaic GPU lowers as it stands, and what must be rewritten for it.
_NATIVE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square"),
    *("sqrt", "rsqrt", "exp", "log", "tanh", "sin", "cos", "convert_element_type"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "select_n"),
}
_REWRITTEN: dict[str, Callable[..., jax.Array]] = {
    "add_any": jax.lax.add,
    "pow": _integer_power,
    # A GPU divides with a branch, which would keep it from overlapping the examples' work.
    "logistic": lambda x: jnp.square(jax.lax.rsqrt(1 + jnp.exp(-x))),
    **dict.fromkeys(("broadcast_in_dim", "copy", "stop_gradient"), _same),
}

_Lazy = Callable[[], Any]


class Elementwise:
    """A function of flat arguments, traced once. Only what its results need is ever replayed.

    Attributes:
        needed: The positions of the arguments that the results depend on.
        fingerprint: A hash of what it does to one coordinate.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> None:
        self._traced: Any = jax.make_jaxpr(function)(*arguments)
        self.needed: list[int] = []

        def on_scalars(*scalars: jax.Array) -> list[jax.Array]:
            def argument(index: int) -> jax.Array:
                self.needed.append(index)
                return scalars[index]

            return self(argument)

        scalars = (jax.ShapeDtypeStruct((), aval.dtype) for aval in self._traced.in_avals)
        self.fingerprint = trace_fingerprint(on_scalars, *scalars)

    def __call__(self, argument: Callable[[int], jax.Array]) -> list[jax.Array]:
        """The results, given a function from a position to a scalar or a block of one shape."""
        places = range(len(self._traced.in_avals))
        inputs: list[_Lazy] = [functools.cache(functools.partial(argument, at)) for at in places]
        return [result() for result in interpret(self._traced, inputs, _constant, _deferred)]


def _deferred(equation: Any, operands: list[_Lazy]) -> list[_Lazy]:
    result = functools.cache(functools.partial(_applied, equation, operands))
    return [result] * len(equation.outvars)


def _constant(value: Any, like: Any) -> _Lazy:
    return functools.partial(_scalar, value, like)


def _applied(equation: Any, operands: list[_Lazy]) -> jax.Array:
    operation = _operation(equation)
    return operation(*jnp.broadcast_arrays(*(operand() for operand in operands)))


def _operation(equation: Any) -> Callable[..., jax.Array]:
    name, operands = equation.primitive.name, equation.invars
    # Adding axes to an array could pair one coordinate with another.
    if name != "broadcast_in_dim" or operands[0].aval.ndim in (0, equation.outvars[0].aval.ndim):
        exponent = equation.params.get("y") if name == "integer_pow" else None
        if name == "pow" and is_literal(operands[1]):
            exponent = operands[1].val
        if exponent is not None and exponent in range(-8, 9):
            return lambda base, *_: _repeated_product(base, int(exponent))
        if name in _NATIVE:
            return functools.partial(equation.primitive.bind, **equation.params)
        if name in _REWRITTEN:
            return _REWRITTEN[name]
        if name in ("reduce_sum", "reshape", "squeeze") and operands[0].aval.size == 1:
            return _same
    raise MixesCoordinatesError(name)


def _scalar(value: Any, like: Any) -> jax.Array:
    if np.ndim(value) or isinstance(value, jax.core.Tracer):
        raise MixesCoordinatesError("a constant array")
    return jnp.asarray(np.asarray(value).item(), like.dtype)
