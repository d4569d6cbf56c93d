"""The search on made-up responses whose best settings are known."""

import math

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.tuning.ranges import ANY_STEP_SIZE
from sgdjax.tuning.search import RacingSearch, Trial, best_of

STEPS = 1000


def searched(error, ranges=(ANY_STEP_SIZE,), noise=0.0, budget=46, luck=0):
    """A finished search and its winner. `error(steps, *point)` is the mean, and starts at 1."""

    def race(points, terms):
        yield
        trials = []
        for point in points:
            draws = [np.random.default_rng([luck, seed]).normal(size=2) for seed in terms.seeds]
            # Candidates on one seed share most of their luck, and near ones share more.
            angle = math.log10(point[0])
            shocks = np.array(draws) @ [math.cos(angle), math.sin(angle)]
            mean = error(terms.steps, *point)
            scores = mean * np.exp(noise * shocks * (mean < 0.5))
            losses = 1.0, scores.mean(), scores.mean()
            work = terms.steps * len(scores)
            trials.append(
                Trial(point, terms.stage, terms.steps, work, scores, losses, epsilon=1e-7)
            )
        return trials

    search = RacingSearch(ranges, race, STEPS, budget)
    rounds = search.run()
    try:
        while True:
            next(rounds)
    except StopIteration as stop:
        return search, stop.value


def noisy_quadratic(scale, noise_floor=0.05):
    """SGD on a parabola: the start is forgotten sooner, and noise grows, with the step size."""

    def error(steps, rate):
        step = rate / scale
        if step >= 2:
            return math.inf
        return (1 - step) ** (2 * steps) + noise_floor * step / (2 - step)

    return error


def least(error, scale):
    return min(error(STEPS, rate) for rate in scale * np.geomspace(1e-5, 2, 2000))


@pytest.mark.parametrize("scale", [1e-20, 1e-10, 3e-6, 0.02, 7.0, 2e5, 1e14])
def test_it_finds_the_step_size_at_any_scale_within_its_budget(scale):
    error = noisy_quadratic(scale)
    search, best = searched(error)
    assert error(STEPS, *best.point) < 1.1 * least(error, scale)
    assert sum(trial.work for trial in search.trials) <= 46 * STEPS


def test_noise_costs_little():
    ratios = []
    for luck, scale in enumerate(np.geomspace(1e-9, 1e3, 40)):
        error = noisy_quadratic(scale)
        _, best = searched(error, noise=0.5, luck=luck)
        ratios.append(error(STEPS, *best.point) / least(error, scale))
    assert np.exp(np.log(ratios).mean()) < 1.08
    assert max(ratios) < 1.35


@pytest.mark.parametrize("cliff", [0.011, 0.37, 52.0])
def test_it_gets_close_under_divergence_where_larger_is_better(cliff):
    _, best = searched(lambda steps, rate: math.inf if rate > cliff else 1 / (1 + steps * rate))
    assert 0.85 * cliff < best.point[0] <= cliff


def test_it_follows_the_ridge_of_momentum():
    """The noise depends on `rate / (1 - rho)`, and only a large momentum lets that be large."""

    def error(steps, rate, rho):
        effective = rate / (1 - rho)
        slowest = min(1e-4 * effective, (1 - rho) / 4)
        return math.inf if rate > 1 + rho else math.exp(-2 * slowest * steps) + 1e-4 * effective

    _, best = searched(error, (ANY_STEP_SIZE, sj.between(0, 0.999)), budget=86)
    grid = [(x, 1 - y) for x in np.geomspace(0.01, 2, 200) for y in np.geomspace(1e-3, 1, 100)]
    assert error(STEPS, *best.point) < 1.1 * min(error(STEPS, *point) for point in grid)


@pytest.mark.parametrize("best_decay", [3e-7, 0.02, 2.0])
@pytest.mark.parametrize("slope", [0, 1e-3])
def test_a_flat_or_rising_stretch_of_a_range_hides_no_optimum(best_decay, slope):
    plain = noisy_quadratic(1.0)

    def error(steps, rate, decay):
        dip = 0.5 * math.exp(-((math.log10(decay / best_decay) / 0.5) ** 2))
        return plain(steps, rate) * (1 - dip + slope * abs(math.log10(decay / 1e-4)))

    search, best = searched(error, (ANY_STEP_SIZE, sj.between(1e-7, 10)), budget=86)
    assert best.point[1] == pytest.approx(best_decay, rel=0.6)
    assert sum(trial.work for trial in search.trials) <= 86 * STEPS


@pytest.mark.parametrize(("low", "high", "end"), [(1e-6, 1e-4, 1e-4), (0.5, 0.6, 0.5)])
def test_it_keeps_to_a_range(low, high, end):
    search, best = searched(noisy_quadratic(1.0), (sj.between(low, high),))
    assert best.point == (end,)
    assert all(low <= trial.point[0] <= high for trial in search.trials)


@pytest.mark.parametrize("value", [math.inf, 1.0])
def test_it_gives_up_within_its_budget_where_nothing_helps(value):
    search, best = searched(lambda steps, rate: value)
    assert best.gain <= 0
    assert sum(trial.work for trial in search.trials) < 46 * STEPS


def test_short_runs_that_go_uphill_do_not_end_it():
    error = noisy_quadratic(1.0)
    _, best = searched(lambda steps, rate: error(steps, rate) if steps > 200 else 1 + rate)
    assert error(STEPS, *best.point) < 1.1 * least(error, 1.0)


def test_a_tie_goes_to_the_lower_loss_and_never_to_a_diverged_run():
    def trial(rate, score, loss):
        return Trial((rate,), "race", 1, 1, np.array([score]), (1.0, loss, loss))

    tied = [trial(1, -1.0, 0.3), trial(2, -1.0, 0.2), trial(3, -0.9, 0.1), trial(4, -1, math.inf)]
    assert best_of(tied) is tied[1]


@pytest.mark.parametrize(
    "searched_range",
    [sj.between(1e-9, 50), sj.between(0, 0.9999), sj.between(-3, 2), sj.between(1000, 1001)],
)
def test_a_range_rounds_its_values_only_a_little(searched_range):
    first, last = searched_range.ends
    positions = np.linspace(first, last, 50)
    values = [searched_range.value(position) for position in positions]
    assert (values[0], values[-1]) == (searched_range.low, searched_range.high)
    found = [searched_range.position(value) for value in values]
    np.testing.assert_allclose(found, positions, atol=0.06 * min(last - first, 1))


@pytest.mark.parametrize(
    ("ends", "scale", "message"),
    [
        ((1, 1), None, "is empty"),
        ((0.9, 0.1), None, "is empty"),
        ((0, math.inf), None, "finite numbers"),
        ((math.nan, 1), None, "finite numbers"),
        (("0", 1), None, "finite numbers"),
        ((0, 1), "log", "above 0"),
        ((0, 1), "complement", "below 1"),
        ((0, 1), "cubic", "scale must be"),
    ],
)
def test_a_bad_range_is_refused(ends, scale, message):
    with pytest.raises(ValueError, match=message):
        sj.between(*ends, scale=scale)
