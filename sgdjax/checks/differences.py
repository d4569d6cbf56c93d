"""The gradient by finite differences."""

import jax
import jax.numpy as jnp

from sgdjax._arguments import number
from sgdjax._pytree import PyTree
from sgdjax.checks.flat_function import FlatFunction, ScalarFunction, in_best_precision

# The power of the machine epsilon at which rounding and truncation errors balance.
_STEP_EXPONENTS = {"central": 1 / 3, "forward": 1 / 2}


def numerical_gradient(
    fn: ScalarFunction, params: PyTree, *, step: float | None = None, method: str = "central"
) -> PyTree:
    """The gradient of `fn` from its values alone, in float64 where `fn` allows it.

    Args:
        fn: A JAX function from `params` to a number.
        params: A pytree of floats. The result has the same shapes and dtypes.
        step: The shift h. None suits it to the precision and to each coordinate's size.
        method: "central" is `(f(w + h) - f(w - h)) / 2h`, with an error of order h^2. "forward" is
            `(f(w + h) - f(w)) / h`, with an error of order h, for half the evaluations.

    >>> numerical_gradient(lambda w: w**2, 3.0, step=0.5, method="forward").item()
    6.5
    >>> round(numerical_gradient(lambda w: w**2, 3.0).item(), 6)
    6.0
    """
    if method not in _STEP_EXPONENTS:
        raise ValueError(f"method must be 'central' or 'forward', but got {method!r}.")
    step = None if step is None else number("step", step)

    def differentiate(function: FlatFunction) -> PyTree:
        def gradient(point: jax.Array) -> PyTree:
            suited = function.rounding ** _STEP_EXPONENTS[method] * jnp.maximum(jnp.abs(point), 1)
            shift = suited if step is None else step
            upper, lower = point + shift, point - shift if method == "central" else point

            def values_at(shifted: jax.Array) -> jax.Array:
                values = jax.lax.map(
                    lambda i: function(point.at[i].set(shifted[i])),
                    jnp.arange(point.size),
                    batch_size=function.batch_size,
                )
                return values.astype(point.dtype)

            below = values_at(lower) if method == "central" else function(point).astype(point.dtype)
            # Dividing by the distance as it was rounded removes one source of error.
            return function.restore((values_at(upper) - below) / (upper - lower))

        return jax.jit(gradient)(function.point)

    dtypes = jax.tree.map(
        lambda leaf: jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", float)), params
    )
    gradient = in_best_precision(differentiate, fn, params)
    with jax.enable_x64(True):
        return jax.tree.map(lambda leaf, dtype: leaf.astype(dtype), gradient, dtypes)
