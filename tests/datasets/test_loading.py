import subprocess
import sys

import numpy as np
import pytest

import sgdjax as sj
from tests.support.files import loaded

TABLE, LIBSVM = "a,a,y\n1,2,3\n4,5,6\n", "1 1:1\n2 2:1\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE, {"target": "b"}, "matches 0 columns.*'a', 'a', 'y'"),
        (TABLE, {"target": "a"}, "matches 2 columns"),
        (TABLE, {"target": 3}, "position from 0 to 2"),
        (TABLE, {"target": "y", "drop": "y"}, "also named in drop"),
        (TABLE, {"drop": [0, 1]}, "at least one feature"),
        (TABLE, {"missing": "mean"}, "'drop' or 'fill'"),
        (TABLE, {"header": 0}, "True or False"),
        (TABLE, {"separator": "::"}, "one character"),
        (TABLE, {"skip_rows": -1}, "whole number"),
        (TABLE, {"skip_rows": 9}, "empty after line 9"),
        (TABLE, {"encoding": "klingon"}, "not known"),
        (TABLE, {"n_features": 3}, "only to LIBSVM"),
        (TABLE, {"test": 20}, "above 0 and below 1"),
        (TABLE, {"test": 0.01}, "would hold out 0 of 2 rows"),
        (TABLE, {"test": "absent.csv"}, "Cannot open absent.csv"),
        (LIBSVM, {"target": 0}, "not LIBSVM"),
        (LIBSVM, {"n_features": 2**31}, "whole number from 1 to 2,147,483,647"),
    ],
)
def test_a_bad_option_is_named(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, text, **options)


def test_a_matrix_needs_its_targets():
    with pytest.raises(ValueError, match=r"a pair \(X, y\)"):
        sj.datasets.load(np.eye(3))


def test_the_import_is_light():
    code = "import sgdjax.datasets, sys; sys.exit(bool({'jax', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
