"""What theory predicts, drawn over what runs measure."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from sgdjax import exact
from sgdjax.plots import style
from sgdjax.plots.convergence import convergence
from sgdjax.plots.figures import Canvas, FigureOptions
from sgdjax.problems import Problem
from sgdjax.sweeping import sweep
from sgdjax.sweeping.api import checked_sweep
from sgdjax.sweeping.bounds import bound_for
from sgdjax.sweeping.grid import Sweep

_METRICS = ("squared_distance", "suboptimality")
_HEADROOM = 100
_EXACT_LOOK: dict[str, Any] = {"color": "black", "linewidth": 0.9, "dashes": (4, 2.5), "zorder": 3}


def prediction(
    problem: Problem,
    metric: str = "squared_distance",
    *,
    ax: Axes | None = None,
    x: str = "epoch",
    seeds: Any = 64,
    **arguments: Any,
) -> Axes:
    """Runs plain SGD, and draws its mean over seeds with the exact curve and the theorem's bound.

    The exact curve is there for the problems that `sj.exact` takes. The bound is there for the
    squared distance, at the step sizes that the theorems cover.

    Args:
        problem: What to minimise.
        metric: `squared_distance` or `suboptimality`.
        ax: The axes to draw on.
        x: `epoch`, `step` or `gradient_evaluations`.
        seeds: A count or a list.
        **arguments: Those of `sj.sweep`, such as a plan's `arguments`, and those of
            `FigureOptions`.
    """
    if metric not in _METRICS:
        raise ValueError(f"metric must be {' or '.join(_METRICS)}, but got {metric!r}.")
    if x not in ("epoch", "step", "gradient_evaluations"):
        raise ValueError(f"x must be epoch, step or gradient_evaluations, but got {x!r}.")
    options = {
        name: arguments.pop(name) for name in FigureOptions.__annotations__ & arguments.keys()
    }
    arguments |= {"seeds": seeds, "metrics": [metric], "keep_params": False}
    grid = checked_sweep(problem, **arguments)
    if not grid.is_plain_sgd:
        raise ValueError(
            "Predictions are for plain SGD. For another optimizer or estimator, pass the result "
            "of sj.sweep to sj.plots.convergence."
        )
    curves = list(_exact_curves(grid, metric))
    has_bound = False
    with contextlib.suppress(ValueError):
        has_bound = metric == _METRICS[0] and bound_for(grid, grid.stops(), True) is not None
    result = sweep(problem, **{"bounds": has_bound, **arguments})
    with Canvas([""], ax, **options) as canvas:
        ax = convergence(
            result, metric, ax=canvas.ax, x=x, legend=False, colors=options.get("colors")
        )
        for size, steps, values in curves:
            per_step = {"step": 1, "epoch": size / problem.n, "gradient_evaluations": size}[x]
            ax.plot(steps * per_step, values, label="exact mean", **_EXACT_LOOK)
    return ax


def forecasts(
    results: Mapping[str, xr.Dataset],
    predicted: Mapping[str, tuple[np.ndarray, np.ndarray]],
    target: float,
) -> Axes:
    """Draws each method's squared distance by gradient evaluations, with what was predicted."""
    with Canvas([""], None) as canvas:
        ax, x = canvas.ax, "gradient_evaluations"
        convergence(results, "squared_distance", ax=ax, x=x, bounds=False, legend=False)
        looks = canvas.looks(results)
        for name, (work, distances) in predicted.items():
            color = looks[name]["color"]
            ax.plot(work, distances, color=color, linestyle=":", linewidth=1.2)
            ax.plot(work[-1], distances[-1], "o", color=color, fillstyle="none", clip_on=False)
        key: dict[str, Any] = {"linestyle": ":", "marker": "o", "fillstyle": "none"}
        ax.plot([], [], color=style.KEY_COLOR, label="predicted", **key)
        ax.axhline(target, color="0.6", linestyle="--", linewidth=1, label="tolerance")
        means = np.concatenate([one["squared_distance"].values.mean(0) for one in results.values()])
        style.log_scale(ax, target / 10, 2 * min(means.max(), _HEADROOM * means[0]))
        ends = [work[-1] for work, _ in predicted.values()]
        ax.set_xscale("log", nonpositive="mask")
        ax.set_xlim(max(min(ends) / 100, 1), 1.5 * max(ends))
    return ax


def _exact_curves(grid: Sweep, metric: str) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    if not exact.applies_to(grid.problem):
        return
    for sampler, sizes, steps in zip(grid.samplers, grid.step_sizes, grid.stops(), strict=True):
        shape = 1.0 if sizes.schedule is None else exact.rates_of(sizes.schedule, steps[-1])
        for rate in sizes.rates or [1.0]:
            values = getattr(exact, metric)(grid.problem, sampler, rate * shape, steps)
            yield sampler.batch_size, steps, values
