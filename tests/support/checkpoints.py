"""Small checkpointed sweeps, and ways to watch, interrupt and age them."""

import contextlib
import time
from unittest import mock

import numpy as np
import optax
import pytest

import sgdjax as sj
from sgdjax.engine import dispatch, task
from sgdjax.sweeping import store
from tests.support.replay import small_problem

USUAL = dict(batch_size=[4, 40], learning_rate=[0.1, 0.3], seeds=3, epochs=4, records=4)


def sweep(folder=None, problem=None, **settings):
    settings = {**USUAL, "optimizer": sj.optim.momentum, **settings}
    return sj.sweep(problem or small_problem(), checkpoint=folder, **settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*.*")}


@contextlib.contextmanager
def refused(folder, message):
    """Expects a refusal that changes nothing."""
    before = contents(folder)
    with pytest.raises(sj.sweeping.CheckpointError, match=message):
        yield
    assert contents(folder) == before


@contextlib.contextmanager
def steps_taken():
    """A list of each segment's steps, summed over its runs."""
    taken, segment = [], task.Task._segment

    def counted(self, *arguments):
        before = np.maximum(self.steps, 0)
        outcome = segment(self, *arguments)
        taken.append(int((self.steps - before).sum()) * len(self.seeds) * len(self.points))
        return outcome

    with mock.patch.object(task.Task, "_segment", counted):
        yield taken


@contextlib.contextmanager
def short_segments():
    """Segments of three steps, each saved and written before the next is over."""
    lengths = dict(first_length=lambda *_: 3, next_length=lambda *_: time.sleep(0.02) or 3)
    with (
        mock.patch.multiple(task, SECONDS_BETWEEN_SAVES=0, **lengths),
        mock.patch.multiple(dispatch, _SECONDS_BETWEEN_REPORTS=0.002),
        mock.patch.multiple(store, _SECONDS_BETWEEN_WRITES=0, _MOST_TIME_SPENT_WRITING=np.inf),
    ):
        yield


def interrupt(folder, **settings):
    """Starts a sweep, and presses Ctrl-C once it has stored some runs."""
    before = {*folder.rglob("runs-*")}

    def press_ctrl_c(_fraction):
        if {*folder.rglob("runs-*")} - before:
            raise KeyboardInterrupt

    with short_segments(), pytest.raises(KeyboardInterrupt):
        sweep(folder, progress=press_ctrl_c, **settings)


def under_another_optax():
    return mock.patch.object(optax, "__version__", "0.0.1")
