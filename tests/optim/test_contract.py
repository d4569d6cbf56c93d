"""What every rule promises, checked in a plain Optax loop."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sgdjax import optim
from tests.support.rules import START, as_tree, as_vector, loss, train

ELEMENTWISE = {
    "sgd": optim.sgd,
    "momentum": optim.momentum,
    "nesterov": functools.partial(optim.momentum, nesterov=True),
    "adagrad": optim.adagrad,
    "rmsprop": optim.rmsprop,
    "adam": optim.adam,
    "uncorrected adam": functools.partial(optim.adam, bias_correction=False),
}
WITHOUT_VALUE_FN = ELEMENTWISE | {"polyak": optim.polyak}
WITH_VALUE_FN = {
    "random search": optim.random_search,
    "newton": optim.newton,
    "newton-cg": functools.partial(optim.newton, dense=False),
    "bfgs": optim.bfgs,
    "lbfgs": optim.lbfgs,
}
RULES = WITHOUT_VALUE_FN | WITH_VALUE_FN
POINT = START.astype(np.float32)
PARAMS = as_tree(POINT)
RATES = np.float32([0.05, 0.2])
STEPS = 6


def over(rules):
    return pytest.mark.parametrize("factory", rules.values(), ids=rules)


def path_of(optimizer, steps=STEPS, fn=loss, **extras):
    return jax.vmap(as_vector)(train(optimizer, fn, PARAMS, steps, **extras)[0])


@functools.cache
def plain_path(factory):
    return np.asarray(jax.jit(lambda: path_of(factory(0.2)))())


@over(RULES)
def test_traced_vmapped_injected_and_chained_it_takes_the_same_steps_and_compiles_once(factory):
    chex.clear_trace_counter()

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(1)
    def sweep(learning_rate):
        injected = optax.inject_hyperparams(factory)(learning_rate=learning_rate)
        chained = optax.chain(optax.clip(100.0), injected, optax.zero_nans())
        return path_of(chained, unknown_keyword=1)

    paths = np.asarray(sweep(RATES))
    np.testing.assert_allclose(paths[1], plain_path(factory), atol=2e-5)
    np.testing.assert_allclose(np.asarray(sweep(RATES[::-1]))[::-1], paths, atol=1e-6)
    assert not np.allclose(paths[0], paths[1])
    assert loss(as_tree(paths[1, -1])) < loss(PARAMS)


@over(RULES)
@pytest.mark.parametrize(("dtype", "x64"), [(jnp.float32, True), (jnp.bfloat16, False)])
def test_an_update_keeps_every_type_so_that_a_jitted_step_compiles_once(factory, dtype, x64):
    def one_step(learning_rate):
        optimizer, params = (
            factory(learning_rate),
            optax.tree.cast(as_tree(jnp.array(POINT)), dtype),
        )
        assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
        state = optimizer.init(params)
        value, grad = jax.value_and_grad(loss)(params)
        after = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, (params, state))

    with jax.enable_x64(x64):
        jax.eval_shape(one_step, np.float64(0.1))


@over(WITHOUT_VALUE_FN)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("size", [1e-4, 300.0])
def test_in_half_precision_no_square_underflows_or_overflows(factory, dtype, size):
    optimizer, grad = factory(0.5), jnp.full(2, size, dtype)
    half, full = (
        optimizer.update(g, optimizer.init(g), value=jnp.float32(size**2 / 4))[0]
        for g in (grad, grad.astype(jnp.float32))
    )
    assert half.dtype == dtype
    np.testing.assert_allclose(half.astype(float), full, rtol=0.01)


@pytest.mark.parametrize("factory", [optim.adagrad, optim.rmsprop, optim.adam])
def test_an_eps_that_rounds_to_zero_is_refused(factory):
    optimizer = factory(0.1, eps=1e-50)
    with pytest.raises(ValueError, match="eps=1e-50"):
        optimizer.update(POINT, optimizer.init(POINT))


@over(RULES)
def test_it_lowers_for_accelerators_without_the_host_or_float64(factory):
    sweep = jax.jit(jax.vmap(lambda learning_rate: path_of(factory(learning_rate))))
    program = jax.export.export(sweep, platforms=["cuda", "tpu"])(RATES).mlir_module()
    assert "callback" not in program and "f64>" not in program


@over(WITHOUT_VALUE_FN)
def test_multi_steps_and_partition(factory):
    @jax.jit
    def run():
        labels = {"bias": "frozen", "layer": "trained"}
        parts = {"frozen": optax.set_to_zero(), "trained": factory(0.2)}
        alone, _ = train(
            factory(0.2), lambda layer: loss(PARAMS | {"layer": layer}), PARAMS["layer"], STEPS
        )
        accumulated = path_of(optax.MultiSteps(factory(0.2), 2), 2 * STEPS)
        return accumulated, path_of(optax.partition(parts, labels)), alone[0][..., 0]

    accumulated, partitioned, alone = jax.device_get(run())
    np.testing.assert_allclose(accumulated[1::2], plain_path(factory), atol=1e-5)
    np.testing.assert_allclose(partitioned[:, 1:], alone, atol=1e-5)
    assert np.all(partitioned[:, 0] == POINT[0])


@over(ELEMENTWISE)
def test_first_order_rules_need_no_extras_and_no_parameters(factory):
    optimizer = factory(0.2)
    updates, _ = jax.jit(lambda p: optimizer.update(jax.grad(loss)(p), optimizer.init(p)))(PARAMS)
    np.testing.assert_allclose(POINT + as_vector(updates), plain_path(factory)[0], atol=1e-6)


def test_extras_that_value_fn_names_reach_it():
    optimizer, w = optim.newton(), jnp.zeros(())

    @jax.jit
    def step(target):
        extras = {"value_fn": lambda w, target: (w - target) ** 2, "target": target, "other": 0}
        return optimizer.update(-2 * target, optimizer.init(w), w, value=target**2, **extras)[0]

    assert step(3.0) == pytest.approx(3)


@over(WITH_VALUE_FN | {"polyak": optim.polyak})
def test_missing_extras_are_named(factory):
    with pytest.raises(ValueError, match="value="):
        optimizer = factory(0.1)
        optimizer.update(POINT, jax.eval_shape(optimizer.init, POINT), POINT)


@over(RULES)
@pytest.mark.parametrize("learning_rate", [-0.1, np.nan, "theory", [0.1, 0.2]])
def test_a_bad_learning_rate_is_refused(factory, learning_rate):
    with pytest.raises(ValueError, match="learning_rate must be"):
        factory(learning_rate)


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (optim.adam, "b1", 9.9),
        (optim.adam, "b2", 1.0),
        (optim.adam, "eps", 0.0),
        (optim.momentum, "rho", -0.5),
        (optim.rmsprop, "decay", jnp.float32(1.5)),
        (optim.adagrad, "eps", -1.0),
        (optim.polyak, "c", 0),
        (optim.polyak, "lower_bound", np.nan),
        (optim.random_search, "draws", 0),
        (optim.newton, "cg_steps", 2.5),
        (optim.lbfgs, "memory_size", 0),
    ],
)
def test_a_bad_setting_is_refused(factory, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        factory(0.1, **{name: value})
