"""Opening files, with one message for each way in which that fails."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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

    @property
    def suffix(self) -> str:
        """The suffix under that of the compression."""
        is_compressed = self.path.suffix.lower() in _OPENERS
        return (self.path.with_suffix("") if is_compressed else self.path).suffix.lower()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text as a stream, with every kind of line ending as a newline."""
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        try:
            with opener(self.path, "rt", encoding=self.encoding or "utf-8-sig") as stream:
                yield stream
        except UnicodeError:
            raise self.not_text() from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or misnamed ({error})"
            raise ValueError(f"Cannot read {self.path}: {cause}.") from None

    def not_text(self) -> ValueError:
        """The error for bytes that are not text in this encoding."""
        return ValueError(
            f"{self.path} is not {self.encoding or 'UTF-8'} text. If it is text, name its "
            f"encoding, such as {option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}. "
            "Other files are known by their suffix: .gz, .bz2, .xz, .parquet or .npz. "
            "Save a workbook as CSV, and unpack a .zip."
        )
