import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax._traces.elementwise import Elementwise, MixesCoordinatesError
from sgdjax.engine import Method
from sgdjax.engine.backends.gpu_kernel import GpuKernel
from sgdjax.engine.devices import Devices
from sgdjax.engine.workload import Workload
from tests.support.backends import job_of, lowered, prefer, watched
from tests.support.replay import small_problem

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
needs_hopper = pytest.mark.skipif(not Devices.current().is_hopper, reason="needs an H100")


def clipped_sgd(learning_rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(learning_rate))


def sign_descent(learning_rate):
    unit = optax.stateless_with_tree_map(lambda g, _: g / jnp.abs(g))
    return optax.chain(unit, optax.sgd(learning_rate))


def with_cosine_decay(learning_rate):
    return sj.optim.sgd(optax.cosine_decay_schedule(learning_rate, 50))


@pytest.fixture
def as_if_hopper(monkeypatch):
    monkeypatch.setattr(Devices, "is_hopper", True)


def chosen(problem, optimizer=sj.optim.sgd, memory=None, **sizes):
    job, problem = job_of(problem, optimizer), problem.on_device()
    workload = Workload.of(problem, job, 2)._replace(**sizes)
    return GpuKernel.choose(problem, job, workload, Devices.current("accelerator", memory))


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
def test_rules_that_look_beyond_a_coordinate_stay_out_of_the_kernel(optimizer, as_if_hopper):
    assert not chosen(small_problem(), optimizer)


def test_problems_that_look_beyond_a_coordinate_stay_out_of_the_kernel(as_if_hopper):
    assert chosen(small_problem())
    assert not chosen(small_problem("softmax"), sj.optim.sgd)
    assert not chosen(small_problem(regularizer=jnp.linalg.norm), sj.optim.sgd)


@needs_mosaic
@pytest.mark.parametrize(
    ("loss", "optimizer", "shape"),
    [
        ("logistic", sj.optim.adam, (16, 32, 8, 3)),
        ("ridge", sj.optim.momentum, (8, 64, 16, 4)),
        ("svm", sj.optim.adagrad, (8, 128, 32, 1)),
        ("logistic", with_cosine_decay, (4, 128, 32, 2)),
        ("ridge", sj.optim.rmsprop, (4, 128, 32, 2)),
    ],
)
def test_the_kernel_lowers_for_cuda(loss, optimizer, shape, as_if_hopper):
    problem = small_problem(loss, intercept=True, l1=0.01)
    assert chosen(problem, optimizer)
    fields = dict(zip(("block_points", "features", "lanes", "examples"), shape, strict=True))
    backend = watched(GpuKernel, [], **fields)
    assert "mosaic_gpu" in lowered(problem, job_of(problem, optimizer), ["cuda"], backend)


@needs_mosaic
def test_so_does_an_update_that_reads_the_step(as_if_hopper, monkeypatch):
    apply, problem = Method.apply, small_problem()

    def slowing(self, state, estimate):
        return apply(self, state, estimate._replace(grad=estimate.grad / (1.0 + state.step)))

    monkeypatch.setattr(Method, "apply", slowing)
    job = job_of(problem, lambda learning_rate: optax.sgd(learning_rate))
    assert "mosaic_gpu" in lowered(problem, job, ["cuda"], GpuKernel)


def test_a_launch_keeps_within_cudas_grid(as_if_hopper):
    assert 50_000 <= chosen(small_problem(), memory=1e13, seeds=10**6).tiling.seeds <= 65_535


def test_every_shape_fits_the_registers_and_the_memory(as_if_hopper):
    random, count = np.random.default_rng(0), 0
    for _ in range(500):
        model, capacity, seeds, points = (int(x) for x in np.exp(random.uniform(0, 8, 4)))
        sizes = dict(model=model, updated=2 * model, capacity=capacity, seeds=seeds, points=points)
        if kernel := chosen(small_problem(), sj.optim.momentum, 1e10, **sizes):
            count += 1
            tile = kernel.block_points * kernel.features // 128
            assert 3 * tile + 2 * kernel.examples * kernel.features / kernel.lanes <= 200
            held = 2 * points * model * (2 + kernel.tiling.snapshots)
            assert 4 * kernel.tiling.seeds * held <= 1e10
    assert count > 250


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
    seen = prefer(monkeypatch, GpuKernel)
    result = run()
    with jax.default_device(jax.devices("cpu")[0]):
        expected = run()
    assert len(seen) == 1
    xr.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-5)
    xr.testing.assert_allclose(result["loss"], expected["loss"], rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 9, 20, 32, 33])
def test_the_kernel_is_handed_each_steps_rows_without_their_padding(size, as_if_hopper):
    problem, steps, seeds = small_problem().on_device(), 5, 3
    kernel = chosen(small_problem(), capacity=size)
    sampler = sj.samplers.nice(problem.n, size).padded(kernel.padded_capacity(size))
    keys = jax.vmap(jax.random.key)(jnp.arange(seeds))
    batches = jax.vmap(jax.vmap(sampler.draw, (0, None)), (None, 0))(keys, jnp.arange(steps))
    chunks = -(-size // kernel.examples)
    indices, targets, weights, totals = kernel._in_order_of_use(problem, batches, jnp.int32(chunks))
    length = chunks * kernel.examples
    assert indices.shape[1] >= steps * length + kernel.examples
    assert indices.min() >= 0 and indices.max() < problem.n
    for step, seed in np.ndindex(steps, seeds):
        drawn = sj.samplers.nice(problem.n, size).draw(keys[seed], step).indices
        own = np.s_[seed, step * length : (step + 1) * length]
        np.testing.assert_array_equal(indices[own][:size], drawn)
        np.testing.assert_array_equal(targets[own][:size], problem.y[drawn])
        np.testing.assert_allclose(weights[own], (np.arange(length) < size) / size, rtol=1e-6)
    np.testing.assert_allclose(totals, np.ones((seeds, steps)), rtol=1e-6)
