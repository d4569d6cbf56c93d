"""Unfolded convolutions and batches in pieces give JAX's own values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax._traces.jaxprs import equations_in
from sgdjax.engine.backends.network_cpu import NetworkCpu
from sgdjax.engine.rewriting import Rewritten
from tests.support.backends import prefer


def assert_same(model, X, kernel, convolutions_left=0, **options):
    def loss(kernel, state, batch, key, train):
        return jnp.sin(model(batch * kernel.mean(), kernel)).reshape(len(batch), -1).sum(1), state

    problem = sj.problems.from_model(loss, X, (kernel, None))

    def value_and_grad(problem):
        def total(kernel):
            return problem.losses(kernel, None, jnp.asarray(X), jax.random.key(0), True)[0].sum()

        return jax.jit(jax.value_and_grad(total)), jax.make_jaxpr(total)(kernel)

    (expected, _), (found, jaxpr) = map(value_and_grad, (problem, Rewritten(problem, **options)))
    names = [equation.primitive.name for equation in equations_in(jaxpr)]
    assert names.count("conv_general_dilated") == convolutions_left
    for ours, theirs in zip(found(kernel), expected(kernel), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("seed", range(8))
def test_strides_padding_dilation_groups_and_axis_orders(seed):
    random = np.random.default_rng(seed)
    rank, groups = 1 + seed % 2, int(random.choice([1, 2]))

    def some(low, high):
        return random.integers(low, high + 1, rank).tolist()

    axes = "HW"[:rank]
    layout = [
        (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        (f"NC{axes}", f"OI{axes}", f"N{axes[::-1]}C"),
    ][seed // 4]
    sizes = {"N": 3, "C": 2 * groups, "I": 2, "O": 3 * groups}
    shapes = (sizes | dict(zip(axes, x, strict=True)) for x in (some(8, 10), some(1, 3)))
    X, kernel = (
        random.normal(size=[shape[axis] for axis in order]).astype("f4")
        for shape, order in zip(shapes, layout, strict=False)
    )
    padding = list(zip(some(-1, 2), some(-1, 2), strict=True))
    settings = some(1, 3), padding, some(1, 2), some(1, 2), layout, groups
    assert_same(lambda x, k: jax.lax.conv_general_dilated(x, k, *settings), X, kernel, unfolds=True)


def same(x, kernel):
    return jax.lax.conv(x, kernel, [1], "SAME")


@pytest.mark.parametrize(
    "model, width, convolutions_left",
    [
        (jax.jit(same), 3, 0),
        (jax.checkpoint(same), 3, 0),
        (lambda x, k: jax.lax.scan(lambda x, _: (same(x, k) / 9, None), x, length=2)[0], 3, 0),
        (same, 70, 1),
    ],
)
def test_convolutions_inside_calls_are_unfolded_and_wide_ones_are_left(
    model, width, convolutions_left
):
    random = np.random.default_rng(0)
    X, kernel = (random.normal(size=shape).astype("f4") for shape in [(3, 2, 9), (2, 2, width)])
    assert_same(model, X, kernel, convolutions_left, unfolds=True)


@pytest.mark.slow
def test_a_network_too_large_for_the_memory_runs_in_parts_with_the_same_results(monkeypatch):
    X = np.random.default_rng(0).normal(size=(90, 12))
    problem = sj.problems.cnn(X, X[:, 0] > 0, channels=[4], hidden=[64])
    settings = dict(batch_size=75, learning_rate=[0.01, 0.03, 0.1], seeds=2, steps=4, records=2)
    expected = sj.sweep(problem, **settings, layout="accelerator")
    seen = prefer(monkeypatch, NetworkCpu)
    monkeypatch.setattr("sgdjax.engine.devices.core_count", lambda: 1)
    result = sj.sweep(problem, **settings, layout="cpu", memory=100_000)
    assert seen[0].unfolds and seen[0].piece < 75 and seen[0].tiling.points == 1
    xr.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("pool", [(-jnp.inf, jax.lax.max), (0.0, jax.lax.add)])
@pytest.mark.parametrize(
    "window, strides, padding",
    [((2, 3), (2, 3), "VALID"), ((2, 2), (1, 2), "VALID"), ((3, 3), (3, 3), "SAME")],
)
def test_pooling_sends_the_gradient_of_a_tie_where_jax_does(pool, window, strides, padding):
    def model(x, kernel):
        # Rounding makes ties, and leaves the gradient alone.
        x = x + kernel
        x = x + jax.lax.stop_gradient(jnp.round(x) - x)
        return jax.lax.reduce_window(x, *pool, (1, *window), (1, *strides), padding)

    X, kernel = np.random.default_rng(0).normal(size=(2, 4, 7, 8)).astype("f4")
    assert_same(model, X, kernel[0], unfolds=True)
