"""The sampling, batch size, step sizes and length with which plain SGD reaches a tolerance."""

from sgdjax.planning.api import plan
from sgdjax.planning.costs import StepCost, step_cost
from sgdjax.planning.plans import Plan, recipe
from sgdjax.planning.schedules import DecaySchedule

__all__ = ["DecaySchedule", "Plan", "StepCost", "plan", "recipe", "step_cost"]
