"""The real draws follow the laws that define the samplers. Seeds are fixed, so nothing flakes."""

import functools

import numpy as np
import pytest
import scipy.stats

import sgdjax as sj
from tests.support import laws

LARGE = 10**7


def assert_follows(outcomes, probabilities):
    counts = np.bincount(np.ravel(outcomes), minlength=len(probabilities))
    expected = probabilities / probabilities.sum() * counts.sum()
    is_rare = expected < 5
    if is_rare.any():
        counts, expected = (np.append(x[~is_rare], x[is_rare].sum()) for x in (counts, expected))
    assert len(counts) == 1 or scipy.stats.chisquare(counts, expected).pvalue > 1e-4


def assert_uniform(outcomes, count):
    assert_follows(outcomes, np.ones(count))


@functools.cache
def large_nice_draws():
    return laws.draws(sj.samplers.nice(LARGE + 19, 6), 256, 512)[0].astype(np.int64)


@pytest.mark.parametrize("name", laws.CASES)
def test_draws_follow_the_enumerated_law(name):
    sampler, (probabilities, weights) = laws.CASES[name]
    drawn = laws.row_weights(laws.N, *laws.draws(sampler, 16, 2048))
    code = np.random.default_rng(0).normal(size=laws.N)
    outcomes = np.abs((drawn @ code)[:, None] - weights @ code).argmin(axis=1)
    np.testing.assert_allclose(drawn, weights[outcomes], rtol=1e-6)
    assert_follows(outcomes, probabilities)


@pytest.mark.parametrize("name", laws.CASES)
def test_moments_match_enumeration(name):
    sampler, (probabilities, weights) = laws.CASES[name]
    mean_weight, own, inclusion, groups = sampler.second_moments()
    groups = np.eye(laws.N) if groups is None else groups.toarray()
    np.testing.assert_allclose(probabilities @ weights, 1 / laws.N)
    np.testing.assert_allclose(inclusion, probabilities @ (weights > 0))
    np.testing.assert_allclose(
        mean_weight / laws.N**2 + groups.T * own @ groups, weights.T * probabilities @ weights
    )
    if not name.startswith("replacement"):
        assert sampler.batch_size == pytest.approx(inclusion.sum())


@pytest.mark.parametrize(("n", "size"), [(2, 1), (5, 2), (8, 4), (33, 3)])
def test_nice_subsets_are_equally_likely(n, size):
    indices, _ = laws.draws(sj.samplers.nice(n, size), 64, 2048)
    subsets, outcomes = np.unique(np.sum(1 << indices.astype(np.int64), -1), return_inverse=True)
    assert np.all(np.bitwise_count(subsets) == size)
    assert_uniform(outcomes, len(laws.nice(n, size)[0]))


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(lambda rows: (rows[..., 0], rows[..., 1]), id="neighbouring slots"),
        pytest.param(lambda rows: (rows[..., 1], rows[..., 5]), id="distant slots"),
        pytest.param(lambda rows: (rows[:, ::2, 0], rows[:, 1::2, 0]), id="steps"),
        pytest.param(lambda rows: (rows[::2, :, 0], rows[1::2, :, 0]), id="seeds"),
        pytest.param(lambda rows: (rows[::2, 1::2, 0], rows[1::2, ::2, 0]), id="seed and step"),
    ],
)
def test_nice_rows_are_pairwise_independent_for_large_n(pair):
    n = LARGE + 19
    first, second = pair(large_nice_draws())
    assert_uniform(first * 32 // n * 32 + second * 32 // n, 1024)
    assert_uniform(first % 32 * 32 + second % 32, 1024)
    assert_uniform((first - second) % n * 1024 // n, 1024)


def test_nice_includes_every_pair_equally_often():
    n = 200
    drawn = laws.row_weights(n, *laws.draws(sj.samplers.nice(n, 20), 16, 1024)) > 0
    assert np.all(drawn.sum(axis=1) == 20)
    assert_pairs(drawn, np.full((n, n), 20 * 19 / (n * (n - 1))))


def assert_pairs(drawn, expected):
    upper = np.triu_indices(drawn.shape[1], 1)
    seen = (drawn.T.astype(np.float32) @ drawn.astype(np.float32))[upper]
    expected = expected[upper]
    is_common = (expected * len(drawn) > 30) & (expected < 0.99)
    seen, expected = seen[is_common], expected[is_common]
    scores = (seen - len(drawn) * expected) / np.sqrt(len(drawn) * expected * (1 - expected))
    assert np.abs(scores).max() < 6
    assert scores.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("spread", [None, 1.3])
def test_independent_rows_are_independent(spread):
    n = 400
    scores = spread and np.random.default_rng(0).lognormal(sigma=spread, size=n)
    sampler = sj.samplers.independent(n, 40, importance=scores)
    inclusion = sampler.second_moments().inclusion
    weights = laws.row_weights(n, *laws.draws(sampler, 8, 2048))
    drawn = weights > 0
    assert sampler.capacity < n / 2
    np.testing.assert_allclose(weights.max(axis=0), 1 / (n * inclusion), rtol=1e-6)
    errors = np.abs(drawn.mean(axis=0) - inclusion)
    assert np.all(errors <= 4.5 * np.sqrt(inclusion * (1 - inclusion) / len(drawn)) + 1e-12)
    assert_pairs(drawn, np.outer(inclusion, inclusion))
    sizes = functools.reduce(np.convolve, np.stack([1 - inclusion, inclusion], axis=1))
    assert_follows(drawn.sum(axis=1), sizes)


@pytest.mark.parametrize("factory", [sj.samplers.replacement, sj.samplers.independent])
@pytest.mark.parametrize("has_importance", [False, True])
def test_laws_hold_for_ten_million_rows(factory, has_importance):
    # Three rows in every four are all but impossible: a float32 running sum would draw them.
    pattern = np.array(
        [1e-9, 1.0, 1e-9, 1e-9, 1e-9, 1e-9, 3.0, 1e-9] if has_importance else [1] * 8
    )
    sampler = factory(
        LARGE, 16, importance=np.tile(pattern, LARGE // 8) if has_importance else None
    )
    indices, weights = laws.draws(sampler, 8, 1024)
    rows = indices[weights > 0].astype(np.int64)
    assert np.all(pattern[rows % 8] >= 1)
    assert_follows(rows * 100 // LARGE * 8 + rows % 8, np.tile(pattern, 100))
    assert weights.sum(axis=-1).mean() == pytest.approx(np.mean(pattern >= 1), rel=0.02)


def test_a_choice_among_two_billion_rows_is_even():
    n = 3 * 2**29  # One 32-bit word would make every third row a third less likely.
    assert_uniform(laws.draws(sj.samplers.replacement(n, 16), 8, 1024)[0] % 3, 3)


def test_shuffle_visits_every_row_once_an_epoch_in_a_fresh_order():
    indices, weights = laws.draws(sj.samplers.shuffle(4, 3), 16, 2048)
    epochs = indices.reshape(16, -1, 4)
    np.testing.assert_array_equal(np.sort(epochs), np.broadcast_to(range(4), epochs.shape))
    np.testing.assert_allclose(weights, 1 / 3)
    orders = np.unique(epochs @ 4 ** np.arange(4), return_inverse=True)[1].reshape(16, -1)
    assert_uniform(orders[:, ::2] * 24 + orders[:, 1::2], 24 * 24)


@pytest.mark.parametrize(("n", "size"), [(1001, 640), (2**31 - 1, 1000)])
def test_shuffle_keeps_its_place_where_step_times_batch_size_overflows(n, size):
    steps = np.array([5, 2**22 + 1, 2**31 - 2, 2**31 - 1], np.uint32)
    epochs, starts = sj.samplers.shuffle(n, size)._place(steps)
    assert list(zip(epochs, starts, strict=True)) == [divmod(int(k) * size, n) for k in steps]


def test_shuffle_still_covers_an_epoch_at_the_last_steps():
    first = (2**31 - 1) // 125 * 125 - 125
    indices, _ = laws.draws(sj.samplers.shuffle(1000, 8), 1, first + np.arange(125))
    np.testing.assert_array_equal(np.sort(indices.ravel()), np.arange(1000))
