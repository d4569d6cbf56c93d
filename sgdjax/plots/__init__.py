"""Plots of results. Each takes Matplotlib axes as `ax`, or makes them, and returns them."""

from sgdjax.plots.contours import paths, tracks
from sgdjax.plots.grids import heatmap
from sgdjax.plots.predictions import prediction
from sgdjax.plots.progress import convergence
from sgdjax.plots.work import batch_size

__all__ = ["batch_size", "convergence", "heatmap", "paths", "prediction", "tracks"]
