"""The line that `sensitivity` draws through the races of a tuning."""

import functools
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest

import sgdjax as sj
from sgdjax.plots.response import fit_response

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 6)) * np.geomspace(1, 0.3, 6)
PROBLEM = sj.problems.ridge(X, X @ RANDOM.normal(size=6) + RANDOM.normal(size=200))
RUNS = {"batch_size": 2, "epochs": 10}


@functools.cache
def tuned():
    return sj.tune(PROBLEM, **RUNS)


def drawn(result):
    """The step sizes of the marks, and each line that joins several points."""
    ax = sj.plots.sensitivity(result)
    plt.close(ax.figure)
    lines = [np.array(line.get_data()) for line in ax.lines if line.get_linestyle() == "-"]
    return ax.collections[0].get_offsets().data[:, 0], lines


def has_one_minimum(values):
    falls, rises = np.split(np.diff(values), [values.argmin()])
    return (falls <= 1e-12).all() and (rises >= -1e-12).all()


@pytest.mark.slow
def test_the_line_follows_a_sweep_and_is_lowest_at_the_choice():
    _, [(rates, values)] = drawn(tuned())
    assert has_one_minimum(values)
    finals = tuned()["suboptimality"][:, -1]
    at_choice = np.interp(tuned()["learning_rate"], rates, values)
    assert at_choice - values.min() < finals.std() / np.sqrt(32)
    swept = sj.sweep(PROBLEM, learning_rate=rates[20::20], seeds=200, records=1, **RUNS)
    np.testing.assert_allclose(values[20::20], swept["suboptimality"][..., -1].mean("seed"), 0.3)


def test_trials_stored_without_their_seeds_get_a_line_too():
    table = json.loads(tuned().attrs["trials"])
    del table["first_seed"]
    _, [(_, values)] = drawn(tuned().assign_attrs(trials=json.dumps(table)))
    assert has_one_minimum(values)


@pytest.mark.slow
def test_only_trials_at_the_chosen_momentum_are_drawn():
    searched = {"optimizer": sj.optim.momentum, "hyperparameters": {"rho": sj.between(0, 0.99)}}
    result = sj.tune(PROBLEM, **searched, **RUNS)
    rates, [(_, values)] = drawn(result)
    raced = sj.tuning.trials(result).query("stage != 'scout'")
    chosen = raced[raced["rho"] == float(result["rho"])]
    assert len(rates) == len(chosen) < len(raced)
    assert has_one_minimum(values)


def test_no_line_joins_the_winners_of_races_for_a_target():
    assert drawn(sj.tune(PROBLEM, batch_size=2, target=0.02))[1] == []


def test_a_lucky_race_makes_no_false_minimum():
    x = np.concatenate([np.linspace(-1.5, 1.5, 4), np.linspace(0.3, 0.9, 4), [-0.2, 0, 0.2, 0.4]])
    races = np.repeat([0, 1, 2], 4)
    y = x**2 + np.array([0.3, -0.8, 0])[races]
    assert x[y.argmin()] == 0.3
    response = fit_response(x, y, races, seeds=np.array([1, 2, 8])[races], noise=0.5)
    grid = np.linspace(-1.5, 1.5, 301)
    assert grid[response(grid).argmin()] == pytest.approx(0, abs=0.2)


def test_values_without_noise_are_interpolated():
    x = np.array([-2, -1, -0.5, 0, 0.1, 0.2])
    y = np.array([3, 1, 0, -2, -2.5, 4.0])
    response = fit_response(x, y, np.array([0, 0, 1, 1, 2, 2]), np.ones(6), noise=0)
    np.testing.assert_allclose(response(x), y, atol=1e-9)
