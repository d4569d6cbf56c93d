"""Estimators: ways to turn a batch into an estimate of the gradient."""

from sgdjax.estimators.base import BatchObjective, Estimate, Estimator, mean_gradient
from sgdjax.estimators.minibatch import Minibatch, minibatch
from sgdjax.estimators.saga import Saga, saga
from sgdjax.estimators.sarah import Sarah, sarah
from sgdjax.estimators.svrg import Svrg, svrg

__all__ = [
    "BatchObjective",
    "Estimate",
    "Estimator",
    "Minibatch",
    "Saga",
    "Sarah",
    "Svrg",
    "mean_gradient",
    "minibatch",
    "saga",
    "sarah",
    "svrg",
]
