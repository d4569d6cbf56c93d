import numpy as np
import pandas as pd
import pytest

import sgdjax as sj
from sgdjax.datasets.dataset import RandomSplit

Y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [60, 30, 10, 1]))


def test_a_fraction_divides_the_rows_by_its_seed():
    pair = np.arange(len(Y))[:, None], Y
    data, same, other = (sj.datasets.load(pair, test="0.2", split_seed=s) for s in (0, 0, 1))
    assert sorted([*data.X[:, 0], *data.test.X[:, 0]]) == list(range(len(Y)))
    assert np.array_equal(data.test.y, Y[data.test.X[:, 0].astype(int)])
    assert data.test.X.tolist() == same.test.X.tolist() != other.test.X.tolist()


def test_each_class_has_its_share_and_a_lone_example_is_trained_on():
    for seed in range(50):
        held_out = Y[RandomSplit(0.2, seed).choose(Y)]
        assert np.bincount(held_out, minlength=4).tolist() == [12, 6, 2, 0]


def test_every_row_of_a_regression_is_equally_likely_to_be_held_out():
    shares = np.mean(
        [RandomSplit(0.3, seed).choose(np.arange(10.0)) for seed in range(1000)], axis=0
    )
    np.testing.assert_allclose(shares, 0.3, atol=0.06)


@pytest.mark.parametrize("kind", [int, str])
def test_many_lone_examples_stay_in_training(kind):
    y = np.repeat(np.arange(12), [25, 25, *[1] * 10]).astype(kind)
    X = np.arange(60)[:, None]
    for source in (X, y), (pd.DataFrame(X), y):
        for seed in range(10):
            rows = sj.datasets.load(source, test=0.2, split_seed=seed).test.X[:, 0]
            assert np.bincount(rows.astype(int) // 25, minlength=3).tolist() == [6, 6, 0]


def test_a_large_fraction_leaves_each_class_a_training_row():
    y = np.repeat(np.arange(10), 2)
    for seed in range(10):
        assert set(y[~RandomSplit(0.8, seed).choose(y)]) == set(y)
    with pytest.raises(ValueError, match="each is the only one of its class"):
        sj.datasets.load((np.eye(4), [*"abcd"]), test=0.5)
