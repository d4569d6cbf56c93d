"""Samplers: pytrees with a pure `draw(key, step)` that gives a fixed-shape `Batch`."""

from sgdjax.samplers.base import Batch, Sampler, SecondMoments
from sgdjax.samplers.subsets import nice

__all__ = ["Batch", "Sampler", "SecondMoments", "nice"]
