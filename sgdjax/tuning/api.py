"""`tune`: its arguments, and the order in which batch sizes are taken."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax
import xarray as xr

from sgdjax._arguments import number
from sgdjax.optim import rate_argument, sgd
from sgdjax.optim.factories import as_transform
from sgdjax.problems import Problem
from sgdjax.results import as_tree
from sgdjax.samplers import nice
from sgdjax.sweeping import provenance, running
from sgdjax.sweeping.api import by_method, checked_sweep
from sgdjax.sweeping.axes import takes_batch_size
from sgdjax.sweeping.grid import Sweep, check_values
from sgdjax.sweeping.labelling import Runs, measure_from_best_known
from sgdjax.sweeping.measuring import Optimum, Request, solve_for
from sgdjax.sweeping.precision import needs_float64
from sgdjax.tuning import labelling
from sgdjax.tuning.goals import Goal
from sgdjax.tuning.races import Tuner
from sgdjax.tuning.ranges import ANY_STEP_SIZE, Range
from sgdjax.tuning.scheduler import Store, run_together

#: The default length of a run, and its cap when there is a target.
_PASSES, _MOST_PASSES = 20, 100
#: The default budget in runs: for one setting, without a target and with one; and for each other.
_BUDGET, _BUDGET_WITH_TARGET, _BUDGET_PER_SETTING = 46, 36, 40
_LEAST_BUDGET = 24
#: Batch sizes grow by this factor, until one needs `_WASTE` times the least work.
_GROWTH, _WASTE = 4, 4
_SHARED_ONLY = ("metrics", "test", "dtype", "memory", "layout")
_OWN_ARGUMENTS = ("metric", "maximize", "target", "budget", "progress", "checkpoint")


def tune(
    problem: Problem,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    metric: Any = None,
    maximize: bool | None = None,
    target: float | None = None,
    seeds: int | Sequence[int] = 32,
    budget: float | None = None,
    progress: running.Progress = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **shared: Any,
) -> Any:
    """Finds each method's best settings at each batch size, and runs them on fresh seeds.

    The step size is searched at any scale unless it is given, and so is every setting that is
    given as `sj.between(low, high)`. Candidates race on shared seeds, none of which is in `seeds`.

    Args:
        problem: What to minimise.
        methods: As in `sj.compare`: for each name, that method's own arguments.
        metric: What to tune for: a name that `sj.sweep` knows, or `{"name": function}`. By default
            `suboptimality`, or else `loss`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
            It must be given for a function that would otherwise get worse as the loss falls.
        target: Tunes for the least work until the mean over seeds is at this value, in place of
            the best value at the end. The length is then only a cap, by default of 100 passes.
            A `schedule` is fitted to the shortest run that ends at the target.
        seeds: A count or a list, for the winners' runs.
        budget: The work of the search for each method and batch size, in runs as long as the
            winner's. By default 46, or 36 with a target, and 40 more for each further setting.
        progress: As in `sj.sweep`.
        checkpoint: A folder that keeps every race, so that no later call runs one again.
        **shared: Any other arguments of `sj.sweep`. The length is 20 passes by default. With no
            `batch_size`, the sizes are 1, 4, 16 and so on, until well past the critical one.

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
    is_real = isinstance(target, int | float | np.number) and not isinstance(target, bool)
    if target is not None and not (is_real and math.isfinite(target)):
        raise ValueError(f"target must be a finite number, but got {target!r}.")
    if budget is not None and number("budget", budget) < _LEAST_BUDGET:
        raise ValueError(f"A search needs a budget of {_LEAST_BUDGET} runs or more, not {budget}.")
    if checkpoint is not None and Path(checkpoint).is_file():
        raise ValueError(f"checkpoint must be a folder, but {checkpoint} is a file.")
    shared = {**shared, "seeds": seeds, "metrics": _with_metric(problem, metric, shared)}

    def checked(own: Mapping[str, Any], arguments: dict[str, Any]) -> _Method:
        for name in own.keys() & {*_SHARED_ONLY, *_OWN_ARGUMENTS}:
            raise ValueError(f"All methods share their {name}, so pass it to sj.tune itself.")
        return _Method.of(problem, arguments, has_target=target is not None)

    found = {"": checked({}, shared)} if methods is None else by_method(methods, shared, checked)
    sweep = next(iter(found.values())).sweep
    optimum = solve_for(problem) if sweep.request.needs_optimum else Optimum()
    goal = _goal(sweep, optimum, metric, maximize, target)
    if budget is None:
        further = max(max(len(method.ranges) for method in found.values()) - 1, 0)
        budget = (
            _BUDGET if target is None else _BUDGET_WITH_TARGET
        ) + _BUDGET_PER_SETTING * further

    with running.reporter(progress, "Tuning") as report:
        tuning = _Tuning(found, goal, budget, optimum, checkpoint, report)
        results = tuning.results()
        report(1.0)
    return results[""] if methods is None else as_tree(results)


@dataclasses.dataclass(frozen=True)
class _Method:
    """A method whose arguments have been checked.

    Attributes:
        sweep: At its first batch sizes, with a stand-in for each setting that is searched.
        ranges: Those settings, the step size first.
        is_open: Whether its batch sizes are left to the search.
    """

    sweep: Sweep
    ranges: dict[str, Range]
    is_open: bool

    @classmethod
    def of(cls, problem: Problem, given: dict[str, Any], has_target: bool) -> "_Method":
        arguments, hyperparameters = dict(given), given.get("hyperparameters") or {}
        if not isinstance(hyperparameters, Mapping):
            raise ValueError(f"hyperparameters must be a dict, not {hyperparameters!r}.")
        settings = {"learning_rate": _step_sizes(given), **hyperparameters}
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
        is_open = given.get("batch_size") is None and takes_batch_size(given.get("sampler", nice))
        if is_open:
            arguments["batch_size"] = _batch_sizes(problem)[:4]

        stand_ins = {name: one.value(sum(one.ends) / 2) for name, one in ranges.items()}
        arguments["learning_rate"] = stand_ins.pop("learning_rate", given.get("learning_rate"))
        arguments["hyperparameters"] = {**hyperparameters, **stand_ins}
        sweep = checked_sweep(problem, **arguments)
        for axis in sweep.axes[1:]:
            if axis.is_dimension:
                raise ValueError(
                    f"sj.tune takes no grid, but {axis.name} is a list. Give one value, or "
                    "sj.between(low, high), or a method for each choice. sj.sweep runs a grid."
                )
        for name, one in ranges.items():
            job = sweep.jobs[0]
            points = {other: values.repeat(2) for other, values in job.points.items()}
            check_values(job.factory, points | {name: np.array([one.low, one.high])})
        return cls(sweep, ranges, is_open)


@dataclasses.dataclass(eq=False)
class _Tuning:
    """One call of `tune`, under way."""

    methods: dict[str, _Method]
    goal: Goal
    budget: float
    optimum: Optimum
    checkpoint: str | os.PathLike[str] | None
    report: Callable[[float], None]
    _fraction: float = 0.0

    def results(self) -> dict[str, xr.Dataset]:
        """If float32 is too coarse for the target or for one winner, all are tuned in float64."""
        sweeps = {name: method.sweep for name, method in self.methods.items()}

        @functools.cache
        def in_float64() -> dict[str, Any]:
            wider = {name: running.in_float64(sweep) for name, sweep in sweeps.items()}
            return wider if all(wider.values()) else {}

        discarded: dict[str, list[Tuner]] = {name: [] for name in sweeps}
        tuners, runs = self._tuned((self.goal.needs_float64 and in_float64()) or sweeps)
        is_coarse = any(map(needs_float64, runs.values()))
        if is_coarse and in_float64():
            discarded, (tuners, runs) = tuners, self._tuned(in_float64())
        if is_coarse or self.goal.needs_float64:
            for name, own in runs.items():
                own.notes += running.notes_on_precision(own, sweeps[name])
        measure_from_best_known(list(runs.values()))
        return {x: labelling.labelled(runs[x], tuners[x], discarded[x]) for x in runs}

    def _tuned(self, sweeps: dict[str, Any]) -> tuple[dict[str, list[Tuner]], dict[str, Runs]]:
        """Each method's tuners, one for each batch size, and its winners' runs."""
        first = next(iter(sweeps.values()))
        tuners: dict[str, list[Tuner]] = {name: [] for name in sweeps}
        open_names = [name for name in sweeps if self.methods[name].is_open]
        sizes, wave = _batch_sizes(first.problem), sweeps
        with first.in_its_float():
            while wave:
                new = {name: self._tuners(name, sweep) for name, sweep in wave.items()}
                self._run([tuner for own in new.values() for tuner in own], bool(open_names))
                tuners = {name: own + new.get(name, []) for name, own in tuners.items()}
                waste = min((labelling.waste(tuners[name]) for name in open_names), default=_WASTE)
                done = len(tuners[open_names[0]]) if open_names else 0
                more = sizes[done : done + (waste < _WASTE) + (waste < _WASTE / 2)]
                wave = {name: sweeps[name].changed(batch_size=more) for name in open_names if more}
            for name in open_names:
                sweeps = sweeps | {name: sweeps[name].changed(batch_size=sizes[:done])}
            runs = {
                name: labelling.winning_runs(sweep, self.optimum, tuners[name])
                for name, sweep in sweeps.items()
            }
        return tuners, runs

    def _tuners(self, name: str, sweep: Sweep) -> list[Tuner]:
        metrics = sweep.request.given(self.optimum).for_engine(sweep.problem, self.optimum)
        goal, ranges = dataclasses.replace(self.goal, dtype=sweep.dtype), self.methods[name].ranges
        # The goal and the length decide how far a race goes.
        terms = goal.metric, goal.sign, goal.target, sweep.horizon.unit, sweep.horizon.length
        identities = provenance.identities(sweep) if self.checkpoint else sweep.jobs
        stores = [Store(self.checkpoint, (identity, terms)) for identity in identities]
        return [
            Tuner(sweep, job, ranges, goal, self.budget, metrics, store)
            for job, store in zip(sweep.jobs, stores, strict=True)
        ]

    def _run(self, tuners: list[Tuner], may_follow: bool) -> None:
        """Runs the tuners. If more `may_follow`, the bar keeps some room for them."""
        sweep, begin = tuners[0].sweep, self._fraction
        room = (1 - begin) * (0.7 if may_follow else 0.99)
        searches = {tuner.store: tuner.run() for tuner in tuners}
        with contextlib.closing(run_together(sweep.problem, searches, sweep.devices)) as ticks:
            for _ in ticks:
                done = np.mean([tuner.fraction_done for tuner in tuners])
                self._fraction = max(self._fraction, begin + room * float(done))
                self.report(self._fraction)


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


def _batch_sizes(problem: Problem) -> list[int]:
    """All that the search may try. Batch statistics need more than one example."""
    powers = (_GROWTH**power for power in range(int(problem.mixes_examples), 32))
    return [*(size for size in powers if 1.5 * size <= problem.n), problem.n]


def _with_metric(problem: Problem, metric: Any, shared: dict[str, Any]) -> Any:
    """The `metrics` to record: those asked for, the tuned one, and the loss, which breaks ties."""
    given, test = shared.get("metrics"), shared.get("test")
    if not isinstance(problem, Problem):
        return given
    request = Request.of(problem, given, test)
    recorded = [*request.names, *request.functions]
    missing = [one for one in (metric, "loss") if one is not None and one not in recorded]
    return [*request.names, request.functions, *missing] if missing else given


def _goal(
    sweep: Sweep, optimum: Optimum, metric: Any, maximize: bool | None, target: float | None
) -> Goal:
    names = sweep.request.given(optimum).names
    if metric is None:
        metric = "suboptimality" if "suboptimality" in names else "loss"
    elif not isinstance(metric, str):
        found = list(metric) if isinstance(metric, Mapping) else [getattr(metric, "__name__", "")]
        metric = found[0] if len(found) == 1 else None
    if metric not in (*names, *sweep.request.functions):
        raise ValueError(optimum.note or "metric must be one name, or {'name': function}.")
    sign = -1 if (metric.endswith("accuracy") if maximize is None else maximize) else 1
    offset = optimum.loss if metric == "suboptimality" else 0.0
    target = None if target is None else float(target)
    is_sign_assumed = maximize is None and metric in sweep.request.functions
    return Goal(metric, sign, target, offset, sweep.dtype, is_sign_assumed)
