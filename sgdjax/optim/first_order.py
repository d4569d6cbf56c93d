"""Rules that need only the gradient."""

import optax


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """`w -= learning_rate * g`."""
    return optax.chain(optax.scale_by_learning_rate(learning_rate))
