import functools

import jax
import numpy as np
import optax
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


@pytest.mark.parametrize("steps", [100, 1, 5, 1001])
def test_the_decays_are_those_of_optax_and_so_is_their_source(steps):
    warmup, cooldown, counts = steps // 10, steps // 5, np.arange(steps + 2)
    plateau = [0, warmup, steps - cooldown, steps], [0 if warmup else 1, 1, 1, 0]
    expected = {
        sj.schedules.linear: optax.linear_schedule(1.0, 0.0, steps)(counts),
        sj.schedules.cosine: optax.cosine_decay_schedule(1.0, steps)(counts),
        sj.schedules.warmup_cosine: optax.warmup_cosine_decay_schedule(0, 1, warmup, steps)(counts),
        sj.schedules.warmup_stable_decay: np.interp(counts, *plateau),
        functools.partial(sj.schedules.warmup_cosine, warmup=1.0): counts / steps,
        inverse_time: 1 / (1 + 100 * counts / steps),
        inverse_sqrt: (1 + 100 * counts / steps) ** -0.5,
    }
    for factory, values in expected.items():
        schedule = factory(steps)
        written = eval(schedule.source(0.5), {"optax": optax})
        np.testing.assert_allclose(schedule(counts)[:steps], values[:steps], atol=1e-6)
        np.testing.assert_allclose(written(counts)[:steps], 0.5 * values[:steps], atol=1e-6)


def test_a_warm_up_can_be_swept_but_not_past_the_run():
    runs = dict(batch_size=4, learning_rate=0.5, seeds=1, steps=100, records=1)
    runs["schedule"] = sj.schedules.warmup_stable_decay
    swept = sj.sweep(small_problem(), hyperparameters={"warmup": [0.29, 0.9]}, **runs)
    for warmup, start in ((29, 80), (90, 90)):
        rates = np.interp(np.arange(100), [0, warmup, start, 100], [0, 0.5, 0.5, 0])
        expected = replay("logistic", sj.samplers.nice(N, 4), 0, rates)[-1]
        np.testing.assert_allclose(swept["params"].sel(warmup=warmup / 100)[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match="share of the run"):
        sj.schedules.warmup_cosine(100, warmup=10)
