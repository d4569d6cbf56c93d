"""A summary or a ranking as text: for people, for papers and for spreadsheets."""

import re
from typing import Any

import pandas as pd

from sgdjax._text import counted, in_full, in_words, printable, shown
from sgdjax.results import markup, numbers, ranking_tables
from sgdjax.results.comparisons import HELD_OUT
from sgdjax.results.curves import WORK_TOLERANCE
from sgdjax.results.intervals import CONFIDENCE
from sgdjax.results.ranking_tables import Cell
from sgdjax.results.rankings import is_ranking

_COSTS = ("steps", "epochs", "passes", "seconds")
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


def readable(table: pd.DataFrame, *, transpose: bool = False) -> pd.DataFrame:
    """A table as rounded, flagged text.

    Of `sj.summary`'s table it has the main columns, less the empty ones. A ranking becomes methods
    by data sets, or the reverse with `transpose`, and a star marks the best and its ties.
    """
    if is_ranking(table):
        head, rows = ranking_tables.cells(table, transpose)
        return pd.DataFrame([[name, *map(_starred, row)] for name, row in rows], columns=head)
    if transpose:
        raise ValueError("Only the table of sj.results.ranking(results) can be transposed.")
    return _readable_summary(table)


def caption(table: pd.DataFrame, mark: str = "Starred") -> list[str]:
    """Sentences that say how to read the table, and then its notes."""
    is_summary = not is_ranking(table)
    sentences = _summary_caption(table) if is_summary else ranking_tables.caption(table, mark)
    return [printable(sentence) for sentence in sentences + table.attrs.get("notes", [])]


def to_markdown(table: pd.DataFrame, *, math: bool = False, transpose: bool = False) -> str:
    """A table in Markdown, with its caption and notes below it.

    Args:
        table: From `sj.summary`, or from `sj.results.ranking`. A ranking becomes methods by data
            sets, with the best and its ties in bold.
        math: Whether what lies between dollar signs in a name is mathematics.
        transpose: Whether a ranking has a row for each data set, rather than for each method.
    """

    def escaped(text: str) -> str:
        return markup.markdown(text, math)

    if is_ranking(table):
        head, rows = ranking_tables.cells(table, transpose)
        lines = [[escaped(name), *map(_in_markdown, row)] for name, row in rows]
        cells = pd.DataFrame(lines, columns=head)
    else:
        cells = readable(table, transpose=transpose).map(escaped)
    body = cells.rename(columns=escaped).to_markdown(index=False, disable_numparse=True)
    return f"{body}\n\n{' '.join(map(escaped, caption(table, 'Bold')))}\n"


def to_latex(table: pd.DataFrame, *, math: bool = False, transpose: bool = False) -> str:
    """A table as a `tabular` for the booktabs package, with its caption and notes in comments.

    The arguments are those of `to_markdown`. A ranking has each interval below its mean.
    """

    def escaped(text: str) -> str:
        return markup.latex(text, math)

    if is_ranking(table):
        head, rows = ranking_tables.cells(table, transpose)
        lines = [line for name, row in rows for line in _in_latex(escaped(name), row)]
        sentences = caption(table, "Bold")
        if any(cell.interval and "e" in cell.text for _, row in rows for cell in row):
            sentences.insert(1, "An interval has the power of ten of its mean.")
        # Without LaTeX's usual space between columns, three data sets fit a column of text.
        columns = "@{}l" + r"@{\hspace{0.8em}}c" * (len(head) - 1) + "@{}"
    else:
        cells = readable(table, transpose=transpose)
        head, lines = list(cells), cells.map(escaped).values.tolist()
        sentences, columns = caption(table), "l" * len(head)
    heading, *body = (" & ".join(line) + r" \\" for line in [list(map(escaped, head)), *lines])
    comments = [f"% {escaped(sentence)}" for sentence in sentences]
    start = [f"\\begin{{tabular}}{{{columns}}}", r"\toprule", heading, r"\midrule"]
    return "\n".join([*comments, *start, *body, r"\bottomrule", r"\end{tabular}", ""])


def to_csv(table: pd.DataFrame) -> str:
    """All of a summary or a ranking, unrounded.

    Text that looks like a formula gets a leading ', and control characters are spelled out.
    """

    def inert(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return ("'" if _FORMULA_START.match(cell) else "") + printable(cell)

    return table.map(inert).rename(columns=inert).to_csv(index=False, lineterminator="\r\n")


def _starred(cell: Cell) -> str:
    return f"{cell.text}{'*' * cell.is_bold} {cell.interval}".strip()


def _in_markdown(cell: Cell) -> str:
    bold = "**" if cell.is_bold else ""
    return f"{bold}{cell.text}{bold} {cell.interval}".strip()


def _in_latex(name: str, row: list[Cell]) -> list[list[str]]:
    """A line of means, and one of their intervals if there are any."""
    means, intervals = [name], [""]
    for cell in row:
        mean, interval = markup.latex_number(cell.text, cell.low, cell.high)
        means.append(f"\\textbf{{\\boldmath{mean}}}" if cell.is_bold else mean)
        intervals.append(interval and f"\\raisebox{{0.4ex}}{{\\scriptsize{interval}}}")
    return [means, intervals] if any(intervals) else [means]


def _readable_summary(table: pd.DataFrame) -> pd.DataFrame:
    _require_summary(table)
    names = list(table.columns)
    labels = [name for name in ("data", "method") if name in names and table[name].nunique() > 1]
    settings = names[names.index("method") + 1 : names.index("metric")]
    shows_work, specs = _work_differs(table), _formats(table)
    as_text = {
        prefix + name: numbers.settings_column(name, table[prefix + name].tolist())
        for prefix in ("", "fastest_")
        for name in settings
        if prefix + name in table
    }
    rows = table.assign(**as_text).to_dict("records")
    text = pd.DataFrame(
        [
            {name: row[name] for name in labels}
            | {in_words(name): _setting(row, name, "") for name in settings}
            | {"passes": shown(row["passes"], 3) if shows_work else ""}
            | _final_cells(row, specs)
            | _target_cells(row, settings)
            | _failure_cells(row, has_worsened=table["worsened"].any())
            for row in rows
        ]
    ).fillna("")
    if table["target"].nunique() == 1:
        text = text.drop(columns="target")
    return text.loc[:, (text != "").any()].map(printable).rename(columns=printable)


def _summary_caption(table: pd.DataFrame) -> list[str]:
    metric, targets = in_words(table["metric"].iloc[0]), table["target"].dropna().unique()
    seeds = " or ".join(map(str, table["seeds"].unique()))
    sentences = [
        f"Final {metric} is that of one seed, at the best settings."
        if seeds == "1"
        else f"Final {metric} is the mean over {seeds} seeds, at the best settings."
    ]
    sentences += _on_work(table)
    if len(targets):
        target = f"of {in_full(targets[0])}" if len(targets) == 1 else "shown"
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
    return sentences


def _require_summary(table: Any) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or {"method", "runs"} - set(table):
        raise ValueError(
            "Expected the table of sj.summary(results) or of sj.results.ranking(results), with all "
            f"its columns and at least one row, but got a {type(table).__name__} that is not."
        )


def _work_differs(table: pd.DataFrame) -> bool:
    """Whether the rows' final values are not all within the tolerance of one amount of work."""
    return bool(table["passes"].max() > WORK_TOLERANCE**2 * table["passes"].min())


def _on_work(table: pd.DataFrame) -> list[str]:
    """States the work behind the final values, if methods are compared or runs were cut short."""
    if table["passes"].isna().all() or not ("baseline" in table or table["cut_short"].any()):
        return []
    if not _work_differs(table):
        about = "about " if table["passes"].max() > 1.01 * table["passes"].min() else ""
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


def _setting(row: dict, name: str, prefix: str) -> str:
    is_edge = name in row[f"{prefix}at_edge"].split(", ")
    return row[prefix + name] + (" (edge)" if is_edge else "")


def _formats(table: pd.DataFrame) -> dict[str, str]:
    """The format of each column of measured values, and of its intervals."""
    columns = {
        "mean": ["mean", "low", "high"],
        "difference": ["difference", "difference_low", "difference_high"],
    } | {name: [name] for name in HELD_OUT}
    return {
        name: numbers.column_format(table[own].values)
        for name, own in columns.items()
        if name in table
    }


def _final_cells(row: dict, specs: dict[str, str]) -> dict[str, str]:
    mean = numbers.formatted(row["mean"], specs["mean"])
    interval = numbers.interval(row["low"], row["high"], specs["mean"])
    if row["failure"]:
        mean = row["failure"]
    elif row["at_floor"]:
        mean, interval = f"{mean} (floor)", ""
    elif row["ends_worse"]:
        mean += " (worse)"
    cells = {f"final {in_words(row['metric'])}": mean, f"{CONFIDENCE:.0%} interval": interval}
    if "baseline" in row:
        paired = (
            numbers.formatted(row["difference"], specs["difference"]),
            numbers.interval(row["difference_low"], row["difference_high"], specs["difference"]),
        )
        is_baseline = row["method"] == row["baseline"]
        cells["paired difference"] = "baseline" if is_baseline else " ".join(paired).strip()
    held_out = [name for name in HELD_OUT if name in row]
    return cells | {in_words(name): numbers.formatted(row[name], specs[name]) for name in held_out}


def _target_cells(row: dict, settings: list[str]) -> dict[str, str]:
    cells = {"target": in_full(row["target"])}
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
