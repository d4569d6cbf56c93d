"""The peers outside JAX, for SGD on logistic regression."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import scipy.sparse
import threadpoolctl
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import SGDClassifier, _sag

from scripts.benchmarks.cases import Case, Run
from sgdjax._machine import core_count


def numba_loop(case: Case, X: np.ndarray, y: np.ndarray) -> Run:
    """A parallel loop over runs, with a hand-written gradient and an inline generator."""
    X, y, rates = (array.astype(case.dtype) for array in (X, y, case.learning_rates))

    def run() -> np.ndarray:
        by_size = []
        for size in case.batch_sizes:
            steps = max(1, case.steps(len(X), size) // case.records)
            params = np.zeros((len(rates), case.seeds, case.records + 1, X.shape[1]), X.dtype)
            _descend(X, y, rates, size, steps, params)
            by_size.append(_recorded_losses(X, y, params))
        return np.array(by_size)

    return run


def scikit_learn(case: Case, X: np.ndarray, y: np.ndarray) -> Run:
    """Its SGD or SAGA at batch size 1, on all cores, sparse for the files; the last loss."""
    X, y = X.astype(np.float32), y.astype(np.float32)
    rows, n, epochs = X, len(y), int(case.epochs)
    if case.is_file or scipy.sparse.issparse(X):
        rows = scipy.sparse.csr_matrix(X)
        rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)

    def sgd(rate: float, seed: int) -> np.ndarray:
        model = SGDClassifier(
            "log_loss",
            penalty="elasticnet" if case.l1 else "l2",
            alpha=1 / n + case.l1,
            l1_ratio=case.l1 / (1 / n + case.l1),
            fit_intercept=False,
            learning_rate="constant",
            eta0=rate,
            max_iter=epochs,
            tol=None,
            random_state=seed,
            average=case.is_averaged,
        )
        return model.fit(rows, y).coef_

    def saga(rate: float, seed: int) -> np.ndarray:
        # The solver behind LogisticRegression. It has no argument for the step size.
        thread.rate = rate
        settings = {"beta": n * case.l1, "max_iter": epochs, "tol": 0, "check_input": False}
        # With every row seen, it divides the table's sum by n from the start, as sgdjax does.
        settings["warm_start_mem"] = {"seen": np.ones(n, np.int32), "num_seen": n}
        return _sag.sag_solver(rows, labels, random_state=seed, is_saga=True, **settings)[0]

    thread = threading.local()
    _sag.get_auto_step_size = lambda *_, **__: thread.rate
    fit, labels = saga if case.estimator == "saga" else sgd, (y > 0).astype(np.float32)
    warnings.simplefilter("ignore", ConvergenceWarning)

    def run() -> np.ndarray:
        runs = [(rate, seed) for rate in case.learning_rates for seed in range(case.seeds)]
        with ThreadPoolExecutor(core_count()) as pool:
            params = np.vstack(list(pool.map(fit, *zip(*runs, strict=True))))
        total = np.logaddexp(0, -y[:, None] * (rows @ params.T)).sum(0) + (params**2).sum(1) / 2
        return (total / n + case.l1 * np.abs(params).sum(1)).reshape(
            1, case.step_sizes, case.seeds, 1
        )

    return run


@numba.njit(parallel=True, fastmath=True)
def _descend(
    X: np.ndarray, y: np.ndarray, rates: np.ndarray, batch_size: int, steps: int, out: np.ndarray
) -> None:
    n, width = X.shape
    _, seeds, records, _ = out.shape
    real = X.dtype.type
    for run in numba.prange(len(rates) * seeds):
        which, seed = run // seeds, run % seeds
        rate, shrink = real(rates[which] / batch_size), real(1 - rates[which] / n)
        state = np.uint64(seed + 1) * np.uint64(0x9E3779B97F4A7C15)
        w, total = np.zeros(width, X.dtype), np.zeros(width, X.dtype)
        for record in range(1, records):
            for _ in range(steps):
                for _ in range(batch_size):
                    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                    row = ((state >> np.uint64(32)) * np.uint64(n)) >> np.uint64(32)
                    prediction = real(0)
                    for j in range(width):
                        prediction += X[row, j] * w[j]
                    pull = rate * y[row] / (real(1) + np.exp(y[row] * prediction))
                    if batch_size == 1:
                        for j in range(width):
                            w[j] = shrink * w[j] + pull * X[row, j]
                    else:
                        for j in range(width):
                            total[j] += pull * X[row, j]
                if batch_size > 1:
                    for j in range(width):
                        w[j] = shrink * w[j] + total[j]
                        total[j] = 0
            out[which, seed, record] = w


def _recorded_losses(X: np.ndarray, y: np.ndarray, params: np.ndarray) -> np.ndarray:
    """One matrix product for all runs, in chunks of rows that stay in cache, on all cores."""
    flat = params.reshape(-1, X.shape[1])
    rows = max(32, 2**17 // len(flat))

    def chunk_sum(first: int) -> np.ndarray:
        margins = X[first : first + rows] @ flat.T
        margins *= -y[first : first + rows, None]
        return np.log1p(np.exp(margins, out=margins), out=margins).sum(axis=0)

    with threadpoolctl.threadpool_limits(1), ThreadPoolExecutor(core_count()) as pool:
        total = sum(pool.map(chunk_sum, range(0, len(y), rows)))
    return ((total + (flat**2).sum(axis=1) / 2) / len(y)).reshape(params.shape[:-1])
