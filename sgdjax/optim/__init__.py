"""Update rules, each a pure Optax transform."""

from sgdjax.optim.first_order import sgd
from sgdjax.optim.work import batch_passes

__all__ = ["batch_passes", "sgd"]
