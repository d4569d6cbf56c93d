"""The page in headless Chromium, against paths that plain Optax loops compute."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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
def usual(tmp_path_factory):
    path = tmp_path_factory.mktemp("playground") / "usual.html"
    sj.playground().save(path)
    return path


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page errs or asks for anything else."""
    faults, contexts = [], []

    def visit(path, width=1000, motion="reduce"):
        size = {"width": width, "height": 800}
        contexts.append(browser.new_context(viewport=size, reduced_motion=motion, offline=True))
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


def test_the_usual_page_is_small(usual):
    assert usual.stat().st_size <= 5e6


def test_a_click_draws_the_paths_and_losses_that_python_computes(visit, usual):
    page, landscape = visit(usual), sj.landscapes.two_minima()
    click(page, 0.8, 0.9)
    start = np.float32(-2.5 + 5 * (np.array([25, 28]) + 0.5) / 32)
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

    for key in "Tab", "End", "Tab", "Tab", "Tab", "ArrowRight", "Shift+ArrowUp":
        page.keyboard.press(key)
    after = path_on(page, 0, window)
    np.testing.assert_allclose(after[0] - before[0], [4 / 32, 4 * 4 / 32])
    assert page.locator(".end").first.inner_text() == f"diverged at step {len(after)}"

    for key in "Tab", "Space":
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

    problem = sj.problems.from_function(bowl, [2.5, 0.75], noise=0.3)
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
    assert len(drawn(frame, 0)) == 0 and frame.inner_text(".end") == "not defined here"
