import errno
import os
from pathlib import Path

import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.results import load, save
from tests.support.made_up import SHAPES, comparison, lifelike


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "result.nc"


def test_a_sweep_comes_back_and_plain_xarray_opens_it(path):
    result = SHAPES["hyperparameters"]()
    save(result, path)
    xr.testing.assert_identical(load(path), result)
    xr.testing.assert_identical(xr.load_dataset(path), result)
    assert load(path)["diverged"].dtype == bool


def test_a_comparison_keeps_its_names_and_their_order(path):
    tree = comparison(**{"z $x$": lifelike(), "γ=1": lifelike(kind=["a", "b"]), "A": lifelike()})  # noqa: RUF001
    save(tree, path)
    assert list(load(path).children) == list(tree.children)
    xr.testing.assert_equal(load(path), tree)


def test_only_the_same_result_is_replaced_unasked(path):
    save(lifelike(), path)
    save(lifelike(), path)
    with pytest.raises(ValueError, match="overwrite=True"):
        save(lifelike(seeds=2), path)
    assert load(path).sizes["seed"] == 4
    save(lifelike(seeds=2), path, overwrite=True)
    assert load(path).sizes["seed"] == 2


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(lifelike(), path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(lifelike(seeds=2), path, overwrite=True)
    assert list(path.parent.iterdir()) == [path]
    assert load(path).sizes["seed"] == 4


@pytest.mark.parametrize(
    ("attrs", "message"), [({}, "not a result of sgdjax"), ({"format_version": 3}, "version 3")]
)
def test_other_formats_are_refused(tmp_path, attrs, message):
    xr.Dataset(attrs=attrs).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "other.nc")


def test_missing_and_damaged_files_are_named(path):
    with pytest.raises(ValueError, match="no result file"):
        load(path)
    save(lifelike(), path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"result\.nc is damaged"):
        load(path)


@pytest.mark.parametrize("size", [512, 4096])
def test_a_zeroed_block_anywhere_is_refused(path, size):
    save(SHAPES["hyperparameters"](), path)
    whole = path.read_bytes()
    for start in range(0, len(whole), size):
        block = whole[start : start + size]
        if any(block):
            path.write_bytes(whole[:start] + bytes(len(block)) + whole[start + size :])
            with pytest.raises(ValueError, match="is damaged"):
                load(path)


@pytest.mark.parametrize("name", ["comparison.nc", "sweep.nc"])
def test_format_1_opens_whole_and_can_be_saved_again(path, name):
    old = Path(__file__).with_name("format-1") / name
    results = load(old)
    read = xr.load_datatree if name == "comparison.nc" else xr.load_dataset
    xr.testing.assert_identical(results, read(old))
    save(results, path)
    xr.testing.assert_equal(load(path), results)
    assert load(path).attrs["format_version"] == 2


def test_format_1_is_tabulated_at_equal_work_and_its_infinite_accuracy_loses():
    results = load(Path(__file__).with_name("format-1") / "comparison.nc")
    assert results["SGD"]["accuracy"].max() == float("inf")
    assert sj.best(results["SGD"], "accuracy")["learning_rate"] == 0.1
    table = sj.summary(results).set_index("method")
    assert table["passes"].to_dict() == {"SGD": 5, "Adam": 5, "SAGA": 5, "SVRG": 5}
    assert table["mean"]["SVRG"] == results["SVRG"]["suboptimality"][:, 1].mean()


def test_a_result_that_xarray_wrote_loads_too(tmp_path):
    result = xr.Dataset({"loss": ("seed", [1.0, 2.0])}, attrs={"format_version": 2})
    result.to_netcdf(tmp_path / "plain.nc", engine="h5netcdf")
    xr.testing.assert_identical(sj.results.load(tmp_path / "plain.nc"), result)
