"""Opening files, with one message for each way in which that fails."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from sgdjax.datasets.messages import option

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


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


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed."""

    path: Path
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{option('encoding', self.encoding)} is not known.") from None

    @property
    def is_compressed(self) -> bool:
        """Whether the last suffix is that of a compression."""
        return self.path.suffix.lower() in _OPENERS

    @property
    def suffix(self) -> str:
        """The suffix under that of the compression."""
        return (self.path.with_suffix("") if self.is_compressed else self.path).suffix.lower()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text as a stream, with every kind of line ending as a newline."""
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        encoding = codecs.lookup(self.encoding or "utf-8").name
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding  # Allows a byte-order mark.
        try:
            with opener(self.path, "rt", encoding=encoding) as stream:
                yield stream
        except UnicodeError:
            raise self.not_text() from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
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
        """The error for bytes that are not text in this encoding."""
        return ValueError(
            f"{self.path} is not {self.encoding or 'UTF-8'} text. If it is text, name its "
            f"encoding, such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}. "
            "Other files are known by their suffix: .gz, .bz2, .xz, .parquet or .npz. "
            "Save a workbook as CSV, and unpack a .zip."
        )
