import errno
import json
import os
import shutil
import time
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.engine import dispatch, task
from sgdjax.results.storage import write_atomically
from sgdjax.sweeping import checkpoints
from tests.support.replay import small_problem

USUAL = dict(batch_size=[4, 40], learning_rate=[0.1, 0.3], seeds=3, epochs=4, records=4)


def noisy_momentum(learning_rate):
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.sgd(learning_rate, momentum=0.5))


def sweep(folder=None, problem=None, **settings):
    settings = {**USUAL, "optimizer": sj.optim.momentum, **settings}
    return sj.sweep(problem or small_problem(), checkpoint=folder, **settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture
def steps_taken(monkeypatch):
    """For each leg, its steps summed over seeds."""
    taken, leg = [], task.Task._segment

    def counted(self, *arguments):
        before = np.maximum(self.steps, 0)
        outcome = leg(self, *arguments)
        taken.append(int((self.steps - before).sum()) * len(self.seeds))
        return outcome

    monkeypatch.setattr(task.Task, "_segment", counted)
    return taken


@pytest.fixture
def slow_legs(monkeypatch):
    """Legs of three steps, each saved and written before the next is over."""
    monkeypatch.setattr(task, "first_length", lambda *_: 3)
    monkeypatch.setattr(task, "next_length", lambda *_: time.sleep(0.02) or 3)
    monkeypatch.setattr(task, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(dispatch, "_SECONDS_BETWEEN_REPORTS", 0.002)
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(checkpoints, "_MOST_TIME_SPENT_WRITING", np.inf)


def test_an_interrupted_sweep_resumes_to_the_same_bits(tmp_path, slow_legs, steps_taken):
    settings = dict(optimizer=noisy_momentum, batch_size=4)

    def crash_midway(fraction):
        if fraction > 0.3:
            # A copy taken now is what a kill would leave.
            shutil.copytree(tmp_path / "interrupted", tmp_path / "killed")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path / "interrupted", progress=crash_midway, **settings)
    expected = sweep(**settings)
    for name in ("interrupted", "killed"):
        steps_taken.clear()
        xr.testing.assert_identical(sweep(tmp_path / name, **settings), expected)
        assert 0 < sum(steps_taken) < 3 * 40


def test_a_full_disk_loses_nothing_stored(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    sweep(tmp_path)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        sweep(tmp_path, seeds=4)
    assert contents(tmp_path) == before
    xr.testing.assert_identical(sweep(tmp_path, seeds=4), sweep(seeds=4))


def test_more_seeds_and_epochs_extend_a_sweep_without_redoing_any(tmp_path, steps_taken):
    first = sweep(tmp_path)
    xr.testing.assert_identical(sweep(tmp_path), first)
    longer = sweep(tmp_path, seeds=[4, 0, 1, 2], epochs=6, records=4)
    assert sum(steps_taken) == 4 * (60 + 6)
    assert longer["step"].values.tolist() == [[0, 10, 20, 30, 40, 45, 60], [0, 1, 2, 3, 4, 5, 6]]
    fresh = sweep(seeds=[4, 0, 1, 2], epochs=6, records=[1, 2, 3, 4, 4.5])
    xr.testing.assert_equal(longer, fresh)
    xr.testing.assert_identical(sweep(tmp_path, seeds=[4, 0, 1, 2], epochs=6, records=4), longer)


def test_a_batch_size_with_no_step_to_add_repeats_its_last_record(tmp_path):
    sweep(tmp_path, epochs=0.5, records=1)
    longer = sweep(tmp_path, epochs=1, records=1)
    xr.testing.assert_equal(longer, sweep(epochs=1, records=[0.5]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(problem=small_problem(seed=1)), "its data or problem is"),
        (dict(problem=small_problem(l2=0.2)), "its data or problem is"),
        (dict(learning_rate=[0.1, 0.2]), r"learning_rate is \[0.1, 0.3\], not \[0.1, 0.2\]"),
        (dict(optimizer=sj.optim.adam), "optimizer is momentum"),
        (dict(sampler=sj.samplers.shuffle), "sampler is nice"),
        (dict(metrics=["loss"]), "metrics"),
        (dict(seeds=2), "seeds can only be added"),
        (dict(epochs=3), "can only be lengthened"),
        (dict(records=5), "records=4"),
        (dict(epochs=5, records=[0.5]), "passed some of these records"),
    ],
)
def test_another_sweep_is_refused_and_nothing_changes(tmp_path, change, message):
    sweep(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        sweep(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["sweep.json", "optimum.npz", "runs-1-0.npz"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_file_is_named_and_nothing_changes(tmp_path, name, damage):
    sweep(tmp_path)
    content = bytearray((tmp_path / name).read_bytes())
    content[len(content) // 2 if name != "sweep.json" else -8] ^= 1
    kept = {"empty": 0, "truncated": len(content) // 2, "flipped": len(content)}[damage]
    (tmp_path / name).write_bytes(content[:kept])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        sweep(tmp_path)
    assert contents(tmp_path) == before


def test_a_later_format_and_a_second_sweep_at_once_are_refused(tmp_path):
    sweep(tmp_path)
    with filelock.FileLock(tmp_path / ".lock-0"), pytest.raises(ValueError, match="is running"):
        sweep(tmp_path)
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        sweep(tmp_path)


def test_a_checkpoint_of_format_1_is_extended(tmp_path, steps_taken):
    shutil.copytree(Path(__file__).with_name("checkpoint-1"), tmp_path, dirs_exist_ok=True)
    X = np.arange(40 * 5).reshape(40, 5) % 7 / 4
    problem = sj.problems.logistic(X, np.arange(40) % 3 == 0, l2=0.125)
    longer = sweep(tmp_path, problem, epochs=8, records=8)
    assert sum(steps_taken) == 3 * (40 + 4)
    xr.testing.assert_allclose(longer, sweep(None, problem, epochs=8, records=8), atol=1e-5)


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


def test_hyperparameters_that_share_a_name_are_told_apart(tmp_path):
    def rule(learning_rate, shapes):
        return optax.identity()

    def settings(*values):
        shapes = [optax.constant_schedule(value) for value in values]
        return dict(optimizer=rule, hyperparameters={"shapes": shapes}, batch_size=4, metrics=[])

    labels = sweep(tmp_path, **settings(1, 2))["shapes"].values.tolist()
    assert labels == ["custom 0", "custom 1"]
    with pytest.raises(ValueError, match="hyperparameters"):
        sweep(tmp_path, **settings(1, 3))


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
