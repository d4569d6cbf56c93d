"""What infinitely many seeds of SGD would average to, on ridge and quadratic problems."""

from sgdjax.exact.api import noise_floor, squared_distance, stability_limit, suboptimality

__all__ = ["noise_floor", "squared_distance", "stability_limit", "suboptimality"]
