import shutil
import tarfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import xarray as xr

import sgdjax as sj
from sgdjax.cli import terminal
from sgdjax.sweeping import store

pytestmark = pytest.mark.usefixtures("without_plots")


def sweep(more="", *, seeds=2, epochs=2, rates="0.1,1"):
    sizes = f"--seeds {seeds} --epochs {epochs} --learning-rate {rates}"
    return f"sweep tiny --batch-size 4 --records 4 {sizes} --out out {more}"


@pytest.fixture
def stopped(sgdjax, monkeypatch):
    """Runs a command line, and presses Ctrl-C just before it stores its result."""

    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(sj.results, "save", Mock(side_effect=KeyboardInterrupt))
            assert sgdjax(line).status == 130

    return run


def stored(out):
    """The sweeps in a folder's result."""
    result = sj.results.load(f"{out}/result.nc")
    is_comparison = isinstance(result, xr.DataTree)
    return [one.to_dataset() for one in result.children.values()] if is_comparison else [result]


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert "different sweep" in sgdjax(sweep(rates="0.2,1")).err
    assert sgdjax(sweep()).status == 0


def test_a_stopped_overwrite_gives_no_licence_to_shorten(sgdjax, stopped):
    sgdjax(sweep(epochs=4))
    stopped(sweep("--overwrite"))
    assert "different sweep" in sgdjax(sweep()).err
    assert sj.results.load("out/result.nc")["epoch"].max() == 4


def test_a_stopped_overwrite_resumes_and_leaves_the_old_sweep_whole(sgdjax, stopped):
    sgdjax(sweep())
    before = contents()
    stopped(sweep("--overwrite", rates="0.2,1"))
    assert before.items() <= contents().items()
    (pending,) = {path.parent for path in contents().keys() - before.keys()}
    assert sgdjax(sweep(seeds=3)).status == 0
    assert sgdjax(sweep("--overwrite", rates="0.2,1")).status == 0
    assert list(Path("out/checkpoint").iterdir()) == [pending]


@pytest.mark.slow
@pytest.mark.parametrize("methods", ["", "--optimizer sgd,adam"])
def test_a_mistaken_length_blocks_neither_the_old_one_nor_another(sgdjax, monkeypatch, methods):
    def press_ctrl_c(fraction):
        if fraction > 0:
            raise KeyboardInterrupt

    sgdjax(sweep(methods, epochs=20))
    with monkeypatch.context() as patch:
        patch.setattr(terminal, "progress", lambda: press_ctrl_c)
        assert sgdjax(sweep(methods, epochs=20_000_000)).status == 130
    for epochs in (20, 200):
        assert sgdjax(sweep(methods, epochs=epochs)).status == 0
        assert all(one["epoch"].max() == epochs for one in stored("out"))
    assert sgdjax(sweep(methods, epochs=20)).status == 1
    assert all(one["epoch"].max() == 200 for one in stored("out"))


@pytest.mark.parametrize("pattern", ["runs-*", "sweep.json", "result.nc"])
def test_overwrite_replaces_a_damaged_file(sgdjax, pattern):
    sgdjax(sweep())
    (first,) = stored("out")
    damaged = next(Path("out").rglob(pattern))
    damaged.write_bytes(damaged.read_bytes()[:40])
    status, _, err = sgdjax(sweep())
    assert status == 1 and "damaged" in err and "--overwrite" in err
    assert sgdjax(sweep("--overwrite")).status == 0
    xr.testing.assert_equal(stored("out")[0], first)
    assert sgdjax(sweep(seeds=3)).status == 0


@pytest.mark.slow
def test_a_comparison_gains_methods_and_loses_none(sgdjax):
    sgdjax(sweep("--optimizer sgd,adam"))
    for fewer in ("--optimizer sgd,momentum", "--optimizer sgd"):
        assert "different sweep, of sgd and adam" in sgdjax(sweep(fewer)).err
    assert sgdjax(sweep("--optimizer sgd,adam,momentum")).status == 0
    assert len(stored("out")) == 3


def test_a_result_without_its_checkpoint_is_kept(sgdjax):
    sgdjax(sweep())
    shutil.rmtree("out/checkpoint")
    before = contents()
    assert "without its checkpoint" in sgdjax(sweep(rates="0.2,1")).err
    assert contents() == before
    assert sgdjax("report out").status == 0


@pytest.mark.parametrize("more", ["", "--overwrite"])
def test_a_folder_serves_one_sweep_at_a_time(sgdjax, more):
    with store.locked("out/checkpoint/sweep-1"):
        assert "Another sweep is running" in sgdjax(sweep(more)).err


def test_each_sweep_has_its_own_default_folder(sgdjax):
    for rates in ("0.1,1", "0.2,1", "0.1,1"):
        assert sgdjax(sweep(rates=rates).replace("--out out", "")).status == 0
    assert len(list(Path("sgdjax-out").iterdir())) == 2


@pytest.mark.parametrize("name", ["sweep-1", "sweep-0123-4567"])  # As 0.2.0 and 0.1.0 named it.
def test_arrays_fitted_with_no_intercept_are_not_continued_with_one(sgdjax, stopped, name):
    data = sj.datasets.load("tiny")
    np.savez("arrays.npz", X=data.X, y=data.y)
    line = sweep().replace("tiny", "arrays.npz")
    stopped(f"{line} --no-intercept")
    Path("out/checkpoint/sweep-1").rename(f"out/checkpoint/{name}")
    status, _, err = sgdjax(line)
    assert status == 1 and ("changelog" if name == "sweep-1" else "add: --no-intercept") in err
    assert sgdjax(f"{line} --no-intercept").status == 0


# The archive holds four small data files, and the folders that version 0.1.0 wrote for these
# options. Each has the options that continue it now.
RELEASED = {
    "sgd": ("classes.svm --epochs 2", ""),
    "table": ("classes.csv --optimizer adam --test 0.25 --epochs 2", ""),
    "optimizers": ("classes.svm --optimizer sgd,adam", ""),
    "estimators": ("classes.svm --estimator saga,svrg --learning-rate 0.1,0.3", "--epochs 20"),
    "regression": ("numbers.svm --learning-rate 0.1 --epochs 2", "--no-intercept"),
    "indicators": (
        "numbers.csv --learning-rate 0.1 --schedule cosine --epochs 2",
        "--penalize-intercept --standardize-indicators",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("out", RELEASED)
def test_a_folder_of_version_0_1_0_reports_resumes_and_extends(sgdjax, out):
    with tarfile.open(Path(__file__).with_name("folders-0.1.0.tar.xz")) as archive:
        archive.extractall(filter="data")
    options, added = RELEASED[out]
    line = f"sweep {options} --batch-size 4 --seeds 2 --records 4 --out {out}"
    old = stored(out)
    assert sgdjax(f"report {out}").status == 0
    if added:
        status, _, err = sgdjax(line)
        assert status == 1 and err.rstrip().endswith(f"add: {added}")

    # Without its result, the folder is that of a sweep that was stopped.
    Path(out, "result.nc").rename("kept.nc")
    for report in Path(out).glob("summary.*"):
        report.unlink()
    assert sgdjax(f"{line} {added}").status == 0
    for before, after in zip(old, stored(out), strict=True):
        np.testing.assert_array_equal(after["loss"], before["loss"])

    Path("kept.nc").replace(Path(out, "result.nc"))
    longer = "" if "--schedule" in options else "--epochs 25"
    assert sgdjax(f"{line} {added} --seeds 3 {longer}").status == 0
    for before, after in zip(old, stored(out), strict=True):
        assert after.sizes["seed"] == 3 and int(after["epoch"].max()) == (25 if longer else 2)
        kept = after["loss"].isel(seed=slice(2), record=slice(5))
        np.testing.assert_array_equal(kept, before["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep", "tune --optimizer sgd"])
def test_each_penalty_has_its_own_folder(sgdjax, command):
    runs = "--batch-size 4 --learning-rate 0.1 --seeds 2 --epochs 2"
    for penalty in ("--l1", "--nonconvex"):
        assert sgdjax(f"{command} tiny {runs} {penalty} 0.01").status == 0
    first, second = (sj.results.load(folder) for folder in Path("sgdjax-out").iterdir())
    assert not first.equals(second)
