"""However the runs are cut up, their results are the same."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import devices, dispatch, task
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.engine.backends.general import General
from sgdjax.engine.devices import Devices
from sgdjax.engine.jobs import NOT_STARTED, JobResults
from sgdjax.engine.metrics import Metrics
from sgdjax.engine.workload import Workload
from tests.support.backends import assert_takes_the_public_steps, job_of, problem_of
from tests.support.replay import small_problem

SETTINGS = dict(batch_size=[1, 3, 8], learning_rate=[0.05, 0.1, 0.2], seeds=5, epochs=2, records=7)


@functools.cache
def on_cpu_path(sampler=sj.samplers.nice):
    return sj.sweep(small_problem(), sampler=sampler, layout="cpu", **SETTINGS)


@pytest.fixture
def tasks(monkeypatch):
    seen, run = [], task.Task.run
    monkeypatch.setattr(task.Task, "run", lambda self: (seen.append(self), run(self)))
    return seen


def assert_same(result, expected):
    xr.testing.assert_allclose(result, expected, rtol=1e-5, atol=2e-6)
    xr.testing.assert_equal(result["gradient_evaluations"], expected["gradient_evaluations"])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [sj.samplers.nice, sj.samplers.independent])
def test_the_accelerator_path_joins_batch_sizes_and_agrees(sampler, tasks, monkeypatch):
    monkeypatch.setattr(dispatch, "BACKENDS", [General])
    result = sj.sweep(small_problem(), sampler=sampler, layout="accelerator", **SETTINGS)
    assert [len(one.stack.results) for one in tasks] == [3]
    assert_same(result, on_cpu_path(sampler))


@pytest.mark.slow
def test_a_small_memory_budget_splits_seeds_and_points(tasks, monkeypatch):
    monkeypatch.setattr(devices, "core_count", lambda: 2)
    result = sj.sweep(small_problem(), layout="cpu", memory=4000, **{**SETTINGS, "batch_size": [8]})
    assert len(tasks) == 5
    assert tasks[0].stack.backend.tiling.points < 3
    assert_same(result, on_cpu_path().sel(batch_size=[8]))


def test_short_segments_change_no_bit(monkeypatch):
    expected = on_cpu_path()
    monkeypatch.setattr(task, "first_length", lambda *_: 1)
    monkeypatch.setattr(task, "next_length", lambda _, steps, __: steps % 5 + 1)
    xr.testing.assert_identical(sj.sweep(small_problem(), layout="cpu", **SETTINGS), expected)


@pytest.mark.parametrize(
    ("problem", "optimizer"),
    [
        (sj.problems.from_function(lambda w: w @ w, [1.0]), sj.optim.sgd),
        (small_problem(), sj.optim.random_search),
    ],
)
def test_steps_of_unknown_cost_are_timed_before_a_long_segment(problem, optimizer, monkeypatch):
    timed = []
    monkeypatch.setattr(task, "next_length", lambda _, taken, __: timed.append(taken) or 1000)
    settings = dict(batch_size=1, learning_rate=0.1, seeds=1, steps=50, records=1, metrics=[])
    sj.sweep(problem, optimizer=optimizer, layout="cpu", **settings)
    assert timed == [1, 49]


def test_a_budget_too_small_for_one_run_is_refused():
    with pytest.raises(ValueError, match=r"One run needs about .* memory="):
        sj.sweep(small_problem(), memory=100, **SETTINGS)


def workload_of(width, capacity, seeds, points, steps):
    sizes = width + 1, 4, width, 2 * width, 0, False, True, True, 0, False
    return Workload(*sizes, capacity, seeds, points, steps, records=51, repeats=1)


def test_batch_size_1_is_not_padded_to_2048_on_an_accelerator():
    problem, card = small_problem(), Devices.current("accelerator", 4e10)
    workload = workload_of(123, 2, 256, 8, 32561)._replace(jobs=2)
    backend = General.choose(problem, job_of(problem), workload, card)
    assert backend.can_stack(problem, workload, card)
    assert not backend.can_stack(problem, workload._replace(capacity=2048), card)


def test_every_tiling_fits_its_memory():
    random, problem, count = np.random.default_rng(0), small_problem(), 0
    job = job_of(problem)
    for _ in range(2000):
        workload = workload_of(*(int(x) for x in np.exp(random.uniform(0, 9, 5))))
        on = Devices.current(random.choice(["cpu", "accelerator"]), 10 ** random.uniform(7, 11))
        if workload.needed(1, 1) <= on.budget:
            count += 1
            tiling = General.choose(problem, job, workload, on).tiling
            assert min(dataclasses.astuple(tiling)[:5]) >= 1
            held = tiling.seeds_per_task * workload.held(tiling.snapshots)
            assert held + tiling.seeds * workload.touched(tiling.points) <= on.budget
    assert count > 1000


@pytest.mark.parametrize("layout", ["cpu", "accelerator"])
def test_each_run_can_stop_at_its_own_step_and_go_on_later(layout):
    problem = small_problem()
    whole, staged = (
        JobResults.blank(job_of(problem), 2, keep_params=True, keep_carry=True) for _ in "ab"
    )

    def run(results):
        metrics = Metrics(None, None, ("loss",))
        list(dispatch.run(problem, {results: metrics}, Devices.current(layout)))

    run(whole)
    staged.end[:] = [[3, 8, NOT_STARTED], [3, 4, 0]]
    run(staged)
    np.testing.assert_array_equal(staged.step, staged.end)
    np.testing.assert_array_equal(staged.work, 4 * np.maximum(staged.end, 0))
    staged.end[:] = 8
    run(staged)
    for found, expected in zip(staged.arrays, whole.arrays, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_backend_that_fails_to_compile_hands_over_to_the_next(monkeypatch):
    class Broken(General):
        def run_block(self, *arguments):
            raise NotImplementedError("no such instruction")

    expected = on_cpu_path()
    monkeypatch.setattr(dispatch, "BACKENDS", [Broken, General])
    with pytest.warns(UserWarning, match="Broken backend failed.*no such instruction"):
        assert_same(sj.sweep(small_problem(), layout="cpu", **SETTINGS), expected)


def test_an_option_that_xla_rejects_is_left_out(monkeypatch):
    class Outdated(General):
        def compiler_options(self, devices):
            return {**super().compiler_options(devices), "xla_option_that_is_gone": True}

    expected = on_cpu_path().sel(batch_size=[8])
    monkeypatch.setattr(dispatch, "BACKENDS", [Outdated])
    assert_same(
        sj.sweep(small_problem(), layout="cpu", **{**SETTINGS, "batch_size": [8]}), expected
    )


@pytest.mark.slow
def test_a_model_that_mixes_examples_is_measured_without_padding():
    def loss(params, state, batch, key, train):
        return (params * (batch - batch.mean())) ** 2, state

    data = np.arange(100.0)
    # `from_model` would refuse this loss, but a problem of the user's own class is not checked.
    problem = sj.problems.ModelProblem(data, (1.0, None), loss, None, None)
    result = sj.sweep(problem, batch_size=4, learning_rate=1e-5, seeds=1, steps=1, metrics=["loss"])
    np.testing.assert_allclose(result["loss"].isel(record=0), data.var(), rtol=1e-6)


def test_hosts_meet_before_the_runs_so_that_a_late_finish_cannot_time_out(tasks, monkeypatch):
    started = []
    monkeypatch.setattr(dispatch, "wait_for_other_hosts", lambda: started.append(len(tasks)))
    sj.sweep(small_problem(), layout="cpu", **SETTINGS)
    assert started == [0] and tasks


def test_jobs_with_other_settings_do_not_share_a_loop():
    problem = small_problem()
    usual = job_of(problem, sj.optim.momentum)
    other = dataclasses.replace(usual, points={**usual.points, "rho": np.zeros(3)})
    card, metrics = Devices.current("accelerator"), Metrics(None, None, ())
    for jobs, count in [((usual, usual), 1), ((usual, other), 2)]:
        runs = {JobResults.blank(job, 1): metrics for job in jobs}
        assert len(dispatch.stacks_for(problem, runs, card, [General])) == count


@pytest.mark.slow
def test_the_cores_share_the_step_sizes_of_a_lone_seed(tasks, monkeypatch):
    expected = on_cpu_path().sel(batch_size=[8], seed=[0])
    monkeypatch.setattr(devices, "core_count", lambda: 2)
    monkeypatch.setattr(dispatch, "BACKENDS", [DenseCpu, General])
    tasks.clear()
    result = sj.sweep(small_problem(), layout="cpu", **{**SETTINGS, "batch_size": [8], "seeds": 1})
    assert sorted(len(one.points) for one in tasks) == [1, 2]
    assert_same(result, expected)


@pytest.mark.parametrize(
    "optimizer, init, is_random",
    [
        (sj.optim.sgd, None, False),
        (lambda learning_rate: optax.noisy_sgd(learning_rate, key=0), None, True),
        (sj.optim.sgd, lambda key: jax.random.normal(key, (11,)), True),
    ],
)
def test_one_seed_stands_for_all_only_if_nothing_is_random(monkeypatch, optimizer, init, is_random):
    problem, seeds, stacks_for = problem_of("ridge", init=init), [], dispatch.stacks_for

    def watching(problem, runs, *others):
        seeds.extend(len(one.job.seeds) for one in runs)
        return stacks_for(problem, runs, *others)

    monkeypatch.setattr(dispatch, "stacks_for", watching)
    result = assert_takes_the_public_steps(problem, optimizer, sj.samplers.full(problem.n))
    assert seeds == [3 if is_random else 1]
    assert (result["params"].std("seed") > 1e-4).any() == is_random


def test_a_random_state_at_the_start_alone_keeps_the_seeds_apart():
    def loss(params, state, batch, key, train):
        return (batch @ params - (0 if train else state)) ** 2, batch.mean() if train else state

    def start(key):
        return (np.zeros(3), jax.random.normal(key, ()))

    problem = sj.problems.from_model(loss, np.ones((8, 3)), start)
    runs = dict(sampler=sj.samplers.full, learning_rate=0.1, seeds=3, steps=1, records=1)
    assert len(np.unique(sj.sweep(problem, **runs)["loss"].isel(record=0))) == 3
