"""A result as a flat list of curves, one for each setting, whichever dimensions it has."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sgdjax._arrays import best_so_far
from sgdjax.results.comparisons import (
    NamedResult,
    Results,
    metric_names,
    named_results,
    training_metric,
)
from sgdjax.results.goals import FLOORS, Goal

#: Amounts of work within this factor of each other count as equal.
WORK_TOLERANCE = 1.05
#: Metrics that mean something else on each problem of a factory.
_OF_THE_OBJECTIVE = ("loss", "suboptimality", "squared_distance", "gradient_norm")
#: The arrays of a curve that count its work, and what a reader calls them.
WORK_UNITS = {
    "epoch": "epochs",
    "step": "steps",
    "passes": "passes over the data",
    "gradient_evaluations": "gradient evaluations",
    "seconds": "seconds",
}

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")
_NOT_SETTINGS = ("seed", "record", "parameter", "state_entry", "step", "epoch", "outcome")


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One metric of the runs that share a setting.

    Attributes:
        sweep: Where the runs come from.
        goal: Names the metric, and says which way is better.
        training_metric: The one that best shows whether training made progress.
        settings: Batch size, step size and hyperparameters, swept or not.
        read: Gives any of the result's variables for these runs, by seed and record.
        diverged: By seed.
        step: By record, as are `epoch` and `gradient_evaluations`, which is a mean over seeds.
        seconds_per_step: NaN unless the result has a variable of that name.
        end: The record that counts as final: the last, unless `at_equal_work` chose another.
        budget: The gradient evaluations at which `at_equal_work` compares it, or NaN.
    """

    sweep: NamedResult
    goal: Goal
    training_metric: str
    settings: dict[str, Any]
    seeds: np.ndarray
    read: Callable[[str], np.ndarray]
    diverged: np.ndarray
    step: np.ndarray
    epoch: np.ndarray
    gradient_evaluations: np.ndarray
    seconds_per_step: float
    end: int
    budget: float = math.nan

    @property
    def metric(self) -> str:
        return self.goal.metric

    @property
    def sign(self) -> int:
        return self.goal.sign

    def in_metric(self, goal: Goal) -> "Curve":
        """The same runs in another metric, with the same end."""
        return self if goal.metric == self.metric else dataclasses.replace(self, goal=goal)

    def key(self, by: Iterable[str]) -> tuple[Any, ...]:
        """Its data set, its method, and its value of these and of the `objective_settings`."""
        names = *by, *self.objective_settings
        return self.sweep.data, self.sweep.method, *map(self.settings.get, names)

    @functools.cached_property
    def objective_settings(self) -> list[str]:
        """The settings of a problem's factory that the metric would choose for being easiest."""
        varied = (name for name in self.swept if self.sweep.result.sizes[name] > 1)
        return [
            x for x in varied if self.metric in _OF_THE_OBJECTIVE and self.owner(x) == "problem"
        ]

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The metric, by seed and record. Where it has no value, it is the worst possible.

        Under early stopping, each run counts with its best record so far.
        """
        values, attrs = self.read(self.metric), self.sweep.result.attrs
        if attrs.get("early_stopping") and attrs["tuned_metric"] in self.sweep.result:
            scores = (-1 if attrs["maximize"] else 1) * self.read(attrs["tuned_metric"])
            values = np.take_along_axis(values, best_so_far(scores), -1)
        return np.where(values < math.inf, values, self.goal.worst)

    @property
    def bound(self) -> np.ndarray:
        """The theorem's bound on the metric by record, or NaN."""
        is_bounded = bounded_metric(self.sweep.result) == self.metric
        return self.read("bound")[0] if is_bounded else np.full(len(self.step), math.nan)

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """The mean over seeds, by record."""
        return self.values.mean(axis=0)

    @property
    def final(self) -> float:
        """The mean over seeds at the record `end`."""
        return float(self.mean[self.end])

    @property
    def seconds(self) -> np.ndarray:
        """The time taken, by record."""
        return self.step * self.seconds_per_step

    @property
    def passes(self) -> np.ndarray:
        """The work in passes over the data: `epoch`, unless a step costs more than its batch."""
        return self.gradient_evaluations / self.sweep.result.attrs.get("n", math.nan)

    @property
    def does_extra_work(self) -> bool:
        """Whether epochs understate the work, as they do for line searches and SVRG."""
        return bool(self.passes[-1] > WORK_TOLERANCE * self.epoch[-1])

    @property
    def is_cut_short(self) -> bool:
        """Whether the runs went on past the record that counts as final."""
        return bool(self.step[self.end] < self.step[-1])

    @property
    def is_scheduled(self) -> bool:
        """Whether a schedule makes the early records unlike the end of a shorter run."""
        attrs = self.sweep.result.attrs
        return bool(attrs.get("scheduled", attrs.get("step_size_rule") == "schedule"))

    @property
    def swept(self) -> list[str]:
        """The settings that are dimensions of the sweep."""
        return [name for name in self.settings if name in self.sweep.result.dims]

    def owner(self, setting: str) -> str:
        """Whose hyperparameter it is: the "optimizer", "schedule", "estimator" or "problem"."""
        return json.loads(self.sweep.result.attrs.get("owners", "{}")).get(setting, "optimizer")

    @property
    def floor(self) -> float:
        """The least value that rounding lets the metric show; NaN if there is none."""
        return float(self.sweep.result.attrs.get(FLOORS.get(self.metric), math.nan))

    @property
    def at_floor(self) -> bool:
        """Whether most runs end at the rounding floor."""
        return bool(np.mean(self.values[:, self.end] <= self.floor) > 0.5)

    @functools.cached_property
    def solved_at(self) -> int | None:
        """The record from which the mean is below the level at which a tuning calls it solved."""
        is_solved = self.mean[: self.end + 1] <= self.sweep.result.attrs.get("solved_below", 0)
        if self.metric != "suboptimality" or not is_solved[-1] or self.mean[self.end] <= 0:
            return None
        if self.is_scheduled:
            return self.end  # A shorter run would not be the same.
        return int(np.flatnonzero(~is_solved).max(initial=-1) + 1)

    @property
    def undefined(self) -> np.ndarray:
        """By seed, whether the metric ended as NaN or infinite in a run that did not diverge."""
        return ~self.diverged & ~np.isfinite(self.values[:, self.end])

    @property
    def worsened(self) -> np.ndarray:
        """By seed, whether the run ended with a finite value that is worse than its first."""
        first, final = self.sign * self.values[:, [0, self.end]].T
        return ~self.diverged & ~self.undefined & (final > first)

    @property
    def ends_worse(self) -> bool:
        """Whether the mean over seeds ends worse than it began."""
        return bool(self.sign * self.final > self.sign * self.mean[0])

    @functools.cached_property
    def is_idle(self) -> bool:
        """Whether training made no progress. A lone record shows nothing to the contrary."""
        loss = self.in_metric(Goal.on(self.training_metric))
        return len(loss.mean) > 1 and not loss.sign * loss.final < loss.sign * loss.mean[0]


def curves(results: Results, goal: Goal) -> list[Curve]:
    """Every setting's curve, in the goal's metric."""
    return [curve for sweep in named_results(results) for curve in _curves_of(sweep, goal)]


def grouped(members: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The members by key, in order of appearance."""
    groups: dict[_Key, list[_Item]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def by_data_set(members: Iterable[Curve]) -> dict[str, list[Curve]]:
    """The curves by the name of their data set, which is empty if there is only one."""
    return grouped(members, lambda curve: curve.sweep.data)


def bounded_metric(result: xr.Dataset) -> str | None:
    """The metric that a result's `bound` is on, if it has one."""
    return result.attrs.get("bound_metric", "squared_distance") if "bound" in result else None


def require_work(argument: str, unit: str, members: Iterable[Curve]) -> None:
    """Raises unless all of the curves can count their work in `unit`."""
    if unit not in WORK_UNITS:
        raise ValueError(f"{argument} must be one of {', '.join(WORK_UNITS)}, but got {unit!r}.")
    if any(np.isnan(getattr(curve, unit)).any() for curve in members):
        fix = "Add the variable seconds_per_step to it." if unit == "seconds" else "Choose another."
        raise ValueError(f"The result does not hold what {argument}={unit!r} needs. {fix}")


def tuning_groups(members: list[Curve], by: Iterable[str] = ("batch_size",)) -> list[list[Curve]]:
    """Groups of curves to tune among: one for each data set, method and value of `by`."""
    return list(grouped(members, lambda curve: curve.key(by)).values())


def _curves_of(sweep: NamedResult, goal: Goal) -> Iterator[Curve]:
    result, loss = sweep.result, training_metric([sweep])
    dims = (dim for name in metric_names([sweep]) for dim in result[name].dims)
    axes = [dim for dim in dict.fromkeys(dims) if dim not in ("seed", "record")]

    @functools.cache
    def broadcast(name: Hashable, *inner: str) -> np.ndarray:
        variable = result.variables.get(name, xr.Variable((), math.nan))
        # Selecting one seed or one record drops its dimension.
        return variable.set_dims({dim: result.sizes.get(dim, 1) for dim in (*axes, *inner)}).values

    names = sorted(
        (str(name) for name in result.coords if name not in _NOT_SETTINGS),
        key=lambda name: (name != "batch_size", name != "learning_rate"),
    )
    settings = {name: broadcast(name) for name in names}
    runs, work, step, epoch = (
        broadcast(name, "seed", "record")
        for name in (goal.metric, "gradient_evaluations", "step", "epoch")
    )

    def read(at: tuple[int, ...], kept: Any, name: str) -> np.ndarray:
        return broadcast(name, "seed", "record")[at][kept]

    diverged = broadcast("diverged", "seed") if "diverged" in result else np.isinf(runs[..., -1])
    seeds = np.atleast_1d(result["seed"] if "seed" in result.coords else range(runs.shape[-2]))
    seconds = broadcast("seconds_per_step")
    # An outer join of sweeps pads with NaN the runs and the records that were never made.
    exists = ~np.isnan(work if "gradient_evaluations" in result else runs)
    for at in np.ndindex(runs.shape[:-2]):
        counts = exists[at].sum(axis=1)
        # Of runs that are still under way, those that are furthest have a mean.
        ran = counts >= max(counts.max() if result.attrs.get("finished") == 0 else 1, 1)
        recorded = exists[at][ran].any(axis=0)
        if not ran.any():
            continue
        kept = np.ix_(ran, recorded)
        is_ragged = "gradient_evaluations" in result and not exists[at][kept].all()
        if is_ragged or np.ptp(step[at][kept], axis=0).max() > 0:
            raise ValueError(
                "The seeds of one setting were recorded at different steps, so they have no mean. "
                "Join only sweeps of the same length and records, or pass them as a dict."
            )
        yield Curve(
            sweep,
            goal,
            loss,
            settings={name: np.asarray(grid[at]).item() for name, grid in settings.items()},
            seeds=seeds[ran],
            read=functools.partial(read, at, kept),
            diverged=diverged[at][ran].astype(bool),
            step=step[at][ran.argmax(), recorded],
            epoch=epoch[at][ran.argmax(), recorded],
            gradient_evaluations=work[at][kept].mean(axis=0),
            seconds_per_step=float(seconds[at]),
            end=int(recorded.sum()) - 1,
        )
