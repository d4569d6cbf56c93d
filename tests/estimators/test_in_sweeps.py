import jax
import numpy as np
import pytest

import sgdjax as sj
from sgdjax.results.curves import curves
from sgdjax.results.goals import Goal
from sgdjax.results.intervals import final_value
from tests.support.replay import L2, N, arrays, objective, small_problem

ESTIMATORS = [sj.estimators.saga, sj.estimators.svrg]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_defaults_meet_their_tolerance_with_the_predicted_work(estimator, tmp_path):
    problem, tolerance, factory = small_problem(), 1e-20, sj.samplers.replacement
    constants = sj.theory.constants(problem)
    sampler = factory(N, estimator().optimal_batch_size(constants, factory, tolerance))
    steps = 2 * estimator().iterations(constants, sampler, tolerance)
    settings = {"estimator": estimator, "sampler": factory, "batch_size": "optimal", "seeds": 3}
    settings |= {"tolerance": tolerance, "metrics": ["squared_distance"]}
    with jax.enable_x64():
        whole = sj.sweep(problem, steps=steps, records=2, **settings)
        short = sj.sweep(problem, steps=20, records=2, **settings)
        sj.sweep(problem, steps=10, records=1, checkpoint=tmp_path, **settings)
        resumed = sj.sweep(problem, steps=20, records=1, checkpoint=tmp_path, **settings)

    assert whole["batch_size"] == sampler.batch_size
    assert whole["learning_rate"] == pytest.approx(estimator().step_size(constants, sampler))
    start, promised, _ = whole["squared_distance"].mean("seed").values
    assert promised <= tolerance * start
    work = whole["gradient_evaluations"].sel(record=1).values
    assert work[0] == pytest.approx(estimator().work(constants, sampler, tolerance), rel=0.1)
    for name in "params", "gradient_evaluations":
        np.testing.assert_array_equal(resumed[name][:, -1], short[name][:, -1])


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [sj.estimators.svrg, sj.estimators.sarah])
def test_each_seed_has_its_own_refreshes_whatever_runs_beside_it(estimator):
    settings = {"estimator": estimator, "batch_size": 4, "steps": 60, "records": 60}
    many = sj.sweep(small_problem(), seeds=16, learning_rate=[0.1, 0.3], **settings)
    alone = sj.sweep(small_problem(), seeds=[11], learning_rate=0.3, **settings)
    work = many["gradient_evaluations"].sel(learning_rate=0.3)
    assert len(np.unique(work, axis=0)) == 16
    np.testing.assert_array_equal(work.sel(seed=[11]), alone["gradient_evaluations"])
    among = many["params"].sel(seed=[11], learning_rate=0.3)
    np.testing.assert_allclose(among, alone["params"], atol=1e-6)


@pytest.mark.slow
def test_svrg_with_a_seed_keeps_the_refresh_steps_of_stored_checkpoints():
    settings = {"batch_size": 4, "learning_rate": 0.1, "seeds": 2, "steps": 60, "records": 60}
    result = sj.sweep(small_problem(), estimator=sj.estimators.svrg(seed=0), **settings)
    for work in result["gradient_evaluations"].values:
        assert np.flatnonzero(np.diff(work) > 8).tolist() == [0, 6, 7, 11, 13, 19, 20, 23, 29, 56]


@pytest.mark.slow
def test_svrgs_intervals_cover_the_mean_over_all_refresh_steps():
    """The mean comes from NumPy runs."""
    seeds, groups, steps, rate, probability = 32, 100, 12, 0.1, 0.2
    random, (X, y) = np.random.default_rng(0), arrays()

    def gradients(w, rows):
        return (np.sum(X[rows] * w, axis=-1) - y[rows])[:, None] * X[rows] + L2 * w

    w = reference = np.zeros((50_000, X.shape[1]))
    for _ in range(steps):
        reference = np.where(random.random((len(w), 1)) < probability, w, reference)
        full = (reference @ X.T - y) @ X / N + L2 * reference
        rows = random.integers(N, size=len(w))
        w = w - rate * (gradients(w, rows) - gradients(reference, rows) + full)

    settings = {"batch_size": 1, "learning_rate": rate, "steps": steps, "records": 1}
    estimator = sj.estimators.svrg(probability)
    result = sj.sweep(small_problem("ridge"), estimator=estimator, seeds=seeds * groups, **settings)
    mean = objective("ridge", w).mean()
    parts = (result.isel(seed=slice(first, None, groups)) for first in range(groups))
    intervals = [final_value(curves(part, Goal.on("loss"))[0]) for part in parts]
    assert np.mean([each.low <= mean <= each.high for each in intervals]) >= 0.9


@pytest.mark.parametrize("estimator", [sj.estimators.minibatch, sj.estimators.sarah, *ESTIMATORS])
def test_step_costs_are_the_mean_work(estimator):
    settings = {"batch_size": 4, "learning_rate": 0.1, "seeds": 16, "steps": 60, "records": 60}
    result = sj.sweep(small_problem(), estimator=estimator, **settings)
    costs = np.diff(result["gradient_evaluations"])
    first, later = estimator().step_costs(sj.samplers.nice(N, 4))
    assert np.all(costs[:, 0] == first) and costs[:, 1:].mean() == pytest.approx(later, rel=0.1)


@pytest.mark.parametrize("estimator", [*ESTIMATORS, sj.estimators.sarah])
def test_a_model_with_state_or_dropout_is_refused(estimator):
    def loss(params, state, batch, key, train):
        return (params - batch) ** 2 * jax.random.bernoulli(key), state

    problem = sj.problems.from_model(loss, np.arange(8.0), (0.0, None))
    with pytest.raises(ValueError, match=r"dropout.*from_loss"):
        sj.sweep(problem, estimator=estimator, batch_size=2, learning_rate=0.1, seeds=1, steps=1)


@pytest.mark.parametrize("bad", [0, 1.5, np.nan, "often", 1e-12])
def test_a_refresh_probability_must_be_one(bad):
    with pytest.raises(ValueError, match="refresh_probability"):
        sj.estimators.svrg(bad)
