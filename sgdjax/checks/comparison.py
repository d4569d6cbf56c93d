"""Checks of first and second derivatives against finite differences."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax import _xla
from sgdjax._arguments import number
from sgdjax._pytree import PyTree
from sgdjax.checks.differences import FlatFunction, ScalarFunction, SlopeMeter, in_best_precision

_MOST_LISTED = 5
Gradient: TypeAlias = Callable[[PyTree], PyTree]

#: The most parameters that are checked one by one.
COORDINATE_LIMIT = 512
_BLOCKS = 32
_MAX_SPLITS = 12
# Even in float64, a gradient may rest on constants that were worked out in float32.
_FLOAT32_SLACK = 16 * float(np.finfo(np.float32).eps)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One coordinate's derivative beside the function's measured slopes.

    Attributes:
        path: The coordinate, such as `params['w'][2, 5]`, or the first and last of a block that
            was moved in a random direction.
        claimed: The derivative under test.
        left: The slope from below.
        right: The slope from above.
        tolerance: The difference that rounding and truncation could explain.
    """

    path: str
    claimed: float
    left: float
    right: float
    tolerance: float

    @property
    def is_error(self) -> bool:
        """Whether the claimed derivative is wrong."""
        return self.excess > 1

    @property
    def is_kink(self) -> bool:
        """Whether the function has no derivative here."""
        return math.isinf(self.tolerance) or abs(self.right - self.left) > 2 * self.tolerance

    @property
    def excess(self) -> float:
        """How far the claim lies outside the two slopes, in tolerances."""
        if not math.isfinite(self.claimed):
            return math.inf
        if math.isinf(self.tolerance):
            return 0.0
        low, high = sorted([self.left, self.right])
        outside = max(low - self.claimed, self.claimed - high, 0.0)
        return outside / max(self.tolerance, math.ulp(0.0))

    def __str__(self) -> str:
        if math.isinf(self.tolerance):
            measured = "at a jump, a cusp or the edge of the domain"
        elif self.is_kink:
            measured = f"at a kink with slopes {self.left:.6g} (left) and {self.right:.6g} (right)"
        else:
            measured = (
                f"against {(self.left + self.right) / 2:.6g} +- {self.tolerance:.1g} measured"
            )
        return f"{self.path}: {self.claimed:.6g}, {measured}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The outcome of a check. It is true if `ok`, and prints as a few sentences.

    Attributes:
        subject: Which derivative was checked.
        findings: One for each coordinate or block: errors, then kinks, then the rest. Within each,
            single coordinates come first, and of those the furthest off.
    """

    subject: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether no error was found. At a kink, any value between the two slopes is accepted."""
        return not self.errors

    @property
    def worst(self) -> Finding:
        """The error that is furthest off, or else a kink, or else the least exact agreement."""
        return self.findings[0]

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings where the derivative is wrong."""
        return tuple(finding for finding in self.findings if finding.is_error)

    @property
    def kinks(self) -> tuple[Finding, ...]:
        """The findings where the function has no derivative."""
        return tuple(finding for finding in self.findings if finding.is_kink)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.errors:
            return _listed(f"The {self.subject} is wrong at", self.errors)
        if self.kinks:
            opening = f"No error was found in the {self.subject}, but kinks leave it undefined at"
            return _listed(opening, self.kinks) + "\nMove the point a little to check those too."
        loosest = max(finding.tolerance for finding in self.findings)
        largest = max(abs(finding.claimed) for finding in self.findings)
        return (
            f"The {self.subject} agrees with finite differences to within {loosest:.2g}, "
            f"on values of up to {largest:.2g}."
        )


def _listed(opening: str, findings: tuple[Finding, ...]) -> str:
    lines = [f"{opening}:", *map(str, findings[:_MOST_LISTED])]
    if len(findings) > _MOST_LISTED:
        lines.append(f"and {len(findings) - _MOST_LISTED} more")
    return "\n  ".join(lines)


def gradcheck(
    fn: ScalarFunction, params: PyTree, *, grad: Gradient | None = None, rtol: float = 1e-4
) -> Report:
    """Checks a gradient against finite differences of `fn`, in float64 where `fn` allows it.

    Up to 512 parameters are checked one by one. More are checked in blocks, each along a random
    direction, and a block that fails is split until the coordinate is found.

    Args:
        fn: A JAX function from `params` to a number. It may hold a custom VJP.
        params: A pytree of floats: the point to check at.
        grad: A hand-written gradient, in JAX or NumPy. None checks `jax.grad(fn)`.
        rtol: The relative error to accept, beyond what rounding explains.

    Example:
        >>> cubes, params = lambda p: jnp.sum(p["w"] ** 3), {"w": jnp.array([1.0, 2.0])}
        >>> gradcheck(cubes, params).ok
        True
        >>> gradcheck(cubes, params, grad=lambda p: {"w": 3 * p["w"]})
        The gradient is wrong at:
          params['w'][1]: 6, against 12 +- 0.001 measured
    """
    if not (grad is None or callable(grad)):
        raise ValueError("grad must be a function of params. For a value g, pass lambda _: g.")
    return _check("gradient", fn, params, grad, rtol)


def gradgradcheck(
    fn: ScalarFunction, params: PyTree, *, grad: Gradient | None = None, rtol: float = 1e-4
) -> Report:
    """Checks the gradient, and then its derivative, as Newton's method and meta-learning need it.

    The Hessian's product with a random vector, by automatic differentiation, is checked against
    finite differences of the gradient. The arguments are `gradcheck`'s; `grad` must be in JAX.

    Example:
        >>> gradgradcheck(jnp.sin, 1.0).ok
        True
        >>> gradgradcheck(jnp.sin, 1.0, grad=lambda w: jnp.cos(jax.lax.stop_gradient(w))).ok
        False
    """
    first = gradcheck(fn, params, grad=grad, rtol=rtol)
    if not first.ok:
        return first
    gradient = jax.grad(fn) if grad is None else grad
    random = np.random.default_rng(1)
    vector = [_random_weights(random, np.shape(leaf)) for leaf in jax.tree.leaves(params)]

    def directional_derivative(point: PyTree) -> jax.Array:
        pairs = zip(jax.tree.leaves(gradient(point)), vector, strict=True)
        return jnp.asarray(sum(jnp.sum(g * v.astype(g.dtype), dtype=float) for g, v in pairs))

    second = _check("second derivative", directional_derivative, params, None, rtol)
    # The gradient can be flat on both sides of its jump, and then shows no kink of its own.
    return first if first.kinks and second.ok and not second.kinks else second


def assert_gradients(
    fn: ScalarFunction,
    params: PyTree,
    *,
    grad: Gradient | None = None,
    order: int = 1,
    rtol: float = 1e-4,
) -> None:
    """For tests: `gradcheck`, or `gradgradcheck` if `order` is 2, raising AssertionError if wrong.

    Example:
        >>> assert_gradients(jnp.tanh, 0.5, order=2)
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}.")
    report = (gradcheck if order == 1 else gradgradcheck)(fn, params, grad=grad, rtol=rtol)
    if not report.ok:
        raise AssertionError(str(report))


def _check(
    subject: str, fn: ScalarFunction, params: PyTree, grad: Gradient | None, rtol: float
) -> Report:
    rtol = number("rtol", rtol, allow_zero=True)

    def compare(function: FlatFunction) -> Report:
        gradient = _xla.jit(jax.grad(fn)) if grad is None else grad
        claimed = function.flatten(gradient(function.restore(function.point)))
        findings = _search(_examiner(function, claimed, rtol), claimed.size)
        return Report(subject, tuple(findings))

    return in_best_precision(compare, fn, params)


def _examiner(
    function: FlatFunction, claimed: np.ndarray, rtol: float
) -> Callable[[range], Finding]:
    """A function that tests the claimed gradient on one block of coordinates."""
    random = np.random.default_rng(0)
    meter = SlopeMeter(function, random)
    slack = max(_FLOAT32_SLACK, function.rounding)

    def examine(block: range) -> Finding:
        inside, path = slice(block.start, block.stop), function.path(block[0])
        direction = np.zeros_like(claimed)
        direction[inside] = meter.scale[inside]
        unit = meter.scale[inside].max()
        if len(block) > 1:
            direction[inside] *= _random_weights(random, (len(block),))
            path += f" to {function.path(block[-1])}"
        slopes = meter.measure(direction)
        size = np.fmax(abs(slopes.left), abs(slopes.right))
        explained = (rtol + slack) * size + slack * slopes.curvature
        tolerance = slopes.uncertainty + (explained if slopes.uncertainty < np.inf else 0)
        with np.errstate(invalid="ignore"):
            numbers = claimed[inside] @ direction[inside], slopes.left, slopes.right, tolerance
        return Finding(path, *(float(value / unit) for value in numbers))

    return examine


def _search(examine: Callable[[range], Finding], size: int) -> list[Finding]:
    """Examines every block, then splits the suspect ones. The findings come most urgent first."""
    blocks = _split(range(size), size if size <= COORDINATE_LIMIT else _BLOCKS)
    found = {block: examine(block) for block in blocks}
    searched: set[range] = set()

    def urgency(block: range) -> tuple[int, int, float]:
        finding = found[block]
        kind = 0 if finding.is_error else 1 if finding.is_kink else 2
        return kind, len(block), -finding.excess

    for _ in range(_MAX_SPLITS):
        suspects = [
            block
            for block, finding in found.items()
            if (finding.is_error or finding.is_kink) and len(block) > 1 and block not in searched
        ]
        if not suspects:
            break
        block = min(suspects, key=urgency)
        searched.add(block)
        parts = {part: examine(part) for part in _split(block, _BLOCKS)}
        # Errors too small to detect in any part can add up in the block, which is then reported.
        if not found[block].is_error or any(part.is_error for part in parts.values()):
            del found[block]
            found |= parts
    return [found[block] for block in sorted(found, key=urgency)]


def _split(block: range, parts: int) -> list[range]:
    edges = np.unique(block.start + len(block) * np.arange(parts + 1) // parts)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _random_weights(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Unequal, so that errors cannot cancel, and away from zero, so that none can hide."""
    return np.asarray(random.choice([-1, 1], shape) * random.uniform(0.5, 1, shape))
