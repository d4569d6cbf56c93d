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
from tests.explorer.functions import exponential_fit, logistic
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


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    functions = {
        "logistic": logistic,
        "fit": exponential_fit,
        "unbounded": lambda p: p[0] ** 2 - p[1] ** 2,
        "far": lambda p: (p[0] - 50) ** 2 + (p[1] - 40) ** 2,
        "far to the left, with a very long name " * 3: lambda p: (p[0] + 500) ** 2 + p[1] ** 2,
    }
    optimizers = {"SGD": optax.sgd(0.1), "Adam" * 20: optax.adam(0.3), "Newton": sj.optim.newton()}
    path = tmp_path_factory.mktemp("playground") / "own.html"
    sj.playground(functions, optimizers, grid=2).save(path)
    return path


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page errs or asks for anything else."""
    faults, contexts = [], []

    def visit(path, width=1000, motion="reduce", **device):
        size = {"width": width, "height": 800}
        options = {"viewport": size, "reduced_motion": motion, "offline": True}
        contexts.append(browser.new_context(**options, **device))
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


def ticks(page):
    """The loss at each grid line of the chart, from the bottom up, as its label says."""
    labels = page.locator("#axes text[text-anchor=end]").all_text_contents()
    numbers = np.array([label.strip("≤≥").replace("\N{MINUS SIGN}", "-") for label in labels])
    if page.locator("#axes tspan").count():
        return 10.0 ** np.array([int(number.removeprefix("10")) for number in numbers])
    return numbers.astype(float)


def loss_at(page, heights):
    """The losses that a reader would take from the chart at these heights."""
    lines = [float(line.get_attribute("y1")) for line in page.locator("#axes line").all()][::-1]
    if page.locator("#axes tspan").count():
        return 10 ** np.interp(heights, lines, np.log10(ticks(page))[::-1])
    return np.interp(heights, lines, ticks(page)[::-1])


def curve_on(page, index):
    return loss_at(page, drawn(page, index, "curves")[:, 1])


def lesson(page, name, *phrases):
    """Opens a lesson, checks that it says these things, and gives the ticked runs' paths."""
    choose(page, landscape=name.replace("_", " "))
    assert all(phrase in page.inner_text(".lesson") for phrase in phrases)
    window = sj.landscapes.ALL[name]().window
    ticked = [name for name in NAMES if page.get_by_label(name).is_checked()]
    return {name: path_on(page, NAMES.index(name), window) for name in ticked}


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


@pytest.mark.slow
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

        losses = np.clip(landscape.fn(expected.T), 1e-6, None)
        np.testing.assert_allclose(curve_on(page, NAMES.index(name)), losses, rtol=0.03)


def test_only_momentum_rolls_past_the_local_minimum(visit, usual):
    page = visit(usual)
    paths = lesson(page, "two_minima", "SGD stops in the first dip", "At the same step size")
    assert column(page, "rate")[0] == column(page, "rate")[1]
    for name in NAMES:
        end = [-1.5, 0.75] if name == "Momentum" else [1, -0.5]
        np.testing.assert_allclose(paths[name][-1], end, atol=0.05, err_msg=name)


def test_momentum_damps_sgds_zigzag_and_pulls_ahead(visit, usual):
    page = visit(usual)
    paths = lesson(page, "valley", "SGD zig-zags", "same step size, momentum damps", "AdaGrad")
    assert column(page, "rate")[0] == column(page, "rate")[1]
    x, y = paths["SGD"][:21].T
    assert np.all(y[1:] * y[:-1] < 0) and np.abs(y).min() > 0.05
    assert np.abs(np.diff(y)).sum() > 8 * np.abs(np.diff(x)).sum()
    assert np.abs(paths["Momentum"][15:, 1]).max() < 0.02
    assert np.all(paths["Momentum"][2:, 0] > paths["SGD"][2:, 0])
    assert np.all(curve_on(page, 1)[15:] < curve_on(page, 0)[15:] / 10)
    lengths = {name: np.hypot(*np.diff(path, axis=0).T).sum() for name, path in paths.items()}
    assert lengths["AdaGrad"] < lengths["SGD"] / 4

    assert "momentum keeps 0.6" in page.inner_text("footer")
    valley = sj.landscapes.valley()
    expected, _ = train(optax.sgd(0.039, momentum=0.6), valley.fn, np.float32(valley.init), 80)
    np.testing.assert_allclose(paths["Momentum"][1:], expected, atol=0.003)


def test_sgd_stalls_at_the_saddle_while_the_others_escape(visit, usual):
    page = visit(usual)
    paths = lesson(page, "saddle", "stalls at the saddle", "escape")
    assert np.linalg.norm(paths["SGD"][-30:], axis=1).max() < 0.15
    np.testing.assert_allclose(curve_on(page, 0)[-30:], 0.25, atol=0.015)
    for name in NAMES[1:]:
        np.testing.assert_allclose(paths[name][-1], [0, 1], atol=0.03, err_msg=name)


def test_only_newton_reaches_the_end_of_rosenbrocks_valley(visit, usual):
    paths = lesson(visit(usual), "rosenbrock", "SGD, which barely moves", "alone reaches")
    np.testing.assert_allclose(paths["Newton"][25], [1, 1], atol=0.01)
    assert all(np.linalg.norm(paths[name] - 1, axis=1).min() > 0.5 for name in NAMES[:-1])
    assert np.linalg.norm(paths["SGD"][-1] - paths["SGD"][0]) < 0.3


@pytest.mark.slow
def test_a_sentence_shows_only_beside_its_own_race(visit, usual):
    page = visit(usual)
    choose(page, landscape="saddle")
    box = page.locator("#map").bounding_box()
    for leave in lambda: click(page, 0.3, 0.8), lambda: choose(page, choice="tuned"):
        leave()
        choose(page)
        assert "stalls" not in page.inner_text("main")
        assert page.locator("#map").bounding_box() == box
        page.click("#reset")
        choose(page)
        assert "stalls" in page.inner_text("main")


@pytest.mark.slow
def test_each_choice_of_step_sizes_is_explained(visit, usual):
    page = visit(usual)
    for choice, rate, words in [
        ("lesson", "0.03", "not to rank"),
        ("small", "0.01", 'smaller than "lesson"'),
        ("large", "0.1", 'larger than "lesson"'),
        ("tuned", "0.3", "best"),
    ]:
        choose(page, choice=choice)
        assert column(page, "rate")[0] == rate and words in page.inner_text("#choice-meaning")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fn", "least_shown"),
    [
        ("logistic", logistic, 0),
        ("unbounded", lambda p: p[0] ** 2 - p[1] ** 2, -np.inf),
        ("far", lambda p: (p[0] - 50) ** 2 + (p[1] - 40) ** 2, 0.01),
    ],
)
def test_a_run_that_falls_off_the_map_shows_its_own_loss(visit, own, name, fn, least_shown):
    page = visit(own)
    choose(page, landscape=name)
    path, _ = train(optax.sgd(0.1), fn, np.float32([-1.4, 1.2]), 80)
    losses = np.maximum(fn(path.T), least_shown)
    np.testing.assert_allclose(curve_on(page, 0)[1:], losses, rtol=0.02)
    page.fill("#step", "20")
    np.testing.assert_allclose(float(column(page, "loss")[0]), losses[19], rtol=0.06)
    page.fill("#step", "80")
    assert page.inner_text("#loss-heading") == "Loss" and column(page, "where")[0] == "off the map"


@pytest.mark.slow
def test_the_axis_follows_the_runs_on_show(visit, own):
    page = visit(own)
    choose(page, landscape="fit")
    path, _ = train(optax.adam(0.3), exponential_fit, np.float32([-1.4, 1.2]), 80)
    losses = jax.vmap(exponential_fit)(path)
    np.testing.assert_allclose(curve_on(page, 1)[1:], losses, rtol=0.02)
    assert curve_on(page, 2)[-1] < 1e-5 < 0.1 < losses[-1]
    page.get_by_label("Newton").uncheck()
    assert ticks(page)[[0, -1]].tolist() == pytest.approx([0.1, 1e5])


def test_an_arrow_points_the_way_that_its_run_left(visit, own):
    page = visit(own)
    for index, minimum in (3, [50, 40]), (4, [-500, 0]):
        page.select_option("#landscape", index=index)
        choose(page)
        tip = """arrow => {
            const [centre, tip] = [arrow.getCTM(), arrow.getPointAtLength(0)];
            const { x, y } = new DOMPoint(tip.x, tip.y).matrixTransform(centre);
            return [x - centre.e, centre.f - y];
        }"""
        shown = page.locator("#paths [data-optimizer='0'] .exit").evaluate(tip)
        assert scipy.spatial.distance.cosine(shown, np.subtract(minimum, [-1.4, 1.2])) < 1e-3


def test_long_names_leave_room_for_everything_on_a_phone(visit, own):
    page = visit(own, width=320)
    page.select_option("#landscape", index=4)
    choose(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert page.locator("#reset").evaluate("button => button.scrollWidth <= button.clientWidth")


def test_a_touch_elsewhere_ends_the_fading_as_a_mouse_does(visit, usual):
    page = visit(usual, width=390, has_touch=True, is_mobile=True)
    choose(page)
    for _ in "untick", "tick":
        page.get_by_label("Adam").tap()
    assert page.locator("#paths .faded").count() > 0
    box = page.locator("#step").bounding_box()
    finger = page.context.new_cdp_session(page)
    for kind, shares in ("touchStart", [0.95]), ("touchMove", [0.5]), ("touchEnd", []):
        points = [{"x": box["x"] + at * box["width"], "y": box["y"] + 22} for at in shares]
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert 30 < len(drawn(page, 0)) < 50 and page.locator(".faded").count() == 0


@pytest.mark.slow
def test_everything_works_by_keyboard_at_phone_width(visit, usual):
    page, window = visit(usual, width=320), sj.landscapes.valley().window
    for key in "Tab", "ArrowDown":
        page.keyboard.press(key)
    before = path_on(page, 0, window)
    assert page.input_value("#landscape") == "valley"

    for key in "Tab", "Tab", "ArrowRight", "Shift+ArrowUp", "Tab", "ArrowDown", "ArrowDown":
        page.keyboard.press(key)
    after = path_on(page, 0, window)
    np.testing.assert_allclose(after[0] - before[0], [4 / 24, 4 * 4 / 24], atol=4 / 1024)
    assert page.locator(".where").first.inner_text() == f"diverged at step {len(after)}"

    for key in "Tab", "Tab", "Tab", "Space":
        page.keyboard.press(key)
    assert page.locator("#paths [data-optimizer='0'], #curves [data-optimizer='0']").count() == 0
    assert page.locator("#paths polyline").count() == 2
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
        point = np.array([-1.8, 0.6]) * (1 - 0.039 * np.array([1, 50])) ** step
        loss = sj.landscapes.valley().fn(point)
        assert float(column(page, "loss")[0]) == pytest.approx(loss, rel=0.04)
        shown = [float(text) for text in column(page, "where")[0].strip("()").split(",")]
        np.testing.assert_allclose(shown, point, atol=0.008)
    page.get_by_label("SGD").uncheck()
    opacities = "cells => cells.map(cell => Number(getComputedStyle(cell).opacity))"
    assert page.locator("td.loss").evaluate_all(opacities) == [0.45, 1, 1, 0.45, 0.45, 0.45]
    assert column(page, "rate")[-1].endswith("*") and "curvature" in page.inner_text("#footnote")


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_noise_floor_follows_the_batch_size(visit, usual):
    page = visit(usual)
    choose(page, landscape="gradient noise")
    assert "Ten times the batch size lowers that floor tenfold" in page.inner_text(".lesson")
    axis = ticks(page).tolist()
    for size in 1, 100, 10:
        choose(page, batch=str(size))
        floor = 0.2 / (2 - 0.2) / size
        assert float(column(page, "where")[0]) == pytest.approx(floor, rel=0.1)
        level = page.locator("#floors .floor").evaluate("line => line.getBBox().y")
        assert loss_at(page, level) == pytest.approx(floor, rel=0.1)
        assert floor / 2 < curve_on(page, 0)[30:].mean() < 2 * floor
        assert ticks(page).tolist() == axis and page.is_visible("#watch")


@pytest.mark.slow
def test_back_returns_to_the_same_menus_map_and_numbers(visit, usual):
    page = visit(usual)
    choose(page, landscape="valley", choice="large")
    click(page, 0.3, 0.8)
    page.get_by_label("AdaGrad").uncheck()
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("forced", ["none", "active"])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_newtons_line_stands_out_in_every_theme(visit, usual, scheme, forced):
    page = visit(usual, color_scheme=scheme, forced_colors=forced)
    choose(page, landscape="rosenbrock")

    def brightness():
        page.hover("h1")
        shots = [page.locator(one).screenshot() for one in ("#map", "#chart")]
        return [imread(io.BytesIO(shot))[..., :3].mean(axis=2) for shot in shots]

    with_line = brightness()
    page.add_style_tag(content="[data-optimizer='5'] { display: none }")
    for before, after in zip(with_line, brightness(), strict=True):
        assert np.sum(np.abs(before - after) > 0.6) > 150


@pytest.mark.slow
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
