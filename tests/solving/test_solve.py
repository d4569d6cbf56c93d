import dataclasses
import gc
import io
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from scipy.special import expit

import sgdjax as sj
from sgdjax.problems import from_function, from_loss, logistic, quadratic, ridge, softmax, svm
from sgdjax.solving import api, has_optimum, loss_curvatures, loss_slopes
from sgdjax.solving.derivatives import ExampleLosses
from tests.support.linear_models import data

X, Y = data("logistic")


@pytest.mark.slow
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
        (lambda x: (x[0] - 1) ** 2, [0, 5], [1, 5]),
        (lambda x: (x @ x) ** 2, [0, 0], [0, 0]),
        (lambda x: -jnp.exp(-jnp.sum((x - 2) ** 2)), [0, 0], [2, 2]),
        (lambda x: -jnp.exp(-jnp.sum((x - 20) ** 2)), [0], None),
        (lambda x: -jnp.exp(-jnp.sum((x - 20) ** 2)), [0, 0, 0], None),
        (lambda x: (x[0] - 1) ** 2 - jnp.exp(-((x[1] - 50) ** 2)), [0, 0], None),
        (lambda x: (jnp.tanh(x[0]) - 0.5) ** 2, [40], None),
        (lambda x: x[0] ** 4 - x[1] ** 4, [0, 0], None),
        (lambda x: (x.prod() - 1) ** 2, [0, 0, 0, 0], None),
        (lambda x: -((x @ x) ** 2), [0, 0], None),
    ],
    ids=(
        *("Rosenbrock", "bowl", "trough", "saddle", "inflection", "slope", "NaN", "unused"),
        *("quartic", "near well", "far well", "underflow", "half plateau", "saturated"),
        *("quartic saddle", "deep linear saddle", "quartic maximum"),
    ),
)
def test_a_function_converges_only_at_a_local_minimum(fn, start, expected):
    solution = sj.solve(from_function(fn, start))
    assert solution.converged == (expected is not None)
    assert solution.converged or not solution.unique
    if expected:
        np.testing.assert_allclose(solution.params, expected, atol=1e-9)


def test_a_local_minimum_is_unique_only_if_it_is_isolated():
    assert sj.solve(from_function(lambda x: x @ x, [3, 4])).unique
    assert not sj.solve(from_function(lambda x: (x[0] + x[1] - 2) ** 2, [0, 0])).unique


def test_a_users_loss_far_from_zero_is_solved_to_rounding():
    def loss(w, row):
        return jnp.sqrt(1 + (row[0] @ w[:-1] + w[-1] - row[1]) ** 2)

    near, far = (sj.solve(from_loss(loss, (X, Y + s), [0.0] * 5 + [s])) for s in (0.0, 1e8))
    assert near.converged and far.converged
    np.testing.assert_allclose(far.params - np.r_[np.zeros(5), 1e8], near.params, atol=1e-6)


def with_loss(problem, value, curvature=(0.0, 1.0)):
    return dataclasses.replace(problem, prediction_loss=sj.problems.Loss("own", value, curvature))


def test_a_level_piece_of_the_objective_is_not_unique():
    # With balanced classes and tiny features, every intercept within about 1 of zero is as good.
    assert not sj.solve(svm(X / 100, np.arange(60) % 2, intercept=True, l2=1)).unique
    assert sj.solve(svm(X / 100, np.arange(60) % 3 == 0, intercept=True, l2=1)).unique
    between = sj.solve(with_loss(ridge([[1], [1]], [-5, 5], l2=0), optax.huber_loss))
    assert between.converged and not between.unique


def test_a_huber_loss_is_solved_from_where_it_has_no_curvature():
    near, far = (
        sj.solve(with_loss(ridge(X, Y + shift, intercept=True), optax.huber_loss))
        for shift in (0, 1000)
    )
    assert far.converged and far.unique
    np.testing.assert_allclose(far.params - np.r_[np.zeros(5), 1000], near.params, atol=1e-9)


def test_the_work_of_softmax_is_linear_in_the_classes(monkeypatch):
    entries, product = [], ExampleLosses.hessian_times

    def counted(self, predictions, direction):
        entries[-1] += direction.size
        return product(self, predictions, direction)

    monkeypatch.setattr(ExampleLosses, "hessian_times", counted)
    rows = np.random.default_rng(0).normal(size=(400, 60))
    for classes in (40, 400):
        entries.append(0)
        problem = softmax(rows, np.arange(400) % classes, l2=0.1)
        params = sj.solve(problem).params
        residuals = scipy.special.softmax(rows @ params, axis=1) - np.eye(classes)[problem.y]
        np.testing.assert_allclose(rows.T @ residuals / 400, -0.1 * params, atol=1e-10)
    assert entries[1] < 20 * entries[0]


def test_sums_of_matrix_products_over_many_rows_are_compiled_correctly():
    random = np.random.default_rng(0)
    rows, start = random.normal(size=(40_000, 3)), np.eye(3) + 0.1 * random.normal(size=(3, 3))
    targets = np.sum(rows**2, axis=1) + 0.2 * random.normal(size=40_000)
    problem = from_loss(
        lambda W, row: (jnp.sum((W @ row[0]) ** 2) - row[1]) ** 2, (rows, targets), start
    )
    # The loss is least squares in the entries of W'W.
    squares = (rows[:, :, None] * rows[:, None]).reshape(-1, 9)
    gram = np.linalg.lstsq(squares, targets)[0]
    solution = sj.solve(problem)
    assert solution.converged
    assert solution.loss == pytest.approx(np.mean((squares @ gram - targets) ** 2), rel=1e-10)
    np.testing.assert_allclose((solution.params.T @ solution.params).ravel(), gram, atol=1e-9)
