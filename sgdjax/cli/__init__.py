"""The `sgdjax` command: parsing and printing only.

`app` declares the commands from the groups of options in `options`. Each command's work is in the
file of its name, built from shared steps: `data` and `networks` make the problem, `methods` the
methods and `study` the other arguments; `folder` saves a result, and `report` shows it.

`app`, `options`, `cache` and `terminal` must import nothing heavy, so that `--help` is quick.
"""

from sgdjax.cli.app import main

__all__ = ["main"]
