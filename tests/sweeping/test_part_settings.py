"""A schedule's and an estimator's constants as axes of a sweep."""

import functools

import numpy as np
import optax
import pytest

import sgdjax as sj

X = np.random.default_rng(0).normal(size=(40, 3))
PROBLEM = sj.problems.ridge(X, X @ [1.0, -2.0, 0.5] + np.cos(np.arange(40)))
RUNS = {"learning_rate": 0.05, "seeds": 2, "records": 2, "metrics": "loss", "dtype": "float32"}


def decay(steps, power):
    return lambda step: (1 - step / steps) ** power


def test_a_schedules_constant_is_an_axis_beside_the_optimizers():
    result = sj.sweep(
        PROBLEM,
        optimizer=sj.optim.momentum,
        schedule=decay,
        hyperparameters={"power": [0.5, 2.0], "rho": 0.5},
        sampler=sj.samplers.full,
        steps=6,
        **RUNS,
    )
    for power in (0.5, 2.0):
        w, velocity = np.zeros(3), np.zeros(3)
        for step in range(6):
            gradient = X.T @ (X @ w - np.asarray(PROBLEM.y)) / 40 + PROBLEM.l2 * w
            velocity = 0.5 * velocity - 0.05 * (1 - step / 6) ** power * gradient
            w = w + velocity
        np.testing.assert_allclose(result["params"].sel(power=power, seed=0), w, rtol=1e-4)


@pytest.mark.slow
def test_each_batch_size_shapes_a_swept_schedule_to_its_own_length():
    runs = {"batch_size": [4, 8], "epochs": 2, **RUNS}
    swept = sj.sweep(PROBLEM, schedule=decay, hyperparameters={"power": [0.5, 2.0]}, **runs)
    fixed = sj.sweep(PROBLEM, schedule=functools.partial(decay, power=2.0), **runs)
    np.testing.assert_allclose(swept["loss"].sel(power=2.0), fixed["loss"], rtol=1e-5)


@pytest.mark.slow
def test_an_estimators_constant_is_an_axis():
    runs = {"batch_size": 4, "epochs": 3, **RUNS}
    axis = {"refresh_probability": [0.1, 0.6]}
    swept = sj.sweep(PROBLEM, estimator=sj.estimators.svrg, hyperparameters=axis, **runs)
    fixed = sj.sweep(PROBLEM, estimator=sj.estimators.svrg(0.6), **runs)
    for name in ("loss", "gradient_evaluations"):
        np.testing.assert_allclose(swept[name].sel(refresh_probability=0.6), fixed[name], rtol=1e-5)


def test_passes_give_each_of_an_estimators_constants_the_same_work():
    axis = {"refresh_probability": [0.05, 1.0]}
    result = sj.sweep(
        PROBLEM, estimator=sj.estimators.svrg, hyperparameters=axis, batch_size=4, passes=30, **RUNS
    )
    np.testing.assert_allclose(result["gradient_evaluations"][..., -1], 30 * 40, rtol=0.06)


@pytest.mark.slow
def test_a_checkpoint_takes_more_values_of_a_constant(tmp_path):
    runs = {"schedule": decay, "batch_size": 4, "epochs": 2, "checkpoint": tmp_path, **RUNS}
    first = sj.sweep(PROBLEM, hyperparameters={"power": [2.0]}, **runs)
    more = sj.sweep(PROBLEM, hyperparameters={"power": [0.5, 2.0]}, **runs)
    np.testing.assert_array_equal(more["loss"].sel(power=[2.0]), first["loss"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {
                "optimizer": sj.optim.momentum,
                "schedule": lambda steps, rho: optax.constant_schedule(rho),
                "hyperparameters": {"rho": 0.5},
            },
            "optimizer and the schedule both take 'rho'",
        ),
        (
            {"estimator": sj.estimators.svrg, "hyperparameters": {"refresh_probability": [0.1, 2]}},
            "refresh_probability must lie between",
        ),
    ],
)
def test_an_unclear_or_bad_constant_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.sweep(PROBLEM, batch_size=4, epochs=1, **RUNS, **arguments)
