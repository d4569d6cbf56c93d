"""Opening files, with one message for each way in which that fails."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

from sgdjax._text import printable
from sgdjax.datasets.messages import listed, option

# Formats that are not read, so that a refusal can name them.
_OTHER_FORMATS = {
    suffix: name
    for name, suffixes in {
        "an old Excel workbook": ".xls .xlsb",
        "a spreadsheet": ".ods .numbers",
        "JSON": ".json .jsonl .ndjson",
        "a pickle": ".pkl .pickle .joblib .pt",
        "HDF5 or netCDF": ".h5 .hdf5 .nc",
        "an Arrow file": ".feather .arrow",
        "R's own format": ".rds .rda .rdata",
        "a Stata, SPSS or SAS file": ".dta .sav .sas7bdat",
        "an archive": ".tar .tgz .7z .rar .zst",
    }.items()
    for suffix in suffixes.split()
}


def existing(name: Any) -> Path:
    """The path of a file that is there and holds something."""
    path = Path(name).expanduser()
    try:
        size = path.stat().st_size
    except OSError as error:
        raise ValueError(f"Cannot open {name}: {error.strerror}.") from None
    if not path.is_file():
        raise ValueError(f"{name} is a {'folder' if path.is_dir() else 'stream'}; name a file.")
    if size == 0:
        raise ValueError(f"{name} is empty.")
    return path


@contextmanager
def reading(path: Path, kind: str, extra: str | None = None) -> Iterator[None]:
    """Turns a library's failure to read a file into a message. `extra` installs that library."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # On a damaged file, the libraries raise errors of many types.
        if extra and isinstance(error, ImportError):
            raise ValueError(f"To read {path}, run: pip install 'sgdjax[{extra}]'") from None
        cause = printable(str(error)[:300]).rstrip(".") or "it is incomplete"
        if "allow_pickle" in str(error):
            cause = "it holds Python objects, which could run code; save plain arrays"
        raise ValueError(f"Cannot read {path} as {kind}: {cause}.") from None


def _zipped(path: Path) -> str:
    """The name of the one file in a zip archive, apart from hidden files such as macOS adds."""
    with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)\.[^/]*$|/$", name)]
    if len(names) != 1:
        raise ValueError(f"{path} holds {listed(names) or 'nothing'}. Unpack it and name one file.")
    return names[0]


@contextmanager
def _open_zip(path: Path, mode: str) -> Iterator[IO[bytes]]:
    name = _zipped(path)
    with zipfile.ZipFile(path) as archive:
        with reading(path, "a zip archive"):
            member = archive.open(name)
        with member:
            yield member


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def inner_suffix(path: Path) -> str:
    """The suffix of the file or, if it is compressed, of the file inside."""
    outer = path.suffix.lower()
    if outer not in _OPENERS:
        return outer
    return Path(_zipped(path) if outer == ".zip" else path.stem).suffix.lower()


def open_binary(path: Path) -> IO[bytes]:
    """The file's bytes. A compressed file is unpacked first, since binary readers jump about."""
    if not (opener := _OPENERS.get(path.suffix.lower())):
        return path.open("rb")
    with opener(path, "rb") as stream:
        return io.BytesIO(stream.read())


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed.

    Attributes:
        path: The file.
        encoding: Its encoding, if that is not UTF-8.
    """

    path: Path
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{option('encoding', self.encoding)} is not known.") from None
        if self.suffix in (".json", ".jsonl", ".ndjson", ".tar"):  # They would pass for text.
            raise self.not_text()

    @property
    def is_plain(self) -> bool:
        """Whether the bytes at `path` are the text itself."""
        return self.path.suffix.lower() not in _OPENERS

    @property
    def suffix(self) -> str:
        """The suffix of the file or, if it is compressed, of the file inside."""
        return inner_suffix(self.path)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text as a stream, with every kind of line ending as a newline."""
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        encoding = codecs.lookup(self.encoding or "utf-8").name
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding  # Allows a byte-order mark.
        try:
            with opener(self.path, "rb") as raw, io.TextIOWrapper(raw, encoding) as stream:
                yield stream
        except UnicodeError:
            raise self.not_text() from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or misnamed ({error})"
            raise ValueError(f"Cannot read {self.path}: {cause}.") from None

    def head(self, skip: int = 0) -> list[str]:
        """The first lines after `skip`: enough to tell the format, and quick to look through."""
        with self.open() as stream:
            lines = list(islice(stream, skip, skip + 40))
            lines += stream.readlines(4096)
        text = "".join(lines)
        if 10 * text.count("\0") > len(text):
            raise self.not_text()
        if not text.strip():
            raise ValueError(f"{self.path} is empty{f' after line {skip}' if skip else ''}.")
        return lines

    def not_text(self) -> ValueError:
        """The error for a file that is no table or LIBSVM text in this encoding."""
        if kind := _OTHER_FORMATS.get(self.suffix):
            fix = "Unpack it" if kind == "an archive" else "Save it as CSV, .xlsx or Parquet"
            return ValueError(f"{self.path} is {kind}, which sgdjax does not read. {fix}.")
        return ValueError(
            f"{self.path} is not {self.encoding or 'UTF-8'} text. If it is text, name its "
            f"encoding, such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}. "
            "Other data must end in .xlsx, .parquet, .npy, .npz or .mat, and a compressed file in "
            f"{', '.join(_OPENERS)}."
        )
