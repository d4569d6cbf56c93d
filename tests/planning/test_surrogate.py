import numpy as np
import pytest

import sgdjax as sj
from sgdjax.exact import rates_of
from sgdjax.planning.schedules import ScheduleParams
from sgdjax.planning.surrogate import EigenModel, LanczosModel
from sgdjax.planning.validate import Secant

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 12)) * 0.85 ** np.arange(12)
PROBLEM = sj.problems.ridge(X, X.sum(axis=1) + RANDOM.normal(size=300), l2=0.01)
CONSTANTS = sj.theory.constants(PROBLEM)


@pytest.mark.parametrize(("model", "accuracy"), [(EigenModel, 0.05), (LanczosModel, 0.4)])
@pytest.mark.parametrize(("size", "target"), [(1, 1e-2), (200, 1e-4)])
def test_the_models_are_near_the_exact_dynamics(model, accuracy, size, target):
    # The targets take enough steps that rounding the length to a whole number hardly counts.
    sampler = sj.samplers.nice(300, size)
    surrogate = model(CONSTANTS).surrogate(sampler)
    schedule = surrogate.shortest(target)
    curve = sj.exact.squared_distance(PROBLEM, sampler, schedule.learning_rate, schedule.steps)
    assert curve[-1] / curve[0] == pytest.approx(target, rel=accuracy)
    assert surrogate.largest_rate < sj.exact.stability_limit(PROBLEM, sampler)


def test_the_stages_follow_the_schedule():
    schedule = ScheduleParams(np.log(10_000), np.log(0.5), hold=0.2, fall=2.0, taper=0.7)
    lengths, rates = schedule.stages()
    middles = (np.cumsum(lengths) - lengths / 2).astype(int)
    assert lengths.sum() == pytest.approx(10_000)
    np.testing.assert_allclose(rates_of(schedule.learning_rate, 10_000)[middles], rates, rtol=3e-3)


@pytest.mark.parametrize("bias", [0.1, 30])
def test_corrections_reach_the_tolerance_when_the_model_is_far_off(bias):
    surrogate = EigenModel(CONSTANTS).surrogate(sj.samplers.single(300))
    secant = Secant(surrogate, surrogate.shortest(1e-3), 1e-3)
    for _ in range(6):
        secant.correct(bias * surrogate.errors(secant.schedule)[-1] / 1e-3)
    assert bias * surrogate.errors(secant.schedule)[-1] == pytest.approx(1e-3, rel=0.03)
