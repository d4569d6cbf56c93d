"""Sweeps: arguments in, labelled results out."""

from sgdjax.sweeping.api import compare, seconds_per_step, sweep
from sgdjax.sweeping.checkpoints import CheckpointError
from sgdjax.sweeping.labelling import restore_params
from sgdjax.sweeping.running import Progress, reporter
from sgdjax.sweeping.step_sizes import default_learning_rates

__all__ = [
    "CheckpointError",
    "Progress",
    "compare",
    "default_learning_rates",
    "reporter",
    "restore_params",
    "seconds_per_step",
    "sweep",
]
