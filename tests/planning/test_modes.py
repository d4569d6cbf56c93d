import numpy as np
import pytest

import sgdjax as sj
from sgdjax.exact.api import rates_of
from sgdjax.planning.schedules import Course
from sgdjax.planning.surrogate import Expanded, Probed
from sgdjax.planning.validate import Aim

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 12)) * 0.85 ** np.arange(12)
PROBLEM = sj.problems.ridge(X, X.sum(axis=1) + RANDOM.normal(size=300), l2=0.01)
CONSTANTS = sj.theory.constants(PROBLEM)


@pytest.mark.parametrize(("model", "accuracy"), [(Expanded, 0.05), (Probed, 0.4)])
@pytest.mark.parametrize("size", [1, 200])
def test_the_models_are_near_the_exact_dynamics(model, accuracy, size):
    sampler = sj.samplers.nice(300, size)
    modes = model(CONSTANTS).modes(sampler)
    course = modes.fastest(1e-2)
    curve = sj.exact.squared_distance(PROBLEM, sampler, course.learning_rate, course.steps)
    assert curve[-1] / curve[0] == pytest.approx(1e-2, rel=accuracy)
    assert modes.largest_rate < sj.exact.stability_limit(PROBLEM, sampler)


def test_a_courses_stages_follow_its_schedule():
    course = Course(np.log(10_000), np.log(0.5), hold=0.2, fall=2.0, taper=0.7)
    lengths, rates = course.stages()
    middles = (np.cumsum(lengths) - lengths / 2).astype(int)
    assert lengths.sum() == pytest.approx(10_000)
    np.testing.assert_allclose(rates_of(course.learning_rate, 10_000)[middles], rates, rtol=3e-3)


@pytest.mark.parametrize("bias", [0.1, 30])
def test_corrections_reach_the_tolerance_when_the_model_is_far_off(bias):
    modes = Expanded(CONSTANTS).modes(sj.samplers.single(300))
    aim = Aim(modes, modes.fastest(1e-3), 1e-3)
    for _ in range(6):
        aim.correct(bias * modes.errors(aim.course)[-1] / 1e-3)
    assert bias * modes.errors(aim.course)[-1] == pytest.approx(1e-3, rel=0.03)
