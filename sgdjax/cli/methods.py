"""From the options about methods to the named methods of a comparison."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from sgdjax import estimators, optim, samplers, schedules, theory
from sgdjax._arguments import number
from sgdjax._text import in_words
from sgdjax.cli.options import MethodOptions, choices, items, literals, numbers
from sgdjax.problems import Problem
from sgdjax.tuning.default_methods import recipes
from sgdjax.tuning.ranges import Range, between

_SECOND_ORDER = ("newton", "bfgs", "lbfgs", "optax.lbfgs")
_IMPORTANCE = ("uniform", "smoothness", "noise", "both")
_SET_FOR_A_SAMPLER = ("n", "batch_size", "importance", "capacity", "seed")


def _factories(module: ModuleType, *supplied: str) -> dict[str, Callable]:
    """The public functions of `module` that need no arguments but the `supplied` ones."""
    public = {name: getattr(module, name) for name in module.__all__}
    return {
        name: function
        for name, function in public.items()
        if inspect.isfunction(function)
        and inspect.Parameter.empty not in _defaults(function, *supplied).values()
    }


def _defaults(function: Callable, *supplied: str) -> dict[str, Any]:
    """The default of each argument of `function`, but for the `supplied` ones."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in supplied and parameter.kind is not parameter.VAR_KEYWORD
    }


_ESTIMATORS = _factories(estimators)
_SAMPLERS = _factories(samplers, "n", "batch_size")
_SCHEDULES: dict[str, Callable | None] = {"constant": None, **_factories(schedules, "steps")}


class Variant(NamedTuple):
    """One method, in plain values. A setting is None if it is left open or does not apply."""

    optimizer: str
    estimator: str
    sampler: str
    importance: str
    schedule: str
    learning_rate: list[float] | Range | str | None
    batch_size: list[int | str] | None
    hyperparameters: dict[str, Any]

    @property
    def has_bounds(self) -> bool:
        """Whether the theorems' bounds are for this method."""
        return self.optimizer in ("sgd", "averaged_sgd") and self.estimator == "minibatch"

    @property
    def defaults(self) -> dict[str, Any]:
        """The hyperparameters of its parts, each with its default."""
        schedule = _SCHEDULES[self.schedule]
        return {
            **_defaults(_SAMPLERS[self.sampler], *_SET_FOR_A_SAMPLER),
            **_defaults(_ESTIMATORS[self.estimator], "seed"),
            **(_defaults(schedule, "steps", "initial") if schedule else {}),
            **_defaults(optim.by_name(self.optimizer), "learning_rate"),
        }

    @property
    def takes_batch_size(self) -> bool:
        return _takes(_SAMPLERS[self.sampler], "batch_size")

    @property
    def settings(self) -> dict[str, Any]:
        """Those that were given, but for the batch size."""
        settings = {"learning_rate": self.learning_rate} | self.hyperparameters
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def description(self) -> str:
        weighting = "" if self.importance == "uniform" else f" weighted by {self.importance}"
        settings = ({"batch_size": self.batch_size} if self.batch_size else {}) | self.settings
        grids = [f"{in_words(name)} {_as_typed(grid)}" for name, grid in settings.items()]
        if self.schedule != "constant":
            grids.append(f"the step size is the peak of the schedule {self.schedule}")
        rule = self.optimizer + ("" if self.estimator == "minibatch" else f" and {self.estimator}")
        return "; ".join([f"{rule} with the {self.sampler} sampler{weighting}", *grids])


def variants(options: MethodOptions, default_optimizers: list[str]) -> dict[str, Variant]:
    """Every combination of the listed parts and step size rules, named by how they differ."""
    optimizers = items("--optimizer", options.optimizer) or default_optimizers
    found = [
        Variant(optimizer, estimator, sampler, importance, schedule, rate, size, {})
        for optimizer in optimizers
        for estimator in choices("--estimator", options.estimator, _ESTIMATORS) or ["minibatch"]
        for sampler, importance in _samplings(options, optimizer)
        for schedule in choices("--schedule", options.schedule, _SCHEDULES) or ["constant"]
        for rate in _learning_rates(options, optimizer, optimizers)
        for size in [_batch_sizes(options, sampler)]
    ]
    if options.batch_size and all(variant.batch_size is None for variant in found):
        raise ValueError(f"The sampler {found[0].sampler} has no --batch-size. Leave that out.")
    given = _hyperparameters(options.hyperparameter or [], found)
    return {_name(variant, found): _with_hyperparameters(variant, given) for variant in found}


def names_a_method(options: MethodOptions) -> bool:
    """Whether the user has chosen any part of the methods, and so does not get the recipes."""
    parts = options.optimizer, options.estimator, options.sampler, options.schedule
    rates = " ".join(options.learning_rate or ())
    return any(parts) or bool(options.importance) or "theory" in rates or "switching" in rates


def recipe_variants(options: MethodOptions, problem: Problem) -> dict[str, Variant]:
    """`sj.recipes`, with the batch sizes, step sizes and hyperparameters that were given."""

    def name_of(recipe: dict[str, Any], part: str, default: str) -> str:
        return recipe[part].__name__ if part in recipe else default

    found, usual = {}, recipes(problem)
    optimizers = [name_of(recipe, "optimizer", "sgd") for recipe in usual.values()]
    for (name, recipe), optimizer in zip(usual.items(), optimizers, strict=True):
        sampler, rate = name_of(recipe, "sampler", "nice"), recipe.get("learning_rate")
        found[name] = Variant(
            optimizer,
            name_of(recipe, "estimator", "minibatch"),
            sampler,
            "uniform",
            name_of(recipe, "schedule", "constant"),
            [rate] if rate else _learning_rates(options, optimizer, optimizers)[0],
            _batch_sizes(options, sampler),
            {},
        )
    given = _hyperparameters(options.hyperparameter or [], list(found.values()))
    return {name: _with_hyperparameters(variant, given) for name, variant in found.items()}


def sampler_settings(variant: Variant) -> dict[str, Any]:
    """The hyperparameters that belong to the method's sampler."""
    own = _defaults(_SAMPLERS[variant.sampler], *_SET_FOR_A_SAMPLER)
    return {name: value for name, value in variant.hyperparameters.items() if name in own}


def method_arguments(variant: Variant, options: MethodOptions, problem: Problem) -> dict[str, Any]:
    """The method as arguments of `sj.sweep` or `sj.tune`."""
    sampler, fixed = _SAMPLERS[variant.sampler], sampler_settings(variant)
    hyperparameters = {x: y for x, y in variant.hyperparameters.items() if x not in fixed}
    for name, value in fixed.items():
        if isinstance(value, list | Range):
            raise ValueError(f"{name} is a setting of the sampler, which takes only one value.")
    if variant.importance != "uniform":
        constants, mix = theory.constants(problem), options.importance_mix
        fixed["importance"] = theory.importance(constants, by=variant.importance, mix=mix)
    given = {
        "optimizer": optim.by_name(variant.optimizer),
        "estimator": _ESTIMATORS[variant.estimator],
        "sampler": functools.partial(sampler, **fixed) if fixed else sampler,
        "batch_size": variant.batch_size,
        "learning_rate": variant.learning_rate,
        "hyperparameters": hyperparameters or None,
        "schedule": _SCHEDULES[variant.schedule],
    }
    return {name: value for name, value in given.items() if value is not None}


def _as_typed(grid: Any) -> str:
    if isinstance(grid, Range):
        return f"from {grid.low:g} to {grid.high:g}"
    values = grid if isinstance(grid, list) else [grid]
    return ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def parsed_range(option: str, text: str) -> Range | None:
    """The range that `text` stands for, if it is one such as 0.5..0.99."""
    if ".." not in text:
        return None
    ends = literals(option, text.split("..")) if "," not in text else []
    if len(ends) != 2 or not all(map(_is_number, ends)):
        raise ValueError(
            f"{option} takes a range as LOW..HIGH, two different numbers, but got {text!r}."
        )
    return between(*ends)


def _name(variant: Variant, everyone: list[Variant]) -> str:
    def parts(one: Variant) -> tuple[str, ...]:
        rate = one.learning_rate if isinstance(one.learning_rate, str) else "tuned"
        return one.optimizer, one.estimator, one.sampler, one.importance, one.schedule, rate

    # The name holds each part that tells this method from one that agrees on all earlier parts.
    own, alike, named = parts(variant), list(map(parts, everyone)), []
    for index, part in enumerate(own):
        if any(other[index] != part for other in alike):
            named.append(part)
        alike = [other for other in alike if other[index] == part]
    return " ".join(named) or variant.optimizer


def _takes(function: Callable, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _hyperparameters(given: list[str], found: list[Variant]) -> dict[str, Any]:
    """For each name that was given, a value, a list of several or a range."""
    defaults = {name: value for variant in found for name, value in variant.defaults.items()}
    chosen: dict[str, Any] = {}
    for text in given:
        name, _, listed = text.partition("=")
        if not listed:
            raise ValueError(f"--hyperparameter takes NAME=LIST, as in rho=0.5,0.9, not {text!r}.")
        if name not in defaults:
            optimizers = " or ".join(dict.fromkeys(variant.optimizer for variant in found))
            raise ValueError(
                f"{name!r} is not a hyperparameter of {optimizers}, which, as it is run here, has "
                f"{', '.join(sorted(defaults)) or 'none'}."
            )
        if name in chosen:
            raise ValueError(f"--hyperparameter gives {name} twice. List its values with commas.")
        if searched := parsed_range("--hyperparameter", listed):
            chosen[name] = searched
            continue
        values = literals("--hyperparameter", [listed])
        if _is_number(defaults[name]) and not all(map(_is_number, values)):
            raise ValueError(f"{name} takes values such as {defaults[name]}, but got {listed!r}.")
        chosen[name] = values if len(values) > 1 else values[0]
    return chosen


def _with_hyperparameters(variant: Variant, given: dict[str, Any]) -> Variant:
    """The method with those of the `given` hyperparameters that its parts take."""
    defaults = variant.defaults
    required = [
        f"--hyperparameter {name}=VALUE"
        for name, default in defaults.items()
        if default is inspect.Parameter.empty and name not in given
    ]
    if required:
        raise ValueError(f"{variant.optimizer} needs {' '.join(required)}.")
    return variant._replace(hyperparameters={x: given[x] for x in given if x in defaults})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _samplings(options: MethodOptions, optimizer: str) -> list[tuple[str, str]]:
    kinds = choices("--importance", options.importance, _IMPORTANCE) or ["uniform"]
    names = choices("--sampler", options.sampler, _SAMPLERS)
    if not names and kinds != ["uniform"]:
        names = ["independent"]
    if not names:
        names = ["full" if optimizer in _SECOND_ORDER and not options.batch_size else "nice"]
    weighted = [name for name in _SAMPLERS if _takes(_SAMPLERS[name], "importance")]
    if kinds != ["uniform"] and not set(names) & set(weighted):
        raise ValueError(f"--importance needs a --sampler among {', '.join(weighted)}.")
    return [(name, kind) for name in names for kind in (kinds if name in weighted else ["uniform"])]


def _batch_sizes(options: MethodOptions, sampler: str) -> list[Any] | None:
    sizes, rules = numbers("--batch-size", options.batch_size, int, ["optimal"])
    if not _takes(_SAMPLERS[sampler], "batch_size"):
        return None
    return sizes + rules or None


def _learning_rates(options: MethodOptions, optimizer: str, optimizers: list[str]) -> list[Any]:
    """The step sizes of each of an optimizer's methods: a grid, a range, a rule's name, or None."""
    by_owner: dict[str, list[str]] = {}
    for text in options.learning_rate or ():
        owner, _, listed = text.rpartition("=")
        if owner and owner not in optimizers:
            raise ValueError(f"--learning-rate {text} is for {owner}, which --optimizer lacks.")
        by_owner.setdefault(owner, []).append(listed)
    if not optim.rate_argument(optim.by_name(optimizer)).is_accepted:
        if optimizer in by_owner or (by_owner and len(optimizers) == 1):
            raise ValueError(f"{optimizer} has no --learning-rate. Leave that out.")
        return [None]
    given = by_owner.get(optimizer, by_owner.get(""))
    if searched := parsed_range("--learning-rate", ",".join(given or ())):
        return [searched]
    rates, rules = numbers("--learning-rate", given, float, ["theory", "switching"])
    rates = [number("--learning-rate", rate) for rate in rates]
    return [rates] * bool(rates) + rules or [None]
