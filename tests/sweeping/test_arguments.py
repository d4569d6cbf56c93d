"""Bad arguments name their cause before anything compiles."""

import numpy as np
import optax
import pytest

import sgdjax as sj
from tests.support.replay import N, arrays, compilations, small_problem

USUAL = dict(batch_size=4, learning_rate=0.1, seeds=2, epochs=1, metrics=["loss"])
X, y = arrays()


def needs_a_concrete_value(learning_rate, decay):
    return optax.sgd(learning_rate, momentum=decay if decay > 0 else None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(batch_size=41), "batch_size 41 is larger than the data, which has 40 rows"),
        (dict(batch_size=[1, 2.5]), "batch_size must be a whole number.*2.5"),
        (dict(batch_size=None), "Give batch_size"),
        (dict(batch_size=[]), "batch_size is empty"),
        (dict(batch_size=[4, 4]), "holds 4 more than once"),
        (dict(batch_size="optimal"), "needs a tolerance"),
        (dict(sampler=sj.samplers.full), "draws batches of 40, but batch_size is 4"),
        (dict(sampler="nice"), "must be an sj.samplers.Sampler"),
        (dict(learning_rate=[0.1, -1]), "learning_rate must be a positive.*-1"),
        (dict(learning_rate=np.nan), "learning_rate must be a positive.*nan"),
        (dict(learning_rate="fast"), "'theory' or 'switching', but got 'fast'"),
        (dict(learning_rate=[0.1, "theory"]), "sj.compare"),
        (dict(learning_rate="theory", optimizer=optax.adam), "plain SGD only"),
        (dict(learning_rate="theory", sampler=sj.samplers.shuffle), "does not apply"),
        (dict(optimizer=optax.sgd(0.1)), "already built"),
        (dict(optimizer=optax.polyak_sgd), "has no learning_rate.*max_learning_rate"),
        (dict(optimizer="adam"), "optimizer must be an Optax transform"),
        (dict(optimizer=sj.optim.adam, hyperparameters={"b1": [0.9, 9.9]}), "b1.*9.9"),
        (dict(hyperparameters={"b1": 0.9}), "does not take these settings.*b1"),
        (dict(hyperparameters={"seed": [1]}), "'seed' cannot be a hyperparameter"),
        (dict(optimizer=needs_a_concrete_value, hyperparameters={"decay": 0.5}), "concrete"),
        (dict(schedule=optax.constant_schedule(1.0)), "must map the number of steps"),
        (dict(estimator="saga"), "estimator must be"),
        (dict(seeds=0), "seeds must be a whole number of at least 1"),
        (dict(seeds=range(10**10)), "seeds can be at most 100,000,000"),
        (dict(seeds=range(10**30)), "seeds can be at most 100,000,000"),
        (dict(seeds=range(10**9)), "seeds can be at most 100,000,000"),
        (dict(records=range(10**10)), "records can be at most 1,000,000"),
        (dict(batch_size=range(1, 10**10)), "batch_size can be at most 1,000,000"),
        (dict(passes=2), "one of epochs, steps and passes"),
        (dict(dtype="float16"), "dtype must be 'float32' or 'float64'"),
        (dict(seeds=[1, -1]), "A seed must be.*-1"),
        (dict(seeds=[2**32]), r"below 2\*\*32"),
        (dict(seeds=10**6, records=10**6), r"results of 1,000,000 runs need [\d,.]+ GB"),
        (dict(hyperparameters=dict.fromkeys("abcd", np.arange(1000.0))), "2,000,000,000,000 runs"),
        (dict(hyperparameters={"params": [1, 2]}), "'params' cannot be a hyperparameter"),
        (dict(hyperparameters={"loss": [1, 2]}), "both a metric and a hyperparameter"),
        (dict(epochs=None), "one of epochs, steps and passes"),
        (dict(steps=5), "one of epochs, steps and passes"),
        (dict(epochs=1e9), "10,000,000,000 steps, and the limit is"),
        (dict(records=[0.5, 2]), "records holds 2, past the end at 1 epochs"),
        (dict(spacing="even"), "'linear' or 'log'"),
        (dict(metrics=["los"]), "no metric 'los'"),
        (dict(metrics=["test_loss"]), "pass test="),
        (dict(metrics=[lambda w: w[0]]), "Name each metric"),
        (dict(metrics={"all": lambda w: w}), "must give one number"),
        (dict(metrics={"step": lambda w: w[0]}), "cannot name a metric"),
        (dict(test=sj.problems.logistic(X[:, :2], y)), "does not fit"),
        (dict(test=sj.problems.logistic(X, y + 5)), "other classes"),
        (dict(tolerance=0), "tolerance must be a positive"),
        (dict(layout="gpu"), "'cpu' or 'accelerator'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with compilations() as compiled, pytest.raises(ValueError, match=message):
        sj.sweep(small_problem(), **{**USUAL, **change})
    assert not compiled


def test_a_dense_hessian_of_a_million_parameters_is_refused():
    problem = sj.problems.from_function(lambda x: x @ x, np.zeros(10**6))
    with pytest.raises(ValueError, match=r"4,000\.0 GB.*dense=False"):
        sj.sweep(problem, optimizer=sj.optim.newton(dense=True), seeds=1, steps=1)


def test_regression_has_no_accuracy():
    with pytest.raises(ValueError, match="no accuracy"):
        sj.sweep(small_problem("ridge"), **{**USUAL, "metrics": ["accuracy"]})


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "methods must be a dict"),
        ({"good": {}, "bad": dict(batch_size=N + 1)}, "Method 'bad': batch_size 41"),
        ({"good": {}, "bad": dict(lr=0.1)}, "Method 'bad'.*'lr'"),
        ({"good": {}, "bad": dict(memory=100)}, "Method 'bad'.*One run needs"),
        ({" ": {}}, "not blank"),
        ({"own": dict(seeds=3)}, "same seeds"),
    ],
)
def test_a_comparison_checks_every_method_before_it_runs_one(methods, message):
    fractions = []
    with pytest.raises(ValueError, match=message):
        sj.compare(small_problem(), methods, **USUAL, progress=fractions.append)
    assert not fractions
