"""Moved."""

from sgdjax.planning.validate import Measured, Runs

__all__ = ["Measured", "Runs"]
