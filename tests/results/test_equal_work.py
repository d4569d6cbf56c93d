import numpy as np
import optax
import pytest

import sgdjax as sj
from tests.support.made_up import N, comparison, from_values

RATES = [0.1, 1.0]


def error(passes, rate):
    """The larger step size is ahead until about 18 passes, and then sits at its noise floor."""
    return np.exp(-3 * rate * passes) + 0.005 * rate**3


def running(epochs, *, records=50, cost=1.0, batch_size=1):
    """A sweep that spends `cost` gradients on each example, in whole steps as a real one does."""
    steps = np.ceil(np.arange(records + 1) * np.ceil(epochs * N / batch_size) / records)
    work = steps * batch_size * cost
    values = [[error(work / N, rate)] * 2 for rate in RATES]
    result = from_values(values, batch_size=batch_size, learning_rate=RATES)
    result = result.assign_coords(step=("record", steps), epoch=("record", steps * batch_size / N))
    return result.assign(gradient_evaluations=("record", work))


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (running(15), running(15, cost=41 / 15), 15),
        (running(1), running(30, records=300), 1),
        (running(1), running(30), 0.6),
    ],
    ids=["costlier", "longer", "coarse records"],
)
def test_one_method_ties_with_itself_whatever_it_spends(first, second, passes):
    tree = comparison(first=first, second=second)
    table = sj.summary(tree)
    np.testing.assert_allclose(table["passes"], passes, rtol=0.05)
    np.testing.assert_allclose(table["mean"], error(table["passes"], 1.0))
    assert table["difference"].abs().max() <= 0.1 * table["mean"].min()
    assert "compared at equal work: " in sj.results.to_markdown(table)
    for results in (tree, {"first": first, "second": second}):
        assert sj.best(results)["second"]["learning_rate"] == table["learning_rate"][1] == 1
    assert sj.best(tree, equal_work=False)["second"]["learning_rate"] == 0.1
    assert sj.summary(tree, equal_work=False)["learning_rate"][1] == 0.1


def test_settings_of_one_method_are_tuned_at_equal_work():
    result = from_values([[[9, 5, 4]], [[9, 6, 1]]], learning_rate=RATES)
    result["gradient_evaluations"] = result["gradient_evaluations"] * [[[1]], [[2]]]
    assert sj.best(result)["learning_rate"] == 0.1


@pytest.mark.parametrize("epochs", [0.5, 1, 2.3, 7])
def test_rounding_to_whole_steps_is_not_unequal_work(epochs):
    runs = {str(size): running(epochs, batch_size=size) for size in (1, 7, 33, 64, 99, 100)}
    table = sj.summary(comparison(**runs))
    assert table["equal_work"].all() and not table["cut_short"].any()
    assert table["difference"].count() == len(runs) - 1


def test_batch_sizes_with_their_own_rows_keep_their_own_work():
    result = from_values([[[9, 5, 4]], [[9, 6, 1]]], batch_size=[1, 2])
    result["gradient_evaluations"] = result["gradient_evaluations"] * [[[1]], [[2]]]
    assert sj.summary(result)["mean"].tolist() == [4, 1]
    assert sj.results.readable(sj.summary(result))["passes"].tolist() == ["2", "4"]
    assert sj.summary(result, by=())["batch_size"].tolist() == [1]


def test_a_method_with_no_record_in_the_budget_is_neither_baseline_nor_paired():
    table = sj.summary(comparison(short=running(0.2), long=running(30, records=1)))
    assert table["baseline"][0] == "short" and table["difference"].isna().all()
    assert table["equal_work"].tolist() == [True, False]
    assert "no record near that work" in sj.results.to_markdown(table)


def test_a_diverged_run_does_not_set_the_budget():
    lost = running(1).assign(diverged=True)
    assert sj.summary(comparison(lost=lost, fine=running(30)))["passes"][1] == 30


def scheduled(result):
    return result.assign_attrs(step_size_rule="schedule")


def test_a_scheduled_run_is_judged_only_at_its_end():
    results = {"short": scheduled(running(1)), "long": scheduled(running(30, records=300))}
    final, table = error(30, 0.1), sj.summary(results)
    assert sj.best(results)["long"]["learning_rate"] == table["learning_rate"][1] == 0.1
    assert table["passes"].tolist() == [1, 30] and table["mean"][1] == pytest.approx(final)
    ranking, verdict = sj.results.ranking(results), sj.verdict(results)
    assert ranking["rank"].tolist() == [2, 1] and ranking["mean"][1] == pytest.approx(final)
    assert verdict.winner == {"method": "long", "batch_size": 1, "learning_rate": 0.1}
    for text in (verdict, sj.results.to_markdown(table), sj.results.to_markdown(ranking)):
        assert "did unequal work" in text and "no record" not in text
    assert "long, step size 0.1" in sj.plots.convergence(results).get_legend_handles_labels()[1]
    cells = sj.plots.heatmap(results).images[0]
    assert cells.get_array()[1, 0] == pytest.approx(final)
    assert cells.colorbar.ax.get_ylabel().endswith("after unequal work")


def test_runs_without_a_schedule_are_read_where_the_schedule_ends():
    table = sj.summary({"a": running(1), "b": scheduled(running(6)), "c": running(30)})
    assert table["passes"].tolist() == [1, 6, 6]


def test_schedules_of_equal_epochs_did_equal_work():
    runs = {str(size): scheduled(running(1, batch_size=size)) for size in (1, 7, 64, 99)}
    assert sj.summary(runs)["equal_work"].all() and "unequal" not in sj.verdict(runs)


def test_a_scheduled_run_that_missed_the_target_is_not_read_midway():
    fast = from_values([[1, 0.49 + luck, 0.4] for luck in (-0.1, 0, 0.1)])
    slow = from_values([[1, 0.51 - luck, 0.6] for luck in (-0.1, 0, 0.1)])
    assert sj.verdict({"fast": fast, "slow": slow}, target=0.5).ties == ("slow",)
    assert sj.verdict({"fast": fast, "slow": scheduled(slow)}, target=0.5).ties == ()


COSINE = optax.cosine_decay_schedule(0.1, 8)


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        ({"learning_rate": 0.1}, 2),
        ({"learning_rate": "switching"}, 2),
        ({"optimizer": optax.adam(0.1)}, 2),
        ({"learning_rate": COSINE}, 8),
        ({"learning_rate": "theory", "schedule": lambda _: COSINE}, 8),
        ({"optimizer": optax.adam(COSINE)}, 8),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)(COSINE)}, 8),
    ],
)
def test_a_schedule_is_known_wherever_it_is_given(method, steps):
    problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0], l2=0.1)
    short = sj.sweep(problem, batch_size=2, learning_rate=0.1, seeds=1, steps=2)
    long = sj.sweep(problem, batch_size=2, seeds=1, steps=8, **method)
    assert sj.summary({"short": short, "long": long})["passes"].tolist() == [2, steps]
