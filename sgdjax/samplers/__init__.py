"""Samplers: pytrees with a pure `draw(key, step)` that gives a fixed-shape `Batch`."""

from sgdjax.samplers.base import Batch, Sampler, SecondMoments
from sgdjax.samplers.blocks import partition, subsets
from sgdjax.samplers.coins import independent
from sgdjax.samplers.repeats import replacement, single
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
