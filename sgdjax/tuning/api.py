"""`tune`: its arguments, and what those mean."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Never

import numpy as np
import optax

from sgdjax._arguments import number
from sgdjax.optim import rate_argument, sgd
from sgdjax.optim.factories import as_transform
from sgdjax.results.comparisons import HELD_OUT
from sgdjax.results.goals import Goal
from sgdjax.samplers import nice
from sgdjax.sweeping import running
from sgdjax.sweeping.api import by_method, checked_sweep, refuse_unknown
from sgdjax.sweeping.axes import has_argument, takes_batch_size
from sgdjax.sweeping.grid import Sweep, check_values
from sgdjax.sweeping.measuring import FROM_OPTIMUM, Optimum, Request
from sgdjax.sweeping.problem_factories import (
    ProblemOrFactory,
    problem_at,
    problem_axes,
    remembering,
)
from sgdjax.sweeping.study import Study
from sgdjax.tuning.contenders import first_sizes
from sgdjax.tuning.ranges import ANY_STEP_SIZE, Range
from sgdjax.tuning.scoring import Scorer
from sgdjax.tuning.waves import Entrant, Tuning, all_batch_sizes

#: The default length of a run, and its cap when there is a target.
_PASSES, _MOST_PASSES = 20, 100
#: Under early stopping every race takes all records, so by default there are fewer.
_RECORDS_TO_STOP_AT = 20
#: The default budget in runs: for one setting, without a target and with one; and for each other.
_BUDGET, _BUDGET_WITH_TARGET, _BUDGET_PER_SETTING = 46, 36, 40
_LEAST_BUDGET = 24
_SHARED_ONLY = ("metrics", "test", "validation", "dtype", "memory", "layout")
_OWN_ARGUMENTS = (
    *("metric", "maximize", "target", "minimize", "early_stopping"),
    *("budget", "progress", "checkpoint"),
)


def tune(
    problem: ProblemOrFactory,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    metric: Any = None,
    maximize: bool | None = None,
    target: float | None = None,
    minimize: str = "gradient_evaluations",
    validation: Any = None,
    early_stopping: bool = False,
    budget: float | None = None,
    optimizer: Any = None,
    sampler: Any = None,
    estimator: Any = None,
    batch_size: float | Sequence[float] | None = None,
    learning_rate: Range | float | str | optax.Schedule | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    schedule: Callable[..., optax.Schedule] | None = None,
    tolerance: float | None = None,
    constants: Any = None,
    seeds: int | Sequence[int] = 32,
    epochs: float | None = None,
    steps: int | None = None,
    passes: float | None = None,
    records: int | Sequence[float] | None = None,
    spacing: str | None = None,
    metrics: Any = None,
    test: Any = None,
    bounds: bool | None = None,
    keep_params: bool = True,
    dtype: Any = None,
    progress: running.Progress = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: float | None = None,
    layout: str | None = None,
    **misspelt: Never,
) -> Any:
    """Finds each method's best settings at each batch size, and runs them on fresh seeds.

    The step size is searched at any scale unless it is given, and so is every setting that is
    given as `sj.between(low, high)`. Candidates race on shared seeds, none of which is in `seeds`.
    The arguments that are not listed here are those of `sj.sweep`, where None means its default.

    Args:
        problem: What to minimise, or a function that builds it from some of the `hyperparameters`.
        methods: As in `sj.compare`: for each name, that method's own arguments. See `sj.recipes`.
        metric: What to tune for: a name that `sj.sweep` knows, or `{"name": function}`. By default
            `validation_loss`, or else `suboptimality`, or else `loss`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
            It must be given for a function that would otherwise get worse as the loss falls.
        target: Tunes for the least work until the mean over seeds is at this value, in place of
            the best value at the end. The length is then only a cap, by default of 100 passes.
            A `schedule` is fitted to the shortest run that ends at the target.
        minimize: What counts as work to the target: "gradient_evaluations", or "seconds" here.
        validation: Held-out data that choose the settings, as a problem or as `(X, y)`.
        early_stopping: Whether each run is scored at its best record on the validation data, and
            returns the parameters that it had there.
        budget: The work of the search for each method and batch size, in runs as long as the
            winner's. By default 46, or 36 with a target, and 40 more for each further setting.
        batch_size: By default those of 1, 4, 16 and so on that could win. With a target, all of
            them until well past the critical batch size.
        seeds: A count or a list, for the winners' runs.
        passes: The length, unless `epochs` or `steps` is given: 20 by default.
        checkpoint: A folder that keeps every race, so that no later call runs one again.

    Returns:
        The winners' runs: a Dataset as from `sj.sweep`, or with `methods` a DataTree as from
        `sj.compare`. The winning settings are coordinates along `batch_size`, `outcome` says how
        each search ended, and `search_gradient_evaluations` is the work that it took.
        `sj.tuning.trials` gives all that was tried.

    Example:
        >>> import numpy as np, sgdjax as sj
        >>> X = np.random.default_rng(0).normal(size=(200, 5))
        >>> problem = sj.problems.ridge(1000 * X, X[:, 0])
        >>> result = sj.tune(problem, batch_size=200, steps=10, seeds=2)
        >>> f"{float(result['learning_rate']):.0e}"
        '1e-06'
    """
    given = dict(locals())
    refuse_unknown(misspelt, tune)
    if budget is not None and number("budget", budget) < _LEAST_BUDGET:
        raise ValueError(f"A search needs a budget of {_LEAST_BUDGET} runs or more, not {budget}.")
    left_out = "problem", "methods", "misspelt", *_OWN_ARGUMENTS
    shared = {name: x for name, x in given.items() if x is not None and name not in left_out}
    problem = remembering(problem)
    shared |= _measuring(problem, shared, metric)
    if early_stopping and target is None:
        shared.setdefault("records", _RECORDS_TO_STOP_AT)

    def checked(own: Mapping[str, Any], arguments: dict[str, Any]) -> Entrant:
        refuse_unknown(own, tune)
        if name := min(own.keys() & {*_SHARED_ONLY, *_OWN_ARGUMENTS}, default=""):
            raise ValueError(f"All methods share their {name}, so pass it to sj.tune itself.")
        return _entrant(problem, arguments, has_target=target is not None)

    if methods is None:
        found = {"": checked({}, shared)}
    else:
        found = by_method(problem, methods, shared, checked)
    if budget is None:
        further = max(max(len(method.ranges) for method in found.values()) - 1, 0)
        budget = _BUDGET if target is None else _BUDGET_WITH_TARGET
        budget += _BUDGET_PER_SETTING * further

    with Study() as study, running.reporter(progress, "Tuning") as report:
        sweep = next(iter(found.values())).sweep
        optimum = study.optimum(sweep)
        scorer = _scorer(sweep, optimum, metric, maximize, target)
        scorer = _stopping_early(_minimizing(scorer, minimize), early_stopping, sweep)
        store = None if checkpoint is None else study.store(checkpoint)
        result = Tuning(found, scorer, budget, optimum, study, store, report).result()
        report(1.0)
    return result


def _entrant(problem: ProblemOrFactory, given: dict[str, Any], has_target: bool) -> Entrant:
    arguments, hyperparameters = dict(given), given.get("hyperparameters") or {}
    settings = {"learning_rate": _step_sizes(given), **_as_dict(hyperparameters)}
    ranges = {name: one for name, one in settings.items() if isinstance(one, Range)}
    for name, one in given.items():
        if isinstance(one, Range) and name != "learning_rate":
            raise ValueError(
                f"{name} cannot be a range. sj.between is for learning_rate, and for the "
                "floats in hyperparameters={...}."
            )
    if has_target and given.keys() & {"records", "spacing"}:
        raise ValueError(
            "With a target, the length of the runs is not known beforehand. "
            "Leave out records and spacing."
        )
    if all(given.get(unit) is None for unit in ("epochs", "steps", "passes")):
        # A schedule needs its number of steps, which a budget of work may leave open.
        unit = "epochs" if given.get("schedule") else "passes"
        arguments[unit] = _MOST_PASSES if has_target else _PASSES
    stand_ins = _with_stand_ins(settings)
    arguments |= {"learning_rate": stand_ins.pop("learning_rate"), "hyperparameters": stand_ins}

    sizes = "given"
    if given.get("batch_size") is None and takes_batch_size(given.get("sampler", nice)):
        # At equal steps, batch sizes do unequal work, and so are not rivals.
        sizes = "studied" if has_target or given.get("steps") else "chosen"
        possible = all_batch_sizes(problem_at(problem, stand_ins))
        arguments["batch_size"] = possible[:4] if sizes == "studied" else first_sizes(possible)

    sweep = checked_sweep(problem, **arguments)
    for axis in [*sweep.axes[1:], *problem_axes(problem, stand_ins)]:
        if axis.is_dimension:
            raise ValueError(
                f"sj.tune takes no grid, but {axis.name} is a list. Give one value, or "
                "sj.between(low, high), or a method for each choice. sj.sweep runs a grid."
            )
    for name, one in ranges.items():
        if name in sweep.problem_settings:
            for end in (one.low, one.high):
                problem_at(problem, stand_ins | {name: end})
        else:
            job = sweep.jobs[0]
            points = {other: values.repeat(2) for other, values in job.points.items()}
            check_values(job.factory, points | {name: np.array([one.low, one.high])})
    return Entrant(sweep, ranges, sizes)


def _as_dict(hyperparameters: Any) -> Mapping[str, Any]:
    if not isinstance(hyperparameters, Mapping):
        raise ValueError(f"hyperparameters must be a dict, not {hyperparameters!r}.")
    return hyperparameters


def _with_stand_ins(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The middle of each range, in its place."""
    return {
        name: one.value(sum(one.ends) / 2) if isinstance(one, Range) else one
        for name, one in settings.items()
    }


def _step_sizes(given: dict[str, Any]) -> Any:
    """The range to search, or else whatever the user fixed."""
    rate, optimizer = given.get("learning_rate"), as_transform(given.get("optimizer", sgd))
    if isinstance(rate, Range):
        if rate.low <= 0:
            raise ValueError(
                f"Step sizes must be positive, but their range begins at {rate.low:g}."
            )
        return dataclasses.replace(rate, scale="log")
    is_factory = callable(optimizer) and not isinstance(optimizer, optax.GradientTransformation)
    is_searched = rate is None and is_factory and rate_argument(optimizer).is_accepted
    return ANY_STEP_SIZE if is_searched else rate


def _measuring(problem: ProblemOrFactory, given: dict[str, Any], metric: Any) -> dict[str, Any]:
    """The held-out data, and `metrics`: those asked for, the tuned one, and the loss for ties."""
    settings, metrics = _as_dict(given.get("hyperparameters", {})), given.get("metrics")
    built = problem_at(problem, _with_stand_ins(settings))
    request = Request.of(built, metrics, test=given.get("test"), validation=given.get("validation"))
    if metric is None and "validation" in request.held_out:
        metric = "validation_loss"
    names = list(request.names)
    searched = [x for x in settings if isinstance(settings[x], Range) and has_argument(problem, x)]
    if searched:
        if metric is None:
            raise ValueError(
                f"{searched[0]} changes the problem itself, so the training loss cannot choose "
                "it. Pass validation=(X, y), or name a metric."
            )
        if name := next((x for x in FROM_OPTIMUM if x == metric or x in (metrics or ())), ""):
            raise ValueError(f"There is no {name}, since the optimum moves with {searched[0]}.")
        names = [name for name in names if name not in FROM_OPTIMUM]
    missing = [x for x in (metric, "loss") if x and x not in [*names, *request.functions]]
    if missing or searched:
        metrics = [*names, request.functions, *missing]
    return {"metrics": metrics} | (request.held_out if built is problem else {})


def _minimizing(scorer: Scorer, work: str) -> Scorer:
    if work not in ("gradient_evaluations", "seconds"):
        raise ValueError(f"minimize must be 'gradient_evaluations' or 'seconds', not {work!r}.")
    if work != "seconds":
        return scorer
    if scorer.target is None:
        raise ValueError("minimize='seconds' needs a target, for the runs to be timed to.")
    return dataclasses.replace(scorer, goal=dataclasses.replace(scorer.goal, unit=work))


def _stopping_early(scorer: Scorer, is_asked: bool, sweep: Sweep) -> Scorer:
    if "validation" in sweep.request.held_out and scorer.goal.metric in HELD_OUT:
        raise ValueError(
            f"With validation data, the test data must choose nothing. Tune for "
            f"{scorer.goal.metric.replace('test', 'validation')}."
        )
    is_validated = scorer.goal.metric in ("validation_loss", "validation_accuracy")
    if is_asked and not (is_validated or scorer.goal.metric in sweep.request.functions):
        raise ValueError(
            "early_stopping needs validation=(X, y), and a metric on those data or of your own."
        )
    return dataclasses.replace(scorer, stops_early=bool(is_asked))


def _scorer(
    sweep: Sweep, optimum: Optimum, metric: Any, maximize: bool | None, target: float | None
) -> Scorer:
    names = sweep.request.given(optimum).names
    if metric is None:
        metric = next(x for x in ("validation_loss", "suboptimality", "loss") if x in names)
    elif not isinstance(metric, str):
        found = list(metric) if isinstance(metric, Mapping) else [getattr(metric, "__name__", "")]
        metric = found[0] if len(found) == 1 else None
    if metric not in (*names, *sweep.request.functions):
        raise ValueError(optimum.note or "metric must be one name, or {'name': function}.")
    offset = optimum.loss if metric == "suboptimality" else 0.0
    is_sign_assumed = maximize is None and metric in sweep.request.functions
    return Scorer(Goal.on(metric, maximize, target), offset, sweep.dtype, is_sign_assumed)
