"""Targets with a class for each token, against NumPy."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.special

import sgdjax as sj
from sgdjax.problems import from_module

X = np.random.default_rng(0).integers(5, size=(20, 6))
Y = np.roll(X, 1, axis=1) % 4
LETTERS = np.array(list("abcd"))


class Table(eqx.Module):
    scores: jax.Array

    def __call__(self, tokens):
        return self.scores[tokens]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "labels"),
    [(Y, Y), (Y % 2, Y % 2), (np.eye(4)[Y], Y), (LETTERS[Y], LETTERS[Y])],
    ids=["numbers", "zeros and ones", "one-hot", "text"],
)
def test_tokens_get_the_mean_cross_entropy_and_accuracy(y, labels):
    problem = from_module(nn.Embed(5, 4), X, y)
    runs = dict(batch_size=5, learning_rate=1.0, seeds=1, steps=3, records=1)
    run = sj.sweep(problem, test=problem.held_out(X[:7], y[:7]), **runs).isel(seed=0, record=-1)
    variables = sj.restore_params(problem, run)
    scores = np.asarray(variables["params"]["embedding"])[X]
    positions = np.unique(labels, return_inverse=True)[1]
    losses = -(scipy.special.log_softmax(scores, -1) * np.eye(4)[positions]).sum(-1)
    expected = losses.mean(), losses[:7].mean(), (scores.argmax(-1) == positions)[:7].mean()
    np.testing.assert_allclose(
        [run["loss"], run["test_loss"], run["test_accuracy"]], expected, 1e-5
    )
    assert (problem.predict(variables, X) == np.array(problem.classes)[scores.argmax(-1)]).all()


def test_each_pixel_may_have_a_class():
    images = X.reshape(20, 2, 3)
    table = Table(jax.numpy.log(1 + 4 * np.eye(5)))
    problem = from_module(table, images, images, loss="softmax")
    assert problem.loss(table) == pytest.approx(-np.log(5 / 9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_module(nn.Embed(5, 4), X, Y - 1), "from 0 to 3, but y has -1.*padding"),
        (lambda: from_module(nn.Embed(5, 4), X, X), "from 0 to 3, but y has 4"),
        (lambda: from_module(nn.Embed(5, 5), X, LETTERS[Y]), "5 scores .* y has 4 classes"),
        (lambda: from_module(nn.Embed(5, 4), X, Y).held_out(X, Y[:, 1:]), r"shape \(20, 6\)"),
    ],
)
def test_tokens_that_do_not_fit_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
