"""Estimators: ways to turn a batch into an estimate of the gradient."""

from sgdjax.estimators.anchors import Svrg, svrg
from sgdjax.estimators.base import BatchObjective, Estimate, Estimator
from sgdjax.estimators.plain import Minibatch, minibatch
from sgdjax.estimators.tables import Saga, saga

__all__ = [
    "BatchObjective",
    "Estimate",
    "Estimator",
    "Minibatch",
    "Saga",
    "Svrg",
    "minibatch",
    "saga",
    "svrg",
]
