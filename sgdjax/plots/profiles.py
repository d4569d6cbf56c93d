"""How methods compare over several data sets: performance profiles and ranks."""

from typing import Any, Unpack

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from sgdjax._text import counted, in_words, shown
from sgdjax.plots import style
from sgdjax.plots.figures import Canvas, FigureOptions
from sgdjax.results import mean_ranks, performance_profile, ranking
from sgdjax.results.comparisons import Results
from sgdjax.results.curves import WORK_UNITS
from sgdjax.results.goals import Target


def profile(
    results: Results,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    measure: str = "passes",
    target: Target = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws the share of data sets on which each method is within a factor of the best.

    This is the performance profile of Dolan and Moré (2002). A curve starts at the share on which
    its method is the fastest, and ends at the share on which it reaches the target at all.

    Args:
        results: A dict by data set of what `sj.compare` or `sj.tune` returned.
        metric: As in `sj.results.ranking`, as are `target` and `maximize`.
        ax: The axes to draw on. By default, a figure of one column's width.
        measure: The unit of the work to the target, or `final` to compare final errors.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.
    """
    table = ranking(results, metric, measure=measure, target=target, maximize=maximize)
    shares = performance_profile(table)
    end = max(shares.index[-1] ** 1.15, 2)
    # Markers at different places show which curves lie on top of each other.
    places = np.geomspace(1, end, 4 * len(shares.columns) + 2)[1:-1]
    factors = np.union1d(shares.index, [*places, end])
    shares = shares.reindex(factors, method="ffill")
    with Canvas([""], ax, **_for_print(ax, options)) as canvas:
        ax, looks = canvas.ax, canvas.looks(shares.columns)
        for index, (name, share) in enumerate(shares.items()):
            marked = factors.searchsorted(places[index :: len(shares.columns)]).tolist()
            look: Any = looks[name] | {"markevery": marked, "markersize": 5, "linewidth": 1.9}
            ax.step(factors, share, where="post", label=canvas.text(name), **look)
        ax.set(xscale="log", xlim=(1, end), ylim=(-0.03, 1.03))
        style.plain_ticks(ax.xaxis)
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        ax.set_xlabel(canvas.text(f"{_score(table)}, over the best method's", 3.2))
        ax.set_ylabel(f"share of {counted(table['data'].nunique(), 'data set')}")
        ax.grid(alpha=0.25, linewidth=0.5)
    return ax


def ranks(
    results: Results,
    metric: str | None = None,
    *,
    ax: Axes | None = None,
    measure: str | None = None,
    target: Target = None,
    maximize: bool | None = None,
    **options: Unpack[FigureOptions],
) -> Axes:
    """Draws each method's mean rank over the data sets, best first, and its rank on each.

    Args:
        results: A dict by data set of what `sj.compare` or `sj.tune` returned.
        metric: As in `sj.results.ranking`, as are `measure`, `target` and `maximize`.
        ax: The axes to draw on. By default, a figure of one column's width.
        **options: `legend`, `width`, `math` and `colors`, as in `FigureOptions`.
    """
    table = ranking(results, metric, measure=measure, target=target, maximize=maximize)
    means = mean_ranks(table)
    with Canvas([""], ax, **_for_print(ax, options)) as canvas:
        ax, looks = canvas.ax, canvas.looks(means.index)
        for row, (name, mean) in enumerate(means.items()):
            counts = table.loc[table["method"] == name, "rank"].value_counts()
            color, areas = looks[name]["color"], 130 * counts / counts.sum()
            ax.scatter(counts.index, [row] * len(counts), areas, [color], alpha=0.4, linewidth=0)
            ax.plot(mean, row, "|", color=color, markersize=14, markeredgewidth=2.5)
        ax.plot([], [], "|", color=style.KEY_COLOR, ms=10, markeredgewidth=2.5, label="mean")
        ax.scatter([], [], 40, style.KEY_COLOR, alpha=0.4, lw=0, label="area: share of data sets")
        labels = [canvas.text(f"{name} ({shown(mean, 3)})", 1.3) for name, mean in means.items()]
        ax.set_yticks(range(len(means)), labels)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        ax.set(xlim=(0.6, len(means) + 0.4), ylim=(len(means) - 0.4, -0.6))
        ax.set_xlabel(canvas.text(f"rank by {_score(table)}", 2.5))
        ax.grid(alpha=0.25, linewidth=0.5)
        lines = 1 + max(label.count("\n") for label in labels)
        canvas.resize(0, 0.45 + len(means) * (0.08 + 0.12 * lines))
    return ax


def _for_print(ax: Axes | None, options: FigureOptions) -> Any:
    return {"width": "column" if ax is None else None, **options}


def _score(table: Any) -> str:
    metric, measure = table[["metric", "measure"]].iloc[0]
    if measure == "final":
        return f"final {in_words(metric)}"
    return f"{WORK_UNITS[measure].removesuffix(' over the data')} to the target"
