"""The experiments' problems. They start from a standard normal point, as in the paper."""

from pathlib import Path
from typing import Any

import numpy as np

import sgdjax as sj
from sgdjax.problems import Problem


def start(d: int) -> np.ndarray:
    return np.random.default_rng(1).normal(size=d)


def gaussian(loss: str, n: int, d: int, l2: float | None = None) -> Problem:
    """Normal features, with normal targets for ridge and fair signs for logistic."""
    random = np.random.default_rng(0)
    X, y = random.normal(size=(n, d)), random.normal(size=n)
    return getattr(sj.problems, loss)(X, y if loss == "ridge" else y > 0, l2=l2, init=start(d))


def from_file(loss: str, path: Path, **options: Any) -> Problem:
    data = sj.datasets.load(path)
    return getattr(sj.problems, loss)(data.X, data.y, **{"init": start(data.X.shape[1]), **options})


def pca(n: int = 1000, d: int = 10) -> Problem:
    """Terms `x'(a a' + D) x / 2 + b.x` that are not convex, though the D cancel in their mean."""
    random = np.random.default_rng(0)
    rows, linear = random.uniform(0, 10, (n, d)), random.uniform(0, 10, d)
    diagonals = random.permuted(np.resize([11.0, -11.0], (d, n)), axis=1).T
    hessians = rows[:, :, None] * rows[:, None, :] + diagonals[:, :, None] * np.eye(d)
    return sj.problems.quadratic(hessians, np.tile(linear, (n, 1)), init=start(d))
