"""Functions of a user's own that are hard to chart."""

import jax.numpy as jnp


def logistic(point):
    """It keeps falling, towards 0."""
    x, y = point
    return jnp.log1p(jnp.exp(-(x + y))) + jnp.log1p(jnp.exp(-(2 * x - y)))


def exponential_fit(point):
    """It is 0 at (1.5, -0.5), and about 1e8 at the top of the default window."""
    (a, b), t = point, jnp.linspace(0, 5, 20)
    return jnp.mean((a * jnp.exp(b * t) - 1.5 * jnp.exp(-t / 2)) ** 2)
