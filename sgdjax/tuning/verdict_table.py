"""The table under a verdict: a row for each method and batch size, in at most 100 columns."""

import functools
import textwrap
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from sgdjax._text import in_words, printable, shown
from sgdjax.tuning.contests import Contest, Entry

WIDTH = 100
_TEXT_COLUMNS = ("method", "other settings", "verdict")


def table(contests: Mapping[str, Contest]) -> str:
    """A table for each data set, under its name."""
    return "\n\n".join(
        f"{printable(data)}\n" * bool(data) + _laid_out(_rows(contest))
        for data, contest in contests.items()
    )


def number(name: str, value: float) -> str:
    """A metric's value: a percentage for an accuracy, and otherwise three or four digits."""
    if name in ("accuracy", "test_accuracy"):
        # Rounding must not make a model look perfect.
        return f"{min(value, 0.999) if value < 1 else value:.1%}"
    return shown(value, 3 if name in ("suboptimality", "squared_distance") else 4)


def setting(name: str, value: Any) -> str:
    """A setting's value. A decay such as 0.9999 needs more digits than a step size."""
    return shown(value, 3 if name == "learning_rate" else 7)


def _rows(contest: Contest) -> list[dict[str, str]]:
    return [
        {"method": entry.method, "batch size": shown(entry.batch_size)}
        | ({} if entry.failure else _measured(contest, entry))
        | {"verdict": _word(contest, entry)}
        for entry in contest.entries
    ]


def _measured(contest: Contest, entry: Entry) -> dict[str, str]:
    curve, held_out = entry.curve, entry.held_out
    others = [
        f"{name}={setting(name, value)}"
        for name, value in curve.settings.items()
        if name not in ("batch_size", "learning_rate") and _varies(contest, entry.method, name)
    ]
    cells = {
        "step size": setting("learning_rate", curve.settings.get("learning_rate")),
        "other settings": " ".join(others),
    }
    if contest.is_race:
        cells |= {"steps to target": shown(entry.steps), "passes to target": shown(entry.passes, 3)}
    else:
        final = f"final {in_words(curve.metric)}"
        cells |= {"steps": shown(entry.steps), final: number(curve.metric, curve.final)}
    if held_out and (contest.is_race or curve.metric != f"test_{held_out.name.lower()}"):
        cells[f"held-out {held_out.name}"] = number(*held_out)
    return cells


def _varies(contest: Contest, method: str, name: str) -> bool:
    values = {curve.settings[name] for entry in contest.of(method) for curve in entry.group}
    return len(values) > 1


def _word(contest: Contest, entry: Entry) -> str:
    if entry.failure:
        return {"more work": "not comparable"}.get(entry.failure, entry.failure)
    words = ["at edge"] * entry.is_confined
    if entry is contest.winner:
        words.insert(0, "use" if contest.is_race or contest.target is None else "closest")
    elif entry in contest.tied:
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
