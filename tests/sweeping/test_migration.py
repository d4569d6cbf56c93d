"""Checkpoints that version 0.1.0 wrote, for the problem and the settings below.

The archive holds a `finished` comparison of `METHODS` with its result; each method `interrupted`
at step 18 of 40; a `momentum` sweep; one at the `theory`'s step sizes; and a grid `lengthened`
from 1 epoch with 2 records, with its result.
"""

import functools
import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.sweeping import precision
from tests.support.checkpoints import USUAL, refused, steps_taken, sweep

X, Y = np.arange(40 * 5).reshape(40, 5) % 7 / 4, np.arange(40) % 3 == 0
PROBLEM = sj.problems.logistic(X, Y, l2=0.125)
SETTINGS = {**USUAL, "batch_size": 4, "optimizer": sj.optim.sgd, "problem": PROBLEM}
METHODS = {
    "SGD": {},
    "Adam": dict(optimizer=sj.optim.adam),
    "SAGA": dict(estimator=sj.estimators.saga),
    "SVRG": dict(estimator=sj.estimators.svrg),
}
AS_RELEASED = METHODS | {"SVRG": dict(estimator=sj.estimators.svrg(seed=0))}


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("checkpoints-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same_runs(result, released):
    for name in ("loss", "squared_distance", "gradient_evaluations", "params", "step"):
        np.testing.assert_array_equal(result[name], released[name])


@pytest.mark.slow
def test_a_finished_comparison_opens_whole(old):
    released = sj.results.load(old / "finished.nc")
    for is_replayed in (True, False):
        with steps_taken() as taken:
            results = sj.compare(methods=METHODS, checkpoint=old / "finished", **SETTINGS)
        assert bool(taken) == is_replayed
        for name in METHODS:
            assert_same_runs(results[name], released[name])
            assert ("refresh steps" in results[name].attrs["notes"]) == (name == "SVRG")


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("state", "step"), [("finished", 40), ("interrupted", 18)])
def test_a_sweep_resumes_and_extends(old, name, state, step):
    folder, settings = old / state / name, SETTINGS | METHODS[name]
    with steps_taken() as taken:
        sweep(folder, **settings)
    # The six runs are replayed with their twins, and then finished.
    assert sum(taken) == 12 * step + 6 * (40 - step)

    more = dict(seeds=4, learning_rate=[0.1, 0.2, 0.3], epochs=8, records=8)
    with steps_taken() as taken:
        longer = sweep(folder, **settings | more)
    assert sum(taken) == 12 * 80 - 6 * 40
    xr.testing.assert_allclose(longer, sweep(**SETTINGS | AS_RELEASED[name] | more), atol=1e-5)
    assert len(list(folder.glob("runs-*"))) == 1


@pytest.mark.slow
def test_several_batch_sizes_are_lengthened_at_once(old):
    longer = sweep(old / "momentum", PROBLEM, epochs=8, records=8)
    xr.testing.assert_allclose(longer, sweep(None, PROBLEM, epochs=8, records=8), atol=1e-5)


@pytest.mark.slow
def test_the_theorys_step_sizes_take_another_batch_size(old):
    settings = SETTINGS | dict(learning_rate="theory", batch_size=[2, 4, 8])
    xr.testing.assert_allclose(sweep(old / "theory", **settings), sweep(**settings), atol=1e-5)


@pytest.mark.slow
def test_a_lengthened_grid_keeps_its_earlier_records(old):
    own = {"nesterov": [False, True], "momentum": [0.5, 0.9]}
    grid = functools.partial(sweep, problem=PROBLEM, optimizer=optax.sgd, hyperparameters=own)
    assert_same_runs(grid(old / "lengthened"), sj.results.load(old / "lengthened.nc"))
    wider = grid(old / "lengthened", batch_size=[2, 4, 40])
    xr.testing.assert_allclose(
        wider, grid(batch_size=[2, 4, 40], records=[0.5, 1, 2, 3]), atol=1e-5
    )


@pytest.mark.parametrize("state", ["finished", "interrupted"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(optimizer=optax.sign_sgd), "optimizer is sgd, not sign_sgd"),
        (dict(optimizer=sj.optim.adam), "optimizer"),
        (dict(sampler=sj.samplers.shuffle), "sampler is nice"),
        (dict(problem=sj.problems.logistic(X, Y, l2=0.126)), "its (loss|runs)"),
        (
            dict(problem=sj.problems.logistic(X, np.append(Y[:-1], False), l2=0.125)),
            "its (loss|runs)",
        ),
        (dict(problem=sj.problems.logistic(X[:, 1:], Y, l2=0.125)), "5 parameters, not 4"),
        (dict(metrics=["loss"]), "metrics"),
    ],
)
def test_another_sweep_is_refused(old, state, change, message):
    with refused(old, message):
        sweep(old / state / "SGD", **SETTINGS | change)


def test_finished_runs_cannot_be_dropped_but_a_stopped_length_can(old):
    with refused(old, "can only be lengthened"):
        sweep(old / "finished/SGD", **SETTINGS | dict(epochs=1))
    shorter = sweep(old / "interrupted/SGD", **SETTINGS | dict(epochs=1))
    xr.testing.assert_allclose(shorter, sweep(**SETTINGS | dict(epochs=1)), atol=1e-5)


@pytest.mark.slow
def test_a_migration_that_is_killed_at_any_point_loses_nothing(old):
    folder, copies = old / "momentum", []

    def after_a_copy(change):
        def changed(path, *arguments, **options):
            copies.append(shutil.copytree(folder, old / f"killed-{len(copies)}"))
            return change(path, *arguments, **options)

        return changed

    changes = {name: after_a_copy(getattr(Path, name)) for name in ("replace", "unlink")}
    with mock.patch.multiple(Path, **changes):
        whole = sweep(folder, PROBLEM)
    versions = [json.loads((copy / "sweep.json").read_text())["format_version"] for copy in copies]
    assert set(versions) == {1, 2}
    for copy, version in zip(copies, versions, strict=True):
        with steps_taken() as taken:
            xr.testing.assert_identical(sweep(copy, PROBLEM), whole)
        # Nothing runs but the replay.
        assert sum(taken) == (12 * 44 if version == 1 else 0)
        assert len(list(copy.glob("runs-*"))) == 2


def test_a_sweep_keeps_its_float(old):
    for _ in ("format 1", "format 2"):
        with mock.patch.object(precision, "needs_float64", return_value=True):
            result = sweep(old / "finished/SGD", **SETTINGS)
        assert result.attrs["dtype"] == "float32"
        assert "continues in float32" in result.attrs["notes"]


def test_the_optimum_of_another_problem_is_refused(old):
    path = old / "finished/SGD/optimum.npz"
    with np.load(path) as file:
        params, loss, note = file.values()
    np.savez(path, params, loss - 0.01, note)
    with refused(old, "another problem's optimum"):
        sweep(path.parent, **SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "SAGA"])
def test_a_sweep_with_l1_goes_on_with_subgradient_steps(tmp_path, name):
    """In this archive SGD has finished, and SAGA was interrupted at step 12 of 40."""
    with tarfile.open(Path(__file__).with_name("l1-checkpoints-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    problem = sj.problems.logistic(X, Y, l2=0.125, l1=0.03125)
    folder, settings = tmp_path / "l1" / name, SETTINGS | METHODS[name] | dict(problem=problem)
    resumed, released = sweep(folder, **settings), sj.results.load(folder.with_suffix(".nc"))
    for variable in "loss", "params":
        np.testing.assert_allclose(resumed[variable], released[variable], atol=1e-6)

    settings |= dict(seeds=4, epochs=8, records=8)
    longer = sweep(folder, **settings)
    fresh = sweep(**settings | dict(optimizer=sj.optim.subgradient))
    xr.testing.assert_allclose(longer, fresh, atol=1e-5)
    assert longer.attrs["step_kind"] == "subgradient" and "0.1.0" in longer.attrs["notes"]
