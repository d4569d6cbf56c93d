from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.optim.export import described, source, usage


def path_of(optimizer):
    """Gradients from 1e-8 to 1, so that the place and size of eps matter."""
    params = jnp.ones(3)
    state, path = optimizer.init(params), []
    for gradient in np.random.default_rng(0).normal(size=(4, 3)) * [1e-8, 1e-4, 1]:
        updates, state = optimizer.update(jnp.asarray(gradient), state, params)
        params = optax.apply_updates(params, updates)
        path.append(updates)
    return np.array(path)


@pytest.mark.parametrize(
    ("factory", "settings", "name"),
    [
        (sj.optim.sgd, {}, "optax.sgd"),
        (sj.optim.momentum, {}, "optax.sgd"),
        (partial(sj.optim.momentum, rho=0.1, nesterov=True), {"rho": 0.5}, "optax.sgd"),
        (sj.optim.rmsprop, {"decay": 0.5}, "optax.rmsprop"),
        (sj.optim.adam, {}, "optax.adam"),
        (partial(sj.optim.adam, b2=0.9), {"bias_correction": True}, "optax.adam"),
        (sj.optim.adam, {"bias_correction": False}, "sj.optim.adam"),
        (sj.optim.adagrad, {}, "sj.optim.adagrad"),
        (optax.adam, {}, "optax.adam"),
        (optax.nadam, {"b1": 0.5}, "optax.nadam"),
        (partial(optax.adamw, weight_decay=0.3, mask=None), {}, "optax.adamw"),
    ],
)
def test_source_builds_a_rule_with_the_same_updates(factory, settings, name):
    settings = {"learning_rate": 0.03, **settings}
    imports, call = source(described(factory), settings)
    assert call.startswith(f"{name}(learning_rate=0.03")
    namespace = {}
    exec(f"{imports}\nbuilt = {call}", namespace)
    np.testing.assert_allclose(path_of(namespace["built"]), path_of(factory(**settings)), rtol=1e-5)


def test_a_factory_that_cannot_be_written_down_has_no_description():
    for factory in optax.adam(0.1), partial(optax.adamw, mask=len), partial(optax.sgd, 0.1):
        assert described(factory) == ""


X = np.random.default_rng(0).normal(size=(8, 3))


def swept(name, **settings):
    problem = sj.problems.ridge(X, X[:, 0], l2=0.1)
    return sj.sweep(
        problem, optimizer=sj.optim.by_name(name), batch_size=8, seeds=1, steps=4, **settings
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("optax.contrib.schedule_free_sgd", {"learning_rate": 0.1}),
        ("optax.contrib.schedule_free_adamw", {"learning_rate": 0.1}),
        ("optax.lbfgs", {}),
        ("optax.polyak_sgd", {}),
        ("optax.contrib.momo", {"learning_rate": 0.1}),
        ("polyak", {}),
        ("lbfgs", {}),
        ("newton", {}),
    ],
)
def test_the_printed_lines_repeat_the_run(name, settings):
    def loss(w):
        return jnp.mean((X @ w - X[:, 0]) ** 2) / 2 + 0.1 * w @ w / 2

    result, lines = swept(name, **settings), {"eval_params": lambda params, _: params}
    exec(sj.verdict(result).optax, lines)
    params, step = jnp.zeros(3), jax.jit(lines["step"], static_argnums=2)
    state = lines["optimizer"].init(params)
    for _ in range(4):
        params, state = step(params, state, loss)
    np.testing.assert_allclose(lines["eval_params"](params, state), result["params"][0], atol=1e-5)


def test_only_a_rule_that_needs_it_gets_a_step():
    assert usage(described(optax.adamw), {"learning_rate": 0.1}).functions == ""
    assert "obj_fn=loss" in usage(described(optax.contrib.sophia), {"learning_rate": 0.1}).functions
    private = {"learning_rate": 0.1, "l2_norm_clip": 1.0, "noise_multiplier": 0.0, "key": 0}
    assert usage(described(optax.contrib.dpsgd), private) is None
    assert usage('["optax.since_removed", {}]', {}) is None


def doubled_adam(learning_rate, b1=0.9):
    return optax.adam(lambda step: 2 * learning_rate(step), b1)


def halving(steps, times=1):
    return lambda step: 0.5 ** (times * step / steps)


@pytest.mark.parametrize(
    ("optimizer", "schedule", "settings"),
    [
        (sj.optim.momentum, sj.schedules.linear, {"rho": 0.5, "nesterov": True}),
        (sj.optim.adam, sj.schedules.warmup_stable_decay, {"warmup": 0.3, "b1": 0.5}),
        (optax.adamw, partial(sj.schedules.warmup_cosine, warmup=0.2), {}),
        (sj.optim.adagrad, sj.schedules.inverse_sqrt, {"timescale": 3.0}),
        (doubled_adam, halving, {"b1": 0.5, "times": 3.0}),
    ],
)
def test_the_printed_lines_follow_a_schedule_and_name_your_own_functions(
    optimizer, schedule, settings
):
    problem = sj.problems.ridge(X, X[:, 0], l2=0.1)
    method = dict(optimizer=optimizer, schedule=schedule, hyperparameters=settings)
    result = sj.sweep(problem, batch_size=8, learning_rate=0.1, seeds=1, steps=10, **method)
    exec(sj.verdict(result).optax, lines := {"doubled_adam": doubled_adam, "halving": halving})
    params = jnp.zeros(3)
    state = lines["optimizer"].init(params)
    for _ in range(10):
        updates, state = lines["optimizer"].update(jax.grad(problem.loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params, result["params"][0], atol=1e-5)


def test_the_printed_lines_do_not_shadow_a_factory_called_schedule():
    def schedule(steps):
        return optax.linear_schedule(1.0, 0.0, steps)

    result = swept("sgd", learning_rate=0.1, schedule=schedule)
    exec(sj.verdict(result).optax, lines := {"schedule": schedule})
    assert lines["schedule"](1) == pytest.approx(0.075)


def test_a_rule_that_takes_no_schedule_gets_no_code_for_one():
    result = swept("optax.rprop", learning_rate=0.1, schedule=sj.schedules.linear)
    assert sj.verdict(result).optax.startswith("# A plain Optax loop cannot")
