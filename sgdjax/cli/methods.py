"""From the options about methods to the named methods of a comparison."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from sgdjax import estimators, optim, samplers, theory
from sgdjax._text import in_words
from sgdjax.cli import lists
from sgdjax.cli.options import MethodOptions
from sgdjax.problems import LinearProblem

_OPTIMIZERS = (
    *("sgd", "momentum", "adagrad", "rmsprop", "adam"),
    *("polyak", "newton", "bfgs", "lbfgs", "random_search"),
)
_SECOND_ORDER = ("newton", "bfgs", "lbfgs", "optax.lbfgs")
_FOLLOW_THE_GRADIENT_SCALE = ("sgd", "momentum", "optax.sgd")
_ESTIMATORS = ("minibatch", "saga", "svrg")
_SAMPLERS = ("nice", "shuffle", "replacement", "independent", "partition", "single", "full")
_IMPORTANCE = ("uniform", "smoothness", "noise", "both")
_BATCH_SIZES = (1, 8, 64, 256)
_WARM_UP_SHARE = 0.1


def _cosine(steps: int) -> optax.Schedule:
    return optax.cosine_decay_schedule(1.0, steps)


def _linear(steps: int) -> optax.Schedule:
    return optax.linear_schedule(1.0, 0.0, steps)


def _warmup_cosine(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.0, 1.0, int(_WARM_UP_SHARE * steps), steps)


# Named functions, because a checkpoint tells the package's own functions apart by name.
_SCHEDULES = {"cosine": _cosine, "linear": _linear, "warmup-cosine": _warmup_cosine}


class Variant(NamedTuple):
    """One method, in plain values. `batch_size` is None for a sampler that fixes it."""

    optimizer: str
    estimator: str
    sampler: str
    importance: str
    learning_rate: list[float] | str
    batch_size: list[int | str] | None
    hyperparameters: dict[str, Any]

    @property
    def is_plain_sgd(self) -> bool:
        return (self.optimizer, self.estimator) == ("sgd", "minibatch")

    @property
    def description(self) -> str:
        weighting = "" if self.importance == "uniform" else f" weighted by {self.importance}"
        settings = {"batch_size": self.batch_size, "learning_rate": self.learning_rate}
        grids = [
            f"{in_words(name)} {_as_typed(grid)}"
            for name, grid in (settings | self.hyperparameters).items()
            if grid is not None
        ]
        rule = self.optimizer + f" and {self.estimator}" * (self.estimator != "minibatch")
        return "; ".join([f"{rule} with the {self.sampler} sampler{weighting}", *grids])


def variants(options: MethodOptions, problem: LinearProblem) -> dict[str, Variant]:
    """Every combination of the listed parts and step size rules, named by how they differ."""
    optimizers = lists.words("--optimizer", options.optimizer) or ["sgd"]
    hyperparameters = _hyperparameters(options.hyperparameter or [], optimizers)
    found = [
        Variant(optimizer, estimator, sampler, importance, rate, size, hyperparameters[optimizer])
        for optimizer in optimizers
        for estimator in lists.choices("--estimator", options.estimator, _ESTIMATORS)
        or ["minibatch"]
        for sampler, importance in _samplings(options, optimizer)
        for rate in _learning_rates(options, optimizer, optimizers, problem)
        for size in [_batch_sizes(options, sampler, problem.n)]
    ]
    if options.bounds and not any(variant.is_plain_sgd for variant in found):
        raise ValueError("--bounds needs plain SGD, which is what the theorems cover.")
    if options.batch_size and all(variant.batch_size is None for variant in found):
        raise ValueError(f"The sampler {found[0].sampler} has no --batch-size. Leave that out.")
    if options.tolerance is not None and not any(map(_uses_tolerance, found)):
        raise ValueError("--tolerance is for --learning-rate theory and --batch-size optimal.")
    return {_name(variant, found): variant for variant in found}


def arguments(variant: Variant, options: MethodOptions, problem: LinearProblem) -> dict[str, Any]:
    """The method as arguments of `sj.sweep`."""
    sampler = getattr(samplers, variant.sampler)
    if variant.importance != "uniform":
        constants = theory.constants(problem)
        scores = theory.importance(constants, by=variant.importance, mix=options.importance_mix)
        sampler = functools.partial(sampler, importance=scores)
    given = {
        "optimizer": _factory(variant.optimizer),
        "estimator": getattr(estimators, variant.estimator),
        "sampler": sampler,
        "batch_size": variant.batch_size,
        "learning_rate": variant.learning_rate,
        "hyperparameters": variant.hyperparameters or None,
        "schedule": _SCHEDULES.get(options.schedule or ""),
        "tolerance": options.tolerance if _uses_tolerance(variant) else None,
        "bounds": True if options.bounds and variant.is_plain_sgd else None,
    }
    return {name: value for name, value in given.items() if value is not None}


def _as_typed(grid: Any) -> str:
    values = grid if isinstance(grid, list) else [grid]
    return ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def _uses_tolerance(variant: Variant) -> bool:
    return variant.learning_rate == "theory" or "optimal" in (variant.batch_size or ())


def _name(variant: Variant, everyone: list[Variant]) -> str:
    def parts(one: Variant) -> tuple[str, ...]:
        rate = one.learning_rate if isinstance(one.learning_rate, str) else "tuned"
        return one.optimizer, one.estimator, one.sampler, one.importance, rate

    # A part is named if it tells apart methods that agree on the parts before it.
    own, alike, named = parts(variant), list(map(parts, everyone)), []
    for index, part in enumerate(own):
        if any(other[index] != part for other in alike):
            named.append(part)
        alike = [other for other in alike if other[index] == part]
    return " ".join(named) or variant.optimizer


def _factory(name: str) -> Callable[..., optax.GradientTransformation]:
    if name in _OPTIMIZERS:
        return getattr(optim, name)
    factory: Any = name.startswith("optax.") and getattr(optax, name.removeprefix("optax."), None)
    is_function = inspect.isfunction(factory)
    if not is_function or name.startswith("optax.scale") or not _takes(factory, "learning_rate"):
        raise ValueError(
            f"--optimizer has no choice {name!r}. Choose from {', '.join(_OPTIMIZERS)}, "
            "or one of Optax's, such as optax.adamw."
        )
    return factory


def _takes(function: Callable, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _hyperparameters(given: list[str], optimizers: list[str]) -> dict[str, dict[str, Any]]:
    factories = {optimizer: _factory(optimizer) for optimizer in optimizers}
    chosen: dict[str, dict[str, Any]] = {optimizer: {} for optimizer in optimizers}
    for text in given:
        name, _, listed = text.partition("=")
        if not listed:
            raise ValueError(f"--hyperparameter takes NAME=LIST, as in rho=0.5,0.9, not {text!r}.")
        takers = [optimizer for optimizer in optimizers if _takes(factories[optimizer], name)]
        if not takers or name == "learning_rate":
            known = {key for f in factories.values() for key in inspect.signature(f).parameters}
            raise ValueError(
                f"{name!r} is not a hyperparameter of {' or '.join(optimizers)}, which "
                f"has {', '.join(sorted(known - {'learning_rate'})) or 'none'}."
            )
        if name in chosen[takers[0]]:
            raise ValueError(f"--hyperparameter gives {name} twice. List its values with commas.")
        values = lists.literals("--hyperparameter", [listed])
        for optimizer in takers:
            default = inspect.signature(factories[optimizer]).parameters[name].default
            if isinstance(default, int | float) and not all(
                isinstance(v, int | float) for v in values
            ):
                raise ValueError(f"{name} takes values such as {default}, but got {listed!r}.")
            chosen[optimizer][name] = values if len(values) > 1 else values[0]
    return chosen


def _samplings(options: MethodOptions, optimizer: str) -> list[tuple[str, str]]:
    kinds = lists.choices("--importance", options.importance, _IMPORTANCE) or ["uniform"]
    names = lists.choices("--sampler", options.sampler, _SAMPLERS)
    if not names and kinds != ["uniform"]:
        names = ["independent"]
    if not names:
        names = ["full" if optimizer in _SECOND_ORDER and not options.batch_size else "nice"]
    weighted = [name for name in _SAMPLERS if _takes(getattr(samplers, name), "importance")]
    if kinds != ["uniform"] and not set(names) & set(weighted):
        raise ValueError(f"--importance needs a --sampler among {', '.join(weighted)}.")
    return [(name, kind) for name in names for kind in (kinds if name in weighted else ["uniform"])]


def _batch_sizes(options: MethodOptions, sampler: str, n: int) -> list[Any] | None:
    sizes, rules = lists.numbers("--batch-size", options.batch_size, int, ["optimal"])
    if rules and options.tolerance is None:
        raise ValueError("--batch-size optimal needs a tolerance, such as --tolerance 1e-3.")
    if not _takes(getattr(samplers, sampler), "batch_size"):
        return None
    return sizes + rules or [size for size in _BATCH_SIZES if size <= n]


def _learning_rates(
    options: MethodOptions, optimizer: str, optimizers: list[str], problem: LinearProblem
) -> list[Any]:
    by_owner: dict[str, list[str]] = {}
    for text in options.learning_rate or ():
        owner, _, listed = text.rpartition("=")
        if owner and owner not in optimizers:
            raise ValueError(f"--learning-rate {text} is for {owner}, which --optimizer lacks.")
        by_owner.setdefault(owner, []).append(listed)
    given = by_owner.get(optimizer, by_owner.get(""))
    rates, rules = lists.numbers("--learning-rate", given, float, ["theory", "switching"])
    if rates or rules:
        return [rates] * bool(rates) + rules
    if options.tolerance is not None and optimizer == "sgd":
        return ["theory"]
    return [_default_rates(optimizer, problem)]


def _default_rates(optimizer: str, problem: LinearProblem) -> list[float]:
    """The optimizer's own default, or half-decades from where one row to where all rows do well."""
    default = inspect.signature(_factory(optimizer)).parameters["learning_rate"].default
    if default is not inspect.Parameter.empty:
        return [1.0 if default is None else default]
    lowest = -8
    if optimizer in _FOLLOW_THE_GRADIENT_SCALE:
        squared_norm = (problem.matrix**2).sum() / problem.n
        _, steepest = problem.prediction_loss.curvature or (0, 1)
        smoothness = steepest * squared_norm + problem.l2
        lowest = round(2 * math.log10(0.003 / (smoothness or 1)))
    return [float(f"{3 if half % 2 else 1}e{half // 2}") for half in range(lowest, lowest + 9)]
