"""The time of a step, measured against a clock that the test moves."""

import itertools
import types

import pytest

import sgdjax as sj
from sgdjax.sweeping import running
from tests.support.replay import small_problem


@pytest.mark.parametrize("step, overhead", [(1e-6, 0.05), (1e-6, 0), (3.0, 0.05)])
def test_it_leaves_out_a_calls_overhead_and_a_pause(monkeypatch, step, overhead):
    now, pauses = [0.0], itertools.cycle([5, 0, 0])

    def run(problem, runs, devices):
        (results,) = runs
        now[0] += overhead + next(pauses) + step * results.job.stops[-1]
        return ()

    monkeypatch.setattr(running.dispatch, "run", run)
    monkeypatch.setattr(running, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    seconds = sj.sweeping.seconds_per_step(small_problem(), batch_size=2, learning_rate=0.1)
    assert seconds.item() == pytest.approx(step)
