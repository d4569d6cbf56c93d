"""Times `sj.solve` against each of scikit-learn's solvers, on two-class LIBSVM files.

    python -m scripts.benchmarks.solving a9a w8a

Both sides start from the same CSR matrix, so our time includes building the problem. Each of
scikit-learn's solvers gets the loosest tolerance at which it comes within `ACCURACY` of the
optimal loss. Without files, random sparse data of a9a's shape is used.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.datasets import load_svmlight_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

import sgdjax as sj

ACCURACY = 1e-12
REPEATS = 5
SOLVERS = {
    "logistic": ("newton-cholesky", "newton-cg", "liblinear", "lbfgs"),
    "ridge": ("cholesky", "sparse_cg", "lsqr"),
}


def data_sets(files: tuple[str, ...]) -> Iterator[tuple[str, Any, np.ndarray]]:
    for name in files:
        X, y = load_svmlight_file(name)
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        yield Path(name).name, X, y
    if not files:
        random = np.random.default_rng(0)
        X = scipy.sparse.csr_matrix(random.random((32561, 123)) < 0.11, dtype=float)
        yield "random", X, np.sign(X @ random.normal(size=123) + random.logistic(size=32561))


def ours(model: str, X: Any, y: np.ndarray) -> np.ndarray:
    return sj.solve(getattr(sj.problems, model)(X, y)).params


def theirs(model: str, X: Any, y: np.ndarray, solver: str, tolerance: float) -> np.ndarray:
    estimator = LogisticRegression if model == "logistic" else Ridge
    fitted = estimator(solver=solver, tol=tolerance, fit_intercept=False, max_iter=2000).fit(X, y)
    return fitted.coef_.ravel()


def objective(model: str, X: Any, y: np.ndarray, w: np.ndarray) -> float:
    losses = np.logaddexp(0, -y * (X @ w)) if model == "logistic" else (X @ w - y) ** 2 / 2
    return (losses.sum() + w @ w / 2) / len(y)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def table_row(name: str, model: str, X: Any, y: np.ndarray) -> str:
    least = objective(model, X, y, ours(model, X, y))
    contenders = {"sj.solve": partial(ours, model, X, y)}
    for solver in SOLVERS[model]:
        for tolerance in 10.0 ** np.arange(-5, -12, -1):
            fit = partial(theirs, model, X, y, solver, tolerance)
            excess = objective(model, X, y, fit()) / least - 1
            assert excess > -1e-14, f"{solver} found a lower loss than sj.solve"
            if excess <= ACCURACY:
                contenders[solver] = fit
                break
    times = np.median([[*map(seconds, contenders.values())] for _ in range(REPEATS)], axis=0)
    peers = sorted(zip(times[1:], list(contenders)[1:], strict=True))
    listed = ", ".join(f"{solver} {taken * 1e3:.0f}" for taken, solver in peers)
    return f"| {name} | {model} | {times[0] * 1e3:.0f} | {listed} | {peers[0][0] / times[0]:.2f} |"


def main(*files: str) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", "The solver .liblinear. was deprecated")
    print("| data | model | sj.solve, ms | scikit-learn, ms | speed-up over its best |")
    print("|---|---|--:|---|--:|")
    for name, X, y in data_sets(files):
        for model in SOLVERS:
            print(table_row(name, model, X, y), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
