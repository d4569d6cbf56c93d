"""`best`: the winning settings, as arguments to run them again."""

import warnings
from collections.abc import Mapping
from typing import Any

import xarray as xr

from sgdjax.results.comparisons import Results
from sgdjax.results.curves import Curve
from sgdjax.results.goals import Goal, Target
from sgdjax.results.judging import Contest, judge
from sgdjax.results.selection import held_out_note, stated_settings

_DEFAULT_PARTS = {"optimizer": "sgd", "sampler": "nice", "estimator": "minibatch"}


def best(
    results: Results,
    metric: str | None = None,
    *,
    target: Target = None,
    maximize: bool | None = None,
    arguments: Mapping[str, Any] | None = None,
    equal_work: bool = True,
) -> dict[str, Any]:
    """The settings that `sj.verdict` recommends, as arguments for `sj.sweep` or `sj.compare`.

    Of batch sizes that do equally well it is the largest. A setting at which any run diverged never
    wins. The winner's score is flattered by having been picked, so rerun it on fresh seeds before
    you report it.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default the one that `sj.tune` tuned, or `suboptimality`, or else `loss`.
        target: Chooses by the least work to this value, in place of the best final mean. By
            default that of `sj.tune`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        arguments: The arguments that the sweep was given, or the methods that the comparison was
            given. They come back with each grid narrowed to its winner, ready to run again.
            Without them, a hyperparameter that is not a number comes back as its name.
        equal_work: Whether to compare at the work that all settings and methods have done, rather
            than at the end of each run. A run with a schedule is always judged at its end.

    Returns:
        For a sweep, its `batch_size`, `learning_rate` and `hyperparameters`. For a comparison, a
        dict of those by method, without any method that failed at every setting. Unless given
        `arguments`, each also names the optimizer, sampler, estimator and schedule that it ran
        with, where that is not the default. For a dict by data set, a dict of such answers.

    Raises:
        ValueError: If every setting diverged, or did not lower the training loss.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> result = sj.sweep(problem, batch_size=2, learning_rate=[0.01, 0.1, 9], seeds=1, steps=9)
        >>> sj.best(result)
        {'batch_size': 2, 'learning_rate': 0.1}
    """
    judged = judge(results, Goal.of(results, metric, maximize, target), equal_work=equal_work)
    for note in {held_out_note([row.group for row in x.rows]) for x in judged.values()} - {""}:
        warnings.warn(note, stacklevel=2)
    if "" in judged:
        return _arguments(judged[""], results, arguments)
    by_data: Any = results
    return {
        key: _arguments(contest, by_data[key], _for(key, by_data[key], arguments))
        for key, contest in zip(by_data, judged.values(), strict=True)
    }


def _arguments(contest: Contest, results: Any, arguments: Mapping[str, Any] | None) -> Any:
    """The answer for one data set, whose results these are."""
    contest.require_comparable()
    chosen = [row.entry for row in contest.rows]
    winners = {x.method: x.curve for x in chosen if x.has_value and x.failure != "no progress"}
    if not winners and any(curve.undefined.any() for curve in contest.curves):
        metric = contest.curves[0].metric
        raise ValueError(f"At every setting, {metric!r} is NaN or infinite in some run.")
    if not winners:
        raise ValueError(
            "Every setting had a run that diverged, or ended worse than it began. "
            "Try smaller step sizes."
        )
    is_dict = not isinstance(results, xr.Dataset | xr.DataTree)
    if not is_dict and not getattr(results, "children", None):
        return _narrowed(arguments or {}, *winners.values())
    if arguments is None:
        return {name: _narrowed(_part_names(curve), curve) for name, curve in winners.items()}
    return {
        name: _narrowed(arguments.get(name, arguments if is_dict else _part_names(curve)), curve)
        for name, curve in winners.items()
    }


def _for(name: str, result: Any, arguments: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The arguments of one sweep of a dict: its own, or those that all of them share."""
    return (
        arguments.get(name, arguments)
        if arguments and isinstance(result, xr.Dataset)
        else arguments
    )


def _narrowed(arguments: Mapping[str, Any], curve: Curve) -> dict[str, Any]:
    settings = stated_settings(curve)
    narrowed = dict(arguments)
    for name in ("batch_size", "learning_rate"):
        if name in settings:
            narrowed[name] = settings.pop(name)
    if settings:
        given = arguments.get("hyperparameters") or {}
        narrowed["hyperparameters"] = dict(given) | {
            name: _original(value, given[name], curve, name) if name in given else value
            for name, value in settings.items()
        }
    return narrowed


def _part_names(curve: Curve) -> dict[str, str]:
    """The parts that are not the default, by name, since a result cannot hold the parts themselves.

    `sj.compare` refuses a mere name, so the method cannot be run again as plain SGD by mistake.
    """
    ran = curve.sweep.result.attrs
    names = {
        part: ran[part] for part, usual in _DEFAULT_PARTS.items() if ran.get(part, usual) != usual
    }
    if ran.get("step_size_rule") == "schedule":
        names["schedule"] = "schedule"
    return names


def _original(value: Any, given: Any, curve: Curve, name: str) -> Any:
    """The user's own object, where the result could only keep its name."""
    if not isinstance(value, str):
        return value
    if name not in curve.swept:
        return value if isinstance(given, list | tuple) else given
    labels = curve.sweep.result[name].values.tolist()
    original = given[labels.index(value)] if len(given) == len(labels) else value
    # On its own, a sequence would be read as a grid.
    return [original] if isinstance(original, list | tuple) else original
