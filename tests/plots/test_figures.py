"""Panels, legends, colours and mathematics."""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.legend import Legend
from matplotlib.text import Text

import sgdjax as sj
from sgdjax.plots import style
from tests.support.made_up import GRID, comparison, from_values, lifelike

PLOTS = [sj.plots.convergence, sj.plots.batch_size, sj.plots.heatmap]
METHODS = ["SGD", "SAGA", "mine"]

pytestmark = pytest.mark.filterwarnings("error")


def data_sets(count, methods=METHODS):
    """Each method's best settings differ from one data set to the next."""
    return {
        f"set {index}": {
            name: lifelike(batch_size=[1, 10], learning_rate=[0.01 * (1 + index + place), 3.0])
            for place, name in enumerate(methods)
        }
        for index in range(count)
    }


def named_lines(ax):
    return {line.get_label(): line for line in ax.lines if len(line.get_xdata())}


def texts(figure):
    (legend,) = figure.findobj(Legend)
    return [text.get_text() for text in legend.get_texts()]


def assert_legend_is_clear(figure):
    figure.draw_without_rendering()
    (legend,) = figure.findobj(Legend)
    box = legend.get_window_extent()
    assert all(figure.bbox.padded(1).contains(*corner) for corner in box.corners())
    assert not any(box.overlaps(ax.bbox) for ax in figure.axes)
    return box


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("plot", PLOTS)
def test_each_data_set_has_a_panel_at_a_columns_width(plot, count):
    ax = plot(results := data_sets(count))
    panels = [panel for panel in ax.figure.axes if panel.get_title()]
    assert ax is panels[0] and ax.figure.get_figwidth() == 3.25
    assert [panel.get_title().split("\n")[0] for panel in panels] == list(results)
    assert_legend_is_clear(ax.figure)
    assert all(panel.bbox.width > 0.9 * ax.figure.dpi for panel in panels)
    assert min(text.get_fontsize() for text in ax.figure.findobj(Text) if text.get_text()) >= 6


def test_panels_show_the_rankings_runs_under_one_name_each():
    results = data_sets(4)
    figure = sj.plots.convergence(results, width="page").figure
    assert texts(figure)[:3] == METHODS and figure.get_figwidth() == 6.75
    lines = [named_lines(ax)[name] for ax in figure.axes for name in METHODS]
    assert [line.get_ydata()[-1] for line in lines] == list(sj.results.ranking(results)["mean"])
    assert len({(line.get_label(), line.get_color(), line.get_marker()) for line in lines}) == 3


@pytest.mark.parametrize("setting", ["batch_size", "learning_rate"])
def test_a_setting_has_one_colour_on_all_panels(setting):
    scale = 1 if setting == "batch_size" else 0.01
    results = {
        name: lifelike(**{setting: [scale * x for x in grid]}, attrs={"data_fingerprint": name})
        for name, grid in {"p": [1, 10], "q": [10, 50]}.items()
    }
    first, second = map(named_lines, sj.plots.convergence(results).figure.axes)
    (shared,) = first.keys() & second.keys()
    assert first[shared].get_color() == second[shared].get_color()
    assert len({line.get_color() for line in (first | second).values()}) == 3


@pytest.mark.parametrize("plot", PLOTS[:2])
def test_given_axes_take_one_data_set_each_or_all_of_them(plot):
    figure, axes = plt.subplots(1, 2, figsize=(7, 3), layout="constrained")
    assert plot(data_sets(2), ax=axes) is axes[0]
    assert [ax.get_title().split("\n")[0] for ax in axes] == ["set 0", "set 1"]
    assert_legend_is_clear(figure)
    assert figure.get_size_inches().tolist() == [7, 3]
    figure, ax = plt.subplots()
    assert plot(data_sets(2), ax=ax) is ax and figure.axes == [ax]
    assert sum(text.startswith("mine on set 1") for text in texts(figure)) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_the_legend_goes_where_it_is_asked(count):
    results = data_sets(count)
    for place in ["right", "below", "above"]:
        figure = sj.plots.convergence(results, legend=place).figure
        box, last = assert_legend_is_clear(figure), figure.axes[-1].bbox
        sides = {"right": box.x0 > last.x1, "below": box.y1 < last.y0, "above": box.y0 > last.y1}
        assert sides[place]
    assert sj.plots.convergence(results, legend="lower left").get_legend()
    assert not sj.plots.convergence(results, legend=False).figure.findobj(Legend)


def test_a_colour_follows_from_the_name_alone():
    names = [f"method {index}" for index in range(20)] + METHODS
    together = style.method_styles(names)
    for name in names:
        assert style.method_styles([name])[name]["color"] == together[name]["color"]
    # Stored figures depend on these, so they must not change with the process or the release.
    assert [together[name]["color"] for name in METHODS] == ["#0072B2", "#117733", "#A50F15"]
    assert not {together[name]["color"] for name in names[:20]} & {*style.PALETTE}


def test_two_names_of_one_colour_differ_even_if_drawn_one_after_the_other():
    looks = style.method_styles(f"method {index}" for index in range(20))
    pair = next(
        (a, b) for a in looks for b in looks if a < b and looks[a]["color"] == looks[b]["color"]
    )
    at_once = sj.plots.convergence(comparison(**dict.fromkeys(pair, lifelike())))
    in_turn = sj.plots.convergence({pair[0]: lifelike()})
    sj.plots.convergence({pair[1]: lifelike()}, ax=in_turn)
    for ax in (at_once, in_turn):
        first, second = (named_lines(ax)[name] for name in pair)
        assert first.get_linestyle() != second.get_linestyle()
        assert first.get_marker() != second.get_marker()


def test_a_colour_can_be_chosen():
    ax = sj.plots.batch_size(data_sets(2), colors={"mine": "red"})
    assert [named_lines(ax)[name].get_color() for name in ("SGD", "mine")] == ["#0072B2", "red"]


@pytest.mark.parametrize("plot", [*PLOTS, sj.plots.profile, sj.plots.ranks])
def test_mathematics_is_opted_into(plot):
    name = r"SGD, $\gamma/\sqrt{k}$"
    figure = plot(data_sets(2, [name, "b"]), math=True).figure
    figure.draw_without_rendering()
    assert any(name in text.get_text() for text in figure.findobj(Text))
    figure = plot(data_sets(2, [name, "b"])).figure
    assert any(r"\$" in text.get_text() for text in figure.findobj(Text))


def test_long_titles_are_wrapped_clear_of_each_other():
    results = {letter * 60: one for letter, one in zip("mn", data_sets(2).values(), strict=True)}
    figure = sj.plots.convergence(results).figure
    figure.draw_without_rendering()
    first, second = (ax.title.get_window_extent() for ax in figure.axes)
    assert not first.overlaps(second) and figure.axes[0].bbox.height > 0.6 * figure.dpi


def test_ticks_of_a_logarithmic_axis_of_work_do_not_collide():
    results = data_sets(2)
    for methods in results.values():
        methods["mine"]["gradient_evaluations"] = 1e4 * methods["mine"]["gradient_evaluations"]
    ax = sj.plots.convergence(results)
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert ax.get_xscale() == "log" and not any(a.overlaps(b) for a, b in pairwise(boxes))


def test_the_profile_and_the_ranks_are_the_rankings():
    def arriving_at(record):
        return from_values([np.where(np.arange(11) < record, 1, 0.1)] * 2)

    records = {"p": (2, 4), "q": (6, 2), "r": (3, 99), "s": (1, 5)}
    results = {name: {"b": arriving_at(b), "a": arriving_at(a)} for name, (a, b) in records.items()}
    lines = named_lines(sj.plots.profile(results, target=0.5))
    for name, expected in {"a": [0.75, 0.75, 1, 1], "b": [0.25, 0.5, 0.5, 0.75]}.items():
        factors, shares = lines[name].get_data()
        assert list(shares[np.searchsorted(factors, [1, 2, 3, 5])]) == expected
        assert lines[name].get_drawstyle() == "steps-post"
    ax = sj.plots.ranks(results, target=0.5)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a (1.25)", "b (1.75)"]
    assert_legend_is_clear(ax.figure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"legend": "outside"}, "legend must be"),
        ({"width": "wide"}, "width must be"),
        ({"width": 240}, "inches"),
        ({"ax": []}, "each of the 1 data sets"),
        ({"ax": [], "width": 3}, "cannot go with ax"),
        ({"math": True}, "cannot typeset the name"),
        ({"colors": {r"$\bad$": "reddish"}}, "reddish"),
    ],
)
def test_bad_options_leave_no_figure(options, message):
    with pytest.raises(ValueError, match=message):
        sj.plots.convergence({r"$\bad$": lifelike(**GRID), "b": lifelike()}, **options)
    assert not plt.get_fignums()
