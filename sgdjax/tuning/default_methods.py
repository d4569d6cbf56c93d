"""The methods that an expert would try first."""

from typing import Any

from sgdjax import estimators, optim, samplers, schedules
from sgdjax.problems import LinearProblem
from sgdjax.sweeping.problem_factories import ProblemOrFactory, is_factory, problem_at

#: A Hessian costs a pass for each feature, and a run has 20 by default.
_MOST_FOR_NEWTON = 16


def recipes(problem: ProblemOrFactory) -> dict[str, dict[str, Any]]:
    """The methods that `sgdjax tune` tries on a problem, as `sj.tune` takes them.

    | name | method | for |
    |---|---|---|
    | `sgd`, `momentum`, `adam` | Reshuffling, and a linear decay to 0 | Linear models |
    | The same | Reshuffling, a warm-up and a cosine decay | All others, and a factory |
    | `saga` | SAGA with reshuffling, at a constant step size | Linear models with a smooth loss |
    | `adam saga` | `adam` on SAGA's gradients, for features of any scale | The same, without `l1` |
    | `lbfgs` | L-BFGS on the full batch | The same |
    | `newton` | Newton's method, which needs one step | Least squares with up to 16 features |
    | `constant sgd` | Independent batches and a constant step size: the baseline | All |

    Under `l1`, SGD and SAGA take proximal steps.

    Example:
        >>> import sgdjax as sj
        >>> list(sj.recipes(sj.problems.ridge([[1.0], [2.0]], [1.0, 2.0])))
        ['sgd', 'momentum', 'adam', 'saga', 'adam saga', 'lbfgs', 'newton', 'constant sgd']
    """
    smooth = None if is_factory(problem) else problem_at(problem, None).smooth_part()
    schedule = schedules.linear if isinstance(smooth, LinearProblem) else schedules.warmup_cosine
    methods: dict[str, dict[str, Any]] = {
        optimizer.__name__: dict(optimizer=optimizer, sampler=samplers.shuffle, schedule=schedule)
        for optimizer in (optim.sgd, optim.momentum, optim.adam)
    }
    if isinstance(smooth, LinearProblem) and smooth.prediction_loss.curvature:
        methods["saga"] = dict(sampler=samplers.shuffle, estimator=estimators.saga)
        if smooth is problem:
            methods["adam saga"] = methods["adam"] | methods["saga"]
            # Their line search finds the step size.
            full = {"sampler": samplers.full, "learning_rate": 1.0}
            methods["lbfgs"] = dict(optimizer=optim.lbfgs, **full)
            if smooth.name == "ridge" and smooth.X.shape[1] <= _MOST_FOR_NEWTON:
                methods["newton"] = dict(optimizer=optim.newton, **full)
    return methods | {"constant sgd": {}}
