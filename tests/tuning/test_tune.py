"""`sj.tune` on small problems, against dense sweeps and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import dispatch, programs

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 6)) * np.geomspace(1, 0.3, 6)
Y = X @ RANDOM.normal(size=6) + RANDOM.normal(size=200)
PROBLEM = sj.problems.ridge(X, Y)
RUNS = {"batch_size": [2, 16], "epochs": 10}
ONE_SIZE = {"batch_size": 16, "epochs": 10}
RATES = 10 ** np.arange(-4, 2.01, 0.25)
TARGET = 0.02


@functools.cache
def tuned():
    return sj.tune(PROBLEM, **RUNS)


@functools.cache
def tuned_to_target():
    return sj.tune(PROBLEM, batch_size=RUNS["batch_size"], target=TARGET)


def total_work(result):
    confirming = result["gradient_evaluations"].isel(record=-1).sum()
    return float(result["search_gradient_evaluations"].sum() + confirming)


@pytest.fixture
def engine_work(monkeypatch):
    """The gradient evaluations of each call of the engine."""
    calls, run = [], dispatch.run

    def counted(problem, results, devices):
        before = sum(one.work.sum() for one in results)
        yield from run(problem, results, devices)
        calls.append(sum(one.work.sum() for one in results) - before)

    monkeypatch.setattr(dispatch, "run", counted)
    return calls


@pytest.mark.slow
def test_it_matches_a_dense_grid_at_a_tenth_of_its_work():
    grid = sj.sweep(PROBLEM, learning_rate=RATES, seeds=32, records=1, dtype="float32", **RUNS)
    ours, theirs = (x["suboptimality"].isel(record=-1).mean("seed") for x in (tuned(), grid))
    assert (ours < 1.1 * theirs.min("learning_rate")).all()
    assert total_work(tuned()) <= grid["gradient_evaluations"].isel(record=-1).sum() / 10


def test_the_result_is_the_sweep_of_the_winner():
    winner = tuned().sel(batch_size=16)
    swept = sj.sweep(PROBLEM, learning_rate=float(winner["learning_rate"]), seeds=32, **ONE_SIZE)
    xr.testing.assert_allclose(winner[list(swept)].drop_vars("outcome"), swept, atol=1e-6)


def test_the_search_keeps_off_the_users_seeds(monkeypatch):
    seeds, seen, run = [3_000_000_000, 3_000_000_002], [], dispatch.run

    def spy(problem, results, devices):
        seen.extend((one.job.point_count, set(one.job.seeds.tolist())) for one in results)
        return run(problem, results, devices)

    monkeypatch.setattr(dispatch, "run", spy)
    sj.tune(PROBLEM, seeds=seeds, **ONE_SIZE)
    assert [entry for entry in seen if entry[1] & set(seeds)] == [(1, set(seeds))]


@pytest.mark.parametrize("length", [{"epochs": 10}, {"target": TARGET}])
def test_all_work_is_reported(length, engine_work):
    result = sj.tune(PROBLEM, batch_size=16, **length)
    assert total_work(result) == sum(engine_work)
    assert sj.tuning.trials(result)["gradient_evaluations"].sum() == sum(engine_work)


@pytest.mark.parametrize("scale", [1e-2, 1e6])
def test_gradient_descent_gets_its_known_best_step_at_any_scale(scale):
    problem = sj.problems.ridge(scale * X, Y, l2=0)
    values, vectors = np.linalg.eigh(scale**2 * X.T @ X / 200)
    start = vectors.T @ np.linalg.lstsq(scale * X, Y)[0]
    rates = np.geomspace(0.1, 2, 500) / values.max()
    errors = (1 - np.outer(rates, values)) ** 20 @ (values * start**2)
    result = sj.tune(problem, sampler=sj.samplers.full, steps=10, seeds=1)
    assert float(result["learning_rate"]) == pytest.approx(rates[errors.argmin()], rel=0.12)


def test_a_target_is_reached_as_soon_as_by_a_grid_at_a_twentieth_of_its_work():
    result = tuned_to_target()
    ours = sj.summary(result, target=TARGET)["gradients_to_target"]
    runs = {"learning_rate": RATES, "seeds": 32, "records": 100, "dtype": "float32"}
    grid = sj.summary(sj.sweep(PROBLEM, **runs, **RUNS), target=TARGET)["gradients_to_target"]
    assert (ours < 1.3 * grid).all()
    assert total_work(result) <= 25 * 32 * 2 * ours.sum() / 20


def test_each_seeds_crossing_is_known_to_five_percent():
    result = tuned_to_target().sel(batch_size=2)
    steps, rate = np.unique(result["step"]), float(result["learning_rate"])
    assert (np.diff(steps) <= np.maximum(0.05 * steps[:-1], 1)).all()
    last = int(result["steps_to_first_crossing"].max())
    again = sj.sweep(PROBLEM, batch_size=2, learning_rate=rate, seeds=32, steps=last, records=last)
    crossings = result["steps_to_first_crossing"].astype(int)
    assert (again["suboptimality"].isel(record=crossings) <= 1.001 * TARGET).all()
    before = again["suboptimality"].isel(record=steps[steps < last])
    assert (before.where(before["record"] < crossings, np.inf) > 0.999 * TARGET).all()


@pytest.mark.slow
def test_batch_sizes_go_well_past_the_critical_one_and_no_further():
    problem = sj.problems.ridge(np.tile(X, (5, 1)), np.tile(Y, 5))
    result = sj.tune(problem, target=0.2, seeds=8)
    work = sj.summary(result, target=0.2)["gradients_to_target"].to_numpy()
    assert result["batch_size"].values.tolist() == [4**power for power in range(len(work))]
    assert work[-1] >= 4 * work.min() > work[-3]


def test_rounds_share_their_programs():
    problem = sj.problems.ridge(X[:, :5], Y)
    before = set(programs._cache)
    sj.tune(problem, **ONE_SIZE)
    # A start and a loop for all, and the races' and the winner's measurements.
    assert len(set(programs._cache) - before) <= 4


def test_methods_share_seeds_and_budget_and_copies_tie():
    methods = {"a": {}, "a/copy": {}, "fixed": {"learning_rate": 0.01}}
    results = sj.tune(PROBLEM, methods, **ONE_SIZE)
    np.testing.assert_array_equal(results["a"]["loss"], results["a/copy"]["loss"])
    assert results["fixed"]["outcome"] == "fixed"
    assert results["fixed"]["search_gradient_evaluations"] == 0
    assert sj.best(results)["a"] == {
        "batch_size": 16,
        "learning_rate": results["a"]["learning_rate"],
    }


def test_momentum_is_searched_with_the_step_size():
    runs = {"optimizer": sj.optim.momentum, "sampler": sj.samplers.full, "steps": 12, "seeds": 1}
    result = sj.tune(PROBLEM, hyperparameters={"rho": sj.between(0, 0.99)}, **runs)
    axes = {"learning_rate": RATES, "hyperparameters": {"rho": np.linspace(0, 0.99, 12)}}
    grid = sj.sweep(PROBLEM, dtype="float32", **axes, **runs)
    assert result["suboptimality"][0, -1] < 1.3 * grid["suboptimality"][..., -1].min()


def test_a_schedules_constant_is_searched():
    def decay(steps, final):
        return optax.linear_schedule(1.0, final, steps)

    constant = {"final": sj.between(0, 2)}
    result = sj.tune(PROBLEM, schedule=decay, hyperparameters=constant, **ONE_SIZE)
    assert result["final"] < 0.5
    steady = tuned().sel(batch_size=16)
    assert result["suboptimality"][:, -1].mean() < steady["suboptimality"][:, -1].mean()


@pytest.mark.slow
def test_an_estimators_constant_is_searched_at_equal_work():
    """At equal steps, a refresh in every step would win."""
    constant = {"refresh_probability": sj.between(0.01, 1)}
    runs = {"batch_size": 4, "passes": 12, "seeds": 4, "dtype": "float32"}
    result = sj.tune(PROBLEM, estimator=sj.estimators.svrg, hyperparameters=constant, **runs)
    assert result["refresh_probability"] < 0.2
    np.testing.assert_allclose(result["gradient_evaluations"][:, -1], 12 * 200, rtol=0.1)


@pytest.mark.slow
def test_an_accuracy_is_maximised():
    problem = sj.problems.logistic(X[:150] + 1, X[:150] @ np.arange(-2, 4) > -3)
    test = problem.held_out(X[150:] + 1, X[150:] @ np.arange(-2, 4) > -3)
    result = sj.tune(problem, test=test, metric="test_accuracy", target=0.9, batch_size=16, seeds=8)
    assert result["outcome"] == "tuned"
    assert result["test_accuracy"].mean("seed").max() >= 0.9
    assert "tuned on test accuracy" in result.attrs["notes"]


def r2(w):
    return 1 - jnp.mean((X @ w - Y) ** 2) / Y.var()


@pytest.mark.parametrize("arguments", [{}, {"target": 0.5}, {"learning_rate": 0.1}])
def test_a_metric_that_rises_as_the_loss_falls_needs_maximize(arguments):
    with pytest.raises(ValueError, match="Pass maximize=True"):
        sj.tune(PROBLEM, metric={"r2": r2}, **ONE_SIZE, **arguments)


def test_a_metric_goes_the_way_that_is_given_or_else_falls():
    best = float(r2(np.linalg.lstsq(X, Y)[0]))
    rising = sj.tune(PROBLEM, metric={"r2": r2}, maximize=True, **ONE_SIZE)
    falling = sj.tune(PROBLEM, metric={"minus_r2": lambda w: -r2(w)}, **ONE_SIZE)
    assert rising["r2"][:, -1].mean() == pytest.approx(best, abs=0.01)
    assert falling["minus_r2"][:, -1].mean() == pytest.approx(-best, abs=0.01)
    insisted = sj.tune(PROBLEM, metric={"r2": r2}, maximize=False, **ONE_SIZE)
    assert insisted["r2"][:, -1].mean() < 0


def overfitting(data_seed):
    """A network that learns its 100 noisy labels by heart, and the arguments to run it."""
    random = np.random.default_rng(data_seed)
    inputs = random.normal(size=(500, 10))
    labels = inputs[:, 0] * inputs[:, 1] + inputs[:, 2] + 0.7 * random.normal(size=500) > 0
    problem = sj.problems.mlp(inputs[:100], labels[:100], 32)
    test = problem.held_out(inputs[100:], labels[100:])
    return problem, {"optimizer": optax.adamw, "batch_size": 25, "epochs": 100, "test": test}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data_seed", "decay"), [(0, sj.between(1e-6, 10)), (4, sj.between(1e-8, 3)), (3, 1.0)]
)
def test_a_network_that_overfits_gets_the_best_step_size_and_decay_of_a_grid(data_seed, decay):
    problem, runs = overfitting(data_seed)
    result = sj.tune(
        problem, metric="test_loss", hyperparameters={"weight_decay": decay}, seeds=4, **runs
    )
    decays = {"weight_decay": [1.0] if decay == 1 else [1e-4, 0.1, 1.0, 3.0]}
    rates = np.geomspace(1e-3, 0.1, 7)
    grid = sj.sweep(
        problem, learning_rate=rates, hyperparameters=decays, seeds=4, records=1, **runs
    )
    ours, theirs = (x["test_loss"].isel(record=-1).mean("seed") for x in (result, grid))
    assert 0.5 < result["weight_decay"] < 3
    assert ours < theirs.min() + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("data_seed", [0, 2])
def test_a_long_warm_up_keeps_clear_of_step_sizes_with_rare_bad_runs(data_seed):
    random = np.random.default_rng([6, data_seed])
    inputs = random.standard_t(5, size=(200, 10)) * np.geomspace(1, 0.1, 10)
    targets = inputs @ random.normal(size=10) + 0.01 * random.normal(size=200)
    problem = sj.problems.ridge(inputs, targets, l2=0)

    def warm_up(steps):
        return optax.warmup_cosine_decay_schedule(0.0, 1.0, int(0.75 * steps), steps)

    runs = {"batch_size": 2, "epochs": 5, "schedule": warm_up, "dtype": "float32"}
    result = sj.tune(problem, **runs)
    rates = float(result["learning_rate"]) * np.array([1, 0.6, 0.8, 1.25])
    fresh = sj.sweep(problem, learning_rate=rates, seeds=range(100, 4100), records=1, **runs)
    errors = fresh["suboptimality"].isel(record=-1).mean("seed")
    assert errors[0] < 1.5 * errors.min()
    assert errors[-1] > 5 * errors[0]
    assert "a safer one was chosen" in result.attrs["notes"]


@pytest.mark.parametrize("jump", [np.nan, 1e3])
def test_a_winner_that_fails_on_a_fresh_seed_gives_way(jump):
    """One seed starts where a step above 0.1 is fatal. For all others, a step of 1 is best."""

    def start(key):
        return jnp.array([1.0, jax.random.uniform(key)])

    def fragile(learning_rate):
        def update(gradient, state, params):
            is_lost = (params[1] > 0.995) & (learning_rate > 0.1)
            return jnp.where(is_lost, jump, -learning_rate * gradient), state

        return optax.GradientTransformation(lambda params: (), update)

    problem = sj.problems.from_loss(lambda w, x: w[0] ** 2 / 2 + 0 * x, np.zeros(1), init=start)
    result = sj.tune(problem, optimizer=fragile, steps=3, seeds=1000, metric="loss")
    assert 0.01 < result["learning_rate"] <= 0.1
    assert not result["diverged"].any()
    assert sj.tuning.trials(result).query("stage == 'rejected'")["value"].min() > 100
    assert "smaller step size took its place" in result.attrs["notes"]


def noise(w):
    """As random after the smallest steps as after the largest."""
    return jnp.sin(1e5 * w[0] / (jnp.abs(w[1]) + 1e-30))


@pytest.mark.parametrize(
    ("arguments", "outcome", "words"),
    [
        ({"target": 1e-5}, "unreached", "not reached within the cap of 10 epochs"),
        ({"target": 0.0}, "unreached", "not reached"),
        ({"optimizer": lambda learning_rate: optax.scale(jnp.nan)}, "diverged", "every setting"),
        ({"optimizer": lambda learning_rate: optax.scale(learning_rate)}, "no_progress", "lowered"),
        ({"learning_rate": sj.between(1e-5, 1e-3)}, "range_end", "wider range"),
        ({"metric": {"one": lambda w: 1.0}}, "flat", "hardly depends"),
        ({"metric": {"noise": noise}}, "flat", "hardly depends"),
    ],
)
def test_a_search_that_ends_badly_says_how(arguments, outcome, words):
    result = sj.tune(PROBLEM, dtype="float32", **ONE_SIZE, **arguments)
    assert result["outcome"] == outcome
    assert words in result.attrs["notes"]
    assert result["diverged"].all() == (outcome == "diverged")
    assert len(sj.summary(result)) == 1


def test_a_target_below_the_floor_of_float32_gets_float64():
    result = sj.tune(PROBLEM, sampler=sj.samplers.full, target=1e-10, seeds=1)
    assert (result.attrs["dtype"], result["outcome"]) == ("float64", "tuned")
    assert result["suboptimality"].min() <= 1e-10


@pytest.mark.parametrize("make", [tuned, tuned_to_target])
def test_results_pass_through_files_tables_and_plots(make, tmp_path):
    sj.results.save(make(), tmp_path / "tuned.nc")
    loaded = sj.results.load(tmp_path / "tuned.nc")
    xr.testing.assert_equal(loaded, make())
    assert sj.tuning.trials(loaded).equals(sj.tuning.trials(make()))
    assert set(sj.tuning.trials(loaded.sel(batch_size=2))["batch_size"]) == {2}
    assert sj.summary(loaded)["learning_rate"].tolist() == make()["learning_rate"].values.tolist()
    assert sj.best(loaded)["learning_rate"] in make()["learning_rate"]
    sj.results.to_csv(sj.summary(loaded))
    assert sj.plots.convergence(loaded).lines


@pytest.mark.parametrize("length", [{"epochs": 10}, {"target": TARGET}])
def test_an_interrupted_call_resumes_and_gives_the_same_answer(length, tmp_path, engine_work):
    def interrupt(fraction):
        if fraction > 0.2:
            raise KeyboardInterrupt

    run = functools.partial(sj.tune, PROBLEM, batch_size=16, **length)
    whole, whole_work = run(), sum(engine_work)
    engine_work.clear()
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path, progress=interrupt)
    assert 0 < sum(engine_work) < whole_work
    xr.testing.assert_identical(run(checkpoint=tmp_path), whole)
    assert sum(engine_work) <= whole_work
    engine_work.clear()
    xr.testing.assert_identical(run(checkpoint=tmp_path), whole)
    assert sum(engine_work) < whole_work / 10


def test_a_checkpoint_serves_only_the_runs_that_it_holds(tmp_path):
    sj.tune(PROBLEM, checkpoint=tmp_path, **ONE_SIZE)
    other = sj.problems.ridge(X, 2 * Y)
    xr.testing.assert_identical(
        sj.tune(other, checkpoint=tmp_path, **ONE_SIZE), sj.tune(other, **ONE_SIZE)
    )
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(sj.sweeping.CheckpointError, match="is damaged"):
        sj.tune(PROBLEM, checkpoint=tmp_path, **ONE_SIZE)


def test_the_steps_to_the_target_are_those_of_the_summary():
    result = tuned_to_target()
    for name in ("steps_to_target", "gradients_to_target"):
        np.testing.assert_array_equal(result[name], sj.summary(result)[name])
    assert sj.best(result)["batch_size"] == sj.verdict(result).winner["batch_size"]


def test_a_result_at_one_batch_size_has_a_mean_over_seeds():
    result = tuned().sel(batch_size=16)
    np.testing.assert_allclose(result.mean("seed")["loss"], result["loss"].values.mean(0))


def test_progress_rises_and_reaches_one_once():
    fractions = []
    sj.tune(PROBLEM, progress=fractions.append, **ONE_SIZE)
    assert fractions == sorted(fractions)
    assert (fractions[-1], fractions.count(1.0)) == (1.0, 1)
    assert len(set(fractions)) > 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": [0.1, 0.2]}, "takes no grid"),
        ({"learning_rate": sj.between(0, 1)}, "must be positive"),
        ({"batch_size": sj.between(1, 8)}, "cannot be a range"),
        ({"hyperparameters": {"rho": sj.between(0.5, 1.5)}, "optimizer": sj.optim.momentum}, "rho"),
        ({"hyperparameters": {"rho": sj.between(0.5, 0.9)}}, "does not take"),
        ({"target": 100}, "already meets"),
        ({"target": float("nan")}, "finite number"),
        ({"target": 0.1, "records": 5}, "Leave out records"),
        ({"budget": 3}, "budget of 24"),
        ({"metric": "speed"}, "no metric 'speed'"),
        ({"metric": "test_loss"}, "needs held-out data"),
        ({"methods": {"a": {"target": 0.1}}}, "Method 'a': All methods share their target"),
        ({"methods": {}}, "must be a dict"),
        ({"batchsize": 8}, "sj.tune has no argument 'batchsize'. Did you mean batch_size"),
        ({"methods": {"a": {"epoch": 3}}}, "Method 'a': sj.tune has no argument 'epoch'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.tune(PROBLEM, **ONE_SIZE | arguments)
