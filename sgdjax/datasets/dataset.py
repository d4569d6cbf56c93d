"""A data set, and what is done to one: holding rows out and preparing the features."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from sgdjax._text import counted
from sgdjax.datasets.messages import option, require_count

# Data stays sparse only if a dense copy would be large (256 MiB) and mostly zeros.
LARGE_ENTRIES = 2**25
SPARSE_DENSITY = 0.25
# Up to this many whole numbers that repeat stand for classes, as in `sj.problems.loss_for`.
_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Features and targets, with a record of how they were read.

    Attributes:
        X: One row an example, in float64: an array, or a SciPy CSR array if large and sparse.
            Images that were loaded with `flatten=False` keep their shape, in float32.
        y: The targets, in float64. Text labels become their positions in `classes`.
        name: The name of the file or data set.
        named_features: The names of the last columns of `X`; see `feature_names` for all.
        target_name: The name of the column that `y` came from.
        classes: The text labels in sorted order, or None if the targets are numbers.
        is_table: Whether the columns came from a table, where each has a unit of its own.
        notes: A sentence for each thing that was decided or changed on the way.
        test: The held-out rows, with the same columns and labels, or None.
        is_libsvm: Whether the source was a LIBSVM file, which papers fit with no intercept.
        validation: Like `test`, for the rows that `with_validation` set aside.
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
    is_libsvm: bool = False
    validation: "Dataset | None" = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each column of `X`: x1, x2, ... where the source gave none."""
        unnamed = self.X.shape[1] - len(self.named_features)
        return (*(f"x{index + 1}" for index in range(unnamed)), *self.named_features)

    @property
    def feature_count(self) -> str:
        """Such as "30 features", or "28 x 28 features" for images."""
        shape = self.X.shape[1:]
        return (
            f"{' x '.join(map(str, shape))} features" if shape[1:] else counted(shape[0], "feature")
        )

    def noting(self, *notes: str) -> Self:
        """A copy with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    def mapped(self, change: Callable[[Any], Any], **fields: Any) -> Self:
        """A copy with `change` applied to `X` and with these fields, in the held-out rows too."""
        return self.in_each_part(lambda part: replace(part, X=change(part.X), **fields))

    def in_each_part(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change` applied to the training rows and to each held-out part."""
        parts = {"test": self.test, "validation": self.validation}
        return replace(change(self), **{name: x and change(x) for name, x in parts.items()})

    def with_validation(self, share: float, seed: int = 0) -> Self:
        """A copy with this share of the training rows moved to `.validation`, as `test=` does.

        >>> len(Dataset(np.eye(10), np.arange(10.0) / 3).with_validation(0.2).validation.y)
        2
        """
        if not 0 < share < 1 or not 0 < round(share * len(self.y)) < len(self.y):
            raise ValueError(
                f"A validation share of {share} leaves none of {counted(len(self.y), 'row')} on "
                "one side."
            )
        is_aside = RandomSplit(share, seed).choose(self.y, has_classes=bool(self.classes))
        rest, aside = (replace(self, X=self.X[x], y=self.y[x]) for x in (~is_aside, is_aside))
        note = f"Set aside {counted(len(aside.y), 'training row')} for validation."
        return replace(rest, validation=replace(aside, test=None)).noting(note)

    def __repr__(self) -> str:
        held_out = "" if self.test is None else f", {len(self.test.y)} rows held out"
        return f"Dataset({self.name!r}, {len(self.y)} rows, {self.feature_count}{held_out})"


def stays_sparse(shape: tuple[int, int], nonzeros: int) -> bool:
    """Whether a matrix is both large and sparse."""
    entries = shape[0] * shape[1]
    return entries > LARGE_ENTRIES and nonzeros < SPARSE_DENSITY * entries


def dense_if_small(data: Dataset) -> Dataset:
    """Makes the data dense, unless its training or held-out rows are both large and sparse."""
    matrices = [part.X for part in (data, data.test) if part]
    if any(sparse.issparse(X) and stays_sparse(X.shape, X.nnz) for X in matrices):
        return data.mapped(sparse.csr_array)
    return data.mapped(lambda X: X.toarray() if sparse.issparse(X) else X)


@dataclass(frozen=True)
class RandomSplit:
    """A share of the rows to hold out, picked at random."""

    share: float
    seed: int

    @classmethod
    def of(cls, test: Any, seed: int) -> Self | None:
        """The split that the option `test` asks for, or None if it is no number."""
        if not isinstance(test, Real | str) or (isinstance(test, str) and os.path.exists(test)):
            return None
        try:
            share = float(test)
        except ValueError:
            return None
        if not 0 < share < 1:
            raise ValueError(f"{option('test', test)} must be a file, or above 0 and below 1.")
        require_count("split_seed", seed)
        return cls(share, seed)

    def choose(self, y: np.ndarray, *, has_classes: bool = False) -> np.ndarray:
        """Marks the held-out rows. Each label has its share, and each class keeps a training row.

        Args:
            y: The targets.
            has_classes: Whether they are known to be classes. If not, their values decide.
        """
        count = round(self.share * len(y))
        if not 0 < count < len(y):
            raise ValueError(
                f"{option('test', self.share)} would hold out {count} of "
                f"{counted(len(y), 'row')}; both parts need at least one."
            )
        random = np.random.default_rng(self.seed)
        rows = np.lexsort((random.random(len(y)), y))
        labels, first_rows, sizes = np.unique(y, return_index=True, return_counts=True)
        are_few = len(labels) <= min(_MOST_NUMBERED_CLASSES, len(y) / 2)
        has_classes = has_classes or (are_few and not (labels % 1).any())
        is_alone = np.repeat(sizes == 1, sizes)
        if has_classes and is_alone.all():
            raise ValueError(
                f"{option('test', self.share)} can hold out no row, since each is the only one "
                f"of its class. If another column is the target, name it with {option('target')}."
            )
        # Targets that nearly all repeat may be classes too, however many there are.
        if has_classes or is_alone.mean() < min(0.1, 1 - self.share):
            rows = rows[~is_alone]
        evenly_spaced = (np.arange(count) * len(rows) + random.integers(len(rows))) // count
        is_held_out = np.zeros(len(y), bool)
        is_held_out[rows[evenly_spaced]] = True
        if has_classes:
            is_held_out[first_rows[~np.isin(labels, y[~is_held_out])]] = False
        return is_held_out


def split(data: Dataset, is_held_out: np.ndarray) -> Dataset:
    """Moves the marked rows, if any, to `.test`."""
    if not is_held_out.any():
        return data
    train, test = (
        replace(data, X=data.X[rows], y=data.y[rows]) for rows in (~is_held_out, is_held_out)
    )
    return replace(train, test=test).noting(f"Held out {counted(len(test.y), 'row')} for testing.")


def standardize(data: Dataset, *, indicators: bool = False) -> Dataset:
    """Gives each feature a mean of 0 and a variance of 1 over the training rows.

    Indicators, the columns of 0 and 1, stay as they are. Scaling one that marks a single row in
    n would give that row a value of about sqrt(n), which then limits the step size. Sparse data
    is scaled but not centred, which would make it dense. Images that kept their shape get one
    mean and variance for all pixels, so that they stay the same pictures.

    >>> standardize(Dataset(np.array([[1.0, 0.0], [5.0, 1.0]]), np.zeros(2))).X.tolist()
    [[-1.0, 0.0], [1.0, 1.0]]

    Args:
        data: The data set. Its held-out rows get the scaling of its training rows.
        indicators: Whether to standardise the indicators too.
    """
    from sklearn.preprocessing import StandardScaler

    if _checked(data, takes_images=True).X.ndim > 2:
        return _standardize_images(data)
    is_dense = not sparse.issparse(data.X)
    scaler = StandardScaler(with_mean=is_dense).fit(data.X)
    how = "mean 0 and variance 1" if is_dense else "variance 1, without centring the sparse data"
    if not indicators and (spared := _is_indicator(data.X, scaler.mean_)).any():
        if spared.all():
            return data.noting("Every feature is 0 or 1, so none was standardised.")
        scaler.mean_[spared], scaler.scale_[spared] = 0, 1
        how += f", except {counted(int(spared.sum()), 'column')} of 0 and 1"
    return data.mapped(scaler.transform).noting(f"Standardised the features to {how}.")


def _standardize_images(data: Dataset) -> Dataset:
    mean = float(data.X.mean(dtype=float))
    # One image at a time, since NumPy would make a float64 copy of them all.
    variance = np.mean([np.square(image - mean, dtype=float).mean() for image in data.X])
    scale = float(np.sqrt(variance)) or 1
    note = f"Standardised the pixels together: subtracted {mean:.6g} and divided by {scale:.6g}."
    return data.mapped(lambda X: (X - mean) / scale).noting(note)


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


def _checked(data: Any, *, takes_images: bool = False) -> Dataset:
    if not isinstance(data, Dataset):
        raise ValueError(
            f"Expected a data set, but got a {type(data).__name__}. Make one of arrays with "
            "sj.datasets.load((X, y))."
        )
    if data.X.ndim > 2 and not takes_images:
        raise ValueError(
            f"Only flat rows can be normalised or given an intercept, but {data.name} holds images "
            f"of {data.feature_count}."
        )
    return data
