"""Runs optimizers from every start of a grid."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax import samplers
from sgdjax._pytree import PyTree, pytree
from sgdjax.engine.step import State, method
from sgdjax.landscapes import Landscape
from sgdjax.problems.functions import FunctionProblem

Entrant: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

#: The step sizes on offer, as rungs above or below the tuned one on a ladder of 1, 3, 10, 30...
TUNED_RUNGS = {"small": -1, "tuned": 0, "large": 1}
_LADDER = [float(f"{digit}e{power}") for power in range(-8, 4) for digit in (1, 3)]
_MAP_SAMPLES = 161
#: A run this many windows from the map's centre is given up.
_LOST_BEYOND = 8
#: Tuning avoids step sizes whose longest step is typically more than this share of the window.
_LONGEST_LEAP = 0.4
_DECADES = 8


class Race(NamedTuple):
    """One optimizer's runs, over (start, step).

    Attributes:
        learning_rate: None for an optimizer that came built.
        points: Places on the map, from (0, 0) at bottom left to (1, 1). NaN once a run is lost.
        heights: The loss on the course's log scale, from 0 to 1. NaN once a run is lost.
    """

    learning_rate: float | None
    points: np.ndarray
    heights: np.ndarray


class Course:
    """A landscape, surveyed for racing.

    Attributes:
        values: The function on a fine mesh over the window, with y along the rows.
        floor: The least value in the window, from which losses are measured.
        decades: The powers of ten that the loss's scale spans.
        starts: The centres of the grid's cells, row by row from the bottom left.
    """

    def __init__(
        self, name: str, landscape: Landscape, grid: int, steps: int, key: jax.Array
    ) -> None:
        self.name, self.landscape, self.steps, self.key = name, landscape, steps, key
        self.corner, far_corner = np.transpose(landscape.window)
        self.extent = far_corner - self.corner
        self.starts = self._mesh((np.arange(grid) + 0.5) / grid)

        mesh = np.vstack([self._mesh(np.linspace(0, 1, _MAP_SAMPLES)), *landscape.minima])
        values = np.ma.masked_invalid(np.asarray(jax.jit(jax.vmap(landscape.fn))(mesh), float))
        if not (values.count() and values.max() > values.min()):
            raise ValueError(
                f"{name!r} is constant or not finite all over the window {landscape.window}, "
                "so there is nothing to draw. Give another window."
            )
        self.values = values[: _MAP_SAMPLES**2].reshape(_MAP_SAMPLES, _MAP_SAMPLES)
        self.floor = float(values.min())
        top = int(np.ceil(np.log10(values.max() - self.floor)))
        self.decades = top - _DECADES, top

    def races(self, entrant: Entrant, learning_rates: Sequence[float] | None) -> list[Race]:
        """One race for each step size, or a single one if the optimizer came built."""
        run = jax.jit(jax.vmap(functools.partial(self._run, entrant), (None, 0)))

        def race(learning_rate: float | None) -> tuple[Race, float]:
            params, losses = run(learning_rate, self.starts)
            scales = self.corner, self.extent, self.floor, self.decades
            points, heights, score = jax.device_get(_charted(params, losses, *scales))
            return Race(learning_rate, points, heights), score

        if isinstance(entrant, optax.GradientTransformation):
            return [race(None)[0]]
        if learning_rates is None:
            best = min(range(1, len(_LADDER) - 1), key=lambda rung: race(_LADDER[rung])[1])
            learning_rates = [_LADDER[best + shift] for shift in TUNED_RUNGS.values()]
        return [race(rate)[0] for rate in learning_rates]

    def _mesh(self, shares: np.ndarray) -> np.ndarray:
        return self.corner + self.extent * np.stack(np.meshgrid(shares, shares), -1).reshape(-1, 2)

    def _run(
        self, entrant: Entrant, learning_rate: float | None, start: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The parameters and the loss before each step."""
        kind = FunctionProblem if self.landscape.noise else _Noiseless
        problem = kind(start, self.landscape.noise, self.landscape.fn)
        optimizer = entrant(learning_rate=learning_rate) if callable(entrant) else entrant
        runner = method(problem, optimizer, samplers.full(1))

        def advance(state: State, _: None) -> tuple[State, tuple[jax.Array, jax.Array]]:
            new_state, info = runner.step(state)
            return new_state, (state.params, info.value)

        return jax.lax.scan(advance, runner.init(self.key), length=self.steps + 1)[1]


@pytree
class _Noiseless(FunctionProblem):
    """Draws no noise to multiply by zero: compiling the draws would take most of the build."""

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return super().losses(params, state, examples, key, False)


@jax.jit
def _charted(
    params: jax.Array,
    losses: jax.Array,
    corner: jax.Array,
    extent: jax.Array,
    floor: jax.Array,
    decades: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A race's points and heights, and its score in tuning: the area under the heights."""
    points, (low, high) = (params - corner) / extent, decades
    is_sound = jnp.all(jnp.abs(points - 0.5) < _LOST_BEYOND, axis=2) & jnp.isfinite(losses)
    steps = jnp.arange(losses.shape[1])
    is_lost = steps >= jnp.min(jnp.where(is_sound, len(steps), steps), axis=1, keepdims=True)
    points = jnp.where(is_lost[..., None], jnp.nan, points)
    heights = (jnp.log10(jnp.clip(losses - floor, 10.0**low, 10.0**high)) - low) / (high - low)
    leap = jnp.nanmean(jnp.max(jnp.abs(jnp.diff(points, axis=1)), axis=(1, 2)))
    score = jnp.mean(jnp.where(is_lost, 2, heights)) + (leap > _LONGEST_LEAP)
    return points, jnp.where(is_lost, jnp.nan, heights), score
