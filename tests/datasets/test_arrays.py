import numpy as np
import pytest
from scipy import sparse

import sgdjax as sj

X, Y = np.array([[1, 0], [0, 2], [3, 4]]), np.array([1, 0, 1])


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, sparse.coo_matrix, sparse.csc_array])
def test_a_pair(kind):
    data = sj.datasets.load((kind(X), Y[:, None]))
    assert data.X.tolist() == X.tolist() and data.y.tolist() == Y.tolist()
    assert data.X.dtype == data.y.dtype == np.float64 and not data.is_table


def test_text_labels_are_shared_with_held_out_arrays():
    data = sj.datasets.load((X, ["b", "a", "c"]), test=(sparse.csr_array(X), ["c", "c", "b"]))
    assert data.y.tolist() == [1, 0, 2] and data.test.y.tolist() == [2, 2, 1]
    assert data.test.X.tolist() == X.tolist()


CSR = sparse.csr_array(X)
SCIPY = {"data": CSR.data, "indices": CSR.indices, "indptr": CSR.indptr, "format": "csr"}


@pytest.mark.parametrize(
    ("arrays", "target"),
    [
        ({"X": X, "y": Y}, None),
        ({"data": X[:, :, None], "labels": Y}, None),
        ({"arr_0": X, "arr_1": Y}, None),
        ({"X": X, "y": -Y, "price": Y}, "price"),
        ({**SCIPY, "shape": X.shape, "y": Y}, None),
    ],
)
def test_npz(tmp_path, arrays, target):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    data = sj.datasets.load(tmp_path / "data.npz", target=target)
    assert data.X.tolist() == X.tolist() and data.y.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X.astype(object), "y": Y}, "holds Python objects"),
        ({"A": X, "b": Y}, "holds 'A', 'b'"),
        ({**SCIPY, "shape": (3, 1), "y": Y}, "Cannot read"),
    ],
)
def test_an_unusable_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        sj.datasets.load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("pair", "test", "message"),
    [
        ((X, Y[:2]), None, r"\(3, 2\) and \(2,\)"),
        ((X * 1j, Y), None, "not real numbers"),
        ((X, [1, None, "a"]), None, "all numbers or all text"),
        ((X, ["a", np.nan, "b"]), None, "no missing values"),
        ((X, [0, 1, np.nan]), None, "row 2: a value of y is NaN"),
        ((sparse.csr_array(np.where(X == 2, np.inf, X)), Y), None, "row 1: a value of X"),
        ((X, Y), (X[:, :1], Y), "has 1 feature, but the training data has 2"),
        ((X, [*"aab"]), (X, [*"abc"]), "label 'c' does not occur"),
        ((X, [*"aab"]), (X, Y), "both be numbers or both be text"),
    ],
)
def test_unusable_arrays(pair, test, message):
    with pytest.raises(ValueError, match=message):
        sj.datasets.load(pair, test=test)
