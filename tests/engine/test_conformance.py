"""Every backend in the engine's list takes the same steps as `Method.step`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.engine import Method
from sgdjax.engine.backends import BACKENDS
from tests.support.backends import (
    RATES,
    ROWS,
    assert_takes_the_public_steps,
    clipped,
    prefer,
    problem_of,
)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.__name__, autouse=True)
def backend(request, monkeypatch):
    """Runs each test with each backend, and skips it if that backend declines the job."""

    class Only:
        @staticmethod
        def choose(*arguments):
            return request.param.choose(*arguments) or pytest.skip("the backend declines this job")

    prefer(monkeypatch, Only)


@pytest.mark.parametrize("seed", range(10))
def test_random_problems_and_methods(seed):
    random = np.random.default_rng(seed)
    loss, classes = [("ridge", 0), ("logistic", 2), ("svm", 2), ("svm", 3), ("softmax", 9)][
        seed % 5
    ]
    problem = problem_of(loss, int(np.exp(random.uniform(0, 5.5))), classes)
    factory = random.choice([sj.samplers.nice, sj.samplers.independent, sj.samplers.partition])
    sampler = factory(ROWS, int(np.exp(random.uniform(0, np.log(ROWS)))))
    optimizer = random.choice([sj.optim.sgd, sj.optim.momentum, optax.adamw])
    rates = np.linspace(0.01, 0.1, random.integers(1, 10)).round(3).tolist()
    assert_takes_the_public_steps(problem, optimizer, sampler, rates)


def test_weights_an_intercept_and_l1():
    weights = np.arange(1, ROWS + 1)
    problem = problem_of("logistic", l1=0.01, intercept=True, sample_weight=weights)
    sampler = sj.samplers.replacement(ROWS, 10, importance=np.sqrt(weights))
    assert_takes_the_public_steps(problem, sj.optim.adam, sampler)


def sign_descent(learning_rate):
    unit = optax.stateless_with_tree_map(lambda g, _: g / jnp.abs(g))
    return optax.chain(unit, optax.sgd(learning_rate))


def scaled_by_size(learning_rate):
    shrink = optax.stateless_with_tree_map(lambda g, _: g * 10 / g.size)
    return optax.chain(shrink, optax.sgd(learning_rate))


def with_cosine_decay(learning_rate):
    return optax.sgd(optax.cosine_decay_schedule(learning_rate, 9))


@pytest.mark.parametrize(
    "optimizer, options",
    [
        (clipped, {}),
        (sj.optim.polyak, {}),
        (sign_descent, {}),
        (scaled_by_size, {}),
        (with_cosine_decay, {}),
        (optax.contrib.schedule_free_sgd, {}),
        (sj.optim.sgd, {"regularizer": lambda w: w.mean() ** 2}),
        (sj.optim.sgd, {"regularizer": lambda w: jnp.mean(w**2)}),
    ],
)
def test_no_rule_or_regulariser_sees_padding(optimizer, options):
    problem = problem_of("softmax", classes=3, **options)
    assert_takes_the_public_steps(problem, optimizer, sj.samplers.nice(ROWS, 20))


@pytest.mark.parametrize("seed", range(6))
def test_estimators_with_state(seed):
    often = functools.partial(sj.estimators.svrg, 0.4), functools.partial(sj.estimators.sarah, 0.4)
    estimator, weights = [sj.estimators.saga, *often][seed % 3], np.arange(ROWS) % 4
    if seed < 3:
        problem, optimizer, size = problem_of("ridge"), optax.sgd, [30, 1, 11][seed]
    else:
        problem = problem_of("softmax", classes=3, l1=0.01, intercept=True, sample_weight=weights)
        optimizer, size = (
            [sj.optim.sgd, sj.optim.adam, sj.optim.sgd][seed % 3],
            [19, 11, 3][seed % 3],
        )
    sampler = [sj.samplers.nice, sj.samplers.independent][seed == 5](ROWS, size)
    assert_takes_the_public_steps(problem, optimizer, sampler, estimator=estimator)


def test_the_update_knows_the_true_step(monkeypatch):
    apply = Method.apply

    def slowing(self, state, estimate):
        return apply(self, state, estimate._replace(grad=estimate.grad / (1.0 + state.step)))

    monkeypatch.setattr(Method, "apply", slowing)
    # A function of the user's, so that its trace is taken anew.
    assert_takes_the_public_steps(
        problem_of("ridge"),
        lambda learning_rate: optax.sgd(learning_rate),
        sj.samplers.nice(ROWS, 4),
    )


def test_a_diverging_run_leaves_its_neighbours_alone():
    sampler = sj.samplers.nice(ROWS, 13)
    result = assert_takes_the_public_steps(
        problem_of("ridge"), sj.optim.sgd, sampler, [1e30, *RATES]
    )
    assert not np.isfinite(result["params"].sel(learning_rate=1e30)).any()


def test_a_chunk_is_not_filled_with_a_row_that_would_overflow():
    X = np.random.default_rng(0).normal(size=(ROWS, 5))
    X[0] *= 1e6
    ridge = sj.problems.ridge(X, np.ones(ROWS))
    cosh = sj.problems.Loss("cosh", lambda z, y: jax.numpy.cosh(z - y), curvature=None)
    problem = dataclasses.replace(ridge, prediction_loss=cosh)
    sampler = sj.samplers.replacement(ROWS, 11, importance=np.where(np.arange(ROWS), 1, 1e-12))
    result = assert_takes_the_public_steps(problem, sj.optim.sgd, sampler)
    assert np.isfinite(result["params"]).all()


def test_an_eps_that_rounds_to_zero_meets_no_padding():
    settings = dict(batch_size=4, learning_rate=0.01, seeds=2, steps=5, metrics=["loss"])
    eps = {"eps": [1e-50, 1e-20]}
    result = sj.sweep(
        problem_of("ridge"), optimizer=sj.optim.rmsprop, hyperparameters=eps, **settings
    )
    np.testing.assert_allclose(*result["loss"].transpose("eps", ...), rtol=1e-6)


@pytest.mark.parametrize("l2", [[1.0], [0.0, 1.0, 2.0]])
def test_l2_broadcasts_against_the_parameters(l2):
    problem = dataclasses.replace(problem_of("softmax", classes=3), l2=np.array([l2]))
    assert_takes_the_public_steps(problem, sj.optim.sgd, sj.samplers.nice(ROWS, 4))


def test_one_weight_stands_for_the_whole_batch():
    nice = sj.samplers.nice(ROWS, 12)

    @sj.pytree
    class OneWeight(type(nice)):
        def draw(self, key, step):
            indices, weights = super().draw(key, step)
            return sj.samplers.Batch(indices, weights[:1])

    assert_takes_the_public_steps(problem_of("ridge"), sj.optim.sgd, OneWeight(**vars(nice)))


def test_targets_with_several_columns():
    loss = sj.problems.Loss("weighted", lambda z, y: y[..., 1] * (z - y[..., 0]) ** 2, None)
    y = np.random.default_rng(0).random((ROWS, 2))
    problem = dataclasses.replace(problem_of("ridge"), y=y, prediction_loss=loss)
    assert_takes_the_public_steps(problem, sj.optim.sgd, sj.samplers.nice(ROWS, 4))
