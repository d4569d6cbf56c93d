import jax
import numpy as np
import pytest

import sgdjax as sj
from tests.support.replay import N, small_problem

ESTIMATORS = [sj.estimators.saga, sj.estimators.svrg]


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
    assert np.ptp(work) == 0, "the seeds share their refreshes"
    for name in "params", "gradient_evaluations":
        np.testing.assert_array_equal(resumed[name][:, -1], short[name][:, -1])


@pytest.mark.parametrize("estimator", ESTIMATORS)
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
