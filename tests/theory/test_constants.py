"""The constants, against Hessians and gradients that are formed in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax import theory
from sgdjax.theory import spectrum

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=12)
LABELS, WEIGHTS = np.arange(12) % 3, RANDOM.integers(1, 4, 12)
NICE = sj.samplers.nice(12, 3)


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("intercept", [False, True])
def test_ridge_matches_its_hessians(matrix, intercept):
    problem = sj.problems.ridge(matrix(X), Y, l2=0.2, sample_weight=WEIGHTS, intercept=intercept)
    rows = np.hstack([X, np.ones((12, int(intercept)))])
    weighted = (WEIGHTS / WEIGHTS.mean())[:, None] * rows
    hessians = weighted[:, :, None] * rows[:, None, :] + np.diag([0.2] * 4 + [0] * intercept)
    ours = theory.constants(problem)
    plain = theory.constants(sj.problems.quadratic(hessians, -Y[:, None] * weighted))
    for name in (
        *("strong_convexity", "smoothness", "example_smoothness", "optimum", "gradients"),
        *("squared_gradient_norms", "initial_squared_distance"),
    ):
        np.testing.assert_allclose(getattr(ours, name), getattr(plain, name), 1e-9, err_msg=name)
    assert ours.smoothness == pytest.approx(np.linalg.eigvalsh(hessians.mean(axis=0))[-1])
    for sampler in NICE, sj.samplers.partition(12, 5):
        for function in theory.gradient_noise, theory.exact_smoothness:
            assert function(ours, sampler) == pytest.approx(function(plain, sampler))
        smoothness = theory.expected_smoothness(plain, sampler)
        assert smoothness - 1e-9 <= theory.expected_smoothness(ours, sampler) <= smoothness + 0.3


def test_a_weight_of_three_is_three_copies_of_the_row():
    weighted = theory.constants(sj.problems.ridge(X, Y, sample_weight=WEIGHTS))
    copied = theory.constants(sj.problems.ridge(X.repeat(WEIGHTS, 0), Y.repeat(WEIGHTS)))
    for name in "smoothness", "strong_convexity", "optimum":
        assert getattr(weighted, name) == pytest.approx(getattr(copied, name))


@pytest.mark.parametrize(
    "problem",
    [sj.problems.softmax(X, LABELS, l2=0.1), sj.problems.svm(X, Y > 0, l2=0.1, squared=True)],
    ids=["softmax", "squared hinge"],
)
def test_other_smooth_losses_match_automatic_derivatives(problem):
    constants = theory.constants(problem)

    def example_loss(flat, row, label):
        params = flat.reshape(constants.optimum.shape)
        return problem.prediction_loss.value(row @ params, label) + problem.regularizer(params)

    with jax.enable_x64():
        both = jax.vmap(
            lambda *a: (jax.grad(example_loss)(*a), jax.hessian(example_loss)(*a)), (None, 0, 0)
        )
        gradients, hessians = jax.device_get(jax.jit(both)(constants.optimum.ravel(), X, problem.y))
    np.testing.assert_allclose(constants.gradients, gradients, atol=1e-12)
    np.testing.assert_allclose(constants.squared_gradient_norms, np.sum(gradients**2, axis=1))
    assert np.all(np.linalg.eigvalsh(hessians)[:, -1] <= constants.example_smoothness + 1e-12)
    mean = np.linalg.eigvalsh(hessians.mean(axis=0))
    assert constants.strong_convexity - 1e-12 <= mean[0] <= mean[-1] <= constants.smoothness
    noise = np.sum(gradients.reshape(3, 4, -1).mean(axis=1) ** 2) / 3
    assert theory.gradient_noise(constants, sj.samplers.partition(12, 4)) == pytest.approx(noise)


@pytest.mark.parametrize("shape", [(60, 30), (30, 60), (8, 60)])
@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_the_matrix_free_spectrum_matches_the_dense_one(shape, ridge, monkeypatch):
    monkeypatch.setattr(spectrum, "MAX_DENSE_COLUMNS", 10)
    monkeypatch.setattr(spectrum, "_MAX_DENSE_ENTRIES", 0)
    random, (n, d) = np.random.default_rng(1), shape
    rows, weights, vector = random.normal(size=shape), random.random(n), random.normal(size=d)
    curvature = spectrum.Hessian(scipy.sparse.csr_array(rows), weights, np.full(d, ridge))
    values, vectors = np.linalg.eigh(rows.T * weights @ rows + ridge * np.eye(d))
    flat = vectors[:, values < 1e-9]
    assert curvature.largest == pytest.approx(values[-1], rel=1e-9)
    assert curvature.smallest == pytest.approx(values[flat.shape[1]], rel=1e-4)
    assert curvature.smallest <= values[flat.shape[1]] + 1e-12
    np.testing.assert_allclose(curvature.null_part(vector), flat @ (flat.T @ vector), atol=1e-8)


def test_a_million_features_need_no_square_matrix():
    scales = np.linspace(1, 2, 2000) + 5 * (np.arange(2000) == 7)
    rows = scipy.sparse.diags_array(scales, shape=(2000, 10**6), format="csr")
    constants = theory.constants(sj.problems.ridge(rows, np.ones(2000), l2=0.01))
    assert constants.smoothness == pytest.approx(scales[7] ** 2 / 2000 + 0.01)
    assert constants.strong_convexity == 0.01


def test_dependent_columns_use_the_nearest_optimum_and_the_least_positive_eigenvalue():
    rows, start = np.c_[X, 5 * X[:, 0] - X[:, 1]], np.arange(5.0)
    constants = theory.constants(sj.problems.ridge(rows, Y, l2=0, init=start))
    move = np.linalg.lstsq(rows, Y - rows @ start)[0]
    np.testing.assert_allclose(constants.optimum, start + move)
    assert constants.initial_squared_distance == pytest.approx(move @ move)
    assert constants.strong_convexity == pytest.approx(np.linalg.eigvalsh(rows.T @ rows / 12)[1])


def test_a_small_eigenvalue_survives_badly_scaled_columns():
    basis, _ = np.linalg.qr(X)
    rows = basis * [1e6, 1, 1, 1e-3] @ np.linalg.qr(X[:4])[0]
    mu = theory.constants(sj.problems.ridge(rows, Y, l2=0)).strong_convexity
    assert mu == pytest.approx(1e-6 / 12, rel=1e-5)


def test_a_random_start_is_averaged():
    problem = sj.problems.ridge(X, Y, init=lambda key: 3 * jax.random.normal(key, (4,)))
    constants = theory.constants(problem)
    expected = 36 + constants.optimum @ constants.optimum
    assert constants.initial_squared_distance == pytest.approx(expected, rel=0.03)


def test_the_plain_step_size_needs_neither_an_optimum_nor_strong_convexity(monkeypatch):
    monkeypatch.delattr("sgdjax.solving.solve")
    constants = theory.constants(sj.problems.logistic(X, X[:, 0] > 0, l2=0))
    expected = 2 / np.max(np.sum(X**2, axis=1))
    assert theory.step_size(constants, sj.samplers.single(12)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "problem",
    [
        sj.problems.logistic(X, X[:, 0] > 0, l2=0),
        sj.problems.logistic(X, Y > 0, intercept=True),
        sj.problems.quadratic(np.zeros((12, 2, 2)) + np.diag([1, 0]), np.zeros((12, 2))),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda constants: theory.step_size(constants, NICE, 0.1),
        lambda constants: theory.bound(constants, NICE, 1e-3, 10),
        lambda constants: theory.switching_schedule(constants, NICE),
        lambda constants: theory.optimal_batch_size(constants, sj.samplers.nice, 0.1),
    ],
)
def test_no_strong_convexity_is_a_clear_error(problem, use):
    with pytest.raises(ValueError, match="mu is 0"):
        use(theory.constants(problem))


def test_any_problem_takes_the_constants_that_its_user_knows():
    def loss(params, example):
        return (example[0] @ params["w"] - example[1]) ** 2 / 2

    problem = sj.problems.from_loss(loss, (X, Y), {"w": jnp.ones(4)})
    ridge = theory.constants(sj.problems.ridge(X, Y, l2=0, init=np.ones(4)))
    with pytest.raises(ValueError, match="its curvature is unknown"):
        theory.constants(problem)
    known = {"example_smoothness": ridge.example_smoothness, "smoothness": ridge.smoothness}
    for keyword, value in ("convex", True), ("strong_convexity", ridge.strong_convexity):
        with pytest.raises(ValueError, match=f"Pass {keyword}="):
            theory.bound(theory.constants(problem, **known), NICE, 0.01, 9)
        known[keyword] = value
    constants = theory.constants(problem, optimum={"w": ridge.optimum}, **known)
    assert theory.bound(constants, NICE, 0.01, 9) == pytest.approx(
        theory.bound(ridge, NICE, 0.01, 9)
    )


def test_noise_that_a_problem_adds_is_counted():
    problem = sj.problems.from_function(lambda x: x @ x, [1.0, 2.0, 3.0], noise=0.5)
    constants = theory.constants(problem, optimum=np.zeros(3))
    assert theory.gradient_noise(constants, sj.samplers.full(1)) == 3 * 0.25
    assert theory.gradient_noise(constants, sj.samplers.independent(1, 0.5)) == 2 * 3 * 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": sj.problems.svm(X, Y > 0)}, "not smooth"),
        ({"problem": sj.problems.ridge(X, Y), "optimum": [1, 2]}, r"shape \(4,\), but has \(2,\)"),
        ({"problem": X}, "takes a problem"),
        ({"smoothness": 1}, "needs a problem, or else n="),
        ({"n": 3, "strong_convexity": 0}, r"\(mu\) must be a positive"),
        ({"n": 3, "strong_convexity": 2, "smoothness": 1}, "cannot exceed"),
        ({"n": 3, "example_smoothness": [1, 2]}, "one number or 3"),
        ({"example_smoothness": [1, np.nan]}, "got nan"),
        ({"gradients": [[1], [np.inf]]}, "must be finite"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        theory.constants(**arguments)
