"""Which settings did best."""

import warnings
from collections.abc import Mapping
from typing import Any

import xarray as xr

from sgdjax._text import in_words
from sgdjax.results.comparisons import HELD_OUT, Results, named_results, training_metric
from sgdjax.results.curves import Curve, curves, in_metric, tuning_groups
from sgdjax.results.equal_work import at_equal_work, is_over_budget

_DEFAULT_PARTS = {"optimizer": "sgd", "sampler": "nice", "estimator": "minibatch"}


def best(
    results: Results,
    metric: str | None = None,
    *,
    maximize: bool | None = None,
    arguments: Mapping[str, Any] | None = None,
    equal_work: bool = True,
) -> dict[str, Any]:
    """The settings with the best final mean, as arguments for `sj.sweep` or `sj.compare`.

    A setting at which any run diverged never wins. The winner's score is flattered by having
    been picked, so rerun it on fresh seeds before you report it.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default the one that `sj.tune` tuned, or `suboptimality`, or else `loss`.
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
        ValueError: If every setting diverged, or ended with a worse loss than it began with.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> result = sj.sweep(problem, batch_size=2, learning_rate=[0.01, 0.1, 9], seeds=1, steps=9)
        >>> sj.best(result)
        {'batch_size': 2, 'learning_rate': 0.1}
    """
    is_dict = not isinstance(results, xr.Dataset | xr.DataTree)
    if any(sweep.data for sweep in named_results(results)) and is_dict:
        by_data: Any = results
        options: dict[str, Any] = {"maximize": maximize, "equal_work": equal_work}
        return {
            name: best(result, metric, arguments=_for(name, result, arguments), **options)
            for name, result in by_data.items()
        }
    found = curves(results, metric, maximize)
    found = at_equal_work(found, by=()) if equal_work else found
    winners = _winners(found, results)
    if note := held_out_note(tuning_groups(found, by=())):
        warnings.warn(note, stacklevel=2)
    if not is_dict and not getattr(results, "children", None):
        return _narrowed(arguments or {}, winners[0])
    by_method = {curve.sweep.method: curve for curve in winners}
    if arguments is None:
        return {name: _narrowed(_part_names(curve), curve) for name, curve in by_method.items()}
    return {
        name: _narrowed(arguments.get(name, arguments if is_dict else _part_names(curve)), curve)
        for name, curve in by_method.items()
    }


def best_curve(group: list[Curve]) -> Curve | None:
    """The curve that ends best, of those in which every run ends with a value.

    Ties, as at the rounding floor or at full accuracy, go to the one that did best on the way.
    """

    def rank(curve: Curve) -> tuple[bool, float, float]:
        on_the_way = curve.mean[: curve.end + 1].mean()
        return is_over_budget(curve), curve.sign * curve.final, curve.sign * on_the_way

    valid = [curve for curve in group if not (curve.diverged | curve.undefined).any()]
    return min(valid, key=rank, default=None)


def failure(group: list[Curve]) -> str:
    """Why none of the curves can win: `diverged` or `undefined`. Empty if one can."""
    if best_curve(group):
        return ""
    return "diverged" if all(curve.diverged.any() for curve in group) else "undefined"


def held_out_note(groups: list[list[Curve]]) -> str:
    """What to tell a user who chooses among settings by a held-out metric; otherwise empty."""
    metric = groups[0][0].metric
    if metric not in HELD_OUT or all(len(group) == 1 for group in groups):
        return ""
    return (
        f"The settings were tuned on {in_words(metric)}, so it overstates how they will do on new "
        "data. Report it on data that had no part in the tuning."
    )


def edges(curve: Curve, group: list[Curve]) -> list[str]:
    """The settings of `curve` that lie at an end of a grid which could be extended."""

    def is_edge(name: str, value: Any) -> bool:
        tried = {other.settings[name] for other in group}
        if len(tried) < 2 or isinstance(value, bool) or not isinstance(value, int | float):
            return False
        limits = (1, curve.sweep.result.attrs.get("n")) if name == "batch_size" else (0,)
        return value in (min(tried), max(tried)) and value not in limits

    return [name for name in curve.swept if is_edge(name, curve.settings[name])]


def stated_settings(curve: Curve) -> dict[str, Any]:
    """The settings as a user states them: a step size from the theory goes by its rule's name."""
    rule = curve.sweep.result.attrs.get("step_size_rule")
    return curve.settings | ({"learning_rate": rule} if rule in ("theory", "switching") else {})


def _winners(found: list[Curve], results: Results) -> list[Curve]:
    """Each method's best curve, unless none of its settings made progress on the training loss."""
    training = in_metric(found, results, training_metric(named_results(results)))

    def makes_progress(curve: Curve) -> bool:
        judged = curve if training[curve].metric == curve.metric else training[curve]
        return not (judged.diverged.any() or judged.ends_worse)

    groups = [group for group in tuning_groups(found, by=()) if any(map(makes_progress, group))]
    if winners := [curve for curve in map(best_curve, groups) if curve]:
        return winners
    if any(curve.undefined.any() for curve in found):
        raise ValueError(f"At every setting, {found[0].metric!r} is NaN or infinite in some run.")
    raise ValueError(
        "Every setting had a run that diverged, or ended worse than it began. "
        "Try smaller step sizes."
    )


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
