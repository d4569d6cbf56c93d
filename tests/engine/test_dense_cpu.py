"""What the dense CPU backend takes, and each of the shapes that it can choose."""

import dataclasses
import functools

import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.engine import dispatch
from sgdjax.engine.backends.chunks import Chunking
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.engine.backends.dense_estimators import DenseRefreshing, DenseSaga
from sgdjax.engine.backends.general import General
from sgdjax.engine.devices import Devices
from sgdjax.engine.workload import Workload
from tests.support.backends import (
    RATES,
    ROWS,
    assert_takes_the_public_steps,
    clipped,
    job_of,
    prefer,
    problem_of,
)

assert_right = functools.partial(assert_takes_the_public_steps, layout="cpu")

UNPACKED = dict(stays_packed=False)


def chosen(problem, optimizer=sj.optim.sgd, **parts):
    job, problem = job_of(problem, optimizer, **parts), problem.on_device()
    return DenseCpu.choose(problem, job, Workload.of(problem, job, 2), Devices.current("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("loss, classes", [("logistic", 2), ("softmax", 4)])
@pytest.mark.parametrize(
    "shape",
    [
        dict(width=32, chunking=Chunking(4, False)),
        dict(width=12, chunking=Chunking(10, False, True), gathers_block=True, **UNPACKED),
        dict(width=48, chunking=Chunking(16, True), gathers_block=True),
        dict(width=32, chunking=Chunking(3, True), **UNPACKED),
    ],
)
def test_every_shape_takes_the_same_steps(monkeypatch, shape, loss, classes):
    seen = prefer(monkeypatch, DenseCpu, **shape)
    weights = np.arange(1, ROWS + 1)
    problem = problem_of(loss, 11, classes, l1=0.01, intercept=True, sample_weight=weights)
    sampler = sj.samplers.replacement(ROWS, 10, importance=np.sqrt(weights))
    assert_right(problem, sj.optim.adam, sampler)
    assert [one.stays_packed for one in seen] == [shape.get("stays_packed", True)]


@pytest.mark.parametrize(
    "optimizer, stays_packed",
    [
        (sj.optim.sgd, True),
        (functools.partial(sj.optim.momentum, rho=0.5), True),
        (optax.adam, True),
        (optax.adamw, True),
        (clipped, False),
        (sj.optim.polyak, False),
        (optax.adafactor, False),
    ],
)
def test_packing_follows_from_what_a_rule_does(optimizer, stays_packed):
    backend = chosen(problem_of("softmax", classes=3, intercept=True), optimizer)
    assert backend.stays_packed == stays_packed


@pytest.mark.parametrize(
    "parts",
    [
        dict(optimizer=sj.optim.lbfgs),
        dict(estimator=sj.estimators.saga),
        dict(sampler=sj.samplers.full(ROWS)),
    ],
)
def test_it_declines_what_it_would_not_speed_up(parts):
    assert chosen(problem_of("ridge"), **parts) is None


@pytest.mark.slow
@pytest.mark.parametrize("rates", [[0.01], [0.01, 0.02]])
def test_whole_numbers_stored_as_bytes_take_the_same_steps(monkeypatch, rates):
    seen = prefer(monkeypatch, DenseCpu)
    X = np.random.default_rng(0).integers(-3, 4, (9000, 60))
    problem = sj.problems.logistic(X, X[:, 0] > 0)
    assert_right(problem, sj.optim.sgd, sj.samplers.nice(9000, 5), rates)
    assert problem.on_device().X.dtype == np.int8
    assert seen[0].gathers_block


@pytest.mark.parametrize("by_matrices", [False, True])
def test_a_diverging_run_leaves_its_neighbours_alone(monkeypatch, by_matrices):
    prefer(monkeypatch, DenseCpu, chunking=Chunking(7, by_matrices))
    sampler = sj.samplers.nice(ROWS, 13)
    result = assert_right(problem_of("ridge"), sj.optim.sgd, sampler, [1e30, *RATES])
    assert not np.isfinite(result["params"].sel(learning_rate=1e30)).any()


@pytest.mark.slow
@pytest.mark.parametrize("chunking", [Chunking(4, False, True), Chunking(16, True)])
@pytest.mark.parametrize(
    "backend, estimator",
    [(DenseSaga, sj.estimators.saga), (DenseRefreshing, lambda: sj.estimators.sarah(0.3))],
)
def test_so_does_every_shape_with_an_estimator(monkeypatch, backend, estimator, chunking):
    seen = prefer(monkeypatch, backend, chunking=chunking, gathers_block=True)
    problem = problem_of("softmax", classes=3, intercept=True)
    assert_right(problem, sj.optim.momentum, sj.samplers.nice(ROWS, 10), estimator=estimator)
    assert seen


@pytest.mark.parametrize("sampler", [sj.samplers.shuffle, sj.samplers.nice])
@pytest.mark.parametrize(
    "backend, estimator, optimizer, loss, classes",
    [
        (DenseSaga, sj.estimators.saga, sj.optim.sgd, "logistic", 2),
        (DenseSaga, sj.estimators.saga, sj.optim.momentum, "softmax", 3),
        (DenseCpu, sj.estimators.minibatch, sj.optim.adam, "softmax", 3),
        (DenseCpu, sj.estimators.minibatch, sj.optim.polyak, "ridge", 0),
        (DenseRefreshing, lambda: sj.estimators.svrg(0.1), sj.optim.sgd, "logistic", 2),
    ],
)
@pytest.mark.slow
def test_one_loop_takes_the_steps_of_every_batch_size(
    monkeypatch, backend, estimator, optimizer, loss, classes, sampler
):
    """Most of these batches span epochs now and then, and the long runs fill several blocks."""
    problem = problem_of(loss, classes=classes)
    settings = dict(optimizer=optimizer, sampler=sampler, estimator=estimator, learning_rate=RATES)
    settings |= dict(batch_size=[1, 3, 8, 13, 67, ROWS], seeds=3, steps=150, records=4)
    seen = prefer(monkeypatch, backend)
    ours = sj.sweep(problem, metrics=["loss"], layout="cpu", **settings)
    assert (len(set(seen)) == 1) == (optimizer is not sj.optim.polyak)
    monkeypatch.setattr(dispatch, "BACKENDS", [General])
    reference = sj.sweep(problem, metrics=["loss"], layout="cpu", **settings)
    for name in ("loss", "params"):
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-3, atol=1e-4)
    np.testing.assert_array_equal(ours["gradient_evaluations"], reference["gradient_evaluations"])


@pytest.mark.parametrize("batch_size", [[1, 4], [1]])
def test_padding_does_not_spoil_an_infinite_gradient_that_a_rule_clips(monkeypatch, batch_size):
    X = np.full((30, 3), 10.0)
    problem = sj.problems.poisson(X, np.ones(30), l2=0, init=np.full(3, 4.0))
    seen, rule = prefer(monkeypatch, DenseCpu), optax.chain(optax.clip(1.0), optax.sgd(0.5))
    runs = dict(seeds=1, steps=6, records=1, metrics=[], dtype="float32", layout="cpu")
    result = sj.sweep(problem, optimizer=rule, batch_size=batch_size, **runs)
    assert seen[0].stays_packed
    np.testing.assert_array_equal(result["params"], 1)


@pytest.mark.parametrize(
    "capacity, records, is_shared", [(4, 3, True), (2048, 3, False), (4, 10**5, False)]
)
def test_a_loop_is_shared_only_if_its_blocks_suit_the_job(capacity, records, is_shared):
    problem = problem_of("ridge")
    job = job_of(problem, sampler=sj.samplers.nice(ROWS, 4, capacity=capacity))
    job = dataclasses.replace(job, stops=np.arange(records), has_other_sizes=True)
    backend = DenseCpu.choose(problem, job, Workload.of(problem, job, 2), Devices.current("cpu"))
    assert backend.takes_any_size == is_shared
