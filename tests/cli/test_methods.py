import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.cli.options import GridOptions
from sgdjax.cli.sweep import grids, sweep_arguments

X = np.random.default_rng(0).normal(size=(70, 3))
PROBLEM = sj.problems.ridge(X, X[:, 0] ** 2)


def methods(problem=PROBLEM, **given):
    options = GridOptions(**given)
    found = grids(options, problem)
    return {name: sweep_arguments(variant, options, problem) for name, variant in found.items()}


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({}, ["sgd"]),
        ({"optimizer": ["sgd,newton", "optax.adamw"]}, ["sgd", "newton", "optax.adamw"]),
        ({"estimator": ["minibatch,saga"]}, ["minibatch", "saga"]),
        ({"learning_rate": ["0.1,theory,switching"]}, ["tuned", "theory", "switching"]),
        (
            {"sampler": ["nice,single"], "importance": ["uniform,noise"]},
            ["nice", "single uniform", "single noise"],
        ),
    ],
)
def test_methods_are_named_by_how_they_differ(given, names):
    assert list(methods(**given)) == names


def test_each_optimizer_gets_its_own_settings():
    found = methods(
        optimizer=["momentum,optax.adam,lbfgs"],
        learning_rate=["0.3,0.1", "optax.adam=1e-3", "lbfgs=1"],
        hyperparameter=["rho=0,0.9", "nesterov=true", "memory_size=3,5"],
    )
    assert [method["learning_rate"] for method in found.values()] == [[0.1, 0.3], [1e-3], [1]]
    assert [repr(method["hyperparameters"]) for method in found.values()] == [
        "{'rho': [0.0, 0.9], 'nesterov': True}",
        "{'nesterov': True}",
        "{'memory_size': [3, 5]}",
    ]
    assert found["optax.adam"]["optimizer"] is optax.adam
    assert found["momentum"]["batch_size"] == [1, 8, 64]
    assert found["lbfgs"]["sampler"] is sj.samplers.full


def test_the_default_step_sizes_follow_the_scale_of_the_data():
    rates = methods()["sgd"]["learning_rate"]
    scaled = methods(sj.problems.ridge(1e3 * X, X[:, 0]))["sgd"]["learning_rate"]
    np.testing.assert_allclose(scaled, 1e-6 * np.array(rates))
    assert rates[0] < 0.01 / np.square(X).sum(axis=1).mean()
    assert rates[-1] > 2 / np.linalg.eigvalsh(X.T @ X / len(X))[-1]


def test_importance_reaches_the_sampler():
    factory = methods(importance=["smoothness"], importance_mix=1)["sgd"]["sampler"]
    smoothness = np.square(X).sum(axis=1) + 1 / 70
    inclusion = factory(70, 2).second_moments().inclusion
    np.testing.assert_allclose(inclusion, 2 * smoothness / smoothness.sum(), rtol=1e-4)


@pytest.mark.parametrize(("name", "at_start"), [("cosine", 1), ("linear", 1), ("warmup-cosine", 0)])
def test_schedules_peak_at_one_and_end_at_zero(name, at_start):
    shape = methods(schedule=[name])["sgd"]["schedule"]
    values = np.asarray(shape(20)(np.arange(21)))
    np.testing.assert_allclose([values[0], values.max(), values[-1]], [at_start, 1, 0], atol=1e-6)


def test_every_sampler_and_estimator_of_the_library_has_its_name():
    found = methods(sampler=["shuffle-once,cyclic,growing"], estimator=["sarah"])
    assert [one["sampler"] for one in found.values()] == [getattr(sj.samplers, x) for x in found]
    assert found["cyclic"]["estimator"] is sj.estimators.sarah


def test_a_hyperparameter_goes_to_the_part_that_takes_it():
    found = methods(
        estimator=["minibatch,svrg"],
        sampler=["growing"],
        schedule=["constant,inverse-time"],
        hyperparameter=["timescale=2.5,5", "refresh_probability=0.1", "factor=3"],
    )
    assert {name: one.get("hyperparameters") for name, one in found.items()} == {
        "minibatch constant": None,
        "minibatch inverse_time": {"timescale": [2.5, 5]},
        "svrg constant": {"refresh_probability": 0.1},
        "svrg inverse_time": {"timescale": [2.5, 5], "refresh_probability": 0.1},
    }
    assert found["svrg inverse_time"]["schedule"] is sj.schedules.inverse_time
    assert found["svrg constant"]["sampler"].keywords == {"factor": 3}
