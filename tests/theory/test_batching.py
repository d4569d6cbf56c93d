"""The optimal batch size against brute force, and importance sampling against its guarantees."""

import functools

import numpy as np
import pytest

import sgdjax as sj
from sgdjax import theory
from sgdjax.samplers import independent, nice, replacement, single


def given(n, smoothness, largest, z):
    """Constants for which 2 mean|gradient|^2 / (eps mu) is z at a tolerance of 0.5."""
    return theory.constants(
        convex=True,
        strong_convexity=1,
        smoothness=smoothness,
        example_smoothness=largest,
        gradients=np.full(n, np.sqrt(z / 2)),
        initial_squared_distance=2,
    )


def drawn_constants(seed, n=40):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 3)) * random.lognormal(sigma=1.5, size=(n, 1))
    return theory.constants(
        sj.problems.quadratic(X[:, :, None] * X[:, None], random.normal(size=(n, 3)))
    )


def assert_least_work(constants, factory, tolerance):
    n = constants.n
    costs = [theory.work(constants, factory(n, size), tolerance) for size in range(1, n + 1)]
    best = theory.optimal_batch_size(constants, factory, tolerance)
    assert type(best) is int
    assert best == 1 + np.argmax(costs <= np.min(costs) * (1 + 1e-12))
    return best


@pytest.mark.parametrize("factory", [nice, independent, replacement])
def test_the_optimal_batch_size_equals_brute_force(factory):
    random = np.random.default_rng(0)
    found = set()
    for _ in range(60):
        n, largest = int(random.integers(1, 20)), 10 ** random.uniform(0, 1.5)
        found.add(
            assert_least_work(given(n, 1, largest, 10 ** random.uniform(-1, 3)), factory, 0.5)
        )
    assert factory is replacement or len(found) > 8


@pytest.mark.parametrize("tolerance", [1e-1, 1e-2, 1e-3])
def test_the_search_equals_brute_force_for_terms_that_are_not_convex(tolerance):
    random = np.random.default_rng(0)
    hessians = np.eye(2) + np.resize([3, -3], 150)[:, None, None] * np.diag([1, -0.5])
    constants = theory.constants(sj.problems.quadratic(hessians, 1 + random.normal(size=(150, 2))))
    assert 1 < assert_least_work(constants, nice, tolerance) < 150


def test_the_optimal_batch_size_with_importance_equals_brute_force():
    constants = drawn_constants(0)
    factory = functools.partial(independent, importance=theory.importance(constants))
    assert 1 < assert_least_work(constants, factory, 0.5) <= 40


def test_rounding_the_crossing_down_can_cost_a_hundredfold():
    constants = given(10, 1, 2, 1e4)
    assert theory.optimal_batch_size(constants, nice, 0.5) == 10
    nine, ten = (theory.work(constants, nice(10, size), 0.5) for size in (9, 10))
    assert nine / ten == pytest.approx(111, abs=0.5)


@pytest.mark.parametrize("z", [25, 20])
def test_clipping_the_crossing_is_not_enough(z):
    constants = given(10, 1, 30, z)
    assert theory.optimal_batch_size(constants, nice, 0.5) == 10
    one, ten = (theory.work(constants, nice(10, size), 0.5) for size in (1, 10))
    assert ten == pytest.approx(one / 3)


@pytest.mark.parametrize("factory", [nice, independent])
def test_without_noise_one_row_is_best(factory):
    random = np.random.default_rng(0)
    constants = theory.constants(sj.problems.ridge(random.normal(size=(12, 30)), np.ones(12), l2=0))
    assert constants.is_noiseless
    assert theory.optimal_batch_size(constants, factory, 1e-10) == 1


def test_the_step_size_grows_with_the_batch_size():
    constants = drawn_constants(1)
    for factory in nice, independent, replacement:
        rates = [theory.step_size(constants, factory(40, size), 0.1) for size in range(1, 41)]
        assert np.all(np.diff(rates) > 0)


@pytest.mark.parametrize("seed", range(4))
def test_importance_keeps_its_guarantees(seed):
    constants = drawn_constants(seed)
    n, mean, noises = constants.n, constants.mean_smoothness, constants.squared_gradient_norms
    least_noise = np.mean(np.sqrt(noises)) ** 2

    def both(factory, **options):
        sampler = factory(n, importance=theory.importance(constants, **options))
        functions = theory.expected_smoothness, theory.gradient_noise
        return np.array([function(constants, sampler) for function in functions])

    assert both(single, mix=1)[0] == pytest.approx(mean)
    assert both(single, by="noise", mix=1)[1] == pytest.approx(least_noise)
    assert both(single, mix=0) == pytest.approx([constants.max_smoothness, noises.mean()])
    assert np.all(both(single, mix=0.8) <= [mean / 0.8, noises.mean() / 0.2])
    for size in 2, 10, 35:
        factory = functools.partial(independent, batch_size=size)
        smoothness = constants.smoothness + 2 * mean / size
        assert np.all(both(factory) <= [smoothness, (2 / size - 1 / n) * noises.mean()])
        assert np.all(both(factory, by="both") <= [smoothness, 2 * least_noise / size])
        smoothest = factory(n, importance=theory.smoothest_importance(constants))
        assert theory.expected_smoothness(constants, smoothest) <= both(factory, mix=1)[0]
    scores = theory.importance(constants, by="both", mix=theory.balanced_mix(constants, 0.01))
    mu, eps = constants.strong_convexity, 0.01 * constants.initial_squared_distance
    promised = (2 * mean / mu + 4 * least_noise / (eps * mu**2)) * np.log(200)
    assert theory.work(constants, single(n, importance=scores), 0.01) <= promised


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: theory.importance(c, by="size"), "but got 'size'"),
        (lambda c: theory.importance(c, mix=1.5), "between 0 and 1"),
        (lambda c: theory.importance(c, mix=1), "row 1 has a score of 0"),
        (lambda c: theory.optimal_batch_size(c, nice(3, 1), 0.1), "needs a sampler's factory"),
        (lambda c: theory.optimal_batch_size(c, sj.samplers.shuffle, 0.1), "do not cover shuffle"),
        (lambda c: theory.optimal_batch_size(c, single, 0.1), "single has no batch size"),
        (lambda c: theory.optimal_batch_size(c, nice, None), "tolerance must be"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use(given(3, 1, [2, 0, 1], 5))
