"""Lazy steps on sparse rows give the iterates of the general step."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.engine.backends.general import General
from sgdjax.engine.backends.sparse_cpu import SparseCpu
from sgdjax.engine.devices import Devices
from tests.support.backends import job_of, prefer, stack_of

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a backend for CPUs")
ROWS, FEATURES = 60, 900


def problem_of(loss="logistic", classes=2, **options):
    """Rows of 0 to 12 entries, among which a few features are common and many are rare."""
    random = np.random.default_rng(0)
    rows = np.repeat(np.arange(ROWS), random.integers(13, size=ROWS))
    columns = (FEATURES * random.random(len(rows)) ** 4).astype(int)
    values = random.normal(size=len(rows)) / 2
    X = scipy.sparse.csr_array((values, (rows, columns)), (ROWS, FEATURES))
    y = random.normal(size=ROWS) if loss == "ridge" else np.arange(ROWS) % classes
    start = random.normal(size=(FEATURES + options.get("intercept", 0), classes)) / 10
    options = {"l2": 0.01, "init": start if classes > 2 else start[:, 0]} | options
    return getattr(sj.problems, loss)(X, y, **options)


def assert_same_iterates(monkeypatch, problem, tolerance=1e-9, **settings):
    usual = dict(learning_rate=[0.03, 0.3, 1.0], seeds=2, steps=700, records=3, dtype="float64")
    settings = usual | {"batch_size": 1, "metrics": ["loss"]} | settings
    seen = prefer(monkeypatch, SparseCpu)
    lazy = sj.sweep(problem, **settings)
    assert seen
    prefer(monkeypatch, General)
    general = sj.sweep(problem, **settings)
    for name in ("params", "loss", "gradient_evaluations"):
        np.testing.assert_allclose(lazy[name], general[name], rtol=tolerance, atol=tolerance)
    return lazy["params"].values, general["params"].values


@pytest.mark.slow
@pytest.mark.parametrize("is_averaged", [False, True])
@pytest.mark.parametrize("l1", [0, 0.002])
@pytest.mark.parametrize("estimator", [sj.estimators.minibatch, sj.estimators.saga])
def test_each_way_to_fall_behind(monkeypatch, estimator, l1, is_averaged):
    optimizer = sj.optim.averaged(sj.optim.sgd, start=50) if is_averaged else sj.optim.sgd
    lazy, general = assert_same_iterates(
        monkeypatch,
        problem_of(l1=l1, intercept=True),
        optimizer=optimizer,
        estimator=estimator,
        schedule=sj.schedules.inverse_sqrt,
    )
    if l1 and not is_averaged:
        assert np.array_equal(lazy == 0, general == 0) and (lazy == 0).any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_problems_and_samplers(monkeypatch, seed):
    random = np.random.default_rng(seed)
    loss, classes = [("ridge", 2), ("softmax", 3), ("svm", 7)][seed % 3]
    scores = random.uniform(1, 3, ROWS)
    sampler = [sj.samplers.replacement, sj.samplers.independent][seed // 3]
    problem = problem_of(
        loss, classes, l1=random.choice([0, 0.001]), intercept=seed % 4 == 1, sample_weight=scores
    )
    assert_same_iterates(
        monkeypatch,
        problem,
        optimizer=[optax.sgd, sj.optim.averaged(sj.optim.sgd, decay=0.9)][seed in (1, 2)],
        estimator=[sj.estimators.saga, sj.estimators.minibatch][seed % 2],
        sampler=functools.partial(sampler, importance=scores),
        batch_size=int(random.integers(2, 30)),
        learning_rate=[0.02, 0.1, 0.2],
        steps=200,
    )


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [sj.estimators.minibatch, sj.estimators.saga])
def test_step_sizes_that_shrink_the_scale_to_nothing_or_flip_it(monkeypatch, estimator):
    problem = problem_of(l2=10.0, l1=0.002, intercept=True)
    settings = dict(optimizer=sj.optim.averaged(sj.optim.sgd), estimator=estimator)
    for rates in ([0.001, 0.05, 0.09], [0.05, 0.1, 0.15]):
        assert_same_iterates(monkeypatch, problem, learning_rate=rates, **settings)


@pytest.mark.slow
def test_a_million_steps_in_float32(monkeypatch):
    problem, settings = problem_of(l2=1e-3, l1=1e-4), dict(seeds=1, steps=10**6, learning_rate=0.05)
    optimizer = sj.optim.averaged(sj.optim.sgd, decay=0.999)
    assert_same_iterates(
        monkeypatch, problem, 2e-4, optimizer=optimizer, dtype="float32", **settings
    )


def test_a_diverging_run_leaves_its_neighbour_alone(monkeypatch):
    settings = dict(batch_size=1, seeds=1, steps=300, records=2, metrics=["loss"])
    both = sj.sweep(problem_of("ridge"), learning_rate=[0.1, 1e30], **settings)["params"]
    alone = sj.sweep(problem_of("ridge"), learning_rate=[0.1], **settings)["params"]
    assert not np.isfinite(both.sel(learning_rate=1e30)).all()
    np.testing.assert_allclose(both.sel(learning_rate=[0.1]), alone, atol=1e-5)


@pytest.mark.slow
def test_a_checkpoint_goes_on_under_the_other_backend(monkeypatch, tmp_path):
    settings = dict(optimizer=sj.optim.averaged(sj.optim.sgd), estimator=sj.estimators.saga)
    settings |= dict(
        batch_size=2, learning_rate=[0.1, 0.3], seeds=2, metrics=["loss"], dtype="float64"
    )
    problem = problem_of("softmax", 3)
    sj.sweep(problem, steps=50, records=1, checkpoint=tmp_path, **settings)
    prefer(monkeypatch, General)
    resumed = sj.sweep(problem, steps=100, records=2, checkpoint=tmp_path, **settings)
    whole = sj.sweep(problem, steps=100, records=2, **settings)
    np.testing.assert_allclose(resumed["params"], whole["params"], atol=1e-10)


def by_last_norm(learning_rate):
    def update(gradient, norm, params):
        return -learning_rate / (1 + norm) * gradient, jnp.linalg.norm(params)

    return optax.GradientTransformation(lambda _: jnp.zeros(()), update)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes, settings",
    [
        ({}, {"optimizer": sj.optim.momentum}),
        ({}, {"optimizer": sj.optim.polyak}),
        ({}, {"optimizer": by_last_norm}),
        ({}, {"estimator": sj.estimators.svrg}),
        ({"l1": 0.01}, {"optimizer": sj.optim.subgradient}),
        ({"nonconvex": 0.01}, {}),
        ({"l2": np.linspace(0, 1, FEATURES)}, {}),
    ],
)
def test_other_rules_and_regularisers_keep_the_general_step(monkeypatch, changes, settings):
    seen, problem = prefer(monkeypatch, SparseCpu), dataclasses.replace(problem_of(), **changes)
    sj.sweep(problem, batch_size=1, learning_rate=0.1, seeds=1, steps=1, metrics=[], **settings)
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize("batch_size, classes", [(1, 2), (4, 3)])
@pytest.mark.parametrize("estimator", [sj.estimators.minibatch, sj.estimators.saga])
def test_no_step_copies_an_array_of_all_features_or_rows(estimator, batch_size, classes):
    problem = problem_of("svm", classes, l1=0.01, intercept=classes > 2)
    job = job_of(problem, sj.optim.sgd, sj.samplers.nice(ROWS, batch_size), estimator)
    stack = stack_of(problem, job, SparseCpu, Devices.current())
    text = stack.advance.compile(*stack.loop_arguments()).call.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))

    def copies(name, loops):
        """The lengths of the arrays that are copied inside so many loops or more."""
        found = [0, *re.findall(r"= \w+\[(\d+)\S* copy\(", bodies[name])] if loops <= 0 else []
        for kind, inner in re.findall(r"(body|to_apply)=%([^ ,\n]+)", bodies[name]):
            found += copies(inner, loops - (kind == "body"))
        return found

    # The loops are over records, blocks, windows, pages and steps.
    inside_steps = copies(re.search(r"^ENTRY %(\S+)", text, re.M)[1], loops=5)
    assert max(map(int, inside_steps)) < ROWS
