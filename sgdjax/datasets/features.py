"""From the columns of a table to features and targets."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from sgdjax._text import counted
from sgdjax.datasets.dataset import Dataset, RandomSplit, split, stays_sparse
from sgdjax.datasets.doubts import Doubt, doubt_about_text, refusal
from sgdjax.datasets.messages import listed, option, quoted
from sgdjax.datasets.tables import (
    Table,
    Values,
    as_categories,
    category_name,
    counts_rows,
    is_text,
    stack,
)

_TARGET_NAMES = ("target", "label", "class", "y")
# What pandas, R and people call a column of row labels: "", "Unnamed: 0", "No.", "PassengerId".
_LABEL_COLUMN = re.compile(
    r"(?i:|unnamed: [\d.]+|\.\.\.1|level_0|index|idx|row ?(id|names?)?|n[or]\.?|#|(.*[ _.])?id)"
    r"|.*[a-z]I[dD]"
)


@dataclass(frozen=True)
class _Column:
    """A column over the training rows and then the held-out ones."""

    name: str
    values: Any  # As `parse_column` gives them.
    is_declared: bool  # Whether the user or the source says that it holds categories.
    unfit: str | None  # Why the source says that it cannot be used as it is.

    @property
    def is_categorical(self) -> bool:
        return self.is_declared or is_text(self.values)

    @cached_property
    def is_finite(self) -> bool:
        return not is_text(self.values) and bool(np.isfinite(self.values).all())


def encode(
    table: Table,
    test: Table | RandomSplit | None = None,
    *,
    target: Any = None,
    missing: str | None = None,
    drop: Any = (),
    keep: Any = (),
    categorical: Any = (),
) -> Dataset:
    """Encodes a table, and its held-out rows with what the training rows show."""
    if not len(table.places) or (isinstance(test, Table) and not len(test.places)):
        empty = test if isinstance(test, Table) and len(table.places) else table
        raise ValueError(f"{empty.source} has no rows of data.")
    notes = list(table.notes)
    tables = [table, test] if isinstance(test, Table) else [table]
    declared = table.categorical | _positions(table, "categorical", categorical)
    wanted = _positions(table, "keep", keep) | declared | set(table.unfit)
    dropped = _positions(table, "drop", drop)
    positions = _select(table, target, dropped, wanted, notes)
    columns = [_stacked(tables, position, position in declared) for position in positions]
    columns = [_merge_spellings(column, notes) for column in columns]
    size = len(table.places)

    def place(row: int) -> str:
        return table.place(row) if row < size else tables[-1].place(row - size)

    for part in tables:
        is_own = slice(size) if part is table else slice(size, None)
        if not columns[-1].unfit and pd.isna(columns[-1].values[is_own]).all():
            raise ValueError(
                f"{part.source}: the target, column {quoted(columns[-1].name)}, is empty. Fill it "
                f"in or, if another column is the target, name that with {option('target')}."
            )
    doubts = {p: d for p, column in zip(positions, columns, strict=True) if (d := _doubt(column))}
    if doubts:
        given = {"drop": dropped, "categorical": set(declared - table.categorical)}
        raise refusal(table, doubts, positions[-1], given, place)
    rows = _complete_rows(columns, missing, place, notes)
    if len(rows) < len(columns[0].values):
        columns = [replace(column, values=column.values[rows]) for column in columns]
    *features, labels = columns

    y, classes = _codes(labels.values) if labels.is_categorical else (labels.values, None)
    is_held_out = rows >= size
    if isinstance(test, RandomSplit):
        is_held_out = test.choose(y, has_classes=bool(classes))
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


def _select(
    table: Table, target: Any, dropped: set[int], wanted: set[int], notes: list[str]
) -> list[int]:
    """The positions of the features and, last, of the target. No `wanted` one is left out."""
    kept = [position for position in range(len(table.columns)) if position not in dropped]
    row_labels = {p for p in kept if p not in wanted and _labels_rows(table, p)}
    if target is not None:
        chosen = table.position("target", target)
        if chosen in dropped:
            raise ValueError(f"{option('target', target)} is also named in {option('drop')}.")
    elif kept:
        # A column named y is a coordinate, not the target, if there is also one named x.
        usual = _TARGET_NAMES[:-1] if table.named("x") else _TARGET_NAMES
        last = max(set(kept) - row_labels - set(table.unfit) or kept)
        chosen = next((p for name in usual for p in table.named(name) if p in kept), last)
        notes.append(
            f"The target is column {quoted(table.name(chosen))}; {option('target')} picks another."
        )
    others = [position for position in kept if position != chosen]
    features = []
    for position in others:
        name, values = table.name(position), table.columns[position]
        is_unnamed = table.names is None or name.startswith("Unnamed: ")
        # 1, 2, 3, ... is a real feature if it is the only one or is named x, as in curve fitting.
        may_count = table.is_file and len(others) > 1 and not re.fullmatch(r"x\d*", name)
        is_counter = may_count and len(values) >= 5 and counts_rows(values)
        if is_unnamed and position not in table.unfit and pd.isna(values).all():
            notes.append(f"Left out column {position}, which is empty.")
        elif position in row_labels or (is_counter and position not in wanted):
            notes.append(
                f"Left out column {quoted(name)}, which only labels the rows. If it is a feature, "
                f"say so with {option('keep', table.handle(position))}."
            )
        else:
            features.append(position)
    if not features:
        raise ValueError(
            " ".join([f"{table.source} needs a target and at least one feature column.", *notes])
        )
    return [*features, chosen]


def _labels_rows(table: Table, position: int) -> bool:
    """Whether a column is an index or an id, which says only which row is which."""
    values: Any = table.columns[position]
    is_named_so = table.names is not None and _LABEL_COLUMN.fullmatch(table.names[position])
    if not is_text(values):
        if not is_named_so or not np.array_equal(values, values.round()):
            return False
        # An index starts again where tables were joined.
        return len(np.unique(values)) == len(values) or (np.diff(values) == 1).mean() > 0.75
    if len(values.categories) < len(values):
        return False
    if is_named_so:
        return True
    # Amounts and dates, such as "EUR 5" or "May 5", may all differ too, but are data.
    has_number = values.categories.astype(str).str.contains(r"\b\d")
    return table.is_file and len(values) >= 10 and has_number.mean() < 0.5


def _merge_spellings(column: _Column, notes: list[str]) -> _Column:
    """Merges texts that differ only in spacing, width, invisible marks or a final full stop."""
    if column.is_declared or not is_text(column.values):
        return column
    words = [value for value in column.values.categories if isinstance(value, str)]
    plainest: dict[str, str] = {}
    merged = {}
    for word in sorted(words, key=lambda word: (len(word), not word.isprintable(), word)):
        key = " ".join(unicodedata.normalize("NFKC", word).split())
        key = "".join(filter(str.isprintable, key)).removesuffix(".")
        if plainest.setdefault(key, word) != word:
            merged[word] = plainest[key]
    if not merged:
        return column
    notes.append(f"In {quoted(column.name)}, took {listed(merged)} for {listed(merged.values())}.")
    cells = [merged.get(cell, cell) for cell in column.values]
    return replace(column, values=as_categories(np.array(cells, object)))


def _stacked(tables: Sequence[Table], position: int, is_declared: bool) -> _Column:
    """A column above its held-out counterpart, if there is one."""
    train, test = tables[0], tables[-1]
    values, unfit = train.columns[position], train.unfit.get(position)
    if test is not train:
        other = _counterpart(train, test, position)
        values, unfit = stack(values, test.columns[other]), unfit or test.unfit.get(other)
    return _Column(train.name(position), values, is_declared, unfit)


def _counterpart(train: Table, test: Table, position: int) -> int:
    """A column's position in the held-out table, which is found by name if both have names."""
    if train.names and test.names and train.names != test.names:
        matches = test.named(train.name(position))
    else:
        matches = [position] if len(train.columns) == len(test.columns) else []
    if len(matches) != 1:
        raise ValueError(
            f"{test.source} must have the columns of {train.source}, but none of its "
            f"{len(test.columns)} is a clear match for {quoted(train.name(position))}."
        )
    return matches[0]


def _doubt(column: _Column) -> Doubt | None:
    """Why a column should not be used as it is, if there is a reason."""
    values = column.values
    if column.unfit and not (column.is_declared and is_text(values)):
        return Doubt(column.unfit, may_be_categories=is_text(values))
    if column.is_finite:
        return None
    if pd.isna(values).all():
        return Doubt("has no values")
    if column.is_declared:
        return None
    if is_text(values):
        return doubt_about_text(values)
    if (is_infinite := np.isinf(values)).any():
        return Doubt(
            "is infinite",
            values[is_infinite.argmax()],
            is_infinite.argmax(),
        )
    return None


def _complete_rows(
    columns: list[_Column], missing: str | None, place: Callable[[int], str], notes: list[str]
) -> np.ndarray:
    """The rows that remain under the rule for missing values."""
    if all(column.is_finite or not pd.isna(column.values).any() for column in columns):
        return np.arange(len(columns[0].values))
    gaps = [pd.isna(column.values) for column in columns]
    has_gap = np.logical_or.reduce(gaps)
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
