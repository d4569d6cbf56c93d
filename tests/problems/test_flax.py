"""A model with dropout and batch statistics, against a plain Flax training loop."""

import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax._precision import full_precision
from tests.support.loops import keys_of_run

STEPS = 12


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.7)(nn.Dense(16, use_bias=False)(x))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(nn.relu(x)))


def init(key):
    variables = MLP().init(key, np.zeros((1, 64), np.float32), False)
    return variables["params"], variables["batch_stats"]


def loss(params, stats, batch, key, train):
    variables = {"params": params, "batch_stats": stats}
    logits, new = MLP().apply(variables, batch[0], train, rngs=key, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]), new["batch_stats"]


def accuracy(params, stats, batch):
    logits = MLP().apply({"params": params, "batch_stats": stats}, batch[0], False)
    return logits.argmax(-1) == batch[1]


def shape(steps):
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 4, steps)


@pytest.fixture(scope="module")
def digits():
    data = sj.datasets.builtin("digits")
    return np.float32(data.X / 16), data.y.astype(np.int32)


@jax.jit
def train_step(params, stats, optimizer_state, batch, key, peak, momentum):
    def mean_loss(params):
        losses, new_stats = loss(params, stats, batch, key, True)
        return losses.mean(), new_stats

    gradient, stats = jax.grad(mean_loss, has_aux=True)(params)
    optimizer = optax.sgd(lambda step: peak * shape(STEPS)(step), momentum)
    updates, optimizer_state = optimizer.update(gradient, optimizer_state)
    return optax.apply_updates(params, updates), stats, optimizer_state


@jax.jit
def start(seed):
    key, keys = keys_of_run(seed, STEPS)
    params, stats = init(key)
    return (params, stats, optax.sgd(shape(STEPS), 0.9).init(params)), keys


@jax.jit
def evaluate(params, stats, data):
    losses, _ = loss(params, stats, data, jax.random.key(0), False)
    return losses.mean(), accuracy(params, stats, data).mean()


@pytest.fixture
def full_float32():
    """The plain loop needs what the sweep asks of an accelerator."""
    with full_precision():
        yield


@pytest.mark.slow
def test_a_sweep_matches_a_plain_flax_loop(digits, full_float32):
    X, y = digits
    batch_sizes, peaks, momenta, seeds = [24, 32], [0.1, 0.3], [0.5, 0.9], [0, 1]
    result = sj.sweep(
        sj.problems.from_model(loss, digits, init, accuracy=accuracy),
        optimizer=optax.sgd,
        batch_size=batch_sizes,
        learning_rate=peaks,
        hyperparameters={"momentum": momenta},
        schedule=shape,
        seeds=seeds,
        steps=STEPS,
        records=1,
        metrics=["loss", "accuracy"],
    )
    assert len(np.unique(result["loss"].isel(record=0).round(3))) == len(seeds)
    assert result["accuracy"].max() > 0.5

    draw = jax.jit(lambda sampler, seed, step: sampler.draw(jax.random.key(seed), step).indices)
    for size, peak, momentum, seed in itertools.product(batch_sizes, peaks, momenta, seeds):
        state, keys = start(seed)
        for step, key in enumerate(keys):
            rows = np.asarray(draw(sj.samplers.nice(len(y), size), seed, step))
            state = train_step(*state, (X[rows], y[rows]), key, peak, momentum)
        run = result.sel(batch_size=size, learning_rate=peak, momentum=momentum, seed=seed)
        final_loss, final_accuracy = evaluate(*state[:2], digits)
        flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state[0])])
        np.testing.assert_allclose(run["params"], flat, atol=1e-4)
        np.testing.assert_allclose(run["loss"][-1], final_loss, rtol=1e-4)
        np.testing.assert_allclose(run["accuracy"][-1], final_accuracy, atol=2 / len(y))


def test_padding_never_reaches_the_batch_statistics(digits):
    problem = sj.problems.from_model(loss, digits, init)
    with pytest.raises(ValueError, match="batch statistics"):
        sj.method(problem, optax.sgd(0.1), sj.samplers.independent(problem.n, 32))
