"""Standard data sets, by name."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sgdjax.datasets import libsvm
from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.files import TextFile
from sgdjax.datasets.loading import load
from sgdjax.datasets.messages import listed

LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets"


class _Files(NamedTuple):
    train: str
    test: str | None = None
    n_features: int | None = None  # Where the last features may be unused.


_LIBSVM = {
    **{f"a{i}a": _Files(f"binary/a{i}a", f"binary/a{i}a.t", 123) for i in range(1, 10)},
    **{f"w{i}a": _Files(f"binary/w{i}a", f"binary/w{i}a.t", 300) for i in range(1, 9)},
    "australian": _Files("binary/australian"),
    "covtype.binary": _Files("binary/covtype.libsvm.binary.scale.bz2"),
    "heart_scale": _Files("binary/heart_scale"),
    "ijcnn1": _Files("binary/ijcnn1.bz2", "binary/ijcnn1.t.bz2"),
    "mushrooms": _Files("binary/mushrooms"),
    "phishing": _Files("binary/phishing"),
    "rcv1.binary": _Files("binary/rcv1_train.binary.bz2", "binary/rcv1_test.binary.bz2"),
    "real-sim": _Files("binary/real-sim.bz2"),
    "dna.scale": _Files("multiclass/dna.scale", "multiclass/dna.scale.t"),
    "news20": _Files("multiclass/news20.bz2", "multiclass/news20.t.bz2"),
    "abalone_scale": _Files("regression/abalone_scale"),
    "cpusmall": _Files("regression/cpusmall"),
}

BUILTIN = ("breast_cancer", "diabetes", "digits", "iris", "wine")
FETCHABLE = tuple(_LIBSVM)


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
            raise ValueError(f"{name} has no published test set; give a fraction, as in test=0.2.")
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
        if libsvm.recognises(TextFile(path)):
            return path
    path.unlink()
    raise ValueError(f"{url} did not send a LIBSVM file. Check the address and the network.")
