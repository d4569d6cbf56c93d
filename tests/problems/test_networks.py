import jax
import numpy as np
import pytest
import scipy.special

import sgdjax as sj
from sgdjax.problems import cnn, mlp

X = np.random.default_rng(0).normal(size=(40, 30))
Y = np.arange(40) % 3


def start(problem):
    """Initial parameters in NumPy, with biases that are not zero."""
    params, _ = jax.jit(type(problem).initial)(problem, jax.random.key(0))
    return jax.tree.map(lambda leaf: np.asarray(leaf, float) + 0.01, params)


def dense(x, layers):
    for layer in layers[:-1]:
        x = np.tanh(x @ layer["weight"] + layer["bias"])
    return x @ layers[-1]["weight"] + layers[-1]["bias"]


def convolved(x, layer):
    """Stride 2 and "same" padding, one window at a time."""
    *kernel, _, width = layer["weight"].shape
    space = [-(-length // 2) for length in x.shape[1:-1]]
    pads = [
        max(2 * (s - 1) + k - n, 0) for s, k, n in zip(space, kernel, x.shape[1:], strict=False)
    ]
    x = np.pad(x, [(0, 0), *((pad // 2, pad - pad // 2) for pad in pads), (0, 0)])
    out = np.zeros((len(x), *space, width))
    for at in np.ndindex(*space):
        window = x[:, *(slice(2 * i, 2 * i + k) for i, k in zip(at, kernel, strict=True))]
        out[:, *at] = np.tensordot(window, layer["weight"], len(kernel) + 1)
    return np.tanh(out + layer["bias"])


def cross_entropy(logits):
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(40), Y].mean()


@pytest.mark.parametrize(
    ("y", "loss", "expected"),
    [
        (Y, None, cross_entropy),
        (np.eye(3)[Y], None, cross_entropy),
        (Y == 0, None, lambda out: np.logaddexp(0, np.where(Y == 0, -1, 1) * out[:, 0]).mean()),
        (Y, "ridge", lambda out: np.mean((out[:, 0] - Y) ** 2) / 2),
        (X[:, :2], None, lambda out: np.sum((out - X[:, :2]) ** 2) / 80),
    ],
)
def test_mlp_against_numpy(y, loss, expected):
    problem = mlp(X, y, [6, 5], activation=jax.nn.tanh, loss=loss, l2=0.1)
    params = start(problem)
    penalty = 0.05 * sum(np.sum(leaf**2) for leaf in jax.tree.leaves(params))
    assert problem.loss(params) == pytest.approx(expected(dense(X, params)) + penalty, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kernel_size", "with_channels"),
    [
        ((30,), 5, (30, 1)),
        ((15, 2), (3,), (15, 2)),
        ((5, 6), 3, (5, 6, 1)),
        ((5, 3, 2), 2, (5, 3, 2)),
    ],
)
def test_cnn_against_numpy(shape, kernel_size, with_channels):
    options = dict(kernel_size=kernel_size, hidden=4, activation=jax.nn.tanh)
    problem = cnn(X.reshape(40, *shape), Y, [3, 2], **options)
    params = start(problem)
    x = convolved(convolved(X.reshape(40, *with_channels), params[0]), params[1])
    expected = cross_entropy(dense(x.reshape(40, -1), params[2:]))
    assert problem.loss(params) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_an_mlp_learns_what_no_line_separates_with_any_sampler():
    points = np.random.default_rng(1).uniform(-1, 1, size=(300, 2))
    labels = np.where(points.prod(axis=1) > 0, "same", "opposite")
    problem = mlp(points[:200], labels[:200], 16)
    result = sj.sweep(
        problem,
        optimizer=sj.optim.adam,
        sampler=sj.samplers.independent,
        batch_size=16,
        learning_rate=0.03,
        seeds=2,
        steps=300,
        test=problem.held_out(points[200:], labels[200:]),
    )
    accuracy = result["test_accuracy"].isel(record=-1)
    assert accuracy.min() > 0.9
    model = sj.restore_params(problem, result["params"].sel(seed=0))
    predicted = problem.predict(model, points[200:])
    assert np.mean(predicted == labels[200:]) == pytest.approx(float(accuracy[0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp(X, Y, [4, 0]), "hidden must be a whole number"),
        (lambda: mlp(X, Y, activation="relu"), "activation must be a function"),
        (lambda: mlp(X, Y, loss="logistic"), "two classes"),
        (lambda: mlp(X, Y[1:]), "each of the 40 rows"),
        (lambda: cnn(X, Y, kernel_size=(3, 3)), r"has shape \(40, 30\)"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
