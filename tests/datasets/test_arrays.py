import numpy as np
import pytest
from scipy import io, sparse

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
        ({**SCIPY, "shape": X.shape, "price": Y}, None),
        ({"X": X, "y": Y, "unused": X.astype(object)}, None),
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
        ({"A": X, "b": Y[:2]}, "holds 'A', 'b'. Save the features as X"),
        ({"A": X, "B": X, "y": Y}, "Save the features as X"),
        ({"A": X, "b": Y, "c": Y}, "Name the targets' array with target="),
        (
            {"X": X, "labels": ["a", "b"], "price": Y},
            "labels in .* must have one value for each of the 3",
        ),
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
        ((X, Y[:2]), None, r"3 rows of X, but has shape \(2,\)"),
        ((X * 1j, Y), None, "real numbers"),
        ((X, [1, 2, "a"]), None, "mixes labels"),
        ((X, ["a", np.nan, "b"]), None, "no label in row 1"),
        ((X, [0, 1, np.nan]), None, "y has NaN in row 2"),
        ((sparse.csr_array(np.where(X == 2, np.inf, X)), Y), None, "X has inf in row 1"),
        ((X, Y), (X[:, :1], Y), "has 1 feature, but the training data has 2"),
        ((X, [*"aab"]), (X, [*"abc"]), "label 'c' does not occur"),
        ((X, [*"aab"]), (X, Y), "both be numbers or both be text"),
    ],
)
def test_unusable_arrays(pair, test, message):
    with pytest.raises(ValueError, match=message):
        sj.datasets.load(pair, test=test)


@pytest.mark.parametrize("kind", [np.array, sparse.csc_array])
@pytest.mark.parametrize("direction", ["row", "column"])
def test_matlab(tmp_path, kind, direction):
    path = tmp_path / "data.mat"
    io.savemat(path, {"X": kind(X), "y": Y, "price": -Y}, oned_as=direction)
    data = sj.datasets.load(path)
    assert data.X.tolist() == X.tolist() and data.y.tolist() == Y.tolist()
    assert sj.datasets.load(path, target="price").y.tolist() == (-Y).tolist()


@pytest.mark.parametrize("suffix", ["npz", "mat"])
@pytest.mark.parametrize(
    ("arrays", "target"),
    [
        ({"X": X, "x": -X, "y": Y, "Y": -Y}, None),
        ({"x": -X, "X": X, "Y": -Y, "y": Y}, "y"),
        ({"X": X, "x": -X, "Y": Y, "y": -Y}, "Y"),
        ({"inputs": X, "targets": Y}, None),
        ({"inputs": X.T, "targets": Y}, None),
        ({"A": X, "b": Y, "mean": X[0], "seed": 0}, None),
        ({"A": X, "b": -Y, "c": Y}, "c"),
        ({"Xtest": X, "ytest": Y}, None),
        ({"Xtest": -X, "ytest": -Y, "Xtrain": X, "ytrain": Y}, None),
        ({"X": -X, "y": -Y, "X_test": X, "y_test": Y}, "y_test"),
    ],
)
def test_arrays_are_found_by_their_names_as_given_or_by_their_shapes(
    tmp_path, suffix, arrays, target
):
    path = tmp_path / f"data.{suffix}"
    np.savez(path, **arrays) if suffix == "npz" else io.savemat(path, arrays)
    data = sj.datasets.load(path, target=target)
    assert data.X.tolist() == X.tolist() and data.y.tolist() == Y.tolist()
    with pytest.raises(ValueError, match=r"--target z\) is not in"):
        sj.datasets.load(path, target="z")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array(["zebra", "cat", "zebra"], object), ("cat", "zebra")),
        (np.array(["zebra", "cat", "zebra"]), ("cat", "zebra")),
        (Y.astype(object), None),
    ],
)
def test_matlab_labels_in_cells_or_padded_rows(tmp_path, labels, classes):
    io.savemat(tmp_path / "data.mat", {"meas": X, "species": labels})
    data = sj.datasets.load(tmp_path / "data.mat")
    assert data.y.tolist() == Y.tolist() and data.classes == classes


def test_npy_is_a_table_with_no_header(tmp_path):
    np.save(path := tmp_path / "data.npy", np.column_stack([X, Y]))
    data = sj.datasets.load(path)
    assert data.X.tolist() == X.tolist() and data.y.tolist() == Y.tolist()
    assert sj.datasets.load(path, target=0).y.tolist() == X[:, 0].tolist()
    for array, message in [(Y, "no table"), (X.astype(object), "holds Python objects")]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            sj.datasets.load(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_images_can_keep_their_shape_in_float32(tmp_path, dtype):
    X = np.random.default_rng(0).integers(256, size=(10, 4, 3, 2)).astype(dtype)
    X[:, 0, 0, 0] = np.arange(10)
    np.savez(tmp_path / "images.npz", X=X, y=np.arange(10) % 2)
    data = sj.datasets.load(tmp_path / "images.npz", test=0.2, flatten=False)
    train, test = (X[part.X[:, 0, 0, 0].astype(int)].astype(float) for part in (data, data.test))
    np.testing.assert_array_equal(data.X, train)
    scaled = sj.datasets.standardize(data)
    assert data.X.dtype == scaled.X.dtype == scaled.test.X.dtype == np.float32
    np.testing.assert_allclose(scaled.test.X, (test - train.mean()) / train.std(), atol=1e-6)
    assert "4 x 3 x 2 features" in repr(data)
    with pytest.raises(ValueError, match="holds images"):
        sj.datasets.add_intercept(data)


def test_bad_images_are_refused():
    X, y = np.ones((3, 2, 2)), [0, 1, 0]
    with pytest.raises(ValueError, match="has 2 x 1 features, but the training data has 2 x 2"):
        sj.datasets.load((X, y), test=(X[..., :1], y), flatten=False)
    X[2, 0, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN at index \(2, 0, 1\)"):
        sj.datasets.load((X, y), flatten=False)
