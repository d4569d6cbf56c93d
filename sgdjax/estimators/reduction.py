"""What SAGA and SVRG share."""

import abc
import math
from typing import Any

from sgdjax._arguments import number
from sgdjax.estimators.base import Estimator
from sgdjax.estimators.rates import Contraction
from sgdjax.problems import Problem
from sgdjax.samplers import Sampler


class VarianceReduced(Estimator):
    """An estimator whose noise vanishes at the optimum, so that SGD converges linearly."""

    @abc.abstractmethod
    def contraction(self, constants: Any, sampler: Sampler) -> Contraction:
        """What is proved of SGD with this estimator at `step_size`."""

    def iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> int:
        return math.ceil(self._unrounded_iterations(constants, sampler, tolerance))

    def _unrounded_iterations(self, constants: Any, sampler: Sampler, tolerance: float) -> float:
        tolerance = number("tolerance", tolerance)
        rate, factor = self.contraction(constants, sampler)
        if constants.added_noise:
            raise ValueError(
                f"{self._name} cannot remove noise that is added to the gradient, so it has no "
                "guarantee here. Use noise=0, or the minibatch estimator."
            )
        return max(0.0, math.log(factor / tolerance) / rate)

    def _require_fixed_losses(self, problem: Problem) -> None:
        if problem.mixes_examples:
            raise ValueError(
                f"{self._name} needs each example's gradient to depend on the parameters alone, "
                "but a from_model problem can keep state, use dropout or take batch statistics. "
                "Use the minibatch estimator, or sj.problems.from_loss if the model does none of "
                "these."
            )

    @property
    def _name(self) -> str:
        return type(self).__name__.upper()
