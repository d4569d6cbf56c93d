"""Functions of two variables that show where plain SGD struggles.

Each is a problem like any other, and its least value is 0. `noise` is the standard deviation of
Gaussian noise on each coordinate of the gradient, and `init` is the start.

>>> landscape = rosenbrock(noise=0.1)
>>> landscape.name, landscape.minima, float(landscape.loss(landscape.minima[0]))
('rosenbrock', ((1.0, 1.0),), 0.0)
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from sgdjax._pytree import pytree, static
from sgdjax.problems import from_function, starts
from sgdjax.problems.functions import FunctionProblem

__all__ = ["ALL", "Landscape", "rosenbrock", "saddle", "two_minima", "valley"]

Point: TypeAlias = tuple[float, float]
Window: TypeAlias = tuple[tuple[float, float], tuple[float, float]]


@pytree
class Landscape(FunctionProblem):
    """A function of two variables, with what a picture of it needs.

    Attributes:
        window: The region worth drawing, as `((left, right), (bottom, top))`.
        minima: Every local minimiser, the lowest first.
        saddles: Every saddle point.
    """

    window: Window = static()
    minima: tuple[Point, ...] = static()
    saddles: tuple[Point, ...] = static(default=())


def valley(*, noise: float = 0, init: Any = (-1.8, 0.6)) -> Landscape:
    """`(x^2 + 50 y^2) / 2`. A step that is safe across the valley crawls along it."""
    return _landscape(_valley, init, noise, ((-2, 2), (-2, 2)), [(0.0, 0.0)])


def saddle(*, noise: float = 0, init: Any = (-1.8, 0.001)) -> Landscape:
    """`x^2 / 2 + (y^2 - 1)^2 / 4`. The gradient fades near the saddle at the origin."""
    window = (-2, 2), (-2, 2)
    return _landscape(_saddle, init, noise, window, [(0.0, 1.0), (0.0, -1.0)], [(0.0, 0.0)])


def two_minima(*, noise: float = 0, init: Any = (2.2, 0.5)) -> Landscape:
    """A shallow local minimum at (1, -0.5), on the way to the global one at (-1.5, 0.75).

    `(x + 3/2)^2 (x^2/4 - 2x/3 + 5/8) + (y + x/2)^2`
    """
    window = (-2.5, 2.5), (-2.5, 2.5)
    return _landscape(
        _two_minima, init, noise, window, [(-1.5, 0.75), (1.0, -0.5)], [(0.25, -0.125)]
    )


def rosenbrock(*, noise: float = 0, init: Any = (-1.2, 1.0)) -> Landscape:
    """`(1 - x)^2 + 100 (y - x^2)^2`. The valley is both narrow and curved."""
    return _landscape(_rosenbrock, init, noise, ((-2, 2), (-1, 3)), [(1.0, 1.0)])


#: Every landscape's factory, by name.
ALL: dict[str, Callable[..., Landscape]] = {
    factory.__name__: factory for factory in (two_minima, valley, saddle, rosenbrock)
}


def _valley(point: Any) -> jax.Array:
    x, y = point
    return (x**2 + 50 * y**2) / 2


def _saddle(point: Any) -> jax.Array:
    x, y = point
    return x**2 / 2 + (y**2 - 1) ** 2 / 4


def _two_minima(point: Any) -> jax.Array:
    x, y = point
    return (x + 3 / 2) ** 2 * (x**2 / 4 - 2 * x / 3 + 5 / 8) + (y + x / 2) ** 2


def _rosenbrock(point: Any) -> jax.Array:
    x, y = point
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def _landscape(
    fn: Callable[[Any], jax.Array],
    init: Any,
    noise: float,
    window: Window,
    minima: Sequence[Point],
    saddles: Sequence[Point] = (),
) -> Landscape:
    shape = jax.tree.map(lambda leaf: leaf.shape, starts.shapes(starts.stored(init)))
    if shape != (2,):
        raise ValueError(f"init must be a point (x, y), but has shape {shape}.")
    problem = from_function(fn, init, noise=noise)
    return Landscape(problem.init, problem.noise, fn, window, tuple(minima), tuple(saddles))
