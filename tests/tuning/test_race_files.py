"""A tuning's checkpoint: late seeds, damage, its result, and the races that version 0.2.0 wrote."""

import tarfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.sweeping import provenance, store, stored_runs
from sgdjax.tuning import races
from tests.support.checkpoints import short_segments, steps_taken

X, Y = np.arange(40 * 5).reshape(40, 5) % 7 / 4, np.arange(40) % 3 == 0
PROBLEM = sj.problems.logistic(X, Y, l2=0.125)
GOALS = {"budget": dict(epochs=4, records=4), "target": dict(target=0.003)}


def tune(folder=None, goal="budget", **more):
    return sj.tune(PROBLEM, batch_size=4, seeds=8, checkpoint=folder, **GOALS[goal], **more)


@pytest.mark.slow
def test_late_seeds_go_on_and_are_stored_even_without_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(sj.sweeping.grid, "_SMALL_PARAMS_BYTES", 0)
    monkeypatch.setattr(races, "_ALL_SEEDS_HORIZON", 1)
    whole = tune(goal="target", keep_params=False)
    crossings = whole["steps_to_first_crossing"]
    assert whole["step"].max() < crossings.max() < np.inf

    xr.testing.assert_identical(tune(tmp_path, "target", keep_params=False), whole)
    with steps_taken() as taken:
        xr.testing.assert_identical(tune(tmp_path, "target", keep_params=False), whole)
    assert not taken

    stops = races.geometric_steps(1, float(crossings.max()), races.RESOLUTION)
    runs = dict(batch_size=4, seeds=8, steps=int(stops[-1]), records=stops[1:].tolist())
    plain = sj.sweep(PROBLEM, learning_rate=float(whole["learning_rate"]), **runs)
    first = (plain["suboptimality"] <= 0.003).argmax("record")
    np.testing.assert_array_equal(plain["step"][first], crossings)


def test_no_flipped_bit_in_a_zip_directory_changes_the_answer(tmp_path):
    whole = tune(tmp_path)
    path = min(tmp_path.glob("race-*"), key=lambda path: path.stat().st_size)
    content = path.read_bytes()
    start, refusals = content.index(b"PK\x01\x02"), 0
    # An entry's lengths, at these offsets, can hide the entries that follow it.
    for at in (start + 28, start + 31, start + 32, start + 33, len(content) - 10):
        path.write_bytes(content[:at] + bytes([content[at] ^ 64]) + content[at + 1 :])
        try:
            xr.testing.assert_identical(tune(tmp_path), whole)
        except sj.sweeping.CheckpointError:
            refusals += 1
    assert refusals >= 3


def test_the_folder_opens_as_the_trials_so_far_and_then_as_the_result(tmp_path):
    seen = []

    def look(_fraction):
        if (tmp_path / store.UNFINISHED).exists():
            seen.append(sj.results.load(tmp_path))

    with short_segments():
        result = tune(tmp_path, progress=look)
    xr.testing.assert_identical(sj.results.load(tmp_path), result)
    so_far = sj.tuning.trials([one for one in seen if one.attrs.get("finished") == 0][-1])
    assert len(so_far) > 4
    assert so_far["value"].tolist() == sj.tuning.trials(result)["value"].tolist()[: len(so_far)]


def test_a_refused_call_leaves_the_last_result(tmp_path):
    result = tune(tmp_path)
    with pytest.raises(ValueError, match="already meets"):
        sj.tune(PROBLEM, batch_size=4, target=100.0, checkpoint=tmp_path)
    xr.testing.assert_identical(sj.results.load(tmp_path), result)


def test_no_flipped_bit_in_the_header_of_an_array_is_read(tmp_path):
    path = tmp_path / "runs.npz"
    stored_runs.write_arrays(path, {"values": np.arange(10_000.0)})
    content = path.read_bytes()
    for at in range(first := content.index(b"\x93NUMPY"), first + 128):
        path.write_bytes(content[:at] + bytes([content[at] ^ 8]) + content[at + 1 :])
        with pytest.raises(sj.sweeping.CheckpointError), stored_runs.reading(path):
            pass


def test_a_folder_takes_one_tuning_at_a_time(tmp_path):
    with store.locked(tmp_path), pytest.raises(ValueError, match="is running in"):
        tune(tmp_path)


@pytest.fixture
def released_folders(tmp_path, monkeypatch):
    if (jax.__version__, optax.__version__) != ("0.10.2", "0.2.9"):
        pytest.skip("Version 0.2.0 named each race by these versions, which are CI's lowest.")
    monkeypatch.setattr(provenance, "_LIBRARIES", ("sgdjax", "jax", "optax"))
    with tarfile.open(Path(__file__).parents[1] / "sweeping/checkpoints-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")


@pytest.mark.parametrize("sampler", ["shuffle", "replacement"])
def test_the_last_release_s_races_are_found_for_other_samplers(tmp_path, released_folders, sampler):
    with steps_taken() as taken:
        arguments = dict(sampler=getattr(sj.samplers, sampler), batch_size=4, seeds=8, epochs=4)
        sj.tune(PROBLEM, checkpoint=tmp_path / sampler, **arguments)
    assert not taken


@pytest.mark.parametrize("goal", GOALS)
def test_the_races_of_the_last_release_are_taken_over(tmp_path, released_folders, goal):
    with pytest.raises(ValueError, match=r"Call sj\.tune again"):
        sj.results.load(tmp_path / goal)

    released = sj.results.load(tmp_path / f"{goal}.nc")
    with steps_taken() as taken:
        result = tune(tmp_path / goal, goal)
    # That version did not store the runs of late seeds.
    assert 4 * sum(taken) <= (goal == "target") * released["search_gradient_evaluations"] / 4
    xr.testing.assert_equal(result["loss"].drop_vars("outcome"), released["loss"])
    assert sj.best(result) == sj.best(released)

    path = next((tmp_path / goal).glob("tune1-*"))
    np.savez(path, arr_0=np.load(path)["arr_0"])
    with pytest.raises(sj.sweeping.CheckpointError, match="is damaged"):
        tune(tmp_path / goal, goal)
