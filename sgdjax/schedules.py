"""Step sizes that fall as the run goes on.

Give one to `sj.sweep` as `schedule=sj.schedules.inverse_time`, and it multiplies each learning
rate. Called by you, it returns an Optax schedule, which any rule takes as its `learning_rate`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._pytree import pytree, static

__all__ = ["PowerDecay", "inverse_sqrt", "inverse_time"]

_TIMESCALES_IN_A_RUN = 100


@pytree
class PowerDecay:
    """The Optax schedule `initial / (1 + k / timescale) ** power`, for a power of 1 or 1/2."""

    initial: Any
    timescale: Any
    is_root: bool = static()

    def __call__(self, count: ArrayLike) -> jax.Array:
        growth = 1 + jnp.asarray(count, float) / self.timescale
        return self.initial / (jnp.sqrt(growth) if self.is_root else growth)


def inverse_time(
    steps: int | None = None, *, timescale: ArrayLike | None = None, initial: ArrayLike = 1.0
) -> PowerDecay:
    """`initial / (1 + k / timescale)` at step k, counted from 0 (Robbins and Monro, 1951).

    On a problem of strong convexity mu, SGD's error falls as 1/k if the first step size times
    `timescale` is above `1 / (2 mu)`, and can fall far more slowly if it is not.

    Args:
        steps: The length of the run, which a sweep passes. It only sets the default `timescale`.
        timescale: The steps after which the step size has halved. By default `steps / 100`, or 1
            if `steps` is left out.
        initial: The first value.

    Example:
        >>> schedule = inverse_time(initial=0.5, timescale=10)
        >>> [float(schedule(k)) for k in (0, 10, 30)]
        [0.5, 0.25, 0.125]
    """
    return _decay(steps, timescale, initial, is_root=False)


def inverse_sqrt(
    steps: int | None = None, *, timescale: ArrayLike | None = None, initial: ArrayLike = 1.0
) -> PowerDecay:
    """`initial / sqrt(1 + k / timescale)` at step k, which needs no strong convexity.

    It is the usual partner of `sj.optim.averaged`. The arguments are those of `inverse_time`.

    Example:
        >>> [float(inverse_sqrt()(k)) for k in (0, 3, 15)]
        [1.0, 0.5, 0.25]
    """
    return _decay(steps, timescale, initial, is_root=True)


def _decay(steps: int | None, timescale: Any, initial: Any, *, is_root: bool) -> PowerDecay:
    if steps is not None:
        whole_number("steps (pass a step size as initial=)", steps)
    if timescale is None:
        timescale = 1.0 if steps is None else steps / _TIMESCALES_IN_A_RUN
    initial, timescale = (
        value if is_traced(value) else number(name, value)
        for name, value in (("initial", initial), ("timescale", timescale))
    )
    return PowerDecay(initial, timescale, is_root)
