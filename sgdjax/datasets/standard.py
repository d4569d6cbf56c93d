"""Standard data sets, by name."""

from sgdjax.datasets.dataset import Dataset
from sgdjax.datasets.messages import listed
from sgdjax.datasets.splitting import choose_held_out, split

BUILTIN = ("breast_cancer", "diabetes", "digits", "iris", "wine")


def builtin(name: str, *, test: float | str | None = None, split_seed: int = 0) -> Dataset:
    """One of the small data sets that come with scikit-learn.

    >>> builtin("breast_cancer")
    Dataset('breast_cancer', 569 rows, 30 features)
    """
    from sklearn import datasets

    if name not in BUILTIN:
        raise ValueError(f"There is no built-in data set {name!r}; choose from {listed(BUILTIN)}.")
    bundle = getattr(datasets, f"load_{name}")()
    names = tuple(map(str, bundle.feature_names))
    data = Dataset(bundle.data, bundle.target.astype(float), name, names, is_table=True)
    return data if test is None else split(data, choose_held_out(data.y, float(test), split_seed))
