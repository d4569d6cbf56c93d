"""`sj.sweep` against a plain loop, on random small networks of unusual layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj
from tests.support.random_methods import is_largest, pick, random_rule, random_schedule

ROWS, LENGTH, CHANNELS, STEPS = 48, 12, 40, 8

# Each layer maps an array by (example, position, channel) to one of the same shape, given two
# matrices by (channel, channel).


def convolution(x, W, V, **options):
    groups = options.get("feature_group_count", 1)
    kernel = jnp.stack([W, V, W * V])[:, : CHANNELS // groups]
    options = dict(window_strides=[1], padding=[(2, 1)]) | options
    y = jax.lax.conv_general_dilated(x, kernel, dimension_numbers=("NWC", "WIO", "NWC"), **options)
    return stretched(y)


def pooling(x, W, V, start, combine, size, stride):
    # The ReLU makes ties, whose gradient must go where JAX sends it.
    x = jax.nn.relu(convolution(x, W, V))
    return stretched(
        jax.lax.reduce_window(x, start, combine, (1, size, 1), (1, stride, 1), "VALID")
    )


def stretched(x):
    return x[:, np.arange(LENGTH) * x.shape[1] // LENGTH]


def recurrent(x, W, V):
    def step(hidden, inputs):
        return (jnp.tanh(hidden @ V + inputs @ W),) * 2

    return jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def attention(x, W, V):
    return jax.nn.softmax(jnp.einsum("btc,bsc->bts", x @ W, x) / 6) @ (x @ V)


def huge_divisor(x, W, V):
    huge = jax.lax.optimization_barrier(jnp.asarray(1.5e38, x.dtype))
    return x @ (V + jax.lax.stop_gradient(jnp.tanh(W) * huge / huge))


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

LAYERS = {
    "dense": lambda x, W, V: x @ W + V[0],
    "tied and transposed": lambda x, W, V: jnp.einsum("btc,dc->btd", jnp.tanh(x @ W), W) + V[0],
    "on the mean": lambda x, W, V: x + (jnp.tanh(x.mean(1) @ W) @ V)[:, None],
    "strided": functools.partial(convolution, window_strides=[3]),
    "dilated": functools.partial(convolution, rhs_dilation=[2], padding=[(-1, 3)]),
    "transposed convolution": functools.partial(convolution, lhs_dilation=[2]),
    "grouped": functools.partial(convolution, feature_group_count=4),
    "max pooling": functools.partial(pooling, start=-np.inf, combine=jax.lax.max, size=3, stride=3),
    "sum pooling": functools.partial(pooling, start=0.0, combine=jax.lax.add, size=2, stride=2),
    "overlapping": functools.partial(pooling, start=-np.inf, combine=jax.lax.max, size=3, stride=2),
    "recurrent": recurrent,
    "attention": attention,
    "checkpointed": jax.checkpoint(attention),
    "branching": lambda x, W, V: jax.lax.cond(W[0, 0] > 0, lambda: x @ W, lambda: x @ V),
    "sorted": lambda x, W, V: jnp.sort(x @ W, axis=1) + V[0],
    "own gradient": lambda x, W, V: halved_gradient(x @ W) + V[0],
    "spectral": lambda x, W, V: x @ W / jnp.linalg.norm(W) + jnp.fft.fft(V[0]).real / 9,
    "largest weight only": lambda x, W, V: x @ V + 5 * x @ (W * is_largest(W)),
    "huge divisor": huge_divisor,
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(2 * len(LAYERS)))
def test_a_sweep_takes_the_steps_of_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    names = [list(LAYERS)[-1 - seed % len(LAYERS)], pick(random, LAYERS)]
    rule, schedule, size = random_rule(random), random_schedule(random), pick(random, [1, 4, 20])
    rates, is_batched = [0.01, 0.03][: pick(random, [1, 2])], pick(random, [False, True])
    # A rule with corners can turn a rounding error into another path.
    dtype = "float64" if rule.has_corners else "float32"
    print(names, rule, schedule, size, rates, is_batched, dtype)
    X, y = random.normal(size=(ROWS, LENGTH, CHANNELS)), random.normal(size=(ROWS, CHANNELS))
    start = [[*random.normal(size=(2, CHANNELS, CHANNELS)) / np.sqrt(CHANNELS)] for _ in names]

    def losses(params, x, y):
        for name, matrices in zip(names, params, strict=True):
            x = jnp.tanh(LAYERS[name](x, *matrices))
        return jnp.square(x.mean(1) - y).sum(1) / 8

    if is_batched:
        problem = sj.problems.from_model(
            lambda params, state, batch, key, train: (losses(params, *batch), state),
            (X, y),
            (start, None),
        )
    else:
        problem = sj.problems.from_loss(
            lambda params, one: losses(params, one[0][None], one[1][None])[0], (X, y), start
        )
    result = sj.sweep(
        problem,
        optimizer=rule.factory,
        learning_rate=rates,
        schedule=schedule,
        batch_size=size,
        seeds=pick(random, [1, 3]),
        steps=STEPS,
        records=1,
        dtype=dtype,
    )
    run = result.isel(learning_rate=-1, seed=-1)

    with jax.enable_x64(dtype == "float64"):
        shape = schedule(STEPS) if schedule else optax.constant_schedule(1.0)
        optimizer = rule.plain(lambda step: rates[-1] * shape(step))
        sampler, key = sj.samplers.nice(ROWS, size), jax.random.key(int(run["seed"]))

        @jax.jit
        def step(params, state, x, y):
            gradient = jax.grad(lambda params: losses(params, x, y).mean())(params)
            updates, state = optimizer.update(gradient, state, params)
            return optax.apply_updates(params, updates), state

        params = jax.tree.map(jnp.asarray, start)
        path, state = [params], optimizer.init(params)
        for rows in np.asarray(jax.vmap(sampler.draw, (None, 0))(key, np.arange(STEPS)).indices):
            params, state = step(params, state, X[rows], y[rows])
            path.append(params)
        end = rule.scored(np.array(path))[-1]
        loss = jax.jit(losses)([[*pair] for pair in end], X, y).mean()
    travel = np.abs(end - np.array(start)).max()
    np.testing.assert_allclose(run["params"], end.ravel(), atol=2e-3 * travel + 2e-7, rtol=0)
    np.testing.assert_allclose(run["loss"][-1], loss, rtol=1e-4)
