"""Lazy updates: what a series of SGD or SAGA steps does to a feature that no batch holds.

Such a weight shrinks by `l2`, drifts along SAGA's mean gradient, and is soft-thresholded by `l1`.
With `w = scale * v`, shrinking changes only the scale. What is left of step t is

    v <- soft(v - push[t] * mean_gradient, push[t] * l1),    push[t] = step_size[t] / scale[t + 1]

so v moves in a straight line against the running sum of the pushes, and bends once, where it meets
zero. A few tables of running sums therefore *catch up* any number of steps at once.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from sgdjax._indexing import IN_BOUNDS, entry

#: A window ends before its scale leaves exp(-20) to exp(20), so that v cannot overflow.
_WIDEST_LOG_SCALE = 20.0


class Rates(NamedTuple):
    """What a rule and a regulariser do at each step of a block, by (step, group, column).

    A *column* is one run's weights for one class. A *group* is the features with one regulariser.

    Attributes:
        step_size: What the gradient is multiplied by.
        shrinkage: The share of each weight that `l2` takes away.
        kept: 1 if the rule's average goes on and 0 if it starts anew, or None with no average.
        share: The share that the iterate before the step then gets in that average.
    """

    step_size: jax.Array
    shrinkage: jax.Array
    kept: Any
    share: Any


class Features(NamedTuple):
    """What the runs hold for one feature, by column; or for all, by feature and column.

    Attributes:
        weights: v, as of step `seen`.
        mean_gradient: SAGA's, or None.
        average: What the iterates up to step `seen` add to the window's last average, or None.
        seen: The step up to which it has been caught up, or None if it never falls behind.
    """

    weights: jax.Array
    mean_gradient: Any
    average: Any
    seen: Any


class Window(NamedTuple):
    """The steps of a block from `first` up to `last`, over which v stands for the weights.

    The tables are by (step, group, column), and have one more step than the block.

    Attributes:
        first: The scale is 1 here.
        last: The scale is multiplied back into the weights here.
        scale: Before each step.
        push: See the module.
        pushed: The sum of the sizes of all earlier pushes.
        sign: Of the pushes, by (group, column). It is -1 only in a window of a single step.
        old_share: The share of the first average in the last, or None with no average.
        first_share: That of the first iterate.
        later_shares: The sum over the later iterates of their share times their scale.
        later_pushed: That sum with each term times `pushed`.
    """

    first: jax.Array
    last: jax.Array
    scale: jax.Array
    push: jax.Array
    pushed: jax.Array
    sign: jax.Array
    old_share: Any = None
    first_share: Any = None
    later_shares: Any = None
    later_pushed: Any = None

    @classmethod
    def of(cls, rates: Rates, first: jax.Array, count: jax.Array) -> Self:
        """The longest window from step `first` that ends by step `count`. It is never empty."""
        steps = jnp.arange(len(rates.step_size), dtype=jnp.int32)[:, None, None]
        # Logarithms keep the digits of a small shrinkage, which 1 - shrinkage would round away.
        flips = rates.shrinkage > 1
        logs = jnp.log1p(jnp.where(flips, rates.shrinkage - 2, -rates.shrinkage))
        # A factor of 0 would lose v. This one leaves as little of w as rounding does.
        logs = jnp.maximum(logs, 2 * jnp.log(jnp.finfo(logs.dtype).eps))
        logs = jnp.cumsum(jnp.where(steps >= first, logs, 0), axis=0)
        # Catching up needs pushes of one sign, so a step that flips it is a window of its own.
        is_odd = flips | (rates.step_size < 0) | ~(jnp.abs(logs) <= _WIDEST_LOG_SCALE)
        odd = jnp.min(jnp.where(is_odd & (steps >= first), steps, count))
        last = jnp.maximum(jnp.minimum(odd, count), first + 1)

        is_inside = (steps >= first) & (steps < last)
        after = jnp.where(is_inside, jnp.where(flips, -1, 1) * jnp.exp(logs), 1)
        push = jnp.where(is_inside, rates.step_size / after, 0)
        scale, pushed = _after(1, after), _after(0, jnp.cumsum(jnp.abs(push), axis=0))
        sign = jnp.where(entry(push, first) < 0, -1.0, 1.0)
        window = cls(first, last, scale, push, pushed, sign)
        if rates.share is None:
            return window

        stays = _from_here(jnp.where(is_inside, jnp.log1p(rates.kept - 1 - rates.share), 0))
        shares = jnp.where(is_inside, rates.share * jnp.exp(stays[1:]), 0)
        # Summed from the end, the terms that are left are accurate however the scale falls.
        later = jnp.where(steps > first, shares * scale[:-1], 0)
        return window._replace(
            old_share=jnp.exp(stays[0]),
            first_share=entry(shares, first),
            later_shares=_later(later),
            later_pushed=_later(later * pushed[:-1]),
        )

    def caught_up(self, feature: Features, group: Any, step: jax.Array, problem: Any) -> Features:
        """`feature` as of `step`. The problem's `l1` is that of the feature's group."""

        def at(table: jax.Array, steps: jax.Array) -> jax.Array:
            if not steps.ndim:
                return entry(entry(table, steps), group)
            return table.at[steps, group, jnp.arange(len(steps))].get(**IN_BOUNDS)

        def between(start: jax.Array, stop: jax.Array) -> jax.Array:
            return at(self.pushed, stop) - at(self.pushed, start)

        def averaged(value: Any, anchor: Any, slope: Any, start: Any, stop: Any) -> jax.Array:
            """What steps start + 1 to stop add, on the line through `value` at step `anchor`."""
            shares = at(self.later_shares, start) - at(self.later_shares, stop)
            pushed = at(self.later_pushed, start) - at(self.later_pushed, stop)
            return value * shares - slope * (pushed - at(self.pushed, anchor) * shares)

        v, mean_gradient, average, seen = feature
        drift = 0.0 if mean_gradient is None else entry(self.sign, group) * mean_gradient
        soft = problem.prox
        if not problem.has_prox:
            if average is not None:
                average += averaged(v, seen, drift, seen, step)
            return Features(v - drift * between(seen, step), mean_gradient, average, step)
        if mean_gradient is None and average is None:
            return Features(soft(v, between(seen, step)), None, None, step)

        # The slopes of v against `pushed`, before it meets zero and from there on.
        sooner, later = drift + jnp.sign(v) * problem.l1, soft(drift + jnp.zeros_like(v), 1.0)
        bits = (len(self.pushed) - 1).bit_length()

        def halved(turn: jax.Array, before: jax.Array) -> jax.Array:
            tried = jnp.minimum(before + (jnp.int32(2 ** (bits - 1)) >> turn), step)
            is_short = (v - sooner * between(seen, tried)) * jnp.sign(v) > 0
            return jnp.where(is_short, tried, before)

        # Bisection finds the last step before the bend.
        before = jax.lax.fori_loop(jnp.int32(0), bits, halved, jnp.full(v.shape, seen))
        after = jnp.minimum(before + 1, step)
        span = between(before, after)
        bent = soft(v - sooner * between(seen, before) - drift * span, span)
        if average is not None:
            average += averaged(v, seen, sooner, seen, before)
            average += averaged(bent, after, later, before, step)
        return Features(bent - later * between(after, step), mean_gradient, average, step)


def _after(value: float, table: jax.Array) -> jax.Array:
    return jnp.pad(table, ((1, 0), (0, 0), (0, 0)), constant_values=value)


def _from_here(table: jax.Array) -> jax.Array:
    """For each step and one more, the sum from that step to the end."""
    return jax.lax.cumsum(jnp.pad(table, ((0, 1), (0, 0), (0, 0))), reverse=True)


def _later(table: jax.Array) -> jax.Array:
    return jnp.pad(_from_here(table[1:]), ((0, 1), (0, 0), (0, 0)))
