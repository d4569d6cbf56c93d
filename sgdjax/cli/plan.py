"""`sgdjax plan`."""

import functools
import math

import numpy as np
import pandas as pd

from sgdjax import estimators, planning, theory
from sgdjax._arguments import number, whole_number
from sgdjax._text import counted, shown
from sgdjax.cli import folder, terminal
from sgdjax.cli.data import load_problem, precision
from sgdjax.cli.options import DataOptions, PlanOptions, ProblemOptions
from sgdjax.cli.report import rendered
from sgdjax.planning.api import constants_for
from sgdjax.planning.plans import checked_tolerance
from sgdjax.planning.rivals import Rival
from sgdjax.planning.rounding import default_float
from sgdjax.planning.verifying import Measured, Runs
from sgdjax.plots.predictions import forecasts
from sgdjax.problems import LinearProblem
from sgdjax.problems.identity import data_fingerprint
from sgdjax.results.intervals import margin
from sgdjax.results.storage import write_atomically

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


def run_plan(
    data_options: DataOptions, problem_options: ProblemOptions, options: PlanOptions
) -> None:
    _check(options)
    with precision(problem_options):
        data, problem, _ = load_problem(data_options, problem_options)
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
            _verify(constants, rivals, options, data.name)


def _check(options: PlanOptions) -> None:
    checked_tolerance(options.tolerance)
    number("--effort", options.effort, allow_zero=True)
    whole_number("--seeds", options.seeds)
    number("--seconds", options.seconds)
    if options.verify:
        folder.require_folder(options.out)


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
    intercept = ", intercept=True" if problem.intercept else ""
    terminal.say(
        "# The plan in Optax. With X and y prepared as above:",
        f"# problem = sj.problems.{model}, l2={float(np.max(problem.l2))}{intercept})",
        *["# It needs float64: JAX_ENABLE_X64=1."] * (default_float().bits == 64),
        *plan.code.splitlines(),
    )


def _verify(
    constants: theory.Constants, rivals: dict[str, Rival], options: PlanOptions, data_name: str
) -> None:
    """Runs each method until it reaches the tolerance, its prediction ends or its time is up."""
    problem, start = constants.problem, constants.initial_squared_distance
    options.out.mkdir(parents=True, exist_ok=True)
    runs, most_steps, seconds = {}, {}, 0.0
    for name, rival in rivals.items():
        runs[name] = Runs(problem, {**rival.arguments, "seeds": options.seeds}, options.tolerance)
        per_step = runs[name].seconds_per_step(rival.steps)
        most_steps[name] = min(rival.steps, math.ceil(options.seconds / per_step))
        seconds += most_steps[name] * per_step
    seeds = counted(options.seeds, "seed")
    terminal.say("", f"Verifying on {seeds} takes up to about {math.ceil(seconds):,} s.")

    measured = {}
    for name, rival in rivals.items():
        first = math.ceil(rivals["plan"].work / rival.batch_size)
        measured[name] = runs[name].until_crossing(first, most_steps[name])
    terminal.table(pd.DataFrame([_row(name, rivals[name], measured[name]) for name in rivals]))
    terminal.say("Measured work: where the mean over seeds first reaches the tolerance.")
    for name, one in measured.items():
        if one.crossing is None and most_steps[name] < rivals[name].steps:
            terminal.say(f"Time ran out for {name}. A larger --seconds runs it further.")
        elif one.crossing is None and name == "plan":
            terminal.say(
                "A plan ends at the tolerance, so the mean of a few seeds can end just above it. "
                "Read its error with the 95% interval, which more --seeds narrow."
            )

    predicted = {name: (r.forecast[0], start * r.forecast[1]) for name, r in rivals.items()}
    results = {name: one.result for name, one in measured.items()}
    ax = forecasts(results, predicted, options.tolerance * start)
    # Named after what it shows, so that it replaces no other plot.
    settings = [data_fingerprint(problem), problem.name, str(default_float().dtype), repr(options)]
    path = options.out / f"plan-{folder.unique_name(data_name, settings)}.{options.format}"
    write_atomically(path, rendered(ax, options.format))
    terminal.say(f"The plot is {path}.")


def _row(name: str, rival: Rival, measured: Measured) -> dict[str, str]:
    distances = measured.result["squared_distance"].values
    error, crossing = f"{measured.errors[-1]:.3g}", measured.crossing
    if len(distances) > 1 and math.isfinite(measured.errors[-1]):
        error += f" +/- {margin(distances[:, -1]) / distances[:, 0].mean():.2g}"
    last = shown(round(measured.work[-1]))
    return {
        "method": name,
        "predicted work": shown(round(rival.work)),
        "measured work": f"over {last}" if crossing is None else shown(round(crossing)),
        "work run": last,
        "error there": error,
    }
