"""Corrections to a course, when a trial shows that the model was off."""

import math

import numpy as np

from sgdjax.planning.modes import MOST_STEPS, Modes
from sgdjax.planning.schedules import Course

_PROBE = 0.5
#: Moves towards a shorter run are smaller, since that is where the model fails.
_MOVES = -1.0, 2.0


class Aim:
    """Keeps a course's shape, and moves its length and peak as the model would for a new error."""

    def __init__(self, modes: Modes, course: Course, tolerance: float) -> None:
        self.course = course
        tighter = modes.fastest(tolerance * math.exp(-_PROBE), course.shape) or course
        self._longer = max((tighter.log_steps - course.log_steps) / _PROBE, 0.02)
        self._higher = float(np.clip((tighter.log_peak - course.log_peak) / _PROBE, -1, 0))
        self._highest = math.log(modes.largest_rate)
        self._last: tuple[float, float] | None = None

    def correct(self, miss: float) -> None:
        """Aims for an error that is `miss` times smaller, by the secant of the last two trials."""
        log_miss, response = math.log(np.clip(miss, 1e-30, 1e30)), 1.0
        if self._last and abs(self._last[0]) > 0.15:
            response = float(np.clip((self._last[1] - log_miss) / self._last[0], 0.3, 4))
        move = float(np.clip(log_miss / response, *_MOVES))
        self._last = move, log_miss
        log_steps, log_peak = self.course.log_steps + move * self._longer, self.course.log_peak
        if miss > 1:
            log_steps = max(log_steps, math.log(self.course.steps + 1))
        self.course = self.course._replace(
            log_steps=float(np.clip(log_steps, 0, math.log(MOST_STEPS))),
            log_peak=min(log_peak + move * self._higher, max(log_peak, self._highest)),
        )

    def scale_rates(self, factor: float) -> None:
        self.course = self.course._replace(log_peak=self.course.log_peak + math.log(factor))

    def forget(self) -> None:
        """The next trial is of another kind, or repeats the last one's length."""
        self._last = None
