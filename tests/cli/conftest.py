import shlex
from typing import NamedTuple

import numpy as np
import pytest

from sgdjax.cli import main, report


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def sgdjax(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in a folder that holds the LIBSVM file `tiny`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    X = np.random.default_rng(0).normal(size=(20, 2)).round(3)
    rows = [f"{1 if a + row % 3 > 1 else -1} 1:{a} 2:{b}\n" for row, (a, b) in enumerate(X)]
    (tmp_path / "tiny").write_text("".join(rows))

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def without_plots(monkeypatch):
    """Saves the second that drawing takes, in tests of other things."""
    for name in ("_plots", "_tuning_plots"):
        monkeypatch.setattr(report, name, lambda *arguments: ())
