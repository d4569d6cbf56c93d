"""What every reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

# Data stays sparse only if a dense copy would be large (256 MiB) and mostly zeros.
LARGE_ENTRIES = 2**25
SPARSE_DENSITY = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Features and targets, with a record of how they were read.

    Attributes:
        X: One row an example, in float64: an array, or a SciPy CSR array if large and sparse.
        y: The targets, in float64. Text labels become their positions in `classes`.
        name: The name of the file or data set.
        named_features: The names of the last columns of `X`; see `feature_names` for all.
        target_name: The name of the column that `y` came from.
        classes: The text labels in sorted order, or None if the targets are numbers.
        is_table: Whether the columns came from a table, where each has a unit of its own.
        notes: A sentence for each thing that was decided or changed on the way.
        test: The held-out rows, with the same columns and labels, or None.
    """

    X: Any
    y: np.ndarray
    name: str = "data"
    named_features: tuple[str, ...] = ()
    target_name: str = "y"
    classes: tuple[str, ...] | None = None
    is_table: bool = False
    notes: tuple[str, ...] = ()
    test: "Dataset | None" = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each column of `X`: x1, x2, ... where the source gave none."""
        unnamed = self.X.shape[1] - len(self.named_features)
        return (*(f"x{index + 1}" for index in range(unnamed)), *self.named_features)

    def noting(self, *notes: str) -> Self:
        """A copy with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    def mapped(self, change: Callable[[Any], Any], **fields: Any) -> Self:
        """A copy with `change` applied to `X` and with these fields, in the held-out rows too."""
        test = self.test and self.test.mapped(change, **fields)
        return replace(self, X=change(self.X), test=test, **fields)

    def __repr__(self) -> str:
        held_out = "" if self.test is None else f", {len(self.test.y)} rows held out"
        return f"Dataset({self.name!r}, {len(self.y)} rows, {self.X.shape[1]} features{held_out})"


def stays_sparse(shape: tuple[int, int], nonzeros: int) -> bool:
    """Whether a matrix is both large and sparse."""
    entries = shape[0] * shape[1]
    return entries > LARGE_ENTRIES and nonzeros < SPARSE_DENSITY * entries


def in_best_form(data: Dataset) -> Dataset:
    """Makes the data dense, unless its training or held-out rows are both large and sparse."""
    matrices = [part.X for part in (data, data.test) if part]
    if any(sparse.issparse(X) and stays_sparse(X.shape, X.nnz) for X in matrices):
        return data.mapped(sparse.csr_array)
    return data.mapped(lambda X: X.toarray() if sparse.issparse(X) else X)
