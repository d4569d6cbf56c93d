"""The estimators' steps, against NumPy versions that keep every gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special

import sgdjax as sj
from sgdjax.estimators import BatchObjective
from sgdjax.problems import SparseMatrix
from sgdjax.samplers import Batch

N, WIDTH, L2, RATE, STEPS = 9, 24, 0.3, 0.02, 40
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-2, 3, (N, WIDTH)) * (RANDOM.random((N, WIDTH)) < 0.1) * 1.0
X[0], X[1] = 1, 0
LABELS, WEIGHTS = np.arange(N) % 3, np.linspace(0.5, 1.5, N)
SIGNS = np.where(LABELS > 0, 1.0, -1.0)


def logistic():
    """The problem, each example's gradient without the regulariser, and the l2 weights."""
    problem = sj.problems.logistic(X, SIGNS, l2=L2, sample_weight=WEIGHTS, intercept=True)
    rows = np.c_[X, np.ones(N)]

    def gradients(w):
        return (-WEIGHTS * SIGNS * scipy.special.expit(-SIGNS * (rows @ w)))[:, None] * rows

    problem = dataclasses.replace(problem, X=rows.astype(np.int8))
    return problem, gradients, np.r_[np.full(WIDTH, L2), 0]


def sparse_softmax():
    def gradients(w):
        slopes = scipy.special.softmax(X @ w.reshape(WIDTH, 3), axis=1) - np.eye(3)[LABELS]
        return (X[:, :, None] * slopes[:, None]).reshape(N, -1)

    matrix = SparseMatrix.from_scipy(scipy.sparse.csr_array(X))
    problem = dataclasses.replace(sj.problems.softmax(X, LABELS, l2=L2), X=matrix)
    return problem, gradients, np.full(3 * WIDTH, L2)


def custom_loss():
    """Its regulariser is inside SAGA's table."""
    problem = sj.problems.from_loss(
        lambda p, example: (example[0] @ p["w"] + p["b"] - example[1]) ** 2 / 2,
        (X, SIGNS),
        {"b": 0.0, "w": np.zeros(WIDTH)},
        regularizer=lambda p: L2 / 2 * (p["w"] @ p["w"] + p["b"] ** 2),
    )
    rows = np.c_[np.ones(N), X]
    return problem, lambda w: (rows @ w - SIGNS)[:, None] * rows + L2 * w, np.zeros(WIDTH + 1)


def awkward_batches(capacity):
    """Rows drawn twice, padding that points at rows drawn and not drawn, and empty batches."""
    random = np.random.default_rng(1)
    weights = random.uniform(0.1, 0.4, (STEPS, capacity)) * (random.random((STEPS, capacity)) < 0.7)
    weights[[0, 7]] = 0
    return Batch(random.integers(N, size=(STEPS, capacity), dtype=np.int32), weights)


@jax.jit
def descend(estimator, problem, batches):
    """Each step's flat estimate and extra work, and the last state."""
    key = jax.random.key(0)

    def step(carry, numbered):
        (params, state), (count, batch) = carry, numbered
        objective = BatchObjective(problem, batch, problem.take(batch.indices), None, key)
        estimate = estimator.estimate(objective, params, state, count)
        params = jax.tree.map(lambda x, grad: x - RATE * grad, params, estimate.grad)
        flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(estimate.grad)])
        return (params, estimate.state), (flat, estimate.extra_gradients)

    params, _ = problem.initial(key)
    state = estimator.init(problem, sj.samplers.nice(N, 3), params, key)
    (_, state), (estimates, extra) = jax.lax.scan(
        step, (params, state), (jnp.arange(STEPS), batches)
    )
    return estimates, extra, state


@pytest.mark.parametrize(
    ("case", "capacity", "width"),
    [(logistic, 1, 1), (logistic, 6, 1), (sparse_softmax, 6, 3), (custom_loss, 6, WIDTH + 1)],
)
def test_saga_matches_a_table_of_whole_gradients(case, capacity, width):
    (problem, gradients, l2), batches = case(), awkward_batches(capacity)
    estimates, extra, state = descend(sj.estimators.saga(), problem, batches)
    w, table = np.zeros(len(l2)), np.zeros((N, len(l2)))
    for rows, weights, estimate in zip(*batches, np.asarray(estimates), strict=True):
        now = gradients(w)
        expected = weights @ (now - table)[rows] + table.mean(axis=0) + l2 * w
        np.testing.assert_allclose(estimate, expected, atol=1e-5)
        table[rows[weights > 0]] = now[rows[weights > 0]]
        w = w - RATE * expected
    assert state.table.shape == (N, width)
    assert not np.any(np.asarray(extra))


@pytest.mark.parametrize("case", [logistic, sparse_softmax, custom_loss])
def test_svrg_matches_its_formula_and_counts_every_gradient(case):
    (problem, gradients, l2), batches = case(), awkward_batches(6)
    estimates, extra, _ = descend(sj.estimators.svrg(), problem, batches)
    passes = np.asarray(extra) - np.count_nonzero(batches.weights, axis=1)
    assert passes[0] == N and set(passes[1:]) == {0, N}
    w = np.zeros(len(l2))
    for rows, weights, estimate, is_fresh in zip(
        *batches, np.asarray(estimates), passes, strict=True
    ):
        now = gradients(w) + l2 * w
        if is_fresh:
            at_reference = now
        expected = weights @ (now - at_reference)[rows] + at_reference.mean(axis=0)
        np.testing.assert_allclose(estimate, expected, atol=1e-5)
        w = w - RATE * expected


@pytest.mark.slow
@pytest.mark.parametrize("case", [logistic, sparse_softmax, custom_loss])
def test_sarah_matches_its_formula_and_counts_every_gradient(case):
    (problem, gradients, l2), batches = case(), awkward_batches(6)
    estimates, extra, _ = descend(sj.estimators.sarah(), problem, batches)
    drawn = np.count_nonzero(batches.weights, axis=1)
    is_fresh = drawn + np.asarray(extra) == N
    assert is_fresh[0] and 1 < is_fresh.sum() < STEPS / 2
    np.testing.assert_array_equal(extra[~is_fresh], drawn[~is_fresh])
    w, expected, before = np.zeros(len(l2)), None, None
    for rows, weights, estimate, fresh in zip(*batches, estimates, is_fresh, strict=True):
        now = gradients(w) + l2 * w
        expected = now.mean(axis=0) if fresh else expected + weights @ (now - before)[rows]
        np.testing.assert_allclose(estimate, expected, atol=1e-5)
        w, before = w - RATE * expected, now


def test_svrg_refreshes_at_its_rate_even_if_the_runs_stand_at_different_steps():
    method = sj.method(
        logistic()[0], sj.optim.sgd(RATE), sj.samplers.nice(N, 1), sj.estimators.svrg
    )

    def work(step):
        return method.step(method.init(jax.random.key(0))._replace(step=step))[
            1
        ].gradient_evaluations

    steps = np.arange(20_000, dtype=np.int32)
    traced = jax.jit(jax.vmap(work)).trace(steps)
    assert "while[" in str(traced.jaxpr)
    costs = np.asarray(traced.lower().compile()(steps))
    assert set(costs) == {2, 2 + N}
    assert np.mean(costs > 2) == pytest.approx(1 / N, abs=0.008)


@pytest.mark.slow
@pytest.mark.parametrize("seeds_outside", [True, False])
def test_under_vmap_only_the_runs_that_refresh_make_a_pass(seeds_outside):
    passes = []

    def loss(w, example):
        return (w - example) ** 2

    @sj.pytree
    class Watched(type(sj.problems.from_loss(loss, SIGNS, 0.0))):
        def losses(self, params, state, examples, *rest):
            if len(examples) == N:
                jax.debug.callback(passes.append, params)
            return super().losses(params, state, examples, *rest)

    problem = Watched(**vars(sj.problems.from_loss(loss, SIGNS, 0.0)))

    def method(rate):
        return sj.method(problem, sj.optim.sgd(rate), sj.samplers.nice(N, 1), sj.estimators.svrg)

    def work(start, seed, rate):
        start = start._replace(key=jax.random.key(seed), step=jnp.int32(0))
        state, info = jax.lax.scan(lambda state, _: method(rate).step(state), start, length=STEPS)
        return info.gradient_evaluations, state.params

    # As in a sweep, the state is mapped over both axes, and the key over seeds alone.
    seeds, rates = np.arange(6), np.float32([0.1, 0.2])
    start = method(0.1).init(jax.random.key(0))
    shape = (6, 2) if seeds_outside else (2, 6)
    starts = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), start)
    inner, outer = ((0, None, 0), (0, 0, None))[:: 1 if seeds_outside else -1]
    costs, _ = jax.vmap(jax.vmap(work, inner), outer)(starts, seeds, rates)
    refreshes = int(np.sum(costs > 2))
    jax.effects_barrier()
    assert len(passes) == refreshes < costs.size / 4


@pytest.mark.slow
def test_svrg_runs_can_be_differentiated():
    problem, sampler = logistic()[0], sj.samplers.nice(N, 3)

    def final_loss(rate, seed):
        method = sj.method(problem, sj.optim.sgd(rate), sampler, sj.estimators.svrg)
        start = method.init(jax.random.key(seed))
        return problem.loss(jax.lax.scan(lambda s, _: method.step(s), start, length=9)[0].params)

    total = jax.jit(
        jax.value_and_grad(lambda x: jax.vmap(final_loss, (None, 0))(x, np.arange(2)).sum())
    )
    difference = (total(0.051)[0] - total(0.049)[0]) / 0.002
    assert float(total(0.05)[1]) == pytest.approx(float(difference), rel=0.01)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_saga_updates_its_table_in_place(batch_size):
    n, runs = 10**6, 4
    problem = dataclasses.replace(
        sj.problems.logistic(X, SIGNS),
        X=jax.ShapeDtypeStruct((n, WIDTH), np.float32),
        y=jax.ShapeDtypeStruct((n,), np.float32),
    )
    method = sj.method(
        problem, sj.optim.sgd(RATE), sj.samplers.nice(n, batch_size), sj.estimators.saga
    )

    def run(method, key):
        return jax.lax.scan(lambda state, _: method.step(state), method.init(key), length=9)[0]

    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), runs))
    memory = jax.jit(jax.vmap(run, (None, 0))).lower(method, keys).compile().memory_analysis()
    # A copy of even one run's table would need room beside the output.
    assert memory.temp_size_in_bytes < 4 * n < memory.output_size_in_bytes
