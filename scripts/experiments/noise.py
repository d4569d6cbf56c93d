"""Claim: the step size grows linearly up to the optimal batch size, which grows with the noise."""

import math
from pathlib import Path

import numpy as np

import sgdjax as sj
from scripts.experiments import batch_sizes, measuring, setups
from sgdjax.problems import Problem
from sgdjax.samplers import nice

TOLERANCE = 1e-3


def planted(n: int, d: int, noise: float) -> Problem:
    """Least squares whose targets are a linear function plus normal noise."""
    random = np.random.default_rng(0)
    X = random.normal(size=(n, d))
    y = X @ random.normal(size=d) + noise * random.normal(size=n)
    return sj.problems.ridge(X, y, l2=0, init=setups.start(d))


def run(data: Path | None) -> measuring.Outcome:
    problems = {"over-parameterised": planted(100, 400, 1.0)}
    problems |= {f"noise {noise:g}": planted(4096, 10, noise) for noise in (0.1, 0.3, 1.0)}
    figure, axes = measuring.panels(2, 3)
    rates_ax, optimal_ax, *work_axes = axes.flat
    rows = []
    for (name, problem), ax in zip(problems.items(), work_axes, strict=True):
        constants = sj.theory.constants(problem)
        row = batch_sizes.work_by_batch_size(name, constants, TOLERANCE, ax)
        n, optimal = problem.n, row["optimal batch size"]
        sizes = np.union1d(optimal, np.geomspace(1, n, 60).round())
        rates = {size: sj.theory.step_size(constants, nice(n, size), TOLERANCE) for size in sizes}
        marked = [list(rates).index(optimal)]
        rates_ax.loglog(sizes, rates.values(), "o-", markevery=marked, label=name)
        slopes = {"slope below": slope(rates, 1, optimal), "slope above": slope(rates, optimal, n)}
        rows.append(row | slopes)
    rates_ax.set(title="dots: optimal batch sizes", xlabel="batch size", ylabel="step size")
    rates_ax.legend(frameon=False, fontsize="small")

    noises = np.geomspace(0.01, 10, 25)
    constants = [sj.theory.constants(planted(4096, 10, noise)) for noise in noises]
    optimal_ax.loglog(noises, [sj.theory.optimal_batch_size(c, nice, TOLERANCE) for c in constants])
    optimal_ax.set(xlabel="noise in the targets", ylabel="optimal batch size")
    return figure, [rows]


def slope(rates: dict[float, float], low: int, high: int) -> float | str:
    """The exponent of the step size's growth between two batch sizes."""
    return math.log(rates[high] / rates[low]) / math.log(high / low) if high > low else "none"
