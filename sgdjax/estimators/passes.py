"""`mean_gradient` is in `sgdjax.estimators`."""

from sgdjax.estimators.base import mean_gradient

__all__ = ["mean_gradient"]
