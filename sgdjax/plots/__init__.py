"""Plots of results. Each takes Matplotlib axes as `ax`, or makes them, and returns them."""

from sgdjax.plots.batch_size import batch_size
from sgdjax.plots.convergence import convergence
from sgdjax.plots.figures import FigureOptions
from sgdjax.plots.heatmap import heatmap
from sgdjax.plots.paths import paths, tracks
from sgdjax.plots.predictions import prediction
from sgdjax.plots.profiles import profile, ranks
from sgdjax.plots.scaling import steps_to_target
from sgdjax.plots.step_size import best_step_size, sensitivity

__all__ = [
    "FigureOptions",
    "batch_size",
    "best_step_size",
    "convergence",
    "heatmap",
    "paths",
    "prediction",
    "profile",
    "ranks",
    "sensitivity",
    "steps_to_target",
    "tracks",
]
