import jax
import numpy as np
import pytest

import sgdjax as sj
from sgdjax.schedules import inverse_sqrt, inverse_time
from tests.support.replay import N, replay, small_problem

POWERS = [(inverse_time, 1), (inverse_sqrt, 0.5)]


@pytest.mark.parametrize(("schedule", "power"), POWERS)
def test_a_sweep_takes_numpys_steps(schedule, power):
    steps, sampler = 300, sj.samplers.nice(N, 4)
    settings = dict(sampler=sampler, seeds=[7], steps=steps, records=1)
    expected = replay("logistic", sampler, 7, 0.5 / (1 + np.arange(steps) / 3) ** power)[-1]
    for own in (
        dict(schedule=schedule, learning_rate=0.5),
        dict(learning_rate=schedule(initial=0.5, timescale=3)),
    ):
        result = sj.sweep(small_problem(), **settings, **own)
        np.testing.assert_allclose(result["params"][0], expected, atol=1e-5)


@pytest.mark.parametrize(("schedule", "power"), POWERS)
def test_constants_can_be_traced_and_the_last_step_does_not_overflow(schedule, power):
    scales, last = np.float32([1, 50]), np.int32(2**31 - 1)
    values = jax.vmap(lambda scale: schedule(timescale=scale, initial=2 * scale)(last))(scales)
    np.testing.assert_allclose(values, 2 * scales / (2.0**31 / scales) ** power, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"steps": 0.1}, "initial="), ({"timescale": 0}, "timescale"), ({"initial": -1}, "initial")],
)
def test_bad_constants_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        inverse_time(**settings)
