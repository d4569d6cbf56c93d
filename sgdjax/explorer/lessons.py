"""What each of the usual landscapes teaches, and the step sizes at which that is plain to see."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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


class Run(NamedTuple):
    """One optimizer's points and losses in the opening race, at each step."""

    points: np.ndarray
    losses: np.ndarray
    noise_floor: float | None

    def distances(self, point: Any) -> np.ndarray:
        """How far the run is from `point` at each step."""
        return np.linalg.norm(self.points - point, axis=1)


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A landscape, and how the page presents it.

    Attributes:
        landscape: Its `init` is the start on which the page opens.
        formula: The function, as the reader sees it.
        watch: What to look for in the opening race.
        holds: Whether `watch` is true of that race, given its runs by name at each batch size.
            The page leaves out a sentence that is not.
        learning_rates: The opening race's step sizes, by optimizer.
        variants: Optimizers that replace the usual ones of the same names.
        footnote: How the variants differ.
        switched_off: The optimizers that the opening race leaves out.
        batch_sizes: Those on offer. A batch of b divides the landscape's noise by sqrt(b).
        decades: How many powers of ten under the map's low ground losses are told apart.
    """

    landscape: Landscape
    formula: str = ""
    watch: str = ""
    holds: Callable[..., Any] = lambda *races: False
    learning_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    variants: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    footnote: str = ""
    switched_off: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    decades: int = 6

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


def _momentum_rolls_on(race: Mapping[str, Run]) -> bool:
    lowest, local = landscapes.two_minima().minima
    return max(race["SGD"].distances(local)[-1], race["Momentum"].distances(lowest)[-1]) < 0.25


def _momentum_damps_the_zigzag(race: Mapping[str, Run]) -> bool:
    sgd, momentum, adagrad = (race[name] for name in ("SGD", "Momentum", "AdaGrad"))
    across = [np.abs(np.diff(run.points[:, 1])).sum() for run in (sgd, momentum, adagrad)]
    return max(across[1:]) < across[0] / 2 and momentum.losses[-1] < sgd.losses[-1] / 3


def _only_sgd_stalls(race: Mapping[str, Run]) -> bool:
    has_escaped = [abs(run.points[-1, 1]) > 0.75 for name, run in race.items() if name != "SGD"]
    return race["SGD"].distances((0, 0))[-1] < 0.15 and all(has_escaped)


def _only_newton_arrives(race: Mapping[str, Run]) -> bool:
    misses = {name: run.distances((1, 1)).min() for name, run in race.items()}
    return misses.pop("Newton") < 0.02 and min(misses.values()) > 0.25 and misses["SGD"] > 1.5


def _sgd_hovers(*races: Mapping[str, Run]) -> bool:
    runs = [race["SGD"] for race in races]
    floors = np.array([run.noise_floor for run in runs], float)
    second_halves = np.array([run.losses[len(run.losses) // 2 :].mean() for run in runs])
    is_near_floor = (floors / 2 < second_halves) & (second_halves < 2 * floors)
    return is_near_floor.all() and np.allclose(floors[:-1] / floors[1:], 10, rtol=0.1)


LESSONS = {
    "two_minima": Lesson(
        landscapes.two_minima(),
        "(x + 3/2)² (x²/4 − 2x/3 + 5/8) + (y + x/2)²",  # noqa: RUF001
        "SGD stops in the first dip that it meets. At the same step size, momentum has the speed "
        "to roll over the ridge and on to the global minimum.",
        _momentum_rolls_on,
        {"SGD": 0.03, "Momentum": 0.03, "AdaGrad": 0.3, "RMSProp": 0.03, "Adam": 0.1},
    ),
    "valley": Lesson(
        landscapes.valley(),
        "(x² + 50y²) / 2",
        "SGD zig-zags across the steep valley and crawls along it. At the same step size, momentum "
        "damps the zig-zag and pulls ahead. AdaGrad scales x and y apart, and goes more directly.",
        _momentum_damps_the_zigzag,
        {"SGD": 0.039, "Momentum": 0.039, "AdaGrad": 0.3, "RMSProp": 0.03, "Adam": 0.1},
        # At the usual 0.9, momentum's own swings die down as slowly as SGD crawls.
        variants={"Momentum": functools.partial(optim.momentum, rho=0.6)},
        footnote="In this valley, momentum keeps 0.6 of its velocity at each step, not 0.9.",
        switched_off=("RMSProp", "Adam", "Newton"),
    ),
    "saddle": Lesson(
        landscapes.saddle(),
        "x²/2 + (y² − 1)² / 4",  # noqa: RUF001
        "SGD slides along the ridge and stalls at the saddle, where the gradient is nearly zero. "
        "The others build up or rescale the faint sideways slope, and escape.",
        _only_sgd_stalls,
        {"SGD": 0.05, "Momentum": 0.05, "AdaGrad": 0.3, "RMSProp": 0.05, "Adam": 0.1},
    ),
    "rosenbrock": Lesson(
        landscapes.rosenbrock(),
        "(1 − x)² + 100 (y − x²)²",  # noqa: RUF001
        "The steep walls force tiny steps on SGD, which barely moves along the curved floor. "
        "Newton measures the curvature, and alone reaches the minimum.",
        _only_newton_arrives,
        {"SGD": 0.001, "Momentum": 0.001, "AdaGrad": 1.0, "RMSProp": 0.03, "Adam": 0.3},
    ),
    "gradient_noise": Lesson(
        _ScatteredBowl(
            np.array([-1.6, 1.2]), 1.0, _gradient_noise, ((-2, 2), (-2, 2)), ((0.0, 0.0),)
        ),
        "(x² + y²) / 2, seen through noisy batches",
        "Each batch points a little wrong, so SGD never settles: its loss hovers around a noise "
        "floor. Ten times the batch size lowers that floor tenfold.",
        _sgd_hovers,
        {"SGD": 0.2, "Momentum": 0.01, "AdaGrad": 0.3, "RMSProp": 0.1, "Adam": 0.1},
        switched_off=("Momentum", "AdaGrad", "RMSProp", "Adam", "Newton"),
        batch_sizes=(1, 10, 100),
        decades=4,
    ),
}


def lesson_on(landscape: Landscape, *, usual_races: bool) -> Lesson:
    """What there is to say about a landscape: nothing, for a function of the user's own."""
    for lesson in LESSONS.values():
        if lesson.landscape.fn is landscape.fn:
            return lesson.fitted_to(landscape, usual_races=usual_races)
    return Lesson(landscape)
