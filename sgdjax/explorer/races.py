"""Runs an optimizer from every start of a terrain, at each step size and batch size on offer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdjax import samplers
from sgdjax._pytree import PyTree, pytree
from sgdjax.engine import State, method
from sgdjax.explorer.lessons import Lesson
from sgdjax.explorer.terrain import Terrain
from sgdjax.landscapes import Landscape
from sgdjax.problems.functions import FunctionProblem

#: A built transform, or a function that builds one from a step size.
Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

_CANDIDATES = [float(f"{digit}e{power}") for power in range(-8, 4) for digit in (1, 3)]
#: Tuning avoids step sizes whose longest step is typically more than this share of the window.
_LONGEST_STEP = 0.4
#: A run has diverged if it ends this many windows from the map's centre, and above its start.
_ASTRAY = 8
#: A place further out than this many windows is drawn in, to fit in the page's 16 bits.
_HORIZON = 30


class Race(NamedTuple):
    """One optimizer's runs, over (start, step). From the step at which a run diverges, it is NaN.

    Attributes:
        learning_rate: None for an optimizer that came built.
        places: Where each run is on the map.
        losses: The function's value there.
        noise_floor: In a lesson on batch sizes, the mean loss that the noise alone keeps up.
    """

    learning_rate: float | None
    places: np.ndarray
    losses: np.ndarray
    noise_floor: float | None = None


def neighbours(learning_rate: float) -> tuple[float, float]:
    """A smaller and a larger step size: those beside the nearest in the series 1, 3, 10, 30..."""
    nearest = np.abs(np.log(np.divide(_CANDIDATES, learning_rate))).argmin()
    return _CANDIDATES[nearest - 1], _CANDIDATES[nearest + 1]


def log_heights(gaps: jax.typing.ArrayLike, resolution: int) -> jax.Array:
    """How many powers of ten each gap is past `10**resolution`, with the gap's sign."""
    return jnp.sign(gaps) * jnp.maximum(jnp.log10(jnp.abs(gaps)) - resolution, 0)


class Racer:
    """One optimizer on one terrain, compiled once for all step sizes and batch sizes."""

    def __init__(
        self, optimizer: Optimizer, lesson: Lesson, terrain: Terrain, steps: int, seed: int
    ) -> None:
        self._lesson, self._terrain, self._steps = lesson, terrain, steps
        run = functools.partial(_run, optimizer, lesson.landscape, steps)
        self._runs = jax.jit(jax.vmap(run, (None, None, 0, 0)))
        key, count = jax.random.key(seed), len(terrain.starts)
        self._same_keys = jnp.broadcast_to(key, count)
        self._fresh_keys = jax.random.split(key, count)

    def tuned_rate(self) -> float:
        """The step size of least area under the log loss, over all starts, at batch size 1."""
        terrain = self._terrain
        resolution = terrain.resolution(self._lesson.decades)
        widest_gap = np.abs(terrain.values - terrain.baseline).max()

        def score(learning_rate: float) -> float:
            places, losses = self._charted(learning_rate, 1, terrain.starts, self._same_keys)
            return float(_score(places, losses - terrain.baseline, resolution, widest_gap))

        return min(_CANDIDATES[1:-1], key=score)

    def race(self, learning_rate: float | None, batch_size: int) -> Race:
        """The runs from every start. All see the same noise, so that only the start differs."""
        terrain, setting = self._terrain, (learning_rate, batch_size)
        places, losses = jax.device_get(self._charted(*setting, terrain.starts, self._same_keys))
        if not self._lesson.batch_sizes:
            return Race(learning_rate, places, losses)
        # Runs that begin at the minimum have no way to travel, so their loss is all due to noise.
        minimum = np.broadcast_to(self._lesson.landscape.minima[0], terrain.starts.shape)
        _, at_rest = self._charted(*setting, minimum, self._fresh_keys)
        floor = float(np.mean(np.asarray(at_rest)[:, self._steps // 2 :]))
        return Race(learning_rate, places, losses, floor if 0 < floor < np.inf else None)

    def _charted(
        self, learning_rate: float | None, batch_size: int, starts: np.ndarray, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        terrain, noise = self._terrain, self._lesson.landscape.noise / batch_size**0.5
        points = self._runs(learning_rate, noise, starts, keys)
        return _until_divergence(points, terrain.loss(points), terrain.corner, terrain.extent)


def _run(
    optimizer: Optimizer,
    landscape: Landscape,
    steps: int,
    learning_rate: float | None,
    noise: float,
    start: jax.Array,
    key: jax.Array,
) -> jax.Array:
    """The point that the run is scored at, before the first step and after each."""
    problem: FunctionProblem = _Noiseless(start, 0, landscape.fn)
    if landscape.noise:
        problem = dataclasses.replace(landscape, init=start, noise=noise)
    transform = optimizer(learning_rate) if callable(optimizer) else optimizer
    runner = method(problem, transform, samplers.full(1))

    def advance(state: State, _: None) -> tuple[State, jax.Array]:
        return runner.step(state)[0], runner.eval_params(state)

    return jax.lax.scan(advance, runner.init(key), length=steps + 1)[1]


@pytree
class _Noiseless(FunctionProblem):
    """Skips the noise, since compiling random draws would take most of the build's time."""

    def losses(
        self, params: PyTree, state: PyTree, examples: PyTree, key: jax.Array, train: bool
    ) -> tuple[jax.Array, PyTree]:
        return super().losses(params, state, examples, key, False)


@jax.jit
def _until_divergence(
    points: jax.Array, losses: jax.Array, corner: jax.Array, extent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Places and losses, with NaN from the step at which a run goes astray or undefined for good.

    Distance alone is no sign, as the minimum may be far away, or the function may keep falling.
    """
    places = (points - corner) / extent
    reach = jnp.max(jnp.abs(places - 0.5), axis=2)
    is_lost = jnp.cumsum(~(jnp.isfinite(reach) & jnp.isfinite(losses)), axis=1) > 0
    is_sound = ~is_lost & ((reach < _ASTRAY) | (losses <= losses[:, :1]))
    steps = jnp.arange(losses.shape[1])
    has_diverged = steps > jnp.max(jnp.where(is_sound, steps, -1), axis=1, keepdims=True)
    places = 0.5 + (places - 0.5) * jnp.minimum(_HORIZON / reach, 1)[..., None]
    places = jnp.where(has_diverged[..., None], jnp.nan, places)
    return places, jnp.where(has_diverged, jnp.nan, losses)


@jax.jit
def _score(places: jax.Array, gaps: jax.Array, resolution: int, widest_gap: float) -> jax.Array:
    """The mean log loss, scaled so that the map's highest is 1, plus penalties. Lower is better."""
    tallest = jnp.maximum(log_heights(widest_gap, resolution), 1)
    heights = jnp.clip(log_heights(gaps, resolution) / tallest, -1, 1)
    longest_step = jnp.nanmedian(jnp.max(jnp.abs(jnp.diff(places, axis=1)), axis=(1, 2)))
    return jnp.mean(jnp.nan_to_num(heights, nan=2)) + 2 * (longest_step > _LONGEST_STEP)
