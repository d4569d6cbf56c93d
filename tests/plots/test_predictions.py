import numpy as np
import optax
import pytest

import sgdjax as sj

X = np.random.default_rng(0).normal(size=(30, 3))
PROBLEM = sj.problems.ridge(X, X[:, 0] + np.arange(30) % 2, l2=0.1)


@pytest.mark.slow
def test_the_bound_the_exact_curve_and_the_runs_share_a_plot():
    ax = sj.plots.prediction(PROBLEM, batch_size=3, epochs=4, records=8, seeds=512)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert {"exact mean", "bound on the mean"} <= set(labels)
    measured, bound, exact = (line for line in ax.lines if len(line.get_xdata()))
    np.testing.assert_allclose(exact.get_xdata(), measured.get_xdata())
    np.testing.assert_allclose(exact.get_ydata(), measured.get_ydata(), rtol=0.15)
    assert np.all(bound.get_ydata() >= exact.get_ydata())


def test_a_shape_multiplies_each_step_size_and_has_no_bound():
    ax = sj.plots.prediction(
        PROBLEM,
        "suboptimality",
        x="step",
        sampler=sj.samplers.full,
        learning_rate=[0.1, 0.3],
        schedule=lambda steps: optax.linear_schedule(1.0, 0.5, steps),
        steps=6,
        seeds=1,
    )
    curves = [line.get_ydata() for line in ax.lines if len(line.get_xdata())]
    np.testing.assert_allclose(curves[:2], curves[2:], rtol=1e-3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metric": "loss"}, "metric must be"),
        ({"x": "seconds"}, "x must be"),
        ({"optimizer": sj.optim.adam}, "plain SGD"),
        ({"sampler": sj.samplers.shuffle}, "do not cover shuffle"),
    ],
)
def test_what_has_no_prediction_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        sj.plots.prediction(PROBLEM, batch_size=3, learning_rate=0.1, steps=5, **given)
