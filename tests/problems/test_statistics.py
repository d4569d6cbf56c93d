"""Running statistics fit the parameters that are scored, and stay as they are in frozen parts."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from jax.flatten_util import ravel_pytree

import sgdjax as sj
from sgdjax.problems import from_model, from_module
from tests.support.loops import batches, flax_nnx, keys_of_run

X = np.random.default_rng(0).normal(1, 2, size=(30, 4)).astype(np.float32)
Y = X[:, :3].argmax(axis=1).astype(np.int32)
KEY, STEPS, SIZE, MOMENTUM = jax.random.key(0), 6, 10, 0.5
RUNS = dict(batch_size=SIZE, seeds=1, steps=STEPS, records=1)
RULES = {
    "averaged": sj.optim.averaged(optax.sgd(0.5)),
    "schedule-free": optax.contrib.schedule_free_sgd(1.0),
    "lookahead": optax.lookahead(optax.sgd(0.5), 4, 0.5),
}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Linen(nn.Module):
    """A dense layer and a normalisation, which together are the backbone, and then a head."""

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3, name="head")(Backbone(name="backbone")(x, train))


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(momentum=MOMENTUM)(nn.Dense(5)(x), not train)


class Equinox(eqx.Module):
    backbone: eqx.nn.Sequential
    head: eqx.nn.Linear

    def __init__(self, key, mode="batch"):
        norm = eqx.nn.BatchNorm(5, "batch", momentum=MOMENTUM, mode=mode)
        self.backbone = eqx.nn.Sequential([eqx.nn.Linear(4, 5, key=key), norm])
        self.head = eqx.nn.Linear(5, 3, key=key)

    def __call__(self, x, state):
        x, state = self.backbone(x, state)
        return self.head(x), state


def nnx_module():
    nnx = flax_nnx()

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            norm = nnx.BatchNorm(5, momentum=MOMENTUM, rngs=rngs)
            self.backbone = nnx.List([nnx.Linear(4, 5, rngs=rngs), norm])
            self.head = nnx.Linear(5, 3, rngs=rngs)

        def __call__(self, x, train):
            return self.head(self.backbone[1](self.backbone[0](x), not train))

    return Nnx


def equinox_loss(model, state, batch, key, train):
    logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch[0], state)
    return cross_entropy(logits, batch[1]), state


def history(problem, optimizer):
    """The parameters that are trained, and those that are scored, after each step of seed 0."""
    method = sj.method(problem, optimizer, sj.samplers.nice(len(X), SIZE))

    def step(state, _):
        state, _ = method.step(state)
        return state, (state.params, method.eval_params(state))

    return jax.lax.scan(step, method.init(KEY), length=STEPS)[1]


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_the_statistics_are_those_of_the_scored_weights(rule):
    problem = from_module(Linen(), X, Y)
    scored = history(problem, RULES[rule])[1]["params"]["backbone"]["Dense_0"]
    mean, var = np.zeros(5), np.ones(5)
    for step, (x,) in enumerate(batches(0, STEPS, SIZE, X)):
        hidden = x @ scored["kernel"][step] + scored["bias"][step]
        mean = MOMENTUM * mean + (1 - MOMENTUM) * hidden.mean(axis=0)
        var = MOMENTUM * var + (1 - MOMENTUM) * hidden.var(axis=0)

    run = sj.sweep(problem, optimizer=RULES[rule], **RUNS).sel(seed=0)
    variables = sj.restore_params(problem, run)
    found = variables["batch_stats"]["backbone"]["BatchNorm_0"]
    np.testing.assert_allclose([found["mean"], found["var"]], [mean, var], rtol=1e-3, atol=1e-4)
    expected = cross_entropy(Linen().apply(variables, X, False), Y).mean()
    np.testing.assert_allclose(run["loss"][-1], expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: from_module(nnx_module(), X, Y),
        # In this mode training itself reads the running statistics.
        lambda: from_module(lambda key: Equinox(key, "ema"), X, Y),
        lambda: from_model(equinox_loss, (X, Y), eqx.nn.make_with_state(Equinox)),
    ],
    ids=["nnx", "equinox", "from_model"],
)
def test_averaging_leaves_the_training_as_it_was(make):
    problem = make()
    trained, scored = history(problem, RULES["averaged"])
    plain, _ = history(problem, optax.sgd(0.5))
    chex.assert_trees_all_close(*map(jax.tree.leaves, (trained, plain)), atol=1e-5)

    key, keys = keys_of_run(0, STEPS)
    state, losses = problem.initial(key)[1], jax.jit(lambda *at: problem.losses(*at, True))
    for step, batch in enumerate(batches(0, STEPS, SIZE, X, Y)):
        params = jax.tree.map(lambda leaf, step=step: leaf[step], scored)
        state = losses(params, state, batch, keys[step])[1]
    run = sj.sweep(problem, optimizer=RULES["averaged"], **RUNS)
    np.testing.assert_allclose(run["loss"][0, -1], problem.loss(params, state), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, int])
def test_averaging_leaves_alone_a_state_that_follows_the_weights_a_step_later(dtype):
    def loss(w, state, x, key, train):
        peak, scale = state
        new = jnp.abs(10 * x @ w).max().astype(dtype), 1 / (1 + peak / 10)
        return (scale * x @ w - x[:, 0]) ** 2 / 10, new

    problem = from_model(loss, X, (np.zeros(4), (jnp.zeros((), dtype), jnp.ones(()))))
    trained, plain = (history(problem, rule)[0] for rule in (RULES["averaged"], optax.sgd(0.5)))
    np.testing.assert_allclose(trained, plain, atol=1e-5)


@pytest.mark.slow
def test_both_sets_of_statistics_resume(tmp_path):
    problem = from_module(lambda key: Equinox(key, "ema"), X, Y)
    runs = RUNS | dict(optimizer=RULES["averaged"], records=[3])
    sj.sweep(problem, checkpoint=tmp_path, **runs | {"steps": 3})
    xr.testing.assert_equal(
        sj.sweep(problem, checkpoint=tmp_path, **runs), sj.sweep(problem, **runs)
    )


def test_frozen_arrays_are_not_held_twice():
    problem = from_module(Linen(), X, Y, frozen="backbone")
    method = sj.method(problem, RULES["averaged"], sj.samplers.nice(len(X), SIZE))
    assert jax.eval_shape(method.init, KEY).estimator_state is None


@pytest.mark.slow
@pytest.mark.parametrize("make", [Linen, nnx_module, lambda: Equinox], ids=["linen", "nnx", "eqx"])
def test_a_frozen_part_stays_as_it_was_and_trains_the_rest_as_it_is_scored(make):
    problem = from_module(make(), X, Y, frozen="backbone")
    params, state = problem.initial(keys_of_run(0, 0)[0])
    in_training, _ = problem.losses(params, state, (X, Y), KEY, True)
    np.testing.assert_allclose(in_training.mean(), problem.loss(params, state), 1e-5)
    run = sj.sweep(problem, learning_rate=0.1, **RUNS).sel(seed=0)
    np.testing.assert_allclose(run["model_state"], ravel_pytree(state)[0], atol=1e-6)
    assert run["loss"][-1] < run["loss"][0]


@pytest.mark.slow
def test_statistics_outside_the_frozen_part_still_move():
    problem = from_module(Linen(), X, Y, frozen="Dense_0")
    variables = sj.restore_params(problem, sj.sweep(problem, learning_rate=0.1, **RUNS).sel(seed=0))
    assert variables["batch_stats"]["backbone"]["BatchNorm_0"]["mean"].all()


def test_statistics_that_were_never_gathered_cannot_be_frozen():
    module, state = eqx.nn.make_with_state(Equinox)(KEY, "ema")
    with pytest.raises(ValueError, match=r"backbone\.layers\.1 is frozen, but has never gathered"):
        from_module((module, state), X, Y, frozen="backbone")
    losses, state = equinox_loss(module, state, (X, Y), KEY, True)
    problem = from_module((module, state), X, Y, frozen="backbone")
    np.testing.assert_allclose(problem.loss(*problem.initial(KEY)), losses.mean(), 1e-5)


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        mean = self.variable("stats", "mean", jnp.zeros, 4)
        if train:
            mean.value = x.mean(axis=0)
        return nn.Dense(3)(x - mean.value)


class Counting(eqx.nn.StatefulLayer):
    count: eqx.nn.StateIndex
    scale: jax.Array

    def __call__(self, x, state, key):
        return self.scale * x, state.set(self.count, state.get(self.count) + 1)


def counting(key):
    first = Counting(eqx.nn.StateIndex(jnp.zeros(())), jnp.ones(4))
    return eqx.nn.Sequential([first, eqx.nn.Linear(4, 3, key=key)])


@pytest.mark.parametrize(("module", "frozen"), [(Centred(), "mean"), (counting, "layers.0")])
def test_a_frozen_part_that_cannot_be_held_still_is_refused(module, frozen):
    with pytest.raises(ValueError, match="is in a frozen part, but changes in training"):
        from_module(module, X, Y, frozen=frozen)
