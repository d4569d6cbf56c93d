"""One way in for every kind of data."""

from dataclasses import replace
from typing import Any

from sgdjax.datasets import libsvm
from sgdjax.datasets.dataset import Dataset, in_best_form
from sgdjax.datasets.files import TextFile, existing


def load(source: Any, *, n_features: int | None = None) -> Dataset:
    """Reads a LIBSVM file."""
    (data,) = libsvm.read([TextFile(existing(source))], n_features)
    return replace(data, X=in_best_form(data.X))
