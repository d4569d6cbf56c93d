"""Claim: the theorems need neither a convex f nor bounded gradients."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import sgdjax as sj
from scripts.experiments import measuring, setups, switching

N, D, RIPPLE = 100, 5, 0.75


def height(x: Any, sin: Any = np.sin) -> Any:
    """Its curvature, 1 + 2 RIPPLE cos(2x), runs from -0.5 to 2.5."""
    return x**2 / 2 + RIPPLE * sin(x) ** 2


def slope(x: np.ndarray) -> np.ndarray:
    return x + RIPPLE * np.sin(2 * x)


def run(data: Path | None) -> measuring.Outcome:
    # f_i = scales[i] * sum(height(x)) + tilts[i] @ x, so f = sum(height(x)) and x* = 0.
    scales = np.linspace(0.5, 1.5, N)
    tilts = np.random.default_rng(0).normal(size=(N, D))
    tilts -= tilts.mean(axis=0)
    problem = sj.problems.from_loss(
        lambda x, term: term[0] * jnp.sum(height(x, jnp.sin)) + term[1] @ x,
        (scales, tilts),
        10 * setups.start(D),
    )
    # The ratio is least near 2, and tends to 1 far away.
    line = np.linspace(0.01, 8, 8000)
    mu = np.floor(100 * np.min(2 * (line * slope(line) - height(line)) / line**2)) / 100
    smoothness = (1 + 2 * RIPPLE) * scales
    constants = sj.theory.constants(
        problem, convex=False, strong_convexity=mu, example_smoothness=smoothness
    )

    figure, ((left, middle, right),) = measuring.panels(1, 3)
    left.plot(line, slope(line))
    left.set(title="f is not convex: its slope falls in places", xlabel="x", ylabel="f'(x)")

    distances = np.geomspace(1e-2, 1e3, 200)
    points = distances[:, None] * np.ones(D) / np.sqrt(D)
    squares = [np.sum(np.square(np.outer(scales, slope(x)) + tilts)) / N for x in points]
    lemma = sj.theory.gradient_bound(constants, sj.samplers.single(N), height(points).sum(axis=1))
    middle.loglog(distances, squares, label="exact")
    middle.loglog(distances, lemma, ":", label="Lemma 2.4")
    middle.set(title="gradients are not bounded", xlabel="|x - x*|", ylabel="E |gradient|^2")
    middle.legend(frameon=False, fontsize="small")

    facts = {"mu": mu, "least curvature": 1 - 2 * RIPPLE, "under Lemma 2.4": all(squares <= lemma)}
    return figure, [[facts], [switching.compare("rippled bowl", constants, right)]]
