"""From the options about methods to the named methods of a comparison."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from sgdjax import estimators, optim, samplers, sweeping, theory
from sgdjax._arguments import number
from sgdjax._text import in_words
from sgdjax.cli.options import MethodOptions, choices, items, literals, numbers
from sgdjax.problems import LinearProblem

_SECOND_ORDER = ("newton", "bfgs", "lbfgs", "optax.lbfgs")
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


_SCHEDULES = {"cosine": _cosine, "linear": _linear, "warmup-cosine": _warmup_cosine}


class Variant(NamedTuple):
    """One method, in plain values. A setting is None where the sampler or optimizer has none."""

    optimizer: str
    estimator: str
    sampler: str
    importance: str
    learning_rate: list[float] | str | None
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
    optimizers = items("--optimizer", options.optimizer) or ["sgd"]
    hyperparameters = _hyperparameters(options.hyperparameter or [], optimizers)
    found = [
        Variant(optimizer, estimator, sampler, importance, rate, size, hyperparameters[optimizer])
        for optimizer in optimizers
        for estimator in choices("--estimator", options.estimator, _ESTIMATORS) or ["minibatch"]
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


def sweep_arguments(
    variant: Variant, options: MethodOptions, problem: LinearProblem
) -> dict[str, Any]:
    """The method as arguments of `sj.sweep`."""
    sampler = getattr(samplers, variant.sampler)
    if variant.importance != "uniform":
        constants = theory.constants(problem)
        scores = theory.importance(constants, by=variant.importance, mix=options.importance_mix)
        sampler = functools.partial(sampler, importance=scores)
    given = {
        "optimizer": optim.by_name(variant.optimizer),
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

    # The name holds each part that tells this method from one that agrees on all earlier parts.
    own, alike, named = parts(variant), list(map(parts, everyone)), []
    for index, part in enumerate(own):
        if any(other[index] != part for other in alike):
            named.append(part)
        alike = [other for other in alike if other[index] == part]
    return " ".join(named) or variant.optimizer


def _takes(function: Callable, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _hyperparameters(given: list[str], optimizers: list[str]) -> dict[str, dict[str, Any]]:
    """For each optimizer, the values of those hyperparameters that it takes."""
    defaults = {optimizer: _hyperparameter_defaults(optimizer) for optimizer in optimizers}
    chosen: dict[str, dict[str, Any]] = {optimizer: {} for optimizer in optimizers}
    for text in given:
        name, _, listed = text.partition("=")
        if not listed:
            raise ValueError(f"--hyperparameter takes NAME=LIST, as in rho=0.5,0.9, not {text!r}.")
        takers = [optimizer for optimizer in optimizers if name in defaults[optimizer]]
        if not takers:
            known = sorted(set().union(*defaults.values()))
            raise ValueError(
                f"{name!r} is not a hyperparameter of {' or '.join(optimizers)}, which "
                f"has {', '.join(known) or 'none'}."
            )
        if name in chosen[takers[0]]:
            raise ValueError(f"--hyperparameter gives {name} twice. List its values with commas.")
        values = literals("--hyperparameter", [listed])
        for optimizer in takers:
            default = defaults[optimizer][name]
            if _is_number(default) and not all(map(_is_number, values)):
                raise ValueError(f"{name} takes values such as {default}, but got {listed!r}.")
            chosen[optimizer][name] = values if len(values) > 1 else values[0]
    for optimizer in optimizers:
        required = [
            f"--hyperparameter {name}=VALUE"
            for name, default in defaults[optimizer].items()
            if default is inspect.Parameter.empty and name not in chosen[optimizer]
        ]
        if required:
            raise ValueError(f"{optimizer} needs {' '.join(required)}.")
    return chosen


def _hyperparameter_defaults(optimizer: str) -> dict[str, Any]:
    parameters = inspect.signature(optim.by_name(optimizer)).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if name != "learning_rate" and parameter.kind is not parameter.VAR_KEYWORD
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _samplings(options: MethodOptions, optimizer: str) -> list[tuple[str, str]]:
    kinds = choices("--importance", options.importance, _IMPORTANCE) or ["uniform"]
    names = choices("--sampler", options.sampler, _SAMPLERS)
    if not names and kinds != ["uniform"]:
        names = ["independent"]
    if not names:
        names = ["full" if optimizer in _SECOND_ORDER and not options.batch_size else "nice"]
    weighted = [name for name in _SAMPLERS if _takes(getattr(samplers, name), "importance")]
    if kinds != ["uniform"] and not set(names) & set(weighted):
        raise ValueError(f"--importance needs a --sampler among {', '.join(weighted)}.")
    return [(name, kind) for name in names for kind in (kinds if name in weighted else ["uniform"])]


def _batch_sizes(options: MethodOptions, sampler: str, n: int) -> list[Any] | None:
    sizes, rules = numbers("--batch-size", options.batch_size, int, ["optimal"])
    if rules and options.tolerance is None:
        raise ValueError("--batch-size optimal needs a tolerance, such as --tolerance 1e-3.")
    if not _takes(getattr(samplers, sampler), "batch_size"):
        return None
    return sizes + rules or [size for size in _BATCH_SIZES if size <= n]


def _learning_rates(
    options: MethodOptions, optimizer: str, optimizers: list[str], problem: LinearProblem
) -> list[Any]:
    """The step sizes of each of an optimizer's methods: a grid, the name of a rule, or None."""
    by_owner: dict[str, list[str]] = {}
    for text in options.learning_rate or ():
        owner, _, listed = text.rpartition("=")
        if owner and owner not in optimizers:
            raise ValueError(f"--learning-rate {text} is for {owner}, which --optimizer lacks.")
        by_owner.setdefault(owner, []).append(listed)
    factory = optim.by_name(optimizer)
    if not optim.rate_argument(factory).is_accepted:
        if optimizer in by_owner or (by_owner and len(optimizers) == 1):
            raise ValueError(f"{optimizer} has no --learning-rate. Leave that out.")
        return [None]
    given = by_owner.get(optimizer, by_owner.get(""))
    rates, rules = numbers("--learning-rate", given, float, ["theory", "switching"])
    rates = [number("--learning-rate", rate) for rate in rates]
    if rates or rules:
        return [rates] * bool(rates) + rules
    if options.tolerance is not None and optimizer == "sgd":
        return ["theory"]
    return [sweeping.default_learning_rates(problem, factory)]
