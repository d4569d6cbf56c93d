"""The progress bar of `running`."""

from sgdjax.sweeping.running import Progress, reporter

__all__ = ["Progress", "reporter"]
