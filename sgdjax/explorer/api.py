"""The playground's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from sgdjax import landscapes as known_landscapes
from sgdjax import optim
from sgdjax._arguments import number, whole_number
from sgdjax._text import printable, shown
from sgdjax.explorer.page import Playground, render
from sgdjax.explorer.races import TUNED_RUNGS, Course, Entrant
from sgdjax.explorer.scenes import scene
from sgdjax.landscapes import Landscape, Window
from sgdjax.problems import from_function, starts
from sgdjax.problems.functions import FunctionProblem

#: The most points that a page may hold: about ten times the default page's.
MAX_POINTS = 50_000_000

_USUAL_OPTIMIZERS = {
    "SGD": optim.sgd,
    "Momentum": optim.momentum,
    "AdaGrad": optim.adagrad,
    "RMSProp": optim.rmsprop,
    "Adam": optim.adam,
    "Newton": optim.newton(),
}


def playground(
    landscapes: Any = None,
    optimizers: Mapping[str, Entrant] | None = None,
    *,
    learning_rates: Sequence[float] | None = None,
    window: Window | None = None,
    steps: int = 80,
    grid: int = 32,
    seed: int = 0,
) -> Playground:
    """Builds a page on which optimizers race over a contour map, from wherever the reader clicks.

    It shows inline in a notebook, and `.save(path)` writes one file that needs no network.

    Args:
        landscapes: A JAX function of a point `(x, y)`, a problem from `sj.problems.from_function`,
            one of `sj.landscapes` or its name, or a dict of these by name. None is all of
            `sj.landscapes`.
        optimizers: By name, a factory that takes `learning_rate`, or a built Optax transform,
            which keeps its own. None is SGD, momentum, AdaGrad, RMSProp, Adam and Newton.
        learning_rates: The step sizes to choose among. None tunes each factory on each landscape,
            and offers that step size, a third of it and three times it.
        window: `((left, right), (bottom, top))`. None is a landscape's own, or else a square
            around the origin.
        steps: The length of a race.
        grid: Races are computed from `grid` by `grid` starts, and a click picks the nearest.
        seed: Seeds gradient noise and random optimizers.

    >>> page = playground(lambda p: p @ p, {"Lion": optax.lion(0.1)}, grid=4, steps=10)
    >>> page.html.startswith("<!doctype html>")
    True
    """
    steps, grid = whole_number("steps", steps), whole_number("grid", grid)
    key = jax.random.key(whole_number("seed", seed, minimum=0))
    window = None if window is None else _checked_window(window)
    maps = {name: _as_landscape(name, item, window) for name, item in _named(landscapes).items()}
    rates = None if learning_rates is None else _checked_rates(learning_rates)
    entrants = _checked_entrants(_USUAL_OPTIMIZERS if optimizers is None else optimizers)

    choices = list(TUNED_RUNGS) if rates is None else [shown(rate) for rate in rates]
    is_built = [isinstance(entrant, optax.GradientTransformation) for entrant in entrants.values()]
    points = len(maps) * sum(1 if built else len(choices) for built in is_built) * grid**2 * steps
    if points > MAX_POINTS:
        raise ValueError(
            f"This page would hold {points:,} points, past the limit of {MAX_POINTS:,}. "
            "Lower grid or steps, or give fewer landscapes, optimizers or learning_rates."
        )
    courses = {name: Course(name, landscape, grid, steps, key) for name, landscape in maps.items()}
    scenes = [scene(course, list(entrants.values()), rates) for course in courses.values()]
    return render(scenes, list(entrants), [] if all(is_built) else choices, grid, steps)


def _named(landscapes: Any) -> dict[str, Any]:
    if landscapes is None:
        return {name.replace("_", " "): name for name in known_landscapes.ALL}
    if not isinstance(landscapes, Mapping):
        name = getattr(landscapes, "name", None) or getattr(landscapes, "__name__", "function")
        name = landscapes if isinstance(landscapes, str) else name
        return {printable(name.strip("<>").replace("_", " ")): landscapes}
    if not landscapes:
        raise ValueError("landscapes is empty. Give at least one, or leave it out for the usual.")
    return {printable(str(name)): item for name, item in landscapes.items()}


def _as_landscape(name: str, item: Any, window: Window | None) -> Landscape:
    if isinstance(item, str) and item in known_landscapes.ALL:
        item = known_landscapes.ALL[item]
    if any(item is factory for factory in known_landscapes.ALL.values()):
        item = item()
    elif callable(item):
        item = _as_problem(name, item, window)
    if not isinstance(item, FunctionProblem):
        raise ValueError(
            f"A landscape must be a function of a point (x, y), a from_function problem or one "
            f"of {', '.join(known_landscapes.ALL)}, but got {item!r:.80}."
        )
    if getattr(starts.shapes(item.init), "shape", None) != (2,):
        raise ValueError(f"{name!r} must have a point (x, y) as its parameters, to be drawn.")
    start = np.asarray(starts.drawn(item.init, jax.random.key(0)))
    reach = max(2.0, 1.25 * float(np.abs(start).max()))
    window = window or getattr(item, "window", None) or ((-reach, reach), (-reach, reach))
    return Landscape(start, item.noise, item.fn, window, getattr(item, "minima", ()))


def _as_problem(name: str, fn: Any, window: Window | None) -> FunctionProblem:
    (left, right), (bottom, top) = window or ((-2, 2), (-2, 2))
    try:
        return from_function(fn, [left + 0.15 * (right - left), top - 0.2 * (top - bottom)])
    except TypeError as error:
        raise ValueError(
            f"{name!r} must be a JAX function of one array (x, y), such as "
            f"lambda p: p[0]**2 + p[1]**2, but calling it failed: {error}"
        ) from error


def _checked_window(window: Any) -> Window:
    edges = np.asarray(window, dtype=object)
    is_numeric = edges.shape == (2, 2) and all(
        np.issubdtype(np.asarray(edge).dtype, np.number) for edge in edges.flat
    )
    if not (is_numeric and all(-np.inf < low < high < np.inf for low, high in edges)):
        raise ValueError(
            "window must be ((left, right), (bottom, top)), finite and each in rising order, "
            f"but got {window!r}."
        )
    (left, right), (bottom, top) = edges.astype(float).tolist()
    return (left, right), (bottom, top)


def _checked_rates(learning_rates: Any) -> list[float]:
    rates = [number("learning_rates", rate) for rate in np.atleast_1d(learning_rates).tolist()]
    if not rates:
        raise ValueError("learning_rates is empty. Give at least one, or leave it out to tune.")
    return rates


def _checked_entrants(optimizers: Any) -> dict[str, Entrant]:
    if not (isinstance(optimizers, Mapping) and optimizers):
        raise ValueError(
            "optimizers must be a dict by name, such as {'Adam': optax.adam}, "
            f"but got {optimizers!r:.80}."
        )
    for name, entrant in optimizers.items():
        built = entrant(learning_rate=0.1) if callable(entrant) else entrant
        if not isinstance(built, optax.GradientTransformation):
            raise ValueError(
                f"{name!r} must be an Optax transform, or a function of learning_rate that makes "
                f"one, but got {built!r:.80}."
            )
    return {printable(str(name)): entrant for name, entrant in optimizers.items()}
