"""The `sgdjax` command: parsing and printing only.

`app`, `options` and `terminal` import nothing heavy, so that `--help` is quick. The modules that
do a command's work are imported when it runs.
"""

from sgdjax.cli.app import main

__all__ = ["main"]
