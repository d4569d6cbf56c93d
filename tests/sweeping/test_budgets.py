"""`passes=` gives every method the same number of gradient evaluations."""

import functools

import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from tests.support.replay import N, small_problem

USUAL = dict(batch_size=4, learning_rate=0.1, seeds=3, records=4, metrics=["loss"])


def backtracking(learning_rate):
    search = optax.scale_by_backtracking_linesearch(8, max_learning_rate=1.0, increase_factor=1e3)
    return optax.chain(optax.sgd(learning_rate), search)


SEARCH = dict(optimizer=backtracking, learning_rate=[0.1, 30.0])
SAM = functools.partial(sj.optim.by_name("optax.contrib.sam"), opaque_mode=True)


def sweep(**settings):
    return sj.sweep(small_problem(), **USUAL | settings)


def test_passes_are_epochs_when_a_step_costs_its_batch(tmp_path):
    sweep(epochs=2, checkpoint=tmp_path)
    result = sweep(passes=4, checkpoint=tmp_path)
    assert result["step"].values.tolist() == [0, 5, 10, 15, 20, 30, 40]
    xr.testing.assert_identical(sweep(passes=2.5), sweep(epochs=2.5))


def test_svrg_spends_the_budget_on_average():
    result = sweep(estimator=sj.estimators.svrg, passes=30, records=[10], seeds=200)
    spent = result["gradient_evaluations"].mean("seed") / N
    np.testing.assert_allclose(spent, [0, 10, 30], rtol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "dearest_step"),
    [
        (SEARCH | {"batch_size": [4, 10]}, 10 * 10),
        (dict(optimizer=SAM), 2 * 4),
        (dict(optimizer=sj.optim.newton(dense=True), learning_rate=None, batch_size=20), 20 * 12),
    ],
)
def test_each_run_stops_once_it_has_spent_the_budget(settings, dearest_step):
    work = sweep(**settings, passes=20)["gradient_evaluations"]
    over = work - np.arange(5) * 5 * N
    assert over.min() >= 0
    assert over.max() <= dearest_step


def test_a_run_on_a_budget_is_the_start_of_a_longer_run():
    result = sweep(**SEARCH, passes=10)
    every_step = sweep(**SEARCH, steps=50, records=50)
    ends = (every_step["gradient_evaluations"] < 10 * N).sum("record")
    assert len(np.unique(ends)) > 1
    np.testing.assert_allclose(result["loss"][..., -1], every_step["loss"].isel(record=ends), 1e-5)
    assert result["step"][-1] == ends.mean().round()
    losses = [[small_problem().loss(w) for w in row] for row in result["params"].values]
    np.testing.assert_allclose(result["loss"][..., -1], losses, rtol=1e-5)


@pytest.mark.parametrize("settings", [SEARCH, dict(estimator=sj.estimators.svrg)])
def test_a_checkpoint_takes_a_larger_budget(settings, tmp_path):
    sweep(**settings, passes=5, checkpoint=tmp_path)
    longer, direct = sweep(**settings, passes=10, checkpoint=tmp_path), sweep(**settings, passes=10)
    for name in ("loss", "gradient_evaluations"):
        np.testing.assert_allclose(longer[name][..., -1], direct[name][..., -1], rtol=1e-6)


def test_a_comparison_shares_the_budget_unless_a_method_has_its_own_length():
    methods = {"SGD": {}, "SAM": dict(optimizer=SAM), "short": dict(steps=2)}
    results = sj.compare(small_problem(), methods, **USUAL, passes=4)
    spent = [float(results[name]["gradient_evaluations"][0, -1]) for name in methods]
    assert spent == [4 * N, 4 * N, 8]


@pytest.mark.slow
def test_a_schedule_ends_with_the_budget_or_is_refused():
    lengths = []

    def constant(steps):
        lengths.append(steps)
        return optax.constant_schedule(1.0)

    result = sweep(estimator=sj.estimators.svrg, schedule=constant, passes=10)
    assert lengths == [result["step"][-1]]
    with pytest.raises(ValueError, match="Give epochs or steps"):
        sweep(**SEARCH, schedule=constant, passes=10)
