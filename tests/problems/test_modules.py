"""`from_module`, against each library's own training loop, step by step."""

import functools
import subprocess
import sys

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.problems import from_module
from tests.support.loops import batches, flax_nnx, keys_of_run

pytestmark = pytest.mark.usefixtures("full_float32")

X = np.random.default_rng(0).normal(1, 2, size=(30, 4)).astype(np.float32)
Y = X[:, :3].argmax(axis=1).astype(np.int32)
NAMES = np.array(["ant", "bee", "cow"])
STEPS, SIZE, SEED = 4, 8, 1
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.2, momentum=0.5))


@pytest.fixture
def full_float32():
    with jax.default_matmul_precision("highest"):
        yield


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def assert_same_run(problem, logits_by_step):
    """Compares a sweep with a loop's logits on all of X after each step, and gives its model."""
    result = sj.sweep(
        problem,
        optimizer=OPTIMIZER,
        batch_size=SIZE,
        seeds=2,
        steps=STEPS,
        records=STEPS,
        test=problem.held_out(X[:9], NAMES[Y[:9]]),
        metrics=["loss", "test_accuracy"],
    )
    run = result.sel(seed=SEED)
    np.testing.assert_allclose(run["loss"][1:], [cross_entropy(x, Y) for x in logits_by_step], 1e-4)
    accuracies = [np.mean(logits.argmax(axis=1)[:9] == Y[:9]) for logits in logits_by_step]
    np.testing.assert_allclose(run["test_accuracy"][1:], accuracies, 1e-5)
    assert len(np.unique(result["loss"].isel(record=0))) == 2
    model = sj.restore_params(problem, run)
    assert (problem.predict(model, X) == NAMES[logits_by_step[-1].argmax(axis=1)]).all()
    return model


class Linen(nn.Module):
    widths: list

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Dense(self.widths[0])(x)))
        return nn.Dense(self.widths[1])(nn.Dropout(0.3, deterministic=not train)(x))


@pytest.mark.slow
def test_linen():
    module, (key, keys) = Linen([5, 3]), keys_of_run(SEED, STEPS)

    @jax.jit
    def step(params, stats, optimizer_state, batch, key):
        def loss(params):
            variables = {"params": params, "batch_stats": stats}
            logits, new = module.apply(
                variables, batch[0], train=True, rngs={"params": key}, mutable=["batch_stats"]
            )
            return cross_entropy(logits, batch[1]), new["batch_stats"]

        gradient, stats = jax.grad(loss, has_aux=True)(params)
        updates, optimizer_state = OPTIMIZER.update(gradient, optimizer_state, params)
        params = optax.apply_updates(params, updates)
        logits = module.apply({"params": params, "batch_stats": stats}, X, train=False)
        return (params, stats, optimizer_state), logits

    variables = jax.jit(functools.partial(module.init, train=False))(key, X)
    state = variables["params"], variables["batch_stats"], OPTIMIZER.init(variables["params"])
    history = []
    for batch, key in zip(batches(SEED, STEPS, SIZE, X, Y), keys, strict=True):
        state, logits = step(*state, batch, key)
        history.append(logits)
    problem = from_module(module, X, NAMES[Y])
    trained = assert_same_run(problem, history)
    chex.assert_trees_all_close(trained, {"params": state[0], "batch_stats": state[1]}, atol=1e-5)
    with pytest.raises(ValueError, match=r"batch_stats\.BatchNorm_0\.mean .* Pass the whole run"):
        sj.restore_params(problem, np.zeros(53))


@pytest.mark.slow
def test_nnx():
    nnx = flax_nnx()

    class Network(nnx.Module):
        def __init__(self, width, rngs):
            self.first = nnx.Linear(4, width, rngs=rngs)
            self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
            self.dropout = nnx.Dropout(0.3, rngs=rngs)
            self.last = nnx.Linear(width, 3, rngs=rngs)

        def __call__(self, x):
            return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))

    @nnx.jit
    def step(model, optimizer, batch):
        model.train()
        optimizer.update(model, nnx.grad(lambda m: cross_entropy(m(batch[0]), batch[1]))(model))
        model.eval()
        return model(X)

    model = Network(5, nnx.Rngs(keys_of_run(SEED, 0)[0]))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    history = [step(model, optimizer, batch) for batch in batches(SEED, STEPS, SIZE, X, Y)]
    trained = assert_same_run(from_module(functools.partial(Network, 5), X, NAMES[Y]), history)
    trained.eval()
    np.testing.assert_allclose(trained(X), history[-1], atol=1e-5)


@pytest.mark.slow
def test_a_built_nnx_module_is_left_alone_and_each_seed_has_its_own_dropout():
    nnx = flax_nnx()
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    result = sj.sweep(
        from_module(model, X, Y), sampler=sj.samplers.full(30), learning_rate=0.1, seeds=2, steps=2
    )
    first, last = result["loss"].isel(record=0), result["loss"].isel(record=-1)
    assert first[0] == first[1] and last[0] != last[1]
    assert not model.layers[0].deterministic and model.layers[0].rngs.count[...] == 0


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key)
        self.first, self.last = eqx.nn.Linear(4, 5, key=keys[0]), eqx.nn.Linear(5, 3, key=keys[1])
        self.norm = eqx.nn.BatchNorm(5, axis_name="rows", momentum=0.5, mode="batch")
        self.dropout = eqx.nn.Dropout(0.3)

    def __call__(self, x, state, key):
        x, state = self.norm(self.first(x), state)
        return self.last(self.dropout(jax.nn.relu(x), key=key)), state


@pytest.mark.slow
def test_equinox():
    def batched(model, x, state, key):
        mapped = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
        return mapped(x, state, jax.random.split(key, len(x)))

    @eqx.filter_jit
    def step(model, state, optimizer_state, batch, key):
        def loss(model):
            logits, new = batched(model, batch[0], state, key)
            return cross_entropy(logits, batch[1]), new

        gradient, state = eqx.filter_grad(loss, has_aux=True)(model)
        params = eqx.filter(model, eqx.is_inexact_array)
        updates, optimizer_state = OPTIMIZER.update(gradient, optimizer_state, params)
        model = eqx.apply_updates(model, updates)
        logits, _ = batched(eqx.nn.inference_mode(model), X, state, key)
        return (model, state, optimizer_state), logits

    key, keys = keys_of_run(SEED, STEPS)
    model, state = eqx.nn.make_with_state(Equinox)(key)
    carry, history = (model, state, OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))), []
    for batch, key in zip(batches(SEED, STEPS, SIZE, X, Y), keys, strict=True):
        carry, logits = step(*carry, batch, key)
        history.append(logits)
    model, state = assert_same_run(from_module(Equinox, X, NAMES[Y]), history)
    logits, _ = batched(eqx.nn.inference_mode(model), X, state, key)
    np.testing.assert_allclose(logits, history[-1], atol=1e-5)


@pytest.mark.slow
def test_a_frozen_part_keeps_its_start_and_is_not_penalised():
    module = eqx.nn.MLP(4, 3, 5, 1, key=jax.random.key(0))
    problem = from_module(module, X, Y, frozen="layers.0", l2=0.5)
    result = sj.sweep(problem, optimizer=OPTIMIZER, batch_size=SIZE, seeds=1, steps=STEPS)
    trained = sj.restore_params(problem, result["params"].sel(seed=0))
    chex.assert_trees_all_equal(trained.layers[0], module.layers[0])
    last = trained.layers[1]
    assert result.sizes["parameter"] == 18 and (last.bias != module.layers[1].bias).all()
    penalty = 0.25 * (np.sum(last.weight**2) + np.sum(last.bias**2))
    expected = cross_entropy(jax.vmap(trained)(X), Y) + penalty
    np.testing.assert_allclose([result["loss"][0, -1], problem.loss(trained)], expected, 1e-5)


class Switched(nn.Module):
    deterministic: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=self.deterministic)(x))


def test_a_mode_may_be_an_attribute():
    problem = from_module(Switched(), X, Y)
    params, _ = problem.initial(jax.random.key(0))
    expected = cross_entropy(Switched(True).apply(params, X), Y)
    np.testing.assert_allclose(problem.loss(params), expected, 1e-6)


def huber(output, y):
    return optax.huber_loss(output[0], y)


@pytest.mark.parametrize(
    ("width", "y", "loss", "expected"),
    [
        (1, X[:, 0], None, lambda out: (out[:, 0] - X[:, 0]) ** 2 / 2),
        (1, X[:, :1], None, lambda out: (out[:, 0] - X[:, 0]) ** 2 / 2),
        (2, X[:, :2], None, lambda out: ((out - X[:, :2]) ** 2 / 2).sum(axis=1)),
        (1, Y, "ridge", lambda out: (out[:, 0] - Y) ** 2 / 2),
        (1, Y == 1, None, lambda out: optax.sigmoid_binary_cross_entropy(out[:, 0], Y == 1)),
        (2, Y == 1, None, lambda out: cross_entropy(out, np.int32(Y == 1))),
        (3, Y + 1.0, None, lambda out: cross_entropy(out, Y)),
        (3, np.eye(3)[Y], None, lambda out: cross_entropy(out, Y)),
        (9, 4 * Y, None, lambda out: cross_entropy(out, 4 * Y)),
        (1, X[:, 0], huber, lambda out: optax.huber_loss(out[:, 0], X[:, 0])),
        (3, NAMES[Y], cross_entropy, lambda out: cross_entropy(out, Y)),
    ],
)
def test_the_loss_follows_the_labels_and_the_output(width, y, loss, expected):
    problem = from_module(nn.Dense(width), X, y, loss=loss)
    variables = {"params": {"kernel": X[:width].T / 4, "bias": np.ones(width)}}
    value = float(np.mean(expected(X @ X[:width].T / 4 + 1)))
    for each in problem, problem.held_out(X, y):
        assert each.loss(variables) == pytest.approx(value, rel=1e-5)


def test_images_keep_their_shape_and_are_not_held_in_float64():
    module = nn.Sequential([nn.Conv(3, (2, 2)), lambda x: x.mean(axis=(1, 2))])
    problem = from_module(module, X.reshape(30, 2, 2, 1).astype(float), Y)
    assert (problem.X.shape, problem.X.dtype) == ((30, 2, 2, 1), np.float32)


def equinox_mlp(inputs):
    return functools.partial(eqx.nn.MLP, inputs, 3, 5, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_module(equinox_mlp(5), X, Y), r"cannot be run on X.*shape \(4,\)"),
        (lambda: from_module(nn.Conv(3, (2, 2)), X, Y), r"cannot be run on X.*shape \(4,\)"),
        (lambda: from_module(nn.Dense(2), X, Y), r"shape \(2,\).*y has 3 classes"),
        (lambda: from_module(nn.Dense(1), X, Y), r"shape \(1,\).*y has 3 classes.*loss="),
        (lambda: from_module(nn.Dense(3), X, X[:, 0]), r"shape \(3,\).*shape of a target, \(\)"),
        (lambda: from_module(nn.Dense(3), X.reshape(30, 2, 2), Y), r"shape \(2, 3\).*each class"),
        (lambda: from_module(nn.Sequential([nn.Dense(3), jnp.sum]), X, Y), "for each example"),
        (lambda: from_module(nn.Dense(3), X, Y[1:]), "each of the 30 rows"),
        (lambda: from_module(nn.Dense(4), X, X > 1), "not a single 1 in each row"),
        (lambda: from_module(nn.Dense(3), X, Y, loss="mse"), "loss must be"),
        (lambda: from_module(nn.Dense(3), X, Y, loss=jnp.add), "loss must return one number"),
        (lambda: from_module(equinox_mlp(4), X, Y, frozen="layer"), "'layer'.*layers.0.weight"),
        (lambda: from_module(nn.Dense(3), X, Y, frozen="params"), "no parameters"),
        (lambda: from_module(nn.Dense, X, Y), "module must be a Flax Linen"),
        (lambda: from_module({"w": X}, X, Y), "module must be a Flax Linen"),
        (lambda: from_module(nn.Dense(3), X, Y).held_out(X[:, :2], Y), r"has shape \(2,\)"),
        (lambda: from_module(nn.Dense(3), X, Y).held_out(X, Y + 1), "label 3"),
    ],
)
def test_a_module_that_does_not_fit_gets_one_clear_message(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_flax_and_equinox_are_optional():
    program = (
        "import sys; sys.modules.update(flax=None, equinox=None); import sgdjax as sj; "
        "sj.problems.mlp([[0.0], [1.0]], [0, 1]); sj.problems.from_function(abs, 1.0)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
