"""An optimum, and what is derived from it, belongs to what the problem computes now."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import sgdjax as sj
from sgdjax.problems import from_function, from_loss, ridge
from sgdjax.solving import bound_to

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(40, 3)), RANDOM.normal(size=40)
LEAST_SQUARES = np.linalg.lstsq(X, Y)[0]
SETTING = {"value": 1.0}


@pytest.fixture(autouse=True)
def _first_setting():
    SETTING["value"] = 1.0


def _scaled_loss(w, row):
    return (row[0] @ w - SETTING["value"] * row[1]) ** 2 / 2


@jax.tree_util.register_pytree_node_class
class Scaled(sj.problems.Problem):
    examples = X, Y

    def tree_flatten(self):
        return (), None

    @classmethod
    def tree_unflatten(cls, *_):
        return cls()

    def initial(self, key):
        return jnp.zeros(3), None

    def losses(self, params, state, examples, key, train):
        return _scaled_loss(params, examples), state


@sj.pytree
class ScaledRidge(sj.problems.LinearProblem):
    def weighted_losses(self, predictions, y, sample_weight):
        return super().weighted_losses(predictions, SETTING["value"] * y, sample_weight)


SCALED_LOSS = sj.problems.Loss("ridge", lambda p, y: (p - SETTING["value"] * y) ** 2 / 2, (1, 1))
BUILDERS = {
    "from_loss": lambda: from_loss(_scaled_loss, (X, Y), np.zeros(3)),
    "Problem": Scaled,
    "LinearProblem": lambda: ScaledRidge(**vars(ridge(X, Y, l2=0))),
    "Loss": lambda: dataclasses.replace(ridge(X, Y, l2=0), prediction_loss=SCALED_LOSS),
}


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_the_optimum_and_its_gradients_follow_a_global(build):
    problem = build()
    for value, each in [(1.0, problem), (3.0, problem), (3 + 1e-8, problem), (5.0, build())]:
        SETTING["value"] = value
        np.testing.assert_allclose(sj.solve(each).params, value * LEAST_SQUARES, rtol=1e-10)
        assert sj.solve(each) is sj.solve(each)
        gradients = sj.theory.constants(each, convex=True).gradients
        np.testing.assert_allclose(gradients, value * X * (X @ LEAST_SQUARES - Y)[:, None])


@pytest.mark.slow
def test_a_sweep_measures_the_distance_to_the_present_optimum():
    problem = from_function(lambda w: (w - SETTING["value"]) ** 2 / 2, 0.0)
    for SETTING["value"] in (1.0, 3.0):
        given = {"learning_rate": 0.5, "steps": 40, "seeds": 1, "metrics": ["squared_distance"]}
        distances = sj.sweep(problem, **given)["squared_distance"].values.ravel()
        np.testing.assert_allclose(distances[[0, -1]], [SETTING["value"] ** 2, 0], atol=1e-10)


def test_the_optimum_follows_a_refitted_scaler():
    scaler = StandardScaler().fit(X)
    problem = from_loss(lambda w, x: jnp.sum((w - x / scaler.scale_) ** 2), X, np.zeros(3))
    for seen in (X, 10 * X):
        scaler.fit(seen)
        np.testing.assert_allclose(sj.solve(problem).params, X.mean(0) / seen.std(0))


@pytest.mark.slow
def test_a_plan_follows_a_global_that_changes_only_the_curvature():
    problem = from_loss(
        lambda w, row: SETTING["value"] * (row[0] @ w - row[1]) ** 2, (X, Y), [0, 0, 0]
    )
    rates = []
    for SETTING["value"] in (1.0, 8.0):
        rates.append(sj.plan(problem, 1e-2, schedule=False, effort=0).learning_rate)
    assert rates[0] == pytest.approx(8 * rates[1], rel=0.01)


@pytest.mark.parametrize("name", ["LinearProblem", "Loss"])
def test_exact_curves_refuse_what_only_looks_like_ridge(name):
    with pytest.raises(ValueError, match="Exact results need"):
        sj.exact.stability_limit(BUILDERS[name](), sj.samplers.single(40))


@pytest.mark.slow
def test_compiled_programs_keep_only_recent_losses_alive():
    def compiled(target):
        def loss(w):
            return jnp.sum((w - target) ** 2)

        program = bound_to(from_function(loss, 0.0), sj.problems.Problem.loss)
        assert program(0.0) == target**2
        return weakref.ref(loss)

    losses = [compiled(float(target)) for target in range(1, 13)]
    gc.collect()
    assert [loss() for loss in losses[:4]] == [None] * 4


@pytest.mark.slow
def test_a_solve_leaves_no_float64_copy_for_a_sweep_to_meet():
    centre = np.ones(3)
    problem = sj.problems.from_loss(
        lambda w, x: ((x - centre - w) ** 2).sum(), np.eye(3), [0, 0, 0]
    )
    solution = sj.solve(problem)
    result = sj.sweep(problem, sampler=sj.samplers.full, learning_rate=0.5, seeds=1, steps=1)
    np.testing.assert_allclose(result["params"][0], solution.params, rtol=1e-5)


@pytest.mark.slow
def test_a_problem_that_a_jit_closed_over_still_runs_in_float64():
    X, y = np.array([[1.0], [2.0], [-1.0]]), np.array([1, 0, 0])
    problem, twin = (sj.problems.logistic(X, y) for _ in range(2))
    loss = jax.jit(lambda w: problem.loss(w))
    loss(np.zeros(1))
    assert sj.solve(problem).loss == sj.solve(twin).loss
    settings = dict(batch_size=1, learning_rate=0.1, seeds=1, steps=3, dtype="float64")
    assert sj.sweep(problem, **settings)["loss"].equals(sj.sweep(twin, **settings)["loss"])
