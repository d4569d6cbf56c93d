"""SAGA against scikit-learn's, the cost of a step against n, and the work to converge.

python -m scripts.benchmarks.estimators [--data FOLDER] [speed] [wide] [scaling] [convergence]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import sgdjax as sj
from scripts.benchmarks.cases import arrays
from sgdjax._machine import core_count

SEEDS = 16
L2 = 1e-3
REPEATS = 3
#: Data, whether scikit-learn gets it sparse, and epochs.
RACES = [
    ("10000x20", False, 40),
    ("10000x100", False, 15),
    ("5000x1000", False, 5),
    ("a9a", True, 10),
    ("w8a", True, 8),
]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peer_fits(X: Any, y: np.ndarray, epochs: int) -> np.ndarray:
    """scikit-learn's weights for each seed, fitted on all cores."""

    def fit(seed: int) -> np.ndarray:
        settings = {"solver": "saga", "fit_intercept": False, "tol": 0, "max_iter": epochs}
        model = LogisticRegression(C=1 / (len(y) * L2), random_state=seed, **settings)
        return model.fit(X, y).coef_.ravel()

    with ThreadPoolExecutor(core_count()) as pool:  # Its loop releases the GIL.
        return np.array(list(pool.map(fit, range(SEEDS))))


def race(data: str, is_sparse: bool, epochs: int, folder: Path | None) -> None:
    """Both take the same steps in float32, at scikit-learn's step size."""
    X, y = arrays(data, "logistic", folder)
    problem = sj.problems.logistic(X, y, l2=L2)
    X = (scipy.sparse.csr_matrix(X) if is_sparse else X).astype(np.float32)
    smoothness = sj.theory.constants(problem).max_smoothness
    rate = 1 / (2 * smoothness + min(2 * problem.n * L2, smoothness))

    def ours() -> np.ndarray:
        settings = {"batch_size": 1, "learning_rate": rate, "records": 1, "metrics": ["loss"]}
        result = sj.sweep(
            problem, estimator=sj.estimators.saga, seeds=SEEDS, epochs=epochs, **settings
        )
        return result["params"].values

    def theirs() -> np.ndarray:
        return peer_fits(X, y, epochs)

    losses = [np.mean(jax.vmap(problem.loss)(run())) for run in (ours, theirs)]
    turns = np.array([[seconds(ours), seconds(theirs)] for _ in range(REPEATS)])
    own, peer = np.median(turns, axis=0) / (SEEDS * epochs * problem.n) * 1e9
    print(
        f"| {data} | {'sparse' if is_sparse else 'dense'} | {own:.0f} | {peer:.0f} | "
        f"{np.median(turns[:, 1] / turns[:, 0]):.1f} | {losses[0]:.4f} | {losses[1]:.4f} |"
    )


def speed(folder: Path | None) -> None:
    print("| data | its input | SAGA, ns a step | scikit-learn | speed-up | our loss | its loss |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for data, is_sparse, epochs in RACES:
        if folder or not is_sparse:
            race(data, is_sparse, epochs, folder)


def wide(folder: Path | None) -> None:
    """scikit-learn updates only the weights that a row touches, and we update them all."""
    print("| data | SAGA, µs a step | scikit-learn | speed-up |")
    print("|---|--:|--:|--:|")
    if folder:
        X, y = arrays("news20.bz2", "softmax", folder)
        own = step_time(sj.problems.softmax(X, y, l2=L2), sj.estimators.saga, steps=60)
        # Rebuilding it narrows the indices to the int32 that scikit-learn needs.
        X = scipy.sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape, np.float32)
        peer = seconds(lambda: peer_fits(X, y, epochs=1)) / (SEEDS * len(y))
        print(f"| news20 | {own * 1e6:.0f} | {peer * 1e6:.1f} | {peer / own:.3f} |")


def scaling(folder: Path | None) -> None:
    """The time of extra steps, so that the table's allocation and the records cancel."""
    print("| n, with 8 features | minibatch, ns a step | SAGA | SVRG, with its passes |")
    print("|--:|--:|--:|--:|")
    for n in 1000, 1_000_000:
        problem = sj.problems.logistic(*arrays(f"{n}x8", "logistic", None), l2=L2)
        makers = sj.estimators.minibatch, sj.estimators.saga, sj.estimators.svrg
        print(f"| {n:,} |", *(f"{step_time(problem, maker) * 1e9:.0f} |" for maker in makers))


def step_time(problem: sj.problems.Problem, estimator: Any, steps: int = 300_000) -> float:
    def run(steps: int) -> float:
        settings = {"batch_size": 1, "learning_rate": 0.01, "records": 1, "metrics": ["loss"]}
        return seconds(
            lambda: sj.sweep(problem, estimator=estimator, seeds=SEEDS, steps=steps, **settings)
        )

    run(1)
    return np.median([run(1 + steps) - run(1) for _ in range(REPEATS)]) / (steps * SEEDS)


def convergence(folder: Path | None) -> None:
    """In float64, at the default step size and batch size 1."""
    print("| data | estimator | epochs to 1e-10, slowest of 4 seeds | in passes | proved passes |")
    print("|---|---|--:|--:|--:|")
    for data, epochs in [("a9a", 40), ("heart_scale", 150)] if folder else []:
        problem = sj.problems.logistic(*arrays(data, "logistic", folder), l2=L2)
        constants, sampler = sj.theory.constants(problem), sj.samplers.nice(problem.n, 1)
        for estimator in sj.estimators.saga(), sj.estimators.svrg():
            length = {"epochs": epochs, "records": epochs, "metrics": ["squared_distance"]}
            with jax.enable_x64():
                result = sj.sweep(problem, estimator=estimator, batch_size=1, seeds=4, **length)
            reached = np.flatnonzero(result["squared_distance"].max("seed") <= 1e-10)
            passes = result["gradient_evaluations"].max("seed").values / problem.n
            cells = f"{reached[0]} | {passes[reached[0]]:.0f}" if len(reached) else "missed | "
            tolerance = 1e-10 / constants.initial_squared_distance
            proved = estimator.work(constants, sampler, tolerance) / problem.n
            print(f"| {data} | {result.attrs['estimator']} | {cells} | {proved:,.0f} |")


def main() -> None:
    tables = {table.__name__: table for table in (speed, wide, scaling, convergence)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(tables)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder with a9a, w8a, news20.bz2, heart_scale")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", "'C' was deprecated")  # Older releases have no other name.
    for name in arguments.tables or tables:
        tables[name](arguments.data)
        print()


if __name__ == "__main__":
    main()
