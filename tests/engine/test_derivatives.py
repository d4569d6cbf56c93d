"""The metrics that take derivatives, and `nonzeros`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import sgdjax as sj
from sgdjax.engine import derivatives, dispatch
from sgdjax.engine.backends import BACKENDS
from sgdjax.engine.jobs import JobResults, stacked_shapes
from sgdjax.sweeping.api import checked_sweep
from sgdjax.sweeping.measuring import Optimum

N, WIDTH, L2 = 301, 40, 0.1
X = np.random.default_rng(0).normal(size=(N, WIDTH)) * (np.arange(WIDTH) > 2)
SIGNS = np.sign(X[:, -1])
NAMES = ["gradient_norm", "nonzeros", "noise_scale", "top_curvature"]


def by_hand(gradients, hessian, params):
    mean = gradients.mean(axis=0)
    noise = gradients.var(axis=0).sum() / (mean @ mean)
    return np.linalg.norm(mean), np.count_nonzero(params), noise, np.linalg.eigvalsh(hessian)[-1]


def at_start(problem, name, **options):
    settings = dict(batch_size=1, learning_rate=1e-9, seeds=1, steps=1, records=1) | options
    return sj.sweep(problem, metrics=name, **settings)[name].item(0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"layout": "accelerator"}], ids=["cpu", "accelerator"])
def test_each_run_has_its_own_values(options):
    runs = dict(batch_size=4, learning_rate=[0.01, 0.1, 1e30], seeds=3, steps=9, records=2)
    runs["memory"] = 2e5 * dispatch.Devices.current().threads
    result = sj.sweep(sj.problems.logistic(X, SIGNS, l2=L2), metrics=NAMES, **runs, **options)
    final = result[NAMES].isel(record=-1).to_dataarray().values
    for rate, seed in np.ndindex(2, 3):
        params = result["params"].values[rate, seed]
        wrong = scipy.special.expit(-SIGNS * (X @ params))
        gradients = -(SIGNS * wrong)[:, None] * X + L2 * params
        hessian = X.T * (wrong * (1 - wrong)) @ X / N + L2 * np.eye(WIDTH)
        np.testing.assert_allclose(final[:, rate, seed], by_hand(gradients, hessian, params), 1e-4)
    assert (final[1, :2] == WIDTH - 3).all() and np.isinf(final[:, 2]).all()


@pytest.mark.slow
def test_a_convolutional_network_agrees_with_its_dense_derivatives():
    problem = sj.problems.cnn(X[:50, 4:].reshape(-1, 6, 6), SIGNS[:50], 2, activation=jnp.tanh)
    runs = dict(batch_size=5, learning_rate=0.1, seeds=1, steps=3, records=1)
    result = sj.sweep(problem, metrics=NAMES, **runs)
    start = sj.restore_params(problem, result["params"][0])
    params, unravel = jax.flatten_util.ravel_pytree(start)

    def losses(params):
        return problem.losses(unravel(params), None, problem.examples, None, False)[0]

    hessian = jax.jit(jax.hessian(lambda params: losses(params).mean()))(params)
    expected = by_hand(np.array(jax.jit(jax.jacobian(losses))(params)), hessian, params)
    np.testing.assert_allclose(result[NAMES].to_dataarray()[:, 0, -1], expected, 1e-3)


@pytest.mark.parametrize(
    "spectrum",
    [
        [3],
        [0] * 5,
        [-2] * 4,
        [-4, -1],
        [1, -900, 0.5],
        [1] * 50_000 + [1.1],
        np.linspace(0, 1, 999),
    ],
    ids=["one", "flat", "round", "concave", "saddle", "lone spike", "no gap"],
)
def test_the_top_of_awkward_spectra(spectrum):
    spectrum = np.array(spectrum, float)
    problem = sj.problems.from_function(lambda x: spectrum @ x**2 / 2, np.ones(len(spectrum)))
    probe = derivatives.Probe(problem.on_device(), jnp.ones(len(spectrum)), None)
    top = jax.jit(lambda: derivatives.top_curvature(probe, 1))()
    assert top == pytest.approx(spectrum.max(), rel=3e-3, abs=1e-6)


@pytest.mark.slow
def test_dropout_counts_as_noise_and_batch_statistics_see_shuffled_rows():
    def loss(params, state, batch, key, train):
        centred = batch - (batch.mean() if train else state)
        kept = 2 * jax.random.bernoulli(key, 0.5, batch.shape) if train else 1
        return kept * (params * centred) ** 2 / 2, state

    # In shuffled batches each gradient is about 0 or 2 w, by the toss of a coin; in sorted ones, 0.
    problem = sj.problems.from_model(loss, np.repeat([1.0, -1.0], 20_000), (3.0, 0.0))
    assert at_start(problem, "noise_scale") == pytest.approx(1, abs=0.3)
    assert at_start(problem, "top_curvature") == pytest.approx(1, abs=0.06)


@pytest.mark.slow
def test_the_noise_scale_is_infinite_at_a_minimum():
    problem = sj.problems.from_loss(lambda w, x: (w - x) ** 2, np.array([-2.0, 4.0]), 1.0)
    assert at_start(problem, "noise_scale") == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_gradient_norm_goes_as_low_as_its_float_allows(dtype):
    runs = dict(batch_size=N, learning_rate=0.5, seeds=1, steps=1000, records=4, dtype=dtype)
    result = sj.sweep(sj.problems.ridge(X, SIGNS, l2=L2), metrics="gradient_norm", **runs)
    floor = 4 * np.finfo(dtype or "float64").eps * np.linalg.norm(X.T @ SIGNS / N)
    assert result.attrs["gradient_norm_floor"] == pytest.approx(floor, rel=1e-4, abs=0)
    assert result["gradient_norm"][0, -1] == result.attrs["gradient_norm_floor"]


def test_with_l1_the_gradient_norm_is_that_of_the_gradient_mapping():
    runs = dict(batch_size=N, learning_rate=[0.001, 0.5], seeds=1, steps=200, records=1)
    problem = sj.problems.ridge(X, SIGNS, l2=L2, l1=0.04)
    result = sj.sweep(problem, metrics=NAMES[:2], dtype="float64", **runs).isel(record=-1, seed=0)
    params = result["params"].values
    stepped = params - ((params @ X.T - SIGNS) @ X / N + L2 * params)
    mapping = params - np.sign(stepped) * np.maximum(abs(stepped) - 0.04, 0)
    np.testing.assert_allclose(result["gradient_norm"], np.linalg.norm(mapping, axis=1), atol=1e-12)
    assert result["gradient_norm"][1] < 1e-12 and result["gradient_norm"][0] > 0.1
    assert 0 < result["nonzeros"][1] == np.count_nonzero(params[1]) < WIDTH / 2


@pytest.mark.slow
def test_they_keep_within_the_memory_or_refuse():
    problem = sj.problems.mlp(np.tile(X, (20, 1)), np.tile(SIGNS, 20), hidden=[128, 128])
    runs = dict(batch_size=1, learning_rate=[0.01, 0.1], seeds=8, steps=50, metrics=NAMES)
    sweep = checked_sweep(problem, **runs, memory=4e6 * dispatch.Devices.current().threads)
    (job,), metrics = sweep.jobs, sweep.request.for_engine(problem, Optimum())
    results = {JobResults.blank(job, len(metrics.all_names)): metrics}
    (stack,) = dispatch.stacks_for(problem.on_device(), results, sweep.devices, BACKENDS)
    snapshots = stacked_shapes(job.shapes.params, stack.metric_tiling.group)
    compiled = stack.measure.compile(*stack.measured, snapshots).call
    assert compiled.memory_analysis().temp_size_in_bytes < 4e6

    with pytest.raises(ValueError, match="take derivatives need about"):
        sj.sweep(problem, **runs, memory=1e6 * dispatch.Devices.current().threads)
