"""What infinitely many seeds of SGD would average to, on ridge and quadratic problems."""

from sgdjax.exact.api import applies_to as applies_to
from sgdjax.exact.api import noise_floor, squared_distance, stability_limit, suboptimality
from sgdjax.exact.api import rates_of as rates_of

__all__ = ["noise_floor", "squared_distance", "stability_limit", "suboptimality"]
