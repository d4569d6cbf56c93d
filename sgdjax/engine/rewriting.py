"""Ways to compute a model's losses that give the same values in less time or memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sgdjax._pytree import PyTree, pytree, static
from sgdjax._traces.convolutions import pooling, unfolding
from sgdjax._traces.substitution import substituted
from sgdjax.problems import Problem
from sgdjax.problems.composite import Wrapped


@pytree
class Rewritten(Wrapped):
    """A problem whose losses are computed another way.

    Attributes:
        problem: The original.
        unfolds: Whether convolutions become matrix products over patches of their input (im2col).
            On a CPU that is several times as fast. Pooling is rewritten with them.
        piece: If not None, the most rows whose activations are held at once.
    """

    unfolds: bool = static(default=False)
    piece: int | None = static(default=None)

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        def losses(examples: PyTree) -> tuple[jax.Array, PyTree]:
            return self._call(lambda: self.problem.losses(params, state, examples, key, train))

        if self.piece is None:
            return losses(examples)
        return _in_pieces(lambda examples: losses(examples)[0], examples, self.piece), state

    def hits(self, params: PyTree, state: PyTree, examples: PyTree) -> jax.Array:
        return self._call(lambda: self.problem.hits(params, state, examples))

    def _call(self, function: Callable[[], Any]) -> Any:
        return substituted(function, unfolding, pooling)() if self.unfolds else function()


def rewritten(problem: Problem, unfolds: bool, piece: int | None = None) -> Problem:
    """`Rewritten`, or the problem itself if that would change nothing."""
    return Rewritten(problem, unfolds, piece) if unfolds or piece else problem


def _in_pieces(losses: Callable[[PyTree], jax.Array], examples: PyTree, piece: int) -> jax.Array:
    """`losses(examples)`, a piece at a time. The backward pass computes each piece again."""
    count = len(jax.tree.leaves(examples)[0])
    # The last example is repeated to fill the last piece.
    rows = jnp.minimum(jnp.arange(count + -count % piece), count - 1).reshape(-1, piece)
    pieces = jax.tree.map(lambda leaf: leaf[rows], examples)
    return jax.lax.map(jax.checkpoint(losses), pieces).ravel()[:count]
