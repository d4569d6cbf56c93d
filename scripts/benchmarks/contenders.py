"""sgdjax as a contender. Like its peers, it takes a case and its data, and gives a `Run`."""

import functools
from typing import Any

import jax
import numpy as np
import optax

import sgdjax as sj
from scripts.benchmarks.cases import Case, Run, mlp_start
from scripts.benchmarks.tuned import losses


def _mlp_loss(params: Any, example: Any) -> jax.Array:
    return losses("mlp", params, *example)


def sgdjax(case: Case, X: Any, y: np.ndarray) -> Run:
    if case.model == "mlp":
        problem = sj.problems.from_loss(_mlp_loss, (X, y), mlp_start(X.shape[1], y.max() + 1))
    else:
        problem = getattr(sj.problems, case.model)(X, y, l1=case.l1, nonconvex=case.nonconvex)
    sampler = _sampler(case, X)
    optimizer = getattr(sj.optim, case.optimizer, None) or getattr(optax, case.optimizer)
    optimizer = sj.optim.averaged(optimizer) if case.is_averaged else optimizer
    return lambda: sj.sweep(
        problem,
        optimizer=optimizer,
        schedule=sj.schedules.inverse_time if case.decays else None,
        sampler=sampler,
        estimator=getattr(sj.estimators, case.estimator),
        batch_size=None if case.sampler == "full" else case.batch_sizes,
        learning_rate=case.learning_rates,
        seeds=case.seeds,
        epochs=case.epochs,
        records=case.records,
        metrics=None if case.has_default_metrics else ["loss"],
        keep_params=False,
        progress=False,
    )["loss"].values.reshape(len(case.batch_sizes), case.step_sizes, case.seeds, -1)


def _sampler(case: Case, X: Any) -> Any:
    if case.sampler == "full":
        return sj.samplers.full(X.shape[0])
    factory = getattr(sj.samplers, case.sampler)
    if case.has_importance:
        return functools.partial(factory, importance=np.einsum("ij,ij->i", X, X))
    return factory
