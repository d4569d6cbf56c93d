import bz2
import gzip
import lzma

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import sgdjax as sj
from tests.support.files import loaded, saved

CLEAN = "+1 1:0.5 3:-2\n-1\n-1 2:4\n"
X = [[0.5, 0, -2], [0, 0, 0], [0, 4, 0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean", CLEAN),
        ("misnamed.csv", CLEAN),
        ("crlf", CLEAN.replace("\n", "\r\n")),
        ("cr", CLEAN.replace("\n", "\r")),
        ("bom", "\ufeff" + CLEAN),
        ("tabs", CLEAN.replace(" ", "\t")),
        ("comments", "# für\n\n" + CLEAN.replace("\n", " # 9:9\n")),
        ("qid", "1 qid:7 1:5e-1 3:-2\n-1 qid:7\n-1 qid:8 2:4"),
        ("unsorted", "1 qid:7 3:-2 1:0.5 # 2:1\n\n-1\n-1 2:4\n"),
        ("from_zero", "1 0:0.5 2:-2\n-1\n-1 1:4\n"),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.BZ2", bz2.compress(CLEAN.encode())),
        ("a.txt.xz", lzma.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_every_form_gives_the_clean_result(tmp_path, name, text):
    data = loaded(tmp_path, text, name)
    assert data.X.tolist() == X and data.y.tolist() == [1, -1, -1]
    assert data.X.dtype == data.y.dtype == np.float64
    assert data.feature_names == ("x1", "x2", "x3") and not data.is_table


def test_reads_back_what_scikit_learn_writes(tmp_path):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(50, 9)) * (random.random((50, 9)) < 0.4), random.normal(size=50)
    dump_svmlight_file(X, y, str(tmp_path / "data"))
    data = sj.datasets.load(tmp_path / "data")
    np.testing.assert_allclose(data.X, X, rtol=1e-15)
    np.testing.assert_allclose(data.y, y, rtol=1e-15)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2:x", "'2:x' is not an index and a number"),
        ("1 2:0,5", "'2:0,5' is not an index and a number"),
        ("1 2", "'2' is not an index and a number"),
        ("1 -2:1", "'-2:1' is not an index and a number"),
        ("cat 2:1", "the label 'cat' is not a number"),
        ("2:1 3:1", "has no label"),
        ("1 2:1 5:1 2:1", "index 2 occurs twice"),
        ("1,2 2:1", "multi-label"),
        (f"1 {2**31}:1", r"past the limit of 2\^31"),
        (f"1 {2**70}:1", r"past the limit of 2\^31"),
        ("1 2:nan", "NaN or infinite"),
        ("inf 2:1", "NaN or infinite"),
    ],
)
def test_a_broken_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"data, line 5: .*{cause}"):
        loaded(tmp_path, f"# comment\n1 1:1\n\n-1\n{line}\n1 1:1\n", "data")


def test_only_large_and_sparse_data_stays_sparse(tmp_path):
    assert isinstance(loaded(tmp_path, "1 1:1\n2 100000:1\n", "small").X, np.ndarray)
    wide = loaded(tmp_path, f"1 1:1\n2 {2**31 - 1}:3\n", "wide").X
    assert isinstance(wide, sparse.csr_array) and wide.shape == (2, 2**31 - 1)
    assert wide[1, 2**31 - 2] == 3


def test_n_features_widens_but_never_cuts(tmp_path):
    assert loaded(tmp_path, CLEAN, "data", n_features=5).X.tolist() == [[*r, 0, 0] for r in X]
    with pytest.raises(ValueError, match=r"n_features=2 .* has 3 features"):
        loaded(tmp_path, CLEAN, "data", n_features=2)


@pytest.mark.parametrize(
    ("train", "test", "X", "test_X"),
    [
        ("1 1:5", "1 3:7", [5, 0, 0], [0, 0, 7]),
        ("1 0:5", "1 1:7", [5, 0], [0, 7]),
        ("1 1:5", "1 0:7", [0, 5], [7, 0]),
    ],
)
def test_a_held_out_file_shares_width_and_index_base(tmp_path, train, test, X, test_X):
    data = loaded(tmp_path, train, "train", test=saved(tmp_path, test, "test"))
    assert data.X.tolist() == [X] and data.test.X.tolist() == [test_X]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1:1 2:1\n2:3\n", "has no label"), ("1, 1:1, 2:1\n-1, 2:3\n", "label '1,'")],
)
def test_misshapen_rows_are_not_read_as_a_table(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        loaded(tmp_path, text, "data")
