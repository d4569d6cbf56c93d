"""Optimizers' paths over a function of two parameters."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax
import numpy as np
import optax
import xarray as xr
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, LinearSegmentedColormap

from sgdjax import _xla, samplers
from sgdjax._arguments import whole_number
from sgdjax.engine.step import Method, method
from sgdjax.landscapes import Window
from sgdjax.plots import style
from sgdjax.plots.figures import Canvas, FigureOptions
from sgdjax.problems import Problem
from sgdjax.results.goals import Goal
from sgdjax.results.judging import judge

_GRID = 161
_LEVELS = 16
_SHADES = LinearSegmentedColormap.from_list("shades", ["0.8", "1.0"])
#: A path that strays this many times further than it starts from the origin is left to go.
_STRAY = 100


def paths(
    problem: Problem,
    runs: Mapping[str, Any] | xr.Dataset | xr.DataTree,
    *,
    ax: Axes | None = None,
    steps: int = 100,
    seed: int = 0,
    sampler: samplers.Sampler | None = None,
    window: Window | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws paths on a contour map of a problem with two parameters. Lower ground is darker.

    Args:
        problem: A landscape, `sj.problems.from_function(fn, start)`, or any other problem.
        runs: By name, a built optimizer to run from the problem's start, or an array of points.
            Or a result with the metrics `x` and `y`, of which each method's best run is drawn.
        ax: The axes to draw on.
        steps: How long the optimizers run.
        seed: Which noise, batches and start they all get.
        sampler: A built sampler. By default, every step sees all the data.
        window: `((left, right), (bottom, top))`. By default the landscape's, or around the paths.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.

    Examples:
        >>> import sgdjax as sj
        >>> ax = sj.plots.paths(sj.landscapes.valley(), {"SGD": sj.optim.sgd(0.035)}, steps=60)
        >>> len(ax.lines[0].get_xdata())
        61
    """
    _require_problem(problem)
    if (size := len(ravel_pytree(problem.initial(jax.random.key(0))[0])[0])) != 2:
        raise ValueError(f"paths needs a problem with two parameters, but this one has {size}.")
    if isinstance(runs, xr.Dataset | xr.DataTree):
        runs = _recorded(runs)
    _require_names("runs", runs)
    built = {n: run for n, run in runs.items() if isinstance(run, optax.GradientTransformation)}
    ran = tracks(problem, built, steps=steps, seed=seed, sampler=sampler)
    drawn = {str(name): _checked_points(name, run) for name, run in {**runs, **ran}.items()}
    window = window or getattr(problem, "window", None) or _around(list(drawn.values()))

    mark: dict[str, Any] = {"linestyle": "none", "color": "black", "markerfacecolor": "white"}
    with Canvas([""], ax, **options) as canvas:
        ax, looks = canvas.ax, canvas.looks(drawn)
        _draw_map(ax, problem, window)
        for name, points in drawn.items():
            sound = _until_divergence(problem, points, window)
            _draw_track(ax, canvas.text(name), sound, looks[name], window)
        starts = np.reshape([points[0] for points in drawn.values()], (-1, 2))
        ax.plot(*starts.T, marker="s", label="start", **mark)
        ax.plot([], [], marker="o", linestyle="none", color=style.KEY_COLOR, label="end")
        if minima := getattr(problem, "minima", ()):
            ax.plot(*np.transpose(minima), marker="*", ms=15, zorder=1.5, label="minimum", **mark)
        ax.set(xlim=window[0], ylim=window[1], xlabel="$x_1$", ylabel="$x_2$")
        ax.spines[:].set_visible(True)
    return ax


def tracks(
    problem: Problem,
    optimizers: Mapping[str, optax.GradientTransformation],
    *,
    steps: int = 100,
    seed: int = 0,
    sampler: samplers.Sampler | None = None,
) -> dict[str, np.ndarray]:
    """The points that `paths` draws: for each built optimizer, the start and a row for each step.

    The problem may have any number of parameters, which come flat. The other arguments are those
    of `paths`.

    Examples:
        >>> import sgdjax as sj
        >>> bowl = sj.problems.from_function(lambda w: w @ w, [8.0])
        >>> sj.plots.tracks(bowl, {"SGD": sj.optim.sgd(0.25)}, steps=3)["SGD"].tolist()
        [[8.0], [4.0], [2.0], [1.0]]
    """
    _require_problem(problem)
    _require_names("optimizers", optimizers)
    key = jax.random.key(whole_number("seed", seed, minimum=0))
    steps, sampler = whole_number("steps", steps), sampler or samplers.full(problem.n)
    runners = {name: method(problem, rule, sampler) for name, rule in optimizers.items()}
    return {
        name: np.asarray(_xla.jit_for(runner, _track, "steps")(runner, key, steps=steps))
        for name, runner in runners.items()
    }


def _require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"A path needs a problem, but got a {type(problem).__name__}. "
            "Make one of a function with sj.problems.from_function(fn, start)."
        )


def _require_names(argument: str, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(
            f"{argument} must be a dict by name, such as {{'SGD': sj.optim.sgd(0.1)}}."
        )


def _track(runner: Method, key: jax.Array, steps: int) -> jax.Array:
    def advance(state: Any, _: None) -> tuple[Any, jax.Array]:
        return runner.step(state)[0], ravel_pytree(runner.eval_params(state))[0]

    return jax.lax.scan(advance, runner.init(key), length=steps + 1)[1]


def _heights(problem: Problem, points: jax.Array) -> jax.Array:
    _, unravel = ravel_pytree(problem.initial(jax.random.key(0))[0])
    return jax.lax.map(jax.vmap(lambda point: problem.loss(unravel(point))), points)


def _recorded(results: xr.Dataset | xr.DataTree) -> dict[str, np.ndarray]:
    """The first seed's path at each method's best settings."""
    x, y = (Goal.of(results, name) for name in "xy")
    contests = judge(results, Goal.of(results), equal_work=False).values()
    chosen = (row.entry.curve for contest in contests for row in contest.rows)
    return {
        style.method_label(c): np.stack([c.in_metric(x).values[0], c.in_metric(y).values[0]], 1)
        for c in chosen
    }


def _checked_points(name: Any, points: Any) -> np.ndarray:
    if np.ndim(points) != 2 or np.shape(points)[1] != 2 or not len(points):
        raise ValueError(
            f"{name!r} must be a built optimizer, such as sj.optim.sgd(0.1), or points of shape "
            f"(steps, 2), but is a {type(points).__name__} of shape {np.shape(points)}."
        )
    return np.asarray(points, float)


def _around(lines: list[np.ndarray]) -> Window:
    """A window on the starts, and on the paths that did not stray."""
    points = [track[:1] for track in lines] or [np.zeros((1, 2))]
    reach = _STRAY * max(np.abs(points).max(), 1)
    points += [track for track in lines if (np.abs(track) < reach).all()]
    low, high = np.vstack(points).min(axis=0), np.vstack(points).max(axis=0)
    room = 0.25 * (high - low).max() or 1
    return (low[0] - room, high[0] + room), (low[1] - room, high[1] + room)


def _draw_map(ax: Axes, problem: Problem, window: Window) -> None:
    x, y = np.meshgrid(*(np.linspace(low, high, _GRID) for low, high in window))
    points = np.stack([x, y], axis=-1)
    heights = np.ma.masked_invalid(_xla.jit_for(problem, _heights)(problem, points))
    if heights.count() and heights.max() > heights.min():
        # Round a minimum, area grows as the radius squared, so these rings are evenly spaced.
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0, 1, _LEVELS) ** 2))
        ax.contourf(x, y, heights, levels, cmap=_SHADES, norm=BoundaryNorm(levels, _SHADES.N))
        ax.contour(x, y, heights, levels, colors="0.65", linewidths=0.4, linestyles="-", zorder=1)


def _until_divergence(problem: Problem, points: np.ndarray, window: Window) -> np.ndarray:
    """A path, with NaN where it is far out of the window, unless it ends lower than it began."""
    low, high = np.transpose(window)
    is_near = (np.abs(points - low) < _STRAY**2 * (high - low)).all(axis=1, keepdims=True)
    if is_near.all():
        return points
    ((first, last),) = _xla.jit_for(problem, _heights)(problem, points[None, [0, -1]])
    return points if last < first else np.where(is_near, points, np.nan)


def _draw_track(ax: Axes, label: str, points: np.ndarray, look: dict, window: Window) -> None:
    low, high = np.transpose(window)
    is_lost = ~np.isfinite(points).all(axis=1)
    points = points[: is_lost.argmax()] if is_lost.any() else points
    is_inside = len(points) > 0 and ((low <= points[-1]) & (points[-1] <= high)).all()
    fate = " (diverged)" if is_lost.any() else "" if is_inside else " (ends off the map)"
    line: style.Look = look | {"marker": ".", "markersize": 3, "linewidth": 1.5}
    ax.plot(*points.T, label=label + fate, **line)
    if not fate:
        ax.plot(*points[-1], "o", color=look["color"], markeredgecolor="white", zorder=3)
