import re

import numpy as np
import pytest
import xarray as xr

from sgdjax import planning


def _numbers(text, method):
    rows = re.findall(rf"^ {method} +(.*)$", text, re.MULTILINE)
    return [[word.replace(",", "") for word in row.split()] for row in rows]


@pytest.mark.slow
def test_verify_measures_every_method_within_its_prediction(sgdjax, tmp_path, monkeypatch):
    monkeypatch.setattr(planning.Measurer, "seconds_per_step", lambda runs, most: 1e-4)
    status, out, _ = sgdjax("plan tiny --loss ridge --tolerance 0.01 --verify --out plots")
    assert status == 0 and "strong convexity" in out and "optax.sgd(learning_rate)" in out
    assert out.index("takes up to about") < out.index("Measured work")
    for method in ("paper's recipe", "SAGA", "SVRG"):
        planned, verified = _numbers(out, method)
        assert verified[:3] == ["at", "most", planned[-2]]
        assert float(verified[3]) < float(verified[2])
    assert out.index("\n plan ") < out.index("Worst-case guarantees") < out.index("\n SAGA ")
    assert _numbers(out, "plan")[0][-1] == "exact"
    (plot,) = (tmp_path / "plots").iterdir()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_methods_that_need_strong_convexity_are_left_out(sgdjax, tmp_path):
    status, out, _ = sgdjax("plan tiny --l2 0 --effort 0 --no-importance --no-schedule")
    assert status == 0 and "Left out: paper's recipe, SAGA, SVRG." in out
    assert "Too long to confirm" in out and not (tmp_path / "sgdjax-out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tolerance 2", "below 1"),
        ("--seeds 0", "--seeds"),
        ("--verify --out tiny", "is a file"),
        ("--loss hinge", "nonsmooth"),
    ],
)
def test_bad_options_end_in_one_message(sgdjax, options, message):
    status, _, err = sgdjax(f"plan tiny {options}")
    assert status == 1 and message in err


@pytest.mark.parametrize(("tolerance", "work"), [(0.5, 5), (0.01, 30), (1e-4, None)])
def test_a_crossing_is_a_whole_step_or_lies_between_records(tolerance, work):
    result = xr.Dataset(
        {
            "squared_distance": (("seed", "record"), [[2, 0.2, 0.002]]),
            "gradient_evaluations": (("seed", "record"), np.array([[0, 5, 55]])),
        },
        {"step": ("record", [0, 1, 11])},
    )
    assert planning.Measured(result, tolerance).crossing == (work and pytest.approx(work))
