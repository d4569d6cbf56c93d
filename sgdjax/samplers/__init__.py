"""Samplers: pytrees with a pure `draw(key, step)` that gives a fixed-shape `Batch`."""

from sgdjax.samplers.base import Batch, Sampler, SecondMoments
from sgdjax.samplers.growing import growing
from sgdjax.samplers.independent import independent
from sgdjax.samplers.partition import partition, subsets
from sgdjax.samplers.replacement import replacement, single
from sgdjax.samplers.uniform import cyclic, full, nice, shuffle, shuffle_once

__all__ = [
    "Batch",
    "Sampler",
    "SecondMoments",
    "cyclic",
    "full",
    "growing",
    "independent",
    "nice",
    "partition",
    "replacement",
    "shuffle",
    "shuffle_once",
    "single",
    "subsets",
]
