"""Estimators: ways to turn a batch into an estimate of the gradient."""

from sgdjax.estimators.base import BatchObjective, Estimate, Estimator
from sgdjax.estimators.plain import Minibatch, minibatch

__all__ = ["BatchObjective", "Estimate", "Estimator", "Minibatch", "minibatch"]
