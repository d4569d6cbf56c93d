"""The script that redraws the paper's experiments."""

import pytest

from scripts.experiments.__main__ import main


def test_the_bounds_hold_on_a_function_that_is_not_convex(tmp_path, capsys):
    main(["--only", "assumptions", "--out", str(tmp_path)])
    tables = capsys.readouterr().out
    assert (tables.count("yes"), tables.count("**no**")) == (3, 0)
    assert (tmp_path / "assumptions.png").read_bytes().startswith(b"\x89PNG")


def test_missing_data_files_are_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--data", str(tmp_path)])
    assert "lacks abalone_scale, a1a" in capsys.readouterr().err
