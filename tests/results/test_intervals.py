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


def test_normal_seeds_get_little_more_than_students_interval():
    values = np.random.default_rng(0).normal(10, 1, (200, 2))
    low, high = stats.ttest_1samp(values[:, -1], 0).confidence_interval()
    row, slack = sj.summary(from_values(values)).iloc[0], 0.15 * (high - low)
    assert low - slack < row["low"] <= low and high <= row["high"] < high + slack


@pytest.mark.filterwarnings("error")
def test_equal_seeds_give_a_point():
    same = from_values(np.tile([9.0, 5, 2], (32, 1)))
    row = sj.summary(comparison(a=same, b=same)).iloc[1]
    assert row[["low", "high", "difference_low", "difference_high"]].tolist() == [2, 2, 0, 0]
