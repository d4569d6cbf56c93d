"""The sampling, batch size, step sizes and length with which plain SGD reaches a tolerance."""

from sgdjax.planning.api import constants_for as constants_for
from sgdjax.planning.api import plan
from sgdjax.planning.plans import Plan, recipe
from sgdjax.planning.plans import checked_tolerance as checked_tolerance
from sgdjax.planning.schedules import DecaySchedule
from sgdjax.planning.search import StepCost, step_cost
from sgdjax.planning.validate import Measured as Measured
from sgdjax.planning.validate import Measurer as Measurer

__all__ = ["DecaySchedule", "Plan", "StepCost", "plan", "recipe", "step_cost"]
