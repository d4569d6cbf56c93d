"""The theory of proximal steps and of averaging, against every outcome of small samplings."""

import numpy as np
import pytest
from optax.projections import projection_non_negative

import sgdjax as sj
from sgdjax import theory
from tests.support.laws import CASES, N
from tests.support.replay import small_problem

WIDTH, AVERAGED = 3, sj.optim.averaged(sj.optim.sgd)


class Lasso:
    """A ridge problem with `l1`, beside its NumPy form. With l2 = 0 two columns are equal."""

    def __init__(self, l2, l1):
        random = np.random.default_rng(0)
        self.X = random.normal(size=(N, WIDTH)) * random.lognormal(sigma=0.5, size=(N, 1))
        self.X[:, 2] = self.X[:, 2 if l2 else 1]
        self.y, self.l2, self.l1 = self.X @ [2, -1, 0] + random.normal(size=N), l2, l1
        self.start = np.array([1.0, 2.0, -3.0])
        problem = sj.problems.ridge(self.X, self.y, l2=l2, l1=l1, init=self.start)
        self.constants = theory.constants(problem)
        self.best = self.constants.optimum
        scales = np.geomspace(1e-2, 10, 200)[:, None]
        self.points = self.best + scales * random.normal(size=(200, WIDTH))

    def gradients(self, x):
        """By point and example."""
        return (x @ self.X.T - self.y)[..., None] * self.X + self.l2 * x[..., None, :]

    def gap(self, x):
        def loss(x):
            smooth = np.mean((x @ self.X.T - self.y) ** 2, -1) + self.l2 * np.sum(x**2, -1)
            return smooth / 2 + self.l1 * abs(x).sum(-1)

        return loss(x) - loss(self.best)

    def error(self, x):
        return np.sum((x - self.best) ** 2, -1)

    def after(self, x, estimates, rate):
        moved = x[..., None, :] - rate * estimates
        return np.sign(moved) * np.maximum(abs(moved) - rate * self.l1, 0)


STRONG, FLAT = Lasso(0.3, 0.8), [Lasso(0, 0), Lasso(0, 0.8)]


@pytest.mark.parametrize("name", CASES)
def test_the_noise_is_exact_and_a_proximal_step_contracts(name):
    (sampler, (chances, batches)), lasso, x = CASES[name], STRONG, STRONG.points
    at_best = lasso.gradients(lasso.best)
    noise = chances @ np.sum((batches @ at_best - at_best.mean(0)) ** 2, 1)
    assert np.linalg.norm(at_best.mean(0)) > 0.8
    assert theory.gradient_noise(lasso.constants, sampler) == pytest.approx(noise, abs=1e-12)
    rate, mu = theory.step_size(lasso.constants, sampler), lasso.constants.strong_convexity
    errors = lasso.error(lasso.after(x, batches @ lasso.gradients(x), rate)) @ chances
    assert np.all(errors <= (1 - rate * mu) * lasso.error(x) + 2 * rate**2 * noise)


@pytest.mark.parametrize("name", CASES)
def test_proximal_svrgs_lyapunov_function_contracts(name):
    (sampler, (chances, batches)), lasso, x = CASES[name], STRONG, STRONG.points
    svrg, moments = sj.estimators.svrg(0.3), sampler.second_moments()
    rate, groups = svrg.step_size(lasso.constants, sampler), moments.groups
    now, old = lasso.gradients(x), lasso.gradients(np.roll(x, 7, axis=0))

    def staleness(remembered):
        gaps = remembered - lasso.gradients(lasso.best)
        gaps = gaps if groups is None else (groups @ np.eye(N)) @ gaps
        return 4 * rate**2 / 0.3 * np.sum(gaps**2, -1) @ moments.weights

    new = lasso.after(x, batches @ (now - old) + old.mean(1, keepdims=True), rate)
    after = lasso.error(new) @ chances + 0.3 * staleness(now) + 0.7 * staleness(old)
    factor = 1 - svrg.contraction(lasso.constants, sampler).rate
    assert np.all(after <= factor * (lasso.error(x) + staleness(old)))


@pytest.mark.parametrize("lasso", FLAT, ids=["smooth", "proximal"])
@pytest.mark.parametrize("name", CASES)
def test_without_strong_convexity_the_one_step_inequality_and_the_bound_hold(name, lasso):
    (sampler, (chances, batches)), x, constants = CASES[name], lasso.points, lasso.constants
    rate = theory.averaged_step_size(constants, sampler)
    noise = rate**2 * theory.gradient_noise(constants, sampler)
    new = lasso.after(x, batches @ lasso.gradients(x), rate)
    change = lasso.error(new) @ chances - lasso.error(x)
    if lasso.l1:
        change += 2 * rate * lasso.gap(new) @ chances
        assert np.all(change <= 4 / 3 * rate * lasso.gap(x) + 8 / 3 * noise)
    else:
        assert np.all(change <= -rate * lasso.gap(x) + 2 * noise)

    x, total, chance = lasso.start, np.zeros(WIDTH), np.ones(())
    for k in 1, 2:
        x, chance = lasso.after(x, batches @ lasso.gradients(x), rate), chance[..., None] * chances
        total = total[..., None, :] + x
        promised = theory.averaged_bound(constants, sampler, rate, k)
        assert np.sum(chance * lasso.gap(total / k)) <= promised


def test_a_lasso_with_dependent_columns_has_no_mu():
    assert FLAT[0].constants.strong_convexity > 0
    with pytest.raises(ValueError, match=r"mu is 0.*averaged"):
        theory.bound(FLAT[1].constants, CASES["nice"][0], 1e-3, 5)


@pytest.mark.parametrize("lasso", FLAT, ids=["smooth", "proximal"])
def test_the_step_size_for_a_length_minimises_the_bound(lasso):
    parts = lasso.constants, CASES["single"][0]
    best = theory.averaged_step_size(*parts, steps=10**6)
    bounds = [theory.averaged_bound(*parts, best * x, 10**6) for x in (0.99, 1, 1.01)]
    assert np.argmin(bounds) == 1
    assert theory.averaged_step_size(*parts, steps=1) == theory.averaged_step_size(*parts)
    with pytest.raises(ValueError, match=r"1/\(4 ES\)"):
        theory.averaged_bound(*parts, theory.step_size(*parts), 5)


@pytest.mark.parametrize("factory", [sj.samplers.nice, sj.samplers.independent])
def test_the_best_batch_size_under_proximal_steps_is_that_of_a_search(factory):
    constants = theory.constants(small_problem("ridge", l1=0.3))
    for tolerance in np.geomspace(1e-3, 1, 12):
        costs = [theory.work(constants, factory(40, size), tolerance) for size in range(1, 41)]
        best = theory.optimal_batch_size(constants, factory, tolerance)
        assert costs[best - 1] == pytest.approx(min(costs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "optimizer", "metric"),
    [
        (small_problem(l1=0.05), sj.optim.sgd, "squared_distance"),
        (small_problem(l2=0, l1=0.05, intercept=True), AVERAGED, "suboptimality"),
        (small_problem(l2=0), AVERAGED, "suboptimality"),
        (
            sj.problems.constrained(small_problem("ridge"), projection_non_negative),
            sj.optim.sgd,
            "squared_distance",
        ),
    ],
)
def test_a_sweep_takes_the_theorys_step_size_and_stays_under_its_bound(problem, optimizer, metric):
    result = sj.sweep(
        problem, optimizer=optimizer, batch_size=36, seeds=8, steps=500, metrics=metric
    )
    smoothness = theory.expected_smoothness(theory.constants(problem), sj.samplers.nice(40, 36))
    assert 1 / result["learning_rate"] == pytest.approx(
        (4 if optimizer is AVERAGED else 2) * smoothness
    )
    means, bound = result[metric].mean("seed"), result["bound"]
    assert result.attrs["bound_metric"] == metric
    assert np.all(means <= bound) and bound[-1] < means[0]


@pytest.mark.parametrize(
    "settings",
    [
        dict(optimizer=sj.optim.subgradient),
        dict(optimizer=sj.optim.averaged(sj.optim.sgd, start=5)),
        dict(optimizer=AVERAGED, hyperparameters={"average_decay": 0.9}),
        dict(optimizer=AVERAGED, estimator=sj.estimators.saga),
        dict(optimizer=AVERAGED, sampler=sj.samplers.shuffle),
        dict(optimizer=AVERAGED, schedule=sj.schedules.inverse_sqrt),
    ],
)
def test_a_bound_that_is_not_proved_is_refused(settings):
    usual = dict(batch_size=4, learning_rate=0.01, seeds=1, steps=9, bounds=True)
    with pytest.raises(ValueError, match="bounds=True does not apply"):
        sj.sweep(small_problem(l1=0.05), **usual, **settings)


def test_a_plot_draws_the_averages_bound_over_the_suboptimality_alone():
    result = sj.sweep(small_problem(), optimizer=AVERAGED, batch_size=36, seeds=2, steps=500)
    for metric, is_drawn in (None, True), ("squared_distance", False):
        lines = sj.plots.convergence(result, metric).get_lines()
        ends = [line.get_ydata()[-1] for line in lines if len(line.get_ydata())]
        assert (float(result["bound"][-1]) in ends) == is_drawn
