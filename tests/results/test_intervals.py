import numpy as np
import pytest
from scipy import stats

import sgdjax as sj
from tests.support.made_up import comparison, from_values

GROUPS, SEEDS, STEPS = 100, 32, 600
LIGHT, HEAVY = 0.005, 0.125


@pytest.fixture(scope="module")
def runs():
    """Least squares with a few long rows: groups of seeds, and exact means, by step size."""
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 3))
    X[:3] *= 7 / np.linalg.norm(X[:3], axis=1, keepdims=True)
    problem = sj.problems.ridge(X, X[:, 0] + random.normal(size=300))
    rates, sampler = [LIGHT, 0.08, HEAVY], sj.samplers.nice(300, 1)
    result = sj.sweep(problem, batch_size=1, learning_rate=rates, seeds=GROUPS * SEEDS, steps=STEPS)
    values = result["suboptimality"].values.reshape(len(rates), GROUPS, SEEDS, -1)
    exact = [sj.exact.suboptimality(problem, sampler, rate, [STEPS])[0] for rate in rates]
    return dict(zip(rates, zip(values, exact, strict=True), strict=True))


def by_group(values):
    return from_values(values, group=list(range(GROUPS)))


@pytest.mark.slow
def test_intervals_cover_the_exact_mean_where_students_do_not(runs):
    for rate, (values, exact) in runs.items():
        table = sj.summary(by_group(values), by="group")
        assert np.mean((table["low"] <= exact) & (exact <= table["high"])) >= 0.9
        assert rate != LIGHT or np.isfinite(table["high"]).all()
    student = stats.ttest_1samp(values[..., -1], exact, axis=1)
    assert np.mean(student.pvalue > 0.05) < 0.75


@pytest.mark.parametrize("baseline", ["light", "heavy"])
def test_paired_intervals_cover_on_either_side(runs, baseline):
    tree = comparison(light=by_group(runs[LIGHT][0]), heavy=by_group(runs[HEAVY][0]))
    table = sj.summary(tree, by="group", baseline=baseline).dropna(subset="difference")
    exact = (runs[HEAVY][1] - runs[LIGHT][1]) * (1 if baseline == "light" else -1)
    assert np.mean((table["difference_low"] <= exact) & (exact <= table["difference_high"])) >= 0.9
    assert np.isfinite(table["difference_low" if baseline == "light" else "difference_high"]).all()


def test_a_heavy_tail_far_below_the_other_method_leaves_the_difference_closed():
    random = np.random.default_rng(0)
    tiny = from_values(1e-9 * random.pareto(1.2, (32, 51)))
    table = sj.summary(comparison(tiny=tiny, large=from_values(random.uniform(1, 2, (32, 51)))))
    assert table["high"][0] == np.inf and "inf]" in sj.results.to_markdown(table)
    assert 1 < table["difference_low"][1] < table["difference_high"][1] < 2


def test_the_difference_of_two_light_tails_stays_closed():
    first, second = np.random.default_rng(0).chisquare(5, (2, 32, 51))
    close = first + (second - 5) * np.random.default_rng(1).normal(size=first.shape) ** 3 / 100
    row = sj.summary(comparison(a=from_values(first), b=from_values(close)), baseline="a").iloc[1]
    assert -1 < row["difference_low"] < row["difference_high"] < 1


def intervals(groups, **others):
    """The low and high ends for each group of seeds, from values by group, seed and record."""
    result = from_values(groups, group=list(range(len(groups))), **others)
    return sj.summary(result, by="group")[["low", "high"]].values.T


@pytest.mark.parametrize("side", [1, -1])
def test_four_validation_losses_get_students_interval(side):
    losses = 2.35 + side * (np.array([2.295, 2.379, 2.362, 2.377]) - 2.35)
    ends = intervals([np.c_[[9] * 4, losses]], metric="test_loss")
    np.testing.assert_allclose(ends.ravel(), stats.ttest_1samp(losses, 0).confidence_interval())


@pytest.mark.parametrize("seeds", [4, 5, 8, 32])
def test_normal_seeds_nearly_always_get_students_interval(seeds):
    values = np.random.default_rng(0).normal(2.35, 0.04, (100, seeds, 11))
    student = stats.ttest_1samp(values[..., -1], 0, axis=1).confidence_interval()
    assert np.isclose(intervals(values, metric="loss"), student).all(axis=0).mean() >= 0.9


@pytest.mark.slow
def test_a_gap_is_found_as_often_as_by_students_test():
    a, b = np.random.default_rng(0).normal(2.35, 0.04, (2, 100, 5, 2))
    b += 0.12
    trials = {
        str(k): {"a": from_values(a[k], metric="loss"), "b": from_values(b[k], metric="loss")}
        for k in range(100)
    }
    student = stats.ttest_rel(a[..., -1], b[..., -1], axis=1).pvalue < 0.05
    assert student.mean() > 0.9
    assert list(sj.summary(trials, baseline="a")["difference_low"][1::2] > 0) == list(student)
    assert list(~sj.results.ranking(trials)["is_tied"][1::2]) == list(student)


@pytest.mark.parametrize("seeds", [4, 8])
@pytest.mark.parametrize(
    ("least", "records", "attrs"), [(0, 2, {}), (100, 2, {"optimal_loss": 100}), (100, 51, {})]
)
def test_a_few_skewed_seeds_are_covered(seeds, least, records, attrs):
    values = least + np.random.default_rng(0).lognormal(0, 1, (300, seeds, records))
    (low, high), exact = intervals(values, metric="loss", attrs=attrs), least + np.exp(0.5)
    assert np.mean((low <= exact) & (exact <= high)) >= 0.9
    assert np.mean(stats.ttest_1samp(values[..., -1], exact, axis=1).pvalue > 0.05) < 0.87


@pytest.mark.slow
def test_svrg_is_covered_when_no_seed_still_waits_for_a_refresh():
    data = sj.datasets.standardize(sj.datasets.builtin("breast_cancer"))
    problem = sj.problems.logistic(data.X, data.y, l2=0.1)
    options = {"batch_size": 16, "learning_rate": 0.1, "epochs": 8, "seeds": GROUPS * SEEDS}
    values = sj.sweep(problem, estimator=sj.estimators.svrg, **options)["suboptimality"].values
    groups, mean = values.reshape(GROUPS, SEEDS, -1), values[:, -1].mean()
    assert np.mean(intervals(groups, attrs={"estimator": "svrg"})[1] >= mean) >= 0.95
    assert np.mean(intervals(groups)[1] >= mean) < 0.9


@pytest.mark.filterwarnings("error")
def test_equal_seeds_give_a_point():
    same = from_values(np.tile([9.0, 5, 2], (32, 1)))
    row = sj.summary(comparison(a=same, b=same)).iloc[1]
    assert row[["low", "high", "difference_low", "difference_high"]].tolist() == [2, 2, 0, 0]
