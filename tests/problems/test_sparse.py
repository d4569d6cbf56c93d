import dataclasses
import tracemalloc

import chex
import jax
import numpy as np
import pytest
import scipy.sparse

import sgdjax as sj
from sgdjax.problems import SparseMatrix


def matrix(lengths, d, seed=0):
    random = np.random.default_rng(seed)
    columns = np.concatenate([random.choice(d, length, replace=False) for length in lengths])
    entries = random.normal(size=len(columns)), columns, np.r_[0, np.cumsum(lengths)]
    return scipy.sparse.csr_array(entries, (len(lengths), d))


EVEN = matrix([3, 0, 5, 4] * 10, 3000)
UNEVEN = matrix([2, 0, 9, 8] * 9 + [700, 0, 1, 350], 3000)
LABELS = np.arange(40) % 3


@pytest.mark.parametrize(("X", "ragged"), [(EVEN, False), (UNEVEN, True)])
def test_products_and_their_derivatives_are_those_of_the_matrix(X, ragged):
    stored = SparseMatrix.from_scipy(X)
    assert stored.ragged == ragged
    assert (stored.to_scipy() != X).nnz == 0
    # Mapped runs with repeats of the longest row, the last row, and only empty rows.
    rows = np.array([[[36, 36], [36, 36]], [[39, 2], [0, 38]], [[1, 1], [37, 5]]])
    random = np.random.default_rng(0)
    params, slopes = random.normal(size=(3, 3000, 2)), random.normal(size=(3, 2, 2, 2))

    def derivatives(stored, rows, params, slopes):
        def product(params):
            return stored.multiply(stored.extents[rows], params)

        def gradient(params):
            return jax.grad(lambda params: (product(params) ** 2).sum() / 2)(params)

        value, pull_back = jax.vjp(product, params)
        return value, *pull_back(slopes), jax.jvp(gradient, (params,), (params,))[1]

    found = jax.jit(jax.vmap(derivatives, (None, 0, 0, 0)))(stored, rows, params, slopes)
    picked = X.toarray()[rows]
    products = np.einsum("rabd,rdk->rabk", picked, params)
    expected = products, *(np.einsum("rabd,rabk->rdk", picked, u) for u in (slopes, products))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_sweep_gives_the_same_result_sparse_or_dense():
    sparse = sj.problems.softmax(UNEVEN, LABELS, intercept=True).on_device()
    dense = dataclasses.replace(sparse, X=jax.device_put(sparse.matrix.toarray()))
    assert sparse.X.ragged
    settings = dict(batch_size=4, learning_rate=[0.01, 0.1], seeds=3, epochs=2, records=2)
    ours, expected = (
        sj.sweep(problem, metrics=["loss", "accuracy"], **settings) for problem in (sparse, dense)
    )
    assert (ours["loss"].isel(record=-1) < ours["loss"].isel(record=0)).all()
    for name in ("loss", "accuracy", "params"):
        np.testing.assert_allclose(ours[name], expected[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
def test_every_scipy_format_is_read(form):
    problem = sj.problems.ridge(scipy.sparse.csr_matrix(EVEN).asformat(form), LABELS)
    assert (problem.matrix != EVEN).nnz == 0


def test_repeated_entries_add_up_and_a_matrix_may_be_empty():
    repeated = scipy.sparse.csr_array(([1, 2, 4], [1, 0, 1], [0, 3, 3]), (2, 2))
    assert sj.problems.ridge(repeated, [0, 1]).matrix.toarray().tolist() == [[2, 5], [0, 0]]
    empty = sj.problems.ridge(scipy.sparse.csr_array((2, 3)), [0, 2], l2=0)
    assert jax.jit(type(empty).loss)(empty, np.ones(3)) == 1


def test_one_long_row_costs_no_memory_for_the_others():
    X = matrix([50_000] + [2] * 2000, 200_000)
    y = np.arange(2001) % 2
    tracemalloc.start()
    placed = sj.problems.logistic(X, y, intercept=True).on_device()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # Dense it is 3.2 GB, and padded to the longest row 1.2 GB.
    assert placed.X.values.size < 2 * X.nnz


def test_the_faster_form_is_picked_whatever_was_given():
    narrow = EVEN[:, :100]
    expanded = sj.problems.ridge(narrow, LABELS).on_device()
    chex.assert_trees_all_equal(expanded, sj.problems.ridge(narrow.toarray(), LABELS).on_device())
    np.testing.assert_array_equal(expanded.X, narrow.toarray().astype(np.float32))
    compressed = sj.problems.ridge(EVEN.toarray(), LABELS).on_device()
    assert isinstance(compressed.X, SparseMatrix)
    assert (compressed.matrix != EVEN.astype(np.float32)).nnz == 0


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("last", "dtype"), [(-128, "int8"), (128, "float32"), (0.5, "float32"), (1e30, "float32")]
)
def test_large_data_is_held_as_int8_only_if_that_is_exact(form, last, dtype):
    X = np.eye(6000, 100)
    X[-1, -1] = last
    placed = sj.problems.ridge(form(X), X[:, 0]).on_device()
    assert placed.X.dtype == dtype
    np.testing.assert_array_equal(placed.X, X.astype(np.float32))


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match=r"2,147,483,648 parameters \(17.2 GB a copy\)"):
        sj.problems.logistic(scipy.sparse.csr_array((2, 2**31)), [0, 1])
    with pytest.raises(ValueError, match="10,000,000 features and 40 classes"):
        sj.problems.softmax(scipy.sparse.csr_array((40, 10**7)), np.arange(40))
