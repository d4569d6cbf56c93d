"""Substitutions for those matrix products of a network that XLA is slow at on a CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

# On smaller arrays than this, a sum of outer products does not gain what it costs to compile.
_LARGE = 512
# Up to this many terms, a fused sum of outer products beats a library's matrix product.
_FEW_TERMS = 16
# In half precision, the replacement would round more than the product does.
_FLOATS = jnp.float32, jnp.float64


def small_products(equation: Any, users: list[Any]) -> Callable[..., jax.Array] | None:
    """A small matrix product, in a form that XLA computes itself instead of calling a library.

    With few terms, as in a layer's gradient on a small batch, that is a sum of outer products.
    Otherwise it is a product in which no matrix is transposed, as those of a backward pass are.
    """
    if not _is_plain_product(equation):
        return None
    summed = equation.params["dimension_numbers"][0]
    operands, result = [atom.aval for atom in equation.invars], equation.outvars[0].aval
    terms = math.prod(operands[0].shape[axis] for axis in summed[0])
    is_mixed = any(operand.dtype != result.dtype for operand in operands)
    if is_mixed or result.dtype not in _FLOATS:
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


def flat_products(equation: Any, _: Any) -> Callable[..., jax.Array] | None:
    """A product of arrays with more axes, as one of two matrices whose rows are the examples.

    XLA would transpose operands number by number: where a weight's gradient sums over examples and
    positions, and where `vmap` of `weight @ x` puts the features first, only to move them back.
    """
    if not _is_plain_product(equation):
        return None
    summed = equation.params["dimension_numbers"][0]
    operands, result = [atom.aval for atom in equation.invars], equation.outvars[0].aval
    kept = [operand.ndim - len(summed[0]) for operand in operands]
    swaps = kept[0] == 1 < kept[1]
    if not swaps and len(summed[0]) < 2:
        return None

    def matrix(array: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, int]:
        """The operand with its features last, and which of its two axes is summed."""
        terms = math.prod(array.shape[axis] for axis in axes)
        first = array.ndim - len(axes)
        if (swaps and array.ndim > 2) or (first > 1 and list(axes) == [*range(first, array.ndim)]):
            return jnp.moveaxis(array, axes, range(first, array.ndim)).reshape(-1, terms), 1
        return jnp.moveaxis(array, axes, range(len(axes))).reshape(terms, -1), 0

    def product(*arrays: jax.Array) -> jax.Array:
        (left, first), (right, second) = [*map(matrix, arrays, summed)][:: -1 if swaps else 1]
        params = equation.params | {"dimension_numbers": (((first,), (second,)), ((), ()))}
        flat = equation.primitive.bind(left, right, **params)
        if swaps:
            return jnp.moveaxis(flat.reshape(*result.shape[1:], -1), -1, 0)
        return flat.reshape(result.shape)

    return product


def _is_plain_product(equation: Any) -> bool:
    """Whether it multiplies two arrays that are not empty, with no batch axis and no algorithm."""
    if equation.primitive.name != "dot_general":
        return False
    _, (batch_axes, _) = equation.params["dimension_numbers"]
    # An algorithm can round each operand to fewer digits, which a replacement would not.
    has_algorithm = not isinstance(equation.params["precision"], tuple | None)
    return not (batch_axes or has_algorithm) and all(x.aval.size for x in equation.invars)
