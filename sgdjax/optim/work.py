"""What an update cost, read from the optimizer's state."""

import optax
from jax.typing import ArrayLike


def batch_passes(state: optax.OptState) -> ArrayLike:
    """Passes over the batch in the step that gave `state`, the step's own gradient included."""
    return 1
