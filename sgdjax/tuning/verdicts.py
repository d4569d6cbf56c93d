"""`verdict`: what to use, in a few plain sentences."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from sgdjax._text import counted, in_words, printable, shown
from sgdjax.results.comparisons import HELD_OUT, Results
from sgdjax.results.goals import Goal, Target, is_share
from sgdjax.results.judging import Contest, Entry, judge_batch_sizes
from sgdjax.results.numbers import setting
from sgdjax.tuning.knees import on_batch_sizes
from sgdjax.tuning.verdict_code import has_schedule, optax_lines
from sgdjax.tuning.verdict_held_out import on_held_out
from sgdjax.tuning.verdict_table import in_seconds, number, table

#: A value of each built-in metric, in words.
_VALUES = {
    "suboptimality": "a training loss {} above the least possible",
    "squared_distance": "a squared distance of {} from the best parameters",
    "loss": "a training loss of {}",
    "accuracy": "a training accuracy of {}",
    "validation_loss": "a validation loss of {}",
    "validation_accuracy": "a validation accuracy of {}",
    "test_loss": "a held-out loss of {}",
    "test_accuracy": "a held-out accuracy of {}",
    "test_rmse": "a held-out RMSE of {}",
}
#: The package's schedules and samplers, in words.
_PARTS = {
    "sj.schedules.linear": "a linear decay",
    "sj.schedules.cosine": "a cosine decay",
    "sj.schedules.warmup_cosine": "a warm-up, a cosine decay",
    "sj.schedules.warmup_stable_decay": "a warm-up, a late decay",
    "shuffle": "reshuffling",
}
#: More rivals than this are left to the table.
_MOST_RIVALS_QUOTED = 2
#: What a method did, if it failed in one way at every batch size.
_FAILURES = {
    "diverged": "diverged (its numbers overflowed) at every setting tried",
    "undefined": "ended with no finite {metric} at every setting tried",
    "no progress": "did not lower the training loss at any setting tried",
    "more work": "has no record early enough to be compared at equal work",
}


class Verdict(str):
    """The sentences of `sj.verdict`, as a string that also holds what they rest on.

    Attributes:
        winner: The `method` to use and its settings. None if all failed, or for several data sets.
        ties: The other methods that cannot be told from it.
        table: A row for each method, or for each batch size of a lone one, as text.
        full_table: A row for each method and batch size. Both have at most 100 columns.
        optax: Python that builds the winner's optimizer, or a comment on why there is none. Empty
            if nothing won.
        by_data: For several data sets, the verdict on each.
    """

    winner: dict[str, Any] | None = None
    ties: tuple[str, ...] = ()
    table: str = ""
    full_table: str = ""
    optax: str = ""
    by_data: Mapping[str, "Verdict"] = {}

    def __repr__(self) -> str:
        return str(self)


def verdict(
    results: Results,
    metric: str | None = None,
    *,
    target: Target = None,
    maximize: bool | None = None,
) -> Verdict:
    """Says in plain sentences which method, batch size and step size to use, and how sure that is.

    With a target, the winner reaches it with the least work. Without one, it ends best at equal
    work. Of its batch sizes that tie with its best and score near it, the largest is recommended.

    Args:
        results: What `sj.tune`, `sj.compare` or `sj.sweep` returned, or a dict of that by data set.
        metric: By default the one that `sj.tune` tuned, or `suboptimality`, or else `loss`.
        target: A value of the metric, or a dict of them by data set. By default that of `sj.tune`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.

    Returns:
        The sentences. Their attributes `table` and `optax` hold a table and the winner's code.

    Example:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> result = sj.sweep(problem, batch_size=2, learning_rate=[0.01, 0.1, 9], seeds=2, steps=9)
        >>> sj.verdict(result).split(". ")[0]
        'Use sgd with batch size 2 and step size 0.1'
    """
    judged = judge_batch_sizes(results, Goal.of(results, metric, maximize, target))
    by_data = {data: _verdict_on(contest) for data, contest in judged.items()}
    if len(by_data) == 1:
        return next(iter(by_data.values()))
    names = {data: printable(data) for data in by_data}
    paragraphs = [f"{names[data]}: {one}" for data, one in by_data.items()]
    whole = Verdict("\n\n".join([*_overall(judged), *paragraphs]))
    whole.by_data, whole.table, whole.full_table = by_data, table(judged), table(judged, True)
    whole.optax = "\n\n".join(
        f"# For {names[d]}:\n{v.optax}" for d, v in by_data.items() if v.optax
    )
    return whole


def _verdict_on(contest: Contest) -> Verdict:
    if (winner := contest.winner) is None:
        sentences = ["There is nothing to recommend.", *_failures(contest), *_advice(contest)]
    else:
        sentences = [
            *_recommendation(contest, winner),
            *_on_baseline(contest, winner),
            *_on_rivals(contest, winner),
            *_failures(contest),
            *_on_one_size(contest, winner),
            *_on_settings(contest, winner),
            *_on_edges(contest, winner),
            *_on_plain_recipe(contest, winner),
            *on_batch_sizes(contest, _with_batches(contest, winner).method),
            *on_held_out(winner),
            *_on_choosing(contest, winner),
        ]
    if any(entry.curve.sweep.result.attrs.get("finished") == 0 for entry in contest.entries):
        sentences.insert(0, "These runs have not finished, so all of this may change.")
    result = Verdict(printable(" ".join(sentences)))
    result.table, result.full_table = table({"": contest}), table({"": contest}, True)
    if winner:
        result.winner = {"method": winner.method, **winner.curve.settings}
        result.ties = tuple(method for method in contest.leaders if method != winner.method)
        result.optax = optax_lines(winner)
        if result.optax.startswith("#") and (plain := contest.best_plain) not in (None, winner):
            result.optax = f"# For {printable(plain.method)}:\n{optax_lines(plain)}"
    return result


def _recommendation(contest: Contest, winner: Entry) -> list[str]:
    curve = winner.curve
    what = f"{winner.method} with {_settings(winner)}"
    work = _work(winner)
    final = _value(curve.metric, number(curve.metric, curve.final))
    floor = ["That is as close as this precision can show."] if curve.at_floor else []
    if contest.target is None:
        after = f"After {work}{',' * bool(winner.recorded('early_stopping', 0))} it has {final}."
        return [f"Use {what}.", *(_solving(winner) or [after, *floor])]
    goal = _value(curve.metric, _in_full(curve.metric, contest.target))
    if winner.crossing:
        at_most = "at most " if winner.crossing.is_upper_bound else ""
        return [f"Use {what}.", f"It reaches the target, {goal}, in {at_most}{work}."]
    is_average = len(curve.seeds) > 1
    return [
        f"The target, {goal}, was not reached{' on average' * is_average}: choose an easier one"
        f"{'' if curve.at_floor else ', or run for longer'}.",
        f"For the best result short of it, use {what}, which has {final} after {work}.",
        *floor,
    ]


def _work(entry: Entry) -> str:
    curve, passes = entry.curve, f"{_passes(entry)} over the data"
    seconds = curve.seconds[curve.end]
    if not math.isnan(seconds):
        passes += f", {in_seconds(seconds)} seconds here"
    work = f"{counted(entry.steps, 'step')} ({passes})"
    if curve.sweep.result.attrs.get("early_stopping"):
        best = curve.step[curve.read("best_record")[:, 0].astype(int).clip(max=curve.end)]
        work += f", going back to its best record (typically step {shown(median_low(best))})"
    return work


def _solving(winner: Entry) -> list[str]:
    if (record := winner.curve.solved_at) is None:
        return []
    there = dataclasses.replace(winner, curve=dataclasses.replace(winner.curve, end=record))
    level = _value("suboptimality", f"within {winner.recorded('solved_below'):g}")
    return [f"It solves the problem in {_work(there)}, to {level.replace('above', 'of')}."]


def _on_baseline(contest: Contest, winner: Entry) -> list[str]:
    """How much better it is than SGD as the textbooks have it, if that ran and is behind."""
    if (baseline := _baseline(contest, winner)) is None:
        return []
    curve, name = baseline.curve, f"The baseline, {baseline.method},"
    if contest.is_race:
        ratio, said = baseline.score.mean / winner.score.mean, f"takes {_gap(contest, baseline)}"
    else:
        is_error = curve.metric in ("suboptimality", "squared_distance")
        is_comparable = is_error and winner.curve.solved_at is None and winner.curve.final > 0
        ratio = curve.final / winner.curve.final if is_comparable else math.nan
        said = f"{'gets to' if curve.solved_at is None else 'has it'} {_gap(contest, baseline)}"
    times = f", {shown(float(f'{ratio:.2g}'))} times as much" if ratio >= 1.1 else ""
    return [f"{name} {said}{times}."]


def _baseline(contest: Contest, winner: Entry) -> Entry | None:
    def is_textbook(entry: Entry) -> bool:
        parts = [entry.recorded(part) for part in ("optimizer", "sampler", "step_size_rule")]
        return parts == ["sgd", "nice", "constant"] and entry.is_plain

    behind = (entry for entry in _rivals(contest, winner) if entry.method not in contest.leaders)
    return next(filter(is_textbook, behind), None)


def _on_plain_recipe(contest: Contest, winner: Entry) -> list[str]:
    plain = contest.best_plain
    if winner.is_plain or plain is None:
        return []
    return [
        f"Of the plain stochastic recipes, which carry over to large models, use {plain.method} "
        f"with {_settings(plain)}."
    ]


def _with_batches(contest: Contest, winner: Entry) -> Entry:
    """The entry whose method the sentences on batch sizes are about: the last one named."""
    return winner if winner.is_plain else contest.best_plain or winner


def _on_choosing(contest: Contest, winner: Entry) -> list[str]:
    was_chosen = len(contest.entries) > 1 or len(winner.group) > 1 or _was_searched(winner)
    if winner.curve.metric in (*HELD_OUT, "test_rmse") and was_chosen:
        return ["The held-out data chose these settings, so new data may do a bit worse."]
    return []


def _rivals(contest: Contest, winner: Entry) -> list[Entry]:
    """The other methods that did not fail, each at its best, in order of rank."""
    others = (contest.best(method) for method in contest.methods if method != winner.method)
    return sorted(filter(None, others), key=lambda entry: entry.order)


def _on_rivals(contest: Contest, winner: Entry) -> list[str]:
    sentences, seeds = [], len(winner.curve.seeds)
    if tied := [x.method for x in _rivals(contest, winner) if x.method in contest.leaders]:
        sentences.append(f"It ties with {_listed(tied)}: these runs cannot tell them apart.")
    said = *contest.leaders, getattr(_baseline(contest, winner), "method", None)
    if behind := [entry for entry in _rivals(contest, winner) if entry.method not in said]:
        is_quoted = len(behind) + len(tied) <= _MOST_RIVALS_QUOTED
        gaps = _listed([x.method + (f" ({_gap(contest, x)})" if is_quoted else "") for x in behind])
        is_sure = min(len(entry.curve.seeds) for entry in (winner, *behind)) > 1
        subject = "On the validation rows it" if "validation" in winner.curve.metric else "It"
        verb = "beats" if is_sure else "was ahead of"
        sentences.append(f"{subject} {verb} {gaps}.")
    if contest.unequal_work:
        sentences.append(contest.unequal_work)
    if seeds == 1:
        sentences.append("With only one seed, any of this may be luck: run more seeds to be sure.")
    return sentences


def _on_one_size(contest: Contest, winner: Entry) -> list[str]:
    """A caveat if the winner had a choice of batch sizes on the way to a target, and others not."""
    others = (contest.of(method) for method in contest.methods if method not in contest.leaders)
    sizes = {x[0].batch_size for x in others if len(x) == 1 and x[0].recorded("sampler") != "full"}
    if not contest.is_race or len(sizes) != 1 or len(contest.of(winner.method)) == 1:
        return []
    return [f"Some ran only at batch size {shown(*sizes)}."]


def _gap(contest: Contest, entry: Entry) -> str:
    """How a method that is behind did at its best."""
    if contest.is_race and entry.curve.goal.unit == "seconds":
        return f"{in_seconds(entry.score.mean)} seconds at best"
    if contest.is_race:
        return f"{_passes(entry)} at best"
    if (record := entry.curve.solved_at) is not None:
        return f"solved in {shown(entry.curve.passes[record], 3)} passes at best"
    after = f", after {_passes(entry)}" if contest.unequal_work else ""
    return f"{number(entry.curve.metric, entry.curve.final)} at best{after}"


def _passes(entry: Entry) -> str:
    return counted(float(f"{entry.passes:.3g}"), "pass", "passes")


def _failures(contest: Contest) -> list[str]:
    """A sentence for each way in which whole methods failed."""
    failed: dict[str, list[str]] = {}
    for method in contest.methods:
        if contest.best(method) is None:
            close = ", but came close enough to tie" if method in contest.leaders else ""
            failed.setdefault(_failure(contest.of(method)) + close, []).append(method)
    return [
        f"{'The method' if len(names) == 1 else 'Each of'} {_listed(names)} {what}."
        for what, names in failed.items()
    ]


def _failure(entries: list[Entry]) -> str:
    reasons = {entry.failure for entry in entries}
    if "not reached" in reasons:
        return "did not reach the target before its runs ended"
    if len(reasons) > 1:
        reasons = {"more work"} & reasons or {"mixed"}
    text = _FAILURES.get(reasons.pop(), "diverged or made no progress at every setting tried")
    return text.format(metric=in_words(entries[0].curve.metric))


def _advice(contest: Contest) -> list[str]:
    if any(entry.failure == "undefined" for entry in contest.entries):
        return ["Check the metric's function."]
    if any(map(_was_searched, contest.entries)):
        return ["Check the data and the loss for extreme values, and widen any range you gave."]
    has_blown_up = any(c.ends_worse for entry in contest.entries for c in entry.group)
    return [f"Try {'smaller' if has_blown_up else 'other'} step sizes, or let sj.tune find them."]


def _on_settings(contest: Contest, winner: Entry) -> list[str]:
    """Which other batch sizes and step sizes of the winning method cannot be told from it."""
    sentences = []
    alike = (e for e in contest.of(winner.method) if e in contest.tied and not e.failure)
    sizes = [entry.batch_size for entry in alike if entry is not winner]
    # Without a target, the sentence on larger batches says as much.
    if sizes and (contest.target is not None or contest.unequal_work):
        noun = "batch sizes" if len(sizes) > 1 else "batch size"
        is_timed = winner.curve.goal.unit == "seconds"
        start = "No" if contest.unequal_work or is_timed else "For the same work, no"
        sentences.append(
            f"{start} clear difference shows at {noun} {_listed([*map(shown, sizes)])}."
        )
    if winner.outcome == "flat":
        return [*sentences, "The exact settings matter little: those near them did as well."]
    fixed = {**winner.curve.settings, "learning_rate": None}
    line = [c for c in winner.group if {**c.settings, "learning_rate": None} == fixed]
    alone = (contest.entry([curve]) for curve in line)
    tied = (one.curve for one in alone if not one.failure and one.ties_with(winner))
    others = [curve.settings for curve in tied if curve.settings != winner.curve.settings]
    if rates := sorted(settings["learning_rate"] for settings in others):
        noun = "step sizes" if len(rates) > 1 else "step size"
        sentences.append(
            f"The best step size is uncertain: no clear difference shows at {noun} "
            f"{_listed([shown(rate, 3) for rate in rates])}."
        )
    return sentences


def _on_edges(contest: Contest, winner: Entry) -> list[str]:
    sentences = []
    if winner.at_edge:
        names = _listed([in_words(name) for name in winner.at_edge])
        verb = "is" if len(winner.at_edge) == 1 else "are"
        sentences.append(
            f"Its {names} {verb} at the edge of the grid, so a wider grid may do better."
        )
    elif winner.is_confined:
        sentences.append("A setting is at an end of its range, so a wider range may do better.")
    if confined := [entry.method for entry in _rivals(contest, winner) if entry.is_confined]:
        sentences.append(
            f"The best settings of {_listed(confined)} are at the edge of those tried, so wider "
            "ones may change the order."
        )
    return sentences


def _overall(judged: Mapping[str, Contest]) -> list[str]:
    """How often each method is the best or ties with it, if methods are compared."""
    tops: dict[str, list[bool]] = {}
    for contest in judged.values():
        for method in contest.methods:
            tops.setdefault(method, []).append(method in contest.leaders)
    if all(len(contest.methods) == 1 for contest in judged.values()):
        return []
    counts = [
        f"{method} on {sum(own)} of {counted(len(own), 'data set')}"
        for method, own in sorted(tops.items(), key=lambda pair: -sum(pair[1]))
    ]
    return [printable(f"Best, or level with the best: {_listed(counts)}.")]


def _settings(entry: Entry) -> str:
    settings, shape = entry.curve.settings, json.loads(entry.recorded("schedule", "") or '[""]')[0]
    phrases = [f"{in_words(name)} {setting(name, value)}" for name, value in settings.items()]
    if entry.recorded("sampler") == "full":
        phrases[0] = "the full batch"
    phrases += filter(None, [_PARTS.get(entry.recorded("sampler"))])
    if entry.curve.is_scheduled or has_schedule(entry):
        phrases += _PARTS.get(shape, "its schedule").split(", ")
    return _listed(phrases)


def _was_searched(entry: Entry) -> bool:
    return bool(json.loads(entry.curve.sweep.result.attrs.get("tuned", "[]")))


def _value(metric: str, text: str) -> str:
    return _VALUES[metric].format(text) if metric in _VALUES else f"{metric} at {text}"


def _in_full(metric: str, target: float) -> str:
    return f"{100 * target:.10g}%" if is_share(metric) else f"{target:.10g}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
