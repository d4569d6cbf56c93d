"""Each rule against a float64 NumPy version of its formula, step by step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgdjax import optim
from tests.support.rules import START, as_tree, as_vector, loss, numpy_derivatives, train

STEPS = 8


def rate(step):
    """A schedule, since at a constant rate some wrong forms of momentum agree with the right."""
    return 0.5 / (1.0 + step * np.float64(0.25))


def sgd(memory, lr, g, **_):
    return -lr * g


def momentum(memory, lr, g, rho=0.9, nesterov=False, **_):
    memory["v"] = rho * memory.get("v", 0) - lr * g
    return rho * memory["v"] - lr * g if nesterov else memory["v"]


def adagrad(memory, lr, g, **_):
    memory["s"] = memory.get("s", 0) + g * g
    return -lr * g / (np.sqrt(memory["s"]) + 1e-7)


def rmsprop(memory, lr, g, decay=0.9, **_):
    memory["s"] = decay * memory.get("s", 0) + (1 - decay) * g * g
    return -lr * g / (np.sqrt(memory["s"]) + 1e-7)


def adam(memory, lr, g, t, b1=0.9, b2=0.999, eps=1e-7, bias_correction=True, **_):
    m = memory["m"] = b1 * memory.get("m", 0) + (1 - b1) * g
    s = memory["s"] = b2 * memory.get("s", 0) + (1 - b2) * g * g
    if bias_correction:
        m, s = m / (1 - b1 ** (t + 1)), s / (1 - b2 ** (t + 1))
    return -lr * m / (np.sqrt(s) + eps)


def polyak(memory, lr, g, value, c=0.5, lower_bound=0, **_):
    return -min(max(value - lower_bound, 0) / (c * g @ g), lr) * g


def newton(memory, lr, g, hessian, **_):
    return -lr * np.linalg.solve(hessian, g)


def random_search(memory, lr, w, t, draws=1, local=True, seed=0, **_):
    keys = [
        jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), t), i) for i in range(draws)
    ]
    noise = np.array([jax.random.normal(key, (4,), jnp.float32) for key in keys], np.float64)
    candidates = [w, *((w if local else START) + lr * noise)]
    return min(candidates, key=lambda candidate: numpy_derivatives(candidate)[0]) - w


def _bfgs_matrix(pairs, scaling_pair):
    s, y = scaling_pair
    matrix = np.eye(len(s)) * (s @ y) / (y @ y)
    for s, y in pairs:
        shear = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        matrix = shear @ matrix @ shear.T + np.outer(s, s) / (s @ y)
    return matrix


def _quasi_newton(memory, lr, w, g, value, share, matrix):
    """Takes the line search's answer from the rule, and checks Wolfe's conditions on it."""
    pairs = memory.setdefault("pairs", [])
    step = -share * lr * (matrix(pairs) @ g if pairs else g / max(np.linalg.norm(g), 1))
    new_value, new_g, _ = numpy_derivatives(w + step)
    assert new_value <= value + 1e-4 * (g @ step) and abs(new_g @ step) <= 0.9 * abs(g @ step)
    pairs.append((step, new_g - g))
    return step


def bfgs(memory, lr, w, g, value, t, states, **_):
    share = states[0].search.learning_rate[t]
    return _quasi_newton(memory, lr, w, g, value, share, lambda p: _bfgs_matrix(p, p[0]))


def lbfgs(memory, lr, w, g, value, t, states, memory_size, **_):
    share = states[0][-1].learning_rate[t]
    return _quasi_newton(
        memory, lr, w, g, value, share, lambda p: _bfgs_matrix(p[-memory_size:], p[-1])
    )


CASES = [
    (sgd, {}),
    (momentum, {}),
    (momentum, {"rho": 0.7, "nesterov": True}),
    (adagrad, {}),
    (rmsprop, {}),
    (adam, {}),
    (adam, {"b1": 0.5, "b2": 0.9, "eps": 0.01, "bias_correction": False}),
    (polyak, {"c": 4.0}),
    (polyak, {"c": 2.0, "lower_bound": 1.15}),
    (random_search, {}),
    (random_search, {"draws": 3, "local": False, "seed": 5}),
    (newton, {}),
    (newton, {"safeguard": False}),
    (newton, {"dense": False, "cg_tolerance": 1e-13}),
    (bfgs, {}),
    (lbfgs, {"memory_size": 3}),
]


@pytest.mark.parametrize(
    ("oracle", "settings"), CASES, ids=lambda case: getattr(case, "__name__", str(case))
)
def test_rule_follows_its_formula(oracle, settings):
    @jax.jit
    def run(start):
        optimizer = getattr(optim, oracle.__name__)(rate, **settings)
        path, states = train(optimizer, loss, as_tree(start), STEPS)
        return jax.vmap(as_vector)(path), states

    with jax.enable_x64(True):
        path, states = jax.device_get(run(START))
    w, memory = START, {}
    for t in range(STEPS):
        value, g, hessian = numpy_derivatives(w)
        known = {"w": w, "t": t, "g": g, "value": value, "hessian": hessian, "states": states}
        w = w + oracle(memory, rate(t), **known, **settings)
        np.testing.assert_allclose(path[t], w, atol=1e-11, rtol=0, err_msg=f"step {t}")
    assert not np.allclose(w, START)
