"""Each lesson's sentence, held against the data in the default page."""

import re

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.explorer.lessons import LESSONS
from tests.explorer.reading import data_of, opening_run, point_at, scene_of

NAMES = ["SGD", "Momentum", "AdaGrad", "RMSProp", "Adam", "Newton"]


@pytest.fixture(scope="module")
def data(usual_page):
    return data_of(usual_page)


def opening(data, name):
    scene = scene_of(data, name)
    return scene, {optimizer: opening_run(data, scene, optimizer) for optimizer in NAMES}


def landmark(scene, label):
    (place,) = (mark["place"] for mark in scene["landmarks"] if mark["label"] == label)
    return point_at(scene, place)


def test_the_usual_page_is_small(usual_page):
    assert len(usual_page.html.encode()) < 5e6


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_opens_on_its_own_start_with_its_true_formula(data, name):
    scene, landscape = scene_of(data, name.replace("_", " ")), LESSONS[name].landscape
    assert scene["choices"] == ["lesson", "small", "tuned", "large"] and "SGD" in scene["watch"]
    np.testing.assert_allclose(point_at(scene, scene["start"]), landscape.init, atol=1e-7)

    formula = scene["formula"].split(",")[0].replace("\N{MINUS SIGN}", "-")
    formula = re.sub(r"(?<=[\d)²⁴]) ?(?=[xy(])", "*", formula).replace("²", "**2")
    x, y = np.random.default_rng(0).normal(size=(2, 5))
    np.testing.assert_allclose(eval(formula, {"x": x, "y": y}), landscape.fn((x, y)))


def test_only_momentum_rolls_past_the_local_minimum(data):
    scene, runs = opening(data, "two minima")
    assert runs["SGD"].learning_rate == runs["Momentum"].learning_rate
    for name, run in runs.items():
        end = landmark(scene, "global minimum" if name == "Momentum" else "local minimum")
        np.testing.assert_allclose(run.points[-1], end, atol=0.05, err_msg=name)


def test_sgd_zigzags_across_the_valley_and_crawls_along_it(data):
    _, runs = opening(data, "valley")
    x, y = runs["SGD"].points[:21].T
    assert np.all(y[1:] * y[:-1] < 0) and np.abs(y).min() > 0.05
    assert np.abs(np.diff(y)).sum() > 8 * np.abs(np.diff(x)).sum()
    lengths = {
        name: np.linalg.norm(np.diff(run.points, axis=0), axis=1).sum()
        for name, run in runs.items()
    }
    assert max(lengths["AdaGrad"], lengths["RMSProp"]) < lengths["SGD"] / 4


def test_sgd_diverges_in_the_valley_just_above_the_stated_step_size():
    page = sj.playground("valley", {"SGD": sj.optim.sgd}, learning_rates=[0.039, 0.041], grid=1)
    data = data_of(page)
    below, above = (opening_run(data, data["scenes"][0], "SGD", choice) for choice in (0, 1))
    assert below.losses[-1] < 0.01 and above.losses[-1] > 1000 * above.losses[0]


def test_sgd_stalls_at_the_marked_saddle_while_the_others_escape(data):
    scene, runs = opening(data, "saddle")
    stalled = runs.pop("SGD")
    assert np.linalg.norm(stalled.points[-30:] - landmark(scene, "saddle"), axis=1).max() < 0.15
    np.testing.assert_allclose(stalled.losses[-30:], 0.25, atol=0.015)
    for name, run in runs.items():
        np.testing.assert_allclose(run.points[-1], [0, 1], atol=0.03, err_msg=name)


def test_only_newton_reaches_the_end_of_rosenbrocks_valley(data):
    scene, runs = opening(data, "rosenbrock")
    goal = landmark(scene, "minimum")
    np.testing.assert_allclose(runs.pop("Newton").points[25], goal, atol=0.01)
    assert all(np.linalg.norm(run.points[-1] - goal) > 0.5 for run in runs.values())
    assert np.linalg.norm(runs["SGD"].points[-1] - runs["SGD"].points[0]) < 0.3


def test_the_noise_floor_falls_as_the_batch_grows(data):
    """SGD is `p <- (1 - r) p + r c` with `c ~ N(0, I / b)`, so its loss tends to r / (2 - r) b."""
    scene = scene_of(data, "gradient noise")
    assert scene["batchSizes"] == [1, 10, 100] and "SGD" not in scene["switchedOff"]
    for batch, size in enumerate(scene["batchSizes"]):
        run = opening_run(data, scene, "SGD", batch=batch)
        floor = run.learning_rate / (2 - run.learning_rate) / size
        assert run.noise_floor == pytest.approx(floor, rel=0.05)
        assert floor / 2 < run.losses[30:].mean() < 2 * floor
        # Newton jumps to each batch's own minimum, as SGD does at step size 1.
        newton = opening_run(data, scene, "Newton", batch=batch)
        assert newton.noise_floor == pytest.approx(1 / size, rel=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        {"landscapes": sj.landscapes.saddle(init=(1, 1))},
        {"landscapes": sj.landscapes.saddle(noise=0.1)},
        {"landscapes": "saddle", "learning_rates": [0.1]},
        {"landscapes": "saddle", "optimizers": {"SGD": sj.optim.adam}},
    ],
)
def test_another_race_keeps_the_formula_but_not_the_story(arguments, monkeypatch):
    monkeypatch.setattr("sgdjax.explorer.api.OPTIMIZERS", {"SGD": sj.optim.sgd})
    (scene,) = data_of(sj.playground(**arguments, grid=1, steps=2))["scenes"]
    assert scene["formula"] and not scene["watch"] and "lesson" not in scene["choices"]
