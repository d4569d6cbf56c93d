"""What holds for every sampler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import sgdjax as sj
from sgdjax.samplers.hashing import WORD, AliasTable
from tests.support import laws

N, CAPACITY, STEP = 1500, 96, 2**31 - 1
SCORES = np.random.default_rng(0).lognormal(size=N)
WEIGHTED = ["replacement", "independent", "partition"]
UNIFORM = ["nice", "shuffle", "shuffle_once", "cyclic", *WEIGHTED]
FACTORIES = {name: getattr(sj.samplers, name) for name in UNIFORM} | {
    f"{name}, importance": functools.partial(getattr(sj.samplers, name), importance=SCORES)
    for name in WEIGHTED
}
SIZES = 7, 16


@jax.jit
def draw(sampler):
    batch = sampler.draw(jax.random.key(3), STEP)
    return batch, sampler.count(batch)


@functools.cache
def plain_draw(name):
    return jax.device_get(draw(FACTORIES[name](N, SIZES[1])))


def assert_same(batch, plain):
    used = np.flatnonzero(plain.weights)
    assert batch.indices.dtype == np.int32
    assert np.all((batch.indices >= 0) & (batch.indices < N))
    np.testing.assert_array_equal(np.flatnonzero(batch.weights), used)
    np.testing.assert_array_equal(batch.indices[used], plain.indices[used])
    np.testing.assert_allclose(batch.weights[used], plain.weights[used], rtol=1e-6)


def last(batches):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[-1], batches)


@pytest.mark.parametrize("name", FACTORIES)
def test_padded_samplers_stack_and_draw_the_same_batches_under_x64(name):
    plain, plain_count = plain_draw(name)
    small = FACTORIES[name](N, SIZES[0], capacity=CAPACITY)
    large = FACTORIES[name](N, SIZES[1]).padded(CAPACITY)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), small, large)
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        batch, count = last(jax.jit(jax.vmap(draw))(stacked))
    assert batch.weights.dtype == np.float64 and batch.weights.shape == (CAPACITY,)
    assert count == plain_count == np.count_nonzero(plain.weights) > 0
    assert_same(batch, plain)


@pytest.mark.parametrize("name", UNIFORM)
def test_a_traced_batch_size_draws_the_same_batches(name):
    traced = jax.jit(jax.vmap(lambda size: draw(FACTORIES[name](N, size, capacity=CAPACITY))))
    assert_same(last(traced(np.array(SIZES)))[0], plain_draw(name)[0])


@pytest.mark.parametrize("name", FACTORIES)
def test_a_draw_has_no_sort_loop_callback_or_pass_over_the_rows(name):
    (call,) = jax.make_jaxpr(draw)(FACTORIES[name](N, SIZES[1])).eqns
    program = call.params["jaxpr"]
    assert not any(word in str(program) for word in ("sort[", "while[", "callback"))
    assert max(value.aval.size for step in program.eqns for value in step.outvars) < N


@pytest.mark.parametrize("factory", [FACTORIES[name] for name in UNIFORM])
def test_one_row_is_a_full_batch(factory):
    batch, _ = draw(factory(1, 1))
    assert (batch.indices.tolist(), batch.weights.tolist()) == ([0], [1.0])


def test_samplers_say_whether_they_pad():
    padded = {name for name, (sampler, _) in laws.CASES.items() if sampler.is_padded}
    assert padded == {name for name in laws.CASES if name.startswith(("ind", "part", "sub"))}
    assert sj.samplers.nice(9, 3, capacity=4).is_padded
    assert not sj.samplers.shuffle(10, 3).is_padded
    assert not sj.samplers.partition(9, 3).is_padded
    assert not sj.samplers.partition(9, 3, importance=[1, 2, 4]).is_padded


@pytest.mark.parametrize(("n", "size"), [(8, 1), (100, 99), (32561, 1), (32561, 64), (10**7, 5000)])
def test_independent_has_the_least_capacity_that_overflows_below_1e_12(n, size):
    capacity = sj.samplers.independent(n, size).capacity
    before, at = scipy.stats.binom.sf([capacity - 1, capacity], n, size / n)
    assert at < 1e-12 <= before


@pytest.mark.parametrize("spread", [0.1, 1, 3])
@pytest.mark.parametrize("size", [1, 30, 400])
def test_importance_is_capped_and_costs_little_capacity(spread, size):
    scores = SCORES**spread
    sampler = sj.samplers.independent(N, size, importance=lambda batch_size: scores * batch_size)
    inclusion = sampler.second_moments().inclusion
    ratios = (inclusion / scores)[inclusion < 1 - 1e-12]
    assert inclusion.sum() == pytest.approx(size)
    np.testing.assert_allclose(inclusion, np.minimum(1, ratios[0] * scores), atol=1e-9)
    sizes = functools.reduce(np.convolve, np.stack([1 - inclusion, inclusion], axis=1))
    assert sizes[sampler.capacity + 1 :].sum() < 1e-12
    assert sampler.capacity < 2 * size + 100


@pytest.mark.parametrize("seed", range(20))
def test_an_alias_table_keeps_its_probabilities(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(1, 4, random.integers(1, 50)) ** float(random.choice([0, 1, 12]))
    count, threshold, alias = AliasTable.build(scores / scores.sum())
    masses = threshold + np.bincount(alias, WORD - threshold.astype(float), count)
    np.testing.assert_allclose(masses, scores / scores.sum() * count * WORD, atol=1.01, rtol=0)


@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1, 0, 1, 1], r"importance\[1\] is 0"),
        ([1, 1, -2, 1], r"importance\[2\] is -2"),
        ([np.nan, 1, 1, 1], r"importance\[0\] is nan"),
        ([1, 1, 1, np.inf], r"importance\[3\] is inf"),
        ([1, 1, 1], r"must be 4 .*positive numbers, but got shape \(3,\)"),
        ("smoothness", "but got 'smoothness'"),
    ],
)
def test_bad_importance_is_named(name, scores, message):
    with pytest.raises(ValueError, match=message):
        FACTORIES[name](4, 2, importance=scores)


@pytest.mark.parametrize("name", UNIFORM)
def test_bad_sizes_are_named(name):
    for size, message in (0, "got 0"), (np.nan, "got nan"), (11, "11 is larger than the data"):
        with pytest.raises(ValueError, match=message):
            FACTORIES[name](10, size)
    with pytest.raises(ValueError, match=r"capacity must be .* at least"):
        FACTORIES[name](10, 4, capacity=3)
    with pytest.raises(ValueError, match="needs capacity="):
        jax.eval_shape(lambda size: FACTORIES[name](10, size), jnp.int32(2))


@pytest.mark.parametrize("name", WEIGHTED)
def test_importance_refuses_a_traced_batch_size(name):
    factory = functools.partial(FACTORIES[name], N, importance=SCORES, capacity=CAPACITY)
    with pytest.raises(ValueError, match="cannot take a traced batch_size"):
        jax.eval_shape(factory, jnp.int32(2))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([[0, 1], [1, 2, 3]], "overlap: row 1"),
        ([[0, 1], [3]], "miss 1 of the 4 rows, first row 2"),
        ([], "miss 4 of the 4 rows"),
        ([[0, 1], [2, 4]], r"blocks\[1\] holds row 4"),
        ([[0, 1, 1], [2, 3]], "holds a row twice"),
        ([[0, 1], [], [2, 3]], r"blocks\[1\] is empty"),
        ([0, 0, 1, 1], "must be a list of row numbers"),
        (None, "either a batch_size or blocks="),
    ],
)
def test_bad_blocks_are_named(blocks, message):
    with pytest.raises(ValueError, match=message):
        sj.samplers.partition(4, blocks=blocks)


def test_bad_subsets_are_named():
    with pytest.raises(ValueError, match=r"sum to 1, but sum to 0\.9"):
        sj.samplers.subsets(2, [[0], {1}], [0.5, 0.4])
    with pytest.raises(ValueError, match="first row 1"):
        sj.samplers.subsets(2, [[0], []])
    with pytest.raises(ValueError, match="blocks must be lists of rows"):
        sj.samplers.partition(4, blocks=2)


def test_a_sampler_is_named_after_its_factory():
    assert [factory(N, 8).name for factory in FACTORIES.values()] == [
        name.partition(",")[0] for name in FACTORIES
    ]
    assert sj.samplers.full(N).name == "full"
