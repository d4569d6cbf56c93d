"""The search for the cheapest sampling, batch size and schedule, on the surrogate."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from sgdjax import samplers, sweeping, theory
from sgdjax.planning.plans import HARMLESS_SHARE, Sampling, rounding_share
from sgdjax.planning.schedules import CONSTANT, ScheduleParams
from sgdjax.planning.surrogate import MAX_STEPS, EigenModel, LocalModel, Surrogate
from sgdjax.problems import Problem
from sgdjax.theory.models import LinearConstants

_LARGEST_TIMED_BATCH = 512
#: Of the candidates within this factor of the least cost, the simplest is taken.
_AS_GOOD = 1.03
_MAX_SLOWDOWN = 5
_COST = operator.attrgetter("cost")
#: None follows one score alone: the noise is known only at the optimum, and a row that is rarely
#: drawn gets a large weight.
_IMPORTANCE_SAMPLINGS = (
    Sampling("replacement", "both", 0.4),
    Sampling("replacement", "noise", 0.8),
    Sampling("replacement", "smoothness", 0.8),
)


class StepCost(NamedTuple):
    """The cost of a step with b examples: `per_step + per_example * b`."""

    per_step: float
    per_example: float

    def of(self, batch_size: float, steps: float) -> float:
        """The cost of a run."""
        return steps * (self.per_step + self.per_example * batch_size)


def step_cost(problem: Problem, sampler: Any = samplers.nice) -> StepCost:
    """Measures the seconds that a step of one compiled run of SGD takes on this device.

    Args:
        problem: What to minimise.
        sampler: A factory, which is timed with one example and with up to 512.
    """
    sizes = sorted({1, min(problem.n, _LARGEST_TIMED_BATCH)})
    given = {"sampler": sampler, "learning_rate": 1e-20, "metrics": ["loss"]}
    seconds = sweeping.seconds_per_step(problem, batch_size=sizes, **given).values.tolist()
    per_example = max(seconds[-1] - seconds[0], 0) / max(sizes[-1] - 1, 1)
    return StepCost(max(seconds[0] - per_example, 0), per_example)


class Candidate(NamedTuple):
    """One way to reach the tolerance. `rounding` is the share of it lost to rounding in float64."""

    sampling: Sampling
    batch_size: int
    surrogate: Surrogate
    schedule: ScheduleParams
    cost: float
    rounding: float


@dataclasses.dataclass(frozen=True)
class Search:
    """Compares samplings on a grid of batch sizes, each with its own best schedule.

    Of the candidates within 3% of the least cost it prefers uniform batches, then the largest
    batch, then a constant step size.

    Attributes:
        importance: Whether rows may be drawn with unequal probabilities.
        decay: Whether the step size may fall.
        cautious: For a plan that no run will check. The surrogate knows only the curvature at the
            optimum, and a step size that suits it can overshoot from the start. So the steps are
            kept stable everywhere, if the theory knows how, and made smaller and more numerous.
    """

    model: LocalModel
    tolerance: float
    cost: Callable[[Sampling], StepCost]
    importance: bool
    decay: bool
    cautious: bool = False

    def best(self, report: Callable[[float], None]) -> Candidate:
        """The cheapest candidate. `report` gets the fraction done."""
        full = self._full_batch()
        allowed, found = max(HARMLESS_SHARE, min(2 * full.rounding, 1)), [full]
        fewest_steps = math.exp(full.schedule.log_steps)
        choices = self._choices()
        for count, (sampling, size) in enumerate(choices):
            report(count / len(choices))
            if self.cost(sampling).of(size, fewest_steps) <= _AS_GOOD * min(found, key=_COST).cost:
                candidate = self._candidate(sampling, size, self.decay)
                if candidate and candidate.rounding <= allowed:
                    found.append(candidate)
        good = _AS_GOOD * min(found, key=_COST).cost
        best = min(
            (candidate for candidate in found if candidate.cost <= good),
            key=lambda candidate: (candidate.sampling.by is not None, -candidate.batch_size),
        )
        constant = self._candidate(best.sampling, best.batch_size, decay=False)
        if constant and constant.cost <= good and constant.rounding <= allowed:
            return constant
        return best

    def _full_batch(self) -> Candidate:
        """Gradient descent, which takes the fewest steps and the largest."""
        full = self._candidate(Sampling(), self.model.constants.n, self.decay)
        if full and full.rounding <= 1:
            return full
        cause = "takes steps that round away in float64" if full else f"needs {MAX_STEPS:,} steps"
        raise ValueError(
            f"Even with full batches, SGD {cause} before it reaches a tolerance of "
            f"{self.tolerance:g}. Standardise the features, or use a larger l2 or tolerance."
        )

    def _choices(self) -> list[tuple[Sampling, int]]:
        """Uniform sampling, and the importance sampling that is best for single rows."""
        n, has_hessian = self.model.constants.n, isinstance(self.model, EigenModel)
        samplings, singles = [Sampling()], []
        for sampling in (
            _IMPORTANCE_SAMPLINGS[: None if has_hessian else 1] if self.importance and n > 1 else ()
        ):
            with contextlib.suppress(ValueError):  # A row of zeros can have no score.
                singles.append(self._candidate(sampling, 1, self.decay))
        if best := min(filter(None, singles), key=_COST, default=None):
            samplings.append(best.sampling)
        choices = [(sampling, size) for size in _batch_sizes(n) for sampling in samplings]
        if best and has_hessian:
            # Only near the size of the data does it pay to draw no row twice.
            independent = best.sampling._replace(factory="independent")
            choices += [(independent, b) for b in _batch_sizes(n) if n / 16 <= b <= 0.8 * n]
        return choices

    def _candidate(self, sampling: Sampling, size: int, decay: bool) -> Candidate | None:
        if sampling.factory == "independent":
            surrogate = self._surrogate(sampling, size)
        else:
            # For these samplings, a batch's variance is a multiple of one row's.
            uniform = getattr(samplers, sampling.factory)(self.model.constants.n, size)
            surrogate = self._surrogate(sampling, 1).scaled(
                1 - uniform.second_moments().mean_weight
            )
        schedule = surrogate.shortest(self.tolerance, None if decay else CONSTANT)
        if schedule is None:
            return None
        if self.cautious:
            # The more the curvature can differ from that at the optimum, the smaller the steps.
            is_known = isinstance(self.model.constants, LinearConstants)
            ratio = surrogate.smoothness / surrogate.curvatures.max() if is_known else 2
            log_factor = math.log(min(max(ratio, 1), _MAX_SLOWDOWN))
            schedule = schedule._replace(
                log_steps=min(
                    schedule.log_steps + log_factor + math.log(1.25), math.log(MAX_STEPS)
                ),
                log_peak=schedule.log_peak - log_factor,
            )
        time_constant = surrogate.time_constant(schedule)
        rounding = rounding_share(self.model.constants, self.tolerance, time_constant)
        cost = self.cost(sampling).of(size, schedule.steps)
        return Candidate(sampling, size, surrogate, schedule, cost, rounding)

    @functools.cached_property
    def _surrogate(self) -> Callable[[Sampling, int], Surrogate]:
        constants = self.model.constants

        @functools.cache
        def fitted(sampling: Sampling, size: int) -> Surrogate:
            sampler = sampling.build(constants, size)
            surrogate = self.model.surrogate(sampler)
            if not (self.cautious and isinstance(constants, LinearConstants)):
                return surrogate
            from_mean = sampler.second_moments().mean_weight * constants.smoothness
            excess = theory.expected_smoothness(constants, sampler) - from_mean
            return dataclasses.replace(
                surrogate, smoothness=constants.smoothness, excess_smoothness=max(excess, 0)
            )

        return fitted


def _batch_sizes(n: int) -> list[int]:
    """Sizes below n that take, or leave out, a power of two of the rows."""
    powers = [2**power for power in range(n.bit_length() - 1)]
    return sorted({*powers, *(n - left for left in powers if 256 * left >= n)})
