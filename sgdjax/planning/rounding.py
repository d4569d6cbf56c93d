"""Moved."""

from sgdjax.planning.plans import default_float

__all__ = ["default_float"]
