"""Small problems, and a slow, obvious SGD in NumPy to hold the sweep against."""

import contextlib

import jax
import numpy as np

import sgdjax as sj

N, WIDTH, L2 = 40, 5, 0.1


def arrays(seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(N, WIDTH))
    return X, np.sign(X @ random.normal(size=WIDTH) + random.normal(size=N))


def small_problem(loss="logistic", seed=0, **options):
    return getattr(sj.problems, loss)(*arrays(seed), **{"l2": L2, **options})


@jax.jit
def _draw(sampler, seed, steps):
    return jax.vmap(sampler.draw, (None, 0))(jax.random.key(seed), steps)


def replay(loss, sampler, seed, rates):
    """The parameters before each step and after the last, with one rate for each step."""
    X, y = arrays()
    path = [np.zeros(WIDTH)]
    batches = _draw(sampler, seed, np.arange(len(rates)))
    for rows, weights, rate in zip(*map(np.asarray, batches), rates, strict=True):
        w = path[-1]
        z = X[rows] @ w
        slopes = z - y[rows] if loss == "ridge" else -y[rows] / (1 + np.exp(y[rows] * z))
        path.append(w - rate * (X[rows].T @ (weights * slopes) + weights.sum() * L2 * w))
    return np.array(path)


def objective(loss, path):
    X, y = arrays()
    z = path @ X.T
    losses = (z - y) ** 2 / 2 if loss == "ridge" else np.logaddexp(0, -y * z)
    return losses.mean(-1) + L2 / 2 * (path**2).sum(-1)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that XLA compiles, on any thread."""
    seen = []

    def listen(event, _duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
