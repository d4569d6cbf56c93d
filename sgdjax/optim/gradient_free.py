"""The baseline that uses no gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdjax._pytree import PyTree
from sgdjax.optim._rules import (
    Objective,
    Rule,
    check_count,
    check_rate,
    flatten,
    rate_at,
    searching_rule,
)
from sgdjax.optim.protocols import ExtraPasses


class RandomSearchState(NamedTuple):
    """The steps taken, the key, the start (if not `local`) and the last step's work."""

    steps: jax.Array
    key: jax.Array
    start: jax.Array | None
    work: ExtraPasses


def random_search(
    learning_rate: optax.ScalarOrSchedule,
    draws: ArrayLike = 1,
    *,
    local: bool = True,
    seed: ArrayLike = 0,
) -> Rule:
    """Keeps the best of the current point and of random draws, `w + learning_rate * normal`.

    It needs the extra arguments `value` and `value_fn`, and ignores the gradient. All candidates
    of a step are judged on the same batch.

    Args:
        learning_rate: The standard deviation of a draw in each coordinate.
        draws: How many candidates a step tries.
        local: Draw around the best point so far. If False, always draw around the start.
        seed: Seeds the draws. A sweep mixes each run's own seed into it.

    Example:
        >>> optimizer, w = random_search(1.0, draws=100), jnp.array(1.0)
        >>> state = optimizer.init(w)
        >>> updates, state = optimizer.update(0 * w, state, w, value=w**2, value_fn=jnp.square)
        >>> bool(abs(w + updates) < 0.1)
        True
    """
    check_rate(learning_rate)
    check_count(draws=draws)

    def init(params: PyTree) -> RandomSearchState:
        start = None if local else flatten(params)[0]
        steps = jnp.zeros((), jnp.int32)
        return RandomSearchState(steps, jax.random.key(seed), start, ExtraPasses.of(0))

    def update(
        gradient: PyTree,
        state: RandomSearchState,
        params: PyTree,
        *,
        value: jax.Array,
        value_fn: Objective,
        **extras: Any,
    ) -> tuple[PyTree, RandomSearchState]:
        point, restore = flatten(params)
        centre = point if state.start is None else state.start
        spread = jnp.asarray(rate_at(learning_rate, state.steps), point.dtype)
        key = jax.random.fold_in(state.key, state.steps)

        def try_draw(draw: jax.Array, best: tuple[jax.Array, jax.Array]) -> Any:
            # Drawn in float32, so that a seed gives the same search with x64 on or off.
            noise = jax.random.normal(jax.random.fold_in(key, draw), point.shape, jnp.float32)
            candidate = centre + spread * noise.astype(point.dtype)
            loss = value_fn(restore(candidate)).astype(best[1].dtype)
            return optax.tree.where(loss < best[1], (candidate, loss), best)

        work = ExtraPasses.of(draws)
        best, _ = jax.lax.fori_loop(0, work.passes, try_draw, (point, jnp.asarray(value)))
        steps = optax.safe_increment(state.steps)
        return restore(best - point), state._replace(steps=steps, work=work)

    return searching_rule("random_search", Rule(init, update))
