"""The `sgdjax` command: parsing and printing only.

`app` declares the commands from the groups of options in `options`. Each command's work is in the
file of its name, built from shared steps: `data` makes the problem, `methods` the methods,
`folder` saves a result, and `report` tabulates and plots it.

`app`, `options`, `cache` and `terminal` must import nothing heavy, so that `--help` is quick.
"""

from sgdjax.cli.app import main

__all__ = ["main"]
