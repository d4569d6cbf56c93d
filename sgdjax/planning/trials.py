"""Sweeps that try a course, within a budget."""

import math
from collections.abc import Callable

import jax
import numpy as np

from sgdjax import sweeping, theory
from sgdjax.planning.schedules import Course
from sgdjax.problems import LinearProblem, SparseMatrix, starts
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten

#: What drawing a row and taking its loss cost, in multiplications.
_ROW_OVERHEAD = 40
#: Tuning and confirming take at least this many runs.
_FEWEST_RUNS = 32
#: Far from the seeds that users count up from 0.
_FIRST_SEED = 2**31


class TooLong(Exception):
    """The budget does not cover the next trial."""


class Trials:
    """Each sweep gets seeds of its own. All of them together take at most twice the budget."""

    def __init__(
        self,
        constants: theory.Constants,
        sampler: Sampler,
        budget: float,
        report: Callable[[float], None],
    ) -> None:
        self._constants, self._problem, self._sampler = constants, constants.problem, sampler
        self._budget, self._report = budget, report
        self._spent, self._next_seed = 0.0, _FIRST_SEED

    def seeds(self, course: Course, share: float, wanted: float) -> int:
        """As many as are wanted and fit in a share of the budget. Powers of 2 reuse programs."""
        is_full = self._sampler.batch_size == self._problem.n
        if is_full and not starts.is_function(self._problem.init):
            return 1
        affordable = share * self._budget / self._operations(course)
        return 2 ** int(math.log2(max(min(affordable, wanted), 2)))

    def errors(self, course: Course, factors: np.ndarray, seeds: int) -> np.ndarray:
        """The final errors over the start's, by factor of the step sizes and by seed."""
        self._spent += len(factors) * seeds * self._operations(course)
        fewest = _FEWEST_RUNS if seeds > 1 else len(factors)
        if fewest * self._operations(course) > self._budget or self._spent > 2 * self._budget:
            raise TooLong
        rate = course.learning_rate
        self._next_seed += seeds
        result = sweeping.sweep(
            self._problem,
            sampler=self._sampler,
            learning_rate=(factors if callable(rate) else factors * rate).tolist(),
            schedule=(lambda steps: rate) if callable(rate) else None,
            steps=course.steps,
            seeds=range(self._next_seed - seeds, self._next_seed),
            records=1,
            metrics=["squared_distance"],
            keep_params=False,
            progress=self._report,
        )
        distances = result["squared_distance"].values
        return distances[..., -1] / self._constants.initial_squared_distance

    def _operations(self, course: Course) -> float:
        """Roughly the multiplications in one run."""
        problem, size = self._problem, flatten(self._constants.optimum).size
        per_row = max(size, sum(x.size for x in jax.tree.leaves(problem.examples)) / problem.n)
        if isinstance(problem, LinearProblem) and isinstance(problem.X, SparseMatrix):
            per_row = size * min(4 * problem.X.values.size / math.prod(problem.X.shape), 1)
        return course.steps * (self._sampler.capacity * (per_row + _ROW_OVERHEAD) + size)
