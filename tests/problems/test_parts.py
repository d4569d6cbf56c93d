"""Only a model's real parameters are trained, as under its own library's `grad`."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.problems import from_function, from_loss, from_model
from tests.support.loops import batches, flax_nnx, keys_of_run

X = np.random.default_rng(0).normal(1, 2, size=(24, 3)).astype(np.float32)
Y = np.sin(X.sum(axis=1))
STEPS, SIZE, RATE = 5, 6, 0.02
# Weight decay moves every leaf that the optimizer sees, even one whose gradient is zero.
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(RATE))


def swept(problem, *metrics):
    settings = dict(batch_size=SIZE, seeds=2, steps=STEPS, records=1)
    return sj.sweep(problem, optimizer=OPTIMIZER, metrics=["loss", *metrics], **settings)


class Leaky(eqx.Module):
    mlp: eqx.nn.MLP
    order: jax.Array
    slope: float = 0.3
    power: int = 1

    def __call__(self, x):
        return jax.nn.leaky_relu(self.mlp(jnp.asarray(x)[self.order]), self.slope) ** self.power


def stock(key):
    return eqx.nn.MLP(3, "scalar", 4, 1, key=key)


def leaky(key):
    mlp = eqx.nn.MLP(3, "scalar", 4, 1, lambda x: jnp.tanh(2 * x), key=key)
    return Leaky(mlp, jax.random.permutation(key, 3))


def squared(model, example):
    return (model(example[0]) - example[1]) ** 2


def squared_on_batch(model, state, batch, key, train):
    return jax.vmap(lambda example: squared(model, example))(batch), state


@eqx.filter_jit
def equinox_step(model, batch):
    gradient = eqx.filter_grad(lambda m: squared_on_batch(m, None, batch, 0, 0)[0].mean())(model)
    params = eqx.filter(model, eqx.is_inexact_array)
    return eqx.apply_updates(model, OPTIMIZER.update(gradient, OPTIMIZER.init(params), params)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "is_fixed", "is_model"),
    [(stock, True, False), (stock, False, True), (leaky, False, False), (leaky, True, True)],
)
def test_an_equinox_module_matches_a_plain_loop(make, is_fixed, is_model):
    model = make(jax.random.key(7) if is_fixed else keys_of_run(1, 0)[0])
    init = model if is_fixed else make
    if is_model:
        pair = (model, None) if is_fixed else lambda key: (make(key), None)
        problem = from_model(squared_on_batch, (X, Y), pair)
    else:
        problem = from_loss(squared, (X, Y), init)
    run = swept(problem, {"first": lambda model: model(X[0])}).sel(seed=1)

    for batch in batches(1, STEPS, SIZE, X, Y):
        model = equinox_step(model, batch)
    restored = sj.restore_params(problem, run)
    chex.assert_trees_all_close(
        *(jax.tree.leaves(eqx.filter(each, eqx.is_array)) for each in (restored, model)), atol=1e-5
    )
    assert getattr(restored, "slope", 0.3) == 0.3
    loss = np.mean((jax.vmap(model)(X) - Y) ** 2)
    np.testing.assert_allclose([run["loss"][-1], problem.loss(restored)], loss, rtol=1e-4)
    np.testing.assert_allclose([run["first"][-1], restored(X[0])], model(X[0]), atol=1e-5)


@pytest.mark.slow
def test_parameters_alone_restore_a_model_unless_its_buffers_differ_by_run():
    shared = from_loss(squared, (X, Y), lambda key: Leaky(stock(key), jnp.array([2, 0, 1])))
    assert sj.restore_params(shared, np.zeros(21)).order.tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="order is not a parameter, and differs between runs"):
        sj.restore_params(from_loss(squared, (X, Y), leaky), np.zeros(21))


class Scaled(eqx.Module):
    w: jax.Array
    slope: float

    def __call__(self, x):
        return self.slope * x @ self.w


@pytest.mark.parametrize("init", [Scaled(jnp.ones(3), 2.0), lambda _: Scaled(jnp.ones(3), 2.0)])
def test_solve_gives_the_whole_module(init):
    penalised = from_loss(squared, (X, Y), init, regularizer=lambda m: m.slope * m.w @ m.w)
    solution = sj.solve(penalised)
    A = 2 * X.astype(float)
    assert solution.converged and solution.params.slope == 2
    expected = np.linalg.solve(A.T @ A / len(X) + 2 * np.eye(3), A.T @ Y / len(X))
    np.testing.assert_allclose(solution.params.w, expected, rtol=1e-6)


def test_a_fixed_part_follows_a_variable_that_init_reads():
    slopes = [1.0]
    problem = from_function(lambda m: m(X[0]), lambda key: Scaled(jnp.ones(3), slopes[-1]))
    slopes.append(3.0)
    assert problem.loss(*problem.initial(jax.random.key(0))) == pytest.approx(3 * X[0].sum())


@pytest.mark.parametrize(
    ("init", "count"),
    [
        (0, 1),
        (np.array([1, 2]), 2),
        ({"w": 1.0, "b": 0}, 2),
        ({"w": np.ones(2), "b": 0.0}, 3),
        ({"w": np.ones(2), "mask": np.array([1, 0]), "f": jnp.tanh, "on": True, "mode": "a"}, 2),
    ],
)
def test_what_is_trained_outside_modules(init, count):
    for given in init, lambda key: init:
        problem = from_function(lambda model: jnp.zeros(()), given)
        params, state = problem.initial(jax.random.key(0))
        assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
        assert jax.tree.structure(problem.combine(params, state)) == jax.tree.structure(init)


def nnx_network(key):
    nnx = flax_nnx()
    rngs = nnx.Rngs(key)
    tied = nnx.Linear(3, 3, rngs=rngs)
    norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
    return nnx.Sequential(tied, norm, jnp.tanh, tied, nnx.Dropout(0.0, rngs=rngs), last_column)


def last_column(x):
    return x[..., -1]


def nnx_loss(model, state, batch, key, train):
    (model.train if train else model.eval)()
    return (model(batch[0]) - batch[1]) ** 2, state


@pytest.mark.slow
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_an_nnx_module_matches_a_plain_loop(train, is_fixed):
    nnx = flax_nnx()

    def make(key):
        model = nnx_network(key)
        model.eval()
        return (model, None) if train else model

    start = make(keys_of_run(1, 0)[0])
    build, loss = (from_model, nnx_loss) if train else (from_loss, squared)
    problem = build(loss, (X, Y), start if is_fixed else make)
    run = swept(problem, {"mean": lambda model: model.layers[1].mean[0]}).sel(seed=1)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(
            model, nnx.grad(lambda m: nnx_loss(m, 0, batch, 0, train)[0].mean())(model)
        )

    model = start[0] if train else start
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    for batch in batches(1, STEPS, SIZE, X, Y):
        step(model, optimizer, batch)
    restored, kinds = sj.restore_params(problem, run), (nnx.Param, nnx.BatchStat)
    chex.assert_trees_all_close(nnx.state(restored, kinds), nnx.state(model, kinds), atol=1e-5)
    assert restored.layers[0] is restored.layers[3] and run.sizes["parameter"] == 18
    assert (run["mean"][-1] != 0) == train
    np.testing.assert_allclose(
        run["loss"][-1], nnx_loss(model, 0, (X, Y), 0, False)[0].mean(), 1e-4
    )


def test_a_loss_of_one_example_may_not_update_the_model():
    with pytest.raises(ValueError, match=r"updates the model's layers\.1\.mean.*from_module"):
        from_loss(squared, (X, Y), nnx_network(jax.random.key(0)))


@pytest.mark.slow
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_keys_in_a_models_state_differ_by_seed(make_key, is_fixed):
    def loss(w, state, batch, key, train):
        state, now = jax.random.split(state)
        return w * jax.random.normal(now) * train + 0 * batch, state

    problem = from_model(loss, Y, (0.0, make_key(0)) if is_fixed else lambda _: (0.0, make_key(0)))
    assert len(np.unique(swept(problem)["params"])) == 2


def test_a_key_that_init_derives_from_its_own_is_kept():
    problem = from_model(lambda w, state, y, *_: (w * y, state), Y, lambda key: (0.0, key))
    assert problem.initial(jax.random.key(5))[1] == jax.random.key(5)
