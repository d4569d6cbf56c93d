import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.planning import Measurer, StepCost

N, D = 200, 4
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, D)) * [1, 1, 0.6, 0.4]
Y = X @ [1, -1, 1, 1] + RANDOM.normal(size=N)
RIDGE = sj.problems.ridge(X, Y)


def _exact_errors(problem, plan):
    curve = sj.exact.squared_distance(problem, plan.sampler, plan.learning_rate, plan.steps)
    return curve / curve[0]


def _first_crossing(sampler, rate, tolerance, steps):
    curve = sj.exact.squared_distance(RIDGE, sampler, rate, steps)
    return sampler.batch_size * (np.argmax(curve <= tolerance * curve[0]) or np.inf)


@pytest.fixture(scope="module")
def ridge_plan():
    return sj.plan(RIDGE, 1e-2)


@pytest.mark.slow
def test_an_exact_plan_ends_at_its_first_crossing_and_beats_the_recipe(ridge_plan):
    errors = _exact_errors(RIDGE, ridge_plan)
    assert ridge_plan.status == "exact" and errors[-1] <= 1e-2 < errors[:-1].min()
    assert ridge_plan.error == pytest.approx(errors[-1])
    np.testing.assert_allclose(ridge_plan.forecast.errors, errors[ridge_plan.forecast.steps])
    recipe = sj.planning.recipe(RIDGE, 1e-2)
    needed = _first_crossing(recipe.sampler, recipe.learning_rate, 1e-2, recipe.steps)
    assert 3 * ridge_plan.work < needed <= recipe.work and recipe.error <= 1e-2


@pytest.mark.slow
def test_the_printed_code_repeats_the_sweeps_run(ridge_plan):
    assert ridge_plan.sampling.by and callable(ridge_plan.learning_rate)
    namespace = {"problem": RIDGE}
    exec(ridge_plan.code, namespace)
    swept = sj.sweep(RIDGE, **ridge_plan.arguments, seeds=1, records=1)
    np.testing.assert_allclose(namespace["params"], swept["params"][0], rtol=1e-4)


def test_the_best_constant_step_matches_a_brute_force_search(ridge_plan):
    plan = sj.plan(RIDGE, 1e-2, importance=False, schedule=False)
    assert plan.sampler.name == "nice" and isinstance(plan.learning_rate, float)
    assert f"learning_rate = {plan.learning_rate}\n" in plan.code
    least = min(
        _first_crossing(sj.samplers.nice(N, size), rate, 1e-2, 4000 // size)
        for size in (1, 16, 100, 170, 200)
        for rate in np.geomspace(0.005, 2, 24)
    )
    assert ridge_plan.work < plan.work <= 1.05 * least


@pytest.mark.parametrize("seed", range(4))
def test_plans_hold_on_random_quadratics_with_indefinite_terms(seed):
    random = np.random.default_rng(seed)
    n, d, tolerance = [1, 2, 9, 30][seed], [3, 1, 2, 5][seed], 10.0 ** -(seed + 1)
    noise = random.normal(size=(n, d, d))
    hessians = noise - noise.mean(axis=0) + np.diag(np.geomspace(1, 0.1, d))
    problem = sj.problems.quadratic(hessians, random.normal(size=(n, d)), init=np.ones(d))
    plan = sj.plan(problem, tolerance)
    assert plan.status == "exact" and _exact_errors(problem, plan)[-1] <= tolerance
    assert plan.work <= sj.planning.recipe(problem, tolerance).work


@pytest.mark.slow
def test_a_measured_plan_holds_on_fresh_seeds_and_reports_its_progress():
    problem, fractions = sj.problems.logistic(X, Y > 0, intercept=True), []
    plan = sj.plan(problem, 3e-2, importance=False, progress=fractions.append)
    runs = Measurer(problem, {**plan.arguments, "seeds": 2048}, 3e-2).measure(plan.steps, records=1)
    assert plan.status == "measured" and 0.6 * 3e-2 < runs.errors[-1] < 1.1 * 3e-2
    assert fractions == sorted(fractions) and fractions.count(1) == 1 and len(fractions) > 4


@pytest.mark.slow
@pytest.mark.parametrize("tolerance", [1e-1, 1e-3])
def test_an_unconfirmed_plan_holds_on_nearly_separable_classes(tolerance):
    problem = sj.problems.logistic(X, X.sum(axis=1) > 0, l2=1e-4)
    plan = sj.plan(problem, tolerance, effort=0)
    runs = Measurer(problem, {**plan.arguments, "seeds": 32}, tolerance).measure(
        plan.steps, records=1
    )
    assert plan.status == "too long to confirm" and runs.errors[-1] < tolerance
    assert plan.work < sj.planning.recipe(problem, tolerance).work / 5


@pytest.mark.slow
def test_a_custom_loss_gets_a_measured_plan_near_that_of_the_same_ridge():
    problem = sj.problems.from_loss(
        lambda params, row: (row[0] @ params["w"] - row[1]) ** 2 / 2,
        (X, Y),
        {"w": np.zeros(D)},
        regularizer=lambda params: jnp.sum(params["w"] ** 2) / (2 * N),
    )
    plan = sj.plan(problem, 1e-2)
    assert plan.status == "measured" and _exact_errors(RIDGE, plan)[-1] < 1.1e-2
    assert plan.work < 1.4 * sj.plan(RIDGE, 1e-2, importance=False).work


def test_a_problem_too_wide_for_the_exact_method_is_still_planned():
    problem = sj.problems.ridge(RANDOM.normal(size=(20, 600)), Y[:20], l2=20)
    plan = sj.plan(problem, 1e-2, effort=0)
    assert plan.status == "too long to confirm" and plan.forecast.steps[-1] == plan.steps
    assert 0 < plan.work < sj.planning.recipe(problem, 1e-2).work


def test_a_cost_for_each_step_buys_larger_batches(ridge_plan):
    cost = StepCost(per_step=1e-3, per_example=1e-6)
    plan = sj.plan(RIDGE, 1e-2, minimize=cost)
    assert plan.steps < ridge_plan.steps and plan.work > ridge_plan.work
    assert plan.seconds == pytest.approx(plan.steps * 1e-3 + plan.work * 1e-6)


def test_seconds_come_from_a_line_through_two_timings(monkeypatch):
    def timed(problem, batch_size, sampler, **given):
        assert sampler(N, 2).batch_size == 2
        return xr.DataArray(1e-3 + 1e-6 * np.array(batch_size))

    monkeypatch.setattr("sgdjax.sweeping.seconds_per_step", timed)
    assert sj.planning.step_cost(RIDGE) == pytest.approx((1e-3, 1e-6))
    plan = sj.plan(RIDGE, 1e-2, minimize="seconds")
    assert plan.seconds == pytest.approx(plan.steps * 1e-3 + plan.work * 1e-6)


@pytest.mark.slow
def test_a_plan_takes_float64_where_float32_steps_would_round_away():
    rows, optimum = X[:, :2] * [1, 0.05], np.array([1200.0, 2000.0])
    problem = sj.problems.ridge(rows, rows @ optimum, l2=0, init=optimum + 0.5)
    plan = sj.plan(problem, 1e-10, importance=False)
    with jax.enable_x64():
        assert repr(plan) == repr(sj.plan(problem, 1e-10, importance=False))
    assert plan.dtype == "float64" and plan.status == "exact"
    assert sj.planning.recipe(problem, 1e-10).dtype == "float64"
    assert '"jax_enable_x64", True' in plan.code
    result = sj.compare(problem, {"plan": plan.arguments}, seeds=16, records=1)["plan"]
    assert result["squared_distance"].values[:, -1].mean() < 3e-10 * 0.5
    with pytest.raises(ValueError, match="round away in float64"):
        sj.plan(problem, 1e-30)


@pytest.mark.parametrize("effort", [1, 0])
def test_shifting_the_target_with_the_start_changes_no_plan(effort):
    def planned(shift):
        problem = sj.problems.ridge(X, Y + shift, intercept=True, init=[0] * D + [shift])
        return sj.plan(problem, 1e-2, effort=effort)

    near, far = planned(0), planned(1e7)
    assert (near.dtype, far.dtype) == ("float32", "float64") and "x64" not in near.code
    assert (far.status, far.sampling, far.work) == (near.status, near.sampling, near.work)


@pytest.mark.slow
def test_a_measured_plan_is_checked_in_the_float_that_it_needs():
    def loss(w, row):
        return (row[0] @ w[:-1] + w[-1] - row[1]) ** 2 / 2

    start = [0.0] * D + [1e8]
    plan = sj.plan(sj.problems.from_loss(loss, (X, Y + 1e8), start), 1e-2)
    same = sj.problems.ridge(X, Y + 1e8, l2=0, intercept=True, init=start)
    assert (plan.status, plan.dtype) == ("measured", "float64")
    assert 0.6e-2 < _exact_errors(same, plan)[-1] < 1.1e-2


def test_a_plan_that_is_mostly_about_the_intercept_says_so():
    with pytest.warns(UserWarning, match="mostly about the intercept"):
        sj.plan(sj.problems.ridge(X, Y + 1e5, intercept=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["saga", "svrg"])
def test_the_recipe_of_a_variance_reduced_method_reaches_its_tolerance(name):
    plan = sj.planning.recipe(RIDGE, 1e-2, estimator=getattr(sj.estimators, name)())
    runs = Measurer(RIDGE, {**plan.arguments, "seeds": 8}, 1e-2).measure(plan.steps, records=1)
    assert runs.errors[-1] <= 1e-2 and runs.work[-1] == pytest.approx(plan.work, rel=0.5)
    with pytest.raises(ValueError, match="Only plain SGD"):
        _ = plan.code


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tolerance": 1}, "before the first step"),
        ({"tolerance": np.nan}, "positive, finite"),
        ({"effort": -1}, "effort"),
        ({"minimize": "time"}, "minimize must be"),
        ({"minimize": StepCost(0, 0)}, "cost of a step"),
        ({"problem": (X, Y)}, "got a tuple"),
        ({"problem": sj.problems.svm(X, Y > 0)}, "nonsmooth"),
        ({"problem": sj.problems.ridge(X, Y, l1=0.1)}, "nonsmooth"),
        ({"problem": sj.problems.constrained(sj.problems.ridge(X, Y), abs)}, "nonsmooth"),
        ({"problem": sj.landscapes.valley()}, "from_function"),
        ({"problem": sj.problems.ridge(X, 0 * Y)}, "start is the optimum"),
        ({"problem": sj.problems.quadratic(-np.eye(2), [1, 1])}, "needs the optimum"),
        ({"problem": sj.problems.quadratic(np.diag([1, 1e-11]), [1, 1])}, "Even with full"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        sj.plan(**{"problem": RIDGE, **given})
