import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import io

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
        ("book.xlsx", b"PK\x03\x04\x14\x00\xff\x9c", "as an Excel workbook"),
        ("book.xls", b"\xd0\xcf\x11\xe0", "an old Excel workbook.*Save it as CSV"),
        ("rows.jsonl", b'{"a":1,"y":2}\n' * 3, "is JSON"),
        ("all.tar.gz", gzip.compress(b"1,2\n" * 3, mtime=0), "an archive"),
        ("text.zip", b"a,b\n1,2\n", "as a zip archive"),
        ("text.mat", b"a,b\n1,2\n", "as a MATLAB file"),
        ("text.npy", b"a,b\n1,2\n", r"as \.npy"),
        ("rows.arff", b"@relation r\n@attribute c {a,b}\n@data\n{0 a}\n", "sparse ARFF"),
        (
            "wide.arff",
            b"@relation r\n@attribute c real\n@data\n1,2\n",
            "line 4: the row has 2 values for 1 attribute",
        ),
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


@pytest.mark.parametrize("text", [TABLE, "2 1:1\n4 1:3\n"])
def test_a_zip_archive_of_one_file(tmp_path, text):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("folder/", "")
        archive.writestr("folder/data.txt", text)
        archive.writestr("__MACOSX/folder/._data.txt", b"\0\5")
    data = sj.datasets.load(path)
    assert data.X.tolist() == [[1], [3]] and data.y.tolist() == [2, 4]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", text)
    with pytest.raises(ValueError, match=r"holds 'folder/data\.txt', 'more\.csv'"):
        sj.datasets.load(path)


SAVERS = {
    "xlsx": lambda path, frame: frame.to_excel(path, index=False),
    "parquet": lambda path, frame: frame.to_parquet(path),
    "npy": lambda path, frame: np.save(path, frame.to_numpy()),
    "npz": lambda path, frame: np.savez(path, X=frame[["a"]], y=frame.y),
    "mat": lambda path, frame: io.savemat(path, {"X": frame[["a"]].values, "y": frame.y.values}),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_binary_file_may_be_compressed_too(tmp_path, suffix):
    SAVERS[suffix](path := tmp_path / f"data.{suffix}", pd.DataFrame({"a": [1, 3], "y": [2, 4]}))
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, path.name)
    packed = gzip.compress(path.read_bytes())
    for data in sj.datasets.load(tmp_path / "data.zip"), loaded(tmp_path, packed, f"a.{suffix}.gz"):
        assert data.X.tolist() == [[1], [3]] and data.y.tolist() == [2, 4]
    with pytest.raises(ValueError, match=rf"Cannot read .*cut\.{suffix}\.gz as"):
        loaded(tmp_path, packed[:-9], f"cut.{suffix}.gz")
