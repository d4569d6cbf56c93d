"""Moved."""

import jax
import numpy as np


def default_float() -> np.finfo:
    return np.finfo(jax.dtypes.canonicalize_dtype(float))
