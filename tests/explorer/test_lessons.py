"""The lessons' data. `test_browser.py` holds their sentences against what is drawn."""

import re

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.explorer.lessons import LESSONS, OPTIMIZERS
from tests.explorer.reading import data_of, opening_run, point_at, runs_of, scene_of


@pytest.fixture(scope="module")
def data(usual_page):
    return data_of(usual_page)


@pytest.mark.slow
def test_the_usual_page_is_small(usual_page):
    assert len(usual_page.html.encode()) < 5e6


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_opens_on_its_own_start_with_its_true_formula(data, name):
    scene, landscape = scene_of(data, name.replace("_", " ")), LESSONS[name].landscape
    np.testing.assert_allclose(point_at(scene, scene["start"]), landscape.init, atol=1e-7)

    formula = scene["formula"].split(",")[0].replace("\N{MINUS SIGN}", "-")
    formula = re.sub(r"(?<=[\d)²⁴]) ?(?=[xy(])", "*", formula).replace("²", "**2")
    x, y = np.random.default_rng(0).normal(size=(2, 5))
    np.testing.assert_allclose(eval(formula, {"x": x, "y": y}), landscape.fn((x, y)))


def test_small_and_large_lie_on_either_side_of_the_opening_step_size(data):
    for scene in data["scenes"]:
        assert [label for label, _ in scene["choices"]] == ["lesson", "small", "large", "tuned"]
        for name in OPTIMIZERS.keys() - {"Newton"}:
            own, small, large = (runs_of(data, scene, name, at).learning_rate for at in range(3))
            assert 1.99 < own / small < 5.01 and 1.99 < large / own < 5.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps", "is_true"),
    [
        ("two_minima", 10, False),  # Nothing has stopped yet.
        ("valley", 2, False),
        ("valley", 200, True),
        ("saddle", 90, True),
        ("saddle", 200, False),  # SGD escapes.
        ("rosenbrock", 400, False),  # Momentum arrives too.
        ("gradient_noise", 10, False),  # SGD is still on its way down.
    ],
)
def test_a_sentence_is_left_out_if_a_race_of_this_length_belies_it(name, steps, is_true):
    (scene,) = data_of(sj.playground(name, steps=steps, grid=2))["scenes"]
    assert scene["watch"] == (LESSONS[name].watch if is_true else "")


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
    assert scene["formula"] and not scene["watch"] and "lesson" not in dict(scene["choices"])
