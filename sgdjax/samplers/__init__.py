"""Samplers: pytrees with a pure `draw(key, step)` that gives a fixed-shape `Batch`."""

from sgdjax.samplers.base import Batch, Sampler, SecondMoments
from sgdjax.samplers.independent import independent
from sgdjax.samplers.partition import partition, subsets
from sgdjax.samplers.replacement import replacement, single
from sgdjax.samplers.uniform import full, nice, shuffle

__all__ = [
    "Batch",
    "Sampler",
    "SecondMoments",
    "full",
    "independent",
    "nice",
    "partition",
    "replacement",
    "shuffle",
    "single",
    "subsets",
]
