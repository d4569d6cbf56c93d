"""Full float32 in matrix products."""

import contextlib
from typing import Any

import jax


def full_precision(platform: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Stops an accelerator from rounding the inputs of matrix products to fewer bits.

    A CPU never does that, and asking it not to makes XLA sum in order, four times slower.
    """
    if (platform or jax.default_backend()) == "cpu":
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")
