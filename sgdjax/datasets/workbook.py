"""Excel workbooks, whose cells openpyxl reads with their types."""

from contextlib import closing
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdjax.datasets.cells import clean
from sgdjax.datasets.files import open_binary, reading
from sgdjax.datasets.layout import Row, find_decimal, find_layout
from sgdjax.datasets.messages import listed, quoted
from sgdjax.datasets.tables import Table, only_examples, parse_column

_ROWS_FOR_LAYOUT = 100


def read(
    path: Path, decimal: str | None = None, header: bool | None = None, skip_rows: int = 0
) -> Table:
    """Reads the visible sheet with the most filled cells. `decimal` is for text cells only."""
    with reading(path, "an Excel workbook", extra="excel"):
        sheets = _visible_sheets(path, data_only=False)
        name = max(sheets, key=lambda name: pd.notna(_values(sheets[name])).sum())
        cells = _values(sheets[name])
        is_used = pd.notna(cells).any(axis=0)
        is_uncalculated = _put_results_for_formulas(cells, sheets[name], path, name)

    texts = (["" if cell is None else clean(cell) for cell in row] for row in cells[:, is_used])
    every_row = (Row(number, row) for number, row in enumerate(texts, 1) if number > skip_rows)
    rows = list(islice((row for row in every_row if row.filled), _ROWS_FOR_LAYOUT))
    layout = find_layout(path, "row", rows, header)
    start = max(layout.start, skip_rows)
    body = cells[start:, is_used]
    text_cells = (
        Row(number, [clean(cell) for cell in row if isinstance(cell, str)])
        for number, row in enumerate(body, start + 1)
    )
    decimal = decimal or find_decimal(path, "row", text_cells)

    notes = layout.notes
    if len(sheets) > 1:
        notes = (f"Read {quoted(name)}, the largest of the sheets {listed(sheets)}.", *notes)
    columns = [parse_column(pd.Series(column, dtype=object), decimal) for column in body.T]
    places = np.arange(start, len(cells)) + 1
    table = only_examples(Table(str(path), layout.names, columns, places, notes=notes))
    unfit = {}
    for position, column in enumerate(np.flatnonzero(is_used)):
        if len(bad := table.places[is_uncalculated[table.places - 1, column]]):
            unfit[position] = (
                f"holds formulas with no stored results, as in cell "
                f"{sheets[name][bad[0] - 1][column].coordinate}. Open the workbook in a "
                "spreadsheet program, and save the results as values"
            )
    return replace(table, unfit=unfit).without_empty_last_columns()


def _visible_sheets(path: Path, *, data_only: bool) -> dict[str, list[Any]]:
    """Each sheet's rows of cells, which hold formulas or, with `data_only`, their results."""
    from openpyxl import load_workbook

    with (
        open_binary(path) as stream,
        closing(load_workbook(stream, read_only=True, data_only=data_only)) as book,
    ):
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs store a wrong size.
        return {sheet.title: list(sheet.rows) for sheet in sheets}


def _values(rows: list[Any]) -> np.ndarray:
    """The cells' values as a matrix, with None for an empty cell."""
    values = ([None if cell.value == "" else cell.value for cell in row] for row in rows)
    return np.array(list(zip_longest(*values)), object, ndmin=2).T


def _put_results_for_formulas(
    cells: np.ndarray, rows: list[Any], path: Path, name: str
) -> np.ndarray:
    """Replaces the formulas in `cells` by their stored results, and marks those that have none."""
    is_uncalculated = np.zeros(cells.shape, bool)
    formulas = [(c.row - 1, c.column - 1) for row in rows for c in row if c.data_type == "f"]
    if not formulas:
        return is_uncalculated
    stored = _visible_sheets(path, data_only=True)[name]
    results = {(row, column): stored[row][column] for row, column in formulas}
    # Libraries that write formulas calculate none. They store nothing or, like XlsxWriter, 0.
    is_calculated = any(cell.value or cell.data_type != "n" for cell in results.values())
    for place, cell in results.items():
        cells[place] = cell.value if is_calculated else None
        is_uncalculated[place] = cells[place] is None and cell.data_type == "n"
    return is_uncalculated
