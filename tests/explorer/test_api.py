import html
import json
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.html)[1])


def test_tuning_finds_the_step_size_that_suits_the_functions_scale():
    """On `k |p|^2 / 2`, gradient descent is at its fastest at 1 / k and diverges past 2 / k."""
    page = sj.playground(lambda p: 7 + 500 * p @ p, {"SGD": optax.sgd}, grid=4, steps=10)
    (scene,) = data_of(page)["scenes"]
    assert [race["learningRate"] for race in scene["races"][0]] == [0.0003, 0.001, 0.003]
    assert scene["floor"] == 7


def test_a_page_is_one_file_and_shows_in_a_notebook(tmp_path):
    page = sj.playground("saddle", {"SGD": optax.sgd(0.1)}, grid=2, steps=3)
    page.save(tmp_path / "new" / "page.html")
    assert (tmp_path / "new" / "page.html").read_text(encoding="utf-8") == page.html
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', page._repr_html_())[1]) == page.html
    assert len(repr(page)) < 80
    assert [minimum["isGlobal"] for minimum in data_of(page)["scenes"][0]["minima"]] == [True] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"landscapes": "hill"}, "one of two_minima, valley, saddle, rosenbrock, but got 'hill'"),
        ({"landscapes": {}}, "landscapes is empty"),
        ({"landscapes": lambda x, y: x * y}, r"function of one array \(x, y\)"),
        ({"landscapes": lambda p: p}, "fn must"),
        ({"landscapes": lambda p: 0 * p[0]}, "nothing to draw"),
        ({"landscapes": sj.problems.from_function(jnp.sum, np.ones(3))}, "must have a point"),
        ({"optimizers": [optax.sgd]}, "optimizers must be a dict"),
        ({"optimizers": {"mine": 0.1}}, "'mine' must be an Optax transform"),
        ({"learning_rates": [0.1, -1]}, "learning_rates must be a positive"),
        ({"learning_rates": []}, "learning_rates is empty"),
        ({"window": (-1, 1)}, "window must be"),
        ({"window": ((1, -1), (0, 1))}, "window must be"),
        ({"steps": 0}, "steps must be"),
        ({"grid": 10**5}, "past the limit"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.playground(**arguments)
