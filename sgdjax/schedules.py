"""Step sizes that fall as the run goes on.

Give one to `sj.sweep` as `schedule=sj.schedules.linear`, and it multiplies each learning
rate. Called by you, it returns an Optax schedule, which any rule takes as its `learning_rate`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdjax._arguments import is_traced, number, whole_number
from sgdjax._pytree import pytree, static

__all__ = [
    "PowerDecay",
    "WarmupDecay",
    "cosine",
    "inverse_sqrt",
    "inverse_time",
    "linear",
    "warmup_cosine",
    "warmup_stable_decay",
]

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

    def source(self, rate: float) -> str:
        """Python for `rate` times this schedule."""
        growth = f"(1 + step / {self.timescale!r})"
        return f"lambda step: {rate * self.initial!r} / {growth}{' ** 0.5' if self.is_root else ''}"


@pytree
class WarmupDecay:
    """The Optax schedule that rises from 0 to 1, stays there, and falls to 0 at step `end`.

    Its steps are data, so runs of all lengths can share a compiled loop.
    """

    warmup_end: Any
    decay_start: Any
    end: Any
    is_cosine: bool = static()

    def __call__(self, count: ArrayLike) -> jax.Array:
        count = jnp.asarray(count, float)
        left = jnp.clip((self.end - count) / jnp.maximum(self.end - self.decay_start, 1), 0, 1)
        decay = jnp.sin(jnp.pi / 2 * left) ** 2 if self.is_cosine else left
        return jnp.where(count < self.warmup_end, count / jnp.maximum(self.warmup_end, 1), decay)

    def source(self, rate: float) -> str:
        """Python for `rate` times this schedule, in Optax alone."""
        warmup, start, end = map(int, (self.warmup_end, self.decay_start, self.end))
        if start == end:
            return f"optax.linear_schedule({0.0 if warmup else rate!r}, {rate!r}, {warmup or end})"
        if self.is_cosine and warmup:
            return f"optax.warmup_cosine_decay_schedule(0.0, {rate!r}, {warmup}, {end})"
        if self.is_cosine:
            return f"optax.cosine_decay_schedule({rate!r}, {end})"
        wait = f", transition_begin={start - warmup}" if start > warmup else ""
        decay = f"optax.linear_schedule({rate!r}, 0.0, {end - start}{wait})"
        if not warmup:
            return decay
        rise = f"optax.linear_schedule(0.0, {rate!r}, {warmup})"
        return f"optax.join_schedules(\n    [{rise}, {decay}], [{warmup}]\n)"


def linear(steps: int) -> WarmupDecay:
    """`1 - k / steps` at step k: the usual choice for a run of known length.

    Example:
        >>> [float(linear(4)(k)) for k in (0, 1, 4)]
        [1.0, 0.75, 0.0]
    """
    return warmup_stable_decay(steps, warmup=0.0, cooldown=1.0)


def cosine(steps: int) -> WarmupDecay:
    """`(1 + cos(pi k / steps)) / 2` at step k (Loshchilov and Hutter, 2017).

    Example:
        >>> [round(float(cosine(6)(k)), 2) for k in (0, 2, 6)]
        [1.0, 0.75, 0.0]
    """
    return warmup_cosine(steps, warmup=0.0)


def warmup_cosine(steps: int, *, warmup: ArrayLike = 0.1) -> WarmupDecay:
    """A straight rise from 0 over the share `warmup` of the steps, and then a `cosine` decay.

    Example:
        >>> [round(float(warmup_cosine(20)(k)), 2) for k in (0, 1, 2, 11, 20)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    warmup_end = _share_of(steps, "warmup", warmup)
    return WarmupDecay(warmup_end, warmup_end, float(steps), is_cosine=True)


def warmup_stable_decay(
    steps: int, *, warmup: ArrayLike = 0.1, cooldown: ArrayLike = 0.2
) -> WarmupDecay:
    """A straight rise, a constant stretch, and a straight fall to 0.

    Args:
        steps: The length of the run, which a sweep passes.
        warmup: The share of the steps that the rise takes.
        cooldown: The share that the fall takes, as far as the rise leaves room.

    Example:
        >>> [float(warmup_stable_decay(20)(k)) for k in (1, 2, 16, 18, 20)]
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    warmup_end = _share_of(steps, "warmup", warmup)
    start = steps - _share_of(steps, "cooldown", cooldown)
    larger = jnp.maximum if is_traced(start) or is_traced(warmup_end) else max
    return WarmupDecay(warmup_end, larger(start, warmup_end), float(steps), is_cosine=False)


def _share_of(steps: int, name: str, share: Any) -> Any:
    """A whole number of steps. The nudge keeps rounding from making 0.29 of 100 steps 28."""
    whole_number("steps", steps)
    if not is_traced(share) and number(name, share, allow_zero=True) > 1:
        raise ValueError(f"{name} is a share of the run, from 0 to 1, but got {share}.")
    return (share * steps * (1 + 2e-7)) // 1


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
