"""From the columns of a table to features and targets."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sgdjax._text import counted
from sgdjax.datasets.dataset import Dataset, Fraction, split, stays_sparse
from sgdjax.datasets.messages import listed, option, quoted
from sgdjax.datasets.tables import (
    Table,
    Values,
    category_name,
    is_number,
    is_text,
    joined,
)

MOST_CATEGORIES = 100
_TARGET_NAMES = ("target", "label", "class", "y")


@dataclass(frozen=True)
class _Column:
    """A column over the training rows and then the held-out ones."""

    name: str
    values: Any  # As `parse_column` gives them.
    is_declared: bool  # As categories, by the user.

    @property
    def is_categorical(self) -> bool:
        return self.is_declared or is_text(self.values)

    @cached_property
    def is_finite(self) -> bool:
        return not is_text(self.values) and bool(np.isfinite(self.values).all())


def encode(
    table: Table,
    test: Table | Fraction | None = None,
    *,
    target: Any = None,
    missing: str | None = None,
    drop: Any = (),
    categorical: Any = (),
) -> Dataset:
    """Encodes a table, and its held-out rows with what the training rows show."""
    if not len(table.places) or (isinstance(test, Table) and not len(test.places)):
        empty = test if isinstance(test, Table) and len(table.places) else table
        raise ValueError(f"{empty.source} has no rows of data.")
    notes = list(table.notes)
    tables = [table, test] if isinstance(test, Table) else [table]
    declared = table.categorical | _positions(table, "categorical", categorical)
    positions = _select(table, target, _positions(table, "drop", drop), notes)
    columns = [
        _Column(table.name(position), _stacked(tables, position), position in declared)
        for position in positions
    ]
    size = len(table.places)

    def place(row: int) -> str:
        return table.place(row) if row < size else tables[-1].place(row - size)

    for column in columns:
        _check(column, place, is_target=column is columns[-1])
    rows = _complete_rows(columns, missing, place, notes)
    if len(rows) < len(columns[0].values):
        columns = [replace(column, values=column.values[rows]) for column in columns]
    *features, labels = columns

    y, classes = _codes(labels.values) if labels.is_categorical else (labels.values, None)
    is_held_out = test.choose(y) if isinstance(test, Fraction) else rows >= size
    if is_held_out.all() or (test is not None and not is_held_out.any()):
        raise ValueError(f"{tables[0 if is_held_out.all() else -1].source} has no complete row.")
    if classes:
        notes.append(f"The classes are {listed(classes)}, numbered from 0.")
        if test and (is_new := ~np.isin(y, y[~is_held_out])).any():
            raise ValueError(
                f"{place(rows[is_new.argmax()])}: the held-out label "
                f"{quoted(labels.values[is_new.argmax()])} does not occur in the training rows."
            )
    is_plain = all(column.is_finite and not column.is_declared for column in features)
    is_whole = len(tables) == 1 and len(rows) == size
    X = table.floats(positions[:-1]) if is_plain and is_whole else None
    names = tuple(column.name for column in features)
    if X is None:
        X, names = _matrix(features, ~is_held_out, notes)
    name = Path(table.source).name
    data = Dataset(X, y.astype(float), name, names, labels.name, classes, True, tuple(notes))
    return split(data, is_held_out)


def _positions(table: Table, keyword: str, columns: Any) -> set[int]:
    """Finds columns given singly, in a list, or joined by commas."""
    positions = set()
    for column in [columns] if np.isscalar(columns) else () if columns is None else columns:
        is_joined = isinstance(column, str) and not table.named(column.strip())
        parts = str(column).split(",") if is_joined else [column]
        positions |= {table.position(keyword, part) for part in parts}
    return positions


def _select(table: Table, target: Any, dropped: set[int], notes: list[str]) -> list[int]:
    """The positions of the features and, last, of the target."""
    kept = [position for position in range(len(table.columns)) if position not in dropped]
    if target is not None:
        chosen = table.position("target", target)
        if chosen in dropped:
            raise ValueError(f"{option('target', target)} is also named in {option('drop')}.")
    elif kept:
        # Beside an x, a y is a coordinate.
        usual = _TARGET_NAMES[:-1] if table.named("x") else _TARGET_NAMES
        chosen = next((p for name in usual for p in table.named(name) if p in kept), kept[-1])
        notes.append(
            f"The target is column {quoted(table.name(chosen))}; {option('target')} picks another."
        )
    features = []
    for position in kept:
        name, values = table.name(position), table.columns[position]
        is_unnamed = table.names is not None and table.names[position] in ("", "Unnamed: 0")
        if position == chosen:
            continue
        if (is_unnamed or table.names is None) and pd.isna(values).all():
            notes.append(f"Left out column {position}, which is empty.")
        elif is_unnamed and position == 0 and _numbers_rows(values):
            notes.append("Left out the unnamed first column, which numbers the rows.")
        else:
            features.append(position)
            if name.lower() in ("id", "index") and _numbers_rows(values):
                notes.append(f"{quoted(name)} is a feature; {option('drop', name)} leaves it out.")
    if not features:
        raise ValueError(f"{table.source} needs a target column and at least one feature column.")
    return [*features, chosen]


def _numbers_rows(values: Values) -> bool:
    """Whether the values are whole numbers that all differ."""
    return not is_text(values) and np.array_equal(np.unique(values).round(), np.sort(values))


def _stacked(tables: Sequence[Table], position: int) -> Values:
    """A column with its held-out counterpart, which is found by name if both have names."""
    if len(tables) == 1:
        return tables[0].columns[position]
    train, test = tables
    if train.names and test.names and train.names != test.names:
        matches = test.named(train.name(position))
    else:
        matches = [position] if len(train.columns) == len(test.columns) else []
    if len(matches) != 1:
        raise ValueError(
            f"{test.source} must have the columns of {train.source}, but none of its "
            f"{len(test.columns)} is a clear match for {quoted(train.name(position))}."
        )
    return joined(train.columns[position], test.columns[matches[0]])


def _check(column: _Column, place: Callable[[int], str], is_target: bool) -> None:
    """Refuses infinities, and text that was probably not meant as categories."""

    def refuse(value: Any, cause: str, fix: str) -> ValueError:
        row = int(np.argmax(column.values == value))
        return ValueError(
            f"{place(row)}: {quoted(value)} in column {quoted(column.name)} {cause}. {fix}."
        )

    if column.is_finite:
        return
    if not column.is_categorical and (is_infinite := np.isinf(column.values)).any():
        raise refuse(column.values[is_infinite][0], "is infinite", "Correct it or remove the row")
    if column.is_declared or not column.is_categorical:
        return
    categories, codes = column.values.categories.tolist(), column.values.codes
    counts = np.bincount(codes[codes >= 0], minlength=len(categories))
    is_word = [isinstance(value, str) for value in categories]
    words = list(compress(categories, is_word))
    give_up = f"pick another {option('target')}"
    if not is_target:
        give_up = f"leave the column out with {option('drop', column.name)}"
    keep = f"take each value as a category with {option('categorical', column.name)}"

    if all(map(is_number, words)):
        fix = f"Correct it, name the decimal mark with {option('decimal')}, or {keep}"
        raise refuse(words[0], "has a decimal or thousands mark that does not fit", fix)
    with_digits = [word for word in words if re.match(r"\W{0,3}\d", word)]
    numbers = len(counts) - len(words)
    if 2 * counts[is_word].sum() <= counts.sum() or numbers + len(with_digits) > 10:
        value = (with_digits or words)[0]
        raise refuse(value, "is not a plain number", f"Correct it, {give_up}, or {keep}")
    if len(counts) > min(max(counts.sum() / 2, 4), MOST_CATEGORIES):
        cause = f"is one of {len(counts):,} different texts, like an id"
        raise refuse(words[0], cause, f"Either {give_up}, or {keep}")
    spellings: dict[str, str] = {}
    for word in words:
        if (other := spellings.setdefault(word.lower(), word)) != word:
            raise refuse(
                word, f"differs from {quoted(other)} only in case", f"Correct it, or {keep}"
            )


def _complete_rows(
    columns: list[_Column], missing: str | None, place: Callable[[int], str], notes: list[str]
) -> np.ndarray:
    """The rows that remain under the rule for missing values."""
    if all(column.is_finite or not pd.isna(column.values).any() for column in columns):
        return np.arange(len(columns[0].values))
    gaps = [pd.isna(column.values) for column in columns]
    has_gap = np.logical_or.reduce(gaps)
    for column, gap in zip(columns, gaps, strict=True):
        if gap.all():
            raise ValueError(
                f"{place(0)} and below: column {quoted(column.name)} has no values. "
                f"Leave it out with {option('drop', column.name)}."
            )
    if missing is None:
        names = [column.name for column, gap in zip(columns, gaps, strict=True) if gap.any()]
        raise ValueError(
            f"{place(int(has_gap.argmax()))}: a value is missing or NaN "
            f"({counted(int(has_gap.sum()), 'such row')} in all; see {listed(names)}). "
            f"Leave those rows out with {option('missing', 'drop')}, or fill the gaps with "
            f"{option('missing', 'fill')}."
        )
    is_lost, what = (has_gap, "value") if missing == "drop" else (gaps[-1], "target")
    if is_lost.any():
        notes.append(f"Left out {counted(int(is_lost.sum()), 'row')} with a missing {what}.")
    return np.flatnonzero(~is_lost)


def _codes(values: Values) -> tuple[np.ndarray, tuple[str, ...]]:
    """Numbers the categories in sorted order: numbers, text, then missing values."""
    codes, uniques = pd.factorize(values)
    distinct = uniques.tolist()
    order = sorted(range(len(distinct)), key=lambda i: (isinstance(distinct[i], str), distinct[i]))
    names = [category_name(distinct[index]) for index in order]
    names += ["(missing)"] if (codes < 0).any() else []
    return np.append(np.argsort(order), len(order)).astype(int)[codes], tuple(names)


def _matrix(
    features: list[_Column], is_training: np.ndarray, notes: list[str]
) -> tuple[Any, tuple[str, ...]]:
    """The numbers as they are, and a column of zeros and ones for each training category."""
    size = len(is_training)
    names: list[str] = []
    entries: list[tuple[Any, np.ndarray]] = []  # Each row's column in the matrix, and its value.
    for column in features:
        if column.is_categorical:
            codes, categories = _codes(column.values)
            is_known = np.bincount(codes[is_training], minlength=len(categories)) > 0
            positions = len(names) + np.maximum(np.cumsum(is_known) - 1, 0)
            entries.append((positions[codes], is_known[codes].astype(float)))
            known = [name for name, keep in zip(categories, is_known, strict=True) if keep]
            names += [f"{column.name}={category}" for category in known]
            notes.append(f"Made {quoted(column.name)} a 0/1 column for each of {listed(known)}.")
            if not is_known.all():
                notes.append("Its categories that only held-out rows have are all zeros.")
        else:
            entries.append((len(names), _filled(column, is_training, notes)))
            names.append(column.name)

    shape = (size, len(names))
    if stays_sparse(shape, size * len(entries)):
        indices = np.column_stack([np.broadcast_to(where, size) for where, _ in entries]).ravel()
        data = np.column_stack([values for _, values in entries]).ravel()
        starts = np.arange(size + 1) * len(entries)
        return sparse.csr_array((data, indices, starts), shape), tuple(names)
    X = np.zeros(shape, order="F")
    for where, values in entries:
        X[slice(None) if np.isscalar(where) else np.arange(size), where] = values
    return X, tuple(names)


def _filled(column: _Column, is_training: np.ndarray, notes: list[str]) -> np.ndarray:
    if column.is_finite:
        return column.values
    gaps = np.isnan(column.values)
    known = column.values[is_training & ~gaps]
    if not len(known):
        raise ValueError(
            f"Column {quoted(column.name)} has no values in the training rows. "
            f"Leave it out with {option('drop', column.name)}."
        )
    notes.append(
        f"Filled {counted(int(gaps.sum()), 'gap')} in {quoted(column.name)} with the training mean."
    )
    return np.where(gaps, known.mean(), column.values)
