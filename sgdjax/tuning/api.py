"""`tune`: its arguments, and the order in which batch sizes are taken."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Never

import numpy as np
import optax
import xarray as xr

from sgdjax._arguments import number
from sgdjax.optim import rate_argument, sgd
from sgdjax.optim.factories import as_transform
from sgdjax.problems import Problem
from sgdjax.results.goals import Goal
from sgdjax.samplers import nice
from sgdjax.sweeping import provenance, running
from sgdjax.sweeping.api import by_method, checked_sweep, refuse_unknown
from sgdjax.sweeping.axes import takes_batch_size
from sgdjax.sweeping.grid import Sweep, check_values
from sgdjax.sweeping.labelling import Runs
from sgdjax.sweeping.measuring import Optimum, Request
from sgdjax.sweeping.store import Store
from sgdjax.sweeping.study import Study
from sgdjax.tuning import labelling
from sgdjax.tuning.race_files import RaceFiles
from sgdjax.tuning.races import Tuner
from sgdjax.tuning.ranges import ANY_STEP_SIZE, Range
from sgdjax.tuning.scoring import Scorer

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
    test: Problem | None = None,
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
        problem: What to minimise.
        methods: As in `sj.compare`: for each name, that method's own arguments.
        metric: What to tune for: a name that `sj.sweep` knows, or `{"name": function}`. By default
            `suboptimality`, or else `loss`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
            It must be given for a function that would otherwise get worse as the loss falls.
        target: Tunes for the least work until the mean over seeds is at this value, in place of
            the best value at the end. The length is then only a cap, by default of 100 passes.
            A `schedule` is fitted to the shortest run that ends at the target.
        budget: The work of the search for each method and batch size, in runs as long as the
            winner's. By default 46, or 36 with a target, and 40 more for each further setting.
        batch_size: By default 1, 4, 16 and so on, until well past the critical batch size.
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
    shared["metrics"] = _with_metric(problem, metric, metrics, test)

    def checked(own: Mapping[str, Any], arguments: dict[str, Any]) -> _Method:
        refuse_unknown(own, tune)
        if name := min(own.keys() & {*_SHARED_ONLY, *_OWN_ARGUMENTS}, default=""):
            raise ValueError(f"All methods share their {name}, so pass it to sj.tune itself.")
        return _Method.of(problem, arguments, has_target=target is not None)

    found = {"": checked({}, shared)} if methods is None else by_method(methods, shared, checked)
    if budget is None:
        further = max(max(len(method.ranges) for method in found.values()) - 1, 0)
        budget = _BUDGET if target is None else _BUDGET_WITH_TARGET
        budget += _BUDGET_PER_SETTING * further

    with Study(problem) as study, running.reporter(progress, "Tuning") as report:
        sweep = next(iter(found.values())).sweep
        optimum = study.optimum(sweep)
        scorer = _scorer(sweep, optimum, metric, maximize, target)
        store = None if checkpoint is None else study.store(checkpoint)
        result = _Tuning(found, scorer, budget, optimum, study, store, report).result()
        report(1.0)
    return result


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
    scorer: Scorer
    budget: float
    optimum: Optimum
    study: Study
    store: Store | None
    report: Callable[[float], None]
    #: Each method's tuners, one for each batch size; and those of a float that was too coarse.
    _tuners: dict[str, list[Tuner]] = dataclasses.field(default_factory=dict)
    _discarded: dict[str, list[Tuner]] = dataclasses.field(default_factory=dict)
    _fraction: float = 0.0

    def result(self) -> xr.Dataset | xr.DataTree:
        """If float32 is too coarse for the target or for one winner, all are tuned in float64."""
        sweeps = {name: method.sweep for name, method in self.methods.items()}
        runs = self.study.in_enough_precision(sweeps, self._tuned, self.scorer.needs_float64)
        parts = {x: labelling.labelled(runs[x], self._tuners[x], self._discarded[x]) for x in runs}
        result = running.joined(parts)
        if self.store:
            self.store.keep_result(result)
        return result

    def _tuned(self, sweeps: Mapping[str, Sweep]) -> dict[str, Runs]:
        """The winners' runs. Batch sizes that are left open are added in waves, while they help."""
        first = next(iter(sweeps.values()))
        sweeps, tuners = dict(sweeps), self._tuners
        self._discarded |= {name: tuners.get(name, []) for name in sweeps}
        tuners |= {name: [] for name in sweeps}
        open_names = [name for name in sweeps if self.methods[name].is_open]
        sizes, wave = _batch_sizes(first.problem), sweeps
        with first.in_its_float():
            while wave:
                for name, sweep in wave.items():
                    tuners[name] += self._new_tuners(name, sweep)
                self._run([x for name in wave for x in tuners[name] if not x.is_done], open_names)
                waste = min((labelling.waste(tuners[name]) for name in open_names), default=_WASTE)
                done = len(tuners[open_names[0]]) if open_names else 0
                more = sizes[done : done + (waste < _WASTE) + (waste < _WASTE / 2)]
                wave = {name: sweeps[name].changed(batch_size=more) for name in open_names if more}
            sweeps |= {name: sweeps[name].changed(batch_size=sizes[:done]) for name in open_names}
            return {x: labelling.winning_runs(sweeps[x], self.optimum, tuners[x]) for x in sweeps}

    def _new_tuners(self, name: str, sweep: Sweep) -> list[Tuner]:
        metrics = sweep.request.given(self.optimum).for_engine(sweep.problem, self.optimum)
        scorer = dataclasses.replace(self.scorer, dtype=sweep.dtype)
        goal, horizon, ranges = scorer.goal, sweep.horizon, self.methods[name].ranges
        terms = goal.metric, goal.sign, scorer.target, horizon.unit, horizon.length
        files = [RaceFiles(None) for _ in sweep.jobs]
        if self.store:
            files = [RaceFiles(self.store, one, terms) for one in provenance.identities(sweep)]
        return [
            Tuner(sweep, job, ranges, scorer, self.budget, metrics, own)
            for job, own in zip(sweep.jobs, files, strict=True)
        ]

    def _run(self, tuners: list[Tuner], open_names: list[str]) -> None:
        """Runs the tuners. If more batch sizes may follow, the bar keeps some room for them."""
        begin = self._fraction
        room = (1 - begin) * (0.7 if open_names else 0.99)
        if self.store:
            self.store.result_so_far = self._result_so_far
        clients = [tuner.run() for tuner in tuners]
        with contextlib.closing(self.study.advance(clients, tuners[0].sweep)) as ticks:
            for _ in ticks:
                done = np.mean([tuner.fraction_done for tuner in tuners])
                self._fraction = max(self._fraction, begin + room * float(done))
                self.report(self._fraction)

    def _result_so_far(self) -> xr.Dataset | xr.DataTree:
        tuners = self._tuners.items()
        return running.joined({x: labelling.unfinished(own, self.optimum) for x, own in tuners})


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


def _with_metric(problem: Problem, metric: Any, given: Any, test: Problem | None) -> Any:
    """The `metrics` to record: those asked for, the tuned one, and the loss, which breaks ties."""
    if not isinstance(problem, Problem):
        return given
    request = Request.of(problem, given, test)
    recorded = [*request.names, *request.functions]
    missing = [one for one in (metric, "loss") if one is not None and one not in recorded]
    return [*request.names, request.functions, *missing] if missing else given


def _scorer(
    sweep: Sweep, optimum: Optimum, metric: Any, maximize: bool | None, target: float | None
) -> Scorer:
    names = sweep.request.given(optimum).names
    if metric is None:
        metric = "suboptimality" if "suboptimality" in names else "loss"
    elif not isinstance(metric, str):
        found = list(metric) if isinstance(metric, Mapping) else [getattr(metric, "__name__", "")]
        metric = found[0] if len(found) == 1 else None
    if metric not in (*names, *sweep.request.functions):
        raise ValueError(optimum.note or "metric must be one name, or {'name': function}.")
    offset = optimum.loss if metric == "suboptimality" else 0.0
    is_sign_assumed = maximize is None and metric in sweep.request.functions
    return Scorer(Goal.on(metric, maximize, target), offset, sweep.dtype, is_sign_assumed)
