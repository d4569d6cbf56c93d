"""Study, teach and tune stochastic gradient methods in JAX.

Names load on first use, so that `import sgdjax` stays quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from sgdjax import (
        checks,
        datasets,
        diagnostics,
        estimators,
        exact,
        landscapes,
        optim,
        planning,
        plots,
        problems,
        results,
        samplers,
        schedules,
        sweeping,
        theory,
        tuning,
    )
    from sgdjax._pytree import pytree, static
    from sgdjax.engine import method
    from sgdjax.explorer import playground
    from sgdjax.planning import plan
    from sgdjax.results import best, summary
    from sgdjax.solving import solve
    from sgdjax.sweeping import compare, restore_params, sweep
    from sgdjax.tuning import between, recipes, tune, verdict

__all__ = [
    "best",
    "between",
    "checks",
    "compare",
    "datasets",
    "diagnostics",
    "estimators",
    "exact",
    "landscapes",
    "method",
    "optim",
    "plan",
    "planning",
    "playground",
    "plots",
    "problems",
    "pytree",
    "recipes",
    "restore_params",
    "results",
    "samplers",
    "schedules",
    "solve",
    "static",
    "summary",
    "sweep",
    "sweeping",
    "theory",
    "tune",
    "tuning",
    "verdict",
]

_HOME_OF_FUNCTION = {
    "best": "results",
    "between": "tuning",
    "compare": "sweeping",
    "method": "engine",
    "plan": "planning",
    "playground": "explorer",
    "pytree": "_pytree",
    "recipes": "tuning",
    "restore_params": "sweeping",
    "solve": "solving",
    "static": "_pytree",
    "summary": "results",
    "sweep": "sweeping",
    "tune": "tuning",
    "verdict": "tuning",
}


def __getattr__(name: str) -> Any:
    if name in _HOME_OF_FUNCTION:
        return getattr(importlib.import_module(f"sgdjax.{_HOME_OF_FUNCTION[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"sgdjax.{name}")
    raise AttributeError(f"module 'sgdjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
