import gzip

import numpy as np
import pandas as pd
import pytest

import sgdjax as sj
from tests.support.files import loaded

CLEAN = "size,mass,kind\n1.5,1200.25,b\n-2,30,a\n4,5.5,b\n0.25,7,a\n"
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
X = [[1.5, 1200.25], [-2, 30], [4, 5.5], [0.25, 7]]

FORMS = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned with spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators but for the header": "size,mass,kind\n" + BODY.replace("\n", ",\n"),
    "title": "Samples, as of May\n\n" + CLEAN,
    "padded title": "Samples;;\nRows:;4;\n;;\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "group names": "Body,,\n" + CLEAN,
    "units": "size,mass,kind\ncm,kg,\n" + BODY,
    "NumPy's header": "# " + CLEAN,
    "NumPy's header and spaces": "# " + CLEAN.replace(",", " "),
    "pandas' index": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.split())),
    "pandas' index, saved twice": ",Unnamed: 0,size,mass,kind\n"
    + "".join(f"{i},{i},{row}\n" for i, row in enumerate(BODY.split())),
    "R's row numbers": '"size" "mass" "kind"\n'
    + "".join(f'"{n}" {r}\n' for n, r in zip("8352", BODY.split(), strict=True)).replace(",", " "),
    "R's row names": "size,mass,kind\n"
    + "".join(f"{name},{row}\n" for name, row in zip("wxyz", BODY.split(), strict=True)),
    "single quotes": "".join("'" + row.replace(",", "','") + "'\n" for row in CLEAN.split()),
    "spaces, then a tab": "".join("{}  {}\t{}\n".format(*r.split(",")) for r in CLEAN.split()),
    "a repeated header": CLEAN.replace("4,", "size,mass,kind\n4,"),
    "remarks below": CLEAN + "\nSource: a survey\n* In grams,,\n",
    "totals": CLEAN + "Total,1242.75,\n",
    "totals and means": CLEAN + "\n3.75,1242.75,Sum\n0.94,310.7,Mean\n",
    "totals with no label": CLEAN + "3.75,1242.75,\n",
    "ARFF": "% Weka\n@RELATION r\n@attribute size real\n@attribute 'mass' numeric\n"
    "@attribute kind {b,a}\n@data\n" + BODY,
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "spaces around values": CLEAN.replace(",b", " , b "),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_result(tmp_path, text):
    data = loaded(tmp_path, text)
    assert data.X.tolist() == X and data.y.tolist() == [1, 0, 1, 0]
    assert (data.feature_names, data.classes) == (("size", "mass"), ("a", "b"))
    assert data.is_table and data.target_name == "kind"


def test_other_containers_give_the_clean_result(tmp_path):
    frame = pd.DataFrame(X, columns=["size", "mass"], index=[9, 3, 3, 1]).assign(kind=[*"baba"])
    frame.to_parquet(tmp_path / "data.parquet")
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress(GERMAN.encode()))
    frame.to_excel(tmp_path / "data.xlsx", startrow=2, startcol=3, index=False)
    features = frame[["size", "mass"]]
    for source in [
        *tmp_path.iterdir(),
        frame,
        frame.convert_dtypes(),
        frame.astype(object),
        frame.astype({"kind": "category"}),
        (features, frame.kind),
        (features, [*"baba"]),
    ]:
        data = sj.datasets.load(source)
        assert data.X.tolist() == X and data.y.tolist() == [1, 0, 1, 0]
        assert data.feature_names == ("size", "mass") and data.is_table
        data.X[:] = 0
    assert frame[["size", "mass"]].to_numpy().tolist() == X


def random_table(random):
    """Rows of cells, with the features and targets that they stand for."""
    size = random.integers(12, 30)
    columns, blocks = [], []
    for kind in random.choice(["real", "whole", "text"], random.integers(2, 6)):
        if kind == "text":
            codes = random.permutation(np.arange(size) % 3)
            columns.append(np.array(["high", "low, or none", "not sure"])[codes].tolist())
            blocks.append(np.eye(3)[codes])
        else:
            numbers = random.integers(-9000, 9000, size) / (100 if kind == "real" else 1)
            columns.append(numbers.tolist())
            blocks.append(numbers[:, None])
    y = blocks[-1].argmax(axis=1) if kind == "text" else blocks[-1][:, 0]
    return list(zip(*columns, strict=True)), np.hstack(blocks[:-1]), y


def saved_at_random(rows, random):
    separator, decimal = random.choice([",.", ";,", ";.", "\t.", "\t,", ",,", "|."])
    width, quote_all = len(rows[0]), random.random() < 0.2

    def line(row):
        texts = [c if isinstance(c, str) else f"{c:g}".replace(".", decimal) for c in row]
        return separator.join(f'"{t}"' if quote_all or separator in t else t for t in texts)

    lines = [line(row) for row in rows]
    if random.random() < 0.3:
        lines.insert(random.integers(len(lines)), random.choice(["", separator * (width - 1)]))
    if random.random() < 0.7:
        lines.insert(0, line([f"Value {index} (m, s)" for index in range(width)]))
    if random.random() < 0.4:
        padding = separator * (width - 1) * random.integers(2)
        lines[:0] = ["Survey 2024" + padding, padding][: random.integers(1, 3)]
    return random.choice(["\n", "\r\n"]).join(lines)


def test_random_tables_saved_in_random_ways(tmp_path):
    for seed in range(150):
        random = np.random.default_rng(seed)
        rows, X, y = random_table(random)
        text = saved_at_random(rows, random)
        data = loaded(tmp_path, text)
        assert np.array_equal(data.X, X) and np.array_equal(data.y, y), text


@pytest.mark.parametrize(
    ("text", "message", "options", "first_row"),
    [
        ("a;y\n1.250;0\n3.500;1\n", "line 2: '1.250' could", {"decimal": "."}, [1.25]),
        ("a;y\n1.250;0\n3.500;1\n", "--decimal", {"decimal": ","}, [1250]),
        ('a,y\n"1,250",0\n7,1\n', "--decimal", {"decimal": "."}, [1250]),
        ("400,410,kind\n1,2,a\n3,4,a\n", "line 1: .*--header", {"header": True}, [1, 2]),
        ("400,410,kind\n1,2,a\n3,4,a\n", "--no-header", {"header": False}, [400, 410]),
        ("0,1,2\n5,6,7\n8,9,1\n", "--header", {"header": True}, [5, 6]),
        ("2019,2021,2024\n5,6,7\n", "--header", {"header": True}, [5, 6]),
        ("450,520,700\n" + "5,6,7\n8,9,1\n" * 2, "--header", {"header": True}, [5, 6]),
        ("10,20,30\n" + "15,16,37\n8,29,21\n" * 3, "--header", {"header": True}, [15, 16]),
        ("3,1,7\n" + "2.5,0.5,6.5\n4.5,1.5,8.5\n" * 3, "--header", {"header": False}, [3, 1]),
        ("words\n" * 30 + "1 2\n3 4\n", "--skip-rows", {"skip_rows": 30}, [1]),
        ("a:y\n1:2\n3:4\n", "--separator", {"separator": ":"}, [1]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(
    tmp_path, text, message, options, first_row
):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, text)
    assert loaded(tmp_path, text, **options).X[0].tolist() == first_row


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n1,2,a,9\n", "line 7: the row has more than the table's 3 fields"),
        ("Title\n" + CLEAN + BODY * 300 + "1,2,a,9\n", "line 1207: the row has more"),
        (CLEAN + '1,2,"a\n3,4,b\n', "line 6: a quote is never closed"),
        (CLEAN + "Total,9999,\n", "line 6: 'Total' marks a row of totals"),
        ("a,y\n7,5,0\n3,5,1\n", "3 fields, but the header on line 1 has 2 names. Name every"),
        (CLEAN.replace(",", " ") + "8 a\n", "line 6: the row has fewer.*Write NA"),
        (GERMAN + "1.5;2;a\n", "line 6: '1.5' in column 'size' has a decimal or thousands mark"),
        ("a;y\n" + "1;2\n" * 3000 + "1.250;2\n", "line 3002: '1.250'.*--decimal"),
        ("size,mass,kind\n", "a header but no rows"),
        ("size\n1\n2\n", "two or more columns"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_broken_table_names_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, text)


def test_a_first_row_with_gaps_is_no_title(tmp_path):
    data = loaded(tmp_path, "b,,\nb,1,5\na,3,7\na,5,9\n", target=0, missing="fill")
    assert data.X.tolist() == [[3, 7], [1, 5], [3, 7], [5, 9]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("title", ["Title", '"Open quote'])
def test_skipped_lines_never_shift_the_data(tmp_path, end, title):
    text = f"{title}\na,b,y\n,2,0\n5,4,1\n".replace("\n", end)
    assert loaded(tmp_path, text, skip_rows=1, missing="fill").X.tolist() == [[5, 2], [5, 4]]
    with pytest.raises(ValueError, match="line 3005: the row has more"):
        loaded(tmp_path, text + f"1,2,3{end}" * 3000 + "1,2,3,4", skip_rows=1)


def test_a_late_row_typed_with_spaces(tmp_path):
    data = loaded(tmp_path, CLEAN + BODY * 300 + '  \n 8, 9, "a"\n')
    assert data.X[-1].tolist() == [8, 9] and data.classes == ("a", "b")


def test_details_apart_from_a_narrow_table_are_no_header(tmp_path):
    assert loaded(tmp_path, "Author,Ada\n\nlabel,size\n0,5\n1,7\n").X.tolist() == [[5], [7]]


def test_times_of_day_do_not_make_a_table_libsvm(tmp_path):
    assert loaded(tmp_path, "1\t12:30\t5\n2\t13:30\t6\n", "a.tsv", drop=1).y.tolist() == [5, 6]


def test_notes_say_what_was_decided(tmp_path):
    notes = " ".join(loaded(tmp_path, "[red]Title\x1b\n" + GERMAN).notes)
    for decision in [r"'[red]Title\x1b'", "';' and a decimal comma", "column 'kind'", "'a', 'b'"]:
        assert decision in notes
    assert "no header" in loaded(tmp_path, BODY).notes[0]


@pytest.mark.parametrize("names", [[0, 1, 2], [0, 1, "label"], [2019, 2020, 2021]])
@pytest.mark.parametrize("index", [range(4), range(1, 5)])
def test_pandas_defaults_with_numbers_for_names(tmp_path, names, index):
    frame = pd.DataFrame(np.column_stack([X, [1, 0, 1, 0]]), index, names)
    data = loaded(tmp_path, frame.to_csv())
    assert data.X.tolist() == X and data.y.tolist() == [1, 0, 1, 0]
    assert loaded(tmp_path, frame.to_csv(), target=names[0]).y.tolist() == [row[0] for row in X]


@pytest.mark.parametrize("word", ["average", "total", "Mean"])
def test_a_last_row_is_no_total_for_its_label_alone(tmp_path, word):
    data = loaded(tmp_path, f"a,b,y\n4,good,0\n9,bad,1\n2,good,1\n8,bad,1\n7,{word},1\n")
    assert data.X[:, 0].tolist() == [4, 9, 2, 8, 7]
