from pathlib import Path
from unittest.mock import Mock

import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.cli import folder

pytestmark = pytest.mark.usefixtures("without_plots")


def sweep(more="", *, seeds=2, epochs=2, rates="0.1,1"):
    sizes = f"--seeds {seeds} --epochs {epochs} --learning-rate {rates}"
    return f"sweep tiny --batch-size 4 --records 4 {sizes} --out out {more}"


@pytest.fixture
def stopped(sgdjax, monkeypatch):
    """Runs a command line, and presses Ctrl-C just before it stores its result."""

    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(folder.Folder, "store", Mock(side_effect=KeyboardInterrupt))
            assert sgdjax(line).status == 130

    return run


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}


@pytest.mark.parametrize(
    "other",
    [sweep(rates="0.2,1"), sweep("--l2 0.5"), sweep("--optimizer sgd,adam"), sweep(seeds=1)],
)
def test_another_sweep_is_refused(sgdjax, other):
    sgdjax(sweep())
    before = contents()
    status, _, err = sgdjax(other)
    assert status == 1
    assert "different sweep" in err
    assert contents() == before


def test_another_schedule_is_another_sweep(sgdjax):
    assert sgdjax(sweep("--schedule cosine")).status == 0
    assert "different sweep" in sgdjax(sweep("--schedule linear")).err


def test_changed_data_is_another_sweep(sgdjax):
    sgdjax(sweep())
    Path("tiny").write_text(Path("tiny").read_text().replace("1:0.", "1:1.", 1))
    assert "--overwrite" in sgdjax(sweep()).err


def test_the_same_sweep_repeats_and_extends(sgdjax):
    sgdjax(sweep())
    first = sj.results.load("out/result.nc")
    assert sgdjax(sweep("--loss logistic")).status == 0
    assert sgdjax(sweep(epochs=4)).status == 0
    longer = sj.results.load("out/result.nc")
    xr.testing.assert_equal(longer["loss"].isel(record=slice(5)), first["loss"])
    assert longer["epoch"].max() == 4


def test_overwrite_replaces_only_once_there_is_a_new_result(sgdjax):
    sgdjax(sweep(epochs=4))
    for name in ("bound.png", "notes.txt"):
        Path("out", name).write_text("old")
    before = contents()
    assert sgdjax(sweep("--overwrite", rates="-1")).status == 1
    assert contents() == before
    assert sgdjax(sweep("--overwrite")).status == 0
    assert sj.results.load("out/result.nc")["epoch"].max() == 2
    assert not Path("out/bound.png").exists()
    assert Path("out/notes.txt").exists()
    assert len(list(Path("out/checkpoint").glob("sweep-*"))) == 1


@pytest.mark.parametrize("name", ["summary.csv", "result.nc"])
def test_files_of_the_users_own_are_kept(sgdjax, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert "--overwrite" in sgdjax(sweep()).err
    assert Path("out", name).read_text() == "mine"


def test_an_unfinished_sweep_is_protected_and_resumes(sgdjax, stopped):
    stopped(sweep())
    assert "not finished" in sgdjax(sweep(rates="0.2,1")).err
    assert sgdjax(sweep()).status == 0


def test_a_stopped_overwrite_gives_no_licence_to_shorten(sgdjax, stopped):
    sgdjax(sweep(epochs=4))
    stopped(sweep("--overwrite"))
    assert "different sweep" in sgdjax(sweep()).err
    assert sj.results.load("out/result.nc")["epoch"].max() == 4


def test_a_folder_serves_one_sweep_at_a_time(sgdjax):
    with folder.claimed(Path("out"), folder.Identity("a", "b"), overwrite=False):
        assert "Another sweep is running" in sgdjax(sweep("--overwrite")).err


def test_each_sweep_has_its_own_default_folder(sgdjax):
    for rates in ("0.1,1", "0.2,1", "0.1,1"):
        assert sgdjax(sweep(rates=rates).replace("--out out", "")).status == 0
    assert len(list(Path("sgdjax-out").iterdir())) == 2
