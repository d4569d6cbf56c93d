"""Changes to the features. Each returns a new data set, and treats held-out rows alike."""

from typing import Any

import numpy as np
from scipy import sparse

from sgdjax.datasets.dataset import Dataset


def standardize(data: Dataset) -> Dataset:
    """Gives each feature a mean of 0 and a variance of 1 over the training rows.

    Sparse data is scaled but not centred, which would make it dense.

    >>> standardize(Dataset(np.array([[1.0], [5.0]]), np.array([0.0, 1.0]))).X.tolist()
    [[-1.0], [1.0]]
    """
    from sklearn.preprocessing import StandardScaler

    is_dense = not sparse.issparse(_checked(data).X)
    scaler = StandardScaler(with_mean=is_dense).fit(data.X)
    how = "mean 0 and variance 1" if is_dense else "variance 1, without centring the sparse data"
    return data.mapped(scaler.transform).noting(f"Standardised the features to {how}.")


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
