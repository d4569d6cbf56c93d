import ast
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sgdjax as sj
from sgdjax.datasets import dataset
from tests.support.files import loaded, saved

ANIMALS = "kind,home,mass,year\ncat,sea,1,7\ndog,land,3,8\ncat,land,8,10\ndog,sea,4,7\n"
GAPS = "mass,home,y\n1,sea,0\nNA,sea,1\n5,?,0\n6,land,\n3,land,1\n"


def column_of(values):
    return pd.DataFrame({"c": values, "z": 1.0, "y": np.arange(len(values)) % 2})


@pytest.mark.parametrize("target", ["kind", " KIND", 0, "0", -4])
def test_text_features_and_a_target_by_name_or_position(tmp_path, target):
    data = loaded(tmp_path, ANIMALS, target=target)
    assert data.feature_names == ("home=land", "home=sea", "mass", "year")
    assert data.X.tolist() == [[0, 1, 1, 7], [1, 0, 3, 8], [1, 0, 8, 10], [0, 1, 4, 7]]
    assert data.y.tolist() == [0, 1, 0, 1] and data.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("header", "target"), [("a,b,c", "c"), ("Label,b,c", "Label"), ("y,b,c", "y"), ("x,y,z", "z")]
)
def test_the_default_target(tmp_path, header, target):
    assert loaded(tmp_path, f"{header}\n1,2,3\n4,5,6\n").target_name == target


@pytest.mark.parametrize("drop", ["home,mass", ["home", 2], ("1", "mass")])
def test_dropping_columns_and_declaring_categories(tmp_path, drop):
    data = loaded(tmp_path, ANIMALS, target="kind", drop=drop, categorical="year")
    assert data.feature_names == ("year=7", "year=8", "year=10")
    assert data.X.argmax(axis=1).tolist() == [0, 1, 2, 0]


def test_missing_values_are_dropped_or_filled_only_on_request(tmp_path):
    with pytest.raises(ValueError, match=r"line 3: .*3 such rows.*--missing drop.*--missing fill"):
        loaded(tmp_path, GAPS)
    assert loaded(tmp_path, GAPS, missing="drop").X.tolist() == [[1, 0, 1], [3, 1, 0]]
    filled = loaded(tmp_path, GAPS, missing="fill")
    assert filled.feature_names == ("mass", "home=land", "home=sea", "home=(missing)")
    assert filled.X.tolist() == [[1, 0, 1, 0], [3, 0, 1, 0], [5, 0, 0, 1], [3, 1, 0, 0]]
    assert "Left out 1 row with a missing target." in filled.notes


def test_a_dash_is_a_gap_among_numbers_but_a_category_among_text(tmp_path):
    data = loaded(tmp_path, "a,b,y\n1,None,+\n-,Some,-\n3,None,-\n", missing="fill")
    assert data.X.tolist() == [[1, 1, 0], [2, 0, 1], [3, 1, 0]] and data.classes == ("+", "-")


def test_truth_values_and_accents_have_one_meaning():
    data = sj.datasets.load(column_of(["TRUE", "false", "True", "FALSE"]))
    assert data.X[:, 0].tolist() == [1, 0, 1, 0]
    data = sj.datasets.load(column_of(["\xe9", "e\u0301", "a", "a"]))
    assert data.feature_names == ("c=a", "c=\xe9", "z")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([f"P{i}" for i in range(20)], "like an id"),
        ([f"P{i % 101}" for i in range(404)], "like an id"),
        ([f"{i % 12} kg" for i in range(48)], "not a plain number"),
        (pd.date_range("2024-01-01", periods=12).repeat(4), "is a date"),
        *(
            ([form.format(1), form.format(2)] * 3, "is a date or time")
            for form in [
                "2024-0{}",
                "{}/31/24",
                "3.{}.2024",
                "{} Jan 2024",
                "May {}, 2024",
                "{}:30",
            ]
        ),
        ([[i] for i in range(12)], "not a plain number"),
        (["1", "2", "about 3", "4"], "not a plain number"),
        (["yes", "no", "Yes", "no"], "only in case"),
    ],
)
def test_doubtful_text_is_expanded_only_on_request(values, cause):
    frame = column_of(values)
    with pytest.raises(ValueError, match=f"column 'c' .*{cause}.*--categorical c"):
        sj.datasets.load(frame)
    assert sj.datasets.load(frame, drop="c").feature_names == ("z",)
    assert sj.datasets.load(frame, categorical="c").X.shape[1] == frame.c.map(str).nunique() + 1


def test_many_categories_stay_sparse(monkeypatch):
    frame = column_of([f"P{i:02}" for i in range(20)])
    monkeypatch.setattr(dataset, "LARGE_ENTRIES", 100)
    X = sj.datasets.load(frame, categorical="c").X
    assert isinstance(X, sparse.csr_array)
    assert np.array_equal(X.toarray(), np.column_stack([np.eye(20), np.ones(20)]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, np.inf], "row 1: 'inf' in column 'c' is infinite"),
        ([None, None], "no values.*--drop c"),
    ],
)
def test_unusable_columns(values, message):
    with pytest.raises(ValueError, match=message):
        sj.datasets.load(column_of(values), missing="fill")


@pytest.mark.parametrize(
    "text", ["YEAR;mass;home;kind\n9;;sea;dog\n9;2,5;air;dog\n", "dog,sea,,9\ndog,air,2.5,9\n"]
)
def test_a_held_out_table_takes_columns_labels_and_means_from_training(tmp_path, text):
    test = saved(tmp_path, text, "test.csv")
    data = loaded(tmp_path, ANIMALS, target="kind", missing="fill", test=test)
    assert data.X.shape == (4, 4) and data.test.feature_names == data.feature_names
    assert data.test.X.tolist() == [[0, 1, 4, 9], [0, 0, 2.5, 9]]
    assert data.test.y.tolist() == [1, 1] and data.test.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind,home,mass,year\nemu,sea,1,7\n", "test.csv, line 2: the held-out label 'emu'"),
        ("kind,home,year\ncat,sea,7\n", "must have the columns.*'mass'"),
        ("kind,home,mass,year\ncat,sea,,7\n", "test.csv has no complete row"),
        ("1 1:2\n", "the same kind of data"),
    ],
)
def test_a_held_out_table_that_does_not_fit(tmp_path, text, message):
    test = saved(tmp_path, text, "test.csv")
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, ANIMALS, target="kind", missing="drop", test=test)


def test_a_held_out_fraction_does_not_leak_into_the_fill():
    frame = column_of([np.nan, *2.0 ** np.arange(19)]).assign(row=np.arange(20))
    data = sj.datasets.load(frame, missing="fill", test=0.3)
    X = np.vstack([data.X, data.test.X])
    assert X[X[:, -1] == 0, 0] == pytest.approx(data.X[data.X[:, -1] > 0, 0].mean())


@pytest.mark.parametrize("values", [["0,5", "1,5"] * 5, ["1.5", "2.5", "about 3", "4"]])
def test_measurements_are_never_offered_as_categories(values):
    with pytest.raises(ValueError, match="column 'c'") as error:
        sj.datasets.load(column_of(values))
    assert "categorical" not in str(error.value)


def test_a_word_that_starts_like_a_month_is_no_date():
    assert sj.datasets.load(column_of(["Marvel 20", "Mayfair 12"] * 3)).X.shape == (6, 3)


@pytest.mark.parametrize("form", ["{}-{}", "{} to {}", "[{}-{})", "({}, {}]"])
def test_ranges_are_categories(form):
    data = sj.datasets.load(column_of([form.format(7 * i, 7 * i + 6) for i in range(14)] * 3))
    assert data.X.shape == (42, 15) and (data.X[:, :14].sum(axis=0) == 3).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("sample", range(12)),
        ("sample", range(1, 13)),
        ("PatientId", range(900, 0, -75)),
        ("Unnamed: 0", [*range(6), *range(6)]),
        ("car", [f"Model {letter}" for letter in "ABCDEFGHIJKL"]),
    ],
)
def test_a_column_that_labels_the_rows_is_left_out_unless_kept(tmp_path, name, values):
    frame = pd.DataFrame({"a": np.arange(12) / 4, name: values, "b": np.arange(12) % 2})
    data = loaded(tmp_path, frame.to_csv(index=False))
    assert data.feature_names == ("a",) and f"Left out column {name!r}" in data.notes[-1]
    if name != "car":
        assert loaded(tmp_path, frame.to_csv(index=False), keep=name).X[:, 1].tolist() == [*values]


@pytest.mark.parametrize(("name", "start"), [("year", 1990), ("x", 0), ("paid", 5)])
def test_a_feature_may_count_up(tmp_path, name, start):
    frame = pd.DataFrame({name: start + np.arange(12), "a": 0.5, "price": np.arange(12)})
    assert loaded(tmp_path, frame.to_csv(index=False)).feature_names == (name, "a")


def test_labels_that_end_in_a_full_stop_match_those_that_do_not(tmp_path):
    test = saved(tmp_path, "|A remark\n7, 0.5, >50K.\n8, 1.5, <=50K.\n9, 1.5, >50K.\n", "test")
    data = loaded(tmp_path, "3, 2.5, <=50K\n5, 1.5, >50K\n4, 0.5, <=50K\n", test=test)
    assert data.classes == ("<=50K", ">50K") and data.test.y.tolist() == [1, 0, 1]
    assert "'>50K.'" in " ".join(data.notes)


def test_an_empty_target_is_called_that(tmp_path):
    empty = "kind,home,mass,year\ncat,sea,1,\ndog,sea,2,\n"
    for text, test in [(empty, None), (ANIMALS, saved(tmp_path, empty, "test.csv"))]:
        with pytest.raises(ValueError, match="the target, column 'year', is empty") as error:
            loaded(tmp_path, text, test=test)
        assert "drop" not in str(error.value)


def test_spacing_and_character_width_make_no_new_category():
    spellings = [
        "a b",
        "a\N{NO-BREAK SPACE}b",
        "a\nb",
        "\N{FULLWIDTH LATIN SMALL LETTER A}  b",
        "c",
        "c\0",
        "\N{ZERO WIDTH SPACE}c",
    ]
    data = sj.datasets.load(column_of(spellings))
    assert data.feature_names == ("c=a b", "c=c", "z")
    assert data.X[:, 0].tolist() == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$3.00", "$1,250.00", "-$4.50", "($2.25)"], [3, 1250, -4.5, -2.25]),
        (["$1,250", "$999", "0", "$-7"], [1250, 999, 0, -7]),
        (["EUR 3", "EUR 4.5", "5", "EUR 3"], [3, 4.5, 5, 3]),
        (["12%", "7.1 %", "-3%", "0"], [0.12, 0.071, -0.03, 0]),
    ],
)
def test_amounts_and_percentages_are_numbers(tmp_path, cells, numbers):
    frame = pd.DataFrame({"a": cells, "y": cells})
    frame.to_excel(tmp_path / "data.xlsx", index=False)
    for source in frame, saved(tmp_path, frame.to_csv(index=False)), tmp_path / "data.xlsx":
        data = sj.datasets.load(source)
        assert data.X[:, 0].tolist() == data.y.tolist() == numbers and data.classes is None


def test_amounts_with_a_decimal_comma_and_percentages_as_names(tmp_path):
    data = loaded(tmp_path, "1.250,50\N{NO-BREAK SPACE}€;2,5 %\n3 €;10 %\n")
    assert data.X.tolist() == [[1250.5], [3]] and data.y.tolist() == [0.025, 0.1]
    assert loaded(tmp_path, "25%,50%,75%\n1,2,3\n4,5,6\n").feature_names == ("25%", "50%")


@pytest.mark.parametrize("cells", [["$3", "€3", "$4"], ["15", "12%", "7%"]])
def test_amounts_in_different_units_are_refused(cells):
    with pytest.raises(ValueError, match=r"row 1: .* or a unit, that does not fit"):
        sj.datasets.load(column_of(cells))


def test_cells_that_are_numbers_ignore_the_decimal_mark():
    frame = column_of([Decimal("1.234"), np.float32(1.125), 3.141, "2,5"])
    assert sj.datasets.load(frame, decimal=",").X[:, 0].tolist() == [1.234, 1.125, 3.141, 2.5]


def test_one_message_names_every_doubtful_column_with_options_to_paste():
    frame = column_of(np.arange(12.0)).assign(
        day=["2024-01-01", "2024-01-02"] * 6,
        remark=[f"Seen by {name}" for name in "ABCDEFGHIJKK"],
        empty=np.nan,
        **{"last seen": pd.date_range("2024-01-01", periods=12)},
    )
    with pytest.raises(ValueError) as error:
        sj.datasets.load(frame, drop="z")
    message = str(error.value)
    assert re.findall("column '(.*?)'", message) == ["day", "remark", "empty", "last seen"]
    assert "--drop z --drop day --drop remark --drop empty --drop 'last seen'" in message
    pasted = ast.literal_eval(re.search(r"drop=(\[.*?\])", message)[1])
    assert sj.datasets.load(frame, drop=pasted).feature_names == ("c",)
