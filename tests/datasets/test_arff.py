import pytest

from tests.support.files import loaded

HEADER = "@relation r\n@attribute a real\n@attribute c {u,'v w'}\n@data\n"
CLEAN = HEADER + "1.5,u\n2,'v w'\n"

FORMS = {
    "comments at the end of lines": CLEAN.replace("\n", " % it's, a remark\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "  "),
    "double quotes": CLEAN.replace("'", '"'),
    "both quotes": HEADER + "'1.5',\"u\"\n2 , 'v w'\n",
    "a backslash": HEADER + "1.5,u\n2,'v\\ w'\n",
    "equal weights": HEADER + "1.5,u,{2}\n2,'v w', { 2.0 }\n",
    "capitals and indents": CLEAN.replace("@attribute", "\n  @ATTRIBUTE\t").replace(" {", "{"),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_result(tmp_path, text):
    data = loaded(tmp_path, text, "data.arff")
    assert data.X.tolist() == [[1.5], [2]] and data.y.tolist() == [0, 1]
    assert (data.feature_names, data.classes) == (("a",), ("u", "v w"))


def test_arff_declares_its_categories(tmp_path):
    text = "@relation r\n@attribute a {1,2}\n@attribute b real\n@attribute c {u,'v, é'}\n@data\n"
    data = loaded(
        tmp_path, text + "1,?,u\n% Remark\n?, 3, 'v, é'\n2,5,u\n", "data.arff", missing="fill"
    )
    assert data.feature_names == ("a=1", "a=2", "a=(missing)", "b")
    assert data.classes == ("u", "v, é")
    assert data.X.tolist() == [[1, 0, 0, 4], [0, 0, 1, 3], [0, 1, 0, 5]]


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["1.1", "1.10"], ("1.1", "1.10")),
        (["2", "10"], ("2", "10")),
        (["NA", "None", "null"], ("NA", "None", "null")),
        (["'5%'", "'?'", r"'it\'s'"], ("5%", "?", "it's")),
        (["Yes", "yes", "yes."], ("Yes", "yes", "yes.")),
    ],
)
def test_declared_values_are_neither_merged_nor_missing(tmp_path, values, classes):
    text = HEADER.replace("u,'v w'", ",".join(values)) + "".join(f"1,{x}\n" for x in values)
    data = loaded(tmp_path, text, "data.arff")
    assert data.classes == classes and data.y.tolist() == list(range(len(values)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "% Remark\n\n3,U\n", "line 9: 'U' is not declared for 'c', which has 'u', 'v w'"),
        (CLEAN + "NA,u\n", "line 7: 'NA' in 'a' is not a number"),
        (CLEAN + "?,u\n", "line 7: a value is missing"),
        (CLEAN + ",u\n", "line 7: the row has 1 value for 2 attributes"),
        (CLEAN + "3,v w\n", "line 7: the row has 3 values.*put quotes"),
        (CLEAN + "3,'v w\n", "line 7: a quote is never closed"),
        (CLEAN.replace("a real", "a b real"), "line 2: 'a' must be numeric, string, date or"),
        (CLEAN.replace("@data\n", ""), "line 4: '1.5 u' has no place in an ARFF header"),
        (HEADER, "has no rows of data"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_broken_file_names_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, text, "data.arff")


def test_dates_strings_and_weights(tmp_path):
    text = (
        "@relation r\n@attribute seen date\n@attribute year DATE 'yyyy'\n@attribute home string\n"
        "@attribute c {u,v}\n@data\n2024-01-31T09:30:00,2023,sea,u,{2}\n?,2024,'dry land',v\n"
    )
    with pytest.raises(ValueError, match=r"(?s)weights.*--drop seen --drop year --drop row_weight"):
        loaded(tmp_path, text, "data.arff")
    data = loaded(tmp_path, text, "data.arff", drop="seen,row_weight", categorical="year")
    assert data.feature_names == ("year=2023", "year=2024", "home=dry land", "home=sea")
    assert data.X.tolist() == [[1, 0, 0, 1], [0, 1, 1, 0]] and data.classes == ("u", "v")
