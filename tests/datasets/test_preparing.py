import numpy as np
import pytest
from scipy import sparse

from sgdjax.datasets import Dataset, add_intercept, normalize_rows, standardize

X = np.array([[1.0, 0.1, 0], [3, 0.1, 0], [8, 0.1, 6]])
TEST_X = np.array([[0.0, 0, 0], [3, 0, 4]])


def data_as(kind):
    return Dataset(kind(X), np.zeros(3), test=Dataset(kind(TEST_X), np.zeros(2)))


def dense(X):
    return X.toarray() if sparse.issparse(X) else X


@pytest.mark.parametrize(("kind", "mean"), [(np.array, X.mean(axis=0)), (sparse.csr_array, 0)])
def test_standardize_uses_the_training_rows_and_spares_a_constant(kind, mean):
    data, scale = standardize(data_as(kind)), [X[:, 0].std(), 1, X[:, 2].std()]
    np.testing.assert_allclose(dense(data.X), (X - mean) / scale, atol=1e-15)
    np.testing.assert_allclose(dense(data.test.X), (TEST_X - mean) / scale)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_rows_are_normalised_and_an_intercept_added(kind):
    data = add_intercept(normalize_rows(data_as(kind)))
    np.testing.assert_allclose(dense(data.test.X), [[0, 0, 0, 1], [0.6, 0, 0.8, 1]])
    assert data.feature_names == data.test.feature_names == ("x1", "x2", "x3", "intercept")


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
@pytest.mark.parametrize("change", [standardize, normalize_rows, add_intercept])
def test_a_change_keeps_the_form_spares_the_original_and_says_so(kind, change):
    original = data_as(kind)
    data = change(original)
    assert type(data.X) is type(data.test.X) is type(original.X)
    assert np.array_equal(dense(original.X), X) and len(data.notes) == 1


@pytest.mark.parametrize("prepare", [standardize, normalize_rows, add_intercept])
def test_an_array_is_pointed_to_load(prepare):
    with pytest.raises(ValueError, match=r"load\(\(X, y\)\)"):
        prepare(X)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_indicators_stay_as_they_are_unless_asked(kind):
    rare, filled = np.arange(100) == 7, np.r_[1 / 99, 1, np.zeros(98)]
    X = np.column_stack([rare, filled, np.ones(100), np.linspace(0, 1, 100), 2.0 * rare])
    original = Dataset(kind(X), np.zeros(100), test=Dataset(kind(X[5:9]), np.zeros(4)))
    scaled = (X - X.mean(axis=0) * (kind is np.array)) / np.where(X.std(axis=0), X.std(axis=0), 1)
    data = standardize(original)
    assert np.array_equal(dense(data.X)[:, :3], X[:, :3])
    assert np.array_equal(dense(data.test.X), dense(data.X)[5:9])
    np.testing.assert_allclose(dense(data.X)[:, 3:], scaled[:, 3:])
    np.testing.assert_allclose(dense(standardize(original, indicators=True).X), scaled)
