"""Which settings did best."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from sgdjax.results.comparisons import Results
from sgdjax.results.curves import Curve, curves, tuning_groups

_DEFAULT_PARTS = {"optimizer": "sgd", "sampler": "nice", "estimator": "minibatch"}


class Winner(dict[str, Any]):
    """A method's best settings. `own_parts` names what it ran with in place of a default."""

    own_parts: tuple[str, ...] = ()

    def require_whole(self, shared: Mapping[str, Any]) -> None:
        """Keeps a winner from being run again, under its name, as plain SGD."""
        if missing := [name for name in self.own_parts if name not in self and name not in shared]:
            raise ValueError(
                f"These settings from sj.best lack the {' and '.join(missing)} that they were "
                "tuned with. Use sj.best(results, arguments=methods), and repeat any shared ones."
            )


def best(
    results: Results,
    metric: str | None = None,
    *,
    maximize: bool | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The settings with the best final mean, as arguments for `sj.sweep` or `sj.compare`.

    A setting at which any run diverged never wins. The winner's score is flattered by having
    been picked, so rerun it on fresh seeds before you report it.

    Args:
        results: A sweep, a comparison, or a dict of them.
        metric: By default `suboptimality`, or else `loss`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
        arguments: The arguments that the sweep was given, or the methods that the comparison was
            given. They come back with each grid narrowed to its winner, ready to run again.
            Without them, a hyperparameter that is not a number comes back as its name.

    Returns:
        For a sweep, its `batch_size`, `learning_rate` and `hyperparameters`. For a comparison, a
        dict of those by method, less any method that diverged at every setting. For a dict of
        results, a dict of such answers.

    Examples:
        >>> import sgdjax as sj
        >>> problem = sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])
        >>> result = sj.sweep(problem, batch_size=2, learning_rate=[0.01, 0.1, 9], seeds=1, steps=9)
        >>> sj.best(result)
        {'batch_size': 2, 'learning_rate': 0.1}
    """
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset | xr.DataTree):
        return {
            name: best(result, metric, maximize=maximize, arguments=_for(name, result, arguments))
            for name, result in results.items()
        }
    groups = tuning_groups(curves(results, metric, maximize), by=())
    winners = [curve for curve in map(best_curve, groups) if curve]
    if not winners:
        raise ValueError("Every setting had a run that diverged. Try smaller step sizes.")
    given = arguments or {}
    if isinstance(results, xr.Dataset) or not results.children:
        return _narrowed(given, winners[0])
    return {w.sweep.method: _narrowed(given.get(w.sweep.method, {}), w) for w in winners}


def best_curve(group: list[Curve]) -> Curve | None:
    """The curve that ends best, of those with no diverged run.

    Ties, as at the rounding floor or at full accuracy, go to the one that did best on the way.
    """
    stable = [curve for curve in group if not curve.diverged.any()]
    return min(stable, key=lambda c: (c.sign * c.mean[-1], c.sign * c.mean.sum()), default=None)


def edges(curve: Curve, group: list[Curve]) -> list[str]:
    """The settings of `curve` that lie at an end of a grid which could be extended."""

    def is_edge(name: str, value: Any) -> bool:
        tried = {rival.settings[name] for rival in group}
        if len(tried) < 2 or isinstance(value, bool) or not isinstance(value, int | float):
            return False
        limits = (1, curve.sweep.result.attrs.get("n")) if name == "batch_size" else (0,)
        return value in (min(tried), max(tried)) and value not in limits

    return [name for name in curve.swept if is_edge(name, curve.settings[name])]


def stated_settings(curve: Curve) -> dict[str, Any]:
    """The settings as a user states them: a step size from the theory goes by its rule's name."""
    rule = curve.sweep.result.attrs.get("step_size_rule")
    return curve.settings | ({"learning_rate": rule} if rule in ("theory", "switching") else {})


def _for(name: str, result: Any, arguments: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A dict of sweeps may be keyed by method, as its arguments then are."""
    return (
        arguments.get(name, arguments)
        if arguments and isinstance(result, xr.Dataset)
        else arguments
    )


def _narrowed(arguments: Mapping[str, Any], curve: Curve) -> dict[str, Any]:
    settings = stated_settings(curve)
    narrowed = Winner(arguments)
    narrowed.own_parts = _own_parts(curve)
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


def _own_parts(curve: Curve) -> tuple[str, ...]:
    ran = curve.sweep.result.attrs
    parts = [name for name, default in _DEFAULT_PARTS.items() if ran.get(name, default) != default]
    if ran.get("step_size_rule") == "schedule":
        parts.append("schedule" if "learning_rate" in curve.settings else "learning_rate")
    return tuple(parts)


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
