"""Changes to the features. Each returns a new data set, and treats held-out rows alike."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from sgdjax._text import counted
from sgdjax.datasets.dataset import Dataset


def standardize(data: Dataset, *, indicators: bool = False) -> Dataset:
    """Gives each feature a mean of 0 and a variance of 1 over the training rows.

    Indicators, the columns of 0 and 1, stay as they are. Scaling one that marks a single row in
    n would give that row a value of about sqrt(n), which then limits the step size. Sparse data
    is scaled but not centred, which would make it dense.

    >>> standardize(Dataset(np.array([[1.0, 0.0], [5.0, 1.0]]), np.zeros(2))).X.tolist()
    [[-1.0, 0.0], [1.0, 1.0]]

    Args:
        data: The data set. Its held-out rows get the scaling of its training rows.
        indicators: Whether to standardise the indicators too.
    """
    from sklearn.preprocessing import StandardScaler

    is_dense = not sparse.issparse(_checked(data).X)
    scaler = StandardScaler(with_mean=is_dense).fit(data.X)
    how = "mean 0 and variance 1" if is_dense else "variance 1, without centring the sparse data"
    if not indicators and (spared := _is_indicator(data.X, scaler.mean_)).any():
        if spared.all():
            return data.noting("Every feature is 0 or 1, so none was standardised.")
        scaler.mean_[spared], scaler.scale_[spared] = 0, 1
        how += f", except {counted(int(spared.sum()), 'column')} of 0 and 1"
    return data.mapped(scaler.transform).noting(f"Standardised the features to {how}.")


def _is_indicator(X: Any, means: np.ndarray) -> np.ndarray:
    """Which columns hold only 0 and 1, apart from gaps that were filled with their mean."""

    def is_other(values: np.ndarray, mean: np.ndarray) -> np.ndarray:
        is_fill = (abs(values - mean) < 1e-12) & (mean > 0) & (mean < 1)
        return (values != 0) & (values != 1) & ~is_fill

    if sparse.issparse(X):
        X = sparse.coo_array(X)
        others = np.bincount(X.col, is_other(X.data, means[X.col]), X.shape[1])
        return (others == 0) & (np.bincount(X.col, X.data == 1, X.shape[1]) >= (means > 0))
    is_indicator = np.isin(X.max(axis=0), (0, 1))
    is_indicator[is_indicator] = ~is_other(X[:, is_indicator], means[is_indicator]).any(axis=0)
    return is_indicator


def center_target(data: Dataset) -> Dataset:
    """Subtracts the training rows' mean from a regression target, in the held-out rows too.

    >>> center_target(Dataset(np.eye(2), np.array([101.0, 103.0]))).y.tolist()
    [-1.0, 1.0]
    """
    if _checked(data).classes:
        raise ValueError(f"The target {data.target_name!r} holds classes, which have no mean.")
    mean = data.y.mean()
    test = data.test and replace(data.test, y=data.test.y - mean)
    centred = replace(data, y=data.y - mean, test=test)
    return centred.noting(f"Subtracted the training mean, {mean:.6g}, from the target.")


def normalize_rows(data: Dataset) -> Dataset:
    """Scales each row to a Euclidean norm of 1. A row of zeros stays as it is."""
    from sklearn.preprocessing import normalize

    return _checked(data).mapped(normalize).noting("Scaled each row to norm 1.")


def add_intercept(data: Dataset) -> Dataset:
    """Appends a column of ones named "intercept", which `l2` penalises like any other."""

    def with_ones(X: Any) -> Any:
        blocks = [X, np.ones((X.shape[0], 1))]
        return sparse.hstack(blocks, format="csr") if sparse.issparse(X) else np.hstack(blocks)

    names = (*_checked(data).named_features, "intercept")
    return data.mapped(with_ones, named_features=names).noting("Added an intercept column.")


def _checked(data: Any) -> Dataset:
    if not isinstance(data, Dataset):
        raise ValueError(
            f"Expected a data set, but got a {type(data).__name__}. Make one of arrays with "
            "sj.datasets.load((X, y))."
        )
    return data
