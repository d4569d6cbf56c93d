"""Full float32 in matrix products."""

import contextlib
from typing import Any

import jax


def full_precision(precision: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Stops an accelerator from rounding the inputs of matrix products to fewer bits.

    A CPU never does that, and asking it not to makes XLA sum in order, four times slower.

    Args:
        precision: One of JAX's names for a full precision, to ask for it on any device.
    """
    if precision is None and jax.default_backend() == "cpu":
        return contextlib.nullcontext()
    return jax.default_matmul_precision(precision or "highest")
