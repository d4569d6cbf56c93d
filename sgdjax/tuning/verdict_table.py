"""The table under a verdict: a row for each method, in at most 100 columns."""

import functools
import json
import textwrap
from collections.abc import Iterable, Mapping

import numpy as np
from tabulate import tabulate

from sgdjax._text import in_words, printable, shown
from sgdjax.results.goals import is_share
from sgdjax.results.judging import Contest, Entry
from sgdjax.results.numbers import column_format, formatted, setting, settings_column

WIDTH = 100
_TEXT_COLUMNS = ("method", "other settings", "verdict")


def table(contests: Mapping[str, Contest], is_full: bool = False) -> str:
    """A table for each data set, under its name. A full one has a row for each batch size."""
    return "\n\n".join(
        (f"{printable(data)}\n" if data else "") + _laid_out(_rows(contest, is_full))
        for data, contest in contests.items()
    )


def number(name: str, value: float, column: Iterable[float] | None = None) -> str:
    """A metric's value: a percentage for an accuracy, and otherwise three or four digits.

    Given all the values of its `column`, it has the format that they share.
    """
    if is_share(name):
        # Rounding must not make a model look perfect.
        return f"{min(value, 0.999) if value < 1 else value:.1%}"
    digits = 3 if name in ("suboptimality", "squared_distance") else 4
    if column is None:
        return shown(value, digits)
    return formatted(value, column_format([[other] for other in column], digits))


def in_seconds(seconds: float) -> str:
    return np.format_float_positional(seconds, 2, fractional=False, trim="-")


def _rows(contest: Contest, is_full: bool) -> list[dict[str, str]]:
    entries = [entry for method in contest.methods for entry in contest.of(method)]
    if not (is_full or contest.unequal_work) and len(contest.methods) > 1:
        entries = [row for method in contest.methods for row in _quoted(contest, method)]
    scored = [entry for entry in entries if not entry.failure]
    rates = [entry.curve.settings.get("learning_rate") for entry in scored]
    cells = {
        entry: {"step size": rate} | _measured(contest, entry, scored)
        for entry, rate in zip(scored, settings_column("learning_rate", rates), strict=True)
    }
    return [
        {"method": entry.method, "batch size": shown(entry.batch_size)}
        | cells.get(entry, {})
        | {"verdict": _word(contest, entry, entries)}
        for entry in entries
    ]


def _quoted(contest: Contest, method: str) -> list[Entry]:
    """The entry that the sentences speak of: at the settings to use, or else at the best."""
    winner, plain, best = contest.winner, contest.best_plain, contest.best(method)
    if winner and best and method == winner.method:
        # If a rival's row is ahead, only the winner's best batch size shows why it won.
        rivals = (_quoted(contest, other)[0] for other in contest.methods if other != method)
        is_passed = any(not x.failure and x.order < winner.order for x in rivals)
        return [best, winner] if is_passed and best is not winner else [winner]
    if plain and method == plain.method:
        return [plain]
    choice = contest.choice(method)
    return [choice if choice in contest.tied else best or choice]


def _measured(contest: Contest, entry: Entry, scored: list[Entry]) -> dict[str, str]:
    curve, held_out = entry.curve, entry.held_out
    others = [
        f"{name}={setting(name, value)}"
        for name, value in curve.settings.items()
        if name not in ("batch_size", "learning_rate") and _varies(contest, entry.method, name)
    ]
    cells = {"other settings": " ".join(others)}
    if contest.is_race:
        cells |= {"steps to target": shown(entry.steps), "passes to target": shown(entry.passes, 3)}
        if curve.goal.unit == "seconds":
            cells["seconds to target"] = in_seconds(entry.score.mean)
    else:
        final = number(curve.metric, curve.final, [other.curve.final for other in scored])
        cells |= {"steps": shown(entry.steps), f"final {in_words(curve.metric)}": final}
        record = curve.solved_at
        cells["passes to solve"] = "" if record is None else shown(curve.passes[record], 3)
    if held_out and (contest.is_race or curve.metric != f"test_{held_out.name.lower()}"):
        column = [other.held_out.value for other in scored if other.held_out]
        cells[f"held-out {held_out.name}"] = number(*held_out, column)
    return cells


def _varies(contest: Contest, method: str, name: str) -> bool:
    values = {curve.settings[name] for entry in contest.of(method) for curve in entry.group}
    return len(values) > 1 or name in json.loads(contest.choice(method).recorded("tuned", "[]"))


def _word(contest: Contest, entry: Entry, listed: list[Entry]) -> str:
    if entry.failure:
        return {"more work": "not comparable"}.get(entry.failure, entry.failure)
    words = ["at edge"] * entry.is_confined
    if entry is contest.winner:
        words.insert(0, "use" if contest.is_race or contest.target is None else "closest")
    elif any(x is entry or (x.method == entry.method and x not in listed) for x in contest.tied):
        words.insert(0, "tie")
    return ", ".join(words)


def _laid_out(rows: list[dict[str, str]]) -> str:
    """Headers take two lines. If the table is still too wide, its widest cells are wrapped."""
    names = [name for name in max(rows, key=len) if any(row.get(name) for row in rows)]
    align = ["left" if name in _TEXT_COLUMNS else "right" for name in names]
    for widest in range(WIDTH, 2, -2):
        wrap = functools.partial(textwrap.fill, width=widest)
        text = tabulate(
            [[wrap(printable(row.get(name, ""))) for name in names] for row in rows],
            ["\n".join(map(wrap, printable(name).split(" ", 1))) for name in names],
            disable_numparse=True,
            colalign=align,
        )
        # The rule under the headers is as wide as the table, whatever the width of its letters.
        if max(map(len, text.splitlines())) <= WIDTH:
            break
    return "\n".join(line.rstrip() for line in text.splitlines())
