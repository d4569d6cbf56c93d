"""The ways in: `load` for your own data, `builtin` and `fetch` for standard data sets."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sgdjax.datasets import arff, arrays, delimited, features, libsvm, tables, workbook
from sgdjax.datasets.dataset import Dataset, RandomSplit, dense_if_small, split
from sgdjax.datasets.files import TextFile, existing, inner_suffix
from sgdjax.datasets.messages import listed, option, require_choice, require_count
from sgdjax.datasets.tables import Table

Columns = str | int | Sequence[str | int] | None

_TABLE_READERS = {
    ".parquet": tables.read_parquet,
    ".pq": tables.read_parquet,
    ".npy": tables.read_npy,
}
_ARRAY_READERS = {".npz": arrays.read_npz, ".mat": arrays.read_mat}

LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets"


class _Download(NamedTuple):
    train: str
    test: str | None = None
    n_features: int | None = None  # Where the last features may be unused.


_LIBSVM = {
    **{f"a{i}a": _Download(f"binary/a{i}a", f"binary/a{i}a.t", 123) for i in range(1, 10)},
    **{f"w{i}a": _Download(f"binary/w{i}a", f"binary/w{i}a.t", 300) for i in range(1, 9)},
    "australian": _Download("binary/australian"),
    "covtype.binary": _Download("binary/covtype.libsvm.binary.scale.bz2"),
    "heart_scale": _Download("binary/heart_scale"),
    "ijcnn1": _Download("binary/ijcnn1.bz2", "binary/ijcnn1.t.bz2"),
    "mushrooms": _Download("binary/mushrooms"),
    "phishing": _Download("binary/phishing"),
    "rcv1.binary": _Download("binary/rcv1_train.binary.bz2", "binary/rcv1_test.binary.bz2"),
    "real-sim": _Download("binary/real-sim.bz2"),
    "dna.scale": _Download("multiclass/dna.scale", "multiclass/dna.scale.t"),
    "news20": _Download("multiclass/news20.bz2", "multiclass/news20.t.bz2"),
    "abalone_scale": _Download("regression/abalone_scale"),
    "cpusmall": _Download("regression/cpusmall"),
}

BUILTIN = ("breast_cancer", "diabetes", "digits", "iris", "wine")
FETCHABLE = tuple(_LIBSVM)


def load(
    source: Any,
    *,
    target: str | int | None = None,
    n_features: int | None = None,
    test: Any = None,
    split_seed: int = 0,
    missing: str | None = None,
    drop: Columns = (),
    keep: Columns = (),
    categorical: Columns = (),
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    flatten: bool = True,
) -> Dataset:
    """Reads features and targets. It never downloads, and `.notes` says what it decided.

    >>> frame = pd.DataFrame({"size": [3, 5, 4], "kind": ["b", "a", "b"]})
    >>> data = load(frame, target="kind")
    >>> data.feature_names, data.classes, data.y.tolist()
    (('size',), ('a', 'b'), [1.0, 0.0, 1.0])

    Args:
        source: A LIBSVM, CSV, TSV, ARFF, .xlsx, .parquet, .npy, .npz or .mat file (also as .gz,
            .bz2, .xz or .zip), a DataFrame, or a pair `(X, y)` whose `X` is an array, a SciPy
            matrix or a DataFrame.
        target: The column to predict, by name or by position from 0. By default it is the one
            named target, label, class or y, or else the last. For .npz and .mat, an array's name.
        n_features: The width of a LIBSVM file whose last features are never used.
        test: Data to hold out as `.test`: a second source, or a fraction of the rows.
        split_seed: Picks the rows of that fraction.
        missing: "drop" leaves out rows with a missing value. "fill" uses the training mean for
            numbers and a category of its own for text, and leaves out rows with no target.
        drop: Columns to leave out.
        keep: Columns to keep as features, though they seem only to number or name the rows.
        categorical: Columns whose values are categories, though they look like numbers or ids.
        separator: One character, "tab", or "space" for any run of white space.
        decimal: The decimal mark, "." or ",".
        header: Whether the first row names the columns.
        skip_rows: The number of lines above the table.
        encoding: The encoding of a text file, if it is not UTF-8.
        flatten: Whether images become rows in float64, or keep their shape, in float32.

    Raises:
        ValueError: If the data is missing, broken or ambiguous.
    """
    require_choice("missing", missing, "drop", "fill")
    require_choice("decimal", decimal, ".", ",")
    require_choice("header", header, True, False)
    require_count("n_features", n_features, minimum=1, maximum=libsvm.MAX_FEATURES)
    require_count("skip_rows", skip_rows)
    fraction = RandomSplit.of(test, split_seed)
    sources = [source] if test is None or fraction else [source, test]
    layout = _given(separator=separator, decimal=decimal, header=header, skip_rows=skip_rows)
    columns = _given(missing=missing, drop=drop, keep=keep, categorical=categorical)
    parts = [_read(each, target, encoding, layout, flatten) for each in sources]

    if len({type(part) for part in parts}) > 1:
        raise ValueError(f"{option('test')} must be the same kind of data as the training data.")
    if not isinstance(parts[0], TextFile):
        _refuse(_given(n_features=n_features), "applies only to LIBSVM files")
    if isinstance(parts[0], Table):
        target = -1 if isinstance(source, tuple) else target
        held_out = parts[1] if len(parts) > 1 else fraction
        return features.encode(parts[0], held_out, target=target, **columns)

    if isinstance(parts[0], TextFile):
        _refuse(_given(target=target) | columns | layout, "applies to tables, not LIBSVM files")
        parts = libsvm.read(parts, n_features)
    _refuse(columns | layout, "applies to tables, not arrays")
    data = arrays.with_held_out(parts)
    if fraction:
        data = split(data, fraction.choose(data.y, has_classes=bool(data.classes)))
    return dense_if_small(data)


def _read(
    source: Any, target: Any, encoding: str | None, layout: dict[str, Any], flatten: bool
) -> Any:
    """Reads a `Table` or a `Dataset`.

    A LIBSVM file comes back unread, since its width depends on the held-out file too.
    """
    path = existing(source) if isinstance(source, str | os.PathLike) else None
    suffix = inner_suffix(path) if path else ""
    if path and suffix in (".xlsx", ".xlsm"):
        text_options = _given(separator=layout.get("separator"), encoding=encoding)
        _refuse(text_options, "applies only to text files")
        return workbook.read(path, **layout)
    if path and suffix not in _TABLE_READERS | _ARRAY_READERS:
        file = TextFile(path, encoding)
        if arff.is_arff(file):
            _refuse(layout, "does not apply to ARFF files")
            return arff.read(file)
        is_libsvm = "separator" not in layout and libsvm.is_libsvm(file)
        return file if is_libsvm else delimited.read(file, **layout)
    _refuse(_given(**layout | {"decimal": None}, encoding=encoding), "applies only to text files")
    decimal = layout.get("decimal")
    if path and suffix in _ARRAY_READERS:
        return _ARRAY_READERS[suffix](path, target, flatten=flatten)
    if path:
        return _TABLE_READERS[suffix](path, decimal)
    if isinstance(source, pd.DataFrame):
        return tables.from_frame(source, decimal)
    if not (isinstance(source, tuple) and len(source) == 2):
        raise ValueError(
            f"Cannot load a {type(source).__name__}; give a path, a DataFrame or a pair (X, y)."
        )
    _refuse(_given(target=target), "does not apply to a pair (X, y)")
    X, y = source
    if isinstance(X, pd.DataFrame):
        return tables.from_pair(X, y, decimal)
    return arrays.from_pair(X, y, flatten=flatten)


def _given(**options: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if value is not None and not (isinstance(value, list | tuple) and not value)
    }


def _refuse(options: dict[str, Any], reason: str) -> None:
    if options:
        raise ValueError(f"{option(next(iter(options)))} {reason}.")


def builtin(name: str, *, test: Any = None, split_seed: int = 0) -> Dataset:
    """One of the small data sets that come with scikit-learn; `test` is as for `load`.

    >>> builtin("breast_cancer")
    Dataset('breast_cancer', 569 rows, 30 features)
    """
    from sklearn import datasets

    if name not in BUILTIN:
        raise ValueError(f"There is no built-in data set {name!r}; choose from {listed(BUILTIN)}.")
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    data = load(frame, target="target", test=test, split_seed=split_seed)
    return replace(data, name=name)


def fetch(
    name: str,
    *,
    test: Any = None,
    split_seed: int = 0,
    cache: str | os.PathLike[str] | None = None,
    url: str = LIBSVM_URL,
) -> Dataset:
    """A data set of the LIBSVM collection, downloaded on first use.

    Args:
        name: One of `FETCHABLE`.
        test: True for the published test set; otherwise as for `load`.
        split_seed: As for `load`.
        cache: The folder for the files. By default it is `sgdjax` in the user's cache folder.
        url: The collection, or a mirror of it.
    """
    if name not in _LIBSVM:
        raise ValueError(f"Cannot fetch {name!r}; choose from {', '.join(FETCHABLE)}.")
    files = _LIBSVM[name]
    if test is False:
        test = None
    elif test is True:
        if files.test is None:
            raise ValueError(
                f"{name} has no published test set; give a fraction, as in {option('test', 0.2)}."
            )
        test = _download(f"{url.rstrip('/')}/{files.test}", cache)
    train = _download(f"{url.rstrip('/')}/{files.train}", cache)
    data = load(train, n_features=files.n_features, test=test, split_seed=split_seed)
    return replace(data, name=name)


def _download(url: str, cache: str | os.PathLike[str] | None) -> Path:
    try:
        import pooch
    except ImportError:
        raise ValueError("To fetch data, run: pip install 'sgdjax[download]'") from None

    folder = Path(cache or pooch.os_cache("sgdjax")).expanduser()
    path = folder / url.rpartition("/")[2]
    if path.exists():
        return path
    try:
        pooch.retrieve(url, known_hash=None, fname=path.name, path=folder)
    except OSError as error:
        raise ValueError(f"Cannot download {url} to {folder}: {error}") from None
    # With no checksum to compare, at least keep an error page out of the cache.
    with suppress(ValueError):
        if libsvm.is_libsvm(TextFile(path)):
            return path
    path.unlink()
    raise ValueError(f"{url} did not send a LIBSVM file. Check the address and the network.")
