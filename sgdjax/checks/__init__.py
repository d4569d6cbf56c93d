"""Finite differences, and checks of derivatives against them."""

from sgdjax.checks.comparison import Finding, Report, assert_gradients, gradcheck, gradgradcheck
from sgdjax.checks.differences import numerical_gradient

__all__ = [
    "Finding",
    "Report",
    "assert_gradients",
    "gradcheck",
    "gradgradcheck",
    "numerical_gradient",
]
