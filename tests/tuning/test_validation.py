"""Validation data, early stopping, and problems that are built from their settings."""

import flax.linen as nn
import numpy as np
import optax
import pytest
import xarray as xr
from sklearn.linear_model import Ridge

import sgdjax as sj
from tests.support.checkpoints import short_segments, steps_taken

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 30))
Y = X[:, :3].sum(1) + 2 * RANDOM.normal(size=400)
TRAIN, VALIDATION, TEST = ((X[rows], Y[rows]) for rows in np.split(np.arange(400), [40, 220]))
RUNS = dict(batch_size=8, epochs=30, seeds=4)


def ridge(l2):
    return sj.problems.ridge(*TRAIN, l2=l2)


def half_squared_error(weights, data):
    return np.mean((weights @ data[0].T - data[1]) ** 2, axis=-1) / 2


def test_held_out_data_may_be_given_as_arrays():
    problem = ridge(0.1)
    given = dict(learning_rate=[0.001, 0.03], records=1, **RUNS)
    result = sj.sweep(problem, validation=VALIDATION, test=TEST, **given).isel(record=-1)
    for name, data in {"validation_loss": VALIDATION, "test_loss": TEST}.items():
        np.testing.assert_allclose(
            result[name], half_squared_error(result["params"].values, data), 1e-5
        )

    def loss(w, row):
        return (row[0] @ w - row[1]) ** 2 / 2

    own = sj.problems.from_loss(loss, TRAIN, np.zeros(30))
    result = sj.sweep(own, validation=VALIDATION, **given)
    losses = half_squared_error(result["params"].values, VALIDATION)
    np.testing.assert_allclose(result["validation_loss"][..., -1], losses, 1e-5)
    # The larger step size fits the training rows better, and overfits.
    assert sj.best(result)["learning_rate"] == 0.001 != sj.best(result, "loss")["learning_rate"]


def test_the_test_data_choose_nothing():
    first, second = (
        sj.tune(ridge(0), validation=VALIDATION, test=test, **RUNS) for test in (TEST, TRAIN)
    )
    assert first.attrs["tuned_metric"] == "validation_loss"
    assert sj.tuning.trials(first).equals(sj.tuning.trials(second))


def test_early_stopping_scores_and_returns_each_runs_best_record(tmp_path):
    given = dict(validation=VALIDATION, test=TEST, learning_rate=0.02, early_stopping=True, **RUNS)
    result = sj.tune(ridge(0), **given)
    losses = result["validation_loss"].values
    assert (losses.argmin(-1) == result["best_record"]).all()
    assert (losses[:, -1] > 1.2 * losses.min(-1)).all()
    params = result["params"].values
    np.testing.assert_allclose(half_squared_error(params, VALIDATION), losses.min(-1), 1e-5)
    row = sj.summary(result).iloc[0]
    expected = losses.min(-1).mean(), half_squared_error(params, TEST).mean()
    np.testing.assert_allclose([row["mean"], row["test_loss"]], expected, 1e-5)
    assert "Run to its end it overfits" in sj.verdict(result)

    def interrupt(_fraction):
        if any(tmp_path.glob("race-*")):
            raise KeyboardInterrupt

    with short_segments(), pytest.raises(KeyboardInterrupt):
        sj.tune(ridge(0), checkpoint=tmp_path, progress=interrupt, **given)
    xr.testing.assert_allclose(sj.tune(ridge(0), checkpoint=tmp_path, **given), result)


@pytest.mark.slow
def test_early_stopping_returns_the_statistics_of_that_record():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train, momentum=0.8)(nn.Dense(32)(x))
            return nn.Dense(1)(nn.relu(x))[:, 0]

    problem = sj.problems.from_module(Network(), *TRAIN)
    given = dict(optimizer=optax.adam, validation=VALIDATION, early_stopping=True, **RUNS)
    run = sj.tune(problem, **given).sel(seed=1)
    assert run["best_record"] < run["record"][-1]
    predictions = problem.predict(sj.restore_params(problem, run), VALIDATION[0])
    loss = np.mean((predictions - VALIDATION[1]) ** 2) / 2
    np.testing.assert_allclose(loss, run["validation_loss"][1:].min(), 1e-4)


def test_the_penalty_that_is_found_is_as_good_as_scikit_learns_best(tmp_path):
    def exact(l2):
        return half_squared_error(Ridge(40 * l2, fit_intercept=False).fit(*TRAIN).coef_, VALIDATION)

    given = dict(hyperparameters={"l2": sj.between(1e-4, 100)}, validation=VALIDATION, test=TEST)
    given |= dict(sampler=sj.samplers.full, optimizer=sj.optim.lbfgs, learning_rate=1.0)
    given |= dict(steps=30, seeds=2, checkpoint=tmp_path)
    result = sj.tune(ridge, **given)
    l2 = float(result["l2"])
    assert exact(l2) < 1.005 * min(map(exact, np.geomspace(1e-4, 100, 100)))
    np.testing.assert_allclose(result["validation_loss"][:, -1], exact(l2), 1e-3)
    np.testing.assert_allclose(result["optimum_test_loss"], result["test_loss"][0, -1], 1e-3)
    assert sj.restore_params(ridge, result.sel(seed=0)).shape == (30,)
    assert "l2" not in sj.verdict(result).optax
    with steps_taken() as taken:
        xr.testing.assert_identical(sj.tune(ridge, **given), result)
    assert not taken


@pytest.mark.slow
def test_a_penalty_is_searched_together_with_the_step_size():
    given = dict(validation=VALIDATION, schedule=sj.schedules.linear, **RUNS)
    result = sj.tune(ridge, hyperparameters={"l2": sj.between(1e-4, 100)}, **given)
    axes = dict(
        hyperparameters={"l2": [0.01, 0.1, 0.3, 1.0, 3.0]}, learning_rate=[1e-3, 3e-3, 0.03]
    )
    grid = sj.sweep(ridge, **axes, **given)
    ours, theirs = (x["validation_loss"].isel(record=-1).mean("seed") for x in (result, grid))
    assert ours < 1.01 * theirs.min()


def test_a_list_of_a_problems_settings_is_a_dimension(tmp_path):
    def make(features, l2):
        return sj.problems.ridge(X[:40, :features], Y[:40], l2=l2)

    axes = {"features": [2, 5], "l2": [0.1, 1.0], "rho": 0.5}
    given = dict(optimizer=sj.optim.momentum, learning_rate=[0.01, 0.03], records=2, **RUNS)
    result = sj.sweep(make, hyperparameters=axes, checkpoint=tmp_path, **given)
    assert result["loss"].dims == ("features", "l2", "learning_rate", "seed", "record")
    alone = sj.sweep(make(2, 1.0), hyperparameters={"rho": 0.5}, **given)
    part = result.sel(features=2, l2=1.0)
    np.testing.assert_array_equal(part["suboptimality"], alone["suboptimality"])
    np.testing.assert_array_equal(sj.restore_params(make, part), alone["params"])
    assert sj.results.load(tmp_path).identical(result)
    assert sj.summary(result, "loss")["features"].tolist() == [2, 2, 5, 5]
    with pytest.raises(ValueError, match="Select one features"):
        sj.restore_params(make, result)


def test_methods_keep_the_problems_settings_beside_their_own():
    methods = {"a": {}, "b": dict(optimizer=sj.optim.momentum, hyperparameters={"rho": 0.0})}
    given = dict(hyperparameters={"l2": [0.1, 1.0]}, learning_rate=0.01, records=1, **RUNS)
    results = sj.compare(ridge, methods, **given)
    np.testing.assert_allclose(results["a"]["loss"], results["b"]["loss"], 1e-5)
    assert results["b"]["l2"].values.tolist() == [0.1, 1.0]


SEARCHED = {"hyperparameters": {"l2": sj.between(0.1, 1)}}


@pytest.mark.parametrize(
    ("problem", "arguments", "message"),
    [
        (ridge, SEARCHED, "training loss cannot choose"),
        (ridge, SEARCHED | {"metric": "suboptimality"}, "optimum moves with l2"),
        (ridge, {"hyperparameters": {"l2": sj.between(-1, 1)}, "metric": "loss"}, "l2"),
        (ridge, {"hyperparameters": {"l2": [1, 2]}}, "takes no grid"),
        (ridge, {}, "missing a required argument: 'l2'"),
        (lambda: 3, {}, "but got a int"),
        (ridge(0), {"early_stopping": True}, "needs validation"),
        (ridge(0), {"early_stopping": True, "test": TEST, "metric": "test_loss"}, "needs valid"),
        (ridge(0), {"validation": VALIDATION, "test": TEST, "metric": "test_loss"}, "choose noth"),
        (ridge(0), {"validation": VALIDATION[0]}, "or a tuple"),
        (ridge(0), {"validation": VALIDATION[:1]}, "does not fit problem.held_out"),
        (ridge(0), {"metric": "validation_loss"}, "pass validation="),
        (ridge(0), {"minimize": "seconds"}, "needs a target"),
        (
            lambda size: sj.problems.ridge(X[:, : int(size)], Y),
            {"hyperparameters": {"size": sj.between(2, 30)}, "metric": "loss"},
            "changes with size",
        ),
    ],
)
def test_bad_arguments_are_refused(problem, arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.tune(problem, **RUNS, **arguments)


def test_the_training_objective_does_not_choose_among_problems():
    result = sj.sweep(ridge, hyperparameters={"l2": [0.01, 10.0]}, learning_rate=0.01, **RUNS)
    for reader in sj.best, sj.verdict:
        with pytest.raises(ValueError, match="l2 changes the problem itself"):
            reader(result)
    assert sj.summary(result)["l2"].tolist() == [0.01, 10.0]
    legend = " ".join(x.get_text() for x in sj.plots.convergence(result).get_legend().get_texts())
    assert "l2 0.01" in legend and "l2 10" in legend
    assert sj.best(result.sel(l2=10.0))["learning_rate"] == 0.01


@pytest.mark.slow
def test_a_schedule_is_fitted_to_a_target_under_early_stopping():
    problem = ridge(0.1)
    start = half_squared_error(np.zeros(30), VALIDATION)
    goal = dict(validation=VALIDATION, early_stopping=True, target=0.95 * start)
    result = sj.tune(problem, schedule=sj.schedules.linear, batch_size=8, seeds=4, **goal)
    assert half_squared_error(result["params"].values, VALIDATION).mean() <= 0.95 * start
    assert result["steps_to_target"] < 50
    assert ",." not in sj.verdict(result)
