"""`verdict`: what to use, in a few plain sentences."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sgdjax._text import counted, in_words, printable, shown
from sgdjax.optim.export import source, training_step
from sgdjax.results.comparisons import HELD_OUT, Results
from sgdjax.results.goals import Goal, Target, is_share
from sgdjax.results.judging import Contest, Entry, judge_batch_sizes
from sgdjax.results.numbers import setting
from sgdjax.tuning.knees import on_batch_sizes
from sgdjax.tuning.verdict_table import number, table

#: A value of each built-in metric, in words.
_VALUES = {
    "suboptimality": "a training loss {} above the least possible",
    "squared_distance": "a squared distance of {} from the best parameters",
    "loss": "a training loss of {}",
    "accuracy": "a training accuracy of {}",
    "test_loss": "a held-out loss of {}",
    "test_accuracy": "a held-out accuracy of {}",
    "test_rmse": "a held-out RMSE of {}",
}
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
        table: A row for each method and batch size, as text of at most 100 columns.
        optax: Python that builds the winner's optimizer, or a comment on why there is none. Empty
            if nothing won.
        by_data: For several data sets, the verdict on each.
    """

    winner: dict[str, Any] | None = None
    ties: tuple[str, ...] = ()
    table: str = ""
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
    whole.by_data, whole.table = by_data, table(judged)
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
            *_on_held_out(contest, winner),
            *_on_rivals(contest, winner),
            *_failures(contest),
            *_on_settings(contest, winner),
            *_on_edges(contest, winner),
            *on_batch_sizes(contest, winner.method),
        ]
    if any(entry.curve.sweep.result.attrs.get("finished") == 0 for entry in contest.entries):
        sentences.insert(0, "These runs have not finished, so all of this may change.")
    result = Verdict(printable(" ".join(sentences)))
    result.table = table({"": contest})
    if winner:
        result.winner = {"method": winner.method, **winner.curve.settings}
        result.ties = tuple(method for method in contest.leaders if method != winner.method)
        result.optax = _optax_lines(winner)
    return result


def _recommendation(contest: Contest, winner: Entry) -> list[str]:
    curve = winner.curve
    what = f"{winner.method} with {_settings(winner)}"
    work = f"{counted(winner.steps, 'step')} ({_passes(winner)} over the data)"
    final = _value(curve.metric, number(curve.metric, curve.final))
    floor = ["That is as close as this precision can show."] if curve.at_floor else []
    if contest.target is None:
        return [f"Use {what}.", f"After {work} it has {final}.", *floor]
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


def _on_held_out(contest: Contest, winner: Entry) -> list[str]:
    held_out, metric = winner.held_out, winner.curve.metric
    sentences = []
    if held_out and math.isfinite(held_out.value) and metric != f"test_{held_out.name.lower()}":
        name = "RMSE (typical error)" if held_out.name == "RMSE" else held_out.name
        sentences.append(f"Its held-out {name} is then {number(*held_out)}.")
    was_chosen = len(contest.entries) > 1 or len(winner.group) > 1 or _was_searched(winner)
    if metric in (*HELD_OUT, "test_rmse") and was_chosen:
        sentences.append("The held-out data chose these settings, so new data may do a bit worse.")
    return sentences


def _rivals(contest: Contest, winner: Entry) -> list[Entry]:
    """The other methods that did not fail, each at its best, in order of rank."""
    others = (contest.best(method) for method in contest.methods if method != winner.method)
    return sorted(filter(None, others), key=lambda entry: entry.order)


def _tied(contest: Contest, winner: Entry) -> list[Entry]:
    """The other methods that tie, each at the batch size to use."""
    tied = {e.method: e for e in contest.tied if e.method != winner.method and not e.failure}
    choices = {method: contest.choice(method) for method in tied}
    return [one if one in contest.tied else tied[name] for name, one in choices.items()]


def _on_rivals(contest: Contest, winner: Entry) -> list[str]:
    sentences, seeds = [], len(winner.curve.seeds)
    if tied := _tied(contest, winner):
        names = _listed([f"{entry.method} ({_settings(entry)})" for entry in tied])
        sentences.append(f"It ties with {names}: these runs cannot tell them apart.")
    if behind := [
        entry for entry in _rivals(contest, winner) if entry.method not in contest.leaders
    ]:
        gaps = _listed([f"{entry.method} ({_gap(contest, entry)})" for entry in behind])
        is_sure = min(len(entry.curve.seeds) for entry in (winner, *behind)) > 1
        sentences.append(f"It {'beats' if is_sure else 'was ahead of'} {gaps}.")
    if contest.unequal_work:
        sentences.append(contest.unequal_work)
    if seeds == 1:
        sentences.append("With only one seed, any of this may be luck: run more seeds to be sure.")
    return sentences


def _gap(contest: Contest, entry: Entry) -> str:
    """How a method that is behind did at its best."""
    if contest.is_race:
        return f"{_passes(entry)} at best"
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
    if sizes := [entry.batch_size for entry in alike if entry is not winner]:
        noun = "batch sizes" if len(sizes) > 1 else "batch size"
        start = "No" if contest.unequal_work else "For the same work, no"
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


def _optax_lines(winner: Entry) -> str:
    attrs, settings = winner.curve.sweep.result.attrs, dict(winner.curve.settings)
    size = settings.pop("batch_size")
    if attrs.get("estimator", "minibatch") != "minibatch":
        return printable(f"# Optax has no {attrs['estimator']} estimator. Run it with sj.method.")
    if kind := re.search("proximal|projected", attrs.get("step_kind", "")):
        return f"# Optax alone takes no {kind[0]} steps. Run this method with sj.method."
    # A result keeps only the name of a schedule, or of a setting that is not a number.
    is_named = any(isinstance(value, str) for value in settings.values())
    if not attrs.get("factory") or is_named or _was_given_a_schedule(winner):
        return "# The result does not hold all of this optimizer. Build it as you did for the runs."
    imports, call = source(attrs["factory"], settings)
    if (step := training_step(attrs["factory"], settings)) is None:
        return "# A plain Optax loop cannot repeat these runs. Run this method with sj.method."
    if step:
        imports = "\n".join(dict.fromkeys(["import jax", "import optax", imports]))
    sampler = attrs.get("sampler", "nice")
    drawn = "" if sampler in ("nice", "full") else f" (sampler: {printable(sampler)})"
    return (
        f"{imports}\n\n"
        f"batch_size = {size!r}  # The loss is the batch's mean{drawn}, plus any regulariser.\n"
        f"optimizer = {call}\n\n{step}"
    ).rstrip()


def _settings(entry: Entry) -> str:
    settings = entry.curve.settings
    phrases = [f"{in_words(name)} {setting(name, value)}" for name, value in settings.items()]
    if entry.curve.is_scheduled or _was_given_a_schedule(entry):
        phrases.append("its schedule")
    return _listed(phrases)


def _was_given_a_schedule(entry: Entry) -> bool:
    return entry.curve.sweep.result.attrs.get("step_size_rule") in ("schedule", "switching")


def _was_searched(entry: Entry) -> bool:
    return bool(json.loads(entry.curve.sweep.result.attrs.get("tuned", "[]")))


def _value(metric: str, text: str) -> str:
    return _VALUES[metric].format(text) if metric in _VALUES else f"{metric} at {text}"


def _in_full(metric: str, target: float) -> str:
    return f"{100 * target:.10g}%" if is_share(metric) else f"{target:.10g}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
