"""What a sweep returns, against NumPy."""

import functools
import gc
import json
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from tests.support.replay import L2, N, arrays, compilations, objective, replay, small_problem

GRID = dict(batch_size=[1, 7], learning_rate=[0.03, 0.1], seeds=[0, 5, 2**31 - 1], epochs=1.5)


@functools.cache
def grid_result(loss="logistic"):
    return sj.sweep(small_problem(loss), **GRID, records=12)


def sweep(problem=None, **settings):
    usual = dict(batch_size=7, learning_rate=[0.03, 0.1], seeds=3, steps=9, records=3)
    return sj.sweep(problem or small_problem(), **{**usual, **settings})


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ridge", "logistic"])
def test_every_run_equals_a_numpy_replay_of_its_batches(loss):
    result, optimum = grid_result(loss), sj.solve(small_problem(loss))
    for place in np.ndindex(result["diverged"].shape):
        run = result.isel(dict(zip(result["diverged"].dims, place, strict=True)))
        size, steps = int(run["batch_size"]), run["step"].values
        rates = [float(run["learning_rate"])] * steps[-1]
        path = replay(loss, sj.samplers.nice(N, size), int(run["seed"]), rates)[steps]
        gap = objective(loss, path) - optimum.loss
        np.testing.assert_allclose(run["params"], path[-1], atol=2e-6)
        np.testing.assert_allclose(run["loss"], objective(loss, path), rtol=3e-6)
        np.testing.assert_allclose(run["suboptimality"], gap, atol=3e-6)
        distance = ((path - optimum.params) ** 2).sum(1)
        np.testing.assert_allclose(run["squared_distance"], distance, atol=3e-6)
        np.testing.assert_array_equal(run["gradient_evaluations"], steps * size)


def test_records_are_the_start_and_evenly_spread_steps_with_repeats():
    result = grid_result()
    assert result["loss"].dims == ("batch_size", "learning_rate", "seed", "record")
    assert result["step"].values.tolist() == [
        [0, 5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60],
        [0, 1, 2, 3, 3, 4, 5, 6, 6, 7, 8, 9, 9],
    ]
    np.testing.assert_allclose(result["epoch"], result["step"] * result["batch_size"] / N)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (dict(steps=1000, records=4, spacing="log"), [0, 1, 10, 100, 1000]),
        (dict(steps=1000, records=1, spacing="log"), [0, 1000]),
        (dict(steps=9, records=[7, 0, 2]), [0, 2, 7, 9]),
        (dict(steps=None, epochs=1.4, records=[0.35]), [0, 2, 8]),
    ],
)
def test_records_can_be_logarithmic_or_listed(settings, steps):
    assert sweep(**settings)["step"].values.tolist() == steps


def test_float32_step_sizes_are_labelled_as_they_were_typed():
    result = sweep(learning_rate=jnp.array([0.03, 0.1]))
    assert result["learning_rate"].values.tolist() == [0.03, 0.1]


def test_a_run_alone_equals_that_run_in_a_grid():
    alone = sweep(learning_rate=0.1, seeds=[5], steps=None, epochs=1.5, records=12)
    assert alone["loss"].dims == ("seed", "record")
    in_grid = grid_result().sel(batch_size=7, learning_rate=0.1, seed=[5])
    xr.testing.assert_allclose(alone, in_grid, atol=1e-6)


@pytest.mark.slow
def test_float64_takes_the_same_batches_to_more_digits():
    with jax.enable_x64():
        result = sweep(learning_rate=0.1, seeds=[5])
    expected = replay("logistic", sj.samplers.nice(N, 7), 5, [0.1] * 9)[-1]
    assert result.attrs["dtype"] == "float64"
    # The replay's weights of 1/7 are rounded to float32.
    np.testing.assert_allclose(result["params"][0], expected, atol=2e-8)


@pytest.mark.slow
def test_the_callers_jax_settings_reach_the_runs_but_change_no_seed():
    seen = set()

    def start(key):
        seen.add(jax.config.jax_default_matmul_precision)
        return jax.random.normal(key, (5,))

    problem = small_problem(init=start)
    seen.clear()
    with jax.default_prng_impl("rbg"), jax.default_matmul_precision("float32"):
        result = sweep(problem, metrics=[])
    # On an accelerator the loop asks for "highest", which is the same precision.
    assert seen - {"highest"} == {"float32"}
    xr.testing.assert_allclose(result, sweep(problem, metrics=[]), atol=1e-6)


def test_other_step_sizes_seeds_lengths_and_data_compile_nothing():
    sweep()
    with compilations() as compiled:
        sweep(small_problem(seed=1, l2=0.3), learning_rate=[1, 2], seeds=[9, 8, 7], steps=10)
    assert not compiled
    with compilations() as compiled:
        sweep(metrics={"first": lambda w: w[0]})
    assert compiled


def test_a_diverged_run_is_flagged_spoils_no_other_and_stays_in_the_mean():
    result = sweep(small_problem("ridge"), learning_rate=[0.1, 50], steps=60, records=12)
    blown, calm = result.sel(learning_rate=50), result.sel(learning_rate=0.1)
    assert blown["diverged"].all()
    assert not calm["diverged"].any()
    for name in ("loss", "suboptimality", "squared_distance"):
        assert np.isfinite(blown[name][:, 0]).all()
        assert not result[name].isnull().any()
        assert blown[name].mean("seed")[-1] == np.inf
    expected = replay("ridge", sj.samplers.nice(N, 7), 0, [0.1] * 60)[-1]
    np.testing.assert_allclose(calm["params"][0], expected, atol=2e-6)


def test_suboptimality_stops_at_the_rounding_floor():
    result = sj.sweep(small_problem(), sampler=sj.samplers.full, seeds=1, steps=400, records=40)
    floor = result.attrs["rounding_floor"]
    assert 0 < floor < 1e-6
    assert result["suboptimality"].min() == floor == result["suboptimality"][0, -1]


def test_the_theory_step_is_half_the_inverse_expected_smoothness():
    X, _ = arrays()
    largest, mean = (X**2).sum(1).max() / 4 + L2, np.linalg.eigvalsh(X.T @ X / N)[-1] / 4 + L2
    expected = [(b * (N - 1)) / (N * (b - 1) * mean + (N - b) * largest) / 2 for b in (1, 7)]
    result = sj.sweep(small_problem(), batch_size=[1, 7], seeds=3, steps=9)
    np.testing.assert_allclose(result["learning_rate"], expected)
    assert result["bound"].dims == ("batch_size", "record")
    path = replay("logistic", sj.samplers.nice(N, 7), 2, [expected[1]] * 9)
    np.testing.assert_allclose(result["params"][1, 2], path[-1], atol=1e-6)


def test_bounds_for_given_step_sizes_are_missing_where_the_theorem_is_silent():
    bound = sweep(learning_rate=[0.03, 10], bounds=True)["bound"]
    assert bound.notnull().all("record").values.tolist() == [True, False]


@pytest.mark.parametrize("rate", [0.002, 0.03, 0.3])
def test_a_bound_is_called_useless_only_if_it_ends_above_the_start(rate):
    result = sweep(learning_rate=rate, bounds=True)
    is_useful = result["bound"][-1] < result["squared_distance"][0, 0]
    assert ("promises nothing" not in result.attrs["notes"]) == is_useful


@pytest.mark.slow
def test_a_switch_that_comes_too_late_is_pointed_out():
    assert "ends before the switch" in sweep(learning_rate="switching").attrs["notes"]


@pytest.mark.slow
def test_a_schedule_multiplies_each_rate_and_knows_each_runs_length():
    result = sweep(schedule=lambda steps: optax.linear_schedule(1.0, 0.0, steps))
    expected = replay("logistic", sj.samplers.nice(N, 7), 1, 0.1 * (1 - np.arange(9) / 9))
    np.testing.assert_allclose(result["params"][1, 1], expected[-1], atol=1e-6)


@pytest.mark.slow
def test_float_and_other_hyperparameters_each_land_on_their_own_axis():
    def scaled(learning_rate, times, factor):
        assert isinstance(times, int)
        return optax.sgd(learning_rate * times * factor)

    result = sweep(optimizer=scaled, hyperparameters={"times": [1, 3], "factor": [0.5, 1, 2]})
    assert result["loss"].dims == ("learning_rate", "times", "factor", "seed", "record")
    for rate, times, factor in [(0.03, 3, 0.5), (0.1, 1, 2), (0.1, 3, 1)]:
        run = result.sel(learning_rate=rate, times=times, factor=factor, seed=2)
        expected = replay("logistic", sj.samplers.nice(N, 7), 2, [rate * times * factor] * 9)
        np.testing.assert_allclose(run["params"], expected[-1], atol=1e-6)


@pytest.mark.slow
def test_a_built_line_search_needs_no_settings_and_counts_its_work():
    result = sj.sweep(
        small_problem(), optimizer=optax.lbfgs(), sampler=sj.samplers.full(N), seeds=1, steps=12
    )
    assert result["squared_distance"][0, -1] < 1e-6
    assert result["gradient_evaluations"][0, -1] >= 2 * 12 * N


def test_held_out_and_named_metrics_equal_numpy():
    problem, (X, y) = small_problem(), arrays(seed=1)
    metrics = ["accuracy", "test_loss", "test_accuracy", {"norm": jnp.linalg.norm}]
    result = sweep(problem, metrics=metrics, test=problem.held_out(X[:25], y[:25]))
    final, w = result.isel(record=-1), result["params"].values
    margins = y[:25] * (w @ X[:25].T)
    np.testing.assert_allclose(final["test_loss"], np.logaddexp(0, -margins).mean(-1), rtol=1e-5)
    np.testing.assert_allclose(final["test_accuracy"], (margins > 0).mean(-1), rtol=1e-6)
    np.testing.assert_allclose(final["norm"], np.linalg.norm(w, axis=-1), rtol=1e-6)
    X, y = arrays()
    np.testing.assert_allclose(final["accuracy"], (y * (w @ X.T) > 0).mean(-1), rtol=1e-6)


def test_the_loss_over_many_chunks_of_rows_counts_each_row_once():
    X = np.random.default_rng(0).normal(size=(4999, 2))
    result = sweep(sj.problems.ridge(X, np.arange(4999) / 1000, l2=0), metrics=["loss"])
    residuals = result["params"].values @ X.T - np.arange(4999) / 1000
    np.testing.assert_allclose(result["loss"][..., -1], (residuals**2).mean(-1) / 2, rtol=1e-6)


def test_without_a_minimiser_distances_are_withheld_and_the_reason_given():
    X, _ = arrays()
    separable = sj.problems.logistic(X, X[:, 0] > 0, l2=0)
    result = sweep(separable)
    assert "suboptimality" not in result
    assert "No finite minimiser" in result.attrs["notes"]
    with pytest.raises(ValueError, match="No finite minimiser"):
        sweep(separable, metrics=["suboptimality"])


@pytest.mark.slow
def test_among_many_minimisers_a_random_start_has_no_distance():
    X, y = arrays()
    X[:, 1] = X[:, 0]
    assert "may not be unique" in sweep(sj.problems.ridge(X, y, l2=0)).attrs["notes"]
    result = sweep(sj.problems.ridge(X, y, l2=0, init=lambda key: jax.random.normal(key, (5,))))
    assert "suboptimality" in result
    assert "squared_distance" not in result
    assert len(np.unique(result["loss"][0, :, 0])) == 3


@pytest.mark.slow
def test_params_of_a_pytree_model_are_restored():
    def loss(params, example):
        return jnp.sum((params["b"] - example) ** 2) + jnp.sum((params["a"] - 1) ** 2)

    problem = sj.problems.from_loss(loss, np.full((N, 2), 3.0), {"b": np.zeros(2), "a": np.eye(3)})
    result = sweep(problem, learning_rate=0.5)
    params = sj.restore_params(problem, result["params"])
    np.testing.assert_allclose(params["a"], np.ones((3, 3, 3)), atol=1e-6)
    np.testing.assert_allclose(params["b"], np.full((3, 2), 3), atol=1e-6)
    assert "params" not in sweep(problem, learning_rate=0.5, keep_params=False)


def test_progress_reaches_the_end_once_and_changes_nothing(capsys):
    fractions = []
    xr.testing.assert_identical(sweep(progress=fractions.append), sweep(progress=True))
    assert fractions == sorted(fractions)
    assert fractions.count(1.0) == 1
    assert "100%" in capsys.readouterr().err


def test_plain_netcdf_holds_the_result(tmp_path):
    grid_result().to_netcdf(tmp_path / "result.nc")
    with xr.open_dataset(tmp_path / "result.nc") as stored:
        xr.testing.assert_identical(stored.load(), grid_result())
    assert json.loads(stored.attrs["settings"])["learning_rate"] == [0.03, 0.1]


@pytest.mark.slow
def test_a_comparison_holds_each_methods_own_sweep():
    methods = {"SGD": {}, "built": dict(optimizer=optax.sgd(0.1), steps=6, records=2)}
    shared = dict(batch_size=7, learning_rate=[0.03, 0.1], seeds=3, steps=9, records=3)
    results = sj.compare(small_problem(), methods, **shared)
    xr.testing.assert_identical(results["SGD"].to_dataset(), sweep())
    np.testing.assert_allclose(results["built"]["loss"], sweep()["loss"][1, :, :3], rtol=1e-6)


def test_a_winner_is_not_run_again_without_its_optimizer():
    shared = dict(batch_size=7, learning_rate=[0.03, 0.1], seeds=3, steps=9, records=3)
    winners = sj.best({"heavy ball": sweep(optimizer=sj.optim.momentum)})
    with pytest.raises(ValueError, match=r"sj\.best"):
        sj.compare(small_problem(), winners, **shared)


def test_seconds_per_step_has_a_positive_value_for_each_batch_size():
    seconds = sj.sweeping.seconds_per_step(small_problem(), batch_size=[7], learning_rate=0.1)
    assert seconds["batch_size"].values.tolist() == [7]
    assert (seconds > 0).all()


def test_a_diverged_run_has_the_worst_accuracy():
    problem = small_problem()
    settings = dict(metrics=["accuracy", "test_accuracy"], test=problem.held_out(*arrays(seed=1)))
    final = sweep(problem, learning_rate=[0.1, 1e30], **settings).isel(record=-1)
    assert final["diverged"][1].all()
    for name in settings["metrics"]:
        assert (final[name][1] == 0).all()
        assert final[name].mean("seed").idxmax() == 0.1


def test_a_nan_in_a_users_metric_stays_a_nan():
    result = sweep(metrics={"cosine": lambda w: w[0] / jnp.linalg.norm(w)})
    assert result["cosine"].isnull().all(["learning_rate", "seed"]).values.tolist() == [1, 0, 0, 0]
    assert not result["diverged"].any()


@pytest.mark.slow
def test_runs_below_a_local_minimum_are_measured_from_the_best_point_known():
    methods = {
        "trapped": dict(learning_rate=0.05),
        "escapes": dict(learning_rate=0.3),
    }
    problem = sj.landscapes.two_minima()
    results = sj.compare(problem, methods, seeds=1, steps=6, metrics=["loss", "suboptimality"])
    assert results["escapes"]["loss"][0, -1] < sj.solve(problem).loss
    for name in methods:
        # The global minimum has a loss of 0.
        np.testing.assert_allclose(results[name]["suboptimality"], results[name]["loss"], 1e-6)
        assert "best point known" in results[name].attrs["notes"]


@pytest.mark.slow
def test_a_metric_is_checked_as_it_is_now_and_then_let_go():
    class Part:
        index = 0

        def __call__(self, w):
            return w[self.index]

    part = Part()
    sweep(metrics={"part": part})
    part.index = slice(2)
    with pytest.raises(ValueError, match="must give one number"):
        sweep(metrics={"part": part})
    reference = weakref.ref(part)
    del part
    gc.collect()
    assert reference() is None


def test_params_are_restored_to_the_shape_that_the_start_has_now():
    shape = [2, 3]
    problem = sj.problems.from_function(jnp.sum, lambda key: jnp.zeros(shape))
    assert sj.restore_params(problem, np.ones(6)).shape == (2, 3)
    shape.reverse()
    assert sj.restore_params(problem, np.ones(6)).shape == (3, 2)


def test_metrics_and_distances_take_a_module_with_fixed_parts():
    class Scaled(eqx.Module):
        w: jax.Array
        scale: float

    problem = sj.problems.from_function(
        lambda model: jnp.sum((model.scale * model.w - 1) ** 2) / 2, Scaled(jnp.zeros(1), 2.0)
    )
    metrics = ["squared_distance", {"output": lambda model: model.scale * model.w[0]}]
    result = sj.sweep(problem, learning_rate=0.125, seeds=1, steps=2, records=2, metrics=metrics)
    np.testing.assert_allclose(result["output"][0], [0, 0.5, 0.75])
    np.testing.assert_allclose(result["squared_distance"][0], [1 / 4, 1 / 16, 1 / 64], rtol=1e-6)
    assert sj.restore_params(problem, result.sel(seed=0)).scale == 2


@pytest.mark.slow
def test_an_optimizer_that_needs_no_learning_rate_gets_none():
    methods = {"polyak": dict(optimizer=optax.polyak_sgd)}
    shared = dict(batch_size=7, learning_rate=[0.03, 0.1], seeds=3, steps=9)
    assert "learning_rate" not in sj.compare(small_problem(), methods, **shared)["polyak"].coords
    factory = sweep(optimizer=optax.adadelta, learning_rate=None)
    xr.testing.assert_allclose(factory, sweep(optimizer=optax.adadelta(), learning_rate=None))


def test_default_learning_rates_follow_the_data_only_for_sgd_and_momentum():
    rates = functools.partial(
        sj.sweeping.default_learning_rates, sj.problems.ridge([[10.0]], [1.0], intercept=True)
    )
    assert rates(sj.optim.sgd)[::4] == rates(sj.optim.momentum)[::4] == [3e-5, 3e-3, 0.3]
    assert rates(optax.adam)[::4] == rates(optax.adafactor)[::4] == [1e-4, 1e-2, 1]
    assert (rates(sj.optim.newton), rates(optax.polyak_sgd)) == ([1], [])


def test_a_method_may_have_any_name_and_a_folder_holds_one_kind_of_sweep(tmp_path):
    names = ["SGD 1/k", "x" * 300, "x" * 301, "..", "50% lr"]
    shared = dict(batch_size=7, learning_rate=[0.03, 0.1], seeds=3, steps=9, records=3)
    methods = {name: {} for name in names}
    results = sj.compare(small_problem(), methods, **shared, checkpoint=tmp_path / "many")
    for name in names:
        np.testing.assert_array_equal(results[name]["loss"], sweep()["loss"])
    folders = {path.name for path in (tmp_path / "many").glob("*/")}
    assert len(folders) == len(names)
    assert "50%25 lr" in folders
    with pytest.raises(sj.sweeping.CheckpointError, match="a comparison"):
        sweep(checkpoint=tmp_path / "many")
    with pytest.raises(sj.sweeping.CheckpointError, match="a single sweep"):
        sj.compare(small_problem(), methods, **shared, checkpoint=tmp_path / "many" / "50%25 lr")
    with pytest.raises(sj.sweeping.CheckpointError, match="Method 'SGD 1/k'"):
        sj.compare(small_problem(seed=1), methods, **shared, checkpoint=tmp_path / "many")
