import gzip

import pytest

import sgdjax as sj
from tests.support.files import loaded

TABLE = "größe,y\n1,2\n3,4\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty", b"", "is empty"),
        ("blank.csv", b"\n  \n", "is empty"),
        ("plain.gz", b"1 1:1\n", "damaged or misnamed"),
        ("plain.bz2", b"1 1:1\n", "damaged or misnamed"),
        ("plain.xz", b"1 1:1\n", "damaged or misnamed"),
        ("cut.gz", gzip.compress(b"1 1:1\n" * 9000, mtime=0)[:-9], "damaged"),
        ("cut.csv.gz", gzip.compress(b"1,2\n" * 9000, mtime=0)[:-9], "damaged"),
        ("late", b"1 1:1\n" * 9000 + b"# \xfc\n", "--encoding"),
        ("late.csv", b"1,2\n" * 9000 + b"\xfc,2\n", "--encoding"),
        ("book.xlsx", b"PK\x03\x04\x14\x00\xff\x9c", "Save a workbook as CSV"),
        ("text.parquet", b"a,b\n1,2\n", "as Parquet"),
        ("text.npz", b"a,b\n1,2\n", r"as \.npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        loaded(tmp_path, content, name)


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(ValueError, match="a9a: No such file"):
        sj.datasets.load(tmp_path / "a9a")
    with pytest.raises(ValueError, match="is a folder"):
        sj.datasets.load(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    with pytest.raises(ValueError, match=r"not UTF-8 text.*--encoding"):
        loaded(tmp_path, TABLE.encode(encoding))
    assert loaded(tmp_path, TABLE.encode(encoding), encoding=encoding).feature_names == ("größe",)


def test_naming_utf8_still_allows_a_byte_order_mark(tmp_path):
    assert loaded(tmp_path, "\ufeff" + TABLE, encoding="UTF8").feature_names == ("größe",)
