import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.results.storage import write_atomically
from sgdjax.sweeping import grid
from tests.support.checkpoints import (
    contents,
    interrupt,
    refused,
    short_segments,
    steps_taken,
    sweep,
    under_another_optax,
)
from tests.support.replay import small_problem

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


def noisy_momentum(learning_rate):
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(learning_rate, momentum=0.5))


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_to_the_same_bits(tmp_path):
    settings = dict(optimizer=noisy_momentum, batch_size=4)

    def crash_midway(fraction):
        if fraction > 0.3:
            # A copy taken now is what a kill would leave.
            shutil.copytree(tmp_path / "interrupted", tmp_path / "killed")
            raise KeyboardInterrupt

    with short_segments(), pytest.raises(KeyboardInterrupt):
        sweep(tmp_path / "interrupted", progress=crash_midway, **settings)
    expected = sweep(**settings)
    for name in ("interrupted", "killed"):
        with steps_taken() as taken:
            xr.testing.assert_identical(sweep(tmp_path / name, **settings), expected)
        assert 0 < sum(taken) < 6 * 40


@pytest.mark.slow
def test_a_full_disk_loses_nothing_stored(tmp_path):
    first = sweep(tmp_path)
    before = contents(tmp_path)
    with mock.patch.object(os, "fsync", side_effect=DISK_FULL):
        xr.testing.assert_identical(sweep(tmp_path), first)
        with pytest.raises(OSError, match="No space"):
            sweep(tmp_path, epochs=5)
        with pytest.warns(UserWarning, match="No space"):
            unsaved = sweep(tmp_path, seeds=4)
    assert contents(tmp_path) == before
    xr.testing.assert_identical(unsaved, sweep(seeds=4))
    xr.testing.assert_identical(sweep(tmp_path, seeds=4), unsaved)


def test_an_exception_loses_no_finished_run(tmp_path):
    def fail_at_the_end(fraction):
        if fraction == 1:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        sweep(tmp_path, progress=fail_at_the_end)
    with steps_taken() as taken:
        sweep(tmp_path)
    assert not taken


def test_more_seeds_and_epochs_extend_a_sweep_without_redoing_any(tmp_path):
    with steps_taken() as taken:
        first = sweep(tmp_path)
        xr.testing.assert_identical(sweep(tmp_path), first)
        longer = sweep(tmp_path, seeds=[4, 0, 1, 2], epochs=6, records=4)
    assert sum(taken) == 8 * (60 + 6)
    assert longer["step"].values.tolist() == [[0, 10, 20, 30, 40, 45, 60], [0, 1, 2, 3, 4, 5, 6]]
    fresh = sweep(seeds=[4, 0, 1, 2], epochs=6, records=[1, 2, 3, 4, 4.5])
    xr.testing.assert_equal(longer, fresh)
    xr.testing.assert_identical(sweep(tmp_path, seeds=[4, 0, 1, 2], epochs=6, records=4), longer)
    assert len(list(tmp_path.glob("runs-*"))) == 2


@pytest.mark.slow
def test_every_axis_extends_without_redoing_any_run(tmp_path):
    def grid(sizes, rates, momentum, nesterov):
        own = {"momentum": momentum, "nesterov": nesterov}
        return dict(optimizer=optax.sgd, batch_size=sizes, learning_rate=rates, hyperparameters=own)

    wider = grid([8, 4], [0.03, 0.1, 0.2, 0.3], [0.9, 0.5], [True, False])
    with steps_taken() as taken:
        sweep(tmp_path, **grid(4, [0.3, 0.1], 0.5, False), seeds=2)
        extended = sweep(tmp_path, **wider)
    assert sum(taken) == 3 * 4 * 2 * 2 * (20 + 40)
    xr.testing.assert_allclose(extended, sweep(**wider), atol=1e-6)


def test_a_new_batch_size_gets_the_records_of_earlier_lengths(tmp_path):
    sweep(tmp_path, batch_size=40)
    sweep(tmp_path, batch_size=40, epochs=8)
    fresh = sweep(epochs=8, records=[1, 2, 3, 4, 6])
    xr.testing.assert_allclose(sweep(tmp_path, epochs=8), fresh, atol=1e-6)


def test_a_batch_size_with_no_step_to_add_repeats_its_last_record(tmp_path):
    sweep(tmp_path, epochs=0.5, records=1)
    longer = sweep(tmp_path, epochs=1, records=1)
    xr.testing.assert_equal(longer, sweep(epochs=1, records=[0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("mistake", [dict(epochs=20_000_000), dict(seeds=20_000)])
@pytest.mark.parametrize("lengths", [[20, 200], [200]])
def test_a_mistaken_call_blocks_nothing_and_loses_nothing(tmp_path, mistake, lengths):
    usual = dict(batch_size=4, epochs=20)
    for folder in ("mistaken", "clean"):
        sweep(tmp_path / folder, **usual)
    interrupt(tmp_path / "mistaken", **usual | mistake)
    (stopped,) = {x.name for x in tmp_path.glob("mistaken/runs-*")} - {
        x.name for x in tmp_path.glob("clean/runs-*")
    }
    for epochs in lengths:
        with steps_taken() as taken:
            result = sweep(tmp_path / "mistaken", batch_size=4, epochs=epochs)
        assert sum(taken) <= 6 * 10 * (epochs - 20)
        xr.testing.assert_identical(result, sweep(tmp_path / "clean", batch_size=4, epochs=epochs))
        if epochs == 20:
            assert (tmp_path / "mistaken" / stopped).exists()


def test_a_first_call_that_was_stopped_binds_only_the_method(tmp_path):
    interrupt(tmp_path, batch_size=4, epochs=20_000_000, seeds=5, learning_rate=[0.1, 7.0])
    with refused(tmp_path, "optimizer is momentum, not adam"):
        sweep(tmp_path, optimizer=sj.optim.adam)
    with refused(tmp_path, "it has batch_size 4"):
        sweep(tmp_path, batch_size=40)
    xr.testing.assert_allclose(sweep(tmp_path), sweep(), atol=1e-6)


def test_a_stopped_sweep_goes_on_after_a_shorter_one(tmp_path):
    sweep(tmp_path, batch_size=4)
    interrupt(tmp_path, batch_size=4, epochs=40)
    sweep(tmp_path, batch_size=4)
    with steps_taken() as taken:
        longer = sweep(tmp_path, batch_size=4, epochs=40)
    assert sum(taken) < 6 * 360
    xr.testing.assert_equal(
        longer, sweep(batch_size=4, epochs=40, records=[1, 2, 3, 4, 10, 20, 30])
    )


@pytest.mark.slow
def test_a_comparison_finishes_as_a_whole(tmp_path):
    def compare(seeds, **more):
        methods = {"SGD": {}, "Momentum": dict(optimizer=sj.optim.momentum)}
        shared = dict(batch_size=4, learning_rate=[0.1, 0.3], epochs=4, records=4)
        return sj.compare(
            small_problem(), methods, seeds=seeds, checkpoint=tmp_path, **shared, **more
        )

    def stop_in_the_second_method(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    first = compare(3)
    with short_segments(), pytest.raises(KeyboardInterrupt):
        compare(5, progress=stop_in_the_second_method)
    xr.testing.assert_identical(compare(3), first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(learning_rate=[0.1, 0.2]), r"also has learning_rate \[0.3\]"),
        (dict(batch_size=4), r"also has batch_size \[40\]"),
        (dict(seeds=2), r"also has seed \[2\]"),
        (dict(epochs=3), "can only be lengthened"),
        (dict(records=5), "records=4"),
        (dict(epochs=5, records=[0.5]), "passed some of these records"),
    ],
)
def test_a_call_that_would_drop_finished_runs_is_refused(tmp_path, change, message):
    sweep(tmp_path)
    with refused(tmp_path, message):
        sweep(tmp_path, **change)


@pytest.mark.slow
def test_a_schedule_shaped_to_the_length_cannot_be_lengthened(tmp_path):
    settings = dict(batch_size=4, schedule=lambda steps: optax.cosine_decay_schedule(1.0, steps))
    xr.testing.assert_identical(sweep(tmp_path, **settings), sweep(tmp_path, **settings))
    with refused(tmp_path, "shaped to end after 4 epochs"):
        sweep(tmp_path, epochs=5, **settings)


@pytest.mark.parametrize("pattern", ["sweep.json", "optimum.npz", "runs-job1-*"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_file_is_named_and_nothing_changes(tmp_path, pattern, damage):
    sweep(tmp_path)
    (path,) = tmp_path.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-8 if path.suffix == ".json" else content.index(b"NUMPY") + 130] ^= 1
    kept = {"empty": 0, "truncated": len(content) // 2, "flipped": len(content)}[damage]
    path.write_bytes(content[:kept])
    with refused(tmp_path, f"{path.name} is damaged"):
        sweep(tmp_path)


@pytest.mark.parametrize("pattern", ["optimum.npz", "runs-job1-*"])
def test_a_file_that_was_moved_away_is_made_again(tmp_path, pattern):
    first = sweep(tmp_path)
    next(tmp_path.glob(pattern)).unlink()
    xr.testing.assert_identical(sweep(tmp_path), first)


def test_a_later_format_and_a_second_sweep_at_once_are_refused(tmp_path):
    sweep(tmp_path)
    with (
        filelock.FileLock(tmp_path / ".lock-0"),
        pytest.raises(ValueError, match="is running") as e,
    ):
        sweep(tmp_path)
    assert e.type is ValueError
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 3}))
    with refused(tmp_path, "format version 3"):
        sweep(tmp_path)


def test_an_attempt_that_stored_no_run_does_not_block_the_corrected_call(tmp_path):
    def failing(learning_rate):
        return optax.stateless(lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        sweep(tmp_path, small_problem(seed=1), optimizer=failing, seeds=9)
    xr.testing.assert_identical(sweep(tmp_path), sweep())


def test_what_a_killed_write_left_is_cleared_away(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        write_atomically(tmp_path / "runs-0-0.npz", b"half")
    (tmp_path / ".mine.partial").touch()
    sweep(tmp_path)
    assert [path.name for path in tmp_path.glob(".*.partial")] == [".mine.partial"]


@pytest.mark.slow
def test_hyperparameters_that_share_a_name_are_told_apart(tmp_path):
    def rule(learning_rate, shapes):
        return optax.chain(optax.scale_by_schedule(shapes), optax.sgd(learning_rate))

    def settings(*values):
        shapes = [optax.constant_schedule(value) for value in values]
        return dict(optimizer=rule, hyperparameters={"shapes": shapes}, batch_size=4, metrics=[])

    labels = sweep(tmp_path, **settings(1, 2))["shapes"].values.tolist()
    assert labels == ["custom 0", "custom 1"]
    with refused(tmp_path, "optimizer"):
        sweep(tmp_path, **settings(1, 3))


@pytest.mark.slow
def test_a_state_of_keys_counters_and_bfloat16_resumes(tmp_path):
    def loss(params, state, batch, key, train):
        key, count = state
        noise = jax.random.normal(key) if train else 0
        return (params - batch + noise) ** 2, (jax.random.fold_in(key, count), count + 1)

    def accumulated(learning_rate):
        return optax.MultiSteps(optax.adam(learning_rate, mu_dtype=jnp.bfloat16), 2)

    problem = sj.problems.from_model(loss, np.arange(8.0), lambda key: (0.0, (key, 0)))
    settings = dict(optimizer=accumulated, batch_size=4, learning_rate=0.1, records=[2])
    sweep(tmp_path, problem, **settings, epochs=2)
    longer = sweep(tmp_path, problem, **settings)
    xr.testing.assert_identical(longer, sweep(None, problem, **settings))
    # Adam moves by about its rate, and here on every second step.
    np.testing.assert_allclose(longer["params"], 0.4, atol=0.05)


@pytest.mark.slow
def test_a_budget_of_work_extends_and_survives_a_mistaken_one(tmp_path):
    metered = dict(optimizer=optax.lbfgs, learning_rate=None, batch_size=20, epochs=None)
    first = sweep(tmp_path, passes=4, **metered)
    interrupt(tmp_path, passes=4000, **metered)
    xr.testing.assert_identical(sweep(tmp_path, passes=4, **metered), first)
    xr.testing.assert_allclose(sweep(tmp_path, passes=9, **metered), sweep(passes=9, **metered))


@pytest.mark.slow
def test_many_large_models_keep_only_the_records_of_finished_runs(tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator takes all its runs at once")
    monkeypatch.setattr(grid, "_LARGE_STATE_BYTES", 0)
    monkeypatch.setattr(grid, "_SEEDS_FOR_EACH_THREAD", 0)

    def steps_for(**settings):
        settings = {"keep_params": False, "batch_size": 4} | settings
        with steps_taken() as taken:
            result = sweep(tmp_path, **settings)
        if "epochs" not in settings:
            xr.testing.assert_allclose(result, sweep(**settings), rtol=1e-4)
        return sum(taken)

    first = steps_for()
    (path,) = tmp_path.glob("runs-*")
    assert not any(name.startswith(("params", "carry")) for name in np.load(path))
    assert steps_for() == 0
    assert steps_for(seeds=6) == first
    assert steps_for(seeds=6, epochs=8) == 4 * first
    # Under another version, only a replay can tell whether a trace is of the same method.
    with under_another_optax():
        with refused(tmp_path, "different sweep"):
            steps_for(
                seeds=6, epochs=8, optimizer=lambda learning_rate: optax.sgd(learning_rate, 0.5)
            )
        same = {"optimizer": lambda learning_rate: optax.sgd(learning_rate, 0.9)}
        steps_for(seeds=6, epochs=8, **same)
        assert steps_for(seeds=6, epochs=8, keep_params=True, **same) == 4 * first
