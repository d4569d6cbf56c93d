from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.optim.export import described, source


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
    def adam(learning_rate):
        return optax.adam(2 * learning_rate)

    for factory in adam, optax.adam(0.1), partial(optax.adamw, mask=len), partial(optax.sgd, 0.1):
        assert described(factory) == ""
