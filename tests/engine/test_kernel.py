import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import kernel, tuning
from sgdjax.engine.elementwise import Elementwise, MixesCoordinatesError
from sgdjax.engine.footprint import carry_shapes
from sgdjax.engine.layout import KernelLayout
from tests.support.lowering import lowered, recipe_of
from tests.support.replay import small_problem

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
needs_hopper = pytest.mark.skipif(not tuning.is_hopper(jax.devices()[0]), reason="needs an H100")


def clipped_sgd(learning_rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(learning_rate))


def sign_descent(learning_rate):
    unit = optax.stateless_with_tree_map(lambda g, _: g / jnp.abs(g))
    return optax.chain(unit, optax.sgd(learning_rate))


def with_cosine_decay(learning_rate):
    return sj.optim.sgd(optax.cosine_decay_schedule(learning_rate, 50))


def applies(problem, optimizer):
    factory, point = recipe_of(problem, optimizer), {"learning_rate": 0.1}
    return kernel.applies(problem, factory, point, carry_shapes(problem, factory, point))


def test_a_replay_on_a_block_equals_the_function_coordinate_by_coordinate():
    def function(x, count, unused):
        return [jax.nn.sigmoid(x) * x**-2 + jnp.where(x > 0, x, 2.0), x**count, x**0]

    traced = Elementwise(function, jnp.ones(7), jnp.int32(1), jnp.ones(7))
    block = jnp.array([[-90.0, -1.5, 0.3], [0.999, 4.0, 90.0]])
    assert sorted(traced.needed) == [0, 1]
    for count in map(jnp.int32, (0, 2, 3)):
        replayed = jax.jit(lambda *given: traced(given.__getitem__))(block, count)
        np.testing.assert_allclose(replayed, function(block, count, None), rtol=3e-6)


@pytest.mark.parametrize("function", [jnp.cumsum, jnp.flip, lambda x: x / x.sum(), lambda x: x[0]])
def test_a_function_that_mixes_coordinates_is_not_replayed(function):
    with pytest.raises(MixesCoordinatesError):
        Elementwise(lambda x: [function(x)], jnp.ones(7))


@pytest.mark.parametrize("optimizer", [clipped_sgd, sj.optim.polyak, sj.optim.random_search])
def test_rules_that_look_beyond_a_coordinate_stay_out_of_the_kernel(optimizer):
    assert not applies(small_problem(), optimizer)


def test_problems_that_look_beyond_a_coordinate_stay_out_of_the_kernel():
    assert not applies(small_problem("softmax"), sj.optim.sgd)
    assert not applies(small_problem(regularizer=jnp.linalg.norm), sj.optim.sgd)


@needs_mosaic
@pytest.mark.parametrize(
    ("loss", "optimizer", "layout"),
    [
        ("logistic", sj.optim.adam, KernelLayout(16, 32, 8, 3)),
        ("ridge", sj.optim.momentum, KernelLayout(8, 64, 16, 4)),
        ("svm", sj.optim.adagrad, KernelLayout(8, 128, 32, 1)),
        ("logistic", with_cosine_decay, KernelLayout(4, 128, 32, 2)),
        ("ridge", sj.optim.rmsprop, KernelLayout(4, 128, 32, 2)),
    ],
)
def test_the_kernel_lowers_for_cuda(loss, optimizer, layout):
    problem = small_problem(loss, intercept=True, l1=0.01)
    assert applies(problem, optimizer)
    assert "mosaic_gpu" in lowered(problem, recipe_of(problem, optimizer), ["cuda"], layout)


@needs_hopper
@pytest.mark.parametrize(
    ("loss", "width", "points", "settings"),
    [
        ("logistic", 123, 8, dict(batch_size=1)),
        ("logistic", 20, 11, dict(batch_size=3, optimizer=sj.optim.adam)),
        ("ridge", 700, 5, dict(batch_size=64, optimizer=sj.optim.momentum)),
        ("logistic", 1000, 8, dict(batch_size=9, sampler=sj.samplers.independent)),
        ("svm", 30, 1, dict(batch_size=20, optimizer=with_cosine_decay)),
        ("ridge", 3, 2, dict(batch_size=100, optimizer=sign_descent)),
    ],
)
def test_the_kernel_agrees_with_the_cpu(loss, width, points, settings, monkeypatch):
    random = np.random.default_rng(0)
    X, weights = random.normal(size=(500, width)) / np.sqrt(width), random.random(500)
    problem = getattr(sj.problems, loss)(X, np.sign(X[:, 0]), intercept=True, sample_weight=weights)
    rates = np.linspace(0.01, 0.1, points)
    run = functools.partial(
        sj.sweep,
        problem,
        learning_rate=rates,
        seeds=5,
        steps=50,
        records=3,
        metrics=["loss"],
        **settings,
    )
    blocks, run_block = [], kernel.run_block
    monkeypatch.setattr(kernel, "run_block", lambda *given: blocks.append(1) or run_block(*given))
    result = run()
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run()
    assert len(blocks) == 1
    xr.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-5)
    xr.testing.assert_allclose(result["loss"], expected["loss"], rtol=2e-6)
