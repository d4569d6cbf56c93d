"""What a plan is, and the plan that the theorems give."""

import dataclasses
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from sgdjax import samplers, theory
from sgdjax._arguments import number
from sgdjax._text import counted
from sgdjax.planning.schedules import DecaySchedule
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler
from sgdjax.theory.base import flatten

Status: TypeAlias = Literal["proved", "exact", "measured", "too long to confirm"]
FORECAST_POINTS = 100
#: The share of the tolerance that rounding can take unnoticed.
HARMLESS_SHARE = 0.02
#: The usual rounding error of a number, over the number times the float's epsilon.
_USUAL_ERROR = 0.25


class Sampling(NamedTuple):
    """The name of a factory in `sj.samplers`, and any arguments of `sj.theory.importance`."""

    factory: str = "nice"
    by: str | None = None
    mix: float = 0.5

    def build(self, constants: theory.Constants, batch_size: int) -> Sampler:
        factory = getattr(samplers, self.factory)
        if self.by is None:
            return factory(constants.n, batch_size)
        scores = theory.importance(constants, by=self.by, mix=self.mix)
        return factory(constants.n, batch_size, importance=scores)

    def variance(self, n: int, batch_size: int) -> float:
        """Of a batch's gradient, over that of one row's. Not for independent sampling."""
        return 1 - getattr(samplers, self.factory)(n, batch_size).second_moments().mean_weight

    def __str__(self) -> str:
        by = "smoothness and noise" if self.by == "both" else self.by
        return f"{self.factory} by {by}" if by else self.factory


#: Each keeps a share that bounds the rows' weights, since the noise is only that at the optimum.
BY_IMPORTANCE = (
    Sampling("replacement", "both", 0.4),
    Sampling("replacement", "noise", 0.8),
    Sampling("replacement", "smoothness", 0.8),
)


class Forecast(NamedTuple):
    """The mean squared distance over the start's that is expected at some steps."""

    steps: np.ndarray
    errors: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Settings with which plain SGD reaches `E|x - x*|^2 <= tolerance * |x0 - x*|^2`.

    Attributes:
        sampler: A built sampler.
        learning_rate: A number or a schedule.
        steps: The length of the run.
        tolerance: What was asked for.
        status: How that is known. "proved": by Theorem 3.1. "exact": by the exact dynamics of a
            quadratic. "measured": by runs on seeds that had no part in the tuning. "too long to
            confirm": by an approximate model alone.
        error: The mean squared distance at the end over the start's, known in the same way.
        forecast: The same along the run: the bound, the exact curve, or else the model's.
        sampling: How the sampler was built.
        seconds: The expected time of one run, if time was minimised.
    """

    sampler: Sampler
    learning_rate: float | DecaySchedule
    steps: int
    tolerance: float
    status: Status
    error: float
    forecast: Forecast
    sampling: Sampling
    seconds: float | None = None

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def work(self) -> int:
        """The expected number of gradient evaluations."""
        return self.batch_size * self.steps

    @property
    def arguments(self) -> dict[str, Any]:
        """For `sj.sweep(problem, **plan.arguments, seeds=...)`."""
        names = "sampler", "batch_size", "learning_rate", "steps"
        return {name: getattr(self, name) for name in names}

    @property
    def code(self) -> str:
        """Python that runs the plan with Optax, given `problem`."""
        return optax_loop(self.sampling, self.batch_size, self.learning_rate, self.steps)

    def __repr__(self) -> str:
        return (
            f"<Plan: {counted(self.steps, 'step')} at batch size {self.batch_size:,}, "
            f"{self.sampling}, step size {in_brief(self.learning_rate, self.steps)}; "
            f"error {self.error:.3g}, {self.status}>"
        )


def recipe(problem: Problem | theory.Constants, tolerance: float = 1e-3) -> Plan:
    """The plan of Gower et al.: uniform batches of the optimal size, and Theorem 3.1's step size.

    Its steps are those of the bound, and runs tend to reach the tolerance well before their end.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
        >>> sj.planning.recipe(problem, 1e-3).work
        132
    """
    tolerance = checked_tolerance(tolerance)
    constants = problem if isinstance(problem, theory.Constants) else theory.constants(problem)
    size = theory.optimal_batch_size(constants, samplers.nice, tolerance)
    sampler = samplers.nice(constants.n, size)
    rate = theory.step_size(constants, sampler, tolerance)
    steps = theory.iterations(constants, sampler, tolerance)
    at = np.unique(np.linspace(0, float(steps), FORECAST_POINTS + 1).round())
    errors = theory.bound(constants, sampler, rate, at) / constants.initial_squared_distance
    forecast = Forecast(at, errors)
    return Plan(sampler, rate, steps, tolerance, "proved", float(errors[-1]), forecast, Sampling())


def checked_tolerance(tolerance: float) -> float:
    tolerance = number("tolerance", tolerance)
    if tolerance >= 1:
        raise ValueError(
            f"tolerance is a share of the starting error, so {tolerance:g} is met before the first "
            "step. Use one below 1, such as 1e-3."
        )
    return tolerance


_IMPORTS = "import jax\nimport jax.numpy as jnp\nimport optax\nimport sgdjax as sj\n\n"
_DECAY = """\
def learning_rate(count):
    t = jnp.maximum(count - {0.hold}, 0)
    return {0.peak} * (1 - {0.taper} * jnp.minimum(t / {0.span}, 1)) / (1 + {0.slope} * t)
"""
_LOOP = """
optimizer = optax.sgd(learning_rate)
{sampler}
steps = {steps:_}

@jax.jit
def train(problem, sampler, key):
    def objective(params, batch):
        losses, _ = problem.losses(params, None, problem.take(batch.indices), key, True)
        return batch.weights @ losses + batch.weights.sum() * problem.regularizer(params)

    def step(count, carry):
        params, state = carry
        grad = jax.grad(objective)(params, sampler.draw(key, count))
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(params, updates), state

    params, _ = problem.initial(key)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

params = train(problem.on_device(), sampler, jax.random.key(0))
"""


def optax_loop(
    sampling: Sampling, batch_size: int, learning_rate: float | DecaySchedule, steps: int
) -> str:
    """A whole training loop, which leaves its result in `params`."""
    sampler = f"sampler = sj.samplers.{sampling.factory}(problem.n, {batch_size}"
    if sampling.by:
        chosen = f'sj.theory.constants(problem), by="{sampling.by}", mix={sampling.mix}'
        sampler = f"scores = sj.theory.importance({chosen})\n{sampler}, importance=scores"
    rate = _DECAY if callable(learning_rate) else "learning_rate = {0}\n"
    return _IMPORTS + rate.format(learning_rate) + _LOOP.format(sampler=f"{sampler})", steps=steps)


def in_brief(learning_rate: float | DecaySchedule, steps: int) -> str:
    """A step size, or a schedule's first and last."""
    if callable(learning_rate):
        return f"{learning_rate.peak:.3g} to {float(learning_rate(steps - 1)):.3g}"
    return f"{learning_rate:.3g}"


def default_float() -> np.finfo:
    return np.finfo(jax.dtypes.canonicalize_dtype(float))


def rounding_share(constants: theory.Constants, tolerance: float, memory: float) -> float:
    """The share of the tolerance that may go to rounding, if a push lasts for `memory` steps.

    What rounds away in one step tends to do so in the next, so it adds up as a steady push does.
    """
    push = _USUAL_ERROR * float(default_float().eps) * np.linalg.norm(flatten(constants.optimum))
    return float((push * memory) ** 2 / (tolerance * constants.initial_squared_distance))
