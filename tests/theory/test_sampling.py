"""Expected smoothness and gradient noise, against a sum over every possible batch."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import sgdjax as sj
from sgdjax import theory
from tests.support import laws

N, D = laws.N, 3
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, D)) * RANDOM.lognormal(size=(N, 1))
Y, WEIGHTS = RANDOM.normal(size=N), RANDOM.integers(1, 4, N)
OUTER = X[:, :, None] * X[:, None, :] * (WEIGHTS / WEIGHTS.mean())[:, None, None]
LINEAR = -(WEIGHTS / WEIGHTS.mean() * Y)[:, None] * X
TWIST = 9 * (np.arange(N) - 3)[:, None, None] * np.diag([1.0, -1.0, 0.5])

#: Each problem, with its Hessians and linear terms.
QUADRATICS = {
    "ridge": (
        sj.problems.ridge(X, Y, l2=0.3, sample_weight=WEIGHTS),
        OUTER + 0.3 * np.eye(D),
        LINEAR,
    ),
    "convex": (sj.problems.quadratic(OUTER, LINEAR), OUTER, LINEAR),
    "not convex": (sj.problems.quadratic(OUTER + TWIST, LINEAR), OUTER + TWIST, LINEAR),
}
CONSTANTS = {name: theory.constants(problem) for name, (problem, *_) in QUADRATICS.items()}
LOGISTIC = theory.constants(sj.problems.logistic(X, Y > 0, l2=0.3, sample_weight=WEIGHTS))


def smallest_valid(hessians, law):
    probabilities, weights = law
    batches = np.tensordot(weights, hessians, 1)
    square = np.tensordot(probabilities, batches @ batches, 1)
    return scipy.linalg.eigvalsh(square, hessians.mean(axis=0))[-1]


def mean_square(gradients, law):
    probabilities, weights = law
    return probabilities @ np.sum(np.square(weights @ gradients), axis=1)


@pytest.mark.parametrize("problem", QUADRATICS)
@pytest.mark.parametrize("name", laws.CASES)
def test_quadratics_match_enumeration(name, problem):
    (sampler, law), constants = laws.CASES[name], CONSTANTS[problem]
    _, hessians, linear = QUADRATICS[problem]
    optimum = -np.linalg.solve(hessians.mean(axis=0), linear.mean(axis=0))
    noise, exact = mean_square(hessians @ optimum + linear, law), smallest_valid(hessians, law)
    assert theory.gradient_noise(constants, sampler) == pytest.approx(noise, rel=1e-9, abs=1e-20)
    assert theory.exact_smoothness(constants, sampler) == pytest.approx(exact, rel=1e-9)
    assert theory.expected_smoothness(constants, sampler) >= exact * (1 - 1e-9)
    told = theory.constants(
        convex=constants.convex,
        strong_convexity=constants.strong_convexity,
        example_smoothness=constants.example_smoothness,
        gradients=constants.gradients,
    )
    assert theory.gradient_noise(told, sampler) == pytest.approx(noise, rel=1e-9, abs=1e-20)
    assert theory.expected_smoothness(told, sampler) >= exact * (1 - 1e-9)
    single = smallest_valid(hessians, laws.CASES["single"][1])
    told = theory.constants(
        n=N, convex=False, smoothness=constants.smoothness, single_smoothness=single
    )
    smoothness = theory.expected_smoothness(told, sampler)
    assert smoothness >= exact * (1 - 1e-9)
    assert name != "single" or smoothness == pytest.approx(exact)


@pytest.mark.parametrize("name", laws.CASES)
def test_logistic_obeys_expected_smoothness_and_the_gradient_bound(name):
    sampler, law = laws.CASES[name]
    rows, weights = np.sign(Y)[:, None] * X, WEIGHTS / WEIGHTS.mean()

    def value(x):
        return np.mean(weights * np.logaddexp(0, -rows @ x)) + 0.15 * x @ x

    def gradients(x):
        return -(weights * scipy.special.expit(-rows @ x))[:, None] * rows + 0.3 * x

    optimum = LOGISTIC.optimum
    noise = mean_square(gradients(optimum), law)
    assert theory.gradient_noise(LOGISTIC, sampler) == pytest.approx(noise, rel=1e-9, abs=1e-16)
    smoothness = theory.expected_smoothness(LOGISTIC, sampler)
    for x in (
        optimum + np.random.default_rng(1).normal(size=(30, D)) * np.logspace(-2, 1, 30)[:, None]
    ):
        gap = value(x) - value(optimum)
        assert mean_square(gradients(x) - gradients(optimum), law) <= 2 * smoothness * gap
        assert mean_square(gradients(x), law) <= theory.gradient_bound(LOGISTIC, sampler, gap)


@pytest.mark.parametrize("problem", QUADRATICS)
@pytest.mark.parametrize("name", laws.CASES)
def test_the_exact_error_stays_under_both_theorems(name, problem):
    (sampler, (probabilities, weights)), constants = laws.CASES[name], CONSTANTS[problem]
    _, hessians, linear = QUADRATICS[problem]
    # A step is linear in (x - x*, 1), so a sum over batches moves that vector's second moment.
    slopes = np.zeros((N, D + 1, D + 1))
    slopes[:, :D, :D], slopes[:, :D, D] = hessians, hessians @ constants.optimum + linear
    batches = np.tensordot(weights, slopes, 1)
    mean = np.tensordot(probabilities, batches, 1)
    square = np.einsum("b,bij,bkl->ikjl", probabilities, batches, batches)
    schedule = theory.switching_schedule(constants, sampler)
    k = np.arange(min(int(3 * schedule.switch_step), 400))
    decayed = (2 * k + 1) / ((k + 1) ** 2 * constants.strong_convexity)
    for learning_rate, rates in [
        (schedule.initial, np.full(len(k), schedule.initial)),
        (schedule, np.where(k <= schedule.switch_step, schedule.initial, decayed)),
    ]:
        start = np.append(-constants.optimum, 1)
        moment, errors = np.outer(start, start), []
        for rate in rates:
            errors.append(np.trace(moment) - 1)
            spread = np.tensordot(square, moment, 2)
            moment = moment - rate * (mean @ moment + moment @ mean.T) + rate**2 * spread
        assert np.all(errors <= theory.bound(constants, sampler, learning_rate, k) + 1e-14)


def test_the_general_bound_for_sets_follows_its_definition():
    sets = list(itertools.combinations(range(N), 3))
    _, hessians, _ = QUADRATICS["ridge"]
    top = [np.linalg.eigvalsh(hessians[list(rows)].mean(axis=0))[-1] for rows in sets]
    expected = max(
        np.mean([value for value, rows in zip(top, sets, strict=True) if row in rows])
        for row in range(N)
    )
    smoothness = theory.expected_smoothness(CONSTANTS["ridge"], sj.samplers.subsets(N, sets))
    assert smoothness == pytest.approx(expected)


P = [0.1, 0.2, 0.3, 0.4]
REFERENCE = sj.problems.ridge([[1, 0], [0, 2], [1, 1], [3, -1]], [1, -1, 2, 0], l2=0.1)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (sj.samplers.single(4, importance=P), (6.31250000, 5.81491970, 4.01777065)),
        (sj.samplers.replacement(4, 2, importance=P), (4.66894526, 4.40312585, 2.00888533)),
        (sj.samplers.nice(4, 2), (5.38359369, 4.93113619, 1.41442308)),
        (sj.samplers.independent(4, 2, importance=P), (4.56289053, 3.72786955, 0.94806802)),
        (sj.samplers.partition(4, 2, importance=[1, 3]), (4.20000000, 3.42125663, 2.01288977)),
        (sj.samplers.full(4), (3.02539053, 3.02539053, 0)),
    ],
)
def test_reference_values(sampler, expected):
    constants = theory.constants(REFERENCE)
    functions = theory.expected_smoothness, theory.exact_smoothness, theory.gradient_noise
    assert [f(constants, sampler) for f in functions] == pytest.approx(expected, abs=1e-8)
    assert constants.optimum == pytest.approx([0.27842227, 0.08700696], abs=1e-8)
    assert constants.strong_convexity == pytest.approx(1.42460947, abs=1e-8)
    assert constants.squared_gradient_norms.mean() == pytest.approx(4.24326924, abs=1e-8)


def of_curvatures(*curvatures):
    hessians = np.reshape(curvatures, (-1, 1, 1))
    return theory.constants(sj.problems.quadratic(hessians, np.ones((len(hessians), 1))))


def test_the_largest_smoothness_is_not_safe_for_terms_that_are_not_convex():
    constants = of_curvatures(12.0, -10.0)
    assert (constants.convex, constants.max_smoothness) == (False, 12)
    assert theory.expected_smoothness(constants, sj.samplers.single(2)) == pytest.approx(122)


def test_unequal_probabilities_can_exceed_the_largest_smoothness():
    sampler = sj.samplers.single(2, importance=[0.1, 0.9])
    assert theory.exact_smoothness(of_curvatures(1, 1), sampler) == pytest.approx(2.78, abs=0.005)
    assert theory.expected_smoothness(of_curvatures(1, 1), sampler) == pytest.approx(5)


def test_minibatch_importance_has_the_factor_one_plus_two_over_the_batch_size():
    constants = of_curvatures(*[1] * 8)
    sampler = sj.samplers.independent(8, 4, importance=theory.importance(constants))
    assert theory.exact_smoothness(constants, sampler) == pytest.approx(1.125)
    assert 1.125 <= theory.expected_smoothness(constants, sampler) <= 1 + 2 / 4


def test_importance_is_mixed_first_and_then_capped():
    constants = of_curvatures(1e4, *[1] * 99)
    mixed_first = theory.importance(constants)
    capped_first = (np.minimum(1, 10 * theory.importance(constants, mix=1)) + 10 / 100) / 2
    values = [
        theory.exact_smoothness(constants, sj.samplers.independent(100, size, importance=scores))
        for size, scores in [(10, mixed_first), (capped_first.sum(), capped_first)]
    ]
    assert values == pytest.approx([101, 182], abs=0.5)


def test_weak_growth_holds_without_noise_and_is_refused_with_it():
    problem = sj.problems.ridge(X, X @ [1.0, -2.0, 0.5], l2=0)
    sampler, law = laws.CASES["nice"]
    growth = theory.weak_growth(theory.constants(problem), sampler)
    for errors in np.random.default_rng(2).normal(size=(20, D)) @ X.T:
        assert mean_square(errors[:, None] * X, law) <= growth * np.mean(errors**2) / 2
    with pytest.raises(ValueError, match="needs a gradient noise of 0"):
        theory.weak_growth(CONSTANTS["ridge"], sampler)


class Own(sj.samplers.Sampler):
    n, batch_size, capacity = N, 1, 1

    def draw(self, key, step):
        row = jax.random.randint(jax.random.fold_in(key, step), (1,), 0, N)
        return sj.samplers.Batch(row, np.ones(1))


def test_a_users_sampler_is_covered_once_it_gives_its_moments():
    own, constants = Own(), CONSTANTS["ridge"]
    with pytest.raises(ValueError, match="does not cover the sampler Own"):
        theory.step_size(constants, own)
    own.second_moments = lambda: sj.samplers.SecondMoments(0, [1 / N] * N, [1 / N] * N)
    assert theory.step_size(constants, own) == pytest.approx(0.5 / constants.max_smoothness)
    own.second_moments = lambda: sj.samplers.SecondMoments(0, [np.nan] * N, [1 / N] * N)
    with pytest.raises(ValueError, match="must give finite numbers"):
        theory.step_size(constants, own)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (sj.samplers.shuffle(N, 2), "do not cover shuffle"),
        (sj.samplers.nice(N + 1, 2), "draws from 8 rows, but the problem has 7"),
        (sj.samplers.nice, "needs a built sampler"),
    ],
)
def test_samplers_that_do_not_fit_are_refused(sampler, message):
    with pytest.raises(ValueError, match=message):
        theory.step_size(CONSTANTS["ridge"], sampler)
