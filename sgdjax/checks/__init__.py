"""Finite differences, and checks of derivatives against them."""

from sgdjax.checks.comparison import assert_gradients, gradcheck, gradgradcheck
from sgdjax.checks.differences import numerical_gradient
from sgdjax.checks.report import Finding, Report

__all__ = [
    "Finding",
    "Report",
    "assert_gradients",
    "gradcheck",
    "gradgradcheck",
    "numerical_gradient",
]
