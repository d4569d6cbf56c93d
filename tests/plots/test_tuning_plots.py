import json

import matplotlib.pyplot as plt
import numpy as np
import pytest

import sgdjax as sj
from tests.support.made_up import GRID, SHAPES, lifelike
from tests.support.scaling import SIZES, diverged, tuned

PLOTS = sj.plots.steps_to_target, sj.plots.best_step_size, sj.plots.sensitivity


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    plt.close("all")


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def line(ax, label):
    [found] = [one for one in ax.lines if one.get_label().startswith(label)]
    return np.array(found.get_data(), float)


def test_steps_are_drawn_with_their_fit_its_knee_and_perfect_scaling():
    ax = sj.plots.steps_to_target(tuned(fewest=50, critical=64, noise=0))
    sizes, steps = line(ax, "sgd: critical 6")
    np.testing.assert_allclose(steps, 50 * (1 + 64 / sizes), rtol=0.07)
    [ring] = [one for one in ax.lines if one.get_fillstyle() == "none"]
    np.testing.assert_allclose(np.ravel(ring.get_data()), [64, 100], rtol=0.07)
    [fit] = [one for one in ax.lines if len(one.get_xdata()) == 100]
    np.testing.assert_allclose(fit.get_ydata(), 50 * (1 + 64 / fit.get_xdata()), rtol=0.07)
    np.testing.assert_allclose(line(ax, "perfect").prod(axis=0), (sizes * steps).min())


def test_no_knee_is_marked_where_there_is_none():
    ax = sj.plots.steps_to_target(tuned(critical=1e6, fewest=0.1))
    assert not any("critical" in label for label in labels(ax))


def test_the_noise_scale_is_the_one_passed_or_else_its_average_over_the_progress_made():
    result = tuned(sizes=[10], steps=[1000], noise=0)
    # By steps, half is at 10 and half at 90. Those do 1/2 and 1/10 of a noiseless step each.
    noise = (10 + 80 * (result["step"] > 500)).broadcast_like(result["suboptimality"])
    result = result.assign(noise_scale=noise)
    [label] = [text for text in labels(sj.plots.steps_to_target(result)) if "sgd" in text]
    assert float(label.split()[-1]) == pytest.approx((10 / 2 + 90 / 10) / (1 / 2 + 1 / 10), rel=0.1)
    ax = sj.plots.steps_to_target(result, noise_scale=5000)
    assert "predicted by the noise scale: 5,000" in labels(ax)
    assert ax.get_xlim()[1] > 5000
    with pytest.raises(ValueError, match="positive, finite"):
        sj.plots.steps_to_target(result, noise_scale=np.inf)


def test_best_step_sizes_are_the_winners():
    sizes, rates = line(sj.plots.best_step_size(tuned()), "sgd")
    assert sizes.tolist() == list(SIZES)
    np.testing.assert_allclose(rates, sizes / (sizes + 64), rtol=1e-3)


def test_a_real_tuning_gets_the_theory_its_trials_and_code_that_repeats_its_runs():
    X = np.random.default_rng(0).normal(size=(40, 3))
    problem, test = sj.problems.ridge(X, X[:, 0], l2=0.1), sj.problems.ridge(X[:9], X[:9, 1])
    result = sj.tune(problem, batch_size=40, steps=5, seeds=2, test=test)

    _, theory = line(sj.plots.best_step_size(result, problem=problem), "largest")
    assert theory == pytest.approx(1 / (2 * (np.linalg.eigvalsh(X.T @ X / 40)[-1] + 0.1)), 1e-4)
    adam = result.assign_attrs(factory=json.dumps(["sj.optim.adam", {}]))
    assert labels(sj.plots.best_step_size(adam, problem=problem)) == ["sgd"]
    with pytest.raises(ValueError, match="these results come from"):
        sj.plots.best_step_size(result, problem=test)

    raced = sj.tuning.trials(result).query("stage != 'scout'")
    raced = raced[raced["value"] <= float(result["suboptimality"][0, 0])]
    points = sj.plots.sensitivity(result).collections[0].get_offsets()
    np.testing.assert_allclose(np.ma.compress_rows(points), raced[["learning_rate", "value"]])
    with pytest.raises(ValueError, match="only what it was tuned for"):
        sj.plots.sensitivity(result, "loss")

    answer, namespace, w = sj.verdict(result), {}, np.zeros(3)
    exec(answer.optax, namespace)
    state = namespace["optimizer"].init(w)
    for _ in range(5):
        update, state = namespace["optimizer"].update(X.T @ (X @ w - X[:, 0]) / 40 + w / 10, state)
        w = w + update
    np.testing.assert_allclose(w, result["params"][0], atol=1e-5)
    assert f"error) is {np.sqrt(np.mean((X[:9] @ w - X[:9, 1]) ** 2)):.4g} (" in answer


def test_a_sweeps_step_sizes_are_drawn_with_those_that_diverged_on_top():
    result = lifelike(**GRID)
    ax = sj.plots.sensitivity(result, batch_size=10)
    rates, values = line(ax, "sgd, batch size 10")
    finals = result["suboptimality"].sel(batch_size=10).isel(record=-1).mean("seed").values
    assert rates.tolist() == GRID["learning_rate"]
    np.testing.assert_allclose(values, [*finals[:3], np.nan])
    assert "diverged or ended worse" in labels(ax)
    with pytest.raises(ValueError, match="those that were run are: 1 10 50"):
        sj.plots.sensitivity(result, batch_size=7)


def test_runs_that_end_before_the_target_are_not_drawn_as_reaching_it():
    ax = sj.plots.sensitivity(lifelike(**GRID), target=0.2, batch_size=50)
    # exp(-2 * rate * passes) is under 0.2 after 2 passes at 0.5, and 9 at 0.1.
    np.testing.assert_allclose(line(ax, "sgd")[1], [np.nan, 9, 2, np.nan])
    assert "more: ended before the target" in labels(ax)


@pytest.mark.parametrize("plot", PLOTS)
@pytest.mark.parametrize("shape", [*SHAPES, "tuning that diverged"])
def test_every_shape_of_result_is_drawn(plot, shape):
    result = SHAPES.get(shape, lambda: diverged(tuned()))()
    if shape == "built optimizer" and plot is not sj.plots.steps_to_target:
        with pytest.raises(ValueError, match="no step size"):
            plot(result)
        return
    ax = plot(result)
    ax.figure.draw_without_rendering()
    assert ax.get_xscale() == "log"
