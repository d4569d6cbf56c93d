"""A sweep takes float64 where its answer needs it, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from tests.support.replay import compilations, small_problem

RANDOM = np.random.default_rng(3)
X, NOISE = RANDOM.normal(size=(200, 3)), RANDOM.normal(size=200)
SIGNAL = X @ [1.0, -2.0, 0.5]
RUNS = dict(batch_size=8, learning_rate=[1e-3, 3e-3, 1e-2], seeds=4, epochs=1000, records=8)


def shifted(offset, **options):
    return sj.problems.ridge(X, SIGNAL + NOISE + offset, intercept=True, **options)


def final(result, metric="suboptimality"):
    return result[metric].isel(record=-1).mean("seed").values


@pytest.mark.slow
@pytest.mark.parametrize("offset", [1e4, 1e5, -1e9])
def test_a_shifted_target_leaves_the_error_that_the_noise_causes(offset):
    longer = RUNS | {"epochs": 2000}
    result, centred = sj.sweep(shifted(offset), **longer), sj.sweep(shifted(0), **longer)
    assert (result.attrs["dtype"], centred.attrs["dtype"]) == ("float64", "float32")
    assert "in float64" in result.attrs["notes"]
    np.testing.assert_allclose(final(result), final(centred), rtol=0.03)
    assert sj.restore_params(shifted(offset), result["params"]).dtype == np.float64


def squared_error(w, example):
    return (example[0] @ w[:3] + w[3] - example[1]) ** 2 / 2


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        (shifted(1e5), dict(keep_params=False)),
        (shifted(1e5), dict(seeds=1, records=1)),
        (shifted(1e5), dict(optimizer=sj.optim.momentum)),
        (shifted(1e5), dict(optimizer=optax.sgd(1e-3), learning_rate=None)),
        (shifted(1e5), dict(estimator=sj.estimators.saga)),
        (shifted(1e5, init=[0, 0, 0, 1e5 - 1]), dict(optimizer=optax.adam)),
        (sj.problems.ridge(X * 1e6, SIGNAL * 1e6 + NOISE), dict(learning_rate=[1e-15, 1e-14])),
        (sj.problems.from_loss(squared_error, (X, SIGNAL + NOISE + 1e5), np.zeros(4)), {}),
    ],
)
def test_the_loss_alone_shows_the_need_for_any_method_and_scale(problem, settings):
    settings = RUNS | {"metrics": ["loss"]} | settings
    exact = sj.sweep(problem, **settings, dtype="float64")
    np.testing.assert_array_equal(sj.sweep(problem, **settings)["loss"], exact["loss"])


@pytest.mark.slow
def test_a_long_switching_run_ends_below_its_bound():
    result = sj.sweep(
        shifted(1e4), batch_size=8, learning_rate="switching", seeds=2, steps=3 * 10**5, records=2
    )
    assert result.attrs["dtype"] == "float64"
    assert final(result, "squared_distance") < result["bound"][-1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(seeds=1, metrics=["loss"]),
        dict(optimizer=optax.adam),
        dict(learning_rate=[1e-9, 0.1, 1e3]),
        dict(schedule=lambda steps: optax.cosine_decay_schedule(1.0, steps), epochs=20),
        dict(sampler=sj.samplers.full, batch_size=None, learning_rate=0.5),
    ],
)
def test_an_ordinary_sweep_stays_in_float32_and_compiles_no_more(settings):
    settings = RUNS | settings
    fixed = sj.sweep(shifted(1), **settings, dtype="float32")
    with compilations() as compiled:
        result = sj.sweep(shifted(1), **settings)
    assert not compiled
    xr.testing.assert_identical(result, fixed)


def test_a_lone_run_whose_loss_falls_towards_zero_stays_in_float32():
    separable = sj.problems.logistic([[1.0], [-1.0]], [1, 0], l2=0)
    settings = dict(optimizer=optax.adam, learning_rate=0.03, sampler=sj.samplers.full)
    result = sj.sweep(separable, **settings, seeds=1, steps=16_000, metrics=["loss"])
    assert result["loss"][0, -1] < 1e-4
    assert result.attrs["dtype"] == "float32"


def test_dtype_fixes_the_precision_whatever_jax_is_set_to():
    with jax.enable_x64():
        narrow = sj.sweep(shifted(1e5), **RUNS, dtype=jnp.float32)
    assert narrow["params"].dtype == narrow.attrs["dtype"] == "float32"
    assert "float32 was asked for" in narrow.attrs["notes"]
    wide = sj.sweep(small_problem(), batch_size=7, seeds=1, steps=3, dtype="float64")
    assert wide["params"].dtype == wide.attrs["dtype"] == "float64"
    assert not jax.enable_x64.value


def test_a_comparison_has_one_precision():
    methods = {"stalls": {}, "far from the optimum": dict(epochs=1)}
    results = sj.compare(shifted(1e5), methods, **RUNS)
    assert {results[name].attrs["dtype"] for name in methods} == {"float64"}


def test_a_checkpoint_moves_to_float64_when_a_longer_run_needs_it(tmp_path):
    def sweep(epochs, **more):
        return sj.sweep(shifted(1e5), **RUNS | {"epochs": epochs}, **more)

    assert sweep(1, checkpoint=tmp_path).attrs["dtype"] == "float32"
    moved = sweep(1000, checkpoint=tmp_path)
    np.testing.assert_allclose(final(moved), final(sweep(1000, dtype="float64")), rtol=1e-6)
    xr.testing.assert_identical(sweep(1000, checkpoint=tmp_path), moved)
    xr.testing.assert_equal(sweep(1000, checkpoint=tmp_path, dtype="float64"), moved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "init, settings",
    [
        (lambda key: np.float32(1e5 - 1), dict(steps=8000, records=8)),
        (0.0, dict(steps=30_000, spacing="log")),
        (0.0, dict(steps=8000)),
    ],
)
def test_a_loss_of_ones_own_near_a_large_target_gets_float64(init, settings):
    targets = 1e5 + 0.3 * np.random.default_rng(0).normal(size=64)
    problem = sj.problems.from_loss(lambda w, y: (w - y) ** 2 / 2, targets, init)
    result = sj.sweep(problem, batch_size=8, learning_rate=0.002, seeds=2, **settings)
    assert result.attrs["dtype"] == "float64"
    np.testing.assert_allclose(result["loss"][:, -1], targets.var() / 2, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "targets"), [(1, 1e-24), (1, 1e-17), (1, 1e20), (1e-20, 1), (1e20, 1)]
)
def test_scales_that_float32_cannot_hold_give_the_answer_of_float64(features, targets):
    X = np.random.default_rng(0).normal(size=(40, 3))
    problem = sj.problems.ridge(features * X, targets * X.sum(axis=1), l2=0)
    runs = dict(batch_size=8, learning_rate=0.2 / features**2, seeds=2, epochs=30, records=2)
    result = sj.sweep(problem, **runs)
    assert result.attrs["dtype"] == "float64" and not result["diverged"].any()
    np.testing.assert_allclose(result["params"], targets / features, rtol=1e-6)


def test_a_gradient_norm_alone_shows_such_a_scale():
    X = np.random.default_rng(0).normal(size=(40, 3))
    problem = sj.problems.ridge(X, 1e20 * X.sum(axis=1), l2=0)
    runs = dict(batch_size=8, learning_rate=0.1, seeds=2, steps=3, metrics=["gradient_norm"])
    start = sj.sweep(problem, **runs)["gradient_norm"].isel(record=0)
    np.testing.assert_allclose(start, 1e20 * np.linalg.norm(X.T @ X.sum(axis=1) / 40))


@pytest.mark.slow
@pytest.mark.parametrize(("features", "targets"), [(1, 1e-24), (1, 1e20), (1e20, 1)])
def test_tuning_converges_at_such_scales(features, targets):
    X = np.random.default_rng(0).normal(size=(40, 3))
    problem = sj.problems.ridge(features * X, targets * X.sum(axis=1), l2=0)
    result = sj.tune(problem, batch_size=8, seeds=2)
    assert result["outcome"] == "tuned"
    np.testing.assert_allclose(result["params"], targets / features, rtol=1e-6)
