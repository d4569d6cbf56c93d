"""What a held-out score is to be read against: its spread over the rows, and two other models.

One is the trivial predictor, which ignores the features. The other is the exact optimum.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax import _xla
from sgdjax._precision import full_precision
from sgdjax.engine.metrics import Snapshot
from sgdjax.problems import LinearProblem, Problem
from sgdjax.solving import has_optimum
from sgdjax.sweeping.labelling import first_snapshot
from sgdjax.sweeping.study import Study
from sgdjax.tuning.races import Confirmed

#: Rows are scored so many at a time, to keep a network's activations small.
_CHUNK = 256
#: A class that training never saw would otherwise have an infinite loss.
_LEAST_SHARE = 1e-6


def of(winners: Sequence[Confirmed], study: Study) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Variables with a value for each of the winners, and attributes for them all."""
    variables: dict[str, list[float]] = {}
    for _, results, (sweep, *_), _ in winners:
        test, is_classifier = sweep.request.held_out["test"], "test_accuracy" in sweep.request.names
        found = {"test_loss_deviation": math.nan}
        if test.n > 1 and (snapshot := first_snapshot(results)):
            with np.errstate(invalid="ignore"):  # The run may have diverged.
                losses, _ = _by_row(test, snapshot, is_classifier)
                found["test_loss_deviation"] = losses.std(ddof=1)
        # A request that leaves out the optimum may do so to save the solve.
        is_wanted = sweep.request.needs_optimum or sweep.problem_settings
        if is_wanted and isinstance(test, LinearProblem) and has_optimum(sweep.problem):
            params = study.solved(sweep.problem).params
            scores = np.full((2, 1), math.nan)
            if params is not None:
                scores = _by_row(test, Snapshot(params, None), is_classifier)
            found |= _named("optimum", scores.mean(-1), is_classifier)
        for name, value in found.items():
            variables.setdefault(name, []).append(value)
    weights = _weights(test)
    # Unequal weights make the rows count as fewer.
    rows = {"test_rows": test.n, "effective_test_rows": weights.sum() ** 2 / (weights**2).sum()}
    return variables, rows | _trivial(sweep.problem, test, is_classifier)


def _named(model: str, means: Any, is_classifier: bool) -> dict[str, float]:
    names = ["loss", "accuracy"] if is_classifier else ["loss"]
    return {f"{model}_test_{name}": float(x) for name, x in zip(names, means, strict=False)}


def _by_row(test: Problem, snapshot: Snapshot, is_classifier: bool) -> np.ndarray:
    """Each row's loss and, for a classifier, its hit."""
    scores = _xla.jit_for(test, _scores, "is_classifier")
    return np.asarray(scores(test.on_device(), snapshot, is_classifier=is_classifier), float)


def _scores(test: Problem, snapshot: Snapshot, is_classifier: bool) -> jax.Array:
    def of_chunk(rows: jax.Array) -> jax.Array:
        examples = test.take(rows)
        losses, _ = test.losses(*snapshot, examples, jax.random.key(0), False)
        return jnp.stack([losses, test.hits(*snapshot, examples) if is_classifier else losses], -1)

    rows = jnp.arange(test.n + -test.n % _CHUNK, dtype=jnp.int32).reshape(-1, _CHUNK) % test.n
    with full_precision():
        return jax.lax.map(of_chunk, rows).reshape(-1, 2)[: test.n].T


def _trivial(problem: Any, test: Any, is_classifier: bool) -> dict[str, float]:
    """The scores of the best constant prediction, for a built-in loss of one target."""
    loss = getattr(problem, "prediction_loss", None)
    if loss is None or type(test) is not type(problem) or np.ndim(problem.y) != 1:
        return {}
    y, weights = np.asarray(problem.y), _weights(problem)
    mean, prediction = np.average(y, weights=weights), math.nan
    if loss.multiclass and problem.classes:
        shares = np.bincount(y.astype(int), weights, len(problem.classes)) / weights.sum()
        prediction = np.log(np.maximum(shares, _LEAST_SHARE))
    elif problem.classes and loss.margins:  # The labels are -1 and +1.
        prediction = 2 * np.arctanh(mean * (1 - _LEAST_SHARE))
    elif loss.name in ("ridge", "huber", "poisson"):
        constants = {"ridge": mean, "huber": np.median(y)}
        prediction = constants[loss.name] if loss.name in constants else math.log(mean)
    else:
        return {}

    def scores(prediction: jax.Array, y: jax.Array) -> list[jax.Array]:
        predictions = jnp.broadcast_to(prediction, (len(y), *prediction.shape))
        return [f(predictions, y) for f in (loss.value, loss.is_right)]

    by_row = jax.device_get(_xla.jit(scores)(np.asarray(prediction), test.y))
    found = _named("trivial", np.average(by_row, -1, _weights(test)), is_classifier)
    if loss.margins and not loss.saturates:
        del found["trivial_test_loss"]  # Log odds are not the best constant under a hinge.
    return found


def _weights(problem: Problem) -> np.ndarray:
    weights = getattr(problem, "sample_weight", None)
    return np.ones(problem.n) if weights is None else np.asarray(weights)
