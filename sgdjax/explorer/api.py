"""The playground's arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sgdjax._arguments import number, whole_number
from sgdjax._text import printable
from sgdjax.explorer.lessons import LESSONS, OPTIMIZERS, lesson_on
from sgdjax.explorer.page import Playground, render
from sgdjax.explorer.races import Optimizer
from sgdjax.explorer.scenes import choices, scene
from sgdjax.landscapes import ALL, Landscape, Window
from sgdjax.problems import from_function, starts
from sgdjax.problems.functions import FunctionProblem

#: The most points that a page may hold: about twenty times the default page's.
MAX_POINTS = 120_000_000


def playground(
    landscapes: Any = None,
    optimizers: Mapping[str, Optimizer] | None = None,
    *,
    learning_rates: Sequence[float] | None = None,
    window: Window | None = None,
    steps: int = 80,
    grid: int = 24,
    seed: int = 0,
) -> Playground:
    """Builds a page on which optimizers race over a contour map, from wherever the reader clicks.

    It shows inline in a notebook, and `.save(path)` writes one file that needs no network.

    Args:
        landscapes: A JAX function of a point `(x, y)`, a problem from `sj.problems.from_function`,
            one of `sj.landscapes` or its name, "gradient_noise", or a dict of these by name. None
            is all five lessons: those of `sj.landscapes`, and gradient noise.
        optimizers: By name, a function of the step size, or a built Optax transform, whose step
            size is already set. None is SGD, momentum, AdaGrad, RMSProp, Adam and Newton.
        learning_rates: The step sizes to choose among. None offers a lesson's own, smaller and
            larger ones, and those that are tuned for each optimizer on each landscape. Newton
            always tries the full step first.
        window: `((left, right), (bottom, top))`. None is a landscape's own, or else a square
            around the origin.
        steps: The length of a race.
        grid: Races are computed from `grid` by `grid` starts, and a click picks the nearest.
        seed: Seeds gradient noise and random optimizers.

    Example:
        >>> import optax
        >>> page = playground(lambda p: p @ p, {"Lion": optax.lion(0.1)}, grid=4, steps=10)
        >>> page.html.startswith("<!doctype html>")
        True
    """
    steps, grid = whole_number("steps", steps), whole_number("grid", grid)
    seed = whole_number("seed", seed, minimum=0)
    window = None if window is None else _checked_window(window)
    rates = None if learning_rates is None else _checked_rates(learning_rates)
    usual_races = optimizers is None and rates is None
    lessons = {
        name: lesson_on(_as_landscape(name, item, window), usual_races=usual_races)
        for name, item in _named(landscapes).items()
    }
    racers = _checked_optimizers(OPTIMIZERS if optimizers is None else optimizers)

    races = sum(
        (len(choices(lesson, rates)) if callable(racer) else 1) * max(len(lesson.batch_sizes), 1)
        for lesson in lessons.values()
        for racer in racers.values()
    )
    if (points := races * grid**2 * steps) > MAX_POINTS:
        raise ValueError(
            f"This page would hold {points:,} points, past the limit of {MAX_POINTS:,}. "
            "Lower grid or steps, or give fewer landscapes, optimizers or learning_rates."
        )
    scenes = [
        scene(name, lesson, racers, rates, grid=grid, steps=steps, seed=seed)
        for name, lesson in lessons.items()
    ]
    return render(scenes, racers, grid, steps)


def _named(landscapes: Any) -> dict[str, Any]:
    if landscapes is None:
        return {name.replace("_", " "): name for name in LESSONS}
    if not isinstance(landscapes, Mapping):
        name = getattr(landscapes, "name", None) or getattr(landscapes, "__name__", "function")
        name = landscapes if isinstance(landscapes, str) else name
        return {printable(name.strip("<>").replace("_", " ")): landscapes}
    if not landscapes:
        raise ValueError("landscapes is empty. Give at least one, or leave it out for the usual.")
    return {printable(str(name)): item for name, item in landscapes.items()}


def _as_landscape(name: str, item: Any, window: Window | None) -> Landscape:
    if isinstance(item, str) and item in LESSONS:
        item = LESSONS[item].landscape
    elif any(item is factory for factory in ALL.values()):
        item = item()
    elif callable(item):
        item = _as_problem(name, item, window)
    if not isinstance(item, FunctionProblem):
        raise ValueError(
            f"A landscape must be a function of a point (x, y), a from_function problem or one "
            f"of {', '.join(LESSONS)}, but got {item!r:.80}."
        )
    if getattr(starts.shapes(item.init), "shape", None) != (2,):
        raise ValueError(f"{name!r} must have a point (x, y) as its parameters, to be drawn.")
    start = np.asarray(starts.drawn(item.init, jax.random.key(0)))
    if isinstance(item, Landscape):
        return dataclasses.replace(item, init=start, window=window or item.window)
    reach = max(2.0, 1.25 * float(np.abs(start).max()))
    side = -reach, reach
    return Landscape(start, item.noise, item.fn, window or (side, side), ())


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


def _checked_optimizers(optimizers: Any) -> dict[str, Optimizer]:
    if not (isinstance(optimizers, Mapping) and optimizers):
        raise ValueError(
            "optimizers must be a dict by name, such as {'Adam': optax.adam}, "
            f"but got {optimizers!r:.80}."
        )
    return {printable(str(name)): _checked_optimizer(name, x) for name, x in optimizers.items()}


def _checked_optimizer(name: str, given: Any) -> Optimizer:
    optimizer = _of_step_size(name, given) if callable(given) else given
    built = optimizer(0.1) if callable(optimizer) else optimizer
    if not (hasattr(built, "init") and hasattr(built, "update")):
        raise ValueError(
            f"{name!r} must be an Optax transform, or a function of the step size that makes "
            f"one, but got {built!r:.80}."
        )
    return optimizer


def _of_step_size(name: str, factory: Callable[..., Any]) -> Callable[[float], Any]:
    """`factory` as a function of the step size: its `learning_rate`, or its one required input."""
    signature = inspect.signature(factory)
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    required = [p for p in named if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    keyword = "learning_rate"
    if len(required) == 1 and keyword not in signature.parameters:
        if required[0].kind is not required[0].KEYWORD_ONLY:
            return factory
        keyword = required[0].name
    try:
        signature.bind(**{keyword: 0.1})
    except TypeError as error:
        raise ValueError(
            f"{name!r} cannot be built from a step size alone: {error}. Give a function of the "
            "step size, such as lambda lr: optax.sgd(lr, momentum=0.9), or a built optimizer."
        ) from error
    return lambda rate: factory(**{keyword: rate})
