"""A summary as text: for people, for papers and for spreadsheets."""

import math
import re
from typing import Any

import pandas as pd

from sgdjax._text import counted, in_words, measured, printable, shown
from sgdjax.results.comparisons import HELD_OUT
from sgdjax.results.curves import WORK_TOLERANCE
from sgdjax.results.intervals import CONFIDENCE

_COSTS = ("steps", "epochs", "passes", "seconds")
# Other brackets stay bare: notebooks would typeset an escaped pair as mathematics.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|$&~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
# pandas does not escape these, and LaTeX's default font misprints or rejects them.
_LATEX_SYMBOLS = str.maketrans({"<": "$<$", ">": "$>$", "|": "$|$", "≤": r"$\le$"})


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The main columns of `sj.summary`'s table as rounded, flagged text, less the empty ones."""
    _require_summary(table)
    rows = table.to_dict("records")
    names = list(table.columns)
    labels = [name for name in ("data", "method") if name in names and table[name].nunique() > 1]
    settings = names[names.index("method") + 1 : names.index("metric")]
    shows_work = _work_differs(table)
    text = pd.DataFrame(
        [
            {name: row[name] for name in labels}
            | {in_words(name): _setting(row, name, "") for name in settings}
            | {"passes": shown(row["passes"], 3) if shows_work else ""}
            | _final_cells(row)
            | _target_cells(row, settings)
            | _failure_cells(row, has_worsened=table["worsened"].any())
            for row in rows
        ]
    ).fillna("")
    if table["target"].nunique() == 1:
        text = text.drop(columns="target")
    return text.loc[:, (text != "").any()].map(printable).rename(columns=printable)


def caption(table: pd.DataFrame) -> list[str]:
    """Sentences that say how to read the table, and then its notes."""
    metric, targets = in_words(table["metric"].iloc[0]), table["target"].dropna().unique()
    seeds = " or ".join(map(str, table["seeds"].unique()))
    sentences = [
        f"Final {metric} is that of one seed, at the best settings."
        if seeds == "1"
        else f"Final {metric} is the mean over {seeds} seeds, at the best settings."
    ]
    sentences += _on_work(table)
    if len(targets):
        target = f"of {_in_full(targets[0])}" if len(targets) == 1 else "shown"
        sentences.append(
            f"Work is counted until the mean first reaches the target {metric} {target}, "
            "at the settings that are fastest for that."
        )
    if "passes_to_target" in table:
        sentences.append("A pass over the data is n gradients, wherever a method spends them.")
    if "baseline" in table:
        sentences.append(
            f"Differences from the baseline method are paired by seed{_shared(table)}."
        )
    return [printable(sentence) for sentence in sentences + table.attrs.get("notes", [])]


def to_markdown(table: pd.DataFrame) -> str:
    """`sj.summary`'s table in Markdown, with its caption and notes below it."""

    def escaped(text: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)

    cells = readable(table).map(escaped).rename(columns=escaped)
    body = cells.to_markdown(index=False, disable_numparse=True)
    return f"{body}\n\n{escaped(' '.join(caption(table)))}\n"


def to_latex(table: pd.DataFrame) -> str:
    """`sj.summary`'s table as a `tabular` for the booktabs package, its caption in comments."""

    def finished(escaped: str) -> str:
        # After a line break, a leading bracket or star would be read as an argument.
        return re.sub(r"^[\[*]", r"{\g<0>}", escaped.translate(_LATEX_SYMBOLS))

    style = readable(table).style.hide(axis="index").format(finished, escape="latex")
    body = style.format_index(finished, axis="columns", escape="latex").to_latex(hrules=True)
    return "".join(f"% {sentence}\n" for sentence in caption(table)) + body


def to_csv(table: pd.DataFrame) -> str:
    """All of `sj.summary`'s table, unrounded.

    Text that looks like a formula gets a leading ', and control characters are spelled out.
    """

    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return "'" * bool(_FORMULA_START.match(cell)) + printable(cell)

    return table.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n")


def _require_summary(table: Any) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or {"method", "runs"} - set(table):
        raise ValueError(
            "Expected the table of sj.summary(results), with all its columns and at least one "
            f"row, but got a {type(table).__name__} that is not."
        )


def _work_differs(table: pd.DataFrame) -> bool:
    """Whether the rows' final values are not all within the tolerance of one amount of work."""
    return bool(table["passes"].max() > WORK_TOLERANCE**2 * table["passes"].min())


def _on_work(table: pd.DataFrame) -> list[str]:
    """States the work behind the final values, if methods are compared or runs were cut short."""
    if table["passes"].isna().all() or not ("baseline" in table or table["cut_short"].any()):
        return []
    if not _work_differs(table):
        about = "about " * bool(table["passes"].max() > 1.01 * table["passes"].min())
        passes = counted(float(f"{table['passes'].min():.3g}"), "pass", "passes")
        return [f"Final values are compared at equal work: {about}{passes} over the data."]
    if not table["equal_work"].all():
        return ["Final values are taken after the passes over the data shown, which differ."]
    return ["Final values are compared at equal work, in whole steps: the passes shown."]


def _shared(table: pd.DataFrame) -> str:
    """A clause on the seeds that are paired, unless those are all the seeds."""
    counts = table["paired_seeds"].dropna()
    if (counts == table["seeds"].max()).all():
        return ""
    return f", over the {' or '.join(map(shown, counts.unique()))} seeds that both ran"


def _in_full(target: float) -> str:
    """Unrounded, since a curve may only just reach it."""
    return "" if math.isnan(target) else repr(float(target)).removesuffix(".0")


def _setting(row: dict, name: str, prefix: str) -> str:
    is_edge = name in row[f"{prefix}at_edge"].split(", ")
    return shown(row[prefix + name]) + (" (edge)" if is_edge else "")


def _final_cells(row: dict) -> dict[str, str]:
    mean, interval = measured(row["mean"], row["low"], row["high"])
    if row["failure"]:
        mean = row["failure"]
    elif row["at_floor"]:
        mean, interval = f"{mean} (floor)", ""
    elif row["ends_worse"]:
        mean += " (worse)"
    cells = {f"final {in_words(row['metric'])}": mean, f"{CONFIDENCE:.0%} interval": interval}
    if "baseline" in row:
        paired = measured(row["difference"], row["difference_low"], row["difference_high"])
        is_baseline = row["method"] == row["baseline"]
        cells["paired difference"] = "baseline" if is_baseline else " ".join(paired).strip()
    return cells | {in_words(name): measured(row[name])[0] for name in HELD_OUT if name in row}


def _target_cells(row: dict, settings: list[str]) -> dict[str, str]:
    cells = {"target": _in_full(row["target"])}
    for name in settings:
        if f"fastest_{name}" in row:
            cells[f"fastest {in_words(name)}"] = _setting(row, name, "fastest_")
    for unit in _COSTS:
        if cost := shown(row.get(f"{unit}_to_target"), digits=3):
            cost = f"≤ {cost}" if row["by_first_record"] else cost
        elif unit == "steps" and cells["target"]:
            cost = "not reached"
        cells[f"{unit} to target"] = cost
    return cells


def _failure_cells(row: dict, has_worsened: bool) -> dict[str, str]:
    return {
        "runs diverged": f"{row['diverged']}/{row['runs']}",
        "runs undefined": str(row["undefined"] or ""),
        "ended worse": str(row["worsened"]) if has_worsened else "",
    }
