"""A model of SGD that is cheap enough to search: one squared error for each curvature.

It keeps the diagonal of the exact recursion in the Hessian's eigenbasis. The noise that an error
causes is pooled, and then shared out among the directions.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import numpy as np
import scipy.optimize

from sgdjax.planning.schedules import Course

MOST_STEPS = 2 * 10**9
_MOST_MODES = 48
#: Gradient descent diverges from 2 / L on.
_NEARLY_TWO = 1.98
#: Bounds on a course's hold, fall and taper, and the values that its search starts from.
_SHAPE_BOUNDS = ((0, 0.95), (0, 16), (0, 0.98))
_FIRST_SHAPES = ((0.1, 0.3, 0.9), (0.02, 3, 0.5))
_DIFFERENCE = 1e-5


@dataclasses.dataclass(frozen=True)
class Modes:
    """Each array has an entry for each mode. Errors and noise are relative to the starting error.

    Attributes:
        curvatures: Eigenvalues of the Hessian.
        start: The squared error at step 0.
        noise: The variance of a batch's gradient at the optimum.
        gain: The total variance that a unit of squared error here adds.
        share: The share of that added variance that lands here.
        smoothness: The largest curvature.
        excess: By how much sampling raises the expected smoothness.
    """

    curvatures: np.ndarray
    start: np.ndarray
    noise: np.ndarray
    gain: np.ndarray
    share: np.ndarray
    smoothness: float
    excess: float

    def pooled(self) -> Self:
        """With modes of nearly the same curvature joined."""
        logs = np.log(self.curvatures)
        _, pools = np.unique(
            np.round((logs - logs.min()) * (_MOST_MODES - 1) / max(np.ptp(logs), 1)),
            return_inverse=True,
        )
        total: Any = functools.partial(np.bincount, pools)
        means = {name: total(getattr(self, name)) / total() for name in ("curvatures", "gain")}
        sums = {name: total(getattr(self, name)) for name in ("start", "noise", "share")}
        return dataclasses.replace(self, **means, **sums)

    def scaled(self, variance: float) -> Self:
        """For a batch whose gradient has this many times the variance."""
        scaled = {name: variance * getattr(self, name) for name in ("noise", "gain", "excess")}
        return dataclasses.replace(self, **scaled)

    @property
    def largest_rate(self) -> float:
        """Stable at twice the sampling's variance, so that no rare run dominates the mean."""
        return 1 / (self.smoothness / _NEARLY_TWO + self.excess)

    def errors(self, course: Course) -> np.ndarray:
        """The error after each of the course's stages."""
        lengths, rates, loss, decay, memory = self._stages(course, self.curvatures)
        inflow = rates**2 * memory
        # The added variance follows the stage's mean error, which it raises in turn.
        feedback = self.gain * rates**2 * (1 - memory / lengths) / loss
        damping = 1 - feedback @ self.share
        from_start, from_noise = self.gain * memory / lengths, feedback @ self.noise
        state, states = self.start, np.empty_like(decay)
        for stage in range(len(states)):
            added = (np.vecdot(from_start[stage], state) + from_noise[stage]) / damping[stage]
            state = decay[stage] * state
            state += inflow[stage] * (self.noise + added[..., None] * self.share)
            states[stage] = state
        return np.maximum(states.sum(axis=-1), np.finfo(float).tiny)

    def memory(self, course: Course) -> float:
        """For how many steps a push along the flattest direction adds up before it fades."""
        *_, decay, memory = self._stages(course, self.curvatures.min(keepdims=True) / 2)
        total = 0.0
        for kept, added in zip(decay.ravel(), memory.ravel(), strict=True):
            total = kept * total + added
        return total

    def fastest(self, target: float, shape: tuple[float, ...] | None = None) -> Course | None:
        """The shortest course, of a shape or any, that ends at the target; None if all are long."""
        top, longest = math.log(self.largest_rate), math.log(MOST_STEPS)
        shapes = _FIRST_SHAPES if shape is None else [shape]
        peaks = top - np.arange(0, 18, 1.2)
        for log_steps in np.array_split(np.linspace(0, longest, 16), 4):
            grid = np.array([(k, p, *s) for k, p, s in itertools.product(log_steps, peaks, shapes)])
            errors = self.errors(Course(*grid.T))[-1]
            if np.any(errors <= target):
                first = grid[np.lexsort((errors, grid[:, 0], errors > target))[0]]
                bounds = [(0, longest), (top - 30, top), *(() if shape else _SHAPE_BOUNDS)]
                return self._refined(first, bounds, target)
        return None

    def _refined(self, first: np.ndarray, bounds: list, target: float) -> Course:
        """Searches the leading values that have bounds, and keeps the rest."""
        free = len(bounds)
        best, fixed = first[:free], first[free:].tolist()

        @functools.lru_cache(maxsize=1)
        def slack(*point: float) -> tuple[float, np.ndarray]:
            nonlocal best
            nearby = point + _DIFFERENCE * np.eye(free + 1, free, -1)
            here, *there = np.log(target / self.errors(Course(*nearby.T, *fixed))[-1])
            if here > -1e-3 and point[0] <= best[0]:
                best = np.array(point)
            return here, (np.array(there) - here) / _DIFFERENCE

        scipy.optimize.minimize(
            lambda point: (point[0], np.eye(free)[0]),
            best,
            jac=True,
            method="SLSQP",
            bounds=bounds,
            constraints={
                "type": "ineq",
                "fun": lambda point: slack(*point)[0],
                "jac": lambda point: slack(*point)[1],
            },
            options={"ftol": 1e-4, "maxiter": 60},
        )
        return Course(*best.tolist(), *fixed)

    @staticmethod
    def _stages(course: Course, curvatures: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each stage's length and rate, and by mode the share that one step takes off the error,
        the share that the whole stage leaves, and the sum of what its steps leave."""
        lengths, rates = (array[..., None] for array in course.stages())
        lengths = np.maximum(lengths, 1e-9)
        loss = np.clip(rates * curvatures * (2 - rates * curvatures), 1e-30, 1 - 1e-12)
        logs = lengths * np.log1p(-loss)
        return lengths, rates, loss, np.exp(logs), -np.expm1(logs) / loss
