import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.problems import from_function, from_loss, from_model
from tests.support.linear_models import data

X, Y = data("logistic")


def loss(params, example):
    x, y = example
    return jnp.logaddexp(0, (1 - 2 * y) * (x @ params["w"] + params["b"]))


def is_right(params, example):
    x, y = example
    return (x @ params["w"] + params["b"] > 0) == (y == 1)


def penalty(params):
    return 0.05 * params["w"] @ params["w"]


def fresh(key):
    return {"w": jax.random.normal(key, (5,)), "b": 0}


def model_loss(params, state, batch, key, train):
    return jax.vmap(loss, (None, 0))(params, batch), state


START = {"w": np.zeros(5), "b": 0}


@pytest.mark.slow
def test_a_users_loss_sweeps_like_the_built_in_model():
    ours = from_loss(loss, (X[:40], Y[:40]), START, regularizer=penalty, accuracy=is_right)
    built_in = sj.problems.logistic(X[:40], Y[:40], l2=0.1, intercept=True)
    metrics = ["loss", "accuracy", "test_loss", "test_accuracy"]
    settings = dict(batch_size=4, learning_rate=0.3, seeds=2, steps=9, records=3, metrics=metrics)
    found = sj.sweep(ours, test=ours.held_out((X[40:], Y[40:])), **settings)
    expected = sj.sweep(built_in, test=built_in.held_out(X[40:], Y[40:]), **settings)
    for name in metrics:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda X: from_loss(loss, (X, Y), fresh, regularizer=penalty, accuracy=is_right),
        lambda X: from_model(model_loss, (X, Y), (START, {"count": 0}), regularizer=penalty),
        lambda X: from_function(penalty, fresh, noise=abs(X[0, 0])),
    ],
)
def test_building_a_problem_again_compiles_nothing(make):
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda p: p.loss(*p.initial(jax.random.key(0))), 1))
    for features in (X, 2 * X):
        traced.trace(make(features).on_device())


def test_a_start_is_in_floats_and_is_fresh_for_each_key():
    problem = from_loss(loss, (X, Y), fresh)
    params, _ = jax.jit(jax.vmap(problem.initial))(jax.random.split(jax.random.key(0)))
    assert params["b"].dtype == np.float32
    assert (params["w"][0] != params["w"][1]).all()


def test_a_callable_pytree_is_parameters_and_not_a_way_to_make_them():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Line:
        slope: float

        def __call__(self, x):
            return self.slope * x

    problem = from_loss(lambda line, x: line(x), [1.0, 3.0], Line(2))
    assert problem.loss(*problem.initial(jax.random.key(0))) == 4


def test_data_is_copied_and_whole_numbers_stay_whole():
    features, labels = X.copy(), Y.copy()
    problem = from_loss(loss, (features, labels), START)
    features[:], labels[:] = 0, 0
    chex.assert_trees_all_equal(problem.data, (X, Y))
    assert problem.data[1].dtype.kind == "i"


def test_noise_is_added_to_training_gradients_and_never_to_values():
    problem = from_function(lambda x: x @ x / 2, [1, -2], noise=0.5)

    @jax.jit
    def observe(key):
        def value(params, train):
            return problem.losses(params, None, problem.examples, key, train)[0][0]

        start, _ = problem.initial(key)
        return *jax.value_and_grad(value)(start, True), jax.grad(value)(start, False)

    values, noisy, clean = jax.vmap(observe)(jax.random.split(jax.random.key(0), 4000))
    assert (values == 2.5).all()
    assert (np.asarray(clean) == [1, -2]).all()
    np.testing.assert_allclose(np.mean(noisy, 0), [1, -2], atol=0.04)
    np.testing.assert_allclose(np.cov(noisy.T), 0.25 * np.eye(2), atol=0.03)


def model(fn, init=(START, None), **options):
    return from_model(lambda *arguments: fn(*model_loss(*arguments)), (X, Y), init, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_loss(loss, (X, Y[1:]), START), r"one row for each .*\(60, 5\), \(59,\)"),
        (lambda: from_loss(loss, (X, 1.0), START), "one row for each example"),
        (lambda: from_loss(loss, (), START), "one row for each example"),
        (lambda: from_loss(loss, {"x": X * np.nan}, START), r"data\['x'\] has NaN in row 0"),
        (lambda: from_loss(loss, (X, Y.astype(str)), START), r"data\[1\] must be .* numbers"),
        (lambda: from_loss(loss, (X, Y + 2**40), START), "overflows int32"),
        (lambda: from_loss(loss, (scipy.sparse.csr_array(X), Y), START), "is sparse"),
        (lambda: from_loss(loss, (X, Y), {"w": np.nan}), r"init\['w'\] has NaN"),
        (lambda: from_loss(loss, (X, Y), None), "init gives no parameters"),
        (lambda: from_loss(lambda w, x: w * x, X, 1.0), r"loss must return one number.*\(5,\)"),
        (lambda: from_loss(loss, (X, Y), START).held_out((X[:, :3], Y)), "like a training one"),
        (lambda: from_loss(loss, (X, Y), START).hits(START, None, (X, Y)), "accuracy=fn"),
        (lambda: from_function(abs, [1.0, 2.0]), "fn must return one number"),
        (lambda: from_function(abs, 1.0, noise=-1), "noise must be"),
        (lambda: model(lambda *pair: pair, START), r"give \(params, None\)"),
        (lambda: model(lambda *pair: pair, fresh), r"give \(params, None\)"),
        (lambda: model(lambda losses, _: losses), r"must return \(losses, state\)"),
        (lambda: model(lambda losses, state: (losses.mean(), state)), "not their mean"),
        (lambda: model(lambda losses, _: (losses, losses)), "a state like the one it got"),
        (lambda: model(lambda *pair: pair, accuracy=lambda *_: 1.0), "accuracy must return one"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
