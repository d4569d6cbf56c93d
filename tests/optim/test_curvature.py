"""Newton's method and BFGS on Hessians that are kind, badly scaled, singular or indefinite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sgdjax import landscapes, optim
from tests.support.rules import train

RANDOM = np.random.default_rng(0)
BASIS = np.linalg.qr(RANDOM.normal(size=(5, 5)))[0]
START = RANDOM.normal(size=5)
both_solvers = pytest.mark.parametrize("dense", [True, False], ids=["dense", "products"])


def with_spectrum(*eigenvalues):
    return BASIS * eigenvalues @ BASIS.T


@jax.jit(static_argnames=["dense", "safeguard"])
def first_step(hessian, linear, start, dense, safeguard=True):
    optimizer = optim.newton(dense=dense, safeguard=safeguard)
    return train(optimizer, lambda w: w @ hessian @ w / 2 - linear @ w, start, 1)[0][0]


@both_solvers
def test_newton_solves_a_quadratic_in_one_step(dense):
    hessian = with_spectrum(1, 2, 5, 20, 100)
    np.testing.assert_allclose(first_step(hessian, hessian @ START, 0 * START, dense), START, 1e-4)


def test_units_do_not_matter_to_the_dense_solver():
    units = np.logspace(-5, 5, 5)
    hessian = with_spectrum(1, 2, 3, 4, 5) * np.outer(units, units)
    end = first_step(hessian, hessian @ (START / units), 0 * START, True)
    np.testing.assert_allclose(end * units, START, 1e-4)


@both_solvers
def test_newton_solves_a_singular_quadratic_without_wandering(dense):
    hessian = with_spectrum(0, 0, 1, 2, 3)
    end = 0 * START
    for _ in range(5):
        end = np.asarray(first_step(hessian, hessian @ START, end, dense), float)
        np.testing.assert_allclose(hessian @ end, hessian @ START, atol=1e-5)
        assert np.linalg.norm(end) < 2 * np.linalg.norm(START)


@both_solvers
def test_newton_descends_on_any_hessian(dense):
    random = np.random.default_rng(1)
    spectra = random.choice([-3, -1e-3, 0, 0, 1e-3, 1, 50], (40, 5))
    hollow = np.ones((5, 5)) - np.eye(5)
    for hessian in [*(with_spectrum(*spectrum) for spectrum in spectra), hollow, 0 * hollow]:
        linear, start = random.normal(size=(2, 5))
        end = np.asarray(first_step(hessian, linear, start, dense), float)
        before, after = (w @ hessian @ w / 2 - linear @ w for w in (start, end))
        assert after < before - 1e-3


@both_solvers
def test_without_its_safeguard_newton_goes_to_the_saddle(dense):
    end = first_step(with_spectrum(-2, -1, 1, 2, 3), 0 * START, START, dense, safeguard=False)
    np.testing.assert_allclose(end, 0, atol=1e-4)


def test_the_plain_step_lands_on_a_quadratics_stationary_point():
    def fn(params):
        return (params["a"] - 1) ** 2 - jnp.sum((params["b"] - params["a"]) ** 2) / 4

    end = jax.jit(optim.newton_step, static_argnums=0)(fn, {"a": 5.0, "b": np.float32([2, 3])})
    np.testing.assert_allclose([end["a"], *end["b"]], 1, atol=1e-5)


def test_newton_recovers_where_the_full_step_overshoots_by_twenty_orders():
    def fn(w):
        return jnp.log1p(jnp.exp(-w)) + jnp.log1p(jnp.exp(w)) + 1e-20 * w**2

    path, _ = train(optim.newton(), fn, jnp.float32(40), 12)
    assert abs(path[-1]) < 1e-4


def test_past_500_parameters_newton_forms_no_matrix():
    def shapes(size):
        run = jax.jit(lambda w: train(optim.newton(), lambda w: jnp.sum(jnp.cosh(w)), w, 1))
        return str(run.trace(np.ones(size, np.float32)).jaxpr)

    assert "[500,500]" in shapes(500) and "[501,501]" not in shapes(501)


@pytest.mark.parametrize("factory", [optim.newton, optim.bfgs])
def test_rosenbrock_is_solved_and_the_answer_kept(factory):
    landscape = landscapes.rosenbrock()
    path, _ = train(factory(), landscape.fn, landscape.on_device().init, 200)
    np.testing.assert_allclose(np.asarray(path)[60:], 1, atol=1e-4)


def test_bfgs_stays_positive_definite_when_the_batch_changes_at_every_step():
    optimizer, w = optim.bfgs(), np.float32(START)

    def step(carry, shift):
        def fn(w):
            return jnp.sum(jnp.cos(3 * w + shift)) + w @ w / 10

        w, state = carry
        value, grad = jax.value_and_grad(fn)(w)
        updates, state = optimizer.update(grad, state, w, value=value, value_fn=fn)
        return (optax.apply_updates(w, updates), state), state[0].inverse_hessian

    _, matrices = jax.lax.scan(step, (w, optimizer.init(w)), RANDOM.normal(size=(50, 5)))
    assert np.linalg.eigvalsh(matrices).min() > 0


def test_bfgs_refuses_a_matrix_that_would_not_fit():
    with pytest.raises(ValueError, match=r"5,001\. Use lbfgs"):
        optim.bfgs().init(np.zeros(5001))
