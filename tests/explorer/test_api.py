import functools
import html
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.spatial
from matplotlib.colors import to_rgb

import sgdjax as sj
from sgdjax.explorer.scenes import packed
from sgdjax.plots import style
from tests.explorer.functions import exponential_fit, logistic
from tests.explorer.reading import data_of, opening_run, point_at, runs_of, starts_of, unpacked
from tests.support.rules import train

SGD = {"SGD": optax.sgd(0.1)}
#: A no-break space, a full-width space, a joined emoji, a Persian word, and an emoji of 2023.
TYPED = [
    "SGD\xa0+\xa0m",
    "a\u3000b",
    "\U0001f469\u200d\U0001f52c",
    "\u0645\u200c\u0631",
    "\U0001fae8",
]


def built(*arguments, **options):
    data = data_of(sj.playground(*arguments, **options))
    return data, data["scenes"][0]


@pytest.mark.slow
def test_tuning_finds_the_step_size_that_suits_the_functions_scale():
    """On `k |p|^2 / 2`, gradient descent is at its fastest at 1 / k and diverges past 2 / k."""
    page = sj.playground(lambda p: 7 + 500 * p @ p, {"SGD": optax.sgd}, grid=4, steps=10)
    (scene,) = data_of(page)["scenes"]
    assert [race["learningRate"] for race in scene["races"]] == [0.001, 0.0003, 0.003]
    assert scene["baseline"] == 7


@pytest.mark.slow
def test_tuning_does_not_leap_out_of_a_well_to_where_the_function_keeps_falling():
    _, scene = built(lambda p: p @ p + 0.3 * p[0] ** 3, {"Lion": optax.lion}, grid=4)
    assert scene["races"][0]["learningRate"] <= 1


@pytest.mark.slow
def test_a_page_is_one_file_and_shows_in_a_notebook(tmp_path):
    page = sj.playground("saddle", {"SGD": optax.sgd(0.1)}, grid=2, steps=3)
    page.save(tmp_path / "new" / "page.html")
    assert (tmp_path / "new" / "page.html").read_text(encoding="utf-8") == page.html
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', page._repr_html_())[1]) == page.html
    assert len(repr(page)) < 80
    labels = [mark["label"] for mark in data_of(page)["scenes"][0]["landmarks"]]
    assert labels == ["saddle", "minimum", "minimum"]


@pytest.mark.parametrize("grid", [1, 5])
def test_packing_loses_nothing(grid):
    random = np.random.default_rng(grid)
    noise = random.integers(-(2**15), 2**15, (grid**2, 9))
    for values in noise, noise[:1].repeat(grid**2, axis=0), np.cumsum(noise // 99, axis=1):
        np.testing.assert_array_equal(unpacked(packed(values, grid)), values.ravel())


@pytest.mark.slow
def test_losses_are_measured_from_the_minimum_and_not_from_the_maps_samples():
    def ripples(p, sin=jnp.sin):
        return p[0] ** 2 + p[1] ** 2 + sin(4 * p[0])

    least = scipy.optimize.minimize(ripples, [-0.3, 0], args=(np.sin,), tol=1e-12).fun
    data, scene = built(ripples, {"Lion": optax.lion(0.1)}, window=((-3, 3), (-3, 3)), grid=8)
    run = functools.partial(train, optax.lion(0.1), ripples, steps=80)
    paths, _ = jax.vmap(run)(np.float32(starts_of(data, scene)))
    gaps = ripples(np.float64(paths).T, np.sin).T - least
    shown = runs_of(data, scene, "Lion").losses[:, 1:]
    np.testing.assert_allclose(shown, np.maximum(gaps, 10.0 ** scene["resolution"]), rtol=0.025)


@pytest.mark.parametrize(
    ("fn", "point", "least"),
    [
        (lambda p: jnp.abs(p - 0.313).sum() + 2, [0.313, 0.313], 2),
        (lambda p: (p - 5) @ (p - 5) - 1, [5, 5], -1),
        (lambda p: (p[0] - 50) ** 2 + (p[1] - 40) ** 2 + 1e-3, [50, 40], 1e-3),
        (exponential_fit, [1.5, -0.5], 0),
        (lambda p: (0.7 - p[0]) ** 2 + 1e4 * (p[1] - p[0] ** 2) ** 2, [0.7, 0.49], 0),
        (lambda p: p[0] * jnp.log(p[0]) + p[1] ** 2, [1 / np.e, 0], -1 / np.e),
        # The map's lowest sample is in the wide well, but the narrow one is deeper.
        (lambda p: jnp.minimum(p @ p, 1e3 * (p - 1.0125) @ (p - 1.0125) - 0.1), [1.0125] * 2, -0.1),
    ],
    ids=["kink", "off the map", "far", "fit", "curved valley", "partly undefined", "narrow well"],
)
def test_the_minimum_is_found_and_marked(fn, point, least):
    _, scene = built(fn, SGD, grid=2, steps=2)
    assert scene["baseline"] == pytest.approx(least, abs=1e-6)
    (mark,) = scene["landmarks"]
    np.testing.assert_allclose(point_at(scene, mark["place"]), point, atol=2e-3)


def test_a_deeper_well_that_only_a_run_finds_becomes_the_baseline():
    def wells(p):
        return jnp.minimum(p @ p, (p[0] - 5) ** 2 + p[1] ** 2 - 3)

    problem = sj.problems.from_function(wells, [-1.0, 0.0])
    _, scene = built(problem, {"leap": optax.sgd(3.0)}, grid=1, steps=1)
    assert scene["baseline"] == pytest.approx(-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        logistic,
        lambda p: logistic(p) + 3,
        lambda p: p[0] ** 2 - p[1] ** 2,
        lambda p: p[0] + p[1] ** 2,
        lambda p: p[0] ** 2 - jnp.exp(p[1] / 9),
        lambda p: p[0] ** 2 - jnp.log(p[1] + 3),
        lambda p: (p[1] - p[0] ** 2) ** 2 - p[0],
    ],
    ids=["logistic", "raised", "saddle", "slope", "overflowing", "slow", "curved"],
)
def test_a_function_that_keeps_falling_shows_the_loss_itself_and_no_minimum(fn):
    data, scene = built(fn, SGD, grid=1, steps=80)
    assert (scene["baseline"], scene["landmarks"]) == (0, [])
    path, _ = train(SGD["SGD"], fn, np.float32(point_at(scene, scene["start"])), 80)
    shown = opening_run(data, scene, "SGD").losses[1:]
    np.testing.assert_allclose(shown, jax.vmap(fn)(path), rtol=0.012)


def test_a_run_that_goes_far_astray_and_comes_back_has_not_diverged():
    """Adam's first step is as long as its step size: here, 25 windows."""
    data, scene = built(lambda p: p @ p, {"Adam": optax.adam(100.0)}, grid=1, steps=200)
    run = opening_run(data, scene, "Adam")
    assert np.abs(run.points[1]).min() > 90 and run.losses[-1] < 1e-3


@pytest.mark.slow
def test_optimizers_have_colours_that_are_easy_to_tell_apart():
    names = ["Lion", "AdamW", "Muon", "SGD", "sgd", "Momentum", "mine", "method 1", "method 2"]
    data, _ = built(lambda p: p @ p, dict.fromkeys(names, SGD["SGD"]), grid=1, steps=1)
    colors = [one["color"] for one in data["optimizers"]]
    assert scipy.spatial.distance.pdist([to_rgb(color) for color in colors]).min() > 0.2
    # Plots give these the same colours as the page does.
    looks = style.method_styles(names)
    assert colors[:4] == [looks[name]["color"] for name in names[:4]]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        *((name, name) for name in TYPED),
        ("a\x1b[2J\n\x9b\u202e\u2066\ud800", r"a\x1b[2J\n\x9b\u202e\u2066\ud800"),
    ],
    ids=range(len(TYPED) + 1),
)
def test_names_are_as_typed_but_for_control_characters(name, shown):
    data, scene = built({name: lambda p: p @ p}, {name: SGD["SGD"]}, grid=1, steps=1)
    assert scene["name"] == data["optimizers"][0]["name"] == shown


def test_the_loss_scale_ends_above_rounding():
    """Near 1000, float32 numbers are 6e-5 apart, so a smaller gap cannot be told from none."""
    _, scene = built(lambda p: 1000 + p @ p, SGD, grid=1, steps=1)
    assert scene["resolution"] == -2


@pytest.mark.slow
@pytest.mark.parametrize(
    "landscape",
    [
        lambda p: jnp.log(p[0]) ** 2 + p[1] ** 2,
        lambda p: -jnp.sqrt(0.1 - (p - 1) @ (p - 1)),
        sj.problems.from_function(lambda p: p[0] ** 2 + p[1] - jnp.log(p[1]), [0.0, 0.0]),
    ],
)
def test_the_page_opens_where_the_function_is_defined(landscape):
    data, scene = built(landscape, {"SGD": optax.sgd(0.01)}, grid=2, steps=5)
    losses = opening_run(data, scene, "SGD").losses
    assert np.all(np.diff(losses) <= 0) and losses[-1] < losses[0]


@pytest.mark.slow
def test_a_schedule_free_run_is_drawn_and_scored_at_its_average():
    def bowl(p):
        return p @ p

    optimizer = optax.contrib.schedule_free_sgd(0.1)
    data, scene = built(bowl, {"free": optimizer}, grid=1, steps=10)
    params, states = train(optimizer, bowl, np.float32(point_at(scene, scene["start"])), 10)
    averages = jax.vmap(optax.contrib.schedule_free_eval_params)(states, params)
    run = opening_run(data, scene, "free")
    assert np.abs(averages - params).max() > 0.02
    np.testing.assert_allclose(run.points[1:], averages, atol=0.003)
    np.testing.assert_allclose(run.losses[1:], jax.vmap(bowl)(averages), rtol=0.012)


def test_a_factory_may_call_its_step_size_anything():
    factories = {
        "lambda": lambda lr: optax.sgd(lr),
        "keyword only": lambda *, eta: optax.sgd(eta),
        "second": lambda rho=None, learning_rate=1: optax.sgd(learning_rate, rho),
        "any": lambda **options: optax.sgd(**options),
    }
    data, scene = built(lambda p: p @ p, factories, learning_rates=[0.25], grid=1, steps=1)
    for name in factories:
        start, end = opening_run(data, scene, name).points
        np.testing.assert_allclose(end, start / 2, atol=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"landscapes": "hill"},
            "one of two_minima, valley, saddle, rosenbrock, gradient_noise, but got 'hill'",
        ),
        ({"landscapes": {}}, "landscapes is empty"),
        ({"landscapes": lambda x, y: x * y}, r"function of one array \(x, y\)"),
        ({"landscapes": lambda p: p}, "fn must"),
        ({"landscapes": lambda p: 0 * p[0]}, "nothing to draw"),
        ({"landscapes": sj.problems.from_function(jnp.sum, np.ones(3))}, "must have a point"),
        ({"optimizers": [optax.sgd]}, "optimizers must be a dict"),
        ({"optimizers": {"mine": 0.1}}, "'mine' must be an Optax transform"),
        ({"optimizers": {"mine": lambda lr, rho: 0}}, "'mine' cannot be built from a step size"),
        ({"optimizers": {"mine": optax.scale_by_adam}}, "'mine' cannot be built from a step size"),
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
