"""The search for the cheapest sampling, batch size and schedule, on the surrogate."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from sgdjax import samplers, sweeping
from sgdjax.planning.plans import (
    BY_IMPORTANCE,
    HARMLESS_SHARE,
    Sampling,
    default_float,
    rounding_share,
)
from sgdjax.planning.schedules import CONSTANT, Course
from sgdjax.planning.surrogate import MOST_STEPS, Expanded, LocalModel, Modes
from sgdjax.problems import Problem

_LARGEST_TIMED = 512
#: Of the choices within this factor of the least cost, the simplest is taken.
_AS_GOOD = 1.03
_COST = operator.attrgetter("cost")


class StepCost(NamedTuple):
    """The cost of a step with b examples: `per_step + per_example * b`."""

    per_step: float
    per_example: float

    def of(self, batch_size: float, steps: float) -> float:
        """The cost of a run."""
        return steps * (self.per_step + self.per_example * batch_size)


GRADIENT_EVALUATIONS = StepCost(0.0, 1.0)


def step_cost(problem: Problem, sampler: Any = samplers.nice) -> StepCost:
    """Measures the seconds that one compiled run of SGD takes on this device.

    Args:
        problem: What to minimise.
        sampler: A factory, which is timed with one example and with up to 512.
    """
    sizes = sorted({1, min(problem.n, _LARGEST_TIMED)})
    given = {"sampler": sampler, "learning_rate": 1e-20, "metrics": ["loss"]}
    seconds = sweeping.seconds_per_step(problem, batch_size=sizes, **given).values.tolist()
    per_example = max(seconds[-1] - seconds[0], 0) / max(sizes[-1] - 1, 1)
    return StepCost(max(seconds[0] - per_example, 0), per_example)


class Candidate(NamedTuple):
    """One way to reach the tolerance. `rounding` is the share of it that rounding may take."""

    sampling: Sampling
    batch_size: int
    modes: Modes
    course: Course
    cost: float
    rounding: float


class Search:
    """Compares samplings on a ladder of batch sizes, each with its own best course."""

    def __init__(
        self, model: LocalModel, tolerance: float, cost: Callable[[Sampling], StepCost]
    ) -> None:
        self._model, self._constants = model, model.constants
        self._tolerance, self._cost = tolerance, cost
        self._modes_of = functools.cache(self._built_modes)

    def best(
        self, report: Callable[[float], None], *, importance: bool, schedule: bool
    ) -> Candidate:
        """The cheapest candidate that holds in JAX's default float."""
        n, full = self._constants.n, self._full_batch(schedule)
        allowed, found = max(HARMLESS_SHARE, min(2 * full.rounding, 1)), [full]
        fewest_steps = math.exp(full.course.log_steps)
        choices = self._choices(importance and n > 1, schedule)
        for count, (sampling, size) in enumerate(choices):
            report(count / len(choices))
            if self._cost(sampling).of(size, fewest_steps) <= _AS_GOOD * min(found, key=_COST).cost:
                candidate = self._candidate(sampling, size, schedule)
                if candidate and candidate.rounding <= allowed:
                    found.append(candidate)
        good = _AS_GOOD * min(found, key=_COST).cost
        best = min(
            (candidate for candidate in found if candidate.cost <= good),
            key=lambda candidate: (candidate.sampling.by is not None, -candidate.batch_size),
        )
        constant = self._candidate(best.sampling, best.batch_size, schedule=False)
        if constant and constant.cost <= good and constant.rounding <= allowed:
            return constant
        return best

    def _full_batch(self, schedule: bool) -> Candidate:
        """Gradient descent, which takes the fewest steps and the largest."""
        full = self._candidate(Sampling(), self._constants.n, schedule)
        advice = "standardise the features, or use a larger l2 or tolerance."
        if full is None:
            raise ValueError(
                f"Even with full batches, SGD needs over {MOST_STEPS:,} steps for a tolerance of "
                f"{self._tolerance:g}. To shorten that, {advice}"
            )
        if full.rounding > 1:
            wider = "run in float64 (jax_enable_x64, or --float64), " * (default_float().bits < 64)
            raise ValueError(
                f"In {default_float().dtype}, even full batches take steps that round away short "
                f"of a tolerance of {self._tolerance:g}. To get there, {wider}{advice}"
            )
        return full

    def _choices(self, importance: bool, schedule: bool) -> list[tuple[Sampling, int]]:
        n, samplings = self._constants.n, [Sampling()]
        rivals = BY_IMPORTANCE[: None if isinstance(self._model, Expanded) else 1]
        singles = []
        for sampling in rivals if importance else ():
            with contextlib.suppress(ValueError):  # A row of zeros can have no score.
                singles.append(self._candidate(sampling, 1, schedule))
        if best := min(filter(None, singles), key=_COST, default=None):
            samplings.append(best.sampling)
        choices = [(sampling, size) for size in _ladder(n) for sampling in samplings]
        if best and isinstance(self._model, Expanded):
            # Only near the size of the data does it pay to draw no row twice.
            coins = best.sampling._replace(factory="independent")
            choices += [(coins, size) for size in _ladder(n) if n / 16 <= size <= 0.8 * n]
        return choices

    def _candidate(self, sampling: Sampling, size: int, schedule: bool) -> Candidate | None:
        if sampling.factory == "independent":
            modes = self._modes_of(sampling, size)
        else:
            modes = self._modes_of(sampling, 1).scaled(sampling.variance(self._constants.n, size))
        course = modes.fastest(self._tolerance, None if schedule else CONSTANT)
        if course is None:
            return None
        rounding = rounding_share(self._constants, self._tolerance, modes.memory(course))
        cost = self._cost(sampling).of(size, course.steps)
        return Candidate(sampling, size, modes, course, cost, rounding)

    def _built_modes(self, sampling: Sampling, size: int) -> Modes:
        return self._model.modes(sampling.build(self._constants, size))


def _ladder(n: int) -> list[int]:
    """Sizes below n, a factor of two apart in the rows that they take or leave out."""
    powers = [2**power for power in range(n.bit_length() - 1)]
    return sorted({*powers, *(n - left for left in powers if 256 * left >= n)})
