"""The sampling, batch size, step sizes and length with which plain SGD reaches a tolerance."""

from sgdjax.planning.api import plan
from sgdjax.planning.plans import Plan, recipe
from sgdjax.planning.schedules import DecaySchedule
from sgdjax.planning.search import StepCost, step_cost

__all__ = ["DecaySchedule", "Plan", "StepCost", "plan", "recipe", "step_cost"]
