"""The work of `sgdjax plan`."""

import functools
from pathlib import Path

import jax
import pandas as pd

from sgdjax import estimators, planning, theory
from sgdjax._arguments import number, whole_number
from sgdjax._text import shown
from sgdjax.cli import loading, plan_verifying, terminal
from sgdjax.cli.options import DataOptions, PlanOptions, ProblemOptions
from sgdjax.planning.api import constants_for
from sgdjax.planning.plans import checked_tolerance
from sgdjax.planning.rivals import Rival
from sgdjax.planning.rounding import default_float
from sgdjax.problems import LinearProblem

_MEANINGS = {
    "proved": "a theorem guarantees this work, and runs tend to need less",
    "exact": "the mean over infinitely many seeds, computed",
    "measured": "confirmed by runs on seeds that had no part in the tuning",
    "too long to confirm": "from an approximate model alone; a larger --effort may confirm it",
}
_CONSTANTS = {
    "strong_convexity": "strong convexity (mu)",
    "smoothness": "smoothness (L)",
    "mean_smoothness": "mean smoothness of a row",
    "max_smoothness": "largest smoothness of a row",
    "initial_squared_distance": "squared distance at the start",
}


def run_plan(data: DataOptions, problem_options: ProblemOptions, options: PlanOptions) -> None:
    _check(options)
    data, problem_options = loading.or_demonstration(data, problem_options)
    with jax.enable_x64(problem_options.float64 or jax.enable_x64.value):
        problem, _ = loading.announced_problems(data, problem_options)
        terminal.say(
            f"Planning for a tolerance of {options.tolerance:g}, in {default_float().dtype}."
        )
        plan = planning.plan(
            problem,
            options.tolerance,
            minimize=options.minimize.replace("-", "_"),
            importance=options.importance,
            schedule=options.schedule,
            effort=options.effort,
        )
        constants = constants_for(problem)
        _print_constants(constants)
        rivals = _rivals(constants, plan)
        _print_table(rivals, problem.n)
        if plan.seconds is not None:
            terminal.say(f"One run of the plan takes about {plan.seconds:.2g} s on this device.")
        _print_code(plan, problem)
        if options.verify:
            stem = Path(str(data.file)).name.partition(".")[0]
            plan_verifying.verify(constants, rivals, options, stem)


def _check(options: PlanOptions) -> None:
    checked_tolerance(options.tolerance)
    number("--effort", options.effort, allow_zero=True)
    whole_number("--seeds", options.seeds)
    number("--seconds", options.seconds)
    if options.verify and options.out.exists() and not options.out.is_dir():
        raise ValueError(f"--out must be a folder, but {options.out} is a file.")


def _print_constants(constants: theory.Constants) -> None:
    values = {}
    for name, label in _CONSTANTS.items():
        try:
            values[label] = shown(getattr(constants, name))
        except ValueError:
            values[label] = "none"
    values["gradient noise of a row"] = shown(constants.squared_gradient_norms.mean())
    terminal.say("", "Constants:", *(f"  {label:<31}{value}" for label, value in values.items()))


def _rivals(constants: theory.Constants, plan: planning.Plan) -> dict[str, Rival]:
    """The plan among those of the other methods that apply. Says why any other does not."""
    proved = functools.partial(Rival.of_estimator, constants, plan.tolerance)
    makers = {
        "paper's recipe": lambda: Rival.of_plan(planning.recipe(constants, plan.tolerance)),
        "plan": lambda: Rival.of_plan(plan),
        "SAGA": lambda: proved(estimators.saga()),
        "SVRG": lambda: proved(estimators.svrg()),
    }
    rivals = {}
    refusals: dict[str, list[str]] = {}
    for name, make in makers.items():
        try:
            rivals[name] = make()
        except ValueError as error:
            refusals.setdefault(str(error), []).append(name)
    terminal.say(*(f"Left out: {', '.join(names)}. {why}" for why, names in refusals.items()))
    return rivals


def _print_table(rivals: dict[str, Rival], n: int) -> None:
    rows = [
        {
            "method": name,
            "batch size": shown(rival.batch_size),
            "step size": rival.step_size,
            "steps": shown(rival.steps),
            "gradient evaluations": shown(round(rival.work)),
            "passes": shown(rival.work / n, 3),
            "basis": rival.status,
        }
        for name, rival in rivals.items()
    ]
    terminal.table(pd.DataFrame(rows))
    statuses = {rival.status for rival in rivals.values()}
    terminal.say(*(f"{s.capitalize()}: {text}." for s, text in _MEANINGS.items() if s in statuses))


def _print_code(plan: planning.Plan, problem: LinearProblem) -> None:
    terminal.say(f"The plan's sampling is {plan.sampling}; the other methods' is nice.", "")
    model = "svm(X, y, squared=True" if "hinge" in problem.name else f"{problem.name}(X, y"
    terminal.say(
        "# The plan in Optax. With X and y prepared as above:",
        f"# problem = sj.problems.{model}, l2={problem.l2})",
        *["# It needs float64: JAX_ENABLE_X64=1."] * (default_float().bits == 64),
        *plan.code.splitlines(),
    )
