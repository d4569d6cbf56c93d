"""Constraints and users' penalties: their optima, their runs, and what is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from optax import projections

import sgdjax as sj
from sgdjax.problems import constrained, penalized
from tests.support.replay import WIDTH, N, arrays, small_problem

X, Y = arrays()
BOX = functools.partial(projections.projection_box, lower=0.1, upper=0.3)
FREE = small_problem("ridge", l2=0)


def norm(w):
    return 0.1 * jnp.abs(w).sum()


def shrink(w, t):
    return w - jnp.clip(w, -0.1 * t, 0.1 * t)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [False, True])
def test_a_box_that_excludes_the_start_has_scipys_optimum_and_saga_finds_it(intercept):
    problem = constrained(small_problem("ridge", l2=0, intercept=intercept), BOX)
    columns = WIDTH + intercept
    bounds = np.c_[np.tile([[0.1], [0.3]], WIDTH), [-np.inf, np.inf]][:, :columns]
    peer = scipy.optimize.lsq_linear(np.c_[X, np.ones(N)][:, :columns], Y, bounds, "bvls")
    metrics = ["loss", "suboptimality", "squared_distance"]
    settings = dict(estimator=sj.estimators.saga, batch_size=2, seeds=2, epochs=60)
    result = sj.sweep(problem, metrics=metrics, **settings)
    start = np.r_[np.full(WIDTH, 0.1), 0][:columns]
    np.testing.assert_allclose(
        result["squared_distance"][:, 0], np.sum((start - peer.x) ** 2), 1e-5
    )
    np.testing.assert_allclose(result["params"], [peer.x] * 2, atol=1e-5)
    np.testing.assert_allclose(sj.solve(problem).params, peer.x, atol=1e-10)
    assert result.attrs["optimal_loss"] == pytest.approx(peer.cost / N, rel=1e-12)
    assert result.attrs["step_kind"] == "projected" and not result.attrs["notes"]
    assert problem.predict(peer.x, X).shape == (N,)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["averaged_adam", "optax.lookahead"])
def test_every_rule_is_scored_within_the_constraint(name):
    def loss(params, example):
        return (example[0] @ jnp.concatenate([params["a"], params["b"]]) - example[1]) ** 2

    free = sj.problems.from_loss(loss, (X, Y), {"a": np.zeros(2), "b": np.zeros(3)})
    problem = constrained(free, projections.projection_simplex)

    def outside(params):
        flat = jnp.concatenate(jax.tree.leaves(params))
        return abs(flat.sum() - 1) + jnp.maximum(-flat, 0).sum()

    settings = dict(batch_size=8, learning_rate=0.1, seeds=2, steps=12, records=12)
    result = sj.sweep(
        problem, optimizer=sj.optim.by_name(name), metrics=["loss", outside], **settings
    )
    assert result["outside"].max() < 1e-6
    assert sj.solve(problem).loss <= result["loss"].min() + 1e-6 < result["loss"][0, 0]


@pytest.mark.slow
def test_a_constraint_inside_a_proximal_map_holds_under_subgradient_steps_too():
    problem = penalized(FREE, lambda w: 0.1 * w.sum(), lambda w, t: jnp.maximum(w - 0.1 * t, 0))
    settings = dict(batch_size=8, learning_rate=0.05, seeds=4, steps=50)
    result = sj.sweep(problem, optimizer=sj.optim.adam, **settings)
    assert result["params"].min() == 0 and "suboptimality" not in result


@pytest.mark.slow
def test_subgradient_steps_leave_the_kink_of_a_norm():
    def group_shrink(w, t):
        return w * jnp.maximum(1 - 0.1 * t / jnp.linalg.norm(w), 0)

    problem = penalized(FREE, lambda w: 0.1 * jnp.linalg.norm(w), group_shrink)
    settings = dict(sampler=sj.samplers.full, learning_rate=0.3, seeds=1, steps=200)
    result = sj.sweep(problem, optimizer=sj.optim.momentum, **settings)
    np.testing.assert_allclose(result["params"][0], sj.solve(problem).params, atol=1e-4)


def test_a_users_l1_has_the_optimum_of_the_built_in_one():
    own, built_in = (
        sj.solve(problem)
        for problem in (penalized(small_problem(), norm, shrink), small_problem(l1=0.1))
    )
    np.testing.assert_allclose(own.params, built_in.params, atol=1e-7)
    assert own.loss == pytest.approx(built_in.loss, rel=1e-11) and own.unique


def test_on_a_sphere_the_solve_leaves_a_saddle_and_the_theory_is_refused():
    hessians = np.diag([1.0, 2.0, 3.0])[None]
    free = sj.problems.quadratic(hessians, np.zeros((1, 3)), init=[0, 2.0, 0])
    problem = constrained(free, projections.projection_l2_sphere)
    assert sj.solve(problem).loss == pytest.approx(0.5)
    with pytest.raises(ValueError, match="not convex"):
        sj.theory.constants(problem)


def test_hard_thresholding_is_not_convex_but_a_ball_is():
    def largest_two(w):
        return jnp.where(abs(w) >= jnp.sort(abs(w))[-2], w, 0)

    assert not constrained(FREE, largest_two).seems_convex()
    assert constrained(FREE, projections.projection_l1_ball).seems_convex()


@pytest.mark.parametrize(
    "free",
    [
        sj.problems.logistic(abs(X) * Y[:, None], Y, l2=0),
        sj.problems.svm(X, Y, l2=0.1),
        sj.problems.ridge(abs(X[:, :2]) * [1e7, 1e-7], abs(X[:, 1]), l2=0),
    ],
    ids=["no minimiser", "kinks", "badly scaled"],
)
def test_an_optimum_that_is_not_found_is_withheld(free):
    problem = constrained(free, projections.projection_non_negative)
    with pytest.raises(ValueError, match="no suboptimality"):
        sj.sweep(
            problem, batch_size=1, learning_rate=0.1, seeds=1, steps=1, metrics="suboptimality"
        )


@pytest.mark.slow
def test_a_checkpoint_and_the_solve_notice_another_constraint(tmp_path):
    radius = [0.1]
    problem = constrained(FREE, lambda w: projections.projection_l2_ball(w, radius[0]))
    settings = dict(batch_size=4, learning_rate=0.1, seeds=1, steps=5, checkpoint=tmp_path)
    sj.sweep(problem, **settings)
    for radius[0] in 0.1, 0.2:
        assert np.linalg.norm(sj.solve(problem).params) == pytest.approx(radius[0])
    with pytest.raises(sj.sweeping.CheckpointError):
        sj.sweep(problem, **settings)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: constrained(small_problem(l1=0.1), BOX), "already has l1"),
        (lambda: constrained(constrained(FREE, BOX), BOX), "one prox for both"),
        (lambda: constrained(FREE, projections.projection_l2_sphere), "init="),
        (lambda: constrained(FREE, optax.tree.norm), "parameters like those"),
        (lambda: constrained(FREE, lambda w: w / 2), "not a projection"),
        (lambda: constrained(FREE, "box"), "must be a function"),
        (lambda: penalized(small_problem(regularizer=norm), norm, shrink), "count twice"),
        (lambda: penalized(FREE, jnp.abs, shrink), "one number"),
        (lambda: penalized(FREE, norm, lambda w, t: shrink(w, 1)), "scale its penalty by t"),
        (lambda: penalized(FREE, norm, lambda w, t: shrink(w, 2 * t)), "same weight"),
        (lambda: penalized(FREE, norm, lambda w, t: shrink(w, t / 10)), "same weight"),
    ],
)
def test_what_would_mislead_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
