"""Data from files, tables and arrays, as float64 features and targets."""

from sgdjax.datasets.dataset import Dataset, add_intercept, normalize_rows, standardize
from sgdjax.datasets.loading import BUILTIN, FETCHABLE, builtin, fetch, load

__all__ = [
    "BUILTIN",
    "FETCHABLE",
    "Dataset",
    "add_intercept",
    "builtin",
    "fetch",
    "load",
    "normalize_rows",
    "standardize",
]
