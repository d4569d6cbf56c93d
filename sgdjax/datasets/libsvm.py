"""LIBSVM files, parsed by scikit-learn."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TextIO

import numpy as np
from scipy import sparse

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.files import TextFile
from sgdjax.datasets.messages import option, quoted

MAX_FEATURES = 2**31 - 1
_LABEL_AND_ENTRY = re.compile(r"([\d,]+|[-+]?[\w.]+([eE][-+]\d+)?)\s+(qid|-?\d+):[^:\s]*(\s|$)")
# Broken LIBSVM, with no label or with commas between entries. It must not be read as a table.
_MISSHAPEN = re.compile(r"([-+\d.]+, ?)?(\d+:[-+\d.eE]+(,? |,|$))+")


def is_libsvm(file: TextFile) -> bool:
    """Whether the first lines hold labels and `index:value` entries."""
    lines = [tokens for tokens in map(_tokens, file.head()) if tokens]
    rows = [tokens for tokens in lines if _LABEL_AND_ENTRY.match(" ".join(tokens[:2]))]
    if lines and all(_MISSHAPEN.fullmatch(" ".join(tokens)) for tokens in lines):
        return True
    if file.suffix in (".csv", ".tsv"):  # Times of day in a second column look like entries.
        return 2 * sum(":" in tokens[-1] for tokens in rows) > len(lines)
    return bool(rows)


def read(files: Sequence[TextFile], n_features: int | None) -> list[Dataset]:
    """Reads files to one width. Indices start at 1, unless any file uses index 0."""
    parts = [_parse(file) for file in files]
    first = 0 if any(X.nnz and X.indices.min() == 0 for X, _ in parts) else 1
    width = max(int(X.indices.max(initial=0)) for X, _ in parts) + 1 - first
    if width == 0:
        raise ValueError(f"{files[0].path} holds labels but no features.")
    if n_features is not None and n_features < width:
        raise ValueError(
            f"{option('n_features', n_features)} is too few: the data has {width} features."
        )
    notes = () if first else ("Feature indices start at 0.",)
    return [
        Dataset(
            sparse.csr_array((X.data, X.indices - first, X.indptr), (len(y), n_features or width)),
            y,
            file.path.name,
            notes=notes,
            is_libsvm=True,
        )
        for file, (X, y) in zip(files, parts, strict=True)
    ]


class _Lines:
    """A stream for scikit-learn that remembers its last line, so that an error can name it."""

    def __init__(self, stream: TextIO, sort: bool) -> None:
        self.stream, self.read, self.sort = stream, stream.read, sort
        self.number, self.text = 0, ""

    def __iter__(self) -> Iterator[bytes]:
        for text in self.stream:
            self.number += 1
            self.text = text
            yield (" ".join(sorted(_tokens(text), key=_index)) if self.sort else text).encode()


def _index(token: str) -> int:
    """The index of an entry. The label and `qid:` have none, and sort first."""
    index, colon, _ = token.partition(":")
    return int(index) if colon and index.isdecimal() else -1


def _parse(file: TextFile, sort: bool = False) -> tuple[sparse.csr_array, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    with file.open() as stream:
        lines = _Lines(stream, sort)
        try:
            X, y = load_svmlight_file(lines, zero_based=True)
        except UnicodeError:
            raise
        except (ValueError, OverflowError) as error:
            if "sorted" in str(error) and not sort:  # Sorting is slow, so only these files pay.
                return _parse(file, sort=True)
            cause = _cause(lines.text, error)
            raise ValueError(f"{file.path}, line {lines.number}: {cause}.") from None

    bad_entries = np.flatnonzero(~np.isfinite(X.data))
    bad_rows = [*np.flatnonzero(~np.isfinite(y))[:1]]
    bad_rows += [*np.searchsorted(X.indptr, bad_entries[:1], side="right") - 1]
    if bad_rows:
        raise ValueError(
            f"{file.path}, line {_line_of_row(file, min(bad_rows))}: a value is NaN or infinite. "
            "Correct it or remove the line."
        )
    return X, y


def _line_of_row(file: TextFile, row: int) -> int:
    with file.open() as stream:
        numbers = (number for number, line in enumerate(stream, 1) if _tokens(line))
        return next(islice(numbers, row, None))


def _tokens(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _cause(line: str, error: Exception) -> str:
    """Why scikit-learn refused a line."""
    label, *entries = _tokens(line) or [""]
    if re.fullmatch(r"\d+(,\d+)+", label):
        return f"the row has several labels ({quoted(label)}); multi-label data is not supported"
    if ":" in label:
        return f"the row starts with {quoted(label)} and has no label"
    if not _is_number(label):
        return f"the label {quoted(label)} is not a number"
    seen = set()
    for entry in entries:
        index, _, value = entry.partition(":")
        if index == "qid":
            continue
        if not (index.isdecimal() and _is_number(value)):
            return f"{quoted(entry)} is not an index and a number, such as 3:0.5"
        if int(index) > MAX_FEATURES:
            return f"the index {index} is past the limit of 2^31 - 1; renumber the features"
        if int(index) in seen:
            return f"index {index} occurs twice"
        seen.add(int(index))
    return f"{quoted(line.strip())} is not in LIBSVM format ({error})"


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
