"""What an update cost, read from the optimizer's state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


class ExtraPasses(NamedTuple):
    """Put this anywhere in a rule's state to have its last step charged `passes` more passes."""

    passes: ArrayLike

    @classmethod
    def of(cls, passes: ArrayLike) -> "ExtraPasses":
        """Holds `passes` in one dtype, so that the state's type never changes."""
        return cls(jnp.asarray(passes, jnp.int32))


_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def batch_passes(state: optax.OptState) -> ArrayLike:
    """Passes over the batch in the step that gave `state`, the step's own gradient included.

    Each evaluation of the objective, with or without its gradient, is one pass, and so is each
    Hessian-vector product. A dense Hessian is one for each parameter. Optax's line searches are
    counted wherever they sit in a chain. A rule that evaluates nothing gives the Python number 1.

    >>> batch_passes(optax.adam(0.1).init(jnp.zeros(3)))
    1
    """
    passes: Any = 1
    for part in jax.tree.leaves(state, lambda x: isinstance(x, (ExtraPasses, *_LINE_SEARCHES))):
        if isinstance(part, ExtraPasses):
            passes += part.passes
        elif isinstance(part, _LINE_SEARCHES):
            passes += jnp.asarray(part.info.num_linesearch_steps, jnp.int32)
    return passes
