"""What a check of derivatives found."""

import dataclasses
import math

_MOST_LISTED = 5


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
