"""The batch size beyond which larger batches stop saving steps, fitted to a sweep."""

import dataclasses
import math

import numpy as np
from scipy.special import stdtrit

from sgdjax._text import in_full, in_words, printable, shown
from sgdjax.diagnostics.estimated import Estimated
from sgdjax.results.comparisons import Results, named_results
from sgdjax.results.curves import Curve, curves, grouped
from sgdjax.results.goals import Goal
from sgdjax.results.intervals import CONFIDENCE, Work, bootstrap_margins, resampled_work
from sgdjax.results.judging import Contest
from sgdjax.results.selection import edges
from sgdjax.results.targets import Crossing, default_target, fastest

#: Past its critical batch size, the fitted curve can at most halve the steps. Measured steps that
#: fall by more than this factor do not follow it.
_MOST_SAVED = 2.5
_FEWEST_SIZES = 3
#: The fit tries this many values, to this factor beyond the batch sizes on either side.
_CANDIDATES, _REACH = 20_001, 1000


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CriticalBatchSize(Estimated):
    """See `critical_batch_size`.

    Attributes:
        fewest_steps: The fitted steps of an infinitely large batch.
        target: The value of the metric that the runs had to reach.
        steps: The measured steps to the target, by batch size, that were fitted.
    """

    fewest_steps: float
    target: float
    steps: dict[float, int]


def critical_batch_size(
    result: Results,
    metric: str | None = None,
    *,
    target: float | None = None,
    maximize: bool | None = None,
) -> CriticalBatchSize:
    """Fits `steps = fewest_steps * (1 + critical / batch_size)` to the steps to reach a target.

    At the critical batch size, training takes twice the fewest steps and twice the least work
    (McCandlish et al., 2018). Each batch size counts at its fastest settings, so sweep the step
    size too: a batch size whose fastest step size is at the edge of the grid is left out. The steps
    are those of the first record at the target, so take many records. The interval covers
    both the seeds' noise and the scatter about the curve, so one seed gives none.

    Args:
        result: One sweep, over at least three batch sizes.
        metric: By default `suboptimality`, or else `loss`. Its mean over seeds is used.
        target: By default, that of `sj.summary`.
        maximize: Whether more is better. By default, only for names that end in `accuracy`.
    """
    if len(found := named_results(result)) > 1:
        raise ValueError(
            f"The fit takes one sweep, but got {len(found)}. Select one, such as "
            f"result[{found[0].data or found[0].method!r}]."
        )
    goal = Goal.of(result, metric, maximize, target)
    return fit_critical(curves(result, goal), goal.target_on(found[0].data))


def fit_critical(members: list[Curve], given: float | None) -> CriticalBatchSize:
    """`critical_batch_size` of one method's curves, for a target or else the default one."""
    by_size = grouped(members, lambda curve: curve.settings.get("batch_size", math.nan))
    if len(by_size) < _FEWEST_SIZES:
        raise ValueError(
            f"The fit needs {_FEWEST_SIZES} batch sizes or more, but the result has "
            f"{len(by_size)}. Sweep a list such as batch_size=[4, 16, 64, 256, 1024]."
        )
    target = default_target(list(by_size.values())) if given is None else given
    work, notes = {}, []
    for size in sorted(by_size):
        crossing = fastest(by_size[size], target)
        if crossing is None:
            notes.append(f"Batch size {shown(size)} is left out: it never reaches the target.")
        elif crossing.record == 0 or crossing.is_upper_bound:
            notes.append(f"Batch size {shown(size)} is left out: it is there by the first record.")
        elif _is_untuned(crossing, by_size[size], target):
            notes.append(
                f"Batch size {shown(size)} is left out: its fastest step size, "
                f"{shown(crossing.curve.settings['learning_rate'])}, is at the edge of the grid."
            )
        else:
            work[size] = resampled_work(crossing, "step")
    steps = {size: int(one.interval.mean) for size, one in work.items()}
    if len(steps) < _FEWEST_SIZES:
        raise ValueError(
            f"The fit needs the steps to the target {target:.4g} at {_FEWEST_SIZES} batch sizes, "
            f"but has {len(steps)}. {' '.join(notes)} Change target=, or sweep with more epochs, "
            "records or step sizes."
        )
    value, low, high, fewest_steps = _fit(np.array([*work]), [*work.values()])
    if given is None:
        level = f"{printable(in_words(members[0].metric))} {in_full(target)}"
        notes.insert(0, f"It is for the steps to {level}.")
    if not min(steps) <= value <= max(steps):
        side = "larger" if value > max(steps) else "smaller"
        notes.append(f"It lies outside the batch sizes that were fitted, so try {side} ones.")
    if len(members) == len(by_size) and "tuned" not in members[0].sweep.result.attrs:
        notes.append("Each batch size ran at one step size, and tuning that can move it far.")
    return CriticalBatchSize(
        name="critical batch size",
        value=value,
        low=low,
        high=high,
        notes=tuple(notes),
        fewest_steps=fewest_steps,
        target=target,
        steps=steps,
    )


def fitted(contest: Contest, method: str, target: float) -> CriticalBatchSize | None:
    """`fit_critical` of a method in a contest, unless too few batch sizes can be used."""
    try:
        return fit_critical([x for entry in contest.of(method) for x in entry.group], target)
    except ValueError:
        return None


def levels_off(fit: CriticalBatchSize) -> bool:
    """Whether the measured steps stop falling past the critical batch size, as the curve does."""
    beyond = [fit.steps[size] for size in sorted(fit.steps) if size >= fit.value]
    return bool(beyond) and beyond[0] <= _MOST_SAVED * min(beyond)


def _is_untuned(crossing: Crossing, group: list[Curve], target: float) -> bool:
    """Whether only a step size at the edge of the grid is this fast, so the grid is too narrow."""
    inner = fastest(
        [curve for curve in group if "learning_rate" not in edges(curve, group)], target
    )
    return inner is None or inner.record > crossing.record


def _fit(sizes: np.ndarray, work: list[Work]) -> tuple[float, float, float, float]:
    """The critical size by least squares on log steps, its profile interval, and the fewest steps.

    The best fit can lie at 0 or at infinity, where a local optimiser's covariance would mislead.
    """
    candidates = np.geomspace(sizes.min() / _REACH, sizes.max() * _REACH, _CANDIDATES)
    log_fewest = np.log([one.interval.mean for one in work]) - np.log1p(candidates[:, None] / sizes)
    errors, freedom = len(sizes) * log_fewest.var(axis=1), len(sizes) - 2
    best = errors.argmin()
    scatter = errors[best] * stdtrit(freedom, (1 + CONFIDENCE) / 2) ** 2 / freedom
    # Luck that bends the steps as another critical size would leaves no scatter. So measure how far
    # resampling the seeds moves the log steps in that direction.
    bend = candidates[best] / (candidates[best] + sizes)
    bend = (bend - bend.mean()) / np.linalg.norm(bend - bend.mean())
    seeds = min(len(one.seeds) for one in work)
    luck = bootstrap_margins(bend @ [one.changes for one in work], seeds).max() ** 2
    candidates[[0, -1]] = 0, math.inf
    value = float(candidates[best])
    plausible = candidates[errors <= errors[best] + max(scatter, luck)]
    low, high = plausible[[0, -1]].tolist() if seeds > 1 else (math.nan, math.nan)
    return value, low, high, math.exp(log_fewest[best].mean()) if value < math.inf else 0.0
