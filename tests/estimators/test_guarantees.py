"""The proved rates, against exact second moments found by listing every batch."""

import numpy as np
import pytest
import scipy.linalg

import sgdjax as sj
from tests.support.laws import CASES, N, replacement

SAGA, SVRG = sj.estimators.saga(), sj.estimators.svrg()
WIDTH = 2


def ridge(seed, l2):
    random = np.random.default_rng(seed)
    X = random.normal(size=(N, WIDTH)) * random.lognormal(size=(N, 1))
    return sj.problems.ridge(X, random.normal(size=N), l2=l2, init=random.normal(size=WIDTH))


def as_quadratic(problem):
    X = problem.X
    hessians = X[:, :, None] * X[:, None] + problem.l2 * np.eye(WIDTH)
    return sj.problems.quadratic(hessians, -problem.y[:, None] * X, init=problem.init)


def exact_errors(problem, form, law, rate, chance, steps):
    """E|x_k - x*|^2. The vector (1, x, remembered gradients) changes by a random matrix."""
    X, outside = problem.X, problem.l2 if form == "slopes" else 0
    one, x, table = np.split(np.eye(1 + (N + 1) * WIDTH), [1, 1 + WIDTH])
    table = table.reshape(N, WIDTH, -1)
    now = X[:, :, None] * (X @ x - problem.y[:, None] * one)[:, None] + (problem.l2 - outside) * x

    def matrix(weights, used, kept):
        grad = np.tensordot(weights, now - used, 1) + used.mean(axis=0) + outside * x
        return np.vstack([one, x - rate * grad, *kept])

    chances, batches = law
    if form == "anchor":
        matrices = [matrix(weights, used, used) for used in (now, table) for weights in batches]
        chances = np.r_[chance * chances, (1 - chance) * chances]
    else:
        matrices = [matrix(w, table, np.where(w[:, None, None] > 0, now, table)) for w in batches]
    start = np.r_[1, problem.init, np.zeros(N * WIDTH)]
    start[1 + WIDTH :] = (now @ start).ravel() * (form == "anchor")
    optimum = np.linalg.solve(X.T @ X / N + problem.l2 * np.eye(WIDTH), X.T @ problem.y / N)
    error, moment, errors = x - optimum[:, None] * one, np.outer(start, start), []
    matrices = np.array(matrices)
    for _ in range(steps + 1):
        errors.append(np.trace(error @ moment @ error.T))
        moment = np.tensordot(chances, matrices @ moment @ matrices.mT, 1)
    return np.array(errors)


@pytest.mark.parametrize("form", ["slopes", "gradients", "anchor"])
@pytest.mark.parametrize("name", CASES)
def test_the_error_stays_under_its_guarantee(name, form):
    (sampler, law), estimator = CASES[name], SVRG if form == "anchor" else SAGA
    for problem in ridge(0, l2=0.05), ridge(1, l2=20.0):
        twin = problem if form == "slopes" else as_quadratic(problem)
        optimum = sj.solve(as_quadratic(problem)).params
        constants = sj.theory.constants(twin, optimum=optimum)
        rate, factor = estimator.contraction(constants, sampler)
        step = estimator.step_size(constants, sampler)
        errors = exact_errors(problem, form, law, step, sampler.batch_size / N, steps=30)
        promised = factor * (1 - rate) ** np.arange(31)
        assert np.all(errors <= errors[0] * promised + 1e-13)
        steps = estimator.iterations(constants, sampler, 1e-6)
        assert factor * (1 - rate) ** steps <= 1e-6 < factor * np.exp(-rate * (steps - 1))


def test_the_step_sizes_are_the_published_ones_for_uniform_batches():
    constants = sj.theory.constants(ridge(0, l2=5.0))
    mu, smoothness, largest = (
        constants.strong_convexity,
        constants.smoothness,
        constants.max_smoothness,
    )
    for size in range(1, N + 1):
        residual = (N - size) * largest / (size * (N - 1))
        expected = N * (size - 1) * smoothness / (size * (N - 1)) + residual
        published = 1 / (4 * max(expected, residual + mu * N / (4 * size)))
        assert SAGA.step_size(constants, sj.samplers.nice(N, size)) == pytest.approx(published)
    assert SVRG.step_size(constants, sj.samplers.single(N)) == pytest.approx(1 / (6 * largest))


def test_sagas_step_covers_a_regulariser_that_the_weights_do_not_scale():
    # The intercept makes mu small, so that smoothness alone sets the step.
    X, l2 = np.r_[30.0, np.zeros(N - 1)][:, None], 40.0
    constants = sj.theory.constants(sj.problems.ridge(X, np.ones(N), l2=l2, intercept=True))
    shares = constants.example_smoothness / constants.example_smoothness.sum()
    sampler, (chances, batches) = sj.samplers.single(N, importance=shares), replacement(shares, 1)
    rows = np.c_[X, np.ones(N)]
    hessians = np.einsum("bi,ij,ik->bjk", batches, rows, rows) + np.diag([l2, 0])
    moments = [np.tensordot(chances, power, 1) for power in (hessians @ hessians, hessians)]
    needed = scipy.linalg.eigvalsh(*moments)[-1]
    assert sj.theory.expected_smoothness(constants, sampler) < needed
    assert 1 / (4 * SAGA.step_size(constants, sampler)) >= needed


@pytest.fixture(scope="module")
def tall():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 10))
    return sj.theory.constants(sj.problems.ridge(X, random.normal(size=400), l2=0.1))


@pytest.mark.parametrize("estimator", [SAGA, SVRG, sj.estimators.minibatch()])
def test_the_best_batch_size_has_the_least_work(tall, estimator):
    costs = [estimator.work(tall, sj.samplers.nice(400, size), 1e-6) for size in range(1, 401)]
    assert estimator.optimal_batch_size(tall, sj.samplers.nice, 1e-6) == 1 + np.argmin(costs)


def test_sagas_best_batch_size_is_near_the_published_one(tall):
    published = 1 + tall.strong_convexity * 399 / (4 * tall.smoothness)
    assert SAGA.optimal_batch_size(tall, sj.samplers.nice, 1e-6) == pytest.approx(
        published, rel=0.1
    )


def test_svrgs_work_is_three_batches_a_step_and_a_first_pass(tall):
    sampler = sj.samplers.nice(400, 4)
    steps = SVRG.iterations(tall, sampler, 1e-6)
    assert SVRG.work(tall, sampler, 1e-6) == pytest.approx(400 + 12 * steps, abs=16)


@pytest.mark.parametrize("estimator", [SAGA, SVRG])
def test_without_strong_convexity_there_is_a_step_size_but_no_rate(estimator):
    constants = sj.theory.constants(sj.problems.logistic(np.eye(2), [0, 1], l2=0))
    sampler = sj.samplers.single(2)
    assert 1 / estimator.step_size(constants, sampler) == pytest.approx(
        1 if estimator is SAGA else 1.5
    )
    with pytest.raises(ValueError, match="strong convexity"):
        estimator.work(constants, sampler, 1e-3)


class AllOrNothing(type(sj.samplers.full(1))):
    def second_moments(self):
        return sj.samplers.SecondMoments(2.0, np.zeros(self.n), np.full(self.n, 0.5))


@pytest.mark.parametrize("estimator", [SAGA, SVRG])
def test_what_the_proofs_do_not_cover_is_refused(tall, estimator):
    saddles = sj.theory.constants(sj.problems.quadratic([[[12.0]], [[-10.0]]], [[1.0], [0.0]]))
    with pytest.raises(ValueError, match="convex"):
        estimator.step_size(saddles, sj.samplers.single(2))
    with pytest.raises(ValueError, match="shuffle"):
        estimator.step_size(tall, sj.samplers.shuffle(400, 4))
    with pytest.raises(ValueError, match="mean_weight"):
        estimator.step_size(tall, AllOrNothing(400, 400, 400))
    with pytest.raises(ValueError, match="factory"):
        estimator.optimal_batch_size(tall, sj.samplers.nice(400, 4), 1e-3)
    with pytest.raises(ValueError, match="tolerance"):
        estimator.work(tall, sj.samplers.nice(400, 4), 0)


@pytest.mark.parametrize("chance", [None, 0.02, 1.0])
@pytest.mark.parametrize("name", CASES)
def test_sarahs_lyapunov_function_falls_though_the_terms_are_not_convex(name, chance):
    (sampler, (chances, batches)), random = CASES[name], np.random.default_rng(0)
    hessians = random.normal(size=(N, WIDTH, WIDTH)) * random.lognormal(size=(N, 1, 1))
    hessians, linear = hessians + hessians.mT, random.normal(size=(N, WIDTH))
    constants = sj.theory.constants(sj.problems.quadratic(hessians, linear))
    step = sj.estimators.sarah(chance).step_size(constants, sampler)
    q, H, b = (
        chance or sampler.batch_size / (N + sampler.batch_size),
        hessians.mean(0),
        linear.mean(0),
    )
    assert not constants.convex

    def lyapunov(x, estimates, l1):
        errors = np.sum(np.square(estimates - (H @ x + b)), axis=-1)
        return x @ (H @ x / 2 + b) + l1 * abs(x).sum() + step / (2 * q) * errors

    for l1 in [0, 0.5] * 100:
        x = random.normal(size=WIDTH)
        gradient = H @ x + b
        estimate = gradient + random.normal(size=WIDTH) * random.lognormal(-1, 2)
        new = x - step * estimate
        new -= np.clip(new, -step * l1, step * l1)
        moved = chances @ lyapunov(new, estimate + batches @ (hessians @ (new - x)), l1)
        after = q * lyapunov(new, H @ new + b, l1) + (1 - q) * moved
        promised = 0 if l1 else step / 2 * gradient @ gradient
        assert after <= lyapunov(x, estimate, l1) - promised + 1e-12
