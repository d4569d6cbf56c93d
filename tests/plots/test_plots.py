"""What holds for every plot of a result."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

import sgdjax as sj
from sgdjax.plots import style
from tests.support.made_up import GRID, SHAPES, comparison, from_values, lifelike

PLOTS = [sj.plots.convergence, sj.plots.batch_size, sj.plots.heatmap]
PLOTS.append(functools.partial(sj.plots.batch_size, y="final"))

pytestmark = pytest.mark.filterwarnings("error")


def labelled(ax):
    return {line.get_label(): line for line in ax.lines if not line.get_label().startswith("_")}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("plot", PLOTS)
def test_every_shape_draws_on_the_given_axes(plot, shape):
    figure, ax = plt.subplots(figsize=(3, 2))
    assert plot(SHAPES[shape](), ax=ax) is ax
    figure.draw_without_rendering()
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()
    assert figure.get_size_inches().tolist() == [3, 2]


@pytest.mark.parametrize("plot", PLOTS)
def test_names_stay_text(plot):
    result = from_values([[9, 1]], metric=r"$\bad$")
    ax = plot(comparison(**{r"$\worse$": result, "_hidden": result}))
    ax.figure.draw_without_rendering()  # Typesetting these names would raise.
    drawn = " ".join(text.get_text() for text in ax.figure.findobj(Text))
    for name in (r"\$\bad\$", r"\$\worse\$", "_hidden"):
        assert name in drawn


def test_a_method_keeps_its_colour_in_every_plot_and_company():
    both = comparison(mine=lifelike(), Adam=lifelike())
    axes = [sj.plots.convergence(both), sj.plots.batch_size(both)]
    colors = [
        {labelled(ax)[name].get_color() for ax in [*axes, sj.plots.convergence(both[name])]}
        for name in both.children
    ]
    assert colors == [{"#A50F15"}, {"#D55E00"}]


def test_thirty_methods_look_different():
    looks = style.method_styles(f"method {index}" for index in range(30))
    assert len({tuple(look.values()) for look in looks.values()}) == 30


@pytest.mark.parametrize("plot", PLOTS)
def test_a_long_name_is_wrapped_and_leaves_room_to_draw(plot):
    ax = plot(sj.results.as_tree({"SGD 1/k": lifelike(), "n" * 300: lifelike()}))
    ax.figure.draw_without_rendering()
    drawn = "".join(text.get_text() for text in ax.figure.findobj(Text)).replace("\n", "")
    assert "SGD 1/k" in drawn and "n" * 300 in drawn
    assert ax.figure.get_figwidth() < 12 and ax.bbox.width > 0.3 * ax.figure.dpi


def test_a_second_metric_is_drawn_at_the_tables_settings():
    result = from_values([[[9, 1]], [[9, 2]]], learning_rate=[0.1, 0.2])
    result["test_accuracy"] = result["suboptimality"].copy(data=[[[0.5, 0.6]], [[0.5, 0.9]]])
    tree = comparison(a=result, b=result)
    for tune_on, rate, final in [(None, 0.1, 0.6), ("test_accuracy", 0.2, 0.9)]:
        ax = sj.plots.convergence(tree, "test_accuracy", tune_on=tune_on)
        assert labelled(ax)[f"a, step size {rate}"].get_ydata()[-1] == final
        assert ("tuned on suboptimality" in legend(ax)) == (tune_on is None)
        (box,) = sj.plots.heatmap(result, "test_accuracy", tune_on=tune_on).patches
        assert box.get_x() + 0.5 == [0.1, 0.2].index(rate)


def test_settings_are_chosen_and_shown_at_equal_work():
    long = from_values([[[9, 5, 1]], [[9, 4, 3]]], learning_rate=[0.1, 0.2])
    tree = comparison(short=from_values([[9, 6]]), long=long)
    lines = labelled(sj.plots.convergence(tree))
    assert "long, step size 0.2" in lines
    assert lines["compared here, at equal work"].get_xydata().tolist() == [[1, 6], [1, 4]]
    assert sj.plots.heatmap(tree).images[0].get_array()[1].tolist() == [5, 4]


class TestConvergence:
    @pytest.mark.parametrize("lost", [0, np.inf])
    def test_an_accuracy_is_marked_where_its_run_diverged(self, lost):
        result = from_values([[0.5, 0.7, lost, lost]], metric="accuracy").assign(diverged=True)
        ax = sj.plots.convergence(result)
        assert [list(ln.get_xdata()) for ln in ax.lines if ln.get_marker() == "x"] == [[2], []]

    def test_lines_are_means_and_bands_are_percentiles(self):
        result = lifelike(**GRID)
        ax = sj.plots.convergence(result)
        runs = result["suboptimality"].sel(batch_size=1, learning_rate=0.01)
        line = labelled(ax)["batch size 1, step size 0.01"]
        np.testing.assert_allclose(line.get_xydata(), np.c_[runs["epoch"], runs.mean("seed")])
        x, y = ax.collections[0].get_paths()[0].vertices.T
        np.testing.assert_allclose(np.unique(y[x == 10]), np.percentile(runs[:, -1], [10, 90]))
        assert ax.get_yscale() == "log"
        assert "lines: mean of 4 seeds\nbands: 10% to 90% of seeds" in legend(ax)

    def test_divergence_is_shown_and_does_not_flatten_the_rest(self):
        values = [[[1, 0.1, 0.01, 0.001]], [[1, 1e30, np.inf, np.inf]]]
        ax = sj.plots.convergence(from_values(values, learning_rate=[0.1, 3.0]))
        assert "step size 3 (1/1 diverged)" in legend(ax)
        assert [list(ln.get_xdata()) for ln in ax.lines if ln.get_marker() == "x"] == [[2], []]
        assert 1 < ax.get_ylim()[1] < 2
        hidden = sj.plots.convergence(lifelike(**GRID), others=False)
        assert "another setting diverged" in legend(hidden)

    def test_thirty_curves_differ_and_their_legend_hides_nothing(self):
        ax = sj.plots.convergence(lifelike(learning_rate=list(np.geomspace(1e-3, 0.9, 30))))
        ax.figure.draw_without_rendering()
        assert len({(to_hex(ln.get_color()), ln.get_linestyle()) for ln in ax.lines}) == 30
        box, page = ax.get_legend().get_window_extent(), ax.figure.bbox
        assert ax.bbox.x1 < box.x0 < box.x1 <= page.x1
        assert box.y0 >= 0
        assert ax.bbox.width > 4 * ax.figure.dpi

    def test_a_crowd_of_methods_and_batch_sizes_labels_each_method_once(self):
        sweep = lifelike(batch_size=[1, 2, 5, 10, 50])
        ax = sj.plots.convergence(comparison(**dict.fromkeys("abcdef", sweep)))
        assert legend(ax)[:6] == [f"{name}, batch size 10" for name in "abcdef"]
        assert sum(len(line.get_xdata()) > 0 for line in ax.lines) == 30

    def test_each_batch_size_has_one_marker_of_its_own(self):
        sizes = [1, 2, 5, 10, 20, 50]
        tree = comparison(sgd=lifelike(batch_size=sizes), adam=lifelike(batch_size=sizes[1:]))
        lines = labelled(sj.plots.convergence(tree))
        sgd = [lines[f"sgd, batch size {size}"].get_marker() for size in sizes]
        assert len(set(sgd)) == len(sizes)
        assert [lines[f"adam, batch size {size}"].get_marker() for size in sizes[1:]] == sgd[1:]

    def test_the_bound_is_drawn_over_the_distance_only(self):
        result = lifelike()
        result["squared_distance"] = 2 * result["suboptimality"]
        result["bound"] = 50 / (1 + result["record"])
        ax = sj.plots.convergence(result)
        dotted = next(line for line in ax.lines if line.get_linestyle() == ":")
        np.testing.assert_array_equal(dotted.get_ydata(), result["bound"])
        assert ax.get_ylim()[1] > 50
        assert "bound on the mean" not in legend(sj.plots.convergence(result, "suboptimality"))

    def test_bounds_of_one_colour_have_their_curves_dashes(self):
        result = lifelike(batch_size=[1, 10]).assign(bound=50.0)
        result = result.rename(suboptimality="squared_distance")
        ax = sj.plots.convergence(comparison(a=result, b=result), "squared_distance")
        bounds = [line for line in ax.lines if 50 in line.get_ydata()]
        assert [line.get_linestyle() for line in bounds] == ["-", "--"] * 2

    def test_extra_work_is_on_the_axis(self):
        costly = lifelike()
        costly["gradient_evaluations"] = 30 * costly["gradient_evaluations"]
        ax = sj.plots.convergence(comparison(sgd=lifelike(), newton=costly))
        assert labelled(ax)["newton"].get_xdata()[-1] == 300
        assert (ax.get_xlabel(), ax.get_xscale()) == ("passes over the data", "symlog")

    @pytest.mark.parametrize("course", [[0, -2, -3], [0, 2, 3]])
    def test_a_metric_that_starts_at_zero_stays_in_view(self, course):
        result = from_values([[course], [[0, 1e9, 1e20]]], learning_rate=[0.1, 1.0], metric="mine")
        ax = sj.plots.convergence(result)
        assert ax.get_yscale() == "linear"
        np.testing.assert_allclose(ax.get_ylim(), [min(course), max(course)], atol=0.2)

    @pytest.mark.parametrize(
        ("metric", "floor"),
        [("suboptimality", "rounding_floor"), ("gradient_norm", "gradient_norm_floor")],
    )
    def test_the_rounding_floor_is_named(self, metric, floor):
        result = from_values([[1, 1e-7]], metric=metric, attrs={floor: 1e-7})
        assert "rounding floor" in legend(sj.plots.convergence(result))


class TestBatchSize:
    @pytest.mark.parametrize(
        ("y", "column"), [("gradient_evaluations", "gradients"), ("step", "steps")]
    )
    def test_points_are_the_summary(self, y, column):
        result = lifelike(**GRID).isel(batch_size=[2, 0, 1])
        table = sj.summary(result).sort_values("batch_size")
        ax = sj.plots.batch_size(result, y=y, optimal=20)
        expected = table[["batch_size", f"{column}_to_target"]]
        np.testing.assert_array_equal(labelled(ax)["sgd"].get_xydata(), expected)
        assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
        assert "predicted: 20" in legend(ax)

    def test_final_values_need_no_target(self):
        result = lifelike(**GRID)
        ax = sj.plots.batch_size(comparison(a=result, b=lifelike(learning_rate=3.0)), y="final")
        finals = result["suboptimality"][..., -1].mean("seed").min("learning_rate")
        np.testing.assert_allclose(labelled(ax)["a"].get_xydata(), np.c_[[1, 10, 50], finals])
        assert "no setting worked" in legend(ax) and ax.get_ylabel().endswith("at equal work")

    def test_methods_at_one_batch_size_stand_side_by_side(self):
        ax = sj.plots.batch_size(comparison(**dict.fromkeys("abc", lifelike(batch_size=10))))
        a, b, c = (labelled(ax)[name].get_xdata()[0] for name in "abc")
        assert ax.get_xlim()[0] < a < b < c < ax.get_xlim()[1]
        assert list(ax.get_xticks()) == [10]

    @pytest.mark.parametrize("crossings", [[4, 8], [4, 5, 8]])
    def test_the_band_comes_from_the_seeds_own_crossings(self, crossings):
        runs = [2.0 ** (-4 * np.arange(12) / crossing) for crossing in crossings]
        result = from_values([runs, runs], batch_size=[1, 2])
        band = sj.plots.batch_size(result, target=1 / 16, y="epoch").collections[0]
        ends = np.unique(band.get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(ends, np.percentile(crossings, [10, 90]))

    def test_misses_and_upper_bounds_are_marked(self):
        ax = sj.plots.batch_size(
            from_values([[[9, 1, 1]], [[9, 8, 7]]], batch_size=[1, 2]), target=2
        )
        assert {"target not reached", "at most: by the first record"} < set(legend(ax))


class TestHeatmap:
    def test_cells_are_final_means_at_the_best_of_the_other_settings(self):
        result = lifelike(**GRID, rho=[0.5, 0.9])
        ax = sj.plots.heatmap(result)
        expected = result["suboptimality"].isel(record=-1).mean("seed").min("rho")
        np.testing.assert_allclose(ax.images[0].get_array().filled(np.inf), expected)
        assert [patch.get_x() for patch in ax.patches if patch.get_hatch()] == [2.5] * 3
        outlined = [patch.get_x() + 0.5 for patch in ax.patches if not patch.get_fill()]
        assert outlined == list(expected.argmin("learning_rate"))

    def test_one_seed_is_no_mean_and_a_short_scale_has_plain_numbers(self):
        ax = sj.plots.heatmap(from_values([[[9, 0.3]], [[9, 5.7]]], learning_rate=[0.1, 1.0]))
        bar = ax.images[0].colorbar.ax
        assert bar.get_ylabel().endswith("one seed")
        assert {"0.5", "1", "2", "5"} <= {label.get_text() for label in bar.get_yticklabels()}
        assert [text.get_text() for text in ax.texts] == ["3.0e-1", "5.7e0"]

    @pytest.mark.parametrize(
        ("grid", "x", "y"),
        [
            ({"learning_rate": [0.1, 0.5], "decay": [0.999, 0.9999]}, "step size", "decay"),
            ({"decay": [0.1, 0.5], "rho": [0.5, 0.9]}, "decay", "rho"),
            ({"batch_size": [1, 10], "decay": [0.1, 0.5]}, "decay", "batch size"),
            ({"learning_rate": [0.1, 0.5]}, "step size", "batch size"),
        ],
    )
    def test_its_axes_are_the_settings_that_vary(self, grid, x, y):
        result = lifelike(**{"batch_size": [10]} | grid)
        ax, finals = sj.plots.heatmap(result), result["suboptimality"][..., -1].mean("seed")
        assert (ax.get_xlabel(), ax.get_ylabel()) == (x, y)
        np.testing.assert_allclose(*map(np.unique, (ax.images[0].get_array().data, finals)))
        rows = [label.get_text() for label in ax.get_yticklabels()]
        assert y != "decay" or rows == ["0.999", "0.9999"]

    def test_any_two_settings_can_be_its_axes(self):
        ax = sj.plots.heatmap(lifelike(**GRID, rho=[0.5, 0.9]), x="rho", y="learning_rate")
        assert [label.get_text() for label in ax.get_xticklabels()] == ["0.5", "0.9"]
        assert ax.images[0].get_array().shape == (4, 2)


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        (sj.plots.convergence, {"x": "days"}, "x must be one of epoch"),
        (sj.plots.batch_size, {"y": "seconds"}, "seconds_per_step"),
        (sj.plots.heatmap, {"x": "batch_size", "y": "batch_size"}, "both 'batch_size'"),
        (sj.plots.batch_size, {"y": "final", "target": 1}, "go with work"),
        (sj.plots.heatmap, {"y": "rho"}, "y must be one of batch_size, learning_rate"),
    ],
)
def test_bad_arguments_leave_no_figure(plot, options, message):
    with pytest.raises(ValueError, match=message):
        plot(lifelike(), **options)
    assert not plt.get_fignums()
