"""Replaces operations in a function's trace by equal ones that a CPU takes faster."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun
from jax.lax import optimization_barrier as barrier

#: Takes an operation and those that use its result. Gives a function to call instead, or None.
Substitution = Callable[[Any, list[Any]], Callable[..., jax.Array] | None]

# On smaller arrays than this, a sum of outer products does not gain what it costs to compile.
_LARGE = 512
# Up to this many terms, a fused sum of outer products beats a library's matrix product.
_FEW_TERMS = 16
# In half precision, the substitutions would round more than what they replace.
_FLOATS = jnp.float32, jnp.float64


def substituted(function: Callable[..., Any], *substitutions: Substitution) -> Callable[..., Any]:
    """`function`, with each operation replaced by the first substitution that takes it."""

    def replaced(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jaxpr_as_fun(_replaced(jaxpr, substitutions))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replaced


def small_products(equation: Any, users: list[Any]) -> Callable[..., jax.Array] | None:
    """A small matrix product, in a form that XLA computes itself instead of calling a library.

    With few terms, as in a layer's gradient on a small batch, that is a sum of outer products.
    Otherwise it is a product in which no matrix is transposed, as those of a backward pass are.
    """
    if equation.primitive.name != "dot_general":
        return None
    summed, (batch_axes, _) = equation.params["dimension_numbers"]
    operands, result = [atom.aval for atom in equation.invars], equation.outvars[0].aval
    terms = math.prod(operands[0].shape[axis] for axis in summed[0])
    is_mixed = any(operand.dtype != result.dtype for operand in operands)
    # An algorithm can round the operands to fewer digits, which the replacement would not.
    has_algorithm = not isinstance(equation.params["precision"], tuple | None)
    if (
        batch_axes
        or is_mixed
        or has_algorithm
        or result.dtype not in _FLOATS
        or not terms * result.size
    ):
        return None
    rows, columns = (operand.size // terms for operand in operands)
    # JAX transposes a layer's gradient after its product, which swapping the operands undoes.
    kept = operands[0].ndim - len(summed[0])
    swap = (*range(kept, result.ndim), *range(kept))
    swaps = [tuple(user.params.get("permutation", ())) for user in users] == [swap]
    # LLVM uses SIMD only on rows of over 32 numbers.
    is_outer = terms <= _FEW_TERMS and result.size >= _LARGE and (rows if swaps else columns) > 32
    if not is_outer:
        leads = [tuple(axes) == tuple(range(len(axes))) for axes in summed]
        is_small = max(terms, rows, columns) <= 128 and 1 < min(rows, columns) <= 32
        if not is_small or leads == [False, True]:
            return None
        # One of the operands must be transposed, and the smaller costs less.
        swaps = swaps or (leads == [False, False] and 2 * rows < columns)

    def product(*operands: jax.Array) -> jax.Array:
        left, right = (
            jnp.moveaxis(array, axes, range(len(axes))).reshape(terms, -1)
            for array, axes in zip(operands, summed, strict=True)
        )
        left, right = (right, left) if swaps else (left, right)
        if is_outer:
            total = functools.reduce(jnp.add, map(jnp.outer, *barrier((left, right))))
        else:
            total = barrier(left.T) @ barrier(right)
        return (barrier(total).T if swaps else barrier(total)).reshape(result.shape)

    return product


def _replaced(value: Any, substitutions: tuple[Substitution, ...]) -> Any:
    """A trace, or an operation's parameter, after the substitutions: itself if none acts."""
    if type(value) is tuple:
        items = tuple(_replaced(item, substitutions) for item in value)
        return items if _any_new(items, value) else value
    is_trace = isinstance(value, ClosedJaxpr | Jaxpr)
    if not is_trace:
        return value
    if getattr(value, "jaxpr", value) is not value:
        inner = _replaced(value.jaxpr, substitutions)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    users = collections.defaultdict(list)
    for equation in value.eqns:
        for atom in equation.invars:
            if not isinstance(atom, Literal):
                users[atom].append(equation)

    def new(equation: Any) -> Any:
        own_users = [user for result in equation.outvars for user in users[result]]
        if function := next(
            filter(None, (substitution(equation, own_users) for substitution in substitutions)),
            None,
        ):
            shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
            (call,) = jax.make_jaxpr(jax.jit(function))(*shapes).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        params = {name: _replaced(param, substitutions) for name, param in equation.params.items()}
        is_new = _any_new(params.values(), equation.params.values())
        return equation.replace(params=params) if is_new else equation

    equations = [*map(new, value.eqns)]
    return value.replace(eqns=equations) if _any_new(equations, value.eqns) else value


def _any_new(items: Any, originals: Any) -> bool:
    return any(item is not original for item, original in zip(items, originals, strict=True))
