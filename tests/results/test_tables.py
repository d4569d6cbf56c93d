import csv
import io
import shutil
import subprocess

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.results import numbers, readable, to_csv, to_latex, to_markdown
from tests.support.made_up import GRID, SHAPES, comparison, from_values, lifelike


def named(*names):
    return sj.summary(comparison(**{name: lifelike() for name in names}))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_form_has_every_row(shape):
    table = sj.summary(SHAPES[shape]())
    assert "nan" not in readable(table).to_string().lower()
    assert to_markdown(table).count("|\n") == len(table) + 2
    assert to_latex(table).count("\\\\\n") == len(table) + 1
    assert len(list(csv.DictReader(io.StringIO(to_csv(table))))) == len(table)


def test_cells_carry_their_flags():
    values = [[[8, 2, 1e-7]], [[8, 9, 20]], [[8, 4, float("inf")]]]
    result = from_values(values, batch_size=[1, 2, 4], attrs={"rounding_floor": 1e-7})
    cells = readable(sj.summary(result, target=3))
    assert list(cells["final suboptimality"]) == [
        "1.000e-07 (floor)",
        "2.000e+01 (worse)",
        "diverged",
    ]
    assert list(cells["steps to target"]) == ["≤ 100", "not reached", "not reached"]
    assert list(cells["runs diverged"]) == ["0/1", "0/1", "1/1"]
    assert list(readable(sj.summary(lifelike(**GRID)))["step size"]) == [
        "0.01 (edge)",
        "0.1",
        "0.5",
    ]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ((0.3234567, 0.3234111, 0.3235023), "0.323457 [0.323411, 0.323502]"),
        ((1.234e-5, 0, 3e-5), "1.23e-05 [0.00e+00, 3.00e-05]"),
        ((123.4, 100, 150), "123 [100, 150]"),
        ((1e-9, -0.25, 0.25), "0.0000 [-0.2500, 0.2500]"),
        ((-2.5, np.nan, np.nan), "-2.500 "),
    ],
)
def test_digits_tell_the_ends_of_an_interval_apart(row, text):
    spec = numbers.column_format([row])
    assert f"{numbers.formatted(row[0], spec)} {numbers.interval(*row[1:], spec)}" == text


@pytest.mark.parametrize(
    ("finals", "column"),
    [([0.5, 0.02], ["0.5000", "0.0200"]), ([0.5, 2e-6], ["5.00e-01", "2.00e-06"])],
)
def test_a_column_has_one_number_format(finals, column):
    tree = comparison(
        a=ending_at(*finals[0] * np.array([0.9, 1, 1.1]), learning_rate=0.25),
        b=ending_at(*finals[1] * np.array([0.9, 1, 1.1]), learning_rate=3e-5),
    )
    cells = readable(sj.summary(tree))
    assert list(cells["final suboptimality"]) == column
    assert list(cells["step size"]) == ["2.5e-01", "3e-05"]
    ranked = readable(sj.results.ranking(tree))["final suboptimality"]
    assert [cell.split()[0].rstrip("*") for cell in ranked] == column
    rows = [line.split() for line in sj.verdict(tree).table.splitlines()[3:]]
    assert [row[4] for row in rows] == column and [row[2] for row in rows] == ["2.5e-01", "3e-05"]


def test_csv_keeps_numbers_and_disarms_formulas():
    table = sj.summary(from_values([[0, -1 / 3]], metric="@loss", **{"=name": "-x"}))
    (row,) = csv.DictReader(io.StringIO(to_csv(table)))
    assert (float(row["mean"]), row["metric"], row["'=name"]) == (-1 / 3, "'@loss", "'-x")
    rows = csv.DictReader(io.StringIO(to_csv(named("=1+1", 'a,"b"', "+x"))))
    assert [row["method"] for row in rows] == ["'=1+1", 'a,"b"', "'+x"]


def test_names_stay_text_in_markdown():
    text = to_markdown(named("a|b", "*x* $y$ <i>", "[a](b)", "random_search", "two\nlines"))
    for cell in (r"a\|b", r"\*x\* \$y\$ \<i\>", r"[a\](b)", "random_search", r"two\\nlines"):
        assert f"| {cell} " in text


def test_names_stay_text_in_latex():
    text = to_latex(named("a&b_c", "[red] 5%", "$x$<1", "\\input{x}"))
    for cell in (r"a\&b\_c", r"{[}red] 5\%", r"\$x\$$<$1", r"\textbackslash{}input\{x\}"):
        assert f"\n{cell} &" in text
    assert to_latex(sj.summary(from_values([[8, 1, 1]]))).isascii()


def test_only_a_summary_can_be_formatted():
    table = sj.summary(result := lifelike())
    for other in (result, table[["mean"]], table[:0]):
        with pytest.raises(ValueError, match=r"the table of sj\.summary"):
            to_markdown(other)


@pytest.mark.parametrize("form", [to_csv, to_markdown, to_latex, lambda t: readable(t).to_string()])
def test_escape_codes_are_spelled_out(form):
    code = "\x1b[2J\x9b\u202e"
    result = from_values([[9, 1]], metric=code, attrs={"notes": code}, **{f"rho{code}": code})
    text = form(sj.summary({code: comparison(**{code: result, "b": result}), "c": result}))
    assert "x1b" in text and not set("\x1b\x9b\u202e") & set(text)


def ending_at(*finals, **others):
    return from_values([[9, final] for final in finals], **others)


@pytest.fixture(scope="module")
def ranked():
    low, high = ending_at(1e-5, 1.2e-5, 1.4e-5), ending_at(2, 2.2, 2.4)
    floor = ending_at(1e-7, 1e-7, 1e-7, attrs={"rounding_floor": 1e-7})
    return sj.results.ranking(
        {
            "a_1": {"SGD": high, "$1/k$": low, "η": low},
            "b": {"SGD": floor, "$1/k$": high, "η": ending_at(1, 1, float("inf"))},
        }
    )


def test_a_ranking_is_methods_by_data_sets_with_the_best_and_its_ties_in_bold(ranked):
    lines = to_markdown(ranked).splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:5])
    assert head == ["method", "a_1", "b", "rank"]
    high = "2.20e+00 [1.70e+00, 2.70e+00]"
    assert rows == [
        ["SGD", high, "**≤ 1.00e-07**", "2.00"],
        [r"\$1/k\$", "**1.20e-05** [7.03e-06, 1.70e-05]", high, "1.75"],
        ["η", "**1.20e-05** [7.03e-06, 1.70e-05]", "diverged", "2.25"],
    ]
    assert "after 1 pass over the data" in lines[-1] and "mean over 3 seeds" in lines[-1]
    assert readable(ranked, transpose=True)["SGD"].tolist() == [high, "≤ 1.00e-07*", "2.00"]


def test_a_ranking_in_latex(ranked):
    text = to_latex(ranked, math=True)
    assert (
        r"$1/k$ & \textbf{\boldmath$1.20{\cdot}10^{-5}$} & $2.20{\cdot}10^{0}$ & $1.75$ \\" in text
    )
    assert r"$[0.70, 1.70]$" in text and r"a\_1" in text
    assert text.count(r"\textbf") == 3 and text.isascii()
    assert r"\$1/k\$ &" in to_latex(ranked) and "| $1/k$ " in to_markdown(ranked, math=True)


@pytest.mark.parametrize("measure", ["final", "passes"])
@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "one record selected"])
def test_every_ranking_has_every_form(shape, measure):
    table = sj.results.ranking(SHAPES[shape](), measure=measure)
    for text in (readable(table).to_string(), to_markdown(table), to_latex(table, transpose=True)):
        assert "nan" not in text.lower()
    assert len(list(csv.DictReader(io.StringIO(to_csv(table))))) == len(table)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(ranked, tmp_path):
    odd = sj.results.ranking({name: lifelike() for name in ("a&b_c 5% #", "[x]~^\\", "*{", "λ<1")})
    tables = [to_latex(ranked, math=True), to_latex(odd, transpose=True), to_latex(named("$", "_"))]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        + "\n".join(["", *tables, r"\end{document}"])
    )
    run = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"],
        cwd=tmp_path,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert run.returncode == 0, run.stdout
