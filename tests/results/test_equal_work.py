import numpy as np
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
