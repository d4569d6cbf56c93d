"""A function's slopes to the left and right of a point, with an honest uncertainty.

No one step size suits every function: rounding spoils short steps, and curvature or a nearby kink
spoils long ones. So each direction is walked on a ladder of steps, and the rung is kept that the
shorter ones contradict least, given the rounding noise that was measured in the function.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from sgdjax.checks.flat_function import FlatFunction

_RUNGS = 16
_PROBE_LINES = 5
_PROBE_ORDER = 6
_STANDARD_DEVIATIONS = 6
# The step at which the curvature is read: short enough to be local, long enough to beat noise.
_CURVATURE_STEP = 2.0**-7


class Slopes(NamedTuple):
    """One-sided derivatives along a direction.

    Attributes:
        left: The slope as the point is approached from below.
        right: The slope as it is approached from above.
        uncertainty: How far off each may be. Infinite at a jump, a cusp or the domain's edge.
        curvature: The rough size of the second derivative.
    """

    left: float
    right: float
    uncertainty: float
    curvature: float


class SlopeMeter:
    """Measures `function` along any number of directions with one compiled program.

    Attributes:
        scale: For each coordinate, the size of a long step: a power of two, so that steps add
            to float32 parameters with little rounding.
    """

    def __init__(self, function: FlatFunction, random: np.random.Generator) -> None:
        def along(point: jax.Array, direction: jax.Array, steps: jax.Array) -> jax.Array:
            return jax.lax.map(
                lambda step: function(point + step * direction),
                steps,
                batch_size=function.batch_size,
            )

        self._along = jax.jit(along)
        self._point = jax.device_put(function.point)
        self._ratio = 4.0 if function.rounding < 1e-10 else 2.0
        self._ladder = 0.5 / self._ratio ** np.arange(_RUNGS)
        self.scale = 2 ** np.round(np.log2(np.maximum(np.abs(function.point), 1)))

        value = self._values(0 * self.scale, np.zeros(2 * _RUNGS + 1))[0]
        if not math.isfinite(value):
            raise ValueError(f"fn is {value} at params. Check it at a point where it is finite.")
        self._rounding = function.rounding
        self._noise = max(self._rounding * abs(value) / 3, self._measure_noise(random))

    def measure(self, direction: np.ndarray) -> Slopes:
        """The slopes of `t -> function(point + t * direction)` at zero."""
        values = self._values(direction, np.concatenate([[0], self._ladder, -self._ladder]))
        with np.errstate(invalid="ignore", over="ignore"):
            above, below = values[1:].reshape(2, _RUNGS) - values[0]
            central, gap = (above - below) / (2 * self._ladder), (above + below) / self._ladder
            middle, jump = self._extrapolate(central, 2), self._extrapolate(gap, 1)
            sides = np.stack([middle - jump / 2, middle + jump / 2], axis=1)
            uncertainties = self._uncertainties(sides, np.abs(values[1:].reshape(2, _RUNGS)))
        rung = int(np.argmin(uncertainties))
        curvature = abs(gap[self._ladder == _CURVATURE_STEP][0]) / _CURVATURE_STEP
        left, right = sides[rung]
        return Slopes(left, right, uncertainties[rung], curvature if curvature < np.inf else 0)

    def _values(self, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.asarray(self._along(self._point, direction, steps), np.float64)

    def _extrapolate(self, estimates: np.ndarray, order: int) -> np.ndarray:
        """Richardson's rule: cancels an error of this order between each rung and the next."""
        gain = self._ratio**order
        return (gain * estimates[1:] - estimates[:-1]) / (gain - 1)

    def _uncertainties(self, sides: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each rung but the last, its noise plus how much shorter steps disagree with it."""
        noise = np.maximum(self._noise, self._rounding * sizes.max(axis=0)[1:] / 3)
        noise = _STANDARD_DEVIATIONS * noise * 2 / self._ladder[1:]
        distance = np.abs(sides[:, None] - sides).max(axis=2)
        contradiction = np.triu(distance - noise).max(axis=1, initial=0)
        # Slopes that still move at the shortest steps have no limit.
        if not contradiction[-2] <= noise[-2] + np.abs(sides[-1]).max() / 100:
            return np.full(len(sides) - 1, np.inf)
        uncertainties = (noise + contradiction)[:-1] + 2 * np.diagonal(distance, 1)
        return np.where(np.isnan(uncertainties), np.inf, uncertainties)

    def _measure_noise(self, random: np.random.Generator) -> float:
        """The standard deviation of the rounding error in a value, cancellation included.

        High differences of closely spaced values remove all that is smooth. The lines leave the
        point out and the median is taken, so that kinks do not pass for noise.
        """
        noise = 0.0
        for spacing in self._rounding ** (1 / 2), self._rounding ** (1 / 3):
            steps = spacing * np.arange(1, 2 * _RUNGS + 2)
            directions = self.scale * random.uniform(-1, 1, (_PROBE_LINES, self.scale.size))
            lines = np.stack([self._values(direction, steps) for direction in directions])
            lines = lines[np.isfinite(lines).all(axis=1)]
            if not len(lines):
                break
            squares = np.mean(np.diff(lines, _PROBE_ORDER) ** 2, axis=1)
            noise = math.sqrt(np.median(squares) / math.comb(2 * _PROBE_ORDER, _PROBE_ORDER))
            # Values that seldom move hide a rounding that is coarser than this spacing can show.
            if np.mean(np.diff(lines) != 0) > 0.5:
                break
        return noise
