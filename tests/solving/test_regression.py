"""Huber and Poisson regression, and the nonconvex regulariser, against independent solvers."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from sklearn.linear_model import PoissonRegressor

import sgdjax as sj
from sgdjax.problems import huber, logistic, poisson

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(80, 4)) * (RANDOM.random((80, 4)) < 0.7)
SCORES, WEIGHTS = X @ [0.5, -0.4, 0.3, 0], RANDOM.integers(0, 4, 80).astype(float)
NOISY = SCORES + RANDOM.standard_cauchy(80)
FORMS = [np.asarray, scipy.sparse.csr_array]


def counts(mean):
    return np.random.default_rng(1).poisson(mean * np.exp(SCORES))


def solved(problem):
    solution = sj.solve(problem)
    assert solution.converged, solution.message
    return solution


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("mean", "l2"), [(0.2, 0.1), (3, 0), (1e6, 0.1), (1e6, 0)])
def test_poisson_matches_scikit_learn(form, mean, l2):
    y = counts(mean)
    peer = PoissonRegressor(alpha=l2, solver="newton-cholesky", tol=1e-9).fit(X, y, WEIGHTS)
    problem = poisson(form(X), y, l2=l2, intercept=True, sample_weight=WEIGHTS)
    solution, rates = solved(problem), peer.predict(X)
    np.testing.assert_allclose(solution.params, [*peer.coef_, peer.intercept_], atol=1e-7)
    np.testing.assert_allclose(problem.predict(solution.params, X), rates, rtol=1e-6)
    loss = np.average(scipy.special.kl_div(y, rates), weights=WEIGHTS)
    assert solution.loss == pytest.approx(loss + l2 / 2 * peer.coef_ @ peer.coef_, rel=1e-8)
    assert float(problem.loss(solution.params)) == pytest.approx(solution.loss, rel=1e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("delta", "shift"), [(1, 0), (0.01, 0), (1, 1e4), (50, 0)])
def test_huber_matches_scipy(form, delta, shift):
    ones = np.c_[X, np.ones(len(X))]
    tight = dict(xtol=1e-15, ftol=1e-15, gtol=1e-15, max_nfev=10**4)
    peer = scipy.optimize.least_squares(
        lambda w: ones @ w - NOISY,
        np.zeros(5),
        lambda w: ones,
        loss="huber",
        f_scale=delta,
        **tight,
    )
    solution = solved(huber(form(X), NOISY + shift, delta=delta, l2=0, intercept=True))
    np.testing.assert_allclose(solution.params - [0, 0, 0, 0, shift], peer.x, atol=1e-6)
    assert solution.loss == pytest.approx(peer.cost / len(X), rel=1e-10)


@pytest.mark.parametrize(
    ("factory", "y", "slopes"),
    [
        (huber, NOISY, lambda s, y: np.clip(s - y, -1, 1)),
        (poisson, counts(1), lambda s, y: np.exp(s) - y),
    ],
)
def test_with_l1_the_optimality_conditions_hold(factory, y, slopes):
    w = solved(factory(X, y, l2=0, l1=0.08)).params
    gradient = X.T @ slopes(X @ w, y) / len(X)
    assert 0 < np.count_nonzero(w) < 4 and np.all(np.abs(gradient[w == 0]) <= 0.08)
    np.testing.assert_allclose(gradient[w != 0], -0.08 * np.sign(w[w != 0]), atol=1e-7)


def test_a_feature_of_zero_counts_leaves_poisson_no_minimiser():
    y = counts(1)
    marked = np.c_[X, np.arange(len(y)) == y.argmin()]
    solution = sj.solve(poisson(marked, y, l2=0))
    assert not solution.converged and "No finite minimiser" in solution.message
    assert solved(poisson(marked, y)).unique


def test_a_huber_intercept_between_two_outliers_is_not_unique():
    assert not solved(huber([[0.0], [0.0]], [-5, 5], intercept=True)).unique
    assert solved(huber([[0.0], [0.0]], [-0.5, 0.5], intercept=True)).unique


def test_bad_counts_and_settings_are_named():
    with pytest.raises(ValueError, match="cannot be negative, but y is -2 in row 1"):
        poisson(X[:3], [1, -2, 0])
    with pytest.raises(ValueError, match="cannot be negative, but y is -1 in row 0"):
        poisson(X, counts(1)).held_out(X[:2], [-1, 1])
    with pytest.raises(ValueError, match="every count in y is 0"):
        poisson(X[:2], [0, 3], sample_weight=[1, 0])
    with pytest.raises(ValueError, match="delta must be a positive"):
        huber(X, NOISY, delta=0)
    with pytest.raises(ValueError, match="nonconvex must be zero or a positive"):
        huber(X, NOISY, nonconvex=-1)


def test_poisson_has_no_smoothness_and_huber_that_of_ridge():
    with pytest.raises(ValueError, match="curvature grows without bound"):
        sj.theory.constants(poisson(X, counts(1)))
    constants = sj.theory.constants(huber(X, NOISY, l2=0.1))
    assert constants.smoothness == pytest.approx(np.linalg.norm(X, 2) ** 2 / len(X) + 0.1)
    assert constants.strong_convexity == 0.1


@pytest.mark.parametrize("form", FORMS)
def test_the_nonconvex_regulariser_gets_a_local_minimum(form):
    y = np.sign(NOISY)

    def objective(params):
        w, b = params[:-1], params[-1]
        return np.logaddexp(0, -y * (X @ w + b)).mean() + 0.05 * np.sum(w**2 / (1 + w**2))

    peer = scipy.optimize.minimize(objective, np.zeros(5), jac="3-point", tol=1e-10)
    solution = solved(logistic(form(X), y, l2=0, nonconvex=0.05, intercept=True))
    np.testing.assert_allclose(solution.params, peer.x, atol=1e-6)
    assert solution.loss == pytest.approx(peer.fun) and "local" in solution.message


def test_the_theory_knows_a_nonconvex_problem_to_be_smooth_and_no_more():
    problem = logistic(X, NOISY > 0, l2=0.01, nonconvex=0.5)
    constants = sj.theory.constants(problem)
    # Both terms are at their most curved at 0.
    assert constants.smoothness == pytest.approx(np.linalg.norm(X, 2) ** 2 / 320 + 1.01)
    np.testing.assert_allclose(constants.example_smoothness, np.sum(X**2, 1) / 4 + 1.01)
    assert not constants.convex and not sj.solving.has_optimum(problem)
    for estimator in sj.estimators.minibatch, sj.estimators.saga, sj.estimators.svrg:
        with pytest.raises(ValueError, match="convex"):
            estimator().step_size(constants, sj.samplers.nice(80, 4))
