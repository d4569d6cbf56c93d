"""The step, the loop, and their placement on devices."""

from sgdjax.engine.step import Info, Method, State, method

__all__ = ["Info", "Method", "State", "method"]
