"""Functions that build a problem from its settings, such as `l2` or a width.

A factory is ordinary Python, so it is called with plain values, once for each choice of them.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import xarray as xr

from sgdjax.problems import Problem
from sgdjax.sweeping.axes import Axis, has_argument, hyperparameter_axes

ProblemOrFactory: TypeAlias = Problem | Callable[..., Problem]

#: Each problem holds a copy of the data, so only so many are kept for use again.
_PROBLEMS_KEPT = 8
_ADVICE = (
    "The first argument must be a problem, such as sj.problems.logistic(X, y), or a function "
    "that builds one"
)


def is_factory(problem: Any) -> bool:
    return callable(problem) and not isinstance(problem, Problem)


def remembering(problem: Any) -> Any:
    """The problem, or a factory that gives the same one again for the same settings."""
    if not is_factory(problem):
        return problem
    built: dict[str, Problem] = {}

    @functools.wraps(problem, updated=())
    def make(**settings: Any) -> Problem:
        # A setting need not be hashable, as a list of widths is not.
        key = repr(sorted(settings.items()))
        built[key] = built.pop(key) if key in built else problem(**settings)
        if len(built) > _PROBLEMS_KEPT:
            del built[next(iter(built))]
        return built[key]

    return make


def problem_axes(problem: Any, hyperparameters: Any) -> list[Axis]:
    """The hyperparameters that a factory takes. A problem itself has none."""
    return [x for x in hyperparameter_axes(hyperparameters) if has_argument(problem, x.name)]


def problem_at(problem: Any, hyperparameters: Any) -> Problem:
    """The problem itself, or what a factory builds at the first value of each of its settings."""
    if is_factory(problem):
        settings = {axis.name: axis.values[0] for axis in problem_axes(problem, hyperparameters)}
        try:
            inspect.signature(problem).bind(**settings)
        except TypeError as error:
            raise ValueError(f"{_ADVICE} from the hyperparameters: {error}.") from None
        problem = problem(**settings)
    if not isinstance(problem, Problem):
        raise ValueError(f"{_ADVICE}, but got a {type(problem).__name__}.")
    return problem


def choices(axes: list[Axis]) -> dict[str, dict[str, Any]]:
    """Each choice of the settings that are lists, as hyperparameters, by a name for it."""
    lists = [axis for axis in axes if axis.is_dimension]
    found = {}
    for places in itertools.product(*(range(len(axis)) for axis in lists)):
        picks = list(zip(lists, places, strict=True))
        name = ",".join(f"{axis.name}={axis.labels[at]}" for axis, at in picks)
        found[name] = {axis.name: [axis.values[at]] for axis, at in picks}
    return found


def stacked(results: list[xr.Dataset], axes: list[Axis]) -> xr.Dataset:
    """The results of all `choices`, along a dimension for each setting that is a list."""
    for axis in reversed([axis for axis in axes if axis.is_dimension]):
        groups = (results[first : first + len(axis)] for first in range(0, len(results), len(axis)))
        results = [_along(axis, group) for group in groups]
    return results[0]


def _along(axis: Axis, results: list[xr.Dataset]) -> xr.Dataset:
    """A smaller model's `params` are padded with NaN. Attributes that differ are left out."""
    widths = {x: max(one.sizes.get(x, 0) for one in results) for x in ("parameter", "state_entry")}
    padded = [
        one.pad({x: (0, width - one.sizes[x]) for x, width in widths.items() if x in one.dims})
        .assign_attrs(one.attrs)
        .assign_coords({axis.name: label})
        for one, label in zip(results, axis.labels, strict=True)
    ]
    options: Mapping[str, Any] = {"coords": "different", "compat": "equals", "join": "exact"}
    joined = xr.concat(padded, axis.name, "all", combine_attrs="drop_conflicts", **options)
    notes = dict.fromkeys(line for one in results for line in one.attrs["notes"].splitlines())
    floors = {x for one in results for x in one.attrs if x.endswith("_floor")}
    highest = {name: max(one.attrs.get(name, 0) for one in results) for name in floors}
    return joined.assign_attrs(highest, notes="\n".join(notes))
