"""What larger batches do: from which size they stop saving steps, or do worse for equal work."""

import json
import math

from sgdjax._text import counted, shown
from sgdjax.diagnostics.critical import CriticalBatchSize, fitted, levels_off
from sgdjax.results.judging import Contest

#: A larger batch saves steps if it needs at most this share of them.
_SAVING = 0.8
_FEWEST_SIZES = 3


def on_batch_sizes(contest: Contest, method: str) -> list[str]:
    """Sentences on what larger batches do for a method."""
    if contest.target is None:
        return _at_equal_work(contest, method)
    entries = contest.of(method)
    question = "from which batch size larger ones stop saving steps"
    if len(entries) < _FEWEST_SIZES:
        return [f"To learn {question}, try at least three batch sizes."]
    if (fit := fitted(contest, method, contest.target)) is None:
        return [f"These runs do not show {question}: {_why_no_fit(contest, method)}."]

    sizes, sentences = sorted(fit.steps), []

    def measured(smaller: float, larger: float) -> str:
        few, many = fit.steps[larger], fit.steps[smaller]
        return (
            f"the target takes {counted(many, 'step')} at batch size {shown(smaller)}, and "
            f"{shown(few)} at {shown(larger)}, with {shown(larger / smaller, 2)} times the "
            "examples in each"
        )

    if fit.value <= sizes[-1] and levels_off(fit):
        start = max([sizes[0], *(size for size in sizes[:-1] if size <= 2 * fit.value)])
        sentences.append(
            f"From a batch size of {_place(fit)}, larger ones stop saving many steps: "
            f"{measured(start, sizes[-1])}."
        )
    elif fit.steps[sizes[-1]] <= _SAVING * min(fit.steps[size] for size in sizes[:-1]):
        sentences.append(
            f"Larger batches still saved steps up to {shown(sizes[-1])}, "
            f"{_limit(contest, method, sizes[-1])}: {measured(*sizes[-2:])}."
        )
    else:
        return [f"The steps vary too irregularly to show {question}."]
    if entries[0].outcome in ("", "fixed") and all(len(e.group) == 1 for e in entries):
        sentences.append("That may change once the step size is tuned for each batch size.")
    return sentences


def _at_equal_work(contest: Contest, method: str) -> list[str]:
    """Without a target there is no level to count steps to, so only final values are compared."""
    entries, best = contest.of(method), contest.best(method)
    dropped = json.loads(entries[0].recorded("dropped_batch_sizes", "[]"))
    sizes = sorted([*(entry.batch_size for entry in entries), *dropped])
    if len(sizes) == 1 or contest.unequal_work or best is None:
        return []
    largest = contest.choice(method).batch_size
    tied = (entry for entry in entries if not entry.failure and entry.ties_with(best))
    largest = max([largest, *(entry.batch_size for entry in tied)])
    if largest == sizes[0]:
        return ["Larger batches do worse for the same work."]
    limit = f", {_limit(contest, method, largest)}" if largest == sizes[-1] else ""
    return [
        f"The largest batch size that does as well for the same work is {shown(largest)}{limit}."
    ]


def _place(fit: CriticalBatchSize) -> str:
    """The critical batch size in words, with its interval as far as the batch sizes cover it."""
    smallest, largest = min(fit.steps), max(fit.steps)
    if fit.value < smallest:
        return f"{shown(smallest)} or less" if smallest > 1 else shown(smallest)
    value, low, high = (_rounded(size) for size in (fit.value, fit.low, fit.high))
    if fit.low < smallest or fit.high > largest:
        return f"very roughly {value}"
    return f"about {value}" if low == high else f"about {value} (between {low} and {high})"


def _rounded(size: float) -> str:
    return shown(round(float(f"{size:.2g}"))) if math.isfinite(size) else ""


def _limit(contest: Contest, method: str, size: float) -> str:
    """Why the fit ends at `size`."""
    last = contest.of(method)[-1]
    if size < last.batch_size:
        return "the largest whose steps could be counted"
    is_all = size >= last.curve.sweep.result.attrs["n"]
    return "which is all the data" if is_all else "the largest tried"


def _why_no_fit(contest: Contest, method: str) -> str:
    arrived = sum(not entry.failure for entry in contest.of(method)) if contest.is_race else 0
    if arrived < _FEWEST_SIZES:
        return "that takes three batch sizes that reach the target"
    return "that takes more records, more step sizes or longer runs"
