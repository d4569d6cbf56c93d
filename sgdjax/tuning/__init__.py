"""Tuning: the best settings of each method at each batch size, without a grid."""

from sgdjax.results.trials import trials
from sgdjax.tuning.api import tune
from sgdjax.tuning.default_methods import recipes
from sgdjax.tuning.ranges import Range, between
from sgdjax.tuning.verdicts import Verdict, verdict

__all__ = ["Range", "Verdict", "between", "recipes", "trials", "tune", "verdict"]
