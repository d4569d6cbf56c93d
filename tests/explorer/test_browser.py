"""The page in headless Chromium, against paths that plain Optax loops compute."""

import io
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.spatial
from matplotlib.image import imread

import sgdjax as sj
from tests.support.rules import train

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
NAMES = ["SGD", "Momentum", "AdaGrad", "RMSProp", "Adam", "Newton"]
MARKUP = '</script><img src=x onerror="document.title=1"> $data &amp; <!--'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture(scope="module")
def usual(usual_page, tmp_path_factory):
    path = tmp_path_factory.mktemp("playground") / "usual.html"
    usual_page.save(path)
    return path


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page errs or asks for anything else."""
    faults, contexts = [], []

    def visit(path, width=1000, motion="reduce", **theme):
        size = {"width": width, "height": 800}
        options = {"viewport": size, "reduced_motion": motion, "offline": True}
        contexts.append(browser.new_context(**options, **theme))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def drawn(page, index, layer="paths"):
    page.wait_for_selector("main[aria-busy=false]")
    text = page.get_attribute(f"#{layer} [data-optimizer='{index}'] polyline", "points")
    return np.array(text.replace(",", " ").split(), float).reshape(-1, 2)


def path_on(page, index, window):
    (left, right), (bottom, top) = window
    return [left, top] + drawn(page, index) / 1024 * [right - left, bottom - top]


def click(page, across, up):
    box = page.locator("#map").bounding_box()
    page.mouse.click(box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])


def choose(page, **menus):
    for menu, label in menus.items():
        page.select_option(f"#{menu}", label)
    page.wait_for_selector("main[aria-busy=false]")


def column(page, name):
    return page.locator(f"td.{name}").all_inner_texts()


def centres(page, selector):
    boxes = [element.bounding_box() for element in page.locator(selector).all()]
    return np.array([[box["x"] + box["width"] / 2, box["y"] + box["height"] / 2] for box in boxes])


def test_a_click_draws_the_paths_and_losses_that_python_computes(visit, usual):
    page, landscape = visit(usual), sj.landscapes.two_minima()
    click(page, 0.8, 0.9)
    start = np.float32(landscape.init + 5 * np.array([-3, 7]) / 24)
    paths = [path_on(page, index, landscape.window) for index in range(len(NAMES))]
    assert page.locator("bdi").all_text_contents() == NAMES
    for name, rate, path in zip(NAMES, page.locator(".rate").all_inner_texts(), paths, strict=True):
        optimizer = getattr(sj.optim, name.lower())(1.0 if name == "Newton" else float(rate))
        expected = np.vstack([start, train(optimizer, landscape.fn, start, 80)[0]])
        np.testing.assert_allclose(path, expected, atol=0.6 * 5 / 1024, err_msg=name)

        # The chart's first and last grid lines are at 1e-6 and 1e2.
        lines = page.locator("#axes line")
        ends = [float(line.get_attribute("y1")) for line in (lines.last, lines.first)]
        decades = np.interp(drawn(page, NAMES.index(name), "curves")[:, 1], ends, [2, -6])
        losses = np.clip(landscape.fn(expected.T), 1e-6, 1e2)
        np.testing.assert_allclose(decades, np.log10(losses), atol=0.03, err_msg=name)


def test_everything_works_by_keyboard_at_phone_width(visit, usual):
    page, window = visit(usual, width=320), sj.landscapes.valley().window
    for key in "Tab", "ArrowDown":
        page.keyboard.press(key)
    before = path_on(page, 0, window)
    assert page.input_value("#landscape") == "valley"

    for key in "Tab", "Tab", "ArrowRight", "Shift+ArrowUp", "Tab", "End":
        page.keyboard.press(key)
    after = path_on(page, 0, window)
    np.testing.assert_allclose(after[0] - before[0], [4 / 24, 4 * 4 / 24], atol=4 / 1024)
    assert page.locator(".where").first.inner_text() == f"diverged at step {len(after)}"

    for key in "Tab", "Tab", "Tab", "Space":
        page.keyboard.press(key)
    assert page.locator("#paths [data-optimizer='0'], #curves [data-optimizer='0']").count() == 0
    assert page.locator("#paths polyline").count() == len(NAMES) - 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_race_is_animated_and_can_be_stopped_and_replayed(visit, usual):
    page = visit(usual, motion="no-preference")
    page.locator("#step-shown").get_by_text("0", exact=True).wait_for(state="detached")
    page.fill("#step", "60")
    assert len(drawn(page, 0)) == 61
    step_after_replay = """() => {
        document.getElementById("replay").click();
        return document.getElementById("step").valueAsNumber;
    }"""
    assert page.evaluate(step_after_replay) == 0


def test_the_table_follows_the_slider_and_dims_what_is_off(visit, usual):
    page = visit(usual)
    choose(page, landscape="valley")
    for step in 0, 7, 80:
        page.fill("#step", str(step))
        point = np.array([-1.8, 0.6]) * (1 - 0.038 * np.array([1, 50])) ** step
        loss = sj.landscapes.valley().fn(point)
        assert float(column(page, "loss")[0]) == pytest.approx(loss, rel=0.04)
        shown = [float(text) for text in column(page, "where")[0].strip("()").split(",")]
        np.testing.assert_allclose(shown, point, atol=0.008)
    page.get_by_label("SGD").uncheck()
    opacities = "cells => cells.map(cell => Number(getComputedStyle(cell).opacity))"
    off, *on = page.locator("td.loss").evaluate_all(opacities)
    assert off < 0.5 and on == [1] * 5
    assert column(page, "rate")[-1].endswith("*") and "curvature" in page.inner_text("#footnote")


def test_leaving_the_map_and_diverging_are_marked_when_they_happen(visit, usual):
    """At step size 0.1, y is multiplied by -4 at each step: 0.6, -2.4, 9.6, -38."""
    page = visit(usual)
    choose(page, landscape="valley", choice="large")
    states = ["(-1.8, 0.6)", "off the map", "off the map", "diverged at step 3"]
    for step, state in enumerate(states):
        page.fill("#step", str(step))
        assert column(page, "where")[0] == state
        for layer in "paths", "curves":
            marks = page.locator(f"#{layer} [data-optimizer='0']")
            assert marks.locator(".exit").count() == (step >= 1)
            assert marks.locator(".diverged").count() == (step >= 3)
    box = page.locator("#map").bounding_box()
    inside = centres(page, "#paths :is(.exit, .diverged)") - [box["x"], box["y"]]
    assert np.all((inside > 0) & (inside < box["width"]))


def test_runs_that_coincide_can_each_be_found(visit, usual):
    page = visit(usual)
    choose(page)
    for layer in "paths", "curves":
        heads = centres(page, f"#{layer} .head")
        assert len(heads) == len(NAMES) and scipy.spatial.distance.pdist(heads).min() > 11
    page.hover("td.loss >> nth=2")
    bright = page.locator("#paths > :not(.faded), #curves > :not(.faded)")
    assert {layer.get_attribute("data-optimizer") for layer in bright.all()} == {"2"}
    page.hover("h1")
    assert page.locator(".faded").count() == 0


def test_the_noise_floor_follows_the_batch_size(visit, usual):
    page = visit(usual)
    choose(page, landscape="gradient noise")
    lines = page.locator("#axes line")
    ends = [float(line.get_attribute("y1")) for line in (lines.last, lines.first)]
    for size in 1, 100, 10:
        choose(page, batch=str(size))
        floor = 0.2 / (2 - 0.2) / size
        assert float(column(page, "where")[0]) == pytest.approx(floor, rel=0.1)
        level = page.locator("#floors .floor").evaluate("line => line.getBBox().y")
        assert 10 ** np.interp(level, ends, [1, -5]) == pytest.approx(floor, rel=0.1)


def test_back_returns_to_the_same_menus_map_and_numbers(visit, usual):
    page = visit(usual)
    choose(page, landscape="valley", choice="large")
    click(page, 0.3, 0.8)
    page.get_by_label("Adam").uncheck()
    page.hover("h1")

    def everything():
        menus = [page.input_value(menu) for menu in ("#landscape", "#choice")]
        return drawn(page, 0).tolist(), menus, page.inner_html("#map"), page.inner_text("main")

    before = everything()
    page.goto("about:blank")
    page.go_back()
    choose(page)
    assert everything() == before and before[1] == ["valley", "large"]

    page.click("#reset")
    np.testing.assert_allclose(path_on(page, 0, ((-2, 2), (-2, 2)))[0], [-1.8, 0.6], atol=0.003)
    assert page.input_value("#choice") == "lesson"


def test_on_a_phone_the_slider_and_names_are_in_view_with_the_map_or_the_chart(visit, usual):
    page = visit(usual, width=390)
    page.set_viewport_size({"width": 390, "height": 664})
    for landscape in "two minima", "gradient noise":
        choose(page, landscape=landscape)
        for picture in "#map", "#chart":
            boxes = [page.locator(one).bounding_box() for one in (picture, "#step", "table")]
            assert np.ptp([[box["y"], box["y"] + box["height"]] for box in boxes]) <= 664
        assert boxes[1]["height"] >= 44 and boxes[1]["width"] >= 180
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("forced", ["none", "active"])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_newtons_line_stands_out_in_every_theme(visit, usual, scheme, forced):
    page = visit(usual, color_scheme=scheme, forced_colors=forced)
    choose(page, landscape="valley")

    def brightness():
        page.hover("h1")
        shots = [page.locator(one).screenshot() for one in ("#map", "#chart")]
        return [imread(io.BytesIO(shot))[..., :3].mean(axis=2) for shot in shots]

    with_line = brightness()
    page.get_by_label("Newton").uncheck()
    for before, after in zip(with_line, brightness(), strict=True):
        assert np.sum(np.abs(before - after) > 0.6) > 150


def test_a_users_function_optimizers_and_names_in_a_notebook(visit, tmp_path):
    def bowl(p):
        return jnp.log(p[0]) ** 2 + p[1] ** 2 - 3

    window = (-1, 3), (-1, 1)
    noisy = sj.problems.from_function(bowl, [2.5, 0.7], noise=0.3)
    playground = sj.playground(
        {MARKUP: noisy}, {MARKUP: optax.lion}, learning_rates=[0.05], window=window, grid=4, seed=3
    )
    (tmp_path / "notebook.html").write_text(playground._repr_html_(), encoding="utf-8-sig")
    frame = visit(tmp_path / "notebook.html").frames[1]

    problem = sj.problems.from_function(bowl, [2.5, 0.7], noise=0.3)
    method = sj.method(problem, optax.lion(0.05), sj.samplers.full(1))
    _, expected = jax.lax.scan(
        lambda state, _: (method.step(state)[0], state.params),
        method.init(jax.random.key(3)),
        length=81,
    )
    np.testing.assert_allclose(path_on(frame, 0, window), expected, atol=0.6 * 4 / 1024)
    assert frame.text_content("bdi") == frame.text_content("#landscape option") == MARKUP
    assert frame.locator("img").count() == 0

    frame.click("#map", position={"x": 5, "y": 5})
    assert len(drawn(frame, 0)) == 0 and frame.inner_text(".where") == "not defined here"
