import pickle

import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.results import as_tree, load, save
from tests.support.made_up import lifelike

NAMES = [
    "SGD 1/k",
    "SGD 1",
    "SGD 1\N{DIVISION SLASH}k",
    "/",
    "..",
    "long " * 60,
    "\x1b[31m",
    "loss",
]


@pytest.fixture(scope="module")
def tree():
    return as_tree({name: lifelike(batch_size=size) for size, name in enumerate(NAMES, 1)})


@pytest.mark.filterwarnings("error")
def test_any_text_names_a_method(tree, tmp_path):
    save(tree, tmp_path / "result.nc")
    save(tree, tmp_path / "result.nc")
    copies = load(tmp_path / "result.nc"), tree.isel(seed=[0, 1]), pickle.loads(pickle.dumps(tree))
    for results in (tree, *copies):
        assert [int(results[name]["batch_size"]) for name in NAMES] == [*range(1, len(NAMES) + 1)]
        assert all(name in results for name in NAMES)
        assert list(sj.summary(results)["method"]) == list(sj.best(results)) == NAMES
    assert list(sj.summary(xr.load_datatree(tmp_path / "result.nc"))["method"]) == NAMES
    assert "\x1b" not in "".join(tree.children)


def test_a_child_goes_by_its_latest_name(tree):
    assert list(sj.summary(tree["SGD 1/k"])["method"]) == ["SGD 1/k"]
    assert list(sj.best(as_tree({"decay": tree["SGD 1/k"]}))) == ["decay"]
    assert tree["SGD 1/suboptimality"].dims == ("seed", "record")
