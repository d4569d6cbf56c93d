"""A ranking laid out as methods by data sets, and the caption that goes with it."""

import math
from typing import NamedTuple

import pandas as pd

from sgdjax._text import counted, in_full, in_words, printable
from sgdjax.results import numbers
from sgdjax.results.curves import WORK_TOLERANCE, WORK_UNITS
from sgdjax.results.intervals import CONFIDENCE
from sgdjax.results.rankings import is_complete, mean_ranks


class Cell(NamedTuple):
    """A rounded mean, or words in its place, and the interval's ends if they are to be shown."""

    text: str
    low: float = math.nan
    high: float = math.nan
    interval: str = ""
    is_bold: bool = False


def cells(table: pd.DataFrame, transpose: bool) -> tuple[list[str], list[tuple[str, list[Cell]]]]:
    """The headings, and each row's name and cells. Several data sets add the mean ranks."""
    found: dict[tuple[str, str], Cell] = {}
    # Transposed, every column has all the data sets, so they share one format.
    for part in [table] if transpose else [part for _, part in table.groupby("data")]:
        scores = part.loc[part["failure"] == "", ["mean", "low", "high"]].values
        spec = numbers.column_format(scores, 4 if part["measure"].iloc[0] == "final" else 3)
        found |= {(row["method"], row["data"]): _cell(row, spec) for row in part.to_dict("records")}
    methods, data_sets = table["method"].unique(), table["data"].unique()
    grid = [
        [found.get((method, data), Cell("not run")) for data in data_sets] for method in methods
    ]
    names = [printable(data or _score(table)) for data in data_sets]
    if _has_ranks(table):
        names.append("rank")
        for row, rank in zip(grid, mean_ranks(table)[methods], strict=True):
            row.append(Cell(f"{rank:.2f}"))
    methods = list(map(printable, methods))
    if transpose:
        return ["data set", *methods], list(
            zip(names, map(list, zip(*grid, strict=True)), strict=True)
        )
    return ["method", *names], list(zip(methods, grid, strict=True))


def caption(table: pd.DataFrame, mark: str) -> list[str]:
    """Sentences that say how to read the table, in which the best and its ties have `mark`."""
    first, seeds = table.iloc[0], " or ".join(map(str, table["seeds"].unique()))
    metric = in_words(first["metric"])
    if first["measure"] == "final":
        score = f"Final {metric}{_work(table)}, at each method's best settings"
        if first["tuned_on"] != first["metric"]:
            score += f" for {in_words(first['tuned_on'])}"
    else:
        score = (
            f"{WORK_UNITS[first['measure']].capitalize()} until the {metric} reaches "
            f"{_targets(table)}, at each method's fastest settings"
        )
    sentences = {
        f"{score}, on one seed.": seeds == "1",
        f"{score}, for the mean over {seeds} seeds, with {CONFIDENCE:.0%} intervals.": seeds != "1",
        f"{mark}: the best, and those that a paired comparison cannot tell from it.": (
            table["method"].nunique() > 1
        ),
        "Rank is the mean over the data sets.": _has_ranks(table),
        "More work: the method has no record as early as the others' end, so it ranks last.": (
            table["failure"] == "more work"
        ).any(),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def _has_ranks(table: pd.DataFrame) -> bool:
    return min(table[["method", "data"]].nunique()) > 1 and is_complete(table)


def _cell(row: dict, spec: str) -> Cell:
    if row["failure"]:
        return Cell(row["failure"])
    mean = numbers.formatted(row["mean"], spec)
    if row.get("at_floor"):
        return Cell(f"≤ {mean}", is_bold=row["is_tied"])
    low, high = (row["low"], row["high"]) if row["low"] < row["high"] else (math.nan, math.nan)
    return Cell(mean, low, high, numbers.interval(low, high, spec), row["is_tied"])


def _score(table: pd.DataFrame) -> str:
    metric, measure = table[["metric", "measure"]].iloc[0]
    return f"final {in_words(metric)}" if measure == "final" else WORK_UNITS[measure]


def _work(table: pd.DataFrame) -> str:
    """A clause on the work behind the final values."""
    passes = table["passes"].dropna()
    if passes.empty:
        return ""
    if passes.max() <= WORK_TOLERANCE**2 * passes.min():
        about = "about " if passes.max() > 1.01 * passes.min() else ""
        return (
            f" after {about}{counted(float(f'{passes.min():.3g}'), 'pass', 'passes')} over the data"
        )
    span = f" after {passes.min():.3g} to {passes.max():.3g} passes over the data"
    is_equal = table.loc[passes.index, "equal_work"].all()
    return span + (", equal on each data set" if is_equal else ", which differ between methods")


def _targets(table: pd.DataFrame) -> str:
    targets = table.groupby("data", sort=False)["target"].first().dropna()
    if targets.nunique() < 2:
        return in_full(targets.iloc[0]) if len(targets) else "a target"
    return ", ".join(f"{in_full(target)} on {data}" for data, target in targets.items())
