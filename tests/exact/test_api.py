import itertools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.exact.expansion import Terms
from tests.support import laws

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(laws.N, 2)), RANDOM.normal(size=laws.N)
WEIGHTS, START = RANDOM.uniform(0.5, 2, laws.N), np.array([1.0, -2.0, 0.5])


def _ridge():
    """With all that changes an example's Hessian: weights, and an intercept that l2 spares."""
    problem = sj.problems.ridge(X, Y, l2=0.3, intercept=True, sample_weight=WEIGHTS, init=START)
    rows, weights = np.c_[X, np.ones(laws.N)], WEIGHTS / WEIGHTS.mean()
    hessians = np.einsum("i,ij,ik->ijk", weights, rows, rows) + np.diag([0.3, 0.3, 0])
    return problem, hessians, -(weights * Y)[:, None] * rows


def _indefinite():
    noise = RANDOM.normal(size=(laws.N, 3, 3))
    hessians = noise + noise.mT - (noise + noise.mT).mean(axis=0) + np.diag([1.0, 2.0, 3.0])
    linear = RANDOM.normal(size=(laws.N, 3))
    return sj.problems.quadratic(hessians, linear, init=START), hessians, linear


PROBLEMS = {"ridge": _ridge(), "indefinite": _indefinite()}


def _regression(n, d, *, decay=1.0, noise=1.0, **options):
    random = np.random.default_rng(1)
    rows = random.standard_t(5, size=(n, d)) * decay ** np.arange(d)
    targets = rows @ random.normal(size=d) + noise * random.normal(size=n)
    return sj.problems.ridge(rows, targets, **options)


def _mean_step(hessians, linear, law, rate):
    """The matrix that takes E [x, 1] [x, 1]' a step on, as a sum over every batch."""
    total = 0
    for probability, weights in zip(*law, strict=True):
        step = np.eye(4)
        step[:3] -= rate * np.c_[np.tensordot(weights, hessians, 1), weights @ linear]
        total += probability * np.kron(step, step)
    return total


@pytest.mark.parametrize("kind", PROBLEMS)
@pytest.mark.parametrize("case", laws.CASES)
def test_all_results_match_a_sum_over_every_batch(kind, case):
    (problem, hessians, linear), (sampler, law) = PROBLEMS[kind], laws.CASES[case]
    to_error = np.c_[np.eye(3), np.linalg.solve(hessians.mean(0), linear.mean(0))]
    distance = (to_error.T @ to_error).ravel()
    gap = (to_error.T @ hessians.mean(0) @ to_error).ravel() / 2
    start = np.kron(np.r_[START, 1], np.r_[START, 1])
    limit = sj.exact.stability_limit(problem, sampler)

    at_limit = _mean_step(hessians, linear, law, limit).reshape(4, 4, 4, 4)[:3, :3, :3, :3]
    assert np.abs(np.linalg.eigvals(at_limit.reshape(9, 9))).max() == pytest.approx(1, rel=1e-9)

    rates = limit * np.array([0.3, 1.2, 0.0, 0.6])
    steps = [_mean_step(hessians, linear, law, rate) for rate in rates]
    moments = np.array(list(itertools.accumulate(steps, lambda m, s: s @ m, initial=start)))
    np.testing.assert_allclose(
        sj.exact.squared_distance(problem, sampler, rates, 4), moments @ distance, rtol=1e-9
    )

    late = np.array([np.linalg.matrix_power(steps[0], k) @ start for k in (7, 150, 10**5)])
    curve = sj.exact.suboptimality(problem, sampler, rates[0], [7, 150, 10**5])
    np.testing.assert_allclose(curve, late @ gap, rtol=1e-8, atol=1e-12)
    floor = sj.exact.noise_floor(problem, sampler, rates[0])
    assert floor == pytest.approx(late[-1] @ distance, rel=1e-8, abs=1e-12)


def test_a_curve_is_the_mean_over_every_path():
    (problem, hessians, linear), (sampler, law) = PROBLEMS["ridge"], laws.CASES["subsets"]
    schedule, mean = optax.linear_schedule(0.5, 0.125, 3), 0
    for path in itertools.product(zip(*law, strict=True), repeat=3):
        x = START
        for step, (_, weights) in enumerate(path):
            x = x - (0.5 - 0.125 * step) * weights @ (hessians @ x + linear)
        mean += np.prod([p for p, _ in path]) * np.sum(np.square(x - sj.solve(problem).params))
    assert sj.exact.squared_distance(problem, sampler, schedule, 3)[-1] == pytest.approx(mean)


P = np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("sampler", "limit", "floor"),
    [
        (sj.samplers.single(4, importance=P), 0.35947013, 0.06281100),
        (sj.samplers.replacement(4, 2, importance=P), 0.46677390, 0.03038307),
        (sj.samplers.nice(4, 2), 0.41061229, 0.02034678),
        (sj.samplers.independent(4, 2, importance=P), 0.54759388, 0.01495621),
        (sj.samplers.partition(4, 2, importance=[0.25, 0.75]), 0.60263208, 0.03177744),
        (sj.samplers.full(4), 0.66107168, 0),
    ],
)
def test_reference_values(sampler, limit, floor):
    problem = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)
    assert sj.exact.stability_limit(problem, sampler) == pytest.approx(limit, abs=1e-8)
    assert sj.exact.noise_floor(problem, sampler, 0.05) == pytest.approx(floor, abs=1e-8)
    curve = sj.exact.squared_distance(problem, sampler, 0.05, 1000)
    assert curve.shape == (1001,) and curve[-1] == pytest.approx(floor, abs=1e-8)


def test_one_dimension_with_curvatures_of_both_signs():
    problem = sj.problems.quadratic([[[12.0]], [[-10.0]]], [[0.0], [0.0]], init=[1.0])
    sampler = sj.samplers.single(2)
    assert sj.exact.stability_limit(problem, sampler) == pytest.approx(2 / 122)
    growth = (0.5**2 + (1 + 10 / 24) ** 2) / 2
    curve = sj.exact.squared_distance(problem, sampler, 1 / 24, 10_000)
    np.testing.assert_allclose(curve[:2000], growth ** np.arange(2000), rtol=1e-9)
    assert curve[-1] == np.inf and not np.isnan(curve).any()


@pytest.mark.slow
def test_sweeps_average_to_the_curves_and_converge_just_under_the_limit():
    problem, sampler = _regression(40, 4, l2=0.1), sj.samplers.nice(40, 30)
    limit = sj.exact.stability_limit(problem, sampler)
    rates = [0.3 * limit, 0.95 * limit]
    runs = sj.sweep(problem, sampler=sampler, learning_rate=rates, seeds=2000, steps=200, records=5)
    for metric in ("squared_distance", "suboptimality"):
        values = runs[metric].isel(learning_rate=0, record=slice(1, None))
        exact = getattr(sj.exact, metric)(problem, sampler, rates[0], values["step"].values)
        scores = (values.mean("seed") - exact) / (values.std("seed") / np.sqrt(2000))
        assert np.abs(scores).max() < 3.5
    under = runs["squared_distance"].isel(learning_rate=1, record=-1)
    assert not runs["diverged"].any()
    assert under.median() < sj.exact.noise_floor(problem, sampler, rates[1]) < np.inf
    over = sj.exact.squared_distance(problem, sampler, 1.05 * limit, [100, 200, 400])
    assert over[2] > 1e6 * over[1] > 1e9 * over[0]
    assert sj.exact.noise_floor(problem, sampler, 1.05 * limit) == np.inf


@pytest.mark.parametrize(
    ("d", "noise", "share", "accuracy"),
    [(8, 1, 0.5, 1e-10), (40, 1, 0.5, 5e-6), (40, 0, 0.5, 5e-6), (40, 1, 1.02, 1e-5)],
)
def test_a_long_constant_run_equals_single_steps_and_reads_the_data_little(
    d, noise, share, accuracy, monkeypatch
):
    problem, sampler = _regression(100, d, decay=0.95, noise=noise, l2=0), sj.samplers.nice(100, 3)
    rate = share * sj.exact.stability_limit(problem, sampler)
    stepped = sj.exact.squared_distance(problem, sampler, np.r_[np.full(1000, rate), 0], 1001)
    np.testing.assert_allclose(
        sj.exact.squared_distance(problem, sampler, rate, 1000), stepped[:-1], rtol=accuracy
    )
    floor = sj.exact.noise_floor(problem, sampler, rate)
    passes, sandwich = [], Terms.sandwich
    monkeypatch.setattr(Terms, "sandwich", lambda *given: passes.append(1) or sandwich(*given))
    (last,) = sj.exact.squared_distance(problem, sampler, rate, [10**9])
    assert len(passes) < 300
    assert last == pytest.approx(floor, rel=1e-5, abs=1e-20)


def test_any_listed_steps_pick_from_the_whole_curve():
    given = PROBLEMS["ridge"][0], sj.samplers.single(laws.N), 1e-4
    whole = sj.exact.squared_distance(*given, 10**5)
    for steps in (np.arange(10**5, 0, -125), np.array([[0, 50], [3, 3]]), np.zeros(0, int)):
        np.testing.assert_allclose(sj.exact.squared_distance(*given, steps), whole[steps])


def test_flat_directions_and_sparse_rows_change_nothing():
    sampler, twice = sj.samplers.nice(laws.N, 2), np.c_[X, X] / np.sqrt(2)
    expected = sj.exact.squared_distance(sj.problems.ridge(X, Y, l2=0), sampler, 0.1, 200)
    problem = sj.problems.ridge(scipy.sparse.csr_array(twice), Y, l2=0, init=[1, 2, -1, -2])
    np.testing.assert_allclose(sj.exact.squared_distance(problem, sampler, 0.1, 200), expected)


def test_a_random_start_is_averaged():
    problem = sj.problems.quadratic(np.eye(2), [3, 0], init=lambda key: jax.random.normal(key, 2))
    curve = sj.exact.squared_distance(problem, sj.samplers.full(1), 0.5, 1)
    np.testing.assert_allclose(curve, [11, 11 / 4], rtol=0.02)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"problem": sj.problems.logistic(X, Y > 0)}, "got a logistic problem"),
        ({"problem": sj.problems.ridge(X, Y, l1=0.1)}, "no penalty but l2"),
        ({"problem": sj.problems.ridge(np.ones((7, 501)), Y)}, "at most 500 features"),
        ({"problem": sj.problems.ridge(0 * X, Y, l2=0)}, "no curvature"),
        ({"problem": sj.problems.quadratic(np.zeros((7, 2, 2)), 0 * X)}, "mu is 0"),
        ({"sampler": sj.samplers.shuffle(7, 2)}, "do not cover shuffle"),
        ({"sampler": sj.samplers.nice}, "needs a built sampler"),
        ({"learning_rate": -1}, "positive, finite"),
        ({"learning_rate": [0.1, 0.2]}, "each of the 3 steps"),
        ({"learning_rate": [0.1, np.nan, 0.1]}, "nan at step 1"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": [1, -1]}, "whole numbers"),
        ({"steps": 10**9}, "past the limit"),
        ({"steps": 10**8, "learning_rate": lambda k: 1 / (k + 1)}, "operations"),
    ],
)
def test_bad_input_is_refused(changed, message):
    given = {"problem": PROBLEMS["ridge"][0], "sampler": sj.samplers.nice(7, 2), "steps": 3}
    with pytest.raises(ValueError, match=message):
        sj.exact.squared_distance(**{**given, "learning_rate": 0.1, **changed})
