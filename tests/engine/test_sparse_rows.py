"""Records that are taken with a sparse product equal those of NumPy."""

import jax
import numpy as np
import pytest
import scipy.special

import sgdjax as sj
from sgdjax.engine import sparse_rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a product for CPUs")


@pytest.mark.parametrize("rows, features, classes", [(70, 3000, 2), (70, 3000, 5), (4500, 250, 2)])
def test_losses_and_accuracies_on_ragged_weighted_rows(monkeypatch, rows, features, classes):
    random, calls, products = np.random.default_rng(0), [], sparse_rows.products
    monkeypatch.setattr(sparse_rows, "products", lambda *x: calls.append(1) or products(*x))
    # Some rows are empty, and a few take several strips.
    density = random.choice([0, 3, 8, 50], (rows + 37, 1), p=[0.1, 0.4, 0.4, 0.1]) / features
    X = random.normal(size=(rows + 37, features)) * (random.random((rows + 37, features)) < density)
    y, weights = np.arange(len(X)) % classes, random.uniform(1, 3, rows)
    build = sj.problems.logistic if classes == 2 else sj.problems.softmax
    problem = build(X[:rows], y[:rows], l2=0.1, intercept=True, sample_weight=weights)
    result = sj.sweep(
        problem,
        test=problem.held_out(X[rows:], y[rows:]),
        metrics=["loss", "accuracy", "test_loss", "test_accuracy"],
        **dict(batch_size=8, learning_rate=[0.1, 0.3, 1], seeds=3, steps=20, records=2),
    )
    assert calls
    for rate, seed in [(0.1, 0), (1, 2)]:
        run = result.sel(learning_rate=rate, seed=seed).isel(record=-1)
        w = run["params"].values.reshape(features + 1, -1).astype(float)
        scores = X @ w[:-1] + w[-1]
        scores = np.hstack([0 * scores, scores]) if classes == 2 else scores
        losses = -scipy.special.log_softmax(scores, 1)[np.arange(len(y)), y]
        hits = scores.argmax(1) == y
        expected = {
            "loss": np.average(losses[:rows], weights=weights) + 0.05 * np.sum(w[:-1] ** 2),
            "accuracy": np.average(hits[:rows], weights=weights),
            "test_loss": losses[rows:].mean(),
            "test_accuracy": hits[rows:].mean(),
        }
        for name, value in expected.items():
            assert run[name] == pytest.approx(value, rel=1e-5)
