"""Weka's ARFF files. SciPy's reader is not used, since it misreads many that the format allows."""

import re
from array import array
from collections.abc import Callable, Iterator
from math import nan
from typing import TextIO

import numpy as np
import pandas as pd

from sgdjax._text import counted
from sgdjax.datasets.cells import clean, parse_number, unit_of
from sgdjax.datasets.files import TextFile
from sgdjax.datasets.messages import listed, quoted
from sgdjax.datasets.tables import Table, Values, parse_column

WEIGHT_COLUMN = "row_weight"

# A quoted value, a comment, a brace or stray quote, or a word. Commas count as white space.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{}'"]|[^\0- ,%{}'"]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class _Attribute:
    """One declared column. Its values are stored as numbers: text by its position in `codes`."""

    def __init__(self, name: str, kind: str, *rest: str) -> None:
        self.name, self.kind = clean(_unquoted(name)), kind.lower()
        self.codes: dict[str, int] = {}
        self.parse: Callable[[str], float] = self._code
        if self.kind.startswith(("numeric", "real", "integer")):
            self.kind, self.parse = "numeric", self._number
        elif self.kind == "{" and "}" in rest:
            declared = dict.fromkeys(map(_unquoted, rest[: rest.index("}")]))
            self.kind, self.codes = "nominal", {value: i for i, value in enumerate(declared)}
        elif self.kind not in ("string", "date"):
            raise ValueError(
                f"{quoted(self.name)} must be numeric, string, date or a list in braces, but is "
                f"{quoted(' '.join([kind, *rest]))}. Put quotes around a name that holds spaces"
            )

    def _number(self, token: str) -> float:
        try:
            return float(token.strip("'\""))
        except ValueError:
            raise ValueError(f"{quoted(token)} in {quoted(self.name)} is not a number") from None

    def _code(self, token: str) -> int:
        value = _unquoted(token)
        if self.kind == "nominal" and value not in self.codes:
            raise ValueError(
                f"{quoted(value)} is not declared for {quoted(self.name)}, which has "
                f"{listed(self.codes)}. A missing value is written ?"
            )
        return self.codes.setdefault(value, len(self.codes))

    def column(self, stored: np.ndarray) -> Values:
        if self.kind == "numeric":
            return stored
        labels: list = list(self.codes)
        if self.kind == "nominal":
            # Numbers sort as numbers, unless that would merge two values such as 1.1 and 1.10.
            numbers = [None if unit_of(x) else parse_number(x, ".", grouped=False) for x in labels]
            values = [x if n is None else n for x, n in zip(labels, numbers, strict=True)]
            labels = values if len(set(values)) == len(labels) else labels
        codes = np.nan_to_num(stored, nan=-1).astype(int)
        column = pd.Categorical.from_codes(codes, pd.Index(labels, dtype=object))
        return parse_column(pd.Series(column), None) if self.kind == "string" else column


def is_arff(file: TextFile) -> bool:
    """Whether a file is in Weka's ARFF format."""
    starts = (line.lstrip().lower() for line in file.head())
    return file.suffix == ".arff" or any(line.startswith("@relation") for line in starts)


def read(file: TextFile) -> Table:
    """Reads an ARFF file. Its nominal attributes are categories, even if they look like numbers."""
    attributes: list[_Attribute] = []
    cells, lines, is_data = array("d"), [], False
    with file.open() as stream:
        for line, tokens in _lines(stream):
            try:
                if "'" in tokens or '"' in tokens:
                    raise ValueError("a quote is never closed")
                if is_data:
                    cells.extend(_row(tokens, attributes))
                    lines.append(line)
                elif (keyword := tokens[0].lower()) == "@attribute" and len(tokens) > 2:
                    attributes.append(_Attribute(*tokens[1:]))
                elif keyword == "@data" and attributes:
                    is_data = True
                elif keyword != "@relation":
                    raise ValueError(
                        f"{quoted(' '.join(tokens))} has no place in an ARFF header, which is "
                        "@relation, then lines of @attribute NAME TYPE, then @data"
                    )
            except ValueError as error:
                raise ValueError(f"{file.path}, line {line}: {error}.") from None

    *stored, weights = np.frombuffer(cells).reshape(-1, len(attributes) + 1).T
    names = [attribute.name for attribute in attributes]
    columns = [each.column(values) for each, values in zip(attributes, stored, strict=True)]
    nominal = frozenset(i for i, each in enumerate(attributes) if each.kind == "nominal")
    unfit = {i: "holds dates" for i, each in enumerate(attributes) if each.kind == "date"}
    if len(np.unique(weights)) > 1:
        unfit[len(names)] = "holds the rows' weights, such as {2}, which sgdjax cannot use"
        names, columns = [*names, WEIGHT_COLUMN], [*columns, weights]
    return Table(str(file.path), names, columns, np.array(lines), "line", nominal, unfit)


def _lines(stream: TextIO) -> Iterator[tuple[int, list[str]]]:
    """The number and tokens of each line that holds more than a comment."""
    for number, line in enumerate(stream, 1):
        tokens = _TOKEN.findall(line)
        if tokens and tokens[-1].startswith("%"):
            tokens.pop()
        if tokens:
            yield number, tokens


def _row(tokens: list[str], attributes: list[_Attribute]) -> list[float]:
    """A row's values, and then its weight."""
    if tokens[0] == "{":
        raise ValueError("this is sparse ARFF, which is not read. Save it as LIBSVM")
    weight = 1.0
    if tokens[-3::2] == ["{", "}"]:
        tokens, weight = tokens[:-3], _Attribute(WEIGHT_COLUMN, "numeric").parse(tokens[-2])
    if len(tokens) != len(attributes):
        raise ValueError(
            f"the row has {counted(len(tokens), 'value')} for "
            f"{counted(len(attributes), 'attribute')}. Write ? for each missing value, and put "
            "quotes around values that hold spaces, commas or %"
        )
    pairs = zip(attributes, tokens, strict=True)
    return [*[nan if token == "?" else each.parse(token) for each, token in pairs], weight]


def _unquoted(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
