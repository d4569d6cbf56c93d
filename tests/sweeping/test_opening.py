"""`sj.results.load` on a sweep's checkpoint: finished, under way, and from earlier versions."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.sweeping import store
from tests.support.checkpoints import USUAL, contents, interrupt, short_segments, sweep
from tests.support.replay import small_problem

RECORDED = ("loss", "suboptimality", "squared_distance", "gradient_evaluations")


def assert_on_the_way(part, whole):
    """Every record that `part` has is the one in `whole`."""
    whole = whole.sel({name: part[name].values for name in part.indexes if name != "record"})
    for name in RECORDED:
        is_taken = part[name].notnull()
        assert is_taken.any()
        np.testing.assert_allclose(part[name], whole[name].where(is_taken.values), rtol=1e-6)


@pytest.mark.slow
def test_a_finished_sweep_or_comparison_opens_as_it_was_returned(tmp_path):
    result = sweep(tmp_path / "one")
    xr.testing.assert_identical(sj.results.load(tmp_path / "one"), result)
    methods = {"1/k": {}, "momentum": dict(optimizer=sj.optim.momentum)}
    results = sj.compare(small_problem(), methods, checkpoint=tmp_path / "two", **USUAL)
    assert sj.results.load(tmp_path / "two").identical(results)


def test_a_comparison_opens_with_the_methods_of_its_last_call(tmp_path):
    for names in (["float64", "dropped"], ["x" * 300, "float64"]):
        methods = {name: {} for name in names}
        results = sj.compare(small_problem(), methods, checkpoint=tmp_path, **USUAL)
        assert list(sj.results.load(tmp_path).children) == names
    assert sj.results.load(tmp_path).identical(results)


def test_an_unfinished_sweep_has_the_labels_of_a_finished_one(tmp_path):
    def rule(learning_rate, decays):
        return sj.optim.adam(learning_rate, *decays)

    result = sweep(tmp_path, optimizer=rule, hyperparameters={"decays": [(0.9, 0.9), (0.5, 0.9)]})
    (tmp_path / store.RESULT).unlink()
    assert sj.best(sj.results.load(tmp_path)) == sj.best(result)


def test_the_commands_folder_shows_a_later_call_that_is_unfinished(tmp_path):
    checkpoint = tmp_path / "checkpoint" / "sweep-1"
    sj.results.save(first := sweep(checkpoint), tmp_path / "result.nc")
    xr.testing.assert_identical(sj.results.load(tmp_path), first)
    interrupt(checkpoint, epochs=40, records=40)
    assert sj.results.load(tmp_path).attrs["finished"] == 0


def test_a_summary_says_if_its_batch_sizes_did_unequal_work():
    at_equal_steps = sweep(epochs=None, steps=20)
    assert "by=() shows those" in " ".join(sj.summary(at_equal_steps).attrs["notes"])
    assert "by=()" not in " ".join(sj.summary(sweep()).attrs["notes"])
    winner = sj.summary(at_equal_steps, by=())[["batch_size", "learning_rate"]]
    assert winner.iloc[0].to_dict() == sj.best(at_equal_steps)


def test_a_stopped_sweep_opens_with_the_records_so_far(tmp_path):
    longer = dict(epochs=40, records=400)
    interrupt(tmp_path, **longer)
    before, part = contents(tmp_path), sj.results.load(tmp_path)
    assert contents(tmp_path) == before
    assert part.attrs["finished"] == 0
    assert part["loss"].isnull().any()
    assert not part["diverged"].any()
    whole = sweep(**longer)
    assert_on_the_way(part, whole)
    np.testing.assert_allclose(part["epoch"], whole["epoch"].sel(batch_size=part["batch_size"]))
    assert np.isfinite(sj.summary(part)["mean"]).all()
    assert "have not finished" in sj.verdict(part)


def test_a_sweep_that_is_being_extended_opens_at_any_moment(tmp_path):
    sweep(tmp_path)
    seen = []
    with short_segments():
        whole = sweep(tmp_path, seeds=5, progress=lambda _: seen.append(sj.results.load(tmp_path)))
    assert {one.attrs.get("finished") for one in seen} == {0, None}
    for part in seen:
        assert_on_the_way(part, whole)


@pytest.mark.parametrize(
    ("version", "name"), [("0.1.0", "finished"), ("0.1.0", "lengthened"), ("0.2.0", "sweep")]
)
def test_the_checkpoints_of_earlier_versions_open(tmp_path, version, name):
    with tarfile.open(Path(__file__).with_name(f"checkpoints-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    opened, released = (sj.results.load(tmp_path / x) for x in (name, f"{name}.nc"))
    names = getattr(released, "children", None)
    for part, whole in [(opened[x], released[x]) for x in names] if names else [(opened, released)]:
        assert part.attrs["finished"] == 1
        for variable in ("loss", "squared_distance", "gradient_evaluations", "diverged", "step"):
            own = part[variable].transpose(*whole[variable].dims)
            np.testing.assert_array_equal(own, whole[variable])
    assert sj.best(opened) == sj.best(released)


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no runs yet"):
        sj.results.load(tmp_path)
