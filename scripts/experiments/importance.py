"""Claim: with importance sampling, the work no longer depends on the largest L_i."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import sgdjax as sj
from scripts.experiments import measuring, setups
from sgdjax.problems import Problem

TOLERANCE = 1e-3


def with_one_long_row(length: float) -> Problem:
    """Least squares with little noise, on 2,000 rows of norm 1 but for the first."""
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 10))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    X[0] *= length
    y = X @ random.normal(size=10) + 0.01 * random.normal(size=2000)
    return sj.problems.ridge(X, y, init=setups.start(10))


def run(data: Path | None) -> measuring.Outcome:
    figure, (axes,) = measuring.panels(1, 2 if data else 1)
    rows = [compare(f"one row x {length}", with_one_long_row(length)) for length in (1, 3, 10, 30)]
    ratios = [row["Lmax / mean L"] for row in rows]
    for label in "uniform", "importance":
        axes[0].loglog(ratios, [row[label] for row in rows], "o-", label=label)
    axes[0].set(title="ridge, synthetic", xlabel="Lmax / mean L", ylabel="gradient evaluations")
    axes[0].legend(frameon=False, fontsize="small")
    if data:
        # The features are unscaled: at l2 = 1/n either method would need over 1e10 steps.
        scale = sj.theory.constants(setups.from_file("logistic", data / "australian"))
        problem = setups.from_file("logistic", data / "australian", l2=scale.mean_smoothness / 100)
        rows.append(compare("australian", problem, axes[1]))
    return figure, [rows]


def compare(name: str, problem: Problem, ax: Axes | None = None) -> dict[str, Any]:
    """The work of single rows, drawn uniformly and with partial bias."""
    constants = sj.theory.constants(problem)
    row = {"problem": name, "Lmax / mean L": constants.max_smoothness / constants.mean_smoothness}
    obeys_bounds = True
    for label, scores in ("uniform", None), ("importance", sj.theory.importance(constants)):
        sampler = sj.samplers.single(problem.n, importance=scores)
        errors = measuring.run_to(constants, sampler, TOLERANCE)
        row[label] = errors.work_to(TOLERANCE)
        obeys_bounds &= errors.obeys_bound
        if ax:
            errors.draw(ax, label, problem.n)
            ax.set_title(name)
            ax.set_xscale("log", nonpositive="mask")
    return row | {"gain": row["uniform"] / row["importance"], "under the bounds": obeys_bounds}
