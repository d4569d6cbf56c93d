"""`sgdjax plan`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from sgdjax import estimators, planning, theory
from sgdjax._arguments import number, whole_number
from sgdjax._text import counted, shown
from sgdjax.cli import folder, terminal
from sgdjax.cli.data import load_problem, precision
from sgdjax.cli.options import DataOptions, PlanOptions, ProblemOptions
from sgdjax.cli.report import rendered
from sgdjax.planning import Measured, Measurer, Plan, checked_tolerance, constants_for
from sgdjax.plots.predictions import forecasts
from sgdjax.problems.identity import data_fingerprint
from sgdjax.results.intervals import margin
from sgdjax.results.storage import write_atomically

_MEANINGS = {
    "proved": "a theorem guarantees this work, and runs tend to need less",
    "exact": "the mean over infinitely many seeds, computed",
    "measured": "confirmed by runs on seeds that had no part in the tuning",
    "too long to confirm": "from an approximate model alone; a larger --effort may confirm it",
}
_UPPER_BOUNDS = {name: f"{name} at most" for name in ("steps", "gradient evaluations", "passes")}
_CONSTANTS = {
    "strong_convexity": "strong convexity (mu)",
    "smoothness": "smoothness (L)",
    "mean_smoothness": "mean smoothness of a row",
    "max_smoothness": "largest smoothness of a row",
    "initial_squared_distance": "squared distance at the start",
}


def run_plan(
    file: str | None,
    data_options: DataOptions,
    problem_options: ProblemOptions,
    options: PlanOptions,
) -> None:
    _check(options)
    with precision(problem_options):
        data, problem, *_ = load_problem(file, data_options, problem_options)
        terminal.say(f"Planning for a tolerance of {options.tolerance:g}.")
        plan = planning.plan(
            problem,
            options.tolerance,
            minimize=options.minimize.replace("-", "_"),
            importance=options.importance,
            schedule=options.schedule,
            effort=options.effort,
            progress=terminal.progress(),
        )
        constants = constants_for(problem)
        _print_constants(constants)
        plans = _with_proved_plans(constants, plan)
        _print_tables(plans, problem.n)
        _print_code(plan, problem, problem_options.delta)
        if options.verify:
            with jax.enable_x64(any(one.dtype == "float64" for one in plans.values())):
                _verify(constants, plans, options, data.name)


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


def _with_proved_plans(constants: theory.Constants, plan: Plan) -> dict[str, Plan]:
    """The plan, and those that the theorems give. Prints why any of those does not apply."""
    proved = functools.partial(planning.recipe, constants, plan.tolerance)
    makers: dict[str, Callable[[], Plan]] = {
        "plan": lambda: plan,
        "paper's recipe": proved,
        "SAGA": lambda: proved(estimator=estimators.saga()),
        "SVRG": lambda: proved(estimator=estimators.svrg()),
    }
    plans = {}
    refusals: dict[str, list[str]] = {}
    for name, make in makers.items():
        try:
            plans[name] = make()
        except ValueError as error:
            refusals.setdefault(str(error), []).append(name)
    terminal.say(*(f"Left out: {', '.join(names)}. {why}" for why, names in refusals.items()))
    return plans


def _print_tables(plans: dict[str, Plan], n: int) -> None:
    """The plan, and apart from it the bounds, which are of another kind."""
    table = pd.DataFrame(
        {
            "method": name,
            "batch size": shown(plan.batch_size),
            "step size": plan.step_size_text,
            "steps": shown(plan.steps),
            "gradient evaluations": shown(round(plan.work)),
            "passes": shown(plan.work / n, 3),
        }
        for name, plan in plans.items()
    )
    plan = plans["plan"]
    terminal.say("", "SGD, tuned for this problem:")
    terminal.table(table[:1].assign(basis=plan.status))
    terminal.say(f"{plan.status.capitalize()}: {_MEANINGS[plan.status]}.")
    terminal.say(f"Its sampling is {plan.sampling}, and it runs in {plan.dtype}.")
    if plan.seconds is not None:
        terminal.say(f"One run takes about {plan.seconds:.2g} s on this device.")
    if len(table) > 1:
        terminal.say("", "Worst-case guarantees, with nice sampling and untuned step sizes:")
        terminal.table(table[1:].rename(columns=lambda name: _UPPER_BOUNDS.get(name, name)))
        terminal.paragraphs(
            "These bounds are often far above what tuned runs need, so they do not show that the "
            "plan beats SAGA or SVRG. To tune all alike, give the same data to `sgdjax tune "
            "--optimizer sgd --estimator minibatch,saga,svrg`."
        )


def _print_code(plan: Plan, problem: Any, delta: float | None) -> None:
    model = "svm" if "hinge" in problem.name else problem.name
    centred = {"ridge": "y - y.mean()", "huber": "y - np.median(y)"} if problem.intercept else {}
    arguments = ["X", centred.get(model, "y"), f"l2={float(np.max(problem.l2))}"]
    if problem.nonconvex is not None:
        arguments.append(f"nonconvex={float(np.max(problem.nonconvex))}")
    if delta is not None:
        arguments.append(f"delta={delta}")
    if model == "svm":
        arguments.append("squared=True")
    if problem.intercept:
        arguments.append("intercept=True")
    terminal.say(
        "",
        "# The plan in Optax. With X and y prepared as above:",
        f"# problem = sj.problems.{model}({', '.join(arguments)})",
        *plan.code.splitlines(),
    )


def _verify(
    constants: theory.Constants, plans: dict[str, Plan], options: PlanOptions, data_name: str
) -> None:
    """Runs each method until it reaches the tolerance, its prediction ends or its time is up."""
    problem, start = constants.problem, constants.initial_squared_distance
    options.out.mkdir(parents=True, exist_ok=True)
    runs, max_steps, seconds = {}, {}, 0.0
    for name, plan in plans.items():
        runs[name] = Measurer(
            problem, {**plan.arguments, "seeds": options.seeds}, options.tolerance
        )
        per_step = runs[name].seconds_per_step(plan.steps)
        max_steps[name] = min(plan.steps, math.ceil(options.seconds / per_step))
        seconds += max_steps[name] * per_step
    seeds = counted(options.seeds, "seed")
    terminal.say("", f"Verifying on {seeds} takes up to about {math.ceil(seconds):,} s.")

    measured = {}
    for name, plan in plans.items():
        first = math.ceil(plans["plan"].work / plan.batch_size)
        measured[name] = runs[name].until_crossing(first, max_steps[name])
    terminal.table(pd.DataFrame([_row(name, plans[name], measured[name]) for name in plans]))
    terminal.say("Measured work: where the mean over seeds first reaches the tolerance.")
    if len(plans) > 1:
        terminal.say("Only the plan is tuned. The others run at their theorems' safe step sizes.")
    for name, one in measured.items():
        if one.crossing is None and max_steps[name] < plans[name].steps:
            terminal.say(f"Time ran out for {name}. A larger --seconds runs it further.")
        elif one.crossing is None and name == "plan":
            terminal.say(
                "A plan ends at the tolerance, so the mean of a few seeds can end just above it. "
                "Read its error with the 95% interval, which more --seeds narrow."
            )

    labels = {name: name if name == "plan" else f"{name}, untuned" for name in plans}
    predicted = {
        labels[name]: (plan.forecast.steps * plan.work / plan.steps, start * plan.forecast.errors)
        for name, plan in plans.items()
    }
    results = {labels[name]: one.result for name, one in measured.items()}
    ax = forecasts(results, predicted, options.tolerance * start)
    # Named after what it shows, so that it replaces no other plot.
    settings = [data_fingerprint(problem), problem.name, plans["plan"].dtype, repr(options)]
    path = options.out / f"plan-{folder.unique_name(data_name, settings)}.{options.format}"
    write_atomically(path, rendered(ax, options.format))
    terminal.say(f"The plot is {path}.")


def _row(name: str, plan: Plan, measured: Measured) -> dict[str, str]:
    distances = measured.result["squared_distance"].values
    error, crossing = f"{measured.errors[-1]:.3g}", measured.crossing
    if len(distances) > 1 and math.isfinite(measured.errors[-1]):
        error += f" +/- {margin(distances[:, -1]) / distances[:, 0].mean():.2g}"
    last = shown(round(measured.work[-1]))
    return {
        "method": name,
        "predicted work": ("at most " if plan.status == "proved" else "") + shown(round(plan.work)),
        "measured work": f"over {last}" if crossing is None else shown(round(crossing)),
        "work run": last,
        "error there": error,
    }
