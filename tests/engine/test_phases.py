"""A run whose batches grow takes the same steps in phases, with little padding."""

import functools

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.engine import dispatch, phases
from tests.support.backends import ROWS, assert_takes_the_public_steps, problem_of

GROWING = functools.partial(sj.samplers.growing, factor=3, every_steps=3)


@pytest.fixture
def capacities(monkeypatch):
    """Makes each stage a phase, and lists the capacities of the loops that are run."""
    seen, stacks_for = [], dispatch.stacks_for

    def watched(*arguments):
        stacks = stacks_for(*arguments)
        seen.extend(stack.workload.capacity for stack in stacks)
        return stacks

    monkeypatch.setattr(phases, "_PADDING_WORTH_A_PHASE", 0)
    monkeypatch.setattr(dispatch, "stacks_for", watched)
    return seen


@pytest.mark.parametrize("estimator", [sj.estimators.minibatch, sj.estimators.saga])
def test_phases_take_the_public_steps(capacities, estimator):
    problem, sampler = problem_of("ridge"), GROWING(ROWS, 2)
    assert_takes_the_public_steps(problem, sj.optim.momentum, sampler, estimator=estimator)
    assert capacities == [2, 6, 18]


@pytest.mark.slow
def test_a_checkpoint_goes_on_from_the_middle_of_a_phase(capacities, tmp_path):
    settings = dict(sampler=GROWING, batch_size=2, learning_rate=0.1, seeds=2, metrics=["loss"])
    sweep = functools.partial(sj.sweep, problem_of("ridge"), records=1, **settings)
    sweep(steps=4, checkpoint=tmp_path)
    resumed = sweep(steps=8, checkpoint=tmp_path)
    assert capacities == [2, 6, 6, 18]
    np.testing.assert_allclose(resumed["params"], sweep(steps=8)["params"], rtol=1e-6)
    assert resumed["gradient_evaluations"][0].values.tolist() == [0, 12, 60]
