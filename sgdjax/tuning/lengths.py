"""Tuning for a target under a schedule, where the length of the run is searched too.

A schedule is shaped to its run's length, so the start of a long run says little about a short one.
Each length gets runs of its own, which are judged only at their end.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax.sweeping.grid import Sweep
from sgdjax.tuning.search import FINE, Pending, RacingSearch, Round, Trial

#: The length of the first scouts, and the factor by which it grows.
_FIRST_SCOUT_STEPS, _SCOUT_GROWTH = 4, 4
#: The least and the greatest factor by which a length moves until the target is bracketed.
_SHORTEST_STRIDE, _LONGEST_STRIDE = 1.2, 4
#: Races find the length to this factor. The best settings hardly change within it.
_RACE_RESOLUTION = 1.5
#: Schedules of up to so many steps are stored as a table.
_TABLE_SIZE = 2**16


def shortest_run(
    run: Callable[[int], Pending[Trial]],
    guess: int,
    lengths: range,
    threshold: float,
    resolution: float,
) -> Pending[Trial]:
    """The shortest run that ends at the target, or else the longest that was tried.

    Strides grow until two lengths bracket the target, and interpolation then narrows the bracket.

    Args:
        run: Makes runs of a given length.
        guess: The length to try first.
        lengths: Those that are allowed.
        threshold: The target, as a score.
        resolution: The factor to which the length is found, unless noise hides it sooner.
    """
    steps, stride = guess, max(resolution, _SHORTEST_STRIDE)
    missed = reached = None
    while True:
        trial = yield from run(min(max(steps, lengths[0]), lengths[-1]))
        missed, reached = (missed, trial) if trial.has_reached else (trial, reached)
        if reached is None:
            if trial.steps == lengths[-1] or trial.has_diverged:
                return trial
            steps = math.ceil(trial.steps * stride)
        else:
            slack = threshold - reached.score
            standard_error = reached.scores.std() / math.sqrt(len(reached.scores))
            if slack < standard_error or reached.steps == lengths[0]:
                return reached
            if missed is None:
                steps = int(reached.steps / stride)
            elif reached.steps <= resolution * (missed.steps + 1):
                return reached
            else:
                # Aim just past the target. Keeping off the bracket's ends makes sure it shrinks.
                share = (slack - standard_error / 2) / (missed.score - reached.score)
                shrink = (missed.steps / reached.steps) ** np.clip(share, 0.2, 0.8)
                steps = max(int(shrink * reached.steps), missed.steps + 1)
        stride = min(stride**2, _LONGEST_STRIDE)


@dataclasses.dataclass(eq=False, kw_only=True)
class LengthSearch(RacingSearch):
    """A search for the best end of a run, whose `steps` move to where that end is at the target.

    Attributes:
        lengths: Those that are allowed. The last is the cap.
        threshold: The target, as a score.
    """

    lengths: range
    threshold: float

    def _scout_lengths(self) -> list[int]:
        """Counted up from the shortest, so that the cap plays no part until it is hit."""
        lengths = [max(self.lengths[0], _FIRST_SCOUT_STEPS)]
        while lengths[-1] < self.steps:
            lengths.append(lengths[-1] * _SCOUT_GROWTH)
        return [*lengths[:-1], self.steps]

    def _scout(self) -> Pending[Trial]:
        best = yield from super()._scout()
        return (yield from self._fit_length(best, best.steps // 2)) if best.has_reached else best

    def _along(self, best: Trial, directions: list[np.ndarray]) -> Pending[Trial]:
        if len(self.ranges) > 1 and best.has_reached:
            # Now that the other settings are tuned, a shorter run may do.
            best = yield from self._fit_length(best, best.steps)
        return (yield from super()._along(best, directions))

    def _fit_length(self, best: Trial, guess: int) -> Pending[Trial]:
        """Tunes the step size at each length that is tried, and keeps the shortest that will do."""

        def race(steps: int) -> Pending[Trial]:
            nonlocal best
            self.steps = steps
            best = yield from self._line(
                self._position(best), Round("race", self._new_seeds(2), steps, steps, FINE)
            )
            return best

        best = yield from shortest_run(race, guess, self.lengths, self.threshold, _RACE_RESOLUTION)
        self.steps = best.steps
        return best


def allowed_lengths(sweep: Sweep, cap: int) -> range:
    """Up to the cap, from the shortest that the schedule takes. A fixed warm-up needs some room."""
    schedule: Any = sweep.rule.shape

    def is_allowed(steps: int) -> bool:
        try:
            schedule(steps)
        except (ValueError, ZeroDivisionError):
            return False
        return True

    return range(bisect.bisect(range(cap), False, lo=1, key=is_allowed), cap + 1)


def with_length(sweep: Sweep, batch_size: Any, steps: int) -> Sweep:
    """The sweep at one batch size, with its schedule shaped to end after `steps`."""

    def as_table(steps: int) -> Any:
        values = jax.vmap(sweep.given.schedule(steps))(jnp.arange(_TABLE_SIZE, dtype=jnp.int32))
        return jax.tree_util.Partial(_look_up, values)

    # A schedule's own numbers are compiled into the loop. A table is only data, so all lengths
    # share one loop. It cannot hold a schedule that takes hyperparameters, since those are traced.
    fits_table = steps <= _TABLE_SIZE and not sweep.owned["schedule"]
    schedule = as_table if fits_table else sweep.given.schedule
    length = {"steps": steps, "epochs": None, "passes": None}
    return sweep.changed(batch_size=batch_size, schedule=schedule, **length)


def _look_up(values: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.take(values, count, mode="clip")
