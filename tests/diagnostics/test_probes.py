import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import sgdjax as sj
from sgdjax.diagnostics import noise_scale, probes, top_curvature

N, WIDTH, L2 = 300, 20, 0.1
RANDOM = np.random.default_rng(0)
X, PARAMS = RANDOM.normal(size=(N, WIDTH)), RANDOM.normal(size=WIDTH) / 3
SIGNS = np.sign(X[:, 0])
PROBLEM = sj.problems.logistic(X, SIGNS, l2=L2)
WRONG = scipy.special.expit(-SIGNS * (X @ PARAMS))
GRADIENTS = -(SIGNS * WRONG)[:, None] * X + L2 * PARAMS
VARIANCE, SIGNAL = GRADIENTS.var(axis=0).sum(), np.sum(GRADIENTS.mean(axis=0) ** 2)


def test_top_curvature_is_the_hessians_largest_eigenvalue():
    hessian = X.T * (WRONG * (1 - WRONG)) @ X / N + L2 * np.eye(WIDTH)
    estimate = top_curvature(PROBLEM, PARAMS)
    assert float(estimate) == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-4)
    assert str(estimate) == f"estimated top curvature: {estimate.value:.3g}"


@pytest.mark.parametrize(
    "spectrum",
    [
        [3.0],
        [0.0] * 5,
        [-4.0, -1.0],
        [1, -900, 0.5],
        [1.0] * 50_000 + [1.1],
        np.linspace(0, 1, 999),
    ],
    ids=["one", "flat", "concave", "saddle", "lone spike", "no gap"],
)
def test_lanczos_finds_the_top_of_awkward_spectra(spectrum):
    spectrum, start = np.array(spectrum), np.random.default_rng(0).normal(size=len(spectrum))
    value, has_settled = probes._lanczos(lambda vector: np.float32(spectrum * vector), start)
    assert has_settled and value == pytest.approx(spectrum.max(), rel=2e-3)


def test_the_noise_scale_is_exact_when_every_row_is_read():
    estimate = noise_scale(PROBLEM, PARAMS)
    assert estimate.variance == pytest.approx(VARIANCE, rel=1e-4)
    assert estimate.squared_gradient_norm == pytest.approx(SIGNAL, rel=1e-4)
    assert str(estimate) == f"estimated gradient noise scale: {VARIANCE / SIGNAL:.3g}"


def test_from_samples_its_parts_are_unbiased_and_its_interval_covers():
    runs = [noise_scale(PROBLEM, PARAMS, sample_size=120, batch_size=30, seed=s) for s in range(60)]
    assert np.mean([run.variance for run in runs]) == pytest.approx(VARIANCE, rel=0.03)
    assert np.mean([run.squared_gradient_norm for run in runs]) == pytest.approx(SIGNAL, rel=0.03)
    assert np.mean([run.low <= VARIANCE / SIGNAL <= run.high for run in runs]) >= 0.85
    assert "95% interval" in str(runs[0])


@pytest.mark.slow
def test_a_model_is_probed_as_it_trains():
    def loss(params, state, batch, key, train):
        scaled = batch / (jnp.abs(batch).mean() if train else state)
        kept = 2 * jax.random.bernoulli(key, 0.5, batch.shape) if train else 1
        return kept * (params["w"] * scaled) ** 2 / 2, state

    # With batch statistics each gradient is 0 or 2 w, by the toss of a coin.
    problem = sj.problems.from_model(loss, np.tile([5.0, -5.0], 2500), ({"w": 3.0}, 1.0))
    sharpness = top_curvature(problem)
    assert sharpness.value == pytest.approx(1, abs=0.06)
    assert "4,096 of 5,000 rows" in str(top_curvature(problem, sample_size=4096))
    assert noise_scale(problem).value == pytest.approx(1, abs=0.2)


def test_the_noise_scale_has_no_limit_at_a_minimum():
    problem = sj.problems.from_loss(lambda w, x: (w - x) ** 2, np.array([-2.0, 4.0]), 0.0)
    estimate = noise_scale(problem, 1.0)
    assert estimate.value == np.inf and "too small to tell from zero" in str(estimate)


@pytest.mark.parametrize("probe", [top_curvature, noise_scale])
def test_bad_arguments_are_named(probe):
    for arguments, message in [
        ({"params": np.zeros((2, WIDTH))}, "restore_params"),
        ({"params": {"w": 1.0}}, "params must have"),
        ({"params": np.full(WIDTH, np.inf)}, "diverge"),
        ({"sample_size": 0}, "sample_size"),
        ({"batch_size": 0.5}, "batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            probe(PROBLEM, **arguments)
    with pytest.raises(ValueError, match="must be a problem"):
        probe(X)


def test_one_outlier_among_many_rows_is_not_missed():
    rows = np.random.default_rng(1).normal(size=(50_000, 3))
    rows[31_415] = 2000
    problem, point = sj.problems.ridge(rows, np.zeros(len(rows)), l2=0), np.ones(3)
    top = np.linalg.eigvalsh(rows.T @ rows / len(rows))[-1]
    assert top_curvature(problem, point).value == pytest.approx(top, rel=1e-3)
    gradients = (rows @ point)[:, None] * rows
    scale = gradients.var(axis=0).sum() / np.sum(gradients.mean(axis=0) ** 2)
    assert noise_scale(problem, point).value == pytest.approx(scale, rel=1e-3)


def test_a_whole_module_can_be_the_point():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(WIDTH, "scalar", 3, 1, key=jax.random.key(0))
    problem = sj.problems.from_loss(lambda net, x: net(x) ** 2, X, model)
    assert top_curvature(problem, model).value == pytest.approx(top_curvature(problem).value)
