import numpy as np
import pytest
from scipy import stats

import sgdjax as sj
from sgdjax.results import mean_ranks, performance_profile, ranking
from tests.support.made_up import SHAPES, comparison, from_values, lifelike

pytestmark = pytest.mark.filterwarnings("error")


def ending_at(finals, **others):
    finals = np.asarray(finals, float)
    return from_values(np.stack([np.full_like(finals, 1e3), finals], axis=-1), **others)


def arriving_at(record):
    """Falls from 1 to 0.1 at this record of ten."""
    return from_values([np.where(np.arange(11) < record, 1, 0.1)] * 2)


def tied(**methods):
    return list(ranking(comparison(**methods)).query("is_tied")["method"])


@pytest.mark.parametrize("measure", ["final", "passes"])
@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "one record selected"])
def test_every_shape_has_a_row_for_each_method_at_the_summarys_score(shape, measure):
    results = SHAPES[shape]()
    table = ranking(results, measure=measure)
    targets = dict(table[["data", "target"]].dropna().values) if "target" in table else {}
    summary = sj.summary(results, by=(), target=targets or None)
    expected = summary["mean" if measure == "final" else "epochs_to_target"].fillna(np.inf)
    assert list(table["method"]) == list(summary["method"])
    np.testing.assert_allclose(table["mean"], expected)


@pytest.mark.parametrize("seeds", [3, 16])
@pytest.mark.parametrize("target", [None, 0.1])
def test_two_copies_of_a_noisy_method_tie(seeds, target):
    random = np.random.default_rng(seeds)

    def copy():
        luck = random.lognormal(0, 0.7, (seeds, 1)) * random.lognormal(0, 0.3, (seeds, 61))
        return from_values(luck * 10 * 0.85 ** np.arange(61))

    trials = {str(trial): {"a": copy(), "b": copy()} for trial in range(100)}
    assert ranking(trials, target=target).groupby("data")["is_tied"].all().mean() >= 0.9


def test_pairing_finds_a_small_gap_that_shared_luck_hides():
    luck, noise = np.random.default_rng(0).normal(size=(2, 16))
    a, behind, level = (
        10 + luck,
        10.05 + luck + noise / 100,
        10 + luck + (noise - noise.mean() + 0.1) / 9,
    )
    assert stats.ttest_ind(a, behind).pvalue > 0.5
    assert tied(a=ending_at(a), behind=ending_at(behind), level=ending_at(level)) == ["a", "level"]


def test_pairing_finds_a_small_gap_in_work():
    runs = np.random.default_rng(0).lognormal(0, 0.7, (16, 1)) * 0.97 ** np.arange(300)
    order = np.arange(16)[::-1]
    tree = comparison(a=from_values(runs), b=from_values(1.15 * runs).isel(seed=order))
    table = ranking(tree, target=0.01)
    assert table["low"][1] < table["mean"][0] and list(table["is_tied"]) == [True, False]


def test_work_intervals_cover_the_crossing_of_the_true_mean():
    random, decay = np.random.default_rng(0), 0.97 ** np.arange(200)
    trials = {
        str(i): {"a": from_values(random.gamma(4, 0.25, (16, 1)) * decay)} for i in range(100)
    }
    table, exact = ranking(trials, target=0.05), np.argmax(decay <= 0.05)
    assert np.mean((table["low"] <= exact) & (exact <= table["high"])) >= 0.9
    assert np.median(table["high"] / table["low"]) < 1.3


def test_one_very_bad_run_makes_no_tie():
    wild, good = [1e-3, 2e-3, 1e-3, 3e-3, 5.0], [1e-9, 2e-9, 3e-9, 1e-9, 2e-9]
    assert stats.ttest_rel(wild, good).pvalue > 0.3
    assert tied(wild=ending_at(wild), good=ending_at(good)) == ["good"]


def test_rounding_makes_no_winner():
    floor, single = (
        {"attrs": {"rounding_floor": 1e-7}},
        {"metric": "loss", "attrs": {"dtype": "float32"}},
    )
    assert tied(a=ending_at([1e-8] * 4, **floor), b=ending_at([9e-8] * 4, **floor)) == ["a", "b"]
    losses = {"a": 0.5, "b": 0.5 + 6e-8, "c": 0.5001}
    assert tied(**{name: ending_at([x] * 4, **single) for name, x in losses.items()}) == ["a", "b"]


def test_methods_on_other_seeds_are_compared_by_their_intervals():
    values = np.array([1.0, 1.2, 0.8, 1.1, 0.9])
    near, far = (ending_at(values + gap).assign_coords(seed=range(9, 14)) for gap in (0.1, 2))
    tree = comparison(a=ending_at(values), near=near, far=far, single=ending_at([1.05]))
    table = ranking(tree)
    assert list(table["is_tied"]) == [True, True, False, True]
    assert "not paired" in table.attrs["notes"][0]


def test_ranks_are_scipys_and_failures_come_last():
    finals = np.random.default_rng(0).choice([1, 2, 3, 4, np.inf], (6, 5))
    results = {
        f"set {i}": {f"m{j}": ending_at([x, x]) for j, x in enumerate(row)}
        for i, row in enumerate(finals)
    }
    table, expected = ranking(results), stats.rankdata(finals, axis=1)
    np.testing.assert_array_equal(table["rank"], expected.ravel())
    np.testing.assert_allclose(mean_ranks(table).sort_index(), expected.mean(axis=0))
    assert list(table["failure"] == "diverged") == list(np.isinf(finals).ravel())
    assert (table.groupby("data")["is_best"].sum() == 1).all()


def test_an_accuracy_is_maximised_and_can_be_read_at_the_training_losss_settings():
    result = ending_at([[1, 1], [2, 2]], learning_rate=[0.1, 0.2])
    result["test_accuracy"] = result["suboptimality"].copy(data=[[[0, 0.6]] * 2, [[0, 0.9]] * 2])
    tree = comparison(a=result, b=result.assign(test_accuracy=result["test_accuracy"] * 0 + 0.7))
    tuned, fair = (ranking(tree, "test_accuracy", tune_on=x) for x in (None, "suboptimality"))
    assert list(tuned["rank"]) == [1, 2] and "overstates" in tuned.attrs["notes"][0]
    assert list(fair["rank"]) == [2, 1] and "overstates" not in str(fair.attrs["notes"])


def test_a_method_that_did_more_work_does_not_win():
    costly = ending_at([1, 1])
    costly["gradient_evaluations"] = 50 * costly["gradient_evaluations"]
    table = ranking(comparison(cheap=ending_at([2, 2]), costly=costly))
    assert list(table["is_tied"]) == [True, False] and table["failure"][1] == "more work"


def test_the_profile_counts_data_sets_within_a_factor_of_the_best():
    records = {"p": (2, 4), "q": (6, 2), "r": (3, 99), "s": (99, 99)}
    results = {name: {"a": arriving_at(a), "b": arriving_at(b)} for name, (a, b) in records.items()}
    table = ranking(results, target=0.5)
    assert list(table["failure"]).count("not reached") == 3
    profile = performance_profile(table)
    assert list(profile.index) == [1, 2, 3]
    assert profile.to_dict("list") == {"a": [0.5, 0.5, 0.75], "b": [0.25, 0.5, 0.5]}


def test_what_was_tuned_for_is_the_default():
    def tuned(values, target):
        attrs = {"tuned_metric": "score", "maximize": 1, "target": target}
        result = from_values([values] * 2, metric="score", attrs=attrs)
        return result.assign(loss=9 - result["score"])

    results = {
        name: {"slow": tuned([0, 1, 2, 8], target), "fast": tuned([0, 2, 3, 4], target)}
        for name, target in [("easy", 2), ("hard", 5)]
    }
    assert list(ranking(results)["mean"]) == [2, 1, 3, np.inf]
    assert list(sj.summary(results)["target"]) == [2, 2, 5, 5]
    assert list(ranking(results, "loss")["mean"]) == [1, 5, 1, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "days"}, "measure must be final, epoch"),
        ({"measure": "seconds"}, "seconds_per_step"),
        ({"measure": "final", "target": 1}, "no target"),
        ({"target": {"first": 0.1}}, "no value for 'second'"),
        ({"target": 5}, "at their start"),
        ({"target": 0.1, "tune_on": "loss"}, "Leave out tune_on"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ranking(SHAPES["data sets"](), **options)


def test_a_mean_rank_and_a_profile_need_every_method_everywhere_and_a_cost():
    table = ranking({"p": {"a": lifelike(), "b": lifelike()}, "q": {"a": lifelike()}})
    for summarise in (mean_ranks, performance_profile):
        with pytest.raises(ValueError, match="but b did not"):
            summarise(table)
    with pytest.raises(ValueError, match="better when less"):
        performance_profile(ranking(ending_at([0.5], metric="accuracy")))
