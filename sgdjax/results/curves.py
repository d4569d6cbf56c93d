"""A result as a flat list of curves, one for each setting, whichever dimensions it has."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sgdjax.results.comparisons import (
    NamedResult,
    Results,
    checked_metric,
    metric_names,
    named_results,
    tuned_for,
)

#: Amounts of work within this factor of each other count as equal.
WORK_TOLERANCE = 1.05
#: The arrays of a curve that count its work, and what a reader calls them.
WORK_UNITS = {
    "epoch": "epochs",
    "step": "steps",
    "passes": "passes over the data",
    "gradient_evaluations": "gradient evaluations",
    "seconds": "seconds",
}

_Key = TypeVar("_Key", bound=Hashable)
#: The attribute of a result that holds each metric's rounding floor.
_FLOORS = {"suboptimality": "rounding_floor", "gradient_norm": "gradient_norm_floor"}
_NEVER_NEGATIVE = (*_FLOORS, "squared_distance", "nonzeros", "noise_scale")
_NOT_SETTINGS = ("seed", "record", "parameter", "state_entry", "step", "epoch")


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One metric of the runs that share a setting.

    Attributes:
        sweep: Where the runs come from.
        metric: The name of the metric.
        sign: 1 if less of it is better, and -1 if more is.
        settings: Batch size, step size and hyperparameters, swept or not.
        values: The metric, by seed and record. Where it has no value, it is the worst possible.
        diverged: By seed.
        step: By record, as are `epoch`, `gradient_evaluations` (the mean over seeds) and `bound`.
        seconds_per_step: NaN unless the result has a variable of that name.
        end: The record that counts as final: the last, unless `at_equal_work` chose another.
        budget: The gradient evaluations at which `at_equal_work` compares it, or NaN.
    """

    sweep: NamedResult
    metric: str
    sign: int
    settings: dict[str, Any]
    seeds: np.ndarray
    values: np.ndarray
    diverged: np.ndarray
    step: np.ndarray
    epoch: np.ndarray
    gradient_evaluations: np.ndarray
    bound: np.ndarray
    seconds_per_step: float
    end: int
    budget: float = math.nan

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

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that the metric can have."""
        if self.metric in ("accuracy", "test_accuracy"):
            return 0, 1
        return 0 if self.metric in _NEVER_NEGATIVE else -math.inf, math.inf

    @property
    def worst(self) -> float:
        """The value of a run that has diverged."""
        return _worst(self.metric, self.sign)

    @property
    def floor(self) -> float:
        """The least value that rounding lets the metric show; NaN if there is none."""
        return float(self.sweep.result.attrs.get(_FLOORS.get(self.metric), math.nan))

    @property
    def at_floor(self) -> bool:
        """Whether most runs end at the rounding floor."""
        return bool(np.mean(self.values[:, self.end] <= self.floor) > 0.5)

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


def curves(
    results: Results, metric: str | None = None, maximize: bool | None = None
) -> list[Curve]:
    """Every setting's curve, in an order that is the same for all metrics.

    Accuracies are maximised and the rest minimised, unless `maximize` or `sj.tune` says otherwise.
    """
    found = named_results(results)
    metric = checked_metric(found, metric)
    maximize = tuned_for(found, metric, "maximize") if maximize is None else maximize
    sign = -1 if (metric.endswith("accuracy") if maximize is None else maximize) else 1
    return [curve for sweep in found for curve in _curves_of(sweep, metric, sign)]


def in_metric(
    found: list[Curve], results: Results, metric: str | None, maximize: bool | None = None
) -> dict[Curve, Curve]:
    """For each of the curves of `results`, the same runs in another metric, with the same end."""
    return {
        curve: dataclasses.replace(other, end=curve.end, budget=curve.budget)
        for curve, other in zip(found, curves(results, metric, maximize), strict=True)
    }


def grouped(members: Iterable[Curve], key: Callable[[Curve], _Key]) -> dict[_Key, list[Curve]]:
    """The curves by key, in order of appearance."""
    groups: dict[_Key, list[Curve]] = {}
    for curve in members:
        groups.setdefault(key(curve), []).append(curve)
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

    def key(curve: Curve) -> tuple:
        return curve.sweep.data, curve.sweep.method, *(curve.settings.get(name) for name in by)

    return list(grouped(members, key).values())


def _worst(metric: str, sign: int) -> float:
    return 0.0 if metric.endswith("accuracy") and sign < 0 else sign * math.inf


def _curves_of(sweep: NamedResult, metric: str, sign: int) -> Iterator[Curve]:
    result = sweep.result
    dims = (dim for name in metric_names([sweep]) for dim in result[name].dims)
    axes = [dim for dim in dict.fromkeys(dims) if dim not in ("seed", "record")]

    def broadcast(name: Hashable, *inner: str, default: float = math.nan) -> np.ndarray:
        variable = result.variables.get(name, xr.Variable((), default))
        # Selecting one seed or one record drops its dimension.
        return variable.set_dims({dim: result.sizes.get(dim, 1) for dim in (*axes, *inner)}).values

    names = sorted(
        (str(name) for name in result.coords if name not in _NOT_SETTINGS),
        key=lambda name: (name != "batch_size", name != "learning_rate"),
    )
    settings = {name: broadcast(name) for name in names}
    runs, work, step, epoch, bound = (
        broadcast(name, "seed", "record")
        for name in (metric, "gradient_evaluations", "step", "epoch", "bound")
    )
    if bounded_metric(result) != metric:
        bound = np.full_like(bound, math.nan)
    diverged = broadcast("diverged", "seed") if "diverged" in result else np.isinf(runs[..., -1])
    seeds = np.atleast_1d(result["seed"] if "seed" in result.coords else range(runs.shape[-2]))
    seconds = broadcast("seconds_per_step")
    # An outer join of sweeps pads with NaN the runs and the records that were never made.
    exists = ~np.isnan(work if "gradient_evaluations" in result else runs)
    for at in np.ndindex(runs.shape[:-2]):
        ran, recorded = exists[at].any(axis=1), exists[at].any(axis=0)
        if not ran.any():
            continue
        kept = np.ix_(ran, recorded)
        is_ragged = "gradient_evaluations" in result and not exists[at][kept].all()
        if is_ragged or np.ptp(step[at][kept], axis=0).max() > 0:
            raise ValueError(
                "The seeds of one setting were recorded at different steps, so they have no mean. "
                "Join only sweeps of the same length and records, or pass them as a dict."
            )
        values = runs[at][kept]
        yield Curve(
            sweep,
            metric,
            sign,
            settings={name: np.asarray(grid[at]).item() for name, grid in settings.items()},
            seeds=seeds[ran],
            values=np.where(values < math.inf, values, _worst(metric, sign)),
            diverged=diverged[at][ran].astype(bool),
            step=step[at][ran.argmax(), recorded],
            epoch=epoch[at][ran.argmax(), recorded],
            gradient_evaluations=work[at][kept].mean(axis=0),
            bound=bound[at][ran.argmax(), recorded],
            seconds_per_step=float(seconds[at]),
            end=int(recorded.sum()) - 1,
        )
