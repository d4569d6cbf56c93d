"""Runs of plain SGD at the theory's step sizes, and the panels that show them."""

import math
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import sgdjax as sj
from sgdjax.plots.style import PALETTE
from sgdjax.samplers import Sampler
from sgdjax.theory import Constants

SEEDS, RECORDS = 16, 200

Table = list[dict[str, Any]]
Outcome = tuple[Figure, list[Table]]


class Errors(NamedTuple):
    """The mean of |x - x*|^2 over seeds, and its bound, as fractions of |x0 - x*|^2."""

    evaluations: np.ndarray
    mean: np.ndarray
    bound: np.ndarray

    def work_to(self, tolerance: float) -> float:
        """The gradient evaluations until the mean first reaches the tolerance."""
        reached = self.mean <= tolerance
        return float(self.evaluations[reached.argmax()]) if reached.any() else math.inf

    @property
    def obeys_bound(self) -> bool:
        return bool(np.all(self.mean <= self.bound * (1 + 1e-5)))

    def draw(
        self, ax: Axes, label: str, n: int, style: str = "-", *, with_bound: bool = True
    ) -> None:
        (line,) = ax.semilogy(self.evaluations / n, self.mean, style, label=label)
        if with_bound:
            ax.semilogy(self.evaluations / n, self.bound, ":", color=line.get_color())
        ax.set(xlabel="epochs", ylabel="relative squared distance")
        ax.legend(frameon=False, fontsize="small")


def run(constants: Constants, sampler: Sampler, learning_rate: Any, steps: int) -> Errors:
    initial = constants.initial_squared_distance
    result = sj.sweep(
        constants.problem,
        sampler=sampler,
        learning_rate=learning_rate,
        steps=steps,
        seeds=SEEDS,
        records=RECORDS,
        metrics=["squared_distance"],
    )
    return Errors(
        result["gradient_evaluations"].mean("seed").values,
        result["squared_distance"].mean("seed").values / initial,
        sj.theory.bound(constants, sampler, learning_rate, result["step"].values) / initial,
    )


def run_to(constants: Constants, sampler: Sampler, tolerance: float) -> Errors:
    """Theorem 3.1's step size, until the tolerance is met, which is often long before it says."""
    rate = sj.theory.step_size(constants, sampler, tolerance)
    proved_steps = sj.theory.iterations(constants, sampler, tolerance)
    for fraction in 1 / 16, 1 / 4, 1 / 2, 1:
        errors = run(constants, sampler, rate, math.ceil(fraction * proved_steps))
        if errors.mean.min() <= tolerance:
            break
    return errors


def panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    size = 4.2 * columns, 3.3 * rows
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for ax in axes.flat:
        ax.set_prop_cycle(color=PALETTE)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes
