"""A result as a flat list of curves, one for each setting, whichever dimensions it has."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sgdjax.results.comparisons import NamedResult, Results, checked_metric, named_results

_Key = TypeVar("_Key", bound=Hashable)
_NOT_SETTINGS = ("seed", "record", "parameter", "step", "epoch")


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """One metric of the runs that share a setting.

    Attributes:
        sweep: Where the runs come from.
        metric: The name of the metric.
        sign: 1 if less of it is better, and -1 if more is.
        settings: Batch size, step size and hyperparameters, swept or not.
        values: The metric, by seed and record.
        diverged: By seed.
        step: By record, as are `epoch`, `gradient_evaluations` (the mean over seeds) and `bound`.
        seconds_per_step: NaN unless the result has a variable of that name.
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

    @property
    def mean(self) -> np.ndarray:
        """The mean over seeds, by record."""
        return self.values.mean(axis=0)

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
        """Whether epochs understate the work, as they do for line searches and Hessians."""
        return bool(self.passes[-1] > 1.2 * self.epoch[-1])

    @property
    def swept(self) -> list[str]:
        """The settings that are dimensions of the sweep."""
        return [name for name in self.settings if name in self.sweep.result.dims]

    @property
    def floor(self) -> float:
        """The least value that rounding lets the metric show; NaN if there is none."""
        floor = self.sweep.result.attrs.get("rounding_floor", math.nan)
        return float(floor) if self.metric == "suboptimality" else math.nan

    @property
    def at_floor(self) -> bool:
        """Whether most runs end at the rounding floor."""
        return bool(np.mean(self.values[:, -1] <= self.floor) > 0.5)

    @property
    def worsened(self) -> np.ndarray:
        """By seed, whether the run ended worse than it began without diverging."""
        return ~self.diverged & (self.sign * self.values[:, -1] > self.sign * self.values[:, 0])


def curves(
    results: Results, metric: str | None = None, maximize: bool | None = None
) -> list[Curve]:
    """Every setting's curve. Accuracies are maximised, and the rest minimised, unless told."""
    found = named_results(results)
    metric = checked_metric(found, metric)
    sign = -1 if (metric.endswith("accuracy") if maximize is None else maximize) else 1
    return [curve for sweep in found for curve in _curves_of(sweep, metric, sign)]


def grouped(members: Iterable[Curve], key: Callable[[Curve], _Key]) -> dict[_Key, list[Curve]]:
    """The curves by key, in order of appearance."""
    groups: dict[_Key, list[Curve]] = {}
    for curve in members:
        groups.setdefault(key(curve), []).append(curve)
    return groups


def tuning_groups(members: list[Curve], by: Iterable[str] = ("batch_size",)) -> list[list[Curve]]:
    """Groups of curves to tune among: one for each data set, method and value of `by`."""

    def key(curve: Curve) -> tuple:
        return curve.sweep.data, curve.sweep.method, *(curve.settings.get(name) for name in by)

    return list(grouped(members, key).values())


def _curves_of(sweep: NamedResult, metric: str, sign: int) -> Iterator[Curve]:
    result = sweep.result
    # Selecting one seed or one record drops its dimension.
    values = result[metric].expand_dims([d for d in ("seed", "record") if d not in result.dims])
    axes = [dim for dim in values.dims if dim not in ("seed", "record")]

    def spread(name: Hashable, *inner: str, missing: float = math.nan) -> np.ndarray:
        variable = result.variables.get(name, xr.Variable((), missing))
        return variable.set_dims({dim: values.sizes[dim] for dim in (*axes, *inner)}).values

    names = sorted(
        (str(name) for name in result.coords if name not in _NOT_SETTINGS),
        key=lambda name: (name != "batch_size", name != "learning_rate"),
    )
    settings = {name: spread(name) for name in names}
    by_record = {name: spread(name, "record") for name in ("step", "epoch", "bound")}
    runs = spread(metric, "seed", "record")
    work = spread("gradient_evaluations", "seed", "record")
    diverged = spread("diverged", "seed", missing=0).astype(bool)
    seconds = spread("seconds_per_step")
    for at in np.ndindex(runs.shape[:-2]):
        yield Curve(
            sweep,
            metric,
            sign,
            settings={name: np.asarray(grid[at]).item() for name, grid in settings.items()},
            seeds=values["seed"].values,
            values=runs[at],
            diverged=diverged[at] | ~np.isfinite(runs[at][:, -1]),
            gradient_evaluations=work[at].mean(axis=0),
            seconds_per_step=float(seconds[at]),
            **{name: grid[at] for name, grid in by_record.items()},
        )
