"""Proximal steps, against NumPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Lasso, LogisticRegression

import sgdjax as sj
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.engine.backends.general import General
from sgdjax.optim import averaged, sgd, subgradient
from sgdjax.optim.factories import as_transform
from sgdjax.optim.proximal import can_take_proximal_steps
from tests.support.backends import prefer
from tests.support.replay import L2, WIDTH, N, arrays, small_problem

L1, STEPS = 0.12, 30
SAMPLER = sj.samplers.replacement(N, 4, importance=np.linspace(1, 3, N))
PENALISED = np.r_[np.ones(WIDTH), 0]


def soft(w, threshold):
    return np.sign(w) * np.maximum(abs(w) - threshold, 0)


def numpy_path(rates, estimator="minibatch", refreshes=(), *, is_proximal=True):
    """Ridge with l1 and an intercept. The batches' weights do not sum to 1."""
    X, y = arrays()
    X, w, table = np.c_[X, np.ones(N)], np.zeros(WIDTH + 1), np.zeros((N, WIDTH + 1))
    batches = jax.vmap(SAMPLER.draw, (None, 0))(jax.random.key(0), np.arange(len(rates)))
    path, g = [], None
    for k, (rows, weights) in enumerate(zip(*map(np.asarray, batches), strict=True)):
        pull = PENALISED * (L2 * w + (0 if is_proximal else L1 * np.sign(w)))
        now = (X @ w - y)[:, None] * X + pull
        if estimator == "saga":
            g = weights @ (now - pull - table)[rows] + table.mean(0) + pull
            table[rows] = (now - pull)[rows]
        elif k in refreshes:
            g, table = now.mean(0), now
        elif estimator == "sarah":
            g, table = g + weights @ (now - table)[rows], now
        else:
            g = weights @ (now - table)[rows] + table.mean(0)
        w = soft(w - rates[k] * g, rates[k] * L1 * PENALISED * is_proximal)
        path.append(w)
    return np.array(path)


def swept(problem=None, **settings):
    problem = problem or small_problem("ridge", l1=L1, intercept=True)
    result = sj.sweep(problem, sampler=SAMPLER, seeds=1, steps=STEPS, records=STEPS, **settings)
    return result.isel(seed=0)


def assert_follows(result, path):
    X, y = arrays()
    w, b = path[:, :-1], path[:, -1:]
    losses = np.mean((w @ X.T + b - y) ** 2, 1) / 2 + (L2 / 2 * w**2 + L1 * abs(w)).sum(1)
    np.testing.assert_allclose(result["loss"][1:], losses, rtol=1e-5)
    np.testing.assert_allclose(result["params"], path[-1], atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minibatch", "saga", "svrg", "sarah"])
def test_every_estimator_takes_numpys_proximal_steps(name):
    result = swept(estimator=getattr(sj.estimators, name), learning_rate=0.05)
    refreshes = np.flatnonzero(np.diff(result["gradient_evaluations"]) >= N)
    path = numpy_path([0.05] * STEPS, name, refreshes)
    assert_follows(result, path)
    np.testing.assert_array_equal(result["params"] == 0, path[-1] == 0)
    assert (path == 0).any() and result.attrs["step_kind"] == "proximal"


@pytest.mark.parametrize("backend", [DenseCpu, General])
def test_the_threshold_follows_the_schedule_and_the_mean_is_of_thresholded_iterates(
    backend, monkeypatch
):
    seen, schedule = prefer(monkeypatch, backend), sj.schedules.inverse_sqrt
    result = swept(optimizer=averaged(optax.sgd), learning_rate=0.3, schedule=schedule)
    path = numpy_path(0.3 / np.sqrt(1 + np.arange(STEPS) / 0.3))
    assert_follows(result, path.cumsum(0) / np.arange(1, STEPS + 1)[:, None])
    assert backend is General or seen[0].stays_packed


def as_users_penalty():
    return sj.problems.penalized(
        small_problem("ridge", intercept=True),
        lambda w: L1 * jnp.sum(jnp.sign(w) * w),
        lambda w, t: jnp.sign(w) * jnp.maximum(abs(w) - L1 * t, 0),
    )


@pytest.mark.parametrize("optimizer", [sgd, subgradient])
@pytest.mark.parametrize("build", [lambda: None, as_users_penalty])
def test_a_penalty_counts_once_under_either_kind_of_step(build, optimizer, monkeypatch):
    seen = prefer(monkeypatch, DenseCpu)
    result = swept(build(), optimizer=optimizer, learning_rate=0.05)
    assert_follows(result, numpy_path([0.05] * STEPS, is_proximal=optimizer is sgd))
    assert seen and result.attrs["step_kind"] == ("proximal" if optimizer is sgd else "subgradient")
    assert ("subgradient steps" in result.attrs["notes"]) == (optimizer is subgradient)


def test_a_steps_value_includes_the_penalty():
    problem = small_problem("ridge", l1=L1, init=np.ones(WIDTH))
    method = sj.method(problem, optax.sgd(0.1), sj.samplers.full(N))
    _, info = jax.jit(method.step)(method.init(jax.random.key(0)))
    assert float(info.value) == pytest.approx(float(problem.loss(np.ones(WIDTH))))


def by_part(for_weight, for_rest):
    labels = {"weight": "weight", "bias": "rest", "gain": "rest"}
    return optax.partition({"weight": for_weight, "rest": for_rest}, labels)


def over_any_loss(gradient, state, params, value=1.0, **_):
    return optax.tree.scale(-1 / value, gradient), state


def over_last_norm(gradient, norm, params):
    return optax.tree.scale(-1 / norm, gradient), optax.tree.norm(params)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(optax.cosine_decay_schedule(0.1, 9)), True),
        (optax.inject_hyperparams(optax.sgd)(0.1), True),
        (optax.stateless_with_tree_map(lambda g, _: -g / 7), True),
        (averaged(sgd(0.1), decay=0.9), True),
        (averaged(subgradient(0.1)), False),
        (optax.stateless_with_tree_map(lambda g, _: -g * g), False),
        (optax.stateless_with_tree_map(lambda g, w: -g * w.sum()), False),
        (optax.chain(optax.clip(1), optax.sgd(0.1)), False),
        (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), False),
        (optax.masked(optax.sgd(0.1), lambda _: True), True),
        (by_part(optax.sgd(0.1), optax.sgd(0.1)), True),
        (by_part(optax.sgd(0.1), optax.sgd(0.2)), False),
        (optax.sgd(lambda step: jnp.array([0.3, 0.1])[step // 5]), True),
        (optax.sgd(lambda step: jax.lax.cond(step < 5, lambda: 0.3, lambda: 0.1)), True),
        (optax.chain(optax.centralize(), optax.sgd(0.1)), False),
        (optax.stateless_with_tree_map(lambda g, w: -g - w if w.ndim > 1 else -g), False),
        (optax.stateless_with_tree_map(lambda g, _: -g / g.size), False),
        (optax.stateless_with_tree_map(lambda g, _: -g.T.reshape(g.shape)), False),
        (
            optax.stateless_with_tree_map(lambda g, _: -g * np.arange(g.size).reshape(g.shape)),
            False,
        ),
        (optax.stateless_with_tree_map(lambda g, _: -g.astype("bfloat16").astype(float)), False),
        (optax.stateless_with_tree_map(lambda g, _: 0.1 - g), False),
        (optax.GradientTransformationExtraArgs(lambda _: (), over_any_loss), False),
        (optax.GradientTransformation(lambda _: jnp.ones(()), over_last_norm), False),
        (optax.MultiSteps(optax.sgd(0.1), 2), False),
        *((sj.optim.by_name(name)(0.1), False) for name in ("momentum", "adam", "polyak")),
        *((sj.optim.by_name(name)(0.1), False) for name in ("newton", "optax.noisy_sgd")),
        (sj.optim.by_name("optax.lookahead")(0.1), False),
        (optax.contrib.schedule_free_sgd(0.1), False),
    ],
)
def test_plain_sgd_is_known_by_what_it_does(optimizer, expected):
    params = {"weight": jnp.ones((4, 3)), "bias": jnp.ones(3), "gain": jnp.ones(())}
    optimizer = optax.with_extra_args_support(as_transform(optimizer))
    assert can_take_proximal_steps(optimizer, lambda: params) == expected


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ridge", "logistic"])
def test_saga_at_its_default_step_size_finds_scikit_learns_support_exactly(loss):
    random, l1 = np.random.default_rng(0), 0.04
    X = random.normal(size=(120, 40)) + 0.3 * random.normal(size=(120, 1))
    y = X[:, :5] @ random.normal(size=5) + 1 + 0.5 * random.normal(size=120)
    peer = Lasso(l1, tol=1e-12)
    if loss == "logistic":
        y = y > 0
        peer = LogisticRegression(
            C=1 / (120 * l1), l1_ratio=1, solver="saga", tol=1e-10, max_iter=10**5, random_state=0
        )
    expected = np.append(peer.fit(X, y).coef_, peer.intercept_)
    problem = getattr(sj.problems, loss)(X, y, l1=l1, l2=0, intercept=True)
    settings = dict(batch_size=1, seeds=3, epochs=400, records=1)
    result = sj.sweep(problem, estimator=sj.estimators.saga, **settings)
    assert 3 < np.count_nonzero(expected) < 25
    for params in result["params"].values:
        np.testing.assert_array_equal(params != 0, expected != 0)
        np.testing.assert_allclose(params, expected, atol=1e-4)


def test_a_schedule_free_rule_is_refused_under_a_constraint():
    ridge = sj.problems.ridge(np.eye(3), -np.ones(3))
    problem = sj.problems.constrained(ridge, optax.projections.projection_non_negative)
    settings = dict(batch_size=1, learning_rate=0.1, seeds=1, steps=5)
    with pytest.raises(ValueError, match="schedule-free rule steps on its own copy"):
        sj.sweep(problem, optimizer=optax.contrib.schedule_free_sgd, **settings)
