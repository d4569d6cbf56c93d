"""The metrics that `metrics=`, `test=` and `validation=` stand for."""

import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sgdjax
from sgdjax._pytree import PyTree, pytree
from sgdjax._traces.fingerprints import traced
from sgdjax.engine.metrics import FINITE, Metrics
from sgdjax.engine.step import Carry
from sgdjax.problems import Problem
from sgdjax.problems.composite import Wrapped
from sgdjax.problems.starts import is_function, split
from sgdjax.sweeping.axes import TAKEN_NAMES

FROM_OPTIMUM = ("suboptimality", "squared_distance")
_HELD_OUT = ("test_loss", "test_accuracy", "validation_loss", "validation_accuracy")
_ON_REQUEST = ("accuracy", "gradient_norm", "nonzeros", "noise_scale", "top_curvature")
_BUILT_IN = ("loss", *FROM_OPTIMUM, *_HELD_OUT, *_ON_REQUEST)


class Optimum(NamedTuple):
    """As much of the solution as runs can be measured against.

    Attributes:
        params: The minimiser, or None.
        loss: The least loss, or NaN.
        note: Why either is missing, or what to keep in mind.
    """

    params: PyTree = None
    loss: float = np.nan
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user wants recorded.

    Attributes:
        names: Built-in metrics.
        functions: The user's functions of the parameters.
        held_out: The problems "test" and "validation", as far as they were given.
        is_default: Whether metrics that need a missing optimum may be left out.
    """

    names: tuple[str, ...]
    functions: dict[str, Callable[[PyTree], Any]]
    held_out: dict[str, Problem]
    is_default: bool

    @classmethod
    def of(cls, problem: Problem, metrics: Any, **given: Any) -> "Request":
        """`given` has the arguments `test` and `validation`."""
        held_out = {x: _held_out(problem, x, data) for x, data in given.items() if data is not None}
        if metrics is None:
            return cls(_defaults(problem, held_out), {}, held_out, True)
        names: dict[str, None] = {}
        functions: dict[str, Any] = {}
        for item in metrics if isinstance(metrics, list | tuple) else [metrics]:
            if isinstance(item, Mapping):
                functions.update(item)
            elif callable(item):
                functions[getattr(item, "__name__", "<lambda>")] = item
            else:
                names[_built_in(item, held_out)] = None
        for name, function in functions.items():
            _check_function(name, function, TAKEN_NAMES | {*names, FINITE, "loss", *FROM_OPTIMUM})
        return cls(tuple(names), functions, held_out, False)

    @property
    def needs_optimum(self) -> bool:
        return any(name in FROM_OPTIMUM for name in self.names)

    @property
    def engine_names(self) -> tuple[str, ...]:
        """The built-in metrics that the engine measures. Suboptimality comes from the loss."""
        return tuple(dict.fromkeys(name.replace("suboptimality", "loss") for name in self.names))

    def given(self, optimum: Optimum) -> "Request":
        """The part of the request that can be met."""
        is_known = {
            "suboptimality": not np.isnan(optimum.loss),
            "squared_distance": optimum.params is not None,
        }
        names = tuple(name for name in self.names if is_known.get(name, True))
        if names != self.names and not self.is_default:
            raise ValueError(f"{optimum.note} Use metrics={list(names) or ['loss']}.")
        return dataclasses.replace(self, names=names)

    def for_engine(self, problem: Problem, optimum: Optimum) -> Metrics:
        held_out = {name: data.on_device() for name, data in self.held_out.items()}
        return Metrics(
            held_out.get("test"),
            optimum.params if "squared_distance" in self.names else None,
            self.engine_names,
            tuple(self.functions.items()),
            held_out.get("validation"),
        )

    def check(self, problem: Problem, shapes: Carry) -> None:
        """Traces the metrics that can fail, so that they do so before anything compiles."""
        snapshot = shapes.params, shapes.model_state
        for name, function in self.functions.items():
            _, value = traced(functools.partial(_on_model, function), problem, *snapshot)
            if getattr(value, "shape", None) != ():
                raise ValueError(f"The metric {name!r} must give one number, but gives {value}.")
        if any(name.endswith("accuracy") for name in self.names):
            traced(_first_hit, problem)
        for name, data in self.held_out.items():
            try:
                traced(type(data).loss, data, *snapshot)
            except TypeError as error:
                raise ValueError(
                    f"The {name} problem does not fit the training problem's parameters: {error}"
                ) from error


def solve_for(problem: Problem) -> Optimum:
    """Solves the problem, and keeps what runs can be measured against."""
    solution = sgdjax.solve(problem)
    if not solution.converged:
        return Optimum(note=f"There is no suboptimality or squared distance. {solution.message}")
    params, loss = solution.params, float(solution.loss)
    if getattr(problem, "has_fixed_parts", False):
        # A solution holds the whole module, but runs hold only what is trained.
        params = split(params, getattr(problem, "is_frozen", None)).params
    if solution.unique:
        return Optimum(params, loss)
    if is_function(getattr(problem, "init", None)):
        note = "There is no squared distance: each random start has its own nearest minimiser."
        return Optimum(None, loss, note)
    note = (
        "The minimiser may not be unique. Squared distances are to the one nearest the start, "
        "which not every method heads for."
    )
    return Optimum(params, loss, note)


def least_loss_near(problem: Problem, params: PyTree) -> float:
    """The loss at the local minimum that `params` leads to, or infinity if none is found."""
    solution = sgdjax.solve(_Restarted(problem, params))
    return float(solution.loss) if solution.converged else np.inf


@pytree
class _Restarted(Wrapped):
    """A problem with another starting point."""

    start: PyTree

    def initial(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        return self.start, self.problem.initial(key)[1]


def _held_out(problem: Problem, name: str, given: Any) -> Problem:
    """The held-out problem that is given, or that `given` holds the arguments for."""
    if not isinstance(given, Problem):
        while isinstance(problem, Wrapped):
            problem = problem.problem  # Held-out metrics leave out penalties and constraints.
        # The data of `from_loss` are one argument, even if they are a tuple.
        structure: Any = jax.tree.structure(getattr(problem, "data", None))
        is_whole = structure == jax.tree.structure(given)
        if not hasattr(problem, "held_out") or not (is_whole or isinstance(given, tuple)):
            raise ValueError(
                f"{name} must be a problem on the held-out data, or a tuple of the arguments of "
                f"problem.held_out, such as (X, y), not {reprlib.repr(given)}."
            )
        try:
            return problem.held_out(given) if is_whole else problem.held_out(*given)
        except TypeError as error:
            raise ValueError(f"{name} does not fit problem.held_out: {error}.") from error
    if getattr(given, "classes", None) != getattr(problem, "classes", None):
        raise ValueError(
            f"The {name} problem has other classes than the training problem, so its labels "
            "would be misread. Build it as problem.held_out(X, y)."
        )
    return given


def _defaults(problem: Problem, held_out: dict[str, Problem]) -> tuple[str, ...]:
    from sgdjax.solving import has_optimum

    names = ["loss", *FROM_OPTIMUM] if has_optimum(problem) else ["loss"]
    for name, data in held_out.items():
        names.append(f"{name}_loss")
        with contextlib.suppress(ValueError):  # Only a classifier has an accuracy.
            traced(_first_hit, data)
            names.append(f"{name}_accuracy")
    return tuple(names)


def _on_model(function: Any, problem: Problem, params: PyTree, state: PyTree) -> Any:
    return function(problem.combine(params, state))


def _first_hit(problem: Problem) -> jax.Array:
    return problem.hits(*problem.initial(jax.random.key(0)), problem.take(jnp.zeros(1, jnp.int32)))


def _built_in(name: Any, held_out: dict[str, Problem]) -> str:
    if name not in _BUILT_IN:
        raise ValueError(
            f"There is no metric {name!r}. Choose from {', '.join(_BUILT_IN)}, "
            "or give a function of the parameters as {'name': function}."
        )
    if name in _HELD_OUT and (data := name.partition("_")[0]) not in held_out:
        raise ValueError(f"The metric {name!r} needs held-out data: pass {data}=.")
    return name


def _check_function(name: str, function: Any, taken: set[str]) -> None:
    if not callable(function):
        raise ValueError(f"The metric {name!r} must be a function of the parameters.")
    if name == "<lambda>":
        raise ValueError(
            "Name each metric that is a lambda, as in metrics={'norm': lambda w: ...}."
        )
    if name in taken or not isinstance(name, str) or not name.strip() or "/" in name:
        raise ValueError(f"{name!r} cannot name a metric: it is taken, empty or holds a slash.")
