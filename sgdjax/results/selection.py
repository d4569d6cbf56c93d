"""The best of some curves, and what to say of it."""

import math
from typing import Any

from sgdjax._text import in_words
from sgdjax.results.comparisons import HELD_OUT
from sgdjax.results.curves import Curve
from sgdjax.results.equal_work import is_over_budget


def best_curve(group: list[Curve]) -> Curve | None:
    """The curve that ends best, of those in which every run ends with a value."""
    valid = [curve for curve in group if not (curve.diverged | curve.undefined).any()]
    return min(valid, key=final_order, default=None)


def final_order(curve: Curve) -> tuple[bool, bool, float, float, float]:
    """Sorts the better final value first.

    Of those that solve the problem, it is the one that takes least work to do so. Other
    ties, as at the rounding floor or at full accuracy, go to the one that did best on the way.
    """
    on_the_way = curve.mean[: curve.end + 1].mean()
    # Another metric can look good by accident, in a run that never lowered the loss.
    is_idle = curve.is_idle and curve.metric != curve.training_metric
    work = math.inf if curve.solved_at is None else curve.passes[curve.solved_at]
    return is_idle, is_over_budget(curve), work, curve.sign * curve.final, curve.sign * on_the_way


def failure(group: list[Curve]) -> str:
    """Why there is no `best_curve`: `diverged` or `undefined`."""
    return "diverged" if all(curve.diverged.any() for curve in group) else "undefined"


def held_out_note(groups: list[list[Curve]]) -> str:
    """What to tell a user who chooses among settings by a held-out metric; otherwise empty."""
    metric = groups[0][0].metric
    if metric not in HELD_OUT or all(len(group) == 1 for group in groups):
        return ""
    return overstated(metric)


def overstated(metric: str) -> str:
    """The warning that goes with settings that were chosen by a held-out metric."""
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
