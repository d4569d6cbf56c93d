"""Claim: among the samplings, the one with the optimal batch size needs the least work."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import sgdjax as sj
from scripts.experiments import measuring, setups, switching
from sgdjax.samplers import independent, nice, single
from sgdjax.theory import Constants


def on_convex_losses(data: Path | None) -> measuring.Outcome:
    cases = {"logistic, synthetic": (setups.gaussian("logistic", 200, 10, l2=0.1), 20, 1e-3)}
    if data:
        problem = setups.from_file("logistic", data / "w8a", l2=1e-2, init=None)
        cases["logistic, w8a"] = problem, problem.n // 5, 1e-2
    figure, axes = measuring.panels(len(cases), 2)
    samplings, sizes = [], []
    for (name, (problem, size, tolerance)), (left, right) in zip(cases.items(), axes, strict=True):
        constants = sj.theory.constants(problem)
        samplings += compare_samplings(name, constants, size, tolerance, left)
        sizes.append(work_by_batch_size(name, constants, tolerance, right))
    return figure, [samplings, sizes]


def on_pca(data: Path | None) -> measuring.Outcome:
    constants = sj.theory.constants(setups.pca())
    figure, ((left, middle, right),) = measuring.panels(1, 3)
    return figure, [
        [switching.compare("PCA", constants, left)],
        compare_samplings("PCA", constants, constants.n // 10, 1e-3, middle),
        [work_by_batch_size("PCA", constants, 1e-3, right)],
    ]


def compare_samplings(
    name: str, constants: Constants, fixed_size: int, tolerance: float, ax: Axes
) -> measuring.Table:
    n = constants.n
    samplers = {"single": single(n)}
    for factory in nice, independent:
        optimal = sj.theory.optimal_batch_size(constants, factory, tolerance)
        samplers[f"{factory.__name__}, {fixed_size}"] = factory(n, fixed_size)
        samplers[f"{factory.__name__}, {optimal} (optimal)"] = factory(n, optimal)
    rows = []
    for label, sampler in samplers.items():
        errors = measuring.run_to(constants, sampler, tolerance)
        errors.draw(ax, label, n, "--" if "independent" in label else "-", with_bound=False)
        rows.append(
            {
                "problem": name,
                "sampling": label,
                "predicted work": sj.theory.work(constants, sampler, tolerance),
                "measured work": errors.work_to(tolerance),
                "under the bound": errors.obeys_bound,
            }
        )
    ax.axhline(tolerance, color="0.7", linewidth=0.8)
    ax.set(title=name, ylim=(tolerance / 50, 2))
    ax.set_xscale("log", nonpositive="mask")
    ax.legend(frameon=False, fontsize="x-small", loc="lower left", ncols=2)
    return rows


def work_by_batch_size(
    name: str, constants: Constants, tolerance: float, ax: Axes
) -> dict[str, Any]:
    """The work of `nice` at powers of four up to 4096, and around the optimal batch size."""
    n, optimal = constants.n, sj.theory.optimal_batch_size(constants, nice, tolerance)
    powers = (4**power for power in range(7))
    sizes = sorted({min(max(size, 1), n) for size in (*powers, optimal // 2, optimal, 2 * optimal)})
    measured = {
        size: measuring.run_to(constants, nice(n, size), tolerance).work_to(tolerance)
        for size in sizes
    }
    grid = np.union1d(sizes, np.geomspace(1, n, 60).round())
    predicted = [sj.theory.work(constants, nice(n, size), tolerance) for size in grid]
    (line,) = ax.loglog(sizes, measured.values(), "o-", markersize=4, label="measured")
    ax.loglog(grid, predicted, ":", color=line.get_color(), label="predicted")
    ax.axvline(optimal, color="0.7", linewidth=0.8, label=f"optimal: {optimal}")
    ax.set(title=name, xlabel="batch size", ylabel="gradient evaluations")
    ax.legend(frameon=False, fontsize="small")
    best = min(sizes, key=measured.__getitem__)
    return {
        "problem": name,
        "optimal batch size": optimal,
        "measured best": best,
        "work at the optimal / at the best": measured[optimal] / measured[best],
        "within 10%": measured[optimal] <= 1.1 * measured[best],
    }
