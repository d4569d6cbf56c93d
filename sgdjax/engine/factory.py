"""A method whose numeric settings are still open, so that one program serves a whole grid."""

from collections.abc import Mapping
from typing import Any

import optax

from sgdjax._pytree import pytree, static
from sgdjax.engine.step import Method
from sgdjax.estimators import Estimator
from sgdjax.optim.factories import build, scheduled
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler


@pytree
class MethodFactory:
    """How to build a `Method` at one point of a grid.

    Attributes:
        sampler: Draws the batches, which all points share.
        estimator: Turns them into gradients.
        schedule: None, or a callable pytree of the step that multiplies a point's learning rate.
        optimizer: A factory, or a built transform.
        fixed: The factory's arguments that cannot be traced, as (name, value) pairs.
    """

    sampler: Sampler
    estimator: Estimator
    schedule: Any
    optimizer: Any = static()
    fixed: tuple[tuple[str, Any], ...] = static(default=())

    def transform(self, point: Mapping[str, Any]) -> optax.GradientTransformation:
        """The optimizer with the arguments in `point`."""
        if isinstance(self.optimizer, optax.GradientTransformation):
            return self.optimizer
        settings = {**dict(self.fixed), **point}
        if self.schedule is None:
            return build(self.optimizer, settings)
        return scheduled(self.optimizer, settings, self.schedule)

    def method(self, problem: Problem, point: Mapping[str, Any]) -> Method:
        """The method with the arguments in `point`."""
        optimizer = optax.with_extra_args_support(self.transform(point))
        return Method(problem, self.sampler, self.estimator, optimizer)
