"""Sweeps: arguments in, labelled results out."""

from sgdjax.sweeping.api import compare, sweep
from sgdjax.sweeping.labelling import restore_params
from sgdjax.sweeping.timing import seconds_per_step

__all__ = ["compare", "restore_params", "seconds_per_step", "sweep"]
