from fractions import Fraction

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.svm import SVC, LinearSVC

import sgdjax as sj
from sgdjax.problems import logistic, ridge, softmax, svm
from sgdjax.solving import design, newton
from tests.support.linear_models import MODELS, build, data, objective

WEIGHTS = np.random.default_rng(0).integers(0, 4, 60).astype(float)


def minimiser(problem):
    solution = sj.solve(problem)
    assert solution.converged, solution.message
    return solution.params


def fitted(estimator, X, y, **options):
    estimator.fit(X, y, **options)
    rows = np.atleast_2d(estimator.coef_).T
    return np.squeeze(np.vstack([rows, estimator.intercept_]) if estimator.fit_intercept else rows)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("model", ["ridge", "logistic", "softmax"])
def test_smooth_models_match_scikit_learn(model, intercept):
    X, y = data(model)
    peer = Ridge() if model == "ridge" else LogisticRegression(solver="newton-cg", tol=1e-12)
    expected = fitted(peer.set_params(fit_intercept=intercept), X, y, sample_weight=WEIGHTS)
    solution = sj.solve(build(model, X, y, intercept=intercept, sample_weight=WEIGHTS))
    assert solution.converged
    np.testing.assert_allclose(solution.params, expected, atol=1e-8)
    options = dict(l2=1 / WEIGHTS.sum(), intercept=intercept, sample_weight=WEIGHTS)
    assert solution.loss == pytest.approx(objective(model, X, y, expected, **options), rel=1e-13)


@pytest.mark.parametrize("model", [model for model in MODELS if "hinge" in model])
def test_svms_match_scikit_learn(model):
    X, y = data(model)
    loss = "squared_hinge" if "squared" in model else "hinge"
    peer = LinearSVC(loss=loss, dual=True, fit_intercept=False, tol=1e-10, max_iter=10**6)
    np.testing.assert_allclose(minimiser(build(model, X, y)), fitted(peer, X, y), atol=1e-7)


def test_the_hinge_with_an_intercept_and_weights_matches_libsvm():
    X, y = data("hinge")
    peer = SVC(kernel="linear", tol=1e-10).fit(X, y, sample_weight=WEIGHTS + 1)
    found = minimiser(svm(X, y, intercept=True, sample_weight=WEIGHTS + 1))
    np.testing.assert_allclose(found, np.append(peer.coef_, peer.intercept_), atol=1e-5)


@pytest.mark.parametrize("ratio", [0.5, 1])
@pytest.mark.parametrize("model", ["ridge", "logistic", "softmax"])
def test_l1_matches_scikit_learn_with_exact_zeros(model, ratio):
    X, y = data(model)
    shared = dict(l1_ratio=ratio, tol=1e-12, max_iter=10**5, random_state=0)
    total, peer = 0.08, LogisticRegression(solver="saga", **shared)
    if model == "ridge":
        total, peer = 0.16, ElasticNet(0.16, **shared)
    # Against its fixed penalty of 1, even weights set the logistic peer's strength.
    expected = fitted(peer, X, y, sample_weight=np.full(60, 1 / (60 * total)))
    found = minimiser(build(model, X, y, l1=total * ratio, l2=total * (1 - ratio), intercept=True))
    np.testing.assert_allclose(found, expected, atol=1e-7)
    np.testing.assert_array_equal(found == 0, expected == 0)
    assert (found == 0).any()


def test_l1_on_features_that_l2_dwarfs_is_soft_thresholding():
    X, y = data("ridge")
    X = 1e-3 * np.linalg.qr(X).Q * np.sqrt(60)
    pulls = X.T @ y / 60
    l1 = np.abs(pulls).mean()
    expected = np.sign(pulls) * np.maximum(np.abs(pulls) - l1, 0) / (1 + 1e-6)
    np.testing.assert_allclose(minimiser(ridge(X, y, l2=1, l1=l1)), expected, rtol=1e-4)


@pytest.mark.parametrize(("seed", "l1"), [(0, 0), (1, 0.001), (2, 0.1)])
def test_the_hinge_without_l2_matches_a_linear_program(seed, l1):
    X, y = data("hinge", seed)
    X = X * np.logspace(-2, 3, 5)
    signed = (2 * y - 1)[:, None] * X
    costs = np.r_[np.full(10, l1), np.full(60, 1 / 60)]
    least = scipy.optimize.linprog(costs, -np.c_[signed, -signed, np.eye(60)], -np.ones(60)).fun
    solution = sj.solve(svm(X, y, l2=0, l1=l1))
    assert solution.converged
    assert solution.loss == pytest.approx(least, rel=1e-9)


def exact_least_squares(X, y):
    """Gaussian elimination on the normal equations, in fractions."""
    table = np.vectorize(Fraction)(np.c_[X, np.ones(len(y)), y])
    rows = table[:, :-1].T @ table
    for pivot in range(len(rows)):
        row = rows[pivot] / rows[pivot, pivot]
        rows = rows - np.outer(rows[:, pivot], row)
        rows[pivot] = row
    return rows[:, -1].astype(float)


def hard_regressions():
    random = np.random.default_rng(0)
    powers = np.linspace(0, 20, 60)[:, None] ** np.arange(1, 6)
    yield powers, 1 + powers.sum(1)
    yield powers, 1 + powers.sum(1) + 100 * random.normal(size=60)
    trends = (np.arange(60)[:, None] / 300 + 1 + 1e-3 * random.normal(size=(60, 5))).round(6)
    yield trends * [1e-3, 1, 2e3, 1e6, 1e9], 6e4 + 300 * random.normal(size=60)


@pytest.mark.parametrize(("X", "y"), list(hard_regressions()))
def test_ill_conditioned_least_squares_has_nine_digits(X, y):
    found = minimiser(ridge(X, y, l2=0, intercept=True))
    np.testing.assert_allclose(found, exact_least_squares(X, y), rtol=1e-9)


@pytest.mark.parametrize("spread", np.logspace(0, -6, 7))
def test_least_squares_is_as_accurate_by_cholesky_as_by_newtons_method(spread):
    random = np.random.default_rng(0)
    X = random.normal(size=(60, 1)) + spread * random.normal(size=(60, 4))
    y = 1e3 + X @ random.normal(size=4) + spread * random.normal(size=60)
    solution, expected = sj.solve(ridge(X, y, l2=0, intercept=True)), exact_least_squares(X, y)
    np.testing.assert_allclose(solution.params, expected, rtol=1e-12 / spread)
    least = objective("ridge", X, y, expected, l2=0, intercept=True)
    assert solution.unique and solution.loss == pytest.approx(least, rel=1e-12 / spread, abs=0)


def test_a_nearly_constant_column_is_not_mistaken_for_the_intercept():
    X, y = data("ridge")
    X[:, 0] = 1.7e9 + 10 * X[:, 0]
    solution = sj.solve(ridge(X, y, l2=0, intercept=True))
    assert solution.converged and solution.unique
    np.testing.assert_allclose(solution.params, exact_least_squares(X, y), rtol=1e-5)


@pytest.mark.parametrize("model", ["ridge", "logistic", "softmax", "squared hinge"])
def test_the_units_of_the_features_do_not_matter(model):
    X, y = data(model)
    units = np.logspace(-8, 8, 5)
    expected = minimiser(build(model, X, y, l2=0))
    np.testing.assert_allclose((minimiser(build(model, X * units, y, l2=0)).T * units).T, expected)


@pytest.mark.parametrize("d", [5, 100, design.DENSE_LIMIT + 1])
def test_singular_least_squares_gives_the_solution_nearest_to_the_start(d):
    X, y = data("ridge", d=d)
    X[:, 0], X[:, 1] = 0, X[:, 2] - 30 * X[:, 3]
    start = np.linspace(-1, 1, d)
    solution = sj.solve(ridge(X, y, l2=0, init=start))
    assert solution.converged and not solution.unique
    expected = start + np.linalg.lstsq(X, y - X @ start)[0]
    np.testing.assert_allclose(solution.params, expected, atol=1e-9)


@pytest.mark.parametrize("l2", [0, 0.1])
def test_softmax_keeps_the_shift_of_its_start_where_no_penalty_removes_it(l2):
    X, y = data("softmax")
    start = np.random.default_rng(0).normal(size=(6, 3))
    found = minimiser(softmax(X, y, l2=l2, intercept=True, init=start))
    kept = np.where((l2 == 0) | (np.arange(6) == 5), start.mean(1), 0)
    expected = minimiser(softmax(X, y, l2=l2, intercept=True)) + kept[:, None]
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("model", ["logistic", "softmax"])
@pytest.mark.parametrize("how", ["wholly", "by a rare feature", "by a mix", "but for no weight"])
def test_separable_classes_have_no_finite_minimiser(model, how):
    X, y = data(model)
    weights = np.ones(60)
    if how in ("wholly", "but for no weight"):
        X[:, : y.max() + 1] = np.eye(y.max() + 1)[y]
        if how != "wholly":
            X[0], y[0], weights[0] = X[1], 1 - min(y[1], 1), 0
    else:
        X[:, 0] = (y == 1) & (np.arange(60) < 12)
        if how == "by a mix":
            X = X @ np.random.default_rng(0).normal(size=(5, 5))
    solution = sj.solve(build(model, X, y, l2=0, sample_weight=weights))
    assert not solution.converged and not solution.unique
    assert solution.message.startswith("No finite minimiser exists")
    assert sj.solve(build(model, X, y, l2=1e-9, sample_weight=weights)).converged


def test_classes_that_barely_overlap_have_a_minimiser():
    X = np.r_[np.linspace(1, 2, 59), -1e-6][:, None] * (-1) ** np.arange(60)[:, None]
    y = 1 - np.arange(60) % 2
    margins = (2 * y - 1) * X[:, 0]
    expected = scipy.optimize.brentq(lambda w: margins @ (1 / (1 + np.exp(w * margins))), 1, 100)
    np.testing.assert_allclose(minimiser(logistic(X, y, l2=0)), [expected], rtol=1e-8)


@pytest.mark.parametrize("model", ["logistic", "softmax", "hinge"])
def test_wide_sparse_data_in_threads_agrees_with_its_dense_used_columns(model, monkeypatch):
    X, y = data(model, d=80)
    X[np.abs(X) < 1] = 0
    expected = minimiser(build(model, X, y, intercept=True))
    wide = scipy.sparse.hstack([scipy.sparse.csr_array((60, 10_000)), scipy.sparse.csr_array(X)])
    monkeypatch.setattr(design, "_ENTRIES_A_THREAD", 1)
    monkeypatch.setattr(design, "core_count", lambda: 3)
    found = minimiser(build(model, wide, y, intercept=True))
    np.testing.assert_allclose(found[10_000:], expected, atol=1e-8)
    assert not found[:10_000].any()


@pytest.mark.parametrize("density", [0.01, 0.2, 1])
def test_every_form_of_the_design_has_the_products_of_the_matrix(density, monkeypatch):
    monkeypatch.setattr(design, "core_count", lambda: 3)
    random = np.random.default_rng(0)
    X = random.normal(size=(9000, 200)) * (random.random((9000, 200)) < density)
    weights, vector = np.maximum(random.normal(size=9000), 0), random.normal(size=200)
    matrix, gram = design.Design(X), X.T * weights @ X
    for found, expected in [
        (matrix.times(vector), X @ vector),
        (matrix.transposed_times(weights), weights @ X),
        (matrix.gram(-weights), -gram),
        (matrix.gram_times(weights, vector), gram @ vector),
        (matrix.diagonal(weights), np.diag(gram)),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("model", ["logistic", "softmax", "hinge"])
def test_a_solve_that_is_cut_short_says_so(model, monkeypatch):
    monkeypatch.setattr(newton, "_MAX_PRODUCTS", 1)
    solution = sj.solve(build(model, *data(model)))
    assert not solution.converged
    assert "did not converge" in solution.message


@pytest.mark.parametrize("model", MODELS)
def test_on_random_problems_no_nearby_point_is_lower(model):
    for seed in range(6):
        random = np.random.default_rng(seed)
        X, y = data(model, seed)
        X = X * 10 ** random.uniform(-2, 3, 5) + random.choice([0, 5])
        X[:, 4] = X[:, random.choice([3, 4])]
        options = dict(l2=10 ** random.uniform(-8, 1), l1=random.choice([0, 0.01]))
        options |= dict(intercept=seed % 2 == 0, sample_weight=WEIGHTS)
        best = minimiser(build(model, X, y, **options))
        least = objective(model, X, y, best, **options)
        for size in 10 ** random.uniform(-8, -2, 30):
            nudge = size * random.normal(size=best.shape) * (random.random(best.shape) < 0.4)
            assert objective(model, X, y, best + nudge, **options) >= least * (1 - 1e-11)
