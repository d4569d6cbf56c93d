import gc
import io
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import sgdjax as sj
from sgdjax.problems import from_function, from_loss, logistic, quadratic, ridge, softmax
from sgdjax.solving import api, has_optimum, loss_curvatures, loss_slopes
from tests.support.linear_models import data

X, Y = data("logistic")


def test_a_solve_is_done_once_in_float64_and_keeps_nothing_alive():
    problem = logistic(X, Y)
    solution = sj.solve(problem)
    assert sj.solve(problem) is solution
    assert solution.params.dtype == np.float64 and not solution.params.flags.writeable
    assert not jax.config.jax_enable_x64
    solution = weakref.ref(solution)
    del problem
    gc.collect()
    assert solution() is None


def test_only_convex_problems_of_a_size_that_fits_are_solved_by_default(monkeypatch):
    assert has_optimum(softmax(X, Y, l1=0.1))
    assert has_optimum(quadratic([[1]], [1]))
    assert not has_optimum(ridge(X, Y, regularizer=jnp.sum))
    assert not has_optimum(from_function(jnp.cos, 1.0))
    monkeypatch.setattr(api, "_MAX_SCORES", 100)
    assert not has_optimum(softmax(X, Y))
    with pytest.raises(ValueError, match="needs 120 scores"):
        sj.solve(softmax(X, Y))
    with pytest.raises(ValueError, match="solve takes a problem"):
        sj.solve(X)


@pytest.mark.parametrize(
    ("is_terminal", "delay", "shows"), [(True, 0, True), (False, 0, False), (True, 1e3, False)]
)
def test_only_a_slow_solve_on_a_terminal_shows_progress(is_terminal, delay, shows, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sgdjax.solving.solution._SECONDS_BEFORE_SHOWING", delay)
    sj.solve(logistic(X, Y))
    assert ("Solving for the optimum" in screen.getvalue()) == shows


def test_slopes_and_curvatures_are_weighted_and_in_float64():
    weights, chances = np.linspace(0, 2, 60), expit(X @ X[0])
    problem = logistic(X, Y, sample_weight=weights)
    np.testing.assert_allclose(loss_slopes(problem, X[0]), weights * (chances - Y), atol=1e-14)
    curvatures = weights * chances * (1 - chances)
    np.testing.assert_allclose(loss_curvatures(problem, X[0]), curvatures, atol=1e-14)


def test_a_quadratic_with_indefinite_terms_and_uneven_units():
    random = np.random.default_rng(0)
    noise, best, units = random.normal(size=(3, 3)), random.normal(size=3), np.logspace(-6, 6, 3)
    mean = X[:, :3].T @ X[:, :3]
    hessians = np.outer(units, units) * (mean + np.multiply.outer([100, -100], noise + noise.T))
    solution = sj.solve(quadratic(hessians, np.tile(-units * (mean @ best), (2, 1))))
    assert solution.converged and solution.unique
    np.testing.assert_allclose(solution.params * units, best, rtol=1e-11)
    assert solution.loss == pytest.approx(-best @ mean @ best / 2, rel=1e-12)


def test_a_singular_quadratic_gives_the_solution_nearest_to_the_start():
    rows, start = X[:2], X[3]
    solution = sj.solve(quadratic(rows.T @ rows, -rows.T @ [1, 2], init=start))
    assert solution.converged and not solution.unique
    expected = start + np.linalg.lstsq(rows, [1, 2] - rows @ start)[0]
    np.testing.assert_allclose(solution.params, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("hessian", "linear"), [([[1, 2], [2, 1]], [0, 0]), ([[1, 1], [1, 1]], [1, 1 + 1e-9])]
)
def test_an_unbounded_quadratic_has_no_finite_minimiser(hessian, linear):
    solution = sj.solve(quadratic(hessian, linear))
    assert not solution.converged
    assert solution.message.startswith("No finite minimiser exists")


def users_logistic(params, example):
    x, y = example
    return jnp.logaddexp(0, (1 - 2 * y) * (x @ params["w"]))


def test_a_users_loss_on_unscaled_data_has_the_optimum_of_the_built_in_model():
    unscaled = X * np.logspace(-2, 4, 5)
    solution = sj.solve(from_loss(users_logistic, (unscaled, Y), {"w": np.zeros(5)}))
    expected = sj.solve(logistic(unscaled, Y, l2=0))
    assert solution.converged
    np.testing.assert_allclose(solution.params["w"], expected.params, rtol=1e-9)
    assert solution.loss == pytest.approx(expected.loss, rel=1e-13)


@pytest.mark.parametrize("mix", [np.eye(5), X[:5]])
@pytest.mark.parametrize("rows", [12, 60])
def test_a_users_loss_on_separable_data_does_not_converge(rows, mix):
    separable = X.copy()
    separable[:, 0] = (2 * Y - 1) * (np.arange(60) < rows)
    problem = from_loss(users_logistic, (separable @ mix, Y), {"w": np.zeros(5)})
    assert not sj.solve(problem).converged


def test_a_users_regularizer_is_part_of_the_optimum():
    wide, y = data("ridge", d=300)
    solution = sj.solve(ridge(wide, y, l2=0, intercept=True, regularizer=lambda w: w @ w))
    assert solution.converged
    expected = sj.solve(ridge(wide, y, l2=2, intercept=True)).params
    np.testing.assert_allclose(solution.params, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("fn", "start", "expected"),
    [
        (lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [-1.2, 1], [1, 1]),
        (lambda x: x @ x, [3, 4], [0, 0]),
        (lambda x: (x[0] + x[1] - 2) ** 2, [0, 0], [1, 1]),
        (lambda x: x[0] ** 2 + jnp.cos(x[1]), [1, 0], None),
        (lambda x: x[0] ** 2 + x[1] ** 3, [1, 0], None),
        (lambda x: x[0] ** 2 + x[1], [1, 0], None),
        (lambda x: jnp.log(x).sum(), [-1, 1], None),
    ],
    ids=["Rosenbrock", "bowl", "trough", "saddle", "ledge", "slope", "NaN"],
)
def test_a_function_converges_only_at_a_local_minimum(fn, start, expected):
    solution = sj.solve(from_function(fn, start))
    assert solution.converged == (expected is not None)
    if expected:
        np.testing.assert_allclose(solution.params, expected, atol=1e-9)
