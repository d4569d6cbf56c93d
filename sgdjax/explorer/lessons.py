"""What each of the usual landscapes teaches, and the step sizes at which that is plain to see."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax import landscapes, optim
from sgdjax._pytree import PyTree, pytree
from sgdjax.landscapes import Landscape

#: The optimizers that the lessons speak of.
OPTIMIZERS = {
    "SGD": optim.sgd,
    "Momentum": optim.momentum,
    "AdaGrad": optim.adagrad,
    "RMSProp": optim.rmsprop,
    "Adam": optim.adam,
    "Newton": optim.newton(),
}


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A landscape, and how the page presents it.

    Attributes:
        landscape: Its `init` is the start on which the page opens.
        formula: The function, as the reader sees it.
        watch: What to look for in the opening race.
        learning_rates: The opening race's step sizes, by optimizer.
        switched_off: The optimizers that the opening race leaves out.
        batch_sizes: Those on offer. A batch of b divides the landscape's noise by sqrt(b).
        decades: How many powers of ten the loss chart spans.
    """

    landscape: Landscape
    formula: str = ""
    watch: str = ""
    learning_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    switched_off: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    decades: int = 8

    def fitted_to(self, landscape: Landscape, *, usual_races: bool) -> "Lesson":
        """The lesson on `landscape`, less its story if the opening race would be another."""
        ours = self.landscape
        is_same = (landscape.window, landscape.noise) == (ours.window, ours.noise)
        if usual_races and is_same and np.allclose(landscape.init, ours.init):
            return self
        return Lesson(landscape, self.formula, batch_sizes=self.batch_sizes, decades=self.decades)


@pytree
class _ScatteredBowl(Landscape):
    """Each example's loss is the same bowl, with its centre moved by Gaussian noise.

    A batch's mean loss is then the bowl around the mean of its centres, plus a constant. So one
    draw stands for a whole batch, and Newton's line search sees the batch's loss, not the true one.
    """

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        centre = self.noise * jax.random.normal(key, (2,), jnp.float32) if train else 0
        return jnp.broadcast_to(self.fn(params - centre), examples.shape), state


def _gradient_noise(point: Any) -> jax.Array:
    x, y = point
    return (x**2 + y**2) / 2


LESSONS = {
    "two_minima": Lesson(
        landscapes.two_minima(),
        "(x + 3/2)² (x²/4 − 2x/3 + 5/8) + (y + x/2)²",  # noqa: RUF001
        "SGD stops in the first dip that it meets. At the same step size, momentum has the speed "
        "to roll over the ridge and on to the global minimum.",
        {"SGD": 0.03, "Momentum": 0.03, "AdaGrad": 0.3, "RMSProp": 0.03, "Adam": 0.1},
    ),
    "valley": Lesson(
        landscapes.valley(),
        "(x² + 50y²) / 2",
        "SGD zig-zags across the steep valley and crawls along it; above step size 0.04 it "
        "diverges. AdaGrad and RMSProp scale x and y apart, and go more directly.",
        {"SGD": 0.038, "Momentum": 0.005, "AdaGrad": 0.3, "RMSProp": 0.03, "Adam": 0.1},
    ),
    "saddle": Lesson(
        landscapes.saddle(),
        "x²/2 + (y² − 1)² / 4",  # noqa: RUF001
        "SGD slides along the ridge and stalls at the saddle, where the gradient is nearly zero. "
        "The others build up or rescale the faint sideways slope, and escape.",
        {"SGD": 0.05, "Momentum": 0.05, "AdaGrad": 0.3, "RMSProp": 0.05, "Adam": 0.1},
    ),
    "rosenbrock": Lesson(
        landscapes.rosenbrock(),
        "(1 − x)² + 100 (y − x²)²",  # noqa: RUF001
        "The steep walls force tiny steps on SGD, which barely moves along the curved floor. "
        "Newton measures the curvature, and alone reaches the minimum.",
        {"SGD": 0.001, "Momentum": 0.001, "AdaGrad": 1.0, "RMSProp": 0.03, "Adam": 0.3},
    ),
    "gradient_noise": Lesson(
        _ScatteredBowl(
            np.array([-1.6, 1.2]), 1.0, _gradient_noise, ((-2, 2), (-2, 2)), ((0.0, 0.0),)
        ),
        "(x² + y²) / 2, seen through noisy batches",
        "Each batch points a little wrong, so SGD never settles: its loss hovers around a noise "
        "floor. Ten times the batch size lowers that floor tenfold.",
        {"SGD": 0.2, "Momentum": 0.01, "AdaGrad": 0.3, "RMSProp": 0.1, "Adam": 0.1},
        switched_off=("Momentum", "AdaGrad", "RMSProp", "Adam", "Newton"),
        batch_sizes=(1, 10, 100),
        decades=6,
    ),
}


def lesson_on(landscape: Landscape, *, usual_races: bool) -> Lesson:
    """What there is to say about a landscape: nothing, for a function of the user's own."""
    for lesson in LESSONS.values():
        if lesson.landscape.fn is landscape.fn:
            return lesson.fitted_to(landscape, usual_races=usual_races)
    return Lesson(landscape)
