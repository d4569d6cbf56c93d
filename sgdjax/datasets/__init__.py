"""Data from files, tables and arrays, as float64 features and targets. Nothing here needs JAX."""

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.loading import load
from sgdjax.datasets.preparing import add_intercept, center_target, normalize_rows, standardize
from sgdjax.datasets.standard import BUILTIN, FETCHABLE, builtin, fetch

__all__ = [
    "BUILTIN",
    "FETCHABLE",
    "Dataset",
    "add_intercept",
    "builtin",
    "center_target",
    "fetch",
    "load",
    "normalize_rows",
    "standardize",
]
