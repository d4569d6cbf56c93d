"""The family of schedules that plans are chosen from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sgdjax._pytree import pytree

#: The hold, fall and taper of a constant step size.
CONSTANT = (0.0, 0.0, 0.0)
# A run is modelled as stages of constant step size, which are shortest where it changes shortest.
_HELD = np.append(0, np.geomspace(1 / 64, 1, 7))
_FALLING = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2


@pytree
class DecaySchedule:
    """An Optax schedule that holds its peak, then falls as 1/k times a linear ramp.

    With `t = max(k - hold, 0)`, it is `peak * (1 - taper * min(t / span, 1)) / (1 + slope * t)`.

    Example:
        >>> schedule = DecaySchedule(peak=0.5, hold=10, slope=0.1, span=20, taper=0.5)
        >>> [float(schedule(k)) for k in (0, 10, 20)]
        [0.5, 0.5, 0.1875]
    """

    peak: Any
    hold: Any
    slope: Any
    span: Any
    taper: Any

    def __call__(self, count: ArrayLike) -> jax.Array:
        t = jnp.maximum(jnp.asarray(count, float) - self.hold, 0)
        return self.peak * (1 - self.taper * jnp.minimum(t / self.span, 1)) / (1 + self.slope * t)


class ScheduleParams(NamedTuple):
    """A `DecaySchedule` and its length, in the variables that are searched. They may be arrays.

    Attributes:
        log_steps: The logarithm of the number of steps.
        log_peak: The logarithm of the first step size.
        hold: The share of the run that stays at the peak.
        fall: The logarithm of the factor by which the 1/k part falls.
        taper: The share that the ramp takes off by the end.
    """

    log_steps: Any
    log_peak: Any
    hold: Any
    fall: Any
    taper: Any

    @property
    def steps(self) -> int:
        return int(np.ceil(np.exp(self.log_steps) - 1e-6))

    @property
    def shape(self) -> tuple[float, ...]:
        return self[2:]

    @property
    def is_constant(self) -> bool:
        return self.fall == self.taper == 0

    @property
    def learning_rate(self) -> float | DecaySchedule:
        """The schedule, in few digits so that a printed plan is the one that was confirmed."""
        peak = _rounded(np.exp(self.log_peak))
        if self.is_constant:
            return peak
        hold = float(int(self.hold * self.steps))
        span = self.steps - hold
        slope = _rounded(np.expm1(self.fall) / span)
        return DecaySchedule(peak, hold, slope, span, round(float(self.taper), 3))

    def stages(self) -> tuple[np.ndarray, np.ndarray]:
        """The length and the step size of each stage, along a new first axis."""
        log_steps, log_peak, hold, fall, taper = (x[..., None] for x in np.broadcast_arrays(*self))
        fall = np.maximum(fall, 1e-9)
        edges = np.expm1(fall * _FALLING) / np.expm1(fall)
        middles = (edges[..., 1:] + edges[..., :-1]) / 2
        falling = (1 - taper * middles) / (1 + np.expm1(fall) * middles)
        held = hold * np.diff(_HELD)
        lengths = np.exp(log_steps) * np.concatenate([held, (1 - hold) * np.diff(edges)], -1)
        rates = np.exp(log_peak) * np.concatenate([np.ones_like(held), falling], -1)
        return np.moveaxis(lengths, -1, 0), np.moveaxis(rates, -1, 0)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
