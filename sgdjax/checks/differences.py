"""Finite differences: a plain numerical gradient, and one-sided slopes with their uncertainty."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax import _xla
from sgdjax._arguments import is_traced, number
from sgdjax._precision import full_precision
from sgdjax._pytree import PyTree
from sgdjax._traces.jaxprs import conversions

# The power of the machine epsilon at which rounding and truncation errors balance.
_STEP_EXPONENTS = {"central": 1 / 3, "forward": 1 / 2}
ScalarFunction: TypeAlias = Callable[[PyTree], Any]
_Result = TypeVar("_Result")

# Shifted copies of the parameters are evaluated together, up to this many copies and numbers.
_MAX_COPIES = 64
_MAX_NUMBERS = 2**22
_STEP_COUNT = 16
_PROBE_LINES = 5
_PROBE_ORDER = 6
_STANDARD_DEVIATIONS = 6
# The step at which the curvature is read: short enough to be local, long enough to beat noise.
_CURVATURE_STEP = 2.0**-7


def numerical_gradient(
    fn: ScalarFunction, params: PyTree, *, step: float | None = None, method: str = "central"
) -> PyTree:
    """The gradient of `fn` from its values alone, in float64 where `fn` allows it.

    Args:
        fn: A JAX function from `params` to a number.
        params: A pytree of floats. The result has the same shapes and dtypes.
        step: The shift h. None suits it to the precision and to each coordinate's size.
        method: "central" is `(f(w + h) - f(w - h)) / 2h`, with an error of order h^2. "forward" is
            `(f(w + h) - f(w)) / h`, with an error of order h, for half the evaluations.

    Example:
        >>> numerical_gradient(lambda w: w**2, 3.0, step=0.5, method="forward").item()
        6.5
        >>> round(numerical_gradient(lambda w: w**2, 3.0).item(), 6)
        6.0
    """
    if method not in _STEP_EXPONENTS:
        raise ValueError(f"method must be 'central' or 'forward', but got {method!r}.")
    step = None if step is None else number("step", step)

    def differentiate(function: FlatFunction) -> PyTree:
        def gradient(point: jax.Array) -> PyTree:
            suited = function.rounding ** _STEP_EXPONENTS[method] * jnp.maximum(jnp.abs(point), 1)
            shift = suited if step is None else step
            upper, lower = point + shift, point - shift if method == "central" else point

            def values_at(shifted: jax.Array) -> jax.Array:
                values = jax.lax.map(
                    lambda i: function(point.at[i].set(shifted[i])),
                    jnp.arange(point.size),
                    batch_size=function.batch_size,
                )
                return values.astype(point.dtype)

            below = values_at(lower) if method == "central" else function(point).astype(point.dtype)
            # Dividing by the distance as it was rounded removes one source of error.
            return function.restore((values_at(upper) - below) / (upper - lower))

        # Inside the user's own jit, the outer program's options apply.
        return (gradient if _is_inside_jit() else _xla.jit(gradient))(function.point)

    dtypes = jax.tree.map(
        lambda leaf: jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", float)), params
    )
    gradient = in_best_precision(differentiate, fn, params)
    with jax.enable_x64(True):
        return jax.tree.map(lambda leaf, dtype: leaf.astype(dtype), gradient, dtypes)


class FlatFunction:
    """`fn` as a function of one vector.

    Attributes:
        point: The parameters, flat.
        rounding: The machine epsilon of the coarsest arithmetic that `fn` does.
        batch_size: How many points to evaluate at once.
    """

    def __init__(self, fn: ScalarFunction, params: PyTree, *, widen: bool) -> None:
        named, self._structure = jax.tree.flatten_with_path(params)
        self._fn = fn
        self._paths = ["params" + jax.tree_util.keystr(path) for path, _ in named]
        self._shapes = [np.shape(leaf) for _, leaf in named]
        self._dtypes = [np.float64 if widen else jnp.result_type(leaf) for _, leaf in named]
        self._starts = np.cumsum([0, *map(math.prod, self._shapes)])
        self.point = self.flatten(params)
        self.batch_size = int(np.clip(_MAX_NUMBERS // self.point.size, 1, _MAX_COPIES))

        try:
            program, output = jax.make_jaxpr(self, return_shape=True)(self.point)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                "fn is run under jit and vmap, but needs concrete values. Write it with jax.numpy "
                "in place of numpy, and jnp.where in place of if."
            ) from error
        if getattr(output, "shape", None) != () or not _is_float(output.dtype):
            raise ValueError(
                f"fn must return one real float, but returns {output}. "
                "Reduce its output to a number, for instance with jnp.sum."
            )
        dtypes = [jnp.result_type(float), output.dtype, *_narrowed_dtypes(program.jaxpr)]
        self.rounding = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    def __call__(self, vector: Any) -> jax.Array:
        return self._fn(self.restore(vector))

    def flatten(self, tree: PyTree) -> Any:
        """`tree`, which must be shaped like the parameters, as one vector."""
        leaves, structure = jax.tree.flatten(tree)
        shapes = [np.shape(leaf) for leaf in leaves]
        if (structure, shapes) != (self._structure, self._shapes):
            raise ValueError(
                f"The gradient must be shaped like params, {self._structure} with shapes "
                f"{self._shapes}, but is {structure} with shapes {shapes}."
            )
        xp: Any = jnp if any(map(is_traced, leaves)) else np
        return xp.concatenate([xp.asarray(leaf, float).ravel() for leaf in leaves])

    def restore(self, vector: Any) -> PyTree:
        """`vector` as the pytree that `fn` takes."""
        layout = zip(self._starts, self._starts[1:], self._shapes, self._dtypes, strict=False)
        leaves = [
            jnp.asarray(vector[start:stop].reshape(shape), dtype)
            for start, stop, shape, dtype in layout
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def path(self, coordinate: int) -> str:
        """How to reach a coordinate in Python, such as `params['w'][2, 5]`."""
        leaf = int(np.searchsorted(self._starts, coordinate, side="right")) - 1
        index = np.unravel_index(coordinate - self._starts[leaf], self._shapes[leaf])
        return self._paths[leaf] + (str([int(i) for i in index]) if index else "")


def in_best_precision(
    work: Callable[[FlatFunction], _Result], fn: ScalarFunction, params: PyTree
) -> _Result:
    """Does `work` on `fn` in float64, or in the parameters' own dtypes if `fn` refuses that."""
    _require_floats(params)
    can_widen = jax.default_backend() != "tpu" and not any(map(is_traced, jax.tree.leaves(params)))
    with full_precision():
        if can_widen:
            # Convolutions, loop carries and custom VJPs refuse mixed dtypes. An error that has
            # nothing to do with dtypes is raised again below.
            # JAX itself fails on a NumPy constant that an earlier jit has cached in float32.
            refusals = TypeError, ValueError, jax.errors.JaxRuntimeError
            with contextlib.suppress(*refusals), jax.enable_x64(True):
                return work(FlatFunction(fn, params, widen=True))
        return work(FlatFunction(fn, params, widen=False))


def _require_floats(params: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not _is_float(dtype):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has dtype {dtype}, but only real floats have "
                "gradients here. Cast it to float, or move it out of params and into fn."
            )
    if not any(np.size(leaf) for leaf in jax.tree.leaves(params)):
        raise ValueError(f"params must hold at least one number, but got {params!r}.")


def _is_inside_jit() -> bool:
    return is_traced(jnp.zeros(()) + 0)


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _narrowed_dtypes(program: Any) -> Iterator[Any]:
    """The float dtypes that `program` casts wider floats down to, Python constants aside."""
    for source, dtype in conversions(program):
        if _is_float(source) and _is_float(dtype) and dtype.itemsize < source.itemsize:
            yield dtype


class Slopes(NamedTuple):
    """One-sided derivatives along a direction.

    Attributes:
        left: The slope as the point is approached from below.
        right: The slope as it is approached from above.
        uncertainty: How far off each may be. Infinite at a jump, a cusp or the domain's edge.
        curvature: The rough size of the second derivative.
    """

    left: float
    right: float
    uncertainty: float
    curvature: float


class SlopeMeter:
    """Measures the slopes of `function` along any number of directions with one compiled program.

    No one step size suits every function: rounding spoils short steps, and curvature or a nearby
    kink spoils long ones. So each direction is tried with a geometric sequence of steps. The
    estimate that is kept agrees best with those from shorter steps, given the rounding noise
    measured in the function.

    Attributes:
        scale: For each coordinate, the size of a long step: a power of two, so that steps add
            to float32 parameters with little rounding.
    """

    def __init__(self, function: FlatFunction, random: np.random.Generator) -> None:
        def along(point: jax.Array, direction: jax.Array, steps: jax.Array) -> jax.Array:
            return jax.lax.map(
                lambda step: function(point + step * direction),
                steps,
                batch_size=function.batch_size,
            )

        self._along = _xla.jit(along)
        self._point = jax.device_put(function.point)
        self._ratio = 4.0 if function.rounding < 1e-10 else 2.0
        self._steps = 0.5 / self._ratio ** np.arange(_STEP_COUNT)
        self.scale = 2 ** np.round(np.log2(np.maximum(np.abs(function.point), 1)))

        value = self._values(0 * self.scale, np.zeros(2 * _STEP_COUNT + 1))[0]
        if not math.isfinite(value):
            raise ValueError(f"fn is {value} at params. Check it at a point where it is finite.")
        self._rounding = function.rounding
        self._noise = max(self._rounding * abs(value) / 3, self._measure_noise(random))

    def measure(self, direction: np.ndarray) -> Slopes:
        """The slopes of `t -> function(point + t * direction)` at zero."""
        values = self._values(direction, np.concatenate([[0], self._steps, -self._steps]))
        with np.errstate(invalid="ignore", over="ignore"):
            above, below = values[1:].reshape(2, _STEP_COUNT) - values[0]
            central, gap = (above - below) / (2 * self._steps), (above + below) / self._steps
            middle, jump = self._extrapolate(central, 2), self._extrapolate(gap, 1)
            sides = np.stack([middle - jump / 2, middle + jump / 2], axis=1)
            uncertainties = self._uncertainties(sides, np.abs(values[1:].reshape(2, _STEP_COUNT)))
        best = int(np.argmin(uncertainties))
        curvature = abs(gap[self._steps == _CURVATURE_STEP][0]) / _CURVATURE_STEP
        left, right = sides[best]
        return Slopes(left, right, uncertainties[best], curvature if curvature < np.inf else 0)

    def _values(self, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.asarray(self._along(self._point, direction, steps), np.float64)

    def _extrapolate(self, estimates: np.ndarray, order: int) -> np.ndarray:
        """Richardson extrapolation: cancels an error of this order between neighbouring steps."""
        gain = self._ratio**order
        return (gain * estimates[1:] - estimates[:-1]) / (gain - 1)

    def _uncertainties(self, sides: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """For each step but the last, its noise plus how much shorter steps disagree with it."""
        noise = np.maximum(self._noise, self._rounding * sizes.max(axis=0)[1:] / 3)
        noise = _STANDARD_DEVIATIONS * noise * 2 / self._steps[1:]
        distance = np.abs(sides[:, None] - sides).max(axis=2)
        disagreement = np.triu(distance - noise).max(axis=1, initial=0)
        # If the estimates still change at the shortest steps, there is no derivative.
        if not disagreement[-2] <= noise[-2] + np.abs(sides[-1]).max() / 100:
            return np.full(len(sides) - 1, np.inf)
        uncertainties = (noise + disagreement)[:-1] + 2 * np.diagonal(distance, 1)
        return np.where(np.isnan(uncertainties), np.inf, uncertainties)

    def _measure_noise(self, random: np.random.Generator) -> float:
        """The standard deviation of the rounding error in a value, cancellation included.

        High-order differences of closely spaced values cancel the smooth part and leave the noise.
        The lines omit the point itself and their median is taken, so that kinks do not count.
        """
        noise = 0.0
        for spacing in self._rounding ** (1 / 2), self._rounding ** (1 / 3):
            steps = spacing * np.arange(1, 2 * _STEP_COUNT + 2)
            directions = self.scale * random.uniform(-1, 1, (_PROBE_LINES, self.scale.size))
            lines = np.stack([self._values(direction, steps) for direction in directions])
            lines = lines[np.isfinite(lines).all(axis=1)]
            if not len(lines):
                break
            squares = np.mean(np.diff(lines, _PROBE_ORDER) ** 2, axis=1)
            noise = math.sqrt(np.median(squares) / math.comb(2 * _PROBE_ORDER, _PROBE_ORDER))
            # Many equal neighbours mean that rounding is coarser than this spacing: widen it.
            if np.mean(np.diff(lines) != 0) > 0.5:
                break
        return noise
