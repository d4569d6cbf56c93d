"""The fixed orders, growing batches and the regression losses, against NumPy step by step."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.engine.backends.dense_cpu import DenseCpu
from sgdjax.samplers import cyclic, growing, nice, shuffle_once
from tests.support.backends import prefer

N = 30
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(N, 4)) / 2, RANDOM.poisson(1.5, N).astype(float)
RIDGE = sj.problems.ridge(X, Y, l2=0.1)
SLOPES = {
    "ridge": lambda s, y: s - y,
    "huber": lambda s, y: np.clip(s - y, -1, 1),
    "poisson": lambda s, y: np.exp(s) - y,
}


def batches(sampler, steps, seed=0):
    draw = jax.jit(jax.vmap(functools.partial(sampler.draw, jax.random.key(seed))))
    drawn = jax.device_get(draw(np.arange(steps)))
    return [rows[weights > 0] for rows, weights in zip(*drawn, strict=True)]


def test_cyclic_keeps_the_order_of_the_data():
    assert np.concatenate(batches(cyclic(N, 7), 20)).tolist() == [row % N for row in range(140)]
    last = cyclic(N, 7).draw(jax.random.key(0), 2**31 - 1).indices
    assert last.tolist() == [((2**31 - 1) * 7 + place) % N for place in range(7)]


def test_shuffle_once_repeats_one_order_for_each_seed():
    first, second = (np.reshape(batches(shuffle_once(N, 7), N, seed), (7, N)) for seed in (0, 1))
    assert sorted(first[0]) == list(range(N)) and (first == first[0]).all()
    assert first[0].tolist() not in (second[0].tolist(), list(range(N)))


@pytest.mark.parametrize("seed", range(8))
def test_growing_draws_nice_batches_of_the_stated_sizes(seed):
    random = np.random.default_rng(seed)
    first, largest = sorted(random.integers(1, N + 1, 2) // [4, 1] + [1, 0])
    factor, epochs, steps = (random.choice(x) for x in ([1.1, 1.5, 3], [1 / 16, 0.5, 2], [1, 4]))
    interval = {"every_steps": steps} if seed % 2 else {"every_epochs": epochs}
    sampler, sizes = growing(N, first, factor=factor, largest=largest, **interval), []
    for step in range(40):
        growths = step // steps if seed % 2 else sum(sizes) // (epochs * N)
        sizes.append(int(min(first * factor**growths + 0.5, largest)))
    for rows, size, whole in zip(batches(sampler, 40), sizes, batches(nice(N, N), 40), strict=True):
        np.testing.assert_array_equal(rows, whole[:size])
    drawn = np.append(0, np.cumsum(sizes))
    np.testing.assert_array_equal(sampler.rows_in(np.arange(41)), drawn)
    counts = np.arange(drawn[-1])
    np.testing.assert_array_equal(sampler.steps_for(counts), drawn.searchsorted(counts))


@pytest.mark.parametrize(
    ("factory", "loss", "nonconvex", "is_sparse"),
    [
        (cyclic, "huber", 0, False),
        (shuffle_once, "poisson", 0, False),
        (growing, "ridge", 0.3, False),
        (growing, "poisson", 0, True),
        (cyclic, "huber", 0.3, True),
    ],
)
def test_sweeps_equal_numpy_at_every_step(monkeypatch, factory, loss, nonconvex, is_sparse):
    # Only wide data stays sparse in a run.
    data = np.c_[X, np.zeros((N, 1000 * is_sparse))]
    given = scipy.sparse.csr_array(data) if is_sparse else data
    problem = getattr(sj.problems, loss)(given, Y, l2=0.1, nonconvex=nonconvex, intercept=True)
    chosen = prefer(monkeypatch, DenseCpu)
    settings = dict(batch_size=4, learning_rate=0.2, seeds=[3], steps=16, records=16)
    result = sj.sweep(problem, sampler=factory, metrics={"first": lambda w: w[0]}, **settings)
    assert is_sparse or (chosen and chosen[0].stays_packed)

    w, b, firsts, work = np.zeros(data.shape[1]), 0.0, [0.0], [0]
    for rows in batches(factory(N, 4), 16, seed=3):
        slopes = SLOPES[loss](data[rows] @ w + b, Y[rows]) / len(rows)
        w = w - 0.2 * (slopes @ data[rows] + 0.1 * w + nonconvex * 2 * w / (1 + w**2) ** 2)
        b -= 0.2 * slopes.sum()
        firsts.append(w[0])
        work.append(work[-1] + len(rows))
    np.testing.assert_allclose(result["first"][0], firsts, atol=1e-5)
    np.testing.assert_allclose(result["params"][0], [*w, b], atol=1e-5)
    np.testing.assert_array_equal(result["gradient_evaluations"][0], work)
    np.testing.assert_allclose(result["epoch"], np.divide(work, N))


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"epochs": 3.5}, {"passes": 3.5}])
def test_a_growing_run_is_recorded_as_soon_as_each_share_of_its_rows_is_drawn(length):
    settings = dict(batch_size=[1, 4], learning_rate=0.1, seeds=1, records=7, metrics=["loss"])
    result = sj.sweep(RIDGE, sampler=growing, **settings, **length)
    for size in 1, 4:
        own = result.sel(batch_size=size, seed=0)
        drawn = np.append(0, np.cumsum([len(rows) for rows in batches(growing(N, size), 70)]))
        np.testing.assert_array_equal(own["step"], drawn.searchsorted(15 * np.arange(8)))
        np.testing.assert_array_equal(own["gradient_evaluations"], drawn[own["step"]])
        np.testing.assert_allclose(own["epoch"] * N, own["gradient_evaluations"])


@pytest.mark.slow
def test_a_budget_holds_for_growing_batches_that_cost_more_than_their_rows():
    settings = dict(batch_size=1, learning_rate=0.1, seeds=3, passes=40, metrics=["loss"])
    result = sj.sweep(RIDGE, sampler=growing, estimator=sj.estimators.svrg, **settings)
    spent = result["gradient_evaluations"][:, -1] / N
    # The last step costs at most two full batches and a refresh.
    assert (spent >= 40).all() and (spent < 43).all()


@pytest.mark.parametrize("factory", [shuffle_once, cyclic, growing])
def test_the_theory_refuses_what_it_does_not_cover(factory):
    constants, sampler = sj.theory.constants(RIDGE), factory(N, 2)
    sweep = functools.partial(sj.sweep, RIDGE, sampler=factory, seeds=1, steps=2)
    for ask in (
        lambda: sj.theory.bound(constants, sampler, 0.01, 5),
        lambda: sj.exact.suboptimality(RIDGE, sampler, 0.01, 5),
        lambda: sweep(batch_size=2),
        lambda: sweep(batch_size=2, estimator=sj.estimators.saga),
        lambda: sweep(batch_size=2, learning_rate=0.01, bounds=True),
        lambda: sweep(batch_size="optimal", learning_rate=0.01, tolerance=0.1),
    ):
        with pytest.raises(ValueError, match=f"do not cover {factory.__name__},"):
            ask()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor": 1}, "factor must be above 1"),
        ({"factor": 1 + 1e-9}, "the limit is 100,000"),
        ({"largest": 1}, "largest must be a whole number of at least 2"),
        ({"largest": 31}, "the data has 30 rows"),
        ({"every_epochs": 0}, "every_epochs must be a positive"),
        ({"every_steps": 0.5}, "every_steps must be a whole number"),
        ({"every_steps": 1, "every_epochs": 1}, "not both"),
    ],
)
def test_bad_growth_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        growing(N, 2, **options)


def test_a_growing_run_past_the_limit_on_steps_is_refused():
    with pytest.raises(ValueError, match="more than the limit"):
        sj.sweep(RIDGE, sampler=growing, batch_size=1, learning_rate=0.1, seeds=1, epochs=1e30)
