"""Which methods and batch sizes could still win, going by their rough searches.

Each method starts at two neighbouring batch sizes. It moves to smaller ones while that clearly
pays, and to larger ones while they could win. Only *contenders* are then tuned finely: those that
are not clearly behind the best. A plain stochastic method need only keep up with others of its
kind, since its recipe is wanted even where one for finite sums wins.
"""

import math
from collections.abc import Iterable, Sequence

from sgdjax.estimators import Minibatch
from sgdjax.tuning.races import Tuner

#: Beyond the seeds' noise, a rough search may miss by this share of the best value; or by this
#: share of the progress made, if that is less.
_SHARE_OF_VALUE, _SHARE_OF_PROGRESS = 0.3, 0.01
#: Of two that solve the problem, one is behind if its error on the way is so many times larger.
_SLOWER = 10


def first_sizes(sizes: Sequence[int]) -> list[int]:
    """Two of all the `sizes`, near half the root of the last: quick to run, and seldom far off."""
    middle = min(range(len(sizes)), key=lambda i: abs(math.log(4 * sizes[i] ** 2 / sizes[-1])))
    return list(sizes[max(middle - 1, 0) :][:2])


def next_sizes(own: Sequence[Tuner], everyone: Sequence[Tuner], sizes: Sequence[int]) -> list[int]:
    """The further batch sizes to try, for a method whose `own` tuners are in order of size."""
    smallest, largest = own[0], own[-1]
    smaller = [size for size in sizes if size < smallest.batch_size][-1:]
    larger = [size for size in sizes if size > largest.batch_size][:1]
    if len(own) == 1:
        return smaller + larger
    goes_down = not _has_failed(smallest) and all(_is_behind(x, smallest) for x in own[1:])
    is_best = not _has_failed(largest) and all(_is_behind(x, largest) for x in own[:-1])
    goes_up = is_best or _keeps_up(largest, everyone)
    return (smaller if goes_down else []) + (larger if goes_up else [])


def among(own: Sequence[Tuner], everyone: Sequence[Tuner]) -> list[Tuner]:
    """A method's contenders. A batch smaller than its best so far seldom wins, and is slower."""
    kept = [tuner for tuner in own if _keeps_up(tuner, everyone)]
    return [x for x in kept if x.batch_size >= best_of(_rivals(x, kept)).batch_size]


def best_of(tuners: Iterable[Tuner]) -> Tuner:
    def order(tuner: Tuner) -> tuple[bool, bool, float]:
        is_solved = tuner.scorer.is_solved(tuner.leader)
        score = tuner.leader.losses[1] if is_solved else tuner.leader.score
        return _has_failed(tuner), not is_solved, score

    return min(tuners, key=order)


def _keeps_up(tuner: Tuner, everyone: Iterable[Tuner]) -> bool:
    return not _has_failed(tuner) and not _is_behind(tuner, best_of(_rivals(tuner, everyone)))


def _rivals(tuner: Tuner, others: Iterable[Tuner]) -> list[Tuner]:
    return [other for other in others if _is_plain(other) or not _is_plain(tuner)]


def _is_behind(tuner: Tuner, rival: Tuner) -> bool:
    """Whether even the better of its two seeds is clearly worse than both of the rival's."""
    scorer, ours, theirs = rival.scorer, tuner.leader, rival.leader
    if _has_failed(tuner) or _has_failed(rival):
        return _has_failed(tuner)
    if scorer.is_solved(ours) and scorer.is_solved(theirs):
        least = max(scorer.value(theirs.losses[1]), scorer.solved_below(theirs.first_score))
        return scorer.value(ours.losses[1]) > _SLOWER * least
    value, progress = abs(scorer.value(theirs.score)), abs(theirs.first_score - theirs.score)
    margin = min(_SHARE_OF_VALUE * value, _SHARE_OF_PROGRESS * progress)
    rounding = scorer.epsilon * abs(theirs.score)
    return bool(ours.scores[:2].min() > theirs.scores[:2].max() + margin + rounding)


def _has_failed(tuner: Tuner) -> bool:
    return tuner.leader.gain <= 0 or tuner.leader.score == math.inf


def _is_plain(tuner: Tuner) -> bool:
    """Whether it needs no more than a batch at a time."""
    is_minibatch = isinstance(tuner.sweep.estimator, Minibatch)
    return is_minibatch and tuner.batch_size < tuner.sweep.problem.n
