import numpy as np
import pytest
import scipy.optimize

from sgdjax.diagnostics import critical_batch_size
from tests.support.made_up import comparison, from_values

SIZES = np.array([2, 8, 32, 128])


def reaching(steps, sizes=SIZES):
    """A sweep whose middle step size brings the metric to 0.1 after exactly these steps."""
    record = np.arange(2001)
    fast = np.where(record < np.array(steps)[:, None], 1.0, 0.1)
    values = np.stack([np.ones_like(fast), fast, np.ones_like(fast)], axis=1)[:, :, None]
    values = values.repeat(2, axis=2)
    result = from_values(values, batch_size=list(sizes), learning_rate=[0.1, 1.0, 10.0])
    return result.assign_coords(step=("record", record))


def test_it_recovers_the_law_from_the_best_step_sizes():
    fit = critical_batch_size(reaching(40 * (1 + 16 / SIZES)))
    assert (fit.value, fit.fewest_steps) == pytest.approx((16, 40), rel=1e-3)
    assert (fit.target, fit.steps) == (0.1, {2: 360, 8: 120, 32: 60, 128: 45})
    assert (
        str(fit) == "estimated critical batch size: 16\nIt is for the steps to suboptimality 0.1."
    )


def test_it_agrees_with_a_general_fitter_on_noisy_steps():
    steps = [400, 110, 65, 43]
    (_, expected), _ = scipy.optimize.curve_fit(
        lambda size, fewest, critical: np.log(fewest * (1 + critical / size)), SIZES, np.log(steps)
    )
    fit = critical_batch_size(reaching(steps))
    assert fit.value == pytest.approx(expected, rel=1e-3)
    assert expected / 3 < fit.low < expected < fit.high < 3 * expected
    assert np.isnan(critical_batch_size(reaching(steps).isel(seed=[0])).low)


@pytest.mark.slow
def test_the_interval_covers_luck_that_a_seed_has_at_every_batch_size():
    random, step = np.random.default_rng(0), np.arange(1500)
    # Each seed follows the law exactly, with a critical size of its own, so there is no scatter.
    criticals = 16 * random.lognormal(0, 0.2, (100, 4))

    def fit(own):
        values = 1 - step / (80 * (1 + own[:, None] / SIZES[:, None, None]))
        result = from_values(values, batch_size=list(SIZES)).assign_coords(step=("record", step))
        return critical_batch_size(result, target=0.5)

    exact, fits = fit(criticals.ravel()).value, [fit(own) for own in criticals]
    assert np.mean([one.low <= exact <= one.high for one in fits]) >= 0.9
    assert np.median([one.high / one.low for one in fits]) < 2.2


@pytest.mark.parametrize(
    ("steps", "value", "advice"), [(1280 / SIZES, np.inf, "larger"), ([50] * 4, 0, "smaller")]
)
def test_it_says_when_the_sweep_does_not_reach_the_bend(steps, value, advice):
    fit = critical_batch_size(reaching(steps))
    assert fit.value == value and f"try {advice} ones" in str(fit)


def test_batch_sizes_whose_steps_are_unknown_are_left_out():
    fit = critical_batch_size(reaching([9999, 120, 60, 45]), target=0.5)
    assert fit.value == pytest.approx(16, rel=1e-3)
    assert "Batch size 2 is left out" in str(fit)
    with pytest.raises(ValueError, match="by the first record"):
        critical_batch_size(reaching([360, 120, 60, 45]).isel(record=slice(None, None, 100)))


def test_it_needs_one_sweep_of_three_batch_sizes():
    result = reaching([360, 120, 60, 45])
    with pytest.raises(ValueError, match="3 batch sizes or more"):
        critical_batch_size(result.sel(batch_size=[2, 8]))
    with pytest.raises(ValueError, match=r"result\['sgd'\]"):
        critical_batch_size(comparison(sgd=result, adam=result))


def test_a_batch_size_whose_step_size_is_at_the_edge_is_not_tuned():
    sizes = np.array([2, 8, 32, 128, 512])
    result = reaching([360, 120, 60, 45, 90], sizes)
    result["suboptimality"][-1] = result["suboptimality"].values[-1, [0, 2, 1]]
    fit = critical_batch_size(result)
    assert fit.value == pytest.approx(16, rel=1e-3)
    assert "Batch size 512 is left out: its fastest step size, 10, is at the edge" in str(fit)
    with pytest.raises(ValueError, match="edge of the grid"):
        critical_batch_size(result.isel(learning_rate=[0, 1]), target=0.5)
