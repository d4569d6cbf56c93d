"""Plots of results. Each takes Matplotlib axes as `ax`, or makes them, and returns them."""

from sgdjax.plots.batch_size import batch_size
from sgdjax.plots.convergence import convergence
from sgdjax.plots.figures import FigureOptions
from sgdjax.plots.heatmap import heatmap
from sgdjax.plots.paths import paths, tracks
from sgdjax.plots.predictions import prediction
from sgdjax.plots.profiles import profile, ranks

__all__ = [
    "FigureOptions",
    "batch_size",
    "convergence",
    "heatmap",
    "paths",
    "prediction",
    "profile",
    "ranks",
    "tracks",
]
