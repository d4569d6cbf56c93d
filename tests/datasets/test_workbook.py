import re
import zipfile

import pandas as pd
import pytest
from openpyxl import Workbook

import sgdjax as sj


def saved(folder, *sheets, hidden=()):
    book = Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet {index}")
        sheet.sheet_state = "hidden" if index in hidden else "visible"
        for row in rows:
            sheet.append(row)
    del book["Sheet"]
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def store_results(path, results):
    """Gives the formulas their results, as a spreadsheet program does when it saves."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    remaining = iter(results)

    def stored(match):
        result = next(remaining)
        kind = "str" if result == "" else "n"
        return f' t="{kind}">{match[1]}<v>{result}</v>'

    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, re.sub(r">(<f>.*?</f>)<v ?(/>|></v>)", stored, text))


def test_a_workbook_names_its_sheet_and_rows(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["None"]}).to_excel(book, sheet_name="Notes")
        frame = pd.DataFrame({"a": [1.25, None, 3.125], "y": [True, False, True]})
        frame.to_excel(book, sheet_name="Data", startrow=2)
    with pytest.raises(ValueError, match="row 5: a value is missing"):
        sj.datasets.load(path)
    data = sj.datasets.load(path, missing="drop")
    assert data.X.tolist() == [[1.25], [3.125]] and "Read 'Data'" in data.notes[0]


def test_a_workbook_with_numbers_stored_as_text(tmp_path):
    frame = pd.DataFrame({"a": [1.125, 2.5], "y": ["0,5", "1.000,25"]})
    frame.to_excel(path := tmp_path / "book.xlsx", index=False)
    data = sj.datasets.load(path, decimal=",")
    assert data.X.tolist() == [[1.125], [2.5]] and data.y.tolist() == [0.5, 1000.25]


@pytest.mark.parametrize("decimal", [None, ","])
def test_number_cells_are_never_parsed_again(tmp_path, decimal):
    path = saved(tmp_path, [["a", "y"], [1.234, "2,5"], [3.141, 1.125], ["0,5", "1.000,5"]])
    data = sj.datasets.load(path, decimal=decimal)
    assert data.X.tolist() == [[1.234], [3.141], [0.5]] and data.y.tolist() == [2.5, 1.125, 1000.5]


def test_text_cells_that_fit_either_mark_are_ambiguous(tmp_path):
    path = saved(tmp_path, [["a", "y"], [2.5, "1.250"], [3.5, "7"]])
    with pytest.raises(ValueError, match=r"row 2: '1\.250' could.*--decimal"):
        sj.datasets.load(path)


def test_a_hidden_sheet_is_not_read(tmp_path):
    path = saved(tmp_path, [["a", "y"], [1, 2], [3, 4]], [[5, 6, 7]] * 9, hidden=[1])
    assert sj.datasets.load(path).X.tolist() == [[1], [3]]


FORMULAS = [[row / 2, 7 - row, f"=A{row}*2"] for row in (1, 2, 3)]


@pytest.mark.parametrize("results", [None, [0, 0, 0]])
@pytest.mark.parametrize("options", [{}, {"missing": "fill"}, {"target": -1}, {"target": 0}])
def test_formulas_with_no_results_are_named(tmp_path, results, options):
    path = saved(tmp_path, FORMULAS)
    if results:
        store_results(path, results)
    with pytest.raises(ValueError, match=r"column '2' holds formulas with no stored .* cell C1"):
        sj.datasets.load(path, **options)
    assert sj.datasets.load(path, drop=2).y.tolist() == [6, 5, 4]


def test_formulas_give_their_stored_results(tmp_path):
    store_results(path := saved(tmp_path, FORMULAS), [0, "", 3])
    assert sj.datasets.load(path, missing="drop").y.tolist() == [0, 3]


def test_totals_need_no_stored_results(tmp_path):
    rows = [["kind", "y"], ["a", 2], ["b", 4], ["a", 5], ["Total", "=SUM(B2:B4)"]]
    assert sj.datasets.load(saved(tmp_path, rows)).y.tolist() == [2, 4, 5]


def test_an_empty_workbook(tmp_path):
    with pytest.raises(ValueError, match="Found no table"):
        sj.datasets.load(saved(tmp_path, []))
