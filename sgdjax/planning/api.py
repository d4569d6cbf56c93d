"""`plan`: its arguments, and the order of its work."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable

import jax
import numpy as np

from sgdjax import samplers, solving, theory
from sgdjax._arguments import number
from sgdjax.exact.expansion import is_quadratic, start_points
from sgdjax.planning.plans import (
    HARMLESS_SHARE,
    Plan,
    Sampling,
    checked_tolerance,
    default_float,
    needed_float,
    recipe,
    rounding_share,
)
from sgdjax.planning.search import Search, StepCost, step_cost
from sgdjax.planning.surrogate import local_model
from sgdjax.planning.validate import Validation
from sgdjax.problems import FunctionProblem, LinearProblem, Problem
from sgdjax.solving.design import blas_on_one_thread
from sgdjax.sweeping import Progress, reporter
from sgdjax.theory.models import LinearConstants, QuadraticConstants


def plan(
    problem: Problem,
    tolerance: float = 1e-3,
    *,
    minimize: str | StepCost = "gradient_evaluations",
    importance: bool = True,
    schedule: bool = True,
    effort: float = 1.0,
    progress: Progress = None,
) -> Plan:
    """Finds how plain SGD reaches `E|x - x*|^2 <= tolerance * |x0 - x*|^2` at the least cost.

    It solves for the optimum, searches a model of SGD near it, and confirms the result: exactly on
    ridge and quadratics, otherwise by short sweeps. If float32 steps would round
    away, the plan is for float64, and says so in `dtype`.

    Args:
        problem: A quadratic, a smooth linear model, or a smooth `from_loss` problem.
        tolerance: The target for `E|x - x*|^2 / |x0 - x*|^2`, below 1.
        minimize: "gradient_evaluations"; "seconds", for which steps are timed on this device; or
            a `StepCost` of your own, in seconds.
        importance: Whether rows may be drawn with unequal probabilities.
        schedule: Whether the step size may change during the run.
        effort: Scales the work allowed for confirming, by default some tens of seconds of one core
            at most. At 0 nothing is confirmed.
        progress: Whether to draw a bar, by default on a terminal; or a function of the fraction.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> random = np.random.default_rng(0)
        >>> X = random.normal(size=(500, 5))
        >>> problem = sj.problems.ridge(X, X.sum(axis=1) + random.normal(size=500))
        >>> plan = sj.plan(problem, tolerance=1e-2)
        >>> plan.status, plan.work < sj.planning.recipe(problem, 1e-2).work / 10
        ('exact', True)
    """
    tolerance, effort = checked_tolerance(tolerance), number("effort", effort, allow_zero=True)
    _require_smooth(problem)
    cost = _cost_of(problem, minimize)
    with reporter(progress, "Planning") as report, blas_on_one_thread():
        report(0.0)
        constants = constants_for(problem)
        _warn_of_a_far_intercept(constants)
        report(0.1)
        has_theory = isinstance(constants, LinearConstants | QuadraticConstants)
        model = local_model(constants)

        def attempt(search: Search, effort: float, report: Callable[[float], None]) -> Plan | None:
            with jax.enable_x64(needed_float(constants, tolerance, time_constant=1) == "float64"):
                candidate = search.best(lambda done: report(0.1 + 0.2 * done))
            time_constant = candidate.surrogate.time_constant(candidate.schedule)
            with jax.enable_x64(needed_float(constants, tolerance, time_constant) == "float64"):
                return Validation(
                    model, candidate, tolerance, effort, lambda done: report(0.3 + 0.7 * done)
                ).plan()

        search = Search(model, tolerance, cost, importance and has_theory, decay=schedule)
        found = attempt(search, effort, report)
        if found and found.status == "too long to confirm" and not is_quadratic(problem):
            found = attempt(dataclasses.replace(search, cautious=True), 0, lambda done: None)
        plans = [*filter(None, [found, _proved(constants, tolerance) if has_theory else None])]
        report(1.0)
    if not plans:
        raise ValueError(
            "No run that was tried reached the tolerance, and no theorem applies. SGD may head for "
            "another minimum than sj.solve's. Tune with sj.sweep."
        )

    def total_cost(plan: Plan) -> float:
        with jax.enable_x64(plan.dtype == "float64"):
            return cost(plan.sampling).of(plan.batch_size, plan.steps)

    best = min(plans, key=total_cost)
    is_timed = minimize != "gradient_evaluations"
    return dataclasses.replace(best, seconds=total_cost(best)) if is_timed else best


def constants_for(problem: Problem) -> theory.Constants:
    """The constants of a problem that has an optimum, away from its start."""
    solution = solving.solve(problem)
    if not solution.converged:
        raise ValueError(f"A plan needs the optimum, and there is none. {solution.message}")
    constants = theory.constants(problem, optimum=solution.params)
    if constants.initial_squared_distance == 0:
        raise ValueError("The start is the optimum, so there is nothing to plan. Change init=.")
    return constants


def _require_smooth(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            "plan takes a problem, such as sj.problems.logistic(X, y), but got a "
            f"{type(problem).__name__}."
        )
    has_kinks = isinstance(problem, LinearProblem) and problem.prediction_loss.curvature is None
    if has_kinks or problem.has_prox:
        raise ValueError(
            f"A plan needs a smooth objective, and this {problem.name} problem is nonsmooth. "
            "Use the squared hinge and no l1, penalty or constraint, or tune with sj.tune."
        )
    if problem.mixes_examples or isinstance(problem, FunctionProblem):
        raise ValueError(
            "A plan needs a loss for each example on its own, which from_model and from_function "
            "do not give. Use from_loss, or tune with sj.sweep."
        )


def _cost_of(problem: Problem, minimize: str | StepCost) -> Callable[[Sampling], StepCost]:
    if isinstance(minimize, StepCost):
        for name, value in minimize._asdict().items():
            number(name, value, allow_zero=True)
        number("The cost of a step with one example", minimize.of(1, 1))
        return lambda sampling: minimize
    if minimize == "gradient_evaluations":
        return lambda sampling: StepCost(per_step=0.0, per_example=1.0)
    if minimize != "seconds":
        raise ValueError(
            f"minimize must be 'gradient_evaluations', 'seconds' or a StepCost, not {minimize!r}."
        )

    @functools.cache
    def timed(factory: str, is_weighted: bool, dtype: str) -> StepCost:
        scores = {"importance": range(problem.n, 2 * problem.n)} if is_weighted else {}
        return step_cost(problem, functools.partial(getattr(samplers, factory), **scores))

    return lambda sampling: timed(sampling.factory, sampling.by is not None, default_float())


def _proved(constants: theory.Constants, tolerance: float) -> Plan | None:
    """The paper's recipe, where it applies and its steps do not round away."""
    with contextlib.suppress(ValueError):  # The theorem needs strong convexity everywhere.
        proved = recipe(constants, tolerance)
        time_constant = proved.steps / math.log(2 / tolerance)
        if rounding_share(constants, tolerance, time_constant) <= HARMLESS_SHARE:
            return proved
    return None


def _warn_of_a_far_intercept(constants: theory.Constants) -> None:
    problem = constants.problem
    if not (isinstance(problem, LinearProblem) and problem.intercept and problem.classes is None):
        return
    gaps = start_points(problem)[:, -1] - constants.optimum[-1]
    share = np.mean(np.square(gaps)) / constants.initial_squared_distance
    if share > 0.99:
        warnings.warn(
            f"The intercept makes up {share:.2%} of the squared distance from the start to the "
            "optimum. The tolerance is relative to that distance, so this plan is mostly about the "
            "intercept. To plan for the weights, centre X and y.",
            stacklevel=3,
        )
