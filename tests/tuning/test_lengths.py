"""`sj.tune` with a target and a schedule, against sweeps of each length."""

import functools

import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import dispatch
from sgdjax.tuning.lengths import shortest_run
from sgdjax.tuning.search import Trial

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 6)) * np.geomspace(1, 0.3, 6)
Y = X @ RANDOM.normal(size=6) + RANDOM.normal(size=200)
PROBLEM = sj.problems.ridge(X, Y)
TARGET = 0.01


def warmup_cosine(steps):
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps)


def fixed_warm_up(steps):
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, 100, steps)


def decay(steps, final):
    return optax.linear_schedule(1.0, final, steps)


tune = functools.partial(sj.tune, PROBLEM, batch_size=4, target=TARGET, schedule=warmup_cosine)
sweep = functools.partial(sj.sweep, PROBLEM, batch_size=4, schedule=warmup_cosine, seeds=32)


def final(result):
    return result["suboptimality"].isel(record=-1).mean("seed")


@pytest.mark.slow
def test_the_answer_is_the_same_under_any_cap_that_leaves_room():
    short, long = tune(epochs=100), tune(epochs=10_000)
    assert short["learning_rate"] == long["learning_rate"]
    xr.testing.assert_allclose(short["suboptimality"], long["suboptimality"], atol=1e-6)


@pytest.mark.slow
def test_no_step_size_ends_a_much_shorter_schedule_at_the_target():
    steps = int(0.7 * tune()["step"][-1])
    assert final(sweep(learning_rate=np.geomspace(0.03, 3, 15), steps=steps)).min() > TARGET


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"learning_rate": 0.1},
        {"schedule": fixed_warm_up},
        {"schedule": decay, "hyperparameters": {"final": 0.01}},
    ],
)
def test_the_runs_are_a_sweep_whose_schedule_ends_at_the_target(arguments):
    result = tune(**arguments)
    steps = int(result["step"][-1])
    swept = sweep(**arguments | {"learning_rate": float(result["learning_rate"]), "steps": steps})
    xr.testing.assert_allclose(result[list(swept)].drop_vars("outcome"), swept, atol=1e-5)
    assert 0.7 * TARGET < final(result) <= TARGET
    assert (result["steps_to_target"] == steps).all()
    assert (result["gradients_to_target"] == 4 * steps).all()


@pytest.mark.slow
def test_each_batch_size_gets_its_own_length():
    result = tune(batch_size=[4, 64])
    assert (final(result) <= TARGET).all()
    assert result["step"][0, -1] > 3 * result["step"][1, -1]


def test_a_schedule_that_misses_the_target_runs_to_the_cap():
    result = tune(steps=20)
    assert (result["outcome"], result["step"][-1]) == ("unreached", 20)
    assert np.isinf(result["steps_to_target"]).all()


@pytest.mark.slow
def test_a_checkpoint_resumes_and_tells_schedules_apart_that_agree_at_the_cap(
    tmp_path, monkeypatch
):
    def halved(steps):
        return lambda count: warmup_cosine(steps)(count) * (1.0 if steps == 5000 else 0.5)

    def whole(steps):
        return lambda count: warmup_cosine(steps)(count) * 1.0

    first = tune(schedule=whole, steps=5000, checkpoint=tmp_path)
    other = tune(schedule=halved, steps=5000, checkpoint=tmp_path)
    xr.testing.assert_identical(other, tune(schedule=halved, steps=5000))
    monkeypatch.delattr(dispatch, "run")
    xr.testing.assert_identical(tune(schedule=whole, steps=5000, checkpoint=tmp_path), first)


@pytest.mark.parametrize("guess", [1, 90, 5000])
@pytest.mark.parametrize("needed", [1, 7, 100, 1234, 10_000])
def test_the_shortest_run_is_found_from_any_guess(guess, needed):
    def run(steps):
        yield
        crossing = steps if steps >= needed else np.inf
        return Trial((), "confirm", steps, steps, np.array([needed / steps]), (1, 0, 0), crossing)

    search = shortest_run(run, guess, range(1, 10_001), threshold=1, resolution=1.05)
    with pytest.raises(StopIteration) as stop:
        for _ in range(16):
            next(search)
    assert needed <= stop.value.value.steps <= 1.05 * needed
