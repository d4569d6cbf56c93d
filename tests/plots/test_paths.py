import numpy as np
import optax
import pytest

import sgdjax as sj
from tests.support.made_up import from_values

VALLEY = sj.landscapes.valley()


def test_a_path_is_the_optimizers_own():
    ax = sj.plots.paths(VALLEY, {"SGD": sj.optim.sgd(0.03)}, steps=10)
    expected = np.array([-1.8, 0.6]) * (1 - 0.03 * np.array([1, 50])) ** np.arange(11)[:, None]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected, rtol=1e-5)
    assert (ax.get_xlim(), ax.get_ylim()) == VALLEY.window


def test_tracks_are_flat_for_any_number_of_parameters():
    bowl = sj.problems.from_function(
        lambda p: p["a"] ** 2 + p["b"] @ p["b"], {"a": 4.0, "b": np.ones(2)}
    )
    found = sj.plots.tracks(bowl, {"SGD": sj.optim.sgd(0.25)}, steps=2)
    np.testing.assert_allclose(found["SGD"], [[4, 1, 1], [2, 0.5, 0.5], [1, 0.25, 0.25]])
    with pytest.raises(ValueError, match="dict by name"):
        sj.plots.tracks(bowl, sj.optim.sgd(0.25))


def test_paths_that_leave_say_so_and_do_not_stretch_the_map():
    problem = sj.problems.from_function(lambda p: p["a"] ** 2 + p["b"] ** 2, {"a": 1.0, "b": 1.0})
    runs = {"$near$": [[1, 1], [0, 0]], "far": [[1, 1], [500, 0]], "lost": [[1, 1], [np.nan, 0]]}
    ax = sj.plots.paths(problem, runs)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels[:3] == [r"\$near\$", "far (ends off the map)", "lost (diverged)"]
    assert ax.get_xlim() == ax.get_ylim() == (-0.25, 1.25)


def test_only_a_path_that_ends_far_away_and_higher_has_diverged():
    bowl = sj.problems.from_function(lambda p: (p - 1e6) @ (p - 1e6), [0.0, 0.0])
    runs = {"a": sj.optim.sgd(0.25), "b": sj.optim.sgd(1.1)}
    ax = sj.plots.paths(bowl, runs, steps=20, window=((-2, 2), (-2, 2)))
    assert [line.get_label() for line in ax.lines[:2]] == ["a (ends off the map)", "b (diverged)"]


def test_a_result_gives_its_best_run():
    result = from_values([[[9, 5]], [[9, 1]]], learning_rate=[0.1, 0.2])
    result = result.assign(x=result["suboptimality"] / 10, y=-result["suboptimality"] / 10)
    ax = sj.plots.paths(VALLEY, result)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0.9, -0.9], [0.1, -0.1]])


@pytest.mark.parametrize(
    ("problem", "runs", "message"),
    [
        (sum, {}, "from_function"),
        (sj.problems.ridge(np.eye(3), np.ones(3)), {}, "this one has 3"),
        (VALLEY, {"SGD": sj.optim.sgd}, "'SGD' must be a built optimizer"),
        (VALLEY, [sj.optim.sgd(0.1)], "a dict by name"),
        (VALLEY, from_values([[9, 1]]), "'x' was not recorded"),
    ],
)
def test_bad_arguments(problem, runs, message):
    with pytest.raises(ValueError, match=message):
        sj.plots.paths(problem, runs)


def test_a_schedule_free_path_is_of_the_point_that_is_scored():
    rule, point = optax.contrib.schedule_free_sgd(0.1), np.float32([8.0])
    state = rule.init(point)
    for _ in range(5):
        update, state = rule.update(2 * point, state, point)
        point = point + update
    track = sj.plots.tracks(sj.problems.from_function(lambda w: w @ w, [8.0]), {"a": rule}, steps=5)
    expected = optax.contrib.schedule_free_eval_params(state, point)
    np.testing.assert_allclose(track["a"][-1], expected, rtol=1e-5)
