import jax
import numpy as np
import pytest
import scipy.optimize

from sgdjax import landscapes, optim
from tests.support.rules import train


@pytest.mark.parametrize("name", landscapes.ALL)
def test_the_listed_minima_are_all_that_scipy_finds(name):
    landscape = landscapes.ALL[name]()
    low, high = np.transpose(landscape.window)
    starts = np.random.default_rng(0).uniform(low, high, (12, 2))
    found = np.array([scipy.optimize.minimize(landscape.fn, start).x for start in starts])
    distances = np.linalg.norm(found[:, None] - landscape.minima, axis=2)
    assert distances.min(axis=0).max() < 1e-4 and distances.min(axis=1).max() < 1e-4
    assert landscape.name == name and landscape.fn(landscape.minima[0]) == 0
    inside = np.vstack([landscape.minima, landscape.init])
    assert np.all((low < inside) & (inside < high))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["saddle", "two_minima"])
def test_a_listed_saddle_is_flat_and_curves_both_ways(name):
    landscape = landscapes.ALL[name]()
    (point,) = np.array(landscape.saddles)
    np.testing.assert_allclose(jax.grad(landscape.fn)(point), 0, atol=1e-6)
    assert np.linalg.det(jax.hessian(landscape.fn)(point)) < 0


def test_momentum_leaves_the_local_minimum_that_holds_sgd():
    landscape = landscapes.two_minima()
    best, local = landscape.minima
    for optimizer, end in (optim.sgd(0.05), local), (optim.momentum(0.05), best):
        path, _ = train(optimizer, landscape.fn, landscape.on_device().init, 300)
        np.testing.assert_allclose(path[-1], end, atol=1e-3)


def test_noise_reaches_the_gradient_through_jit():
    @jax.jit
    def gradients(landscape):
        def loss(point, key):
            return landscape.losses(point, None, landscape.examples, key, True)[0][0]

        keys = jax.random.split(jax.random.key(0), 2000)
        return jax.vmap(jax.grad(loss), (None, 0))(landscape.init, keys)

    noisy = np.asarray(gradients(landscapes.valley(noise=0.5, init=[1, 0.1])))
    np.testing.assert_allclose([noisy.mean(0), noisy.std(0)], [[1, 5], [0.5, 0.5]], atol=0.05)


def test_a_start_must_be_a_point():
    with pytest.raises(ValueError, match=r"point \(x, y\), but has shape \(3,\)"):
        landscapes.saddle(init=[1, 2, 3])
