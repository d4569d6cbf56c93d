"""A method whose numeric settings are still open, so that one program serves a whole grid."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from sgdjax._pytree import pytree, static
from sgdjax.engine.step import Method
from sgdjax.estimators import Estimator
from sgdjax.optim.factories import build, scheduled
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler


class Builder(NamedTuple):
    """Builds a part other than the optimizer from some of a point's settings.

    Attributes:
        part: "estimator" or "schedule".
        function: Takes the settings by keyword, after `arguments`.
        names: Those of the settings that are its own.
    """

    part: str
    function: Callable[..., Any]
    names: tuple[str, ...]
    arguments: tuple[Any, ...] = ()


@pytree
class MethodFactory:
    """How to build a `Method` at one point of a grid.

    Attributes:
        sampler: Draws the batches, which all points share.
        estimator: Turns them into gradients.
        schedule: None, or a callable pytree of the step that multiplies a point's learning rate.
        optimizer: A factory, or a built transform.
        fixed: The factory's arguments that cannot be traced, as (name, value) pairs.
        builders: One for each part whose own settings are swept. The part above then only stands
            in for those that it builds.
        is_shaped: Whether the schedule was shaped to end with the run, as `schedule=` does.
    """

    sampler: Sampler
    estimator: Estimator
    schedule: Any
    optimizer: Any = static()
    fixed: tuple[tuple[str, Any], ...] = static(default=())
    builders: tuple[Builder, ...] = static(default=())
    is_shaped: bool = static(default=False)

    def at(self, point: Mapping[str, Any]) -> tuple["MethodFactory", dict[str, Any]]:
        """The factory with its estimator and schedule at `point`, and the optimizer's settings."""
        settings = {**dict(self.fixed), **point}
        parts = {
            part: function(*arguments, **{name: settings.pop(name) for name in names})
            for part, function, names, arguments in self.builders
        }
        return dataclasses.replace(self, **parts), settings

    def transform(self, point: Mapping[str, Any]) -> optax.GradientTransformation:
        """The optimizer with the arguments in `point`."""
        parts, settings = self.at(point)
        if isinstance(self.optimizer, optax.GradientTransformation):
            return self.optimizer
        if parts.schedule is None:
            return build(self.optimizer, settings)
        return scheduled(self.optimizer, settings, parts.schedule, self.is_shaped)

    def method(self, problem: Problem, point: Mapping[str, Any]) -> Method:
        """The method with the arguments in `point`."""
        optimizer = optax.with_extra_args_support(self.transform(point))
        return Method.of(problem, self.sampler, self.at(point)[0].estimator, optimizer)
